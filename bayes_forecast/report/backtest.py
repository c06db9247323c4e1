"""A backtest in the terminal, as a calibration plot, and as a report with each hero against its forecast."""

from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_forecast.evaluation.backtesting import Backtest
from bayes_forecast.evaluation.scores import EARLIEST_SCORED, FIGURES
from bayes_forecast.intervals import Row, loss_text, records
from bayes_forecast.notes import counted
from bayes_forecast.report.blocks import Answer, Block, Code, Heading, Paragraph, Table, section
from bayes_forecast.report.charts import (
    GREY,
    INK,
    PALETTE,
    Band,
    Chart,
    Dots,
    Layer,
    Level,
    Line,
    Tip,
    interval_layers,
)
from bayes_forecast.report.common import alerts, small_print, span
from bayes_forecast.report.figures import Sheet, save_figure
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import write_csv
from bayes_forecast.runs.numbers import format_count

FILES = ("backtest.csv", "checkpoints.csv", "calibration.csv", "calibration.png", "report.html")
FORMATS = dict(
    zip(
        FIGURES,
        ("{:.2f}", "{:+.2f}", "{:.2f}", "{:.0f}", "{:.0f}", "{:.1f}", "{:.0f}"),
        strict=True,
    )
)
READING = (
    "Errors, scores and widths are in percent of the loss, or in points of accuracy, and lower is better. A positive "
    "signed_error means that the forecast was too high. in_X is the percent of outcomes inside the X% interval."
)


def summary(result: Backtest) -> list[Block]:
    first, *_ = result.overall["model"]
    blocks: list[Block] = [
        *map(Answer, result._headline()[:1]),
        *alerts(result),
        figures_table(result.overall, ["model", "cases", "families"]),
        Paragraph(READING),
        *charts_of(result),
    ]
    if len(own := result.table[result.table["model"] == first]) > 1:
        blocks += [Heading(f"Each case under {first}"), figures_table(own, ["case"])]
    reasons = result.skipped.groupby(["model", "reason"], sort=False)["case"].agg(", ".join)
    blocks += section(
        "Not forecast", [f"{model} on {cases}: {why}" for (model, why), cases in reasons.items()]
    )
    return [*blocks, *small_print(result)]


def figure(result: Backtest) -> Sheet:
    row = records(result.overall)[0]
    title = f"Backtest on {counted(row['cases'], 'case')}, " + (
        f"with {100 * result.seen:g}% of each hero seen" if result.seen else "before launch"
    )
    caption = f"Intervals are pointwise. Coverage is the mean over families ({row['families']}). bayes-forecast."
    return Sheet(
        charts_of(result), title, " ".join([*result.warnings, caption]), findings=result.findings
    )


def write(result: Backtest, folder: Path, command: str | None) -> None:
    for name, table in zip(
        FILES, (result.table, result.checkpoints, result.calibration), strict=False
    ):
        write_csv(table, folder / name)
    save_figure(figure(result), folder / "calibration.png")
    blocks = [
        *summary(result),
        Heading("Each family"),
        figures_table(result.families, ["family", "model"]),
    ]
    blocks += [Heading("Each hero against its forecast")]
    blocks += [
        _case_chart(rows, _colours(result))
        for _, rows in result.checkpoints.groupby("case", sort=False)
    ]
    blocks += [
        Heading("How to reproduce it"),
        *([Code(command)] if command else []),
        Paragraph(f"Seed {result.seed}."),
    ]
    write_page("Backtest", blocks, folder / "report.html")


def figures_table(table: pd.DataFrame, names: list[str]) -> Table:
    names = ["measure", *names] if table["measure"].nunique() > 1 else names
    figures = [name for name in FIGURES if table[name].notna().any()]
    rows = [
        [
            *(str(row[name]) for name in names),
            *("" if row[at] is None else FORMATS[at].format(row[at]) for at in figures),
        ]
        for row in records(
            table.sort_values("family", kind="stable") if "family" in names else table
        )
    ]
    return Table([*names, *figures], rows, sum(name not in ("cases", "families") for name in names))


def _colours(result: Backtest) -> dict[str, str]:
    return dict(zip(result.overall["model"].unique(), cycle(PALETTE)))


def charts_of(result: Backtest) -> list[Chart]:
    colours, tips = _colours(result), []
    layers: list[Layer] = [
        Line([0, 100], [0, 100], GREY, 1.3, dashed=True, label="perfect calibration")
    ]
    for (model, measure), own in result.calibration.groupby(["model", "measure"], sort=False):
        x, y, label = (
            own["interval"],
            own["coverage"],
            model if measure == "loss" else f"{model}, {measure}",
        )
        layers += [
            Line(x, y, colours[model], dashed=measure != "loss", label=label),
            Dots(x, y, colours[model], 4),
        ]
        tips += [
            Tip(a, b, f"{label}\nthe {a}% interval held {b:.0f}%")
            for a, b in zip(x, y, strict=True)
        ]
    labels = (
        "Calibration: below the diagonal is overconfident",
        "credible interval (%)",
        "outcomes inside (%)",
    )
    calibration = Chart(*labels, layers, tips, y_range=(-3, 103))
    losses = result.checkpoints[result.checkpoints["measure"] == "loss"]
    return [calibration] if losses.empty else [calibration, _misses(losses, colours)]


def _misses(rows: pd.DataFrame, colours: dict[str, str]) -> Chart:
    model = rows["model"].iloc[0]
    last = rows[rows["model"] == model].sort_values("progress").groupby(["case", "run"]).tail(1)
    x, inside = (
        last["times_largest_rung"],
        last["outcome"].between(last["lower_90"], last["upper_90"]),
    )
    low, high, miss = (
        100 * (last[name] / last["median"] - 1) for name in ("lower_90", "upper_90", "outcome")
    )
    layers: list[Layer] = [
        Line([at, at], ends, colours[model], 0.6, label="90% interval")
        for at, *ends in zip(x, low, high, strict=True)
    ]
    layers.append(Level(0, GREY, "median"))
    for chosen, colour, label in (
        (inside, INK, "outcome inside"),
        (~inside, PALETTE[4], "outcome outside"),
    ):
        layers += [Dots(x[chosen], miss[chosen], colour, 5, label)] if chosen.any() else []
    tips = list(map(Tip, x, miss, map(_tip, records(last))))
    labels = ("hero's compute over its largest rung's", "loss above the median (%)")
    return Chart(
        f"Each hero's last loss under {model}", *labels, layers, tips, True, "{:g}x".format
    )


def _tip(row: Row) -> str:
    who = " ".join(filter(None, [row["case"], row["task"], row["run"]]))
    return f"{who} at {row['progress']:.0%}\noutcome {loss_text(row['outcome'])}\n90%: {span(row)}"


def _case_chart(rows: pd.DataFrame, colours: dict[str, str]) -> Chart:
    """The first model's intervals and the others' medians: along the runs, or else at each one's last checkpoint."""
    case, first, measure = rows[["case", "model", "measure"]].iloc[0]
    rows = rows[(rows["progress"] >= EARLIEST_SCORED) | (rows["progress"].max() < EARLIEST_SCORED)]
    is_curve = measure == "loss" and rows.duplicated(["model", "run"]).any()
    axis: dict[str, Any]
    if is_curve:
        rows, axis = rows.assign(x=rows["tokens"]), {"x_label": "tokens", "x_text": format_count}
    else:
        rows = rows.sort_values("progress", kind="stable").groupby(["model", "task", "run"]).tail(1)
        rows = rows.sort_values(["task", "times_largest_rung"], kind="stable")
        places, names = pd.factorize((rows["task"] + " " + rows["run"]).str.strip())
        rows, axis = rows.assign(x=places + 1), {"x_label": "", "x_names": list(names)}
    layers: list[Layer] = []
    for (model, _, _), run in rows.groupby(["model", "task", "run"], sort=False):
        x, colour = run["x"], colours[model]
        if model == first:
            layers += interval_layers(x, run, colour, model)
        else:
            layers.append(
                Line(x, run["median"], colour, 1.3, label=model)
                if len(run) > 1
                else Dots(x, run["median"], colour, 5, model)
            )
    own = rows[rows["model"] == first]
    layers.append(Dots(own["x"], own["outcome"], INK, 3 if is_curve else 6, "outcome"))
    tips = list(map(Tip, own["x"], own["outcome"], map(_tip, records(own))))
    # The range is the first model's, so that one wild baseline does not squash it.
    frame = Chart(
        "", "", "", [Band(own["x"], own["lower_90"], own["upper_90"]), layers[-1]]
    ).limits()[1]
    return Chart(case, y_label=measure, layers=layers, tips=tips, y_range=frame, **axis)
