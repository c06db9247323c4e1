"""What the fit expects of the heroes' log loss before it sees them, as a mixture of a few Gaussians."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import block_diag

from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.features import Points
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.tracking.run_plan import RATES, RunPlan

MEAN_DRAWS, FEW_DRAWS = 2000, 200
UNSEEN_EDGES = np.array(
    [0, 0.5, 0.8, 0.95, 0.99, 1]
)  # finer in the tail, where a surprising hero ends up
# A run may have left the ladder altogether, as under another tokenizer or evaluation. Then its own level counts, and
# the ladder lends only the curve's shape. These are that level's standard deviations, and their prior probabilities.
DEPARTURES, DEPARTURE_SHARES = np.array([0.05, 0.15, 0.5]), np.array([0.2, 0.04, 0.01])
DEPARTURE_STRETCH, DEPARTURE_BEND = (
    1.0,
    0.15,
)  # of the curve, for each unit of that standard deviation
DEPARTURE_CORRELATION = 0.8  # between runs of one plan
# No ladder shows a change of plan, so what the law says that it does is uncertain by this share, and by at least so
# much for each unit of learning rate.
CHANGE_ERROR, RATE_ERROR = 0.3, 0.01


@dataclass(frozen=True, eq=False)
class PriorCurve:
    """One variant's view, over the same points as every other's. Covariances are around each of the `means`."""

    model: LadderModel
    weight: float
    points: Points
    means: np.ndarray  # by posterior draw
    discrepancy: np.ndarray
    planned: np.ndarray  # the part of that for a change of plan, or a mix, that no rung shows
    unseen: np.ndarray  # before the square of its scale
    own: np.ndarray  # a run's offset and slow autocorrelated noise, at the size that the rungs had
    levels: (
        np.ndarray
    )  # the mixture's components, a row each: the scale of `unseen`, and of `departure`
    refitted: bool = False  # the means have seen the live log already

    @classmethod
    def of(
        cls, member: Posterior, weight: float, plans: list[RunPlan], knots: list[np.ndarray]
    ) -> Self:
        """At each run's knots, in tokens."""
        scaling = member.model.data.scaling
        parts = [plan.points(scaling, at) for plan, at in zip(plans, knots, strict=True)]
        predictive = errors = member.predict(Points.join(parts), MEAN_DRAWS)
        doubt: np.ndarray | float = 0.0
        if any(plan.change for plan in plans):
            paced = [
                plan.paced_points(scaling, at, own)
                for plan, at, own in zip(plans, knots, parts, strict=True)
            ]
            errors = member.predict(Points.join(paced), MEAN_DRAWS)
            doubt = block_diag(
                *(_change_doubt(member, *pair) for pair in zip(parts, paced, strict=True))
            )
        kernels = errors.covariances
        discrepancy = errors.typical_discrepancy() + kernels["stated"]
        own = np.mean(errors.scales.own**2) * kernels.get("run_scale", 0 * discrepancy)
        unseen = kernels.get("surprise", 0 * discrepancy)
        scales = np.sort(predictive.scales.surprise[:, 0])
        typical = [
            _root_mean_square(part)
            for part in np.split(scales, (UNSEEN_EDGES[1:-1] * MEAN_DRAWS).astype(int))
        ]
        levels = np.array(
            [
                *((one, 0) for one in typical),
                *((_root_mean_square(scales), one) for one in DEPARTURES),
            ]
        )
        covariances = (discrepancy + doubt, kernels["stated"] + doubt, unseen, own)
        return cls(member.model, weight, predictive.points, predictive.mean, *covariances, levels)

    @cached_property
    def mean(self) -> np.ndarray:
        return self.means.mean(axis=0)

    @cached_property
    def spread(self) -> np.ndarray:
        """The covariance of the means. Updating it as a Gaussian spares the draws from being reweighted."""
        centred = self.means - self.mean
        return centred.T @ centred / len(centred)

    @cached_property
    def departure(self) -> np.ndarray:
        """Before the square of its scale: a level, a stretch of the curve about its end, and a slow bend."""
        run, progress = self.points.run, self.points.progress
        ends = {name: self.mean[index] for index, name in enumerate(run)}
        height = DEPARTURE_STRETCH * (self.mean - [ends[name] for name in run])
        bend = DEPARTURE_BEND**2 * np.exp(-2 * (progress[:, None] - progress) ** 2)
        return np.where(run[:, None] == run, 1, DEPARTURE_CORRELATION) * (
            1 + np.outer(height, height) + bend
        )

    def beyond_ladder(self, level: int) -> np.ndarray:
        unseen, departure = self.levels[level]
        return unseen**2 * self.unseen + (departure**2 * self.departure if departure else 0)

    def shared(self, level: int) -> np.ndarray:
        """All that the live log has still to settle, except the run's own terms."""
        return self.discrepancy + self.beyond_ladder(level) + (0 if self.refitted else self.spread)

    def level_shares(self, has_readings: bool) -> np.ndarray:
        """The prior of `levels`. Until there is a reading, the forecast is the one that was issued."""
        departures = DEPARTURE_SHARES * has_readings
        # Final losses say too little of the middle of a run for a small departure to show there.
        departures[0] *= self.model.data.scaling.has_curves
        return np.r_[np.diff(UNSEEN_EDGES) * (1 - departures.sum()), departures]


def pooled(curves: list[PriorCurve], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One Gaussian for these points: its mean, its shared covariance, and the runs' own."""
    mean, block = sum(curve.weight * curve.mean[rows] for curve in curves), np.ix_(rows, rows)
    shared, own = np.zeros((2, len(rows), len(rows)))
    for curve in curves:
        apart, unseen = curve.mean[rows] - mean, curve.levels[-1, 0] ** 2 * curve.unseen
        shared += curve.weight * (
            (curve.discrepancy + curve.spread + unseen)[block] + np.outer(apart, apart)
        )
        own += curve.weight * curve.own[block]
    return np.asarray(mean), shared, own


def median_law(member: Posterior, points: Points) -> np.ndarray:
    """In log loss."""
    return np.median(member.model.log_law(member.draws(FEW_DRAWS), points), axis=0)


def _change_doubt(member: Posterior, points: Points, paced: Points) -> np.ndarray:
    """In proportion to what the other learning rate and the other length each do, so it is 0 where they begin."""
    as_warm = replace(
        points, **{name: getattr(paced, name) for name in (*RATES, "progress", "log_length")}
    )
    changed, longer, unchanged = (median_law(member, each) for each in (points, as_warm, paced))
    parts = CHANGE_ERROR * np.array([changed - longer, longer - unchanged])
    parts = np.vstack([parts, RATE_ERROR * (points.recent_lr - paced.recent_lr)])
    # Most of it is one factor for the whole change, and the rest varies along it.
    way = np.cumsum(np.abs(np.diff(parts, prepend=0)).sum(axis=0))
    return (
        parts.T @ parts * (0.7 + 0.3 * np.exp(-np.abs(way[:, None] - way) / (way[-1] / 2 + 1e-12)))
    )


def _root_mean_square(scales: np.ndarray) -> float:
    return float(np.sqrt(np.mean(scales**2)))
