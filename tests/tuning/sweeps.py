"""Sweeps with a known optimum. Their bowls are plain parabolas, and so not the model's own."""

from itertools import product

import numpy as np
import pandas as pd

SCALES = ((5e7, 1e9), (5e7, 4e9), (1e8, 2e9), (2e8, 4e9), (2e8, 1.6e10), (4e8, 8e9))
RATES = 2.0 ** np.arange(-11, -4.5)
BATCHES = 2.0 ** np.arange(16, 22)
CLIFF = 2.5  # octaves above the best rate


def best_batch(tokens):
    return 2**18 * (tokens / 2e9) ** 0.5


def best_rate(params, batch=2**18):
    return 2**-8 * (params / 1e8) ** -0.4 * (batch / 2**18) ** 0.3


def tuned_loss(params, tokens):
    return 1.7 + 400 * params**-0.34 + 410 * tokens**-0.28


def excess(params, tokens, rate, batch=None):
    """The share by which a stable run's loss is above the tuned one."""
    if batch is None:
        return 0.007 * np.log2(rate / best_rate(params)) ** 2
    of_rate = 0.007 * np.log2(rate / best_rate(params, batch)) ** 2
    return of_rate + 0.003 * np.log2(batch / best_batch(tokens)) ** 2


def simulated_sweep(scales=SCALES, rates=RATES, batches=(None,)):
    """A run that diverges has a blank loss."""
    rng = np.random.default_rng(0)
    rows = []
    for (params, tokens), rate, batch in product(scales, rates, batches):
        loss = tuned_loss(params, tokens) * (1 + excess(params, tokens, rate, batch))
        loss *= 1 + 0.001 * rng.standard_normal()
        if rate > 2**CLIFF * best_rate(params, batch or 2**18):
            loss = np.nan
        rows.append((f"run-{len(rows)}", params, tokens, rate, batch, loss))
    columns = ["run", "params", "total_tokens", "peak_lr", "batch_tokens", "loss"]
    return pd.DataFrame(rows, columns=columns).dropna(axis=1, how="all")
