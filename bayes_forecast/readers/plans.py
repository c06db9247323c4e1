"""What a run's plan may say, how steps become tokens, and how a fork's plan is completed."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.formatting import format_count
from bayes_forecast.notes import listed
from bayes_forecast.readers.names import fold, is_active_count, role_of, split_unit
from bayes_forecast.runs.columns import COLUMNS, PLAN_COLUMNS, SCHEDULES, Plan
from bayes_forecast.runs.numbers import parse_number
from bayes_forecast.runs.phases import (
    Phase,
    cut,
    mix_changes,
    parse_phases,
    phases_of,
    phases_text,
    settled_phases,
)
from bayes_forecast.runs.schedules import ASSUMED_FINAL_LR
from bayes_forecast.runs.sizing import check_data, unique_tokens

_SCHEDULE_NAMES = {
    **{name: name for name in SCHEDULES},
    **dict.fromkeys(("cos", "cosinedecay", "cosinewithwarmup", "cosinewithminlr"), "cosine"),
    **dict.fromkeys(("lineardecay", "linearwithwarmup"), "linear"),
    **dict.fromkeys(("warmupstabledecay", "trapezoid", "trapezoidal"), "wsd"),
    **dict.fromkeys(("const", "constantwithwarmup"), "constant"),
    "unknown": "other",
}
_MAY_BE_ZERO = ("step", "tokens", "samples", "lr", "warmup_tokens", "warmup_steps", "trusted")
_CONFIGURED = (
    "params",
    "total_params",
    "total_tokens",
    "total_steps",
    "batch_tokens",
    "sequence_length",
)
_EXPERTS = re.compile(r"(moe)?(num|n)(local|routed|moe)?experts|moeexperts")
_NOT_TRAINING = re.compile(
    r"(?<![a-z])(e?val|validat\w+|evaluat\w+|test|profil\w+|teacher)(?![a-z])", re.I
)
_COUNTS_WITH_UNITS = ("params", "total_params", "total_tokens")
SMALLEST_COUNT = 10_000  # a judgement: a smaller one of those lacks its unit
_LARGEST = 1e100  # derived: products of two counts stay finite
_MOST_EMBEDDING = 2.2e9  # derived: two tables of 128,000 by 8,192
_BLANK: Plan = {name: math.nan if column.numeric else "" for name, column in COLUMNS.items()}
_INHERITED = ("params", "total_params", "batch_tokens", "peak_lr")


def parse_schedule(text: str) -> str:
    if fold(text) not in _SCHEDULE_NAMES:
        raise InputError(
            f"{text[:60]!r} is not a schedule. Use one of {', '.join(SCHEDULES)}.", code="bad_value"
        )
    return _SCHEDULE_NAMES[fold(text)]


def out_of_range(role: str, values: np.ndarray) -> tuple[int, str] | None:
    """The first value that a column of this role cannot hold, and why. Blanks pass."""
    if role.endswith("_fraction") or role == "trusted":
        is_bad = (values < 0) | (values > 1)
        rule = "a share between 0 and 1"
    elif role in _MAY_BE_ZERO:
        is_bad = (values < 0) | (values > _LARGEST)
        rule = "a finite number, not negative"
    else:
        is_bad = (values <= 0) | (values > _LARGEST)
        rule = "a positive, finite number"
    if not is_bad.any():
        return None
    index = int(is_bad.argmax())
    return index, f"{values[index]:g} cannot be a run's {role}. Give {rule}."


def plan_in_config(config: Mapping[str, object]) -> Plan:
    """The counts that a flattened training configuration states under a usual name.

    `sparse` marks a mixture of experts, where a count that is not called active is the total.
    """
    numbers = _numbers_in(config)
    plan: Plan = {}
    for name, number in numbers:
        if is_active_count(name) or (_EXPERTS.fullmatch(fold(name)) and number > 1):
            plan["sparse"] = True
    for name, number in numbers:
        role = "warmup_steps" if fold(name) == "warmupratio" and number < 1 else role_of(name)
        is_total = "sparse" in plan or fold(name) == "numparameters"
        if role == "params" and is_total and not is_active_count(name):
            role = "total_params"
        lacks_unit = role in _COUNTS_WITH_UNITS and number < SMALLEST_COUNT
        if role in (*_CONFIGURED, "warmup_steps") and not lacks_unit:
            plan.setdefault(role, number)
    if plan.get("warmup_steps", 1) < 1 and "total_steps" in plan:
        steps = plan["warmup_steps"] * plan["total_steps"]
        plan["warmup_steps"] = float(math.ceil(round(steps, 6)))
    return plan


def _numbers_in(config: Mapping[str, object]) -> list[tuple[str, float]]:
    """Training's positive settings by their last name. A planned early stop comes first."""
    numbers = []
    for path in sorted(config, key=lambda path: "stop_after" not in path):
        section, _, name = path.replace(".", "/").rpartition("/")
        is_scalar = isinstance(config[path], str | int | float)
        if is_scalar and len(name) > 2 and not _NOT_TRAINING.search(section):
            with suppress(InputError):
                numbers.append((name, parse_number(str(config[path])) * split_unit(name)[1]))
    return [(name, number) for name, number in numbers if 0 < number < _LARGEST]


def is_dense(plan: Plan) -> bool:
    """Whether a configuration's total is the active parameters, embeddings aside."""
    total = plan.get("total_params", math.nan)
    return not plan.get("sparse") and total - plan.get("params", total) < _MOST_EMBEDDING


def tokens_at(steps: np.ndarray, plan: Plan) -> np.ndarray:
    """Tokens seen once each of these steps is done; NaN if the plan has no batch size."""
    first = plan.get("first_step", 1)
    ramp = plan.get("batch_ramp") or [(first, plan.get("batch_tokens", math.nan))]
    starts = [first, *(max(start, first) for start, _ in ramp[1:])]
    tokens = np.zeros(len(steps))
    for start, end, (_, batch) in zip(starts, [*starts[1:], math.inf], ramp, strict=True):
        tokens += (np.clip(steps + 1, start, end) - start) * batch
    return tokens


def tokens_between(at: np.ndarray, steps: np.ndarray, tokens: np.ndarray, plan: Plan) -> np.ndarray:
    """Tokens at other steps than those logged, which are above 0. They go on at the last rate."""
    steps = np.append(plan.get("first_step", 1) - 1, steps)
    tokens = np.append(0, tokens)
    rate = (tokens[-1] - tokens[-2]) / (steps[-1] - steps[-2])
    return np.interp(at, steps, tokens) + rate * np.maximum(at - steps[-1], 0)


def in_tokens(plan: Plan) -> Plan:
    """The plan with its lengths in tokens, where they can be. A warm-up below 1 is a share."""
    plan = dict(plan)
    for length in ("total", "warmup"):
        steps = plan.get(f"{length}_steps")
        if length == "warmup" and steps and steps < 1:
            if "total_tokens" in plan:
                plan.setdefault("warmup_tokens", steps * plan["total_tokens"])
        elif steps is not None and "batch_tokens" in plan:
            last = steps + plan.get("first_step", 1) - 1
            plan.setdefault(f"{length}_tokens", float(tokens_at(np.array([last]), plan)[0]))
    return plan


def check_plan(place: str, plan: Plan) -> None:
    """Refuse values that are each possible, but not together."""
    for part, whole in (("params", "total_params"), ("warmup_tokens", "total_tokens")):
        if plan.get(part, 0) > 1.005 * plan.get(whole, math.inf):
            raise InputError(
                f"{place}, column {part!r}: {format_count(plan[part])} is more than the run's "
                f"{whole} of {format_count(plan[whole])}. Correct one of them.",
                code="inconsistent_plan",
            )


def past_the_end(place: str, name: str, tokens: float, planned: float) -> InputError:
    return InputError(
        f"{place}, column 'tokens': run {name!r} is at {tokens:,.0f} tokens, past its planned "
        f"length of {planned:,.0f}. Correct total_tokens, or the tokens per step.",
        code="past_the_end",
    )


def plan_columns(plan: Plan) -> Plan:
    return {name: plan[name] for name in PLAN_COLUMNS if name in plan}


def plan_table(plans: Mapping[str, Plan], extras: Mapping[str, Plan] | None = None) -> pd.DataFrame:
    """A row for each run, of its plan and its own columns."""
    rows = [(extras or {}).get(name, {}) | plan_columns(plan) for name, plan in plans.items()]
    return pd.DataFrame(rows, index=list(plans))


def settle_plans(origin: str, plans: Mapping[str, Plan]) -> dict[str, Plan]:
    """Rungs' plans by name, with phases in tokens, and a fork's led by those of its parent.

    A plan holds only what is known, with its lengths in tokens.
    """
    settled: dict[str, Plan] = {}

    def settle(name: str, forks: tuple[str, ...]) -> Plan:
        if name not in settled:
            place = f"{origin}, run {name!r}"
            plan = _BLANK | plans[name]
            source = plan["forked_from"]
            _check_fork(place, plan, [run for run in plans if source and run not in (*forks, name)])
            parent = settle(source, (*forks, name)) if source else None
            settled[name] = _settled(place, plan, parent)
        return settled[name]

    return {name: _known_part(settle(name, ())) for name in plans}


def _known_part(plan: Plan) -> Plan:
    known = {}
    for key, value in plan.items():
        is_nan = isinstance(value, float) and math.isnan(value)
        if not is_nan and value != "":
            known[key] = value
    return known


def _check_fork(place: str, plan: Plan, possible_parents: list[str]) -> None:
    source = plan["forked_from"]
    if bool(source) != (plan["fork_tokens"] > 0):
        message = f"{place}: a fork needs both forked_from and fork_tokens."
        raise InputError(message, code="bad_fork")
    if source and source not in possible_parents:
        raise InputError(
            f"{place} is forked_from {source!r}, which is not an earlier run of this ladder. "
            f"The others are: {listed(possible_parents, 20)}.",
            code="bad_fork",
        )


def _settled(place: str, plan: Plan, parent: Plan | None) -> Plan:
    try:
        plan = _forked(plan, parent) if parent else settled_phases(plan)
    except InputError as problem:
        raise InputError(f"{place}: {problem}", code=problem.code) from None
    if not math.isnan(plan["total_tokens"]):
        check_data(place, plan)
    if any(change.effect for change in mix_changes(plan)):
        message = f"{place}: a rung shows what its mix does. Give mix_effect for a hero."
        raise InputError(message, code="bad_plan")
    return plan


def _forked(plan: Plan, parent: Plan) -> Plan:
    """The fork's phases follow the parent's. Without any, it decays linearly to its last rate."""
    start = plan["fork_tokens"]
    total = plan["total_tokens"]
    if not start <= parent["total_tokens"] * 1.001 or start >= total:
        raise InputError(
            f"fork_tokens of {format_count(start)} must lie within the total_tokens of "
            f"{plan['forked_from']!r} and before the fork's own. Count a fork's tokens from the "
            "start of the run that it left.",
            code="bad_fork",
        )
    if not parent["phases"] and parent["schedule"] not in ASSUMED_FINAL_LR:
        message = f"give {plan['forked_from']!r} a schedule or phases, for the fork to start from."
        raise InputError(message, code="bad_fork")
    inherited = {name: parent[name] for name in _INHERITED if math.isnan(plan[name])}
    if math.isnan(plan["epochs"]) and math.isnan(plan["unique_tokens"]):
        inherited["unique_tokens"] = unique_tokens(parent, parent["total_tokens"])
    if math.isnan(plan["phase_start_tokens"]) and parent["phase_start_tokens"] < start:
        inherited["phase_start_tokens"] = parent["phase_start_tokens"]
    plan = {name: value for name, value in parent.items() if name not in COLUMNS} | plan | inherited
    shared = cut(phases_of(parent), start)
    if plan["phases"].startswith(phases_text(shared)):  # as in a table that `import` wrote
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
