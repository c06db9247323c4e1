"""Checkpoints in the coordinates that laws and the error model use."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import LearningRate
from bayes_forecast.runs.sizing import USUAL_TOKENS_PER_PARAM, Sizing, size_and_length

USUAL_AREA = 0.55  # under a cosine decay to a tenth, so that such a run's effective tokens are its tokens
RECENT_MEMORY, SLOW_MEMORY = 0.01, 0.1


@dataclass(frozen=True)
class Scaling:
    """Everything that is scaled to the ladder."""

    sizing: Sizing
    log_size: float  # the ladder's centre
    log_length: float
    typical_loss: float  # geometric mean of the rungs' last losses: the unit in which laws work
    lowest_loss: float
    noise: float  # standard deviation of one evaluation's log loss
    has_curves: bool

    @property
    def log_overtraining(self) -> float:
        return self.log_length - self.log_size - np.log(USUAL_TOKENS_PER_PARAM)

    @property
    def constants(self) -> np.ndarray:
        """The values of `CONSTANTS`."""
        return np.array([self.lowest_loss / self.typical_loss, self.log_overtraining])


@dataclass(frozen=True, eq=False)
class Points:
    """One entry per checkpoint. The logs are centred on the ladder; rates are shares of the peak."""

    run: np.ndarray  # a name; checkpoints of one name share a run's offset and wander
    outline: np.ndarray  # the shape of the run's whole schedule, a row for each checkpoint
    log_size: np.ndarray
    log_length: np.ndarray  # planned tokens
    log_tokens: np.ndarray  # tokens seen
    log_area: np.ndarray  # tokens seen, weighted by the learning rate
    progress: np.ndarray
    lr: np.ndarray
    recent_lr: np.ndarray
    slow_lr: np.ndarray

    def __len__(self) -> int:
        return len(self.run)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @property
    def features(self) -> np.ndarray:
        """The values of `FEATURES`, a row each."""
        return np.array([getattr(self, name) for name in FEATURES])


FEATURES = tuple(field.name for field in fields(Points))[2:]
CONSTANTS = ("lowest_loss", "log_overtraining")


def law_inputs(features: Any, constants: Any) -> SimpleNamespace:
    """The `x` that a law's formula receives, from arrays or from PyTensor variables."""
    named = {name: features[i] for i, name in enumerate(FEATURES)}
    return SimpleNamespace(**named, **{name: constants[i] for i, name in enumerate(CONSTANTS)})


def run_points(
    scaling: Scaling, name: str, size: float, length: float, rate: LearningRate, progress: np.ndarray
) -> Points:
    """One run's checkpoints at these shares of its length."""
    ones = np.ones(len(progress))
    log_length = np.log(length) - scaling.log_length
    return Points(
        run=np.full(len(progress), name, dtype=object),
        outline=np.tile(rate.outline, (len(progress), 1)),
        log_size=ones * (np.log(size) - scaling.log_size),
        log_length=ones * log_length,
        log_tokens=log_length + np.log(progress),
        log_area=log_length + np.log(rate.area(progress) / USUAL_AREA),
        progress=np.minimum(progress, 1.0),
        lr=rate.at(progress),
        recent_lr=rate.lagged(progress, RECENT_MEMORY),
        slow_lr=rate.lagged(progress, SLOW_MEMORY),
    )


def points_of(scaling: Scaling, runs: RunSet, rows: np.ndarray | None = None) -> Points:
    """The runs' checkpoints, or those at the positions `rows`, in their order."""
    rows = np.arange(len(runs.checkpoints)) if rows is None else rows
    sizes, lengths = size_and_length(runs, scaling.sizing)
    progress, owner = runs.progress[rows], runs.run_index[rows]
    parts = [
        run_points(scaling, name, sizes[index], lengths[index], runs.rate(name), progress[owner == index])
        for index, name in enumerate(runs.plans.index)
    ]
    return Points.join(parts)[np.argsort(np.argsort(owner, kind="stable"))]
