import numpy as np
import pytest
from distributed import Client, LocalCluster

import bayes_forecast as bf

VARIANT = """
description = "A power of compute"
law = "test-power"
[priors.slope]
range = [0.02, 0.08]
reason = "For the test."
[priors.law_scale]
range = [0.8, 1.2]
reason = "For the test."
[priors.run_scale]
range = [0.4, 2.5]
reason = "For the test."
[priors.surprise]
range = [0.001, 0.01]
reason = "For the test."
[errors]
kind = "independent"
run = 0.02
"""


@pytest.fixture(scope="module")
def cluster():
    """A worker in a process of its own, which has registered no law."""
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
    }
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, **settings) as local,
        Client(local) as client,
    ):
        yield client.get_executor()


def assert_same_draws(here, there):
    for name, fit in there.fits.items():
        for parameter, values in fit.main.samples.items():
            np.testing.assert_array_equal(values, here[name].main.samples[parameter])


def test_a_dask_cluster_gives_the_same_fits(cluster, domains, fitted):
    there = bf.fit_metrics(domains, executor=cluster)
    assert list(there.fits) == list(fitted.fits)
    assert_same_draws(fitted, there)


def test_a_fit_that_fails_on_the_cluster_leaves_the_others(cluster, domains):
    there = bf.fit_metrics(domains, floor=1.6, draws=50, executor=cluster)
    assert (
        list(there.fits) == ["loss_web", "loss_books"]
        and there.failures["loss_code"].code == "floor_too_high"
    )


def test_a_users_own_law_travels_with_its_job(cluster, domains, tmp_path):
    def power(p, x, xp):
        return xp.exp(-p.slope * (x.log_size + x.log_tokens))

    bf.register_law("test-power", power, parameters={"slope": "positive"})
    (tmp_path / "power.toml").write_text(VARIANT)
    settings = {"metric": "loss_*b*", "model": tmp_path / "power.toml", "draws": 50}
    there = bf.fit_metrics(domains, executor=cluster, **settings)
    assert list(there.fits) == ["loss_web", "loss_books"]
    assert_same_draws(bf.fit_metrics(domains, **settings), there)
