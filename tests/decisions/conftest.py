from dataclasses import replace

import pytest

import bayes_forecast as bf
from tests.ladders import simulated_ladder


@pytest.fixture(scope="session")
def grid():
    """Final losses at four sizes and three lengths each."""
    return simulated_ladder(ratios=(4, 20, 100), checkpoints=1)


@pytest.fixture(scope="session")
def grid_fit(grid):
    return bf.fit(grid, model="chinchilla")


@pytest.fixture(scope="session")
def compute_law_fit(grid):
    return bf.fit(grid, model="compute")


@pytest.fixture(scope="session")
def combination(grid_fit, compute_law_fit):
    return replace(grid_fit, members=(*grid_fit.members, *compute_law_fit.members), weights=(0.6, 0.4))


@pytest.fixture(scope="session")
def compute_only_fit():
    table = simulated_ladder(checkpoints=1)
    return bf.fit(table[["run", "loss"]].assign(total_flops=6 * table["params"] * table["total_tokens"]))
