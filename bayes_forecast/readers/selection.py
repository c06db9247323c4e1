"""Keeps the rows of a table that `--where` and a time limit choose."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import chain

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import listed
from bayes_forecast.readers.cells import Cells, label_of, parse_cell
from bayes_forecast.readers.names import fold, role_of
from bayes_forecast.readers.privacy import is_secret_column, shown_cell
from bayes_forecast.readers.table import Table
from bayes_forecast.readers.wanted import NothingLoggedError, Wanted


def choose_rows(origin: str, tables: Sequence[Table], wanted: Wanted) -> list[str]:
    """Move the rows that were not chosen to each table's `set_aside`.

    Returns the patterns for runs that no column names, which are left for the caller to choose.
    """
    runs: list[str] = []
    for column, values in wanted.where:
        names = {table: _find_column(table, column, wanted) for table in tables}
        found = {table: name for table, name in names.items() if name}
        if found:
            _choose_by_column(origin, found, values)
        elif role_of(column) == "run":
            runs += values
        else:
            known = listed(dict.fromkeys(chain.from_iterable(table.names for table in tables)), 30)
            message = f"{origin} has no column {column!r} to choose rows by. It has: {known}."
            raise InputError(message, code="missing_column")
    if wanted.until is not None:
        for table in tables:
            _choose_by_time(table, wanted.until, wanted)
    return runs


def has_value(cell: object, values: Sequence[str]) -> bool:
    """Whether a cell is one of the values: as text in any case, as a glob, or as a number."""
    text = label_of(cell)
    for value in values:
        if text == value or fnmatchcase(text.casefold(), value.strip().casefold()):
            return True
        if math.isclose(_number(text), _number(value), rel_tol=1e-9):
            return True
    return False


def _number(text: str) -> float:
    try:
        return parse_cell(text)
    except InputError:
        return math.nan


def _find_column(table: Table, column: str, wanted: Wanted) -> str | None:
    """The column of that name, or else the one that plays that role."""
    for name in table.frame:
        if fold(name) == fold(column):
            return name
    return wanted.find_roles(table.origin, table.names).get(column.lower())


def _choose_by_column(origin: str, columns: dict[Table, str], values: Sequence[str]) -> None:
    held: list[str] = []
    for table, name in columns.items():
        labels = Cells(table, []).labels(name)
        chosen = [label for label in labels.categories if has_value(label, values)]
        held += list(labels.categories)
        _keep(table, np.asarray(labels.isin(chosen)), "other_rows")
    if any(len(table.frame) for table in columns):
        return
    name = next(iter(columns.values()))
    message = f"No row of {origin} has that {name!r}."
    if held and not is_secret_column(name):
        message += f" Its values are: {listed(map(shown_cell, dict.fromkeys(held)), 12)}."
    raise NothingLoggedError(message, code="no_rows")


def _choose_by_time(table: Table, until: float, wanted: Wanted) -> None:
    name = wanted.find_roles(table.origin, table.names).get("time")
    if not name:
        return
    times = pd.Series(Cells(table, []).times(name))
    is_later = ((times.ffill() if table.is_log else times) > until).to_numpy()
    if not is_later.any():
        return
    first_later = table.frame.index[is_later][0]
    _keep(table, ~is_later, "later_rows")
    is_empty = table.frame.empty
    table.restarts = [mark for mark in table.restarts if mark[0] < first_later and not is_empty]
    table.left_out = [rows for rows in table.left_out if min(rows.rows, default=0) < first_later]


def _keep(table: Table, is_kept: np.ndarray, cause: str) -> None:
    table.set_aside.append((cause, table.frame[~is_kept]))
    table.frame = table.frame[is_kept]
