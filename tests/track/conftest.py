import pandas as pd
import pytest

import bayes_forecast as bf
from tests.ladders import MARIN
from tests.track.simulation import TOTAL, live_log


@pytest.fixture(scope="session")
def planned(marin_fit):
    """The Marin hero's forecast at 60 even checkpoints."""
    return bf.forecast(marin_fit, MARIN / "hero.csv", every_tokens=TOTAL / 60)


@pytest.fixture(scope="session")
def log(planned):
    """The first 40 of them, on course."""
    return live_log(planned, noise=0.001, wander=0.0005)[:40]


@pytest.fixture(scope="session")
def on_course(planned, log):
    return bf.track(planned.fit, log)


@pytest.fixture(scope="session")
def as_logged():
    return pd.read_csv(MARIN / "as_logged.csv")
