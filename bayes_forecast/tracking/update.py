"""Condition the course on the live log.

Draws from before the log are each corrected by their own distance from it (Matheron's rule). That needs no
reweighting, and the partial sums of the correction are the forecast after each reading.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from bayes_forecast.model.error_models import gaussian_draws
from bayes_forecast.tracking.course import MEAN_DRAWS, SURPRISE_EDGES, SURPRISE_SHARES, Course
from bayes_forecast.tracking.examination import Examined, design
from bayes_forecast.tracking.scatter import log_densities, normalised, wander_pattern, whiten

SETTINGS, DRAWS_EACH = 100, 40  # a setting is a variant, a level of surprise, and each run's scatter
DRAWS = SETTINGS * DRAWS_EACH


@dataclass(frozen=True, eq=False)
class Updated:
    """One run's draws of log loss; every array is by draw first."""

    run: Examined
    base: np.ndarray  # at the knots, without the terms
    sizes: np.ndarray  # of the terms
    noise: np.ndarray  # the standard deviation of one evaluation
    persistence: np.ndarray  # the share of a drift's slope that goes on after the last reading
    history: np.ndarray  # the end of the run without measurement offsets, after each reading

    def curve(self, tokens: np.ndarray, *, offsets: bool = True) -> np.ndarray:
        place = np.interp(np.log(tokens), np.log(self.run.knots), np.arange(len(self.run.knots)))
        below, above = np.floor(place).astype(int), np.ceil(place).astype(int)
        curve = self.base[:, below] + (place - below) * (self.base[:, above] - self.base[:, below])
        for index, term in enumerate(self.run.terms):
            if offsets or term.kind != "measurement":
                curve += self.sizes[:, [index]] * _effect(self.run, index, tokens, self.persistence)
        return curve


class Observations:
    """The readings of all runs, in the order of their share of the run, with the parts of their covariance."""

    def __init__(self, runs: list[Examined]) -> None:
        self.runs = runs
        order = np.argsort(np.concatenate([run.route.share(run.tokens) for run in runs]), kind="stable")
        self.rows = np.concatenate([run.rows for run in runs])[order]
        self.log_loss = np.concatenate([run.screened.readings.log_loss[run.used] for run in runs])[order]
        self.noise_shares = np.concatenate([run.screened.readings.noise_shares[run.used] for run in runs])[order]
        self.design = block_diag(*(design(run.terms, run.route, run.tokens) for run in runs))[order]
        self.prior_sizes = np.array([term.prior_size for run in runs for term in run.terms])
        self.owner = np.repeat(np.arange(len(runs)), [len(run.knots) for run in runs])
        self.wander = block_diag(*(wander_pattern(run.route.share(run.knots)) for run in runs))

    @cached_property
    def likeliest(self) -> np.ndarray:
        return self.scatter([int(run.weights.argmax()) for run in self.runs])

    def scatter(self, candidates: list[int] | np.ndarray) -> np.ndarray:
        """Noise and wander, a row each, at every knot."""
        return np.array([run.candidates[k] for run, k in zip(self.runs, candidates, strict=True)])[self.owner].T

    def own_cross(self, course: Course, scatter: np.ndarray) -> np.ndarray:
        """The covariance of the runs' own terms, between the readings and all knots."""
        return course.own[self.rows] + scatter[1, self.rows, None] ** 2 * self.wander[self.rows]

    def covariance(self, cross: np.ndarray, scatter: np.ndarray) -> np.ndarray:
        """Among the readings: that of the curve, with the terms and the noise."""
        added = self.design * self.prior_sizes
        return cross[:, self.rows] + added @ added.T + np.diag(scatter[0, self.rows] ** 2 * self.noise_shares)


def weigh(courses: list[Course], seen: Observations) -> tuple[np.ndarray, float]:
    """The posterior by variant and level of surprise, and how many of the fit's draws agree with the log."""
    levels, draws = [], []
    for course in courses:
        own = seen.own_cross(course, seen.likeliest)
        groups = np.digitize(np.arange(MEAN_DRAWS) * 0.618034 % 1, SURPRISE_EDGES[1:-1])  # evenly over the chains
        log_weight = np.log(course.weight) if course.weight else -np.inf
        for level, share in enumerate(SURPRISE_SHARES):
            covariance = seen.covariance(course.shared(level)[seen.rows] + own, seen.likeliest)
            fit = log_densities(np.linalg.cholesky(covariance), seen.log_loss - course.mean[seen.rows]).sum()
            levels.append(log_weight + np.log(share) + fit)
            factor = np.linalg.cholesky(covariance - course.spread[np.ix_(seen.rows, seen.rows)])
            white = whiten(factor, (seen.log_loss - course.means[groups == level][:, seen.rows]).T)
            draws.append(log_weight - 0.5 * (white**2).sum(axis=0) - np.log(np.diag(factor)).sum())
    effective = 1 / (normalised(np.concatenate(draws)) ** 2).sum()
    return normalised(np.array(levels)).reshape(len(courses), -1), float(effective)


def update(courses: list[Course], weights: np.ndarray, seen: Observations, rng: np.random.Generator) -> list[Updated]:
    runs, knots = seen.runs, len(seen.owner)
    variants, levels = np.unravel_index(_picks(weights.ravel(), rng), weights.shape)
    scatters = [seen.scatter(picked) for picked in np.transpose([_picks(run.weights, rng) for run in runs])]
    noise, wander = np.repeat(scatters, DRAWS_EACH, axis=0).transpose(1, 0, 2)

    curve = wander * gaussian_draws(seen.wander, DRAWS, rng)
    for index, course in enumerate(courses):
        mine = np.repeat(variants == index, DRAWS_EACH)
        count, surprise = int(mine.sum()), np.repeat(course.surprise_levels[levels], DRAWS_EACH)[mine, None]
        curve[mine] += course.means[np.resize(rng.permutation(MEAN_DRAWS), count)]
        curve[mine] += gaussian_draws(course.law + 1e-12 * np.eye(knots), count, rng)
        curve[mine] += surprise * gaussian_draws(course.surprise, count, rng)
        curve[mine] += gaussian_draws(course.own, count, rng)
    sizes = seen.prior_sizes * rng.standard_normal((DRAWS, len(seen.prior_sizes)))
    distance = seen.log_loss - curve[:, seen.rows] - sizes @ seen.design.T
    distance -= noise[:, seen.rows] * np.sqrt(seen.noise_shares) * rng.standard_normal(distance.shape)

    before = np.hstack([curve, sizes])
    after, news = before.copy(), np.empty_like(distance)
    followed = np.r_[[run.columns[-1] for run in runs], knots + np.arange(sizes.shape[1])]
    gains = np.empty((SETTINGS, len(seen.rows), len(followed)))
    shared = {key: courses[key[0]].shared(key[1])[seen.rows] for key in set(zip(variants, levels, strict=True))}
    for index, scatter in enumerate(scatters):
        block = slice(index * DRAWS_EACH, (index + 1) * DRAWS_EACH)
        cross = shared[variants[index], levels[index]] + seen.own_cross(courses[variants[index]], scatter)
        root = np.linalg.cholesky(seen.covariance(cross, scatter))
        gain = whiten(root, np.hstack([cross, seen.design * seen.prior_sizes**2]))
        news[block], gains[index] = whiten(root, distance[block].T).T, gain[:, followed]
        after[block] += news[block] @ gain

    def path(column: int, readings: np.ndarray) -> np.ndarray:
        steps = news * np.repeat(gains[:, :, column], DRAWS_EACH, axis=0)
        return before[:, [followed[column]]] + np.cumsum(steps, axis=1)[:, readings]

    updated, first_term = [], len(runs)
    for index, run in enumerate(runs):
        readings, persistence = np.flatnonzero(seen.owner[seen.rows] == index), rng.random((DRAWS, 1))
        history = path(index, readings)
        for number, term in enumerate(run.terms):
            if term.kind != "measurement":
                known = term.declared or run.tokens >= term.tokens
                history += (
                    known * path(first_term + number, readings) * _effect(run, number, run.knots[-1:], persistence)
                )
        own_sizes = after[:, followed[first_term : first_term + len(run.terms)]]
        one_evaluation = np.hypot(noise[:, run.columns[:1]], run.screened.readings.scatter_within)
        updated.append(Updated(run, after[:, run.columns], own_sizes, one_evaluation, persistence, history))
        first_term += len(run.terms)
    return updated


def _effect(run: Examined, index: int, tokens: np.ndarray, persistence: np.ndarray) -> np.ndarray:
    """What a term of size 1 adds. Nothing says whether a drift will go on, so each draw takes a share of it."""
    whole = design(run.terms, run.route, tokens)[:, index]
    if run.terms[index].kind != "drift":
        return whole
    so_far = design(run.terms, run.route, np.minimum(tokens, run.tokens[-1]))[:, index]
    return so_far + persistence * (whole - so_far)


def _picks(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`SETTINGS` indices in proportion to the weights, in random order."""
    return rng.permutation(np.searchsorted(np.cumsum(weights), (np.arange(SETTINGS) + 0.5) / SETTINGS))
