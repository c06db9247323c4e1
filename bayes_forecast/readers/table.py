"""The plain form that every source is opened as: named columns, delivered a block of rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, chain
from typing import Any

import numpy as np
import pyarrow as pa

from bayes_forecast.readers.cells import to_cells
from bayes_forecast.readers.limits import MAX_RUNS, check_run_count
from bayes_forecast.readers.names import Wanted, fold, is_loss, role_of, tidy_text

type Record = dict[str, Any]
type Batch = tuple[Sequence[int], Sequence[Record]]  # records, and the line on which each stands
type Plan = dict[str, Any]


@dataclass(frozen=True)
class Block:
    rows: np.ndarray  # each row's number, as a message should give it
    columns: dict[int, pa.Array]  # by position in the header

    def cells(self, position: int) -> pa.Array:
        return self.columns[position] if position in self.columns else pa.nulls(len(self.rows))


@dataclass
class Table:
    origin: str
    header: list[str]
    blocks: Callable[[list[int]], Iterable[Block]]  # reads the columns at these positions, and no others
    unit: str = "row"
    run: str = ""  # the run that it belongs to, if no column says so
    run_id: str = ""
    is_log: bool = False  # written by a trainer: always in write order, and a blank is just another series
    stated: Plan = field(default_factory=dict)  # what a configuration beside the numbers says of the plan
    notes: list[str] = field(default_factory=list)  # complete once the blocks have been read


def header_score(cells: Sequence[str], wanted: Wanted) -> tuple[int, int]:
    """How much a row looks like the column names: how many are known, then how many there are."""
    names = [name for name in map(tidy_text, cells) if name]
    if len(names) == 1 and not role_of(names[0]) and fold(names[0]) != "loss":
        return 0, 1  # a title
    known = {name for name in names if wanted.places(name) or is_loss(name) or wanted.names(name)}
    return len(known), len(names)


def batches_of(numbered: Iterable[tuple[int, Record]]) -> Iterator[Batch]:
    for batch in batched(numbered, 2000):
        yield [number for number, _ in batch], [record for _, record in batch]


def collect(origin: str, batches: Iterable[Batch], wanted: Wanted, *, unit: str, is_log: bool) -> Table:
    """Gather records whose keys are not known beforehand, keeping only those that can matter."""
    positions: dict[str, int] = {}
    kept: list[str] = []
    losses: list[str] = []
    named = False
    blocks = []
    for rows, records in batches:
        keys = dict.fromkeys(chain.from_iterable(records))
        for key in [key for key in keys if key not in positions]:
            positions[key] = len(positions)
            name = tidy_text(key)
            metric = name.rpartition(" - ")[2]
            if is_loss(metric) and metric not in losses[:2]:
                losses.append(metric)
            asked = wanted.names(name) or wanted.names(metric)
            named = named or asked
            # With no metric named, a second loss means that the user will be asked: one is enough to keep.
            if asked or wanted.places(name) or (not wanted.metric and metric in losses[:1]):
                kept.append(key)
        may_be_runs = not (losses or named or is_log) and wanted.losses
        if may_be_runs and len(positions) > MAX_RUNS:
            check_run_count(origin, sum(not wanted.places(key) for key in positions))
        present = keys if may_be_runs else [key for key in kept if key in keys]
        columns = {positions[key]: to_cells([record.get(key) for record in records]) for key in present}
        blocks.append(Block(np.array(rows, np.int64), columns))
    return Table(origin, [tidy_text(key) for key in positions], lambda _: blocks, unit, is_log=is_log)
