"""The `compare` command."""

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
    parser.add_argument(
        "--model",
        action="append",
        dest="models",
        metavar="NAME|FILE",
        help="a variant to compare; may be repeated (default: all of `bayes-forecast models`)",
    )
    options.add_reading_options(parser)
    options.add_hero_options(parser, checkpoints=False)
    options.add_fit_options(parser, model=False)
    options.add_output_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from bayes_forecast.evaluation.comparison import Comparison, compare

    steps.check_out(Comparison, args)
    if steps.is_saved(args.source):
        raise InputError(f"{args.source} is a saved fit, and comparing needs new ones. Give the ladder instead.")
    keywords = options.hero_keywords(args) | options.fit_keywords(args) | options.given(args, "models")
    steps.deliver(compare(args.source, **keywords), args)
