"""The charts of a forecast: the ladder with the hero far beyond it, and the hero up close."""

from itertools import cycle

import numpy as np
import pandas as pd

from bayes_forecast.analysis.forecast import Forecast, loss_text
from bayes_forecast.presentation.charts import GREY, PALETTE, Chart, Dots, Layer, Line, Tip, interval_layers
from bayes_forecast.presentation.common import checkpoint_tips
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import Ladder

EARLIEST_SHOWN = 0.045  # the steep start of a run would flatten the rest
MOST_POINTS = 100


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
