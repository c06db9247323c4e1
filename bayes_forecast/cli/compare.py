"""The `compare` and `backtest` commands."""

import argparse

from bayes_forecast.cli import options, steps
from bayes_forecast.errors import InputError


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "compare",
        help="rank the model variants by how they extrapolate, and combine them",
        description="Fit each variant on the smaller rungs, score it on the larger, and save a weighted combination.",
        epilog="example: bayes-forecast compare ladder.csv --params 23B --total-tokens 18T --out compared/",
    )
    parser.add_argument("source", metavar="LADDER", help="a table, logs or a ladder.toml")
    options.add_hero_options(parser, checkpoints=False)
    _finish(parser, "all of `bayes-forecast models`")
    parser.set_defaults(run=run_compare)

    parser = commands.add_parser(
        "backtest",
        help="score forecasts of runs that have finished",
        description="Hide what finished heroes did, forecast them from their ladders, and score the forecasts.",
        epilog="example: bayes-forecast backtest runs.csv --hero-flops 1e21 --baselines --out backtest/",
    )
    parser.add_argument(
        "cases",
        nargs="+",
        metavar="CASES|TABLE",
        help="a folder of cases, each a folder with ladder.csv and hero.csv; some of those; or one table of runs",
    )
    parser.add_argument(
        "--hero-flops",
        type=options.number,
        metavar="FLOPS",
        help="the table's runs from this compute on are heroes",
    )
    parser.add_argument(
        "--baselines", action="store_true", help="also score the two least-squares fits"
    )
    parser.add_argument(
        "--seen",
        type=options.number,
        metavar="SHARE",
        help="track this share of each hero first, such as 0.3",
    )
    _finish(parser, "default")
    parser.set_defaults(run=run_backtest)


def _finish(parser: argparse.ArgumentParser, usual: str) -> None:
    text = f"a variant; may be repeated (default: {usual})"
    parser.add_argument("--model", action="append", dest="models", metavar="NAME|FILE", help=text)
    text = "replace a prior in each variant that has it by this 90%% range, or pin it with NAME=VALUE; may be repeated"
    parser.add_argument(
        "--prior",
        type=options.prior,
        action="append",
        dest="priors",
        metavar="NAME=LOW..HIGH",
        help=text,
    )
    options.add_reading_options(parser)
    options.add_column_option(parser)
    options.add_fit_options(parser, model=False)
    options.add_output_options(parser)


def run_backtest(args: argparse.Namespace) -> None:
    from bayes_forecast.evaluation.backtesting import Backtest, backtest

    steps.check_out(Backtest, args)
    keywords = options.fit_keywords(args) | options.given(
        args, "models", "hero_flops", "baselines", "seen"
    )
    if args.columns and (args.hero_flops is None or len(args.cases) > 1):
        raise InputError(
            "--column needs one table and --hero-flops. Rename a case's columns.",
            "conflicting_options",
        )
    cases = steps.read_source(args.cases[0], args, keywords) if args.columns else args.cases
    steps.deliver(backtest(cases, **keywords), args)


def run_compare(args: argparse.Namespace) -> None:
    from bayes_forecast.evaluation.comparison import Comparison, compare

    steps.check_out(Comparison, args)
    if steps.is_saved(args.source):
        raise InputError(
            f"{args.source} is a saved fit, and comparing needs new ones. Give the ladder instead.",
            "saved_fit",
        )
    keywords = (
        options.hero_keywords(args) | options.fit_keywords(args) | options.given(args, "models")
    )
    steps.deliver(compare(steps.read_source(args.source, args, keywords), **keywords), args)
