"""The one step that every source passes through: from a run as logged to a point a checkpoint."""

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.readers.names import names_evaluation
from bayes_forecast.readers.plans import tokens_at, tokens_between
from bayes_forecast.readers.points import Points
from bayes_forecast.readers.restarts import (
    one_for_each_checkpoint,
    without_abandoned,
    without_evaluation_batches,
    without_held_values,
)
from bayes_forecast.readers.table import LOGGED_NAN
from bayes_forecast.readers.wanted import how_to_name

_STORED_INFINITY = 3.4e38  # MLflow stores infinity as the largest float; this is float32's
_FLOAT32_ROUNDING = 1e-6  # derived: the share by which an event file's token count may be off
# Judgements, all of these.
_NO_LOSS = 1e9  # no loss is as large
_ROUND_PLACEHOLDERS = [10.0**power - less for power in range(3, 10) for less in (0, 1)]
_DIVERGED = 1.25  # times the run's best loss
_SAME_COUNT = 0.01  # the share by which two counts of tokens agree
_SAME_RATE = 0.1  # the share by which two rates agree, from counts that may be rounded
_MOST_STEPS = 1e8  # no run has taken more
_MOST_FIRST_STEP = 1e4
_LEAST_CALLS = 5  # evaluations, from which their spacing says anything
# W&B's own step, between evaluations, if each follows a round number of training logs.
_CALLS_BETWEEN = (1, 11, 21, 26, 41, 51, 101, 201, 251, 501, 1001)


def clean(points: Points, *, live: bool = False, perplexity: bool = False) -> np.ndarray:
    """The run's points in order, with tokens where known. A failed one is infinite or zero.

    In a `live` log, a table's blank rows after the last loss follow, with a NaN loss.
    """
    rows = points.rows()
    if points.is_loss:
        rows = _as_losses(points, rows, perplexity=perplexity)
    axis = _axis(points, rows)
    if axis:
        rows = _without_unplaced(points, rows, axis)
        rows = without_evaluation_batches(points, rows)
        rows = without_abandoned(points, rows, axis)
    is_blank = np.isnan(rows["loss"])
    logged = rows[~is_blank] if is_blank.any() else rows
    if not axis:
        _refuse_several_finals(points, logged)
    found = one_for_each_checkpoint(points, logged, axis)
    if points.is_loss:
        found = without_held_values(points, found, rows)
    if is_blank.any():
        found = np.concatenate([found, _rows_to_forecast(points, rows, found, axis, live=live)])
    if axis == "step":
        _refuse_other_axes(points, found)
        _take_logged_tokens(points, found, rows)
        _fill_from_other_rows(points, found, rows, "time" if live else "lr")
    _count_tokens(points, found)
    return _without_step_zero(points, found, is_only_row=not axis or len(rows) == 1)


def usable_for_fitting(points: Points, found: np.ndarray) -> np.ndarray:
    """Without failed evaluations, and without the tail of a run that diverged for good."""
    loss = found["loss"]
    good = np.flatnonzero(np.isfinite(loss) & (loss > 0))
    if len(good) > 2 and loss[good[-1]] > _DIVERGED * loss[good].min():
        # A median, so that one lucky batch does not set the standard.
        window = 5 if len(good) > 10 else 1
        best = pd.Series(loss[good]).rolling(window, center=True, min_periods=1).median().min()
        end = good[loss[good] <= _DIVERGED * best][-1]
        if end < good[-1] and not _is_planned_rise(points, found[end + 1]):
            found = points.drop("diverged_tail", found, np.arange(len(found)) > end)
    found = points.drop("zero_loss", found, found["loss"] == 0)
    found = points.drop("nan_loss", found, found["loss"] == LOGGED_NAN)
    return points.drop("infinite_loss", found, np.isinf(found["loss"]))


def _is_planned_rise(points: Points, first_above: np.void) -> bool:
    """A run that goes over its data again may overfit, and that is what it is there to show."""
    plan = points.run.plan
    unique = plan.get("total_tokens", np.nan) / plan.get("epochs", np.nan)
    return bool(first_above["tokens"] > plan.get("unique_tokens", unique))


def _as_losses(points: Points, rows: np.ndarray, *, perplexity: bool) -> np.ndarray:
    # Pipeline ranks without a loss print -1, at steps that other ranks log properly.
    rows = points.drop("placeholder_loss", rows, rows["loss"] == -1)
    loss = rows["loss"]
    negative = rows[(loss < 0) & (loss > -_STORED_INFINITY)]
    if len(negative):
        raise InputError(
            f"{points.place(negative[0])}, column {points.metric!r}: {negative[0]['loss']:g} is "
            "not a positive loss. Correct it, or leave the cell blank.",
            code="negative_loss",
        )
    loss[loss < 0] = LOGGED_NAN
    loss[loss >= _STORED_INFINITY] = np.inf
    by_name = [points.metric in launch.perplexities for launch in points.run.launches]
    in_nats = ~(np.array(by_name, bool) | perplexity)
    rows = _without_placeholders(points, rows, in_nats)
    loss = rows["loss"]
    is_perplexity = ~in_nats[rows["launch"]] & (loss > 0)
    too_low = rows[is_perplexity & (loss <= 1)]
    if len(too_low):
        remedy = f"leave out {option('perplexity', True)}" if perplexity else "rename the column"
        raise InputError(
            f"{points.place(too_low[0])}, column {points.metric!r}: {too_low[0]['loss']:g} is not "
            f"a perplexity, which is above 1. If it is a loss, {remedy}.",
            code="not_a_perplexity",
        )
    loss[is_perplexity] = np.log(loss[is_perplexity])
    points.count("converted_perplexity", rows[is_perplexity])
    return rows


def _without_placeholders(points: Points, rows: np.ndarray, in_nats: np.ndarray) -> np.ndarray:
    """A value such as 1e9 stands for no evaluation, before the first or as a rule between them.

    Anywhere else it is a failure. `in_nats` says which launches log no perplexity.
    """
    loss = rows["loss"]
    large = np.flatnonzero(np.isfinite(loss) & (loss >= min(_ROUND_PLACEHOLDERS)))
    is_no_loss = np.isin(loss[large], _ROUND_PLACEHOLDERS) | (loss[large] >= _NO_LOSS)
    # An untrained model's perplexity is in the thousands, and a diverged one's has no bound.
    found = large[np.where(in_nats[rows["launch"][large]], is_no_loss, loss[large] == _NO_LOSS)]
    if not len(found):
        return rows
    is_real = np.isfinite(loss) & (loss > 0)
    is_real[found] = False
    evaluations_before = np.cumsum(is_real)[found]
    is_alike = loss[found] == loss[found[0]]
    gaps_filled = len(np.unique(evaluations_before[is_alike]))
    is_the_rule = gaps_filled > max(1, is_real.sum() / 2)
    is_dropped = np.zeros(len(rows), bool)
    is_dropped[found] = (evaluations_before == 0) | (is_alike & is_the_rule)
    loss[found] = np.inf
    return points.drop("placeholder_loss", rows, is_dropped)


def _axis(points: Points, rows: np.ndarray) -> str | None:
    """What orders the run: steps, unless tokens place more of its losses."""
    is_counted = ~np.isnan(rows["loss"])
    if not is_counted.any():
        is_counted = ~is_counted
    steps = rows["step"][is_counted]
    tokens = rows["tokens"][is_counted]
    step_count = np.count_nonzero(~np.isnan(steps))
    token_count = np.count_nonzero(~np.isnan(tokens))
    plan = points.run.plan
    if 0 < step_count < len(steps) and token_count and "batch_tokens" in plan:
        lacks_tokens = np.isnan(rows["tokens"])  # some rows give one, and some the other
        rows["tokens"][lacks_tokens] = tokens_at(rows["step"][lacks_tokens], plan)
        return "tokens"
    begins_again = np.any((steps[1:] <= steps[:1]) & (np.diff(steps) < 0))
    if begins_again and np.all(np.diff(tokens) > 0):
        points.count("steps_began_again", rows[is_counted])
        rows["step"] = np.nan
        return "tokens"
    if token_count > step_count:
        return "tokens"
    return "step" if step_count else None


def _without_unplaced(points: Points, rows: np.ndarray, axis: str) -> np.ndarray:
    is_unplaced = np.isnan(rows[axis])
    lost = rows[is_unplaced & ~np.isnan(rows["loss"])]
    run = points.run
    if len(lost) and run.launches[lost[0]["launch"]].blanks == "checkpoints" and run.plan:
        raise InputError(
            f"{points.place(lost[0])}, column {axis!r}: it is blank, though other rows of "
            f"{run.label} have one. Fill it in, or remove the row.",
            code="blank_cell",
        )
    return points.drop("unplaced_points", rows, is_unplaced)


def _refuse_several_finals(points: Points, logged: np.ndarray) -> None:
    most = 2 if points.run.plan else 1
    if len(logged) > most and not points.repeats:
        raise InputError(
            f"{points.place(logged[1])}: {points.run.label} has {len(logged):,} values of "
            f"{points.metric!r}, but no `step` or `tokens` column says when. Add one, or give "
            "each finished run its own name.",
            code="no_steps",
        )


def _rows_to_forecast(
    points: Points, rows: np.ndarray, found: np.ndarray, axis: str | None, *, live: bool
) -> np.ndarray:
    """A live table's blank rows past its last loss. Its other blanks are counted."""
    meanings = np.array([launch.blanks for launch in points.run.launches])
    blank = rows[np.isnan(rows["loss"]) & (meanings != "other series")[rows["launch"]]]
    is_ahead = np.full(len(blank), not len(found))
    if axis:
        is_ahead = blank[axis] > found[axis].max(initial=-np.inf)
    is_ahead &= live & (meanings == "checkpoints")[blank["launch"]]
    points.count("blank_loss", blank[~is_ahead])
    return blank[is_ahead]


def _refuse_other_axes(points: Points, found: np.ndarray) -> None:
    """Refuse a step that looks like tokens, or like W&B's count of the calls to `log`."""
    steps = found["step"][found["step"] > 0]
    if not len(steps):
        return
    launch = points.run.launches[found["launch"][-1]]
    if not launch.step_name or not np.isnan(found["tokens"]).all():
        return
    confirm = how_to_name("step", launch.step_name)
    if steps[0] > _MOST_FIRST_STEP and steps[-1] > _MOST_STEPS:
        raise InputError(
            f"{points.place(found[-1])}: a step of {steps[-1]:,.0f} looks like a count of tokens. "
            f"If it is, say so with {how_to_name('tokens', launch.step_name)}; if it is the "
            f"optimizer's step, with {confirm}.",
            code="step_axis",
        )
    if launch.has_wandb_step and _counts_calls(points, steps):
        raise InputError(
            f"{launch.table.origin}: {launch.step_name!r} goes up by {steps[1] - steps[0]:,.0f} "
            f"to {steps[-1]:,.0f}, which looks like W&B's count of log calls rather than the "
            "optimizer's step. Export the panel against the trainer's step or tokens, or give "
            f"the run's link. If it is the optimizer's step, say so with {confirm}.",
            code="step_axis",
        )


def _counts_calls(points: Points, steps: np.ndarray) -> bool:
    if len(steps) < _LEAST_CALLS:
        return False
    plan = points.run.plan
    planned = plan.get("total_tokens", np.nan) / plan.get("batch_tokens", np.nan)
    planned = plan.get("total_steps", planned)
    if np.median(np.diff(steps)) not in _CALLS_BETWEEN or steps[-1] > planned / 2:
        return False
    # A training loss may well be logged at every step: only an export that ends early is doubted.
    is_export = not points.run.launches[0].table.is_log
    return names_evaluation(points.metric) or (is_export and steps[-1] <= planned / 2)


def _logged_by_step(rows: np.ndarray, name: str) -> np.ndarray:
    """The last row at each step that has this axis, in order of step."""
    known = rows[~np.isnan(rows[name]) & (rows["step"] > 0)]
    known = known[np.argsort(known["step"], kind="stable")]
    return known[np.diff(known["step"], append=np.inf) > 0]


def _take_logged_tokens(points: Points, found: np.ndarray, rows: np.ndarray) -> None:
    """Trainers log tokens in records of their own, rounded, or counted from each restart."""
    if np.all(np.diff(found["tokens"], prepend=-1) > 0):
        return
    known = _logged_by_step(rows, "tokens")
    if not len(known):
        return
    if points.run.launches[known["launch"][-1]].table.is_log:
        is_new = np.diff(known["tokens"], prepend=-1) != 0
        if len(known) > 1 and is_new.sum() == 1:  # the tokens of one step, not a running count
            found["tokens"] = np.nan
            return
        known = known[is_new]
    tokens = _counted_on(points, known)
    is_placed = found["step"] > 0
    steps = found["step"][is_placed]
    found["tokens"][is_placed] = tokens_between(steps, known["step"], tokens, points.run.plan)
    points.count("interpolated_tokens", found[is_placed][~np.isin(steps, known["step"])])


def _counted_on(points: Points, known: np.ndarray) -> np.ndarray:
    """The tokens of these rows, counted on wherever they begin again at the same rate."""
    steps = np.append(0, known["step"])
    tokens = np.append(0, known["tokens"])
    rates = np.diff(tokens) / np.diff(steps)
    counted = known["tokens"].copy()
    falls = np.flatnonzero(rates < 0)
    for fall in falls:
        rate = rates[fall - 1]
        gained = rate * (steps[fall + 1] - steps[fall])
        is_from_zero = known["tokens"][fall] <= (1 + _SAME_RATE) * gained
        is_last = fall + 1 == len(rates)
        goes_on = is_from_zero if is_last else abs(rates[fall + 1] - rate) < _SAME_RATE * rate
        if goes_on:
            counted[fall:] += counted[fall - 1] + gained - counted[fall]
        elif not points.run.batch_is_given:
            raise stalled_tokens(points, known[fall])
    points.count("tokens_counted_on", known[counted != known["tokens"]])
    return counted


def stalled_tokens(points: Points, point: np.void) -> InputError:
    return InputError(
        f"{points.place(point)}, column 'tokens': the count of {points.run.label} does not grow "
        "with its steps. Correct it, or give batch_tokens in a ladder.toml, which overrules it.",
        code="stalled_tokens",
    )


def _fill_from_other_rows(points: Points, found: np.ndarray, rows: np.ndarray, name: str) -> None:
    """The time or the learning rate, where it is logged at other steps than the metric."""
    is_missing = np.isnan(found[name]) & ~np.isnan(found["loss"])
    known = _logged_by_step(rows, name) if is_missing.any() else rows[:0]
    if not len(known):
        return
    steps = found["step"][is_missing]
    if name == "time":
        found[name][is_missing] = np.interp(steps, known["step"], known[name], np.nan, np.nan)
        return
    found[name][is_missing] = np.interp(steps, known["step"], known[name])
    points.count("interpolated_lr", found[is_missing][~np.isin(steps, known["step"])])


def _count_tokens(points: Points, found: np.ndarray) -> None:
    """Count tokens from steps where none were logged, or where the user's batch denies them."""
    plan = points.run.plan
    counted = tokens_at(found["step"], plan)
    logged = found["tokens"]
    is_replaced = np.isnan(logged)
    if points.run.batch_is_given:
        gap = np.abs(logged - counted)
        # Being one step apart only means that the log counts its steps from 0.
        disagrees = gap > np.maximum(_SAME_COUNT * counted, 1.5 * plan["batch_tokens"])
        if disagrees.any() and not _is_end_of_ramp(points, found):
            points.count("tokens_overruled", found[disagrees])
            is_replaced |= ~np.isnan(counted)
        elif not disagrees.any():
            is_replaced |= gap < _FLOAT32_ROUNDING * counted
    logged[is_replaced] = counted[is_replaced]


def _is_end_of_ramp(points: Points, found: np.ndarray) -> bool:
    """Whether the one batch that was given is that to which the logged tokens ramp up."""
    plan = points.run.plan
    if len(plan.get("batch_ramp", ())) > 1 or not np.all(np.diff(found["tokens"]) > 0):
        return False
    rates = np.diff(found["tokens"], prepend=0) / np.maximum(np.diff(found["step"], prepend=0), 1)
    stated = [launch.table.stated.get("batch_tokens", np.nan) for launch in points.run.launches]
    if np.isclose(rates[-1], plan["batch_tokens"], rtol=_SAME_COUNT):
        return True
    return plan["batch_tokens"] in stated and rates.max() < plan["batch_tokens"]


def _without_step_zero(points: Points, found: np.ndarray, *, is_only_row: bool) -> np.ndarray:
    is_untrained = (found["step"] == 0) | (found["tokens"] == 0)
    if is_untrained.any() and is_only_row and points.run.launches[0].plan:
        point = found[is_untrained][0]
        column = "tokens" if point["tokens"] == 0 else "step"
        raise InputError(
            f"{points.place(point)}, column {column!r}: the only row of {points.run.label} is at "
            "0. Give a positive number, or remove the row.",
            code="bad_value",
        )
    return points.drop("step_zero", found, is_untrained)
