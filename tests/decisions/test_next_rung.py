import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.decisions.expected_width import ExpectedLadder
from tests.decisions.conftest import codes, quick_fit
from tests.decisions.refits import against_refits
from tests.ladders import simulated_ladder

HERO = {"params": "30B", "total_tokens": "600B"}
CANDIDATES = pd.DataFrame({"run": ["again", "next", "far"], "params": [4.5e8, 3e9, 7e9]})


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


def test_no_candidate_is_expected_to_widen_the_interval(marin_forecast):
    advice = bf.next_rung(marin_forecast.fit, budget=3e22)
    assert advice.table["narrowing"].min() >= 0 and advice.table["narrowing"].max() > 0.1
    assert (advice.candidates.plans.eval("total_params / params").round() == 23).all()
    expected = ExpectedLadder.from_fit(marin_forecast.fit, advice.candidates, advice.hero)
    widest = max(expected.width([run]) for run in range(len(advice.table)))
    assert widest < 1.005 * expected.width([])


def test_a_pymc_prior_on_the_surprise_gives_what_the_same_range_gives(grid):
    import pymc as pm

    priors = [(0.0005, 0.008), pm.LogNormal.dist(np.log(0.002), np.log(4) / 1.645)]
    as_range, as_distribution = (
        bf.next_rung(quick_fit(grid, priors={"surprise": prior}), candidates=CANDIDATES, **HERO)
        .table.set_index("run")["narrowing"]
        .sort_index()
        for prior in priors
    )
    assert np.allclose(as_distribution, as_range, atol=0.02) and as_range["far"] > 0.1


def test_candidates_stay_within_the_budget_and_are_ranked_per_flop(compute_only_fit):
    result = bf.next_rung(compute_only_fit, total_flops=1e23, budget="2e21")
    table = result.table
    assert table["total_flops"].max() == pytest.approx(2e21) and table["params"].isna().all()
    assert table["narrowing_per_flop"].is_monotonic_decreasing
    by_cost = table.sort_values("total_flops")
    assert by_cost["narrowing"][:2].max() < 0.02  # these lie within the ladder
    assert by_cost["narrowing"][1:].is_monotonic_increasing
    assert by_cost["width_90"][1:].is_monotonic_decreasing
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
    assert narrowing["again"] < 0.01 and narrowing["next"] > 0.1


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
