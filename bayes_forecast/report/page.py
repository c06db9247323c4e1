"""Render blocks as one self-contained HTML file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from numpy.typing import ArrayLike

from bayes_forecast.report.blocks import Block, problems_first
from bayes_forecast.report.charts import Chart, ticks

MOST_TIPS = 1500


class Placement:
    """A chart's data as percentages of its box, so that it stretches to any screen while its text does not."""

    def __init__(self, chart: Chart) -> None:
        self.chart = chart
        self.x_range, self.y_range = chart.limits()

    def across(self, x: ArrayLike) -> np.ndarray:
        scale = np.log if self.chart.log_x else np.asarray
        left, right = scale(self.x_range)
        return np.round(100 * (scale(np.asarray(x, dtype=float)) - left) / (right - left), 2)

    def down(self, y: ArrayLike) -> np.ndarray:
        low, high = self.y_range
        return np.round(100 * (high - np.asarray(y, dtype=float)) / (high - low), 2)

    def pairs(self, x: ArrayLike, y: ArrayLike) -> list[str]:
        places = zip(np.ravel(self.across(x)), np.ravel(self.down(y)), strict=True)
        return [f"{left:g},{top:g}" for left, top in places if np.isfinite(left + top)]

    def x_ticks(self) -> list[tuple[np.ndarray, str]]:
        return [(self.across(x), text) for x, text in self.chart.x_ticks(*self.x_range)]

    def y_ticks(self) -> list[tuple[np.ndarray, str]]:
        return [(self.down(y), f"{y:g}") for y in ticks(*self.y_range)]

    def tips(self) -> list[tuple[float, float, str]]:
        tips = self.chart.tips[:: len(self.chart.tips) // MOST_TIPS + 1]
        places = zip(
            self.across([tip.x for tip in tips]),
            self.down([tip.y for tip in tips]),
            tips,
            strict=True,
        )
        return [(float(left), float(top), tip.text) for left, top, tip in places if 0 <= top <= 100]


def write_page(title: str, blocks: Sequence[Block], path: Path) -> None:
    path.write_text(
        _render("report.html", title, blocks), encoding="utf-8", errors="backslashreplace"
    )


def fragment(blocks: Sequence[Block]) -> str:
    """For a notebook's cell, with its styles kept to itself."""
    return _render("notebook.html", "", [block for block in blocks if not isinstance(block, Chart)])


def _render(template: str, title: str, blocks: Sequence[Block]) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(
        title=title,
        blocks=problems_first(blocks),
        place=Placement,
        kind=lambda part: type(part).__name__,
    )
