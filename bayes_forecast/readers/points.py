"""A run, and the array in which one metric's points pass through cleaning."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from bayes_forecast.readers.account import Account
from bayes_forecast.readers.launches import Launch
from bayes_forecast.runs.columns import Plan

POINT = np.dtype(
    [
        ("step", float),
        ("tokens", float),
        ("lr", float),
        ("time", float),
        ("loss", float),  # NaN in a row of another series
        ("row", np.int64),
        ("launch", np.int32),
        ("rank", np.int32),  # -1 if none is given
        ("is_training", bool),  # whether the run's densest other series is in this row
    ],
    align=True,
)


@dataclass(frozen=True, eq=False)
class Run:
    """A run's launches, oldest first, and its plan."""

    name: str
    launches: list[Launch]
    plan: Plan = field(default_factory=dict)
    batch_is_given: bool = False  # by the user, rather than by a log
    extras: Plan = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"run {self.name!r}" if self.name else "the run"

    @property
    def repeats(self) -> str | None:
        return self.launches[0].repeats if self.launches else None

    def series_sizes(self) -> Counter[str]:
        """The rows of each series that is the densest of some launch."""
        sizes: Counter[str] = Counter()
        for launch in self.launches:
            sizes.update({name: int(rows.sum()) for name, rows in launch.densest.items()})
        return sizes

    def place(self, point: np.void) -> str:
        return self.launches[point["launch"]].table.place(point["row"])


@dataclass(frozen=True)
class Points:
    """One metric of one run, with the account through which every one of its points is dropped."""

    run: Run
    metric: str
    account: Account = field(default_factory=Account)
    is_loss: bool = True  # a score may be zero or negative, and may well rise
    repeats: str | None = None  # the user's choice among values of one checkpoint

    def rows(self) -> np.ndarray:
        """Every row of every launch, in the order of writing."""
        launches = self.run.launches
        rows = np.empty(sum(len(launch.rows) for launch in launches), POINT)
        training = self._training_series()
        start = 0
        for index, launch in enumerate(launches):
            own = rows[start : start + len(launch.rows)]
            start += len(own)
            for name in ("step", "tokens", "lr", "time"):
                own[name] = launch.axes.get(name, np.nan)
            if "tokens" not in launch.axes and "samples" in launch.axes:
                own["tokens"] = launch.axes["samples"] * self.run.plan.get(
                    "sequence_length", np.nan
                )
            own["loss"] = launch.metrics.get(self.metric, np.nan)
            own["row"] = launch.rows
            own["launch"] = index
            own["rank"] = np.nan_to_num(launch.axes.get("rank", -1), nan=-1)
            own["is_training"] = launch.densest.get(training, False)
        return rows

    def _training_series(self) -> str:
        """The series that is logged most often, unless that is the metric itself."""
        sizes = self.run.series_sizes()
        sizes.pop(self.metric, None)
        densest = max(sizes, key=sizes.__getitem__, default="")
        own_size = sum(launch.count(self.metric) for launch in self.run.launches)
        return densest if sizes[densest] >= own_size else ""

    def place(self, point: np.void) -> str:
        return self.run.place(point)

    def count(self, code: str, points: np.ndarray) -> None:
        if len(points):
            self.account.count(code, len(points), self.place(points[0]), self.run.name)

    def drop(self, cause: str, points: np.ndarray, is_dropped: np.ndarray) -> np.ndarray:
        if not is_dropped.any():
            return points
        self.count(cause, points[is_dropped & ~np.isnan(points["loss"])])
        return points[~is_dropped]
