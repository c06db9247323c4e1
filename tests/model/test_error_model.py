"""What the default's error model promises. The Laplace fit stands in for the sampler."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bayes_forecast as bf
from bayes_forecast.evaluation.hyperpriors import quick_forecast
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.inference.laplace import fit_laplace, laplace_forecast
from bayes_forecast.model import error_model
from bayes_forecast.model.error_terms import ErrorTerm
from bayes_forecast.model.features import points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.training_data import select_training_data
from bayes_forecast.planning import resolve_hero
from bayes_forecast.prediction import sample_heroes
from tests.ladders import SIZES, scattered_ladder, simulated_ladder, true_loss

HERO = {"params": 1.5e10, "total_tokens": 3e11}


def model_of(table, name="default"):
    return LadderModel(bf.load_model(name), select_training_data(bf.read_ladder(table)))


def ending(table, name="default"):
    """The hero's median log loss, and its spread."""
    model, hero = model_of(table, name), resolve_hero(bf.read_ladder(table), None, plan=HERO)[0]
    median, _, log_spread = quick_forecast(model, points_of(model.data.scaling, hero)[-1:])[:, 0]
    return median, np.exp(log_spread)


def outlier_excess(table):
    model = model_of(table)
    return pd.Series(model.errors.outlier_excess, model.data.points.run)


@pytest.fixture
def sweep():
    return simulated_ladder(ratios=(10, 20, 40), checkpoints=1)


def test_errors_are_sized_to_the_slope(sweep):
    # The 50% interval of a near hero: the tails for a departure from the ladder are the same at any
    # slope, and far away a flat ladder is as unusual as a steep one.
    tables = [sweep.assign(loss=sweep["loss"] ** power) for power in (0.2, 1, 2)]
    flat, usual, steep = (half_width(forecast_at(table, [4.5e9]), 0.75) for table in tables)
    assert 1.5 * flat < usual < steep / 1.2


def test_many_rungs_at_the_same_scales_hardly_narrow_the_forecast(sweep):
    crowded = simulated_ladder(
        np.geomspace(SIZES[0], SIZES[-1], 16), np.geomspace(10, 40, 8), checkpoints=1
    )
    assert ending(crowded)[1] > 0.7 * ending(sweep)[1]


def test_the_noise_of_a_large_sweep_does_not_move_its_forecast():
    misses = [ending(scattered_ladder(400, scatter=0.02, seed=seed))[0] for seed in range(6)]
    # One ladder's miss has a standard deviation of 1.5%. With the high-loss term fitting noise,
    # their mean would be 3%.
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
    assert list(outlier_excess(failed).loc[lambda values: values > 0].index) == ["1350M-20x"]
    assert ending(failed)[0] == pytest.approx(ending(sweep)[0], abs=0.005)
    assert ending(failed)[1] < 1.2 * ending(sweep)[1]
    assert abs(ending(failed, "textbook")[0] - ending(sweep, "textbook")[0]) > 0.02


def test_one_rung_that_is_too_good_discredits_no_other(sweep):
    assert not outlier_excess(
        sweep.assign(loss=sweep["loss"] * np.where(sweep.index == 0, 0.5, 1))
    ).any()


def test_a_run_is_not_behind_for_lacking_the_others_decay(sweep):
    decayed = [
        sweep.assign(run=sweep["run"] + n, schedule="linear", loss=sweep["loss"] * 0.9)
        for n in "ab"
    ]
    assert not outlier_excess(pd.concat([sweep, *decayed])).any()


@pytest.mark.parametrize("power", [1, 4])
def test_the_mean_is_near_the_median_from_the_first_step(power):
    table = simulated_ladder().assign(loss=lambda rows: rows["loss"] ** power)
    plan = pd.DataFrame({"run": "hero", **HERO, "tokens": np.geomspace(3e6, 3e11, 12)})
    forecast = bf.forecast(bf.fit(table), plan)
    _, draws = sample_heroes(forecast.fit, forecast.hero, 40_000)  # a skewed mean needs many
    np.testing.assert_allclose(draws.mean(axis=0), np.median(draws, axis=0), rtol=0.05)


def test_no_loss_falls_below_a_pinned_floor_and_the_probabilities_agree():
    ladder = bf.read_ladder(simulated_ladder(alpha=0.5, beta=0.5))
    variant = bf.load_model().with_priors({"surprise": 0.02}, floor=1.7)
    posterior = laplace_fit(variant, ladder, DEFAULT_SEED).main
    hero = resolve_hero(ladder, None, plan=HERO)[0]
    predictive = posterior.predict(posterior.points(hero)[-1:], 20_000)
    curve, measured = np.exp(predictive.sample(np.random.default_rng(DEFAULT_SEED)))
    assert (
        np.mean(predictive.mean - predictive.spread < np.log(1.7)) > 0.5
    )  # a Gaussian would cross it
    assert min(curve.min(), measured.min()) >= 1.7  # the far tail rounds to the floor itself
    assert not predictive.probability_below(np.log(1.699)).any()
    for loss in (1.701, 1.705, 1.75):
        assert predictive.probability_below(np.log(loss)).mean() == pytest.approx(
            np.mean(measured < loss), abs=0.02
        )


def forecast_at(table, sizes, variant="default"):
    """The Laplace forecast of runs of these sizes, at 20 tokens per parameter."""
    model = model_of(table, variant)
    sizes = np.asarray(sizes, dtype=float)
    plan = pd.DataFrame({"run": range(len(sizes)), "params": sizes, "total_tokens": 20 * sizes})
    hero = resolve_hero(bf.read_ladder(table), None, plan.assign(tokens=20 * sizes))[0]
    return laplace_forecast(model, fit_laplace(model), points_of(model.data.scaling, hero))


def half_width(forecast, level=0.95):
    return forecast.quantile(level) - forecast.median


def test_a_new_term_needs_only_its_place_in_the_list(sweep, monkeypatch):
    before = half_width(forecast_at(sweep, [1.5e10]))
    term = ErrorTerm(lambda pairs: 0.1**2 * pairs.same_run, "stated", on="heroes")
    monkeypatch.setattr(error_model, "CORRELATED", (*error_model.CORRELATED, term))
    assert before < 0.05
    assert half_width(forecast_at(sweep, [1.5e10])) == pytest.approx(0.17, abs=0.01)


def test_runs_of_one_size_miss_together(sweep):
    def miss_of_the_rest(variant):
        """How far two rungs of the largest size, 1% high, move the forecast of a middle size."""
        high = (sweep["params"] == SIZES[2]) & (sweep["total_tokens"] != 20 * SIZES[2])
        others = sweep[high | (sweep["params"] != SIZES[2])]
        moved = others.assign(loss=others["loss"] * np.where(high[others.index], 1.01, 1))
        sizes = [SIZES[2], 1.4 * SIZES[2]]
        shift = (
            forecast_at(moved, sizes, variant).median - forecast_at(others, sizes, variant).median
        )
        return shift[0] - shift[1]

    default = bf.load_model()
    without = default.model_copy(update={"errors": default.errors.model_copy(update={"size": 0})})
    assert miss_of_the_rest(default) > miss_of_the_rest(without) + 0.0005


def test_far_from_a_ladder_of_unusual_slope_the_error_grows_faster(sweep):
    def growth(power):
        table = sweep.assign(loss=sweep["loss"] ** power)
        near, far = half_width(forecast_at(table, [4e9, 4e10]))
        return far / near

    assert growth(0.25) > 1.3 * growth(1)


def test_the_forecast_has_heavier_tails_than_a_normal(sweep):
    forecast = forecast_at(sweep, [4e9])
    assert half_width(forecast, 0.995) > 2 * (2.576 / 1.645) * half_width(forecast)


def test_heroes_end_below_the_law_unless_the_floor_is_given(sweep):
    def drift(**settings):
        model = model_of(sweep, bf.load_model().with_priors(**settings))
        hero = resolve_hero(bf.read_ladder(sweep), None, plan=HERO)[0]
        end = points_of(model.data.scaling, hero)[-1:]
        draws = model.prior.values(np.zeros((1, len(model.prior.centre))))
        return (model.hero_law(draws, end) - model.log_law(draws, end)).item()

    distance = np.log(HERO["params"] * HERO["total_tokens"] / (40 * SIZES[-1] ** 2))
    assert drift() == pytest.approx(-bf.load_model().errors.floor_drift * distance)
    assert drift(floor=1.5) == drift(floor=(1.4, 1.6)) == 0


def test_the_laplace_forecast_follows_a_pymc_prior_on_the_surprise(sweep):
    as_range = bf.load_model().with_priors({"surprise": (0.01, 0.04)})
    sigma = np.log(4) / 3.29
    as_distribution = bf.load_model().with_priors(
        {"surprise": pm.LogNormal.dist(np.log(0.02), sigma)}
    )
    widths = [
        half_width(forecast_at(sweep, [1.5e10], each)) for each in (as_range, as_distribution)
    ]
    assert widths[0] == pytest.approx(widths[1], rel=0.02)
