"""Choose the few checkpoints of each run that a fit uses, and measure the evaluation noise."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.model.error_models.base import MERGED
from bayes_forecast.model.features import Points, Scaling, points_of
from bayes_forecast.model.variants import Variant, law_of
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import ASSUMED_FINAL_LR
from bayes_forecast.runs.sizing import size_and_length, sizing_of

EARLIEST = (
    0.045  # earlier rows are ruled by warm-up, and only densely logged ladders would have them
)
ROWS_IN_ALL, MOST_ROWS_IN_ALL = 300, 700  # a step of the sampler costs the square of the rows
MOST_RUNS, LARGEST_RUNS, OUTLIER_MADS = 400, 40, 6.0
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
    stands_for: np.ndarray  # for each kept row, a number of runs
    shift: np.ndarray  # and what takes its log loss to their average


def reduce_ladder(ladder: RunSet, known_spikes: Collection[int] = ()) -> Reduction:
    """Thin each run to the same few rows however often it was logged, leaving out spikes."""
    log_loss, progress, owner = (
        np.log(ladder.checkpoints["loss"].to_numpy()),
        ladder.progress,
        ladder.run_index,
    )
    runs = np.split(np.arange(len(owner)), np.flatnonzero(np.diff(owner)) + 1)
    jitter = np.concatenate(
        [[], *(_jitter(progress[rows], log_loss[rows]) for rows in runs if len(rows) > 2)]
    )
    noise = (
        max(1.48 * float(np.median(np.abs(jitter))), NOISE_FLOOR)
        if len(jitter) > 3
        else ASSUMED_NOISE
    )

    spiked, stages = np.zeros(len(owner), dtype=bool), ladder.stages
    spiked[list(known_spikes)] = True
    usable = []
    for rows in runs:
        if len(rows := rows[~spiked[rows]]) > 1:
            spiked[rows] = _rise(log_loss[rows], stages[rows]) > max(
                SMALLEST_SPIKE, SPIKE_SIGMAS * noise
            )
            rows = rows[~spiked[rows]]
        usable.append(rows[progress[rows] >= min(EARLIEST, progress[rows[-1]])])
    ends = np.array([rows[-1] for rows in usable])
    stands_for, shift = _representatives(ladder, progress[ends], log_loss[ends])
    counts = _row_counts(ladder.flops.to_numpy(), stands_for > 0)
    kept = np.concatenate(
        [rows[_spread(progress[rows], n)] for rows, n in zip(usable, counts, strict=True) if n]
    )
    return Reduction(
        kept, np.flatnonzero(spiked), noise, stands_for[owner[kept]], shift[owner[kept]]
    )


def _row_counts(flops: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Rows for each run. Of very many runs, some at every scale keep a curve, and the others their last row."""
    runs = np.flatnonzero(used)[np.argsort(-flops[used], kind="stable")]
    counts = used.astype(int)
    curves = min(len(runs), (MOST_ROWS_IN_ALL - len(runs)) // (FEWEST_ROWS - 1))
    spaced = np.rint(np.linspace(0, len(runs) - 1, curves)).astype(int)
    counts[runs[spaced]] = np.clip(ROWS_IN_ALL // len(runs), FEWEST_ROWS, MOST_ROWS)
    return counts


def _representatives(
    ladder: RunSet, progress: np.ndarray, log_loss: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How many runs each one stands for, given where they end: 1, unless there are more than a fit can afford.

    Then the largest stay, and one of each group of neighbours, with a shift to their average distance from the trend.
    """
    if len(log_loss) <= MOST_RUNS:
        return np.ones(len(log_loss), dtype=int), np.zeros(len(log_loss))
    size, length = np.log(size_and_length(ladder, sizing_of(ladder)))
    place = np.c_[size - size.mean(), length - length.mean(), np.log(progress)]
    # The plans' other numbers are part of the trend, or the choice would hide what they do to the loss.
    numbers = ladder.plans.select_dtypes("number").astype(float).fillna(0).to_numpy()
    cubic = np.polynomial.polynomial.polyvander2d(place[:, 0], place[:, 1], (3, 3))
    design = np.c_[cubic, place[:, 2], np.arcsinh(numbers)]
    off_trend = pd.Series(log_loss - design @ np.linalg.lstsq(design, log_loss, rcond=1e-9)[0])
    alone = np.zeros(len(size))
    alone[np.argsort(-size - length, kind="stable")[:LARGEST_RUNS]] = 1 + np.arange(LARGEST_RUNS)
    kinds = np.c_[
        alone,
        ladder.plans.groupby(
            ladder.plans.filter(["schedule", "recipe"]).columns.tolist(), dropna=False
        ).ngroup(),
    ]
    for width in np.geomspace(0.01, 100, 100):
        cells, group = np.unique(np.c_[np.rint(place / width), kinds], axis=0, return_inverse=True)
        if len(cells) <= MOST_RUNS:
            break
    from_median = off_trend - off_trend.groupby(group).transform("median")
    limit = OUTLIER_MADS * np.nan_to_num(from_median[from_median != 0].abs().median())
    average = from_median.clip(-limit, limit).groupby(group).transform("mean")
    stands_for = np.zeros(len(size), dtype=int)
    stands_for[(from_median - average).abs().groupby(group).idxmin()] = np.bincount(group)
    return stands_for, (average - from_median).to_numpy()


def bumps(ladder: RunSet, rows: np.ndarray) -> np.ndarray:
    """How far these checkpoints are from the line through their neighbours: 0 for a run's first, inf for its last."""
    owner = np.r_[-1, ladder.run_index, -1]
    first, last = owner[rows] != owner[rows + 1], owner[rows + 2] != owner[rows + 1]
    around = np.clip(rows + np.arange(-1, 2)[:, None], 0, len(owner) - 3)
    x, y = np.log(ladder.progress[around]), np.log(ladder.checkpoints["loss"].to_numpy()[around])
    with np.errstate(all="ignore"):
        off_line = y[1] - y[0] - (y[2] - y[0]) * (x[1] - x[0]) / (x[2] - x[0])
    stages = ladder.stages[
        around
    ]  # where the plan gives the loss a reason to jump, a jump is no spike
    planned = np.where(last, stages[1] > 0, stages[0] != stages[2])
    return np.select([first | planned, last], [0.0, np.inf], np.abs(off_line))


def _jitter(progress: np.ndarray, log_loss: np.ndarray) -> np.ndarray:
    """Each checkpoint's distance from the line through its neighbours, scaled to one evaluation's noise."""
    x, y = progress[progress > SETTLED], log_loss[progress > SETTLED]
    share = (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
    return (y[1:-1] - (1 - share) * y[:-2] - share * y[2:]) / np.sqrt(
        1 + share**2 + (1 - share) ** 2
    )


def _rise(log_loss: np.ndarray, stages: np.ndarray) -> np.ndarray:
    """How far each checkpoint is above the best level that two neighbouring earlier ones reached.

    Once the plan gives the loss a reason to rise, it is how far it is above both neighbours in its stage.
    """
    level = np.maximum(log_loss, np.r_[log_loss[0], log_loss[:-1]])
    around = np.where(stages[2:] == stages[:-2], np.maximum(log_loss[2:], log_loss[:-2]), np.inf)
    neighbours = np.r_[np.inf, around, np.inf][: len(log_loss)]
    return log_loss - np.where(
        stages > 0, neighbours, np.r_[np.inf, np.minimum.accumulate(level)[:-1]]
    )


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
    excess: (
        np.ndarray
    )  # log loss above the lowest; kept apart so that a simulation can hold it fixed
    rows: np.ndarray  # each point's position in the ladder's checkpoints
    spikes: np.ndarray  # positions of the checkpoints that were left out as spikes


def select_training_data(ladder: RunSet, known_spikes: Collection[int] = ()) -> TrainingData:
    reduction = reduce_ladder(ladder, known_spikes)
    rows, sizing = reduction.kept, sizing_of(ladder)
    loss = ladder.checkpoints["loss"].to_numpy()[rows] * np.exp(reduction.shift)
    last_of_run = np.r_[np.diff(ladder.run_index[rows]) != 0, True]
    sizes, lengths = np.array(size_and_length(ladder, sizing))[
        :, ladder.run_index[rows][last_of_run]
    ]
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
    if reduction.stands_for.max() > 1:
        points = replace(points, extra={**points.extra, MERGED: reduction.stands_for - 1.0})
    scaling = replace(scaling, slope=_slope(points[last_of_run], np.log(loss[last_of_run])))
    return TrainingData(
        scaling, points, np.log(loss), np.log(loss / loss.min()), rows, reduction.spikes
    )


def _slope(ends: Points, log_loss: np.ndarray) -> float:
    """The median steepness between the ends of rungs that are far apart (Theil-Sen), whichever way it goes."""
    log_compute, fresh = (
        ends.log_size + ends.log_tokens,
        ends.feature("repeats.seen") <= HARMLESS_REPEATS,
    )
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
