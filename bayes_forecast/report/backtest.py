"""A backtest: its scores, its calibration, and each hero against its forecast."""

from collections.abc import Sequence
from itertools import cycle

import pandas as pd

from bayes_forecast.evaluation.backtesting import Backtest
from bayes_forecast.evaluation.scores import EARLIEST_SCORED, FIGURES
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
    GREY,
    INK,
    PALETTE,
    PERCENT_RANGE,
    RED,
    Chart,
    Dots,
    Layer,
    Level,
    Line,
    Sheet,
    interval_layers,
    padded,
    tips_at,
)
from bayes_forecast.report.common import alerts, all_small_print, small_print
from bayes_forecast.sentences import backtest as sentences
from bayes_forecast.sentences import captions

FILES = Files(
    "backtest",
    "report.html",
    "calibration.png",
    ("backtest.csv", "checkpoints.csv", "calibration.csv"),
)
_FORMATS = ("{:.2f}", "{:+.2f}", "{:.2f}", "{:.0f}", "{:.0f}", "{:.1f}", "{:.0f}")
FORMATS = dict(zip(FIGURES, _FORMATS, strict=True))
MINOR = ("signed_error", "in_50", "early_in_90")
COUNTS = ("cases", "families")


def summary(result: Backtest) -> list[Block]:
    return [*_blocks(result), *small_print(result)]


def report(result: Backtest) -> Report:
    blocks = _blocks(result)
    overall = records(result.overall)[0]
    title = sentences.backtest_title(overall["cases"], result.seen)
    caption = " ".join([*result.warnings, sentences.coverage_caption(overall["families"])])
    figure = Sheet(charts_among(blocks), title, caption, findings=result.findings)
    cases = result.checkpoints.groupby("case", sort=False)
    blocks += [
        *all_small_print(result),
        Heading("Each family"),
        figures_table(result.families.sort_values("family", kind="stable"), ["family", "model"]),
        Heading("Each hero against its forecast"),
        *(_case_chart(rows, _colours(result)) for _, rows in cases),
    ]
    contents = {
        "backtest.csv": result.table,
        "checkpoints.csv": result.checkpoints,
        "calibration.csv": result.calibration,
    }
    return Report("Backtest", blocks, figure, contents, captions.seed_text(result.seed))


def figures_table(rows: pd.DataFrame, names: Sequence[str]) -> Table:
    """The scores that these rows have, after the named columns."""
    columns = tables.if_several(rows, "measure")
    for name in names:
        columns.append(tables.number(name, str) if name in COUNTS else tables.text(name))
    for name, style in FORMATS.items():
        if rows[name].notna().any():
            column = tables.number(name, style)
            columns.append(tables.minor(column) if name in MINOR else column)
    return tables.table(rows, columns)


def charts_of(result: Backtest) -> list[Chart]:
    charts = [_calibration_chart(result)]
    losses = result.checkpoints[result.checkpoints["measure"] == "loss"]
    if len(losses):
        charts.append(_misses_chart(losses, _colours(result)))
    return charts


def _blocks(result: Backtest) -> list[Block]:
    blocks: list[Block] = [
        *map(Answer, result._headline()[:1]),
        *alerts(result),
        figures_table(result.overall, ["model", *COUNTS]),
        Paragraph(sentences.READING_A_BACKTEST),
        *charts_of(result),
        Heading(sentences.BY_DISTANCE),
        figures_table(result.distances, ["model", "distance", *COUNTS]),
    ]
    first_model = result.overall["model"].iloc[0]
    cases = result.table[result.table["model"] == first_model]
    if len(cases) > 1:
        blocks += [Heading(f"Each case under {first_model}"), figures_table(cases, ["case"])]
    skipped = result.skipped.groupby(["model", "reason"], sort=False)["case"].agg(", ".join)
    reasons = [f"{model} on {names}: {reason}" for (model, reason), names in skipped.items()]
    return blocks + section("Not forecast", reasons)


def _colours(result: Backtest) -> dict[str, str]:
    return dict(zip(result.overall["model"].unique(), cycle(PALETTE)))


def _calibration_chart(result: Backtest) -> Chart:
    colours = _colours(result)
    layers: list[Layer] = [Line([0, 100], [0, 100], GREY, 1.3, True, "perfect calibration")]
    tips = []
    for (model, measure), rows in result.calibration.groupby(["model", "measure"], sort=False):
        widths, coverage = rows["interval"], rows["coverage"]
        label = model if measure == "loss" else f"{model}, {measure}"
        layers.append(Line(widths, coverage, colours[model], dashed=measure != "loss", label=label))
        layers.append(Dots(widths, coverage, colours[model], 4))
        texts = [
            f"{label}\nthe {row['interval']}% interval held {row['coverage']:.0f}%"
            for row in records(rows)
        ]
        tips += tips_at(widths, coverage, texts)
    return Chart(
        "Calibration: below the diagonal is overconfident",
        "credible interval (%)",
        "outcomes inside (%)",
        layers,
        tips,
        y_range=PERCENT_RANGE,
    )


def _misses_chart(rows: pd.DataFrame, colours: dict[str, str]) -> Chart:
    model = rows["model"].iloc[0]
    last = rows[rows["model"] == model].sort_values("progress").groupby(["case", "run"]).tail(1)
    x = last["times_largest_rung"]
    above = 100 * (last[["lower_90", "upper_90", "outcome"]].div(last["median"], axis=0) - 1)
    layers: list[Layer] = []
    for place, low, high in zip(x, above["lower_90"], above["upper_90"], strict=True):
        layers.append(Line([place, place], [low, high], colours[model], 0.6, label="90% interval"))
    layers.append(Level(0, GREY, "median"))
    inside = last["outcome"].between(last["lower_90"], last["upper_90"])
    for chosen, colour, where in ((inside, INK, "inside"), (~inside, RED, "outside")):
        if chosen.any():
            layers.append(Dots(x[chosen], above["outcome"][chosen], colour, 5, f"outcome {where}"))
    return Chart(
        f"Each hero's last loss under {model}",
        "hero's compute over its largest rung's",
        "loss above the median (%)",
        layers,
        tips_at(x, above["outcome"], map(_tip_text, records(last))),
        log_x=True,
        x_text="{:g}x".format,
    )


def _tip_text(row: Row) -> str:
    who = " ".join(filter(None, [row["case"], row["task"], row["run"]]))
    return f"{who} at {row['progress']:.0%}\noutcome {loss_text(row['outcome'])}\n90%: {span(row)}"


def _case_chart(rows: pd.DataFrame, colours: dict[str, str]) -> Chart:
    """The first model's intervals and the others' medians: along the runs, or at their ends."""
    case, first_model, measure = rows[["case", "model", "measure"]].iloc[0]
    if rows["progress"].max() >= EARLIEST_SCORED:
        rows = rows[rows["progress"] >= EARLIEST_SCORED]
    is_curve = measure == "loss" and rows.duplicated(["model", "run"]).any()
    rows, names = (rows.assign(x=rows["tokens"]), []) if is_curve else _ends_by_name(rows)
    layers: list[Layer] = []
    for (model, _, _), run in rows.groupby(["model", "task", "run"], sort=False):
        if model == first_model:
            layers += interval_layers(run["x"], run, colours[model], model)
        elif len(run) > 1:
            layers.append(Line(run["x"], run["median"], colours[model], 1.3, label=model))
        else:
            layers.append(Dots(run["x"], run["median"], colours[model], 5, model))
    first = rows[rows["model"] == first_model]
    layers.append(Dots(first["x"], first["outcome"], INK, 3 if is_curve else 6, "outcome"))
    return Chart(
        case,
        "tokens" if is_curve else "",
        measure,
        layers,
        tips_at(first["x"], first["outcome"], map(_tip_text, records(first))),
        x_text=format_count,
        y_range=padded(first[["lower_90", "upper_90", "outcome"]]),  # a baseline may be wild
        x_names=names,
    )


def _ends_by_name(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Each run's last checkpoint at x = 1, 2, ..., and the names of those places."""
    ends = rows.sort_values("progress", kind="stable").groupby(["model", "task", "run"]).tail(1)
    ends = ends.sort_values(["task", "times_largest_rung"], kind="stable")
    places, names = pd.factorize((ends["task"] + " " + ends["run"]).str.strip())
    return ends.assign(x=places + 1), list(names)
