"""Backtest on parts of real ladders: their heroes from fewer rungs, and their largest rungs from the others.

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

# Which rungs are kept, and whether the others become the heroes.
CUTS = {
    "the heroes, from rungs up to a quarter of the largest": (
        lambda flops, size: flops <= flops.max() / 4,
        False,
    ),
    "the heroes, from rungs over a fifth of the largest": (
        lambda flops, size: flops >= flops.max() / 5,
        False,
    ),
    "the rungs over half the largest's compute": (
        lambda flops, size: flops <= flops.max() / 2,
        True,
    ),
    "the rungs of the largest size": (lambda flops, size: size <= size.max() / 1.3, True),
}


def write_cases(cases, keeps, held_out, folder):
    for case in sorted(cases.glob("*/")):
        rows, flops = (
            pd.read_csv(case / "ladder.csv", dtype={"run": str}),
            bf.read_ladder(case / "ladder.csv").flops,
        )
        size = rows.reindex(columns=["run", "params"]).groupby("run")["params"].first()[flops.index]
        kept = flops[keeps(flops, size)]
        if 3 <= len(kept) < len(flops) and kept.max() >= 2 * kept.min():
            shutil.copytree(case, folder / case.name, copy_function=shutil.copyfile)
            rungs = rows["run"].isin(kept.index)
            rows[rungs].to_csv(folder / case.name / "ladder.csv", index=False)
            if held_out:
                rows[~rungs].to_csv(folder / case.name / "hero.csv", index=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    cases = parser.parse_args().cases
    warnings.simplefilter("ignore", bf.ForecastWarning)
    for name, (keeps, held_out) in CUTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_cases(cases, keeps, held_out, Path(scratch))
            result = bf.backtest(scratch, models=["default", "classic"])
        print(
            f"{name}\n{result.families.round(2).to_string()}\n{result.overall.round(2).to_string()}\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
