"""Render blocks as one self-contained HTML page."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from numpy.typing import ArrayLike

from bayes_forecast.report.blocks import Block, problems_first, without_charts
from bayes_forecast.report.charts import Chart

MOST_TIPS = 1500  # of a chart, which keeps the page small


class Placement:
    """A chart's data in percent of its box, so that it fits any screen and its text keeps size."""

    def __init__(self, chart: Chart) -> None:
        self.chart = chart
        self.x_range = chart.x_limits()
        self.y_range = chart.y_limits()

    def across(self, x: ArrayLike) -> np.ndarray:
        scale = np.log if self.chart.log_x else np.asarray
        left, right = scale(self.x_range)
        share = (scale(np.asarray(x, dtype=float)) - left) / (right - left)
        return np.round(100 * share, 2)

    def down(self, y: ArrayLike) -> np.ndarray:
        low, high = self.y_range
        share = (high - np.asarray(y, dtype=float)) / (high - low)
        return np.round(100 * share, 2)

    def pairs(self, x: ArrayLike, y: ArrayLike) -> list[str]:
        places = zip(np.ravel(self.across(x)), np.ravel(self.down(y)), strict=True)
        return [f"{left:g},{top:g}" for left, top in places if np.isfinite(left + top)]

    def x_ticks(self) -> list[tuple[np.ndarray, str]]:
        return [(self.across(x), text) for x, text in self.chart.x_ticks()]

    def y_ticks(self) -> list[tuple[np.ndarray, str]]:
        return [(self.down(y), text) for y, text in self.chart.y_ticks()]

    def tips(self) -> list[tuple[float, float, str]]:
        stride = len(self.chart.tips) // MOST_TIPS + 1
        tips = self.chart.tips[::stride]
        lefts = self.across([tip.x for tip in tips]).tolist()
        tops = self.down([tip.y for tip in tips]).tolist()
        places = zip(lefts, tops, tips, strict=True)
        return [(left, top, tip.text) for left, top, tip in places if 0 <= top <= 100]


def page(title: str, blocks: Sequence[Block]) -> str:
    return _render("report.html", title, blocks)


def fragment(blocks: Sequence[Block]) -> str:
    """For a notebook's cell, with its styles kept to itself."""
    return _render("notebook.html", "", without_charts(blocks))


def _render(template: str, title: str, blocks: Sequence[Block]) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(
        title=title, blocks=problems_first(blocks), place=Placement, kind=_kind
    )


def _kind(part: object) -> str:
    return type(part).__name__
