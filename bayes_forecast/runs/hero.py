"""Complete a hero's plan from the ladder or from a saved plan, saying what was assumed.

The steps fill in one run's `plan` in place, and append what they assume to `notes`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.formatting import format_count
from bayes_forecast.notes import Note
from bayes_forecast.runs.columns import COLUMNS, Plan, PlanView, as_number, checked_setting
from bayes_forecast.runs.phases import (
    mix_changes,
    phases_text,
    require_plausible_rate,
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
from bayes_forecast.sentences import hero as say

SCALE = ("params", "total_tokens", "total_flops")
DECAY_SETTINGS = ("final_lr_fraction", "decay_fraction")
SCHEDULE_SETTINGS = ("schedule", *DECAY_SETTINGS)
REPEATS = ("unique_tokens", "epochs")
FINISHED = 0.95  # share of a rung that shows its whole decay; a judgement
DENSE = 0.01  # a log of total over active parameters that is only rounding
MOST_CHECKPOINTS = 5000  # a judgement: their draws take 320 MB
USUAL_CHECKPOINTS = 20
OVERSHOOT = 1.001  # a last step rounds up to a whole batch


@dataclass(frozen=True)
class Spacing:
    """The distance between checkpoints, if one is asked for."""

    tokens: float | None = None
    steps: float | None = None


def plan_hero(
    ladder: RunSet, base: RunSet | None, changes: PlanView, spacing: Spacing | None = None
) -> tuple[RunSet, list[Note]]:
    """The runs of `base`, or one new run, with `changes` made and every gap filled.

    `changes` may name any plan column, a column of the ladder's own, or the hero's `name`. The
    assumptions are returned too.
    """
    base = base or RunSet.from_table(pd.DataFrame({"run": ["hero"]}))
    spacing = spacing or Spacing()
    changes = {key: value for key, value in changes.items() if value is not None}
    if "name" in changes:
        base = _renamed(base, str(changes.pop("name")).strip())
    changes = {key: _checked_change(ladder, key, value) for key, value in changes.items()}

    plans = {}
    rows = []
    rates = {}
    assumptions = []
    for name, stated in base.plans.to_dict("index").items():
        notes: list[Note] = []
        before = _with_length(stated, changes)
        plan = _changed(before, _with_phased_length(before, changes), notes)
        _fill_scale(plan, ladder, notes)
        _keep_shares(plan, before, changes, notes)
        if plan["warmup_tokens"] >= plan["total_tokens"]:
            raise InputError(
                f"The warm-up of {name!r} is as long as the run. Give a smaller "
                f"{option('warmup_tokens')}.",
                code="bad_plan",
            )
        own_rows = base.checkpoints[base.checkpoints["run"] == name]
        rows.append(_place_checkpoints(name, own_rows, before, plan, spacing, ladder, notes))
        logged = None if before["phases"] or plan["phases"] else _own_rate(base, name, plan)
        rate = _settle_schedule(plan, logged, changes, ladder, notes)
        if rate:
            rates[name] = rate
        _fill_data(plan, ladder, notes)
        _fill_sparsity(plan, ladder, notes)
        check_data(f"The plan of {name!r}", plan)
        plans[name] = plan
        assumptions += [note if len(base.plans) == 1 else note.of(name) for note in notes]

    # The index holds each row's place in the plan file.
    checkpoints = pd.concat(rows).sort_index(kind="stable")
    tables = complete_columns(pd.DataFrame.from_dict(plans, orient="index"), checkpoints)
    return RunSet(*tables, given_rates=rates), assumptions


def with_plan_of(runs: RunSet, earlier: RunSet) -> RunSet:
    """These runs, with what their plans leave out taken from the one run of `earlier`."""
    (name,) = earlier.plans.index
    stated = runs.plans.mask(runs.plans == "").dropna(axis=1, how="all")
    is_rescheduled = any(column in stated for column in (*SCHEDULE_SETTINGS, "phases"))
    replaced: list[str] = []
    if is_rescheduled:
        replaced += [*DECAY_SETTINGS, "phases"]
    if "phases" in stated:
        replaced.append("schedule")
    if any(column in stated for column in REPEATS):
        replaced += REPEATS
    kept = earlier.plans.loc[name].drop(replaced)
    columns = stated.columns.union(kept.index, sort=False)
    plans = stated.reindex(columns=columns).astype(object).fillna(kept)
    if "phases" in stated:  # the phases say how long the run is
        for run, plan in plans[plans["phases"].notna()].to_dict("index").items():
            plans.loc[run] = pd.Series(with_phases(plan, stated_phases(plan)))

    rates = {}
    was_logged = name in earlier.logged_rates and not earlier.plans.at[name, "phases"]
    if was_logged and not is_rescheduled and not runs.logged_rates:
        rates = dict.fromkeys(plans.index, earlier.rate(name))
    return RunSet(*complete_columns(plans, runs.checkpoints), given_rates=rates)


def require_few_enough(count: float) -> None:
    """Refuse more checkpoints than a forecast can hold."""
    if count > MOST_CHECKPOINTS:
        raise InputError(
            f"That is {count:,.0f} checkpoints, and the limit is {MOST_CHECKPOINTS:,}. "
            f"Space them more widely with {option('every_tokens')} or {option('every_steps')}.",
            code="too_many_checkpoints",
        )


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
    settable = [key for key, column in COLUMNS.items() if column.hero]
    if name not in settable:
        known = ", ".join([*settable, *ladder.extra_columns, "name"])
        raise InputError(f"A hero's plan has no {name!r}. It has: {known}.", code="unknown_column")
    return checked_setting(name, value)


def _with_length(plan: Plan, changes: Plan) -> Plan:
    """The plan with the length that its phases imply, where it states none."""
    if not plan["phases"] or plan["total_tokens"] > 0:
        return plan
    lengths = {name: changes[name] for name in ("batch_tokens", "total_tokens") if name in changes}
    try:
        return with_phases(plan, stated_phases(plan | lengths))
    except InputError:
        # The phases are shares of a length that is yet to be settled, or else fail again then.
        return plan


def _with_phased_length(before: Plan, changes: Plan) -> Plan:
    """The changes, with the length that new phases imply."""
    if not changes.get("phases"):
        return changes
    for name in SCHEDULE_SETTINGS:
        if name in changes:
            raise InputError(
                f"Give {option('phases')} or {option(name)}, not both.", code="conflicting_options"
            )
    if "total_tokens" in changes:
        return changes
    phased = before | {"phases": changes["phases"], "total_tokens": np.nan}
    total = _with_length(phased, changes)["total_tokens"]
    return changes | {"total_tokens": total} if total > 0 else changes


def _changed(before: Plan, changes: Plan, notes: list[Note]) -> Plan:
    """Apply the changes, and keep what depends on them consistent."""
    plan = before | changes
    was_known = [name for name in changes if pd.notna(before.get(name))]
    moved = {name for name in was_known if changes[name] != before[name]}
    if "schedule" in moved and before["schedule"]:
        plan |= {name: np.nan for name in DECAY_SETTINGS if name not in changes}
    names_schedule = changes.keys() & {*SCHEDULE_SETTINGS, "warmup_tokens"}
    if plan["phases"] and "phases" not in changes and names_schedule:
        if "schedule" not in changes:
            raise InputError(
                f"The plan is in phases. Give new ones with {option('phases')}, or a "
                f"{option('schedule')} instead.",
                code="conflicting_options",
            )
        plan["phases"] = ""
        notes.append(say.PHASES_REPLACED)

    if changes.keys() & set(REPEATS):
        plan |= {name: np.nan for name in REPEATS if name not in changes}
    elif plan["unique_tokens"] > 0 and changes.keys() & set(SCALE):
        plan["epochs"] = np.nan

    _rebalance_compute(plan, before, changes, moved, notes)
    is_resized = before["params"] > 0 and plan["params"] != before["params"]
    if is_resized and "total_params" not in changes:
        plan["total_params"] *= plan["params"] / before["params"]
        if plan["total_params"] > plan["params"]:
            notes.append(say.SPARSITY_KEPT)

    kept = _kept_settings(plan, before, changes)
    if changes and kept:
        notes.append(say.kept(kept))
    return plan


def _rebalance_compute(
    plan: Plan, before: Plan, changes: Plan, moved: Collection[str], notes: list[Note]
) -> None:
    """Scale or forget whichever of size, length and compute the changes have outdated."""
    gives_both = "params" in changes and "total_tokens" in changes
    if "total_flops" not in changes:
        if "params" in moved or gives_both:
            plan["total_flops"] = np.nan
        elif "total_tokens" in moved:
            plan["total_flops"] *= plan["total_tokens"] / before["total_tokens"]
        return
    flops = before["total_flops"]
    if np.isnan(flops):
        flops = 6 * before["params"] * before["total_tokens"]
    if gives_both or np.isnan(flops):
        return
    if "params" in moved:
        plan["total_tokens"] = np.nan
    elif "total_tokens" in changes:
        plan["params"] = np.nan
    elif plan["total_flops"] != flops and plan["total_tokens"] > 0:
        plan["total_tokens"] *= plan["total_flops"] / flops
        notes.append(say.tokens_bought(plan["total_tokens"]))


def _kept_settings(plan: Plan, before: Plan, changes: Plan) -> Plan:
    """What the earlier plan states and no change touched, but for what has a note of its own."""
    unsaid = {*changes, "warmup_tokens", "phases", "phase_start_tokens"}
    if plan["phases"]:
        unsaid.update(SCHEDULE_SETTINGS)
    stated = {name: value for name, value in before.items() if pd.notna(value) and value != ""}
    return {
        name: value for name, value in stated.items() if name not in unsaid and plan[name] == value
    }


def _fill_scale(plan: Plan, ladder: RunSet, notes: list[Note]) -> None:
    """Complete size, length and compute from those that are given."""
    given = {name for name in SCALE if not np.isnan(plan[name])}
    if not given:
        raise InputError(
            f"Describe the hero: give {option('params')} and {option('total_tokens')}, "
            f"{option('total_flops')}, or a plan with {option('hero')}.",
            code="no_hero",
        )
    sizing = sizing_of(ladder)
    has_both = given >= {"params", "total_tokens"}
    if sizing == "compute":
        _fill_compute(plan, has_both, notes)
        return
    if not has_both:
        _fill_size_and_length(plan, ladder, given, notes)
    six_nd = 6 * plan["params"] * plan["total_tokens"]
    if sizing == "flops" and "total_flops" not in given:
        ratio = flops_ratio(ladder, plan["params"])
        plan["total_flops"] = ratio * six_nd
        notes.append(say.flops_as_ladder(ratio, plan["total_flops"]))
    differs = "total_flops" in given and not np.isclose(plan["total_flops"], six_nd)
    if sizing == "params" and differs:
        notes.append(say.FLOPS_UNUSED)


def _fill_compute(plan: Plan, has_size_and_length: bool, notes: list[Note]) -> None:
    """For a ladder that knows nothing but compute."""
    if np.isnan(plan["total_flops"]):
        if not has_size_and_length:
            raise InputError(
                f"The ladder has compute alone. Give {option('total_flops')}, or "
                f"{option('params')} and {option('total_tokens')}.",
                code="incomplete_plan",
            )
        plan["total_flops"] = 6 * plan["params"] * plan["total_tokens"]
        notes.append(say.flops_as_6nd(plan["total_flops"]))
    notes.append(say.COMPUTE_ONLY)


def _fill_size_and_length(
    plan: Plan, ladder: RunSet, given: Collection[str], notes: list[Note]
) -> None:
    """From compute and the other of the two, or else at the ladder's tokens per parameter."""
    sizing = sizing_of(ladder)
    flops = plan["total_flops"]

    def flops_per_token_and_param(size: float) -> float:
        return 6 * flops_ratio(ladder, size) if sizing == "flops" else 6.0

    def solve_size(size_at: Callable[[float], float]) -> float:
        size = 1e9
        for _ in range(30):  # the ratio to 6ND varies slowly with size, so this settles at once
            size = size_at(flops_per_token_and_param(size))
        return size

    if len(given) == 1:
        sizes, lengths = size_and_length(ladder, sizing)
        sizes = np.where(ladder.plans["params"] > 0, ladder.plans["params"], sizes)
        ratio = float(np.median(lengths / sizes))
        if "params" in given:
            plan["total_tokens"] = ratio * plan["params"]
        elif "total_tokens" in given:
            plan["params"] = plan["total_tokens"] / ratio
        else:
            plan["params"] = solve_size(lambda cost: np.sqrt(flops / cost / ratio))
        notes.append(say.ratio_assumed(ratio))
    if np.isnan(plan["params"]):
        plan["params"] = solve_size(lambda cost: flops / cost / plan["total_tokens"])
    if np.isnan(plan["total_tokens"]):
        plan["total_tokens"] = flops / flops_per_token_and_param(plan["params"]) / plan["params"]
    notes.append(say.scale_assumed(plan["params"], plan["total_tokens"]))


def _keep_shares(plan: Plan, before: Plan, changes: Plan, notes: list[Note]) -> None:
    """When the run's length changes, what was placed along it moves in proportion."""
    factor = plan["total_tokens"] / before["total_tokens"]
    if np.isnan(factor) or factor == 1:
        return
    if plan["phases"] and "phases" not in changes:
        plan["phases"] = phases_text(stretched(stated_phases(settled_phases(before)), factor))
        notes.append(say.stretched("phases"))
    for name in ("warmup_tokens", "phase_start_tokens"):
        if name not in changes and plan[name] > 0:
            plan[name] *= factor
            notes.append(say.stretched(name))


def _fill_data(plan: Plan, ladder: RunSet, notes: list[Note]) -> None:
    """Settle a change of mix and repeats, where the rungs state them and the hero does not."""
    rungs = ladder.plans
    all_change_mix = (rungs["phase_start_tokens"] < rungs["total_tokens"]).all()
    if all_change_mix and np.isnan(plan["phase_start_tokens"]) and not mix_changes(plan):
        largest = rungs.loc[ladder.flops.idxmax()]
        share = largest["phase_start_tokens"] / largest["total_tokens"]
        plan["phase_start_tokens"] = share * plan["total_tokens"]
        notes.append(say.mix_assumed(share))
    rungs_state_repeats = rungs[list(REPEATS)].notna().any(axis=None)
    if rungs_state_repeats and all(np.isnan(plan[name]) for name in REPEATS):
        notes.append(say.fresh_data_assumed())


def _fill_sparsity(plan: Plan, ladder: RunSet, notes: list[Note]) -> None:
    """Where rungs differ in sparsity, a silent hero is dense if any is, else like the largest."""
    sparsity = log_sparsity(ladder.plans)
    if not np.isnan(plan["total_params"]) or not varies(sparsity):
        return
    ratio = 1.0 if np.nanmin(sparsity) < DENSE else np.exp(sparsity[ladder.flops.argmax()])
    plan["total_params"] = ratio * plan["params"]
    notes.append(say.sparsity_assumed(ratio))


def _own_rate(base: RunSet, name: str, plan: Plan) -> LearningRate | None:
    """The rate that the plan logs, placed with any length and batch that flags have supplied."""
    if name in base.given_rates:
        return base.given_rates[name]
    rows = base.checkpoints[base.checkpoints["run"] == name]
    if rows["lr"].isna().all():
        return None
    total = base.plans.at[name, "total_tokens"]
    if np.isnan(total):
        total = plan["total_tokens"]
    table = rows.assign(
        tokens=rows["tokens"].fillna(rows["step"] * plan["batch_tokens"]),
        total_tokens=total,
        warmup_tokens=plan["warmup_tokens"] / plan["total_tokens"] * total,
    )
    return RunSet.from_table(table).logged_rates.get(name)


def _settle_schedule(
    plan: Plan,
    own: LearningRate | None,
    changed: Collection[str],
    ladder: RunSet,
    notes: list[Note],
) -> LearningRate | None:
    """Fill the schedule from the largest rung. Returns the logged rate that stands in, if any."""
    rungs = ladder.plans.loc[ladder.flops.sort_values(ascending=False, kind="stable").index]
    largest = rungs.iloc[0].to_dict()
    asked = [name for name in SCHEDULE_SETTINGS if name in changed]
    if own and not asked:
        notes.append(say.LOGGED_RATE)
        return own

    is_silent = not (asked or plan["schedule"] or plan["phases"])
    if is_silent and largest["phases"] and plan["total_tokens"] > 0:
        factor = plan["total_tokens"] / largest["total_tokens"]
        plan |= with_phases(plan, stretched(stated_phases(largest), factor))
        notes.append(say.phases_followed(rungs.index[0]))
    if plan["phases"]:
        plan |= settled_phases(plan)
        require_plausible_rate(stated_phases(plan))
        return None

    taken: Plan = {}
    with_warmup = rungs[rungs["warmup_tokens"].notna()]
    if np.isnan(plan["warmup_tokens"]) and len(with_warmup):
        taken["warmup"] = warmup_share(with_warmup.iloc[0])
        plan["warmup_tokens"] = taken["warmup"] * plan["total_tokens"]
    logged_by = None
    if not plan["schedule"]:
        plan["schedule"] = largest["schedule"]
        if plan["schedule"] in ASSUMED_FINAL_LR:
            taken["schedule"] = plan["schedule"]
        else:
            logged_by = _finished_with_logged_rate(ladder, rungs.index)
    if logged_by and asked:
        raise InputError(
            f"The ladder logs its learning rate, so {option(asked[0])} needs "
            f"{option('schedule')} too.",
            code="incomplete_plan",
        )
    if logged_by:
        taken["logged_by"] = logged_by
    else:
        taken |= _fill_settings(plan, rungs[rungs["schedule"] == plan["schedule"]], asked, notes)
    if taken:
        notes.append(say.schedule_followed(taken))
    return ladder.rate(logged_by) if logged_by else None


def _fill_settings(plan: Plan, alike: pd.DataFrame, asked: list[str], notes: list[Note]) -> Plan:
    """Take a named schedule's settings from the largest rung on it. Returns those taken."""
    schedule = plan["schedule"]
    applicable = {"wsd": DECAY_SETTINGS, "constant": ()}.get(schedule, ("final_lr_fraction",))
    for name in asked:
        if name in DECAY_SETTINGS and name not in applicable:
            raise InputError(
                f"{option(name)} does nothing for this schedule. Add {option('schedule', 'wsd')}, "
                "or leave it out.",
                code="conflicting_options",
            )
    taken = {}
    for name in applicable:
        if not np.isnan(plan[name]):
            continue
        if alike[name].notna().any():
            plan[name] = taken[name] = alike[name].dropna().iloc[0]
        elif schedule in ASSUMED_FINAL_LR:
            assumed = ASSUMED_DECAY if name == "decay_fraction" else ASSUMED_FINAL_LR[schedule]
            notes.append(say.setting_assumed(name, assumed))
    if schedule not in ASSUMED_FINAL_LR:
        notes.append(say.schedule_unknown(ASSUMED_SCHEDULE))
    return taken


def _finished_with_logged_rate(ladder: RunSet, largest_first: Collection[str]) -> str | None:
    """An unfinished rung would leave the hero without the end of its decay."""
    is_late = (ladder.progress >= FINISHED) & ladder.checkpoints["lr"].notna()
    usable = set(ladder.checkpoints["run"][is_late]) & ladder.logged_rates.keys()
    return next((name for name in largest_first if name in usable), None)


def _place_checkpoints(
    name: str,
    rows: pd.DataFrame,
    before: PlanView,
    plan: PlanView,
    spacing: Spacing,
    ladder: RunSet,
    notes: list[Note],
) -> pd.DataFrame:
    """One run's checkpoints, with tokens if its length is known. `before` is its earlier plan."""
    total = plan["total_tokens"]
    batch = plan["batch_tokens"]
    if batch != before["batch_tokens"]:
        rows = rows.assign(step=rows["step"].where(rows["tokens"].isna()))
    rows = rows.assign(tokens=rows["tokens"].fillna(rows["step"] * batch))
    if (rows["step"].notna() & rows["tokens"].isna()).any():
        raise InputError(
            f"The plan gives steps for {name!r} but no batch_tokens. Add it, or give tokens.",
            code="incomplete_plan",
        )
    is_placed = rows["tokens"].notna().any()
    if np.isnan(total) and (is_placed or spacing != Spacing()):
        raise InputError(
            f"Checkpoints along {name!r} need its length. Give {option('total_tokens')}.",
            code="incomplete_plan",
        )
    if is_placed and before["total_tokens"] > 0 and total != before["total_tokens"]:
        rows = rows.assign(tokens=rows["tokens"] * total / before["total_tokens"], step=np.nan)
        notes.append(say.stretched("checkpoints"))

    every = _tokens_between(spacing, plan)
    if every is None and not is_placed and total > 0 and ladder.has_curves:
        every = total / USUAL_CHECKPOINTS
        notes.append(say.checkpoints_assumed(1 / USUAL_CHECKPOINTS))
    if every is not None:
        tokens = np.r_[every * np.arange(1, np.ceil(total / every - 1e-6)), total]
        columns = {"run": name, "tokens": tokens, "step": np.nan}
        rows = pd.DataFrame(columns, index=np.full(len(tokens), rows.index[0]))

    rows = rows.assign(tokens=rows["tokens"].fillna(total), loss=np.nan, lr=np.nan)
    outside = rows["tokens"][(rows["tokens"] <= 0) | (rows["tokens"] > OVERSHOOT * total)]
    if len(outside):
        raise InputError(
            f"{name!r} has a checkpoint at {format_count(outside.iloc[0])} tokens, outside its run "
            f"of {format_count(total)}. Remove it, or correct total_tokens.",
            code="past_the_end",
        )
    return rows.assign(step=rows["step"].fillna((rows["tokens"] / batch).round()))


def _tokens_between(spacing: Spacing, plan: PlanView) -> float | None:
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
    if every is None:
        return None
    if not 0 < every < np.inf:
        raise InputError(
            "The spacing of checkpoints must be a positive, finite number.", code="bad_value"
        )
    require_few_enough(plan["total_tokens"] / every)
    return every
