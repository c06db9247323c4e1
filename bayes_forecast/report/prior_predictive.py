"""Prior predictive curves in the terminal, as a figure, and as files."""

from pathlib import Path

import numpy as np

from bayes_forecast.checks.prior_predictive import PriorPredictive
from bayes_forecast.intervals import loss_text, records
from bayes_forecast.model.variants import USER_REASON
from bayes_forecast.report.blocks import Answer, Block, Table
from bayes_forecast.report.charts import BLUE, GREY, Chart, Dots, Layer, Line, interval_layers
from bayes_forecast.report.common import alerts, small_print, span
from bayes_forecast.report.diagnosis import SHARE_TEXT, run_bands
from bayes_forecast.report.figures import Sheet, save_figure
from bayes_forecast.report.ladder import EARLIEST_SHOWN, flops_text
from bayes_forecast.report.text import write_csv

FILES = ("prior.csv", "prior.png")
CURVES_SHOWN = 15


def summary(prior: PriorPredictive) -> list[Block]:
    ranges = [
        [name, str(each), each.reason]
        for name, each in prior.variant.priors.items()
        if name != "floor_share" or prior.variant.floor is None
    ]
    ranges += (
        [["floor", " to ".join(f"{end:g}" for end in np.ravel(prior.variant.floor)), USER_REASON]]
        if prior.variant.floor
        else []
    )
    return [
        *map(Answer, prior._headline()),
        *alerts(prior),
        Table(["prior", "90% range", "reason"], ranges, text_columns=3),
        *small_print(prior),
    ]


def figure(prior: PriorPredictive) -> Sheet:
    metric, is_rung = prior.ladder.metric, prior.table["loss"].notna()
    name = prior.hero.flops.idxmax()
    hero = prior.table[~is_rung & (prior.table["run"] == name)].sort_values("progress")
    hero = hero[hero["progress"] >= EARLIEST_SHOWN]
    layers, _ = run_bands(prior.table[is_rung], prior.ladder.flops, GREY, "rungs, 90% interval")
    layers += interval_layers(
        prior.hero.flops[name] * hero["progress"], hero, label=f"{name} (median)"
    )
    charts = [
        Chart(
            "From the ladder to the hero",
            "compute spent (FLOPs)",
            metric,
            layers,
            (),
            True,
            flops_text,
        )
    ]
    if len(hero) > 1:
        curves = prior.draws["loss"].values[:CURVES_SHOWN, hero.index]
        drawn: list[Layer] = [
            Line(hero["progress"], curve, BLUE, 0.8, label="one draw") for curve in curves
        ]
        drawn.append(Dots(hero["progress"], hero["median"], size=3, label="median"))
        charts.append(
            Chart(
                "Hero curves drawn from the priors",
                "share of the run",
                metric,
                drawn,
                x_text=SHARE_TEXT,
            )
        )
    final = records(prior.final[prior.final["run"] == name])[0]
    title = (
        f"Before any fit, {name} ends at {loss_text(final['median'])}, 90% interval {span(final)}"
    )
    return Sheet(
        charts, title, f"Model: {prior.variant.name}, bayes-forecast.", findings=prior.findings
    )


def write(prior: PriorPredictive, folder: Path, command: str | None) -> None:
    write_csv(prior.table, folder / "prior.csv")
    save_figure(figure(prior), folder / "prior.png")
