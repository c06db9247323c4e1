"""Many tracked metrics in the terminal, as a figure, and as the files of their folder."""

from dataclasses import replace
from pathlib import Path

from bayes_forecast.intervals import loss_text, records
from bayes_forecast.multimetric import mean_sentences, stacked
from bayes_forecast.report import tracking as single
from bayes_forecast.report.blocks import Alert, Answer, Block, Heading, Paragraph, Table
from bayes_forecast.report.charts import Chart
from bayes_forecast.report.common import alerts, reproduction, small_print
from bayes_forecast.report.figures import Sheet, save_figure
from bayes_forecast.report.metrics_forecast import (
    MOST_IN_FIGURE,
    MOST_IN_REPORT,
    final_table,
    grid_figure,
)
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import write_csv
from bayes_forecast.report.tracking import run_chart
from bayes_forecast.sentences.tracking import alarm_sentence, place_text
from bayes_forecast.tracking.metrics import MetricsTracking, moved_sentence

FILES, check_folder = single.FILES, single.check_folder


def summary(result: MetricsTracking) -> list[Block]:
    return [*_answer(result), *_tables(result, single.MOST_IN_TERMINAL), *small_print(result)]


def figure(result: MetricsTracking) -> Sheet:
    return grid_figure(
        _charts(result, MOST_IN_FIGURE),
        len(result.standing),
        moved_sentence(result),
        result.findings,
    )


def write(result: MetricsTracking, folder: Path, command: str | None) -> None:
    write_csv(result.table, folder / "forecast.csv")
    write_csv(
        stacked({name: one.history for name, one in result.trackings.items()}),
        folder / "history.csv",
    )
    save_figure(figure(result), folder / "track.png")
    blocks = [
        *_answer(result),
        *_tables(result, single.MOST_IN_REPORT),
        *_charts(result, MOST_IN_REPORT),
    ]
    blocks += [
        *small_print(result),
        *reproduction(next(iter(result.trackings.values())).fit, command),
    ]
    write_page(f"Tracking {result.fit.pattern}", blocks, folder / "report.html")


def _answer(result: MetricsTracking) -> list[Block]:
    open_alarms = result.alarms[result.alarms["status"] == "open"].tail(single.MOST_IN_TERMINAL)
    return [
        Answer(moved_sentence(result)),
        Paragraph(" ".join(mean_sentences(result.final, result.fit.pattern)[:3])),
        *(Alert(alarm_sentence(row)) for row in records(open_alarms)),
        *alerts(result),
    ]


def _tables(result: MetricsTracking, most: int) -> list[Block]:
    names = ["metric", "run"] if result.final["run"].nunique() > 1 else ["metric"]
    blocks: list[Block] = []
    if len(result.moved):
        cells = [
            [
                *(row[name] for name in names),
                row["reason"],
                place_text(row),
                single.size_text(row["size"]),
            ]
            for row in records(result.moved)
        ]
        blocks += [
            Heading("What moved"),
            Table([*names, "reason", "at", "size"], cells, len(names) + 1),
        ]
    cells = [
        [
            *(row[name] for name in (*names, "standing")),
            "" if row["loss"] is None else loss_text(row["loss"]),
            single.size_text(row["difference"]),
            "" if row["percentile"] is None else f"{row['percentile']:.0f}",
        ]
        for row in records(result.standing)
    ]
    header = [*names, "standing", "latest", "from the median", "percentile"]
    blocks += [Heading("Against the forecast"), Table(header, cells, len(names) + 1)]
    blocks += [Heading("The end, as it will be measured"), final_table(result.final)]
    if not result.final.equals(result.final_without_offsets):
        blocks += [
            Heading("The end, without measurement offsets"),
            final_table(result.final_without_offsets),
        ]
    return [*blocks, *single.alarm_blocks(result.alarms, most)]


def _charts(result: MetricsTracking, most: int) -> list[Chart]:
    """Those that moved first."""
    pairs = [
        (row["metric"], row["run"])
        for table in (result.moved, result.standing)
        for row in records(table)
    ]
    several = result.final["run"].nunique() > 1
    return [
        replace(
            run_chart(result.trackings[metric], run),
            title=f"{metric}, {run}" if several else metric,
        )
        for metric, run in list(dict.fromkeys(pairs))[:most]
    ]
