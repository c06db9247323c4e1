"""The plain form that every source is opened as, the runs found in it, and how much it may hold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import batched, chain
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note
from bayes_forecast.readers.names import Wanted, fold, is_loss, is_measured, role_of, tidy_text
from bayes_forecast.runs.columns import Plan

type Record = dict[str, Any]
# The line on which each record stands, and the records: one by one, or as columns.
type Batch = tuple[Sequence[int] | np.ndarray, Sequence[Record] | pa.Table]

MAX_DOCUMENT_BYTES = 2 * 2**30
MAX_LINE_LENGTH = 16 * 2**20
MAX_RUNS = 5000
MAX_DEPTH = 100
MAX_EXTRA_COLUMNS = 100
MAX_WITNESSES = 8  # other series that are read to see how far a live log has run


@dataclass(frozen=True)
class Block:
    rows: np.ndarray  # each row's number, as a message should give it
    columns: dict[int, pa.Array]  # by position in the header

    def cells(self, position: int) -> pa.Array:
        return self.columns[position] if position in self.columns else pa.nulls(len(self.rows))


@dataclass
class Table:
    """Named columns, delivered a block of rows at a time."""

    origin: str
    header: list[str]
    blocks: Callable[
        [list[int]], Iterable[Block]
    ]  # reads the columns at these positions, and no others
    unit: str = "row"
    run: str = ""  # the run that it belongs to, if no column says so
    run_id: str = ""
    version: str = ""  # a launch's own folder, version_N or a date, which may or may not continue an earlier one
    architecture: frozenset[tuple[str, str]] = (
        frozenset()
    )  # the sizes among the launch's hyperparameters
    stands_alone: bool = False  # never a launch of a run with another name
    is_log: bool = (
        False  # written by a trainer: always in write order, and a blank is just another series
    )
    stated: Plan = field(
        default_factory=dict
    )  # what a configuration beside the numbers says of the plan
    purges: list[tuple[int, int]] = field(
        default_factory=list
    )  # a row, and the step from which it voids earlier ones
    notes: list[Note] = field(default_factory=list)  # complete once the blocks have been read


@dataclass(frozen=True, eq=False)
class Segment:
    """One stretch of one run, as numbers but not yet cleaned. Those that share a name are launches of one run."""

    name: str  # "" where the source names none
    table: Table
    rows: np.ndarray
    axes: dict[str, np.ndarray]  # those of `names.AXES` that the source has
    metrics: dict[str, np.ndarray]  # NaN is not logged; see `cells.LOGGED_NAN`
    # "log" is in write order, "table" in any order, and "either" is a lone run in a table.
    order: Literal["log", "table", "either"] = "log"
    dated: bool = True  # whether the source lists its segments oldest first
    blanks: Literal["other series", "gaps", "checkpoints"] = (
        "other series"  # what a blank loss stands for
    )
    plan: Plan = field(default_factory=dict)  # from columns
    extras: Plan = field(default_factory=dict)  # from the user's own columns
    reach: dict[str, float] = field(
        default_factory=dict
    )  # the step and tokens of the last row with any series

    def place(self, row: float) -> str:
        return f"{self.table.origin}, {self.table.unit} {int(row)}"

    def has(self, metric: str) -> bool:
        return metric in self.metrics and not np.isnan(self.metrics[metric]).all()


def by_run(segments: Iterable[Segment]) -> dict[str, list[Segment]]:
    runs: dict[str, list[Segment]] = {}
    for segment in segments:
        runs.setdefault(segment.name, []).append(segment)
    return runs


def is_selected(pattern: str, name: str, run_id: str = "") -> bool:
    return pattern == name or (pattern == run_id != "") or fnmatchcase(name, pattern)


def header_score(cells: Sequence[str], wanted: Wanted) -> tuple[int, int]:
    """How much a row looks like the column names: how many are known, then how many there are."""
    names = [name for name in map(tidy_text, cells) if name]
    if (
        len(names) == 1
        and not wanted.places(names[0])
        and fold(names[0]) not in map(fold, ("loss", *wanted.also))
    ):
        return 0, 1  # a title
    known = {name for name in names if wanted.places(name) or is_loss(name) or wanted.names(name)}
    known = {name for name in known if any(map(str.isalpha, name))}
    return len(known), len(names)


def to_cells(values: Sequence[object]) -> pa.Array:
    """Python values as a column. Mixed types and integers past 64 bits are kept as text."""
    try:
        cells = pa.array(values)
        if not pa.types.is_nested(cells.type):
            return cells
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
        pass
    texts = [None if value is None else str(value).encode(errors="replace") for value in values]
    return pa.array(texts, pa.string())


def batches_of(numbered: Iterable[tuple[int, Record]]) -> Iterator[Batch]:
    for batch in batched(numbered, 2000):
        yield [number for number, _ in batch], [record for _, record in batch]


def witnesses(names: Iterable[str]) -> list[str]:
    """The series that best show how far a run has got: training losses come at every logged step."""
    return sorted(
        filter(is_measured, names), key=lambda name: ("train" not in name.lower(), len(name))
    )[:MAX_WITNESSES]


def collect(
    origin: str, batches: Iterable[Batch], wanted: Wanted, *, unit: str, is_log: bool
) -> Table:
    """Gather records whose keys are not known beforehand, keeping only those that can matter."""
    positions: dict[str, int] = {}
    kept: set[str] = set()
    others: list[str] = []
    losses: list[str] = []
    named = False
    blocks = []
    for rows, records in batches:
        keys = dict.fromkeys(
            records.column_names if isinstance(records, pa.Table) else chain.from_iterable(records)
        )
        for key in [key for key in keys if key not in positions]:
            positions[key] = len(positions)
            name = tidy_text(key)
            metric = name.rpartition(" - ")[2]
            if is_loss(metric) and metric not in losses[:2]:
                losses.append(metric)
            asked = wanted.names(name) or wanted.names(metric)
            named = named or asked
            # With no metric named, a second loss means that the user will be asked: one is enough to keep.
            if (
                asked
                or wanted.places(name)
                or fold(name) == "epoch"
                or (not wanted.metric and metric in losses[:1])
            ):
                kept.add(key)
            else:
                others.append(key)
        if not is_log and wanted.purpose == "live":
            kept.update(witnesses(others))
        elif not is_log and wanted.takes_extras(list(positions)):
            kept.update([key for key in others if not is_loss(key)][:MAX_EXTRA_COLUMNS])
        may_be_runs = not (losses or named or is_log) and wanted.losses
        if may_be_runs and len(positions) > MAX_RUNS:
            check_run_count(origin, len(others))
        present = [key for key in keys if may_be_runs or key in kept]
        columns = {positions[key]: _column(records, key) for key in present}
        blocks.append(Block(np.array(rows, np.int64), columns))
    return Table(
        origin, [tidy_text(key) for key in positions], lambda _: blocks, unit, is_log=is_log
    )


def _column(records: Sequence[Record] | pa.Table, key: str) -> pa.Array:
    if isinstance(records, pa.Table):
        return records[key].combine_chunks()
    return to_cells([record.get(key) for record in records])


def scalars_table(
    origin: str, scalars: pd.DataFrame, tags: list[str], wanted: Wanted, unit: str
) -> Table:
    """A tracker's points, one a row in write order: `row`, `step`, `time`, `value` and `tag`, an index into `tags`."""
    header = [
        "step",
        "time",
        *("" if fold(tag) in ("step", "time") else tidy_text(tag) for tag in tags),
    ]
    if wanted.step_key in tags and len(scalars):
        # The trainer's step is a series of its own: pair each point with the one logged along with it.
        is_key = scalars["tag"] == tags.index(wanted.step_key)
        steps = scalars[is_key].sort_values("time", kind="stable")[["step", "time", "value"]]
        points = scalars.reset_index(drop=True).sort_values("time", kind="stable")[["step", "time"]]
        paired = pd.merge_asof(points, steps, on="time", by="step", direction="nearest")
        scalars = scalars.assign(
            step=paired["value"].set_axis(points.index).sort_index().to_numpy()
        )
        header[0], header[2 + tags.index(wanted.step_key)] = wanted.step_key, ""

    def blocks(positions: list[int]) -> Iterator[Block]:
        values, tag = scalars["value"].to_numpy(float), scalars["tag"].to_numpy()
        columns = {
            at: pa.array(values, mask=tag != at - 2)
            if at > 1
            else pa.array(scalars[("step", "time")[at]].to_numpy())
            for at in positions
        }
        yield Block(scalars["row"].to_numpy(), columns)

    return Table(origin, header, blocks, unit, is_log=True)


def is_kept(tag: str, wanted: Wanted) -> bool:
    """Whether a tracker's series can matter. Other losses show where a run was rolled back."""
    return is_loss(tag) or wanted.names(tag) or (wanted.places(tag) and role_of(tag) != "time")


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
            f"{origin} holds more than the limit of {MAX_RUNS:,} runs. Keep those of one ladder, and check "
            "that the `run` column names runs rather than checkpoints.",
            code="too_many_runs",
        )


def too_deep(place: str) -> InputError:
    return InputError(
        f"{place} is nested past the limit of {MAX_DEPTH} levels. Save it as flat records.",
        code="nested_too_deep",
    )
