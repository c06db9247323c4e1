"""A tracked run's charts: the log against the forecast, its residuals, and the history.

Their axis is the step, as on the team's dashboards, or tokens where steps are unknown.
"""

import textwrap
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_forecast.formatting import format_count, loss_text
from bayes_forecast.intervals import records, span
from bayes_forecast.report.charts import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PURPLE,
    RED,
    Band,
    Chart,
    Dots,
    Layer,
    Line,
    Range,
    Rule,
    Tip,
    interval_layers,
    padded,
)
from bayes_forecast.report.common import EARLIEST_SHOWN, checkpoint_tips
from bayes_forecast.sentences.tracking import place_text
from bayes_forecast.tracking.alignment import LiveRun
from bayes_forecast.tracking.result import Tracking, expected_table, issued_table, of_run

MOST_DOTS = 400
MOST_RULES = 30
BAND_PLACES = 60
LABEL_LENGTH = 28
LABEL_GAP = 0.035  # of the axis, between the texts of two rules: enough on a phone
SHOWN_BEYOND = 0.15  # of the forecasts' range: further off, a value would flatten the rest
EDGES = ["median", "lower_50", "upper_50", "lower_90", "upper_90"]


@dataclass(frozen=True)
class Axis:
    """A run's steps, each with its day if that is known, or else with its tokens."""

    live: LiveRun

    @property
    def left(self) -> float:
        """In tokens: where the charts begin."""
        return min(EARLIEST_SHOWN * self.live.plan.total, self.live.reached / 2 or np.inf)

    @property
    def label(self) -> str:
        if not self.live.step_map:
            return "tokens"
        return "step and day" if self.live.calendar else "step and tokens"

    def at(self, tokens: ArrayLike) -> np.ndarray:
        tokens = np.asarray(tokens, dtype=float)
        return self.live.step_map.steps_at(tokens) if self.live.step_map else tokens

    def text(self, x: float) -> str:
        lines = [format_count(x)]
        tokens = self.live.step_map.tokens_at(x) if self.live.step_map else x
        if self.live.calendar:
            lines.append(self.live.calendar.dates(tokens)[0][5:10])
        elif self.live.step_map:
            lines.append(format_count(float(tokens)))
        return "\n".join(lines)

    def shown(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[table["tokens"] >= self.left]


def run_chart(tracking: Tracking, run: str) -> Chart:
    axis = _axis(tracking, run)
    issued = axis.shown(issued_table(tracking, run))
    ahead = axis.shown(_outlook(tracking, run))
    seen = _thinned(axis.shown(of_run(tracking.evaluations, run)))
    layers = _issued_layers(axis.at(issued["tokens"]), issued, "as issued")
    layers += _updated_layers(axis, ahead)

    bands = pd.concat([issued, ahead])[EDGES].to_numpy(float)
    y_range = _range(bands, seen["loss"].to_numpy(), SHOWN_BEYOND * bands.max())
    dots, tips = _dots(axis, seen, seen["loss"].to_numpy(), y_range)
    rules, rule_tips = _rules(tracking, axis, y_range[1])
    return Chart(
        run if len(tracking.final) > 1 else "The log against the forecast",
        axis.label,
        tracking.fit.metric,
        [*layers, *dots, *rules],
        [*checkpoint_tips(axis.at(ahead["tokens"]), ahead), *tips, *rule_tips],
        x_text=axis.text,
        y_range=y_range,
    )


def residual_chart(tracking: Tracking, run: str) -> Chart | None:
    """The same, in percent of the median that the run is judged against."""
    axis = _axis(tracking, run)
    plan = axis.live.plan
    ahead = axis.shown(_outlook(tracking, run))
    seen = _thinned(axis.shown(of_run(tracking.evaluations, run)))
    even = np.linspace(axis.left, plan.total, BAND_PLACES)
    tokens = np.unique(np.r_[even, seen["tokens"], ahead["tokens"]])
    expected = expected_table(tracking, run, tokens).dropna()
    seen = seen[seen["tokens"].isin(expected["tokens"])]
    ahead = ahead[ahead["tokens"].isin(expected["tokens"])]
    if seen.empty:
        return None
    median = expected.set_index("tokens")["median"]

    def in_percent(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
        ratios = table[columns].div(median[table["tokens"]].to_numpy(), axis=0)
        return table.assign(**(100 * (ratios - 1)))

    expected = in_percent(expected, EDGES)
    ahead = in_percent(ahead, EDGES)
    residuals = in_percent(seen, ["loss"])["loss"].to_numpy()
    name = "as issued, then replanned" if plan.change else "as issued"
    layers = _issued_layers(axis.at(expected["tokens"]), expected, name)
    layers += _updated_layers(axis, ahead)
    bands = pd.concat([expected, ahead])[EDGES].to_numpy(float)
    y_range = _range(bands, residuals, 100 * SHOWN_BEYOND)
    dots, tips = _dots(axis, seen, residuals, y_range)
    rules = [replace(rule, text="") for rule in _rules(tracking, axis, y_range[1])[0]]
    return Chart(
        f"{run}: residuals" if len(tracking.final) > 1 else "Residuals",
        axis.label,
        "% above the forecast's median",
        [*layers, *dots, *rules],
        tips,
        x_text=axis.text,
        y_range=y_range,
    )


def history_chart(tracking: Tracking, run: str) -> Chart:
    axis = _axis(tracking, run)
    history = of_run(tracking.history, run)
    # A rollback leaves rows that later ones have overtaken, and the line would double back.
    later = history["tokens"][::-1].cummin().shift(fill_value=np.inf)[::-1]
    history = history[history["tokens"] < later]
    x = axis.at(history["tokens"])
    layers = interval_layers(x, history, BLUE, "median")
    issued = issued_table(tracking, run).tail(1)
    plan = axis.live.plan
    if not plan.change and np.isclose(issued["tokens"].iloc[0], plan.total, rtol=0.01):
        lower, upper = issued["lower_90"], issued["upper_90"]
        layers.append(Band([0], lower, upper, GREY, 0.35, "as issued, 90%", bars=True))
        layers.append(Dots([0], issued["median"], GREY, label="as issued, median"))
    tips = []
    for place, row in zip(x, records(history), strict=True):
        text = f"after {place_text(row)}\nmedian {loss_text(row['median'])}\n90%: {span(row)}"
        tips.append(Tip(place, row["median"], text))
    label = f"final {tracking.fit.metric}"
    if (tracking.events["kind"] == "measurement").any():
        label += ", without changes of measurement"
    title = "How the forecast of the end has moved"
    return Chart(title, axis.label, label, layers, tips, x_text=axis.text)


def _axis(tracking: Tracking, run: str) -> Axis:
    return Axis(tracking._updates[run].run.live)


def _outlook(tracking: Tracking, run: str) -> pd.DataFrame:
    outlook = of_run(tracking.outlook, run)
    return outlook[:0] if tracking._row("standing", run)["ended"] else outlook


def _issued_layers(x: np.ndarray, table: pd.DataFrame, name: str) -> list[Layer]:
    return [
        Band(x, table["lower_90"], table["upper_90"], GREY, 0.2, f"{name}, 90%"),
        Line(x, table["median"], GREY, 1.3, dashed=True, label=f"{name}, median"),
    ]


def _updated_layers(axis: Axis, ahead: pd.DataFrame) -> list[Layer]:
    if ahead.empty:
        return []
    return interval_layers(axis.at(ahead["tokens"]), ahead, BLUE, "updated median")


def _range(bands: np.ndarray, values: np.ndarray, margin: float) -> Range:
    """That of the forecasts, and of the values that are no further above them than `margin`."""
    return padded(np.r_[bands.ravel(), values[values < bands.max() + margin]])


def _dots(
    axis: Axis, seen: pd.DataFrame, values: np.ndarray, y_range: Range
) -> tuple[list[Layer], list[Tip]]:
    """The evaluations. Those that are NaN or off the scale stand in red at the top."""
    low, high = y_range
    x = axis.at(seen["tokens"])
    is_shown = values <= high
    y = np.where(is_shown, values, high - 0.02 * (high - low))
    layers: list[Layer] = []
    if is_shown.any():
        layers.append(Dots(x[is_shown], y[is_shown], INK, 3.5 if len(x) < 150 else 2.2, "logged"))
    if not is_shown.all():
        layers.append(Dots(x[~is_shown], y[~is_shown], RED, 6, "off the scale, or NaN"))
    tips = []
    for place, height, row in zip(x, y, records(seen), strict=True):
        loss = "NaN" if row["loss"] is None else loss_text(row["loss"])
        tips.append(Tip(place, height, f"{place_text(row)}\n{loss}"))
    return layers, tips


def _rules(tracking: Tracking, axis: Axis, top: float) -> tuple[list[Rule], list[Tip]]:
    """Of several that are close together, the first has its text on the plot; the tips have all."""
    plan = axis.live.plan
    alarms = of_run(tracking.alarms, plan.name)
    events = of_run(tracking.events, plan.name)
    is_open = alarms["status"] == "open"
    marks = []
    for row in records(alarms[is_open].tail(MOST_RULES)):
        marks.append(Rule(row["tokens"], RED, "open alarm", f"{row['kind']}: {row['metric']}"))
    for row in records(alarms[~is_open].tail(MOST_RULES)):
        marks.append(Rule(row["tokens"], GREY, "past alarm", f"{row['kind']}, {row['status']}"))
    for row in records(events[events["status"].isin(["estimated", "to come"])].tail(MOST_RULES)):
        marks.append(Rule(row["tokens"], PURPLE, "declared event", row["event"]))
    starts = {tokens: ", ".join(filter(None, names)) for tokens, *names in plan.phase_starts}
    if plan.change:
        text = starts.pop(plan.change.tokens, "new plan")
        marks.append(Rule(plan.change.tokens, ORANGE, "change of plan", text))
    marks += [Rule(tokens, GREEN, "start of a phase", text) for tokens, text in starts.items()]

    least_gap = LABEL_GAP * float(axis.at(plan.total))
    rules: list[Rule] = []
    tips = []
    for mark in marks:
        if mark.x < axis.left:
            continue
        x = float(axis.at(mark.x))
        is_crowded = any(other.text and abs(other.x - x) < least_gap for other in rules)
        rules.append(replace(mark, x=x, text="" if is_crowded else _shortened(mark.text)))
        tips.append(Tip(x, top, mark.text))
    return rules, tips


def _shortened(text: str) -> str:
    if len(text) <= LABEL_LENGTH:
        return text
    return "".join(textwrap.wrap(text, LABEL_LENGTH - 1)[:1]) + "…"


def _thinned(rows: pd.DataFrame) -> pd.DataFrame:
    """Evenly spaced rows, and the highest of any stretch in which one stands out."""
    if len(rows) <= MOST_DOTS:
        return rows
    stretch = np.arange(len(rows)) * (MOST_DOTS // 2) // len(rows)
    groups = rows["loss"].fillna(np.finfo(float).max / 4).groupby(stretch)
    rise = groups.max() - groups.median()
    return rows.loc[np.union1d(groups.idxmax()[rise > 2 * rise.median()], groups.tail(1).index)]
