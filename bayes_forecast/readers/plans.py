"""What a run's plan may say, how steps become tokens, and how a fork's plan comes to stand by itself."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.notes import listed
from bayes_forecast.readers.names import fold, is_active_count, role_of, split_unit
from bayes_forecast.runs.columns import COLUMNS, PLAN_COLUMNS, SCHEDULES, Plan
from bayes_forecast.runs.numbers import format_count, parse_number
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
_LEAST = dict.fromkeys(
    ("params", "total_params", "total_tokens"), 10_000
)  # a smaller count lacks its unit
_LARGEST = 1e100  # products of two counts stay finite
_MOST_EMBEDDING = 2.2e9  # two tables of 128,000 by 8,192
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
    if role.endswith("_fraction"):
        bad, rule = (values < 0) | (values > 1), "a share between 0 and 1"
    elif role in _MAY_BE_ZERO:
        bad, rule = (values < 0) | (values > _LARGEST), "a finite number, not negative"
    else:
        bad, rule = (values <= 0) | (values > _LARGEST), "a positive, finite number"
    if not bad.any():
        return None
    index = int(bad.argmax())
    return index, f"{values[index]:g} cannot be a run's {role}. Give {rule}."


def plan_in_config(config: Mapping[str, object]) -> Plan:
    """The counts that a flattened training configuration states under a usual name.

    `sparse` marks a mixture of experts, where a count of parameters that is not called active is the total.
    """
    numbers: list[tuple[str, float]] = []
    for path, value in sorted(config.items(), key=lambda item: "stop_after" not in item[0]):
        section, _, name = path.replace(".", "/").rpartition("/")
        if (
            len(name) > 2
            and isinstance(value, str | int | float)
            and not _NOT_TRAINING.search(section)
        ):
            with suppress(InputError):
                numbers.append((name, parse_number(str(value)) * split_unit(name)[1]))
    numbers = [(name, number) for name, number in numbers if 0 < number < _LARGEST]
    sparse = any(
        is_active_count(name) or (_EXPERTS.fullmatch(fold(name)) and number > 1)
        for name, number in numbers
    )
    plan: Plan = {"sparse": True} if sparse else {}
    for name, number in numbers:
        role = "warmup_steps" if fold(name) == "warmupratio" and number < 1 else role_of(name)
        if (
            role == "params"
            and not is_active_count(name)
            and (sparse or fold(name) == "numparameters")
        ):
            role = "total_params"
        if role in (*_CONFIGURED, "warmup_steps") and number >= _LEAST.get(role, 0):
            plan.setdefault(role, number)
    if plan.get("warmup_steps", 1) < 1 and "total_steps" in plan:
        plan["warmup_steps"] = float(
            math.ceil(round(plan["warmup_steps"] * plan["total_steps"], 6))
        )
    return plan


def is_dense(plan: Plan) -> bool:
    """Whether a configuration's total can differ from the active parameters by the embeddings at most."""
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
    """Tokens at other steps than those logged, going on at the last rate. The logged steps are above 0."""
    steps, tokens = np.append(plan.get("first_step", 1) - 1, steps), np.append(0, tokens)
    rate = (tokens[-1] - tokens[-2]) / (steps[-1] - steps[-2])
    return np.interp(at, steps, tokens) + rate * np.maximum(at - steps[-1], 0)


def in_tokens(plan: Plan) -> Plan:
    """The plan with its lengths in tokens, where they can be. A `warmup_steps` below 1 is a share of the run."""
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
                f"{place}, column {part!r}: {format_count(plan[part])} is more than the run's {whole} of "
                f"{format_count(plan[whole])}. Correct one of them.",
                code="inconsistent_plan",
            )


def past_the_end(place: str, name: str, tokens: float, planned: float) -> InputError:
    return InputError(
        f"{place}, column 'tokens': run {name!r} is at {tokens:,.0f} tokens, past its planned length of "
        f"{planned:,.0f}. Correct total_tokens, or the tokens per step.",
        code="past_the_end",
    )


def plan_columns(plan: Plan) -> Plan:
    return {name: plan[name] for name in PLAN_COLUMNS if name in plan}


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
                raise InputError(
                    f"{place}: a fork needs both forked_from and fork_tokens.", code="bad_fork"
                )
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
                raise InputError(
                    f"{place}: a rung shows what its mix does. Give mix_effect for a hero.",
                    "bad_plan",
                )
        return settled[name]

    return {
        name: {key: value for key, value in settle(name, ()).items() if value == value != ""}
        for name in plans
    }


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
        raise InputError(
            f"give {plan['forked_from']!r} a schedule or phases, for the fork to start from.",
            "bad_fork",
        )
    inherited = {name: parent[name] for name in _INHERITED if math.isnan(plan[name])}
    if math.isnan(plan["epochs"]) and math.isnan(plan["unique_tokens"]):
        inherited["unique_tokens"] = unique_tokens(parent, parent["total_tokens"])
    if math.isnan(plan["phase_start_tokens"]) and parent["phase_start_tokens"] < start:
        inherited["phase_start_tokens"] = parent["phase_start_tokens"]
    plan = {name: value for name, value in parent.items() if name not in COLUMNS} | plan | inherited
    shared = cut(phases_of(parent), start)
    if plan["phases"].startswith(
        phases_text(shared)
    ):  # settled before, as in a table that `import` wrote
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
