"""The posterior of the links, without compiling: adaptive importance sampling by task, then Gibbs steps to pool them.

A task has five parameters, and one near chance has several modes, which suits this better than it suits NUTS.
`pymc_model` is the same model.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from bayes_forecast.accuracy.link import PRIORS, Link

BATCH, MOST_BATCHES = 1000, 24
FEWEST_EFFECTIVE = 400
TAILS = 5.0  # the proposals' degrees of freedom
SWEEPS = 40
SHARED = np.array([prior.shared for prior in PRIORS.values()])


@dataclass(frozen=True, eq=False)
class LinkPosterior:
    z: np.ndarray  # the priors' standard normal coordinates, by task, draw and prior
    effective: np.ndarray  # each task's effective sample size, after pooling


def sample_links(
    links: Sequence[Link], count: int, rng: np.random.Generator, enough: int = 2 * FEWEST_EFFECTIVE
) -> LinkPosterior:
    """Draw `count` times from the joint posterior of the tasks."""
    alone = [_importance_sample(link, enough, rng) for link in links]
    z, pools = np.empty((len(links), count, len(PRIORS))), []
    for task, (points, weights) in enumerate(alone):
        pools.append(rng.choice(len(points), 4 * BATCH, p=weights))
        z[task] = points[rng.choice(pools[-1], count)]
    effective = np.array([1 / (weights @ weights) for _, weights in alone])
    if len(links) == 1:
        return LinkPosterior(z, effective)
    # Each draw is a chain of its own. A task's posterior under the marginal prior proposes, so likelihoods cancel.
    precision = 1 + len(links) * SHARED / (1 - SHARED)
    for _ in range(SWEEPS):
        common = np.sqrt(SHARED) / (1 - SHARED) * z.sum(axis=0) / precision
        common = np.sqrt(SHARED) * (common + rng.standard_normal(common.shape) / np.sqrt(precision))
        for task, ((points, _), pool) in enumerate(zip(alone, pools, strict=True)):
            proposed = points[pool[rng.integers(len(pool), size=count)]]
            gain = _log_pooling(proposed, common) - _log_pooling(z[task], common)
            np.copyto(z[task], proposed, where=(gain > -rng.standard_exponential(count))[:, None])
    return LinkPosterior(z, effective)


def _log_pooling(z: np.ndarray, common: np.ndarray) -> np.ndarray:
    """The prior given what the tasks share, over the marginal prior."""
    return 0.5 * (z**2 @ np.ones(len(SHARED)) - (z - common) ** 2 @ (1 / (1 - SHARED)))


def _importance_sample(
    link: Link, enough: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Points and their weights. Each batch's proposal is fitted to all before it, and all are weighed as a mixture."""
    size = len(PRIORS)
    proposals = [(np.zeros(size), np.eye(size))]
    points, log_target, log_mixture = np.empty((0, size)), np.empty(0), np.empty(0)
    while True:
        mean, factor = proposals[-1]
        spread = rng.standard_normal((BATCH, size)) * np.sqrt(
            TAILS / rng.chisquare(TAILS, (BATCH, 1))
        )
        new = mean + spread @ factor.T
        new = new[
            np.abs(new).max(axis=1) < 12
        ]  # the prior leaves nothing out there, and the curve would overflow
        log_mixture = np.r_[
            np.logaddexp(log_mixture, _log_student(points, mean, factor)),
            logsumexp([_log_student(new, *proposal) for proposal in proposals], axis=0),
        ]
        points = np.r_[points, new]
        log_target = np.r_[log_target, link.log_likelihood(new) - 0.5 * (new**2).sum(axis=1)]
        weights = softmax(log_target - log_mixture)
        if 1 / (weights @ weights) >= enough or len(proposals) == MOST_BATCHES:
            return points, weights
        while (
            1 / (weights @ weights) < 8 * size
        ):  # too few points to fit a proposal to: temper their weights
            weights = weights**0.7 / (weights**0.7).sum() + 1e-12
        covariance = np.cov(points.T, aweights=weights)
        proposals.append(
            (np.average(points, axis=0, weights=weights), np.linalg.cholesky(covariance))
        )


def _log_student(points: np.ndarray, mean: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Up to a constant."""
    distance = (((points - mean) @ np.linalg.inv(factor).T) ** 2).sum(axis=1)
    return -np.log(np.diag(factor)).sum() - (TAILS + len(mean)) / 2 * np.log1p(distance / TAILS)
