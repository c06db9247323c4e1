"""The `forecast` command."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from bayes_forecast.cli import options, steps

if TYPE_CHECKING:
    from bayes_forecast.fitting import Fit, MetricsFit


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "forecast",
        help="forecast a hero run's loss from a ladder or a saved fit",
        description="Give a credible interval for a hero run's loss at every checkpoint.",
        epilog="example: bayes-forecast forecast ladder.csv --params 23B --total-tokens 18T --out hero/",
    )
    parser.add_argument("source", metavar="LADDER|FIT", help=steps.SOURCE_HELP)
    options.add_reading_options(parser)
    options.add_column_option(parser)
    options.add_interval_option(parser)
    options.add_hero_options(parser)
    options.add_date_options(parser.add_argument_group("dates"))
    options.add_fit_options(parser)
    options.add_output_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from bayes_forecast.fitting import Fit
    from bayes_forecast.forecasting import Forecast, forecast
    from bayes_forecast.runs.calendar import Calendar

    steps.check_out(Forecast, args)
    Calendar.of(args.tokens_per_day, args.start_date)  # refused now rather than after the fit
    keywords = options.hero_keywords(args) | options.given(
        args, "intervals", "tokens_per_day", "start_date"
    )
    fit = _obtain(args)
    if isinstance(fit, Fit):
        steps.deliver(forecast(fit, **keywords), args)
    else:
        from bayes_forecast.multimetric import forecast_metrics

        steps.deliver(forecast_metrics(fit, **keywords), args)


def _obtain(args: argparse.Namespace) -> Fit | MetricsFit:
    from bayes_forecast.fitting import MetricsFit
    from bayes_forecast.forecasting import resolve_hero
    from bayes_forecast.storage import is_pattern, load_some, one_of

    keywords = options.fit_keywords(args)
    keywords.pop("metric", None)
    if steps.is_saved(args.source):
        steps.refuse_refit(args.source, keywords | options.given(args, "columns"))
        fit = load_some(args.source, args.metric)
        return fit if isinstance(fit, MetricsFit) else one_of(fit, args.source, args.metric)
    if not is_pattern(args.metric):
        return steps.obtain_fit(args, check_hero=True)
    from bayes_forecast.multimetric import fit_metrics
    from bayes_forecast.readers import read_runs

    ladders = read_runs(
        args.source,
        metric=args.metric,
        perplexity=keywords.pop("perplexity", False),
        columns=args.columns,
    )
    fullest = max(ladders.values(), key=lambda ladder: len(ladder.plans))
    spacing = options.given(args, "every_tokens", "every_steps")
    if len(fullest.plans) > 1:
        resolve_hero(fullest, None, args.hero, options.plan_keywords(args), **spacing)
    return fit_metrics(ladders, args.metric, **keywords)
