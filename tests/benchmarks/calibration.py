"""Simulation-based calibration of the default model.

python -m tests.benchmarks.calibration [TRIALS]
"""

import sys

import pandas as pd

from tests.calibration import coverage, is_uniform, simulated_ranks


def main():
    ranks = simulated_ranks(int(sys.argv[1]) if len(sys.argv) > 1 else 300, unfrozen=True)
    figures = {
        "in_90": coverage(ranks),
        "uniform at 99%": ranks.apply(is_uniform, probability=0.99),
    }
    print(f"{len(ranks)} ladders\n{pd.DataFrame(figures).round(1).to_string()}")


if __name__ == "__main__":
    main()
