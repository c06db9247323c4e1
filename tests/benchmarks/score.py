"""Score a forecasting command on real ladders whose big runs have finished.

    python -m tests.benchmarks.score LADDERS [--cases NAME] [--only PREFIX] [--seen 0.3]

Each folder in LADDERS/cases holds ladder.csv, and hero.csv with what the big runs really did. The
scorer hides the heroes' losses and calls

    COMMAND forecast LADDER.csv --hero PLAN.csv --out DIR
    COMMAND track DIR/fit.nc LIVE.csv --out DIR2        # only with --seen

LIVE.csv is the plan with `loss` filled in for the share seen. Each call writes forecast.csv, with a
row for each of the plan's and in its order: median, lower_50, upper_50, lower_90 and upper_90.

error         absolute error of the median, in percent of the true loss
score         twice the mean pinball loss of the five quantiles, in the same unit
in_50, in_90  percent of checkpoints inside each interval
width_90      width of the wider interval, in percent of the true loss
early_in_90   coverage in the first tenth of a run, which the other figures leave out
seconds       time of the last call

Figures are averaged over a run's checkpoints, then over runs, cases and families.
"""

import sys
import tempfile
from collections import defaultdict
from functools import partial
from math import isclose
from pathlib import Path

from tests.benchmarks.scoring import (
    EARLY,
    average,
    find_cases,
    percent_figures,
    positive_quantiles,
    progress,
    read_rows,
    score_cases,
    scorer_parser,
    timed_call,
    without,
    write_rows,
)

FIGURES = ["error", "score", "in_50", "in_90", "width_90", "early_in_90", "seconds"]


def judge(truth, forecast):
    """One checkpoint's figures, in percent."""
    return percent_figures(truth, positive_quantiles(forecast), unit=truth)


def is_same_checkpoint(row, guess):
    """A forecast need not name its run and tokens, but those that it names must be the plan's."""
    if "run" in guess and guess["run"] != row["run"]:
        return False
    if "tokens" in guess and "tokens" in row:
        return isclose(float(guess["tokens"]), float(row["tokens"]), rel_tol=1e-4)
    return True


def measurement(row):
    """Leaves out the run's name, since a fork repeats the rows of the run that it came from."""
    return row.get("tokens"), row["loss"]


def summarise(hero, forecast, seen):
    """Average over each hero run's unseen checkpoints, then over the runs."""
    revealed = {measurement(row) for row in hero if progress(row) <= seen}
    by_run = defaultdict(list)
    for row, guess in zip(hero, forecast, strict=True):
        if not is_same_checkpoint(row, guess):
            raise ValueError("forecast.csv is not in the plan's order")
        if measurement(row) in revealed:
            continue
        figures = judge(float(row["loss"]), guess)
        if progress(row) < EARLY:
            figures = {"early_in_90": figures["in_90"]}
        by_run[row["run"]].append(figures)
    return average([average(checkpoints) for checkpoints in by_run.values()])


def live_rows(hero, seen):
    """The hero's rows with the loss left blank after the share seen."""
    return [row if progress(row) <= seen else row | {"loss": ""} for row in hero]


def run_case(command, case, seen):
    """Run the command with the outcomes hidden, but for the share of each run that is seen."""
    hero = read_rows(case / "hero.csv")
    with tempfile.TemporaryDirectory() as scratch:
        # The command gets copies, so that it has no path to the outcomes.
        ladder = Path(scratch, "ladder.csv")
        plan = Path(scratch, "plan.csv")
        out = Path(scratch, "forecast")
        write_rows(ladder, read_rows(case / "ladder.csv"))
        write_rows(plan, without(hero, ["loss"]))
        seconds = timed_call(command, "forecast", ladder, "--hero", plan, "--out", out)
        if seen:
            fit = out / "fit.nc"
            live = Path(scratch, "live.csv")
            out = Path(scratch, "track")
            write_rows(live, live_rows(hero, seen))
            seconds = timed_call(command, "track", fit, live, "--out", out)
        forecast = read_rows(out / "forecast.csv")
    return summarise(hero, forecast, seen) | {"seconds": seconds}


def has_checkpoint_by(case, seen):
    return any(progress(row) <= seen for row in read_rows(case / "hero.csv"))


def main():
    parser = scorer_parser(__doc__)
    parser.add_argument(
        "--cases",
        default="cases",
        metavar="NAME",
        help="the folder in LADDERS: cases (the default), repeats, sparsity or phases",
    )
    parser.add_argument("--seen", type=float, default=0.0, help="share of each hero run to reveal")
    args = parser.parse_args()
    if not 0 <= args.seen < 1:
        parser.error("--seen is a share below 1")

    cases = find_cases(args.ladders / args.cases, args.only)
    if args.seen:
        cases = [case for case in cases if has_checkpoint_by(case, args.seen)]
    return score_cases(cases, partial(run_case, args.command, seen=args.seen), FIGURES, args.json)


if __name__ == "__main__":
    sys.exit(main())
