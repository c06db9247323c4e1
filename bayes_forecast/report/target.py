"""The prospects of reaching a loss."""

import pandas as pd

from bayes_forecast.decisions.target import Target
from bayes_forecast.formatting import format_count, probability_text
from bayes_forecast.intervals import Row, records
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import Answer, Block, Heading, Paragraph, Report, Table
from bayes_forecast.report.charts import (
    BLUE,
    GREEN,
    INK,
    ORANGE,
    PERCENT_RANGE,
    PURPLE,
    RED,
    Chart,
    Dots,
    Layer,
    Level,
    Line,
    Rule,
    interval_layers,
    padded,
    tips_at,
)
from bayes_forecast.report.common import alerts, small_print, thinned, token_ticks
from bayes_forecast.report.decision import decision_files, decision_report
from bayes_forecast.sentences import decisions as say
from bayes_forecast.sentences.decisions import run_text, times_text

FILES = decision_files("target")
SCALING_NAMES = {
    "both": "size and tokens",
    "tokens": "tokens alone",
    "best": "both, at the best split",
}
SCALING_COLOURS = {"both": BLUE, "tokens": GREEN, "best": PURPLE}
PLOTTED_MULTIPLE = 1000  # of the hero's compute, either way
EARLIEST_IN_RANGE = 0.15  # the steep start of a run is left off the top of its chart
MOST_DOTS = 400


def summary(result: Target) -> list[Block]:
    return [*_blocks(result), *small_print(result)]


def report(result: Target) -> Report:
    final = records(result.final)[_largest(result)]
    who = result._who(final["run"])
    title = say.target_title(final["probability"], result.metric, result.loss, who)
    return decision_report(result, title, _blocks(result), {"target.csv": result.table})


def _largest(result: Target) -> int:
    return int(result.final["times_largest_rung"].argmax())


def _blocks(result: Target) -> list[Block]:
    final = records(result.final)[_largest(result)]
    ends: Block = Paragraph(say.expected_end(final))
    if len(result.final) > 1:
        before = [tables.text("run"), tables.number("probability", probability_text)]
        ends = tables.interval_table(result.final, before, median="final median", widths=["90"])
    return [
        Answer(result._headline()[_largest(result)]),
        ends,
        *alerts(result),
        *_charts(result, final["run"]),
        Heading("If it gets there, when it does"),
        _when(result),
        *_needed(result),
    ]


def _when(result: Target) -> Block:
    if result.when.empty:
        has_checkpoints = len(result.table) > len(result.final)
        return Paragraph(say.no_time_of_arrival(has_checkpoints))
    rows = pd.DataFrame([*records(result.when), *records(result.dates.assign(quantity="date"))])
    names = [tables.text("run"), tables.text("quantity", "in")]
    return tables.interval_table(rows, names, style=tables.PLACE_STYLES)


def _needed(result: Target) -> list[Block]:
    if result.needed.empty:
        return []
    header = [
        "run",
        "changing",
        f"to be {result.probability:.0%} sure",
        "times the hero",
        "FLOPs for even odds (5% to 95%)",
    ]
    rows = [_needed_cells(result, row) for row in records(result.needed)]
    return [Heading("The compute that gets there"), Table(header, rows, text_columns=3)]


def _needed_cells(result: Target, row: Row) -> list[str]:
    as_planned = result.final.set_index("run")["probability"][row["run"]]

    def flops(name: str, probability: float) -> str:
        if row[name] is not None:
            return format_count(row[name])
        # It lies beyond the search, on the side that the hero's own probability shows.
        return "out of reach" if as_planned < probability else "next to none"

    low, high = flops("lower_90", 0.05), flops("upper_90", 0.95)
    even_odds = flops("median", 0.5)
    if low != high:
        even_odds += f" ({low} to {high})"
    if row["total_flops"] is None:
        sure = [flops("total_flops", result.probability), ""]
    else:
        sure = [run_text(row), times_text(row["times_hero"])]
    return [row["run"], SCALING_NAMES[row["scaling"]], *sure, even_odds]


def _charts(result: Target, run: str) -> list[Chart]:
    along = result.table.join(result._bands)
    along = along[along["run"] == run].sort_values("progress")
    by_compute = [] if result.by_compute.empty else [_compute_chart(result, run)]
    if len(along) == 1 and by_compute:
        return by_compute
    return [_loss_chart(result, run, along), _arrival_chart(result, run, along), *by_compute]


def _loss_chart(result: Target, run: str, along: pd.DataFrame) -> Chart:
    layers = interval_layers(along["tokens"], along, label="median")
    layers.append(Level(result.loss, RED, f"target, {result.loss:g}", f"target {result.loss:g}"))
    late = along[along["progress"] >= min(EARLIEST_IN_RANGE, along["progress"].max())]
    in_range = [result.loss, *late["lower_90"], *late["upper_90"]]
    if result._tracking:
        logged = result._tracking.evaluations.dropna(subset="loss")
        is_shown = (logged["run"] == run) & (logged["tokens"] >= along["tokens"].iloc[0] / 2)
        logged = thinned(logged[is_shown], MOST_DOTS)
        layers.append(Dots(logged["tokens"], logged["loss"], INK, 3, "logged"))
        in_range += list(logged["loss"].quantile([0.05, 0.95]))
    return Chart(
        "The forecast and the target",
        "tokens",
        result.metric,
        layers,
        x_text=token_ticks(along),
        y_range=padded(in_range, 0.08),
    )


def _arrival_chart(result: Target, run: str, along: pd.DataFrame) -> Chart:
    tokens = along["tokens"]
    percent = 100 * along["probability"]
    layers: list[Layer] = [Line(tokens, percent, label="at or below the target from here on")]
    when = result.when[(result.when["run"] == run) & (result.when["quantity"] == "tokens")]
    days = result.dates["median"][result.dates["run"] == run]
    for median in when["median"]:
        text = days.iloc[0][:10] if len(days) else format_count(median)
        layers.append(Rule(median, ORANGE, "median, if it gets there", text))
    return Chart(
        "Having got there, along the run",
        "tokens",
        "probability (%)",
        layers,
        tips_at(tokens, percent, map(_arrival_tip, records(along))),
        x_text=token_ticks(along),
        y_range=PERCENT_RANGE,
    )


def _arrival_tip(row: Row) -> str:
    day = f", {row['date'][:10]}" if row.get("date") else ""
    return f"{format_count(row['tokens'])} tokens{day}\n{probability_text(row['probability'])}"


def _compute_chart(result: Target, run: str) -> Chart:
    curves = result.by_compute[result.by_compute["run"] == run]
    planned = curves["total_flops"].median()
    needed = result.needed["total_flops"][result.needed["run"] == run].dropna()
    left = min([planned / PLOTTED_MULTIPLE, *needed / 3])
    right = max([planned * PLOTTED_MULTIPLE, *needed * 3])
    curves = curves[curves["total_flops"].between(left, right)]
    layers: list[Layer] = [Rule(planned, ORANGE, "as planned")]
    for scaling, curve in curves.groupby("scaling"):
        label = f"changing {SCALING_NAMES[scaling]}"
        percent = 100 * curve["probability"]
        layers.append(Line(curve["total_flops"], percent, SCALING_COLOURS[scaling], label=label))
    if len(needed):
        wanted = [100 * result.probability] * len(needed)
        layers.append(Dots(needed, wanted, INK, 6, f"{result.probability:.0%} reached"))
    texts = [
        f"{format_count(row['total_flops'])} FLOPs\n{probability_text(row['probability'])}"
        for row in records(curves)
    ]
    return Chart(
        "Ending there, with other compute",
        "compute (FLOPs)",
        "probability (%)",
        layers,
        tips_at(curves["total_flops"], 100 * curves["probability"], texts),
        log_x=True,
        x_text=format_count,
        y_range=PERCENT_RANGE,
    )
