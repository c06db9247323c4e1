"""Options that several commands share, and their values as the library's keywords."""

import argparse
from pathlib import Path
from typing import Any

from bayes_forecast.errors import InputError
from bayes_forecast.runs.columns import COLUMNS, SCHEDULES
from bayes_forecast.runs.numbers import parse_number

PLAN_HELP = {
    name: column.help.replace("%", "%%") for name, column in COLUMNS.items() if column.hero
}
FIT_OPTIONS = ("model", "priors", "floor", "exclude", "best", "seed", "draws")


def number(text: str) -> float:
    try:
        return parse_number(text)
    except InputError as problem:
        raise argparse.ArgumentTypeError(str(problem)) from None


def number_or_range(text: str) -> float | tuple[float, ...]:
    low, dots, high = text.partition("..")
    return (number(low), number(high)) if dots else number(text)


def prior(text: str) -> tuple[str, float | tuple[float, ...]]:
    name, equals, setting = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is neither NAME=LOW..HIGH nor NAME=VALUE")
    return name.strip(), number_or_range(setting)


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metric", metavar="NAME", help="the column or key that holds the loss")
    parser.add_argument(
        "--perplexity", action="store_true", help="the metric is a perplexity: take its log"
    )


def add_column_option(parser: argparse._ActionsContainer) -> None:
    """`args.columns` is then None, or a dict for the library's `columns`."""
    parser.add_argument(
        "--column",
        dest="columns",
        action=_NameColumn,
        metavar="NAME=THEIRS",
        help="your name for a column that is not recognised, such as params=model_size; may be repeated",
    )


class _NameColumn(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        text: object,
        flag: object = None,
    ) -> None:
        name, _, theirs = map(str.strip, str(text).partition("="))
        if not theirs:
            raise argparse.ArgumentError(
                self, f"write {text!r} as NAME=THEIRS, such as params=model_size"
            )
        args.columns = (args.columns or {}) | {name: theirs}


def add_interval_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--interval",
        type=float,
        action="append",
        dest="intervals",
        metavar="PERCENT",
        help="another interval beside 50 and 90, such as 99; may be repeated",
    )


def add_plan_options(parser: argparse._ActionsContainer) -> None:
    """One flag for each plan column."""
    for name, text in PLAN_HELP.items():
        flag, column = f"--{name.replace('_', '-')}", COLUMNS[name]
        if column.kind == "schedule":
            parser.add_argument(flag, choices=SCHEDULES, help=text)
        else:
            kind, shown = (number, "N") if column.numeric else (str, column.kind.upper())
            parser.add_argument(flag, type=kind, metavar=shown, help=text)


def add_date_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--tokens-per-day", type=number, metavar="N", help="the run's pace, for dates"
    )
    parser.add_argument(
        "--start-date", metavar="DAY", help="the day on which it starts, such as 2026-03-01"
    )


def add_hero_options(parser: argparse.ArgumentParser, *, checkpoints: bool = True) -> None:
    group = parser.add_argument_group(
        "the hero (what is left out follows the saved plan, or else the ladder)"
    )
    group.add_argument("--hero", metavar="PLAN", help="a plan file with one or several runs")
    group.add_argument("--name", metavar="TEXT", help="what to call the hero")
    add_plan_options(group)
    if checkpoints:
        group.add_argument(
            "--every-tokens", type=number, metavar="N", help="a checkpoint every so many tokens"
        )
        group.add_argument(
            "--every-steps", type=number, metavar="N", help="a checkpoint every so many steps"
        )


def add_fit_options(
    parser: argparse.ArgumentParser, *, model: bool = True, draws: bool = True
) -> None:
    group = parser.add_argument_group("the fit")
    if model:
        group.add_argument(
            "--model",
            metavar="NAME|FILE",
            help="a variant from `bayes-forecast models`, or your own file",
        )
        group.add_argument(
            "--prior",
            type=prior,
            action="append",
            dest="priors",
            metavar="NAME=LOW..HIGH",
            help="replace a prior by this 90%% range, or pin it with NAME=VALUE; may be repeated",
        )
    group.add_argument(
        "--floor",
        type=number_or_range,
        metavar="LOSS",
        help="the loss that no scale gets below, or its 90%% range as LOW..HIGH",
    )
    group.add_argument(
        "--exclude", action="append", metavar="RUN", help="leave out a run; may be repeated"
    )
    group.add_argument(
        "--best", action="store_true", help="of a sweep, keep the best run of each size and length"
    )
    group.add_argument(
        "--seed",
        type=int,
        metavar="N",
        help="the default is fixed, so a rerun gives the same numbers",
    )
    if draws:
        group.add_argument(
            "--draws",
            type=int,
            metavar="N",
            help="draws a chain (default: until they can be trusted)",
        )


def add_output_options(parser: argparse.ArgumentParser, default_folder: str | None = None) -> None:
    group = parser.add_argument_group("output")
    where = (
        f"default: {default_folder}" if default_folder else "without it, the result is only printed"
    )
    group.add_argument(
        "--out",
        type=Path,
        default=default_folder,
        metavar="DIR",
        help=f"folder for the files ({where})",
    )
    group.add_argument(
        "--overwrite", action="store_true", help="replace an earlier result in that folder"
    )
    group.add_argument("--json", action="store_true", help="print the result as JSON")


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the options that the user gave, so that the library's defaults apply to the rest."""
    return {
        name: value
        for name in names
        if (value := getattr(args, name, None)) is not None and value is not False
    }


def plan_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return given(args, *PLAN_HELP, "name")


def hero_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return plan_keywords(args) | given(args, "hero", "every_tokens", "every_steps")


def fit_keywords(args: argparse.Namespace) -> dict[str, Any]:
    keywords = given(args, *FIT_OPTIONS, "metric", "perplexity")
    return keywords | ({"priors": dict(keywords["priors"])} if "priors" in keywords else {})
