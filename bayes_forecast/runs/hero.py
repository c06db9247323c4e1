"""Complete a hero's plan from the ladder or from a saved plan, saying what was assumed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.runs.hero_checkpoints import Spacing, place_checkpoints
from bayes_forecast.runs.numbers import format_count, parse_number
from bayes_forecast.runs.runset import PLAN_COLUMNS, SCHEDULES, RunSet, complete_columns
from bayes_forecast.runs.schedules import (
    ASSUMED_DECAY,
    ASSUMED_FINAL_LR,
    ASSUMED_SCHEDULE,
    is_logged,
    warmup_share,
)
from bayes_forecast.runs.sizing import flops_ratio, size_and_length, sizing_of

Plan = dict[str, Any]
SCALE = ("params", "total_tokens", "total_flops")


def plan_hero(
    ladder: RunSet, base: RunSet | None, changes: Mapping[str, Any], spacing: Spacing | None = None
) -> tuple[RunSet, list[str]]:
    """The runs of `base`, or one new run, with `changes` made and every gap filled; and the assumptions."""
    changes = {name: checked_setting(name, value) for name, value in changes.items() if value is not None}
    base = base or RunSet.from_table(pd.DataFrame({"run": ["hero"]}))
    plans, rows, notes = {}, [], []
    for name, before in base.plans.to_dict("index").items():
        said: list[str] = []
        own = base.checkpoints[base.checkpoints["run"] == name]
        if changes.keys() & {"schedule", "final_lr_fraction", "decay_fraction"}:
            own = own.assign(lr=np.nan)
        plan = _changed(before, changes, said)
        _fill_scale(plan, ladder, said)
        own = place_checkpoints(name, own, before, plan, spacing or Spacing(), ladder, said)
        if not is_logged(own["lr"].to_numpy()):
            own = _fill_schedule(plan, own, ladder, said)
        if plan["warmup_tokens"] >= plan["total_tokens"]:
            raise InputError(f"The warm-up of {name!r} is as long as the run. Give a smaller --warmup-tokens.")
        plans[name] = plan
        rows.append(own)
        notes += [note if len(base.plans) == 1 else f"{name}: {note}" for note in said]
    table = pd.concat(rows).sort_index(kind="stable")  # the index holds each row's place in the plan file
    return RunSet(*complete_columns(pd.DataFrame.from_dict(plans, orient="index"), table)), notes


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


def _changed(before: Plan, changes: Plan, said: list[str]) -> Plan:
    """Apply the changes, and keep what depends on them consistent."""
    plan = before | changes
    moved = {name for name in changes if changes[name] != before[name] and not pd.isna(before[name])}
    if "schedule" in moved and before["schedule"]:
        plan |= {name: np.nan for name in ("final_lr_fraction", "decay_fraction") if name not in changes}
    if "params" in moved:
        plan |= {name: np.nan for name in ("total_flops", "total_params") if name not in changes}
    elif "total_tokens" in moved and "total_flops" not in changes:
        plan["total_flops"] *= plan["total_tokens"] / before["total_tokens"]
    elif "total_flops" in moved and "total_tokens" not in changes and not np.isnan(plan["total_tokens"]):
        plan["total_tokens"] *= plan["total_flops"] / before["total_flops"]
        said.append(f"The size stays, so that compute buys {format_count(plan['total_tokens'])} tokens.")
    kept = [
        f"{name} {value if name == 'schedule' else format_count(value)}"
        for name, value in before.items()
        if name not in changes and value == plan[name] and value != ""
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
    elif sizing == "params" and params and tokens and flops:
        said.append("Not every rung counts its own FLOPs, so the forecast goes by the hero's params instead.")


def _fill_schedule(plan: Plan, rows: pd.DataFrame, ladder: RunSet, said: list[str]) -> pd.DataFrame:
    """Follow the largest rung, or the largest one on the hero's schedule."""
    rungs = ladder.plans.loc[ladder.flops.sort_values(ascending=False, kind="stable").index]
    taken = []
    if not plan["schedule"]:
        is_largest = (ladder.checkpoints["run"] == rungs.index[0]).to_numpy()
        lr = ladder.checkpoints["lr"].to_numpy()[is_largest]
        plan["schedule"] = rungs["schedule"].iloc[0]
        if is_logged(lr) and plan["schedule"] not in ASSUMED_FINAL_LR and len(rows) >= 10:
            share, known = rows["tokens"] / plan["total_tokens"], np.isfinite(lr)
            rows = rows.assign(lr=np.interp(share, ladder.progress[is_largest][known], lr[known]))
            taken.append(f"the learning rate that {rungs.index[0]} logged")
        elif plan["schedule"] in ASSUMED_FINAL_LR:
            taken.append(f"a {plan['schedule']} schedule")
    alike = rungs[rungs["schedule"] == plan["schedule"]]
    defaults = {"final_lr_fraction": ASSUMED_FINAL_LR.get(plan["schedule"]), "decay_fraction": ASSUMED_DECAY}
    for name in {"wsd": list(defaults), "constant": []}.get(plan["schedule"], ["final_lr_fraction"]):
        if np.isnan(plan[name]) and alike[name].notna().any():
            plan[name] = alike[name].dropna().iloc[0]
            taken.append(f"{name} {plan[name]:g}")
        elif np.isnan(plan[name]) and plan["schedule"] in ASSUMED_FINAL_LR:
            said.append(f"No {name} is given for the hero, so it is taken as {defaults[name]:g}.")
    if np.isnan(plan["warmup_tokens"]) and rungs["warmup_tokens"].notna().any():
        share = warmup_share(rungs[rungs["warmup_tokens"].notna()].iloc[0])
        plan["warmup_tokens"] = share * plan["total_tokens"]
        taken.append(f"{share:.1%} warm-up")
    if taken:
        said.append(f"The hero follows the ladder in having {', '.join(taken)}.")
    if plan["schedule"] not in ASSUMED_FINAL_LR and rows["lr"].isna().all():
        said.append(f"The hero's schedule is unknown, so it is taken as {ASSUMED_SCHEDULE}.")
    return rows
