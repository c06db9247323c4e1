"""The one step that every source passes through: from a run as logged to one point per checkpoint."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.readers.cells import LOGGED_NAN
from bayes_forecast.readers.log import Segment
from bayes_forecast.readers.names import counted, listing
from bayes_forecast.readers.plans import tokens_at, tokens_between
from bayes_forecast.readers.restarts import is_shuffled, resumed_at, surviving
from bayes_forecast.readers.table import Plan

POINT = np.dtype([(name, float) for name in ("step", "tokens", "lr", "loss")] + [("row", int), ("segment", int)])
_STORED_INFINITY = 3.4e38  # MLflow stores infinity as the largest float; this is float32's
_DIVERGED = 1.25  # times the run's best loss
_SUSPECT_PERPLEXITY = 12.0  # guessing among 160,000 tokens has a loss of 12 nats


@dataclass(frozen=True, eq=False)
class Run:
    """A run's launches, oldest first, and its plan."""

    name: str
    segments: list[Segment]
    plan: Plan = field(default_factory=dict)
    trust_steps: bool = False  # whether the user's tokens per step overrule a logged token count

    @property
    def label(self) -> str:
        return f"run {self.name!r}" if self.name else "the run"

    def place(self, point: np.void) -> str:
        return self.segments[point["segment"]].place(point["row"])


class Tally:
    """Counts what is done to points, and says it in one sentence for each cause."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = {}
        self._first: dict[str, str] = {}

    def count(self, sentence: str, run: Run, points: np.ndarray) -> None:
        """`sentence` has {} where the number of points goes."""
        if len(points):
            self._counts.setdefault(sentence, Counter())[run.name] += len(points)
            self._first.setdefault(sentence, run.place(points[0]))

    def drop(self, cause: str, run: Run, points: np.ndarray, dropped: np.ndarray) -> np.ndarray:
        if not dropped.any():
            return points
        self.count(f"Dropped {{}} {cause}", run, points[dropped])
        return points[~dropped]

    def sentences(self) -> list[str]:
        sentences = []
        for sentence, runs in self._counts.items():
            shares = listing((f"{name}: {count:,}" for name, count in runs.items() if name), 6)
            place = f"{shares}{'; ' * bool(shares)}{'first ' * (runs.total() > 1)}at {self._first[sentence]}"
            sentences.append(f"{sentence.replace('{}', counted(runs.total(), 'point'))} ({place}).")
        return sentences


def clean(run: Run, metric: str, tally: Tally, *, live: bool = False) -> np.ndarray:
    """The run's points in order, with tokens where known. A failed one has an infinite or zero loss.

    In a `live` log, a table's blank rows after the last loss follow, with a NaN loss.
    """
    rows = np.concatenate([_points(run, index, metric) for index in range(len(run.segments))])
    blanks = np.array([segment.blanks for segment in run.segments])
    # Pipeline ranks without a loss print -1, at steps that other ranks log properly.
    rows = tally.drop("with the placeholder loss -1", run, rows, rows["loss"] == -1)
    _refuse_negative(run, metric, rows)
    axis = _axis(run, rows)
    if axis:
        rows = _in_write_order(run, _drop_unplaced(run, rows, axis, tally), axis, tally)
    is_blank = np.isnan(rows["loss"])
    points = _resolve(run, rows, axis, tally) if axis else _final_loss(run, metric, rows[~is_blank], tally)
    if is_blank.any():
        gaps = rows[is_blank & (blanks != "other series")[rows["segment"]]]
        ahead = np.zeros(len(gaps), bool)
        if live:
            beyond = ~(gaps[axis] <= points[axis].max(initial=-np.inf)) if axis else not len(points)
            ahead = beyond & (blanks == "checkpoints")[gaps["segment"]]
        tally.count("Skipped {} where the loss is blank", run, gaps[~ahead])
        points = np.concatenate([points, gaps[ahead]])
    if axis == "step":
        for name in ("tokens",) if live else ("tokens", "lr"):
            _fill_from_other_rows(run, name, points, rows, tally)
    _count_tokens(run, points, tally)
    points["loss"][points["loss"] >= _STORED_INFINITY] = np.inf
    untrained = (points["step"] == 0) | (points["tokens"] == 0)
    if not axis or (len(rows) == 1 and run.plan and untrained.any()):
        _refuse_untrained(run, points[untrained])
    return tally.drop("at step 0, before any training", run, points, untrained)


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
            cause = f"after a divergence, from which the loss stays over {_DIVERGED - 1:.0%} above its best"
            points = tally.drop(cause, run, points, np.arange(len(points)) > end)
    points = tally.drop("with the placeholder loss 0", run, points, points["loss"] == 0)
    points = tally.drop("whose loss was logged as NaN", run, points, points["loss"] == LOGGED_NAN)
    return tally.drop("whose loss is infinite or a stand-in such as 1.8e308", run, points, np.isinf(points["loss"]))


def convert_perplexity(run: Run, metric: str, points: np.ndarray) -> None:
    """Replace each perplexity by its logarithm, in place."""
    real = points["loss"] > 0
    if len(low := points[real & (points["loss"] <= 1)]):
        raise InputError(
            f"{run.place(low[0])}, column {metric!r}: {low[0]['loss']:g} is not a perplexity, which "
            "is above 1. If it is a loss, leave out --perplexity."
        )
    points["loss"][real] = np.log(points["loss"][real])


def unit_notes(metric: str, losses: np.ndarray, *, converted: bool) -> list[str]:
    if converted:
        return [f"Converted {counted(len(losses), 'value')} of {metric!r} from perplexity to loss in nats."]
    named = "ppl" in metric.lower() or "perplex" in metric.lower()
    lowest = losses.min(initial=np.inf)
    if _SUSPECT_PERPLEXITY < lowest < np.inf or (named and 4 < lowest < np.inf):
        return [f"{metric!r} looks like a perplexity (at best {lowest:.4g}). If so, pass --perplexity."]
    return []


def _points(run: Run, index: int, metric: str) -> np.ndarray:
    segment = run.segments[index]
    points = np.empty(len(segment.rows), POINT)
    for name in ("step", "tokens", "lr"):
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
    if len(negative := rows[(rows["loss"] < 0) & (rows["loss"] > -_STORED_INFINITY)]):
        raise InputError(
            f"{run.place(negative[0])}, column {metric!r}: {negative[0]['loss']:g} is not a positive loss. "
            "Correct it, or leave the cell blank."
        )
    rows["loss"][rows["loss"] < 0] = LOGGED_NAN


def _refuse_untrained(run: Run, points: np.ndarray) -> None:
    if len(points):
        column = "tokens" if points[0]["tokens"] == 0 else "step"
        raise InputError(
            f"{run.place(points[0])}, column {column!r}: the only row of {run.label} is at 0. "
            "Give a positive number, or remove the row."
        )


def _axis(run: Run, rows: np.ndarray) -> str | None:
    """What orders the run: steps, unless tokens place more of its losses."""
    is_logged = ~np.isnan(rows["loss"])
    counts = is_logged if is_logged.any() else ~is_logged
    steps, tokens = ((counts & ~np.isnan(rows[name])).sum() for name in ("step", "tokens"))
    if 0 < steps < counts.sum() and tokens and "batch_tokens" in run.plan:  # some rows give one, some the other
        rows["tokens"] = np.where(np.isnan(rows["tokens"]), tokens_at(rows["step"], run.plan), rows["tokens"])
        return "tokens"
    return "tokens" if tokens > steps else "step" if steps else None


def _drop_unplaced(run: Run, rows: np.ndarray, axis: str, tally: Tally) -> np.ndarray:
    unplaced = np.isnan(rows[axis])
    if not unplaced.any():
        return rows
    lost = rows[unplaced & ~np.isnan(rows["loss"])]
    if len(lost) and run.segments[lost[0]["segment"]].blanks == "checkpoints" and run.plan:
        raise InputError(
            f"{run.place(lost[0])}, column {axis!r}: it is blank, though other rows of {run.label} have one. "
            "Fill it in, or remove the row."
        )
    tally.count(f"Dropped {{}} with no {axis}", run, lost)
    return rows[~unplaced]


def _in_write_order(run: Run, rows: np.ndarray, axis: str, tally: Tally) -> np.ndarray:
    """Sort the rows of each table whose order says nothing about time."""
    bounds = np.searchsorted(rows["segment"], np.arange(len(run.segments) + 1))
    for segment, start, end in zip(run.segments, bounds, bounds[1:], strict=False):
        part = rows[start:end]
        if segment.order == "log" or (np.diff(part[axis]) >= 0).all():
            continue
        logged = part[~np.isnan(part["loss"])]
        if segment.order == "either" and is_shuffled(logged[axis]):
            tally.count("Sorted {} that were out of order, rather than take them for restarts", run, logged)
        elif segment.order == "either":
            continue
        part[:] = part[np.argsort(part[axis], kind="stable")]
    return rows


def _resolve(run: Run, rows: np.ndarray, axis: str, tally: Tally) -> np.ndarray:
    logged = np.flatnonzero(~np.isnan(rows["loss"]))
    points = rows[logged]
    if not len(points):
        return points
    repeated = np.append(np.diff(points[axis]) == 0, False)
    points = tally.drop("whose checkpoint is given again later", run, points, repeated)
    since = rows[logged[-1] + 1 :]
    if run.segments[-1].blanks == "checkpoints":  # these are plans, not things written
        since = since[:0]
    stands = surviving(points[axis]) & (points[axis] < resumed_at(points[axis][-1], since[axis]))
    return tally.drop("that a restart or rollback replaced", run, points, ~stands)


def _final_loss(run: Run, metric: str, points: np.ndarray, tally: Tally) -> np.ndarray:
    if len(points) > 2 or (len(points) > 1 and not run.plan):
        raise InputError(
            f"{run.place(points[1])}: {run.label} has {len(points):,} values of {metric!r}, but no `step` or "
            "`tokens` column says when. Add one, or give each finished run its own name."
        )
    return tally.drop("whose checkpoint is given again later", run, points, np.arange(len(points)) < len(points) - 1)


def _fill_from_other_rows(run: Run, name: str, points: np.ndarray, rows: np.ndarray, tally: Tally) -> None:
    """Trainers log tokens and the learning rate in records of their own, and not at every step."""
    missing = np.isnan(points[name])
    if not missing.any() or not len(known := rows[~np.isnan(rows[name]) & (rows["step"] > 0)]):
        return
    known, at = known[surviving(known["step"])], points["step"][missing]
    if name == "tokens":
        points[name][missing] = tokens_between(at, known["step"], known[name], run.plan)
    else:
        points[name][missing] = np.interp(at, known["step"], known[name])
    tally.count(f"Interpolated `{name}` for {{}}", run, points[missing][~np.isin(at, known["step"])])


def _count_tokens(run: Run, points: np.ndarray, tally: Tally) -> None:
    counted_up = tokens_at(points["step"], run.plan)
    logged = points["tokens"]
    replaced = np.isnan(logged)
    if run.trust_steps:
        gap = np.abs(logged - counted_up)
        # Being one step apart only means that the log counts its steps from 0.
        disagree = gap > np.maximum(0.01 * counted_up, 1.5 * run.plan["batch_tokens"])
        tally.count("Used batch_tokens for {} whose logged token count disagrees", run, points[disagree])
        replaced |= ~np.isnan(counted_up) if disagree.any() else gap < 1e-6 * counted_up  # float32's rounding
    points["tokens"][replaced] = counted_up[replaced]
