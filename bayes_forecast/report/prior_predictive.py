"""The curves that the priors expect."""

import numpy as np
import pandas as pd

from bayes_forecast.checks.prior_predictive import PriorPredictive
from bayes_forecast.formatting import flops_text
from bayes_forecast.intervals import records
from bayes_forecast.model.variants import USER_REASON, Variant
from bayes_forecast.report.blocks import Answer, Block, Files, Report, Table
from bayes_forecast.report.charts import (
    BLUE,
    GREY,
    Chart,
    Dots,
    Layer,
    Line,
    Sheet,
    interval_layers,
)
from bayes_forecast.report.common import COMPUTE_SPENT, EARLIEST_SHOWN, alerts, small_print
from bayes_forecast.report.diagnosis import run_bands, share_text
from bayes_forecast.sentences import captions

FILES = Files("prior", page=None, figure="prior.png", others=("prior.csv",))
CURVES_SHOWN = 15


def summary(prior: PriorPredictive) -> list[Block]:
    return [
        *map(Answer, prior._headline()),
        *alerts(prior),
        _priors_table(prior.variant),
        *small_print(prior),
    ]


def report(prior: PriorPredictive) -> Report:
    table = prior.table
    is_rung = table["loss"].notna()
    name = prior.hero.flops.idxmax()
    hero = table[~is_rung & (table["run"] == name) & (table["progress"] >= EARLIEST_SHOWN)]
    hero = hero.sort_values("progress")

    layers, _ = run_bands(table[is_rung], prior.ladder.flops, GREY, "rungs, 90% interval")
    spent = prior.hero.flops[name] * hero["progress"]
    layers += interval_layers(spent, hero, label=f"{name} (median)")
    title, metric = "From the ladder to the hero", prior.ladder.metric
    charts = [Chart(title, COMPUTE_SPENT, metric, layers, log_x=True, x_text=flops_text)]
    if len(hero) > 1:
        charts.append(_curves_chart(prior, hero))

    (final,) = records(prior.final[prior.final["run"] == name])
    caption = captions.credit(prior.variant.name)
    figure = Sheet(charts, captions.prior_title(final), caption, findings=prior.findings)
    return Report(figure.title, charts, figure, {"prior.csv": table})


def _priors_table(variant: Variant) -> Table:
    rows = []
    for name, prior in variant.priors.items():
        if name != "floor_share" or variant.floor is None:
            rows.append([name, str(prior), prior.reason])
    if variant.floor:
        ends = " to ".join(f"{end:g}" for end in np.ravel(variant.floor))
        rows.append(["floor", ends, USER_REASON])
    return Table(["prior", "90% range", "reason"], rows, text_columns=3)


def _curves_chart(prior: PriorPredictive, hero: pd.DataFrame) -> Chart:
    progress = hero["progress"]
    curves = prior.draws["loss"].values[:CURVES_SHOWN, hero.index]
    layers: list[Layer] = [Line(progress, curve, BLUE, 0.8, label="one draw") for curve in curves]
    layers.append(Dots(progress, hero["median"], size=3, label="median"))
    title = "Hero curves drawn from the priors"
    return Chart(title, "share of the run", prior.ladder.metric, layers, x_text=share_text)
