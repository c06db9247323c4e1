"""Settle the phases and forks that plans state, so that each run's plan stands by itself."""

import math
from collections.abc import Mapping

from bayes_forecast.errors import InputError
from bayes_forecast.notes import listed
from bayes_forecast.runs.columns import COLUMNS, Plan
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.phases import Phase, cut, mix_changes, parse_phases, phases_of, phases_text, settled_phases
from bayes_forecast.runs.schedules import ASSUMED_FINAL_LR
from bayes_forecast.runs.sizing import check_data, unique_tokens

_BLANK: Plan = {name: math.nan if column.numeric else "" for name, column in COLUMNS.items()}
_INHERITED = ("params", "total_params", "batch_tokens", "peak_lr")


def settle_plans(origin: str, plans: Mapping[str, Plan]) -> dict[str, Plan]:
    """Rungs' plans by name, with phases in tokens, and each fork's phases led by those of the run that it left.

    A plan holds only what is known, with its lengths in tokens. A fork's checkpoints up to `fork_tokens` are the
    other run's, so they are not fitted a second time.
    """
    settled: dict[str, Plan] = {}

    def settle(name: str, forks: tuple[str, ...]) -> Plan:
        if name not in settled:
            plan, place = _BLANK | plans[name], f"{origin}, run {name!r}"
            source = plan["forked_from"]
            if bool(source) != (plan["fork_tokens"] > 0):
                raise InputError(f"{place}: a fork needs both forked_from and fork_tokens.", code="bad_fork")
            if source and (source not in plans or source in (*forks, name)):
                raise InputError(
                    f"{place} is forked_from {source!r}, which is not an earlier run of this ladder. The runs are: "
                    f"{listed(plans, 20)}.",
                    code="bad_fork",
                )
            parent = settle(source, (*forks, name)) if source else None
            try:
                settled[name] = _forked(plan, parent) if parent else settled_phases(plan)
            except InputError as problem:
                raise InputError(f"{place}: {problem}", code=problem.code) from None
            if not math.isnan(settled[name]["total_tokens"]):
                check_data(place, settled[name])
            if any(change.effect for change in mix_changes(settled[name])):
                raise InputError(f"{place}: a rung shows what its mix does. Give mix_effect for a hero.", "bad_plan")
        return settled[name]

    return {name: {key: value for key, value in settle(name, ()).items() if value == value != ""} for name in plans}


def _forked(plan: Plan, parent: Plan) -> Plan:
    """The fork's own phases follow the parent's. Without any, it decays linearly to its final_lr_fraction, or 0."""
    start, total = plan["fork_tokens"], plan["total_tokens"]
    if not start <= parent["total_tokens"] * 1.001 or start >= total:
        raise InputError(
            f"fork_tokens of {format_count(start)} must lie within the total_tokens of {plan['forked_from']!r} and "
            "before the fork's own. Count a fork's tokens from the start of the run that it left.",
            code="bad_fork",
        )
    if not parent["phases"] and parent["schedule"] not in ASSUMED_FINAL_LR:
        raise InputError(f"give {plan['forked_from']!r} a schedule or phases, for the fork to start from.", "bad_fork")
    inherited = {name: parent[name] for name in _INHERITED if math.isnan(plan[name])}
    if math.isnan(plan["epochs"]) and math.isnan(plan["unique_tokens"]):
        inherited["unique_tokens"] = unique_tokens(parent, parent["total_tokens"])
    if math.isnan(plan["phase_start_tokens"]) and parent["phase_start_tokens"] < start:
        inherited["phase_start_tokens"] = parent["phase_start_tokens"]
    plan = {name: value for name, value in parent.items() if name not in COLUMNS} | plan | inherited
    shared = cut(phases_of(parent), start)
    if plan["phases"].startswith(phases_text(shared)):  # settled before, as in a table that `import` wrote
        return settled_phases(plan)
    if plan["phases"]:
        own = parse_phases(plan["phases"], plan["batch_tokens"], total_tokens=total, after=shared)
    elif math.isnan(total):
        raise InputError("a fork needs total_tokens, or phases of its own.", code="bad_fork")
    else:
        final = 0.0 if math.isnan(plan["final_lr_fraction"]) else plan["final_lr_fraction"]
        own = (Phase("decay", total, final),)
    plan = settled_phases(plan | {"phases": phases_text((*shared, *own))})
    if math.isnan(plan["total_flops"]):
        plan["total_flops"] = parent["total_flops"] * plan["total_tokens"] / parent["total_tokens"]
    return plan
