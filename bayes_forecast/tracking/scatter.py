"""How much the hero itself scatters. It can be far from what the rungs did, so a grid of sizes is weighed."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy.linalg import lapack

NOISES = np.geomspace(5e-5, 2e-2, 13)  # of one reading's log loss
WANDERS = np.geomspace(1e-4, 2.5e-2, 9)
WANDER_MEMORY = 0.05  # as a share of the run; slower wander belongs to the error model
USUAL_WANDER = 1e-3
LOG_SPREAD = 1.0  # of each of the three priors: a factor of five either way is within their 90%


@dataclass(frozen=True, eq=False)
class Scatter:
    """The candidates for one run, and the parts of its readings' covariance."""

    fixed: np.ndarray
    scaled: np.ndarray  # by the square of one of `factors`
    share: np.ndarray  # of the run, at each reading
    noise_shares: np.ndarray
    usual_noise: float
    factors: np.ndarray

    @cached_property
    def grid(self) -> np.ndarray:
        """Noise, wander and the factor on `scaled`, a row for each candidate."""
        return np.array(list(product(NOISES, WANDERS, self.factors)))

    @cached_property
    def log_prior(self) -> np.ndarray:
        usual = [np.clip(self.usual_noise, NOISES[0], NOISES[-1]), USUAL_WANDER, 1.0]
        return -0.5 * (np.log(self.grid / usual) ** 2).sum(axis=1) / LOG_SPREAD**2

    @cached_property
    def _wander(self) -> np.ndarray:
        return wander_pattern(self.share)

    def covariance(self, candidate: int) -> np.ndarray:
        noise, wander, factor = self.grid[candidate]
        covariance = self.fixed + factor**2 * self.scaled + wander**2 * self._wander
        covariance.flat[:: len(covariance) + 1] += noise**2 * self.noise_shares
        return covariance

    def weights(self, residuals: np.ndarray) -> np.ndarray:
        """The posterior over the candidates."""
        fits = [log_densities(np.linalg.cholesky(self.covariance(k)), residuals).sum() for k in range(len(self.grid))]
        return normalised(self.log_prior + fits)


def wander_pattern(share: np.ndarray) -> np.ndarray:
    return np.exp(-np.abs(share[:, None] - share) / WANDER_MEMORY)


def whiten(factor: np.ndarray, values: np.ndarray) -> np.ndarray:
    """What each row adds to those before it, in standard deviations."""
    return lapack.dtrtrs(factor.T, values, lower=0, trans=1)[0] if values.size else values


def log_densities(factor: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Of each reading given those before it, up to a constant."""
    return -0.5 * whiten(factor, residuals) ** 2 - np.log(np.diag(factor))


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to 1 over the first axis."""
    weights = np.exp(log_weights - log_weights.max(axis=0))
    return weights / weights.sum(axis=0)
