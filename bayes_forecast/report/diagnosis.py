"""A diagnosis in the terminal, as a figure, and as the files of its folder."""

import warnings
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_forecast.checks.diagnosis import Diagnosis
from bayes_forecast.checks.predictive import free_exponents
from bayes_forecast.fitting import Fit
from bayes_forecast.inference.datatree import sampler_groups
from bayes_forecast.intervals import final_sentence, loss_text, records
from bayes_forecast.notes import listed
from bayes_forecast.report.blocks import (
    Alert,
    Answer,
    Block,
    Bullets,
    Heading,
    Paragraph,
    Table,
    section,
)
from bayes_forecast.report.charts import (
    BLUE,
    PALETTE,
    RED,
    Band,
    Chart,
    Dots,
    Layer,
    Level,
    Line,
    Tip,
    interval_layers,
)
from bayes_forecast.report.common import finding_text, problem_alerts, reproduction, span
from bayes_forecast.report.figures import Sheet, save_figure
from bayes_forecast.report.ladder import flops_text
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import write_csv

# None shares a name with a forecast's files, so both fit in one folder.
FILES = (
    "diagnosis.html",
    "diagnosis.png",
    "ranks.png",
    "energy.png",
    "parameters.csv",
    "rungs.csv",
    "residuals.csv",
)
READING = (
    "Look for a run that parts from the others. A pattern that all runs share is no fault: a model with correlated "
    "errors learns it, and carries it to the hero."
)
SHARE_TEXT = "{:.0%}".format
MOST_BANDS, MOST_HELD_OUT = 30, 4


def summary(diagnosis: Diagnosis) -> list[Block]:
    return _blocks(diagnosis, illustrated=False)


def figure(diagnosis: Diagnosis) -> Sheet:
    charts = [*fit_charts(diagnosis), *exponent_charts(diagnosis), *sensitivity_charts(diagnosis)]
    caption, columns = (
        f"Model: {diagnosis.fit.model}, bayes-forecast.",
        {5: 3, 6: 3, 7: 4}.get(len(charts), 2),
    )
    return Sheet(charts, diagnosis.verdict, caption, columns, findings=diagnosis.findings)


def write(diagnosis: Diagnosis, folder: Path, command: str | None) -> None:
    for name in ("parameters", "rungs", "residuals"):
        write_csv(getattr(diagnosis, name), folder / f"{name}.csv")
    save_figure(figure(diagnosis), folder / "diagnosis.png")
    _write_sampler_plots(diagnosis.fit, folder)
    blocks = [*_blocks(diagnosis, illustrated=True), *reproduction(diagnosis.fit, command)]
    write_page(f"Diagnosis of the fit to {diagnosis.fit.metric}", blocks, folder / "diagnosis.html")


def _blocks(diagnosis: Diagnosis, *, illustrated: bool) -> list[Block]:
    def said(*topics: str) -> Bullets:
        own = [each for each in diagnosis.findings if each.topic in topics]
        above = ["See the problem above."] * any(each.level == "problem" for each in own)
        return Bullets([*above, *(finding_text(each) for each in own if each.level != "problem")])

    others = {each.topic for each in diagnosis.fit.remarks}
    blocks: list[Block] = [Answer(diagnosis.verdict), *problem_alerts(diagnosis.findings)]
    blocks += [
        *map(Alert, diagnosis.warnings),
        Heading("Did the sampler work?"),
        said("sampler", *others),
    ]
    has_plots = illustrated and "energy" in diagnosis.fit.main.sample_stats
    blocks += (
        [Paragraph("The rank and energy plots are in ranks.png and energy.png.")]
        if has_plots
        else []
    )
    blocks += [
        Heading("Does the model fit the ladder?"),
        said("counts", "held_out", "fit", "rungs", "spikes", "columns"),
    ]
    blocks += [*fit_charts(diagnosis), Paragraph(READING)] if illustrated else []
    blocks += [Heading("What did the ladder inform?"), said("identification", "priors")]
    blocks += exponent_charts(diagnosis) if illustrated else []
    blocks += [
        _parameter_table(diagnosis, everything=illustrated),
        Heading("What does the forecast hang on?"),
    ]
    blocks += [
        Paragraph(final_sentence(records(diagnosis.final)[0], diagnosis.fit.metric)),
        said("sensitivity"),
    ]
    blocks += sensitivity_charts(diagnosis) if illustrated else []
    return [*blocks, *section("What was assumed", diagnosis.assumptions)]


def _parameter_table(diagnosis: Diagnosis, *, everything: bool) -> Table:
    """The terminal has room for the heaviest variant alone."""
    table, members = diagnosis.parameters, diagnosis.fit.components
    table = table if everything else table[table["model"] == members[0].name]
    names = ["model", "parameter"] if members[1:] else ["parameter"]
    rows = [
        [
            *(row[name] for name in names),
            f"{row['prior_lower_90']:.3g} to {row['prior_upper_90']:.3g}",
            f"{row['lower_90']:.3g} to {row['upper_90']:.3g}",
            "yes" if row["informed"] else "no",
            f"{row['r_hat']:.3f}",
            f"{row['ess_bulk']:,.0f}",
        ]
        for row in table.to_dict("records")
    ]
    return Table(
        [*names, "prior (90%)", "posterior (90%)", "informed", "R-hat", "ESS"], rows, len(names)
    )


def fit_charts(diagnosis: Diagnosis) -> list[Chart]:
    along = [_residual_chart(diagnosis)] if diagnosis.fit.ladder.has_curves else []
    held_out = [_held_out_chart(diagnosis)] if len(diagnosis.held_out) else []
    return [*held_out, _replication_chart(diagnosis), _rung_chart(diagnosis), *along]


def exponent_charts(diagnosis: Diagnosis) -> list[Chart]:
    """Prior against posterior for each exponent of the heaviest variant."""
    from arviz_stats.base import array_stats

    member = diagnosis.fit.main
    prior = member.model.prior.draw(100_000, np.random.default_rng(0))
    layers: list[Layer] = []
    for name, colour in zip(free_exponents(member), cycle(PALETTE)):
        values, density, _ = array_stats.kde(
            prior[name][prior[name] < np.quantile(prior[name], 0.999)], grid_len=100
        )
        grid, fitted, _ = array_stats.kde(member.samples[name].ravel(), grid_len=100)
        layers += [
            Line(values, density, colour, 1.3, True, f"{name}, prior"),
            Line(grid, fitted, colour, label=name),
        ]
    return (
        [Chart("Exponents: prior against posterior", "exponent", "density", layers)]
        if layers
        else []
    )


def sensitivity_charts(diagnosis: Diagnosis) -> list[Chart]:
    axes = [
        ("Final loss against the floor", "floor", "floor", diagnosis.by_floor),
        (
            "Final loss against the priors' strength",
            "strength",
            "power of the priors",
            diagnosis.by_prior_strength,
        ),
    ]
    charts = []
    for title, column, label, table in axes:
        tips = [
            Tip(
                row[column],
                row["median"],
                f"{column} {row[column]:.4g}\n{loss_text(row['median'])} ({span(row)})",
            )
            for row in records(table)
        ]
        if tips[1:]:
            layers = interval_layers(table[column], table, label="median")
            charts.append(Chart(title, label, f"final {diagnosis.fit.metric}", layers, tips))
    return charts


def run_bands(
    table: pd.DataFrame, flops: pd.Series, colour: str, label: str
) -> tuple[list[Layer], list[Tip]]:
    """Each run's 90% interval against the compute spent, under the losses that were measured."""
    table = table.assign(x=flops[table["run"]].to_numpy() * table["progress"]).sort_values("x")
    runs = [run for _, run in table.groupby("run", sort=False)]
    if len(runs) > MOST_BANDS or len(runs) == len(table):
        runs = [table.groupby("run").tail(1)]
    opacity = 0.25 if len(runs) <= 8 else 0.1
    layers: list[Layer] = [
        Band(
            run["x"],
            run["lower_90"],
            run["upper_90"],
            colour,
            opacity,
            label,
            bars=run["run"].is_unique,
        )
        for run in runs
    ]
    shown = pd.concat(runs)
    return [*layers, Dots(shown["x"], shown["loss"], size=3.5, label="measured")], _tips(shown)


def _replication_chart(diagnosis: Diagnosis) -> Chart:
    ladder = diagnosis.fit.ladder
    layers, tips = run_bands(diagnosis.residuals, ladder.flops, BLUE, "90% of simulated ladders")
    title = "The ladder against the fit's simulations"
    return Chart(
        title, "compute spent (FLOPs)", ladder.metric, layers, tips, log_x=True, x_text=flops_text
    )


def _rung_chart(diagnosis: Diagnosis) -> Chart:
    rungs = diagnosis.rungs.assign(x=diagnosis.fit.ladder.flops[diagnosis.rungs["run"]].to_numpy())
    usual, off = rungs[~rungs["off_trend"]], rungs[rungs["off_trend"]]
    layers: list[Layer] = [Level(0), Dots(usual["x"], usual["residual"], BLUE, 6, "on trend")]
    named = f"off trend: {listed(off.sort_values('sigmas', key=np.abs, ascending=False)['run'], 2)}"
    layers += [Dots(off["x"], off["residual"], RED, 8, named)] if len(off) else []
    tips = [
        Tip(
            row["x"],
            row["residual"],
            f"{row['run']}\n{row['residual']:+.2f}%, {row['sigmas']:+.1f} sigma",
        )
        for row in records(rungs)
    ]
    reach = 1.15 * max(rungs["residual"].abs().max(), 2.0)  # a healthy ladder should look flat
    title, y_label = "Each rung's end against the other rungs", "above their prediction (%)"
    return Chart(title, "compute (FLOPs)", y_label, layers, tips, True, flops_text, (-reach, reach))


def _residual_chart(diagnosis: Diagnosis) -> Chart:
    table, off = diagnosis.residuals, set(diagnosis.rungs["run"][diagnosis.rungs["off_trend"]])
    few = len(diagnosis.rungs) <= len(PALETTE)
    layers: list[Layer] = [Level(0)]
    for (name, run), colour in zip(table.groupby("run", sort=False), cycle(PALETTE)):
        colour, label = (colour, name) if few else (RED, "off trend") if name in off else (BLUE, "")
        layers.append(
            Line(run["progress"], run["residual"], colour, 1.6 if label else 0.7, label=label)
        )
    tips = [
        Tip(row["progress"], row["residual"], f"{_place(row)}\n{row['residual']:+.2f}%")
        for row in records(table)
    ]
    return Chart(
        "Residuals along the run",
        "share of the run",
        "above the law (%)",
        layers,
        tips,
        x_text=SHARE_TEXT,
    )


def _place(row: dict) -> str:
    return f"{row['run']} at {row['progress']:.0%}"


def _held_out_chart(diagnosis: Diagnosis) -> Chart:
    table, ladder = diagnosis.held_out, diagnosis.fit.ladder
    ends, title = (
        table.groupby("run", sort=False).tail(1),
        "The largest scale, forecast from the smaller rungs",
    )
    ends = ends.sort_values("sigmas", key=np.abs, ascending=False)
    layers: list[Layer] = []
    if len(ends) == len(table):
        ends = ends.head(MOST_BANDS // 2)
        shown, names = ends.assign(x=np.arange(1, len(ends) + 1)), list(ends["run"])
        layers = [*interval_layers(shown["x"], shown, label="forecast", bars=True)]
        layers.append(Dots(shown["x"], shown["loss"], RED, 5, "measured"))
        label = "" if len(ends) == len(table) else f"the worst {len(ends)} of {len(table)} runs"
        return Chart(title, label, ladder.metric, layers, _tips(shown), x_names=names)
    shown = table[table["run"].isin(ends["run"][:MOST_HELD_OUT])].assign(x=table["progress"])
    for (name, run), colour in zip(shown.groupby("run", sort=False), PALETTE, strict=False):
        layers.append(
            Band(
                run["x"],
                run["lower_90"],
                run["upper_90"],
                colour,
                0.18,
                "90% interval of the forecast",
            )
        )
        layers.append(Line(run["x"], run["median"], colour, 1.3, label="forecast"))
        layers.append(Dots(run["x"], run["loss"], colour, 5, f"{name}, measured"))
    cut = f" (the worst {MOST_HELD_OUT} of {len(ends)} runs)" * (len(ends) > MOST_HELD_OUT)
    return Chart(
        title, f"share of the run{cut}", ladder.metric, layers, _tips(shown), x_text=SHARE_TEXT
    )


def _tips(table: pd.DataFrame) -> list[Tip]:
    return [
        Tip(
            row["x"],
            row["loss"],
            f"{_place(row)}\nmeasured {loss_text(row['loss'])}\n90%: {span(row)}",
        )
        for row in records(table)
    ]


def _write_sampler_plots(fit: Fit, folder: Path) -> None:
    """ArviZ's rank and energy plots, of the first variant whose sampler failed or else the heaviest."""
    import arviz_plots
    import xarray as xr
    from matplotlib import pyplot

    from bayes_forecast.report.drawing import plain, png

    member = next((member for member in fit.components if member.health.problems), fit.main)
    tree = xr.DataTree.from_dict(sampler_groups(member))
    height = 2.4 * -(-len(tree["posterior"].data_vars) // 4) + 0.5
    plots: list[tuple[str, Callable, float, str]] = [
        (
            "ranks.png",
            arviz_plots.plot_rank,
            height,
            "chains that agree stay near zero, with no dots",
        )
    ]
    plots *= member.shape[0] > 1
    if "energy" in member.sample_stats:
        plots.append(
            (
                "energy.png",
                arviz_plots.plot_energy,
                4.0,
                "the two curves should be alike, and BFMI over 0.3",
            )
        )
    for name, draw, height, reading in plots:
        with pyplot.ioff(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning, module="arviz_plots")
            drawn = draw(
                tree,
                backend="matplotlib",
                figure_kwargs={"figsize": (12, height), "layout": "constrained"},
            )
        figure = drawn.viz["figure"].item()
        try:
            figure.suptitle(plain(f"Sampler of {member.name}: {reading}"))
            (folder / name).write_bytes(png(figure))
        finally:
            pyplot.close(figure)  # ArviZ draws through pyplot, which would keep it
