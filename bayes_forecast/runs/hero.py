"""Complete a hero's plan from the ladder or from a saved plan, saying what was assumed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note
from bayes_forecast.runs.columns import COLUMNS, Plan, PlanView, as_number
from bayes_forecast.runs.columns import checked_setting as checked_setting
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.phases import (
    mix_changes,
    parse_phases,
    phases_text,
    settled_phases,
    stated_phases,
    stretched,
    with_phases,
)
from bayes_forecast.runs.runset import RunSet, complete_columns
from bayes_forecast.runs.schedules import (
    ASSUMED_DECAY,
    ASSUMED_FINAL_LR,
    ASSUMED_SCHEDULE,
    LearningRate,
    warmup_share,
)
from bayes_forecast.runs.sizing import (
    check_data,
    flops_ratio,
    log_sparsity,
    size_and_length,
    sizing_of,
    varies,
)

SCALE = ("params", "total_tokens", "total_flops")
SCHEDULE_SETTINGS = ("schedule", "final_lr_fraction", "decay_fraction")
REPEATS = ("unique_tokens", "epochs")
FINISHED = 0.95
MOST_CHECKPOINTS = 5000  # joint draws need a covariance matrix of this size
USUAL_CHECKPOINTS = 20
OVERSHOOT = 1.001  # a last step rounds up to a whole batch


@dataclass(frozen=True)
class Spacing:
    tokens: float | None = None
    steps: float | None = None


def plan_hero(
    ladder: RunSet, base: RunSet | None, changes: PlanView, spacing: Spacing | None = None
) -> tuple[RunSet, list[Note]]:
    """The runs of `base`, or one new run, with `changes` made and every gap filled; and the assumptions.

    `changes` may name any plan column, a column of the ladder's own, or the hero's `name`.
    """
    base = base or RunSet.from_table(pd.DataFrame({"run": ["hero"]}))
    changes = {key: value for key, value in changes.items() if value is not None}
    if "name" in changes:
        base = _renamed(base, str(changes.pop("name")).strip())
    changes = {key: _checked_change(ladder, key, value) for key, value in changes.items()}
    plans, rows, rates, notes = {}, [], {}, []
    for name, stated in base.plans.to_dict("index").items():
        said: list[Note] = []
        before = _with_length(stated, changes)
        plan = _changed(before, _with_phased_length(before, changes), said)
        _fill_scale(plan, ladder, said)
        _keep_shares(plan, before, changes, said)
        if plan["warmup_tokens"] >= plan["total_tokens"]:
            raise InputError(
                f"The warm-up of {name!r} is as long as the run. Give a smaller {option('warmup_tokens')}.",
                code="bad_plan",
            )
        own = base.checkpoints[base.checkpoints["run"] == name]
        rows.append(place_checkpoints(name, own, before, plan, spacing or Spacing(), ladder, said))
        logged = None if before["phases"] or plan["phases"] else _own_rate(base, name, plan)
        if rate := settle_schedule(plan, logged, changes, ladder, said):
            rates[name] = rate
        _fill_data_and_sparsity(name, plan, ladder, said)
        plans[name] = plan
        notes += [note if len(base.plans) == 1 else note.of(name) for note in said]
    table = pd.concat(rows).sort_index(
        kind="stable"
    )  # the index holds each row's place in the plan file
    return RunSet(
        *complete_columns(pd.DataFrame.from_dict(plans, orient="index"), table), given_rates=rates
    ), notes


def with_plan_of(runs: RunSet, earlier: RunSet) -> RunSet:
    """These runs, with what their plans leave out taken from the one run of `earlier`."""
    (name,) = earlier.plans.index
    stated = runs.plans.mask(runs.plans == "").dropna(axis=1, how="all")
    rescheduled = bool(set(stated) & {*SCHEDULE_SETTINGS, "phases"})
    replaced = {"final_lr_fraction", "decay_fraction", "phases"} if rescheduled else set()
    replaced |= {"schedule"} if "phases" in stated else set()
    replaced |= set(REPEATS) if set(stated) & set(REPEATS) else set()
    kept = earlier.plans.loc[name].drop(list(replaced))
    plans = (
        stated.reindex(columns=stated.columns.union(kept.index, sort=False))
        .astype(object)
        .fillna(kept)
    )
    if "phases" in stated:  # they say how long the run is
        for run, plan in plans[plans["phases"].notna()].to_dict("index").items():
            phases = parse_phases(
                plan["phases"], plan["batch_tokens"], total_tokens=plan["total_tokens"]
            )
            plans.loc[run] = pd.Series(with_phases(plan, phases))
    logged = name in earlier.logged_rates and not earlier.plans.at[name, "phases"]
    keeps_rate = logged and not rescheduled and not runs.logged_rates
    rates = dict.fromkeys(plans.index, earlier.rate(name)) if keeps_rate else {}
    return RunSet(*complete_columns(plans, runs.checkpoints), given_rates=rates)


def _renamed(runs: RunSet, name: str) -> RunSet:
    if len(runs.plans) > 1 or not name:
        cause = f"the plan has {len(runs.plans)} runs" if name else "it is blank"
        raise InputError(
            f"{option('name')} names one run, and {cause}. Leave it out.", code="bad_plan"
        )
    tables = complete_columns(runs.plans.set_axis([name]), runs.checkpoints.assign(run=name))
    return RunSet(*tables, given_rates=dict(zip([name], runs.given_rates.values(), strict=False)))


def _checked_change(ladder: RunSet, name: str, value: object) -> float | str:
    if name in ladder.extra_columns:
        return as_number(name, value) if ladder.plans[name].dtype == float else str(value)
    if name not in COLUMNS or not COLUMNS[name].hero:
        known = [
            *(key for key, column in COLUMNS.items() if column.hero),
            *ladder.extra_columns,
            "name",
        ]
        raise InputError(
            f"A hero's plan has no {name!r}. It has: {', '.join(known)}.", code="unknown_column"
        )
    return checked_setting(name, value)


def _with_length(plan: Plan, changes: Plan) -> Plan:
    """The plan with the length that its phases imply, where it states none."""
    if not plan["phases"] or plan["total_tokens"] > 0:
        return plan
    lengths = {name: changes[name] for name in ("batch_tokens", "total_tokens") if name in changes}
    try:
        return with_phases(plan, stated_phases(plan | lengths))
    except InputError:
        return (
            plan  # they are shares of a length that is yet to be settled, or else fail again then
        )


def _with_phased_length(before: Plan, changes: Plan) -> Plan:
    """The changes, with the length that new phases imply."""
    if clash := [name for name in SCHEDULE_SETTINGS if name in changes and changes.get("phases")]:
        raise InputError(
            f"Give {option('phases')} or {option(clash[0])}, not both.", code="conflicting_options"
        )
    if not changes.get("phases") or "total_tokens" in changes:
        return changes
    batch = changes.get("batch_tokens", before["batch_tokens"])
    total = _with_length(
        before | {"phases": changes["phases"], "total_tokens": np.nan, "batch_tokens": batch}, {}
    )
    return (
        changes | {"total_tokens": total["total_tokens"]} if total["total_tokens"] > 0 else changes
    )


def _keep_shares(plan: Plan, before: Plan, changes: Plan, said: list[Note]) -> None:
    """When the run's length changes, what was placed along it moves in proportion."""
    factor = plan["total_tokens"] / before["total_tokens"]
    if np.isnan(factor) or factor == 1:
        return
    if plan["phases"] and "phases" not in changes:
        phases = stretched(stated_phases(settled_phases(before)), factor)
        plan["phases"] = phases_text(phases)
        said.append(Note("The phases keep their shares of the run.", "plan_stretched"))
    for name, what in (("warmup_tokens", "warm-up"), ("phase_start_tokens", "change of data mix")):
        if name not in changes and plan[name] > 0:
            plan[name] *= factor
            said.append(Note(f"The {what} keeps its share of the run.", "plan_stretched"))


def _fill_data_and_sparsity(name: str, plan: Plan, ladder: RunSet, said: list[Note]) -> None:
    """Say what a silent hero is taken to do about whatever the rungs state."""
    rungs, largest = ladder.plans, ladder.plans.loc[ladder.flops.idxmax()]
    changing = rungs["phase_start_tokens"] < rungs["total_tokens"]
    if changing.all() and np.isnan(plan["phase_start_tokens"]) and not mix_changes(plan):
        share = largest["phase_start_tokens"] / largest["total_tokens"]
        plan["phase_start_tokens"] = share * plan["total_tokens"]
        text = f"Every rung changes its data mix, so the hero is taken to, at {share:.0%} like the largest."
        said.append(
            Note(f"{text} Give {option('phase_start_tokens')} if it differs.", "mix_assumed")
        )
    if np.isnan([plan[column] for column in REPEATS]).all() and rungs[list(REPEATS)].notna().any(
        axis=None
    ):
        text = f"The hero is taken to repeat no data. Give {option('unique_tokens')} if it does."
        said.append(Note(text, "fresh_data_assumed"))
    if np.isnan(plan["total_params"]) and varies(sparsity := log_sparsity(rungs)):
        ratio = (
            1.0
            if np.nanmin(sparsity) < 0.01
            else np.exp(sparsity[rungs.index.get_loc(largest.name)])
        )
        plan["total_params"] = ratio * plan["params"]
        like = (
            "dense"
            if ratio == 1
            else f"as sparse as the largest rung, with {ratio:.3g} times its active parameters"
        )
        said.append(
            Note(
                f"The hero is taken to be {like}. Give {option('total_params')} if not.",
                "sparsity_assumed",
            )
        )
    check_data(f"The plan of {name!r}", plan)


def _own_rate(base: RunSet, name: str, plan: Plan) -> LearningRate | None:
    """The rate that the plan logs, placed with the length and batch that flags may have supplied."""
    if name in base.given_rates:
        return base.given_rates[name]
    rows, total = (
        base.checkpoints[base.checkpoints["run"] == name],
        base.plans.at[name, "total_tokens"],
    )
    tokens = rows["tokens"].fillna(rows["step"] * plan["batch_tokens"])
    table = rows.assign(tokens=tokens, total_tokens=total if total > 0 else plan["total_tokens"])
    warmup = plan["warmup_tokens"] / plan["total_tokens"] * table["total_tokens"]
    return RunSet.from_table(table.assign(warmup_tokens=warmup)).logged_rates.get(name)


def _changed(before: Plan, changes: Plan, said: list[Note]) -> Plan:
    """Apply the changes, and keep what depends on them consistent."""
    plan = before | changes
    moved = {
        name for name in changes if not pd.isna(before.get(name)) and changes[name] != before[name]
    }
    if "schedule" in moved and before["schedule"]:
        plan |= {
            name: np.nan for name in ("final_lr_fraction", "decay_fraction") if name not in changes
        }
    if (
        plan["phases"]
        and "phases" not in changes
        and changes.keys() & {*SCHEDULE_SETTINGS, "warmup_tokens"}
    ):
        if "schedule" not in changes:
            raise InputError(
                f"The plan is in phases. Give new ones with {option('phases')}, or a {option('schedule')} instead.",
                code="conflicting_options",
            )
        plan["phases"] = ""
        said.append(
            Note(
                "The schedule replaces the plan's phases, with any data mix in them.",
                "phases_replaced",
            )
        )
    if changes.keys() & set(REPEATS):
        plan |= {name: np.nan for name in REPEATS if name not in changes}
    elif plan["unique_tokens"] > 0 and changes.keys() & set(SCALE):
        plan["epochs"] = np.nan
    flops = (
        before["total_flops"]
        if before["total_flops"] > 0
        else 6 * before["params"] * before["total_tokens"]
    )
    if "total_flops" not in changes:
        if "params" in moved or {"params", "total_tokens"} <= changes.keys():
            plan["total_flops"] = np.nan
        elif "total_tokens" in moved:
            plan["total_flops"] *= plan["total_tokens"] / before["total_tokens"]
    elif flops > 0 and not {"params", "total_tokens"} <= changes.keys():
        if "params" in moved:
            plan["total_tokens"] = np.nan
        elif "total_tokens" in changes:
            plan["params"] = np.nan
        elif plan["total_flops"] != flops and plan["total_tokens"] > 0:
            plan["total_tokens"] *= plan["total_flops"] / flops
            bought = format_count(plan["total_tokens"])
            said.append(
                Note(f"The size stays, so that compute buys {bought} tokens.", "scale_assumed")
            )
    if (
        plan["params"] != before["params"]
        and before["params"] > 0
        and "total_params" not in changes
    ):
        plan["total_params"] *= plan["params"] / before["params"]
        if plan["total_params"] > plan["params"]:
            said.append(
                Note("The hero keeps its ratio of total to active parameters.", "sparsity_assumed")
            )
    unsaid = (
        *changes,
        "warmup_tokens",
        "phases",
        "phase_start_tokens",
        *(SCHEDULE_SETTINGS if plan["phases"] else ()),
    )
    kept = [
        f"{name} {value if isinstance(value, str) else format_count(value)}"
        for name, value in before.items()
        if name not in unsaid and plan[name] == value != ""
    ]
    if changes and kept:
        said.append(Note(f"Kept from the earlier plan: {', '.join(kept)}.", "plan_kept"))
    return plan


def _fill_scale(plan: Plan, ladder: RunSet, said: list[Note]) -> None:
    params, tokens, flops = (not np.isnan(plan[name]) for name in SCALE)
    sizing = sizing_of(ladder)
    if not (params or tokens or flops):
        raise InputError(
            f"Describe the hero: give {option('params')} and {option('total_tokens')}, {option('total_flops')}, "
            f"or a plan with {option('hero')}.",
            code="no_hero",
        )
    if sizing == "compute":
        if not flops and not (params and tokens):
            raise InputError(
                f"The ladder has compute alone. Give {option('total_flops')}, or {option('params')} and "
                f"{option('total_tokens')}.",
                code="incomplete_plan",
            )
        if not flops:
            plan["total_flops"] = 6 * plan["params"] * plan["total_tokens"]
            text = f"Compute is taken as 6ND, {plan['total_flops']:.3g} FLOPs; count it as the ladder does."
            said.append(Note(text, "flops_assumed"))
        text = "The ladder has compute alone, so the hero is taken to split it as the rungs do."
        said.append(Note(text, "compute_only"))
        return

    def cost(size: float) -> float:
        return 6 * size * (flops_ratio(ladder, size) if sizing == "flops" else 1.0)

    def solve(size_at: Callable[[float], float]) -> float:
        size = 1e9
        for _ in range(30):  # the ratio to 6ND varies slowly with size, so this settles at once
            size = size_at(cost(size) / size)
        return size

    if params + tokens + flops == 1:
        sizes, lengths = size_and_length(ladder, sizing)
        ratio = float(
            np.median(lengths / np.where(ladder.plans["params"] > 0, ladder.plans["params"], sizes))
        )
        if params:
            plan["total_tokens"] = ratio * plan["params"]
        else:
            plan["params"] = (
                plan["total_tokens"] / ratio
                if tokens
                else solve(lambda six: np.sqrt(plan["total_flops"] / six / ratio))
            )
        said.append(
            Note(f"The hero keeps the ladder's {ratio:.0f} tokens a parameter.", "ratio_assumed")
        )
    if np.isnan(plan["params"]):
        plan["params"] = solve(lambda six: plan["total_flops"] / six / plan["total_tokens"])
    if np.isnan(plan["total_tokens"]):
        plan["total_tokens"] = plan["total_flops"] / cost(plan["params"])
    if not (params and tokens):
        size, length = format_count(plan["params"]), format_count(plan["total_tokens"])
        said.append(
            Note(
                f"The hero is taken to have {size} parameters and {length} tokens.", "scale_assumed"
            )
        )
    if sizing == "flops" and not flops:
        plan["total_flops"] = cost(plan["params"]) * plan["total_tokens"]
        text = (
            f"The ladder counts its own FLOPs. Its ratio to 6ND, carried to the hero's size, is "
            f"{flops_ratio(ladder, plan['params']):.3f}, which gives {plan['total_flops']:.3g} FLOPs."
        )
        said.append(Note(text, "flops_assumed"))
    elif (
        sizing == "params"
        and not np.isclose(plan["total_flops"], 6 * plan["params"] * plan["total_tokens"])
        and flops
    ):
        said.append(
            Note(
                "The ladder goes by params and tokens, so the hero's total_flops is not used.",
                "flops_unused",
            )
        )


def settle_schedule(
    plan: Plan, own: LearningRate | None, changed: Collection[str], ladder: RunSet, said: list[Note]
) -> LearningRate | None:
    """Fill the plan's schedule from the largest rung. Gives the logged rate that stands in for it, if one does."""
    rungs = ladder.plans.loc[ladder.flops.sort_values(ascending=False, kind="stable").index]
    asked = [name for name in SCHEDULE_SETTINGS if name in changed]
    rate, taken = None if asked else own, []
    silent = not (rate or asked or plan["schedule"] or plan["phases"])
    if (
        silent
        and plan["total_tokens"] > 0
        and (theirs := stated_phases(largest := rungs.iloc[0].to_dict()))
    ):
        plan |= with_phases(plan, stretched(theirs, plan["total_tokens"] / largest["total_tokens"]))
        said.append(
            Note(
                f"The hero follows the phases of {rungs.index[0]}, at the same shares.",
                "schedule_assumed",
            )
        )
    if plan["phases"]:
        plan |= settled_phases(plan)
        return None
    if np.isnan(plan["warmup_tokens"]) and rungs["warmup_tokens"].notna().any() and not rate:
        share = warmup_share(rungs[rungs["warmup_tokens"].notna()].iloc[0])
        plan["warmup_tokens"] = share * plan["total_tokens"]
        taken.append(f"{share:.1%} warm-up")
    if rate:
        said.append(
            Note(
                "The hero's learning rate is a logged one, stretched over its length.",
                "logged_rate",
            )
        )
    elif not plan["schedule"]:
        plan["schedule"] = rungs["schedule"].iloc[0]
        if plan["schedule"] in ASSUMED_FINAL_LR:
            taken.append(f"a {plan['schedule']} schedule")
        elif model := _finished_with_logged_rate(ladder, rungs.index):
            if asked:
                raise InputError(
                    f"The ladder logs its learning rate, so {option(asked[0])} needs {option('schedule')} too.",
                    code="incomplete_plan",
                )
            rate = ladder.rate(model)
            taken.append(f"the learning rate that {model} logged")
    if not rate:
        taken += _fill_settings(plan, rungs[rungs["schedule"] == plan["schedule"]], asked, said)
    if taken:
        said.append(
            Note(f"The hero follows the ladder in having {', '.join(taken)}.", "schedule_assumed")
        )
    return rate


def _fill_settings(
    plan: Plan, alike: pd.DataFrame, asked: list[str], said: list[Note]
) -> list[str]:
    """Take the named schedule's settings from the largest rung on that schedule; gives those that were taken."""
    schedule, taken = plan["schedule"], []
    defaults = {
        "final_lr_fraction": ASSUMED_FINAL_LR.get(schedule),
        "decay_fraction": ASSUMED_DECAY,
    }
    applies = {"wsd": list(defaults), "constant": []}.get(schedule, ["final_lr_fraction"])
    if idle := [name for name in asked if name in defaults and name not in applies]:
        raise InputError(
            f"{option(idle[0])} does nothing for this schedule. Add {option('schedule', 'wsd')}, or leave it out.",
            code="conflicting_options",
        )
    for name in applies:
        if np.isnan(plan[name]) and alike[name].notna().any():
            plan[name] = alike[name].dropna().iloc[0]
            taken.append(f"{name} {plan[name]:g}")
        elif np.isnan(plan[name]) and schedule in ASSUMED_FINAL_LR:
            text = f"No {name} is given for the hero, so it is taken as {defaults[name]:g}."
            said.append(Note(text, "setting_assumed"))
    if schedule not in ASSUMED_FINAL_LR:
        said.append(
            Note(
                f"The hero's schedule is unknown, so it is taken as {ASSUMED_SCHEDULE}.",
                "schedule_unknown",
            )
        )
    return taken


def _finished_with_logged_rate(ladder: RunSet, largest_first: Collection[str]) -> str | None:
    """An unfinished rung would leave the hero without the end of its decay."""
    finished = set(
        ladder.checkpoints["run"][(ladder.progress >= FINISHED) & ladder.checkpoints["lr"].notna()]
    )
    return next(
        (name for name in largest_first if name in finished and name in ladder.logged_rates), None
    )


def place_checkpoints(
    name: str,
    rows: pd.DataFrame,
    before: PlanView,
    plan: PlanView,
    spacing: Spacing,
    ladder: RunSet,
    said: list[Note],
) -> pd.DataFrame:
    """One run's checkpoints, with tokens wherever its length is known. `before` is its plan as first given."""
    total, batch = plan["total_tokens"], plan["batch_tokens"]
    if batch != before["batch_tokens"]:
        rows = rows.assign(step=rows["step"].where(rows["tokens"].isna()))
    rows = rows.assign(tokens=rows["tokens"].fillna(rows["step"] * batch))
    if (rows["step"].notna() & rows["tokens"].isna()).any():
        raise InputError(
            f"The plan gives steps for {name!r} but no batch_tokens. Add it, or give tokens.",
            code="incomplete_plan",
        )
    if np.isnan(total) and (rows["tokens"].notna().any() or spacing != Spacing()):
        raise InputError(
            f"Checkpoints along {name!r} need its length. Give {option('total_tokens')}.",
            code="incomplete_plan",
        )
    if (
        total != before["total_tokens"]
        and rows["tokens"].notna().any()
        and before["total_tokens"] > 0
    ):
        rows = rows.assign(tokens=rows["tokens"] * total / before["total_tokens"], step=np.nan)
        said.append(Note("The checkpoints stay at the same shares of the run.", "plan_stretched"))

    every = _every(spacing, plan)
    if every is None and rows["tokens"].isna().all() and total > 0 and ladder.has_curves:
        every = total / USUAL_CHECKPOINTS
        said.append(
            Note(
                "No checkpoints are given, so there is one at every 5% of the run.",
                "checkpoints_assumed",
            )
        )
    if every is not None:
        tokens = np.r_[every * np.arange(1, np.ceil(total / every - 1e-6)), total]
        columns = {"run": name, "tokens": tokens, "step": np.nan}
        rows = pd.DataFrame(columns, index=np.full(len(tokens), rows.index[0]))

    rows = rows.assign(tokens=rows["tokens"].fillna(total), loss=np.nan, lr=np.nan)
    if len(outside := rows["tokens"][(rows["tokens"] <= 0) | (rows["tokens"] > OVERSHOOT * total)]):
        raise InputError(
            f"{name!r} has a checkpoint at {format_count(outside.iloc[0])} tokens, outside its run of "
            f"{format_count(total)}. Remove it, or correct total_tokens.",
            code="past_the_end",
        )
    return rows.assign(step=rows["step"].fillna((rows["tokens"] / batch).round()))


def require_few_enough(count: float) -> None:
    if count > MOST_CHECKPOINTS:
        raise InputError(
            f"That is {count:,.0f} checkpoints, and the limit is {MOST_CHECKPOINTS:,}. "
            f"Space them more widely with {option('every_tokens')} or {option('every_steps')}.",
            code="too_many_checkpoints",
        )


def _every(spacing: Spacing, plan: PlanView) -> float | None:
    if spacing.tokens is not None and spacing.steps is not None:
        raise InputError(
            f"Give {option('every_tokens')} or {option('every_steps')}, not both.",
            code="conflicting_options",
        )
    if spacing.steps is not None and np.isnan(plan["batch_tokens"]):
        raise InputError(
            f"{option('every_steps')} needs the tokens in a step. Give {option('batch_tokens')}.",
            code="incomplete_plan",
        )
    every = spacing.tokens if spacing.steps is None else spacing.steps * plan["batch_tokens"]
    if every is not None:
        if not 0 < every < np.inf:
            raise InputError(
                "The spacing of checkpoints must be a positive, finite number.", code="bad_value"
            )
        require_few_enough(plan["total_tokens"] / every)
    return every
