from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.decisions.next_rung import rung_outcomes
from tests.decisions.conftest import codes, quick_fit
from tests.decisions.refits import against_refits
from tests.ladders import simulated_ladder

HERO = {"params": "30B", "total_tokens": "600B"}
CANDIDATES = pd.DataFrame({"run": ["again", "next", "far"], "params": [4.5e8, 3e9, 7e9]})


@pytest.fixture(autouse=True)
def fewer_outcomes(monkeypatch):
    monkeypatch.setattr("bayes_forecast.decisions.next_rung.OUTCOMES", 10)


def test_the_predicted_narrowing_is_what_refitting_gives():
    found = against_refits(
        simulated_ladder(checkpoints=1, noise=0.003),
        4,
        120,
        errors=4,
        candidates=CANDIDATES[1:],
        **HERO,
    )
    assert found["agrees"].all() and (found["refitted"] > 0.2).all()


def test_a_new_rung_beyond_the_ladder_measures_what_a_forecast_says(marin_fit):
    outlook = bf.forecast(marin_fit, params="3B", total_tokens="2.4T", every_tokens="1.2T")
    (part,) = marin_fit.predict(outlook.hero, 4000)
    part = replace(part, points=part.points[1:])
    outcomes, expected = (
        np.exp(rung_outcomes(part, np.random.default_rng(0))),
        outlook.draws["loss"].values[:, 1],
    )
    assert outcomes.mean() == pytest.approx(
        expected.mean(), abs=5 * expected.std() * np.sqrt(2 / 4000)
    )
    assert outcomes.std() == pytest.approx(expected.std(), rel=0.1)


def test_candidates_stay_within_the_budget_and_are_ranked_per_flop(compute_only_fit):
    result = bf.next_rung(compute_only_fit, total_flops=1e23, budget="2e21")
    table = result.table
    assert table["total_flops"].max() == pytest.approx(2e21) and table["params"].isna().all()
    assert table["narrowing_per_flop"].is_monotonic_decreasing
    by_cost = table.sort_values("total_flops")
    assert (
        by_cost["narrowing"].is_monotonic_increasing and by_cost["width_90"].is_monotonic_decreasing
    )
    assert f"{table['narrowing'][table['narrowing'] >= 0.01].iloc[0]:.0%}" in repr(result)


def test_a_hero_of_another_ratio_calls_for_a_rung_of_that_ratio():
    fit = quick_fit(simulated_ladder(checkpoints=1))
    table = bf.next_rung(fit, params="2B", total_tokens="4T", budget=fit.ladder.flops.min()).table
    assert (table["total_tokens"] / table["params"]).iloc[0] == pytest.approx(2000)


def test_own_candidates_over_the_budget_are_left_out_by_name(grid_fit):
    result = bf.next_rung(
        grid_fit, candidates=CANDIDATES, budget=2e21, params="10B", total_tokens="200B"
    )
    narrowing = result.table.set_index("run")["narrowing"]
    assert (
        set(narrowing.index) == {"again", "next"}
        and abs(narrowing["again"]) < 0.03 < narrowing["next"]
    )
    assert "over_budget" in codes(result.assumptions)


def test_a_combination_gains_from_a_larger_rung_and_not_from_a_repeated_one(combination):
    result = bf.next_rung(combination, candidates=CANDIDATES[:2], params="10B", total_tokens="200B")
    narrowing = result.table.set_index("run")["narrowing"]
    # With the weights kept, an outcome that suits one variant strains the other, so a repeat widens it a little.
    assert narrowing["again"] < 0.01 and narrowing["next"] > 0.1
    assert "weights_kept" in codes(result.assumptions)


def test_a_useless_candidate_is_not_recommended(grid_fit):
    result = bf.next_rung(grid_fit, candidates=CANDIDATES[:1], **HERO)
    assert result.table["narrowing"].item() < 0.01 and "450M" not in repr(result)


def test_a_rung_that_repeats_data_is_worth_more_to_a_hero_that_does(grid):
    candidates = pd.DataFrame({"run": ["fresh", "repeated"], "unique_tokens": [1e12, 2e9]})
    candidates = candidates.assign(params=1.35e9, total_tokens=4e10)
    table = bf.next_rung(
        quick_fit(grid), candidates=candidates, params="3B", total_tokens="90B", epochs=20
    ).table
    narrowing = table.set_index("run")["narrowing"]
    assert 0.3 < narrowing["repeated"] < 0.9 and abs(narrowing["fresh"]) < 0.1


def test_a_larger_rung_helps_a_hero_whose_repeats_no_rung_shows(grid):
    fit, hero = quick_fit(grid), {"params": "30B", "total_tokens": "600B"}
    fresh, repeated = (
        bf.next_rung(fit, candidates=CANDIDATES[2:], **hero, **data).table["narrowing"].item()
        for data in ({}, {"unique_tokens": "400B"})
    )
    assert fresh > 0.2 and repeated == pytest.approx(fresh, abs=0.1)
