"""Ladders for tests, made without the package's own laws."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd

MARIN = Path(str(files("bayes_forecast"))) / "data" / "marin535b"
SIZES = (5e7, 1.5e8, 4.5e8, 1.35e9)


def true_loss(params, tokens, alpha=0.25, beta=0.22, floor=1.5):
    return floor + 0.7 * (params / 3e8) ** -alpha + 0.7 * (tokens / 6e9) ** -beta


def simulated_ladder(sizes=SIZES, ratios=(20,), checkpoints=20, noise=0.001, seed=0, **law):
    """A Chinchilla law with independent noise, at a constant learning rate."""
    rng, share = np.random.default_rng(seed), np.arange(1, checkpoints + 1) / checkpoints
    runs = []
    for params in sizes:
        for ratio in ratios:
            tokens = share * ratio * params
            loss = true_loss(params, tokens, **law) * np.exp(
                noise * rng.standard_normal(checkpoints)
            )
            plan = {
                "run": f"{params / 1e6:.0f}M-{ratio}x",
                "params": params,
                "total_tokens": ratio * params,
            }
            runs.append(
                pd.DataFrame({**plan, "schedule": "constant", "tokens": tokens, "loss": loss})
            )
    return pd.concat(runs, ignore_index=True)


def scattered_ladder(runs, checkpoints=1, scatter=0.005, seed=0):
    rng, share = np.random.default_rng(seed), np.arange(1, checkpoints + 1) / checkpoints
    params = np.repeat(np.exp(rng.uniform(np.log(2e7), np.log(2e9), runs)), checkpoints)
    total = params * np.repeat(np.exp(rng.uniform(np.log(5), np.log(200), runs)), checkpoints)
    luck = np.repeat(rng.normal(0, scatter, runs), checkpoints) + rng.normal(0, 0.001, len(params))
    table = {
        "run": np.repeat([f"r{n}" for n in range(runs)], checkpoints),
        "params": params,
        "total_tokens": total,
    }
    tokens = total * np.tile(share, runs)
    loss = true_loss(params, tokens) * np.exp(luck)
    return pd.DataFrame(table | {"schedule": "constant", "tokens": tokens, "loss": loss})
