"""A comparison in the terminal, as a figure, and as the files of its folder."""

from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_forecast.evaluation.comparison import COMBINATION, Comparison
from bayes_forecast.files import sha256
from bayes_forecast.intervals import loss_text, records
from bayes_forecast.report.blocks import Answer, Block, Code, Heading, Paragraph, Table, section
from bayes_forecast.report.charts import INK, PALETTE, Band, Chart, Dots, Layer, Line, Tip
from bayes_forecast.report.common import alerts, reproduction, small_print, span
from bayes_forecast.report.figures import Sheet, save_figure
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import write_csv
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.storage import fit_groups, write_groups

FILES = ("comparison.csv", "held_out.csv", "final.csv", "comparison.png", "report.html", "fit.nc")
FARTHEST_SHOWN = 4  # times the range of the best variant
SCORE_COLUMNS = {
    "log_score": ("log score", "{:.2f}"),
    "crps": ("CRPS", "{:.2f}%"),
    "error": ("error", "{:.2f}%"),
    "in_50": ("in 50%", "{:.0f}%"),
    "in_90": ("in 90%", "{:.0f}%"),
}
READING = (
    "Each variant was fitted on the smaller rungs and scored on the larger. A higher log score is better, and decides "
    "the order; CRPS and error are in percent of the loss, and lower is better."
)


def summary(comparison: Comparison) -> list[Block]:
    """The terminal passes over the charts."""
    verdict, combined = comparison._headline()
    return [
        Answer(verdict),
        Paragraph(combined),
        *alerts(comparison),
        *_ranking(comparison),
        *_held_out_charts(comparison),
        Heading("What each variant forecasts"),
        _hero_chart(comparison),
        _forecasts(comparison.final),
        *section(
            "Not compared", [f"{name}: {reason}" for name, reason in comparison.skipped.items()]
        ),
        *small_print(comparison),
    ]


def figure(comparison: Comparison) -> Sheet:
    charts = [*_held_out_charts(comparison), _hero_chart(comparison)]
    caption = f"Combination: {comparison.fit.model}, bayes-forecast."
    return Sheet(charts, comparison.verdict, caption, findings=comparison.findings)


def write(comparison: Comparison, folder: Path, command: str | None) -> None:
    for name, table in zip(
        FILES, (comparison.table, comparison.held_out, comparison.final), strict=False
    ):
        write_csv(table, folder / name)
    write_groups(fit_groups(comparison.fit), folder / "fit.nc")
    save_figure(figure(comparison), folder / "comparison.png")
    blocks = [*summary(comparison), *reproduction(comparison.fit, command)]
    blocks.append(Code(f"SHA-256 of fit.nc: {sha256(folder / 'fit.nc')}"))
    write_page(f"Comparison of models for {comparison.fit.metric}", blocks, folder / "report.html")


def _ranking(comparison: Comparison) -> list[Block]:
    if comparison.held_out.empty:
        return []
    rows = [
        [
            row["model"] + (" (clearly worse)" if row["clearly_worse"] else ""),
            f"{row['weight']:.0%}",
            *(form.format(row[name]) for name, (_, form) in SCORE_COLUMNS.items()),
        ]
        for row in comparison.table.to_dict("records")
    ]
    header = ["model", "weight", *(title for title, _ in SCORE_COLUMNS.values())]
    return [Heading("How each variant extrapolates"), Table(header, rows, 1), Paragraph(READING)]


def _forecasts(final: pd.DataFrame) -> Table:
    names = ["run", "model"] if final["run"].nunique() > 1 else ["model"]
    rows = [
        [*(row[name] for name in names), loss_text(row["median"]), span(row, "50"), span(row)]
        for row in records(final.sort_values("times_largest_rung", kind="stable"))
    ]
    return Table([*names, "final median", "50% interval", "90% interval"], rows, len(names))


def _largest_hero(comparison: Comparison) -> pd.DataFrame:
    final = comparison.final
    return final[final["run"] == final.at[final["times_largest_rung"].idxmax(), "run"]]


def _colours(comparison: Comparison) -> dict[str, str]:
    return dict(zip(comparison.table["model"], cycle(PALETTE))) | {COMBINATION: INK}


def _held_out_charts(comparison: Comparison) -> list[Chart]:
    if comparison.held_out.empty:
        return []
    rows = comparison._checkpoints
    folds = dict.fromkeys([rows["fold"].min(), rows["fold"].max()])
    return [
        *(_fold_chart(comparison, rows[rows["fold"] == fold]) for fold in folds),
        _score_chart(comparison),
    ]


def _fold_chart(comparison: Comparison, rows: pd.DataFrame) -> Chart:
    """The largest held-out run along its curve, or else every held-out run's final loss."""
    largest = rows.loc[rows["times_largest_rung"].idxmax()]
    curve = rows[rows["run"] == largest["run"]]
    if is_curve := curve["model"].duplicated().any():
        title, x_label, rows = (
            f"Held-out rung {largest['run']}",
            "tokens",
            curve.assign(x=curve["tokens"]),
        )
    else:
        rows = rows.groupby(["model", "run"]).tail(1)
        title, x_label = "Held-out rungs", "compute (FLOPs)"
        rows = rows.assign(x=rows["run"].map(comparison.fit.ladder.flops))
    models, colours = list(comparison.table["model"]), _colours(comparison)
    by_model = {
        name: rows[rows["model"] == name].sort_values("x", kind="stable") for name in models
    }
    best = by_model[models[0]]
    x, outcome, is_line = best["x"], best["outcome"], is_curve and len(best) > 1
    layers: list[Layer] = [
        Band(
            x,
            best["lower_90"],
            best["upper_90"],
            colours[models[0]],
            0.18,
            f"90% under {models[0]}",
            not is_line,
        )
    ]
    frame = _frame(best[["lower_90", "upper_90", "outcome"]], rows["median"])
    for name, own in by_model.items():
        label = _label(name, own["median"], frame)
        layers.append(
            Line(x, own["median"], colours[name], 1.4, label=label)
            if is_line
            else Dots(x, own["median"], colours[name], 4, label)
        )
    layers.append(Dots(x, outcome, INK, 6, "measured"))
    tips = [
        Tip(
            row["x"], row["outcome"], f"{row['run']}: {loss_text(row['outcome'])}\n90%: {span(row)}"
        )
        for row in records(best)
    ]
    title += f", {largest['times_largest_rung']:.3g}x beyond the fit"
    return Chart(
        title, x_label, comparison.fit.metric, layers, tips, not is_curve, format_count, frame
    )


def _score_chart(comparison: Comparison) -> Chart:
    layers: list[Layer] = []
    tips, colours = [], _colours(comparison)
    by_scale = comparison.held_out.groupby(["model", "scale"])["crps"].mean()
    frame = (
        0,
        1.1
        * by_scale[
            by_scale <= FARTHEST_SHOWN * by_scale[comparison.table["model"].iloc[0]].max()
        ].max(),
    )
    for name in comparison.table["model"]:
        scores, colour = by_scale[name], colours[name]
        layers += [
            Line(scores.index, scores, colour, 1.3, label=_label(name, scores, frame)),
            Dots(scores.index, scores, colour, 6),
        ]
        tips += [Tip(scale, score, f"{name}\nCRPS {score:.2f}%") for scale, score in scores.items()]
    labels = (
        "Score on held-out rungs (lower is better)",
        "their compute (FLOPs)",
        "CRPS (% of the loss)",
    )
    return Chart(*labels, layers, tips, True, format_count, frame)


def _hero_chart(comparison: Comparison) -> Chart:
    layers: list[Layer] = []
    final = _largest_hero(comparison)
    tips, colours, rows = [], _colours(comparison), records(final)
    ends = final[["lower_90", "median", "upper_90"]]
    frame = _frame(ends.iloc[-1], ends)
    for place, row in enumerate(rows, start=1):
        colour, label = colours[row["model"]], _label(row["model"], [row["median"]], frame)
        for width, opacity in (("90", 0.25), ("50", 0.45)):
            layers.append(
                Band(
                    [place],
                    [row[f"lower_{width}"]],
                    [row[f"upper_{width}"]],
                    colour,
                    opacity,
                    bars=True,
                )
            )
        layers.append(
            Dots([place], [row["median"]], colour, 7, "" if label == row["model"] else label)
        )
        tips.append(
            Tip(
                place,
                row["median"],
                f"{row['model']}\nmedian {loss_text(row['median'])}\n90%: {span(row)}",
            )
        )
    title, y_label = (
        f"{rows[0]['run']}: median, 50% and 90% intervals",
        f"final {comparison.fit.metric}",
    )
    return Chart(title, "", y_label, layers, tips, y_range=frame, x_names=list(final["model"]))


def _frame(core: ArrayLike, others: ArrayLike) -> tuple[float, float]:
    """A range for the `core` values and the others that are near, so that one wild variant cannot squash it."""
    low, high, rest = np.ravel(core).min(), np.ravel(core).max(), np.ravel(others)
    shown = np.r_[
        low, high, rest[np.abs(rest - (low + high) / 2) <= FARTHEST_SHOWN * (high - low) / 2]
    ]
    return float(shown.min() - 0.04 * np.ptp(shown)), float(shown.max() + 0.04 * np.ptp(shown))


def _label(name: str, values: ArrayLike, frame: tuple[float, float]) -> str:
    return (
        name
        if np.array_equal(np.clip(np.ravel(values), *frame), np.ravel(values))
        else f"{name} (off the scale)"
    )
