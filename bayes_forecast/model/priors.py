"""Priors: as a variant declares them, and as one multivariate normal, which the sampler and the checks work in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

type Array = np.ndarray | TensorVariable | float  # one formula serves NumPy and PyTensor
Kind = Literal["share", "positive", "exponent", "real"]
Draws = Mapping[str, np.ndarray]  # each parameter's values, one a draw
Z_90 = 1.6448536269514722
BOUNDS = {
    "share": (0.0, 1.0),
    "positive": (0.0, np.inf),
    "exponent": (0.0, np.inf),
    "real": (-np.inf, np.inf),
}
SCORES = np.linspace(
    -3.5, 3.5, 29
)  # the normal scores at which a distribution's quantiles are tabulated


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Prior(Strict):
    """The central 90% `range`, a pinned `value`, or a PyMC `distribution` by name, with its `parameters`."""

    range: tuple[float, float] | None = None
    value: float | None = None
    distribution: str | None = None
    parameters: dict[str, float | tuple[float, ...]] | None = None
    reason: str = ""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if sum(form is not None for form in (self.range, self.value, self.distribution)) != 1:
            raise ValueError(
                "give one of range = [low, high], value = number and distribution = name"
            )
        if self.parameters and not self.distribution:
            raise ValueError("parameters belong to a distribution")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("the range must run from low to high")
        return self

    def __str__(self) -> str:
        if self.distribution:
            numbers = [
                f"{key}={value:g}"
                for key, value in (self.parameters or {}).items()
                if np.ndim(value) == 0
            ]
            return f"{self.distribution}({', '.join(numbers)})"
        return " to ".join(f"{end:g}" for end in self.range or (self.value,))

    def quantiles(self, kind: Kind) -> np.ndarray:
        """A distribution's quantiles at `SCORES`, on the unbounded scale. It is cut to what the kind allows."""
        return _quantiles(str(self.distribution), tuple((self.parameters or {}).items()), kind)


class Correlation(Strict):
    between: tuple[str, str]
    value: float = Field(gt=-1, lt=1)
    reason: str = ""


@cache
def _quantiles(name: str, parameters: tuple, kind: Kind) -> np.ndarray:
    from bayes_forecast.model.distributions import many_draws, named_distribution

    draws, (low, high) = many_draws(named_distribution(name, dict(parameters))), BOUNDS[kind]
    allowed = draws[(draws > low) & (draws < high)]
    if len(allowed) < len(draws) / 4:
        raise ValueError(f"most of {name} lies outside the range from {low:g} to {high:g}")
    return np.quantile(unbound(kind, allowed), ndtr(SCORES))


def ndtr(z: np.ndarray) -> np.ndarray:
    """The normal distribution function. Importing SciPy's would take a tenth of a what-if."""
    return np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2)) / 2


def unbound(kind: Kind, value: np.ndarray) -> np.ndarray:
    if kind == "share":
        return np.log(value / (1 - value))
    return value if kind == "real" else np.log(value)


def bound[T: (np.ndarray, TensorVariable)](kind: Kind, value: T, xp: ModuleType = np) -> T:
    if kind == "share":
        return 1 / (1 + xp.exp(-value))
    return value if kind == "real" else xp.exp(value)


@dataclass(frozen=True, eq=False)
class JointPrior:
    """The parameters are `centre + factor @ z` on the unbounded scale, with z standard normal.

    For one in `distributions`, that sum is its normal score instead.
    """

    kinds: Mapping[str, Kind]
    centre: np.ndarray
    factor: np.ndarray
    distributions: Mapping[str, Prior] = field(default_factory=dict)

    @property
    def free(self) -> list[str]:
        """The parameters that are not pinned."""
        return [name for name, row in zip(self.kinds, self.factor, strict=True) if row.any()]

    def values(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """Named parameters from standard normal coordinates on the last axis of `z`."""
        return self._named(self.centre + z @ self.factor.T)

    def ends(self, name: str) -> np.ndarray:
        """The central 90% range."""
        return self._named(
            self.centre + np.outer([-Z_90, Z_90], np.linalg.norm(self.factor, axis=1))
        )[name]

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return self.values(rng.standard_normal((count, len(self.centre))))

    def normal(self, draws: Draws) -> np.ndarray:
        """Draws as `centre + factor @ z`, by draw and parameter."""
        columns = {name: unbound(kind, draws[name]) for name, kind in self.kinds.items()}
        for name, prior in self.distributions.items():
            columns[name] = _through(columns[name], prior.quantiles(self.kinds[name]), SCORES)
        return np.transpose(list(columns.values()))

    def standardised(self, draws: Draws) -> np.ndarray:
        """Draws as z, by draw and coordinate."""
        return (self.normal(draws) - self.centre) @ np.linalg.pinv(self.factor).T

    def _named(self, normal: np.ndarray) -> dict[str, np.ndarray]:
        columns = dict(zip(self.kinds, np.moveaxis(normal, -1, 0), strict=True))
        for name, prior in self.distributions.items():
            columns[name] = _through(columns[name], SCORES, prior.quantiles(self.kinds[name]))
        return {name: bound(kind, columns[name]) for name, kind in self.kinds.items()}


def _through(values: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    from scipy.interpolate import make_interp_spline

    return make_interp_spline(x, y, k=1)(values)  # unlike np.interp, it carries on beyond the ends
