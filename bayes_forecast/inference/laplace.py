"""The Laplace approximation at the posterior's mode, and the forecast that follows from it.

It takes milliseconds, so it starts the sampler and serves whatever needs many fits.
"""

from dataclasses import dataclass

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.inference.posterior import Posterior, SamplerHealth
from bayes_forecast.model.features import Points
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.link import Link
from bayes_forecast.model.predictive import Predictive, even_scores, linked_log_density
from bayes_forecast.model.priors import ndtr

NUDGE = 1e-6  # the step of the finite differences, which a dozen parameters make cheap
STEP_SIZES = np.array([1.0, 0.5, 0.25, 0.1, 0.03, 0.01, 0.0])
MOST_STEPS = 60
CONVERGED = 1e-3  # a gain in log density
SCALE_DRAWS = 256
NEWTON_STEPS = 12
# Judgement: no loss is known more exactly. A ladder without noise takes its scales to 0.
LEAST_ERROR = 1e-5


@dataclass(frozen=True, eq=False)
class Laplace:
    """A normal distribution over the prior's standard normal coordinates."""

    mode: np.ndarray  # (parameters,)
    covariance: np.ndarray  # (parameters, parameters)


def fit_laplace(model: LadderModel) -> Laplace:
    """Find the mode by Fisher scoring with a line search.

    With J the slopes of the whitened residuals and V those of the log variances, both
    `(parameters, rows)`, the covariance is the inverse of I + J Jᵀ + V Vᵀ / 2.
    """

    def log_density(z: np.ndarray) -> np.ndarray:
        value = model.log_likelihood(model.prior.values(z)) - 0.5 * (z**2).sum(axis=1)
        return np.where(np.isfinite(value), value, -np.inf)

    mode = np.zeros(len(model.prior.centre))
    with np.errstate(all="ignore"):
        if np.isinf(log_density(mode[None])[0]):
            raise InputError(
                f"The law {model.law.name!r} gives a loss that is not positive and finite at the "
                "centre of its priors. Check its formula and priors.",
                "bad_law",
            )
        for _ in range(MOST_STEPS):
            nudged = _nudged(mode)
            density = log_density(nudged)
            covariance = np.linalg.inv(_information(model, nudged) + np.eye(len(mode)))
            candidates = mode + STEP_SIZES[:, None] * (covariance @ _slopes(density))
            reached = log_density(candidates)
            mode = candidates[reached.argmax()]
            if reached.max() - density[0] < CONVERGED:
                break
    return Laplace(mode, covariance)


def laplace_posterior(model: LadderModel, seed: int, draws: int = 2000) -> Posterior:
    """Independent draws from the approximation, as one chain."""
    laplace = fit_laplace(model)
    rng = np.random.default_rng(seed)
    z = rng.multivariate_normal(laplace.mode, laplace.covariance, (1, draws), method="cholesky")
    health = SamplerHealth(r_hat=1.0, ess_bulk=draws, ess_tail=draws, divergences=0, draws=draws)
    return Posterior(model, model.prior.values(z), {}, health)


def linearised_precision(model: LadderModel, laplace: Laplace) -> tuple[np.ndarray, np.ndarray]:
    """The rows' residuals `(rows,)` and precision `(rows, rows)`, with the law integrated out.

    With the law linear around the mode and J its slopes, the covariance is Σ + Jᵀ J, around the
    law at the prior's centre.
    """
    draws = model.prior.values(_nudged(laplace.mode))
    residuals = model.residuals(draws)
    slopes = -_slopes(residuals)
    covariance = model.errors.covariance(draws) + slopes.T @ slopes
    covariance += LEAST_ERROR**2 * np.eye(len(covariance))
    return residuals[0] + laplace.mode @ slopes, np.linalg.inv(covariance)


@dataclass(frozen=True, eq=False)
class LaplaceForecast:
    """At each point, an even mixture of Gaussians with one centre, on the latent scale.

    Attributes
    ----------
    mean : (points,)
    spreads : (draws, points)
        The standard deviation at each draw of the error scales.
    link : Link
    """

    mean: np.ndarray
    spreads: np.ndarray
    link: Link

    @property
    def median(self) -> np.ndarray:
        """The median log loss, as `(points,)`."""
        return self.link.log_loss(self.mean)

    def quantile(self, level: float) -> np.ndarray:
        """A quantile of the measured log loss, as `(points,)`."""
        # The distribution function is concave away from the centre, so Newton's method from there
        # never overshoots.
        offset = np.zeros(len(self.mean))
        for _ in range(NEWTON_STEPS):
            score = offset / self.spreads
            density = np.exp(-0.5 * score**2) / (np.sqrt(2 * np.pi) * self.spreads)
            offset -= (ndtr(score).mean(axis=0) - level) / density.mean(axis=0)
        return self.link.log_loss(self.mean + offset)

    def probability_below(self, log_loss: np.ndarray | float) -> np.ndarray:
        """The probability that the measured log loss is at most this, as `(points,)`."""
        return ndtr((self.link.latent(log_loss) - self.mean) / self.spreads).mean(axis=0)

    def log_density(self, log_loss: np.ndarray | float) -> np.ndarray:
        """The log density of the measured log loss, as `(points,)`."""
        by_draw = linked_log_density(self.link, log_loss, self.mean, self.spreads)
        return np.logaddexp.reduce(by_draw, axis=0) - np.log(len(by_draw))


def laplace_forecast(model: LadderModel, laplace: Laplace, points: Points) -> LaplaceForecast:
    """Forecast these points with the law linear around the mode. It draws nothing at random.

    The variance is gᵀ C g, for the mean's slopes g and the parameters' covariance C, plus that of
    the error terms at evenly spread values of their scales.
    """
    root = np.linalg.cholesky(laplace.covariance)
    size = len(laplace.mode)
    hero_priors = model.errors.hero_priors
    scores = [even_scores(SCALE_DRAWS, order) for order in range(size + len(hero_priors))]

    # One predictive serves both: first the mode and its nudges, then the evenly spread draws.
    nudges = size + 1
    z = laplace.mode + np.vstack([_nudged(np.zeros(size)), np.transpose(scores[:size])]) @ root.T
    draws = model.prior.values(z)
    for (name, prior), own in zip(hero_priors.items(), scores[size:], strict=True):
        draws[name] = prior.at(np.concatenate([np.zeros(nudges), own]))
    # A term that no rung informs stays at its centre here, or its draws would pass for slopes.
    predictive = Predictive(model, model.completed(draws, points, spread=0.0), points)

    means = predictive.mean[:nudges]
    variance = (_slopes(means) ** 2).sum(axis=0)
    if model.unlearnt_terms(points):
        at_mode = model.prior.values(np.tile(laplace.mode, (SCALE_DRAWS, 1)))
        variance += model.hero_law(model.completed(at_mode, points), points).var(axis=0)
    spreads = np.sqrt(variance + predictive.spread[nudges:] ** 2)
    return LaplaceForecast(means[0], spreads, model.link)


def _information(model: LadderModel, nudged: np.ndarray) -> np.ndarray:
    """The likelihood's Fisher information at the first of the `nudged` coordinates."""
    draws = model.prior.values(nudged)
    variances = model.errors.variances(draws)
    rotated = _slopes(model.residuals(draws)) @ model.errors.basis.rotation
    mean_slopes = rotated / np.sqrt(variances[0])
    variance_slopes = _slopes(np.log(variances))
    return mean_slopes @ mean_slopes.T + variance_slopes @ variance_slopes.T / 2


def _nudged(z: np.ndarray) -> np.ndarray:
    """The point itself, and then a step along each axis: `(1 + parameters, parameters)`."""
    return z + NUDGE * np.eye(len(z) + 1, len(z), k=-1)


def _slopes(values: np.ndarray) -> np.ndarray:
    """Forward differences of values at `_nudged` coordinates."""
    return (values[1:] - values[0]) / NUDGE
