"""Draws as medians and equal-tailed intervals, under the column names that every output uses."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.formatting import loss_text

type Row = dict[str, Any]  # of a table, by column
USUAL_INTERVALS = (50.0, 90.0)
COLUMNS_AT_ONCE = 1000  # sorting takes a copy


def as_intervals(intervals: Iterable[float] | float) -> tuple[float, ...]:
    """The `intervals` keyword, checked: one width or several."""
    try:
        widths = tuple(map(float, [intervals] if np.isscalar(intervals) else intervals))
    except (TypeError, ValueError):
        raise InputError(
            f"{option('intervals')} takes widths in percent, such as 99.", "bad_interval"
        ) from None
    interval_levels(widths)
    return widths


def interval_levels(intervals: Iterable[float] = ()) -> dict[str, float]:
    """Quantile levels by column name: the median, the usual intervals, and these others (in percent)."""
    levels = {"median": 0.5}
    for width in sorted({*USUAL_INTERVALS, *intervals}):
        if not 1 <= width < 100:
            raise InputError(
                f"An interval of {width:g}% is not possible. Give one from 1 to below 100.",
                "bad_interval",
            )
        levels |= {f"lower_{width:g}": 0.5 - width / 200, f"upper_{width:g}": 0.5 + width / 200}
    return levels


def quantiles(draws: np.ndarray, levels: Sequence[float] | np.ndarray) -> np.ndarray:
    """Over the first axis. NumPy sorts a row far faster than it partitions a column at many places."""
    if draws.ndim == 2 and draws.shape[1] > COLUMNS_AT_ONCE:
        return np.hstack([quantiles(part, levels) for part in np.array_split(draws, 2, axis=1)])
    ordered = np.moveaxis(draws, 0, -1).copy()
    ordered.sort()
    place = np.asarray(levels) * (len(draws) - 1)
    below, above = (
        ordered[..., np.floor(place).astype(int)],
        ordered[..., np.ceil(place).astype(int)],
    )
    found = below + np.subtract(above, below, where=above > below, out=np.zeros(below.shape)) * (
        place % 1
    )
    return np.moveaxis(np.where(np.isnan(ordered[..., -1:]), np.nan, found), -1, 0)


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


def final_sentence(row: Row, metric: str, plan_text: str = "") -> str:
    who = ("The hero" if row["run"] == "hero" else row["run"]) + (
        f" ({plan_text})" if plan_text else ""
    )
    median, low, high = (loss_text(row[name]) for name in ("median", "lower_90", "upper_90"))
    return f"{who} should end with {metric} {median}, and with 90% probability between {low} and {high}."
