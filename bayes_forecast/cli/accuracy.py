"""The `accuracy` command."""

import argparse
from pathlib import Path
from typing import Any

from bayes_forecast.cli import options, steps


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "accuracy",
        help="forecast a hero run's benchmark scores",
        description="Give a credible interval for a hero run's score on each benchmark, and on their mean.",
        epilog="example: bayes-forecast accuracy ladder.toml --task 'eval/*/acc_norm' --params 7B --total-tokens 4T",
    )
    parser.add_argument(
        "source",
        metavar="LADDER|FIT",
        help="a ladder with scores, a saved accuracy.nc, or a fit.nc with --scores",
    )
    options.add_reading_options(parser)
    options.add_column_option(parser)
    group = parser.add_argument_group(
        "the scores (by default, every metric named like an accuracy)"
    )
    group.add_argument(
        "--task", action="append", metavar="NAME", help="a score's name or pattern; may be repeated"
    )
    group.add_argument(
        "--tasks",
        metavar="FILE",
        help="a table of task and any of chance, questions, loss and weight",
    )
    group.add_argument(
        "--scores",
        action="append",
        metavar="SOURCE",
        help="where the scores are if not beside the loss, such as lm-evaluation-harness's results; may be repeated",
    )
    group.add_argument("--live", metavar="LOG", help="the running hero's scores so far")
    group.add_argument(
        "--at-least",
        action="append",
        metavar="[TASK=]SCORE",
        help="say how likely this score is, on the mean or on one task, such as mmlu=60%%; may be repeated",
    )
    options.add_interval_option(parser)
    options.add_hero_options(parser)
    options.add_fit_options(parser)
    options.add_output_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from bayes_forecast.accuracy.forecasting import forecast_accuracy
    from bayes_forecast.accuracy.result import AccuracyForecast
    from bayes_forecast.accuracy.tasks import MEAN
    from bayes_forecast.loading import load
    from bayes_forecast.storage import one_of

    steps.check_out(AccuracyForecast, args)
    keywords = options.fit_keywords(args) | options.hero_keywords(args)
    keywords |= options.given(args, "task", "tasks", "scores", "live", "intervals", "columns")
    if args.at_least:
        keywords["at_least"] = [
            (text.rpartition("=")[0] or MEAN, text.rpartition("=")[2]) for text in args.at_least
        ]
    source: Any = args.source
    if (Path(source) / "accuracy.nc").is_file():
        source = str(Path(source) / "accuracy.nc")
    if steps.is_saved(source):
        saved = load(source)
        source = (
            saved if isinstance(saved, AccuracyForecast) else one_of(saved, source, args.metric)
        )
    steps.deliver(forecast_accuracy(source, **keywords), args)
