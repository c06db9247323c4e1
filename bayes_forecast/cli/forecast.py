"""The `forecast` command."""

import argparse

from bayes_forecast.cli import options, steps


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "forecast",
        help="forecast a hero run's loss from a ladder or a saved fit",
        description="Give a credible interval for a hero run's loss at every checkpoint.",
        epilog="example: bayes-forecast forecast ladder.csv --params 23B --total-tokens 18T --out hero/",
    )
    parser.add_argument("source", metavar="LADDER|FIT", help=steps.SOURCE_HELP)
    options.add_reading_options(parser)
    options.add_interval_option(parser)
    options.add_hero_options(parser)
    options.add_fit_options(parser)
    options.add_output_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from bayes_forecast.analysis.forecast import forecast

    steps.check_out("Forecast", args)
    fit = steps.obtain_fit(args, check_hero=True)
    steps.deliver(forecast(fit, **options.hero_keywords(args), **options.given(args, "intervals")), args)
