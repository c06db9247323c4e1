import numpy as np
import pytest
from scipy.optimize import brentq

import bayes_forecast as bf
from bayes_forecast.decisions.curves import first_below, lowest
from bayes_forecast.decisions.scaled_run import ScaledRun
from bayes_forecast.runs.hero import plan_hero
from tests.decisions.conftest import codes, quick_fit, refusal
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


def test_an_exact_law_gives_its_own_optimum_range_and_prices(exact_fit):
    result = bf.allocate(exact_fit, params=5e8, total_flops=BUDGET, within=0.02)
    losses, median = true_loss(SIZES, BUDGET / (6 * SIZES)), result.best["median"]
    near = SIZES[losses < losses.min() + 0.02]
    assert median["params"] == pytest.approx(SIZES[losses.argmin()], rel=0.01)
    assert [median["smallest_params"], median["largest_params"]] == pytest.approx(
        [near[0], near[-1]], rel=0.01
    )
    assert median["exponent"] == pytest.approx(0.22 / 0.47, abs=0.005)
    (hero,) = result.table[result.table["planned"]].itertuples()
    loss = true_loss(5e8, BUDGET / 3e9)
    assert hero.median == pytest.approx(loss - losses.min(), rel=0.02)
    assert hero.compute_factor == pytest.approx(
        brentq(lambda f: best_loss(BUDGET / f) - loss, 1, 100), rel=0.02
    )


def test_a_grid_of_rungs_decides_and_its_intervals_hold_the_truth(grid_fit):
    result = bf.allocate(grid_fit, total_flops=BUDGET)
    assert not result.rests_on_priors and not result.warnings
    assert holds(result.best.loc["params"], SIZES[true_loss(SIZES, BUDGET / (6 * SIZES)).argmin()])
    assert holds(result.best.loc["exponent"], 0.22 / 0.47)
    assert holds(result.best.loc["loss"], best_loss(BUDGET))
    assert np.allclose(6 * result.draws["params"] * result.draws["total_tokens"], BUDGET)


def test_one_ratio_leaves_the_answer_to_the_priors(marin_fit):
    result = bf.allocate(marin_fit, total_flops=1e24)
    assert result.rests_on_priors and result.warnings[0].code == "one_ratio"
    assert result.warnings[0] in repr(result)


def test_one_length_does_too():
    ladder = simulated_ladder(checkpoints=1).assign(tokens=2e10, total_tokens=2e10)
    result = bf.allocate(
        quick_fit(ladder.assign(loss=true_loss(ladder["params"], 2e10))), total_flops=BUDGET
    )
    assert result.rests_on_priors and result.warnings[0].code == "one_line"


def test_a_ladders_own_flop_count_pays_for_the_split(grid):
    fit = quick_fit(
        grid.assign(total_flops=9 * grid["params"] * grid["total_tokens"]), model="chinchilla"
    )
    result = bf.allocate(fit, total_flops=BUDGET)
    assert result.total_flops == pytest.approx(BUDGET)
    assert np.allclose(9 * result.table["params"] * result.table["total_tokens"], BUDGET)
    assert np.allclose(9 * result.draws["params"] * result.draws["total_tokens"], BUDGET)


def test_what_sees_compute_alone_is_refused_or_left_out(
    grid_fit, compute_law_fit, combination, compute_only_fit
):
    assert (
        refusal(bf.allocate, compute_law_fit, total_flops=BUDGET, unique_tokens="1B")
        == "unsuitable_model"
    )
    assert refusal(bf.allocate, compute_only_fit, total_flops=BUDGET) == "compute_only"
    result = bf.allocate(combination, total_flops=BUDGET)
    assert "variant_dropped" in codes(result.assumptions)
    assert result.best.equals(bf.allocate(grid_fit, total_flops=BUDGET).best)


def test_of_several_heroes_the_largest_is_taken_and_named(grid_fit, grid):
    result = bf.allocate(grid_fit, grid.drop(columns="loss").head(3))
    assert list(result.hero.plans.index) == ["50M-100x"] and "largest_hero" in codes(
        result.assumptions
    )
    assert {note.about for note in result.assumptions} <= {None, "50M-100x"}


def test_serving_is_paid_from_the_budget(exact_fit):
    served = 2e11
    result = bf.allocate(exact_fit, total_flops=BUDGET, served_tokens=served)
    sizes = SIZES[2 * served * SIZES < BUDGET]
    losses = true_loss(sizes, (BUDGET - 2 * served * sizes) / (6 * sizes))
    assert result.best.at["params", "median"] == pytest.approx(sizes[losses.argmin()], rel=0.01)
    assert result.best.at["loss", "median"] == pytest.approx(losses.min(), rel=1e-3)
    assert np.allclose(
        result.table.eval(f"6 * params * total_tokens + {2 * served} * params"), BUDGET
    )
    assert not result.table[
        "planned"
    ].any()  # serving the ladder's split would cost more than the budget
    own = bf.allocate(exact_fit, params=1e9, total_tokens=2e10, served_tokens=served)
    assert own.total_flops == pytest.approx(6 * 1e9 * 2e10 + 2 * 1e9 * served)
    assert own.table["total_tokens"][own.table["planned"]].item() == pytest.approx(2e10)


def test_a_cap_on_data_costs_loss_only_where_it_binds(exact_fit):
    free, ample, capped = (
        bf.allocate(exact_fit, total_flops=BUDGET, unique_tokens=cap) for cap in (None, 1e15, 4e9)
    )
    assert ample.best.at["params", "median"] == pytest.approx(
        free.best.at["params", "median"], rel=1e-3
    )
    assert capped.best.at["loss", "median"] > 1.005 * free.best.at["loss", "upper_90"]
    assert capped.best.at["loss", "lower_90"] > 0.999 * free.best.at["loss", "lower_90"]
    assert np.allclose(capped.draws["epochs"], capped.draws["total_tokens"] / 4e9)
    assert "data_capped" in codes(capped.assumptions) and "repeats_from_prior" in codes(
        capped.warnings
    )
    short = bf.allocate(
        exact_fit, params=5e10, total_flops=BUDGET, unique_tokens=4e9
    )  # this hero repeats nothing
    assert "repeats_from_prior" in codes(short.warnings)


@pytest.mark.parametrize(
    "plan",
    [
        {"unique_tokens": 5e9},
        {"epochs": 4},
        {"total_params": 3.2e10},
        {"phases": "warmup until=1%; stable until=80%; decay lr=0 mix=maths mix_effect=-4%..-3%"},
        {"phase_start_tokens": 3e10, "mix_effect": "-4%..-3%"},
    ],
)
def test_a_scaled_run_is_forecast_as_its_plan_would_be(grid, plan):
    fit = quick_fit(grid)
    posterior = fit.main
    hero, _ = plan_hero(fit.ladder, None, {"params": 2e9, "total_tokens": 4e10, **plan})
    scaled_run = ScaledRun(fit.ladder, hero, "params")
    scaled = scaled_run.ends(posterior.model.data.scaling, *scaled_run.scaled(np.array([1.0, 4.0])))
    changes = {"params": 4e9, "total_tokens": 8e10} | (
        {"unique_tokens": 1e10} if "epochs" in plan else {}
    )
    planned = [
        posterior.points(run)[-1:] for run in (hero, plan_hero(fit.ladder, hero, changes)[0])
    ]
    means = [posterior.predict(points, 50).mean for points in (scaled, *planned)]
    assert np.allclose(means[0], np.hstack(means[1:]), atol=1e-6)
    assert not np.allclose(means[0], posterior.predict(scaled.without_terms(), 50).mean, atol=1e-3)


def test_the_best_loss_is_the_forecast_of_the_advised_run(marin_fit):
    best = bf.allocate(marin_fit, total_flops=1e24).best
    advised = {"params": best.at["params", "median"], "total_flops": 1e24}
    final = bf.forecast(marin_fit, **advised).final.iloc[0]
    width = final["upper_90"] - final["lower_90"]
    assert best.at["loss", "median"] == pytest.approx(final["median"], abs=0.05 * width)
