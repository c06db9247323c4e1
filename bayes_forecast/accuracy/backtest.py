"""Backtests within a ladder: its largest rungs are forecast from the others, which weighs the routes."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayes_forecast.accuracy.routes import Chain
from bayes_forecast.accuracy.scores import FEWEST_RUNS, with_checkpoints
from bayes_forecast.fitting import laplace_fit

HELD_OUT = 4.0  # rungs within this factor of the largest one's compute, but no more than half of them
FEWEST_LEFT = 3
DRAWS, EFFECTIVE = 500, 200
LEVELS = np.array([[0.05], [0.5], [0.95]])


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
    large = flops[flops > flops.max() / HELD_OUT].nlargest(max(min(len(flops) // 2, len(flops) - FEWEST_LEFT), 0))
    held = rows[rows["run"].isin(large.index)]
    unseen = ladder.flops.index[ladder.flops.index.isin(large.index) | (ladder.flops > large.min())]
    left = rows[~rows["run"].isin(unseen)].groupby("metric")["run"].nunique()
    tasks = tuple(t for t in chain.tasks if left.get(t.name, 0) >= FEWEST_RUNS and t.name in set(held["metric"]))
    if not tasks:
        return None
    held = held.assign(column=held.groupby(["run", "tokens"], sort=False, dropna=False).ngroup())
    smaller = replace(
        chain,
        fit=laplace_fit(chain.fit.members[0].model.variant, ladder.without(unseen), chain.fit.seed),
        tasks=tasks,
        scores=chain.scores[~chain.scores["run"].isin(unseen)],
        hero=with_checkpoints(ladder.select(large.index), held.drop_duplicates("column")[["run", "tokens"]]),
        live=chain.live[:0],
        count=DRAWS,
    )
    predicted = smaller.predict(smaller.sample(EFFECTIVE), dict.fromkeys(chain.routes, 1.0))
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
    for route, own in pd.Series(losses).groupby(level=0):  # each against `loss`, on the tasks that it has
        weights[str(route)] = float(sum(losses["loss", name] for _, name in own.index) / own.sum()) ** 2
    return RungBacktest(weights, list(large.index), float(np.mean(misses)), float(np.mean(inside)))
