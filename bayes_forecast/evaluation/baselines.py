"""The least-squares fits in common use, as baselines for a backtest.

Both fit `E + sum_k exp(a_k - b_k x_k)`, where each `x_k` is the centred log of size, tokens or
compute, with a Huber loss on log residuals. Their intervals come from a bootstrap over whole runs.
"""

from collections.abc import Callable, Iterable
from itertools import product

import numpy as np
import pandas as pd
from scipy.optimize import OptimizeResult, least_squares

from bayes_forecast.errors import InputError
from bayes_forecast.evaluation.scores import EARLIEST_SCORED
from bayes_forecast.intervals import summarise
from bayes_forecast.runs.runset import RunSet

HUBER_DELTA = 1e-3  # as in Hoffmann et al. 2022
SHARES = np.linspace(0.05, 1, 20)  # of training, at which Marin fits its laws
# The rest are judgements.
RESAMPLES = 60
ON_ONE_LINE = 0.01  # the most variance in log size and length across the rungs' main direction
LATEST_START = 0.01  # a rung counts at a share that its curve begins this far after,
EARLIEST_END = 0.07  # or ends this far before
RECENT_READINGS = 5  # from which a live run's shift is taken

# From the ladder's and the hero's rows to log losses, `(1 + RESAMPLES, checkpoints)`.
type Method = Callable[[pd.DataFrame, pd.DataFrame, np.random.Generator], np.ndarray]


def baseline_bands(
    name: str, ladder: RunSet, hero: RunSet, seed: int, intervals: Iterable[float] = ()
) -> pd.DataFrame:
    """The point fit as `median` at the hero's checkpoints, in intervals widened to hold it."""
    known = _rows(ladder)
    wanted = _rows(hero)
    if pd.concat([known, wanted])[["params", "tokens"]].isna().any(axis=None):
        known = known.drop(columns="params")
    losses = np.exp(BASELINES[name](known, wanted, np.random.default_rng(seed)))
    point_fit = losses[0]
    bands = pd.DataFrame(summarise(losses[1:], intervals)).assign(median=point_fit)
    for column in bands:
        widen = np.minimum if column.startswith("lower") else np.maximum
        bands[column] = widen(bands[column], point_fit)
    return bands


def shifted(bands: pd.DataFrame, runs: pd.Series, seen_loss: np.ndarray) -> pd.DataFrame:
    """Follow a live run, by the mean of its latest log residuals. Unseen losses are NaN."""
    residuals = np.log(seen_loss / bands["median"])
    shift = residuals.groupby(runs.to_numpy()).transform(_recent_mean)
    return bands.mul(np.exp(shift.fillna(0.0)), axis=0)


def _recent_mean(residuals: pd.Series) -> float:
    return residuals.dropna().tail(RECENT_READINGS).mean()


def _rows(runs: RunSet) -> pd.DataFrame:
    plans = runs.plans[["params", "total_tokens"]].assign(total_flops=runs.flops)
    rows = plans.iloc[runs.run_index].reset_index()
    tokens = runs.checkpoints["tokens"].fillna(rows["total_tokens"])
    return rows.assign(tokens=tokens, progress=runs.progress, loss=runs.checkpoints["loss"])


def _pooled(ladder: pd.DataFrame, hero: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """One `E + A/N^a + B/D^b` over all checkpoints past the first tenth of their run."""
    axes = ["params", "tokens"] if "params" in ladder else ["total_flops"]
    late = ladder[ladder["progress"] >= EARLIEST_SCORED]
    if late.empty:
        raise InputError("No rung is past the first tenth of its run.", "too_few_rungs")
    return _extrapolate(late, hero, axes, rng)


def _per_progress(ladder: pd.DataFrame, hero: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """A fit at every 5% of training, with straight lines between them."""
    axes = ["params", "total_tokens"] if _varies_length_apart(ladder) else ["total_flops"]
    plans = hero.drop_duplicates("run")
    fits = {}
    for share in SHARES:
        rungs = _rungs_at(ladder, share)
        if len(rungs) >= 3:
            fits[share] = _extrapolate(rungs, plans, axes, rng)
    if not fits:
        raise InputError(
            "A fit at each share of training needs three rungs there.", "too_few_rungs"
        )
    weights = [np.interp(hero["progress"], list(fits), unit) for unit in np.eye(len(fits))]
    plan_of = pd.Index(plans["run"]).get_indexer(hero["run"])
    log_losses = np.array(list(fits.values()))[:, :, plan_of]  # (shares, fits, checkpoints)
    return np.einsum("sc,sfc->fc", np.array(weights), log_losses)


def _varies_length_apart(ladder: pd.DataFrame) -> bool:
    """Whether the rungs' sizes and lengths lie off one line, so that each can have its exponent."""
    if "params" not in ladder:
        return False
    design = np.log(ladder[["params", "total_tokens"]].drop_duplicates().to_numpy())
    return len(design) > 2 and np.linalg.eigvalsh(np.cov(design.T))[0] > ON_ONE_LINE


def _rungs_at(ladder: pd.DataFrame, share: float) -> pd.DataFrame:
    """A row for each rung that was evaluated around this share of its run, with its loss there."""
    rows = []
    for _, run in ladder.sort_values("progress").groupby("run"):
        progress = run["progress"]
        if progress.iloc[0] <= share + LATEST_START and progress.iloc[-1] >= share - EARLIEST_END:
            rows.append(run.iloc[0].to_dict() | {"loss": np.interp(share, progress, run["loss"])})
    return pd.DataFrame(rows)


def _extrapolate(
    known: pd.DataFrame, wanted: pd.DataFrame, axes: list[str], rng: np.random.Generator
) -> np.ndarray:
    """Log loss, `(1 + RESAMPLES, wanted)`: the point fit, and then each resample's."""
    loss = known["loss"].to_numpy()
    log_loss = np.log(loss)
    centre = np.log(known[axes].to_numpy()).mean(axis=0)
    x_known = np.log(known[axes].to_numpy()) - centre
    x_wanted = np.log(wanted[axes].to_numpy()) - centre

    attempts = []
    for floor, exponent in product([0.3 * loss.min(), 0.7 * loss.min()], [0.1, 0.35]):
        log_amplitude = np.log((loss.mean() - floor) / len(axes))
        start = np.r_[floor, np.tile([log_amplitude, exponent], len(axes))]
        attempts.append(_solve(x_known, log_loss, start))
    point_fit = min(attempts, key=lambda attempt: attempt.cost).x

    runs = list(known.groupby("run").indices.values())
    fits = [point_fit]
    for _ in range(RESAMPLES):
        rows = np.concatenate([runs[index] for index in rng.integers(len(runs), size=len(runs))])
        fits.append(_solve(x_known[rows], log_loss[rows], point_fit).x)
    return np.array([_log_law(theta, x_wanted) for theta in fits])


def _terms(theta: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`exp(a_k - b_k x_k)`, `(rows, axes)`. `theta` is `E, a_1, b_1, a_2, b_2`."""
    return np.exp(theta[1::2] - theta[2::2] * x)


def _log_law(theta: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.log(theta[0] + _terms(theta, x).sum(axis=1))


def _solve(x: np.ndarray, log_loss: np.ndarray, start: np.ndarray) -> OptimizeResult:
    def residuals(theta: np.ndarray) -> np.ndarray:
        return _log_law(theta, x) - log_loss

    def jacobian(theta: np.ndarray) -> np.ndarray:
        terms = _terms(theta, x)
        slopes = np.ones((len(x), len(theta)))
        slopes[:, 1::2] = terms
        slopes[:, 2::2] = -terms * x
        return slopes / (theta[0] + terms.sum(axis=1))[:, None]

    lowest = np.r_[0.0, np.tile([-10.0, 0.0], x.shape[1])]
    highest = np.r_[np.inf, np.tile([5.0, 2.0], x.shape[1])]
    return least_squares(
        residuals,
        np.clip(start, lowest, highest),
        jacobian,
        bounds=(lowest, highest),
        loss="huber",
        f_scale=HUBER_DELTA,
        max_nfev=300,
    )


BASELINES: dict[str, Method] = {
    "least squares, pooled": _pooled,
    "least squares, per progress": _per_progress,
}
