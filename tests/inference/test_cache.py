import os
import subprocess
import sys

import numpy as np
import pytest

import bayes_forecast as bf
from bayes_forecast.inference import cache
from bayes_forecast.inference.laplace import screened_model
from bayes_forecast.inference.sampling import density_of
from tests.ladders import MARIN

CODE = f"""
import sys, bayes_forecast as bf
fit = bf.fit({str(MARIN / "ladder.csv")!r}, model="compute", draws=50)
print(float(fit.posterior["gamma"].mean()), "pymc" in sys.modules)
"""


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    """An empty cache that two processes filled at once, and what they printed."""
    folder = tmp_path_factory.mktemp("cache")
    processes = [start(folder) for _ in range(2)]
    return folder, [finish(process) for process in processes]


def start(folder):
    environment = os.environ | {"BAYES_FORECAST_CACHE": str(folder)}
    return subprocess.Popen([sys.executable, "-c", CODE], env=environment, stdout=subprocess.PIPE, text=True)


def finish(process):
    answer, compiled = process.communicate()[0].split()
    assert process.returncode == 0
    return float(answer), compiled == "True"


def test_a_later_process_reuses_the_machine_code_and_gets_the_same_draws(raced):
    folder, (first, second) = raced
    assert first[0] == second[0]
    assert len(list(folder.iterdir())) == 1
    assert finish(start(folder)) == (first[0], False)


def test_a_corrupt_or_stale_entry_is_never_run(raced, tmp_path):
    (entry,) = raced[0].iterdir()
    content = entry.read_bytes()
    assert cache._load(entry)
    for name, damaged in (
        (entry.name, content[:-9]),
        (entry.name, content[:999] + bytes([content[999] ^ 1]) + content[1000:]),
        (entry.name, b""),
        ("of-another-version.bin", content),
    ):
        (tmp_path / name).write_bytes(damaged)
        assert cache._load(tmp_path / name) is None


def test_a_cache_that_cannot_be_written_only_costs_time(raced, tmp_path):
    (tmp_path / "file").touch()
    assert finish(start(tmp_path / "file" / "cache")) == (raced[1][0][0], True)


def test_the_compiled_gradient_is_that_of_the_density():
    model = screened_model(bf.load_model(), bf.read_ladder(MARIN / "ladder.csv"))
    density, z = density_of(model), np.random.default_rng(0).normal(0, 0.3, len(model.prior.centre))
    slopes = [(density(z + nudge)[0] - density(z - nudge)[0]) / 2e-6 for nudge in 1e-6 * np.eye(len(z))]
    np.testing.assert_allclose(density(z)[1], slopes, rtol=1e-4, atol=1e-4)


def test_code_that_disagrees_with_the_law_is_caught(monkeypatch):
    ladder = bf.read_ladder(MARIN / "ladder.csv")
    density_of(screened_model(bf.load_model(), ladder))
    monkeypatch.setattr("bayes_forecast.model.laws.floor_and_room", lambda p, x: (0.1, p.amplitude))
    with pytest.raises(bf.InputError, match="other values compiled than in NumPy"):
        bf.fit(ladder)
