"""From assembled runs to a ladder, or to a table of scores."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.readers.account import Account
from bayes_forecast.readers.assembly import Assembly
from bayes_forecast.readers.cleaning import clean, stalled_tokens, usable_for_fitting
from bayes_forecast.readers.names import fold, is_accuracy
from bayes_forecast.readers.plans import (
    SMALLEST_COUNT,
    check_plan,
    in_tokens,
    past_the_end,
    plan_table,
    settle_plans,
    tokens_at,
    tokens_between,
)
from bayes_forecast.readers.points import Points, Run
from bayes_forecast.readers.wanted import how_to_name
from bayes_forecast.runs.columns import Plan
from bayes_forecast.runs.runset import CHECKPOINT_NUMBERS, Ladder, RunSet, complete_columns

_SUSPECT_PERPLEXITY = 12.0  # derived: guessing among 160,000 tokens has a loss of 12 nats
# Judgements, all of these.
_SAME_COUNT = 0.01  # the share by which logged tokens agree with steps times the batch
_MOST_ROUNDING = 0.005  # the share by which a round planned length may be short
_SHORT_LOG = 0.02  # of the planned length
# Folded names of the text columns that are known to describe runs.
_DESCRIBES_RUNS = re.compile(
    r"recipe|data(set|mix)?|corpus|mix(ture)?|optimi[sz]er|arch(itecture)?|family|variant|method"
    r"|tokeni[sz]er|precision|group"
)
_HOW_TO_ADD = (
    "Add it to the table, or to a ladder.toml, which `bayes-forecast init` drafts from logs."
)


@dataclass
class _Curve:
    """A run's cleaned points, and its plan as far as it is settled."""

    points: Points
    found: np.ndarray
    plan: Plan

    @property
    def run(self) -> Run:
        return self.points.run


def build_ladder(assembly: Assembly, metric: str) -> tuple[Ladder, InputError | None]:
    """The cleaned runs, and what still keeps them from being fitted, if anything."""
    origin = assembly.origin
    account = assembly.account(metric)
    curves = []
    rises = []
    failures = {}
    for run in sorted(assembly.runs, key=lambda run: run.name):
        points = Points(run, metric, account, repeats=run.repeats)
        found = clean_losses(assembly, points)
        finite = found["loss"][np.isfinite(found["loss"])]
        if len(finite) > 2:
            rises.append(finite[-1] > finite[0])
        if is_accuracy(metric):
            found = points.drop("nan_loss", found, np.isinf(found["loss"]))
        else:
            logged = found
            found = usable_for_fitting(points, found)
            if not len(logged):
                failures[run.name] = np.nan
            elif logged["loss"][-1] != 0 and logged["loss"][-1] not in found["loss"][-1:]:
                failures[run.name] = np.inf
        curves.append(_Curve(points, found, run.plan))
    empty = [curve.run.name for curve in curves if not len(curve.found)]
    failed = [curve for curve in curves if curve.run.name in failures]
    curves = [curve for curve in curves if len(curve.found)]
    if not curves:
        message = " ".join([f"{origin} has no usable value of {metric!r}.", *account.notes()])
        raise InputError(message, code="no_usable_loss")
    _settle_lengths(curves)
    _settle_forks(origin, curves)
    notes = list(assembly.notes)
    for curve in curves:
        notes += _check_run(origin, curve)
    notes += account.notes()
    if empty:
        text = f"Left out {counted(len(empty), 'run')} without a usable loss: {listed(empty, 12)}."
        notes.append(Note(text, "silent_runs"))
    notes += _take_peak_rates(curves)
    ladder = _as_ladder(curves, metric, notes, account)
    ladder = replace(ladder, failed=_failed_runs(failed, failures))
    if is_accuracy(metric):
        return ladder, _accuracy_as_loss(origin, metric)
    if len(rises) > 1 and all(rises):
        remedy = f"Choose a loss with {option('metric', 'NAME')}."
        message = f"{origin}: {metric!r} rises in every run. {remedy}"
        return ladder, InputError(message, code="rising_metric")
    return ladder, _missing_column(assembly, curves) or _one_rung(assembly, ladder, empty)


def build_scores(assembly: Assembly, *, live: bool) -> tuple[pd.DataFrame, list[Note]]:
    """Every metric's finite values, placed as a loss would be, but with none of a loss's rules."""
    notes = list(assembly.notes)
    pieces = []
    for metric in assembly.metrics:
        account = assembly.account(metric)
        curves = []
        for run in assembly.runs:
            points = Points(run, metric, account, is_loss=False, repeats=run.repeats)
            found = clean(points)
            found = points.drop("nan_loss", found, np.isinf(found["loss"]))
            if len(found):
                curves.append(_Curve(points, found, run.plan))
        if not live:
            _settle_lengths(curves)
        for curve in curves:
            columns = {name: curve.found[name] for name in ("tokens", "step")}
            labels = {"metric": metric, "run": curve.run.name}
            pieces.append(pd.DataFrame(labels | columns | {"value": curve.found["loss"]}))
        notes += [note for note in account.notes() if note.code != "blank_loss"]
    if not pieces:
        empty = pd.DataFrame(columns=["metric", "run", "tokens", "step", "value"], dtype=float)
        pieces = [empty.astype({"metric": str, "run": str})]
    return pd.concat(pieces, ignore_index=True), list(dict.fromkeys(notes))


def without_private_columns(ladder: Ladder) -> Ladder:
    """For writing out: without text that nothing reads, being alike in all runs or in none."""
    private = []
    for name in ladder.plans[ladder.extra_columns].select_dtypes(exclude="number"):
        makes_groups = 1 < ladder.plans[name].nunique() < len(ladder.plans)
        if not makes_groups and not _DESCRIBES_RUNS.fullmatch(fold(name)):
            private.append(name)
    if not private:
        return ladder
    text = f"Did not write these columns of text, which nothing reads: {listed(private, 12)}."
    notes = (Note(text, "unwritten_columns"), *ladder.notes)
    return replace(ladder, plans=ladder.plans.drop(columns=private), notes=notes)


def clean_losses(assembly: Assembly, points: Points, *, live: bool = False) -> np.ndarray:
    try:
        return clean(points, live=live, perplexity=assembly.perplexity)
    except InputError as problem:
        if problem.code != "no_steps":
            raise
        message = f"{problem}{unread_columns(assembly, 'step')}"
        raise InputError(message, code=problem.code) from None


def unread_columns(assembly: Assembly, role: str) -> str:
    """The end of a message about a missing column."""
    if not assembly.unread:
        return ""
    return (
        f" These columns were not understood: {listed(assembly.unread, 30)}. If one of them is "
        f"`{role}`, say so with {how_to_name(role)}."
    )


def unit_notes(metric: str, losses: np.ndarray) -> list[Note]:
    lowest = losses[np.isfinite(losses)].min(initial=np.inf)
    if not _SUSPECT_PERPLEXITY < lowest < np.inf:
        return []
    text = (
        f"{metric!r} looks like a perplexity (at best {lowest:.4g}). If so, pass "
        f"{option('perplexity', True)}."
    )
    return [Note(text, "suspected_perplexity")]


def plan_at_logged_rate(points: Points, found: np.ndarray) -> Plan:
    """The run's plan in tokens. Logged tokens outrank steps times a batch that they contradict."""
    plan = dict(points.run.plan)
    known = found[~np.isnan(found["step"] + found["tokens"])]
    counted_up = tokens_at(known["step"], plan)
    slack = np.maximum(_SAME_COUNT * counted_up, 1.5 * plan.get("batch_tokens", np.nan))
    if np.all(np.abs(known["tokens"] - counted_up) <= slack):
        return in_tokens(plan)
    for length in ("total", "warmup"):
        steps = plan.get(f"{length}_steps", np.nan)
        if (steps >= 1 or steps == 0) and f"{length}_tokens" not in plan:
            last = np.array([steps + plan.get("first_step", 1) - 1])
            tokens = tokens_between(last, known["step"], known["tokens"], plan)
            plan[f"{length}_tokens"] = float(tokens[0])
            points.count(f"{length}_steps_converted", known)
    return in_tokens(plan)


def _as_ladder(curves: list[_Curve], metric: str, notes: list[Note], account: Account) -> Ladder:
    columns = {}
    for name in CHECKPOINT_NUMBERS:
        columns[name] = np.concatenate([curve.found[name] for curve in curves])
    plans = {curve.run.name: curve.plan for curve in curves}
    extras = {curve.run.name: curve.run.extras for curve in curves}
    codes = np.repeat(np.arange(len(curves)), [len(curve.found) for curve in curves])
    rows = pd.DataFrame(
        {"run": pd.Categorical.from_codes(codes, list(plans)), **columns}, copy=False
    )
    notes = list(dict.fromkeys(notes + unit_notes(metric, columns["loss"])))
    tables = complete_columns(plan_table(plans, extras), rows)
    return Ladder(*tables, metric, tuple(notes), account=account.totals(len(rows)))


def _failed_runs(curves: list[_Curve], losses: dict[str, float]) -> RunSet | None:
    """Those of these runs that state a peak rate, each with its loss as its only checkpoint."""
    plans = {}
    for curve in curves:
        plan = dict(in_tokens(curve.plan))
        rows = curve.found if len(curve.found) else curve.points.rows()
        rates = np.unique(rows["lr"][rows["lr"] > 0])
        if len(rates):
            plan.setdefault("peak_lr", float(rates[-1]))
        if len(rows) == 1 and rows["tokens"][0] > 0:  # a table of final losses
            plan.setdefault("total_tokens", float(rows["tokens"][0]))
        if "peak_lr" in plan:
            plans[curve.run.name] = plan
    if not plans:
        return None
    extras = {curve.run.name: curve.run.extras for curve in curves if curve.run.name in plans}
    ends = pd.DataFrame({"run": list(plans), "loss": [losses[name] for name in plans]})
    return RunSet(*complete_columns(plan_table(plans, extras), ends))


def _settle_lengths(curves: list[_Curve]) -> None:
    """Put each plan in tokens, and fill in the points' tokens where the plan implies them."""
    are_finals = all(len(curve.found) == 1 for curve in curves)
    for curve in curves:
        plan = plan_at_logged_rate(curve.points, curve.found)
        steps = curve.found["step"]
        tokens = curve.found["tokens"]
        has_both_lengths = "total_tokens" in plan and "total_steps" in plan
        if has_both_lengths and np.isnan(tokens).all() and not np.isnan(steps).any():
            plan["batch_tokens"] = plan["total_tokens"] / plan["total_steps"]
            tokens[:] = tokens_at(steps, plan)
            curve.points.count("equal_steps", curve.found)
        has_tokens = not np.isnan(tokens[0])
        if np.isnan(steps).all() and not has_tokens:
            tokens[:] = plan.get("total_tokens", np.nan)
        elif are_finals and has_tokens != ("total_tokens" in plan):
            tokens[0] = plan.setdefault("total_tokens", float(tokens[0]))
            curve.points.count("final_losses", curve.found)
        curve.plan = in_tokens(plan)


def _settle_forks(origin: str, curves: list[_Curve]) -> None:
    """Settle phases, and take from each fork the points of the run that it left."""
    plans = settle_plans(origin, {curve.run.name: curve.plan for curve in curves})
    for curve in curves:
        curve.plan = plans[curve.run.name]
        found = curve.found
        if np.isnan(found["step"]).all() and np.isnan(found["tokens"]).all():
            found["tokens"] = curve.plan.get("total_tokens", np.nan)  # its phases may give it
        is_shared = found["tokens"] <= curve.plan.get("fork_tokens", 0)
        if is_shared.all():
            message = f"{origin}, {curve.run.label} has no loss after its fork_tokens."
            raise InputError(message, code="bad_fork")
        curve.found = curve.points.drop("before_fork", found, is_shared)


def _take_peak_rates(curves: list[_Curve]) -> list[Note]:
    """An `lr` that never changes within a run is a setting, not the logged rate."""
    rates = [np.unique(curve.found["lr"][~np.isnan(curve.found["lr"])]) for curve in curves]
    if max(map(len, rates)) != 1:
        return []
    for curve, rate in zip(curves, rates, strict=True):
        curve.found["lr"] = np.nan
        if rate.any():
            curve.plan.setdefault("peak_lr", float(rate[0]))
    text = "Took `lr` as the peak learning rate, since it never changes within a run."
    return [Note(text, "constant_lr")]


def _check_run(origin: str, curve: _Curve) -> list[Note]:
    plan = curve.plan
    check_plan(f"{origin}, {curve.run.label}", plan)
    tokens = curve.found["tokens"]
    stalled = np.flatnonzero(np.diff(tokens) <= 0)
    if len(stalled):
        raise stalled_tokens(curve.points, curve.found[stalled[0] + 1])
    notes = []
    planned = plan.get("total_tokens", np.nan)
    if tokens[-1] > planned:
        notes.append(_stretch_rounded_length(curve))
    if tokens[-1] < _SHORT_LOG * planned:
        text = (
            f"The log of {curve.run.label} ends at {tokens[-1] / planned:.2%} of its planned "
            "length. If it went further, check its tokens per step, and that its steps are "
            "optimizer steps."
        )
        notes.append(Note(text, "short_log"))
    if "warmup_steps" in plan and "warmup_tokens" not in plan:
        notes.append(Note("Left out warmup_steps, which needs batch_tokens.", "unused_warmup"))
    for name in ("params", "total_tokens"):
        if plan.get(name, np.inf) < SMALLEST_COUNT:
            text = f"Some {name} are under 10K. If they are in millions, write 61M, not 61."
            notes.append(Note(text, "small_counts"))
    return notes


def _stretch_rounded_length(curve: _Curve) -> Note:
    """A run may end just past a planned length that was rounded, or within its last batch."""
    planned = curve.plan["total_tokens"]
    tokens = curve.found["tokens"]
    is_round = planned == float(f"{planned:.4g}")
    slack = _MOST_ROUNDING * planned if is_round else 1e-6 * planned
    last_batch = min(curve.plan.get("batch_tokens", 0), _MOST_ROUNDING * planned)
    if tokens[-1] - planned > max(slack, last_batch):
        first = curve.found[np.argmax(tokens > planned)]
        raise past_the_end(curve.run.place(first), curve.run.name, first["tokens"], planned)
    curve.plan["total_tokens"] = float(tokens[-1])
    text = (
        f"Took the total_tokens of {curve.run.label} to be {tokens[-1]:,.0f}, rounded to "
        f"{planned:,.0f}."
    )
    return Note(text, "rounded_length")


def _accuracy_as_loss(origin: str, metric: str) -> InputError:
    return InputError(
        f"{origin}: {metric!r} is an accuracy or an error rate, which does not scale as a loss "
        "does. Forecast it with `bayes-forecast accuracy` (`bf.forecast_accuracy`), or choose a "
        f"loss with {option('metric', 'NAME')}.",
        code="accuracy_metric",
    )


def _lacking(curve: _Curve) -> tuple[str, str] | None:
    """The role that a run lacks for fitting, and what it is needed for."""
    plan = curve.plan
    lacks_steps = np.isnan(curve.found["step"]).all()
    lacks_tokens = np.isnan(curve.found["tokens"]).any()
    is_by_compute = len(curve.found) == 1 and "total_flops" in plan and lacks_steps and lacks_tokens
    if "params" not in plan and "total_flops" not in plan:
        meaning = ", its active parameters (or `total_flops`)"
        if "total_params" in plan:
            meaning += f". If the model is dense, name its total with {how_to_name('params')}"
        return "params", meaning
    if lacks_tokens and not lacks_steps:
        return "batch_tokens", " to turn its steps into tokens"
    if "total_tokens" not in plan and not is_by_compute:
        return "total_tokens", ", its planned length, which its last step does not tell"
    return None


def _missing_column(assembly: Assembly, curves: list[_Curve]) -> InputError | None:
    for curve in curves:
        lacking = _lacking(curve)
        if not lacking:
            continue
        role, meaning = lacking
        run = curve.run
        place = run.place(curve.found[0]) if run.launches[0].plan else assembly.origin
        return InputError(
            f"{place}: {run.label} has no `{role}`{meaning}. "
            f"{_HOW_TO_ADD}{unread_columns(assembly, role)}",
            code="missing_column",
        )
    return None


def _one_rung(assembly: Assembly, ladder: Ladder, empty: list[str]) -> InputError | None:
    if len(ladder.plans.drop_duplicates(["params", "total_tokens", "total_flops"])) > 1:
        return None
    names = listed((name or "its one run" for name in ladder.plans.index), 12)
    if empty:
        names += f"; no usable loss in {listed(empty, 12)}"
    return InputError(
        f"{assembly.origin} has one rung only ({names}), which cannot show how loss scales. "
        f"Add runs of another size.{unread_columns(assembly, 'params')}",
        code="one_rung",
    )
