"""A diagnosis of a fit."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.checks.diagnosis import Diagnosis
from bayes_forecast.checks.predictive import free_exponents
from bayes_forecast.fitting import Fit
from bayes_forecast.formatting import flops_text, loss_text
from bayes_forecast.inference.datatree import sampler_groups
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.intervals import (
    Row,
    estimate_text,
    interval_levels,
    records,
    span,
)
from bayes_forecast.notes import listed, problems
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import (
    Alert,
    Answer,
    Block,
    Bullets,
    Files,
    Heading,
    Paragraph,
    Report,
    Table,
    charts_among,
    section,
)
from bayes_forecast.report.charts import (
    BLUE,
    GREY,
    PALETTE,
    RED,
    Band,
    Chart,
    Dots,
    Layer,
    Level,
    Line,
    Sheet,
    Tip,
    interval_layers,
    tips_at,
)
from bayes_forecast.report.common import problem_alerts, provenance
from bayes_forecast.sentences import captions
from bayes_forecast.sentences import diagnosis as say
from bayes_forecast.sentences.forecast import final_sentence

if TYPE_CHECKING:
    from bayes_forecast.report.blocks import Content

FILES = Files(
    "diagnose",
    "diagnosis.html",
    "diagnosis.png",
    ("ranks.png", "energy.png", "parameters.csv", "rungs.csv", "residuals.csv"),
)
FIT_TOPICS = ("held_out", "fit", "rungs", "spikes", "columns")
MOST_BANDS = 30
MOST_NAMES = 6
MOST_HELD_OUT = 4
DENSITY_DRAWS = 100_000
share_text = "{:.0%}".format


def summary(diagnosis: Diagnosis) -> list[Block]:
    return _blocks(diagnosis, for_page=False)


def report(diagnosis: Diagnosis) -> Report:
    fit = diagnosis.fit
    blocks = _blocks(diagnosis, for_page=True)
    charts = charts_among(blocks)
    columns = 3 if len(charts) > 4 else 2
    caption = captions.credit(fit.model)
    figure = Sheet(charts, diagnosis.verdict, caption, columns, findings=diagnosis.findings)
    contents = {
        "parameters.csv": diagnosis.parameters,
        "rungs.csv": diagnosis.rungs,
        "residuals.csv": diagnosis.residuals,
        **_sampler_plots(fit),
    }
    title = f"Diagnosis of the fit to {fit.metric}"
    return Report(title, blocks, figure, contents, provenance(fit))


def run_bands(
    table: pd.DataFrame, flops: pd.Series, colour: str, label: str
) -> tuple[list[Layer], list[Tip]]:
    """Each run's 90% interval against the compute spent, under the losses that were measured."""
    table = table.assign(x=flops[table["run"]].to_numpy() * table["progress"]).sort_values("x")
    runs = [run for _, run in table.groupby("run", sort=False)]
    if len(runs) > MOST_BANDS or len(runs) == len(table):
        runs = [table.groupby("run").tail(1)]
    opacity = 0.25 if len(runs) <= len(PALETTE) else 0.1
    layers: list[Layer] = []
    for run in runs:
        low, high = run["lower_90"], run["upper_90"]
        layers.append(Band(run["x"], low, high, colour, opacity, label, bars=run["run"].is_unique))
    shown = pd.concat(runs)
    layers.append(Dots(shown["x"], shown["loss"], size=3.5, label="measured"))
    return layers, _measured_tips(shown)


def _blocks(diagnosis: Diagnosis, *, for_page: bool) -> list[Block]:
    fit = diagnosis.fit
    blocks: list[Block] = [
        Answer(diagnosis.verdict),
        *problem_alerts(diagnosis.findings),
        *map(Alert, diagnosis.warnings),
        Heading("Did the sampler work?"),
        _findings(diagnosis, "sampler", *(remark.topic for remark in fit.remarks)),
    ]
    if for_page and "energy" in fit.main.sample_stats:
        blocks.append(Paragraph(say.SAMPLER_PLOTS))
    blocks += [Heading("Does the model fit the ladder?"), _findings(diagnosis, *FIT_TOPICS)]
    if for_page:
        blocks += [*_fit_charts(diagnosis), Paragraph(say.READING_RESIDUALS)]
    blocks.append(Heading("What did the ladder inform?"))
    blocks.append(_findings(diagnosis, "identification", "priors"))
    if for_page:
        blocks += _exponent_charts(fit.main)
    blocks += [
        _parameter_table(diagnosis, every_variant=for_page),
        Heading("What does the forecast depend on?"),
        Paragraph(final_sentence(records(diagnosis.final)[0], fit.metric)),
        _findings(diagnosis, "sensitivity"),
    ]
    if for_page:
        blocks += _sensitivity_charts(diagnosis)
    return blocks + section("What was assumed", diagnosis.assumptions)


def _findings(diagnosis: Diagnosis, *topics: str) -> Bullets:
    findings = [finding for finding in diagnosis.findings if finding.topic in topics]
    items = [captions.finding_text(each) for each in findings if each.level != "problem"]
    if problems(findings):
        items.insert(0, say.SEE_PROBLEM)
    return Bullets(items)


def _parameter_table(diagnosis: Diagnosis, *, every_variant: bool) -> Table:
    rows = diagnosis.parameters
    names = [*tables.if_several(rows, "model"), tables.text("parameter")]
    if not every_variant:
        rows = rows[rows["model"] == diagnosis.fit.main.name]
    three_digits = "{:.3g}".format
    columns = [
        *names,
        tables.Column("prior (90%)", partial(span, prefix="prior_", style=three_digits)),
        tables.Column("posterior (90%)", partial(span, style=three_digits)),
        tables.number("informed", lambda informed: "yes" if informed else "no"),
        tables.number("r_hat", "{:.3f}", "R-hat"),
        tables.number("ess_bulk", "{:,.0f}", "ESS"),
    ]
    return tables.table(rows, columns)


def _fit_charts(diagnosis: Diagnosis) -> list[Chart]:
    charts = [_replication_chart(diagnosis), _rung_chart(diagnosis)]
    if len(diagnosis.held_out):
        charts.insert(0, _held_out_chart(diagnosis))
    if diagnosis.fit.ladder.has_curves:
        charts.append(_along_runs(diagnosis, "residual", "Residuals around the law"))
        title = "Residuals after the Gaussian process"
        charts.append(_along_runs(diagnosis, "residual_after_gp", title))
    else:
        charts.append(_final_residual_chart(diagnosis))
    return [*charts, _loo_pit_chart(diagnosis)]


def _exponent_charts(posterior: Posterior) -> list[Chart]:
    """Prior against posterior for each exponent."""
    from arviz_stats.base import array_stats

    prior = posterior.model.prior.draw(DENSITY_DRAWS, np.random.default_rng(0))
    layers: list[Layer] = []
    for name, colour in zip(free_exponents(posterior), cycle(PALETTE)):
        without_tail = prior[name][prior[name] < np.quantile(prior[name], 0.999)]
        grid, density, _ = array_stats.kde(without_tail, grid_len=100)
        layers.append(Line(grid, density, colour, 1.3, dashed=True, label=f"{name}, prior"))
        grid, density, _ = array_stats.kde(posterior.samples[name].ravel(), grid_len=100)
        layers.append(Line(grid, density, colour, label=name))
    if not layers:
        return []
    return [Chart("Exponents: prior against posterior", "exponent", "density", layers)]


def _sensitivity_charts(diagnosis: Diagnosis) -> list[Chart]:
    axes = [
        (diagnosis.by_floor, "floor", "the floor", "floor"),
        (diagnosis.by_prior_strength, "strength", "the priors' strength", "power of the priors"),
    ]
    y_label = f"final {diagnosis.fit.metric}"
    charts = []
    for table, column, subject, x_label in axes:
        if len(table) > 1:
            texts = [f"{column} {row[column]:.4g}\n{estimate_text(row)}" for row in records(table)]
            tips = tips_at(table[column], table["median"], texts)
            layers = interval_layers(table[column], table, label="median")
            charts.append(Chart(f"Final loss against {subject}", x_label, y_label, layers, tips))
    return charts


def _replication_chart(diagnosis: Diagnosis) -> Chart:
    """Each rung's end, relative to its simulations, so that any number of rungs can be read."""
    ends = diagnosis.residuals.groupby("run").tail(1)
    ends = ends.assign(flops=diagnosis.fit.ladder.flops[ends["run"]].to_numpy())
    ends = ends.sort_values("flops").assign(x=np.arange(1, len(ends) + 1))
    percent = 100 * (ends[["loss", *interval_levels()]].div(ends["median"], axis=0) - 1)
    bars = len(ends) <= MOST_BANDS
    layers: list[Layer] = [Level(0)]
    for width, opacity in ((90, 0.18), (50, 0.32)):
        low, high = percent[f"lower_{width}"], percent[f"upper_{width}"]
        layers.append(Band(ends["x"], low, high, BLUE, opacity, f"{width}% of simulations", bars))
    layers.append(Dots(ends["x"], percent["loss"], size=4, label="measured"))
    tips = [replace(tip, y=y) for tip, y in zip(_measured_tips(ends), percent["loss"], strict=True)]
    named = len(ends) <= MOST_NAMES
    limit = percent.abs().max(axis=None)
    return Chart(
        "Each rung's end against simulated ladders",
        "" if named else "rungs, in order of compute",
        "above the simulations' median (%)",
        layers,
        tips,
        y_range=(-1.1 * limit, 1.7 * limit),  # the legend goes above the bars
        x_names=list(ends["run"]) if named else (),
    )


def _rung_chart(diagnosis: Diagnosis) -> Chart:
    rungs = diagnosis.rungs
    rungs = rungs.assign(x=diagnosis.fit.ladder.flops[rungs["run"]].to_numpy())
    usual = rungs[~rungs["off_trend"]]
    off = rungs[rungs["off_trend"]].sort_values("sigmas", key=np.abs, ascending=False)
    layers: list[Layer] = [Level(0), Dots(usual["x"], usual["residual"], BLUE, 6, "fitted")]
    if len(off):
        label = f"left out: {listed(off['run'], 2)}"
        layers.append(Dots(off["x"], off["residual"], RED, 8, label))
    texts = [
        f"{row['run']}\n{row['residual']:+.2f}%, {row['sigmas']:+.1f} sigma"
        for row in records(rungs)
    ]
    limit = 1.15 * max(rungs["residual"].abs().max(), 2.0)  # a healthy ladder should look flat
    return Chart(
        "Each rung's end against the other rungs",
        "compute (FLOPs)",
        "above their prediction (%)",
        layers,
        tips_at(rungs["x"], rungs["residual"], texts),
        log_x=True,
        x_text=flops_text,
        y_range=(-limit, limit),
    )


def _along_runs(diagnosis: Diagnosis, column: str, title: str) -> Chart:
    """A line for each run. Of many, the largest few have a colour, and the others are grey."""
    table = diagnosis.residuals
    runs = dict(list(table.groupby("run")))
    largest_first = diagnosis.fit.ladder.flops[list(runs)].sort_values(ascending=False).index
    coloured = largest_first if len(runs) <= len(PALETTE) else largest_first[:MOST_HELD_OUT]
    layers: list[Layer] = [Level(0)]
    for name in largest_first[len(coloured) :]:
        layers.append(Line(runs[name]["progress"], runs[name][column], GREY, 0.6, label="smaller"))
    for name, colour in zip(coloured, PALETTE, strict=False):
        layers.append(Line(runs[name]["progress"], runs[name][column], colour, 1.6, label=name))
    texts = [f"{_place(row)}\n{row[column]:+.2f}%" for row in records(table)]
    tips = tips_at(table["progress"], table[column], texts)
    return Chart(title, "share of the run", "residual (%)", layers, tips, x_text=share_text)


def _final_residual_chart(diagnosis: Diagnosis) -> Chart:
    table = diagnosis.residuals
    flops = diagnosis.fit.ladder.flops[table["run"]].to_numpy()
    layers: list[Layer] = [
        Level(0),
        Dots(flops, table["residual"], GREY, 5, "around the law"),
        Dots(flops, table["residual_after_gp"], BLUE, 5, "after the Gaussian process"),
    ]
    texts = [f"{row['run']}\n{row['residual_after_gp']:+.2f}%" for row in records(table)]
    tips = tips_at(flops, table["residual_after_gp"], texts)
    labels = ("Residuals", "compute (FLOPs)", "residual (%)")
    return Chart(*labels, layers, tips, log_x=True, x_text=flops_text)


def _loo_pit_chart(diagnosis: Diagnosis) -> Chart:
    pit = np.sort(diagnosis.residuals["loo_pit"])
    share = (np.arange(len(pit)) + 0.5) / len(pit)
    layers: list[Layer] = [
        Line([0, 1], [0, 1], GREY, 1.3, dashed=True, label="calibrated"),
        Dots(pit, share, BLUE, 3.5, "checkpoints"),
    ]
    title = "Each checkpoint given all the others"
    return Chart(title, "LOO-PIT", "share of checkpoints below", layers, y_range=(0, 1))


def _held_out_chart(diagnosis: Diagnosis) -> Chart:
    table = diagnosis.held_out
    ends = table.groupby("run", sort=False).tail(1)
    ends = ends.sort_values("sigmas", key=np.abs, ascending=False)
    title = "The largest scale, forecast from the smaller rungs"
    metric = diagnosis.fit.metric
    if len(ends) == len(table):
        shown = ends.head(MOST_BANDS // 2)
        shown = shown.assign(x=np.arange(1, len(shown) + 1))
        layers = interval_layers(shown["x"], shown, label="forecast", bars=True)
        layers.append(Dots(shown["x"], shown["loss"], RED, 5, "measured"))
        x_label = f"the worst {len(shown)} of {len(ends)} runs" if len(shown) < len(ends) else ""
        names = list(shown["run"])
        return Chart(title, x_label, metric, layers, _measured_tips(shown), x_names=names)

    shown = table[table["run"].isin(ends["run"][:MOST_HELD_OUT])].assign(x=table["progress"])
    layers = []
    for (name, run), colour in zip(shown.groupby("run", sort=False), cycle(PALETTE)):
        x = run["x"]
        layers += [
            Band(x, run["lower_90"], run["upper_90"], colour, label="90% interval of the forecast"),
            Line(x, run["median"], colour, 1.3, label="forecast"),
            Dots(x, run["loss"], colour, 5, f"{name}, measured"),
        ]
    x_label = "share of the run"
    if len(ends) > MOST_HELD_OUT:
        x_label += f" (the worst {MOST_HELD_OUT} of {len(ends)} runs)"
    return Chart(title, x_label, metric, layers, _measured_tips(shown), x_text=share_text)


def _place(row: Row) -> str:
    return f"{row['run']} at {row['progress']:.0%}"


def _measured_tips(table: pd.DataFrame) -> list[Tip]:
    texts = [
        f"{_place(row)}\nmeasured {loss_text(row['loss'])}\n90%: {span(row)}"
        for row in records(table)
    ]
    return tips_at(table["x"], table["loss"], texts)


def _sampler_plots(fit: Fit) -> "dict[str, Content]":
    """ArviZ's rank and energy plots, of the first variant that failed or else the heaviest."""
    failed = [component for component in fit.components if component.health.problems]
    posterior = failed[0] if failed else fit.main
    chains, _ = posterior.shape
    plots: dict[str, Content] = {}
    if chains > 1:
        plots["ranks.png"] = partial(_write_sampler_plot, posterior, "rank")
    if "energy" in posterior.sample_stats:
        plots["energy.png"] = partial(_write_sampler_plot, posterior, "energy")
    return plots


def _write_sampler_plot(posterior: Posterior, kind: str, path: Path) -> None:
    import arviz_plots
    from matplotlib import pyplot

    from bayes_forecast.report.drawing import plain, png

    tree = xr.DataTree.from_dict(sampler_groups(posterior))
    draw: Callable = arviz_plots.plot_energy
    height = 4.0
    if kind == "rank":
        draw = arviz_plots.plot_rank
        height = 2.4 * math.ceil(len(tree["posterior"].data_vars) / 4) + 0.5
    layout = {"figsize": (12, height), "layout": "constrained"}
    with pyplot.ioff(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="arviz_plots")
        figure = draw(tree, backend="matplotlib", figure_kwargs=layout).viz["figure"].item()
    try:
        figure.suptitle(plain(say.sampler_plot_title(posterior.name, kind)))
        path.write_bytes(png(figure))
    finally:
        pyplot.close(figure)  # ArviZ draws through pyplot, which would keep it
