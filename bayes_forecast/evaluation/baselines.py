"""The least-squares fits in common use, as baselines for a backtest.

Both minimise a Huber loss on log residuals, and get their intervals from a bootstrap over whole runs.
"""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
from scipy.optimize import OptimizeResult, least_squares

from bayes_forecast.errors import InputError
from bayes_forecast.evaluation.scores import EARLIEST_SCORED
from bayes_forecast.intervals import summarise
from bayes_forecast.runs.runset import RunSet

RESAMPLES = 60
SHARES = np.linspace(0.05, 1, 20)
ON_ONE_LINE = 0.01  # the variance in log size and length, across that line
Method = Callable[[pd.DataFrame, pd.DataFrame, np.random.Generator], np.ndarray]


def baseline_bands(
    name: str, ladder: RunSet, hero: RunSet, seed: int, intervals: Iterable[float] = ()
) -> pd.DataFrame:
    """The point fit as `median` at each of the hero's checkpoints, and the intervals, widened to hold it."""
    tables = [_rows(runs) for runs in (ladder, hero)]
    if any(table[["params", "tokens"]].isna().any(axis=None) for table in tables):
        tables = [table.drop(columns="params") for table in tables]
    point, *resampled = np.exp(BASELINES[name](tables[0], tables[1], np.random.default_rng(seed)))
    bands = summarise(np.array(resampled), intervals) | {"median": point}
    return pd.DataFrame(
        {
            key: (np.minimum if key.startswith("lower") else np.maximum)(at, point)
            for key, at in bands.items()
        }
    )


def shifted(bands: pd.DataFrame, runs: pd.Series, seen_loss: np.ndarray) -> pd.DataFrame:
    """How a baseline follows a live run: by the mean of its last five log residuals."""
    residual = np.log(seen_loss / bands["median"])
    shift = residual.groupby(runs.to_numpy()).transform(lambda own: own.dropna().tail(5).mean())
    return bands.mul(np.exp(shift.fillna(0.0)), axis=0)


def _rows(runs: RunSet) -> pd.DataFrame:
    plans = (
        runs.plans[["params", "total_tokens"]]
        .assign(total_flops=runs.flops)
        .iloc[runs.run_index]
        .reset_index()
    )
    tokens = runs.checkpoints["tokens"].fillna(plans["total_tokens"])
    return plans.assign(tokens=tokens, progress=runs.progress, loss=runs.checkpoints["loss"])


def _pooled(ladder: pd.DataFrame, hero: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """One E + A/N^a + B/D^b over all checkpoints past the first tenth of their run."""
    axes = ["params", "tokens"] if "params" in ladder else ["total_flops"]
    late = ladder[ladder["progress"] >= EARLIEST_SCORED]
    if late.empty:
        raise InputError("No rung is past the first tenth of its run.", "too_few_rungs")
    return _extrapolate(late, hero, axes, rng)


def _per_progress(ladder: pd.DataFrame, hero: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """A fit at every 5% of training: in compute where the rungs lie on one line, else in size and length."""
    axes = ["total_flops"]
    if "params" in ladder:
        design = np.log(ladder[["params", "total_tokens"]].drop_duplicates().to_numpy())
        if len(design) > 2 and np.linalg.eigvalsh(np.cov(design.T))[0] > ON_ONE_LINE:
            axes = ["params", "total_tokens"]
    plans, rungs = (
        hero.drop_duplicates("run"),
        [run for _, run in ladder.sort_values("progress").groupby("run")],
    )
    fits = {}
    for share in SHARES:
        there = [
            run.iloc[0].to_dict() | {"loss": np.interp(share, run["progress"], run["loss"])}
            for run in rungs
            if run["progress"].iloc[0] <= share + 0.01 and run["progress"].iloc[-1] >= share - 0.07
        ]
        if len(there) >= 3:
            fits[share] = _extrapolate(pd.DataFrame(there), plans, axes, rng)
    if not fits:
        raise InputError(
            "A fit at each share of training needs three rungs there.", "too_few_rungs"
        )
    weights = np.array(
        [np.interp(hero["progress"], list(fits), unit) for unit in np.eye(len(fits))]
    )
    at_shares = np.array(list(fits.values()))[:, :, pd.Index(plans["run"]).get_indexer(hero["run"])]
    return np.einsum("sc,sdc->dc", weights, at_shares)


def _extrapolate(
    known: pd.DataFrame, wanted: pd.DataFrame, axes: list[str], rng: np.random.Generator
) -> np.ndarray:
    """Log loss at the `wanted` rows: the point fit first, then a row for each resample."""
    loss, centre = known["loss"].to_numpy(), np.log(known[axes].to_numpy()).mean(axis=0)
    x, target = (np.log(table[axes].to_numpy()) - centre for table in (known, wanted))
    starts = [
        np.array([floor, *[np.log((loss.mean() - floor) / len(axes)), exponent] * len(axes)])
        for floor in (0.3 * loss.min(), 0.7 * loss.min())
        for exponent in (0.1, 0.35)
    ]
    best = min(
        (_solve(x, np.log(loss), start) for start in starts), key=lambda solution: solution.cost
    ).x
    runs, solutions = list(known.groupby("run").indices.values()), [best]
    for _ in range(RESAMPLES):
        rows = np.concatenate([runs[index] for index in rng.integers(len(runs), size=len(runs))])
        solutions.append(_solve(x[rows], np.log(loss[rows]), best).x)
    return np.array([_log_law(theta, target) for theta in solutions])


def _terms(theta: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`theta` is the floor, then a log amplitude and an exponent for each column of `x`."""
    return np.exp(theta[1::2] - theta[2::2] * x)


def _log_law(theta: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.log(theta[0] + _terms(theta, x).sum(axis=1))


def _solve(x: np.ndarray, log_loss: np.ndarray, start: np.ndarray) -> OptimizeResult:
    def jacobian(theta: np.ndarray) -> np.ndarray:
        terms, slopes = _terms(theta, x), np.ones((len(x), len(theta)))
        slopes[:, 1::2], slopes[:, 2::2] = terms, -terms * x
        return slopes / (theta[0] + terms.sum(axis=1))[:, None]

    bounds = [0.0] + [-10.0, 0.0] * x.shape[1], [np.inf] + [5.0, 2.0] * x.shape[1]
    return least_squares(
        lambda theta: _log_law(theta, x) - log_loss,
        np.clip(start, *bounds),
        jacobian,
        bounds,
        loss="huber",
        f_scale=1e-3,
        max_nfev=300,
    )


BASELINES: dict[str, Method] = {
    "least squares, pooled": _pooled,
    "least squares, per progress": _per_progress,
}
