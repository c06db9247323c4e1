"""Score forecasts of benchmark accuracy on real ladders whose big runs have finished.

    python -m tests.benchmarks.score_accuracy LADDERS [--only PREFIX]

Each folder in LADDERS/accuracy holds ladder.csv, hero.csv and tasks.csv. The scorer hides the
heroes' losses and accuracies and calls

    COMMAND accuracy LADDER.csv --metric loss --tasks TASKS.csv --hero PLAN.csv --out DIR

For each task, DIR/accuracy.csv has a row for each of the plan's and in its order: task, run and the
five quantiles. The figures are those of score.py, in points of accuracy. They are averaged over a
run's checkpoints past the first tenth, then over runs and tasks together, then cases and families.
"""

import sys
import tempfile
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path

from tests.benchmarks.scoring import (
    EARLY,
    average,
    find_cases,
    percent_figures,
    progress,
    read_quantiles,
    read_rows,
    score_cases,
    scorer_parser,
    timed_call,
    without,
    write_rows,
)

FIGURES = ["error", "score", "in_50", "in_90", "width_90", "seconds"]


def judge(truth, forecast):
    """One task's figures at one checkpoint: coverage in percent, the rest in points of accuracy."""
    quantiles = read_quantiles(forecast)
    if not all(0 <= low <= high <= 1 for low, high in pairwise(quantiles.values())):
        raise ValueError(f"quantiles are not ordered shares: {quantiles}")
    return percent_figures(truth, quantiles, unit=1)


def summarise(hero, forecast, tasks):
    """Average over checkpoints, then over the pairs of a task and a run."""
    by_task_and_run = defaultdict(list)
    for task in tasks:
        guesses = [guess for guess in forecast if guess["task"] == task]
        for row, guess in zip(hero, guesses, strict=True):
            if guess["run"] != row["run"]:
                raise ValueError("accuracy.csv is not in the plan's order")
            is_measured = row[task] != ""
            if is_measured and progress(row) >= EARLY:
                by_task_and_run[task, row["run"]].append(judge(float(row[task]), guess))
    return average([average(checkpoints) for checkpoints in by_task_and_run.values()])


def run_case(command, case):
    """Run the command with every outcome hidden."""
    hero = read_rows(case / "hero.csv")
    task_rows = read_rows(case / "tasks.csv")
    outcomes = [name for name in hero[0] if name.startswith(("loss", "acc_"))]
    with tempfile.TemporaryDirectory() as scratch:
        ladder = Path(scratch, "ladder.csv")
        tasks = Path(scratch, "tasks.csv")
        plan = Path(scratch, "plan.csv")
        out = Path(scratch, "out")
        write_rows(ladder, read_rows(case / "ladder.csv"))
        write_rows(tasks, task_rows)
        write_rows(plan, without(hero, outcomes))
        options = ["--metric", "loss", "--tasks", tasks, "--hero", plan, "--out", out]
        seconds = timed_call(command, "accuracy", ladder, *options)
        forecast = read_rows(out / "accuracy.csv")
    task_names = [row["task"] for row in task_rows]
    return summarise(hero, forecast, task_names) | {"seconds": seconds}


def main():
    args = scorer_parser(__doc__).parse_args()
    cases = find_cases(args.ladders / "accuracy", args.only)
    return score_cases(cases, partial(run_case, args.command), FIGURES, args.json)


if __name__ == "__main__":
    sys.exit(main())
