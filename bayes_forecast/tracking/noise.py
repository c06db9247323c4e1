"""The hero's own noise. It can be far from the rungs', so a grid of sizes is weighed; a dense log is averaged."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy.linalg import lapack

NOISES = np.geomspace(5e-5, 2e-2, 13)  # of one reading's log loss
AUTOCORRELATED = np.geomspace(1e-4, 2.5e-2, 9)
MEMORY = 0.05  # of the autocorrelated noise, as a share of the run; anything slower belongs to the error model
USUAL_AUTOCORRELATED = 1e-3
LOG_SPREAD = 1.0  # of each of the three priors: a factor of five either way is within their 90%


@dataclass(frozen=True, eq=False)
class Readings:
    """The evaluations that enter the update, averaged in groups once there are too many."""

    tokens: np.ndarray
    log_loss: np.ndarray
    members: list[np.ndarray]  # each reading's positions among the run's evaluations
    group_size: int
    noise_within: float  # standard deviation of one evaluation around its group

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def noise_shares(self) -> np.ndarray:
        """Each reading's noise variance over that of a full group."""
        return self.group_size / np.array([len(group) for group in self.members], dtype=float)


def group_size(count: int, most: int) -> int:
    """A power of two, so that the groups stay the same from one look at a growing log to the next."""
    return 1 << int(np.ceil(np.log2(max(count / most, 1))))


def readings_of(
    tokens: np.ndarray, log_loss: np.ndarray, rows: np.ndarray, size: int, breaks: np.ndarray
) -> Readings:
    """Average the evaluations at `rows` in groups of `size`, none of which spans a break (in tokens)."""
    if size == 1 or not len(rows):
        return Readings(tokens[rows], log_loss[rows], list(rows[:, None]), 1, 0.0)
    cuts = np.union1d(np.arange(size, len(rows), size), np.searchsorted(tokens[rows], breaks))
    members = [group for group in np.split(rows, cuts.astype(int)) if len(group)]
    places, levels = (
        np.array([values[group].mean() for group in members])
        for values in (np.log(tokens), log_loss)
    )
    around = log_loss[rows] - np.interp(np.log(tokens[rows]), places, levels)
    return Readings(np.exp(places), levels, members, size, 1.48 * float(np.median(np.abs(around))))


@dataclass(frozen=True, eq=False)
class NoiseGrid:
    """The candidates for one run, and the parts of its readings' covariance."""

    fixed: np.ndarray
    scaled: np.ndarray  # by the square of one of `factors`
    share: np.ndarray  # of the run, at each reading
    noise_shares: np.ndarray
    usual_noise: float
    factors: np.ndarray

    @cached_property
    def grid(self) -> np.ndarray:
        """Independent noise, autocorrelated noise and the factor on `scaled`, a row for each candidate."""
        return np.array(list(product(NOISES, AUTOCORRELATED, self.factors)))

    @cached_property
    def log_prior(self) -> np.ndarray:
        usual = [np.clip(self.usual_noise, NOISES[0], NOISES[-1]), USUAL_AUTOCORRELATED, 1.0]
        return -0.5 * (np.log(self.grid / usual) ** 2).sum(axis=1) / LOG_SPREAD**2

    @cached_property
    def _smooth(self) -> np.ndarray:
        """The covariance without independent noise, for the candidates with the first size of that."""
        slow, factor = self.grid[: len(self.grid) // len(NOISES), 1:].T[..., None, None]
        return self.fixed + factor**2 * self.scaled + slow**2 * autocorrelation(self.share)

    def root(self, candidate: int) -> np.ndarray:
        """The Cholesky factor of a candidate's covariance."""
        covariance = self._smooth[candidate % len(self._smooth)].copy()
        covariance.flat[:: len(covariance) + 1] += self.grid[candidate, 0] ** 2 * self.noise_shares
        return cholesky(covariance)

    def weights(self, residuals: np.ndarray) -> np.ndarray:
        """The posterior over the candidates."""
        fits = [log_densities(self.root(k), residuals).sum() for k in range(len(self.grid))]
        return normalised(self.log_prior + fits)


def cholesky(covariance: np.ndarray) -> np.ndarray:
    """In place, which for the many small matrices here takes half of NumPy's time."""
    upper, failed = lapack.dpotrf(covariance.T, lower=0, overwrite_a=1)
    if failed:
        raise np.linalg.LinAlgError("A covariance is not positive definite.")
    return upper.T


def autocorrelation(share: np.ndarray) -> np.ndarray:
    return np.exp(-np.abs(share[:, None] - share) / MEMORY)


def whiten(factor: np.ndarray, values: np.ndarray) -> np.ndarray:
    """What each row adds to those before it, in standard deviations."""
    return lapack.dtrtrs(factor.T, values, lower=0, trans=1)[0] if values.size else values


def log_densities(factor: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Of each reading given those before it, up to a constant."""
    return -0.5 * whiten(factor, residuals) ** 2 - np.log(factor.diagonal())


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to 1 over the first axis."""
    weights = np.exp(log_weights - log_weights.max(axis=0))
    return weights / weights.sum(axis=0)
