"""Version 1 of the error model. Saved fits are conditioned with it, so nothing here may change."""

from typing import Literal

import numpy as np
from pydantic import Field

from bayes_forecast.model.error_models.base import ErrorModel, ErrorSettings
from bayes_forecast.model.features import Points

SHAPE_LENGTH = 0.6
SCHEDULE_LENGTH = 0.05
WANDER_LENGTH, WANDER_SHARE = 0.5, 0.3
HIGH_LOSS_POWER, HIGH_LOSS_LENGTH = 1.35, 1.5
TRAINED_RANGE = (
    -2.0,
    1.5,
)  # about 3 to 90 tokens a parameter: no amount of training rules out a surprise


def matern(distance: np.ndarray) -> np.ndarray:
    scaled = np.sqrt(3) * np.abs(distance)
    return (1 + scaled) * np.exp(-scaled)


def along(points: Points) -> np.ndarray:
    """Position along a run, stretched at the start, where the curve changes fastest."""
    return points.progress + 0.25 * np.log(points.progress)


def scale_distance(a: Points, b: Points) -> np.ndarray:
    """Distance between runs in log size and log length."""
    return np.hypot(gap(a.log_size, b.log_size), gap(a.log_length, b.log_length))


class SettingsV1(ErrorSettings):
    """Standard deviations in log loss, but for `reach`. A file that leaves one out gets the value here."""

    kind: Literal["correlated", "independent"] = "correlated"
    law: float = Field(default=0.009, ge=0)
    reach: float = Field(default=6.5, gt=0)
    shape: float = Field(default=0.015, ge=0)
    shape_drift: float = Field(default=0.01, ge=0)
    run: float = Field(default=0.0025, gt=0)
    high_loss: float = Field(default=0.05, ge=0)
    early: float = Field(default=0.5, ge=0)


class ErrorsV1(ErrorModel):
    Settings = SettingsV1
    settings: SettingsV1

    @property
    def independent(self) -> bool:
        return self.settings.kind == "independent"

    def earliness(self, points: Points) -> np.ndarray:
        """1 at the end of a run, and larger towards its start."""
        return 1 + self.settings.early * (1 / points.progress - 1) ** 0.75

    def _discrepancy(self, a: Points, b: Points) -> np.ndarray:
        """What runs share, scaled by `law_scale`: the law's error across scale and in the curve's shape."""
        if self.independent:
            return np.zeros((len(a), len(b)))
        settings = self.settings
        nearness = matern(scale_distance(a, b) / settings.reach)
        shape = matern(gap(along(a), along(b)) / SHAPE_LENGTH) * like_schedules(
            a.outline, b.outline
        )
        shape *= np.outer(self._shape_weight(a), self._shape_weight(b))
        level = settings.law**2 * nearness * self._level_and_tilt(a, b)
        return level + (settings.shape**2 + settings.shape_drift**2 * nearness) * shape

    def run(self, points: Points) -> np.ndarray:
        """Each run's own offset and wander, scaled by `run_scale`."""
        if self.independent:
            return np.zeros((len(points), len(points)))
        early = self.earliness(points)
        wander = np.outer(early, early) * np.exp(
            -np.abs(gap(along(points), along(points))) / WANDER_LENGTH
        )
        return self.settings.run**2 * (1 - WANDER_SHARE + WANDER_SHARE * wander) * same_run(points)

    def lasting_noise(self, points: Points) -> np.ndarray:
        if not self.independent:
            return self.run(points)
        # Such a variant's "noise" is mostly the law's misfit, which a run carries from one evaluation to the next.
        nearness = np.exp(-np.abs(gap(along(points), along(points))) / WANDER_LENGTH)
        return self.settings.run**2 * nearness * same_run(points)

    def noise(self, points: Points) -> np.ndarray:
        """The variance of each evaluation, scaled by `run_scale`."""
        if self.independent:
            return np.full(len(points), self.settings.run**2)
        return self.scaling.noise**2 * self.earliness(points)

    def _high_loss(self, points: Points, excess: np.ndarray) -> np.ndarray:
        """Makes ladder rows count less the farther (`excess`, in log loss) they are above the best one."""
        if self.independent:
            return np.zeros((len(points), len(points)))
        distance = np.hypot(
            gap(points.log_size, points.log_size), gap(points.log_tokens, points.log_tokens)
        )
        within_run = matern(gap(along(points), along(points))) * same_run(points)
        pattern = (
            0.94 * matern(distance / HIGH_LOSS_LENGTH)
            + 0.05 * within_run
            + 0.01 * np.eye(len(points))
        )
        spread = self.settings.high_loss * np.maximum(excess, 0) ** HIGH_LOSS_POWER
        return np.outer(spread, spread) * pattern

    def _surprise(self, points: Points) -> np.ndarray:
        """What no rung could show, scaled by `surprise`: a random walk away from the nearest rung."""
        if self.independent:
            return np.zeros((len(points), len(points)))
        # A new batch size or warm-up matters most while a model has seen few tokens for its size.
        trained = np.clip(
            points.log_tokens - points.log_size + self.scaling.log_overtraining, *TRAINED_RANGE
        )
        spread = np.sqrt(scale_distance(points, self.data.points).min(axis=1) * np.exp(-trained))
        nearness = matern(scale_distance(points, points) / self.settings.reach)
        return np.outer(spread, spread) * nearness * self._level_and_tilt(points, points)

    def _level_and_tilt(self, a: Points, b: Points) -> np.ndarray:
        return 0.5 + 0.5 * np.outer(self.earliness(a), self.earliness(b)) * matern(
            gap(along(a), along(b))
        )

    def _shape_weight(self, points: Points) -> np.ndarray:
        # Final losses say nothing of a shape, so there it is measured from the end of the run.
        return self.earliness(points) * (
            1.0 if self.scaling.has_curves else 2 * np.sqrt(1 - points.progress)
        )


def gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[:, None] - b[None, :]


def like_schedules(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    squares = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T
    return np.exp(-squares / a.shape[1] / (2 * SCHEDULE_LENGTH**2))


def same_run(points: Points) -> np.ndarray:
    codes = np.unique(points.run.astype(str), return_inverse=True)[1]
    return gap(codes, codes) == 0
