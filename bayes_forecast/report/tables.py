"""Data frames as tables to show. Every table of medians and intervals is `interval_table`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.formatting import format_count, loss_text
from bayes_forecast.intervals import Row, estimate_text, interval_widths, records, span
from bayes_forecast.report.blocks import Table

type Style = Callable[[Any], str]

PLACE_STYLES: dict[str, Style] = {  # of the columns that say where a checkpoint is
    "progress": "{:.1%}".format,
    "tokens": format_count,
    "step": "{:,.0f}".format,
    "date": "{:.10}".format,
}


@dataclass(frozen=True)
class Column:
    header: str
    cell: Callable[[Row], str]
    is_text: bool = False  # text aligns left, and numbers right
    is_minor: bool = False  # a phone's screen has no room for it


def text(name: str, header: str | None = None) -> Column:
    """A column of words, such as the runs' names."""
    return Column(name if header is None else header, partial(_cell, name, str), is_text=True)


def number(name: str, style: Style | str, header: str | None = None) -> Column:
    """A column of numbers, in a style that is a function or a format such as "{:.1%}"."""
    style = style.format if isinstance(style, str) else style
    return Column(name if header is None else header, partial(_cell, name, style))


def minor(column: Column) -> Column:
    """The same column, which a phone's screen leaves out."""
    return replace(column, is_minor=True)


def if_several(rows: pd.DataFrame, name: str) -> list[Column]:
    """A column of words, unless it would say the same in every row."""
    return [text(name)] if rows[name].nunique() > 1 else []


def table(rows: pd.DataFrame, columns: Sequence[Column]) -> Table:
    cells = []
    for row in records(rows):
        cells.append([column.cell(row) for column in columns])
    leading_text = list(takewhile(lambda column: column.is_text, columns))
    minors = [index for index, column in enumerate(columns) if column.is_minor]
    return Table([column.header for column in columns], cells, len(leading_text), minors)


def interval_table(
    rows: pd.DataFrame,
    before: Sequence[Column],
    after: Sequence[Column] = (),
    *,
    median: str = "median",
    style: Style | Mapping[str, Style] = loss_text,
    widths: Sequence[str] | None = None,
) -> Table:
    """Each row's median and intervals, between other columns.

    Parameters
    ----------
    rows : pandas.DataFrame
        With `median`, `lower_90`, `upper_90` and so on.
    before, after : sequence of Column
    median : str
        The header of the median.
    style : function, or a mapping of them
        How to write a value. A mapping has a style for each row's `quantity`.
    widths : sequence of str, optional
        The intervals to show, such as ["90"]; by default all that the rows have.
    """

    def style_of(row: Row) -> Style:
        return style[row["quantity"]] if isinstance(style, Mapping) else style

    def median_cell(row: Row) -> str:
        return style_of(row)(row["median"])

    def interval_cell(width: str, row: Row) -> str:
        return span(row, width, style=style_of(row))

    columns = [*before, Column(median, median_cell)]
    for width in widths or interval_widths(rows):
        cell = partial(interval_cell, width)
        columns.append(Column(f"{width}% interval", cell, is_minor=width == "50"))
    return table(rows, [*columns, *after])


def checkpoint_table(rows: pd.DataFrame, rows_per_run: int) -> Table:
    """The columns of `forecast.csv`, at evenly spread checkpoints of each run."""
    runs = [_evenly_spread(run, rows_per_run) for _, run in rows.groupby("run", sort=False)]
    places = [number(name, style) for name, style in PLACE_STYLES.items() if name in rows]
    if "tokens" in rows:
        places = [minor(place) if place.header == "step" else place for place in places]
    cooled = []
    if "cooled_median" in rows:
        cooled = [Column("if cooled down now (90%)", partial(estimate_text, prefix="cooled_"))]
    return interval_table(pd.concat(runs), [*if_several(rows, "run"), *places], cooled)


def by_run(rows: pd.DataFrame) -> pd.DataFrame:
    """Each run's rows together, with the runs in the order in which they first appear."""
    order, _ = pd.factorize(rows["run"])
    return rows.iloc[np.argsort(order, kind="stable")]


def _cell(name: str, style: Style, row: Row) -> str:
    return "" if row[name] is None else style(row[name])


def _evenly_spread(run: pd.DataFrame, count: int) -> pd.DataFrame:
    if len(run) <= count:
        return run
    progress = run["progress"].to_numpy()
    wanted = np.linspace(progress.min(), progress.max(), count + 1)[1:]
    nearest = np.abs(progress[:, None] - wanted).argmin(axis=0)
    return run.iloc[np.unique(nearest)]
