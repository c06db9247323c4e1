"""A refit with one more rung, without sampling: what the rung may measure, and the forecast that would follow."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr, ndtri

from bayes_forecast.inference.laplace import fit_laplace
from bayes_forecast.model.error_models import Predictive, gaussian_draws
from bayes_forecast.model.features import Points
from bayes_forecast.model.ladder_model import LadderModel

NUDGE = 1e-4
# No ladder informs `surprise`, and the interval's tails hang on it, so its whole prior is used.
SURPRISE_QUANTILES = ndtri((np.arange(32) + 0.5) / 32)


def rung_outcomes(part: Predictive, rng: np.random.Generator) -> np.ndarray:
    """Log losses that a new rung may measure, by draw and point.

    Unlike a hero, a rung far above the best loss shares its neighbours' departure from the law. Drawn without
    it, a small rung would contradict them, and seem to widen the forecast.
    """
    model, data, draws = part.model, part.model.data, part.draws
    excess = np.maximum(np.median(part.mean, axis=0) - np.log(data.scaling.lowest_loss), 0)
    points = Points.join([data.points, part.points])
    errors = replace(model.errors, data=replace(data, points=points, excess=np.r_[data.excess, excess]))
    (old, new), variances = np.split(errors.basis.rotation, [len(data.points)]), errors.variances(draws)
    # Conditioning through the precision: this solves for the mean and for a draw around it at once.
    pull = rng.standard_normal(variances.shape) / np.sqrt(variances) - model.residuals(draws) @ old / variances
    residuals = np.linalg.solve((new / variances[:, None]) @ new.T, (pull @ new.T)[..., None])[..., 0]
    surprise = part.scales.unseen * gaussian_draws(part.unseen_covariance, len(variances), rng)
    return model.log_law(draws, part.points) + residuals + surprise


def approximate_forecast(model: LadderModel, point: Points) -> tuple[float, np.ndarray]:
    """The point's measured log loss, as a mean and the standard deviations of equally likely Gaussians.

    The posterior is taken as Gaussian around its mode, and the forecast as linear there.
    """
    laplace, prior = fit_laplace(model), model.prior
    steps = NUDGE * np.linalg.cholesky(laplace.covariance).T
    means = Predictive(model, prior.values(np.vstack([laplace.mode, laplace.mode + steps])), point).mean[:, 0]
    draws = prior.values(np.tile(laplace.mode, (len(SURPRISE_QUANTILES), 1)))
    row = list(prior.kinds).index(model.errors.names.unseen)
    draws[model.errors.names.unseen] = np.exp(
        prior.centre[row] + np.linalg.norm(prior.factor[row]) * SURPRISE_QUANTILES
    )
    variance = sum(Predictive(model, draws, point).variances().values()) + (((means - means[0]) / NUDGE) ** 2).sum()
    return means[0], np.sqrt(np.ravel(variance))


def mixture_width(forecasts: list[tuple[float, np.ndarray]], weights: tuple[float, ...]) -> float:
    """Of the 90% interval of a weighted combination of `approximate_forecast`s."""
    means, spreads = map(np.array, zip(*forecasts, strict=True))
    grid = np.linspace(means.min() - 3 * spreads.max(), means.max() + 3 * spreads.max(), 1000)
    below = np.average(ndtr((grid[:, None, None] - means[:, None]) / spreads).mean(axis=2), axis=1, weights=weights)
    return float(np.ptp(np.interp([0.05, 0.95], below, grid)))
