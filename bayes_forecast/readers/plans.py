"""What a run's plan may say, and how steps become tokens."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.readers.names import COUNTS, fold, role_of
from bayes_forecast.readers.table import Plan
from bayes_forecast.runs.numbers import format_count, parse_number
from bayes_forecast.runs.runset import PLAN_COLUMNS, SCHEDULES

_SCHEDULE_NAMES = {
    **{name: name for name in SCHEDULES},
    **dict.fromkeys(("cos", "cosinedecay", "cosinewithwarmup", "cosinewithminlr"), "cosine"),
    **dict.fromkeys(("lineardecay", "linearwithwarmup"), "linear"),
    **dict.fromkeys(("warmupstabledecay", "trapezoid", "trapezoidal"), "wsd"),
    **dict.fromkeys(("const", "constantwithwarmup"), "constant"),
    "unknown": "other",
}
_MAY_BE_ZERO = ("step", "tokens", "samples", "lr", "warmup_tokens", "warmup_steps")
_LARGEST = 1e100  # products of two counts stay finite


def parse_schedule(text: str) -> str:
    if fold(text) not in _SCHEDULE_NAMES:
        raise InputError(f"{text[:60]!r} is not a schedule. Use one of {', '.join(SCHEDULES)}.")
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


def plan_in_config(config: Mapping[str, Any]) -> Plan:
    """The counts that a flattened training configuration states under a usual name."""
    plan: Plan = {}
    for path, value in sorted(config.items(), key=lambda item: "stop_after" not in item[0]):
        name = path.replace(".", "/").rpartition("/")[2]
        role = role_of(name)
        if role in (*COUNTS, "warmup_steps") and len(name) > 1 and isinstance(value, str | int | float):
            try:
                number = parse_number(str(value))
            except InputError:
                continue
            if 0 < number < _LARGEST:
                plan.setdefault(role, number)
    return plan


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
    """The plan with its lengths in tokens, where they are given in steps and the batch size is known."""
    plan = dict(plan)
    for length in ("total", "warmup"):
        if f"{length}_steps" in plan and "batch_tokens" in plan:
            last = plan[f"{length}_steps"] + plan.get("first_step", 1) - 1
            plan.setdefault(f"{length}_tokens", float(tokens_at(np.array([last]), plan)[0]))
    return plan


def check_plan(place: str, plan: Plan) -> None:
    """Refuse values that are each possible, but not together."""
    for part, whole in (("params", "total_params"), ("warmup_tokens", "total_tokens")):
        if plan.get(part, 0) > 1.005 * plan.get(whole, math.inf):
            raise InputError(
                f"{place}, column {part!r}: {format_count(plan[part])} is more than the run's {whole} of "
                f"{format_count(plan[whole])}. Correct one of them."
            )


def past_the_end(place: str, name: str, tokens: float, planned: float) -> InputError:
    return InputError(
        f"{place}, column 'tokens': run {name!r} is at {tokens:,.0f} tokens, past its planned length of "
        f"{planned:,.0f}. Correct total_tokens, or the tokens per step."
    )


def plan_columns(plan: Plan) -> Plan:
    return {name: plan[name] for name in PLAN_COLUMNS if name in plan}
