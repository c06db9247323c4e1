"""Choose the few checkpoints of each run that a fit uses, and measure the evaluation noise."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd

from bayes_forecast.runs.copies import parallel_runs
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.sizing import size_and_length, sizing_of

# Judgement: earlier rows are ruled by warm-up, and only densely logged ladders would have them.
EARLIEST = 0.045
# Budgets, since a step of the sampler costs the square of the rows. The thinning benchmark shows
# what they lose.
USUAL_ROWS_IN_ALL = 300
MOST_ROWS_IN_ALL = 700
FEWEST_ROWS = 4
MOST_ROWS = 12
MOST_RUNS = 400
LARGEST_RUNS = 40  # these are never averaged with others
# Judgement: in such an average, a run counts as at most this many median deviations off.
OUTLIER_DEVIATIONS = 6.0
# Judgement: past this share of a run, neighbouring checkpoints differ by noise and little else.
SETTLED = 0.25
# Judgements: the least noise that a log is granted, and the noise of a ladder without curves.
LEAST_NOISE = 2e-4
ASSUMED_NOISE = 1e-3
# Derived: a normal's standard deviation over its median absolute deviation.
MAD_TO_SD = 1.48
# Judgements: a spike rises this far in log loss, and by so many times the noise, above the best
# level so far, which itself sits a few standard deviations low.
SMALLEST_SPIKE = 0.02
SPIKE_SIGMAS = 8.0


@dataclass(frozen=True, eq=False)
class Reduction:
    """The rows that are `kept` and the `spikes`, as positions in the ladder's checkpoints."""

    kept: np.ndarray
    spikes: np.ndarray
    noise: float
    stands_for: np.ndarray  # for each kept row, a number of runs
    shift: np.ndarray  # for each kept row, what takes its log loss to those runs' average


def reduce_ladder(ladder: RunSet, known_spikes: Collection[int] = ()) -> Reduction:
    """Thin each run to the same few rows however often it was logged, leaving out spikes.

    A run whose every checkpoint is among the `known_spikes` plays no part at all.
    """
    log_loss = np.log(ladder.checkpoints["loss"].to_numpy())
    progress = ladder.progress
    owner = ladder.run_index
    stages = ladder.stages
    runs = np.split(np.arange(len(owner)), np.flatnonzero(np.diff(owner)) + 1)
    is_spike = np.zeros(len(owner), dtype=bool)
    is_spike[list(known_spikes)] = True
    is_used = np.array([not is_spike[run].all() for run in runs])
    runs = list(compress(runs, is_used))
    noise = _evaluation_noise(progress, log_loss, runs)

    usable = []
    for run in runs:
        rows = run[~is_spike[run]]
        if len(rows) > 1:
            rise = _rise(log_loss[rows], stages[rows])
            is_spike[rows] = rise > max(SMALLEST_SPIKE, SPIKE_SIGMAS * noise)
            rows = rows[~is_spike[rows]]
        usable.append(rows[progress[rows] >= min(EARLIEST, progress[rows[-1]])])

    ends = np.array([rows[-1] for rows in usable])
    used = ladder if is_used.all() else ladder.select(ladder.plans.index[is_used])
    stands_for, shift = _representatives(used, progress[ends], log_loss[ends])
    counts = _row_counts(used.flops.to_numpy(), stands_for > 0)
    if used.has_curves:
        is_parallel = used.plans.index.isin(parallel_runs(used))
        counts[is_parallel] = np.minimum(counts[is_parallel], 1)
    chosen = []
    for rows, count in zip(usable, counts, strict=True):
        if count:
            chosen.append(rows[_spread_along(progress[rows], count)])
    kept = np.concatenate(chosen)
    among_used = np.cumsum(is_used)[owner[kept]] - 1
    return Reduction(
        kept=kept,
        spikes=np.flatnonzero(is_spike),
        noise=noise,
        stands_for=stands_for[among_used],
        shift=shift[among_used],
    )


def bumps(ladder: RunSet, rows: np.ndarray) -> np.ndarray:
    """How far these checkpoints are from the line through their neighbours, in log loss.

    It is 0 for a run's first, and infinite for its last, which no later one can clear.
    """
    padded_owner = np.concatenate([[-1], ladder.run_index, [-1]])
    is_first = padded_owner[rows] != padded_owner[rows + 1]
    is_last = padded_owner[rows + 2] != padded_owner[rows + 1]

    around = np.clip([rows - 1, rows, rows + 1], 0, len(ladder.checkpoints) - 1)
    x = np.log(ladder.progress[around])
    y = np.log(ladder.checkpoints["loss"].to_numpy()[around])
    with np.errstate(all="ignore"):
        on_line = y[0] + (y[2] - y[0]) * (x[1] - x[0]) / (x[2] - x[0])
    # Where the plan gives the loss a reason to jump, a jump is no spike.
    stages = ladder.stages[around]
    is_planned = np.where(is_last, stages[1] > 0, stages[0] != stages[2])
    return np.select([is_first | is_planned, is_last], [0.0, np.inf], np.abs(y[1] - on_line))


def _evaluation_noise(progress: np.ndarray, log_loss: np.ndarray, runs: list[np.ndarray]) -> float:
    """The robust scatter of checkpoints around the line through their two neighbours."""
    deviations = [np.empty(0)]
    for run in runs:
        settled = run[progress[run] > SETTLED]
        if len(settled) < 3:
            continue
        x = progress[settled]
        y = log_loss[settled]
        share = (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
        on_line = (1 - share) * y[:-2] + share * y[2:]
        # The line has the neighbours' noise in it too.
        deviations.append((y[1:-1] - on_line) / np.sqrt(1 + share**2 + (1 - share) ** 2))
    pooled = np.concatenate(deviations)
    if len(pooled) <= 3:
        return ASSUMED_NOISE
    return max(MAD_TO_SD * float(np.median(np.abs(pooled))), LEAST_NOISE)


def _rise(log_loss: np.ndarray, stages: np.ndarray) -> np.ndarray:
    """How far each checkpoint is above the best level that two neighbouring earlier ones reached.

    Once the plan gives the loss a reason to rise, it is how far it is above both its neighbours.
    """
    previous = np.concatenate([log_loss[:1], log_loss[:-1]])
    best_level = np.minimum.accumulate(np.maximum(log_loss, previous))
    best_before = np.concatenate([[np.inf], best_level[:-1]])

    neighbours = np.full(len(log_loss), np.inf)
    in_one_stage = stages[2:] == stages[:-2]
    neighbours[1:-1] = np.where(in_one_stage, np.maximum(log_loss[2:], log_loss[:-2]), np.inf)
    return log_loss - np.where(stages > 0, neighbours, best_before)


def _spread_along(progress: np.ndarray, count: int) -> np.ndarray:
    """The positions of about `count` checkpoints, with the last, denser where the curve bends."""
    if len(progress) <= count:
        return np.arange(len(progress))
    warped = progress**0.7
    targets = np.linspace(warped[-1], warped[0], count)
    positions = np.interp(targets, warped, np.arange(len(warped)))
    return np.unique(np.rint(positions).astype(int))


def _row_counts(flops: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Rows for each run. Of very many, some at every scale keep a curve, and the others one row."""
    largest_first = np.flatnonzero(is_used)[np.argsort(-flops[is_used], kind="stable")]
    used = len(largest_first)
    curves = min(used, (MOST_ROWS_IN_ALL - used) // (FEWEST_ROWS - 1))
    with_curves = largest_first[np.rint(np.linspace(0, used - 1, curves)).astype(int)]
    counts = is_used.astype(int)
    counts[with_curves] = np.clip(USUAL_ROWS_IN_ALL // used, FEWEST_ROWS, MOST_ROWS)
    return counts


def _representatives(
    ladder: RunSet, progress: np.ndarray, log_loss: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How many runs each stands for, and its shift in log loss, given where the runs end.

    That is 1 and 0, unless there are more runs than a fit can afford. Then one of each group of
    neighbours stands for the group, shifted to its average distance from the trend.
    """
    if len(log_loss) <= MOST_RUNS:
        return np.ones(len(log_loss), dtype=int), np.zeros(len(log_loss))
    size, length = np.log(size_and_length(ladder, sizing_of(ladder)))
    place = np.column_stack([size - size.mean(), length - length.mean(), np.log(progress)])
    group = _neighbour_groups(ladder.plans, place)

    # The plans' other numbers are part of the trend, or the choice would hide what they do.
    numbers = ladder.plans.select_dtypes("number").astype(float).fillna(0).to_numpy()
    cubic = np.polynomial.polynomial.polyvander2d(place[:, 0], place[:, 1], (3, 3))
    design = np.column_stack([cubic, place[:, 2], np.arcsinh(numbers)])
    off_trend = pd.Series(log_loss - design @ np.linalg.lstsq(design, log_loss, rcond=1e-9)[0])

    from_median = off_trend - off_trend.groupby(group).transform("median")
    limit = OUTLIER_DEVIATIONS * np.nan_to_num(from_median[from_median != 0].abs().median())
    average = from_median.clip(-limit, limit).groupby(group).transform("mean")
    shift = average - from_median
    stands_for = np.zeros(len(size), dtype=int)
    stands_for[shift.abs().groupby(group).idxmin()] = np.bincount(group)
    return stands_for, shift.to_numpy()


def _neighbour_groups(plans: pd.DataFrame, place: np.ndarray) -> np.ndarray:
    """Each run's cell in the finest grid with at most `MOST_RUNS`. Unlike runs share none."""
    largest = np.argsort(-place[:, 0] - place[:, 1], kind="stable")[:LARGEST_RUNS]
    alone = np.zeros(len(plans))
    alone[largest] = 1 + np.arange(LARGEST_RUNS)
    kind = plans.groupby(list(plans.filter(["schedule", "recipe"])), dropna=False).ngroup()
    for width in np.geomspace(0.01, 100, 100):
        keys = np.column_stack([np.rint(place / width), alone, kind])
        cells, group = np.unique(keys, axis=0, return_inverse=True)
        if len(cells) <= MOST_RUNS:
            break
    return group
