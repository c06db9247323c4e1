"""The Laplace approximation at the posterior's mode: it starts the sampler, finds spikes and serves the checks."""

from dataclasses import dataclass

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.inference.posterior import Posterior, SamplerHealth
from bayes_forecast.model.error_models import Predictive
from bayes_forecast.model.features import Points
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import ndtr
from bayes_forecast.model.training_data import bumps, require_suitable, select_training_data
from bayes_forecast.model.variants import Variant
from bayes_forecast.runs.runset import RunSet

NUDGE = 1e-6
TERM_DRAWS = 200
STEP_SIZES = np.array([1.0, 0.5, 0.25, 0.1, 0.03, 0.01, 0.0])
SPIKE_SIGMAS, SMALLEST_SPIKE, MOST_SPIKES = 4.0, 0.015, 5


@dataclass(frozen=True, eq=False)
class Laplace:
    """In the prior's standard normal coordinates."""

    mode: np.ndarray
    covariance: np.ndarray


def fit_laplace(model: LadderModel) -> Laplace:
    """Fisher scoring with a line search; a dozen parameters make finite differences cheap."""

    def log_density(z: np.ndarray) -> np.ndarray:
        value = model.log_likelihood(model.prior.values(z)) - 0.5 * (z**2).sum(axis=1)
        return np.where(np.isfinite(value), value, -np.inf)

    mode = np.zeros(len(model.prior.centre))
    with np.errstate(all="ignore"):
        if np.isinf(log_density(mode[None])[0]):
            raise InputError(
                f"The law {model.law.name!r} gives a loss that is not positive and finite at the centre "
                "of its priors. Check its formula and priors.",
                "bad_law",
            )
        for _ in range(60):
            nudged = _nudged(mode)
            draws, density = model.prior.values(nudged), log_density(nudged)
            variances = model.errors.variances(draws)
            mean_slopes = (
                _slopes(model.residuals(draws))
                @ model.errors.basis.rotation
                / np.sqrt(variances[0])
            )
            variance_slopes = _slopes(np.log(variances))
            information = mean_slopes @ mean_slopes.T + variance_slopes @ variance_slopes.T / 2
            covariance = np.linalg.inv(information + np.eye(len(mode)))
            candidates = mode + STEP_SIZES[:, None] * (covariance @ _slopes(density))
            reached = log_density(candidates)
            mode = candidates[reached.argmax()]
            if reached.max() - density[0] < 1e-3:
                break
    return Laplace(mode, covariance)


def laplace_posterior(model: LadderModel, seed: int, draws: int = 2000) -> Posterior:
    """Independent draws from the approximation, as one chain."""
    laplace = fit_laplace(model)
    z = np.random.default_rng(seed).multivariate_normal(
        laplace.mode, laplace.covariance, (1, draws), method="cholesky"
    )
    return Posterior(model, model.prior.values(z), {}, SamplerHealth(1.0, draws, draws, 0, draws))


def linearised_precision(model: LadderModel, laplace: Laplace) -> tuple[np.ndarray, np.ndarray]:
    """The rows' residuals and their precision, with the law's parameters integrated out around the mode."""
    draws = model.prior.values(_nudged(laplace.mode))
    residuals = model.residuals(draws)
    slopes = -_slopes(residuals)
    # A ladder without noise takes its scales to 0; no loss is known to better than this.
    covariance = (
        model.errors.covariance(draws) + slopes.T @ slopes + 1e-5**2 * np.eye(len(slopes.T))
    )
    return residuals[0] + laplace.mode @ slopes, np.linalg.inv(covariance)


def linearised_forecast(
    model: LadderModel, laplace: Laplace, points: Points
) -> tuple[np.ndarray, np.ndarray]:
    """The points' log loss at the mode, and the variance that doubt about the law's parameters gives it."""
    steps = NUDGE * np.linalg.cholesky(laplace.covariance).T
    nudged = model.prior.values(np.vstack([laplace.mode, laplace.mode + steps]))
    # A term that no rung informs stays at its centre here, or its draws would pass for slopes.
    means = Predictive(model, model.completed(nudged, points, spread=0.0), points).mean
    variance = (_slopes(means) ** 2).sum(axis=0)
    at_mode = model.completed(model.prior.values(np.tile(laplace.mode, (TERM_DRAWS, 1))), points)
    if len(at_mode) > len(nudged):
        variance += model.log_law(at_mode, points).var(axis=0)
    return means[0], variance


def mixture_quantile(spreads: np.ndarray, level: float) -> np.ndarray:
    """Of an even mixture of centred Gaussians for each column, by Newton's method from below."""
    value = np.zeros(spreads.shape[1])
    for _ in range(8):
        density = np.exp(-0.5 * (value / spreads) ** 2) / (np.sqrt(2 * np.pi) * spreads)
        value -= (ndtr(value / spreads).mean(axis=0) - level) / density.mean(axis=0)
    return value


def screened_model(variant: Variant, ladder: RunSet) -> LadderModel:
    """Set the variant against the ladder, without the checkpoints that their neighbours contradict."""
    require_suitable(variant, ladder)
    spikes: list[int] = []
    while True:
        model = LadderModel(variant, select_training_data(ladder, spikes))
        spike = _worst_spike(model, ladder) if len(spikes) < MOST_SPIKES else None
        if spike is None:
            return model
        spikes.append(int(model.data.rows[spike]))


def _worst_spike(model: LadderModel, ladder: RunSet) -> int | None:
    _, run, counts = np.unique(model.data.points.run, return_inverse=True, return_counts=True)
    # Without neighbours, or a model of how they agree, a spike cannot be told from an unusual run.
    has_neighbours = counts[run] >= 3
    if model.errors.independent or not has_neighbours.any():
        return None
    residuals, precision = linearised_precision(model, fit_laplace(model))
    left_out = precision @ residuals / np.diag(precision)
    # The model also misses the steep start of a run; a spike has to stand out in the log itself.
    stands_out = np.minimum(np.abs(left_out), bumps(ladder, model.data.rows)) > SMALLEST_SPIKE
    sigmas = np.abs(left_out) * np.sqrt(np.diag(precision)) * (has_neighbours & stands_out)
    return int(sigmas.argmax()) if sigmas.max() > SPIKE_SIGMAS else None


def _nudged(z: np.ndarray) -> np.ndarray:
    return z + NUDGE * np.eye(len(z) + 1, len(z), k=-1)


def _slopes(values: np.ndarray) -> np.ndarray:
    return (values[1:] - values[0]) / NUDGE
