"""Which of a run's points stand, after restarts, late evaluations and repeated values.

A point gives way only to evidence: a restart that the writer marked, or a series that goes over
its own steps again. Steps that merely come out of order are put in order.
"""

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.readers.points import Points
from bayes_forecast.readers.wanted import REPEATS, how_to_choose

# Judgements, all of them.
_SAME_VALUE = 1e-4  # the share by which two evaluations of one checkpoint may differ
_CONFLICT = 0.01  # the share by which two values of one checkpoint give different answers
_MOST_CONFLICTS = 2  # restarts may leave a few; more are two series under one name
_MOST_STEPS_BACK = 0.25  # the share of rows that restarts explain; more is a shuffled table
_TRAINED = 0.08  # the share by which a loss is too low for the step that it claims
_CONTINUES = 0.25  # of that gap, by which a loss that goes on differs from the one before
_LEAST_HELD = 0.4  # the share of a held series that repeats the value before
_LEAST_TICKS = 2.5  # in units of the last decimal: a smaller change is a rounded curve's


def without_abandoned(points: Points, rows: np.ndarray, axis: str) -> np.ndarray:
    """The rows of every series, less those that a restart made void."""
    is_void = _marked_as_void(points, rows)
    for rank in np.unique(rows["rank"]):
        is_own = rows["rank"] == rank
        is_void |= is_own & _replayed(points, rows, axis, is_own)
    return points.drop("rolled_back", rows, is_void)


def without_evaluation_batches(points: Points, rows: np.ndarray) -> np.ndarray:
    """Without values that count 0, 1, 2... while the training steps stand far ahead."""
    logged = np.flatnonzero(~np.isnan(rows["loss"]))
    steps = rows["step"][logged]
    if not rows["is_training"].any() or not np.any(steps[1:] <= 1):
        return rows
    trained = pd.Series(np.where(rows["is_training"], rows["step"], np.nan))
    trained = trained.groupby(rows["launch"]).ffill().to_numpy()[logged]
    burst = np.cumsum(np.diff(steps, prepend=np.nan) != 1)
    by_burst = pd.Series(steps).groupby(burst)
    is_count = (by_burst.transform("first") <= 1) & (by_burst.transform("size") > 1)
    is_batch = np.zeros(len(rows), bool)
    is_batch[logged] = is_count.to_numpy() & (steps < trained - 1)
    return points.drop("evaluation_batches", rows, is_batch)


def one_for_each_checkpoint(points: Points, logged: np.ndarray, axis: str | None) -> np.ndarray:
    """The metric's points in order, with the mean over ranks, and one value at each checkpoint."""
    ranks = np.unique(logged["rank"])
    if len(ranks) < 2 or not axis:
        return _without_repeats(points, logged, axis)
    # A line without a rank is the run's own, and outranks those of its processes.
    pieces = [_without_repeats(points, logged[logged["rank"] == rank], axis) for rank in ranks]
    ordered = np.concatenate(pieces)
    ordered = ordered[np.argsort(ordered[axis], kind="stable")]
    has_own = np.isin(ordered[axis], ordered[axis][ordered["rank"] < 0])
    ordered = points.drop("repeated_checkpoint", ordered, has_own & (ordered["rank"] >= 0))
    checkpoints, counts = np.unique(ordered[axis], return_counts=True)
    if len(counts) > 1 and counts[-1] < counts[:-1].min():
        latest = ordered[axis] == checkpoints[-1]
        if _differ(ordered, axis) and np.isfinite(ordered["loss"][latest]).all():
            ordered = points.drop("missing_ranks", ordered, latest)
    return _means(points, ordered, axis)


def without_held_values(points: Points, ordered: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Of an evaluation that is printed again on every line until the next, only the first."""
    values = ordered["loss"]
    is_usable = np.isfinite(values) & (values > 0)
    is_repeat = np.append(False, values[1:] == values[:-1]) & is_usable
    if len(values) < 4 or is_repeat.mean() < _LEAST_HELD:
        return ordered
    distinct = values[is_usable & ~is_repeat]
    if len(distinct) > 1:
        decimals = next((n for n in range(7) if np.allclose(distinct, distinct.round(n), 1e-7)), 7)
        is_held = np.median(np.abs(np.diff(distinct))) > _LEAST_TICKS * 10.0**-decimals
    else:  # a first evaluation appears some way into the log
        first = np.argmax(np.isfinite(rows["loss"]) & (rows["loss"] > 0))
        shares_lines = ordered["is_training"].all()
        is_held = shares_lines and rows["is_training"][:first].any()
    is_placeholder = np.cumsum(is_usable) == 0  # what is printed before the first evaluation
    return points.drop("held_value", ordered, (is_repeat | is_placeholder) & is_held)


def replay_starts(positions: np.ndarray) -> np.ndarray:
    """The indices, in a series in the order of writing, at which it goes over two steps again."""
    if np.all(np.diff(positions) >= 0) or _is_shuffled(positions):
        return np.empty(0, int)
    previous = _previous_visits(positions)
    place = np.unique(positions, return_inverse=True)[1]
    are_repeats = (previous[:-1] >= 0) & (previous[1:] >= 0)
    are_neighbours = (np.diff(previous) == 1) | (np.diff(place) == 1)
    is_start = are_repeats & are_neighbours & (np.diff(positions) > 0)
    return np.flatnonzero(is_start & ~_are_detours(positions, previous)[:-1])


def _are_detours(positions: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """The points that only redo old ones, after which the series goes on from where it was.

    A run that went back would have to pass its furthest step again.
    """
    furthest = np.maximum.accumulate(positions)
    is_behind = positions < furthest
    stretch = np.cumsum(~is_behind)
    leaps_on = np.append(is_behind[:-1] & (positions[1:] > furthest[:-1]), False)
    breaks_new_ground = is_behind & (previous < 0)
    return is_behind & np.isin(stretch, np.setdiff1d(stretch[leaps_on], stretch[breaks_new_ground]))


def _is_shuffled(positions: np.ndarray) -> bool:
    steps_back = np.count_nonzero(np.diff(positions) < 0)
    return bool(steps_back > max(2, _MOST_STEPS_BACK * len(positions)))


def _previous_visits(positions: np.ndarray) -> np.ndarray:
    """The index of the last earlier point at each point's position, or -1."""
    order = np.argsort(positions, kind="stable")
    is_again = np.diff(positions[order]) == 0
    previous = np.full(len(positions), -1)
    previous[order[1:][is_again]] = order[:-1][is_again]
    return previous


def _behind_restarts(positions: np.ndarray, restarts: np.ndarray) -> np.ndarray:
    """The rows at or past the position of a later row at which the run restarted."""
    if not len(restarts):
        return np.zeros(len(positions), bool)
    resumed = np.full(len(positions) + 1, np.inf)
    # Other series may have logged the restart's own step just before.
    visits = np.flatnonzero(np.diff(positions, prepend=np.nan) != 0)
    resumed[visits[np.searchsorted(visits, restarts, side="right") - 1]] = positions[restarts]
    earliest_later = np.minimum.accumulate(resumed[::-1])[::-1][1:]
    return positions >= earliest_later


def _marked_as_void(points: Points, rows: np.ndarray) -> np.ndarray:
    is_void = np.zeros(len(rows), bool)
    for index, launch in enumerate(points.run.launches):
        is_own = rows["launch"] == index
        has_series = is_own & (rows["is_training"] | ~np.isnan(rows["loss"]))
        if is_own.any() and not has_series.any():  # another writer's marks are its own
            continue
        for row, step in launch.table.restarts:
            is_earlier = (rows["launch"] < index) | (is_own & (rows["row"] < row))
            if launch.table.rank is not None:  # each process marks its own
                is_earlier &= rows["rank"] == launch.table.rank
            began = np.fmin.reduce(rows["time"][is_own & ~is_earlier], initial=np.nan)
            is_void |= is_earlier & (rows["step"] >= step) & ~(rows["time"] > began)
    return is_void


def _replayed(points: Points, rows: np.ndarray, axis: str, is_own: np.ndarray) -> np.ndarray:
    """The rows that the training series, or the metric itself, shows to be abandoned."""
    positions = rows[axis]
    training = np.flatnonzero(is_own & rows["is_training"])
    restarts = training[replay_starts(positions[training])]
    is_trainers = np.isin(rows["launch"], np.unique(rows["launch"][training]))
    is_void = _behind_restarts(positions, restarts) & is_trainers
    logged = np.flatnonzero(is_own & ~np.isnan(rows["loss"]))
    # A training series that never went back shows that replayed evaluations were only redone.
    went_on = not len(restarts) and np.all(np.diff(positions[training]) >= 0)
    if went_on and len(training) > len(logged):
        return is_void
    starts = replay_starts(positions[logged])
    _refuse_continued_count(points, rows[logged], axis)
    if _went_back_from_failure(points, rows[logged], axis):
        starts = np.append(starts, len(logged) - 1)
    return is_void | _behind_restarts(positions, logged[starts])


def _went_back_from_failure(points: Points, series: np.ndarray, axis: str) -> bool:
    """Whether a last point redoes one checkpoint anew, from a loss that had got worse than it."""
    if len(series) < 3 or not points.is_loss or series[axis][-1] >= series[axis][-2]:
        return False
    last = series[-1]
    before = series["loss"][:-1][series[axis][:-1] == last[axis]]
    if not len(before) or np.isclose(before[-1], last["loss"], rtol=_SAME_VALUE):
        return False
    left_at = series["loss"][-2]
    return not 0 < left_at <= last["loss"]


def _refuse_continued_count(points: Points, series: np.ndarray, axis: str) -> None:
    """A count that goes back while the loss goes on is a new stage, and not a new attempt."""
    positions = series[axis]
    if not points.is_loss or points.repeats or _is_shuffled(positions):
        return
    to_the_first_half = (positions[1:] > 0) & (positions[1:] <= positions[:-1] / 2)
    for start in np.flatnonzero(to_the_first_half) + 1:
        earlier = series[:start]
        next_position = earlier[axis][earlier[axis] >= positions[start]].min()
        reached_by_then = earlier["loss"][earlier[axis] <= next_position].min()
        left_at, resumed = series["loss"][start - 1 : start + 1]
        is_trained = 0 < resumed < (1 - _TRAINED) * reached_by_then
        if is_trained and abs(resumed - left_at) < _CONTINUES * (reached_by_then - resumed):
            raise InputError(
                f"{points.place(series[start])}: the {axis} count begins again, but the loss goes "
                f"on from {left_at:.4g} to {resumed:.4g}. If this continues the run, count on from "
                f"{positions[start - 1]:,.0f}. If it replaces the run, say so with "
                f"{how_to_choose(REPEATS, 'last')}.",
                code="count_begins_again",
            )


def _without_repeats(points: Points, series: np.ndarray, axis: str | None) -> np.ndarray:
    positions = series[axis] if axis else np.zeros(len(series))
    if np.all(np.diff(positions) > 0):
        return series
    is_log = points.run.launches[series["launch"][-1]].table.is_log
    if is_log:
        is_late = positions < np.maximum.accumulate(positions)
        points.count("late_points", series[is_late & (_previous_visits(positions) < 0)])
    order = np.argsort(positions, kind="stable")
    ordered = series[order]
    positions = positions[order]
    is_followed = np.append(np.diff(positions) == 0, False)
    if points.repeats == "mean":
        return _means(points, ordered, axis)
    if points.repeats == "first":
        return points.drop("repeated_checkpoint", ordered, np.roll(is_followed, 1))
    same_launch = np.append(np.diff(ordered["launch"]) == 0, False)
    is_doubled = is_followed & same_launch & np.append(np.diff(order) == 1, False)
    if not points.repeats:
        _refuse_conflicts(points, ordered, positions, is_doubled, is_log=is_log)
    if is_log and not points.repeats:
        ordered = _without_second_final(points, ordered, positions)
        positions = positions[: len(ordered)]
    is_followed = np.append(np.diff(positions) == 0, False)
    is_relaunched = is_followed & np.append(np.diff(ordered["launch"]) != 0, False)
    ordered = points.drop("rolled_back", ordered, is_relaunched)
    return points.drop("repeated_checkpoint", ordered, is_followed[~is_relaunched])


def _without_second_final(points: Points, ordered: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Nothing goes on from a launch's second value at the last step, so its first one stands."""
    is_final = (positions == positions[-1]) & (ordered["launch"] == ordered["launch"][-1])
    values = ordered["loss"][is_final]
    if not np.all(np.isfinite(values) & (values > 0)) or np.all(values == values[0]):
        return ordered
    return points.drop("second_value", ordered, is_final & (np.cumsum(is_final) > 1))


def _refuse_conflicts(
    points: Points,
    ordered: np.ndarray,
    positions: np.ndarray,
    is_doubled: np.ndarray,
    *,
    is_log: bool,
) -> None:
    """Refuse values that follow one another at a checkpoint, and would give different answers."""
    values = ordered["loss"]
    following = np.roll(values, -1)
    are_usable = np.isfinite(values) & np.isfinite(following) & (values > 0) & (following > 0)
    differences = is_doubled & are_usable & ~np.isclose(values, following, rtol=_SAME_VALUE)
    conflicts = differences & ~np.isclose(values, following, rtol=_CONFLICT)
    is_the_rule = len(np.unique(positions[differences])) > max(1, len(np.unique(positions)) / 2)
    are_many = len(np.unique(positions[conflicts])) > _MOST_CONFLICTS
    decides_the_end = not is_log and points.is_loss and positions[-1] in positions[conflicts]
    if not (is_the_rule or are_many or decides_the_end):
        return
    index = np.flatnonzero(differences)[0] if is_the_rule else np.flatnonzero(conflicts)[-1]
    raise InputError(
        f"{points.place(ordered[index + 1])}: {points.run.label} has both {values[index]:.5g} and "
        f"{following[index]:.5g} for {points.metric!r} at one checkpoint, and nothing tells them "
        f"apart. If they are of different runs or data, give them different names. Otherwise "
        f"choose with {how_to_choose(REPEATS, 'first')}, or with last or mean.",
        code="several_values",
    )


def _differ(ordered: np.ndarray, axis: str) -> bool:
    """Whether ranks log losses of their own, rather than all the same mean."""
    is_same_checkpoint = np.diff(ordered[axis]) == 0
    return bool(np.any(is_same_checkpoint & (ordered["loss"][1:] != ordered["loss"][:-1])))


def _means(points: Points, ordered: np.ndarray, axis: str | None) -> np.ndarray:
    """One failed value fails its checkpoint."""
    positions = ordered[axis] if axis else np.zeros(len(ordered))
    is_first = np.diff(positions, prepend=-np.inf) != 0
    firsts = np.flatnonzero(is_first)
    lowest = np.minimum.reduceat(ordered["loss"], firsts)
    highest = np.maximum.reduceat(ordered["loss"], firsts)
    sums = np.add.reduceat(np.maximum(ordered["loss"], 0), firsts)
    means = sums / np.diff(firsts, append=len(ordered))
    is_as_it_is = (lowest == highest) | np.isneginf(lowest) | ((lowest == 0) & points.is_loss)
    merged = points.drop("averaged_values", ordered, ~is_first).copy()
    merged["loss"] = np.where(is_as_it_is, lowest, means)
    return merged
