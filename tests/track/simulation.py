"""Live logs for the Marin hero's plan, on course unless a test adds something."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf

BATCH, TOTAL = 46_137_344, 18_005_144_633_344
FAULTS = Path(__file__).parent / "faults"


def relative_errors(count, rng, noise=0.0015, autocorrelated=0.0015, correlation=0.8):
    """Relative errors: independent noise on top of a stationary autoregression."""
    slow = autocorrelated * rng.standard_normal(count)
    for i in range(1, count):
        slow[i] = correlation * slow[i - 1] + np.sqrt(1 - correlation**2) * slow[i]
    return slow + noise * rng.standard_normal(count)


def expected_curve(forecast):
    """The forecast's middle at every checkpoint, with hardly any Monte Carlo error.

    A median of draws has noise of its own, which would differ with the seed and the processor.
    """
    return np.exp(next(forecast.fit.predict(forecast.hero, 2000)).mean.mean(axis=0))


def live_log(forecast, seed=0, **scatter):
    """That curve with a level and a slope of its own, about 1% each, at every checkpoint."""
    rng, table = np.random.default_rng(seed), forecast.table
    level, slope = 0.01 * rng.standard_normal(2)
    loss = expected_curve(forecast) * np.exp(
        level + slope * (table["progress"] - 0.5) + relative_errors(len(table), rng, **scatter)
    )
    return pd.DataFrame({"step": forecast.table["step"].astype(int), "loss": loss})


def scaled(log, factor, start, stop=None):
    """The log with its rows from `start` to `stop` multiplied."""
    loss = log["loss"].to_numpy().copy()
    loss[start:stop] *= factor
    return log.assign(loss=loss)


def codes(notes):
    return [note.code for note in notes]


def refusal(function, *args, **keywords):
    """The code of the error that the call raises."""
    with pytest.raises(bf.InputError) as caught:
        function(*args, **keywords)
    return caught.value.code


def events(*rows):
    """From pairs of step and kind."""
    return pd.DataFrame(
        [{"step": step, "event": f"{kind} {step}", "kind": kind} for step, kind in rows]
    )


def final(tracking, name="final"):
    return getattr(tracking, name).iloc[0]


def width(row):
    return row["upper_90"] - row["lower_90"]


def alarms(tracking):
    return list(tracking.alarms[["kind", "status", "step"]].itertuples(index=False, name=None))
