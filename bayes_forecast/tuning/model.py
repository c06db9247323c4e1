"""The model of a sweep. Settings and scales are in octaves, and losses in percent (100 log).

At each scale the loss is a level, plus a bowl in the rate and a bowl in the batch, and a run
diverges past a cliff above the best rate. Each of these follows a `Trend` across scales.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bayes_forecast.errors import InputError
from bayes_forecast.model.priors import Draws, JointPrior, Prior, Support
from bayes_forecast.model.variants import Priors, independent_prior, users_prior
from bayes_forecast.tuning.sweep import Sweep

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

BOWL_WIDTH = 2.5  # judgement: the octaves from its bottom beyond which a bowl rises in a line
LEVEL_SPREAD = 10.0  # judgement: a scale's lowest possible loss is within so many % of its best run
LEAST_NOISE = 0.05  # judgement, in %: three runs always fit a bowl, which shows no lack of noise
STRAY_FAILURES = 0.005  # judgement: the share of runs that fail whatever their rate
STEP = 1e-5  # of a finite difference, in prior standard deviations


@dataclass(frozen=True)
class Trend:
    """A power law in size and tokens, from which scales depart. Both spreads are in octaves."""

    drift: float  # of a Brownian motion, for the root of an octave of distance
    scatter: float  # of each scale alone

    def covariance(self, places: np.ndarray) -> np.ndarray:
        """drift² (|a| + |b| - |a - b|) / 2 + scatter² I, for `(places, 2)` from the centre."""
        from_centre = np.linalg.norm(places, axis=1)
        apart = np.linalg.norm(places[:, None] - places, axis=2)
        brownian = (from_centre[:, None] + from_centre - apart) / 2
        return self.drift**2 * brownian + self.scatter**2 * np.eye(len(places))


# Judgements, made with public sweeps in view: see docs/benchmarks.md.
TRENDS = {
    "rate": Trend(drift=0.15, scatter=0.12),
    "rate_curvature": Trend(drift=0.2, scatter=0.3),
    "cliff": Trend(drift=0.15, scatter=0.15),
    "batch": Trend(drift=0.15, scatter=0.12),
    "batch_curvature": Trend(drift=0.2, scatter=0.3),
}
TREND_TERMS = ("centre", "size_exponent", "tokens_exponent")


def _between(low: float, high: float, reason: str) -> Prior:
    return Prior(range=(low, high), reason=reason)


PRIORS = {
    "rate_centre": _between(-3, 3, "Octaves from the typical winner's rate to the best one."),
    "rate_size_exponent": _between(-0.71, 0.01, "Larger models want lower rates."),
    "rate_tokens_exponent": _between(-0.43, 0.23, "At a fixed batch. Published signs differ."),
    "rate_batch_exponent": _between(0.2, 0.8, "About the square-root rule of Adam."),
    "rate_curvature_centre": _between(
        -1.8, 1.2, "Log2 of the % lost an octave from the best rate."
    ),
    "rate_curvature_size_exponent": _between(-0.15, 0.15, "Size changes the bowl little."),
    "rate_curvature_tokens_exponent": _between(-0.35, 0.05, "Longer runs forgive more."),
    "rate_skew": _between(-0.3, 1.5, "Too high a rate costs more than too low a one."),
    "cliff_centre": _between(0, 2.4, "Log2 of the octaves from the best rate to divergence."),
    "cliff_size_exponent": _between(-0.25, 0.05, "Larger models diverge nearer their best rate."),
    "cliff_tokens_exponent": _between(-0.12, 0.12, "Length changes that margin little."),
    "cliff_width": _between(0.15, 0.4, "Octaves over which the odds of divergence grow e-fold."),
    "batch_centre": _between(-3, 3, "Octaves from the typical winner's batch to the best one."),
    "batch_size_exponent": _between(-0.3, 0.2, "The best batch hardly depends on size."),
    "batch_tokens_exponent": _between(0.3, 0.7, "It grows about as the root of the tokens."),
    "batch_curvature_centre": _between(
        -3.2, 0, "Log2 of the % lost an octave from the best batch."
    ),
    "batch_curvature_size_exponent": _between(-0.15, 0.15, "Size changes the bowl little."),
    "batch_curvature_tokens_exponent": _between(-0.5, 0.05, "Longer runs forgive more."),
    "batch_skew": _between(-0.5, 1.3, "Too large a batch costs more than too small a one."),
    "noise": _between(0.05, 0.4, "Between seeds, in % of the loss."),
    "misfit": Prior(value=0.2, reason="The bowl's error, as a share of a run's excess loss."),
}
MUP_PRIORS = {
    "rate_size_exponent": _between(-0.15, 0.1, "A μP base rate transfers across widths."),
}
UNSTATED_BATCH_PRIORS = {
    "rate_tokens_exponent": _between(-0.33, 0.33, "The batch may grow with length, unstated."),
}
POSITIVE = ("cliff_width", "noise", "misfit")


def declared_priors(sweep: Sweep, priors: Priors | None, *, mup: bool) -> dict[str, Prior]:
    """The priors of the parameters that this sweep needs, with the user's in place of ours."""
    declared = PRIORS | MUP_PRIORS if mup else dict(PRIORS)
    if not sweep.varies_batch:
        declared = {name: prior for name, prior in declared.items() if not name.startswith("batch")}
    if not sweep.states_batch:
        del declared["rate_batch_exponent"]
        declared |= UNSTATED_BATCH_PRIORS
    for name, setting in (priors or {}).items():
        if name not in declared:
            message = f"This sweep has no prior named {name!r}. It has: {', '.join(declared)}."
            raise InputError(message, "unknown_prior")
        declared[name] = users_prior(name, setting, _support(name))
    return declared


def _support(name: str) -> Support:
    return "positive" if name in POSITIVE else "real"


def bowl[T: (np.ndarray, TensorVariable)](offset: T, skew: T, xp: ModuleType = np) -> T:
    """2 W² (r - 1) exp(skew d / (W r)), with r = √(1 + (d / W)²): d² near 0, and then linear."""
    root = xp.sqrt(1 + (offset / BOWL_WIDTH) ** 2)
    return 2 * BOWL_WIDTH**2 * (root - 1) * xp.exp(skew * offset / (BOWL_WIDTH * root))


def _bowl_with_slopes(offset: np.ndarray, skew: np.ndarray) -> tuple[np.ndarray, ...]:
    """`bowl`, and its derivatives in the offset and in the skew."""
    root = np.sqrt(1 + (offset / BOWL_WIDTH) ** 2)
    side = offset / (BOWL_WIDTH * root)
    lean = np.exp(skew * side)
    height = 2 * BOWL_WIDTH**2 * (root - 1) * lean
    slope = 2 * BOWL_WIDTH * side * lean + height * skew / (BOWL_WIDTH * root * root * root)
    return height, slope, height * side


def run_variance[T: (np.ndarray, TensorVariable)](noise: T, misfit: T, excess: np.ndarray) -> T:
    """A run's variance about the bowls, which are a worse guide the farther it is from the best."""
    return LEAST_NOISE**2 + noise**2 + (misfit * excess) ** 2


def past_the_cliff[T: (np.ndarray, TensorVariable)](
    offset: T, cliff: T, width: T, xp: ModuleType = np
) -> T:
    """The chance that a rate `offset` above the best diverges: logistic((offset - 2^cliff) / w)."""
    return (1 + xp.tanh((offset - 2**cliff) / (2 * width))) / 2


class SweepModel:
    """A sweep's posterior density in standard normal coordinates. `pymc_model` is the same model.

    The coordinates are the named parameters, and then each trend's departures by scale.
    """

    def __init__(self, sweep: Sweep, priors: Mapping[str, Prior]) -> None:
        self.sweep = sweep
        self.priors = priors
        self.trends = [name for name in TRENDS if f"{name}_centre" in priors]
        runs = sweep.runs
        origin = np.log2(sweep.winners[["params", "total_tokens", "peak_lr", "batch_tokens"]])
        self.origin = origin.mean().to_dict()
        self.places = self.place(sweep.scales["params"], sweep.scales["total_tokens"])
        self.scale = runs["scale"].to_numpy()
        self.rate = self.octaves("peak_lr", runs["peak_lr"])
        self.batch = np.nan_to_num(self.octaves("batch_tokens", runs["batch_tokens"]))
        self.diverged = runs["diverged"].to_numpy()
        self.excess = runs["excess"].fillna(0).to_numpy()
        self.factors = {
            name: np.linalg.cholesky(TRENDS[name].covariance(self.places)) for name in self.trends
        }
        self._starts = np.flatnonzero(np.diff(self.scale, prepend=-1))

    @cached_property
    def prior(self) -> JointPrior:
        return independent_prior(self.priors, {name: _support(name) for name in self.priors})

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return len(self.priors) + len(self.trends) * len(self.places)

    def octaves(self, column: str, values: ArrayLike) -> np.ndarray:
        """Log2 of a column's values, over the geometric mean of the scales' winners."""
        return np.log2(np.asarray(values)) - self.origin[column]

    def natural(self, column: str, octaves: ArrayLike) -> np.ndarray:
        """The inverse of `octaves`."""
        return np.exp2(np.asarray(octaves) + self.origin[column])

    def place(self, params: ArrayLike, tokens: ArrayLike) -> np.ndarray:
        """Scales in octaves from the sweep's centre, as `(places, 2)`."""
        columns = [self.octaves("params", params), self.octaves("total_tokens", tokens)]
        return np.column_stack(columns)

    def departures(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """Each trend's departures `(..., scales)`, from coordinates `(..., size)`."""
        own = z[..., len(self.priors) :].reshape(*z.shape[:-1], len(self.trends), -1)
        return {name: own[..., i, :] @ self.factors[name].T for i, name in enumerate(self.trends)}

    @staticmethod
    def power_law(trend: str, values: Draws, places: np.ndarray) -> np.ndarray:
        """A trend without its departures, as `(draws, places)`."""
        centre, size, tokens = (values[f"{trend}_{term}"][:, None] for term in TREND_TERMS)
        return centre + size * places[:, 0] + tokens * places[:, 1]

    def log_density(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Up to a constant, as `(draws,)`, and its gradient, from coordinates `(draws, size)`."""
        named = z[:, : len(self.priors)]
        # The priors are independent, so one step in all coordinates gives every derivative.
        both = self.prior.values(np.array([named, named + STEP]))
        values = {name: pair[0] for name, pair in both.items()}
        by_run = {}
        for name, departure in self.departures(z).items():
            by_run[name] = (self.power_law(name, values, self.places) + departure)[:, self.scale]
        log_likelihood, slopes = self._log_likelihood(values, by_run)

        of_departures = []
        for name in self.trends:
            by_scale = self._sum_by_scale(slopes[name])
            of_departures.append(by_scale @ self.factors[name])
            slopes[f"{name}_centre"] = by_scale.sum(axis=1)
            slopes[f"{name}_size_exponent"] = by_scale @ self.places[:, 0]
            slopes[f"{name}_tokens_exponent"] = by_scale @ self.places[:, 1]
        pairs = np.array(list(both.values()))
        of_named = np.array([slopes[name] for name in both]) * (pairs[:, 1] - pairs[:, 0]) / STEP
        gradient = np.hstack([of_named.T, *of_departures]) - z
        return log_likelihood - (z * z).sum(axis=1) / 2, gradient

    def _log_likelihood(
        self, values: Draws, by_run: Draws
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """With its derivatives: `(draws,)` in a parameter, and `(draws, runs)` in a trend."""
        offset = self.rate - by_run["rate"]
        if "rate_batch_exponent" in values:
            offset = offset - values["rate_batch_exponent"][:, None] * self.batch
        offsets = {"rate": offset}
        if "batch" in by_run:
            offsets["batch"] = self.batch - by_run["batch"]

        bowls = {}
        residual = self.excess
        for name, own in offsets.items():
            curvature = np.exp2(by_run[f"{name}_curvature"])
            parts = _bowl_with_slopes(own, values[f"{name}_skew"][:, None])
            bowls[name] = [curvature * part for part in parts]
            residual = residual - bowls[name][0]
        of_losses, pull, slopes = self._of_losses(values, residual)
        for name, (height, by_offset, by_skew) in bowls.items():
            slopes[name] = -pull * by_offset
            slopes[f"{name}_curvature"] = np.log(2) * pull * height
            slopes[f"{name}_skew"] = (pull * by_skew).sum(axis=1)

        width = values["cliff_width"][:, None]
        margin = np.exp2(by_run["cliff"])
        logit = (offset - margin) / width
        odds = np.exp(np.minimum(logit, 50))
        past = odds / (1 + odds)
        # A run diverges with chance (STRAY_FAILURES + odds) / (1 + odds).
        of_outcomes = np.log(np.where(self.diverged, STRAY_FAILURES + odds, 1) / (1 + odds))
        by_offset = (self.diverged * odds / (STRAY_FAILURES + odds) - past) / width
        slopes["rate"] = slopes["rate"] - by_offset
        slopes["cliff"] = -np.log(2) * by_offset * margin
        slopes["cliff_width"] = -(by_offset * logit).sum(axis=1)
        slopes["rate_batch_exponent"] = slopes["rate"] @ self.batch
        return of_losses + of_outcomes.sum(axis=1), slopes

    def _of_losses(
        self, values: Draws, residual: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """The healthy runs' normal density, with each scale's level integrated out.

        Also its derivatives in the bowls' height `(draws, runs)`, and in `noise` and `misfit`.
        """
        healthy = ~self.diverged
        variance = run_variance(values["noise"][:, None], values["misfit"][:, None], self.excess)
        weight = healthy / variance
        precision = self._sum_by_scale(weight) + LEVEL_SPREAD**-2
        level = self._sum_by_scale(weight * residual) / precision
        pull = weight * (residual - level[:, self.scale])
        deviance = (pull * residual).sum(axis=1) + np.log(variance) @ healthy
        deviance += np.log(precision).sum(axis=1)
        by_variance = pull**2 + weight**2 / precision[:, self.scale] - weight  # twice the slope
        slopes = {
            "noise": values["noise"] * by_variance.sum(axis=1),
            "misfit": values["misfit"] * (by_variance @ self.excess**2),
        }
        return -deviance / 2, pull, slopes

    def _sum_by_scale(self, by_run: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_run, self._starts, axis=1)
