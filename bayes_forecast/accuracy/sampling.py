"""The links' posterior: adaptive importance sampling by task, then Gibbs steps to pool the tasks.

A task has six parameters, and one near chance has several modes, which suits this better than it
suits NUTS. Nothing is compiled. `pymc_model` is the same model.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from bayes_forecast.accuracy.link import PARAMETERS, Link

SHARED = np.array([parameter.shared for parameter in PARAMETERS.values()])

# All of these are judgements.
BATCH = 1000  # points from each proposal
MOST_BATCHES = 24
ENOUGH_EFFECTIVE = 800  # the effective sample size at which a task's sampling stops
FEWEST_TO_ADAPT = 8 * len(PARAMETERS)  # effective points from which a proposal is fitted
TEMPERING = 0.7  # the power to which weights are raised until there are that many
DEGREES_OF_FREEDOM = 5.0  # of the proposals
FARTHEST = 12.0  # prior standard deviations, beyond which rounding would spoil the likelihood
SWEEPS = 40  # of the Gibbs sampler


@dataclass(frozen=True, eq=False)
class LinkPosterior:
    """Draws of the links of one route.

    Attributes
    ----------
    z : (tasks, draws, parameters)
        The priors' standard normal coordinates.
    effective : (tasks,)
        The effective sample size of each task's importance sample.
    """

    z: np.ndarray
    effective: np.ndarray


@dataclass(frozen=True, eq=False)
class _Proposal:
    """A multivariate Student's t."""

    mean: np.ndarray
    factor: np.ndarray

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        normal = rng.standard_normal((BATCH, len(self.mean)))
        scale = np.sqrt(DEGREES_OF_FREEDOM / rng.chisquare(DEGREES_OF_FREEDOM, (BATCH, 1)))
        return self.mean + (scale * normal) @ self.factor.T

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Up to a constant that all proposals share."""
        standardised = (points - self.mean) @ np.linalg.inv(self.factor).T
        squares = (standardised**2).sum(axis=1)
        power = (DEGREES_OF_FREEDOM + len(self.mean)) / 2
        return -np.log(np.diag(self.factor)).sum() - power * np.log1p(squares / DEGREES_OF_FREEDOM)


def sample_links(
    links: Sequence[Link], count: int, rng: np.random.Generator, enough: int = ENOUGH_EFFECTIVE
) -> LinkPosterior:
    """Draw `count` times from the joint posterior of the tasks.

    Each draw is a Gibbs chain of its own, which alternates between what the tasks have in common
    and a Metropolis step for each task. That step proposes from the task's posterior under the
    marginal prior, so the likelihoods cancel.
    """
    pools = []
    effective = []
    for link in links:
        points, weights = _importance_sample(link, enough, rng)
        pools.append(rng.choice(points, 4 * BATCH, p=weights))
        effective.append(_effective_size(weights))
    z = np.array([rng.choice(pool, count) for pool in pools])
    if len(links) == 1:
        return LinkPosterior(z, np.array(effective))

    # A task's z is sqrt(shared) c + sqrt(1 - shared) own, with c and own standard normal.
    precision = 1 + len(links) * SHARED / (1 - SHARED)
    for _ in range(SWEEPS):
        mean = np.sqrt(SHARED) / (1 - SHARED) * z.sum(axis=0) / precision
        common = np.sqrt(SHARED) * (mean + rng.standard_normal(mean.shape) / np.sqrt(precision))
        for task, pool in enumerate(pools):
            proposed = pool[rng.integers(len(pool), size=count)]
            log_ratio = _log_pooling(proposed, common) - _log_pooling(z[task], common)
            is_accepted = log_ratio > -rng.standard_exponential(count)
            np.copyto(z[task], proposed, where=is_accepted[:, None])
    return LinkPosterior(z, np.array(effective))


def _log_pooling(z: np.ndarray, common: np.ndarray) -> np.ndarray:
    """The log of the prior given what the tasks share, over the marginal prior, as `(draws,)`."""
    marginal = np.einsum("dp,dp->d", z, z)
    conditional = (z - common) ** 2 @ (1 / (1 - SHARED))
    return (marginal - conditional) / 2


def _importance_sample(
    link: Link, enough: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Points `(points, parameters)` and their weights, under the marginal prior.

    Each batch's proposal is fitted to all points before it, and all are weighed against the
    mixture of the proposals (Cornuet et al. 2012).
    """
    size = len(PARAMETERS)
    proposals = [_Proposal(np.zeros(size), np.eye(size))]
    points = np.empty((0, size))
    log_target = np.empty(0)
    log_mixture = np.empty(0)
    while True:
        new = proposals[-1].draw(rng)
        new = new[np.linalg.norm(new, axis=1) < FARTHEST]
        at_earlier = np.logaddexp(log_mixture, proposals[-1].log_density(points))
        at_new = logsumexp([proposal.log_density(new) for proposal in proposals], axis=0)
        log_mixture = np.r_[at_earlier, at_new]
        log_target = np.r_[log_target, link.log_likelihood(new) - (new**2).sum(axis=1) / 2]
        points = np.r_[points, new]

        weights = softmax(log_target - log_mixture)
        if _effective_size(weights) >= enough or len(proposals) == MOST_BATCHES:
            return points, weights
        proposals.append(_fitted_proposal(points, weights))


def _fitted_proposal(points: np.ndarray, weights: np.ndarray) -> _Proposal:
    while _effective_size(weights) < FEWEST_TO_ADAPT:
        tempered = weights**TEMPERING
        weights = tempered / tempered.sum() + 1e-12
    mean = np.average(points, axis=0, weights=weights)
    return _Proposal(mean, np.linalg.cholesky(np.cov(points.T, aweights=weights)))


def _effective_size(weights: np.ndarray) -> float:
    return float(1 / (weights @ weights))
