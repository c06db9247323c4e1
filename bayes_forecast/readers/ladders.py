"""From runs as gathered to a validated ladder."""

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.readers.cleaning import (
    POINT,
    Run,
    Tally,
    clean,
    convert_perplexity,
    unit_notes,
    usable_for_fitting,
)
from bayes_forecast.readers.gathering import Gathered
from bayes_forecast.readers.names import counted, listing
from bayes_forecast.readers.plans import check_plan, in_tokens, past_the_end, plan_columns, tokens_at, tokens_between
from bayes_forecast.readers.table import Plan
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import CHECKPOINT_NUMBERS, Ladder, complete_columns

_HOW_TO_ADD = "Add it to the table, or to a ladder.toml, which `bayes-forecast init` drafts from logs."


def build_ladder(gathered: Gathered, metric: str) -> tuple[Ladder, str | None]:
    """The cleaned runs, and what still keeps them from being fitted, if anything. Wrong values raise."""
    tally, notes = Tally(), list(gathered.notes)
    curves, rises = {}, []
    for run in gathered.runs:
        points = clean(run, metric, tally) if run.segments else np.empty(0, POINT)
        if gathered.perplexity:
            convert_perplexity(run, metric, points)
        if len(finite := points["loss"][np.isfinite(points["loss"])]) > 2:
            rises.append(finite[-1] > finite[0])
        curves[run] = usable_for_fitting(run, points, tally)
    empty = [run.name for run, points in curves.items() if not len(points)]
    if len(empty) == len(curves):
        raise InputError(" ".join([f"{gathered.origin} has no usable value of {metric!r}.", *tally.sentences()]))
    curves = {run: curves[run] for run in sorted(curves, key=lambda run: run.name) if len(curves[run])}
    finals_only = all(len(points) == 1 for points in curves.values())
    plans = {run.name: _settle_length(run, points, finals_only, tally) for run, points in curves.items()}
    for run, points in curves.items():
        _check_run(gathered.origin, run, plans[run.name], points, notes)
    notes += tally.sentences()
    if empty:
        notes.append(f"Left out {counted(len(empty), 'run')} without a usable loss: {listing(empty)}.")

    columns = {name: np.concatenate([points[name] for points in curves.values()]) for name in CHECKPOINT_NUMBERS}
    if not np.isnan(columns["lr"]).all() and not any(np.ptp(points["lr"]) > 0 for points in curves.values()):
        notes.append("Left out `lr`: it never changes within a run, so it is a setting, not the logged rate.")
        del columns["lr"]
    notes += unit_notes(metric, columns["loss"], converted=gathered.perplexity)
    codes = np.repeat(np.arange(len(curves)), [len(points) for points in curves.values()])
    rows = pd.DataFrame({"run": pd.Categorical.from_codes(codes, list(plans)), **columns}, copy=False)
    table = pd.DataFrame([plan_columns(plan) for plan in plans.values()], index=list(plans))
    ladder = Ladder(*complete_columns(table, rows), metric, tuple(dict.fromkeys(notes)))
    if len(rises) > 1 and all(rises):
        return ladder, f"{gathered.origin}: {metric!r} rises in every run. Choose a loss with --metric."
    return ladder, _missing(gathered.origin, curves, plans) or _one_rung(gathered.origin, ladder, empty)


def _settle_length(run: Run, points: np.ndarray, finals_only: bool, tally: Tally) -> Plan:
    """The run's plan in tokens. Fills in the points' tokens where the plan implies them."""
    plan = in_tokens(run.plan)
    steps, tokens = points["step"], points["tokens"]
    if np.isnan(tokens).all() and {"total_tokens", "total_steps"} <= set(plan) and not np.isnan(steps).any():
        plan = in_tokens(plan | {"batch_tokens": plan["total_tokens"] / plan["total_steps"]})
        tokens[:] = tokens_at(steps, plan)
        tally.count("Assumed equal steps, from total_tokens and total_steps, for {}", run, points)
    if not np.isnan(steps + tokens).any():
        for length in ("total", "warmup"):
            if f"{length}_steps" in plan and f"{length}_tokens" not in plan:
                last = np.array([plan[f"{length}_steps"] + plan.get("first_step", 1) - 1])
                plan[f"{length}_tokens"] = float(tokens_between(last, steps, tokens, plan)[0])
                tally.count(f"Turned {length}_steps into tokens at the rate logged for {{}}", run, points)
    if np.isnan(steps).all() and np.isnan(tokens).all():
        tokens[:] = plan.get("total_tokens", np.nan)
    elif finals_only and np.isnan(tokens[0]) != ("total_tokens" not in plan):
        tokens[0] = plan.setdefault("total_tokens", float(tokens[0]))
        tally.count("Took {} as final, each being its run's only one", run, points)
    return plan


def _check_run(origin: str, run: Run, plan: Plan, points: np.ndarray, notes: list[str]) -> None:
    check_plan(f"{origin}, {run.label}", plan)
    tokens, planned = points["tokens"], plan.get("total_tokens", np.nan)
    if len(stalled := np.flatnonzero(np.diff(tokens) <= 0)):
        raise InputError(
            f"{run.place(points[stalled[0] + 1])}, column 'tokens': the count of {run.label} does not "
            "grow with its steps. Correct it, or give batch_tokens in a ladder.toml, which overrules it."
        )
    if tokens[-1] > planned:
        is_rounded = planned == float(f"{planned:.4g}") and tokens[-1] < 1.005 * planned
        if not is_rounded and tokens[-1] > (1 + 1e-6) * planned:
            first = points[np.argmax(tokens > planned)]
            raise past_the_end(run.place(first), run.name, first["tokens"], planned)
        plan["total_tokens"] = float(tokens[-1])
        notes.append(f"Took the total_tokens of {run.label} to be {tokens[-1]:,.0f}, rounded to {planned:,.0f}.")
    if tokens[-1] < 0.02 * planned:
        notes.append(
            f"The log of {run.label} ends at {tokens[-1] / planned:.2%} of its planned length. "
            "If it went further, check its tokens per step, and that its steps are optimizer steps."
        )
    if "warmup_steps" in plan and "warmup_tokens" not in plan:
        notes.append("Left out warmup_steps, which needs batch_tokens.")
    for name in ("params", "total_tokens"):
        if plan.get(name, np.inf) < 1e4:
            notes.append(f"Some {name} are under {format_count(1e4)}. If they are in millions, write 61M, not 61.")


def _missing(origin: str, curves: dict[Run, np.ndarray], plans: dict[str, Plan]) -> str | None:
    for run, points in curves.items():
        plan = plans[run.name]
        is_final = len(points) == 1 and "total_flops" in plan and np.isnan(points[0]["step"])
        if not {"params", "total_flops"} & set(plan):
            lack = "`params`, its active parameters (or `total_flops`)"
        elif np.isnan(points["tokens"]).any() and not np.isnan(points["step"]).all():
            lack = "`batch_tokens` to turn its steps into tokens"
        elif "total_tokens" not in plan and not (is_final and np.isnan(points[0]["tokens"])):
            lack = "`total_tokens`, its planned length, which its last step does not tell"
        else:
            continue
        place = run.place(points[0]) if run.segments[0].plan else origin
        return f"{place}: {run.label} has no {lack}. {_HOW_TO_ADD}"
    return None


def _one_rung(origin: str, ladder: Ladder, empty: list[str]) -> str | None:
    if len(ladder.plans.drop_duplicates(["params", "total_tokens", "total_flops"])) > 1:
        return None
    others = f"; no usable loss in {listing(empty)}" if empty else ""
    names = listing(name or "its one run" for name in ladder.plans.index)
    return f"{origin} has one rung only ({names}{others}), which cannot show how loss scales. Add runs of another size."
