"""Choose the few checkpoints of each run that a fit uses, and measure the evaluation noise."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.model.features import Points, Scaling, points_of
from bayes_forecast.model.variants import Variant, law_of
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import ASSUMED_FINAL_LR
from bayes_forecast.runs.sizing import size_and_length, sizing_of

EARLIEST = 0.045  # earlier rows are ruled by warm-up, and only densely logged ladders would have them
ROWS_IN_ALL, MOST_ROWS_IN_ALL = 300, 1200
FEWEST_ROWS, MOST_ROWS = 4, 12
SETTLED = 0.25  # past this share of a run, neighbouring checkpoints differ by noise and little else
NOISE_FLOOR, ASSUMED_NOISE = 2e-4, 1e-3
FAR_SHARE, LEAST_APART = 0.3, 0.6  # of the ladder's span in log compute; and nearly a doubling
HARMLESS_REPEATS = 3  # four epochs are nearly as good as fresh data (Muennighoff et al.)
SMALLEST_SPIKE = 0.02
SPIKE_SIGMAS = 8.0  # measured from the best level so far, which itself sits a few sigmas low


@dataclass(frozen=True, eq=False)
class Reduction:
    """Positions in the ladder's checkpoints."""

    kept: np.ndarray
    spikes: np.ndarray
    noise: float


def reduce_ladder(ladder: RunSet, known_spikes: Collection[int] = ()) -> Reduction:
    """Thin each run to the same few rows however often it was logged, leaving out spikes."""
    log_loss, progress, owner = (
        np.log(ladder.checkpoints["loss"].to_numpy()),
        ladder.progress,
        ladder.run_index,
    )
    runs = np.split(np.arange(len(owner)), np.flatnonzero(np.diff(owner)) + 1)
    jitter = np.concatenate([_jitter(progress[rows], log_loss[rows]) for rows in runs])
    noise = max(1.48 * float(np.median(np.abs(jitter))), NOISE_FLOOR) if len(jitter) > 3 else ASSUMED_NOISE
    count = int(np.clip(ROWS_IN_ALL // len(runs), FEWEST_ROWS, MOST_ROWS))
    count = max(min(count, MOST_ROWS_IN_ALL // len(runs)), 1)

    spiked = np.zeros(len(owner), dtype=bool)
    spiked[list(known_spikes)] = True
    kept = []
    for rows in runs:
        rows = rows[~spiked[rows]]
        spiked[rows] = _rise(log_loss[rows], ladder.stages[rows]) > max(SMALLEST_SPIKE, SPIKE_SIGMAS * noise)
        rows = rows[~spiked[rows]]
        usable = rows[progress[rows] >= min(EARLIEST, progress[rows[-1]])]
        kept.append(usable[_spread(progress[usable], count)])
    return Reduction(np.concatenate(kept), np.flatnonzero(spiked), noise)


def bumps(ladder: RunSet, rows: np.ndarray) -> np.ndarray:
    """How far these checkpoints are from the line through their neighbours: 0 for a run's first, inf for its last."""
    owner = np.r_[-1, ladder.run_index, -1]
    first, last = owner[rows] != owner[rows + 1], owner[rows + 2] != owner[rows + 1]
    around = np.clip(rows + np.arange(-1, 2)[:, None], 0, len(owner) - 3)
    x, y = np.log(ladder.progress[around]), np.log(ladder.checkpoints["loss"].to_numpy()[around])
    with np.errstate(all="ignore"):
        off_line = y[1] - y[0] - (y[2] - y[0]) * (x[1] - x[0]) / (x[2] - x[0])
    stages = ladder.stages[around]  # where the plan gives the loss a reason to jump, a jump is no spike
    planned = np.where(last, stages[1] > 0, stages[0] != stages[2])
    return np.select([first | planned, last], [0.0, np.inf], np.abs(off_line))


def _jitter(progress: np.ndarray, log_loss: np.ndarray) -> np.ndarray:
    """Each checkpoint's distance from the line through its neighbours, scaled to one evaluation's noise."""
    x, y = progress[progress > SETTLED], log_loss[progress > SETTLED]
    share = (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
    return (y[1:-1] - (1 - share) * y[:-2] - share * y[2:]) / np.sqrt(1 + share**2 + (1 - share) ** 2)


def _rise(log_loss: np.ndarray, stages: np.ndarray) -> np.ndarray:
    """How far each checkpoint is above the best level that two neighbouring earlier ones reached.

    Once the plan gives the loss a reason to rise, it is how far it is above both neighbours in its stage.
    """
    level = np.maximum(log_loss, np.r_[log_loss[0], log_loss[:-1]])
    around = np.where(stages[2:] == stages[:-2], np.maximum(log_loss[2:], log_loss[:-2]), np.inf)
    neighbours = np.r_[np.inf, around, np.inf][: len(log_loss)]
    return log_loss - np.where(stages > 0, neighbours, np.r_[np.inf, np.minimum.accumulate(level)[:-1]])


def _spread(progress: np.ndarray, count: int) -> np.ndarray:
    """Positions of about `count` checkpoints, the last among them, a little denser where the curve bends."""
    if len(progress) <= count:
        return np.arange(len(progress))
    warped = progress**0.7
    targets = np.linspace(warped[-1], warped[0], count)
    return np.unique(np.rint(np.interp(targets, warped, np.arange(len(warped)))).astype(int))


@dataclass(frozen=True, eq=False)
class TrainingData:
    scaling: Scaling
    points: Points
    log_loss: np.ndarray
    excess: np.ndarray  # log loss above the lowest; kept apart so that a simulation can hold it fixed
    rows: np.ndarray  # each point's position in the ladder's checkpoints
    spikes: np.ndarray  # positions of the checkpoints that were left out as spikes


def select_training_data(ladder: RunSet, known_spikes: Collection[int] = ()) -> TrainingData:
    reduction = reduce_ladder(ladder, known_spikes)
    rows, sizing = reduction.kept, sizing_of(ladder)
    loss = ladder.checkpoints["loss"].to_numpy()[rows]
    last_of_run = np.r_[np.diff(ladder.run_index[rows]) != 0, True]
    sizes, lengths = size_and_length(ladder, sizing)
    scaling = Scaling(
        sizing=sizing,
        log_size=float(np.log(sizes).mean()),
        log_length=float(np.log(lengths).mean()),
        typical_loss=float(np.exp(np.log(loss[last_of_run]).mean())),
        lowest_loss=float(loss.min()),
        noise=reduction.noise,
        has_curves=ladder.has_curves,
    ).with_plans(ladder)
    points = points_of(scaling, ladder, rows)
    scaling = replace(scaling, slope=_slope(points[last_of_run], np.log(loss[last_of_run])))
    return TrainingData(scaling, points, np.log(loss), np.log(loss / loss.min()), rows, reduction.spikes)


def _slope(ends: Points, log_loss: np.ndarray) -> float:
    """The median steepness between the ends of rungs that are far apart (Theil-Sen), whichever way it goes."""
    log_compute, fresh = ends.log_size + ends.log_tokens, ends.feature("repeats.seen") <= HARMLESS_REPEATS
    apart = np.subtract.outer(log_compute, log_compute) * np.outer(fresh, fresh)
    far = apart >= max(FAR_SHARE * apart.max(), LEAST_APART)
    if not far.any():
        return Scaling.slope
    return float(np.median(np.abs(np.subtract.outer(log_loss, log_loss)[far]) / apart[far]))


def runs_without_schedule(runs: RunSet) -> list[str]:
    """The runs with neither a named schedule nor a logged learning rate."""
    logged = runs.plans.index.isin(list(runs.logged_rates))
    return list(runs.plans.index[~logged & ~runs.plans["schedule"].isin(ASSUMED_FINAL_LR)])


def require_suitable(variant: Variant, ladder: RunSet) -> None:
    """Say what the variant's law misses in this ladder."""
    needs, missing = law_of(variant).needs, []
    if "sizes" in needs and sizing_of(ladder) == "compute":
        missing.append("each run's params and total_tokens, where this ladder has compute alone")
    if "curves" in needs and not ladder.has_curves:
        missing.append("checkpoints along the runs, where this ladder has final losses alone")
    if "schedules" in needs and (unknown := runs_without_schedule(ladder)):
        missing.append(f"a schedule or an lr column for every run, which {unknown[0]!r} lacks")
    if missing:
        raise InputError(
            f"The model {variant.name!r} needs {'; and '.join(missing)}. Add that, or use the default model.",
            "unsuitable_model",
        )
