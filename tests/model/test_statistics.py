"""Properties of the default model, on fits that really sample."""

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.planning import only_run_ends
from tests.calibration import coverage, is_uniform, simulated_ranks
from tests.ladders import MARIN, SIZES, simulated_ladder, true_loss

HERO = {"params": 1.5e10, "total_tokens": 3e11}


def final(ladder, hero=HERO, **options):
    return bf.forecast(bf.fit(ladder, **options), **hero).final.iloc[0]


def width(row):
    return np.log(row["upper_90"] / row["lower_90"])


@pytest.mark.parametrize(("alpha", "beta"), [(0.3, 0.24), (0.17, 0.21)])
def test_exponents_of_a_simulated_ladder_are_recovered(alpha, beta):
    ladder = simulated_ladder(sizes=(2e7, *SIZES, 4e9), ratios=(5, 30, 200), alpha=alpha, beta=beta)
    fit = bf.fit(ladder)
    for name, truth in (("alpha", alpha), ("beta", beta)):
        low, high = fit.posterior[name].quantile([0.025, 0.975]).values
        assert low < truth < high
        assert high / low < 1.7  # the prior's is 2.2
    end = bf.forecast(fit, **HERO).final.iloc[0]
    assert end["lower_90"] < true_loss(1.5e10, 3e11, alpha, beta) < end["upper_90"]


def test_logging_ten_times_as_often_does_not_narrow_the_forecast():
    dense = simulated_ladder(checkpoints=200)
    sparse = dense[9::10]  # the same runs, so that only the logging differs
    assert width(final(dense)) == pytest.approx(width(final(sparse)), rel=0.1)


def test_order_names_and_unit_change_nothing_but_the_scale():
    ladder = simulated_ladder()
    changed = ladder.sample(frac=1, random_state=1)
    changed = changed.assign(run=changed["run"].str[::-1], loss=changed["loss"] * 1000)
    before, after = final(ladder), final(changed)
    for name in ("lower_90", "median", "upper_90"):
        assert after[name] / 1000 == pytest.approx(before[name], rel=0.003)


def test_the_interval_widens_with_distance_and_narrows_with_a_larger_rung():
    fit = bf.fit(simulated_ladder())
    widths = [
        width(bf.forecast(fit, params=size, total_tokens=20 * size).final.iloc[0])
        for size in (3e9, 1.5e10, 1e11)
    ]
    assert widths[0] * 1.2 < widths[1] < widths[2] / 1.2
    assert width(final(simulated_ladder(sizes=(*SIZES, 5e9)))) < 0.8 * widths[1]


def test_two_rungs_give_a_wider_forecast_and_say_why():
    result = bf.forecast(bf.fit(simulated_ladder(sizes=SIZES[:2])), **HERO)
    assert width(result.final.iloc[0]) > 1.3 * width(final(simulated_ladder()))
    assert "few_scales" in [note.code for note in result.warnings]


def test_marin_with_its_own_floor_ends_where_marin_said():
    fit = bf.fit(MARIN / "ladder.csv", floor=1.5)
    end = fit.main.points(only_run_ends(bf.forecast(fit, MARIN / "hero.csv").hero))
    # The median lies within 0.02. Exact probabilities show that with less noise than draws do.
    predictive = fit.main.predict(end, 4000)
    assert predictive.probability_below(np.log(2.039 - 0.02)).mean() < 0.5
    assert predictive.probability_below(np.log(2.039 + 0.02)).mean() > 0.5


def test_marin_by_size_and_tokens_agrees_with_its_plan(marin_fit, marin_forecast):
    by_flags = bf.forecast(marin_fit, params="23B", total_tokens="18T")
    assert by_flags.final["median"][0] == pytest.approx(marin_forecast.final["median"][0], abs=0.01)
    assert by_flags.hero.flops.iloc[0] == pytest.approx(marin_forecast.hero.flops.iloc[0], rel=0.03)


def test_a_heros_outcome_never_reaches_its_forecast(marin_fit, marin_forecast):
    plan = pd.read_csv(MARIN / "hero.csv").assign(loss=9.0)
    result = bf.forecast(marin_fit, plan)
    pd.testing.assert_frame_equal(result.table, marin_forecast.table)
    assert result.hero.checkpoints["loss"].isna().all()


LADDERS = {
    "final losses": lambda table: table.groupby("run").tail(1).drop(columns="tokens"),
    "compute only": lambda table: (
        table.groupby("run")
        .tail(1)
        .eval("total_flops = 6 * params * total_tokens")[["run", "total_flops", "loss"]]
    ),
    "crashed": lambda table: table[
        (table["params"] < 1e9) | (table["tokens"] < 0.4 * table["total_tokens"])
    ],
    "repeated seeds": lambda table: pd.concat(
        [table, simulated_ladder(seed=1).assign(run=lambda t: t["run"] + "b")]
    ),
    "uneven grids": lambda table: table.sample(frac=0.6, random_state=0),
    "unknown schedules": lambda table: table.assign(
        schedule=np.where(table["params"] < 1e8, "other", "constant")
    ),
    "bits": lambda table: table.assign(loss=table["loss"] / np.log(2)),
}


@pytest.mark.parametrize("kind", LADDERS)
def test_every_kind_of_ladder_gives_an_interval_that_holds(kind):
    result = bf.forecast(bf.fit(LADDERS[kind](simulated_ladder())), **HERO)
    truth = true_loss(1.5e10, 3e11) / (np.log(2) if kind == "bits" else 1)
    end = result.final.iloc[0]
    assert end["lower_90"] < truth < end["upper_90"]
    assert width(end) < 0.15
    assert result.to_dict()["sampler_ok"]


def test_a_curve_from_final_losses_is_wide_and_flagged():
    fit = bf.fit(LADDERS["final losses"](simulated_ladder()))
    result = bf.forecast(fit, **HERO, every_tokens="30B")
    assert "no_curves" in [note.code for note in result.warnings]
    assert width(result.table.iloc[0]) > 2 * width(result.table.iloc[-1])


@pytest.fixture(scope="module")
def ranks():
    return simulated_ranks(30)


def test_the_sampler_is_calibrated_on_ladders_from_the_prior(ranks):
    frozen, _ = ranks
    assert all(is_uniform(frozen[name], 0.999) for name in frozen)
    assert 85 <= coverage(frozen).mean() <= 95
    assert not is_uniform(frozen["alpha"] / 2, 0.999)


def test_the_product_as_it_runs_is_calibrated_on_them_too(ranks):
    _, as_it_runs = ranks
    assert len(as_it_runs) >= 28
    assert all(is_uniform(as_it_runs[name], 0.999) for name in as_it_runs)


@pytest.mark.parametrize(
    ("law", "sizes", "hero"),
    [
        ({"floor": 30.0}, np.geomspace(1e7, 1e9, 12), 7e9),
        ({"alpha": 0.6, "beta": 0.6}, np.geomspace(1e7, 1e9, 12), 7e9),
    ],
    ids=["a really high floor", "a steep fall"],
)
def test_a_ladder_overrules_the_priors(law, sizes, hero):
    ladder = simulated_ladder(sizes, checkpoints=1, noise=0.0003, **law)
    end = final(ladder, {"params": hero, "total_tokens": 20 * hero})
    assert end["lower_90"] < true_loss(hero, 20 * hero, **law) < end["upper_90"]
