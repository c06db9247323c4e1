"""The one step that every source passes through: from a run as logged to one point per checkpoint."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.readers.cells import LOGGED_NAN
from bayes_forecast.readers.plans import tokens_at, tokens_between
from bayes_forecast.readers.table import Segment
from bayes_forecast.runs.columns import Plan

POINT = np.dtype(
    [(name, float) for name in ("step", "tokens", "lr", "time", "loss")]
    + [("row", np.int32), ("segment", np.int32)]
)
_STORED_INFINITY = 3.4e38  # MLflow stores infinity as the largest float; this is float32's
_DIVERGED = 1.25  # times the run's best loss
_SUSPECT_PERPLEXITY = 12.0  # guessing among 160,000 tokens has a loss of 12 nats
# What can be done to points, by the code of its note. The number of points goes in the braces.
_SENTENCES = {
    "placeholder_loss": "Dropped {} with the placeholder loss -1",
    "zero_loss": "Dropped {} with the placeholder loss 0",
    "zero_as_nan": "Read {} with a loss of 0 as NaN",
    "nan_loss": "Dropped {} whose loss was logged as NaN",
    "infinite_loss": "Dropped {} whose loss is infinite or a stand-in such as 1.8e308",
    "blank_loss": "Skipped {} where the loss is blank",
    "step_zero": "Dropped {} at step 0, before any training",
    "late_evaluation": "Dropped {} that an evaluation after training logged at step 0",
    "diverged_tail": f"Dropped {{}} after a divergence, from which the loss stays over {_DIVERGED - 1:.0%} above "
    "its best",
    "unplaced_points": "Dropped {} with no step or token count",
    "sorted_rows": "Sorted {} that were out of order, rather than take them for restarts",
    "repeated_checkpoint": "Dropped {} whose checkpoint is given again later",
    "rolled_back": "Dropped {} that a restart or rollback replaced",
    "interpolated_tokens": "Interpolated `tokens` for {}",
    "interpolated_lr": "Interpolated `lr` for {}",
    "tokens_overruled": "Used batch_tokens for {} whose logged token count disagrees",
    "equal_steps": "Assumed equal steps, from total_tokens and total_steps, for {}",
    "total_steps_converted": "Turned total_steps into tokens at the rate logged for {}",
    "warmup_steps_converted": "Turned warmup_steps into tokens at the rate logged for {}",
    "before_fork": "Dropped {} from before a fork, which belong to the run that it left",
    "final_losses": "Took {} as final, each being its run's only one",
}


@dataclass(frozen=True, eq=False)
class Run:
    """A run's launches, oldest first, and its plan."""

    name: str
    segments: list[Segment]
    plan: Plan = field(default_factory=dict)
    trust_steps: bool = False  # whether the user's tokens per step overrule a logged token count
    extras: Plan = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"run {self.name!r}" if self.name else "the run"

    def place(self, point: np.void) -> str:
        return self.segments[point["segment"]].place(point["row"])


class Tally:
    """Counts what is done to points, and says it in one note for each cause."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = {}
        self._first: dict[str, str] = {}

    def count(self, code: str, run: Run, points: np.ndarray) -> None:
        if len(points):
            self._counts.setdefault(code, Counter())[run.name] += len(points)
            self._first.setdefault(code, run.place(points[0]))

    def drop(self, code: str, run: Run, points: np.ndarray, dropped: np.ndarray) -> np.ndarray:
        if not dropped.any():
            return points
        self.count(code, run, points[dropped & ~np.isnan(points["loss"])])
        return points[~dropped]

    def notes(self) -> list[Note]:
        notes = []
        for code, runs in self._counts.items():
            shares = listed((f"{name}: {count:,}" for name, count in runs.items() if name), 6)
            place = f"{shares}{'; ' * bool(shares)}{'first ' * (runs.total() > 1)}at {self._first[code]}"
            notes.append(
                Note(f"{_SENTENCES[code].format(counted(runs.total(), 'point'))} ({place}).", code)
            )
        return notes


def clean(
    run: Run, metric: str, tally: Tally, *, live: bool = False, is_loss: bool = True
) -> np.ndarray:
    """The run's points in order, with tokens where known. A failed one has an infinite or zero loss.

    In a `live` log, a table's blank rows after the last loss follow, with a NaN loss.
    """
    if not run.segments:
        return np.empty(0, POINT)
    rows = np.concatenate([_points(run, index, metric) for index in range(len(run.segments))])
    blanks = np.array([segment.blanks for segment in run.segments])
    if is_loss:
        # Pipeline ranks without a loss print -1, at steps that other ranks log properly.
        rows = tally.drop("placeholder_loss", run, rows, rows["loss"] == -1)
        _refuse_negative(run, metric, rows)
    axis = _axis(run, rows)
    if axis:
        rows = _in_write_order(run, _drop_unplaced(run, rows, axis, tally), axis, tally)
        rows = tally.drop("rolled_back", run, rows, _purged(run, rows, axis))
    is_blank = np.isnan(rows["loss"])
    points = (
        _resolve(run, rows, axis, tally)
        if axis
        else _final_loss(run, metric, rows[~is_blank], tally)
    )
    if is_blank.any():
        gaps = rows[is_blank & (blanks != "other series")[rows["segment"]]]
        ahead = np.zeros(len(gaps), bool)
        if live:
            beyond = ~(gaps[axis] <= points[axis].max(initial=-np.inf)) if axis else not len(points)
            ahead = beyond & (blanks == "checkpoints")[gaps["segment"]]
        tally.count("blank_loss", run, gaps[~ahead])
        points = np.concatenate([points, gaps[ahead]])
    if axis == "step":
        for name in ("tokens", "time") if live else ("tokens", "lr"):
            _fill_from_other_rows(run, name, points, rows, tally)
    _count_tokens(run, points, tally)
    points["loss"][points["loss"] >= _STORED_INFINITY] = np.inf
    untrained = (points["step"] == 0) | (points["tokens"] == 0)
    if untrained.any() and (not axis or (len(rows) == 1 and run.segments[0].plan)):
        point = points[untrained][0]
        raise InputError(
            f"{run.place(point)}, column {'tokens' if point['tokens'] == 0 else 'step'!r}: the only row of "
            f"{run.label} is at 0. Give a positive number, or remove the row.",
            code="bad_value",
        )
    return tally.drop("step_zero", run, points, untrained)


def usable_for_fitting(run: Run, points: np.ndarray, tally: Tally) -> np.ndarray:
    """Without failed evaluations, and without the tail of a run that diverged for good."""
    loss = points["loss"]
    good = np.flatnonzero(np.isfinite(loss) & (loss > 0))
    if len(good) > 2 and loss[good[-1]] > _DIVERGED * loss[good].min():
        # A median, so that one lucky batch does not set the standard.
        window = 5 if len(good) > 10 else 1
        best = pd.Series(loss[good]).rolling(window, center=True, min_periods=1).median().min()
        end = good[loss[good] <= _DIVERGED * best][-1]
        if end < good[-1]:
            points = tally.drop("diverged_tail", run, points, np.arange(len(points)) > end)
    points = tally.drop("zero_loss", run, points, points["loss"] == 0)
    points = tally.drop("nan_loss", run, points, points["loss"] == LOGGED_NAN)
    return tally.drop("infinite_loss", run, points, np.isinf(points["loss"]))


def convert_perplexity(run: Run, metric: str, points: np.ndarray) -> None:
    """Replace each perplexity by its logarithm, in place."""
    real = points["loss"] > 0
    low = points[real & (points["loss"] <= 1)]
    if len(low):
        raise InputError(
            f"{run.place(low[0])}, column {metric!r}: {low[0]['loss']:g} is not a perplexity, which "
            f"is above 1. If it is a loss, leave out {option('perplexity', True)}.",
            code="not_a_perplexity",
        )
    points["loss"][real] = np.log(points["loss"][real])


def unit_notes(metric: str, losses: np.ndarray, *, converted: bool) -> list[Note]:
    if converted:
        text = f"Converted {counted(len(losses), 'value')} of {metric!r} from perplexity to loss in nats."
        return [Note(text, "converted_perplexity")]
    named = "ppl" in metric.lower() or "perplex" in metric.lower()
    lowest = losses.min(initial=np.inf)
    if _SUSPECT_PERPLEXITY < lowest < np.inf or (named and 4 < lowest < np.inf):
        text = f"{metric!r} looks like a perplexity (at best {lowest:.4g}). If so, pass {option('perplexity', True)}."
        return [Note(text, "suspected_perplexity")]
    return []


def surviving(positions: np.ndarray) -> np.ndarray:
    """Of points in write order, those that no later point went back to, or behind."""
    later = np.append(np.minimum.accumulate(positions[::-1])[::-1][1:], np.inf)
    return positions < later


def _replayed_from(last: float, since: np.ndarray) -> float:
    """The lowest position from which rows, in write order, go again over ground before `last`; else infinity.

    One stray position does not count: an evaluation may report late, and a launch may log something at step 0.
    """
    since = since[np.diff(since, prepend=np.nan) != 0]
    strides = np.diff(since)
    following = np.append(strides[1:], np.nan)[: len(strides)]
    is_replay = (strides > 0) & (since[1:] < last) & ~((following > 0) & (strides > 10 * following))
    went_back_twice = (strides < 0) & (since[:-1] < last) & (since[1:] > 0)
    return float(np.append(since[:-1][is_replay], since[1:][went_back_twice]).min(initial=np.inf))


def _is_shuffled(positions: np.ndarray) -> bool:
    """Whether a table's rows were reordered. Restarts go back now and then, and repeat steps."""
    backwards = int((np.diff(positions) < 0).sum())
    if backwards and (np.diff(positions) <= 0).all():
        return True
    return backwards >= max(2, len(positions) / 4) and len(np.unique(positions)) > 0.9 * len(
        positions
    )


def _points(run: Run, index: int, metric: str) -> np.ndarray:
    segment = run.segments[index]
    points = np.empty(len(segment.rows), POINT)
    for name in ("step", "tokens", "lr", "time"):
        points[name] = segment.axes.get(name, np.nan)
    if "tokens" not in segment.axes and "samples" in segment.axes:
        points["tokens"] = segment.axes["samples"] * run.plan.get("sequence_length", np.nan)
    points["loss"], points["row"], points["segment"] = (
        segment.metrics.get(metric, np.nan),
        segment.rows,
        index,
    )
    return points


def _refuse_negative(run: Run, metric: str, rows: np.ndarray) -> None:
    negative = rows[(rows["loss"] < 0) & (rows["loss"] > -_STORED_INFINITY)]
    if len(negative):
        raise InputError(
            f"{run.place(negative[0])}, column {metric!r}: {negative[0]['loss']:g} is not a positive loss. "
            "Correct it, or leave the cell blank.",
            code="negative_loss",
        )
    rows["loss"][rows["loss"] < 0] = LOGGED_NAN


def _axis(run: Run, rows: np.ndarray) -> str | None:
    """What orders the run: steps, unless tokens place more of its losses."""
    is_logged = ~np.isnan(rows["loss"])
    counts = is_logged if is_logged.any() else ~is_logged
    steps, tokens = ((counts & ~np.isnan(rows[name])).sum() for name in ("step", "tokens"))
    if (
        0 < steps < counts.sum() and tokens and "batch_tokens" in run.plan
    ):  # some rows give one, some the other
        rows["tokens"] = np.where(
            np.isnan(rows["tokens"]), tokens_at(rows["step"], run.plan), rows["tokens"]
        )
        return "tokens"
    return "tokens" if tokens > steps else "step" if steps else None


def _drop_unplaced(run: Run, rows: np.ndarray, axis: str, tally: Tally) -> np.ndarray:
    unplaced = np.isnan(rows[axis])
    lost = rows[unplaced & ~np.isnan(rows["loss"])]
    if len(lost) and run.segments[lost[0]["segment"]].blanks == "checkpoints" and run.plan:
        raise InputError(
            f"{run.place(lost[0])}, column {axis!r}: it is blank, though other rows of {run.label} have one. "
            "Fill it in, or remove the row.",
            code="blank_cell",
        )
    return tally.drop("unplaced_points", run, rows, unplaced)


def _bounds(run: Run, rows: np.ndarray) -> list[tuple[Segment, int, int]]:
    bounds = np.searchsorted(rows["segment"], np.arange(len(run.segments) + 1))
    return list(zip(run.segments, bounds, bounds[1:], strict=False))


def _in_write_order(run: Run, rows: np.ndarray, axis: str, tally: Tally) -> np.ndarray:
    """Sort the rows of each table whose order says nothing about time."""
    for segment, start, end in _bounds(run, rows):
        part = rows[start:end]
        if segment.order == "log" or (np.diff(part[axis]) >= 0).all():
            continue
        logged = part[~np.isnan(part["loss"])]
        if segment.order == "either" and _is_shuffled(logged[axis]):
            tally.count("sorted_rows", run, logged)
        elif segment.order == "either":
            continue
        part[:] = part[np.argsort(part[axis], kind="stable")]
    return rows


def _purged(run: Run, rows: np.ndarray, axis: str) -> np.ndarray:
    """The rows that a later launch declared void, or went back behind before it logged the metric."""
    purged = np.zeros(len(rows), bool)
    for segment, start, end in _bounds(run, rows):
        for row, step in segment.table.purges:
            before = start + np.searchsorted(rows["row"][start:end], row)
            purged[:before] |= rows["step"][:before] >= step
        logged = np.flatnonzero(~np.isnan(rows["loss"][start:end])) if start else np.empty(0, int)
        if len(logged):
            resumed = _replayed_from(
                rows[axis][start - 1], rows[axis][start : start + logged[0] + 1]
            )
            purged[:start] |= rows[axis][:start] >= resumed
    return purged


def _resolve(run: Run, rows: np.ndarray, axis: str, tally: Tally) -> np.ndarray:
    logged = np.flatnonzero(~np.isnan(rows["loss"]))
    points = rows[logged]
    if not len(points):
        return points
    if (points[axis][1:] == 0).any() and points[axis].any():
        # A restart from step 0 begins with an untrained loss; validate() on a new trainer logs a trained one there.
        first = int(np.argmax(points[axis] > 0))
        is_last = np.append(points[axis][1:] == 0, True) | (
            np.append(points[axis][1:], 0) > points[axis][first]
        )
        is_late = (np.arange(len(points)) > first) & (points[axis] == 0) & is_last
        is_late &= (points["loss"] > 0) & (points["loss"] <= points["loss"][first])
        points = tally.drop("late_evaluation", run, points, is_late)
    points = tally.drop(
        "repeated_checkpoint", run, points, np.append(np.diff(points[axis]) == 0, False)
    )
    last, since = points[axis][-1], rows[axis][logged[-1] + 1 :]
    # A table's blank rows are plans, not things written.
    is_catching_up = run.segments[-1].blanks != "checkpoints" and len(since) and since[-1] < last
    stands = surviving(points[axis]) & (
        points[axis] < (_replayed_from(last, since) if is_catching_up else np.inf)
    )
    return tally.drop("rolled_back", run, points, ~stands)


def _final_loss(run: Run, metric: str, points: np.ndarray, tally: Tally) -> np.ndarray:
    if len(points) > 2 or (len(points) > 1 and not run.plan):
        raise InputError(
            f"{run.place(points[1])}: {run.label} has {len(points):,} values of {metric!r}, but no `step` or "
            "`tokens` column says when. Add one, or give each finished run its own name.",
            code="no_steps",
        )
    return tally.drop("repeated_checkpoint", run, points, np.arange(len(points)) < len(points) - 1)


def _fill_from_other_rows(
    run: Run, name: str, points: np.ndarray, rows: np.ndarray, tally: Tally
) -> None:
    """Trainers log tokens, the time and the learning rate in records of their own, and not at every step."""
    missing = np.isnan(points[name])
    if name == "time":
        missing &= ~np.isnan(points["loss"])
    known = rows[~np.isnan(rows[name]) & (rows["step"] > 0)] if missing.any() else rows[:0]
    if not len(known):
        return
    known, at = known[surviving(known["step"])], points["step"][missing]
    if name == "time":
        points[name][missing] = np.interp(at, known["step"], known[name], left=np.nan, right=np.nan)
        return
    if name == "tokens":
        points[name][missing] = tokens_between(at, known["step"], known[name], run.plan)
    else:
        points[name][missing] = np.interp(at, known["step"], known[name])
    tally.count(f"interpolated_{name}", run, points[missing][~np.isin(at, known["step"])])


def _count_tokens(run: Run, points: np.ndarray, tally: Tally) -> None:
    counted_up = tokens_at(points["step"], run.plan)
    logged = points["tokens"]
    replaced = np.isnan(logged)
    if run.trust_steps:
        gap = np.abs(logged - counted_up)
        # Being one step apart only means that the log counts its steps from 0.
        disagree = gap > np.maximum(0.01 * counted_up, 1.5 * run.plan["batch_tokens"])
        tally.count("tokens_overruled", run, points[disagree])
        replaced |= (
            ~np.isnan(counted_up) if disagree.any() else gap < 1e-6 * counted_up
        )  # float32's rounding
    points["tokens"][replaced] = counted_up[replaced]
