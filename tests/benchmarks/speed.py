"""Time the product against the script that a user would write by hand, as whole processes, in turn.

    python -m tests.benchmarks.speed LADDERS [--repeats 3] [--only WORD]

LADDERS is the folder that holds plain_pymc.py.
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


def jobs(folder, ladders):
    """Each job's target over the plain script, and its command. Large ones have a tenth too."""
    ladder, plan, out = MARIN / "ladder.csv", MARIN / "hero.csv", ["--out", "out", "--overwrite"]
    live = [MARIN / "as_logged.csv", "--events", MARIN / "events.csv"]
    hero, olmo = ["--params", "20B", "--total-tokens", "1T"], ladders / "accuracy" / "olmo"
    pd.read_csv(olmo / "hero.csv").filter(
        regex="^(run|schedule)$|params$|tokens$|flops$|fraction$"
    ).to_csv(folder / "olmo.csv", index=False)
    tasks = [
        olmo / "ladder.csv",
        "--metric",
        "loss",
        "--tasks",
        olmo / "tasks.csv",
        "--hero",
        "olmo.csv",
    ]
    found = {
        "forecast, warm": (
            0.3,
            ["forecast", ladder, "--hero", plan, "--out", "hero", "--overwrite"],
        ),
        "forecast, first time": (1.2, ["forecast", ladder, "--hero", plan, *out]),
        "what-if": (0.15, ["forecast", "hero/fit.nc", "--total-tokens", "15T", *out]),
        "track": (0.15, ["track", "hero/fit.nc", *live, "--out", "live"]),
        "--help": (0.03, ["--help"]),
        "compare": (4, ["compare", ladder, "--hero", plan, *out]),
        "accuracy": (2, ["accuracy", *tasks, *out]),
        "signoff": (1.5, ["signoff", *tasks, *out]),
        "tune": (2, ["tune", ladders / "extra" / "steplaw_sweep.csv", *hero, *out]),
    }

    def runs(sizes, ratios, points, **law):
        return simulated_ladder(
            np.geomspace(5e7, 2e9, sizes), np.geomspace(10, 300, ratios), points, 0.003, **law
        )

    for sizes, ratios, points, target in (
        (10, 50, 1, ""),
        (100, 50, 1, 2),
        (3, 10, 200, ""),
        (30, 10, 200, 2),
    ):
        path = folder / f"{sizes * ratios}x{points}.csv"
        runs(sizes, ratios, points).to_csv(path, index=False)
        found[f"{sizes * ratios:,} runs of {points} points"] = (
            target,
            ["forecast", path, *hero, *out],
        )
    for count, target in ((500, ""), (5000, 1)):
        every = ["--params", "23B", "--total-tokens", "18T", "--every-tokens", 18e12 / count]
        found[f"{count:,} checkpoints"] = (target, ["forecast", ladder, *every, *out])
    for count, target in ((3, ""), (25, 4)):
        tables = [runs(3, 3, 1, seed=index, alpha=0.25 + 0.001 * index) for index in range(count)]
        pd.concat(
            tables, keys=[f"r{index}" for index in range(count)], names=["recipe"]
        ).reset_index(0).to_csv(folder / f"recipes{count}.csv", index=False)
        found[f"{count} recipes"] = (target, ["speedup", f"recipes{count}.csv", *hero, *out])
    cases = sorted((ladders / "cases").iterdir())
    found[f"backtest of {len(cases[5::10])}"] = ("", ["backtest", *cases[5::10], *out])
    found[f"backtest of {len(cases)}"] = (6, ["backtest", ladders / "cases", *out])
    return {name: (target, [COMMAND, *words]) for name, (target, words) in found.items()}


def long_run(part, fit):
    words = [sys.executable, "-m", "tests.benchmarks.long_runs", part, fit]
    return float(subprocess.check_output(words))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the jobs to run")
    args = parser.parse_args()
    plain = [sys.executable, args.ladders.resolve() / "plain_pymc.py", MARIN / "ladder.csv"]
    compileall.compile_dir(
        MARIN.parents[1], quiet=1
    )  # as any installer does, but an editable install leaves out
    seconds, memory = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        every = jobs(folder, args.ladders.resolve())
        chosen = {"plain script": ("", plain)} | {
            n: job for n, job in every.items() if re.search(f"warm|{args.only}", n)
        }
        for name, (_, words) in chosen.items():
            if re.search(
                "plain|warm|compare|^3 recipes", name
            ):  # these compile what the others need
                timed(words, folder)
        for turn in range(args.repeats):
            for name, (_, words) in chosen.items():
                empty = dict.fromkeys(
                    ["BAYES_FORECAST_CACHE", "MPLCONFIGDIR", "NUMBA_CACHE_DIR"], f"{folder}/{turn}"
                )
                empty["PYTENSOR_FLAGS"] = f"base_compiledir={folder}/{turn}"
                took, memory[name] = timed(words, folder, **empty if "first" in name else {})
                seconds[name].append(took)
        fit = folder / "hero" / "fit.nc"
        update = re.search(args.only, "Monitor.update") and long_run("monitor", fit)
        growth = long_run("follow", fit) if re.search(args.only, "--follow") else None
    base = median(seconds["plain script"])
    print(f"{'job':28}{'seconds':>9}{'ratio':>8}{'target':>8}{'MiB':>7}")
    for name, times in seconds.items():
        print(
            f"{name:28}{median(times):9.2f}{median(times) / base:8.3f}"
            f"{chosen[name][0]:>8}{memory[name]:7.0f}"
        )
    if update:
        print(f"{'Monitor.update':28}{update:9.2f}{update / base:8.3f}{0.02:>8}")
    if growth is not None:
        print(f"--follow gains {growth:.1f} MiB over 1,000 polls")


if __name__ == "__main__":
    main()
