"""The `calibrate` command."""

import argparse
from pathlib import Path

from bayes_forecast.cli import options, steps
from bayes_forecast.errors import InputError


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "calibrate",
        help="learn priors and error sizes from finished ladders",
        description="Learn a variant's priors and error sizes from ladders whose heroes have finished, score it "
        "with each family left out, and write it as a file for --model.",
        epilog="example: bayes-forecast calibrate last_year.csv --hero-flops 1e21 --out mine.toml",
    )
    parser.add_argument("cases", nargs="+", metavar="CASES|TABLE", help="as for `backtest`")
    parser.add_argument(
        "--hero-flops",
        type=options.number,
        metavar="FLOPS",
        help="the table's runs from this compute on are heroes",
    )
    parser.add_argument(
        "--model", metavar="NAME|FILE", help="the variant to start from (default: default)"
    )
    options.add_reading_options(parser)
    parser.add_argument(
        "--exclude", action="append", metavar="RUN", help="leave out a table's run; may be repeated"
    )
    parser.add_argument(
        "--best", action="store_true", help="of a sweep, keep the best run of each size and length"
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="of the scores; the learning draws nothing at random"
    )
    parser.add_argument(
        "--draws", type=int, metavar="N", help="draws a chain (default: until they can be trusted)"
    )
    text = "the variant file; or a folder, for variant.toml with the scores and a report"
    parser.add_argument("--out", type=Path, metavar="FILE.toml|DIR", help=text)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result there")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from bayes_forecast.evaluation.calibration import Calibration, calibrate
    from bayes_forecast.files import refuse_existing, refuse_unwritable, staged_file

    keywords = options.fit_keywords(args) | options.given(args, "hero_flops")
    if not args.out or args.out.suffix != ".toml":
        steps.check_out(Calibration, args)
        steps.deliver(calibrate(args.cases, **keywords), args)
        return
    if args.out.is_dir():
        raise InputError(
            f"{args.out} is a folder. Give --out another name for the variant file.", "not_a_file"
        )
    refuse_existing([] if args.overwrite else [args.out])
    refuse_unwritable(args.out.parent)
    result = calibrate(args.cases, **keywords)
    with staged_file(args.out) as scratch:
        refuse_existing([] if args.overwrite else [args.out])  # again, now that no rival can write
        scratch.write_text(result.to_toml(), encoding="utf-8")
    steps.announce(result, args, [args.out])
