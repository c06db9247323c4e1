import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from tests.track.simulation import FAULTS, alarms, events, final, refusal, scaled, width

PACE = {"tokens_per_day": "4B", "start_date": "2026-03-01"}
OWN = "stable tokens=20B; decay tokens=20B lr=0"


def options(*arguments, **keywords):
    return bf.track(*arguments, **keywords).options.set_index("option")


def test_each_option_is_what_its_own_call_gives(hero_a, untimed):
    log = untimed[:20]
    tracking = bf.track(hero_a.fit, log, options={"mine": OWN}, **PACE)
    table = tracking.options.set_index("option")
    assert list(table.index) == ["continue", "cool down now", "roll back", "extend", "mine"]
    calls = {
        "continue": tracking,
        "cool down now": bf.track(
            hero_a.fit, log, replan_from=20_000, phases="decay tokens=8B lr=0"
        ),
        "extend": bf.track(hero_a.fit, log, replan_from=20_000, total_tokens="200B"),
        "mine": bf.track(hero_a.fit, log, replan_from=20_000, phases=OWN),
    }
    for name, call in calls.items():
        assert table["median"][name] == pytest.approx(
            final(call)["median"], abs=0.1 * width(final(call))
        )
    assert table["extra_tokens"].tolist() == pytest.approx([0, -72e9, 0, 40e9, -40e9])
    assert table["extra_days"].tolist() == pytest.approx([0, -18, 0, 10, -10])
    assert table["median"]["continue"] == final(tracking)["median"]
    assert table["difference"]["roll back"] == 0 and np.isnan(
        table["probability_better"]["roll back"]
    )

    extend = table.loc["extend"]
    assert extend["probability_better"] > 0.5 > table["probability_better"]["cool down now"]
    unpaired = np.hypot(width(extend), width(table.loc["continue"]))
    assert extend["difference_upper_90"] - extend["difference_lower_90"] < unpaired
    assert calls["mine"].options.set_index("option")["difference"]["new plan"] == pytest.approx(
        table["difference"]["mine"], abs=0.005
    )


def test_a_change_of_measurement_to_come_makes_no_option_better(hero_a, untimed):
    plain = bf.track(hero_a.fit, untimed[:20]).options
    declared = bf.track(hero_a.fit, untimed[:20], events=events((30_000, "measurement"))).options
    differences = ["difference", "difference_lower_90", "difference_upper_90"]
    np.testing.assert_allclose(declared[differences], plain[differences], atol=0.006)
    assert width(declared.iloc[0]) > 1.5 * width(plain.iloc[0])


def test_a_rollback_undoes_a_shift_and_costs_its_tokens(hero_a, untimed):
    row = options(hero_a.fit, scaled(untimed[:26], 1.03, 20)).loc["roll back"]
    assert (row["from_step"], row["extra_tokens"]) == (20_000, 24e9)
    assert row["difference"] == pytest.approx(-0.03 * untimed["loss"].iloc[-1], rel=0.15)
    assert row["probability_better"] > 0.99


@pytest.mark.parametrize(
    ("log", "event", "step"),
    [("blow-up-gradual", "blow-up", 25_000), ("keeps-rising", "keeps-rising", 17_500)],
)
def test_a_rollback_undoes_the_event_that_did_the_harm(hero_a, log, event, step):
    table = options(hero_a.fit, FAULTS / f"{log}.csv", events=FAULTS / f"{event}-event.csv")
    assert table["from_step"]["roll back"] == step
    assert table["median"]["roll back"] == pytest.approx(2.135, abs=0.02)
    assert table["median"]["continue"] > 2.3 and table["probability_better"]["roll back"] > 0.99


def test_after_nan_every_way_on_starts_before_it(hero_a, untimed):
    table = options(hero_a.fit, scaled(untimed[:22], np.nan, 20).fillna(np.inf))
    assert np.isnan(table["median"]["continue"])
    others = table.drop("continue")
    assert set(others["from_step"]) == {20_000} and set(others["probability_better"]) == {1}


def test_an_ended_run_has_no_options_and_a_bad_plan_is_refused(hero_a, untimed):
    assert options(hero_a.fit, untimed).empty
    assert (
        refusal(bf.track, hero_a.fit, untimed[:20], options={"a": "decay until=1B"}) == "bad_phases"
    )
    assert refusal(bf.track, hero_a.fit, untimed[:20], options={"extend": OWN}) == "bad_value"


def rising(untimed, every, start, rate):
    """Up to step 30,000, with a loss that gains `rate` every 1,000 steps from `start` on."""
    steps = np.arange(2000, 30_001, every)
    curve = np.interp(np.log(steps), np.log(untimed["step"]), np.log(untimed["loss"]))
    noise = 0.0005 * np.random.default_rng(0).standard_normal(len(steps))
    rise = rate * np.maximum(steps - start, 0) / 1000
    return pd.DataFrame({"step": steps, "loss": np.exp(curve + noise + rise)})


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize(("every", "rate"), [(1000, 0.02), (1000, 0.05), (100, 0.02), (100, 0.006)])
def test_a_rollback_undoes_the_whole_of_a_gradual_rise(hero_a, untimed, every, rate, is_declared):
    declared = events((18_050, "training")) if is_declared else None
    table = options(hero_a.fit, rising(untimed, every, 18_000, rate), events=declared)
    assert 17_000 <= table["from_step"]["roll back"] <= 18_400
    assert table["median"]["roll back"] == pytest.approx(untimed["loss"].iloc[-1], abs=0.025)
    assert table["probability_better"]["roll back"] > 0.99


def test_a_rollback_keeps_the_shift_that_was_acknowledged(hero_a, untimed):
    twice = scaled(scaled(untimed[:30], 1.03, 15), 1.03, 24)
    tracking = bf.track(hero_a.fit, twice, since=20_000)
    assert alarms(tracking) == [("shift", "acknowledged", 16_000), ("shift", "open", 25_000)]
    assert tracking.options.set_index("option")["from_step"]["roll back"] == 24_000


def test_nothing_to_undo_costs_nothing_beside_a_new_plan(hero_a, untimed):
    table = options(hero_a.fit, untimed[:20], replan_from=20_000, total_tokens="200B")
    same = ["tokens", "median", "difference", "extra_tokens"]
    assert table.loc["roll back", same].tolist() == table.loc["continue", same].tolist()
