"""A sick run is never green. The logs in faults/ are simulated."""

import json
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from tests.track.simulation import FAULTS, alarms, codes, events, final, refusal, scaled

BLOW_UP = ["--events", FAULTS / "blow-up-event.csv"]
WATCHES = ["--metric", "loss", "--watch", "grad_norm", "--watch", "tokens_per_sec"]


@pytest.mark.parametrize(
    ("log", "flags", "status", "metric", "kind"),
    [
        ("dead", [], "stale", "loss", "stopped"),
        ("blow-up", BLOW_UP, "alarm", "loss", "divergence"),
        ("blow-up-gradual", BLOW_UP, "alarm", "loss", "divergence"),
        ("keeps-rising", ["--events", FAULTS / "keeps-rising-event.csv"], "alarm", "loss", "drift"),
        ("growing-drift", ["--since", 22_000], "alarm", "loss", "drift"),
        ("never-learns", [], "alarm", "loss", "implausible"),
        ("loss-an-eighth", [], "alarm", "loss", "implausible"),
        ("two-watches", WATCHES, "alarm", "grad_norm", "divergence"),
    ],
)
def test_each_fault_fails_the_call(cli, hero_a_file, log, flags, status, metric, kind):
    code, out, _ = cli(
        "track", hero_a_file, FAULTS / f"{log}.csv", *flags, "--fail-on-alarm", "--json"
    )
    said = json.loads(out)
    assert (code, said["status"]) == (3, status)
    opened = {(row["metric"], row["kind"]) for row in said["alarms"] if row["status"] == "open"}
    assert opened == {(metric, kind)}
    assert said["reliable"] == (kind != "implausible")
    if log.startswith("blow-up"):
        assert said["final"][0]["median"] == pytest.approx(2.135, abs=0.012)
        assert said["alarms"][0]["step"] == 26_000


def test_a_healthy_run_is_green_on_every_day(hero_a, healthy):
    for day in ("2026-03-12", "2026-03-25", "2026-04-09"):
        tracking = bf.track(hero_a.fit, healthy, as_of=day)
        assert (tracking.status, alarms(tracking)) == ("on track", [])


@pytest.mark.parametrize(
    ("keywords", "status"),
    [
        ({"as_of": "2026-03-22"}, "on track"),
        ({"as_of": "2026-03-24"}, "stale"),
        ({"as_of": "2026-03-24", "stale_after_hours": 200}, "on track"),
        ({"as_of": "2026-03-21", "stale_after_hours": 6}, "stale"),
        ({"since": 30_000}, "stale"),
    ],
)
def test_a_log_is_stale_after_three_of_its_gaps(hero_a, healthy, keywords, status):
    assert bf.track(hero_a.fit, healthy[:20], **keywords).status == status


@pytest.mark.parametrize("style", ["%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%d/%m/%y %H:%M", "%c"])
def test_dates_in_any_style_show_that_a_log_has_stopped(hero_a, healthy, style):
    log = healthy[:20].assign(timestamp=healthy["timestamp"].dt.strftime(style))
    assert bf.track(hero_a.fit, log, as_of="2026-03-22").status == "on track"
    assert bf.track(hero_a.fit, log, as_of="2026-03-24").status == "stale"


def test_dates_that_may_have_the_day_or_the_month_first_are_refused(hero_a, healthy):
    log = healthy[:10].assign(timestamp=healthy["timestamp"].dt.strftime("%m/%d/%Y %H:%M"))
    assert refusal(bf.track, hero_a.fit, log) == "ambiguous_dates"


def test_a_blank_last_timestamp_keeps_no_dead_job_alive(hero_a, healthy):
    log = healthy[:20].assign(timestamp=healthy["timestamp"][:19])
    assert bf.track(hero_a.fit, log, as_of="2026-03-21").status == "on track"
    assert bf.track(hero_a.fit, log, as_of="2026-03-30").status == "stale"


def test_an_ended_run_is_never_stale(hero_a, healthy):
    assert bf.track(hero_a.fit, healthy).status == "on track"


def test_another_series_keeps_a_log_alive(hero_a, healthy):
    log = healthy[:21].assign(train_loss=2.0, loss=healthy["loss"][:20])
    log.loc[20, "timestamp"] = pd.Timestamp.now("UTC")
    assert bf.track(hero_a.fit, log, metric="loss").status == "on track"


def test_a_log_in_local_time_is_not_stale(hero_a, untimed, monkeypatch):
    in_california = pd.Timestamp.now("UTC").tz_localize(None) - pd.Timedelta(hours=8)
    log = untimed[:20].assign(timestamp=pd.date_range(end=in_california, periods=20, freq="10min"))
    statuses = []
    for zone in ("UTC0", "PST8"):
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            statuses.append(bf.track(hero_a.fit, log).status)
        time.tzset()
    assert statuses == ["stale", "on track"]


def test_without_timestamps_the_journal_tells_the_time(hero_a, untimed, tmp_path, no_report):
    assert "no_timestamps" in codes(bf.track(hero_a.fit, untimed[:20]).assumptions)
    fast = {"start_date": "2026-01-01", "tokens_per_day": "100B", "out": tmp_path}
    statuses = [
        bf.track(hero_a.fit, untimed[:count], as_of=f"2026-03-{day:02}", **fast).status
        for day, count in ((1, 18), (2, 19), (3, 20), (5, 20), (7, 20), (8, 21))
    ]
    assert statuses == [*["on track"] * 4, "stale", "on track"]


def test_a_replay_knows_nothing_of_later_days(hero_a, healthy, untimed):
    then = bf.track(hero_a.fit, untimed[:15])
    rolled_back = pd.concat([scaled(healthy[:20], 3, 17), healthy[10:14]], ignore_index=True)
    rolled_back["timestamp"] = healthy["timestamp"]
    paced = {"start_date": "2026-02-28 12:00", "tokens_per_day": "4B"}
    for log, keywords in ((rolled_back, {}), (scaled(untimed, 3, 17), paced)):
        replayed = bf.track(hero_a.fit, log, as_of="2026-03-15", **keywords)
        assert (replayed.status, replayed.standing["step"][0]) == ("on track", 15_000)
        assert final(replayed)["median"] == pytest.approx(final(then)["median"])
    assert refusal(bf.track, hero_a.fit, untimed, as_of="2026-03-15") == "incomplete_dates"
    assert refusal(bf.track, hero_a.fit, healthy, as_of="last week") == "bad_value"


def test_the_saved_calendar_gives_the_dates(hero_a, untimed):
    fit = bf.forecast(hero_a.fit, tokens_per_day="4B", start_date="2026-03-01").fit
    assert final(bf.track(fit, untimed[:20]))["date"] == "2026-04-10 00:00"
    assert final(bf.track(fit, untimed[:20], tokens_per_day="8B"))["date"] == "2026-03-21 00:00"


def test_lines_that_could_not_be_read_are_an_alarm(hero_a, untimed, tmp_path):
    lines = [
        f"step {step} | loss {loss:.4f}" for step, loss in untimed[:20].itertuples(index=False)
    ]
    lines += [f"step 2{digit}ooo | loss 2.2" for digit in range(3)]
    (tmp_path / "hero.log").write_text("\n".join(lines) + "\n")
    tracking = bf.track(hero_a.fit, tmp_path / "hero.log", since=30_000)
    assert (tracking.status, tracking.reliable) == ("alarm", False)
    assert alarms(tracking) == [("unreadable", "open", 20_000)]


@pytest.mark.parametrize(
    ("kind", "factor", "is_explained"),
    [
        ("training", 1.05, True),
        ("training", 0.9, True),
        ("training", 1.2, False),
        ("training", 0.6, False),
        ("measurement", 1 / np.log(2), True),
        ("measurement", 3, False),
        ("measurement", 0.3, False),
    ],
)
@pytest.mark.parametrize("after", [1, 6])
def test_an_event_explains_only_a_plausible_size(
    hero_a, untimed, kind, factor, is_explained, after
):
    log = scaled(untimed[: 20 + after], factor, 20)
    tracking = bf.track(hero_a.fit, log, events=events((20_500, kind)))
    assert tracking.open_alarms.empty == is_explained


def test_a_second_event_does_not_excuse_a_blow_up(hero_a, untimed):
    declared = events((20_500, "training"), (23_500, "measurement"))
    tracking = bf.track(hero_a.fit, scaled(untimed[:28], 3, 20), events=declared)
    assert alarms(tracking) == [("divergence", "open", 21_000)]


def test_a_slow_rise_after_an_event_is_an_alarm_while_it_goes_on(hero_a, untimed):
    declared = events((10_000, "training"))
    for lasts, status in ((8, False), (30, True)):
        log = scaled(untimed[:28], 1 + 0.002 * np.minimum(np.arange(1, 19), lasts), 10)
        assert (bf.track(hero_a.fit, log, events=declared).status == "alarm") == status


def test_an_acknowledged_alarm_stays_closed_until_it_grows(hero_a, untimed):
    drifting = pd.read_csv(FAULTS / "growing-drift.csv")
    tracking = bf.track(hero_a.fit, drifting.query("step <= 23_000"), since=22_000)
    assert set(tracking.alarms["status"]) == {"acknowledged"}
    shifted = bf.track(hero_a.fit, scaled(untimed[:35], 1.03, 15), since=19_000)
    assert alarms(shifted) == [("shift", "acknowledged", 16_000)]
    for later, status in ((1.3, "acknowledged"), (2, "open")):
        diverged = scaled(scaled(untimed[:30], 1.3, 20), later / 1.3, 25)
        assert alarms(bf.track(hero_a.fit, diverged, since=24_000))[0][1] == status


@pytest.mark.parametrize(
    ("factor", "kinds"), [(1.15, []), (0.85, []), (1.44, ["implausible"]), (0.69, ["implausible"])]
)
def test_a_loss_on_another_scale_is_an_alarm(hero_a, untimed, factor, kinds):
    assert list(bf.track(hero_a.fit, scaled(untimed[:20], factor, 0)).alarms["kind"]) == kinds


@pytest.mark.parametrize(
    ("name", "factor", "count", "kinds"),
    [
        ("tokens_per_sec", 0.5, 4, ["slowdown"]),
        ("perf/mfu", 0.85, 4, ["slowdown"]),
        ("throughput/tflops", 0.5, 1, []),
        ("tokens_per_sec", 2, 4, []),
        ("grad_norm", 0.5, 4, []),
        ("grad_norm", 5, 1, []),
        ("grad_norm", 5, 4, ["divergence"]),
    ],
)
def test_throughput_is_watched_for_a_fall(hero_a, untimed, name, factor, count, kinds):
    values = 40 * np.exp(0.005 * np.random.default_rng(0).standard_normal(25))
    values[-count:] *= factor
    log = untimed[:25].assign(**{name: values}, train_loss=untimed["loss"])
    tracking = bf.track(hero_a.fit, log, metric="loss", watch=[name, "train_loss"])
    assert list(tracking.open_alarms["kind"]) == kinds
    assert codes(tracking.assumptions).count("watched") == 2


def test_the_standing_comes_from_the_stored_numbers_alone(hero_a):
    issued = hero_a.fit.issued
    moved = replace(hero_a.fit, issued=replace(issued, quantiles=0.9 * issued.quantiles))
    between = pd.DataFrame({"step": [10_500, 20_500], "loss": [2.35, 2.24]})
    standing = bf.track(moved, between).standing.iloc[0]
    around = 0.9 * hero_a.table.set_index("step")["median"]
    assert around[21_000] < standing["issued_median"] < around[20_000]
    assert standing["standing"] == "behind"


@pytest.mark.parametrize(("lasts", "status"), [(2, "behind"), (7, "alarm")])
def test_a_long_rise_is_an_alarm_however_few_the_evaluations(hero_a, untimed, lasts, status):
    rise = 1.06 ** (np.minimum(np.arange(1, 8), lasts) / lasts)
    log = scaled(untimed[1:30:2], rise, 8)
    assert bf.track(hero_a.fit, log, events=events((16_500, "training"))).status == status


@pytest.mark.parametrize(
    ("factor", "start", "kind"),
    [(3, 20, "divergence"), (1 / 8, 0, "implausible"), (2, 0, "implausible")],
)
def test_an_acknowledged_failure_is_still_sick(hero_a, untimed, factor, start, kind):
    tracking = bf.track(hero_a.fit, scaled(untimed[:26], factor, start), since=25_000)
    assert [alarm[:2] for alarm in alarms(tracking)] == [(kind, "acknowledged")]
    assert (tracking.status, tracking.reliable) == ("failed", kind == "divergence")


def test_a_time_to_come_keeps_no_dead_job_alive(hero_a, healthy, tmp_path, no_report):
    later = pd.Timestamp.now("UTC").floor("s") + pd.Timedelta(days=900)
    log = healthy[:20].copy()
    log.loc[10, "timestamp"] = later
    assert bf.track(hero_a.fit, log).status == "stale"
    bf.track(hero_a.fit, healthy[:20], as_of=later.date(), out=tmp_path)
    said = json.loads((tmp_path / "journal.jsonl").read_text())["time"]
    assert pd.Timestamp(said) <= pd.Timestamp.now("UTC")
