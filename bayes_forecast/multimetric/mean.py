"""The mean of several metrics' forecasts, which allows for the correlation of their errors."""

from collections.abc import Mapping
from statistics import NormalDist

import numpy as np
import pandas as pd

from bayes_forecast.fitting import Fit, MetricsFit
from bayes_forecast.intervals import interval_levels, summarise

MEAN = "mean"
USUAL_CORRELATION = 0.7  # a judgement: metrics share a recipe, a law and its priors
USUAL_WEIGHT = 8  # in rungs; a judgement: a correlation from fewer is mostly chance
COPULA_DRAWS = 4000  # as many as a forecast has
RESIDUAL_DRAWS = 200  # a judgement: only their mean is used
ROWS_AT_ONCE = 1000  # a judgement, which holds the draws to 32 MB
TOKEN_DIGITS = 9  # a judgement: checkpoints that agree to this many digits are the same


def correlation(fit: MetricsFit) -> pd.DataFrame:
    """Between the metrics' errors, as `(metrics, metrics)`; for an issued forecast, the issued one.

    With U the rungs' residuals as `(rungs, metrics)`, in columns of length 1, it is
    w U'U + (1 - w) USUAL_CORRELATION, where w = rungs / (rungs + USUAL_WEIGHT).
    """
    names = list(fit.fits)
    if fit.correlation is not None:
        return fit.correlation.loc[names, names]
    matrix = np.full((len(names), len(names)), USUAL_CORRELATION)
    if all(one.has_model for one in fit.fits.values()):
        by_metric = {name: _late_residuals(one) for name, one in fit.fits.items()}
        residuals = pd.DataFrame(by_metric).fillna(0.0).to_numpy()
        unit = residuals / np.maximum(np.linalg.norm(residuals, axis=0), 1e-12)
        weight = len(residuals) / (len(residuals) + USUAL_WEIGHT)
        matrix = weight * unit.T @ unit + (1 - weight) * matrix
    np.fill_diagonal(matrix, 1.0)
    return pd.DataFrame(matrix, index=names, columns=names)


def _late_residuals(fit: Fit) -> pd.Series:
    """Each rung's distance from the law over its later half, where the hero's end is decided."""
    model = fit.main.model
    points = model.data.points
    residuals = model.residuals(fit.main.draws(RESIDUAL_DRAWS)).mean(axis=0)
    rows = pd.DataFrame({"run": points.run, "progress": points.progress, "residual": residuals})
    halfway = rows.groupby("run")["progress"].transform("median")
    by_rung = rows[rows["progress"] >= halfway].groupby("run")["residual"].mean()
    return by_rung - by_rung.mean()


def stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The tables one after another, under a `metric` column."""
    return pd.concat(tables, names=["metric"]).reset_index("metric").reset_index(drop=True)


def with_mean(
    tables: Mapping[str, pd.DataFrame], correlated: pd.DataFrame, seed: int
) -> pd.DataFrame:
    """The stacked tables, and then their mean at each checkpoint that all of them have.

    A Gaussian copula joins them: mean = sum_m Q_m(Phi(z_m)) / metrics, with z ~ N(0, correlated).
    The quantile function Q_m is linear in z between the table's columns, and beyond them.
    """
    shared = _at_shared_checkpoints(tables)
    first = next(iter(shared.values()))
    if first.empty:
        return stacked(tables)
    lower_ends = [name for name in first.columns if name.startswith("lower_")]
    intervals = [float(name.removeprefix("lower_")) for name in lower_ends]
    levels = pd.Series(interval_levels(intervals)).sort_values()

    knots = np.array([NormalDist().inv_cdf(level) for level in levels])
    scores = _normal_scores(correlated.loc[list(tables), list(tables)].to_numpy(), seed)
    weights = np.hstack([_interpolation(own, knots) for own in scores.T]) / len(tables)
    quantiles = np.vstack([table[levels.index].to_numpy().T for table in shared.values()])
    chunks = np.array_split(quantiles, len(first) // ROWS_AT_ONCE + 1, axis=1)
    summaries = [pd.DataFrame(summarise(weights @ chunk, intervals)) for chunk in chunks]

    places = first.drop(columns=first.filter(like="cooled_").columns)
    mean = places.assign(**pd.concat(summaries, ignore_index=True))
    return stacked({**tables, MEAN: mean})


def _at_shared_checkpoints(tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """The rows whose run and tokens every table has, in the order of the first."""
    keyed = {name: table.set_axis(_checkpoint_keys(table)) for name, table in tables.items()}
    shared = next(iter(keyed.values())).index
    for table in keyed.values():
        shared = shared[shared.isin(table.index)]
    return {name: table.loc[shared].reset_index(drop=True) for name, table in keyed.items()}


def _checkpoint_keys(table: pd.DataFrame) -> pd.MultiIndex:
    """By row: its run, its tokens, and how often these came before. An end may have no tokens."""
    keys = table.reindex(columns=["run", "tokens"])
    keys["run"] = keys["run"].astype(object).fillna("")
    keys["tokens"] = [f"{tokens:.{TOKEN_DIGITS}g}" for tokens in keys["tokens"]]
    keys["repeat"] = keys.groupby(["run", "tokens"]).cumcount()
    return pd.MultiIndex.from_frame(keys)


def _normal_scores(correlated: np.ndarray, seed: int) -> np.ndarray:
    """Correlated standard normals in antithetic pairs, as `(draws, metrics)`."""
    count = len(correlated)
    root = np.linalg.cholesky(correlated + 1e-10 * np.eye(count))
    half = np.random.default_rng(seed).standard_normal((COPULA_DRAWS // 2, count)) @ root.T
    return np.concatenate([half, -half])


def _interpolation(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Weights on a metric's quantiles that give its value at each score, as `(draws, knots)`."""
    below = np.clip(np.searchsorted(knots, scores) - 1, 0, len(knots) - 2)
    share = (scores - knots[below]) / (knots[below + 1] - knots[below])
    rows = np.arange(len(scores))
    weights = np.zeros((len(scores), len(knots)))
    weights[rows, below] = 1 - share
    weights[rows, below + 1] = share
    return weights
