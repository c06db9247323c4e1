"""Complete a hero's plan from the ladder or from a saved plan, saying what was assumed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.runs.numbers import format_count, parse_number
from bayes_forecast.runs.runset import PLAN_COLUMNS, SCHEDULES, RunSet, complete_columns
from bayes_forecast.runs.schedules import ASSUMED_DECAY, ASSUMED_FINAL_LR, ASSUMED_SCHEDULE, LearningRate, warmup_share
from bayes_forecast.runs.sizing import flops_ratio, size_and_length, sizing_of

Plan = dict[str, Any]
SCALE = ("params", "total_tokens", "total_flops")
SCHEDULE_SETTINGS = ("schedule", "final_lr_fraction", "decay_fraction")
FINISHED = 0.95
MOST_CHECKPOINTS = 5000  # joint draws need a covariance matrix of this size
USUAL_CHECKPOINTS = 20
OVERSHOOT = 1.001  # a last step rounds up to a whole batch


@dataclass(frozen=True)
class Spacing:
    tokens: float | None = None
    steps: float | None = None


def plan_hero(
    ladder: RunSet, base: RunSet | None, changes: Mapping[str, Any], spacing: Spacing | None = None
) -> tuple[RunSet, list[str]]:
    """The runs of `base`, or one new run, with `changes` made and every gap filled; and the assumptions."""
    changes = {name: checked_setting(name, value) for name, value in changes.items() if value is not None}
    base = base or RunSet.from_table(pd.DataFrame({"run": ["hero"]}))
    plans, rows, rates, notes = {}, [], {}, []
    for name, before in base.plans.to_dict("index").items():
        said: list[str] = []
        plan = _changed(before, changes, said)
        _fill_scale(plan, ladder, said)
        if "warmup_tokens" not in changes and plan["warmup_tokens"] > 0 and before["total_tokens"] > 0:
            plan["warmup_tokens"] *= plan["total_tokens"] / before["total_tokens"]
            said += ["The warm-up keeps its share of the run."] * (plan["total_tokens"] != before["total_tokens"])
        if plan["warmup_tokens"] >= plan["total_tokens"]:
            raise InputError(f"The warm-up of {name!r} is as long as the run. Give a smaller --warmup-tokens.")
        own = base.checkpoints[base.checkpoints["run"] == name]
        rows.append(place_checkpoints(name, own, before, plan, spacing or Spacing(), ladder, said))
        if rate := settle_schedule(plan, _own_rate(base, name, plan), changes, ladder, said):
            rates[name] = rate
        plans[name] = plan
        notes += [note if len(base.plans) == 1 else f"{name}: {note}" for note in said]
    table = pd.concat(rows).sort_index(kind="stable")  # the index holds each row's place in the plan file
    return RunSet(*complete_columns(pd.DataFrame.from_dict(plans, orient="index"), table), given_rates=rates), notes


def with_plan_of(runs: RunSet, earlier: RunSet) -> RunSet:
    """These runs, with what their plans leave out taken from the one run of `earlier`."""
    (name,) = earlier.plans.index
    stated = runs.plans.replace({"schedule": {"": None}})
    same_schedule = stated[list(SCHEDULE_SETTINGS)].isna().all(axis=None)
    plans = stated.fillna(
        earlier.plans.loc[name].drop([] if same_schedule else ["final_lr_fraction", "decay_fraction"])
    )
    keeps_rate = same_schedule and name in earlier.logged_rates and not runs.logged_rates
    rates = dict.fromkeys(plans.index, earlier.rate(name)) if keeps_rate else {}
    return RunSet(*complete_columns(plans, runs.checkpoints), given_rates=rates)


def checked_setting(name: str, value: Any) -> Any:
    """A plan column's value as given by a flag or a keyword."""
    flag = f"--{name.replace('_', '-')}"
    if name not in PLAN_COLUMNS:
        raise InputError(f"A plan has no {name!r}. It has: {', '.join(PLAN_COLUMNS)}.")
    if name == "schedule":
        if value not in SCHEDULES:
            raise InputError(f"{flag} is {value!r}. Use one of {', '.join(SCHEDULES)}.")
        return value
    number = parse_number(value) if isinstance(value, str) else float(value)
    if name.endswith("_fraction") and not 0 <= number <= 1:
        raise InputError(f"{flag} is {number:g}. Give a share from 0 to 1.")
    if not (0 < number < np.inf or (number == 0 and name in ("warmup_tokens", "final_lr_fraction"))):
        raise InputError(f"{flag} is {number:g}. Give a positive, finite number.")
    return number


def _own_rate(base: RunSet, name: str, plan: Plan) -> LearningRate | None:
    """The rate that the plan logs, placed with the length and batch that flags may have supplied."""
    if name in base.given_rates:
        return base.given_rates[name]
    rows, total = base.checkpoints[base.checkpoints["run"] == name], base.plans.at[name, "total_tokens"]
    tokens = rows["tokens"].fillna(rows["step"] * plan["batch_tokens"])
    table = rows.assign(tokens=tokens, total_tokens=total if total > 0 else plan["total_tokens"])
    warmup = plan["warmup_tokens"] / plan["total_tokens"] * table["total_tokens"]
    return RunSet.from_table(table.assign(warmup_tokens=warmup)).logged_rates.get(name)


def _changed(before: Plan, changes: Plan, said: list[str]) -> Plan:
    """Apply the changes, and keep what depends on them consistent."""
    plan = before | changes
    moved = {name for name in changes if changes[name] != before[name] and not pd.isna(before[name])}
    if "schedule" in moved and before["schedule"]:
        plan |= {name: np.nan for name in ("final_lr_fraction", "decay_fraction") if name not in changes}
    flops = before["total_flops"] if before["total_flops"] > 0 else 6 * before["params"] * before["total_tokens"]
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
            said.append(f"The size stays, so that compute buys {format_count(plan['total_tokens'])} tokens.")
    if plan["params"] != before["params"] and before["params"] > 0 and "total_params" not in changes:
        plan["total_params"] = np.nan
    kept = [
        f"{name} {value if name == 'schedule' else format_count(value)}"
        for name, value in before.items()
        if name not in (*changes, "warmup_tokens") and value == plan[name] and value != ""
    ]
    if changes and kept:
        said.append(f"Kept from the earlier plan: {', '.join(kept)}.")
    return plan


def _fill_scale(plan: Plan, ladder: RunSet, said: list[str]) -> None:
    params, tokens, flops = (not np.isnan(plan[name]) for name in SCALE)
    sizing = sizing_of(ladder)
    if not (params or tokens or flops):
        raise InputError("Describe the hero: give --params and --total-tokens, --total-flops, or --hero PLAN.")
    if sizing == "compute":
        if not flops and not (params and tokens):
            raise InputError("The ladder has compute alone. Give --total-flops, or --params and --total-tokens.")
        if not flops:
            plan["total_flops"] = 6 * plan["params"] * plan["total_tokens"]
            said.append(f"Compute is taken as 6ND, {plan['total_flops']:.3g} FLOPs; count it as the ladder does.")
        said.append("The ladder has compute alone, so the hero is taken to split it as the rungs do.")
        return

    def cost(size: float) -> float:
        return 6 * size * (flops_ratio(ladder, size) if sizing == "flops" else 1.0)

    def solve(size_at: Any) -> float:
        size = 1e9
        for _ in range(30):  # the ratio to 6ND varies slowly with size, so this settles at once
            size = size_at(cost(size) / size)
        return size

    if params + tokens + flops == 1:
        sizes, lengths = size_and_length(ladder, sizing)
        ratio = float(np.median(lengths / np.where(ladder.plans["params"] > 0, ladder.plans["params"], sizes)))
        if params:
            plan["total_tokens"] = ratio * plan["params"]
        else:
            plan["params"] = (
                plan["total_tokens"] / ratio
                if tokens
                else solve(lambda six: np.sqrt(plan["total_flops"] / six / ratio))
            )
        said.append(f"The hero keeps the ladder's {ratio:.0f} tokens a parameter.")
    if np.isnan(plan["params"]):
        plan["params"] = solve(lambda six: plan["total_flops"] / six / plan["total_tokens"])
    if np.isnan(plan["total_tokens"]):
        plan["total_tokens"] = plan["total_flops"] / cost(plan["params"])
    if not (params and tokens):
        size, length = format_count(plan["params"]), format_count(plan["total_tokens"])
        said.append(f"The hero is taken to have {size} parameters and {length} tokens.")
    if sizing == "flops" and not flops:
        plan["total_flops"] = cost(plan["params"]) * plan["total_tokens"]
        said.append(
            f"The ladder counts its own FLOPs. Its ratio to 6ND, carried to the hero's size, is "
            f"{flops_ratio(ladder, plan['params']):.3f}, which gives {plan['total_flops']:.3g} FLOPs."
        )
    elif (
        sizing == "params" and not np.isclose(plan["total_flops"], 6 * plan["params"] * plan["total_tokens"]) and flops
    ):
        said.append("The ladder goes by params and tokens, so the hero's total_flops is not used.")


def settle_schedule(
    plan: dict[str, Any], own: LearningRate | None, changed: Collection[str], ladder: RunSet, said: list[str]
) -> LearningRate | None:
    """Fill the plan's schedule from the largest rung. Gives the logged rate that stands in for it, if one does."""
    rungs = ladder.plans.loc[ladder.flops.sort_values(ascending=False, kind="stable").index]
    asked = [name for name in SCHEDULE_SETTINGS if name in changed]
    rate, taken = None if asked else own, []
    if np.isnan(plan["warmup_tokens"]) and rungs["warmup_tokens"].notna().any() and not rate:
        share = warmup_share(rungs[rungs["warmup_tokens"].notna()].iloc[0])
        plan["warmup_tokens"] = share * plan["total_tokens"]
        taken.append(f"{share:.1%} warm-up")
    if rate:
        said.append("The hero's learning rate is a logged one, stretched over its length.")
    elif not plan["schedule"]:
        plan["schedule"] = rungs["schedule"].iloc[0]
        if plan["schedule"] in ASSUMED_FINAL_LR:
            taken.append(f"a {plan['schedule']} schedule")
        elif model := _finished_with_logged_rate(ladder, rungs.index):
            if asked:
                raise InputError(f"The ladder logs its learning rate, so {_flag(asked[0])} needs --schedule too.")
            rate = ladder.rate(model)
            taken.append(f"the learning rate that {model} logged")
    if not rate:
        taken += _fill_settings(plan, rungs[rungs["schedule"] == plan["schedule"]], asked, said)
    if taken:
        said.append(f"The hero follows the ladder in having {', '.join(taken)}.")
    return rate


def _fill_settings(plan: dict[str, Any], alike: Any, asked: list[str], said: list[str]) -> list[str]:
    """Take the named schedule's settings from the largest rung on that schedule; gives those that were taken."""
    schedule, taken = plan["schedule"], []
    defaults = {"final_lr_fraction": ASSUMED_FINAL_LR.get(schedule), "decay_fraction": ASSUMED_DECAY}
    applies = {"wsd": list(defaults), "constant": []}.get(schedule, ["final_lr_fraction"])
    if idle := [name for name in asked if name in defaults and name not in applies]:
        raise InputError(f"{_flag(idle[0])} does nothing for this schedule. Add --schedule wsd, or leave it out.")
    for name in applies:
        if np.isnan(plan[name]) and alike[name].notna().any():
            plan[name] = alike[name].dropna().iloc[0]
            taken.append(f"{name} {plan[name]:g}")
        elif np.isnan(plan[name]) and schedule in ASSUMED_FINAL_LR:
            said.append(f"No {name} is given for the hero, so it is taken as {defaults[name]:g}.")
    if schedule not in ASSUMED_FINAL_LR:
        said.append(f"The hero's schedule is unknown, so it is taken as {ASSUMED_SCHEDULE}.")
    return taken


def _finished_with_logged_rate(ladder: RunSet, largest_first: Collection[str]) -> str | None:
    """An unfinished rung would leave the hero without the end of its decay."""
    finished = set(ladder.checkpoints["run"][(ladder.progress >= FINISHED) & ladder.checkpoints["lr"].notna()])
    return next((name for name in largest_first if name in finished and name in ladder.logged_rates), None)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def place_checkpoints(
    name: str,
    rows: pd.DataFrame,
    before: Mapping[str, Any],
    plan: Mapping[str, Any],
    spacing: Spacing,
    ladder: RunSet,
    said: list[str],
) -> pd.DataFrame:
    """One run's checkpoints, with tokens wherever its length is known. `before` is its plan as first given."""
    total, batch = plan["total_tokens"], plan["batch_tokens"]
    if batch != before["batch_tokens"]:
        rows = rows.assign(step=rows["step"].where(rows["tokens"].isna()))
    rows = rows.assign(tokens=rows["tokens"].fillna(rows["step"] * batch))
    if (rows["step"].notna() & rows["tokens"].isna()).any():
        raise InputError(f"The plan gives steps for {name!r} but no batch_tokens. Add it, or give tokens.")
    if np.isnan(total) and (rows["tokens"].notna().any() or spacing != Spacing()):
        raise InputError(f"Checkpoints along {name!r} need its length. Give --total-tokens.")
    if total != before["total_tokens"] and rows["tokens"].notna().any() and before["total_tokens"] > 0:
        rows = rows.assign(tokens=rows["tokens"] * total / before["total_tokens"], step=np.nan)
        said.append("The checkpoints stay at the same shares of the run.")

    every = _every(spacing, plan)
    if every is None and rows["tokens"].isna().all() and total > 0 and ladder.has_curves:
        every = total / USUAL_CHECKPOINTS
        said.append("No checkpoints are given, so there is one at every 5% of the run.")
    if every is not None:
        tokens = np.r_[every * np.arange(1, np.ceil(total / every - 1e-6)), total]
        columns = {"run": name, "tokens": tokens, "step": np.nan}
        rows = pd.DataFrame(columns, index=np.full(len(tokens), rows.index[0]))

    rows = rows.assign(tokens=rows["tokens"].fillna(total), loss=np.nan, lr=np.nan)
    if len(outside := rows["tokens"][(rows["tokens"] <= 0) | (rows["tokens"] > OVERSHOOT * total)]):
        raise InputError(
            f"{name!r} has a checkpoint at {format_count(outside.iloc[0])} tokens, outside its run of "
            f"{format_count(total)}. Remove it, or correct total_tokens."
        )
    return rows.assign(step=rows["step"].fillna((rows["tokens"] / batch).round()))


def require_few_enough(count: float) -> None:
    if count > MOST_CHECKPOINTS:
        raise InputError(
            f"That is {count:,.0f} checkpoints, and the limit is {MOST_CHECKPOINTS:,}. "
            "Space them more widely with --every-tokens or --every-steps."
        )


def _every(spacing: Spacing, plan: Mapping[str, Any]) -> float | None:
    if spacing.tokens is not None and spacing.steps is not None:
        raise InputError("Give --every-tokens or --every-steps, not both.")
    if spacing.steps is not None and np.isnan(plan["batch_tokens"]):
        raise InputError("--every-steps needs the tokens in a step. Give --batch-tokens.")
    every = spacing.tokens if spacing.steps is None else spacing.steps * plan["batch_tokens"]
    if every is not None:
        if not 0 < every < np.inf:
            raise InputError("The spacing of checkpoints must be a positive, finite number.")
        require_few_enough(plan["total_tokens"] / every)
    return every
