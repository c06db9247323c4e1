"""The `allocate`, `target`, `speedup` and `next-rung` commands."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from bayes_forecast.cli import options, steps

if TYPE_CHECKING:
    from bayes_forecast.results import Result

LIVE_OPTIONS = ("live", "events", "same_metric", "replan_from", "tokens_per_day", "start_date")


def add_commands(commands: argparse._SubParsersAction) -> None:
    def add(name: str, text: str, example: str) -> argparse.ArgumentParser:
        description, epilog = (
            f"{text[0].upper()}{text[1:]}.",
            f"example: bayes-forecast {name} {example}",
        )
        parser = commands.add_parser(name, help=text, description=description, epilog=epilog)
        if name != "speedup":
            parser.add_argument("source", metavar="LADDER|FIT", help=steps.SOURCE_HELP)
        return parser

    parser = add(
        "allocate",
        "split a budget of compute between size and tokens",
        "ladder.csv --total-flops 1e23",
    )
    parser.add_argument(
        "--within",
        type=options.number,
        metavar="LOSS",
        help="the loss a nearly best size may give up (default: 0.01)",
    )
    parser.add_argument(
        "--served-tokens",
        type=options.number,
        metavar="N",
        help="tokens to serve, which the budget also pays for",
    )
    _finish(parser, run_allocate)

    parser = add(
        "target",
        "say whether, when and with what compute a loss is reached",
        "hero/fit.nc --loss 2.05",
    )
    parser.add_argument(
        "--loss", type=options.number, required=True, metavar="LOSS", help="the loss to reach"
    )
    parser.add_argument(
        "--probability",
        type=options.number,
        metavar="P",
        help="find the compute that gives this (default: 0.9)",
    )
    live = parser.add_argument_group("a running hero, and dates")
    live.add_argument("--live", metavar="LOG", help="answer from where this log stands")
    live.add_argument("--events", metavar="FILE", help="declared events, as for track")
    live.add_argument(
        "--same-metric",
        action="store_true",
        help="the log's metric is the fit's, under another name",
    )
    live.add_argument(
        "--replan-from", type=options.number, metavar="STEP", help="where a changed plan takes over"
    )
    options.add_date_options(live)
    _finish(parser, run_target, checkpoints=True)

    parser = add(
        "speedup",
        "say how much compute a new recipe saves, and rank several",
        "old.csv new.csv --total-flops 1e23",
    )
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="LADDER",
        help="each recipe's ladder or saved fit, the baseline first; or one table with a column of recipes",
    )
    parser.add_argument(
        "--by", metavar="COLUMN", help="the column that names each run's recipe (default: recipe)"
    )
    parser.add_argument(
        "--baseline",
        metavar="RECIPE",
        help="the recipe to set the others against (default: the first)",
    )
    _finish(parser, run_speedup)

    parser = add(
        "next-rung",
        "rank runs by how much they would narrow the forecast",
        "hero/fit.nc --budget 1e22",
    )
    parser.add_argument(
        "--budget", type=options.number, metavar="FLOPS", help="the most that the next run may cost"
    )
    parser.add_argument(
        "--candidates",
        metavar="PLAN",
        help="a plan file of runs to rank (default: a spread of runs)",
    )
    _finish(parser, run_next_rung)


def _finish(
    parser: argparse.ArgumentParser,
    run: Callable[[argparse.Namespace], None],
    checkpoints: bool = False,
) -> None:
    options.add_reading_options(parser)
    options.add_column_option(parser)
    options.add_hero_options(parser, checkpoints=checkpoints)
    options.add_fit_options(parser)
    options.add_output_options(parser)
    parser.set_defaults(run=run)


def run_allocate(args: argparse.Namespace) -> None:
    from bayes_forecast.decisions.allocation import Allocation, allocate

    _decide(args, Allocation, allocate, "within", "served_tokens")


def run_target(args: argparse.Namespace) -> None:
    from bayes_forecast.decisions.target import Target, target

    _decide(args, Target, target, "loss", "probability", *LIVE_OPTIONS)


def run_next_rung(args: argparse.Namespace) -> None:
    from bayes_forecast.decisions.next_rung import NextRung, next_rung

    _decide(args, NextRung, next_rung, "budget", "candidates")


def run_speedup(args: argparse.Namespace) -> None:
    from bayes_forecast.decisions.recipes import recipe_names
    from bayes_forecast.decisions.speedup import Speedup, speedup
    from bayes_forecast.storage import load_one

    steps.check_out(Speedup, args)
    keywords = (
        options.hero_keywords(args)
        | options.fit_keywords(args)
        | options.given(args, "by", "baseline")
    )
    reading = options.given(args, "metric", "perplexity")
    keywords = {name: value for name, value in keywords.items() if name not in reading}
    ladders = {
        name: load_one(source, args.metric)
        if steps.is_saved(source)
        else steps.read_source(source, args, dict(reading))
        for name, source in zip(recipe_names(args.sources), args.sources, strict=True)
    }
    steps.deliver(speedup(ladders, **keywords), args)


def _decide(
    args: argparse.Namespace, kind: type, decide: Callable[..., Result], *own_options: str
) -> None:
    steps.check_out(kind, args)
    fit = steps.obtain_fit(args, check_hero=not getattr(args, "live", None))
    steps.deliver(
        decide(fit, **options.hero_keywords(args), **options.given(args, *own_options)), args
    )
