import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.prediction.run_plan import run_plans
from tests.track.simulation import BATCH, TOTAL, codes, final, live_log, refusal, scaled, width

CHANGES = [
    {"total_tokens": 15e12},
    {"total_tokens": 25e12},
    {"schedule": "cosine", "final_lr_fraction": 0.1},
    {"total_tokens": 15e12, "schedule": "wsd", "decay_fraction": 0.1},
    {"schedule": "constant"},
    {"phases": "rewarm tokens=100B lr=0.8; stable until=30T; decay tokens=3T lr=0 mix=maths"},
]


@pytest.fixture(scope="module")
def now(log):
    return log["step"].iloc[-1]


@pytest.fixture(scope="module")
def so_far(planned):
    """The issued plan as phases, cut at 12.5T tokens."""
    plan = planned.hero.plans.iloc[0]
    decay = f"decay until=12.5T lr={plan['final_lr_fraction']} horizon={TOTAL}"
    return f"warmup until={plan['warmup_tokens']}; {decay}"


@pytest.mark.parametrize("changes", CHANGES)
def test_what_was_trained_stands_and_the_rate_goes_on_from_there(planned, changes):
    scaling = planned.fit.main.model.data.scaling
    (issued,) = run_plans(planned.hero, scaling.sizing).values()
    plan = issued.changed_from(12e12, changes, BATCH)
    past = np.linspace(1e12, 11.98e12, 12)
    trained = ["log_size", "log_tokens", "log_area", "lr"]
    np.testing.assert_allclose(
        plan.points(scaling, past).table(trained),
        issued.points(scaling, past).table(trained),
        atol=0.01,
    )
    assert plan.total == changes.get("total_tokens", 33e12 if "phases" in changes else TOTAL)


def test_the_same_plan_changes_nothing_and_nearly_the_same_nearly_nothing(planned, log, on_course):
    for keywords in (
        {"replan_from": 200_000, "total_tokens": TOTAL, "schedule": "linear"},
        {"hero": planned.hero},
    ):
        same = bf.track(planned.fit, log, **keywords)
        assert same.table.equals(on_course.table) and "plan_unchanged" in codes(same.assumptions)
    near = bf.track(planned.fit, log, replan_from=200_000, total_tokens=0.995 * TOTAL)
    assert final(near)["median"] == pytest.approx(final(on_course)["median"], rel=0.001)
    assert width(final(near)) == pytest.approx(width(final(on_course)), rel=0.15)


def test_a_cut_run_ends_above_the_full_one_and_below_its_own_unannealed_loss(
    planned, log, on_course, now
):
    cut = bf.track(planned.fit, log, replan_from=now, total_tokens="15T")
    unannealed = np.interp(15e12, on_course.table["tokens"], on_course.table["median"])
    assert final(on_course)["median"] < final(cut)["median"] < unannealed
    assert cut.table["tokens"].iloc[-1] == 15e12 and cut.table["step"].iloc[-1] == round(
        15e12 / BATCH
    )
    np.testing.assert_allclose(
        cut.table["median"][3:40], on_course.table["median"][3:40], rtol=5e-4
    )
    assert cut.standing["percentile"][0] == on_course.standing["percentile"][0]


@pytest.mark.parametrize("change", ["phases", "flags"])
def test_the_uncertainty_about_a_change_grows_from_zero(planned, log, on_course, now, change):
    flags = {"total_tokens": (now + 10) * BATCH, "schedule": "constant"}
    end = final(
        bf.track(
            planned.fit,
            log,
            replan_from=now,
            **(flags if change == "flags" else {"phases": "stable steps=10"}),
        )
    )
    latest = on_course.table.iloc[39]
    assert end["median"] == pytest.approx(latest["median"], abs=0.1 * width(latest))
    assert width(end) == pytest.approx(width(latest), rel=0.15)


def test_the_rate_can_rise_again(planned, log, on_course):
    last = round(TOTAL / BATCH)
    cold = bf.track(planned.fit, log, replan_from=last, phases="extension until=36T")
    warm = bf.track(
        planned.fit,
        log,
        replan_from=last,
        phases="rewarm tokens=1T lr=0.6; decay until=36T lr=0.05",
    )
    gains = [final(on_course)["median"] - final(one)["median"] for one in (cold, warm)]
    assert gains[1] > max(2 * gains[0], 0.01)
    assert np.interp(19e12, warm.table["tokens"], warm.table["median"]) > final(on_course)["median"]
    assert width(final(warm)) > width(final(on_course))


def test_a_short_anneal_surely_gains_and_is_what_a_cooldown_now_would_give(
    planned, log, on_course, now
):
    annealed = bf.track(planned.fit, log, replan_from=now, phases=f"decay steps={now // 10} lr=0")
    cooled = on_course.table.iloc[39]
    assert final(annealed)["upper_90"] < log["loss"].iloc[-1]
    assert final(annealed)["lower_50"] < cooled["cooled_median"] < final(annealed)["upper_50"]


def test_a_plan_file_holds_any_number_of_changes(cli, marin_folder, planned, log, so_far, tmp_path):
    later = "stable until=14T; rewarm tokens=500B lr=0.6; decay until=20T lr=0"
    (tmp_path / "plan.toml").write_text(f'[hero]\nphases = "{so_far}; {later}"\n')
    pd.DataFrame({"phases": [f"{so_far}; {later}"]}).to_csv(tmp_path / "plan.csv", index=False)
    flags = bf.track(planned.fit, log, replan_from=12.5e12 / BATCH, phases=later)
    for keywords in (
        {"hero": tmp_path / "plan.toml"},
        {"hero": tmp_path / "plan.csv"},
        {"phases": f"{so_far}; {later}"},
    ):
        tracking = bf.track(planned.fit, log, **keywords)
        assert tracking.final["tokens"][0] == 20e12
        assert final(tracking)["median"] == pytest.approx(
            final(flags)["median"], abs=0.05 * width(final(flags))
        )
    log.to_csv(tmp_path / "live.csv", index=False)
    assert (
        cli("track", marin_folder, tmp_path / "live.csv", "--hero", tmp_path / "plan.toml")[0] == 0
    )


def test_only_what_was_issued_is_called_issued(planned, log, on_course):
    changed = bf.track(planned.fit, log, replan_from=log["step"][30], schedule="constant")
    row = changed.standing.iloc[0]
    assert (
        np.isnan(row["issued_median"])
        and row["expected_median"] > on_course.standing["issued_median"][0]
    )
    assert "issued median" not in repr(changed) and "issued median" in repr(on_course)


def test_a_planned_change_of_mix_raises_no_alarm_and_is_followed(planned):
    forecast = bf.forecast(planned.fit, phase_start_tokens=30.5 / 60 * TOTAL, mix_effect="-4%..0%")
    log = scaled(live_log(planned, noise=0.001, autocorrelated=0)[:40], 0.97, 30)
    tracking = bf.track(forecast.fit, log)
    assert tracking.open_alarms.empty and tracking.events.empty and len(tracking.history) > 35
    assert tracking.table["median"][40] == pytest.approx(log["loss"].iloc[-1], rel=0.005)


@pytest.mark.parametrize(
    ("keywords", "code"),
    [
        ({"total_tokens": "15T"}, "incomplete_change"),
        ({"replan_from": 1000}, "incomplete_change"),
        ({"replan_from": 380_000, "total_tokens": "15T"}, "change_outside_run"),
        ({"replan_from": 1000, "total_tokens": "5T"}, "past_the_end"),
        ({"replan_from": 1000, "decay_fraction": 0.3}, "conflicting_options"),
        ({"replan_from": 300_000, "phases": "decay until=5T"}, "bad_phases"),
        ({"hero": pd.DataFrame({"params": [7e9]})}, "another_run"),
        (
            {"hero": pd.DataFrame({"total_tokens": [2e13]}), "replan_from": 1000},
            "conflicting_options",
        ),
    ],
)
def test_an_impossible_change_is_refused(planned, log, keywords, code):
    assert refusal(bf.track, planned.fit, log, **keywords) == code
