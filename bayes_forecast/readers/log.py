"""What a source holds once its cells are numbers, before anything is cleaned."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np

from bayes_forecast.readers.table import Plan


@dataclass(frozen=True, eq=False)
class Segment:
    """One stretch of one run. Segments that share a name are launches of the same run."""

    name: str  # "" where the source names none
    origin: str
    unit: str
    rows: np.ndarray
    axes: dict[str, np.ndarray]  # those of `names.AXES` that the source has
    metrics: dict[str, np.ndarray]  # NaN is not logged; see `cells.LOGGED_NAN`
    # "log" is in write order, "table" in any order, and "either" is a lone run in a table.
    order: Literal["log", "table", "either"] = "log"
    dated: bool = True  # whether the source lists its segments oldest first
    blanks: Literal["other series", "gaps", "checkpoints"] = "other series"  # what a blank loss stands for
    plan: Plan = field(default_factory=dict)  # from columns
    stated: Plan = field(default_factory=dict)  # from a configuration
    run_id: str = ""

    def place(self, row: float) -> str:
        return f"{self.origin}, {self.unit} {int(row)}"

    def has(self, metric: str) -> bool:
        return metric in self.metrics and not np.isnan(self.metrics[metric]).all()


@dataclass(frozen=True, eq=False)
class Log:
    origin: str
    metrics: list[str]
    segments: list[Segment]
    notes: list[str]


def is_selected(pattern: str, name: str, run_id: str = "") -> bool:
    return pattern == name or (pattern == run_id != "") or fnmatchcase(name, pattern)


def by_run(segments: list[Segment]) -> dict[str, list[Segment]]:
    runs: dict[str, list[Segment]] = {}
    for segment in segments:
        runs.setdefault(segment.name, []).append(segment)
    return runs
