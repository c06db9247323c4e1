"""Many metrics, forecast or tracked: a table with a row for each, and a grid of their charts."""

from dataclasses import replace

import pandas as pd

from bayes_forecast.formatting import format_count, loss_text, short_label
from bayes_forecast.multimetric import MEAN, MetricsForecast, mean_sentences, stacked
from bayes_forecast.report import forecast, tables, tracking
from bayes_forecast.report.blocks import (
    Answer,
    Block,
    Files,
    Heading,
    Paragraph,
    Report,
    Table,
)
from bayes_forecast.report.charts import Chart, Sheet
from bayes_forecast.report.common import (
    alerts,
    all_small_print,
    provenance,
    small_print,
    with_shared_legend,
)
from bayes_forecast.report.tracking_charts import run_chart
from bayes_forecast.sentences import captions
from bayes_forecast.sentences.tracking import place_text, size_text
from bayes_forecast.tracking.metrics import MetricsTracking, moved_sentence

type Metrics = MetricsForecast | MetricsTracking

MOST_IN_FIGURE = 12
MOST_IN_PAGE = 40
MOST_RUNS_SAID = 3
MOST_POINTS = 40  # of a run
WIDE_RANGE = 30  # runs that differ by more than this factor get a log axis


def files(result: Metrics) -> Files:
    """Those of the command for one metric."""
    return tracking.FILES if isinstance(result, MetricsTracking) else forecast.FILES


def summary(result: Metrics) -> list[Block]:
    is_forecast = isinstance(result, MetricsForecast)
    return [*_blocks(result, tracking.MOST_IN_TERMINAL), *small_print(result, with_fit=is_forecast)]


def report(result: Metrics) -> Report:
    contents = {"forecast.csv": result.table}
    if isinstance(result, MetricsTracking):
        title = f"Tracking {result.fit.pattern}"
        headline = " ".join(result._headline()[:2])
        charts = _tracking_charts(result)
        count = len(result.standing)
        histories = {name: part.history for name, part in result.trackings.items()}
        contents["history.csv"] = stacked(histories)
        contents["options.csv"] = result.options
    else:
        title = f"Forecast of {result.fit.pattern}"
        headline = _means(result)[0]
        charts = [
            _forecast_chart(result, name) for name in [MEAN, *result.forecasts][:MOST_IN_PAGE]
        ]
        count = len(result.forecasts) + 1
        contents["fit.nc"] = result.fit
    charts = with_shared_legend(charts)
    drawn = charts[:MOST_IN_FIGURE]
    caption = captions.charts_left_out(count - len(drawn))
    figure = Sheet(drawn, headline, caption, findings=result.findings)
    blocks = [*_blocks(result, tracking.MOST_IN_PAGE), *charts, *all_small_print(result)]
    first_fit = next(iter(result.fit.fits.values()))
    return Report(title, blocks, figure, contents, provenance(first_fit))


def _blocks(result: Metrics, most_alarms: int) -> list[Block]:
    if isinstance(result, MetricsForecast):
        return [*map(Answer, _means(result)), *alerts(result), _final_table(result.final)]
    blocks: list[Block] = [
        tracking.status_block(result.status, result._headline()[0]),
        Paragraph(moved_sentence(result)),
        Paragraph(" ".join(_means(result))),
        *alerts(result),
        *_standing(result),
        Heading("The end, as it will be measured"),
        _final_table(result.final),
    ]
    if not result.final.equals(result.final_without_offsets):
        blocks.append(Heading("The end, without measurement offsets"))
        blocks.append(_final_table(result.final_without_offsets))
    return blocks + tracking.alarm_blocks(result.alarms, most_alarms)


def _means(result: Metrics) -> list[str]:
    """The mean over the metrics at the end of the largest runs."""
    final = result.final
    if "times_largest_rung" in final:
        final = final.sort_values("times_largest_rung", ascending=False, kind="stable")
    return mean_sentences(final, result.fit.pattern)[:MOST_RUNS_SAID]


def _final_table(final: pd.DataFrame) -> Table:
    names = [*tables.if_several(final, "run"), tables.text("metric")]
    return tables.interval_table(tables.by_run(final), names, median="final median")


def _standing(result: MetricsTracking) -> list[Block]:
    names = [tables.text("metric"), *tables.if_several(result.final, "run")]
    blocks: list[Block] = []
    if len(result.moved):
        columns = [
            *names,
            tables.text("reason"),
            tables.Column("at", place_text),
            tables.number("size", size_text),
        ]
        blocks += [Heading("What moved"), tables.table(result.moved, columns)]
    columns = [
        *names,
        tables.text("standing"),
        tables.number("loss", loss_text, "latest"),
        tables.number("difference", size_text, "from the median"),
        tables.number("percentile", "{:.0f}"),
    ]
    return [*blocks, Heading("Against the forecast"), tables.table(result.standing, columns)]


def _forecast_chart(result: MetricsForecast, metric: str) -> Chart:
    table = result.table[result.table["metric"] == metric].sort_values("progress", kind="stable")
    if "tokens" in table and table["tokens"].notna().all():
        x_label = "tokens"
        table = table.assign(x=table["tokens"])
    else:
        x_label = "compute (FLOPs)"
        flops = next(iter(result.forecasts.values())).hero.flops
        table = table.assign(x=flops[table["run"]].to_numpy())
    layers, tips = forecast.hero_layers(table, MOST_POINTS)
    ends = table.groupby("run")["x"].max()
    is_wide = ends.max() > WIDE_RANGE * ends.min()
    title = short_label(metric)
    return Chart(title, x_label, "loss", layers, tips, log_x=is_wide, x_text=format_count)


def _tracking_charts(result: MetricsTracking) -> list[Chart]:
    """Those that moved come first."""
    pairs = pd.concat([result.moved, result.standing])[["metric", "run"]].drop_duplicates()
    has_several_runs = result.final["run"].nunique() > 1
    charts = []
    for metric, run in pairs.head(MOST_IN_PAGE).itertuples(index=False):
        chart = run_chart(result.trackings[metric], run)
        charts.append(replace(chart, title=f"{metric}, {run}" if has_several_runs else metric))
    return charts
