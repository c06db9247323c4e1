import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from tests.track.simulation import FAULTS, final, refusal, scaled, width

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
    events = pd.DataFrame({"step": [30_000], "event": ["longer context"], "kind": ["measurement"]})
    plain = bf.track(hero_a.fit, untimed[:20]).options
    declared = bf.track(hero_a.fit, untimed[:20], events=events).options
    differences = ["difference", "difference_lower_90", "difference_upper_90"]
    np.testing.assert_allclose(declared[differences], plain[differences], atol=0.006)
    assert width(declared.iloc[0]) > 1.5 * width(plain.iloc[0])


def test_a_rollback_undoes_a_shift_and_costs_its_tokens(hero_a, untimed):
    row = options(hero_a.fit, scaled(untimed[:26], 1.03, 20)).loc["roll back"]
    assert (row["from_step"], row["extra_tokens"]) == (20_000, 24e9)
    assert row["difference"] == pytest.approx(-0.03 * untimed["loss"].iloc[-1], rel=0.15)
    assert row["probability_better"] > 0.99


@pytest.mark.parametrize(
    ("log", "events", "step"),
    [("blow-up-gradual", "blow-up", 25_000), ("keeps-rising", "keeps-rising", 17_500)],
)
def test_a_rollback_undoes_the_event_that_did_the_harm(hero_a, log, events, step):
    table = options(hero_a.fit, FAULTS / f"{log}.csv", events=FAULTS / f"{events}-event.csv")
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
