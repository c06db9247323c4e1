"""Time the product against the script that a user would write by hand, as whole processes, in turn.

    python -m tests.benchmarks.speed LADDERS [--repeats 5] [--only WORD]

LADDERS is the folder that holds plain_pymc.py.
"""

import argparse
import compileall
import json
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

from tests.ladders import MARIN, simulated_ladder

COMMAND = Path(sys.executable).parent / "bayes-forecast"
SECOND_LADDER = """
import sys, time, bayes_forecast as bf
for floor, folder in ((1.5, "first"), (None, "second")):
    start = time.perf_counter()
    ladder = bf.read_ladder(sys.argv[1])
    fit = bf.fit(ladder, floor=floor, exclude=ladder.plans.index[:1] if floor else ())
    bf.save(bf.forecast(fit, sys.argv[2]), folder, overwrite=True)
print(time.perf_counter() - start)
"""
# A child's peak memory starts at its parent's, so a small process in between does the measuring.
MEASURE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_maxrss, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def timed(words, folder, status=0, **environment):
    """Seconds, peak MiB and output of one process."""
    start = time.perf_counter()
    words = [sys.executable, "-S", "-c", MEASURE, *map(str, words)]
    done = subprocess.run(words, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024, done.stdout


def jobs(folder):
    """Each job's target, as a share of the plain script's time, and its command."""
    ladder, plan, out = MARIN / "ladder.csv", MARIN / "hero.csv", ["--out", "out", "--overwrite"]
    live = [MARIN / "as_logged.csv", "--events", MARIN / "events.csv"]
    found = {
        "forecast, warm": (
            0.7,
            [COMMAND, "forecast", ladder, "--hero", plan, "--out", "hero", "--overwrite", "--json"],
        ),
        "forecast, first time": (2.5, [COMMAND, "forecast", ladder, "--hero", plan, *out]),
        "second ladder": (0.25, [sys.executable, "-c", SECOND_LADDER, ladder, plan]),
        "forecast, saved fit": (0.2, [COMMAND, "forecast", "hero/fit.nc", "--total-tokens", "15T", *out]),
        "track": (0.2, [COMMAND, "track", "hero/fit.nc", *live, "--out", "live"]),
        "--help": (0.03, [COMMAND, "--help"]),
        "usage error": (0.03, [COMMAND, "forecast", "--nonsense"]),
        "compare": (4, [COMMAND, "compare", ladder, "--hero", plan, "--out", "compared", "--overwrite"]),
    }
    for sizes, ratios, points in ((10, 10, 1), (50, 20, 1), (8, 5, 10_000), (8, 5, 100_000)):
        table = simulated_ladder(np.geomspace(5e7, 2e9, sizes), np.geomspace(10, 300, ratios), points, noise=0.003)
        path = folder / f"{sizes * ratios}x{points}.csv"
        table.to_csv(path, index=False)
        hero = ["--params", "20B", "--total-tokens", "1T"]
        found[f"{sizes * ratios:,} runs of {points:,} points"] = (8, [COMMAND, "forecast", path, *hero, *out])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="a pattern for the jobs to run")
    args = parser.parse_args()
    plain = [sys.executable, args.ladders.resolve() / "plain_pymc.py", MARIN / "ladder.csv"]
    compileall.compile_dir(MARIN.parents[1], quiet=1)  # as any installer does, but an editable install leaves out
    seconds, memory = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        chosen = {name: job for name, job in jobs(folder).items() if re.search(f"warm|{args.only}", name)}
        for turn in range(-1, args.repeats):  # the first turn warms the caches, and is not counted
            took, memory["plain"], summary = timed(plain, folder)
            seconds["plain"].append(took)
            for name, (_, words) in chosen.items():
                empty = {
                    "BAYES_FORECAST_CACHE": f"{folder}/{turn}",
                    "PYTENSOR_FLAGS": f"base_compiledir={folder}/{turn}",
                }
                empty |= {"MPLCONFIGDIR": f"{folder}/{turn}", "NUMBA_CACHE_DIR": f"{folder}/{turn}"}
                took, memory[name], out = timed(
                    words, folder, 2 * ("error" in name), **empty if "first" in name else {}
                )
                seconds[name].append(float(out) if name == "second ladder" else took)
                if name == "forecast, warm":
                    ess = json.loads(out)["sampler"][0]["ess_bulk"]
    base = median(seconds["plain"][1:])
    print(f"{'job':28}{'seconds':>9}{'ratio':>8}{'target':>8}{'MiB':>7}")
    for name, times in seconds.items():
        took, target = median(times[1:]), chosen[name][0] if name in chosen else ""
        print(f"{name:28}{took:9.2f}{took / base:8.3f}{target:>8}{memory[name]:7.0f}")
    plain_ess = min(float(line.split()[5]) for line in summary.splitlines()[1:] if len(line.split()) == 10)
    print(f"smallest bulk ESS: {ess:.0f} against the plain script's {plain_ess:.0f}")


if __name__ == "__main__":
    main()
