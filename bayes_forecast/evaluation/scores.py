"""Scores of forecasts against outcomes, and how they are averaged."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_forecast.intervals import interval_levels

FIGURES = ["error", "signed_error", "score", "in_50", "in_90", "width_90", "early_in_90"]
# A judgement: the steep start of a run would outweigh the part that people care about.
EARLIEST_SCORED = 0.1
# Each band of distance ends below this multiple of the largest rung's compute.
DISTANCES = {"under 10": 10, "10 to 30": 30, "30 to 100": 100, "100 and over": np.inf}


def score_checkpoints(
    bands: pd.DataFrame | Mapping[str, ArrayLike],
    outcome: ArrayLike,
    progress: ArrayLike = 1.0,
    relative: bool = True,
) -> pd.DataFrame:
    """Score a forecast at each of its checkpoints.

    Parameters
    ----------
    bands : table
        `median`, `lower_50`, `upper_50`, `lower_90` and `upper_90`, each `(checkpoints,)`. Any
        other interval among them gets its `in_X` too.
    outcome, progress : array, `(checkpoints,)`
    relative : bool
        Give errors and widths in percent of the outcome, and otherwise in hundredths.

    Returns
    -------
    pandas.DataFrame
        `FIGURES`. `signed_error` is positive where the forecast was too high. `score` is twice the
        mean pinball loss, so a point forecast's equals its error. A checkpoint in the first tenth
        of its run has `early_in_90` alone.
    """
    outcome = np.asarray(outcome, float)
    unit = outcome / 100 if relative else 0.01
    names = [name for name in bands if name.startswith(("median", "lower_", "upper_"))]
    quantile = {name: np.asarray(bands[name], float) for name in names}
    losses = [
        pinball_loss(quantile[name], outcome, level) for name, level in interval_levels().items()
    ]
    signed_error = (quantile["median"] - outcome) / unit
    scores = pd.DataFrame(
        {
            "error": np.abs(signed_error),
            "signed_error": signed_error,
            "score": 2 * np.mean(losses, axis=0) / unit,
            "width_90": (quantile["upper_90"] - quantile["lower_90"]) / unit,
        }
    )
    for name in names:
        if name.startswith("lower_"):
            width = name.removeprefix("lower_")
            inside = (quantile[name] <= outcome) & (outcome <= quantile[f"upper_{width}"])
            scores[f"in_{width}"] = np.where(inside, 100.0, 0.0)

    is_early = np.broadcast_to(np.asarray(progress) < EARLIEST_SCORED, outcome.shape)
    early_coverage = scores["in_90"].where(is_early)
    scores.loc[is_early] = np.nan
    return scores.assign(early_in_90=early_coverage)


def average(scores: pd.DataFrame, levels: Sequence[str], keep: Sequence[str] = ()) -> pd.DataFrame:
    """Average the numeric columns within each of the nested `levels` in turn, by `keep`.

    With `levels=["family", "case", "run"]`: over a run's checkpoints, then its case's runs, then
    the family's cases, and last over the families.
    """
    table = scores.assign(_everything=0)
    for depth in range(len(levels), -1, -1):
        groups = table.groupby(["_everything", *keep, *levels[:depth]], sort=False, observed=True)
        table = groups.mean(numeric_only=True).reset_index()
    return table.drop(columns="_everything")


def distance_band(times_largest_rung: pd.Series) -> pd.Series:
    """Each hero's band in `DISTANCES`, from its multiple of the largest rung's compute."""
    edges = [0, *DISTANCES.values()]
    return pd.cut(times_largest_rung, edges, labels=list(DISTANCES), right=False)


def pinball_loss(
    quantile: np.ndarray, outcome: np.ndarray, level: float | np.ndarray
) -> np.ndarray:
    """`level (y - q)` for an outcome `y` above the quantile `q`, else `(1 - level) (q - y)`."""
    miss = outcome - quantile
    return np.maximum(level * miss, (level - 1) * miss)


def crps(draws: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score: twice the pinball loss, averaged over all levels.

    `draws` is `(draws, points)`; `outcome` and the result are `(points,)`.
    """
    levels = (np.arange(len(draws))[:, None] + 0.5) / len(draws)
    return 2 * pinball_loss(np.sort(draws, axis=0), outcome, levels).mean(axis=0)
