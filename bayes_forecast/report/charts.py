"""A chart as data, drawn by Matplotlib for images and as SVG for the page."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bayes_forecast.formatting import format_count

if TYPE_CHECKING:
    import pandas as pd

    from bayes_forecast.notes import Finding

BLUE = "#1f6fb2"
ORANGE = "#d97706"
GREEN = "#14866d"
RED = "#c0392b"
PURPLE = "#8452a8"
GREY = "#8a94a0"
INK = "#1c2430"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, RED, "#7a6a2f", "#c2568f", "#3a9fb5")
PERCENT_RANGE = (-3, 103)
LETTER_HEIGHT = 0.02  # of upright text, as a share of the chart's height
MOST_TICKS = 6

type Range = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Band:
    """A filled range; with one x, or `bars`, a thick upright bar at each."""

    x: ArrayLike
    low: ArrayLike
    high: ArrayLike
    colour: str = BLUE
    opacity: float = 0.18
    label: str = ""
    bars: bool = False


@dataclass(frozen=True, eq=False)
class Line:
    x: ArrayLike
    y: ArrayLike
    colour: str = BLUE
    width: float = 2.0
    dashed: bool = False
    label: str = ""


@dataclass(frozen=True, eq=False)
class Dots:
    x: ArrayLike
    y: ArrayLike
    colour: str = INK
    size: float = 5.0
    label: str = ""


@dataclass(frozen=True)
class Rule:
    """An upright line across the chart, such as an event. Its `text` is written along it."""

    x: float
    colour: str = GREY
    label: str = ""
    text: str = ""


@dataclass(frozen=True)
class Level:
    """A level line across the chart, such as a target. Its `text` is written along it."""

    y: float
    colour: str = GREY
    label: str = ""
    text: str = ""


@dataclass(frozen=True)
class Tip:
    """What the page shows while the pointer is near this place."""

    x: float
    y: float
    text: str


Layer = Band | Line | Dots | Rule | Level


@dataclass(frozen=True, eq=False)
class Chart:
    title: str
    x_label: str
    y_label: str
    layers: Sequence[Layer]
    tips: Sequence[Tip] = ()
    log_x: bool = False
    x_text: Callable[[float], str] = "{:g}".format
    y_range: Range | None = None
    x_names: Sequence[str] = ()  # categories, at x = 1, 2, ...
    log10_y: bool = False  # the layers' heights are log10 of what the axis says

    def x_limits(self) -> Range:
        """The range that shows every layer."""
        if self.x_names:
            return 0.4, len(self.x_names) + 0.6
        x = _joined(layer.x for layer in self.layers if not isinstance(layer, Level))
        if not self.log_x:
            return padded(x)
        left, right = padded(np.log(x))
        return math.exp(left), math.exp(right)

    def y_limits(self) -> Range:
        return self.y_range or padded(_joined(heights(layer) for layer in self.layers))

    def x_ticks(self) -> list[tuple[float, str]]:
        if self.x_names:
            return list(enumerate(self.x_names, start=1))
        return [(x, self.x_text(x)) for x in _ticks(*self.x_limits(), log=self.log_x)]

    def y_ticks(self) -> list[tuple[float, str]]:
        if self.log10_y:
            low, high = self.y_limits()
            return [(math.log10(y), format_count(y)) for y in _ticks(10**low, 10**high, log=True)]
        return [(y, f"{y:g}") for y in _ticks(*self.y_limits())]

    def text_above(self, rule: Rule) -> bool:
        """Whether a rule's text goes at the top: only if it does not fit under the data."""
        drawn = [layer for layer in self.layers if isinstance(layer, Line | Dots)]
        x = _joined(layer.x for layer in drawn)
        if not x.size:
            return False
        nearest_height = _joined(layer.y for layer in drawn)[np.abs(x - rule.x).argmin()]
        low, high = self.y_limits()
        needed = min(LETTER_HEIGHT * (len(rule.text) + 3), 0.5)
        return bool(nearest_height < low + needed * (high - low))

    def legend(self) -> list[Layer]:
        """The first layer under each label."""
        first: dict[str, Layer] = {}
        for layer in self.layers:
            first.setdefault(layer.label, layer)
        return [layer for label, layer in first.items() if label]


@dataclass(frozen=True, eq=False)
class Sheet:
    """A figure: charts in a grid under a title, and above that the problems among `findings`."""

    charts: Sequence[Chart]
    title: str
    caption: str = ""
    columns: int | None = None  # by default, as many as fill the grid
    findings: Iterable[Finding] = field(default=(), kw_only=True)
    is_alarm: bool = field(default=False, kw_only=True)  # then the title is red


def interval_layers(
    x: ArrayLike, table: pd.DataFrame, colour: str = BLUE, label: str = "", *, bars: bool = False
) -> list[Layer]:
    """Two intervals and the median, from the usual columns. `label` is the median's."""
    bars = bars or np.size(x) == 1
    layers: list[Layer] = []
    for width, opacity in ((90, 0.18), (50, 0.32)):
        name = f"{width}% interval" if label else ""
        low, high = table[f"lower_{width}"], table[f"upper_{width}"]
        layers.append(Band(x, low, high, colour, opacity, name, bars))
    if bars:
        return [*layers, Dots(x, table["median"], colour, 6, label)]
    return [*layers, Line(x, table["median"], colour, label=label)]


def tips_at(x: Iterable[float], y: Iterable[float], texts: Iterable[str]) -> list[Tip]:
    return [Tip(*parts) for parts in zip(x, y, texts, strict=True)]


def heights(layer: Layer) -> np.ndarray:
    """Every y that a layer draws."""
    if isinstance(layer, Band):
        return _joined([layer.low, layer.high])
    return _joined([] if isinstance(layer, Rule) else [layer.y])


def padded(values: ArrayLike, margin: float = 0.04) -> Range:
    """The range of the finite values, widened on both sides by a share of itself."""
    finite = _joined([values])
    finite = finite[np.isfinite(finite)]
    low, high = float(finite.min()), float(finite.max())
    padding = margin * (high - low) or 0.05 * abs(high) or 1.0
    return low - padding, high + padding


def _joined(parts: Iterable[ArrayLike]) -> np.ndarray:
    return np.concatenate([[], *(np.ravel(part) for part in parts)]).astype(float)


def _ticks(low: float, high: float, *, log: bool = False) -> np.ndarray:
    """A few round values within a range."""
    if log and high / low > 8:
        powers = np.arange(np.floor(np.log10(low)), np.ceil(np.log10(high)))
        stride = math.ceil(len(powers) / (MOST_TICKS + 1))
        multiples = [1.0] if high / low > 300 else [1.0, 3.0]
        values = np.outer(10.0 ** powers[::stride], multiples).ravel()
    else:
        least_step = (high - low) / MOST_TICKS
        steps = 10 ** np.floor(np.log10(least_step)) * np.array([1, 2, 2.5, 5, 10])
        step = steps[steps >= least_step][0]
        counts = np.arange(np.ceil(low / step), np.floor(high / step) + 1)
        values = step * counts + 0.0  # adding 0 turns -0 into 0
    return values[(values >= low) & (values <= high)]
