"""Sample a variant's parameters again, with the live readings among the evidence."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from bayes_forecast.analysis.track.course import Course, course_of
from bayes_forecast.analysis.track.update import Observations
from bayes_forecast.model.points import Points
from bayes_forecast.posterior.member import Member
from bayes_forecast.posterior.problem import Problem


@dataclass(frozen=True, eq=False)
class WithHeroes(Problem):
    """The ladder's rows and then the heroes', whose own covariance is given."""

    given_covariance: np.ndarray

    @cached_property
    def own_covariance(self) -> np.ndarray:
        return self.given_covariance


def refit(
    member: Member, course: Course, level_weights: np.ndarray, points: Points, seen: Observations, seed: int
) -> tuple[Course, Member]:
    """The course from the new draws, and the member that holds them. The heroes' scatter is held at its likeliest."""
    from bayes_forecast.inference.fitting import sample_member

    problem, evidence = member.problem, member.problem.evidence
    surprise = level_weights @ course.surprise_levels**2 / level_weights.sum()
    cross = surprise * course.surprise[seen.rows] + seen.own_cross(course, seen.likeliest)
    # The sampler multiplies every row's own covariance by `run_scale`, which the heroes' has had already.
    heroes = seen.covariance(cross, seen.likeliest) / np.mean(member.posterior["run_scale"] ** 2)
    added = np.zeros(len(seen.rows))
    joint = replace(
        evidence,
        points=Points.join([evidence.points, points[seen.rows]]),
        log_loss=np.r_[evidence.log_loss, seen.log_loss],
        excess=np.r_[evidence.excess, added],
        rows=np.r_[evidence.rows, added.astype(int) - 1],
    )
    sampled = sample_member(WithHeroes(problem.variant, joint, block_diag(problem.own_covariance, heroes)), seed=seed)
    member = replace(sampled, problem=problem)
    return replace(course_of(member, course.weight, points), refitted=True), member
