import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from tests.ladders import MARIN


@pytest.fixture(scope="session")
def domains():
    """The Marin ladder as three metrics, of which the first two err alike."""
    ladder = pd.read_csv(MARIN / "ladder.csv")
    loss, rung = ladder.pop("loss"), ladder["run"].factorize()[0]
    return ladder.assign(
        loss_web=loss, loss_code=0.6 * loss, loss_books=1.1 * loss * np.exp(0.01 * (-1.0) ** rung)
    )


@pytest.fixture(scope="session")
def fitted(domains):
    return bf.fit_metrics(domains)


@pytest.fixture(scope="session")
def forecasts(fitted):
    return bf.forecast_metrics(fitted, MARIN / "hero.csv", every_steps=10_000)


@pytest.fixture(scope="session")
def folder(forecasts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    bf.save(forecasts, folder)
    return folder
