"""Coverage and width of the speedup's 90% interval on simulated pairs; and Marin's recipes.

python -m tests.benchmarks.speedup [--speedup 1.2] [--trials 200] [--uniform]
python -m tests.benchmarks.speedup --ladders FOLDER
"""

import argparse
from pathlib import Path

import numpy as np

import bayes_forecast as bf
from tests.decisions.pairs import trials


def simulated(speedup, args):
    found = trials(speedup, args.trials, separately=args.separately, uniform=args.uniform)
    for scale, rows in found.groupby("scale", sort=False):
        line = f"true speedup {speedup}, {scale} scale: "
        line += f"{rows['covered'].sum()} of {len(rows)} covered"
        line += f", upper over lower end {np.exp(rows['width'].median()):.2f}"
        if len(both := rows.dropna(subset="separate_width")):
            line += f"; separate fits {np.exp(both['separate_width'].median()):.2f}"
            line += (
                f", and wider in {(both['separate_width'] > both['width']).sum()} of {len(both)}"
            )
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speedup", type=float, action="append", help="default: 1.2 and 1.0")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument(
        "--separately", type=int, default=25, help="trials to fit one ladder at a time as well"
    )
    parser.add_argument(
        "--uniform", action="store_true", help="the same true speedup at every scale"
    )
    parser.add_argument(
        "--ladders", type=Path, help="the folder with extra/marin_recipes, in place of simulating"
    )
    args = parser.parse_args()
    if args.ladders:
        result = bf.speedup(
            sorted((args.ladders / "extra" / "marin_recipes").glob("*.csv")), total_flops=1e23
        )
        print(
            result.table.to_string(index=False, float_format="{:.3g}".format),
            *result.findings,
            sep="\n",
        )
        return
    for speedup in args.speedup or (1.2, 1.0):
        simulated(speedup, args)


if __name__ == "__main__":
    main()
