import json

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from tests.decisions.conftest import codes, quick_fit, refusal
from tests.ladders import simulated_ladder, true_loss

HERO = {"params": "7B", "total_tokens": "4T"}
HERO_FLOPS = 6 * 7e9 * 4e12
SMALLER_HERO = {"params": "10B", "total_tokens": "200B"}


@pytest.fixture(scope="module")
def first():
    return bf.design(**HERO, budget="1%")


def trained(plan, seed=0, **law):
    """The plan with losses from the true law."""
    noise = 0.002 * np.random.default_rng(seed).standard_normal(len(plan))
    return plan.assign(loss=true_loss(plan["params"], plan["total_tokens"], **law) * np.exp(noise))


def width_percent(forecast):
    final = forecast.final.iloc[0]
    return 100 * (final["upper_90"] - final["lower_90"]) / final["median"]


def plan_of(sizes, ratios=(20,)):
    table = simulated_ladder(sizes, ratios, checkpoints=1)
    return table[["run", "params", "total_tokens"]]


def test_the_plan_is_within_the_budget_and_of_trusted_runs(first):
    table = first.table
    assert list(table) == ["run", "params", "total_tokens", "total_flops"]
    assert first.budget == pytest.approx(0.01 * HERO_FLOPS)
    assert 0.5 * first.budget < table["total_flops"].sum() <= first.budget
    assert np.allclose(table["total_flops"], 6 * table["params"] * table["total_tokens"])
    assert table["params"].min() >= 1e7
    assert table["total_flops"].max() <= 1000 * table["total_flops"].min()


def test_with_losses_it_is_a_ladder_that_tests_itself_and_is_as_wide_as_promised(first):
    # The promise is for a typical ladder, whose floor is half its lowest loss.
    forecast = bf.forecast(quick_fit(trained(first.table, floor=0.85)), **HERO)
    assert "held_out_hit" in codes(forecast.findings)
    assert first.width_percent == pytest.approx(width_percent(forecast), rel=0.25)


def test_it_beats_evenly_spaced_rungs_of_the_same_cost(first):
    costs = np.geomspace(1, 300, 5)
    even = plan_of(np.sqrt(costs / costs.sum() * first.total_flops / 120))
    designed, usual = (
        width_percent(bf.forecast(quick_fit(trained(plan)), **HERO)) for plan in (first.table, even)
    )
    assert designed < 0.9 * usual


def test_more_budget_narrows_the_interval(first):
    curve = first.by_budget.set_index("budget")
    assert curve.at[first.budget, "width_percent"] == first.width_percent
    assert (curve["total_flops"] <= curve.index).all()
    assert curve["width_percent"].is_monotonic_decreasing
    assert curve["width_percent"].iloc[-1] < 0.7 * curve["width_percent"].iloc[0]


def test_only_candidates_are_chosen_and_their_losses_are_not_read():
    runs = plan_of([3e6, 5e7, 1.5e8, 4.5e8, 1.35e9, 4e9], (20, 80))
    honest, absurd = (
        bf.design(**SMALLER_HERO, budget=4e20, candidates=runs.assign(loss=loss))
        for loss in (trained(runs)["loss"], np.arange(1.0, 13))
    )
    assert honest.table.equals(absurd.table)
    assert set(honest.table["run"]) <= set(runs["run"][2:10]) and honest.total_flops <= 4e20
    assert "too_small" in codes(honest.assumptions)


def test_a_large_run_that_leaves_nothing_for_a_self_test_is_passed_over():
    runs = plan_of([1e8, 2e8, 4e8, 8e8])
    budget = 1.05 * 120 * 8e8**2
    chosen = bf.design(**SMALLER_HERO, budget=budget, candidates=runs).table
    assert list(chosen["params"]) == [1e8, 2e8, 4e8]


def test_the_rungs_are_planned_like_the_hero():
    table = bf.design(
        params="3B", total_params="24B", total_tokens="60B", schedule="wsd", budget=0.02
    ).table
    assert (table["schedule"] == "wsd").all()
    assert np.allclose(table["total_params"], 8 * table["params"])


def test_a_hero_too_far_from_any_affordable_rung_is_warned_of(first):
    assert "beyond_backtests" in codes(bf.design(total_flops=1e27, budget="0.01%").warnings)
    assert "beyond_backtests" not in codes(first.warnings)


def test_additions_narrow_a_ladder_as_much_as_promised(grid):
    ladder = grid.drop(columns="tokens")
    fit = quick_fit(ladder)
    hero = {"params": "30B", "total_tokens": "600B"}
    more = bf.design(fit, **hero, budget="5%")
    assert more.width_percent_today == pytest.approx(width_percent(bf.forecast(fit, **hero)))
    larger = pd.concat([ladder, trained(more.table).drop(columns="total_flops")])
    after = width_percent(bf.forecast(quick_fit(larger), **hero))
    assert more.width_percent == pytest.approx(after, rel=0.15)
    assert after < 0.9 * more.width_percent_today


def test_next_rung_is_its_one_run_case(grid_fit):
    request = {"candidates": plan_of([4e9]), "params": "30B", "total_tokens": "600B"}
    more = bf.design(grid_fit, budget=1e22, **request)
    narrowing = bf.next_rung(grid_fit, **request).table["narrowing"].item()
    assert narrowing == pytest.approx(1 - more.width_percent / more.width_percent_today)


def test_nothing_is_added_where_nothing_would_help(grid_fit):
    runs = plan_of([5e7, 6e7])
    more = bf.design(grid_fit, **SMALLER_HERO, budget=1e20, candidates=runs)
    assert more.table.empty and more.width_percent == pytest.approx(more.width_percent_today)
    assert "trained_already" in codes(more.assumptions)
    assert more.plot() is not None


def test_a_ladder_of_compute_alone_gets_such_rungs(compute_only_fit):
    table = bf.design(compute_only_fit, total_flops=1e23, budget="3%").table
    assert table["params"].isna().all() and 1e21 < table["total_flops"].sum() <= 3e21


def test_the_command_writes_the_plan_a_figure_and_a_report(cli, tmp_path, first):
    words = ["--params", "7B", "--total-tokens", "4T", "--budget", "1%", "--out", tmp_path]
    status, out, _ = cli("design", *words, "--json")
    answer = json.loads(out)
    assert status == 0 and answer["width_percent"] == pytest.approx(first.width_percent)
    assert {path.name for path in tmp_path.iterdir()} == {"design.csv", "design.png", "design.html"}
    written = pd.read_csv(tmp_path / "design.csv")
    assert list(written["run"]) == [rung["run"] for rung in answer["rungs"]]
    assert len(bf.read_ladder(trained(written)).plans) == len(first.table)
    assert first.table["run"].iloc[-1] in first._repr_html_()


@pytest.mark.parametrize(
    ("keywords", "code"),
    [
        ({"budget": "1%"}, "no_hero"),
        ({"params": 7, "total_tokens": "4T", "budget": "1%"}, "hero_units_mismatch"),
        ({**HERO, "budget": "-1%"}, "bad_value"),
        ({**HERO, "budget": 1e12}, "no_candidates"),
        ({**HERO, "budget": "1%", "candidates": plan_of([1e8, 1.1e8, 1e9])}, "too_few_scales"),
        ({**HERO, "budget": 1e19, "candidates": plan_of([1e8, 3e8, 1e9])}, "over_budget"),
    ],
)
def test_what_cannot_be_designed_is_refused(keywords, code):
    assert refusal(bf.design, **keywords) == code


def test_a_fit_keeps_its_model(grid_fit):
    assert refusal(bf.design, grid_fit, **HERO, budget="1%", model="compute") == "needs_ladder"
