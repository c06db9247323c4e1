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


def live_log(forecast, seed=0, **scatter):
    """The forecast's median at a level and a tilt of its own, about 1% each, as logged at every checkpoint."""
    rng, table = np.random.default_rng(seed), forecast.table
    level, tilt = 0.01 * rng.standard_normal(2)
    loss = table["median"] * np.exp(level + tilt * (table["progress"] - 0.5) + wandering(len(table), rng, **scatter))
    return pd.DataFrame({"step": forecast.table["step"].astype(int), "loss": loss})


def scaled(log, factor, start, stop=None):
    """The log with its rows from `start` to `stop` multiplied."""
    loss = log["loss"].to_numpy().copy()
    loss[start:stop] *= factor
    return log.assign(loss=loss)


def events(*rows):
    """From pairs of step and kind."""
    return pd.DataFrame([{"step": step, "event": f"{kind} {step}", "kind": kind} for step, kind in rows])


def final(tracking, name="final"):
    return getattr(tracking, name).iloc[0]


def width(row):
    return row["upper_90"] - row["lower_90"]


def alarms(tracking):
    return list(tracking.alarms[["kind", "status", "step"]].itertuples(index=False, name=None))
