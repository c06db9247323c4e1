"""A comparison of model variants."""

from functools import partial
from itertools import cycle

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_forecast.evaluation.comparison import COMBINATION, Comparison
from bayes_forecast.formatting import format_count, loss_text
from bayes_forecast.intervals import Row, records, span
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import (
    Answer,
    Block,
    Files,
    Heading,
    Paragraph,
    Report,
    Table,
    charts_among,
    section,
)
from bayes_forecast.report.charts import (
    INK,
    PALETTE,
    Band,
    Chart,
    Dots,
    Layer,
    Line,
    Range,
    Sheet,
    Tip,
    padded,
    tips_at,
)
from bayes_forecast.report.common import alerts, all_small_print, provenance, small_print
from bayes_forecast.sentences import captions
from bayes_forecast.sentences import comparison as sentences

FILES = Files(
    "compare",
    "report.html",
    "comparison.png",
    ("comparison.csv", "held_out.csv", "final.csv", "fit.nc"),
)
FARTHEST_SHOWN = 4  # times the range of the best variant, so that a wild one squashes no chart


def summary(comparison: Comparison) -> list[Block]:
    return [*_blocks(comparison), *small_print(comparison, with_fit=True)]


def report(comparison: Comparison) -> Report:
    fit = comparison.fit
    blocks = [*_blocks(comparison), *all_small_print(comparison)]
    caption = captions.credit(fit.model)
    figure = Sheet(charts_among(blocks), comparison.verdict, caption, findings=comparison.findings)
    contents = {
        "comparison.csv": comparison.table,
        "held_out.csv": comparison.held_out,
        "final.csv": comparison.final,
        "fit.nc": fit,
    }
    title = f"Comparison of models for {fit.metric}"
    return Report(title, blocks, figure, contents, provenance(fit))


def _blocks(comparison: Comparison) -> list[Block]:
    verdict, combined = comparison._headline()
    blocks: list[Block] = [Answer(verdict), Paragraph(combined), *alerts(comparison)]
    if len(comparison.held_out):
        blocks += [
            Heading("How each variant extrapolates"),
            _ranking_table(comparison.table),
            Paragraph(sentences.READING_A_COMPARISON),
            *_fold_charts(comparison),
            _score_chart(comparison),
        ]
    final = comparison.final.sort_values("times_largest_rung", kind="stable")
    names = [*tables.if_several(final, "run"), tables.text("model")]
    skipped = [f"{name}: {reason}" for name, reason in comparison.skipped.items()]
    return [
        *blocks,
        Heading("What each variant forecasts"),
        _hero_chart(comparison),
        tables.interval_table(final, names, median="final median"),
        *section("Not compared", skipped),
    ]


def _ranking_table(ranking: pd.DataFrame) -> Table:
    names = ranking["model"].mask(ranking["clearly_worse"], ranking["model"] + " (clearly worse)")
    columns = [
        tables.text("model"),
        tables.number("weight", "{:.0%}"),
        tables.minor(tables.Column("log score", partial(_with_standard_error, "log_score"))),
        tables.Column("against the best", partial(_with_standard_error, "log_score_diff")),
        tables.minor(tables.Column("CRPS", partial(_with_standard_error, "crps"))),
        tables.number("error", "{:.2f}"),
        tables.minor(tables.number("in_50", "{:.0f}%", "in 50%")),
        tables.number("in_90", "{:.0f}%", "in 90%"),
    ]
    return tables.table(ranking.assign(model=names), columns)


def _with_standard_error(name: str, row: Row) -> str:
    standard_error = row[f"{name}_se"]
    if not standard_error:
        return f"{row[name]:z.2f}"
    return f"{row[name]:z.2f} ± {standard_error:.2f}"


def _colours(comparison: Comparison) -> dict[str, str]:
    return dict(zip(comparison.table["model"], cycle(PALETTE))) | {COMBINATION: INK}


def _fold_charts(comparison: Comparison) -> list[Chart]:
    """Of the first fold and the last."""
    rows = comparison._checkpoints
    folds = sorted({rows["fold"].min(), rows["fold"].max()})
    return [_fold_chart(comparison, rows[rows["fold"] == fold]) for fold in folds]


def _fold_chart(comparison: Comparison, rows: pd.DataFrame) -> Chart:
    """The largest held-out run along its curve, or else every held-out run's final loss."""
    largest = rows.loc[rows["times_largest_rung"].idxmax()]
    curve = rows[rows["run"] == largest["run"]]
    is_curve = curve["model"].duplicated().any()
    if is_curve:
        title = f"Held-out rung {largest['run']}"
        rows = curve.assign(x=curve["tokens"])
    else:
        title = "Held-out rungs"
        rows = rows.groupby(["model", "run"]).tail(1)
        rows = rows.assign(x=rows["run"].map(comparison.fit.ladder.flops))
    rows = rows.sort_values("x", kind="stable")

    colours = _colours(comparison)
    best_model = comparison.table["model"].iloc[0]
    best = rows[rows["model"] == best_model]
    x = best["x"]
    y_range = _range_near(best[["lower_90", "upper_90", "outcome"]], rows["median"])
    low, high, label = best["lower_90"], best["upper_90"], f"90% under {best_model}"
    layers: list[Layer] = [Band(x, low, high, colours[best_model], label=label, bars=not is_curve)]
    for model in comparison.table["model"]:
        medians = rows["median"][rows["model"] == model]
        label = _label(model, medians, y_range)
        if is_curve:
            layers.append(Line(x, medians, colours[model], 1.4, label=label))
        else:
            layers.append(Dots(x, medians, colours[model], 4, label))
    layers.append(Dots(x, best["outcome"], INK, 6, "measured"))
    texts = [
        f"{row['run']}: {loss_text(row['outcome'])}\n90%: {span(row)}" for row in records(best)
    ]
    return Chart(
        f"{title}, {largest['times_largest_rung']:.3g}x beyond the fit",
        "tokens" if is_curve else "compute (FLOPs)",
        comparison.fit.metric,
        layers,
        tips_at(x, best["outcome"], texts),
        log_x=not is_curve,
        x_text=format_count,
        y_range=y_range,
    )


def _score_chart(comparison: Comparison) -> Chart:
    colours = _colours(comparison)
    by_scale = comparison.held_out.groupby(["model", "scale"])["crps"].mean()
    best = by_scale[comparison.table["model"].iloc[0]]
    y_range = (0, 1.1 * by_scale[by_scale <= FARTHEST_SHOWN * best.max()].max())
    layers: list[Layer] = []
    tips = []
    for model in comparison.table["model"]:
        scores = by_scale[model]
        label = _label(model, scores, y_range)
        layers.append(Line(scores.index, scores, colours[model], 1.3, label=label))
        layers.append(Dots(scores.index, scores, colours[model], 6))
        tips += [Tip(scale, crps, f"{model}\nCRPS {crps:.2f}%") for scale, crps in scores.items()]
    return Chart(
        "Score on held-out rungs (lower is better)",
        "their compute (FLOPs)",
        "CRPS (% of the loss)",
        layers,
        tips,
        log_x=True,
        x_text=format_count,
        y_range=y_range,
    )


def _hero_chart(comparison: Comparison) -> Chart:
    final = comparison.final
    largest = final.at[final["times_largest_rung"].idxmax(), "run"]
    final = final[final["run"] == largest]
    ends = final[["lower_90", "median", "upper_90"]]
    y_range = _range_near(ends.iloc[-1], ends)
    colours = _colours(comparison)
    layers: list[Layer] = []
    tips = []
    for place, row in enumerate(records(final), start=1):
        model, median = row["model"], row["median"]
        for width, opacity in ((90, 0.25), (50, 0.45)):
            low, high = row[f"lower_{width}"], row[f"upper_{width}"]
            layers.append(Band([place], [low], [high], colours[model], opacity, bars=True))
        label = _label(model, [median], y_range)
        layers.append(Dots([place], [median], colours[model], 7, "" if label == model else label))
        tips.append(Tip(place, median, f"{model}\nmedian {loss_text(median)}\n90%: {span(row)}"))
    return Chart(
        f"{largest}: median, 50% and 90% intervals",
        "",
        f"final {comparison.fit.metric}",
        layers,
        tips,
        y_range=y_range,
        x_names=list(final["model"]),
    )


def _range_near(core: ArrayLike, others: ArrayLike) -> Range:
    """A range for the `core` values, and those of the others that are near them."""
    low, high = np.ravel(core).min(), np.ravel(core).max()
    rest = np.ravel(others)
    is_near = np.abs(rest - (low + high) / 2) <= FARTHEST_SHOWN * (high - low) / 2
    return padded([low, high, *rest[is_near]])


def _label(model: str, values: ArrayLike, y_range: Range) -> str:
    low, high = y_range
    is_inside = low <= np.ravel(values).min() and np.ravel(values).max() <= high
    return model if is_inside else f"{model} (off the scale)"
