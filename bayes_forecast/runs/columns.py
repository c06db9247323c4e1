"""The one table of plan columns. Standard library only: the command line makes flags of it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from bayes_forecast.errors import InputError, option
from bayes_forecast.runs.numbers import parse_number

SCHEDULES = ("cosine", "linear", "wsd", "constant", "other")
ColumnKind = Literal["count", "number", "share", "schedule", "range", "phases", "text"]
type Plan = dict[str, Any]  # by column, whose kind gives the type of its value
type PlanView = Mapping[str, Any]


@dataclass(frozen=True)
class Column:
    """Something that a plan may state. Counts, numbers and shares are floats, the rest text."""

    name: str
    kind: ColumnKind
    help: str
    may_be_zero: bool = False
    hero: bool = True  # whether a flag or a keyword can set it

    @property
    def numeric(self) -> bool:
        return self.kind in ("count", "number", "share")


COLUMNS = {
    column.name: column
    for column in (
        Column("params", "count", "parameters; the active ones of a mixture of experts"),
        Column("total_params", "count", "all parameters of a mixture of experts"),
        Column("total_tokens", "count", "planned length in tokens, repeats included"),
        Column("total_flops", "count", "planned compute, counted as the ladder counts it"),
        Column("batch_tokens", "count", "tokens in a step"),
        Column("warmup_tokens", "count", "length of the warm-up", may_be_zero=True),
        Column(
            "final_lr_fraction", "share", "the last learning rate over the peak", may_be_zero=True
        ),
        Column("decay_fraction", "share", "the share of a wsd run spent decaying"),
        Column("schedule", "schedule", "shape of the learning rate"),
        Column("peak_lr", "number", "the peak learning rate"),
        Column("unique_tokens", "count", "size of the data set, if the run repeats it"),
        Column(
            "epochs", "number", "passes over the data in the whole run, in place of unique tokens"
        ),
        Column("phase_start_tokens", "count", "where the run changes its data mix"),
        Column(
            "mix_effect",
            "range",
            "90% range for what that change does to the final loss, such as -3%..0%",
        ),
        Column(
            "phases",
            "phases",
            "the schedule in full, such as 'warmup until=1%; stable until=80%; decay lr=0'",
        ),
        Column(
            "setting_cost",
            "range",
            "90% range for what its rate and batch add to a tuned run's loss, such as 1%..3%",
            hero=False,
        ),
        Column("forked_from", "text", "the rung from whose checkpoint this one starts", hero=False),
        Column(
            "fork_tokens",
            "count",
            "tokens that the other rung had seen at that checkpoint",
            hero=False,
        ),
        Column(
            "trusted",
            "share",
            "1 keeps a rung in the fit even where the others contradict it",
            may_be_zero=True,
            hero=False,
        ),
    )
}
PLAN_COLUMNS = tuple(COLUMNS)
PLAN_NUMBERS = tuple(name for name, column in COLUMNS.items() if column.numeric)
PLAN_TEXTS = tuple(name for name in COLUMNS if name not in PLAN_NUMBERS)
_RANGE = re.compile(r"(?P<low>[^%]+?)\s*%?\s*(?:\.\.|to)\s*(?P<high>[^%]+?)\s*%")


def checked_setting(name: str, value: object) -> float | str:
    """A plan column's value, as given by a flag or a keyword.

    Phases are checked later, once the run's length is known.
    """
    if name not in COLUMNS:
        raise InputError(
            f"A plan has no {name!r}. It has: {', '.join(PLAN_COLUMNS)}.", code="unknown_column"
        )
    column = COLUMNS[name]
    label = option(name).rstrip("=")
    if column.kind == "schedule" and value not in SCHEDULES:
        raise InputError(
            f"{label} is {value!r}. Use one of {', '.join(SCHEDULES)}.", code="bad_value"
        )
    if column.kind == "range":
        return range_text(parse_range(value))
    if column.kind == "phases":
        from bayes_forecast.runs.phases import as_text

        return as_text(value)
    if not column.numeric:
        return str(value)
    number = as_number(label, value)
    if column.kind == "share" and not 0 <= number <= 1:
        raise InputError(f"{label} is {number:g}. Give a share from 0 to 1.", code="bad_value")
    if not (0 < number < math.inf or (number == 0 and column.may_be_zero)):
        raise InputError(
            f"{label} is {number:g}. Give a positive, finite number.", code="bad_value"
        )
    return number


def as_number(label: str, value: object) -> float:
    """A number, or text such as 23B."""
    if isinstance(value, str):
        return parse_number(value)
    if not hasattr(value, "__float__"):
        raise InputError(f"{label} is {value!r}. Give one number.", code="bad_value")
    return float(value)


def parse_range(value: object) -> tuple[float, float]:
    """A change of the loss such as '-3%..0%', as shares.

    The percent sign is required, since a change in the loss's own unit would look the same.
    """
    text = "..".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = _RANGE.fullmatch(text.strip())
    if not match:
        raise InputError(
            f"{text[:60]!r} is not a range in percent of the loss. Write it like '-3%..0%', "
            "where below 0 is a gain.",
            code="bad_value",
        )
    low, high = sorted(parse_number(match[end]) / 100 for end in ("low", "high"))
    if low <= -1:
        raise InputError(
            f"{text[:60]!r} would take the loss to 0 or below. Give a smaller change.",
            code="bad_value",
        )
    return low, high


def range_text(ends: tuple[float, float]) -> str:
    """The reverse of `parse_range`."""
    return "..".join(f"{100 * end:g}%" for end in ends)
