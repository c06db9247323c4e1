import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.fitting import laplace_fit
from tests.ladders import MARIN
from tests.track.simulation import alarms, codes, events, final, live_log, scaled, width


def test_runs_on_course_raise_nothing(planned):
    assert [alarms(bf.track(planned.fit, live_log(planned, seed))) for seed in range(5)] == [[]] * 5


@pytest.mark.parametrize("factor", [1.015, 0.985, 1.06])
def test_a_lasting_shift_is_reported_and_carried_to_the_end(planned, log, on_course, factor):
    tracking = bf.track(planned.fit, scaled(log, factor, 30))
    assert alarms(tracking) == [("shift", "open", log["step"][30])]
    assert tracking.alarms["size"][0] == pytest.approx((factor - 1) * log["loss"][30], abs=0.008)
    assert final(tracking)["median"] == pytest.approx(
        factor * final(on_course)["median"], rel=0.004
    )


@pytest.mark.parametrize("shape", [[1.02], [3.0], [0.3, 0.3], [1.08, 1.04, 1.02, 1.01], [1.03] * 6])
def test_a_spike_that_recovers_leaves_the_forecast_alone(planned, log, on_course, shape):
    tracking = bf.track(planned.fit, scaled(log, np.array(shape), 25, 25 + len(shape)))
    assert alarms(tracking) == [("spike", "recovered", log["step"][25])]
    assert final(tracking)["median"] == pytest.approx(final(on_course)["median"], rel=0.002)
    assert tracking.status == "on track"


def test_a_spike_in_the_first_usable_evaluation_is_not_taken_for_the_runs_level(
    planned, log, on_course
):
    first = log["step"].searchsorted(on_course.history["step"][0])
    tracking = bf.track(planned.fit, scaled(log, 1.1, first, first + 1))
    assert alarms(tracking) == [("spike", "recovered", log["step"][first])]
    assert final(tracking)["median"] == pytest.approx(final(on_course)["median"], rel=0.003)


def test_a_jump_at_the_latest_evaluation_is_open_and_left_out(planned, log, on_course):
    tracking = bf.track(planned.fit, scaled(log, 1.05, 39))
    assert alarms(tracking) == [("spike", "open", log["step"][39])]
    assert final(tracking)["median"] == pytest.approx(final(on_course)["median"], rel=0.003)
    assert codes(tracking.warnings) == ["unsettled_jump"]


def test_a_drift(planned, log):
    tracking = bf.track(planned.fit, scaled(log, 1 + 0.002 * np.arange(1, 16), 25))
    ((kind, status, step),) = alarms(tracking)
    assert (kind, status) == ("drift", "open") and log["step"][22] <= step <= log["step"][28]
    assert tracking.alarms["size"][0] == pytest.approx(0.03 * log["loss"][39], rel=0.3)


def test_a_shift_that_is_undone_much_later_is_no_longer_open(planned):
    tracking = bf.track(
        planned.fit, scaled(live_log(planned, noise=0.001, autocorrelated=0)[:55], 1.03, 20, 45)
    )
    assert list(tracking.alarms["status"]) == ["recovered", "recovered"]


def test_a_logged_nan_is_an_alarm_and_never_a_blank(planned, log, tmp_path):
    text = scaled(scaled(log, np.nan, 10, 11), np.nan, 38).to_csv(index=False, na_rep="NaN")
    (tmp_path / "live.csv").write_text(text)
    tracking = bf.track(planned.fit, tmp_path / "live.csv")
    assert alarms(tracking) == [
        ("nan", "recovered", log["step"][10]),
        ("nan", "open", log["step"][38]),
    ]
    assert len(tracking.table) == len(planned.table)


def test_a_divergence_is_one_alarm(planned, log, on_course):
    tracking = bf.track(planned.fit, scaled(log, np.geomspace(1.05, 4, 6), 34))
    assert alarms(tracking) == [("divergence", "open", log["step"][34])]
    assert tracking.standing["standing"][0] == "behind" and codes(tracking.warnings) == [
        "run_failed"
    ]
    assert final(tracking)["median"] == pytest.approx(final(on_course)["median"], rel=0.005)


def test_alarms_before_since_are_not_open(planned, log):
    shifted, step = scaled(log, 1.02, 30), log["step"][30]
    assert bf.track(planned.fit, shifted, since=step).status == "alarm"
    assert alarms(bf.track(planned.fit, shifted, since=step + 1)) == [
        ("shift", "acknowledged", step)
    ]


def test_a_watched_metric_raises_alarms_without_entering_the_forecast(planned, log, on_course):
    steps = np.arange(100, log["step"].iloc[-1], 100)
    train = 2.0 + 50 / np.sqrt(steps) + 0.01 * np.random.default_rng(0).standard_normal(len(steps))
    train[1000:1004] += 0.5
    train[-1] = np.inf
    table = log.merge(
        log[:0].reindex(range(len(steps)))[[]].assign(step=steps, train_loss=train), how="outer"
    )
    tracking = bf.track(planned.fit, table, watch="train_loss")
    assert alarms(tracking) == [("spike", "recovered", steps[1000]), ("nan", "open", steps[-1])]
    assert set(tracking.alarms["metric"]) == {"train_loss"}
    assert tracking.table.equals(on_course.table)


@pytest.mark.parametrize("factor", [0.98, 1.3])
def test_a_measurement_event_is_sized_and_kept_out_of_the_standing(planned, log, on_course, factor):
    tracking = bf.track(
        planned.fit, scaled(log, factor, 30), events=events((log["step"][30], "measurement"))
    )
    event = tracking.events.iloc[0]
    assert (
        tracking.alarms.empty
        and event["lower_90"] - 0.002 < (factor - 1) * log["loss"][30] < event["upper_90"] + 0.002
    )
    # The standing is known only as well as the event's own interval says.
    unsure = width(event) / factor / log["loss"][30] / 2
    assert unsure < 0.005
    estimated = 1 + event["median"] / log["loss"][30]
    expected = on_course.standing["loss"][0] * factor / estimated
    assert tracking.standing["loss"][0] == pytest.approx(expected, rel=0.001)
    assert final(tracking, "final_without_offsets")["median"] == pytest.approx(
        final(on_course)["median"], rel=2 * unsure
    )
    assert final(tracking)["median"] == pytest.approx(
        factor * final(on_course)["median"], rel=0.004
    )


def test_a_training_event_counts_in_the_standing_and_a_note_explains_nothing(
    planned, log, on_course
):
    shifted, step = scaled(log, 0.98, 30), log["step"][30] - 10
    tracking = bf.track(planned.fit, shifted, events=events((step, "training")))
    assert tracking.alarms.empty and tracking.final.equals(tracking.final_without_offsets)
    assert (
        tracking.standing["loss"][0] == shifted["loss"].iloc[-1]
        and tracking.events["onset_evaluations"][0] == 1
    )
    assert bf.track(planned.fit, shifted, events=events((step, "note"))).status == "alarm"


def test_events_with_no_evaluation_between_them_share_one_size(planned, log):
    step = log["step"][30]
    declared = events((step - 20, "training"), (step - 10, "measurement"))
    found = bf.track(planned.fit, scaled(log, 0.98, 30), events=declared).events
    assert list(found["together_with"]) == list(declared["event"][::-1])
    assert (
        found["median"][0]
        == found["median"][1]
        == pytest.approx(-0.02 * log["loss"][30], abs=0.008)
    )


def test_an_event_to_come_widens_only_what_follows_it(planned, log, on_course):
    tracking = bf.track(planned.fit, log, events=events((planned.table["step"][50], "training")))
    ratio = width(tracking.table) / width(on_course.table)
    assert tracking.events["status"][0] == "to come"
    assert ratio[40:50].max() < 1.1 and ratio[50:].min() > 1.3


def test_marins_change_of_context_is_a_shift_unless_declared(marin_forecast, as_logged):
    seen = as_logged[as_logged["step"] < 257_553 + 5 * 3000]
    assert ("shift", "open", 257_999) in alarms(bf.track(marin_forecast.fit, seen))
    declared = bf.track(marin_forecast.fit, seen, events=MARIN / "events.csv")
    assert declared.open_alarms.empty
    assert -0.04 < declared.events.set_index("step")["median"][257_553] < -0.015
    assert bf.track(marin_forecast.fit, as_logged[as_logged["step"] <= 200_000]).open_alarms.empty


@pytest.mark.parametrize(
    ("factor", "count", "keywords", "standing"),
    [(3, 3, {}, "behind"), (np.inf, 1, {}, "failed"), (np.inf, 2, {"since": 10**6}, "failed")],
)
def test_a_failed_run_has_one_status(planned, log, factor, count, keywords, standing):
    tracking = bf.track(planned.fit, scaled(log, factor, 40 - count), **keywords)
    assert tracking.standing["standing"][0] == standing
    assert tracking.status == (standing if keywords else "alarm")
    shown = [
        repr(tracking),
        tracking._repr_html_(),
        *(text.get_text() for text in bf.plot(tracking).texts),
    ]
    assert not any("on track" in text for text in shown)


def test_an_open_alarm_is_not_shown_beside_another_verdict(planned, log):
    tracking = bf.track(planned.fit, scaled(log, 0.99, 30))
    assert (tracking.status, tracking.standing["standing"][0]) == ("alarm", "on track")
    assert "on track" not in repr(tracking) + tracking._repr_html_()


@pytest.mark.parametrize(("missed", "status"), [(2, "on track"), (5, "alarm")])
def test_a_metric_that_stops_while_the_log_goes_on(planned, log, missed, status):
    stopped = log.assign(train_loss=log["loss"], loss=log["loss"][:-missed])
    tracking = bf.track(planned.fit, stopped, metric="loss")
    assert tracking.status == status
    if status == "alarm":
        assert alarms(tracking) == [("stale", "open", log["step"].iloc[-missed - 1])]
        assert tracking.alarms["noticed_step"][0] == log["step"].iloc[-1]
        assert tracking.standing["standing"][0] == "stale"


def test_a_watched_metric_that_stops(planned, log):
    tracking = bf.track(planned.fit, log.assign(train_loss=log["loss"][:20]), watch="train_loss")
    assert (
        alarms(tracking) == [("stale", "open", log["step"][19])]
        and tracking.alarms["metric"][0] == "train_loss"
    )


@pytest.mark.parametrize(("size", "onset"), [(0.02, 3), (-0.02, 3), (0.02, 10), (-0.03, 6)])
@pytest.mark.parametrize("after", [0, 5])
def test_a_training_event_may_take_effect_gradually(planned, log, size, onset, after):
    seen = log[: 25 + onset + after]
    changed = scaled(seen, 1 + size * np.clip((np.arange(len(seen)) - 24) / onset, 0, 1), 0)
    tracking = bf.track(planned.fit, changed, events=events((log["step"][24], "training")))
    event, end = (
        tracking.events.iloc[0],
        (1 + size) * live_log(planned, noise=0, autocorrelated=0)["loss"].iloc[-1],
    )
    assert tracking.open_alarms.empty
    assert event["median"] == pytest.approx(size * log["loss"][24 + onset], rel=0.3)
    assert event["onset_evaluations"] == pytest.approx(onset, rel=0.35)
    assert final(tracking)["lower_90"] < end < final(tracking)["upper_90"]
    assert final(tracking)["median"] == pytest.approx(end, rel=0.01)
    assert not (after and "event_under_way" in codes(tracking.warnings))


def test_an_event_that_is_still_growing_widens_the_interval_on_its_side(planned, log, on_course):
    growing = scaled(log, [1.01, 1.02, 1.03], 37)
    tracking = bf.track(planned.fit, growing, events=events((log["step"][36], "training")))
    end = final(tracking)
    assert "event_under_way" in codes(tracking.warnings)
    assert end["upper_90"] - end["median"] > 1.5 * (end["median"] - end["lower_90"])


def test_a_ladder_without_curves_cannot_vouch_for_the_middle_of_a_run(marin_forecast, as_logged):
    ends = pd.read_csv(MARIN / "ladder.csv").query("tokens > 0.999 * total_tokens")
    fit = bf.forecast(
        laplace_fit(bf.load_model("default"), bf.read_ladder(ends)), MARIN / "hero.csv"
    ).fit
    assert "no_curves" in codes(bf.track(fit, as_logged[:40]).warnings)
    assert bf.track(marin_forecast.fit, as_logged[:40]).warnings == ()
