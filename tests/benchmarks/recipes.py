"""How well `speedup` ranks real optimizers, and how long it takes on many recipes.

python -m tests.benchmarks.recipes --ladders FOLDER
python -m tests.benchmarks.recipes --write FILE [--recipes 25]
"""

import argparse
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_forecast as bf
from bayes_forecast.decisions.speedup import final_losses, heroes_of
from tests.decisions.pairs import many_recipes


def optimizers(folder):
    """One fit of the ladder, whose draws order each pair of heroes of one size and length."""
    result = bf.speedup(folder / "extra" / "optimizers_ladder.csv")
    fit, pairs, inside = result._joint, [], []
    for (params, tokens), heroes in pd.read_csv(folder / "extra" / "optimizers_hero.csv").groupby(
        ["params", "tokens"]
    ):
        runs = heroes_of(
            fit.ladder, result.ladders, None, {"params": params, "total_tokens": tokens}
        )[0]
        trends, measured = (
            pd.DataFrame(draws, columns=list(runs)) for draws in final_losses(fit, runs)
        )
        ordered = heroes.sort_values("loss").set_index("recipe")["loss"]
        pairs += [
            (trends[better] < trends[worse]).mean()
            for better, worse in combinations(ordered.index, 2)
        ]
        inside += list(
            np.log(ordered).between(*(measured[ordered.index].quantile(q) for q in (0.05, 0.95)))
        )
        best = trends[ordered.index].idxmin(axis=1).value_counts(normalize=True)
        winner = ordered.index[0]
        print(f"{params:.3g} x {tokens:.3g}: {winner} won, given {best.get(winner, 0):.0%}")
    table = pd.DataFrame(
        {"stated": np.maximum(pairs, 1 - np.array(pairs)), "right": np.array(pairs) > 0.5}
    )
    print(f"{table['right'].sum()} of {len(table)} pairs in order", end="; ")
    print(f"mean probability {table['stated'].mean():.0%}")
    print(f"Brier score {np.mean((1 - np.array(pairs)) ** 2):.3f}", end="; ")
    print(f"{sum(inside)} of {len(inside)} losses inside 90%")
    bins = table.groupby(pd.cut(table["stated"], [0.49, 0.7, 0.9, 0.95, 1]))
    print(
        bins.agg(pairs=("right", "size"), stated=("stated", "mean"), right=("right", "mean")).round(
            2
        )
    )
    print(*result.assumptions[:2], *result.findings, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ladders", type=Path, help="the folder with extra/optimizers_*.csv")
    parser.add_argument(
        "--write", type=Path, help="write a table of simulated recipes, nine rungs each"
    )
    parser.add_argument("--recipes", type=int, default=25)
    args = parser.parse_args()
    if args.write:
        many_recipes(np.geomspace(1, 1.6, args.recipes)).to_csv(args.write, index=False)
    if args.ladders:
        optimizers(args.ladders)


if __name__ == "__main__":
    main()
