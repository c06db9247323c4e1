"""How far thinning a very large ladder moves its forecast, by the Laplace approximation.

python -m tests.benchmarks.thinning [RUNS]
"""

import sys
from unittest.mock import patch

import numpy as np
import pandas as pd

import bayes_forecast as bf
from bayes_forecast.evaluation.hyperpriors import quick_forecast
from bayes_forecast.model import thinning, training_data
from bayes_forecast.model.features import points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.planning import resolve_hero
from tests.ladders import scattered_ladder


def thinned_and_whole(table):
    ladder = bf.read_ladder(table)
    hero = resolve_hero(ladder, None, plan={"params": 2e10, "total_tokens": 4e11})[0]

    def ending():
        model = LadderModel(bf.load_model(), training_data.select_training_data(ladder))
        end = points_of(model.data.scaling, hero)[-1:]
        median, _, log_half_width = quick_forecast(model, end)[:, 0]
        log_loss = median + np.array([-1, 0, 1]) * np.exp(log_half_width)
        return pd.Series(np.exp(log_loss), ["5%", "50%", "95%"])

    thinned = ending()
    with patch.multiple(thinning, MOST_RUNS=10**6, MOST_ROWS_IN_ALL=10**7):
        return thinned, ending()


def main():
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    for shape in ((runs, 1), (300, 200)):
        for seed in range(3):
            thinned, whole = thinned_and_whole(scattered_ladder(*shape, seed=seed))
            print(
                f"{shape[0]} runs of {shape[1]}: moved by (%)",
                (100 * (thinned / whole - 1)).round(3).to_dict(),
            )


if __name__ == "__main__":
    main()
