"""Backtest on real ladders made harder: without their largest rungs, or with those alone.

    python -m tests.benchmarks.short_ladders CASES

A case is left out if its cut ladder has fewer than three rungs, or spans less than a doubling of compute.
"""

import argparse
import shutil
import tempfile
import warnings
from pathlib import Path

import pandas as pd

import bayes_forecast as bf

CUTS = {
    "rungs up to a quarter of the largest": lambda flops: flops <= flops.max() / 4,
    "rungs from a fifth of the largest": lambda flops: flops >= flops.max() / 5,
}


def write_cases(cases, keeps, folder):
    for case in sorted(cases.glob("*/")):
        flops = bf.read_ladder(case / "ladder.csv").flops
        kept = flops[keeps(flops)]
        if 3 <= len(kept) < len(flops) and kept.max() >= 2 * kept.min():
            shutil.copytree(case, folder / case.name, copy_function=shutil.copyfile)
            rows = pd.read_csv(case / "ladder.csv", dtype={"run": str})
            rows[rows["run"].isin(kept.index)].to_csv(folder / case.name / "ladder.csv", index=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    cases = parser.parse_args().cases
    warnings.simplefilter("ignore", bf.ForecastWarning)
    for name, keeps in CUTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_cases(cases, keeps, Path(scratch))
            result = bf.backtest(scratch, models=["default", "classic"])
        print(f"{name}\n{result.families.round(2).to_string()}\n{result.overall.round(2).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
