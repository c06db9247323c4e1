"""The `track` command."""

import argparse

from bayes_forecast.cli import options, steps

ALARM_STATUS = 3
REPLAN_FLAGS = ("total_tokens", "final_lr_fraction", "decay_fraction")
KEYWORDS = (
    *("metric", "perplexity", "same_metric", "watch", "events", "since", "refit", "intervals"),
    *(
        "batch_tokens",
        "replan_from",
        "hero",
        "phases",
        "schedule",
        *REPLAN_FLAGS,
        "tokens_per_day",
        "start_date",
    ),
)


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "track",
        help="judge a live run against its forecast, update the forecast, and raise alarms",
        description="Say where a running hero stands, where it will end, and whether it has left its course.",
        epilog="example: bayes-forecast track hero/fit.nc live.csv --events events.csv --out today/",
    )
    parser.add_argument(
        "source", metavar="FIT", help="the fit.nc that `forecast` wrote; it is only read"
    )
    parser.add_argument(
        "live",
        metavar="LIVE",
        nargs="+",
        help="the hero's log so far, or one for each launch: step or tokens, and the loss",
    )
    options.add_reading_options(parser)
    parser.add_argument(
        "--same-metric", action="store_true", help="the log's metric is the fit's, by another name"
    )
    parser.add_argument(
        "--batch-tokens",
        type=options.number,
        metavar="N",
        help="tokens in a step, in place of the saved plan's",
    )
    options.add_interval_option(parser)
    parser.add_argument(
        "--refit", action="store_true", help="sample again, with the log among the data"
    )

    group = parser.add_argument_group("alarms")
    group.add_argument(
        "--events",
        metavar="FILE",
        help="a table of step, event and kind: note, training, measurement",
    )
    group.add_argument(
        "--watch",
        metavar="NAME",
        help="a second metric in LIVE to watch for spikes, NaN and silence",
    )
    group.add_argument(
        "--since",
        type=options.number,
        metavar="STEP",
        help="alarms that began earlier are not open",
    )
    group.add_argument(
        "--fail-on-alarm", action="store_true", help=f"exit {ALARM_STATUS} while an alarm is open"
    )

    group = parser.add_argument_group("a changed plan")
    group.add_argument("--hero", metavar="PLAN", help="a file with the whole plan as it stands now")
    group.add_argument(
        "--phases", help="the phases from --replan-from on, or else those of the whole run"
    )
    group.add_argument(
        "--replan-from",
        type=options.number,
        metavar="STEP",
        help="the step from which the other flags hold",
    )
    for name in REPLAN_FLAGS:
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=options.number,
            metavar="N",
            help=options.PLAN_HELP[name],
        )
    group.add_argument(
        "--schedule", choices=("cosine", "linear", "wsd", "constant"), help="learning-rate decay"
    )
    options.add_date_options(parser.add_argument_group("dates, unless the log has timestamps"))
    options.add_output_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from bayes_forecast.fitting import MetricsFit
    from bayes_forecast.storage import load_some
    from bayes_forecast.tracking import Tracking, track
    from bayes_forecast.tracking.metrics import track_metrics

    steps.check_out(Tracking, args)
    keywords = options.given(args, *KEYWORDS)
    fit = load_some(args.source, args.metric)
    live = args.live if len(args.live) > 1 else args.live[0]
    result = (
        track_metrics(fit, live, **keywords)
        if isinstance(fit, MetricsFit)
        else track(fit, live, **keywords)
    )
    steps.deliver(result, args)
    return ALARM_STATUS if args.fail_on_alarm and result.status == "alarm" else 0
