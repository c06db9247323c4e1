import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import bayes_forecast as bf
from bayes_forecast.inference import _fast, sampling
from bayes_forecast.inference._fast import cache
from bayes_forecast.inference.laplace import fit_laplace
from bayes_forecast.model import priors
from tests.ladders import MARIN

CODE = f"""
import sys, bayes_forecast as bf
fit = bf.fit({str(MARIN / "ladder.csv")!r}, model="compute", draws=50)
print(float(fit.posterior["gamma"].mean()), "pytensor" in sys.modules)
"""


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    """An empty cache that two processes filled at once, and what they printed."""
    folder = tmp_path_factory.mktemp("cache")
    processes = [start(folder) for _ in range(2)]
    return folder, [finish(process) for process in processes]


@pytest.fixture
def fallback(monkeypatch, marin_fit):
    """The calls that reach the reference path, which is given the accelerator's model."""
    model, calls = marin_fit.main.model, []
    compiled = _fast.compiled(model, fit_laplace(model))
    monkeypatch.setattr(
        sampling, "reference", lambda *arguments: calls.append(arguments) or compiled
    )
    sampling._warn_once.cache_clear()
    return calls


def start(folder, code=CODE, **variables):
    environment = os.environ | {"BAYES_FORECAST_CACHE": str(folder)} | variables
    return subprocess.Popen(
        [sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True
    )


def finish(process):
    answer, compiled = process.communicate()[0].split()
    assert process.returncode == 0
    return float(answer), compiled == "True"


def test_a_later_process_reuses_the_machine_code_and_gets_the_same_draws(raced):
    folder, (first, second) = raced
    assert first[0] == second[0]
    assert len(list(folder.iterdir())) == 1
    assert finish(start(folder)) == (first[0], False)


def test_the_draws_are_the_same_whatever_pytensor_has_cached(tmp_path):
    code, flags = (
        CODE.replace("compute", "default").replace("gamma", "alpha"),
        f"base_compiledir={tmp_path}",
    )
    cold, warm = (
        finish(start(tmp_path / name, code, PYTENSOR_FLAGS=flags)) for name in ("cold", "warm")
    )
    assert cold == warm and warm[1]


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


def test_the_compiled_gradient_is_that_of_the_density(marin_fit):
    model = marin_fit.main.model
    size = len(model.prior.centre)
    density = _fast.density_of(model, np.full(size, 0.1), np.eye(size) + 0.05)
    at = 0.3 * np.sin(np.arange(size))
    slopes = [
        (density(at + step)[0] - density(at - step)[0]) / 2e-6 for step in 1e-6 * np.eye(size)
    ]
    np.testing.assert_allclose(density(at)[1], slopes, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("far", [-1e4, 1e4])
def test_a_point_that_overflows_has_no_density_and_raises_nothing(marin_fit, far, capfd):
    model = marin_fit.main.model
    size = len(model.prior.centre)
    density = _fast.density_of(model, np.zeros(size), np.eye(size))
    value, gradient = density(np.full(size, far))
    assert not np.isfinite(value + gradient.sum())
    for axis in np.eye(size):
        density(far * axis)
    assert capfd.readouterr().err == ""


def test_the_tested_versions_are_the_pinned_ones():
    lines = (Path(__file__).parents[2] / "constraints.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if "==" in line)
    assert all(f"{pinned[name]}.".startswith(f"{tested}.") for name, tested in _fast.TESTED.items())


def test_an_ordinary_install_gets_versions_that_were_tested():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    allowed = {
        each.name: each.specifier for each in map(Requirement, project["project"]["dependencies"])
    }
    for name, tested in _fast.TESTED.items():
        major, minor = map(int, tested.split("."))
        assert f"{tested}.99" in allowed[name]
        assert f"{major}.{minor + 1}.0" not in allowed[name]


def test_a_constant_of_any_compiled_formula_is_in_the_fingerprint(monkeypatch, tmp_path):
    before = cache._fingerprint.__wrapped__()
    changed = tmp_path / "priors.py"
    changed.write_text(Path(priors.__file__).read_text().replace("1 / (1 + ", "1 / (2 + "))
    monkeypatch.setattr(priors, "__file__", str(changed))
    assert cache._fingerprint.__wrapped__() != before


def untested(monkeypatch):
    monkeypatch.setitem(_fast.TESTED, "nutpie", "0.1")


def moved(monkeypatch):
    monkeypatch.delattr("nutpie.compile_pymc.CompiledPyMCModel")


def disagreeing(monkeypatch):
    monkeypatch.setattr(_fast.Density, "__call__", lambda self, at: (1e9, at))


@pytest.mark.parametrize("fault", [untested, moved, disagreeing])
def test_after_any_failure_the_reference_takes_over_with_one_warning(
    fault, fallback, monkeypatch, marin_fit
):
    fault(monkeypatch)
    with pytest.warns(UserWarning) as caught:
        fits = [bf.fit(marin_fit.ladder, draws=20) for _ in range(2)]
    assert [each.category for each in caught].count(UserWarning) == 1
    assert (len(fallback), fits[0].posterior.sizes["draw"]) == (2, 20)


def test_it_can_be_switched_off(fallback, monkeypatch, marin_fit):
    monkeypatch.setenv("BAYES_FORECAST_ACCELERATOR", "0")
    bf.fit(marin_fit.ladder, draws=20)
    assert len(fallback) == 1


def test_a_law_that_differs_between_numpy_and_pytensor_is_refused(marin_fit):
    def impure(p, x, xp):
        return p.amplitude * xp.exp(-(0.05 if xp is np else 0.06) * x.log_tokens)

    bf.register_law("impure", impure, parameters={"amplitude": "positive"})
    model = replace(marin_fit.main.model, variant=bf.load_model().with_law("impure"))
    with pytest.raises(bf.InputError) as refusal:
        sampling.reference(model, fit_laplace(model))
    assert refusal.value.code == "impure_law"
