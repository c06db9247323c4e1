"""Weigh the routes by how they forecast the largest rungs' scores from the smaller rungs."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayes_forecast.accuracy.routes import LEVELS, ScoreModel
from bayes_forecast.accuracy.scores import FEWEST_RUNS, with_checkpoints
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import laplace_fit

# All of these are judgements.
HELD_OUT = 4.0  # rungs within this factor of the largest one's compute, but at most half of them
FEWEST_LEFT = 3  # rungs to forecast from
DRAWS = 500
ENOUGH_EFFECTIVE = 200
LEAST_LOSS = 1e-4  # added to a pinball loss, so that no route gets all the weight by accident


@dataclass(frozen=True)
class RungBacktest:
    """How the held-out rungs were forecast. `error` and `inside` are those of an even mixture."""

    weights: dict[str, float]  # by route, not normalised
    runs: list[str]
    error: float  # of the median
    inside: float  # the share of scores within the 90% interval


def backtest_rungs(model: ScoreModel) -> RungBacktest | None:
    """A route's weight is one over the square of its pinball loss. None with too few rungs."""
    even = dict.fromkeys(model.routes, 1.0)
    try:
        smaller, held_out = _without_largest_rungs(model)
        prediction = smaller.predict(smaller.sample(ENOUGH_EFFECTIVE), even)
    except InputError:
        return None  # the smaller rungs alone do not make a ladder

    losses: dict[str, dict[str, float]] = {route: {} for route in smaller.links}
    errors = []
    inside = []
    for index, task in enumerate(smaller.tasks):
        own = held_out[held_out["metric"] == task.name]
        outcome = own["value"].to_numpy()
        columns = own["column"].to_numpy()
        low, median, high = np.quantile(prediction.draws[:, index, columns], LEVELS, axis=0)
        errors.append(np.abs(outcome - median).mean())
        inside.append(((low <= outcome) & (outcome <= high)).mean())
        for route, links in smaller.links.items():
            if task.name in links:
                miss = outcome - prediction.by_route[route, task.name][:, columns]
                pinball = np.maximum(LEVELS * miss.T, (LEVELS - 1) * miss.T)
                losses[route][task.name] = pinball.mean() + LEAST_LOSS

    # Each route is set against `loss`, which has every task, on the tasks that it has itself.
    weights = dict(even)
    for route, by_task in losses.items():
        reference = sum(losses["loss"][name] for name in by_task)
        weights[route] = float(reference / sum(by_task.values())) ** 2
    runs = list(smaller.hero.plans.index)
    return RungBacktest(weights, runs, float(np.mean(errors)), float(np.mean(inside)))


def _without_largest_rungs(model: ScoreModel) -> tuple[ScoreModel, pd.DataFrame]:
    """The model with its largest rungs as heroes, and their scores, each with its `column`."""
    ladder = model.fit.ladder
    rows = pd.concat(model.rows.values())
    flops = ladder.flops[rows["run"].unique()]
    most = min(len(flops) // 2, len(flops) - FEWEST_LEFT)
    largest = flops[flops > flops.max() / HELD_OUT].nlargest(max(most, 0))
    held_out = rows[rows["run"].isin(largest.index)]
    # A larger rung without scores is hidden too, since its loss would give the answer away.
    hidden = largest.index.union(ladder.flops.index[ladder.flops > largest.min()])

    runs_left = rows[~rows["run"].isin(hidden)].groupby("metric")["run"].nunique()
    testable = set(runs_left.index[runs_left >= FEWEST_RUNS]) & set(held_out["metric"])
    if not testable:
        raise InputError("No task is scored on enough of the smaller rungs.", "too_few_runs")
    fit = laplace_fit(model.fit.main.model.variant, ladder.without(hidden), model.fit.seed)

    column = held_out.groupby(["run", "tokens"], sort=False, dropna=False).ngroup()
    places = held_out[["run", "tokens"]][~column.duplicated().to_numpy()]
    smaller = replace(
        model,
        fit=fit,
        tasks=tuple(task for task in model.tasks if task.name in testable),
        scores=model.scores[~model.scores["run"].isin(hidden)],
        hero=with_checkpoints(ladder.select(largest.index), places),
        live=model.live[:0],
        count=DRAWS,
    )
    return smaller, held_out.assign(column=column)
