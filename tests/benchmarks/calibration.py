"""Simulation-based calibration of the default model, frozen and as it runs.

python -m tests.benchmarks.calibration [TRIALS]
"""

import sys
import warnings

import pandas as pd

import bayes_forecast as bf
from tests.calibration import coverage, is_uniform, simulated_ranks


def main():
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    with warnings.catch_warnings(action="ignore", category=bf.ForecastWarning):
        tables = simulated_ranks(trials)
    for title, ranks in zip(("Scaling frozen", "As it runs"), tables, strict=True):
        uniform = {name: is_uniform(ranks[name], 0.999) for name in ranks}
        print(f"{title}: {len(ranks)} of {trials} ladders")
        print(pd.DataFrame({"in_90": coverage(ranks).round(), "uniform": uniform}))


if __name__ == "__main__":
    main()
