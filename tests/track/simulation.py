"""Live logs for the Marin hero's plan, on course unless a test adds something."""

import numpy as np
import pandas as pd

BATCH, TOTAL = 46_137_344, 18_005_144_633_344


def wandering(count, rng, noise=0.0015, wander=0.0015, correlation=0.8):
    """Relative errors: independent noise on top of a stationary autoregression."""
    slow = wander * rng.standard_normal(count)
    for i in range(1, count):
        slow[i] = correlation * slow[i - 1] + np.sqrt(1 - correlation**2) * slow[i]
    return slow + noise * rng.standard_normal(count)


def live_log(forecast, seed=0, draw=None, **scatter):
    """One of the forecast's own curves, or else its median, as logged at every checkpoint."""
    curves = forecast.draws["curve"].values
    curve = np.median(curves, axis=0) if draw is None else curves[draw]
    loss = curve * np.exp(wandering(len(curve), np.random.default_rng(seed), **scatter))
    return pd.DataFrame({"step": forecast.table["step"].astype(int), "loss": loss})


def scaled(log, factor, start, stop=None):
    """The log with its rows from `start` to `stop` multiplied."""
    loss = log["loss"].to_numpy().copy()
    loss[start:stop] *= factor
    return log.assign(loss=loss)
