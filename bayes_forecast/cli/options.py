"""Options that several commands share, and their values as the library's keywords."""

import argparse
from pathlib import Path
from typing import Any

from bayes_forecast.errors import InputError
from bayes_forecast.runs.numbers import parse_number

PLAN_HELP = {
    "params": "parameters, such as 23B; active ones for a mixture of experts",
    "total_tokens": "planned length, such as 18T",
    "total_flops": "planned compute, counted as the ladder counts it",
    "total_params": "all parameters of a mixture of experts; recorded only",
    "batch_tokens": "tokens in a step, so that checkpoints have steps",
    "warmup_tokens": "length of the warm-up",
    "final_lr_fraction": "last learning rate over the peak",
    "decay_fraction": "share of a wsd run spent decaying",
}
FIT_OPTIONS = ("model", "priors", "floor", "exclude", "seed", "draws")


def number(text: str) -> float:
    try:
        return parse_number(text)
    except InputError as problem:
        raise argparse.ArgumentTypeError(str(problem)) from None


def prior(text: str) -> tuple[str, float | tuple[float, ...]]:
    name, equals, setting = text.partition("=")
    ends = setting.split("..")
    if not equals or len(ends) > 2:
        raise argparse.ArgumentTypeError(f"{text!r} is neither NAME=LOW..HIGH nor NAME=VALUE")
    return name.strip(), number(setting) if len(ends) == 1 else tuple(map(number, ends))


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metric", metavar="NAME", help="the column or key that holds the loss")
    parser.add_argument("--perplexity", action="store_true", help="the metric is a perplexity: take its log")


def add_interval_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--interval",
        type=float,
        action="append",
        dest="intervals",
        metavar="PERCENT",
        help="another interval beside 50 and 90, such as 99; may be repeated",
    )


def add_plan_options(parser: Any) -> None:
    """One flag for each plan column."""
    for name, text in PLAN_HELP.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=number, metavar="N", help=text)
    parser.add_argument(
        "--schedule", choices=("cosine", "linear", "wsd", "constant", "other"), help="learning-rate decay"
    )


def add_hero_options(parser: argparse.ArgumentParser, *, checkpoints: bool = True) -> None:
    group = parser.add_argument_group("the hero (what is left out follows the saved plan, or else the ladder)")
    group.add_argument("--hero", metavar="PLAN", help="a plan file with one or several runs")
    add_plan_options(group)
    if checkpoints:
        group.add_argument("--every-tokens", type=number, metavar="N", help="a checkpoint every so many tokens")
        group.add_argument("--every-steps", type=number, metavar="N", help="a checkpoint every so many steps")


def add_fit_options(parser: argparse.ArgumentParser, *, model: bool = True, draws: bool = True) -> None:
    group = parser.add_argument_group("the fit")
    if model:
        group.add_argument(
            "--model", metavar="NAME|FILE", help="a variant from `bayes-forecast models`, or your own file"
        )
        group.add_argument(
            "--prior",
            type=prior,
            action="append",
            dest="priors",
            metavar="NAME=LOW..HIGH",
            help="replace a prior by this 90%% range, or pin it with NAME=VALUE; may be repeated",
        )
    group.add_argument("--floor", type=number, metavar="LOSS", help="pin the loss that no scale gets below")
    group.add_argument("--exclude", action="append", metavar="RUN", help="leave out a run; may be repeated")
    group.add_argument("--seed", type=int, metavar="N", help="the default is fixed, so a rerun gives the same numbers")
    if draws:
        group.add_argument("--draws", type=int, metavar="N", help="draws a chain (default: until they can be trusted)")


def add_output_options(parser: argparse.ArgumentParser, default_folder: str | None = None) -> None:
    group = parser.add_argument_group("output")
    where = f"default: {default_folder}" if default_folder else "without it, the result is only printed"
    group.add_argument(
        "--out", type=Path, default=default_folder, metavar="DIR", help=f"folder for the files ({where})"
    )
    group.add_argument("--overwrite", action="store_true", help="replace an earlier result in that folder")
    group.add_argument("--json", action="store_true", help="print the result as JSON")


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the options that the user gave, so that the library's defaults apply to the rest."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None and value is not False}


def plan_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return given(args, *PLAN_HELP, "schedule")


def hero_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return plan_keywords(args) | given(args, "hero", "every_tokens", "every_steps")


def fit_keywords(args: argparse.Namespace) -> dict[str, Any]:
    keywords = given(args, *FIT_OPTIONS, "metric", "perplexity")
    return keywords | ({"priors": dict(keywords["priors"])} if "priors" in keywords else {})
