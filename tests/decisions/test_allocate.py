import numpy as np
import pytest
from scipy.optimize import brentq

import bayes_forecast as bf
from bayes_forecast.decisions.scaled_run import first_below, lowest
from tests.ladders import simulated_ladder, true_loss

BUDGET = 1e21
SIZES = np.geomspace(1e7, 1e12, 5001)


def best_loss(flops):
    return true_loss(SIZES, flops / (6 * SIZES)).min()


def holds(interval, truth):
    return interval["lower_90"] < truth < interval["upper_90"]


def test_minima_and_crossings_are_found_between_grid_points():
    x = np.linspace(-2, 2, 9)
    place, value = lowest(x, np.array([(x - 0.3) ** 2 + 1, -x]))
    assert np.allclose([place, value], [[0.3, 2], [1, -2]])
    assert np.allclose(first_below(x, np.array([-x] * 3), np.array([0.2, 5, -5])), [-0.2, -2, 2])


def test_an_exact_law_gives_its_own_optimum_range_and_prices():
    ladder = simulated_ladder(ratios=(4, 20, 100), checkpoints=1, noise=1e-5)
    fit = bf.fit(ladder, model="textbook", priors={"run_scale": 0.003, "alpha": 0.25, "beta": 0.22})
    result = bf.allocate(fit, params=5e8, total_flops=BUDGET, within=0.02)
    losses, median = true_loss(SIZES, BUDGET / (6 * SIZES)), result.best["median"]
    near = SIZES[losses < losses.min() + 0.02]
    assert median["params"] == pytest.approx(SIZES[losses.argmin()], rel=0.01)
    assert [median["smallest_params"], median["largest_params"]] == pytest.approx([near[0], near[-1]], rel=0.01)
    assert median["exponent"] == pytest.approx(0.22 / 0.47, abs=0.005)
    (hero,) = result.table[result.table["planned"]].itertuples()
    loss = true_loss(5e8, BUDGET / 3e9)
    assert hero.median == pytest.approx(loss - losses.min(), rel=0.02)
    assert hero.compute_factor == pytest.approx(brentq(lambda f: best_loss(BUDGET / f) - loss, 1, 100), rel=0.02)


def test_a_grid_of_rungs_decides_and_its_intervals_hold_the_truth(grid_fit):
    result = bf.allocate(grid_fit, total_flops=BUDGET)
    assert not result.rests_on_priors and "prior" not in repr(result)
    assert holds(result.best.loc["params"], SIZES[true_loss(SIZES, BUDGET / (6 * SIZES)).argmin()])
    assert holds(result.best.loc["exponent"], 0.22 / 0.47)
    assert holds(result.best.loc["loss"], best_loss(BUDGET))
    assert np.allclose(6 * result.draws["params"] * result.draws["total_tokens"], BUDGET)


def test_one_ratio_leaves_the_answer_to_the_priors(marin_fit):
    result = bf.allocate(marin_fit, total_flops=1e24)
    assert result.rests_on_priors and "about 790 tokens a parameter" in result.warnings[0]
    assert repr(result).startswith("The priors say")


def test_one_length_does_too():
    ladder = simulated_ladder(checkpoints=1).assign(tokens=2e10, total_tokens=2e10)
    result = bf.allocate(bf.fit(ladder.assign(loss=true_loss(ladder["params"], 2e10))), total_flops=BUDGET)
    assert result.rests_on_priors and "fixes its length" in result.warnings[0]


def test_a_ladders_own_flop_count_pays_for_the_split(grid):
    fit = bf.fit(grid.assign(total_flops=9 * grid["params"] * grid["total_tokens"]), model="chinchilla")
    result = bf.allocate(fit, total_flops=BUDGET)
    assert result.total_flops == pytest.approx(BUDGET)
    assert np.allclose(9 * result.table["params"] * result.table["total_tokens"], BUDGET)
    assert np.allclose(9 * result.draws["params"] * result.draws["total_tokens"], BUDGET)


def test_what_sees_compute_alone_is_refused_or_left_out(grid_fit, compute_law_fit, combination, compute_only_fit):
    with pytest.raises(bf.InputError, match="model compute sees compute alone"):
        bf.allocate(compute_law_fit, total_flops=BUDGET)
    with pytest.raises(bf.InputError, match="ladder has compute alone"):
        bf.allocate(compute_only_fit, total_flops=BUDGET)
    result = bf.allocate(combination, total_flops=BUDGET)
    assert "Left out of the combination" in result.assumptions[0]
    assert result.best.equals(bf.allocate(grid_fit, total_flops=BUDGET).best)


def test_of_several_heroes_the_largest_is_taken_and_named(grid_fit, grid):
    result = bf.allocate(grid_fit, grid.drop(columns="loss").head(3))
    assert list(result.hero.plans.index) == ["50M-100x"] and "the largest, 50M-100x" in result.assumptions[0]
