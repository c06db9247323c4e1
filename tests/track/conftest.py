import threading

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.fitting import laplace_fit
from tests.ladders import MARIN
from tests.track.simulation import FAULTS, TOTAL, expected_curve, live_log
from tests.track.webhook import Webhook


@pytest.fixture(scope="session")
def planned(marin_fit):
    """The Marin hero's forecast at 60 even checkpoints."""
    return bf.forecast(marin_fit, MARIN / "hero.csv", every_tokens=TOTAL / 60)


@pytest.fixture(scope="session")
def log(planned):
    """The first 40 of them, on course."""
    return live_log(planned, noise=0.001, autocorrelated=0.0005)[:40]


@pytest.fixture(scope="session")
def on_course(planned, log):
    return bf.track(planned.fit, log)


@pytest.fixture(scope="session")
def as_logged():
    return pd.read_csv(MARIN / "as_logged.csv")


@pytest.fixture(scope="session")
def hero_a():
    """The forecast that the logs in faults/ are tracked against. It ends near 2.13."""
    fit = laplace_fit(bf.load_model("default"), bf.read_ladder(FAULTS / "ladder_a.csv"))
    return bf.forecast(fit, params="8B", total_tokens="160B", batch_tokens=4e6, every_steps=1000)


@pytest.fixture(scope="session")
def hero_a_file(hero_a, tmp_path_factory):
    (path,) = bf.save(hero_a.fit, tmp_path_factory.mktemp("hero_a") / "fit.nc")
    return path


@pytest.fixture(scope="session")
def healthy(hero_a):
    """All 40 evaluations of that hero, on its median, one each day at noon from 1 March 2026."""
    noise = 0.0005 * np.random.default_rng(0).standard_normal(40)
    return pd.DataFrame(
        {
            "step": hero_a.table["step"].astype(int),
            "loss": expected_curve(hero_a) * np.exp(noise),
            "timestamp": pd.date_range("2026-03-01 12:00", periods=40, tz="UTC"),
        }
    )


@pytest.fixture
def untimed(healthy):
    return healthy.drop(columns="timestamp")


@pytest.fixture
def webhook():
    with Webhook() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def _no_webhook_of_the_user(monkeypatch):
    monkeypatch.delenv("BAYES_FORECAST_NOTIFY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def no_report(monkeypatch):
    """Leave out the figure and the page, which take most of a call's time."""
    monkeypatch.setattr(bf.Tracking, "_save", lambda *arguments, **keywords: None)
