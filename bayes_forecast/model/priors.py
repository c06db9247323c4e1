"""Priors: as a variant declares them, and as a function of standard normal coordinates.

The sampler, the Laplace fit and the checks all work in those coordinates.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

type Array = np.ndarray | TensorVariable | float  # one formula serves NumPy and PyTensor
Support = Literal["share", "positive", "exponent", "real"]
Draws = Mapping[str, np.ndarray]  # each parameter's values, as `(draws,)`

Z_90 = 1.6448536269514722  # derived: the normal score of 95%
BOUNDS: dict[Support, tuple[float, float]] = {
    "share": (0.0, 1.0),
    "positive": (0.0, np.inf),
    "exponent": (0.0, np.inf),
    "real": (-np.inf, np.inf),
}
# The normal scores at which a PyMC distribution's quantiles are tabulated.
SCORES = np.linspace(-3.5, 3.5, 29)
# At this stretch, `with_tails` is the identity to the last digit.
NO_STRETCH = 2.0**-40


class Strict(BaseModel):
    """A table of a variant file, in which an unknown key is a mistake."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Prior(Strict):
    """A central 90% `range`, a pinned `value`, or a PyMC `distribution` with its `parameters`.

    A range is normal on its unbounded scale, or has heavier `tails`: see `with_tails`.
    """

    range: tuple[float, float] | None = None
    tails: float | None = Field(default=None, ge=0, le=3)
    value: float | None = None
    distribution: str | None = None
    parameters: dict[str, float | tuple[float, ...]] | None = None
    reason: str = ""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        given = [form for form in (self.range, self.value, self.distribution) if form is not None]
        if len(given) != 1:
            raise ValueError(
                "give one of range = [low, high], value = number and distribution = name"
            )
        if self.parameters and not self.distribution:
            raise ValueError("parameters belong to a distribution")
        if self.tails and not self.range:
            raise ValueError("tails belong to a range")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("the range must run from low to high")
        return self

    def __str__(self) -> str:
        if not self.distribution:
            return " to ".join(f"{end:g}" for end in self.range or (self.value,))
        numbers = []
        for key, value in (self.parameters or {}).items():
            if np.ndim(value) == 0:
                numbers.append(f"{key}={value:g}")
        return f"{self.distribution}({', '.join(numbers)})"

    @property
    def ends(self) -> np.ndarray:
        """The ends of the range, or the pinned value twice."""
        return np.array(self.range or (self.value, self.value), dtype=float)

    def quantiles(self, support: Support) -> np.ndarray:
        """A distribution's quantiles at `SCORES`, cut to the support and on its unbounded scale."""
        parameters = tuple((self.parameters or {}).items())
        return _quantiles(str(self.distribution), parameters, support)


class Correlation(Strict):
    """The correlation of two parameters' priors, on their unbounded scales."""

    between: tuple[str, str]
    value: float = Field(gt=-1, lt=1)
    reason: str = ""


@cache
def _quantiles(name: str, parameters: tuple, support: Support) -> np.ndarray:
    # Importing PyMC takes seconds, and few fits have a distribution.
    from bayes_forecast.model.distributions import many_draws, named_distribution

    draws = many_draws(named_distribution(name, dict(parameters)))
    low, high = BOUNDS[support]
    allowed = draws[(draws > low) & (draws < high)]
    if len(allowed) < len(draws) / 4:
        raise ValueError(f"most of {name} lies outside the range from {low:g} to {high:g}")
    return np.quantile(unbound(support, allowed), ndtr(SCORES))


def ndtr(z: np.ndarray) -> np.ndarray:
    """The normal distribution function. SciPy is imported late, as few commands need it."""
    from scipy.special import ndtr as normal_cdf

    return normal_cdf(z)


def unbound[T: (np.ndarray, TensorVariable)](support: Support, value: T, xp: ModuleType = np) -> T:
    """The logit of a share, the log of a positive number, or a real number as it is."""
    if support == "share":
        return xp.log(value / (1 - value))
    if support == "real":
        return value
    return xp.log(value)


def bound[T: (np.ndarray, TensorVariable)](support: Support, value: T, xp: ModuleType = np) -> T:
    """The inverse of `unbound`."""
    if support == "share":
        return 1 / (1 + xp.exp(-value))
    if support == "real":
        return value
    return xp.exp(value)


def with_tails[T: (np.ndarray, TensorVariable)](
    offset: T, stretch: T, gain: T, xp: ModuleType = np
) -> T:
    """Return gain × sinh(stretch × offset): a normal's offset from its centre, with heavy tails."""
    return gain * xp.sinh(stretch * offset)


@dataclass(frozen=True, eq=False)
class JointPrior:
    """All parameters as a function of standard normal coordinates z.

    On its unbounded scale, each parameter is an entry of `centre + factor @ z`. With `tails` t, an
    offset of s standard deviations becomes one of sinh(t s) Z / sinh(t Z), for Z = 1.645, which
    keeps the 90% range (Jones and Pewsey's sinh-arcsinh). For a parameter that has a PyMC
    distribution, the entry is its normal score instead.

    Attributes
    ----------
    kinds : mapping
        The support of each parameter, in order.
    centre : (parameters,)
    factor : (parameters, parameters)
        The row of a pinned parameter is 0.
    distributions, tails : mapping
        For the parameters that have one.
    """

    kinds: Mapping[str, Support]
    centre: np.ndarray
    factor: np.ndarray
    distributions: Mapping[str, Prior] = field(default_factory=dict)
    tails: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def tail_constants(self) -> tuple[np.ndarray, np.ndarray]:
        """The `stretch` and `gain` of `with_tails`, each `(parameters,)`."""
        tails = np.array([self.tails.get(name, 0.0) for name in self.kinds])
        stretch = np.full(len(tails), NO_STRETCH)
        gain = 1 / stretch
        heavy = tails > 0
        spreads = np.linalg.norm(self.factor[heavy], axis=1)
        stretch[heavy] = tails[heavy] / spreads
        gain[heavy] = spreads * Z_90 / np.sinh(tails[heavy] * Z_90)
        return stretch, gain

    @property
    def free(self) -> list[str]:
        """The parameters that are not pinned."""
        return [name for name, row in zip(self.kinds, self.factor, strict=True) if row.any()]

    def values(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """Named parameters, each `(...)`, from coordinates `(..., parameters)`."""
        return self._named(z @ self.factor.T)

    def ends(self, name: str) -> np.ndarray:
        """A parameter's central 90% range."""
        spreads = np.linalg.norm(self.factor, axis=1)
        return self._named(np.outer([-Z_90, Z_90], spreads))[name]

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Independent draws."""
        return self.values(rng.standard_normal((count, len(self.centre))))

    def normal(self, draws: Draws) -> np.ndarray:
        """Draws as `centre + factor @ z`, as `(draws, parameters)`."""
        columns = {name: unbound(support, draws[name]) for name, support in self.kinds.items()}
        for name, prior in self.distributions.items():
            quantiles = prior.quantiles(self.kinds[name])
            columns[name] = _extrapolate(columns[name], quantiles, SCORES)
        offsets = np.column_stack(list(columns.values())) - self.centre
        stretch, gain = self.tail_constants
        return self.centre + np.arcsinh(offsets / gain) / stretch

    def standardised(self, draws: Draws) -> np.ndarray:
        """Draws as z, as `(draws, parameters)`."""
        return (self.normal(draws) - self.centre) @ np.linalg.pinv(self.factor).T

    def _named(self, offsets: np.ndarray) -> dict[str, np.ndarray]:
        unbounded = self.centre + with_tails(offsets, *self.tail_constants)
        columns = dict(zip(self.kinds, np.moveaxis(unbounded, -1, 0), strict=True))
        for name, prior in self.distributions.items():
            quantiles = prior.quantiles(self.kinds[name])
            columns[name] = _extrapolate(columns[name], SCORES, quantiles)
        return {name: bound(support, columns[name]) for name, support in self.kinds.items()}


def _extrapolate(values: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Linear interpolation that, unlike `np.interp`, carries on beyond the ends."""
    from scipy.interpolate import make_interp_spline

    return make_interp_spline(x, y, k=1)(values)
