"""Flags as data, and those that several commands share.

A flag that the user gives reaches the library as the keyword of the same name. One that is left out
is not passed, so the library's default applies.
"""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bayes_forecast.errors import InputError
from bayes_forecast.runs.columns import COLUMNS, SCHEDULES
from bayes_forecast.runs.numbers import parse_number


@dataclass(frozen=True)
class Flag:
    name: str  # "--total-tokens", or "source" for a positional argument
    help: str
    settings: dict[str, Any]  # for `add_argument`
    group: str | None = None  # its heading in `--help`
    secret: bool = False  # reports leave its value out of the command that they quote

    @property
    def keyword(self) -> str:
        return self.settings.get("dest", self.name.lstrip("-").replace("-", "_"))


def flag(name: str, metavar: str, help: str, *, secret: bool = False, **settings: Any) -> Flag:
    """A flag with a value, or a positional argument."""
    return Flag(name, help, {"metavar": metavar, **settings}, secret=secret)


def repeated(name: str, metavar: str, help: str, **settings: Any) -> Flag:
    """A flag whose values make a list, or a dict with `action=Pairs`."""
    settings.setdefault("action", "append")
    return flag(name, metavar, f"{help}; may be repeated", **settings)


def switch(name: str, help: str) -> Flag:
    return Flag(name, help, {"action": "store_true"})


def group(title: str, *flags: Flag) -> tuple[Flag, ...]:
    return tuple(replace(each, group=title) for each in flags)


def keywords_of(flags: Iterable[Flag]) -> list[str]:
    return [each.keyword for each in flags]


class Pairs(argparse.Action):
    """Gathers NAME=VALUE pairs in a dict."""

    def __call__(self, parser: object, given: object, values: Any, flag: object = None) -> None:
        name, value = values
        setattr(given, self.dest, getattr(given, self.dest, {}) | {name: value})


class Choices(argparse.Action):
    """Gathers NAME=VALUE pairs in a dict of lists."""

    def __call__(self, parser: object, given: object, values: Any, flag: object = None) -> None:
        name, value = values
        chosen = getattr(given, self.dest, {})
        setattr(given, self.dest, chosen | {name: [*chosen.get(name, ()), value]})


def number(text: str) -> float:
    try:
        return parse_number(text)
    except InputError as problem:
        raise argparse.ArgumentTypeError(str(problem)) from None


def number_or_range(text: str) -> float | tuple[float, float]:
    low, dots, high = text.partition("..")
    return (number(low), number(high)) if dots else number(text)


def pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not value.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip(), value.strip()


def prior(text: str) -> tuple[str, float | tuple[float, float]]:
    name, value = pair(text)
    return name, number_or_range(value)


def file_name(text: str) -> Path:
    if text.endswith(("/", "\\")):
        raise argparse.ArgumentTypeError(f"{text} is a folder; give the name of a file")
    return Path(text)


def plan_flag(name: str) -> Flag:
    """The flag for a column of a plan."""
    column = COLUMNS[name]
    dashed = f"--{name.replace('_', '-')}"
    if column.kind == "schedule":
        return Flag(dashed, column.help, {"choices": SCHEDULES})
    if column.numeric:
        return flag(dashed, "N", column.help, type=number)
    return flag(dashed, column.kind.upper(), column.help)


LADDER = flag("source", "LADDER", "a table, logs or a ladder.toml")
LADDER_OR_FIT = flag(
    "source",
    "LADDER|FIT",
    "a saved fit.nc, or a ladder to fit first (a table, logs or a ladder.toml)",
)

METRIC = flag("--metric", "NAME", "the column or key that holds the loss")
PERPLEXITY = switch("--perplexity", "the metric is a perplexity, though not so named")
COLUMN = repeated(
    "--column",
    "NAME=THEIRS",
    "your name for a column that is not recognised, such as params=model_size",
    dest="columns",
    type=pair,
    action=Pairs,
)
WHERE = repeated(
    "--where",
    "COLUMN=VALUE",
    "read only the rows that have this value, such as dataset=web",
    type=pair,
    action=Choices,
)
READING = (METRIC, PERPLEXITY, COLUMN, WHERE)

INTERVAL = repeated(
    "--interval",
    "PERCENT",
    "another interval beside 50 and 90, such as 99",
    dest="intervals",
    type=float,
)
DATES = group(
    "dates",
    flag("--tokens-per-day", "N", "the run's pace, for dates", type=number),
    flag("--start-date", "DAY", "the day on which it starts, such as 2026-03-01"),
)

_THE_HERO = "the hero (what is left out follows the saved plan, or else the ladder)"
PLAN = group(
    _THE_HERO,
    flag("--name", "TEXT", "what to call the hero"),
    *(plan_flag(name) for name, column in COLUMNS.items() if column.hero),
)
HERO = (*group(_THE_HERO, flag("--hero", "PLAN", "a plan file with one or several runs")), *PLAN)
CHECKPOINTS = group(
    _THE_HERO,
    flag("--every-tokens", "N", "a checkpoint every so many tokens", type=number),
    flag("--every-steps", "N", "a checkpoint every so many steps", type=number),
)

MODEL, PRIOR, FLOOR, EXCLUDE, BEST, SEED, DRAWS = FIT = group(
    "the fit",
    flag("--model", "NAME|FILE", "a variant from `bayes-forecast models`, or your own file"),
    repeated(
        "--prior",
        "NAME=LOW..HIGH",
        "replace a prior by this 90% range, or pin it with NAME=VALUE",
        dest="priors",
        type=prior,
        action=Pairs,
    ),
    flag(
        "--floor",
        "LOSS",
        "the loss that no scale gets below, or its 90% range as LOW..HIGH",
        type=number_or_range,
    ),
    repeated("--exclude", "RUN", "leave out a run"),
    switch("--best", "of a sweep that does not state its settings, keep the best runs"),
    flag("--seed", "N", "the default is fixed, so a rerun gives the same numbers", type=int),
    flag("--draws", "N", "draws per chain (default: until they can be trusted)", type=int),
)


def several_fits(default: str) -> tuple[Flag, ...]:
    """`FIT`, for a command that takes several variants."""
    models = repeated("--model", "NAME|FILE", f"a variant (default: {default})", dest="models")
    return group("the fit", models, PRIOR, FLOOR, EXCLUDE, BEST, SEED, DRAWS)


THE_SCORES = "the scores (by default, every metric named like an accuracy)"
SCORES = group(
    THE_SCORES,
    repeated("--task", "NAME", "a score's name or pattern"),
    flag("--tasks", "FILE", "a table of task and any of chance, questions, loss, weight, shots"),
    repeated(
        "--scores",
        "SOURCE",
        "where the scores are if not beside the loss, as from lm-evaluation-harness or lighteval",
    ),
)

EVENTS = flag("--events", "FILE", "a table of step, event and kind: note, training, measurement")
SAME_METRIC = switch("--same-metric", "the log's metric is the fit's, under another name")
REPLAN_FROM = flag("--replan-from", "STEP", "the step from which a changed plan holds", type=number)

CASES = (
    flag(
        "cases",
        "CASES|TABLE",
        "a folder of cases, each a folder with ladder.csv and hero.csv; some of them; or one table",
        nargs="+",
    ),
    flag("--hero-flops", "FLOPS", "the table's runs from this compute on are heroes", type=number),
)

JSON = switch("--json", "print the result as JSON")


def output(metavar: str, help: str, **settings: Any) -> tuple[Flag, ...]:
    """`--out`, `--overwrite` and `--json`."""
    settings.setdefault("type", Path)
    overwrite = switch("--overwrite", "replace this command's earlier result there")
    return group("output", flag("--out", metavar, help, **settings), overwrite, JSON)


OUTPUT = output("DIR", "a folder for the files, which commands can share (default: only print)")
