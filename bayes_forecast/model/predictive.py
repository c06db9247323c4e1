"""The log loss of runs that the fit has not seen: a Gaussian for each posterior draw."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_forecast.model.features import Points
from bayes_forecast.model.ladder_model import Draws, LadderModel


def gaussian_draws(covariance: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Zero-mean draws from a covariance that may be singular."""
    jitter = np.diag(1e-9 * np.diag(covariance) + 1e-14)
    factor = np.linalg.cholesky(covariance + jitter).astype(np.float32)  # ample for draws, and twice as quick
    return (rng.standard_normal((count, len(covariance)), dtype=np.float32) @ factor.T).astype(float)


@dataclass(frozen=True, eq=False)
class Predictive:
    """Arrays are by draw and point. The points' runs are new ones, even where a rung has the same name."""

    model: LadderModel
    draws: Draws
    points: Points

    @cached_property
    def mean(self) -> np.ndarray:
        """The law, corrected by what the ladder shows of its error."""
        rotated = self.model.residuals(self.draws) @ self.model.basis.rotation
        return self.model.log_law(self.draws, self.points) + (rotated * self._gain) @ self._cross.T

    @cached_property
    def law_covariance(self) -> np.ndarray:
        """Before conditioning and before `law_scale`."""
        return self.model.errors.law(self.points, self.points)

    @cached_property
    def surprise_covariance(self) -> np.ndarray:
        """Before `surprise`."""
        return self.model.errors.surprise(self.points, self.model.data.points)

    @cached_property
    def run_covariance(self) -> np.ndarray:
        """Before `run_scale`."""
        return self.model.errors.run(self.points)

    @cached_property
    def noise_variance(self) -> np.ndarray:
        """Before `run_scale`."""
        return self.model.errors.noise(self.points)

    def curve_covariance(self, law_scale: float, run_scale: float, surprise: float) -> np.ndarray:
        """Of the noise-free curve around `mean`, for a draw with these factors."""
        gain = law_scale**2 / (law_scale**2 * self.model.basis.spectrum + run_scale**2)
        law = law_scale**2 * (self.law_covariance - (self._cross * gain) @ self._cross.T)
        return law + surprise**2 * self.surprise_covariance + run_scale**2 * self.run_covariance

    def variances(self) -> dict[str, np.ndarray]:
        """Around `mean`, by source: the `law`'s error with surprise, the `run`'s own, and `noise`."""
        law_scale, run_scale, surprise = self._factors
        law = law_scale**2 * (np.diag(self.law_covariance) - self._gain @ (self._cross**2).T)
        return {
            "law": np.maximum(law, 0) + surprise**2 * np.diag(self.surprise_covariance),
            "run": run_scale**2 * np.diag(self.run_covariance),
            "noise": run_scale**2 * self.noise_variance,
        }

    def sample(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Joint draws of the noise-free curve, and of what will be measured."""
        law_scale, run_scale, surprise = self._factors
        model, count, rows = self.model, len(law_scale), len(self.model.data.points)
        # Matheron's rule: correct a draw from the prior, so that one factorisation serves every draw.
        everywhere = Points.join([model.data.points, self.points])
        error = law_scale * gaussian_draws(model.errors.law(everywhere, everywhere), count, rng)
        seen = error[:, :rows] @ model.basis.rotation + run_scale * rng.standard_normal((count, rows))
        curve = self.mean + error[:, rows:] - (seen * self._gain) @ self._cross.T
        curve += surprise * gaussian_draws(self.surprise_covariance, count, rng)
        for run in dict.fromkeys(self.points.run):
            own = self.points.run == run
            curve[:, own] += run_scale * gaussian_draws(self.run_covariance[np.ix_(own, own)], count, rng)
        return curve, curve + run_scale * np.sqrt(self.noise_variance) * rng.standard_normal(curve.shape)

    @property
    def _factors(self) -> list[np.ndarray]:
        return [self.draws[name][:, None] for name in ("law_scale", "run_scale", "surprise")]

    @cached_property
    def _cross(self) -> np.ndarray:
        return self.model.errors.law(self.points, self.model.data.points) @ self.model.basis.rotation

    @cached_property
    def _gain(self) -> np.ndarray:
        return self.draws["law_scale"][:, None] ** 2 / self.model.basis.variances(self.draws)
