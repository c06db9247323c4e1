"""A forecast of benchmark scores."""

from functools import partial
from itertools import cycle

import numpy as np
import pandas as pd

from bayes_forecast.accuracy.result import AccuracyForecast, accuracy_groups
from bayes_forecast.accuracy.scores import EARLIEST
from bayes_forecast.accuracy.tasks import MEAN
from bayes_forecast.formatting import flops_text
from bayes_forecast.intervals import Row, records, span
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import Answer, Block, Files, Heading, Paragraph, Report, Table
from bayes_forecast.report.charts import (
    GREY,
    INK,
    PALETTE,
    Chart,
    Dots,
    Layer,
    Level,
    Sheet,
    interval_layers,
    tips_at,
)
from bayes_forecast.report.common import (
    COMPUTE_SPENT,
    alerts,
    all_small_print,
    provenance,
    small_print,
    thinned,
    with_shared_legend,
)
from bayes_forecast.results import cautions
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.sentences import accuracy as sentences
from bayes_forecast.sentences import captions
from bayes_forecast.storage import write_groups

FILES = Files("accuracy", "report.html", "accuracy.png", ("accuracy.csv", "accuracy.nc"))
MOST_IN_FIGURE = 12
MOST_IN_PAGE = 40
MOST_DOTS = 300
ROUTES = {
    "loss": "through the loss",
    "task_loss": "through its own loss",
    "direct": "from size and tokens",
}
score_text = "{:.1%}".format


def summary(result: AccuracyForecast) -> list[Block]:
    return [*_answer(result), *small_print(result)]


def report(result: AccuracyForecast) -> Report:
    charts = score_charts(result, MOST_IN_PAGE)
    blocks = [*_answer(result), *charts, *_routes(result.routes), *all_small_print(result)]
    drawn = charts[:MOST_IN_FIGURE]
    left_out = result.final["task"].nunique() - len(drawn)
    caption = " ".join([*cautions(result)[:2], captions.charts_left_out(left_out)])
    figure = Sheet(drawn, result._sentences()[0], caption, findings=result.findings)
    contents = {
        "accuracy.csv": result.table,
        "accuracy.nc": partial(write_groups, accuracy_groups(result)),
    }
    return Report("Forecast of benchmark scores", blocks, figure, contents, provenance(result.fit))


def final_table(result: AccuracyForecast) -> Table:
    chances = {task.name: task.chance for task in result._tasks}
    rows = tables.by_run(result.final.assign(chance=result.final["task"].map(chances)))
    before = [*tables.if_several(rows, "run"), tables.text("task")]
    before.append(tables.number("chance", "{:.0%}"))
    return tables.interval_table(rows, before, median="final median", style=score_text)


def score_charts(result: AccuracyForecast, most: int) -> list[Chart]:
    """A chart for each task, after one for their mean."""
    names = sorted(result.final["task"].unique(), key=lambda name: name != MEAN)
    return with_shared_legend([_chart(result, name) for name in names[:most]])


def _answer(result: AccuracyForecast) -> list[Block]:
    return [*map(Answer, result._sentences()), *alerts(result), final_table(result)]


def _routes(routes: pd.DataFrame) -> list[Block]:
    rows = routes.assign(route=routes["route"].map(ROUTES))
    rows = rows.sort_values(["run", "task"], kind="stable")
    before = [*map(tables.text, ("run", "task", "route")), tables.number("weight", "{:.0%}")]
    return [
        Heading("What each route says"),
        Paragraph(sentences.ROUTES_MEANING),
        tables.interval_table(rows, before, median="final median", style=score_text, widths=["90"]),
    ]


def _chart(result: AccuracyForecast, task_name: str) -> Chart:
    rungs = _measured(result, task_name, result._scored.table, result.fit.ladder)
    layers: list[Layer] = [Dots(rungs["flops"], rungs["percent"], GREY, 3.5, "rungs")]
    tips = []
    table = _late(result.table[result.table["task"] == task_name])
    runs = table.sort_values("progress", kind="stable").groupby("run", sort=False)
    for (run, rows), colour in zip(runs, cycle(PALETTE)):
        flops = result.hero.flops[run] * rows["progress"].to_numpy()
        percent = 100 * rows.filter(regex="^(median|lower_|upper_)")
        layers += interval_layers(flops, percent, colour, f"{run}, median")
        tips += tips_at(flops, percent["median"], map(_tip_text, records(rows)))
    live = _measured(result, task_name, result._live, result.hero)
    if len(live):
        layers.append(Dots(live["flops"], live["percent"], INK, 4.5, "the hero so far"))
    for task in result._tasks:
        if task.name == task_name:
            layers.append(Level(100 * task.chance, text="chance"))
    title = "Mean of the tasks" if task_name == MEAN else task_name
    return Chart(title, COMPUTE_SPENT, "score (%)", layers, tips, log_x=True, x_text=flops_text)


def _tip_text(row: Row) -> str:
    where = f"{row['run']} at {row['progress']:.0%}"
    return f"{where}\nmedian {score_text(row['median'])}\n90%: {span(row, style=score_text)}"


def _measured(
    result: AccuracyForecast, task_name: str, scores: pd.DataFrame, runs: RunSet
) -> pd.DataFrame:
    """The `flops` spent and the score in `percent`; for the mean, where every task was scored."""
    weights = pd.Series({task_name: 1.0})
    if task_name == MEAN:
        weights = pd.Series({task.name: task.weight for task in result._tasks})
    by_task = scores.pivot(index=["run", "tokens"], columns="metric", values="value")
    by_task = by_task.reindex(columns=weights.index).dropna()
    rows = (100 * by_task @ (weights / weights.sum())).rename("percent").reset_index()
    lengths = runs.plans["total_tokens"][rows["run"]].to_numpy()
    rows["progress"] = (rows["tokens"] / lengths).fillna(1.0)
    rows["flops"] = runs.flops[rows["run"]].to_numpy() * rows["progress"]
    return thinned(_late(rows), MOST_DOTS)


def _late(rows: pd.DataFrame) -> pd.DataFrame:
    """Without the start of each run, unless that is all there is of it."""
    reached = rows.groupby("run")["progress"].transform("max")
    return rows[rows["progress"] >= np.minimum(EARLIEST / 2, reached)]
