"""The mean over metrics. Their forecasts err together, so it is far less certain than independence would make it."""

from collections.abc import Mapping
from statistics import NormalDist

import numpy as np
import pandas as pd

from bayes_forecast.analysis.intervals import interval_levels, summarise
from bayes_forecast.errors import InputError
from bayes_forecast.posterior.fit import Fit
from bayes_forecast.posterior.predictive import gaussian_draws

MEAN = "mean"
# Metrics share a recipe, a law and its priors, so until rungs say otherwise their errors mostly agree.
USUAL_CORRELATION = 0.7
USUAL_WEIGHT = 8  # in rungs: a correlation from fewer than these is mostly chance
DRAWS, FEW_DRAWS, ROWS_AT_ONCE = 4000, 200, 1000


def correlation(fits: Mapping[str, Fit]) -> pd.DataFrame:
    """Between the metrics' errors: how their laws miss the same rungs, shrunk towards the usual."""
    misses = pd.DataFrame({name: _misses(fit) for name, fit in fits.items()}).fillna(0.0).to_numpy()
    unit = misses / np.maximum(np.linalg.norm(misses, axis=0), 1e-12)
    share = len(misses) / (len(misses) + USUAL_WEIGHT)
    shrunk = share * unit.T @ unit + (1 - share) * USUAL_CORRELATION
    np.fill_diagonal(shrunk, 1.0)
    return pd.DataFrame(shrunk, index=list(fits), columns=list(fits))


def with_mean(tables: Mapping[str, pd.DataFrame], correlated: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The tables one after another under a `metric` column, and then their mean, joined by a Gaussian copula."""
    first = next(iter(tables.values()))
    if any(len(table) != len(first) for table in tables.values()):
        raise InputError("The metrics have different checkpoints, so they have no mean. Give them the same ones.")
    intervals = [float(name.removeprefix("lower_")) for name in first if name.startswith("lower_")]
    levels = dict(sorted(interval_levels(intervals).items(), key=lambda item: item[1]))
    scores = gaussian_draws(
        correlated.loc[list(tables), list(tables)].to_numpy(), DRAWS // 2, np.random.default_rng(seed)
    )
    knots = np.array([NormalDist().inv_cdf(level) for level in levels.values()])
    shares = np.hstack([_interpolation(np.r_[column, -column], knots) for column in scores.T]) / len(tables)
    quantiles = np.vstack([table[list(levels)].to_numpy().T for table in tables.values()])
    parts = np.array_split(quantiles, len(first) // ROWS_AT_ONCE + 1, axis=1)
    columns = pd.concat([pd.DataFrame(summarise(shares @ part, intervals)) for part in parts], ignore_index=True)
    return stacked({**tables, MEAN: first.reset_index(drop=True).assign(**columns)})


def stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["metric"]).reset_index("metric").reset_index(drop=True)


def mean_remark(correlated: pd.DataFrame) -> str:
    count = len(correlated)
    usual = (correlated.to_numpy().sum() - count) / max(count * (count - 1), 1)
    return (
        f"The mean weighs {count} metrics equally. Their errors are taken to be correlated as the rungs' are, drawn "
        f"towards {USUAL_CORRELATION}: {usual:.2f} on average."
    )


def _misses(fit: Fit) -> pd.Series:
    """Each rung's distance from the law over the later half of its rows, where the hero's end is decided."""
    member = fit.members[0]
    points, residuals = member.problem.evidence.points, member.problem.residuals(member.draws(FEW_DRAWS))
    rows = pd.DataFrame({"run": points.run, "progress": points.progress, "miss": residuals.mean(axis=0)})
    late = rows[rows["progress"] >= rows.groupby("run")["progress"].transform("median")]
    misses = late.groupby("run")["miss"].mean()
    return misses - misses.mean()


def _interpolation(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Weights on a metric's quantiles that give its value at each normal score, carried straight on at the ends."""
    below = np.clip(np.searchsorted(knots, scores) - 1, 0, len(knots) - 2)
    share = (scores - knots[below]) / (knots[below + 1] - knots[below])
    weights = np.zeros((len(scores), len(knots)))
    weights[np.arange(len(scores)), below], weights[np.arange(len(scores)), below + 1] = 1 - share, share
    return weights
