"""Set the product's figures beside those that others published for the same runs.

    python -m tests.benchmarks.published LADDERS

LADDERS is the folder that holds extra/chinchilla_240.csv.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

import bayes_forecast as bf
from tests.ladders import MARIN

EPOCH_EXPONENT, WIDEST, CHINCHILLA_FLOPS = 0.51, 0.12, 5.76e23


def marin():
    free, pinned = bf.fit(MARIN / "ladder.csv"), bf.fit(MARIN / "ladder.csv", floor=1.5)
    print("Marin published 2.039.")
    print("From the plan file:", bf.forecast(free, MARIN / "hero.csv"))
    print("From size and tokens:", bf.forecast(free, params="23B", total_tokens="18T"))
    print("With the floor at 1.5:", bf.forecast(pinned, MARIN / "hero.csv"))


def chinchilla_law(path):
    runs = pd.read_csv(path)

    def residuals(p):
        floor, alpha, beta, a, b = p
        law = (
            floor + np.exp(a) * runs["params"] ** -alpha + np.exp(b) * runs["total_tokens"] ** -beta
        )
        return np.log(law / runs["loss"])

    names = ["floor", "alpha", "beta"]
    posterior = bf.fit(path, model="textbook").posterior
    fits = {
        "textbook": [float(posterior[name].median()) for name in names],
        "least squares on log loss": least_squares(residuals, [1.7, 0.3, 0.3, 6, 6], xtol=1e-12).x[
            :3
        ],
        "Epoch's Huber fit, as published": [1.817, 0.348, 0.366],
    }
    print(pd.DataFrame(fits, names).T.round(3))


def best_size(path):
    for model in ("default", "chinchilla", "textbook"):
        best = bf.allocate(bf.fit(path, model=model), total_flops=CHINCHILLA_FLOPS).best
        median, low, high = best.loc["exponent", ["median", "lower_90", "upper_90"]]
        verdict = "met" if low <= EPOCH_EXPONENT <= high and high - low < WIDEST else "missed"
        print(
            f"{model}: the best size grows as compute to the "
            f"{median:.3f} [{low:.3f}, {high:.3f}]: {verdict}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ladders", type=Path)
    path = parser.parse_args().ladders / "extra" / "chinchilla_240.csv"
    marin()
    chinchilla_law(path)
    best_size(path)


if __name__ == "__main__":
    main()
