"""Runs that repeat another: one plan, and all but the same losses.

Counted as independent runs, they would make the runs' scatter look far smaller than it is.
"""

from collections.abc import Callable, Collection

import numpy as np
import pandas as pd

from bayes_forecast.runs.columns import PLAN_COLUMNS
from bayes_forecast.runs.runset import RunSet

# Judgement: the root mean square gap in log loss under which a run tells nothing new. It is about
# half of what the error model expects between two runs.
SAME_LOSS = 0.002
SAME_RATE = 0.01  # judgement: logged rates that are this close are one schedule


def copies_in(ladder: RunSet, left_out: Collection[str] | None = None) -> dict[str, str]:
    """By copy, the run that stands for it. Given what a fit `left_out`, the copies among those."""
    return _repeated(ladder, _is_copy, left_out)


def parallel_runs(ladder: RunSet) -> list[str]:
    """Seeds whose curve has the shape of another's, so that only their level is news."""
    return list(_repeated(ladder, _is_parallel))


def _is_copy(gap: np.ndarray) -> bool:
    return bool(np.sqrt(np.mean(gap**2)) < SAME_LOSS and abs(gap[-1]) < 2 * SAME_LOSS)


def _is_parallel(gap: np.ndarray) -> bool:
    return bool(gap.std() < SAME_LOSS)


def _repeated(
    ladder: RunSet, repeats: Callable[[np.ndarray], bool], among: Collection[str] | None = None
) -> dict[str, str]:
    """By run that `repeats` another of its plan, that other. Only runs `among` these can repeat."""
    plans = ladder.plans.filter([*PLAN_COLUMNS, "recipe"])
    plans = plans[plans.duplicated(keep=False)]
    if plans.empty:
        return {}
    rows = ladder.checkpoints.assign(progress=ladder.progress)
    curves = dict(list(rows.groupby("run", observed=True)))

    repeated = {}
    for _, alike in plans.groupby(list(plans), dropna=False):
        originals = [] if among is None else list(alike.index.difference(list(among)))
        longest_first = sorted(alike.index.difference(originals), key=lambda run: -len(curves[run]))
        for run in longest_first:
            matches = (other for other in originals if repeats(_gap(curves[run], curves[other])))
            original = next(matches, None)
            if original is not None:
                repeated[run] = original
            elif among is None:
                originals.append(run)
    return repeated


def _gap(run: pd.DataFrame, other: pd.DataFrame) -> np.ndarray:
    """A run's log loss less another's; NaN beyond the other's curve, or at another logged rate."""

    def of_other(column: str) -> np.ndarray:
        return np.interp(run["progress"], other["progress"], other[column], np.nan, np.nan)

    same_rate = np.isclose(run["lr"], of_other("lr"), rtol=SAME_RATE, atol=0, equal_nan=True)
    return np.where(same_rate, np.log(run["loss"].to_numpy() / of_other("loss")), np.nan)
