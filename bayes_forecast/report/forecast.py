"""A forecast of a hero's loss."""

from collections.abc import Sequence
from itertools import cycle, pairwise

import pandas as pd

from bayes_forecast.forecasting import Forecast
from bayes_forecast.intervals import Row, records
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import Answer, Block, Code, Files, Heading, Paragraph, Report
from bayes_forecast.report.charts import (
    BLUE,
    GREEN,
    GREY,
    PALETTE,
    PURPLE,
    Chart,
    Layer,
    Line,
    Rule,
    Sheet,
    Tip,
    interval_layers,
)
from bayes_forecast.report.common import (
    EARLIEST_SHOWN,
    alerts,
    all_small_print,
    checkpoint_tips,
    past_the_start,
    provenance,
    small_print,
    thinned,
    token_ticks,
)
from bayes_forecast.report.ladder import fit_chart
from bayes_forecast.results import cautions
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.phases import mix_changes, phases_of
from bayes_forecast.sentences import captions
from bayes_forecast.sentences.forecast import final_sentence, plan_text

FILES = Files("forecast", "report.html", "forecast.png", ("forecast.csv", "fit.nc"))
MOST_POINTS = 400  # of a run, in a chart
ROWS_IN_TERMINAL = 8  # of a run
ROWS_IN_PAGE = 500
MOST_RUNS_IN_TERMINAL = 3  # more are shown by their ends alone


def summary(forecast: Forecast) -> list[Block]:
    blocks = answer(forecast)
    runs = len(forecast.final)
    if len(forecast.table) > runs and runs <= MOST_RUNS_IN_TERMINAL:
        blocks.append(tables.checkpoint_table(shown(forecast), ROWS_IN_TERMINAL))
    return [*blocks, *small_print(forecast, with_fit=True)]


def report(forecast: Forecast) -> Report:
    return report_with(forecast, forecast_charts(forecast))


def report_with(forecast: Forecast, charts: Sequence[Chart], remark: str = "") -> Report:
    """The report around these charts, with a remark under the answer and in the caption."""
    table = tables.checkpoint_table(shown(forecast), ROWS_IN_PAGE)
    is_whole = len(table.rows) == len(forecast.table)
    blocks = answer(forecast)
    if remark:
        blocks.append(Paragraph(remark))
    blocks += [
        *charts,
        Heading("At each checkpoint" if is_whole else "At some checkpoints; the CSV file has all"),
        table,
        *all_small_print(forecast),
        Heading("The fitted law"),
        Code(repr(forecast.fit.law)),
    ]
    return Report(
        f"Forecast of {forecast.fit.metric}",
        blocks,
        _figure(forecast, charts, remark),
        {"forecast.csv": forecast.table, "fit.nc": forecast.fit},
        provenance(forecast.fit),
    )


def answer(forecast: Forecast) -> list[Block]:
    final, plan = _largest(forecast)
    blocks: list[Block] = [Answer(final_sentence(final, forecast.fit.metric, plan))]
    sentences = [_reach(forecast)]
    if len(forecast.final) == 1:
        sentences.insert(0, captions.other_intervals(final))
    else:
        plans = [plan_text(row) for row in records(forecast.hero.plans)]
        names = [tables.text("run"), tables.text("plan")]
        finals = forecast.final.assign(plan=plans)
        blocks.append(tables.interval_table(finals, names, median="final median"))
    if final.get("date"):
        sentences.append(captions.end_date(final["date"]))
    return [*blocks, Paragraph(" ".join(sentences)), *alerts(forecast)]


def shown(forecast: Forecast) -> pd.DataFrame:
    """The table, with a cooldown only where the plan leaves that choice open."""
    plans = forecast.hero.plans
    if (plans["schedule"].isin(["wsd", "constant"]) | (plans["phases"] != "")).any():
        return forecast.table
    return forecast.table.drop(columns=forecast.table.filter(like="cooled_").columns)


def forecast_charts(forecast: Forecast) -> list[Chart]:
    """From the ladder to the hero, and along the hero if it has a curve."""
    table, hero = forecast.table, forecast.hero
    spent = hero.flops[table["run"]].to_numpy() * table["progress"]
    layers, tips = hero_layers(table.assign(x=spent))
    charts = [fit_chart(forecast.fit, "From the ladder to the hero", hero, layers, tips)]
    if hero.has_curves and len(table) > len(forecast.final):
        charts.append(_hero_chart(forecast))
    return charts


def hero_layers(table: pd.DataFrame, most: int = MOST_POINTS) -> tuple[list[Layer], list[Tip]]:
    """Each run's median and intervals against the column `x`."""
    runs = table.sort_values("x").groupby("run", sort=False)
    are_named = 1 < len(runs) <= len(PALETTE)
    layers = []
    tips = []
    for (name, run), colour in zip(runs, cycle(PALETTE if are_named else [BLUE])):
        run = thinned(past_the_start(run), most)
        layers += interval_layers(run["x"], run, colour, name if are_named else "forecast (median)")
        tips += checkpoint_tips(run["x"], run)
    return layers, tips


def _hero_chart(forecast: Forecast) -> Chart:
    table = forecast.table
    layers, tips = hero_layers(table.assign(x=table["tokens"]))
    if len(forecast.final) == 1:
        layers += _phase_rules(forecast.hero.plans.iloc[0])
        if "cooled_median" in shown(forecast):
            run = past_the_start(table.sort_values("tokens"))
            label = "if cooled down now"
            layers.append(Line(run["tokens"], run["cooled_median"], GREEN, 1.4, True, label))
    title = "Along the hero run"
    return Chart(title, "tokens", forecast.fit.metric, layers, tips, x_text=token_ticks(table))


def _phase_rules(plan: PlanView) -> list[Layer]:
    """Where each phase and each change of the data mix begins, in tokens."""
    mixes = {change.start: change.name for change in mix_changes(plan)}
    rules: list[Layer] = [
        Rule(start, PURPLE, "change of data mix", name) for start, name in mixes.items()
    ]
    if not plan["phases"]:
        return rules
    for earlier, phase in pairwise(phases_of(plan)):
        start = earlier.until
        if start > EARLIEST_SHOWN * plan["total_tokens"] and start not in mixes:
            rules.append(Rule(start, GREY, "start of a phase", phase.kind))
    return rules


def _figure(forecast: Forecast, charts: Sequence[Chart], remark: str) -> Sheet:
    final, plan = _largest(forecast)
    fit = forecast.fit
    title = captions.forecast_title(final, plan, fit.metric, len(forecast.final))
    caption = [*cautions(forecast)[:2], _reach(forecast), captions.credit(fit.model), remark]
    return Sheet(charts, title, " ".join(caption), findings=forecast.findings)


def _largest(forecast: Forecast) -> tuple[Row, str]:
    """The end of the largest run, and its plan in words."""
    index = forecast.final["times_largest_rung"].argmax()
    return records(forecast.final)[index], plan_text(records(forecast.hero.plans)[index])


def _reach(forecast: Forecast) -> str:
    times = forecast.final["times_largest_rung"].max()
    return captions.beyond_ladder(times, len(forecast.final), len(forecast.fit.rungs_used.plans))
