"""What every source is opened as: a DataFrame, and what the source states beside it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note
from bayes_forecast.readers.names import tidy_text
from bayes_forecast.readers.wanted import Wanted
from bayes_forecast.runs.columns import Plan

type Record = Mapping[str, object]

# In a column of numbers NaN means "not logged", so a NaN that was logged travels as this.
LOGGED_NAN = -math.inf

MAX_DOCUMENT_BYTES = 2 * 2**30
MAX_RUNS = 5000
MAX_EXTRA_COLUMNS = 100


@dataclass(frozen=True)
class LeftOut:
    """Rows that were not read, and why. Without a `metric`, they may have held any."""

    cause: str
    rows: Sequence[int] | np.ndarray
    metric: str | None = None


@dataclass(eq=False)
class Table:
    """One file's or tracker's rows, in the order of writing, indexed as a message counts them."""

    origin: str
    frame: pd.DataFrame
    names: list[str] = field(default_factory=list)  # every column, kept in `frame` or not
    unit: str = "row"
    is_log: bool = False  # written by a trainer, so that a blank is just another series
    run: str = ""  # the run that it belongs to, if no column says so
    run_id: str = ""
    version: str = ""  # a launch's own folder or ID; it may or may not continue an earlier one
    rank: int | None = None  # of the process that wrote it, if its folder says so
    architecture: frozenset[tuple[str, str]] = frozenset()  # the sizes in its hyperparameters
    stands_alone: bool = False  # never a launch of a run with another name
    stated: Plan = field(default_factory=dict)  # by a configuration beside the numbers
    restarts: list[tuple[int, int]] = field(default_factory=list)  # a row, and the step marked
    left_out: list[LeftOut] = field(default_factory=list)
    set_aside: list[tuple[str, pd.DataFrame]] = field(default_factory=list)  # by cause
    notes: list[Note] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.names = self.names or list(self.frame.columns)

    def place(self, row: float) -> str:
        return f"{self.origin}, {self.unit} {int(row)}"

    def rename(self, shown: Callable[[str], str]) -> None:
        """Change the columns' names wherever they are held."""
        self.names = list(map(shown, self.names))
        for frame in (self.frame, *(frame for _, frame in self.set_aside)):
            frame.columns = pd.Index(list(map(shown, frame.columns)))
        self.left_out = [
            replace(rows, metric=rows.metric and shown(rows.metric)) for rows in self.left_out
        ]

    def note(self, text: str, code: str) -> None:
        self.notes.append(Note(text, code))

    def refusal(self, row: float, column: str, cause: str, code: str) -> InputError:
        return InputError(f"{self.place(row)}, column {column!r}: {cause}", code=code)


def is_selected(pattern: str, name: str, run_id: str = "") -> bool:
    is_id = bool(run_id) and pattern == run_id
    return pattern == name or is_id or fnmatchcase(name, pattern)


def column_of(cells: pa.Array | pa.ChunkedArray) -> pd.Series:
    """Arrow's cells as floats or else as text, with a logged NaN kept apart from a blank."""
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)
    if any(is_kind(cells.type) for is_kind in kinds):
        numbers = pc.cast(cells, pa.float64(), safe=False)
        return pc.if_else(pc.is_nan(numbers), LOGGED_NAN, numbers).to_pandas()
    try:
        return pc.cast(cells, pa.large_string()).to_pandas()
    except pa.ArrowException:
        return _as_text(cells.to_pylist())


def frame_of(records: Sequence[Record], rows: Iterable[int], keys: Iterable[str]) -> pd.DataFrame:
    """These keys of the records. A column of mixed types is kept as text."""
    columns = {}
    for key in keys:
        values = [record.get(key) for record in records]
        try:
            columns[key] = column_of(pa.array(values))
        except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
            columns[key] = _as_text(values)
    frame = pd.DataFrame(columns, index=range(len(records)))
    return frame.set_axis(pd.Index(rows, dtype=int)).rename(columns=tidy_text)


def table_of(origin: str, records: Sequence[Record], unit: str) -> Table:
    keys = dict.fromkeys(chain.from_iterable(records))
    return Table(origin, frame_of(records, range(1, len(records) + 1), keys), unit=unit)


def table_of_scalars(
    origin: str, scalars: pd.DataFrame, tags: Sequence[str], wanted: Wanted, unit: str
) -> Table:
    """A tracker's points as rows: those logged one after another at one step share a row.

    `scalars` is in the order of writing, with `row`, `step`, `time`, `value`, and `tag`, which
    indexes `tags`.
    """
    steps = scalars["step"].to_numpy(float)
    tag_codes = scalars["tag"].to_numpy(int)
    visit = np.cumsum(np.diff(steps, prepend=np.nan) != 0)
    occurrence = scalars.groupby(visit * len(tags) + tag_codes).cumcount().to_numpy()
    row_keys = visit * (occurrence.max(initial=0) + 1) + occurrence
    _, firsts, rows = np.unique(row_keys, return_index=True, return_inverse=True)
    values = scalars["value"].fillna(LOGGED_NAN).to_numpy(float)
    columns = {"step": steps[firsts], "time": scalars["time"].to_numpy(float)[firsts]}
    for code in np.unique(tag_codes):
        column = np.full(len(firsts), np.nan)
        is_own = tag_codes == code
        column[rows[is_own]] = values[is_own]
        if tags[code] == wanted.step_key:  # the trainer's step holds for the whole visit
            columns[tags[code]] = pd.Series(column).groupby(visit[firsts]).ffill().to_numpy()
        else:
            columns.setdefault(tags[code], column)
    frame = pd.DataFrame(columns, index=scalars["row"].to_numpy(int)[firsts], copy=False)
    names = list(dict.fromkeys([*columns, *tags]))
    return Table(origin, frame, names, unit, is_log=True)


def _as_text(values: Sequence[object]) -> pd.Series:
    texts = [None if value is None else str(value).encode(errors="replace") for value in values]
    return pa.array(texts, pa.large_string()).to_pandas()


def check_document_size(origin: str, size: int) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{origin} cannot be streamed and is over the limit of 2 GiB for such files. "
            "Save it as CSV, Parquet or JSON Lines.",
            code="file_too_large",
        )


def check_run_count(origin: str, count: int) -> None:
    if count > MAX_RUNS:
        raise InputError(
            f"{origin} holds more than the limit of {MAX_RUNS:,} runs. Keep those of one ladder, "
            "and check that the `run` column names runs rather than checkpoints.",
            code="too_many_runs",
        )


def too_deep(place: str) -> InputError:
    message = f"{place} is nested too deeply. Save it as flat records."
    return InputError(message, code="nested_too_deep")
