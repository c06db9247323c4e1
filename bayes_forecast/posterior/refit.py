"""What a refit would say of one point, without sampling: the posterior as a Gaussian around its mode."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from bayes_forecast.model.points import Points
from bayes_forecast.posterior.pilot import find_pilot
from bayes_forecast.posterior.predictive import Predictive
from bayes_forecast.posterior.problem import Basis, Problem

NUDGE = 1e-4
# No ladder informs `surprise`, and the interval's tails hang on it, so its whole prior is used.
SURPRISE_QUANTILES = ndtri((np.arange(32) + 0.5) / 32)


@dataclass(frozen=True, eq=False)
class OtherOutcome(Problem):
    """A problem with other losses at the same rows, which is spared the slow decomposition."""

    design: Problem

    @classmethod
    def of(cls, design: Problem, log_loss: np.ndarray) -> "OtherOutcome":
        return cls(design.variant, replace(design.evidence, log_loss=log_loss), design)

    @cached_property
    def basis(self) -> Basis:
        return self.design.basis


def approximate_forecast(problem: Problem, point: Points) -> tuple[float, np.ndarray]:
    """The point's measured log loss, as a mean and the standard deviations of equally likely Gaussians."""
    pilot, prior = find_pilot(problem), problem.prior
    steps = NUDGE * np.linalg.cholesky(pilot.covariance).T
    means = Predictive(problem, prior.values(np.vstack([pilot.mode, pilot.mode + steps])), point).mean[:, 0]
    draws = prior.values(np.tile(pilot.mode, (len(SURPRISE_QUANTILES), 1)))
    row = list(prior.kinds).index("surprise")
    draws["surprise"] = np.exp(prior.centre[row] + np.linalg.norm(prior.factor[row]) * SURPRISE_QUANTILES)
    variance = sum(Predictive(problem, draws, point).variances().values()) + (((means - means[0]) / NUDGE) ** 2).sum()
    return means[0], np.sqrt(np.ravel(variance))


def mixture_width(forecasts: list[tuple[float, np.ndarray]], weights: tuple[float, ...]) -> float:
    """Of the 90% interval of a weighted combination of `approximate_forecast`s."""
    means, spreads = map(np.array, zip(*forecasts, strict=True))
    grid = np.linspace(means.min() - 3 * spreads.max(), means.max() + 3 * spreads.max(), 1000)
    below = np.average(ndtr((grid[:, None, None] - means[:, None]) / spreads).mean(axis=2), axis=1, weights=weights)
    return float(np.ptp(np.interp([0.05, 0.95], below, grid)))
