"""Settle a hero's learning rate: its own, or else the ladder's."""

from collections.abc import Collection
from typing import Any

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import ASSUMED_DECAY, ASSUMED_FINAL_LR, ASSUMED_SCHEDULE, LearningRate, warmup_share

SCHEDULE_SETTINGS = ("schedule", "final_lr_fraction", "decay_fraction")
FINISHED = 0.95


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
