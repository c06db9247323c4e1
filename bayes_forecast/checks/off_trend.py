"""The rungs and checkpoints that the rest of a ladder contradicts."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_forecast.checks.identification import standardised
from bayes_forecast.inference.laplace import Laplace, linearised_precision
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.runs.runset import Ladder

OFF_TREND_SIGMAS, SMALLEST_OFFSET, MOST_OFF_TREND = 3.5, 0.02, 8
FEWEST_OTHERS = 2  # fewer runs than this have no trend to be off
PRIOR_ROWS = 4  # the fitted scatter counts as this many rows, so that a few smooth rungs cannot shrink it to nothing


@dataclass(frozen=True)
class Excursion:
    """Neighbouring checkpoints of one run that the fit left out."""

    run: str
    start: float  # share of the run
    count: int
    recovered: bool


def excursions(ladder: Ladder, spikes: np.ndarray) -> list[Excursion]:
    if not len(spikes):
        return []
    owner, progress = np.r_[ladder.run_index, -1], ladder.progress
    breaks = np.flatnonzero((np.diff(spikes) > 1) | (np.diff(owner[spikes]) != 0)) + 1
    return [
        Excursion(
            ladder.plans.index[owner[rows[0]]], progress[rows[0]], len(rows), owner[rows[-1] + 1] == owner[rows[0]]
        )
        for rows in np.split(spikes, breaks)
    ]


def rung_offsets(member: Posterior) -> pd.DataFrame:
    """Where each rung ends against what the other rungs predict: `residual` in percent, `sigmas` and `off_trend`.

    One bad rung makes its neighbours look bad too, so the worst is set aside before the rest are judged again.
    """
    z = standardised(member).mean(axis=0)
    residuals, precision = linearised_precision(member.model, Laplace(z, np.eye(len(z))))
    names = member.model.data.points.run
    runs = np.split(np.arange(len(names)), np.flatnonzero(names[1:] != names[:-1]) + 1)
    offset, sigmas, off_trend = np.zeros(len(runs)), np.zeros(len(runs)), np.zeros(len(runs), dtype=bool)
    while True:
        left = np.flatnonzero(~off_trend)
        offset[left], sigmas[left] = _left_out(residuals, precision, [runs[i] for i in left])
        suspicion = np.abs(sigmas) * (np.abs(offset) > SMALLEST_OFFSET) * ~off_trend
        if suspicion.max() < OFF_TREND_SIGMAS or len(left) <= FEWEST_OTHERS or off_trend.sum() == MOST_OFF_TREND:
            break
        off_trend[suspicion.argmax()] = True
        rows = runs[suspicion.argmax()]
        precision = precision - precision[:, rows] @ np.linalg.solve(precision[np.ix_(rows, rows)], precision[rows])
    columns = {"residual": 100 * np.expm1(offset), "sigmas": sigmas, "off_trend": off_trend}
    return pd.DataFrame({"run": [names[rows[0]] for rows in runs], **columns})


def _left_out(residuals: np.ndarray, precision: np.ndarray, runs: list[np.ndarray]) -> np.ndarray:
    """Each run's last residual given the other runs alone, and that over its standard deviation."""
    pull = precision @ residuals
    misfit, count = residuals @ pull, sum(map(len, runs))
    found = []
    for rows in runs:
        covariance = np.linalg.inv(precision[rows[0] : rows[-1] + 1, rows[0] : rows[-1] + 1])
        miss = covariance @ pull[rows]
        # A wild run inflates the fitted scatter and would hide behind it, so the others set the scale.
        scatter = (max(misfit - miss @ pull[rows], 0) + PRIOR_ROWS) / (count - len(rows) + PRIOR_ROWS)
        found.append((miss[-1], miss[-1] / np.sqrt(covariance[-1, -1] * scatter)))
    return np.transpose(found)
