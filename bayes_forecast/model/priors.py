"""Priors as one multivariate normal on an unbounded scale, so that one compiled model serves them all."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from bayes_forecast.model.laws import Kind

Z_90 = 1.6448536269514722


def unbound(kind: Kind, value: Any) -> Any:
    if kind == "share":
        return np.log(value / (1 - value))
    return value if kind == "real" else np.log(value)


def bound(kind: Kind, value: Any, xp: Any) -> Any:
    if kind == "share":
        return 1 / (1 + xp.exp(-value))
    return value if kind == "real" else xp.exp(value)


def named_parameters(kinds: Mapping[str, Kind], unbounded: Any, xp: Any) -> SimpleNamespace:
    """The `p` that a law's formula receives; `unbounded` has the parameters on its first axis."""
    return SimpleNamespace(**{name: bound(kind, unbounded[i], xp) for i, (name, kind) in enumerate(kinds.items())})


@dataclass(frozen=True, eq=False)
class JointPrior:
    """The parameters are `centre + factor @ z` on the unbounded scale, with z standard normal."""

    kinds: Mapping[str, Kind]
    centre: np.ndarray
    factor: np.ndarray

    @property
    def free(self) -> list[str]:
        """The parameters that are not pinned."""
        return [name for name, row in zip(self.kinds, self.factor, strict=True) if row.any()]

    def values(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """Named parameters from standard normal coordinates on the last axis of `z`."""
        return vars(named_parameters(self.kinds, np.moveaxis(self.centre + z @ self.factor.T, -1, 0), np))

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return self.values(rng.standard_normal((count, len(self.centre))))
