"""Time the product against the script that a user would write by hand, as whole processes, in turn.

    python -m tests.benchmarks.speed LADDERS [--repeats 3] [--only WORD]

LADDERS is the folder that holds cases/, accuracy/olmo/ and extra/steplaw_sweep.csv. A target is the
most that a job may take, as a multiple of the time of plain_pymc.py.
"""

import argparse
import compileall
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

from tests.ladders import MARIN, simulated_ladder

COMMAND = Path(sys.executable).parent / "bayes-forecast"
LADDER = MARIN / "ladder.csv"
# By its path, since the jobs run in a scratch folder.
PLAIN_SCRIPT = [sys.executable, Path(__file__).with_name("plain_pymc.py"), LADDER]
HERO = ["--params", "20B", "--total-tokens", "1T"]
OUT = ["--out", "out", "--overwrite"]
NO_TARGET = ""
# Run once before the timing, since they compile what the others need.
WARM_UPS = ["plain script", "forecast, warm", "compare", "3 recipes"]
# A child's peak memory starts at its parent's, so a small process in between does the measuring.
MEASURE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_maxrss, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def timed(words, folder, **environment):
    """Seconds and peak MiB of one process."""
    start = time.perf_counter()
    words = [sys.executable, "-S", "-c", MEASURE, *map(str, words)]
    done = subprocess.run(
        words, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024


def everyday_jobs(folder, ladders):
    """Each command on a ladder of the usual size."""
    marin = [LADDER, "--hero", MARIN / "hero.csv"]
    live = [MARIN / "as_logged.csv", "--events", MARIN / "events.csv"]
    sweep = ladders / "extra" / "steplaw_sweep.csv"
    budget = ["--params", "7B", "--total-tokens", "4T", "--budget", "1%"]

    olmo = ladders / "accuracy" / "olmo"
    plan_columns = "^(run|schedule)$|params$|tokens$|flops$|fraction$"
    plan = pd.read_csv(olmo / "hero.csv").filter(regex=plan_columns)
    plan.to_csv(folder / "olmo.csv", index=False)
    tasks = [olmo / "ladder.csv", "--metric", "loss", "--tasks", olmo / "tasks.csv"]

    return {
        "forecast, warm": (0.3, ["forecast", *marin, "--out", "hero", "--overwrite"]),
        "forecast, first time": (0.9, ["forecast", *marin, *OUT]),
        "what-if": (0.15, ["forecast", "hero/fit.nc", "--total-tokens", "15T", *OUT]),
        "track": (0.15, ["track", "hero/fit.nc", *live, "--out", "live"]),
        "--help": (0.03, ["--help"]),
        "compare": (4, ["compare", *marin, *OUT]),
        "accuracy": (2, ["accuracy", *tasks, "--hero", "olmo.csv", *OUT]),
        "signoff": (1.5, ["signoff", *tasks, "--hero", "olmo.csv", *OUT]),
        "tune": (2, ["tune", sweep, *HERO, *OUT]),
        "design": (1, ["design", *budget, *OUT]),
    }


def grid_of_runs(sizes, ratios, points, **law):
    """A simulated ladder with so many sizes, ratios of tokens to size, and checkpoints."""
    params = np.geomspace(5e7, 2e9, sizes)
    tokens_per_param = np.geomspace(10, 300, ratios)
    return simulated_ladder(params, tokens_per_param, points, 0.003, **law)


def many_runs(folder, sizes, ratios, points):
    path = folder / f"{sizes * ratios}x{points}.csv"
    grid_of_runs(sizes, ratios, points).to_csv(path, index=False)
    return ["forecast", path, *HERO, *OUT]


def many_checkpoints(count):
    hero = ["--params", "23B", "--total-tokens", "18T"]
    return ["forecast", LADDER, *hero, "--every-tokens", 18e12 / count, *OUT]


def many_recipes(folder, count):
    tables = {}
    for index in range(count):
        tables[f"r{index}"] = grid_of_runs(3, 3, 1, seed=index, alpha=0.25 + 0.001 * index)
    recipes = pd.concat(tables, names=["recipe"]).reset_index("recipe")
    name = f"recipes{count}.csv"
    recipes.to_csv(folder / name, index=False)
    return ["speedup", name, *HERO, *OUT]


def large_jobs(folder, ladders):
    """Each large job follows one of about a tenth of its size, to show how the time grows."""
    cases = sorted((ladders / "cases").iterdir())
    few_cases = cases[5::10]
    return {
        "500 runs of 1 points": (NO_TARGET, many_runs(folder, 10, 50, points=1)),
        "5,000 runs of 1 points": (2, many_runs(folder, 100, 50, points=1)),
        "30 runs of 200 points": (NO_TARGET, many_runs(folder, 3, 10, points=200)),
        "300 runs of 200 points": (2, many_runs(folder, 30, 10, points=200)),
        "500 checkpoints": (NO_TARGET, many_checkpoints(500)),
        "5,000 checkpoints": (1, many_checkpoints(5000)),
        "3 recipes": (NO_TARGET, many_recipes(folder, 3)),
        "25 recipes": (4, many_recipes(folder, 25)),
        f"backtest of {len(few_cases)}": (NO_TARGET, ["backtest", *few_cases, *OUT]),
        f"backtest of {len(cases)}": (6, ["backtest", ladders / "cases", *OUT]),
    }


def jobs(folder, ladders, only):
    """The target and the command of each job that matches `only`. Inputs go into the folder."""
    every = everyday_jobs(folder, ladders) | large_jobs(folder, ladders)
    chosen = {"plain script": (NO_TARGET, PLAIN_SCRIPT)}
    for name, (target, words) in every.items():
        # The warm forecast always runs, since other jobs read its fit.
        if name == "forecast, warm" or re.search(only, name):
            chosen[name] = (target, [COMMAND, *words])
    return chosen


def empty_caches(folder):
    """The environment of a machine that has compiled nothing yet."""
    return {
        "BAYES_FORECAST_CACHE": str(folder),
        "MPLCONFIGDIR": str(folder),
        "NUMBA_CACHE_DIR": str(folder),
        "PYTENSOR_FLAGS": f"base_compiledir={folder}",
    }


def time_in_turn(chosen, folder, repeats):
    """Each job's median seconds and peak MiB. Taking turns spreads a busy spell over them all."""
    for name, (_, words) in chosen.items():
        if name in WARM_UPS:
            timed(words, folder)
    times = defaultdict(list)
    memory = {}
    for turn in range(repeats):
        for name, (_, words) in chosen.items():
            environment = {}
            if name == "forecast, first time":
                environment = empty_caches(folder / str(turn))
            took, memory[name] = timed(words, folder, **environment)
            times[name].append(took)
    seconds = {name: median(each) for name, each in times.items()}
    return seconds, memory


def long_run(part, fit):
    words = [sys.executable, "-m", "tests.benchmarks.long_runs", part, fit]
    return float(subprocess.check_output(words))


def line(name, seconds, base, target):
    return f"{name:28}{seconds:9.2f}{seconds / base:8.3f}{target:>8}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the jobs to run")
    args = parser.parse_args()

    # An installer compiles the package, but an editable install leaves that out.
    compileall.compile_dir(MARIN.parents[1], quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        chosen = jobs(folder, args.ladders.resolve(), args.only)
        seconds, memory = time_in_turn(chosen, folder, args.repeats)

        base = seconds["plain script"]
        print(f"{'job':28}{'seconds':>9}{'ratio':>8}{'target':>8}{'MiB':>7}")
        for name, (target, _) in chosen.items():
            print(line(name, seconds[name], base, target) + f"{memory[name]:7.0f}")

        fit = folder / "hero" / "fit.nc"
        if re.search(args.only, "Monitor.update"):
            print(line("Monitor.update", long_run("monitor", fit), base, target=0.02))
        if re.search(args.only, "--follow"):
            print(f"--follow gains {long_run('follow', fit):.1f} MiB over 1,000 polls")


if __name__ == "__main__":
    main()
