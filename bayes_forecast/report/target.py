"""The prospects of reaching a loss, in the terminal, as a figure and as files."""

from pathlib import Path

from bayes_forecast.decisions.decision import chance_text, run_text, times_text
from bayes_forecast.decisions.target import Target
from bayes_forecast.errors import option
from bayes_forecast.intervals import Row, loss_text, records
from bayes_forecast.report.blocks import Answer, Block, Heading, Paragraph, Table
from bayes_forecast.report.charts import (
    BLUE,
    GREEN,
    INK,
    ORANGE,
    RED,
    Chart,
    Dots,
    Layer,
    Level,
    Line,
    Rule,
    Tip,
    interval_layers,
)
from bayes_forecast.report.common import span, token_ticks
from bayes_forecast.report.decision import (
    decision_blocks,
    decision_figure,
    file_names,
    write_decision,
)
from bayes_forecast.report.figures import Sheet
from bayes_forecast.report.text import short_label
from bayes_forecast.runs.numbers import format_count

FILES = file_names("target")
SCALINGS = {"both": ("size and tokens", BLUE), "tokens": ("tokens alone", GREEN)}
UNITS = {
    "progress": "{:.1%}".format,
    "tokens": format_count,
    "step": "{:,.0f}".format,
    "date": "{:.10}".format,
}
PLOTTED_REACH = 1000  # times the hero's compute, either way
LATE, MOST_DOTS = 0.15, 400  # the steep start of a run is left off the top of its chart
PERCENT = (-3, 103)


def summary(result: Target) -> list[Block]:
    largest = _largest(result)
    answer: list[Block] = [Answer(result._headline()[records(result.final).index(largest)])]
    if len(result.final) == 1:
        answer += [
            Paragraph(
                f"It should end at {loss_text(largest['median'])} (90% interval {span(largest)})."
            )
        ]
    else:
        cells = [
            [row["run"], chance_text(row["probability"]), loss_text(row["median"]), span(row)]
            for row in records(result.final)
        ]
        answer += [Table(["run", "probability", "final median", "90% interval"], cells, 1)]
    details = [*_charts(result, largest["run"]), *_when(result), *_needed(result)]
    return decision_blocks(result, answer, details)


def figure(result: Target) -> Sheet:
    return decision_figure(result, summary(result), _title(result))


def write(result: Target, folder: Path, command: str | None) -> None:
    write_decision(
        result,
        result.table,
        summary(result),
        _title(result),
        [folder / name for name in FILES],
        command,
    )


def _largest(result: Target) -> Row:
    return max(records(result.final), key=lambda row: row["times_largest_rung"])


def _title(result: Target) -> str:
    row = _largest(result)
    goal = f"{short_label(result.metric)} {result.loss:g} or less"
    return f"Probability {chance_text(row['probability'])} of {goal} for {result._who(row['run'])}"


def _when(result: Target) -> list[Block]:
    heading = Heading("If it gets there, when it does")
    if result.when.empty:
        only_ends = len(result.table) == len(result.final)
        why = (
            f"The plan has no checkpoint before the end; add {option('every_tokens')}."
            if only_ends
            else "Too unlikely to say."
        )
        return [heading, Paragraph(why)]
    rows = []
    for row in [*records(result.when), *records(result.dates.assign(quantity="date"))]:
        text = UNITS[row["quantity"]]
        spans = [
            f"{text(row[f'lower_{width}'])} to {text(row[f'upper_{width}'])}" for width in (50, 90)
        ]
        rows.append([row["run"], row["quantity"], text(row["median"]), *spans])
    return [heading, Table(["run", "in", "median", "50% interval", "90% interval"], rows, 2)]


def _needed(result: Target) -> list[Block]:
    if result.needed.empty:
        return []
    chances, rows = result.final.set_index("run")["probability"], []
    for row in records(result.needed):
        # What is not found lies beyond the search, on the side that the hero's own probability shows.
        levels = {
            "lower_90": 0.05,
            "median": 0.5,
            "upper_90": 0.95,
            "total_flops": result.probability,
        }
        beyond = {
            name: "out of reach" if chances[row["run"]] < at else "next to none"
            for name, at in levels.items()
        }
        low, median, high, _ = (
            beyond[name] if row[name] is None else format_count(row[name]) for name in levels
        )
        run = (
            [beyond["total_flops"], ""]
            if row["total_flops"] is None
            else [run_text(row), times_text(row["times_hero"])]
        )
        rows.append(
            [
                row["run"],
                SCALINGS[row["scaling"]][0],
                *run,
                median if low == high else f"{median} ({low} to {high})",
            ]
        )
    header = [
        "run",
        "changing",
        f"to be {result.probability:.0%} sure",
        "times the hero",
        "FLOPs for even odds (5% to 95%)",
    ]
    return [Heading("The compute that gets there"), Table(header, rows, 3)]


def _charts(result: Target, run: str) -> list[Chart]:
    along = result.table[result.table["run"] == run].sort_values("progress")
    by_compute = [] if result.by_compute.empty else [_compute_chart(result, run)]
    if len(along) == 1 and by_compute:
        return by_compute
    tokens, chance = along["tokens"], 100 * along["probability"]
    days = [f", {day[:10]}" for day in along["date"]] if "date" in along else [""] * len(along)
    texts = [
        f"{format_count(x)} tokens{day}\n{chance_text(y / 100)}"
        for x, day, y in zip(tokens, days, chance, strict=True)
    ]
    layers: list[Layer] = [Line(tokens, chance, label="at or below the target from here on")]
    for row in records(
        result.when[(result.when["run"] == run) & (result.when["quantity"] == "tokens")]
    ):
        day = "".join(result.dates["median"][result.dates["run"] == run].str[:10])
        layers.append(
            Rule(
                row["median"],
                ORANGE,
                "median, if it gets there",
                day or format_count(row["median"]),
            )
        )
    labels, tips = (
        ("Having got there, along the run", "tokens", "probability (%)"),
        list(map(Tip, tokens, chance, texts)),
    )
    return [
        _loss_chart(result, run),
        Chart(*labels, layers, tips, x_text=token_ticks(along), y_range=PERCENT),
        *by_compute,
    ]


def _loss_chart(result: Target, run: str) -> Chart:
    along = result.table.join(result._bands)
    along = along[along["run"] == run].sort_values("progress")
    layers = [
        *interval_layers(along["tokens"], along, label="median"),
        Level(result.loss, RED, f"target, {result.loss:g}", f"target {result.loss:g}"),
    ]
    late = along[along["progress"] >= min(LATE, along["progress"].max())]
    shown = [result.loss, *late["lower_90"], *late["upper_90"]]
    if result._tracking:
        logged = result._tracking.evaluations
        logged = logged[
            (logged["run"] == run) & (logged["tokens"] >= along["tokens"].iloc[0] / 2)
        ].dropna(subset="loss")
        logged = logged.iloc[:: len(logged) // MOST_DOTS + 1]
        layers.append(Dots(logged["tokens"], logged["loss"], INK, 3, "logged"))
        shown += list(logged["loss"].quantile([0.05, 0.95]).dropna())
    margin = 0.08 * (max(shown) - min(shown))
    y_range = (min(shown) - margin, max(shown) + margin)
    return Chart(
        "The forecast and the target",
        "tokens",
        result.metric,
        layers,
        x_text=token_ticks(along),
        y_range=y_range,
    )


def _compute_chart(result: Target, run: str) -> Chart:
    curves = result.by_compute[result.by_compute["run"] == run]
    hero = curves["total_flops"].median()
    needed = result.needed["total_flops"][result.needed["run"] == run].dropna()
    left, right = min([hero / PLOTTED_REACH, *needed / 3]), max([hero * PLOTTED_REACH, *needed * 3])
    layers: list[Layer] = [Rule(hero, ORANGE, "as planned")]
    tips = []
    for scaling, curve in curves[curves["total_flops"].between(left, right)].groupby("scaling"):
        (label, colour), flops, chance = (
            SCALINGS[scaling],
            curve["total_flops"],
            100 * curve["probability"],
        )
        layers.append(Line(flops, chance, colour, label=f"changing {label}"))
        tips += [
            Tip(x, y, f"{format_count(x)} FLOPs\n{chance_text(y / 100)}")
            for x, y in zip(flops, chance, strict=True)
        ]
    if len(needed):
        layers.append(
            Dots(
                needed,
                [100 * result.probability] * len(needed),
                INK,
                6,
                f"{result.probability:.0%} reached",
            )
        )
    title = "Ending there, with other compute"
    return Chart(
        title, "compute (FLOPs)", "probability (%)", layers, tips, True, format_count, PERCENT
    )
