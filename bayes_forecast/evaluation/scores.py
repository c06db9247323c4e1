"""Scores of forecasts against outcomes, as plain functions, and how they are averaged."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_forecast.intervals import interval_levels

FIGURES = ["error", "signed_error", "score", "in_50", "in_90", "width_90", "early_in_90"]
EARLIEST_SCORED = 0.1  # the steep start of a run would outweigh the part that people care about


def score_checkpoints(
    bands: pd.DataFrame | Mapping[str, ArrayLike],
    outcome: ArrayLike,
    progress: ArrayLike = 1.0,
    relative: bool = True,
) -> pd.DataFrame:
    """`FIGURES` at each checkpoint, from `median`, `lower_50`, ...; and `in_X` for any other interval among them.

    Errors and widths are in percent of the outcome, or unless `relative`, in hundredths. `signed_error` is positive
    where the forecast was too high. `score` is twice the mean pinball loss, so a point forecast's equals its error.
    A checkpoint in the first tenth of its run has `early_in_90` alone.
    """
    truth = np.asarray(outcome, float)
    unit = (truth if relative else 1.0) / 100
    at = {
        name: np.asarray(bands[name], float)
        for name in bands
        if name.startswith(("median", "lower_", "upper_"))
    }
    pinball = np.mean(
        [pinball_loss(at[name], truth, level) for name, level in interval_levels().items()], axis=0
    )
    figures = {
        "error": np.abs(at["median"] - truth) / unit,
        "signed_error": (at["median"] - truth) / unit,
        "score": 2 * pinball / unit,
        "width_90": (at["upper_90"] - at["lower_90"]) / unit,
    }
    for width in (name.removeprefix("lower_") for name in at if name.startswith("lower_")):
        figures[f"in_{width}"] = 100.0 * (
            (at[f"lower_{width}"] <= truth) & (truth <= at[f"upper_{width}"])
        )
    is_early = np.broadcast_to(np.asarray(progress) < EARLIEST_SCORED, truth.shape)
    scores = {name: np.where(is_early, np.nan, values) for name, values in figures.items()}
    return pd.DataFrame(scores | {"early_in_90": np.where(is_early, figures["in_90"], np.nan)})


def average(scores: pd.DataFrame, levels: Sequence[str], keep: Sequence[str] = ()) -> pd.DataFrame:
    """The mean of the numeric columns within each of the nested `levels` in turn, the last first, by `keep`.

    With `levels=["family", "case", "run"]`: over a run's checkpoints, then its case's runs, and so on.
    """
    keys = ["_all", *keep, *levels]
    table = scores.assign(_all=0)
    while len(keys) > len(keep):
        table = table.groupby(keys, sort=False, observed=True).mean(numeric_only=True).reset_index()
        keys.pop()
    return table.drop(columns="_all")


def pinball_loss(quantile: np.ndarray, truth: np.ndarray, level: float | np.ndarray) -> np.ndarray:
    return (truth - quantile) * (level - (truth < quantile))


def crps(draws: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score: twice the pinball loss, averaged over every quantile."""
    levels = (np.arange(len(draws))[:, None] + 0.5) / len(draws)
    return 2 * pinball_loss(np.sort(draws, axis=0), truth, levels).mean(axis=0)
