"""Version 2 of the error model: sized to the ladder's slope, smooth across scale, and robust to a failed rung.

docs/model.md has the equations. Once a release has saved fits with it, nothing here may change.
"""

from typing import Literal

import numpy as np
from pydantic import Field

from bayes_forecast.model.error_models.base import MERGED, ErrorModel, ErrorSettings
from bayes_forecast.model.error_models.v1 import (
    along,
    gap,
    like_schedules,
    matern,
    same_run,
    scale_distance,
)
from bayes_forecast.model.features import Points
from bayes_forecast.runs.columns import PLAN_COLUMNS

USUAL_SLOPE, FLAT_SLOPE = (
    0.05,
    0.005,
)  # of a language model's ladder; and added to both, as no ladder is exact
USUAL_SPAN, SHORTEST_SPAN = 4.0, 2.0  # of a ladder, in log compute
MOST_EARLINESS = (
    7.0  # times the steepness: wider log-normal errors have a mean far above their median
)
WIDE, FIRST_STEPS = 0.1, 0.1  # a standard deviation of the law's log loss; a share of the run
SHAPE_LENGTH = 0.6
WANDER_LENGTH, WANDER_SHARE = 0.5, 0.3
HIGH_LOSS_POWER, HIGH_LOSS_LENGTH, HIGH_LOSS_OWN = 1.5, 1.5, 0.2
NEIGHBOURHOOD, RIDGE = 0.2, 1e-6
TOLERATED_SETBACK = 0.04  # in log loss: seeds and tuning explain this much
SETBACK_SPREAD = 3.0  # enough to free a failed rung even where the others' scatter is small
ALIKE = 0.05  # features this close count as equal


class SettingsV2(ErrorSettings):
    """Standard deviations in log loss at the usual slope, but for `reach` and `early`."""

    version: int = 2
    kind: Literal["correlated"] = "correlated"
    law: float = Field(
        default=0.02, ge=0, description="the model discrepancy: what the law misses at one scale"
    )
    reach: float = Field(
        default=6.5, gt=0, description="over how much log size and log tokens that changes"
    )
    shape: float = Field(
        default=0.01, ge=0, description="what the law misses of the shape of every curve"
    )
    shape_drift: float = Field(
        default=0.01, ge=0, description="how much that shape changes with scale"
    )
    run: float = Field(
        default=0.0025, gt=0, description="a run's own luck: seeds, batch sizes, tuning"
    )
    high_loss: float = Field(
        default=0.04, ge=0, description="how much less rows far above the best loss count"
    )
    early: float = Field(
        default=0.5, ge=0, description="how much wider every term is near the start of a run"
    )


class ErrorsV2(ErrorModel):
    Settings = SettingsV2
    settings: SettingsV2

    @property
    def steepness(self) -> float:
        """1 for a usual ladder. A law that has further to fall misses by more."""
        return float(np.sqrt((self.scaling.slope + FLAT_SLOPE) / (USUAL_SLOPE + FLAT_SLOPE)))

    def earliness(self, points: Points) -> np.ndarray:
        """1 at the end of a run, and larger towards its start."""
        unbounded = 1 + self.settings.early * (1 / points.progress - 1) ** 0.75
        return np.minimum(unbounded, max(MOST_EARLINESS / max(self.steepness, 1), 1))

    def run(self, points: Points) -> np.ndarray:
        early = self.earliness(points)
        wander = np.outer(early, early) * np.exp(
            -np.abs(gap(along(points), along(points))) / WANDER_LENGTH
        )
        return self.settings.run**2 * (1 - WANDER_SHARE + WANDER_SHARE * wander) * same_run(points)

    def noise(self, points: Points) -> np.ndarray:
        return self.scaling.noise**2 * self.earliness(points)

    def setbacks(self, points: Points, excess: np.ndarray) -> np.ndarray:
        def at_least(values: np.ndarray) -> np.ndarray:
            return gap(values, values) >= -ALIKE

        # Every built-in law puts a row at or below those that it outdoes in all of these.
        outdoes = (
            at_least(points.log_size) & at_least(points.log_tokens) & at_least(points.log_area)
        )
        outdoes &= (
            at_least(-points.recent_lr)
            & (self.same_ladder(points, points) == 1)
            & ~same_run(points)
        )
        for name in points.extra.keys() - {
            MERGED,
            *PLAN_COLUMNS,
        }:  # a term, or the user's law, may explain the rest
            values = np.nan_to_num(points.extra[name])
            outdoes &= at_least(values) & at_least(-values)
        behind = np.where(outdoes, gap(excess, excess), 0.0)
        by_run = [behind[:, points.run == run].max(axis=1) for run in dict.fromkeys(points.run)]
        # It takes two other runs, or one that is too good to be true would discredit all the larger ones.
        return np.maximum(
            np.sort([*by_run, np.zeros(len(points))], axis=0)[-2] - TOLERATED_SETBACK, 0
        )

    def tempered(self, means: np.ndarray, points: Points) -> np.ndarray:
        # In a run's first steps the law diverges, where a real loss stops at an untrained model's. So where the
        # draws differ widely, their upper half mirrors the lower in loss rather than in log loss.
        share = np.clip(means.std(axis=0) / WIDE - 1, 0, 1) * (points.progress < FIRST_STEPS)
        if not share.any():
            return means
        above = np.maximum(means - np.median(means, axis=0), 0)
        return means + share * (np.log(2 - np.exp(-above)) - above)

    def _discrepancy(self, a: Points, b: Points) -> np.ndarray:
        settings, nearness = self.settings, self._nearness(a, b)
        shape = matern(gap(along(a), along(b)) / SHAPE_LENGTH) * like_schedules(
            a.outline, b.outline
        )
        shape *= np.outer(self._shape_weight(a), self._shape_weight(b))
        level = settings.law**2 * nearness * self._level_and_tilt(a, b)
        return self.steepness**2 * (
            level + (settings.shape**2 + settings.shape_drift**2 * nearness) * shape
        )

    def _surprise(self, points: Points) -> np.ndarray:
        """A random walk away from the nearest rung, with longer steps from a short ladder, which shows less."""
        rungs = self.data.points
        shortness = USUAL_SPAN / max(np.ptp(rungs.log_size + rungs.log_length), SHORTEST_SPAN)
        spread = self.steepness * shortness * np.sqrt(scale_distance(points, rungs).min(axis=1))
        return (
            np.outer(spread, spread)
            * self._nearness(points, points)
            * self._level_and_tilt(points, points)
        )

    def _high_loss(self, points: Points, excess: np.ndarray) -> np.ndarray:
        """Makes ladder rows count less the farther they are above the best one, or above smaller runs."""
        distance = np.hypot(
            gap(points.log_size, points.log_size), gap(points.log_tokens, points.log_tokens)
        )
        own = (
            5 * matern(gap(along(points), along(points))) * same_run(points) + np.eye(len(points))
        ) / 6
        own /= 1 + points.feature(MERGED)
        pattern = (1 - HIGH_LOSS_OWN) * matern(distance / HIGH_LOSS_LENGTH) + HIGH_LOSS_OWN * own
        spread = (
            self.settings.high_loss
            * np.maximum(self._smoothed(points, excess), 0) ** HIGH_LOSS_POWER
        )
        failed = SETBACK_SPREAD * self.setbacks(points, excess)
        return np.outer(spread, spread) * pattern + np.outer(failed, failed) * own

    def _smoothed(self, points: Points, excess: np.ndarray) -> np.ndarray:
        """Averaged over close neighbours, around a trend. Sized by many rows' own losses, a term fits their noise."""
        terms = [
            np.arcsinh(values)
            for name, values in points.extra.items()
            if "." in name and name != MERGED
        ]
        size, tokens, *_ = place = [points.log_size, points.log_tokens, points.recent_lr, *terms]
        design = np.transpose(
            [np.ones(len(points)), *place, points.log_area, size**2, size * tokens, tokens**2]
        )
        trend = design @ np.linalg.solve(
            design.T @ design + RIDGE * np.eye(design.shape[1]), excess @ design
        )
        weights = np.exp(
            -sum(gap(values, values) ** 2 for values in place) / (2 * NEIGHBOURHOOD**2)
        )
        weights *= self.same_ladder(points, points) * (1 + points.feature(MERGED))
        return trend + weights @ (excess - trend) / weights.sum(axis=1)

    def _nearness(self, a: Points, b: Points) -> np.ndarray:
        """Matérn 5/2, which carries the slope of the largest rungs' residuals some way beyond them."""
        scaled = np.sqrt(5) * scale_distance(a, b) / self.settings.reach
        return (1 + scaled + scaled**2 / 3) * np.exp(-scaled)

    def _level_and_tilt(self, a: Points, b: Points) -> np.ndarray:
        return 0.5 + 0.5 * np.outer(self.earliness(a), self.earliness(b)) * matern(
            gap(along(a), along(b))
        )

    def _shape_weight(self, points: Points) -> np.ndarray:
        # Final losses say nothing of a shape, so there it is measured from the end of the run.
        return self.earliness(points) * (
            1.0 if self.scaling.has_curves else 2 * np.sqrt(1 - points.progress)
        )
