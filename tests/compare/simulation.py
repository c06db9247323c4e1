"""Ladders drawn from a variant's prior, with every error term."""

import numpy as np
import pandas as pd

import bayes_forecast as bf
from tests.ladders import simulated_ladder


def drawn_from(model, seed, schedules=("constant",), ratios=(2, 20, 200, 2000), checkpoints=1):
    sizes = 5e7 * 2.0 ** np.arange(6)
    design = simulated_ladder(sizes, ratios, checkpoints)
    design = pd.concat(
        design.assign(run=design["run"] + f"-{name}", schedule=name) for name in schedules
    )
    rows = bf.prior_predictive(design, model=model, seed=seed).draws.isel(draw=0).to_dataframe()
    table = rows.merge(design.drop(columns=["tokens", "loss"]).drop_duplicates(), on="run")
    return table.assign(tokens=table["progress"] * table["total_tokens"]).drop(columns="progress")
