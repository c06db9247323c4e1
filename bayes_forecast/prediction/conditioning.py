"""The algebra of conditioning a predictive distribution on readings.

Given the scales s that only a hero can show, its readings y are taken to be Gaussian:

    y ~ Normal(m, C(s)),    C(s) = C₀ + Σ_h s_h² C_h

C₀ holds the spread of the law over the posterior draws, so that no draw is ever reweighted. The
scales are weighed by quadrature over the model's own priors. Then each draw from before the
readings is corrected by its own distance from them (Matheron's rule).

Nothing here names an error term, so a new one needs no change.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import Self

import numpy as np

from bayes_forecast.model.predictive import Predictive

SETTINGS = 100  # equally weighted values of the scales, each of which costs one factorisation

# The quadrature. Judgements, checked against a full grid in the tests.
NODES_IN_A_ROUND = 64
MOST_ROUNDS = 10
ENOUGH_NODES = 80  # effective ones
FEWEST_TO_ADAPT = 20  # effective nodes, from which the next round's spread is estimated
FIRST_SPREAD = 1.5  # in prior standard deviations
WIDENING = 1.25  # keeps a round's tails heavier than the posterior's
PRIOR_SCORES = np.linspace(-2.5, 2.5, 11)  # where a few thousand draws still show a quantile


@dataclass(frozen=True, eq=False)
class Observed:
    """Readings among the points of a `Predictive`.

    Attributes
    ----------
    columns : (readings,)
        Their positions among the points.
    latent : (readings,)
        Their log loss, through the inverse of the model's link.
    counts : (readings,)
        How many evaluations each is the mean of.
    effects : (readings, effects)
        What each further effect, such as an event, adds at a standard normal size of 1.
    """

    columns: np.ndarray
    latent: np.ndarray
    counts: np.ndarray
    effects: np.ndarray


@dataclass(frozen=True, eq=False)
class Moments:
    """The mean of the readings, and the parts C₀, C₁, ... of their covariance.

    Attributes
    ----------
    mean : (readings,)
    among : (1 + scales, readings, readings)
        With evaluation noise and the effects.
    cross : (1 + scales, readings, targets + effects)
        With the noise-free curve at the targets, and then with the effects' sizes.
    """

    mean: np.ndarray
    among: np.ndarray
    cross: np.ndarray

    @classmethod
    def of(
        cls,
        predictive: Predictive,
        scales: Sequence[str],
        observed: Observed,
        targets: np.ndarray,
        with_law: bool = True,
    ) -> Self:
        """Split off the terms under `scales`. Any other scale is at its root mean square.

        Posterior draws that have seen the readings already take `with_law=False`.
        """
        rows = observed.columns
        mean = predictive.mean.mean(axis=0)
        curve = np.zeros((1 + len(scales), len(rows), len(mean)))
        noise = np.zeros((1 + len(scales), len(rows)))
        curve[0] = predictive.typical_discrepancy()[rows]
        if with_law:
            centred = predictive.mean - mean
            curve[0] += centred[:, rows].T @ centred / len(centred)
        for parts, terms in ((curve, predictive.covariances), (noise, predictive.noise_variances)):
            for name, values in terms.items():
                if name in scales:
                    parts[1 + scales.index(name)] += values[rows]
                else:
                    parts[0] += np.mean(predictive.hero_scales[name] ** 2) * values[rows]

        among = np.ascontiguousarray(curve[:, :, rows])
        diagonal = np.arange(len(rows))
        among[:, diagonal, diagonal] += noise / observed.counts
        among[0] += observed.effects @ observed.effects.T
        with_sizes = np.zeros((len(curve), *observed.effects.shape))
        with_sizes[0] = observed.effects
        return cls(mean[rows], among, np.concatenate([curve[:, :, targets], with_sizes], axis=2))

    def among_at(self, scales: np.ndarray) -> np.ndarray:
        """C(s), as `(readings, readings)`."""
        return _summed(self.among, scales)

    def cross_at(self, scales: np.ndarray) -> np.ndarray:
        """The covariance with the unknowns, as `(readings, targets + effects)`."""
        return _summed(self.cross, scales)

    def root(self, scales: np.ndarray) -> np.ndarray:
        """The lower Cholesky factor of C(s), as `(readings, readings)`."""
        covariance = self.among_at(scales)
        covariance.flat[:: len(covariance) + 1] *= 1 + 1e-10  # for scales far out in their tails
        return cholesky(covariance)


def _summed(parts: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return `parts[0] + Σ_h scales[h]² parts[1 + h]`."""
    weights = np.concatenate([[1.0], scales**2])
    return (weights @ parts.reshape(len(parts), -1)).reshape(parts.shape[1:])


def free_scales(predictive: Predictive) -> dict[str, np.ndarray]:
    """Prior draws of each scale that is neither pinned nor learnt from the rungs."""
    names = predictive.model.errors.names
    free = {}
    for name, draws in predictive.hero_scales.items():
        if name not in (names.shared, names.own) and np.ptp(draws) > 0:
            free[name] = draws[:, 0]
    return free


def weigh_scales(
    moments: Moments, latent: np.ndarray, priors: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], float]:
    """The posterior `p(s | y) ∝ p(s) Normal(y | m, C(s))`, from draws of each scale's prior.

    Returns
    -------
    scales : dict of (SETTINGS,)
        Equally weighted values.
    log_evidence : float
        `log p(y)`, up to a constant that depends on the number of readings alone.
    """
    residuals = latent - moments.mean
    levels = [NormalDist().cdf(score) for score in PRIOR_SCORES]
    log_quantiles = [np.quantile(np.log(draws), levels) for draws in priors.values()]

    def scales_at(scores: np.ndarray) -> np.ndarray:
        """From normal scores, with log-normal tails beyond `PRIOR_SCORES`."""
        beyond = scores - np.clip(scores, PRIOR_SCORES[0], PRIOR_SCORES[-1])
        log_scales = np.empty(scores.shape)
        for axis, known in enumerate(log_quantiles):
            slope = np.ptp(known) / np.ptp(PRIOR_SCORES)
            inside = np.interp(scores[:, axis], PRIOR_SCORES, known)
            log_scales[:, axis] = inside + slope * beyond[:, axis]
        return np.exp(log_scales)

    def log_likelihood(scores: np.ndarray) -> np.ndarray:
        roots = map(moments.root, scales_at(scores))
        return np.array([log_densities(root, residuals).sum() for root in roots])

    scores, log_weights = _quadrature(log_likelihood, len(priors))
    # Systematic resampling: evenly spaced probabilities pick the nodes.
    picks = np.searchsorted(
        np.cumsum(normalised(log_weights)), (np.arange(SETTINGS) + 0.5) / SETTINGS
    )
    scales = dict(zip(priors, scales_at(scores[picks]).T, strict=True))
    return scales, float(np.logaddexp.reduce(log_weights))


def _quadrature(
    log_likelihood: Callable[[np.ndarray], np.ndarray], dimensions: int
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes `(nodes, dimensions)` and log weights for `∫ likelihood(z) Normal(z | 0, I) dz`.

    A full grid grows exponentially with the scales. Instead, each round lays a lattice over a
    Gaussian fitted to the rounds before, and every node is weighted against the mixture of all
    rounds (adaptive multiple importance sampling).
    """
    centre = np.zeros(dimensions)
    root = FIRST_SPREAD * np.eye(dimensions)
    rounds = []
    nodes = np.empty((0, dimensions))
    log_posterior = np.empty(0)
    for lattice in _lattice(dimensions):
        rounds.append((centre, root))
        added = centre + lattice @ root.T
        nodes = np.vstack([nodes, added])
        log_prior = -0.5 * (added**2).sum(axis=1)
        log_posterior = np.r_[log_posterior, log_likelihood(added) + log_prior]
        log_proposals = [_log_normal(nodes, *gaussian) for gaussian in rounds]
        log_weights = log_posterior - np.logaddexp.reduce(log_proposals) - np.log(len(lattice))
        if not dimensions or _effective(log_weights) >= ENOUGH_NODES:
            break

        # A sharp posterior rests on one or two nodes at first, so it is approached in steps.
        power = 1.0
        while _effective(power * log_weights) < FEWEST_TO_ADAPT:
            power *= 0.8
        weights = normalised(power * log_weights)
        centre = weights @ nodes
        covariance = (weights * (nodes - centre).T) @ (nodes - centre)
        root = WIDENING * np.linalg.cholesky(covariance)
    return nodes, log_weights


@cache
def _lattice(dimensions: int) -> np.ndarray:
    """Evenly spread normal scores, as `(MOST_ROUNDS, NODES_IN_A_ROUND, dimensions)`.

    They are the multiples of the powers of 1 / φ, where φ^(d + 1) = φ + 1, modulo 1.
    """
    ratio = 2.0
    for _ in range(50):
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    steps = ratio ** -np.arange(1.0, dimensions + 1)
    levels = (0.5 + np.outer(np.arange(MOST_ROUNDS * NODES_IN_A_ROUND), steps)) % 1
    scores = [NormalDist().inv_cdf(level) for level in levels.ravel().tolist()]
    return np.reshape(scores, (MOST_ROUNDS, NODES_IN_A_ROUND, dimensions))


def _log_normal(nodes: np.ndarray, centre: np.ndarray, root: np.ndarray) -> np.ndarray:
    scores = np.linalg.solve(root, (nodes - centre).T)
    return -0.5 * (scores**2).sum(axis=0) - np.log(root.diagonal()).sum()


def _effective(log_weights: np.ndarray) -> float:
    return float(1 / (normalised(log_weights) ** 2).sum())


def correct(
    moments: Moments, scales: np.ndarray, distance: np.ndarray, followed: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Matheron's rule for draws that share their scales: add `cross(s)ᵀ C(s)⁻¹ distance`.

    Parameters
    ----------
    scales : (scales,)
    distance : (draws, readings)
        The readings less each draw's own simulation of them.
    followed : (followed,)
        The targets whose correction is wanted reading by reading.

    Returns
    -------
    correction : (draws, targets + effects)
    innovations : (draws, readings)
        What each reading adds to those before it, in standard deviations.
    gains : (readings, followed)
        The partial sums of innovations times gains are the correction after each reading.
    """
    root = moments.root(scales)
    cross = moments.cross_at(scales)
    innovations = whiten(root, distance.T)
    solved = whiten(root, innovations, transposed=True)
    return solved.T @ cross, innovations.T, whiten(root, cross[:, followed])


def cholesky(covariance: np.ndarray) -> np.ndarray:
    """The lower factor, in place. For many small matrices that takes half of NumPy's time."""
    from scipy.linalg import lapack  # slow to import, and a forecast has no readings

    upper, failed = lapack.dpotrf(covariance.T, lower=0, overwrite_a=1)
    if failed:
        raise np.linalg.LinAlgError("A covariance is not positive definite.")
    return upper.T


def whiten(root: np.ndarray, values: np.ndarray, transposed: bool = False) -> np.ndarray:
    """Return `root⁻¹ values`: what each row adds to those before it, in standard deviations."""
    from scipy.linalg import lapack

    if not values.size:
        return values
    return lapack.dtrtrs(root.T, values, lower=0, trans=0 if transposed else 1)[0]


def log_densities(root: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """The log density of each reading given those before it, up to a constant."""
    return -0.5 * whiten(root, residuals) ** 2 - np.log(root.diagonal())


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to 1 over the first axis."""
    weights = np.exp(log_weights - log_weights.max(axis=0))
    return weights / weights.sum(axis=0)
