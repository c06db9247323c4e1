"""Sample a variant's parameters again, with the live readings among the evidence."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.features import Points
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.tracking.course import Course, course_of
from bayes_forecast.tracking.update import Observations


def refit(
    member: Posterior, course: Course, level_weights: np.ndarray, points: Points, seen: Observations, seed: int
) -> tuple[Course, Posterior]:
    """The course from the new draws, and the member that holds them. The heroes' scatter is held at its likeliest."""
    from bayes_forecast.inference.sampling import sample_posterior

    model, data = member.model, member.model.data
    surprise = level_weights @ course.surprise_levels**2 / level_weights.sum()
    cross = surprise * course.surprise[seen.rows] + seen.own_cross(course, seen.likeliest)
    # The sampler multiplies every row's own covariance by its scale, which the heroes' has had already.
    heroes = seen.covariance(cross, seen.likeliest) / np.mean(model.errors.scales(member.draws()).own ** 2)
    added = np.zeros(len(seen.rows))
    joint = replace(
        data,
        points=Points.join([data.points, points[seen.rows]]),
        log_loss=np.r_[data.log_loss, seen.log_loss],
        excess=np.r_[data.excess, added],
        rows=np.r_[data.rows, added.astype(int) - 1],
    )
    errors = replace(model.errors, data=joint, given_own=block_diag(model.errors.own_covariance, heroes))
    sampled = sample_posterior(LadderModel(model.variant, joint).with_errors(errors), seed=seed)
    member = replace(sampled, model=model)
    return replace(course_of(member, course.weight, points), refitted=True), member
