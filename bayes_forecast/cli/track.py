"""The `track` command."""

import argparse

from bayes_forecast.cli import options, steps

ALARM_STATUS = 3
REPLAN_FLAGS = ("total_tokens", "final_lr_fraction", "decay_fraction")
KEYWORDS = (
    *("metric", "perplexity", "same_metric", "watch", "events", "since", "refit", "intervals"),
    *("batch_tokens", "replan_from", "schedule", *REPLAN_FLAGS),
)


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "track",
        help="judge a live run against its forecast, update the forecast, and raise alarms",
        description="Say where a running hero stands, where it will end, and whether it has left its course.",
        epilog="example: bayes-forecast track hero/fit.nc live.csv --events events.csv --out today/",
    )
    parser.add_argument("source", metavar="FIT", help="the fit.nc that `forecast` wrote; it is only read")
    parser.add_argument("live", metavar="LIVE", help="the hero's log so far: step or tokens, and the loss")
    options.add_reading_options(parser)
    parser.add_argument("--same-metric", action="store_true", help="the log's metric is the fit's, by another name")
    parser.add_argument(
        "--batch-tokens", type=options.number, metavar="N", help="tokens in a step, if neither log nor plan says"
    )
    options.add_interval_option(parser)
    parser.add_argument("--refit", action="store_true", help="sample again, with the log among the evidence")

    group = parser.add_argument_group("alarms")
    group.add_argument("--events", metavar="FILE", help="a table of step, event and kind: note, training, measurement")
    group.add_argument("--watch", metavar="NAME", help="a second metric in LIVE to watch for spikes and NaN")
    group.add_argument("--since", type=options.number, metavar="STEP", help="alarms that began earlier are not open")
    group.add_argument("--fail-on-alarm", action="store_true", help=f"exit {ALARM_STATUS} while an alarm is open")

    group = parser.add_argument_group("a changed plan")
    group.add_argument("--replan-from", type=options.number, metavar="STEP", help="the step at which it takes over")
    for name in REPLAN_FLAGS:
        group.add_argument(
            f"--{name.replace('_', '-')}", type=options.number, metavar="N", help=options.PLAN_HELP[name]
        )
    group.add_argument("--schedule", choices=("cosine", "linear", "wsd", "constant"), help="learning-rate decay")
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
    result = (
        track_metrics(fit, args.live, **keywords) if isinstance(fit, MetricsFit) else track(fit, args.live, **keywords)
    )
    steps.deliver(result, args)
    return ALARM_STATUS if args.fail_on_alarm and result.status == "alarm" else 0
