"""The peer for speed: the script that a user would write by hand.

    python -m tests.benchmarks.plain_pymc LADDER.csv

A Chinchilla law, independent noise and default sampling. Every target for speed is a ratio to this
script's time, so a change to its work changes them all.
"""

import sys

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm


def main():
    ladder = pd.read_csv(sys.argv[1]).query("tokens >= 0.1 * total_tokens")
    size = ladder.params.to_numpy(float)
    tokens = ladder.tokens.to_numpy(float)
    with pm.Model():
        floor = pm.Normal("E", 1.7, 0.5)
        size_term = pm.LogNormal("A", 6, 2) * size ** -pm.Normal("alpha", 0.34, 0.1)
        data_term = pm.LogNormal("B", 6, 2) * tokens ** -pm.Normal("beta", 0.28, 0.1)
        noise = pm.HalfNormal("sigma", 0.05)
        expected = pm.math.log(floor + size_term + data_term)
        pm.Normal("log_loss", expected, noise, observed=np.log(ladder.loss.to_numpy()))
        trace = pm.sample(chains=4, cores=2, random_seed=1, progressbar=False)
    print(az.summary(trace))


if __name__ == "__main__":
    main()
