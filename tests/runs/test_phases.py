import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.readers.plans import settle_plans
from bayes_forecast.runs.columns import checked_setting
from bayes_forecast.runs.hero import plan_hero, with_plan_of
from bayes_forecast.runs.phases import (
    cut,
    mix_changes,
    parse_phases,
    phases_of,
    phases_text,
    rate_of,
    with_phases,
)
from bayes_forecast.runs.runset import RunSet
from tests.ladders import simulated_ladder

LADDER = bf.read_ladder(simulated_ladder())
NAMED = {
    "total_tokens": 1e12,
    "warmup_tokens": 1e10,
    "final_lr_fraction": 0.1,
    "decay_fraction": 0.3,
}
CUT_COSINE = (
    "warmup until=8B; decay until=3T lr=0.1 shape=cosine horizon=6T; decay tokens=1T mix=maths"
)


def hero(base=None, ladder=LADDER, **changes):
    return plan_hero(ladder, base, changes)[0]


def code_of(function, *args, **keywords):
    with pytest.raises(bf.InputError) as caught:
        function(*args, **keywords)
    return caught.value.code


@pytest.mark.parametrize("schedule", ["cosine", "linear", "wsd", "constant"])
def test_a_named_schedule_written_as_phases_is_the_same_rate(schedule):
    plan = NAMED | {"schedule": schedule}
    phased = rate_of(with_phases(plan, phases_of(plan)))
    np.testing.assert_allclose(phased.decay, rate_of(plan).decay, atol=1e-9)
    np.testing.assert_allclose(phased.applied, rate_of(plan).applied, atol=1e-9)
    assert phased.memory == rate_of(plan).memory == 0.004


def test_the_lag_is_a_thousand_steps_however_the_rate_is_given():
    size = {"params": "7B", "total_tokens": "1T", "batch_tokens": "5M"}
    tokens = np.linspace(2e10, 1e12, 50)
    logged = pd.DataFrame({"run": "hero", "tokens": tokens, "lr": np.minimum(1e12 - tokens, 2e10)})
    rates = [
        hero(**size, schedule="wsd", decay_fraction=0.02, final_lr_fraction=0).rate("hero"),
        hero(**size, phases="warmup until=1%; stable until=98%; decay").rate("hero"),
        hero(RunSet.from_table(logged), **size).rate("hero"),
    ]
    for rate in rates:
        assert rate.memory == 0.005
        # After a linear fall over T, an average with memory m is at m / T (1 - exp(-T / m)).
        assert rate.lagged(np.ones(1), rate.memory) == pytest.approx(0.245, abs=0.015)
        assert rate.drop(np.array([0.9, 1])) == pytest.approx([0, 0.67], abs=0.02)


def test_a_rate_above_the_peak_is_no_more_training_and_far_above_it_is_refused():
    phases = "warmup until=1%; decay until=500B lr=0.5; rewarm tokens=200B lr={}; decay until=1T"
    at_peak, above = (hero(params="7B", phases=phases.format(lr)).rate("hero") for lr in (1, 1.4))
    np.testing.assert_array_equal(above.applied, at_peak.applied)
    assert above.decay.max() == pytest.approx(1.4)
    assert code_of(hero, params="7B", phases=phases.format(3)) == "rate_above_peak"


def test_a_logged_rate_becomes_straight_pieces():
    logged = rate_of(NAMED | {"schedule": "cosine"})
    plan = NAMED | {"schedule": "constant"}
    np.testing.assert_allclose(
        rate_of(with_phases(plan, phases_of(plan, logged))).applied, logged.applied, atol=2e-3
    )


def test_a_cut_cosine_is_annealed_from_where_it_stood():
    run = hero(params="7B", phases=CUT_COSINE)
    assert run.plans.at["hero", "total_tokens"] == 4e12
    np.testing.assert_allclose(
        run.rate("hero").at(np.array([0.75, 0.875, 1])), [0.55, 0.275, 0], atol=2e-3
    )


def test_the_rate_can_jump_and_rise_again():
    rate = rate_of(
        {
            "phases": "stable until=1T; stable tokens=1T lr=0.2; "
            "rewarm tokens=1T lr=0.8; extension until=4T"
        }
    )
    np.testing.assert_allclose(rate.at(np.array([0.2, 0.3, 0.625, 0.9])), [1, 0.2, 0.5, 0.8])


def test_ends_in_steps_percent_and_tables_mean_the_same():
    text = parse_phases(
        "warmup until=10B; stable until=800B; "
        "decay until=1T lr=0.1 shape=sqrt mix='more code; maths'"
    )
    tables = [
        {"kind": "warm-up", "steps": 10_000},
        {"kind": "stable", "until": "80%"},
        {"kind": "cooldown", "lr": 0.1, "shape": "sqrt", "mix": "more code; maths"},
    ]
    assert parse_phases(tables, batch_tokens=1e6, total_tokens=1e12) == text
    assert parse_phases(phases_text(text)) == text


def test_cutting_leaves_the_past_as_it_was():
    plan = NAMED | {"schedule": "cosine"}
    past = cut(phases_of(plan), 6e11)
    changed = rate_of(with_phases(plan, past + parse_phases("extension until=2T", after=past)))
    tokens = np.array([1e11, 4e11, 6e11, 1.5e12])
    np.testing.assert_allclose(
        changed.at(tokens / 2e12), rate_of(plan).at(np.minimum(tokens, 6e11) / 1e12), atol=1e-5
    )


@pytest.mark.parametrize(
    "phases",
    [
        "hold until=1T",
        "stable; decay until=1T",
        "stable until=1T; decay until=1T",
        "stable until=1T tokens=1T",
        "stable until=1T decay until=2T",
        "stable until=1T lr=3e-4",
        "stable until=1T shape=cosine",
        "decay until=1T lr=-1",
        "decay until=1T shape=exponential",
        "decay until=2T horizon=1T",
        "decay steps=1000",
        "decay until=1T mix_effect=-1%..0%",
        "decay until=1T mix=a mix_effect=-0.01..0",
        "decay until=1T mix='a",
        ";",
        [1, 2],
    ],
)
def test_phases_that_cannot_be_meant_are_refused(phases):
    assert code_of(hero, params="7B", phases=phases) == "bad_phases"


def test_phases_must_agree_with_the_rest_of_the_plan():
    assert code_of(hero, params="7B", total_tokens="5T", phases=CUT_COSINE) == "bad_phases"
    assert code_of(hero, params="7B", schedule="wsd", phases=CUT_COSINE) == "conflicting_options"
    assert (
        code_of(hero, hero(params="7B", phases=CUT_COSINE), final_lr_fraction=0.1)
        == "conflicting_options"
    )


def test_what_ifs_stretch_or_replace_the_phases():
    first = hero(params="7B", phases=CUT_COSINE)
    longer = hero(first, total_tokens="8T")
    np.testing.assert_allclose(longer.rate("hero").decay, first.rate("hero").decay, atol=1e-9)
    assert mix_changes(longer.plans.iloc[0])[0].start == 6e12
    assert hero(first, schedule="constant").rate("hero").decay.min() == 1
    assert hero(first, phases="stable until=90%; decay").plans.at["hero", "total_tokens"] == 4e12
    assert (
        hero(first, phases="stable until=1T; decay until=2T").plans.at["hero", "total_tokens"]
        == 2e12
    )


def test_a_plan_of_phases_alone_is_for_the_earlier_hero():
    table = pd.DataFrame({"run": ["anneal"], "phases": CUT_COSINE})
    run = hero(
        with_plan_of(
            RunSet.from_table(table), hero(params="7B", total_tokens="6T", schedule="cosine")
        )
    )
    assert list(run.plans.loc["anneal", ["params", "total_tokens", "schedule"]]) == [7e9, 4e12, ""]


def test_a_silent_hero_follows_the_rungs_phases_and_mix():
    ladder = RunSet.from_table(
        simulated_ladder().assign(schedule="", phases="stable until=80%; decay mix=maths")
    )
    (change,) = mix_changes(hero(ladder=ladder, params="7B", total_tokens="1T").plans.iloc[0])
    assert (change.name, change.start) == ("maths", pytest.approx(8e11))
    ladder = RunSet.from_table(simulated_ladder().eval("phase_start_tokens = 0.7 * total_tokens"))
    assert hero(ladder=ladder, params="7B", total_tokens="1T").plans[
        "phase_start_tokens"
    ].item() == pytest.approx(7e11)


@pytest.mark.parametrize(
    "typed", ["-3%..1%", "-3..1%", "1% to -3%", ("-3%", "+1%"), "\u22123 % .. 1 %"]
)
def test_a_range_is_read_as_people_type_it(typed):
    assert checked_setting("mix_effect", typed) == "-3%..1%"


TRUNK = {
    "params": 1e8,
    "total_tokens": 1e10,
    "total_flops": 7e18,
    "schedule": "constant",
    "epochs": 2.0,
}
FORK = {"forked_from": "trunk", "fork_tokens": 4e9}


@pytest.mark.parametrize("own", [{"total_tokens": 5e9}, {"phases": "decay tokens=1B"}])
def test_a_fork_carries_on_from_the_run_that_it_left(own):
    plans = settle_plans("ladder", {"fork": FORK | own, "trunk": TRUNK})
    fork = plans["fork"]
    assert [fork[name] for name in ("params", "total_tokens", "total_flops", "unique_tokens")] == [
        1e8,
        5e9,
        3.5e18,
        5e9,
    ]
    np.testing.assert_allclose(
        rate_of(fork).at(np.array([0.5, 0.8, 0.9, 1])), [1, 1, 0.5, 0], atol=1e-9
    )
    assert settle_plans("ladder", plans) == plans


@pytest.mark.parametrize(
    "fork",
    [
        {"forked_from": "trunk", "total_tokens": 5e9},
        FORK | {"forked_from": "other", "total_tokens": 5e9},
        FORK | {"forked_from": "fork", "total_tokens": 5e9},
        FORK | {"total_tokens": 1e9},
        FORK | {"fork_tokens": 2e10, "total_tokens": 3e10},
        FORK,
    ],
)
def test_a_fork_that_cannot_be_placed_is_refused(fork):
    assert code_of(settle_plans, "ladder", {"fork": fork, "trunk": TRUNK}) == "bad_fork"


def test_a_rung_cannot_state_its_own_mix_effect():
    plan = TRUNK | {"phase_start_tokens": 8e9, "mix_effect": "-1%..0%"}
    assert code_of(settle_plans, "ladder", {"trunk": plan}) == "bad_plan"
