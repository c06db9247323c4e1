"""Split a ladder into smaller rungs to fit and larger ones to predict, rolling upward."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_forecast.evaluation.scores import EARLIEST_SCORED
from bayes_forecast.model.training_data import reduce_ladder
from bayes_forecast.runs.runset import Ladder
from bayes_forecast.runs.sizing import size_and_length, sizing_of

ONE_SCALE = 1.5  # rungs within this factor in compute miss together, so they count as one test
FEWEST_FITTED, MOST_FOLDS = 2, 4


@dataclass(frozen=True, eq=False)
class Fold:
    fitted: Ladder
    held_out: list[str]


def scales_of(ladder: Ladder) -> pd.Series:
    """Each rung's scale, named by the most compute that a rung of that scale has."""
    scales, top = {}, np.inf
    for run, flops in ladder.flops.sort_values(ascending=False).items():
        top = flops if flops * ONE_SCALE < top else top
        scales[run] = top
    return pd.Series(scales).reindex(ladder.plans.index)


def rolling_folds(ladder: Ladder) -> list[Fold]:
    """From the fold that fits a third of the scales to the one that holds out the largest alone."""
    scales = scales_of(ladder)
    steps = np.unique(scales)
    first = max(FEWEST_FITTED, len(steps) // 3)
    if first >= len(steps):
        return []
    folds = []
    for cut in np.unique(np.rint(np.linspace(first, len(steps) - 1, MOST_FOLDS)).astype(int)):
        fitted = ladder.select(scales.index[scales < steps[cut]])
        # A rung with compute alone cannot be placed by a fit that measures size and length.
        measurable = np.isfinite(size_and_length(ladder, sizing_of(fitted))).all(axis=0)
        folds.append(Fold(fitted, list(scales.index[(scales >= steps[cut]) & measurable])))
    return [fold for fold in folds if fold.held_out]


def scored_rows(ladder: Ladder, spikes: np.ndarray) -> np.ndarray:
    """Positions of the checkpoints on which every variant is scored: a few of each run, and always its last."""
    rows = reduce_ladder(ladder, spikes.tolist()).kept
    is_last = np.r_[np.diff(ladder.run_index[rows]) != 0, True]
    return rows[is_last | (ladder.progress[rows] >= EARLIEST_SCORED)]
