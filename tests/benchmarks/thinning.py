"""How far thinning a very large ladder moves its forecast, with the Laplace approximation on both sides.

python -m tests.benchmarks.thinning [RUNS]
"""

import sys
from unittest.mock import patch

import numpy as np
import pandas as pd

import bayes_forecast as bf
from bayes_forecast.evaluation.hyperpriors import MISSES, quick_forecast
from bayes_forecast.forecasting import resolve_hero
from bayes_forecast.model import training_data
from bayes_forecast.model.features import points_of
from bayes_forecast.model.ladder_model import LadderModel
from tests.ladders import true_loss


def scattered_ladder(runs, checkpoints=1, scatter=0.005, seed=0):
    rng, share = np.random.default_rng(seed), np.arange(1, checkpoints + 1) / checkpoints
    params = np.repeat(np.exp(rng.uniform(np.log(2e7), np.log(2e9), runs)), checkpoints)
    total = params * np.repeat(np.exp(rng.uniform(np.log(5), np.log(200), runs)), checkpoints)
    luck = np.repeat(rng.normal(0, scatter, runs), checkpoints) + rng.normal(0, 0.001, len(params))
    table = {"run": np.repeat([f"r{n}" for n in range(runs)], checkpoints), "params": params, "total_tokens": total}
    tokens = total * np.tile(share, runs)
    loss = true_loss(params, tokens) * np.exp(luck)
    return pd.DataFrame(table | {"schedule": "constant", "tokens": tokens, "loss": loss})


def thinned_and_whole(table):
    ladder = bf.read_ladder(table)
    hero = resolve_hero(ladder, None, plan={"params": 2e10, "total_tokens": 4e11})[0]

    def ending():
        model = LadderModel(bf.load_model(), training_data.select_training_data(ladder))
        median, log_spread = quick_forecast(model, points_of(model.data.scaling, hero)[-1:])[:, 0]
        return pd.Series(np.exp(median + MISSES.ppf([0.05, 0.5, 0.95]) * np.exp(log_spread)), ["5%", "50%", "95%"])

    thinned = ending()
    with patch.multiple(training_data, MOST_RUNS=10**6, MOST_ROWS_IN_ALL=10**7):
        return thinned, ending()


def main():
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    for shape in ((runs, 1), (300, 200)):
        for seed in range(3):
            thinned, whole = thinned_and_whole(scattered_ladder(*shape, seed=seed))
            print(f"{shape[0]} runs of {shape[1]}: moved by (%)", (100 * (thinned / whole - 1)).round(3).to_dict())


if __name__ == "__main__":
    main()
