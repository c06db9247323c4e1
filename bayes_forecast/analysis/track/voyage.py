"""Marin's 535B hero, replayed from the log that ships with the package."""

from importlib.resources import files

import pandas as pd

from bayes_forecast.analysis.track.result import Tracking
from bayes_forecast.analysis.track.tracking import track
from bayes_forecast.posterior.fit import Fit


def marin_voyage(fit: Fit, *, until_step: float | None = None) -> Tracking:
    """Track the hero as its team saw it, with the events known by then. `fit` carries the forecast of its plan."""
    folder = files("bayes_forecast") / "data" / "marin535b"
    live, events = (pd.read_csv(str(folder / name)) for name in ("as_logged.csv", "events.csv"))
    if until_step is not None:
        live, events = live[live["step"] <= until_step], events[events["step"] <= until_step]
    return track(fit, live, events=events)
