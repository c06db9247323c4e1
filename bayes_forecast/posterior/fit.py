"""A fitted ladder, and the forecast that was issued from it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np

from bayes_forecast.posterior.member import Member
from bayes_forecast.posterior.predictive import Predictive
from bayes_forecast.runs.runset import Ladder, RunSet

if TYPE_CHECKING:
    import xarray as xr

DEFAULT_SEED = 535
ISSUED_LEVELS = np.arange(1, 200) / 200
LIBRARIES = ("bayes-forecast", "pymc", "pytensor", "nutpie", "arviz", "numpy", "xarray")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True, eq=False)
class Issued:
    """A forecast as it was first given."""

    hero: RunSet
    quantiles: np.ndarray  # of the measured loss, by `ISSUED_LEVELS` and checkpoint
    assumptions: tuple[str, ...]
    date: str = field(default_factory=now)


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The posterior of one model variant on a ladder, or a weighted combination of several."""

    ladder: Ladder
    members: tuple[Member, ...]  # the heaviest first
    weights: tuple[float, ...] = (1.0,)
    seed: int = DEFAULT_SEED
    issued: Issued | None = None
    date: str = field(default_factory=now)
    versions: dict[str, str] = field(default_factory=lambda: {name: version(name) for name in LIBRARIES})

    def __repr__(self) -> str:
        return f"<Fit of {self.model!r} to {self.metric!r} on {len(self.ladder.plans)} rungs>"

    @property
    def metric(self) -> str:
        return self.ladder.metric

    @property
    def model(self) -> str:
        """The variant's name, or those of a combination with their weights."""
        if len(self.members) == 1:
            return self.members[0].name
        return " + ".join(f"{weight:.0%} {member.name}" for member, weight in self.weighted)

    @property
    def posterior(self) -> xr.Dataset:
        """The parameters by chain and draw; in a combination, those of the heaviest variant."""
        return self.members[0].to_dataset()

    @property
    def weighted(self) -> list[tuple[Member, float]]:
        return list(zip(self.members, self.weights, strict=True))

    def predict(self, runs: RunSet, count: int) -> Iterator[Predictive]:
        """Each member's view of fully planned runs, with its share of `count` draws."""
        counts = np.diff(np.rint(np.cumsum([0, *self.weights]) * count)).astype(int)
        for member, share in zip(self.members, counts, strict=True):
            if share:
                yield member.predict(member.points(runs), share)

    def sample(self, runs: RunSet, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Joint draws of the noise-free and the measured loss, by draw and checkpoint. The seed fixes them."""
        rng = np.random.default_rng(self.seed)
        curve, measured = np.concatenate([part.sample(rng) for part in self.predict(runs, count)], axis=1)
        return np.exp(curve), np.exp(measured)
