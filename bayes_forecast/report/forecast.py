"""A forecast in the terminal, as a figure, and as the files of its folder."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayes_forecast.files import sha256
from bayes_forecast.forecasting import Forecast
from bayes_forecast.intervals import final_sentence, loss_text, records
from bayes_forecast.notes import problem_texts
from bayes_forecast.report.blocks import Alert, Answer, Block, Code, Heading, Paragraph, Table
from bayes_forecast.report.charts import GREY, PALETTE, Chart, Dots, Layer, Line, Tip, interval_layers
from bayes_forecast.report.common import (
    checkpoint_table,
    checkpoint_tips,
    interval_widths,
    problem_alerts,
    reproduction,
    small_print,
    span,
)
from bayes_forecast.report.figures import figure_of, save_figure
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import write_csv
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import Ladder
from bayes_forecast.storage import fit_groups, write_groups

FILES = ("forecast.csv", "forecast.png", "report.html", "fit.nc")
EARLIEST_SHOWN = 0.045  # the steep start of a run would flatten the rest
MOST_POINTS = 100


def summary(forecast: Forecast) -> list[Block]:
    along = len(forecast.table) > len(forecast.final) and len(forecast.final) <= 3
    return [
        *answer(forecast),
        *([checkpoint_table(forecast.table, 8)] if along else []),
        *small_print(forecast),
    ]


def figure(forecast: Forecast) -> Figure:
    return forecast_figure(forecast, forecast_charts(forecast))


def write(forecast: Forecast, folder: Path, command: str | None) -> None:
    write_forecast(forecast, folder, command, forecast_charts(forecast))


def write_forecast(
    forecast: Forecast, folder: Path, command: str | None, charts: Sequence[Chart], remark: str = ""
) -> None:
    write_csv(forecast.table, folder / "forecast.csv")
    write_groups(fit_groups(forecast.fit), folder / "fit.nc")
    save_figure(forecast_figure(forecast, charts, remark), folder / "forecast.png")
    blocks = [*answer(forecast), *([Paragraph(remark)] if remark else []), *charts]
    blocks += [Heading("At each checkpoint"), checkpoint_table(forecast.table), *small_print(forecast)]
    blocks += [*reproduction(forecast.fit, command), Code(f"SHA-256 of fit.nc: {sha256(folder / 'fit.nc')}")]
    write_page(f"Forecast of {forecast.fit.metric}", blocks, folder / "report.html")


def forecast_figure(forecast: Forecast, charts: Sequence[Chart], remark: str = "") -> Figure:
    first = records(forecast.final)[0]
    title = f"{first['run']}: final {forecast.fit.metric} {loss_text(first['median'])}, 90% interval {span(first)}"
    if len(forecast.final) > 1:
        title = f"Forecast of {forecast.fit.metric} for {len(forecast.final)} runs"
    doubts = problem_texts(forecast.findings)
    caption = [
        *doubts[:2],
        *forecast.warnings[:2],
        _reach(forecast),
        f"Model: {forecast.fit.model}, bayes-forecast.",
        remark,
    ]
    return figure_of(charts, title, " ".join(caption))


def answer(forecast: Forecast) -> list[Block]:
    rows, widths = records(forecast.final), interval_widths(forecast.final)
    blocks: list[Block]
    if len(rows) == 1:
        others = [f"The {width}% interval is {span(rows[0], width)}." for width in widths if width != "90"]
        blocks = [
            Answer(final_sentence(rows[0], forecast.fit.metric)),
            Paragraph(" ".join([*others, _reach(forecast)])),
        ]
    else:
        largest = max(rows, key=lambda row: row["times_largest_rung"])
        cells = [[row["run"], loss_text(row["median"]), *(span(row, width) for width in widths)] for row in rows]
        header = ["run", "final median", *(f"{width}% interval" for width in widths)]
        blocks = [
            Answer(final_sentence(largest, forecast.fit.metric)),
            Table(header, cells, 1),
            Paragraph(_reach(forecast)),
        ]
    return [*blocks, *problem_alerts(forecast.findings), *map(Alert, forecast.warnings)]


def _reach(forecast: Forecast) -> str:
    times = forecast.final["times_largest_rung"].max()
    who = "The hero" if len(forecast.final) == 1 else "The largest run"
    amount = f"{times:,.0f}" if times >= 10 else f"{times:.2g}"
    return f"{who} has {amount} times the compute of the largest of {len(forecast.fit.ladder.plans)} rungs."


def flops_text(value: float) -> str:
    return f"{value:.3g}".replace("e+", "e")


def forecast_charts(forecast: Forecast) -> list[Chart]:
    along = forecast.hero.has_curves and len(forecast.table) > len(forecast.final)
    return [ladder_chart(forecast), *([hero_chart(forecast)] if along else [])]


def ladder_chart(forecast: Forecast) -> Chart:
    layers, tips = rung_layers(forecast.fit.ladder)
    flops = forecast.hero.flops[forecast.table["run"]].to_numpy() * forecast.table["progress"]
    hero, hero_tips = hero_layers(forecast.table.assign(x=flops))
    return Chart(
        "From the ladder to the hero",
        "compute spent (FLOPs)",
        forecast.fit.metric,
        layers + hero,
        tips + hero_tips,
        log_x=True,
        x_text=flops_text,
    )


def hero_chart(forecast: Forecast) -> Chart:
    layers, tips = hero_layers(forecast.table.assign(x=forecast.table["tokens"]))
    return Chart("Along the hero run", "tokens", forecast.fit.metric, layers, tips, x_text=format_count)


def rung_layers(ladder: Ladder) -> tuple[list[Layer], list[Tip]]:
    """Each rung's loss against the compute spent, with a dot where it ends."""
    rows = ladder.checkpoints[["run", "loss"]].assign(progress=ladder.progress)
    layers: list[Layer] = []
    tips, ends, flops = [], [], ladder.flops
    for name, run in rows.groupby("run", observed=True):
        run = past_the_start(run)
        run = run.iloc[np.unique(np.linspace(len(run) - 1, 0, MOST_POINTS).astype(int))]
        progress, loss = run["progress"].to_numpy(), run["loss"].to_numpy()
        x = flops[name] * progress
        layers += [Line(x, loss, GREY, 1.3)] if len(x) > 1 else []
        ends.append((x[-1], loss[-1]))
        tips += [
            Tip(x[i], loss[i], f"{name} at {progress[i]:.0%}\n{loss_text(loss[i])}")
            for i in range(len(x) - 1, -1, -max(1, len(x) // 10))
        ]
    end_x, end_y = np.transpose(ends)
    return [*layers, Dots(end_x, end_y, "#55606e", 4.5, f"{len(ends)} rungs")], tips


def hero_layers(table: pd.DataFrame) -> tuple[list[Layer], list[Tip]]:
    runs = [past_the_start(run) for _, run in table.sort_values("x").groupby("run", sort=False)]
    few = len(runs) <= len(PALETTE)
    layers, tips = [], []
    for run, colour in zip(runs, cycle(PALETTE if few else PALETTE[:1])):
        label = run["run"].iloc[0] if few and len(runs) > 1 else "forecast (median)"
        layers += interval_layers(run["x"], run, colour, label)
        tips += checkpoint_tips(run["x"], run)
    return layers, tips


def past_the_start(run: pd.DataFrame) -> pd.DataFrame:
    return run[run["progress"] >= EARLIEST_SHOWN * run["progress"].max()]
