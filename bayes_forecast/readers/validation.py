"""From assembled runs to what the rest of the package takes: a ladder, a plan, a live log, scores and events."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.readers.assembly import Assembly, load
from bayes_forecast.readers.cells import LOGGED_NAN
from bayes_forecast.readers.cleaning import (
    Run,
    Tally,
    clean,
    convert_perplexity,
    unit_notes,
    usable_for_fitting,
)
from bayes_forecast.readers.names import Wanted, how_to_name, is_accuracy
from bayes_forecast.readers.plans import (
    check_plan,
    in_tokens,
    past_the_end,
    plan_columns,
    settle_plans,
    tokens_at,
    tokens_between,
)
from bayes_forecast.readers.sources import Source
from bayes_forecast.runs.columns import Plan
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import CHECKPOINT_NUMBERS, Ladder, LiveLog, RunSet, complete_columns

if TYPE_CHECKING:
    from bayes_forecast.readers.ladder_file import HeroEntry

_HOW_TO_ADD = (
    "Add it to the table, or to a ladder.toml, which `bayes-forecast init` drafts from logs."
)


def build_ladder(assembly: Assembly, metric: str) -> tuple[Ladder, InputError | None]:
    """The cleaned runs, and what still keeps them from being fitted, if anything. Wrong values raise."""
    tally, notes, origin = Tally(), list(assembly.notes), assembly.origin
    curves, rises = {}, []
    for run in assembly.runs:
        points = _clean(assembly, run, metric, tally)
        finite = points["loss"][np.isfinite(points["loss"])]
        rises += [finite[-1] > finite[0]] if len(finite) > 2 else []
        curves[run] = (
            points[np.isfinite(points["loss"])]
            if is_accuracy(metric)
            else usable_for_fitting(run, points, tally)
        )
    empty = [run.name for run, points in curves.items() if not len(points)]
    if len(empty) == len(curves):
        raise InputError(
            " ".join([f"{origin} has no usable value of {metric!r}.", *tally.notes()]),
            "no_usable_loss",
        )
    curves = {
        run: curves[run] for run in sorted(curves, key=lambda run: run.name) if len(curves[run])
    }
    plans = _settle(origin, curves, tally)
    for run, points in curves.items():
        _check_run(origin, run, plans[run.name], points, notes)
    notes += tally.notes()
    if empty:
        text = f"Left out {counted(len(empty), 'run')} without a usable loss: {listed(empty, 12)}."
        notes.append(Note(text, "silent_runs"))
    _take_peak_rates(curves, plans, notes)
    columns = {
        name: np.concatenate([points[name] for points in curves.values()])
        for name in CHECKPOINT_NUMBERS
    }
    notes += unit_notes(metric, columns["loss"], converted=assembly.perplexity)
    codes = np.repeat(np.arange(len(curves)), [len(points) for points in curves.values()])
    rows = pd.DataFrame(
        {"run": pd.Categorical.from_codes(codes, list(plans)), **columns}, copy=False
    )
    table = _plan_table(plans, {run.name: run.extras for run in curves})
    ladder = Ladder(*complete_columns(table, rows), metric, tuple(dict.fromkeys(notes)))
    if is_accuracy(metric):
        return ladder, InputError(
            f"{origin}: {metric!r} is an accuracy or an error rate, which does not scale as a loss does. Forecast it "
            "with `bayes-forecast accuracy` (`bf.forecast_accuracy`), or choose a loss with "
            f"{option('metric', 'NAME')}.",
            code="accuracy_metric",
        )
    if len(rises) > 1 and all(rises):
        message = f"{origin}: {metric!r} rises in every run. Choose a loss with {option('metric', 'NAME')}."
        return ladder, InputError(message, code="rising_metric")
    return ladder, _missing(assembly, curves, plans) or _one_rung(assembly, ladder, empty)


def build_scores(assembly: Assembly, *, live: bool) -> tuple[pd.DataFrame, list[Note]]:
    """Every metric's finite values, placed as a loss would be, but with none of the rules for losses."""
    tally, pieces = Tally(), []
    for metric in assembly.metrics:
        curves = {run: clean(run, metric, tally, is_loss=False) for run in assembly.runs}
        curves = {
            run: tally.drop("nan_loss", run, points, np.isinf(points["loss"]))
            for run, points in curves.items()
        }
        curves = {run: points for run, points in curves.items() if len(points)}
        if not live:
            _settle_lengths(curves, tally)
        for run, points in curves.items():
            values = {"tokens": points["tokens"], "step": points["step"], "value": points["loss"]}
            pieces.append(pd.DataFrame({"metric": metric, "run": run.name, **values}))
    notes = [*assembly.notes, *(note for note in tally.notes() if note.code != "blank_loss")]
    empty = pd.DataFrame(columns=["metric", "run", "tokens", "step", "value"], dtype=float)
    table = (
        pd.concat(pieces, ignore_index=True)
        if pieces
        else empty.astype({"metric": str, "run": str})
    )
    return table, list(dict.fromkeys(notes))


def build_live(assembly: Assembly, metric: str) -> LiveLog:
    tally, plans, reach, pieces = Tally(), {}, {}, []
    for run in assembly.runs:
        points = _clean(assembly, run, metric, tally, live=True)
        if (
            not run.plan
            and len(points)
            and np.isnan(points["step"]).all()
            and np.isnan(points["tokens"]).all()
        ):
            raise InputError(
                f"{assembly.origin} has no `step` or `tokens` column to say when {metric!r} was logged."
                + _unread(assembly, "step"),
                code="no_steps",
            )
        # Trainers log 0 for a window in which no loss was finite.
        tally.count("zero_as_nan", run, points[points["loss"] == 0])
        logged = ~np.isnan(points["loss"])
        loss = np.where(
            (points["loss"] == LOGGED_NAN) | (points["loss"] == 0), np.nan, points["loss"]
        )
        columns = {
            "step": points["step"],
            "tokens": points["tokens"],
            "loss": loss,
            "logged": logged,
        }
        pieces.append(
            pd.DataFrame({"run": run.name, **columns, "time": points["time"]}, index=points["row"])
        )
        reach[run.name] = _reach(run, points[logged])
        if run.trust_steps or any(segment.plan for segment in run.segments):
            plans[run.name] = in_tokens(run.plan)
            check_plan(f"{assembly.origin}, {run.label}", plans[run.name])
    rows = pd.concat(pieces)
    segments = [segment for run in assembly.runs for segment in run.segments]
    is_one_table = all(
        segment.table is segments[0].table and segment.blanks == "checkpoints"
        for segment in segments
    )
    # A forecast has one row for each of the table's, so their order stands unless it is all history.
    is_in_order = not rows["logged"].all() or all(
        piece.index.is_monotonic_increasing for piece in pieces
    )
    if is_one_table and len(segments) == len(assembly.runs) and is_in_order:
        rows = rows.sort_index(kind="stable")
    losses = rows["loss"].to_numpy()
    notes = [*assembly.notes, *tally.notes()]
    notes += unit_notes(metric, losses[np.isfinite(losses)], converted=assembly.perplexity)
    table = complete_columns(_plan_table(plans), rows[:0])[0] if plans else None
    reached = pd.DataFrame(
        list(reach.values()), pd.Index(list(reach), name="run"), ["step", "tokens"]
    )
    return LiveLog(rows.reset_index(drop=True), metric, tuple(dict.fromkeys(notes)), table, reached)


def plan_in_table(source: Source, folder: Path | None = None) -> RunSet:
    log = load(source, Wanted(purpose="plan"), folder)
    plans, extras, pieces = {}, {}, []
    for segment in log.segments:
        name = segment.name or "hero"
        plan = plans[name] = _hero_plan(f"{log.origin}, run {name!r}", segment.plan)
        extras[name] = segment.extras
        rows = pd.DataFrame(segment.axes, index=segment.rows).reindex(
            columns=["step", "tokens", "lr"]
        )
        for column in ("tokens", "step"):
            zeros = rows.index[(rows[column] == 0) & ~(rows["tokens"] > 0)]
            if len(zeros):
                raise InputError(
                    f"{segment.place(zeros[0])}, column {column!r}: there is no loss to forecast at 0. "
                    "Give a positive number, or remove the row.",
                    code="bad_value",
                )
        planned = plan.get("total_tokens", np.inf)
        tokens = rows["tokens"].to_numpy()
        tokens = np.where(np.isnan(tokens), tokens_at(rows["step"].to_numpy(), plan), tokens)
        past = tokens > planned * (1 + 1e-9)
        if past.any():
            raise past_the_end(segment.place(rows.index[past][0]), name, tokens[past][0], planned)
        pieces.append(rows.assign(run=name, tokens=np.minimum(tokens, planned)))
    tables = complete_columns(
        _plan_table(plans, extras), pd.concat(pieces).sort_index(kind="stable")
    )
    return RunSet(*tables, reading_notes=tuple(log.notes))


def plan_in_entry(path: Path, hero: HeroEntry) -> RunSet | None:
    """The plan that `[hero]` gives, if it gives one."""
    if hero.plan_file and hero.plan():
        message = f"{path}: [hero] has both a plan_file and plan values. Keep one or the other."
        raise InputError(message, code="bad_ladder_file")
    if hero.plan_file:
        return plan_in_table(hero.plan_file, path.parent)
    plan = _hero_plan(f"{path}, [hero]", hero.plan())
    if not plan_columns(plan):
        return None
    table = _plan_table({hero.name: plan}, {hero.name: hero.extra})
    return RunSet(*complete_columns(table, pd.DataFrame({"run": [hero.name]})))


def _clean(
    assembly: Assembly, run: Run, metric: str, tally: Tally, *, live: bool = False
) -> np.ndarray:
    try:
        points = clean(run, metric, tally, live=live)
    except InputError as problem:
        if problem.code != "no_steps":
            raise
        raise InputError(f"{problem}{_unread(assembly, 'step')}", code=problem.code) from None
    if assembly.perplexity:
        convert_perplexity(run, metric, points)
    return points


def _unread(assembly: Assembly, role: str) -> str:
    if not assembly.unread:
        return ""
    return (
        f" These columns were not understood: {listed(assembly.unread, 30)}. If one of them is `{role}`, "
        f"say so with {how_to_name(role)}."
    )


def _reach(run: Run, points: np.ndarray) -> tuple[float, float]:
    """The step and tokens of the run's last row with any series, or of its last point if that is further."""
    last = run.segments[-1].reach if run.segments else {}
    step, tokens = (
        np.fmax.reduce([last.get(axis, np.nan), *points[axis][-1:]]) for axis in ("step", "tokens")
    )
    known = points[~np.isnan(points["step"] + points["tokens"])]
    if (
        len(known)
        and step > known["step"][-1]
        and (tokens <= known["tokens"][-1] or run.trust_steps)
    ):
        tokens = tokens_between(np.array([step]), known["step"], known["tokens"], run.plan)[0]
    return float(step), float(tokens)


def _plan_table(plans: dict[str, Plan], extras: dict[str, Plan] | None = None) -> pd.DataFrame:
    rows = [(extras or {}).get(name, {}) | plan_columns(plan) for name, plan in plans.items()]
    return pd.DataFrame(rows, index=list(plans))


def _hero_plan(place: str, given: Plan) -> Plan:
    plan = in_tokens(given)
    for length in ("total", "warmup"):
        if f"{length}_steps" in plan and f"{length}_tokens" not in plan:
            message = (
                f"{place} has {length}_steps but no batch_tokens. Add it, or give {length}_tokens."
            )
            raise InputError(message, code="missing_column")
    check_plan(place, plan)
    return plan


def _settle(origin: str, curves: dict[Run, np.ndarray], tally: Tally) -> dict[str, Plan]:
    """Each run's plan in tokens, with its phases and the run that it was forked from, whose points it loses."""
    plans = _settle_lengths(curves, tally)
    plans = settle_plans(origin, plans)
    for run, points in curves.items():
        if (
            np.isnan(points["step"]).all() and np.isnan(points["tokens"]).all()
        ):  # its phases may give its length
            points["tokens"] = plans[run.name].get("total_tokens", np.nan)
        is_shared = points["tokens"] <= plans[run.name].get("fork_tokens", 0)
        if is_shared.all():
            raise InputError(
                f"{origin}, {run.label} has no loss after its fork_tokens.", code="bad_fork"
            )
        curves[run] = tally.drop("before_fork", run, points, is_shared)
    return plans


def _settle_lengths(curves: dict[Run, np.ndarray], tally: Tally) -> dict[str, Plan]:
    finals_only = all(len(points) == 1 for points in curves.values())
    return {
        run.name: in_tokens(_settle_length(run, points, finals_only, tally))
        for run, points in curves.items()
    }


def _settle_length(run: Run, points: np.ndarray, finals_only: bool, tally: Tally) -> Plan:
    """The run's plan in tokens. Fills in the points' tokens where the plan implies them."""
    plan = in_tokens(run.plan)
    steps, tokens = points["step"], points["tokens"]
    if (
        np.isnan(tokens).all()
        and {"total_tokens", "total_steps"} <= set(plan)
        and not np.isnan(steps).any()
    ):
        plan = in_tokens(plan | {"batch_tokens": plan["total_tokens"] / plan["total_steps"]})
        tokens[:] = tokens_at(steps, plan)
        tally.count("equal_steps", run, points)
    if not np.isnan(steps + tokens).any():
        for length in ("total", "warmup"):
            if not 0 < plan.get(f"{length}_steps", 0.5) < 1 and f"{length}_tokens" not in plan:
                last = np.array([plan[f"{length}_steps"] + plan.get("first_step", 1) - 1])
                plan[f"{length}_tokens"] = float(tokens_between(last, steps, tokens, plan)[0])
                tally.count(f"{length}_steps_converted", run, points)
    if np.isnan(steps).all() and np.isnan(tokens).all():
        tokens[:] = plan.get("total_tokens", np.nan)
    elif finals_only and np.isnan(tokens[0]) != ("total_tokens" not in plan):
        tokens[0] = plan.setdefault("total_tokens", float(tokens[0]))
        tally.count("final_losses", run, points)
    return plan


def _take_peak_rates(
    curves: dict[Run, np.ndarray], plans: dict[str, Plan], notes: list[Note]
) -> None:
    """An `lr` that never changes within a run is a setting, not the logged rate."""
    rates = {
        run.name: np.unique(points["lr"][~np.isnan(points["lr"])]) for run, points in curves.items()
    }
    if max(map(len, rates.values())) != 1:
        return
    for run, points in curves.items():
        points["lr"] = np.nan
        if rates[run.name].any():
            plans[run.name].setdefault("peak_lr", float(rates[run.name][0]))
    notes.append(
        Note(
            "Took `lr` as the peak learning rate, since it never changes within a run.",
            "constant_lr",
        )
    )


def _check_run(origin: str, run: Run, plan: Plan, points: np.ndarray, notes: list[Note]) -> None:
    check_plan(f"{origin}, {run.label}", plan)
    tokens, planned = points["tokens"], plan.get("total_tokens", np.nan)
    stalled = np.flatnonzero(np.diff(tokens) <= 0)
    if len(stalled):
        raise InputError(
            f"{run.place(points[stalled[0] + 1])}, column 'tokens': the count of {run.label} does not "
            "grow with its steps. Correct it, or give batch_tokens in a ladder.toml, which overrules it.",
            code="stalled_tokens",
        )
    if tokens[-1] > planned:
        is_rounded = planned == float(f"{planned:.4g}") and tokens[-1] < 1.005 * planned
        if not is_rounded and tokens[-1] > (1 + 1e-6) * planned:
            first = points[np.argmax(tokens > planned)]
            raise past_the_end(run.place(first), run.name, first["tokens"], planned)
        plan["total_tokens"] = float(tokens[-1])
        text = f"Took the total_tokens of {run.label} to be {tokens[-1]:,.0f}, rounded to {planned:,.0f}."
        notes.append(Note(text, "rounded_length"))
    if tokens[-1] < 0.02 * planned:
        text = (
            f"The log of {run.label} ends at {tokens[-1] / planned:.2%} of its planned length. "
            "If it went further, check its tokens per step, and that its steps are optimizer steps."
        )
        notes.append(Note(text, "short_log"))
    if "warmup_steps" in plan and "warmup_tokens" not in plan:
        notes.append(Note("Left out warmup_steps, which needs batch_tokens.", "unused_warmup"))
    for name in ("params", "total_tokens"):
        if plan.get(name, np.inf) < 1e4:
            text = f"Some {name} are under {format_count(1e4)}. If they are in millions, write 61M, not 61."
            notes.append(Note(text, "small_counts"))


def _missing(
    assembly: Assembly, curves: dict[Run, np.ndarray], plans: dict[str, Plan]
) -> InputError | None:
    for run, points in curves.items():
        plan = plans[run.name]
        is_final = len(points) == 1 and "total_flops" in plan and np.isnan(points[0]["step"])
        if not {"params", "total_flops"} & set(plan):
            role, meaning = "params", ", its active parameters (or `total_flops`)"
            if "total_params" in plan:
                meaning += ". Its total_params is that only if the model is dense"
        elif np.isnan(points["tokens"]).any() and not np.isnan(points["step"]).all():
            role, meaning = "batch_tokens", " to turn its steps into tokens"
        elif "total_tokens" not in plan and not (is_final and np.isnan(points[0]["tokens"])):
            role, meaning = (
                "total_tokens",
                ", its planned length, which its last step does not tell",
            )
        else:
            continue
        place = run.place(points[0]) if run.segments[0].plan else assembly.origin
        advice = _unread(assembly, role) or f" Name its column with {how_to_name(role)}." * (
            "total_params" in meaning
        )
        return InputError(
            f"{place}: {run.label} has no `{role}`{meaning}. {_HOW_TO_ADD}{advice}",
            "missing_column",
        )
    return None


def _one_rung(assembly: Assembly, ladder: Ladder, empty: list[str]) -> InputError | None:
    if len(ladder.plans.drop_duplicates(["params", "total_tokens", "total_flops"])) > 1:
        return None
    others = f"; no usable loss in {listed(empty, 12)}" if empty else ""
    names = listed((name or "its one run" for name in ladder.plans.index), 12)
    return InputError(
        f"{assembly.origin} has one rung only ({names}{others}), which cannot show how loss scales. "
        f"Add runs of another size.{_unread(assembly, 'params')}",
        code="one_rung",
    )
