"""Draw figures with Matplotlib, without pyplot or any global state."""

import io
import textwrap
import warnings
from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayes_forecast.notes import problems
from bayes_forecast.report.charts import (
    INK,
    RED,
    Band,
    Chart,
    Dots,
    Layer,
    Level,
    Line,
    Rule,
    ticks,
)
from bayes_forecast.report.figures import Sheet
from bayes_forecast.report.text import printable, short_label

PANEL_WIDTH, PANEL_HEIGHT, LINE_HEIGHT = 6.0, 4.6, 0.24  # inches
MUTED = "#55606e"
MOST_PROBLEMS, MOST_AVOIDED = 2, 10


def plain(text: object, most: int = 200) -> str:
    """Text that Matplotlib will not read as mathematics."""
    text = printable(text)
    return (text if len(text) <= most else text[: most - 1] + "…").replace("$", r"\$")


class NotebookFigure(Figure):
    """It shows in a notebook whether or not pyplot has been loaded."""

    def _repr_png_(self) -> bytes:
        return png(self)


def render(sheet: Sheet) -> Figure:
    """The margins are fixed: a layout engine would draw it all twice."""
    charts, title, caption, columns, findings = (
        sheet.charts,
        sheet.title,
        sheet.caption,
        sheet.columns,
        sheet.findings,
    )
    columns = min(columns, len(charts))
    rows, width = -(-len(charts) // columns), max(PANEL_WIDTH * columns, 8.5)
    found = [f"Problem: {finding.text}" for finding in problems(findings)]
    found[MOST_PROBLEMS:] = [f"The report has {len(found) - MOST_PROBLEMS} more."] * (
        len(found) > MOST_PROBLEMS
    )
    banner = [line for text in found for line in textwrap.wrap(plain(text, 500), int(width * 10.5))]
    title, caption = (
        textwrap.fill(plain(title), int(width * 9)),
        textwrap.fill(plain(caption, 900), int(width * 14)),
    )
    above = 0.18 + LINE_HEIGHT * len(banner)
    top = above + 0.52 + LINE_HEIGHT * (title.count("\n") + 1)
    legend = max(map(_legend_below, charts))
    bottom = (
        0.75 + legend + 0.16 * len(caption.splitlines()) + 0.3 * any(map(_has_tall_ticks, charts))
    )
    height = rows * PANEL_HEIGHT + (rows - 1) * legend - 1.0 + top + bottom
    figure = NotebookFigure(figsize=(width, height), dpi=130, facecolor="white")
    margins = {
        "left": 0.85 / width,
        "right": 1 - 0.3 / width,
        "top": 1 - top / height,
        "bottom": bottom / height,
    }
    grid = figure.add_gridspec(
        rows, columns, wspace=0.2, hspace=0.3 + legend / (PANEL_HEIGHT - 1.0), **margins
    )
    for index, chart in enumerate(charts):
        draw_chart(figure.add_subplot(grid[index]), chart)
    figure.text(
        0.2 / width,
        1 - 0.15 / height,
        "\n".join(banner),
        va="top",
        size=11,
        weight="bold",
        color=RED,
    )
    figure.text(0.2 / width, 1 - above / height, title, va="top", size=13, weight="bold", color=INK)
    figure.text(0.2 / width, 0.12 / height, caption, va="bottom", size=8.5, color=MUTED)
    return figure


def draw_chart(axes: Axes, chart: Chart) -> None:
    handles = {id(layer): _draw_layer(axes, layer, chart) for layer in chart.layers}
    (left, right), (low, high) = chart.limits()
    axes.set(xscale="log" if chart.log_x else "linear", xlim=(left, right), ylim=(low, high))
    axes.minorticks_off()
    across, up = dict(chart.x_ticks(left, right)), ticks(low, high)
    labels = ["\n".join(plain(line, 18) for line in text.split("\n")) for text in across.values()]
    slant = {"rotation": 25, "ha": "right", "size": 9} if chart.x_names else {}
    axes.set_xticks(list(across), labels, minor=False, **slant)
    axes.set_yticks(up, [f"{value:g}" for value in up])
    axes.set_title(plain(chart.title, 60), loc="left", size=11, color=INK, y=1.01)
    axes.set_xlabel(plain(chart.x_label, 70), color=MUTED)
    axes.set_ylabel(plain(short_label(chart.y_label), 50), color=MUTED)
    axes.grid(color="#e6e9ed", linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    if shown := chart.legend():
        labels = [plain(layer.label, 44) for layer in shown]
        legend = partial(
            axes.legend,
            [handles[id(layer)] for layer in shown],
            labels,
            fontsize=9,
            edgecolor="none",
        )
        if _legend_below(chart):
            gap = 5.4 if _has_tall_ticks(chart) else 4.2
            legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=gap, ncols=2)
        else:
            legend(framealpha=0.8)


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def warm_up() -> None:
    """Load the fonts and the backend."""
    layers: list[Layer] = [
        Band([1, 2], [0, 1], [2, 3]),
        Line([1, 2], [1, 2], label="a"),
        Rule(1, text="b"),
    ]
    png(render(Sheet([Chart("c", "d", "e", layers)], "f", "g")))


def _has_tall_ticks(chart: Chart) -> bool:
    return bool(chart.x_names) or any("\n" in text for _, text in chart.x_ticks(*chart.limits()[0]))


def _legend_below(chart: Chart) -> float:
    """The inches that the legend takes under the axis. It goes there if it could cover the text of a rule."""
    crowded = any(
        isinstance(layer, Rule) and layer.text and chart.text_above(layer) for layer in chart.layers
    )
    return crowded * 0.2 * -(-len(chart.legend()) // 2)


def _draw_layer(axes: Axes, layer: Layer, chart: Chart) -> Artist:
    if isinstance(layer, Level):
        place = axes.get_yaxis_transform()
        axes.text(
            0.99,
            layer.y,
            plain(layer.text, 40),
            transform=place,
            ha="right",
            va="bottom",
            size=8,
            color=MUTED,
        )
        return axes.axhline(layer.y, color=layer.colour, linewidth=1.2, linestyle="--")
    x = np.asarray(layer.x, dtype=float)
    if isinstance(layer, Band):
        if layer.bars or x.size == 1:
            if x.size <= MOST_AVOIDED:  # a legend keeps clear of lines, and not of these bars
                axes.plot(
                    [x.ravel(), x.ravel()], [np.ravel(layer.low), np.ravel(layer.high)], alpha=0
                )
            return axes.vlines(
                x, layer.low, layer.high, color=layer.colour, alpha=layer.opacity, linewidth=10
            )
        return axes.fill_between(
            x, layer.low, layer.high, color=layer.colour, alpha=layer.opacity, linewidth=0
        )
    if isinstance(layer, Line):
        return axes.plot(
            x, layer.y, "--" if layer.dashed else "-", color=layer.colour, linewidth=layer.width
        )[0]
    if isinstance(layer, Dots):
        return axes.plot(
            x, layer.y, "o", color=layer.colour, markersize=layer.size, markeredgewidth=0
        )[0]
    if layer.text:
        height, side = (0.98, "top") if chart.text_above(layer) else (0.02, "bottom")
        text, place = plain(layer.text, 40), axes.get_xaxis_transform()
        axes.text(
            layer.x,
            height,
            text,
            transform=place,
            rotation=90,
            ha="right",
            va=side,
            size=7.5,
            color=MUTED,
        )
    return axes.axvline(layer.x, color=layer.colour, linewidth=1.2, linestyle=":")
