"""A log's noise, as the search for changes sees it. A dense log is first averaged in groups."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from bayes_forecast.model.error_terms import HERO_AUTOCORRELATED, HERO_MEMORY, HERO_SCALES
from bayes_forecast.prediction.conditioning import cholesky, log_densities, normalised

# The sizes that are tried, in log loss. A judgement: they span every real log that was seen.
INDEPENDENT = np.geomspace(5e-5, 2e-2, 13)
AUTOCORRELATED = np.geomspace(1e-4, 2.5e-2, 9)
FACTOR_SPREAD = 1.0  # of the log of the factor on the expected curve's errors; a judgement
MAD_TO_SD = 1.48  # derived, for a normal distribution


@dataclass(frozen=True, eq=False)
class Grouped:
    """The evaluations that enter the update. A reading is the mean of a group of them."""

    tokens: np.ndarray  # (readings,)
    log_loss: np.ndarray  # (readings,)
    members: list[np.ndarray]  # each reading's positions among the run's evaluations
    group_size: int
    noise_within: float  # the standard deviation of one evaluation around its group

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def counts(self) -> np.ndarray:
        """The evaluations in each reading."""
        return np.array([len(group) for group in self.members], dtype=float)


def group_size(count: int, most: int) -> int:
    """A power of two, so that the groups stay the same from one look at a log to the next."""
    return 2 ** int(np.ceil(np.log2(max(count / most, 1))))


def grouped(
    tokens: np.ndarray, log_loss: np.ndarray, rows: np.ndarray, size: int, breaks: np.ndarray
) -> Grouped:
    """Average the evaluations at `rows` in groups of `size`. None spans a break, in tokens."""
    if size == 1 or not len(rows):
        return Grouped(tokens[rows], log_loss[rows], list(rows[:, None]), 1, 0.0)
    cuts = np.union1d(np.arange(size, len(rows), size), np.searchsorted(tokens[rows], breaks))
    members = [group for group in np.split(rows, cuts.astype(int)) if len(group)]
    log_tokens = np.log(tokens)
    places = np.array([log_tokens[group].mean() for group in members])
    levels = np.array([log_loss[group].mean() for group in members])
    scatter = log_loss[rows] - np.interp(log_tokens[rows], places, levels)
    noise_within = MAD_TO_SD * float(np.median(np.abs(scatter)))
    return Grouped(np.exp(places), levels, members, size, noise_within)


@dataclass(frozen=True, eq=False)
class NoiseGrid:
    """Candidates for the covariance of one run's readings, under the model's priors for a hero.

    With s the independent noise, a the autocorrelated noise and k a factor, it is

        fixed + k² scaled + a² exp(-|Δ share| / memory) + s² diag(noise_shares)

    A sequential test needs every candidate's weight after every reading, hence a fixed grid.
    """

    fixed: np.ndarray  # (readings, readings)
    scaled: np.ndarray  # (readings, readings)
    share: np.ndarray  # (readings,): of the run
    noise_shares: np.ndarray  # (readings,): noise variance over that of a full group
    usual_noise: float
    factors: np.ndarray

    @cached_property
    def grid(self) -> np.ndarray:
        """The values of s, a and k, as `(candidates, 3)`."""
        return np.array(list(product(INDEPENDENT, AUTOCORRELATED, self.factors)))

    @cached_property
    def log_prior(self) -> np.ndarray:
        """Log-normal in each of the three, as `(candidates,)`."""
        noise = np.clip(self.usual_noise, INDEPENDENT[0], INDEPENDENT[-1])
        medians = [noise, HERO_AUTOCORRELATED, 1.0]
        spreads = [
            HERO_SCALES["hero_noise"].sigma,
            HERO_SCALES["hero_autocorrelation"].sigma,
            FACTOR_SPREAD,
        ]
        return -0.5 * ((np.log(self.grid / medians) / spreads) ** 2).sum(axis=1)

    @cached_property
    def _without_independent(self) -> list[np.ndarray]:
        correlation = np.exp(-np.abs(self.share[:, None] - self.share) / HERO_MEMORY)
        return [
            self.fixed + factor**2 * self.scaled + size**2 * correlation
            for size, factor in product(AUTOCORRELATED, self.factors)
        ]

    def root(self, candidate: int) -> np.ndarray:
        """The Cholesky factor of a candidate's covariance."""
        covariance = self._without_independent[candidate % len(self._without_independent)].copy()
        covariance.flat[:: len(covariance) + 1] += self.grid[candidate, 0] ** 2 * self.noise_shares
        return cholesky(covariance)

    def weights(self, residuals: np.ndarray) -> np.ndarray:
        """The posterior over the candidates, given `(readings,)` residuals."""
        roots = map(self.root, range(len(self.grid)))
        log_likelihood = [log_densities(root, residuals).sum() for root in roots]
        return normalised(self.log_prior + log_likelihood)
