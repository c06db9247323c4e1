"""The decisions work on any draws, so these fits are Laplace approximations, which are quick."""

from dataclasses import replace

import pytest

import bayes_forecast as bf
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.inference.laplace import laplace_posterior
from tests.ladders import simulated_ladder


def quick_fit(table, model="default", priors=None, floor=None):
    return laplace_fit(bf.load_model(model).with_priors(priors, floor=floor), bf.read_ladder(table))


def codes(notes):
    return [getattr(note, "code", None) for note in notes]


def refusal(function, *arguments, **keywords):
    with pytest.raises(bf.InputError) as caught:
        function(*arguments, **keywords)
    return caught.value.code


@pytest.fixture
def unsampled(monkeypatch):
    """The same for the joint fit of `speedup`."""
    monkeypatch.setattr(
        "bayes_forecast.inference.sampling.sample_posterior",
        lambda model, seed, draws: laplace_posterior(model, seed),
    )


@pytest.fixture(scope="session")
def grid():
    """Final losses at four sizes and three lengths each."""
    return simulated_ladder(ratios=(4, 20, 100), checkpoints=1)


@pytest.fixture(scope="session")
def grid_fit(grid):
    return quick_fit(grid, "chinchilla")


@pytest.fixture(scope="session")
def exact_fit():
    """All but certain of the true law."""
    ladder = simulated_ladder(ratios=(4, 20, 100), checkpoints=1, noise=1e-5)
    return quick_fit(ladder, "textbook", {"run_scale": 0.003, "alpha": 0.25, "beta": 0.22})


@pytest.fixture(scope="session")
def compute_law_fit(grid):
    return quick_fit(grid, "compute")


@pytest.fixture(scope="session")
def combination(grid_fit, compute_law_fit):
    return replace(
        grid_fit, components=(*grid_fit.components, *compute_law_fit.components), weights=(0.6, 0.4)
    )


@pytest.fixture(scope="session")
def compute_only_fit():
    table = simulated_ladder(checkpoints=1)
    return quick_fit(
        table[["run", "loss"]].assign(total_flops=6 * table["params"] * table["total_tokens"])
    )
