"""The best setting on the way to the hero, and each scale's runs and bowl."""

from dataclasses import replace

import numpy as np
import pandas as pd

import bayes_forecast
from bayes_forecast.formatting import format_count, probability_text
from bayes_forecast.intervals import estimate_text, records, summarise
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import Answer, Block, Heading, Paragraph, Report, Table
from bayes_forecast.report.charts import (
    BLUE,
    GREEN,
    INK,
    ORANGE,
    RED,
    Band,
    Chart,
    Dots,
    Layer,
    Line,
    Sheet,
    interval_layers,
    tips_at,
)
from bayes_forecast.report.common import alerts, all_small_print, small_print, with_shared_legend
from bayes_forecast.report.decision import decision_files
from bayes_forecast.results import cautions
from bayes_forecast.sentences import tuning as say
from bayes_forecast.tuning.model import run_variance
from bayes_forecast.tuning.result import Tuning

FILES = decision_files("tune", "tune_costs.csv")
MOST_PANELS = 12
POINTS = 25  # along a curve
HIGHEST_EXCESS = 12.0  # percent: where the axis of a bowl ends at the latest


def summary(result: Tuning) -> list[Block]:
    return [*_answer(result), *small_print(result)]


def report(result: Tuning) -> Report:
    run = result.hero.flops.idxmax()
    plans = result.hero.plans
    setting = result._costs(run)["recommended"]
    title = say.title(run, plans.loc[run].to_dict(), setting, len(plans))
    optima = optimum_charts(result, run)
    bowls, caption = _bowl_charts(result, MOST_PANELS - len(optima))
    charts = [*optima, *bowls]
    figure = Sheet(charts, title, " ".join([*cautions(result), caption]), findings=result.findings)
    blocks = [*_answer(result), *optima]
    if len(result.to_add):
        blocks += [Heading("Runs to add"), _to_add_table(result)]
    blocks += [
        Heading("The sweep"),
        _scales_table(result),
        Paragraph(caption),
        *bowls,
        Heading("The model's parameters"),
        _parameters_table(result),
        *all_small_print(result),
    ]
    files = {"tune.csv": result.table, "tune_costs.csv": result.costs}
    source = say.provenance(result._fit.seed, bayes_forecast.__version__)
    return Report(title, blocks, figure, files, source)


def _answer(result: Tuning) -> list[Block]:
    best = tables.interval_table(
        result.table,
        [*tables.if_several(result.table, "run"), tables.text("setting")],
        [tables.number("recommended", say.value_text)],
        median="best (median)",
        style=say.value_text,
    )
    return [*map(Answer, result._headline()), *alerts(result), best, costs_table(result)]


def costs_table(result: Tuning) -> Table:
    costs = result.costs
    return tables.interval_table(
        costs,
        [
            *tables.if_several(costs, "run"),
            tables.text("choice"),
            *map(tables.minor, _setting_columns(costs)),
        ],
        [tables.number("probability_diverges", probability_text, "risk of divergence")],
        median="loss above the best",
        style=say.percent_text,
        widths=["90"],
    )


def _setting_columns(rows: pd.DataFrame) -> list[tables.Column]:
    stated = [name for name in say.SETTING_NAMES if rows[name].notna().any()]
    return [tables.number(name, say.value_text) for name in stated]


def _scale_columns() -> list[tables.Column]:
    size = tables.number("params", format_count)
    return [size, tables.number("total_tokens", format_count, "tokens")]


def _to_add_table(result: Tuning) -> Table:
    return tables.table(result.to_add, [*_scale_columns(), *_setting_columns(result.to_add)])


def _scales_table(result: Tuning) -> Table:
    rows = result.scales.drop_duplicates("scale")
    columns = [*_scale_columns(), tables.number("runs", "{}"), tables.number("diverged", "{}")]
    for setting, own in result.scales.groupby("setting", sort=False):
        texts = [estimate_text(row, style=say.value_text) for row in records(own)]
        rows = rows.assign(**{setting: texts})
        columns.append(tables.number(setting, str, f"best {setting} (90%)"))
    return tables.table(rows, columns)


def _parameters_table(result: Tuning) -> Table:
    return tables.interval_table(
        result.parameters,
        [tables.text("parameter"), tables.text("reason", "why this prior")],
        [tables.number("prior", str, "prior (90%)")],
        style="{:.2f}".format,
        widths=["90"],
    )


def optimum_charts(result: Tuning, run: str) -> list[Chart]:
    """For each setting, its best value from the smallest scale through the largest to this run."""
    fit = result._fit
    plan = result.hero.plans.loc[run]
    _, fixed_batch = fit.octaves(plan)
    scales = fit.model.sweep.scales[["params", "total_tokens"]].to_numpy(float)
    stops = np.log([scales[0], scales[-1], [plan["params"], plan["total_tokens"]]])
    log_compute, distinct = np.unique(stops.sum(axis=1), return_index=True)
    along = np.unique(np.r_[np.linspace(log_compute[0], log_compute[-1], POINTS), log_compute])
    sizes = np.exp(np.interp(along, log_compute, stops[distinct, 0]))
    surfaces = list(map(fit.at, sizes, np.exp(along) / sizes))
    best = {
        "peak_lr": [surface.best_rate(fixed_batch) for surface in surfaces],
        "batch_tokens": [surface.best_batch for surface in surfaces],
    }
    hero_flops = [6 * plan["params"] * plan["total_tokens"]]

    charts: list[Chart] = []
    for setting, hero in result._best(run).items():
        draws = fit.model.natural(setting, np.transpose(best[setting]))
        band = pd.DataFrame(summarise(np.log10(draws)))
        own = result.scales[result.scales["setting"] == setting]
        flops = 6 * own["params"] * own["total_tokens"]
        heights = np.log10(own["median"].to_numpy())
        title = f"Best {say.SETTING_NAMES[setting]}"
        if setting == "peak_lr" and fixed_batch is not None:
            title += " at the hero's batch"
            rates = [fit.at_scale(scale).best_rate(fixed_batch) for scale in own["scale"]]
            heights = np.log10(fit.model.natural(setting, np.median(rates, axis=1)))
        layers = interval_layers(6 * np.exp(along), band, label="median")
        layers.append(Dots(flops, heights, INK, 5, "each scale's best"))
        layers.append(Dots(hero_flops, np.log10([hero["recommended"]]), GREEN, 9, "recommended"))
        if plan[setting] > 0 and plan[setting] != hero["recommended"]:
            layers.append(Dots(hero_flops, np.log10([plan[setting]]), ORANGE, 9, "planned"))
        texts = [
            f"{say.scale_text(row)}\n{say.value_text(10**height)}"
            for row, height in zip(records(own), heights, strict=True)
        ]
        tips = tips_at(flops, heights, texts)
        chart = Chart(title, "compute (FLOPs)", setting, layers, tips, True, format_count)
        charts.append(replace(chart, log10_y=True))
    return with_shared_legend(charts)


def _bowl_charts(result: Tuning, most: int) -> tuple[list[Chart], str]:
    """Of more scales than fit, some that are evenly spread, with the largest among them."""
    sweep = result._fit.model.sweep
    swept = sweep.winners.index[sweep.scales["runs"][sweep.winners.index] > 1]
    places = np.linspace(len(swept) - 1, 0, min(most, len(swept))).round().astype(int)
    charts = [_bowl_chart(result, scale) for scale in swept[places[::-1]]]
    return with_shared_legend(charts), say.bowls_shown(len(charts), len(sweep.scales))


def _bowl_chart(result: Tuning, scale: int) -> Chart:
    model = result._fit.model
    winner = model.sweep.winners.loc[scale]
    runs = model.sweep.runs
    runs = runs[runs["scale"] == scale]
    if model.sweep.varies_batch:
        runs = runs[runs["batch_tokens"] == winner["batch_tokens"]]
    healthy = runs[~runs["diverged"]]
    diverged = runs[runs["diverged"]]

    surface = result._fit.at_scale(scale)
    _, batch = result._fit.octaves(winner)
    rates = np.geomspace(runs["peak_lr"].min() / 1.3, runs["peak_lr"].max() * 1.3, POINTS)
    curves = surface.excess(model.octaves("peak_lr", rates)[:, None], batch)
    at_runs = surface.excess(model.octaves("peak_lr", healthy["peak_lr"])[:, None], batch)
    excess = healthy[["excess"]].to_numpy()
    variances = run_variance(surface.values["noise"], surface.values["misfit"], excess)
    level = np.average(excess - at_runs, axis=0, weights=1 / variances)
    bowl = summarise((curves + level).T)

    top = float(np.clip(1.5 * healthy["excess"].max(), 1, HIGHEST_EXCESS))
    heights = np.minimum(healthy["excess"], top)
    layers: list[Layer] = [
        Band(rates, bowl["lower_90"], bowl["upper_90"], BLUE),
        Line(rates, bowl["median"], BLUE, label="fitted, with 90%"),
        Dots(healthy["peak_lr"], heights, INK, label="runs"),
    ]
    if len(diverged):
        layers.append(Dots(diverged["peak_lr"], [top] * len(diverged), RED, 7, "diverged"))
    texts = [f"{name}\nloss {loss:.4f}" for name, loss in healthy["loss"].items()]
    return Chart(
        say.scale_text(winner),
        "peak learning rate",
        "loss above the best run (%)",
        layers,
        tips_at(healthy["peak_lr"], heights, texts),
        log_x=True,
        x_text=say.value_text,
        y_range=(-0.15 * top, 1.06 * top),
    )
