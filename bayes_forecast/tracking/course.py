"""What the fit expects of the heroes' log loss before it sees them, as a mixture of a few Gaussians."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.features import Points

MEAN_DRAWS = 2000
SURPRISE_EDGES = np.array([0, 0.5, 0.8, 0.95, 0.99, 1])  # finer in the tail, where a surprising hero ends up
SURPRISE_SHARES = np.diff(SURPRISE_EDGES)


@dataclass(frozen=True, eq=False)
class Course:
    """One variant's view, over the same points as every other's."""

    weight: float
    means: np.ndarray  # by posterior draw
    law: np.ndarray  # covariances around each of those means
    surprise: np.ndarray  # before the square of one of `surprise_levels`
    own: np.ndarray  # a run's offset and slow wander, at the size that the rungs had
    surprise_levels: np.ndarray
    noise: float  # the rungs' evaluation noise
    refitted: bool = False  # the means have seen the live log already

    @cached_property
    def mean(self) -> np.ndarray:
        return self.means.mean(axis=0)

    @cached_property
    def spread(self) -> np.ndarray:
        """The covariance of the means. Updating it as a Gaussian spares the draws from being reweighted."""
        centred = self.means - self.mean
        return centred.T @ centred / len(centred)

    def shared(self, level: int) -> np.ndarray:
        """All that the live log has still to settle, except the run's own terms."""
        return self.law + self.surprise_levels[level] ** 2 * self.surprise + (0 if self.refitted else self.spread)


def course_of(member: Posterior, weight: float, points: Points) -> Course:
    predictive = member.predict(points, MEAN_DRAWS)
    law, own, unseen = predictive.typical_covariances()
    groups = np.split(np.sort(predictive.scales.unseen[:, 0]), (SURPRISE_EDGES[1:-1] * MEAN_DRAWS).astype(int))
    levels = np.array([_typical(group) for group in groups])
    return Course(weight, predictive.mean, law, unseen, own, levels, member.model.data.scaling.noise)


def pooled(courses: list[Course], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One Gaussian for these points: its mean, its shared covariance, and the runs' own."""
    mean, block = sum(course.weight * course.mean[rows] for course in courses), np.ix_(rows, rows)
    shared, own = np.zeros((2, len(rows), len(rows)))
    for course in courses:
        apart, surprise = course.mean[rows] - mean, SURPRISE_SHARES @ course.surprise_levels**2
        shared += course.weight * ((course.law + course.spread + surprise * course.surprise)[block])
        shared += course.weight * np.outer(apart, apart)
        own += course.weight * course.own[block]
    return np.asarray(mean), shared, own


def _typical(scales: np.ndarray) -> float:
    return float(np.sqrt(np.mean(scales**2)))
