"""A forecast of benchmark scores in the terminal, as a figure, and as the files of its folder."""

from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_forecast.accuracy.result import AccuracyForecast, accuracy_groups
from bayes_forecast.accuracy.scores import EARLIEST
from bayes_forecast.accuracy.tasks import MEAN
from bayes_forecast.files import sha256
from bayes_forecast.intervals import Row, records
from bayes_forecast.report.blocks import Answer, Block, Code, Heading, Paragraph, Table
from bayes_forecast.report.charts import (
    GREY,
    INK,
    PALETTE,
    Chart,
    Dots,
    Layer,
    Level,
    Tip,
    interval_layers,
)
from bayes_forecast.report.common import alerts, interval_widths, reproduction, small_print
from bayes_forecast.report.figures import Sheet, save_figure
from bayes_forecast.report.ladder import flops_text
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import write_csv
from bayes_forecast.results import cautions
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.storage import write_groups

FILES = ("accuracy.csv", "accuracy.png", "report.html", "accuracy.nc")
MOST_IN_FIGURE, MOST_IN_REPORT, MOST_DOTS = 12, 40, 300
ROUTES = {
    "loss": "through the loss",
    "task_loss": "through its own loss",
    "direct": "from size and tokens",
}


def summary(result: AccuracyForecast) -> list[Block]:
    return [*_answer(result), *small_print(result)]


def figure(result: AccuracyForecast) -> Sheet:
    charts, (first, *_) = _charts(result, MOST_IN_FIGURE), result._sentences()
    more = result.final["task"].nunique() - len(charts)
    caption = [*cautions(result)[:2], *[f"{more} more are in accuracy.csv."] * bool(more)]
    return Sheet(
        charts,
        first,
        " ".join(caption),
        2 if len(charts) in (2, 4) else 3,
        findings=result.findings,
    )


def write(result: AccuracyForecast, folder: Path, command: str | None) -> None:
    write_csv(result.table, folder / "accuracy.csv")
    write_groups(accuracy_groups(result), folder / "accuracy.nc")
    save_figure(figure(result), folder / "accuracy.png")
    blocks = [
        *_answer(result),
        *_charts(result, MOST_IN_REPORT),
        *_routes(result.routes),
        *small_print(result),
    ]
    blocks += [
        *reproduction(result.fit, command),
        Code(f"SHA-256 of accuracy.nc: {sha256(folder / 'accuracy.nc')}"),
    ]
    write_page("Forecast of benchmark scores", blocks, folder / "report.html")


def _answer(result: AccuracyForecast) -> list[Block]:
    final, chances = result.final, {task.name: f"{task.chance:.0%}" for task in result._tasks}
    names, widths = (
        ["run", "task"] if final["run"].nunique() > 1 else ["task"],
        interval_widths(final),
    )
    cells = [
        [*(row[name] for name in names), chances.get(row["task"], ""), f"{row['median']:.1%}"]
        + [_span(row, width) for width in widths]
        for _, run in final.groupby("run", sort=False)
        for row in records(run)
    ]
    table = Table(
        [*names, "chance", "final median", *(f"{width}% interval" for width in widths)],
        cells,
        len(names),
    )
    return [*map(Answer, result._sentences()), *alerts(result), table]


def _span(row: Row, width: str = "90") -> str:
    return f"{row[f'lower_{width}']:.1%} to {row[f'upper_{width}']:.1%}"


def _routes(routes: pd.DataFrame) -> list[Block]:
    cells = [
        [
            row["run"],
            row["task"],
            ROUTES[row["route"]],
            f"{row['weight']:.0%}",
            f"{row['median']:.1%}",
            _span(row),
        ]
        for row in records(routes.sort_values(["run", "task"], kind="stable"))
    ]
    about = "A task's forecast is a mixture of these, weighted by how well each forecasts the largest rungs."
    header = ["run", "task", "route", "weight", "final median", "90% interval"]
    return [Heading("What each route says"), Paragraph(about), Table(header, cells, 3)]


def _charts(result: AccuracyForecast, most: int) -> list[Chart]:
    names = sorted(result.final["task"].unique(), key=lambda name: name != MEAN)[:most]
    charts, explained = [], set()
    for chart in (
        _chart(result, name) for name in names
    ):  # a legend entry stands once, where it is first needed
        layers = [
            replace(layer, label="") if layer.label in explained else layer
            for layer in chart.layers
        ]
        explained |= {layer.label for layer in layers}
        charts.append(replace(chart, layers=layers))
    return charts


def _chart(result: AccuracyForecast, name: str) -> Chart:
    layers: list[Layer] = [
        Dots(*_measured(result, name, result._scored.table, result.fit.ladder), GREY, 3.5, "rungs")
    ]
    table = result.table[result.table["task"] == name].sort_values("progress", kind="stable")
    table = table[
        table["progress"]
        >= np.minimum(EARLIEST / 2, table.groupby("run")["progress"].transform("max"))
    ]
    tips = []
    for colour, (run, rows) in zip(cycle(PALETTE), table.groupby("run", sort=False)):
        x = result.hero.flops[run] * rows["progress"].to_numpy()
        layers += interval_layers(
            x, 100 * rows.filter(regex="^(median|lower_|upper_)"), colour, f"{run}, median"
        )
        for place, row in zip(x, records(rows), strict=True):
            text = f"{run} at {row['progress']:.0%}\nmedian {row['median']:.1%}\n90%: {_span(row)}"
            tips.append(Tip(place, 100 * row["median"], text))
    if len((live := _measured(result, name, result._live, result.hero))[0]):
        layers.append(Dots(*live, INK, 4.5, "the hero so far"))
    layers += [
        Level(100 * task.chance, text="chance") for task in result._tasks if task.name == name
    ]
    title = "Mean of the tasks" if name == MEAN else name
    return Chart(
        title, "compute spent (FLOPs)", "score (%)", layers, tips, log_x=True, x_text=flops_text
    )


def _measured(
    result: AccuracyForecast, name: str, scores: pd.DataFrame, runs: RunSet
) -> tuple[np.ndarray, np.ndarray]:
    """Compute spent and the score in percent; for the mean, where every task was scored."""
    weights = pd.Series(
        {task.name: task.weight for task in result._tasks} if name == MEAN else {name: 1.0}
    )
    wide = scores.pivot(index=["run", "tokens"], columns="metric", values="value").reindex(
        columns=weights.index
    )
    rows = (wide.dropna() @ (weights / weights.sum())).rename("score").reset_index()
    progress = (rows["tokens"] / runs.plans["total_tokens"][rows["run"]].to_numpy()).fillna(1.0)
    shown = (
        progress >= np.minimum(EARLIEST / 2, progress.groupby(rows["run"]).transform("max"))
    ).to_numpy()
    x, y = (
        (runs.flops[rows["run"]].to_numpy() * progress.to_numpy())[shown],
        100 * rows["score"].to_numpy()[shown],
    )
    return x[:: -(len(x) // MOST_DOTS + 1)], y[:: -(len(x) // MOST_DOTS + 1)]
