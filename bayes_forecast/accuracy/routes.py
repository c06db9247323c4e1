"""The routes from a hero's plan to its scores, and their mixture.

`loss` goes through the ladder's loss, `task_loss` through a task's own, and `direct` through size and tokens alone.
Each gives every checkpoint a position, on which `link` does the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from scipy.special import expit

from bayes_forecast.accuracy.link import Link, Shape, shock_count
from bayes_forecast.accuracy.sampling import FEWEST_EFFECTIVE, LinkPosterior, sample_links
from bayes_forecast.accuracy.scores import FEWEST_RUNS, loss_at, thinned, with_checkpoints
from bayes_forecast.accuracy.tasks import Task
from bayes_forecast.fitting import Fit, laplace_fit
from bayes_forecast.model.features import Points
from bayes_forecast.prediction import sample_heroes
from bayes_forecast.runs.runset import RunSet

ROUTES = ("loss", "task_loss", "direct")
# A route's distance beyond the ladder is off by this much, in logs, for all tasks at once. No rung can show it.
SURPRISE = {"loss": 0.15, "task_loss": 0.15, "direct": 0.22}
USUAL_SLOPE = {"loss": 0.05, "task_loss": 0.05, "direct": 0.125}  # of a raw position on log compute
LOSS_CORRELATION = 0.7  # between the errors of two losses' forecasts
USUAL_CORRELATION, CORRELATION_ROWS = (
    0.15,
    20,
)  # of two tasks' noise, and the checkpoints that this prior is worth
EMERGENCE_RATE, EMERGENCE_SPAN = (
    0.1,
    2.5,
)  # a task at chance takes off at this rate, and then rises over these e-folds
# The direct law's share of size, the logs of its two exponents, and the cost of a high learning rate.
DIRECT_CENTRE, DIRECT_SD = (
    np.array([0.0, np.log(0.25), np.log(0.25), 0.1]),
    np.array([1.0, 0.3, 0.3, 0.15]),
)
HELD_OUT = (
    4.0  # rungs within this factor of the largest one's compute, but no more than half of them
)
FEWEST_LEFT = 3
HELD_OUT_DRAWS, HELD_OUT_EFFECTIVE = 500, 200
LEVELS = np.array([[0.05], [0.5], [0.95]])


@dataclass(frozen=True, eq=False)
class Prediction:
    draws: np.ndarray  # by draw, task and checkpoint
    by_route: dict[
        tuple[str, str], np.ndarray
    ]  # the 5%, 50% and 95% quantiles by checkpoint, for each route and task
    at_chance: list[str]
    effective: float  # the smallest effective sample size


@dataclass(frozen=True, eq=False)
class Chain:
    """A ladder with its scores, set against a hero with the scores that it has so far.

    `scores` and `live` have `metric`, `run`, `tokens` and `value`, and hold losses beside accuracies.
    """

    fit: Fit
    tasks: tuple[Task, ...]
    scores: pd.DataFrame
    hero: RunSet
    live: pd.DataFrame
    count: int  # of draws
    routes: tuple[str, ...] = ROUTES

    @cached_property
    def links(self) -> dict[str, dict[str, tuple[Link, float, float]]]:
        """By route and task: the link, and the origin and unit that turn a raw position into the link's."""
        found = {
            route: {task.name: made for task in self.tasks if (made := self._link(route, task))}
            for route in self.routes
        }
        return {route: links for route, links in found.items() if links}

    def sample(self, enough: int = 2 * FEWEST_EFFECTIVE) -> dict[str, LinkPosterior]:
        rng = np.random.default_rng([self.fit.seed, 1])
        return {
            route: sample_links([link for link, *_ in links.values()], self.count, rng, enough)
            for route, links in self.links.items()
        }

    def predict(
        self, posteriors: Mapping[str, LinkPosterior], weights: Mapping[str, float]
    ) -> Prediction:
        """Each draw takes one route, the same for all tasks that have it."""
        rng, names = np.random.default_rng([self.fit.seed, 2]), [task.name for task in self.tasks]
        run = len(self.fit.ladder.plans) + self.hero.run_index
        mixing = np.linalg.cholesky(self._correlation(posteriors["loss"])).astype(np.float32)
        shocks = np.tensordot(
            mixing, rng.standard_normal((len(names), self.count, shock_count(run)), np.float32), 1
        )
        turn, surprise = rng.random(self.count), rng.standard_normal((self.count, 1))
        draws, by_route, at_chance = (
            np.empty((self.count, len(names), len(run)), np.float32),
            {},
            [],
        )
        for index, task in enumerate(self.tasks):
            routes = [route for route, links in self.links.items() if task.name in links]
            shares = np.cumsum([weights[route] for route in routes])
            taken = np.searchsorted(shares / shares[-1], turn)
            onset = np.full((self.count, 1), np.inf)
            if _is_at_chance(self.links["loss"][task.name][0]):
                at_chance.append(task.name)
                onset = rng.exponential(1 / EMERGENCE_RATE, onset.shape)
            for number, route in enumerate(routes):
                link, origin, unit = self.links[route][task.name]
                position = (self._ahead(route, task)[:, : len(run)] - origin) / unit
                beyond = np.maximum(position - link.position[-1], 0)
                position += beyond * np.expm1(SURPRISE[route] * surprise)
                z = posteriors[route].z[list(self.links[route]).index(task.name)]
                score = link.predict(z, position, run, shocks[index], rng)
                score -= (0.9 - np.minimum(score, 0.9)) * np.expm1(
                    -np.maximum(beyond - onset, 0) / EMERGENCE_SPAN
                )
                score = _bounded(score, link)
                draws[taken == number, index] = score[taken == number]
                by_route[route, task.name] = np.quantile(score[:1000], [0.05, 0.5, 0.95], axis=0)
        effective = min(posterior.effective.min() for posterior in posteriors.values())
        return Prediction(draws, by_route, at_chance, float(effective))

    @cached_property
    def rows(self) -> dict[str, pd.DataFrame]:
        """Each task's checkpoints that are fitted, with the ladder's `loss` there."""
        ladder, rows = self.fit.ladder, {}
        for task in self.tasks:
            own = self.scores[self.scores["metric"] == task.name]
            own = own.assign(loss=loss_at(ladder.checkpoints, own))
            rows[task.name] = thinned(own.dropna(subset="loss"), ladder)
        return rows

    @cached_property
    def _points(self) -> dict[str, Points]:
        return {name: self._place(self.fit.ladder, rows) for name, rows in self.rows.items()}

    def _place(self, runs: RunSet, rows: pd.DataFrame) -> Points:
        return self.fit.main.points(with_checkpoints(runs, rows))

    @cached_property
    def _live_rows(self) -> dict[str, pd.DataFrame]:
        """The hero's scores that are fitted, each with its `column` among the checkpoints of `_everywhere`."""
        rows = pd.concat(
            thinned(self.live[self.live["metric"] == task.name], self.hero) for task in self.tasks
        )
        column = rows.groupby(["run", "tokens"], sort=False, dropna=False).ngroup()
        rows = rows.assign(column=len(self.hero.checkpoints) + column)
        return {task.name: rows[rows["metric"] == task.name] for task in self.tasks}

    @cached_property
    def _everywhere(self) -> RunSet:
        """The hero's checkpoints, followed by those at which it has been scored."""
        seen = pd.concat(self._live_rows.values()).drop_duplicates("column").sort_values("column")
        return with_checkpoints(
            self.hero, pd.concat([self.hero.checkpoints, seen[["run", "tokens"]]])
        )

    def _logged(self, table: pd.DataFrame, metric: str | None) -> pd.DataFrame:
        return table[table["metric"] == metric].rename(columns={"value": "loss"})

    @cached_property
    def _forecast_losses(self) -> dict[str, np.ndarray]:
        """Joint draws of the hero's log losses from the ladder alone, by metric."""
        rng, ladder = np.random.default_rng([self.fit.seed, 3]), self.fit.ladder
        main = rng.permutation(np.log(sample_heroes(self.fit, self._everywhere, self.count)[1]))
        drawn = {self.fit.metric: main}
        standing = np.sort(rng.standard_normal(self.count))[
            np.argsort(np.argsort(main.mean(axis=1)))
        ]
        for metric in dict.fromkeys(
            task.loss for task in self.tasks if task.loss and "task_loss" in self.routes
        ):
            logged = self._logged(self.scores, metric)
            if logged["run"].nunique() >= FEWEST_RUNS and metric not in drawn:
                own = replace(
                    with_checkpoints(ladder, logged).select(logged["run"].unique()), metric=metric
                )
                variant = self.fit.main.model.variant.model_copy(update={"floor": None})
                draws = np.log(
                    sample_heroes(
                        laplace_fit(variant, own, self.fit.seed), self._everywhere, self.count
                    )[1]
                )
                # The fits are separate, so their draws are paired by rank, through a Gaussian copula.
                paired = standing + np.sqrt(LOSS_CORRELATION**-2 - 1) * rng.standard_normal(
                    self.count
                )
                drawn[metric] = draws[
                    np.argsort(draws.mean(axis=1))[np.argsort(np.argsort(paired))]
                ]
        return drawn

    @cached_property
    def _log_losses(self) -> dict[str, np.ndarray]:
        return {
            metric: self._given_live(metric, draws)
            for metric, draws in self._forecast_losses.items()
        }

    def _live_losses(self, metric: str) -> np.ndarray:
        """The logs of what the hero logged where it was scored."""
        return np.log(
            loss_at(
                self._logged(self.live, metric),
                self._everywhere.checkpoints[len(self.hero.checkpoints) :],
            )
        )

    @property
    def live_sigmas(self) -> float:
        """How far the hero's logged loss is from the ladder's forecast of it, at the most."""
        draws = self._forecast_losses[self.fit.metric][:, len(self.hero.checkpoints) :]
        return float(
            np.nanmax(
                np.r_[0, np.abs(self._live_losses(self.fit.metric) - draws.mean(0)) / draws.std(0)]
            )
        )

    def _given_live(self, metric: str, draws: np.ndarray) -> np.ndarray:
        """Gaussian conditioning on the loss where the hero was scored. Where none was logged, the forecast stands."""
        first = len(self.hero.checkpoints)
        if draws.shape[1] == first:
            return draws
        seen = self._live_losses(metric)
        for columns in (np.flatnonzero(np.isfinite(seen)), np.flatnonzero(np.isnan(seen))):
            given, centred = draws[:, first + columns], draws - draws.mean(axis=0)
            target = np.where(np.isnan(seen[columns]), given.mean(axis=0), seen[columns])
            draws = (
                draws + (target - given) @ np.linalg.lstsq(centred[:, first + columns], centred)[0]
            )
        return draws

    @cached_property
    def _direct_law(self) -> np.ndarray:
        """The one mix of size and tokens along which all the tasks' scores line up best, by least squares."""

        def misfit(name: str, law: np.ndarray) -> np.ndarray:
            points, rows = self._points[name], self.rows[name]
            compute = points.log_size + points.log_area
            weight = np.exp((compute - compute.max()) / 6)
            terms = (
                np.vander(_direct(law, points), np.clip(rows["run"].nunique() - 1, 2, 4))
                * weight[:, None]
            )
            scores = rows["value"].to_numpy() * weight
            return scores - terms @ np.linalg.lstsq(terms, scores)[0]

        # Checkpoints of one run, and tasks of one checkpoint, partly repeat each other.
        scales = {
            name: np.hypot(misfit(name, DIRECT_CENTRE).std(), 0.003)
            * np.sqrt(len(rows) / rows["run"].nunique() * np.sqrt(len(self.rows)))
            for name, rows in self.rows.items()
        }

        def residuals(law: np.ndarray) -> np.ndarray:
            prior = (law - DIRECT_CENTRE) / DIRECT_SD
            return np.concatenate(
                [prior, *(misfit(name, law) / scale for name, scale in scales.items())]
            )

        return least_squares(residuals, DIRECT_CENTRE, ftol=1e-4).x

    @cached_property
    def _direct_ahead(self) -> np.ndarray:
        position = _direct(self._direct_law, self.fit.main.points(self._everywhere))
        return np.broadcast_to(position, (self.count, len(position)))

    def _ahead(self, route: str, task: Task) -> np.ndarray:
        """The hero's raw positions, by draw and checkpoint of `_everywhere`."""
        if route == "direct":
            return self._direct_ahead
        return -self._log_losses[self.fit.metric if route == "loss" else str(task.loss)]

    def _link(self, route: str, task: Task) -> tuple[Link, float, float] | None:
        rows, points, live = (
            self.rows[task.name],
            self._points[task.name],
            self._live_rows[task.name],
        )
        if route == "direct":
            raw = _direct(self._direct_law, points)
        elif route == "loss":
            raw = -np.log(rows["loss"].to_numpy())
        elif task.loss in self._log_losses.keys() - {self.fit.metric}:
            raw = -np.log(loss_at(self._logged(self.scores, task.loss), rows))
        else:
            return None
        known = np.isfinite(raw)
        if rows["run"][known].nunique() < FEWEST_RUNS:
            return None
        raw, rows, compute = raw[known], rows[known], (points.log_size + points.log_area)[known]
        last = ~rows["run"].duplicated(keep="last").to_numpy()
        origin, unit = float(raw.max()), _slope(compute[last], raw[last], USUAL_SLOPE[route])
        raw = np.r_[raw, self._ahead(route, task)[0, live["column"].to_numpy(int)]]
        rungs = self.fit.ladder.plans.index
        run = np.r_[
            rungs.get_indexer(rows["run"]),
            len(rungs) + self.hero.plans.index.get_indexer(live["run"]),
        ]
        order, accuracy = np.argsort(raw, kind="stable"), np.r_[rows["value"], live["value"]]
        shape: Shape = "gompertz" if route == "direct" else "logistic"
        return (
            Link(task, shape, (raw[order] - origin) / unit, accuracy[order], run[order]),
            origin,
            unit,
        )

    def _correlation(self, posterior: LinkPosterior) -> np.ndarray:
        """Of the tasks' noise, from what the curves leave of the scores, shrunk towards the usual."""
        left = {}
        for (name, (link, *_)), z in zip(self.links["loss"].items(), posterior.z, strict=True):
            residuals = pd.Series(link.noise_residuals(z[:200]), [link.run, link.position.round(9)])
            left[name] = residuals[~residuals.index.duplicated()]
        table = pd.DataFrame(left).fillna(0.0)  # a checkpoint that lacks a task says nothing of it
        scaled = (table / np.sqrt((table**2).mean() + 1e-12)).to_numpy()
        usual = USUAL_CORRELATION + (1 - USUAL_CORRELATION) * np.eye(len(left))
        covariance = scaled.T @ scaled + CORRELATION_ROWS * usual
        return covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))


def _direct(law: np.ndarray, points: Points) -> np.ndarray:
    """Minus the log of A/N^a + B/D^b, so that a Gompertz link makes the law of Krajewski et al."""
    size_term = expit(law[0]) * np.exp(-np.exp(law[1]) * points.log_size)
    token_term = expit(-law[0]) * np.exp(-np.exp(law[2]) * points.log_area)
    return -np.log(size_term + token_term) - law[3] * points.recent_lr


def _slope(compute: np.ndarray, raw: np.ndarray, usual: float) -> float:
    """Of the position on log compute, mostly among the largest rungs; the usual one if their compute is alike."""
    weight = np.exp((compute - compute.max()) / 4)
    centred = compute - np.average(compute, weights=weight)
    return max(
        float((weight * centred) @ raw + 0.05 * usual) / float(weight @ centred**2 + 0.05),
        usual / 10,
    )


def _bounded(score: np.ndarray, link: Link) -> np.ndarray:
    """Within 0 to 1. Full marks are approached smoothly, as the last few questions are the hardest, or mislabelled."""
    knee = min(max(link.accuracy.max(), 0.9), 0.999)
    return np.where(
        score > knee, knee + (1 - knee) * np.tanh((score - knee) / (1 - knee)), np.maximum(score, 0)
    )


def _is_at_chance(link: Link) -> bool:
    """Whether even the best checkpoints do no better than a lucky guesser."""
    above = link.accuracy[-3:] - link.task.chance
    return bool(above.mean() <= link.task.margin and above[-1] <= 2 * link.task.margin)


@dataclass(frozen=True)
class RungBacktest:
    weights: dict[str, float]  # by route, not normalised
    runs: list[str]
    error: float  # of the median, by an even mixture
    inside: float  # the share of scores within its 90% interval


def backtest_rungs(chain: Chain) -> RungBacktest | None:
    """None if too few rungs would be left. A route's weight is one over the square of its pinball loss."""
    ladder, rows = chain.fit.ladder, pd.concat(chain.rows.values())
    flops = ladder.flops[rows["run"].unique()]
    large = flops[flops > flops.max() / HELD_OUT].nlargest(
        max(min(len(flops) // 2, len(flops) - FEWEST_LEFT), 0)
    )
    held = rows[rows["run"].isin(large.index)]
    unseen = ladder.flops.index[ladder.flops.index.isin(large.index) | (ladder.flops > large.min())]
    left = rows[~rows["run"].isin(unseen)].groupby("metric")["run"].nunique()
    tasks = tuple(
        t
        for t in chain.tasks
        if left.get(t.name, 0) >= FEWEST_RUNS and t.name in set(held["metric"])
    )
    if not tasks:
        return None
    held = held.assign(column=held.groupby(["run", "tokens"], sort=False, dropna=False).ngroup())
    smaller = replace(
        chain,
        fit=laplace_fit(chain.fit.main.model.variant, ladder.without(unseen), chain.fit.seed),
        tasks=tasks,
        scores=chain.scores[~chain.scores["run"].isin(unseen)],
        hero=with_checkpoints(
            ladder.select(large.index), held.drop_duplicates("column")[["run", "tokens"]]
        ),
        live=chain.live[:0],
        count=HELD_OUT_DRAWS,
    )
    predicted = smaller.predict(
        smaller.sample(HELD_OUT_EFFECTIVE), dict.fromkeys(chain.routes, 1.0)
    )
    losses, misses, inside = {}, [], []
    for index, task in enumerate(tasks):
        own = held[held["metric"] == task.name]
        truth, columns = own["value"].to_numpy(), own["column"].to_numpy()
        low, median, high = np.quantile(predicted.draws[:, index, columns], LEVELS[:, 0], axis=0)
        misses.append(np.abs(truth - median).mean())
        inside.append(((low <= truth) & (truth <= high)).mean())
        for route in chain.routes:
            if (quantiles := predicted.by_route.get((route, task.name))) is not None:
                miss = truth - quantiles[:, columns]
                losses[route, task.name] = (miss * (LEVELS - (miss < 0))).mean() + 1e-4
    weights = dict.fromkeys(chain.routes, 1.0)
    for route, own in pd.Series(losses).groupby(
        level=0
    ):  # each against `loss`, on the tasks that it has
        weights[str(route)] = (
            float(sum(losses["loss", name] for _, name in own.index) / own.sum()) ** 2
        )
    return RungBacktest(weights, list(large.index), float(np.mean(misses)), float(np.mean(inside)))
