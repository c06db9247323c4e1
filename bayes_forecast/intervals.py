"""Draws as medians and equal-tailed intervals, under the column names that every output uses."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.formatting import loss_text

type Row = dict[str, Any]  # of a table, by column
USUAL_INTERVALS = (50.0, 90.0)
COLUMNS_AT_ONCE = 1000  # a judgement: sorting takes a copy, which this keeps small


def as_intervals(intervals: Iterable[float] | float) -> tuple[float, ...]:
    """The `intervals` keyword, checked: one width or several."""
    try:
        widths = tuple(map(float, [intervals] if np.isscalar(intervals) else intervals))
    except (TypeError, ValueError):
        message = f"{option('intervals')} takes widths in percent, such as 99."
        raise InputError(message, "bad_interval") from None
    interval_levels(widths)
    return widths


def interval_levels(intervals: Iterable[float] = ()) -> dict[str, float]:
    """Quantile levels by column name: the median, the usual intervals, and these (in percent)."""
    levels = {"median": 0.5}
    for width in sorted({*USUAL_INTERVALS, *intervals}):
        if not 1 <= width < 100:
            message = f"An interval of {width:g}% is not possible. Give one from 1 to below 100."
            raise InputError(message, "bad_interval")
        levels[f"lower_{width:g}"] = 0.5 - width / 200
        levels[f"upper_{width:g}"] = 0.5 + width / 200
    return levels


def interval_widths(columns: Iterable[str]) -> list[str]:
    """The intervals that a table or a row has, such as ["50", "90"]."""
    return [name.removeprefix("lower_") for name in columns if name.startswith("lower_")]


def quantiles(draws: np.ndarray, levels: Sequence[float] | np.ndarray) -> np.ndarray:
    """Linearly interpolated quantiles, from `(draws, ...)` to `(levels, ...)`.

    These are `np.quantile`'s, but NumPy sorts a row far faster than it partitions a column at many
    places.
    """
    if draws.ndim == 2 and draws.shape[1] > COLUMNS_AT_ONCE:
        return np.hstack([quantiles(half, levels) for half in np.array_split(draws, 2, axis=1)])
    ordered = np.moveaxis(draws, 0, -1).copy()
    ordered.sort()
    position = np.asarray(levels) * (len(draws) - 1)
    below = ordered[..., np.floor(position).astype(int)]
    above = ordered[..., np.ceil(position).astype(int)]
    gap = np.subtract(above, below, where=above > below, out=np.zeros(below.shape))  # inf - inf
    has_nan = np.isnan(ordered[..., -1:])
    return np.moveaxis(np.where(has_nan, np.nan, below + gap * (position % 1)), -1, 0)


def summarise(draws: np.ndarray, intervals: Iterable[float] = ()) -> Row:
    """`median`, `lower_50`, `upper_50`, `lower_90`, ... over the first axis."""
    levels = interval_levels(intervals)
    values = quantiles(draws, list(levels.values()))
    return dict(zip(levels, values.tolist() if values.ndim == 1 else values, strict=True))


def records(table: pd.DataFrame) -> list[Row]:
    """A table as JSON takes it: None stands for unknown."""
    cells = table.to_numpy(object, copy=True)
    cells[table.isna().to_numpy(bool)] = None
    return [dict(zip(table.columns, row, strict=True)) for row in cells.tolist()]


def span(
    row: Row, width: str = "90", *, prefix: str = "", style: Callable[[Any], str] = loss_text
) -> str:
    """One of a row's intervals, as in "1.973 to 2.077"."""
    low = row[f"{prefix}lower_{width}"]
    high = row[f"{prefix}upper_{width}"]
    return f"{style(low)} to {style(high)}"


def estimate_text(row: Row, *, prefix: str = "", style: Callable[[Any], str] = loss_text) -> str:
    """A row's median and 90% interval, as in "2.024 (1.973 to 2.077)"."""
    return f"{style(row[f'{prefix}median'])} ({span(row, prefix=prefix, style=style)})"
