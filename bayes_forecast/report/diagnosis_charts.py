"""The charts of a diagnosis."""

from itertools import cycle

import numpy as np
import pandas as pd

from bayes_forecast.checks.identification import free_exponents
from bayes_forecast.diagnostics.diagnosis import Diagnosis
from bayes_forecast.intervals import loss_text, records
from bayes_forecast.model.priors import Z_90
from bayes_forecast.report.charts import BLUE, GREY, PALETTE, RED, Band, Chart, Dots, Layer, Line, Tip, interval_layers
from bayes_forecast.report.common import span
from bayes_forecast.report.forecast import flops_text

SHARE_TEXT = "{:.0%}".format
MOST_BANDS = 30


def fit_charts(diagnosis: Diagnosis) -> list[Chart]:
    along = [_residual_chart(diagnosis)] if diagnosis.fit.ladder.has_curves else []
    return [_replication_chart(diagnosis), _rung_chart(diagnosis), *along]


def exponent_charts(diagnosis: Diagnosis) -> list[Chart]:
    """Prior against posterior for each exponent of the heaviest variant. The priors are log-normal."""
    from arviz_stats.base import array_stats

    member = diagnosis.fit.members[0]
    layers: list[Layer] = []
    for name, colour in zip(free_exponents(member), cycle(PALETTE)):
        low, high = np.log(member.model.prior.ends(name))
        z, spread = np.linspace(-3, 3, 80), (high - low) / (2 * Z_90)
        values = np.exp((low + high) / 2 + spread * z)
        density = np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * spread * values)
        grid, fitted, _ = array_stats.kde(member.samples[name].ravel(), grid_len=100)
        layers += [Line(values, density, colour, 1.3, True, f"{name}, prior"), Line(grid, fitted, colour, label=name)]
    return [Chart("Exponents: prior against posterior", "exponent", "density", layers)] if layers else []


def sensitivity_charts(diagnosis: Diagnosis) -> list[Chart]:
    axes = [
        ("Final loss against the floor", "floor", "floor", diagnosis.by_floor),
        ("Final loss against the priors' strength", "strength", "power of the priors", diagnosis.by_prior_strength),
    ]
    charts = []
    for title, column, label, table in axes:
        tips = [
            Tip(row[column], row["median"], f"{column} {row[column]:.4g}\n{loss_text(row['median'])} ({span(row)})")
            for row in records(table)
        ]
        if tips:
            layers = interval_layers(table[column], table, label="median")
            charts.append(Chart(title, label, f"final {diagnosis.fit.metric}", layers, tips))
    return charts


def run_bands(table: pd.DataFrame, flops: pd.Series, colour: str, label: str) -> tuple[list[Layer], list[Tip]]:
    """Each run's 90% interval against the compute spent, under the losses that were measured."""
    table = table.assign(x=flops[table["run"]].to_numpy() * table["progress"]).sort_values("x")
    runs = [run for _, run in table.groupby("run", sort=False)]
    if len(runs) > MOST_BANDS or len(runs) == len(table):
        runs = [table.groupby("run").tail(1)]
    opacity = 0.25 if len(runs) <= 8 else 0.1
    layers: list[Layer] = [
        Band(run["x"], run["lower_90"], run["upper_90"], colour, opacity, label, bars=run["run"].is_unique)
        for run in runs
    ]
    shown = pd.concat(runs)
    tips = [
        Tip(row["x"], row["loss"], f"{_place(row)}\nmeasured {loss_text(row['loss'])}\n90%: {span(row)}")
        for row in records(shown)
    ]
    return [*layers, Dots(shown["x"], shown["loss"], size=3.5, label="measured")], tips


def _replication_chart(diagnosis: Diagnosis) -> Chart:
    ladder = diagnosis.fit.ladder
    layers, tips = run_bands(diagnosis.residuals, ladder.flops, BLUE, "90% of simulated ladders")
    title = "The ladder against the fit's simulations"
    return Chart(title, "compute spent (FLOPs)", ladder.metric, layers, tips, log_x=True, x_text=flops_text)


def _rung_chart(diagnosis: Diagnosis) -> Chart:
    rungs = diagnosis.rungs.assign(x=diagnosis.fit.ladder.flops[diagnosis.rungs["run"]].to_numpy())
    usual, off = rungs[~rungs["off_trend"]], rungs[rungs["off_trend"]]
    layers: list[Layer] = [_zero_line(rungs["x"]), Dots(usual["x"], usual["residual"], BLUE, 6, "on trend")]
    layers += [Dots(off["x"], off["residual"], RED, 8, f"off trend: {', '.join(off['run'])}")] if len(off) else []
    tips = [
        Tip(row["x"], row["residual"], f"{row['run']}\n{row['residual']:+.2f}%, {row['sigmas']:+.1f} sigma")
        for row in records(rungs)
    ]
    reach = 1.15 * max(rungs["residual"].abs().max(), 2.0)  # a healthy ladder should look flat
    title, y_label = "Each rung's end against the other rungs", "above their prediction (%)"
    return Chart(title, "compute (FLOPs)", y_label, layers, tips, True, flops_text, (-reach, reach))


def _residual_chart(diagnosis: Diagnosis) -> Chart:
    table, off = diagnosis.residuals, set(diagnosis.rungs["run"][diagnosis.rungs["off_trend"]])
    few = len(diagnosis.rungs) <= len(PALETTE)
    layers: list[Layer] = [_zero_line(table["progress"])]
    for (name, run), colour in zip(table.groupby("run", sort=False), cycle(PALETTE)):
        colour, label = (colour, name) if few else (RED, "off trend") if name in off else (BLUE, "")
        layers.append(Line(run["progress"], run["residual"], colour, 1.6 if label else 0.7, label=label))
    tips = [Tip(row["progress"], row["residual"], f"{_place(row)}\n{row['residual']:+.2f}%") for row in records(table)]
    return Chart("Residuals along the run", "share of the run", "above the law (%)", layers, tips, x_text=SHARE_TEXT)


def _zero_line(x: pd.Series) -> Line:
    return Line([x.min(), x.max()], [0, 0], GREY, 1, dashed=True)


def _place(row: dict) -> str:
    return f"{row['run']} at {row['progress']:.0%}"
