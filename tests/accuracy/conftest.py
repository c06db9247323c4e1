import pytest

import bayes_forecast as bf
from bayes_forecast.fitting import laplace_fit
from tests.accuracy.simulation import HERO, scored_ladder


@pytest.fixture(scope="session")
def table():
    return scored_ladder()


@pytest.fixture(scope="session")
def loss_fit(table):
    return laplace_fit(bf.load_model("default"), bf.read_ladder(table, metric="loss"))


@pytest.fixture(scope="session")
def result(loss_fit, table):
    return bf.forecast_accuracy(loss_fit, scores=table, every_tokens="100B", **HERO)
