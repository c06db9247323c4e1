"""The `demo` command."""

import argparse
from dataclasses import replace

from bayes_forecast.cli import options, steps


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "demo",
        help="forecast Marin's 535B run from its ladder, and replay what it then did",
        description="Fit the ladder of Marin's 535B-A23B run, forecast the run, and track it from its real log.",
    )
    options.add_output_options(parser, default_folder="demo")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from bayes_forecast.demo import MARIN, Demo, run_demo
    from bayes_forecast.notes import Note
    from bayes_forecast.report.demo import CAVEATS
    from bayes_forecast.report.outputs import write_result

    steps.check_out(Demo, args)
    demo = run_demo()
    voyage = replace(demo.voyage, warnings=(*demo.voyage.warnings, Note(CAVEATS, "hindsight")))
    write_result(voyage, args.out / "voyage", args.overwrite, args.command_line)
    steps.deliver(demo, args)
    if not args.json:
        print(
            f"\nOpen {args.out / 'report.html'}, and {args.out / 'voyage' / 'report.html'} for the tracked run."
        )
        print(f"The input files are in {MARIN}")
