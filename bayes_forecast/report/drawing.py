"""Draw figures with Matplotlib, without pyplot or any global state."""

import io
import math
import textwrap
import warnings
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayes_forecast.formatting import printable, short_label
from bayes_forecast.report.charts import INK, RED, Band, Chart, Dots, Level, Line, Rule, Sheet
from bayes_forecast.sentences import captions

# In inches. The margins are fixed, since a layout engine would draw everything twice.
PANEL_WIDTH = 6.0
PANEL_HEIGHT = 4.6
PANEL_GAP = 1.0  # of a panel's height, for its title and its axis
LEAST_WIDTH = 8.5
TITLE_LINE = 0.24
LEGEND_LINE = 0.2
CAPTION_LINE = 0.16

MUTED = "#55606e"
MOST_AVOIDED = 10  # bars that a legend keeps clear of


class NotebookFigure(Figure):
    """It shows in a notebook whether or not pyplot has been loaded."""

    def _repr_png_(self) -> bytes:
        return png(self)


def plain(text: object, most: int = 200) -> str:
    """Text that Matplotlib will not read as mathematics."""
    text = printable(text)
    if len(text) > most:
        text = text[: most - 1] + "…"
    return text.replace("$", r"\$")


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def render(sheet: Sheet) -> Figure:
    charts = sheet.charts
    columns = min(sheet.columns or _usual_columns(len(charts)), len(charts))
    rows = math.ceil(len(charts) / columns)
    width = max(PANEL_WIDTH * columns, LEAST_WIDTH)

    banner = []
    for problem in captions.problem_banner(sheet.findings):
        banner += textwrap.wrap(plain(problem, 500), int(width * 10.5))
    title = textwrap.wrap(plain(sheet.title), int(width * 9))
    caption = textwrap.wrap(plain(sheet.caption, 900), int(width * 14))

    above_title = 0.18 + TITLE_LINE * len(banner)
    top = above_title + 0.52 + TITLE_LINE * max(len(title), 1)
    legend = max(_legend_below(chart) for chart in charts)
    bottom = 0.75 + legend + CAPTION_LINE * len(caption)
    if any(_has_tall_ticks(chart) for chart in charts):
        bottom += 0.3
    height = top + rows * PANEL_HEIGHT - PANEL_GAP + (rows - 1) * legend + bottom

    figure = NotebookFigure(figsize=(width, height), dpi=130, facecolor="white")
    grid = figure.add_gridspec(
        rows,
        columns,
        left=0.85 / width,
        right=1 - 0.3 / width,
        top=1 - top / height,
        bottom=bottom / height,
        wspace=0.2,
        hspace=0.3 + legend / (PANEL_HEIGHT - PANEL_GAP),
    )
    for index, chart in enumerate(charts):
        draw_chart(figure.add_subplot(grid[index]), chart)

    left = 0.2 / width
    ink = RED if sheet.is_alarm else INK
    for lines, down, size, colour in ((banner, 0.15, 11, RED), (title, above_title, 13, ink)):
        text = "\n".join(lines)
        figure.text(left, 1 - down / height, text, va="top", size=size, weight="bold", color=colour)
    figure.text(left, 0.12 / height, "\n".join(caption), va="bottom", size=8.5, color=MUTED)
    return figure


def draw_chart(axes: Axes, chart: Chart) -> None:
    handles: dict[str, Artist] = {}
    for layer in chart.layers:
        match layer:
            case Band():
                handle = _draw_band(axes, layer)
            case Line():
                handle = _draw_line(axes, layer)
            case Dots():
                handle = _draw_dots(axes, layer)
            case Level():
                handle = _draw_level(axes, layer)
            case Rule():
                handle = _draw_rule(axes, layer, chart.text_above(layer))
        if layer.label:
            handles.setdefault(layer.label, handle)
    _draw_axes(axes, chart)
    if handles:
        _draw_legend(axes, chart, handles)


def _usual_columns(charts: int) -> int:
    return 2 if charts in (2, 4) else 3


def _draw_axes(axes: Axes, chart: Chart) -> None:
    scale = "log" if chart.log_x else "linear"
    axes.set(xscale=scale, xlim=chart.x_limits(), ylim=chart.y_limits())
    axes.minorticks_off()
    x_ticks = dict(chart.x_ticks())
    y_ticks = dict(chart.y_ticks())
    slant = {"rotation": 25, "ha": "right", "size": 9} if chart.x_names else {}
    x_labels = [_tick_label(text) for text in x_ticks.values()]
    axes.set_xticks(list(x_ticks), x_labels, minor=False, **slant)
    axes.set_yticks(list(y_ticks), list(y_ticks.values()))
    axes.set_title(plain(chart.title, 60), loc="left", size=11, color=INK, y=1.01)
    axes.set_xlabel(plain(chart.x_label, 70), color=MUTED)
    axes.set_ylabel(plain(short_label(chart.y_label), 50), color=MUTED)
    axes.grid(color="#e6e9ed", linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _tick_label(text: str) -> str:
    return "\n".join(plain(line, 18) for line in text.split("\n"))


def _draw_legend(axes: Axes, chart: Chart, handles: dict[str, Artist]) -> None:
    labels = [plain(label, 44) for label in handles]
    placement: dict[str, Any] = {"framealpha": 0.8}
    if _legend_below(chart):
        placement = {
            "loc": "upper center",
            "bbox_to_anchor": (0.5, 0),
            "borderaxespad": 5.4 if _has_tall_ticks(chart) else 4.2,
            "ncols": 2,
        }
    axes.legend(list(handles.values()), labels, fontsize=9, edgecolor="none", **placement)


def _has_tall_ticks(chart: Chart) -> bool:
    return bool(chart.x_names) or any("\n" in text for _, text in chart.x_ticks())


def _legend_below(chart: Chart) -> float:
    """The inches that the legend takes under the axis, where it goes if it could cover text."""
    rules = [layer for layer in chart.layers if isinstance(layer, Rule) and layer.text]
    if not any(chart.text_above(rule) for rule in rules):
        return 0.0
    return LEGEND_LINE * math.ceil(len(chart.legend()) / 2)


def _draw_band(axes: Axes, band: Band) -> Artist:
    x = np.ravel(band.x).astype(float)
    low, high = np.ravel(band.low), np.ravel(band.high)
    if not band.bars and x.size != 1:
        return axes.fill_between(x, low, high, color=band.colour, alpha=band.opacity, linewidth=0)
    if x.size <= MOST_AVOIDED:
        axes.plot([x, x], [low, high], alpha=0)  # a legend avoids lines, but would cover bars
    return axes.vlines(x, low, high, color=band.colour, alpha=band.opacity, linewidth=10)


def _draw_line(axes: Axes, line: Line) -> Artist:
    x = np.asarray(line.x, dtype=float)
    style = "--" if line.dashed else "-"
    return axes.plot(x, line.y, style, color=line.colour, linewidth=line.width)[0]


def _draw_dots(axes: Axes, dots: Dots) -> Artist:
    x = np.asarray(dots.x, dtype=float)
    return axes.plot(x, dots.y, "o", color=dots.colour, markersize=dots.size, markeredgewidth=0)[0]


def _draw_level(axes: Axes, level: Level) -> Artist:
    axes.text(
        0.99,
        level.y,
        plain(level.text, 40),
        transform=axes.get_yaxis_transform(),
        ha="right",
        va="bottom",
        size=8,
        color=MUTED,
    )
    return axes.axhline(level.y, color=level.colour, linewidth=1.2, linestyle="--")


def _draw_rule(axes: Axes, rule: Rule, text_above: bool) -> Artist:
    if rule.text:
        axes.text(
            rule.x,
            0.98 if text_above else 0.02,
            plain(rule.text, 40),
            transform=axes.get_xaxis_transform(),
            rotation=90,
            ha="right",
            va="top" if text_above else "bottom",
            size=7.5,
            color=MUTED,
        )
    return axes.axvline(rule.x, color=rule.colour, linewidth=1.2, linestyle=":")
