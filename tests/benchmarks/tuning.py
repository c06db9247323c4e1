"""How much of the default's score is owed to choosing its constants on the cases that score it.

    python -m tests.benchmarks.tuning LADDERS

Every candidate moves the tuned settings at random, each over the span that was considered for it. For each
family in turn, the best candidate on the other families is chosen, and scored on the one left out.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_forecast as bf
from tests.benchmarks.backtest import backtest, by_family

PRIORS = {
    "floor_share": [(0.25, 0.69), (0.34, 0.66), (0.2, 0.6), (0.3, 0.75)],
    "coupling": [(0.44, 2.3), (0.62, 2.1), (0.3, 1.4)],
    "alpha": [(0.158, 0.306), (0.13, 0.36), (0.18, 0.35)],
    "amplitude": [(0.6, 1.6), (0.78, 1.28)],
    "anneal_gain": [(0.019, 0.134), (0.025, 0.16)],
    "surprise": [(0.0004, 0.008), (0.0004, 0.013)],
}
ERRORS = {
    "law": [0.009, 0.013, 0.02],
    "reach": [4.0, 6.5, 8.0],
    "shape": [0.01, 0.015, 0.02],
    "shape_drift": [0.007, 0.01, 0.015],
    "run": [0.001, 0.0025, 0.004],
    "high_loss": [0.03, 0.05, 0.08],
    "early": [0.3, 0.5, 0.7],
}


def candidate(rng):
    priors = {name: options[rng.integers(len(options))] for name, options in PRIORS.items()}
    variant = bf.load_model().with_priors(priors | {"beta": priors["alpha"]})
    errors = variant.errors.model_copy(update={name: float(rng.choice(options)) for name, options in ERRORS.items()})
    return variant.model_copy(update={"errors": errors})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    parser.add_argument("--candidates", type=int, default=24)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    # The default is no candidate: it has seen every family.
    variants = [candidate(rng) for _ in range(args.candidates)]
    scores = pd.DataFrame([by_family(backtest(args.ladders, variant, draws=150))["score"] for variant in variants])
    left_out = pd.Series({name: scores[name].iloc[scores.drop(columns=name).mean(axis=1).argmin()] for name in scores})
    means = scores.mean(axis=1)
    print(left_out.round(2).to_string())
    print(f"one family left out: {left_out.mean():.3f}")
    print(f"candidates: best {means.min():.3f}, median {means.median():.3f}, worst {means.max():.3f}")


if __name__ == "__main__":
    main()
