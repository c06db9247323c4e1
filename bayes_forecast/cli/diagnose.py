"""The `diagnose` and `prior` commands."""

import argparse

from bayes_forecast.cli import options, steps
from bayes_forecast.errors import InputError


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "diagnose",
        help="say whether a fit can be believed, and what to do if not",
        description="Check the sampler, the fit to the ladder, what the ladder informed, and what the hero hangs on.",
        epilog="example: bayes-forecast diagnose hero/fit.nc --out hero/",
    )
    parser.add_argument("source", metavar="FIT|LADDER", help=steps.SOURCE_HELP)
    options.add_reading_options(parser)
    options.add_column_option(parser)
    options.add_hero_options(parser, checkpoints=False)
    options.add_fit_options(parser)
    options.add_output_options(parser)
    parser.set_defaults(run=run_diagnose)

    parser = commands.add_parser(
        "prior",
        help="show the curves that a model expects before any fit",
        description="Draw the rungs' and the hero's curves from the priors alone.",
        epilog="example: bayes-forecast prior ladder.csv --params 23B --total-tokens 18T --out prior/",
    )
    parser.add_argument("source", metavar="LADDER", help="a table, logs or a ladder.toml")
    options.add_reading_options(parser)
    options.add_column_option(parser)
    options.add_hero_options(parser, checkpoints=False)
    options.add_fit_options(parser, draws=False)
    options.add_output_options(parser)
    parser.set_defaults(run=run_prior)


def run_diagnose(args: argparse.Namespace) -> None:
    from bayes_forecast.checks.diagnosis import Diagnosis, diagnose

    steps.check_out(Diagnosis, args)
    exclude: list[str] = []
    if steps.is_saved(args.source):  # it holds its ladder, so it can be fitted again without a run
        exclude, args.exclude = args.exclude or [], None
    hero = options.hero_keywords(args)
    steps.deliver(
        diagnose(steps.obtain_fit(args, check_hero=bool(hero)), exclude=exclude, **hero), args
    )


def run_prior(args: argparse.Namespace) -> None:
    from bayes_forecast.checks.prior_predictive import PriorPredictive, prior_predictive

    steps.check_out(PriorPredictive, args)
    if steps.is_saved(args.source):
        raise InputError(
            f"{args.source} is a saved fit, and priors come before one. Give the ladder instead.",
            "needs_ladder",
        )
    keywords = options.fit_keywords(args)
    ladder = steps.read_source(args.source, args, keywords)
    steps.deliver(prior_predictive(ladder, **options.hero_keywords(args), **keywords), args)
