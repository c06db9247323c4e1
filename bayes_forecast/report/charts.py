"""A chart as data, drawn by Matplotlib for images and as SVG for the report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import pandas as pd

BLUE, ORANGE, GREEN, RED, PURPLE, GREY, INK = (
    "#1f6fb2",
    "#d97706",
    "#14866d",
    "#c0392b",
    "#8452a8",
    "#8a94a0",
    "#1c2430",
)
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, RED, "#7a6a2f", "#c2568f", "#3a9fb5")
LETTER = 0.02  # of upright text, as a share of the chart's height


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
    """What the report shows while the pointer is near this place."""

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
    y_range: tuple[float, float] | None = None
    x_names: Sequence[str] = ()  # categories, at x = 1, 2, ...

    def limits(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """The x and y ranges that show every layer."""
        x = np.concatenate(
            [np.ravel(layer.x) for layer in self.layers if not isinstance(layer, Level)]
        ).astype(float)
        y = [
            np.ravel(getattr(layer, name))
            for layer in self.layers
            for name in ("y", "low", "high")
            if hasattr(layer, name)
        ]
        left, right = np.exp(_padded(np.log(x))) if self.log_x else _padded(x)
        left, right = (0.4, len(self.x_names) + 0.6) if self.x_names else (left, right)
        return (left, right), self.y_range or _padded(np.concatenate(y).astype(float))

    def x_ticks(self, left: float, right: float) -> list[tuple[float, str]]:
        if self.x_names:
            return list(enumerate(self.x_names, start=1))
        return [(x, self.x_text(x)) for x in ticks(left, right, log=self.log_x)]

    def text_above(self, rule: Rule) -> bool:
        """Whether its text belongs at the top. The legend is often there, so only if it does not fit under the data."""
        drawn = [layer for layer in self.layers if isinstance(layer, Line | Dots)]
        across, up = (
            np.concatenate([[], *(np.ravel(getattr(layer, name)) for layer in drawn)])
            for name in "xy"
        )
        (low, high), needed = self.limits()[1], min(LETTER * (len(rule.text) + 3), 0.5)
        return bool(
            len(across) and up[np.abs(across - rule.x).argmin()] < low + needed * (high - low)
        )

    def frozen(self) -> Chart:
        """Without functions or tables, so that a process which has not loaded pandas can draw it."""

        def bare(layer: Layer) -> Layer:
            columns = {name: value for name, value in vars(layer).items() if np.ndim(value)}
            return replace(
                layer, **{name: np.asarray(value, dtype=float) for name, value in columns.items()}
            )  # type: ignore[arg-type]

        labels = dict(self.x_ticks(*self.limits()[0]))
        return replace(
            self, layers=list(map(bare, self.layers)), tips=(), x_text=labels.__getitem__
        )

    def legend(self) -> list[Layer]:
        """The first layer under each label."""
        first: dict[str, Layer] = {}
        for layer in self.layers:
            first.setdefault(layer.label, layer)
        return [layer for label, layer in first.items() if label]


def ticks(low: float, high: float, *, log: bool = False) -> np.ndarray:
    """Up to six round values within a range."""
    if log and high / low > 8:
        powers = np.arange(np.floor(np.log10(low)), np.ceil(np.log10(high)))
        steps = [1.0] if high / low > 300 else [1.0, 3.0]
        values = np.outer(10.0 ** powers[:: int(np.ceil(len(powers) / 7))], steps).ravel()
    else:
        candidates = 10 ** np.floor(np.log10((high - low) / 6)) * np.array([1, 2, 2.5, 5, 10])
        step = candidates[candidates >= (high - low) / 6][0]
        values = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1) + 0.0
    return values[(values >= low) & (values <= high)]


def interval_layers(
    x: ArrayLike, table: pd.DataFrame, colour: str = BLUE, label: str = "", *, bars: bool = False
) -> list[Layer]:
    """The 90% and 50% intervals and the median, from the usual columns. `label` names the median."""
    bars = bars or np.size(x) == 1
    return [
        Band(x, table["lower_90"], table["upper_90"], colour, 0.18, label and "90% interval", bars),
        Band(x, table["lower_50"], table["upper_50"], colour, 0.32, label and "50% interval", bars),
        Dots(x, table["median"], colour, 6, label)
        if bars
        else Line(x, table["median"], colour, label=label),
    ]


def _padded(values: np.ndarray) -> tuple[float, float]:
    low, high = values[np.isfinite(values)].min(), values[np.isfinite(values)].max()
    margin = 0.04 * (high - low) or 0.05 * abs(high) or 1.0
    return float(low - margin), float(high + margin)
