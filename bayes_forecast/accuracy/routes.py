"""The routes from a hero's plan to its scores, and their mixture.

`loss` goes through the ladder's loss, `task_loss` through a task's own, and `direct` through size
and tokens alone. Each gives every checkpoint a position, from which a `Link` gives the score.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_forecast.accuracy import direct
from bayes_forecast.accuracy.link import Heroes, Link, Shape, shock_count
from bayes_forecast.accuracy.losses import HeroLosses, hero_losses
from bayes_forecast.accuracy.sampling import ENOUGH_EFFECTIVE, LinkPosterior, sample_links
from bayes_forecast.accuracy.scores import FEWEST_RUNS, loss_at, thinned, with_checkpoints
from bayes_forecast.accuracy.tasks import Task
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit
from bayes_forecast.model.features import USUAL_SLOPE, Points
from bayes_forecast.runs.runset import RunSet


class Route(NamedTuple):
    """How a route's links are made."""

    shape: Shape
    usual_slope: float  # of its raw position on log compute
    # A judgement: the log error of the distance beyond the ladder, for all tasks at once.
    distance_error: float


ROUTES = {
    "loss": Route("logistic", USUAL_SLOPE, distance_error=0.15),
    "task_loss": Route("logistic", USUAL_SLOPE, distance_error=0.15),
    "direct": Route("gompertz", 0.125, distance_error=0.22),  # half of the law's usual exponents
}
LEVELS = np.array([0.05, 0.5, 0.95])  # at which each route's own answer is kept

# All of these are judgements.
USUAL_CORRELATION = 0.15  # of two tasks' noise,
CORRELATION_ROWS = 20  # and the checkpoints that this prior is worth
SLOPE_EFOLDS = 4.0  # of compute, over which a rung's weight in a route's slope falls by e
SLOPE_PRIOR = 0.05  # the usual slope's weight, as a sum of squares of log compute
SUMMARY_DRAWS = 1000  # from which a route's own quantiles are taken
RESIDUAL_DRAWS = 200  # from which the tasks' correlation is


class Placed(NamedTuple):
    """A link, with the hero's positions on it as `(draws, checkpoints)`."""

    link: Link
    hero_position: np.ndarray


@dataclass(frozen=True, eq=False)
class Prediction:
    """`(draws, tasks, checkpoints)`, and quantiles `(LEVELS, checkpoints)` by route and task."""

    draws: np.ndarray
    by_route: dict[tuple[str, str], np.ndarray]


@dataclass(frozen=True, eq=False)
class ScoreModel:
    """A ladder with its scores, set against a hero with the scores that it has so far.

    `scores` and `live` are tables of scores, and `count` is the number of draws.
    """

    fit: Fit
    tasks: tuple[Task, ...]
    scores: pd.DataFrame
    hero: RunSet
    live: pd.DataFrame
    count: int
    routes: tuple[str, ...] = tuple(ROUTES)

    @cached_property
    def links(self) -> dict[str, dict[str, Placed]]:
        """By route and task. A route lacks the tasks that it cannot place."""
        links: dict[str, dict[str, Placed]] = {}
        for route in self.routes:
            if route == "direct" and not direct.applies(self.fit.ladder, self.hero):
                continue
            for task in self.tasks:
                placed = self._link(route, task)
                if placed:
                    links.setdefault(route, {})[task.name] = placed
        return links

    def sample(self, enough: int = ENOUGH_EFFECTIVE) -> dict[str, LinkPosterior]:
        """The posterior of each route's links."""
        rng = np.random.default_rng([self.fit.seed, 1])
        posteriors = {}
        for route, by_task in self.links.items():
            links = [placed.link for placed in by_task.values()]
            posteriors[route] = sample_links(links, self.count, rng, enough)
        return posteriors

    def predict(
        self, posteriors: Mapping[str, LinkPosterior], weights: Mapping[str, float]
    ) -> Prediction:
        """Draw the scores. Each draw takes one route, the same for all tasks that have it."""
        rng = np.random.default_rng([self.fit.seed, 2])
        run = len(self.fit.ladder.plans) + self.hero.run_index
        mixing = np.linalg.cholesky(self._task_correlation(posteriors["loss"])).astype(np.float32)
        shape = (len(self.tasks), self.count, shock_count(run))
        shocks = np.tensordot(mixing, rng.standard_normal(shape, np.float32), axes=1)
        route_quantile = rng.random(self.count)
        distance_shock = rng.standard_normal((self.count, 1))

        draws = np.empty((self.count, len(self.tasks), len(run)), np.float32)
        by_route = {}
        for index, task in enumerate(self.tasks):
            routes = [route for route in self.links if task.name in self.links[route]]
            cumulative = np.cumsum([weights[route] for route in routes])
            taken = np.searchsorted(cumulative / cumulative[-1], route_quantile)
            measured = self._measured(task)
            for number, route in enumerate(routes):
                link, position = self.links[route][task.name]
                distance_factor = np.exp(ROUTES[route].distance_error * distance_shock)
                heroes = Heroes(position, run, distance_factor, shocks[index])
                z = posteriors[route].z[list(self.links[route]).index(task.name)]
                scores = np.where(np.isnan(measured), link.predict(z, heroes, rng), measured)
                draws[taken == number, index] = scores[taken == number]
                by_route[route, task.name] = np.quantile(scores[:SUMMARY_DRAWS], LEVELS, axis=0)
        return Prediction(draws, by_route)

    def _measured(self, task: Task) -> np.ndarray:
        """The score at each of the hero's checkpoints where it is known already, and else NaN."""
        places = self.hero.checkpoints[["run", "tokens"]].astype({"run": object})
        known = self.live[self.live["metric"] == task.name].astype({"run": object})
        return places.merge(known, how="left", on=["run", "tokens"])["value"].to_numpy(float)

    @cached_property
    def _kept_scores(self) -> pd.DataFrame:
        """Without the rungs that the loss's fit left out, as copies or as contradicted."""
        left_out = self.fit.main.model.data.runs_left_out(self.fit.ladder)
        return self.scores[~self.scores["run"].isin(left_out)]

    @cached_property
    def rows(self) -> dict[str, pd.DataFrame]:
        """Each task's scores that are fitted, with the ladder's `loss` there."""
        ladder = self.fit.ladder
        rows = {}
        for task in self.tasks:
            own = self._kept_scores[self._kept_scores["metric"] == task.name]
            own = own.assign(loss=loss_at(ladder.checkpoints, own))
            rows[task.name] = thinned(own.dropna(subset="loss"), ladder)
            if rows[task.name]["run"].nunique() < FEWEST_RUNS:
                raise InputError(
                    f"{task.name!r} is scored on fewer than {FEWEST_RUNS} of the rungs that the "
                    "loss's fit kept. Score more runs, or leave it out.",
                    "too_few_runs",
                )
        return rows

    @cached_property
    def _points(self) -> dict[str, Points]:
        return {
            name: self.fit.main.points(with_checkpoints(self.fit.ladder, rows))
            for name, rows in self.rows.items()
        }

    @cached_property
    def _live_rows(self) -> pd.DataFrame:
        """The hero's scores and losses that are used, each with its `column` in `_everywhere`."""
        metrics = [*(task.name for task in self.tasks), self.fit.metric]
        rows = pd.concat([thinned(self.live[self.live["metric"] == m], self.hero) for m in metrics])
        place = rows.groupby(["run", "tokens"], sort=False, dropna=False).ngroup()
        return rows.assign(column=len(self.hero.checkpoints) + place)

    @cached_property
    def _everywhere(self) -> RunSet:
        """The hero's planned checkpoints, followed by those of `_live_rows`."""
        reached = self._live_rows.drop_duplicates("column")[["run", "tokens"]]
        return with_checkpoints(self.hero, pd.concat([self.hero.checkpoints, reached]))

    @cached_property
    def losses(self) -> HeroLosses:
        """At the hero's planned checkpoints, followed by those that it has reached."""
        own_losses = [task.loss for task in self.tasks if task.loss and "task_loss" in self.routes]
        is_live = np.arange(len(self._everywhere.checkpoints)) >= len(self.hero.checkpoints)
        return hero_losses(
            self.fit,
            own_losses,
            self._kept_scores,
            self._everywhere,
            self.live,
            is_live,
            self.count,
        )

    @cached_property
    def _direct_law(self) -> direct.DirectLaw:
        return direct.fit_direct_law(
            [(self._points[name], rows["value"].to_numpy()) for name, rows in self.rows.items()]
        )

    @cached_property
    def _hero_points(self) -> Points:
        return self.fit.main.points(self._everywhere)

    def _raw_positions(self, route: str, task: Task) -> tuple[np.ndarray, np.ndarray] | None:
        """In the route's own unit: the rungs' `(rows,)`, and the hero's `(draws, _everywhere)`."""
        rows = self.rows[task.name]
        if route == "direct":
            hero = self._direct_law.position(self._hero_points)
            return self._direct_law.position(self._points[task.name]), hero[None]
        if route == "loss":
            return -np.log(rows["loss"].to_numpy()), -self.losses.log_losses[self.fit.metric]
        if task.loss not in self.losses.log_losses:
            return None
        own_loss = loss_at(self.losses.fitted[task.loss], rows)
        return -np.log(own_loss), -self.losses.log_losses[task.loss]

    def _link(self, route: str, task: Task) -> Placed | None:
        raw_positions = self._raw_positions(route, task)
        if raw_positions is None:
            return None
        rungs, hero = raw_positions
        is_placed = np.isfinite(rungs)
        rows = self.rows[task.name][is_placed]
        if rows["run"].nunique() < FEWEST_RUNS:
            return None
        rungs = rungs[is_placed]

        # Measure positions from the best checkpoint, in e-folds of compute.
        points = self._points[task.name]
        log_compute = (points.log_size + points.log_area)[is_placed]
        is_last = ~rows["run"].duplicated(keep="last").to_numpy()
        slope = _slope(log_compute[is_last], rungs[is_last], ROUTES[route].usual_slope)
        hero = (hero - rungs.max()) / slope
        rungs = (rungs - rungs.max()) / slope

        # The hero's scores so far join the rungs' as further runs.
        live = self._live_rows[self._live_rows["metric"] == task.name]
        rung_names = self.fit.ladder.plans.index
        live_run = len(rung_names) + self.hero.plans.index.get_indexer(live["run"])
        run = np.r_[rung_names.get_indexer(rows["run"]), live_run]
        position = np.r_[rungs, hero[0, live["column"].to_numpy(int)]]
        accuracy = np.r_[rows["value"], live["value"]]
        order = np.argsort(position, kind="stable")
        link = Link(task, ROUTES[route].shape, position[order], accuracy[order], run[order])

        planned = len(self.hero.checkpoints)
        return Placed(link, np.broadcast_to(hero[:, :planned], (self.count, planned)))

    def _task_correlation(self, posterior: LinkPosterior) -> np.ndarray:
        """Of the tasks' noise, `(tasks, tasks)`: that of their residuals, shrunk to the usual."""
        by_task = {}
        for (name, (link, _)), z in zip(self.links["loss"].items(), posterior.z, strict=True):
            checkpoints = [link.run, link.position.round(9)]
            residuals = pd.Series(link.noise_residuals(z[:RESIDUAL_DRAWS]), checkpoints)
            by_task[name] = residuals[~residuals.index.duplicated()]
        # A checkpoint that lacks a task says nothing of it.
        table = pd.DataFrame(by_task).fillna(0.0).to_numpy()
        scaled = table / np.sqrt((table**2).mean(axis=0) + 1e-12)
        usual = USUAL_CORRELATION + (1 - USUAL_CORRELATION) * np.eye(len(by_task))
        covariance = scaled.T @ scaled + CORRELATION_ROWS * usual
        sd = np.sqrt(np.diag(covariance))
        return covariance / np.outer(sd, sd)


def _slope(log_compute: np.ndarray, position: np.ndarray, usual: float) -> float:
    """Of position on log compute, mostly among the largest rungs, and shrunk towards the usual."""
    weights = np.exp((log_compute - log_compute.max()) / SLOPE_EFOLDS)
    centred = log_compute - np.average(log_compute, weights=weights)
    covariance = (weights * centred) @ position + SLOPE_PRIOR * usual
    variance = weights @ centred**2 + SLOPE_PRIOR
    return max(float(covariance / variance), usual / 10)
