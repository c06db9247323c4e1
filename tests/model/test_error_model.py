"""What the default's error model promises. The Laplace fit stands in for the sampler."""

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.evaluation.hyperpriors import quick_forecast
from bayes_forecast.fitting import DEFAULT_SEED, laplace_fit
from bayes_forecast.model.features import points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.training_data import select_training_data
from bayes_forecast.planning import resolve_hero
from tests.ladders import SIZES, scattered_ladder, simulated_ladder, true_loss

HERO = {"params": 1.5e10, "total_tokens": 3e11}


def model_of(table, name="default"):
    return LadderModel(bf.load_model(name), select_training_data(bf.read_ladder(table)))


def ending(table, name="default"):
    """The hero's median log loss, and its spread."""
    model, hero = model_of(table, name), resolve_hero(bf.read_ladder(table), None, plan=HERO)[0]
    median, log_spread = quick_forecast(model, points_of(model.data.scaling, hero)[-1:])[:, 0]
    return median, np.exp(log_spread)


def setbacks(table):
    model = model_of(table)
    return pd.Series(model.errors.outlier_excess, model.data.points.run)


@pytest.fixture
def sweep():
    return simulated_ladder(ratios=(10, 20, 40), checkpoints=1)


def test_errors_are_sized_to_the_slope(sweep):
    flat, usual, steep = (
        ending(sweep.assign(loss=sweep["loss"] ** power))[1] for power in (0.2, 1, 2)
    )
    assert 1.5 * flat < usual < steep / 1.2


def test_many_rungs_at_the_same_scales_hardly_narrow_the_forecast(sweep):
    crowded = simulated_ladder(
        np.geomspace(SIZES[0], SIZES[-1], 16), np.geomspace(10, 40, 8), checkpoints=1
    )
    assert ending(crowded)[1] > 0.7 * ending(sweep)[1]


def test_the_noise_of_a_large_sweep_does_not_move_its_forecast():
    misses = [ending(scattered_ladder(400, scatter=0.02, seed=seed))[0] for seed in range(6)]
    # One ladder's miss has a standard deviation of 1.5%; with the high-loss term fitting noise, their mean would be 3%.
    assert np.mean(misses) == pytest.approx(np.log(true_loss(*HERO.values())), abs=0.02)


def test_the_forecast_follows_the_largest_rungs_and_not_the_smallest(sweep):
    def moved_by(size):
        return (
            ending(sweep.assign(loss=sweep["loss"] * np.where(sweep["params"] == size, 1.01, 1)))[0]
            - before
        )

    before = ending(sweep)[0]
    assert moved_by(SIZES[-1]) > max(0.008, 3 * abs(moved_by(SIZES[0])))


def test_a_failed_rung_counts_for_little(sweep):
    failed = sweep.assign(loss=sweep["loss"] * np.where(sweep["run"] == "1350M-20x", 1.3, 1))
    assert list(setbacks(failed).loc[lambda values: values > 0].index) == ["1350M-20x"]
    assert ending(failed)[0] == pytest.approx(ending(sweep)[0], abs=0.005)
    assert ending(failed)[1] < 1.2 * ending(sweep)[1]
    assert ending(failed, "classic")[1] > 2 * ending(sweep, "classic")[1]


def test_one_rung_that_is_too_good_discredits_no_other(sweep):
    assert not setbacks(sweep.assign(loss=sweep["loss"] * np.where(sweep.index == 0, 0.5, 1))).any()


def test_a_run_is_not_behind_for_lacking_the_others_decay(sweep):
    decayed = [
        sweep.assign(run=sweep["run"] + n, schedule="linear", loss=sweep["loss"] * 0.9)
        for n in "ab"
    ]
    assert not setbacks(pd.concat([sweep, *decayed])).any()


@pytest.mark.parametrize("power", [1, 4])
def test_the_mean_is_near_the_median_from_the_first_step(power):
    table = simulated_ladder().assign(loss=lambda rows: rows["loss"] ** power)
    plan = pd.DataFrame({"run": "hero", **HERO, "tokens": np.geomspace(3e6, 3e11, 12)})
    draws = bf.forecast(bf.fit(table), plan).draws["loss"].values
    np.testing.assert_allclose(draws.mean(axis=0), np.median(draws, axis=0), rtol=0.05)


def test_no_loss_falls_below_a_pinned_floor_and_the_probabilities_agree():
    ladder = bf.read_ladder(simulated_ladder(alpha=0.5, beta=0.5))
    variant = bf.load_model().with_priors({"surprise": 0.02}, floor=1.7)
    member = laplace_fit(variant, ladder, DEFAULT_SEED).main
    hero = resolve_hero(ladder, None, plan={"params": 1e13, "total_tokens": 1e15})[0]
    predictive = member.predict(member.points(hero)[-1:], 20_000)
    curve, measured = np.exp(predictive.sample(np.random.default_rng(DEFAULT_SEED)))
    assert (
        np.mean(predictive.mean - predictive.spread < np.log(1.7)) > 0.5
    )  # a Gaussian would cross it
    assert min(curve.min(), measured.min()) > 1.7
    assert not predictive.probability_below(np.log(1.699)).any()
    for loss in (1.701, 1.705, 1.75):
        assert predictive.probability_below(np.log(loss)).mean() == pytest.approx(
            np.mean(measured < loss), abs=0.02
        )
