"""The log loss of runs that the fit has not seen: for each posterior draw, a Gaussian process given the ladder."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from bayes_forecast.model.error_models.base import Scales, gaussian_draws
from bayes_forecast.model.features import Points
from bayes_forecast.model.priors import Draws, ndtr
from bayes_forecast.model.terms import stated_spread

if TYPE_CHECKING:
    from bayes_forecast.model.ladder_model import LadderModel

FLOOR_MARGIN = 0.05  # of the way from a given floor to the ladder's lowest loss; higher draws are left as they are


def above_floor(model: LadderModel, log_loss: np.ndarray) -> np.ndarray:
    """Gaussian errors can cross a floor that the user gave, so bend such draws to stay above it, in their order."""
    floor, margin = _floor_and_margin(model)
    if not floor:
        return log_loss
    room = np.minimum(np.exp(log_loss) - floor, margin)
    return np.where(room < margin, np.log(floor + margin**2 / (2 * margin - room)), log_loss)


def _floor_and_margin(model: LadderModel) -> tuple[float, float]:
    """The floor is 0 unless it is pinned."""
    variant, lowest = model.variant, model.data.scaling.lowest_loss
    if variant.floor is None:
        floor = lowest * (getattr(variant.priors.get("floor_share"), "value", None) or 0.0)
    else:
        floor = 0.0 if isinstance(variant.floor, tuple) else variant.floor
    return floor, FLOOR_MARGIN * (lowest - floor)


@dataclass(frozen=True, eq=False)
class Predictive:
    """Arrays are by draw and point. The points' runs are new ones, even where a rung has the same name."""

    model: LadderModel
    draws: Draws
    points: Points

    @cached_property
    def scales(self) -> Scales[np.ndarray]:
        return self.model.errors.scales(self.draws)

    @cached_property
    def mean(self) -> np.ndarray:
        """The law, corrected by what the ladder shows of its discrepancy."""
        rotated = self.model.residuals(self.draws) @ self.model.errors.basis.rotation
        draws = self.model.completed(self.draws, self.points)
        means = self.model.log_law(draws, self.points) + (rotated * self._gain) @ self._cross.T
        return self.model.errors.tempered(means, self.points)

    @cached_property
    def unseen_covariance(self) -> np.ndarray:
        """Before `scales.unseen`."""
        return self.model.errors.unseen(self.points)

    @cached_property
    def run_covariance(self) -> np.ndarray:
        """Before `scales.own`."""
        return self.model.errors.run(self.points)

    @cached_property
    def noise_variance(self) -> np.ndarray:
        """Before `scales.own`."""
        return self.model.errors.noise(self.points)

    @cached_property
    def stated(self) -> np.ndarray:
        """For each change of data mix that no rung shows, a row of standard deviations."""
        return stated_spread(self.points)

    def typical_covariances(self) -> Scales[np.ndarray]:
        """Around `mean`, without evaluation noise: `shared` and `own` at their typical scales, `unseen` before its."""
        errors = self.model.errors
        shared, own, _ = (np.mean(scale**2) for scale in self.scales)
        gain = shared / (shared * errors.basis.spectrum + own)
        left = shared * (
            errors.shared(self.points, self.points) - (self._cross * gain) @ self._cross.T
        )
        left += self.stated.T @ self.stated
        return Scales(left, own * errors.lasting_noise(self.points), self.unseen_covariance)

    def variances(self) -> dict[str, np.ndarray]:
        """Around `mean`, by source: the `law`'s discrepancy, what is `unseen`, the `run`'s own, and `noise`."""
        shared, own, unseen = self.scales
        before = np.diag(self.model.errors.shared(self.points, self.points))
        return {
            "law": np.maximum(shared**2 * (before - self._gain @ (self._cross**2).T), 0),
            "unseen": unseen**2 * np.diag(self.unseen_covariance) + (self.stated**2).sum(axis=0),
            "run": own**2 * np.diag(self.run_covariance),
            "noise": own**2 * self.noise_variance,
        }

    @cached_property
    def spread(self) -> np.ndarray:
        """The standard deviation around `mean` of what will be measured."""
        return np.sqrt(sum(self.variances().values()))

    def probability_below(self, log_loss: np.ndarray | float) -> np.ndarray:
        """That the measured log loss is at most this."""
        return ndtr((self._before_floor(log_loss) - self.mean) / self.spread)

    def sample(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Joint draws of the noise-free curve, and of what will be measured."""
        shared, own, unseen = self.scales
        errors, count, rows = self.model.errors, len(shared), len(self.model.data.points)
        # Matheron's rule: correct a draw from the prior, so that one factorisation serves every draw.
        everywhere = Points.join([self.model.data.points, self.points])
        error = shared * gaussian_draws(errors.shared(everywhere, everywhere), count, rng)
        seen = error[:, :rows] @ errors.basis.rotation + own * rng.standard_normal((count, rows))
        curve = self.mean + error[:, rows:] - (seen * self._gain) @ self._cross.T
        curve += unseen * gaussian_draws(self.unseen_covariance, count, rng)
        curve += rng.standard_normal((count, len(self.stated))) @ self.stated
        for run in dict.fromkeys(self.points.run):
            mine = self.points.run == run
            curve[:, mine] += own * gaussian_draws(
                self.run_covariance[np.ix_(mine, mine)], count, rng
            )
        measured = curve + own * np.sqrt(self.noise_variance) * rng.standard_normal(curve.shape)
        return above_floor(self.model, curve), above_floor(self.model, measured)

    def sample_prior(self, rng: np.random.Generator) -> np.ndarray:
        """The ladder's rows and then the points as they would be measured, with the ladder's losses unknown."""
        shared, own, unseen = self.scales
        errors, count = self.model.errors, len(shared)
        everywhere = Points.join([self.model.data.points, self.points])
        ahead = own * gaussian_draws(self.run_covariance + np.diag(self.noise_variance), count, rng)
        ahead += unseen * gaussian_draws(self.unseen_covariance, count, rng)
        ahead += rng.standard_normal((count, len(self.stated))) @ self.stated
        error = shared * gaussian_draws(errors.shared(everywhere, everywhere), count, rng)
        error += np.hstack([own * gaussian_draws(errors.own_covariance, count, rng), ahead])
        draws = self.model.completed(self.draws, everywhere)
        return above_floor(self.model, self.model.log_law(draws, everywhere) + error)

    def _before_floor(self, log_loss: np.ndarray | float) -> np.ndarray | float:
        """The inverse of `above_floor`: minus infinity for a loss that cannot be reached."""
        floor, margin = _floor_and_margin(self.model)
        if not floor:
            return log_loss
        room = np.maximum(np.exp(log_loss) - floor, 0)
        with np.errstate(divide="ignore"):
            return np.where(
                room < margin,
                np.log(np.maximum(floor + 2 * margin - margin**2 / room, 0)),
                log_loss,
            )

    @cached_property
    def _cross(self) -> np.ndarray:
        errors = self.model.errors
        return errors.shared(self.points, self.model.data.points) @ errors.basis.rotation

    @cached_property
    def _gain(self) -> np.ndarray:
        return self.scales.shared**2 / self.model.errors.variances(self.draws)
