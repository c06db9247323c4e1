"""The journal, alerts, following a log, and the monitor."""

import json
import logging
import pickle
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from tests.track.simulation import codes, events, final, refusal, scaled, width
from tests.track.webhook import SECRET

pytestmark = pytest.mark.usefixtures("no_report")


def entries(folder):
    return [json.loads(line) for line in (folder / "journal.jsonl").read_text().splitlines()]


@pytest.fixture
def eventful(healthy):
    """A blow-up at 40% that runs for three days, a rollback, and the rest of the run."""
    log = pd.concat([scaled(healthy[:18], 3, 15), healthy[15:]], ignore_index=True)
    return log.assign(timestamp=pd.date_range("2026-03-01 12:00", periods=43, tz="UTC"))


def test_a_run_replayed_day_by_day(hero_a, eventful, webhook, tmp_path):
    live, out = tmp_path / "live.csv", tmp_path / "out"
    journal, said, received = b"", [], []
    for number, moment in enumerate(eventful["timestamp"]):
        if (number < 12 or number > 21) and number % 6:  # the quiet weeks, every sixth day
            continue
        eventful[: number + 1].to_csv(live, index=False)
        webhook.code = {15: None, 16: 503, 17: 302, 18: None}.get(number, 200)
        tracking = bf.track(hero_a.fit, live, as_of=moment.date(), out=out, notify=webhook.url)
        assert (out / "journal.jsonl").read_bytes().startswith(journal)
        journal = (out / "journal.jsonl").read_bytes()
        assert ("alert_not_sent" in codes(tracking.warnings)) == (15 <= number <= 18)
        assert SECRET not in json.dumps(tracking.to_dict())
        said.append((tracking.status, final(tracking)["median"]))
        received.append(len(webhook.posts))

    assert webhook.statuses == ["alarm", "on track"] and received[:11] == [0] * 9 + [2, 2]
    assert [post["time"][:10] for post in webhook.posts] == ["2026-03-16", "2026-03-19"]
    assert webhook.posts[0]["alarms"][0]["step"] == 16_000 and webhook.posts[0]["text"]
    assert [(row["status"], row["final"][0]["median"]) for row in entries(out)] == said
    history = tracking.history.dropna(subset="said")
    assert history["median"].tolist() == [median for _, median in said]
    assert tracking.standing["ended"][0]


def test_each_change_is_posted_on_its_day_and_only_then(hero_a, eventful, webhook, tmp_path):
    received = []
    for day in (15, 16, 16, 17, 19, 20):
        bf.track(hero_a.fit, eventful, as_of=f"2026-03-{day}", out=tmp_path, notify=webhook.url)
        received.append(len(webhook.posts))
    assert received == [0, 1, 1, 1, 2, 2]
    assert [post["previous_status"] for post in webhook.posts] == ["on track", "alarm"]
    assert refusal(bf.track, hero_a.fit, eventful, as_of="2026-03-10", out=tmp_path) == (
        "journal_is_later"
    )


def test_names_stay_text_in_an_alert(hero_a, untimed, webhook, tmp_path, monkeypatch):
    monkeypatch.setenv("BAYES_FORECAST_NOTIFY", webhook.url)
    declared = events((10_000, "training")).assign(event="<!channel> & <http://a.b|c>")
    rising = scaled(untimed[:28], 1 + 0.008 * np.arange(1, 19), 10)
    assert codes(bf.track(hero_a.fit, untimed[:20]).warnings) == ["no_journal"]
    bf.track(hero_a.fit, rising, events=declared, out=tmp_path)
    (post,) = webhook.posts
    assert "&lt;!channel&gt; &amp; &lt;http" in post["text"] and post["mrkdwn"] is False


@pytest.mark.parametrize(
    ("keywords", "code"),
    [
        ({"notify": f"hooks.example/{SECRET}", "out": "out"}, "bad_value"),
        ({"notify": f"file:///{SECRET}", "out": "out"}, "bad_value"),
        ({"notify": f"http://127.0.0.1/{SECRET}"}, "conflicting_options"),
        ({"follow": True, "as_of": "2026-03-10"}, "conflicting_options"),
        ({"poll_seconds": 5}, "conflicting_options"),
        ({"follow": True, "poll_seconds": 0}, "bad_value"),
        ({"publish": "grafana:here"}, "bad_value"),
        ({"publish": "wandb:project"}, "bad_value"),
    ],
)
def test_what_cannot_work_is_refused_first(hero_a, untimed, keywords, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(bf.InputError) as caught:
        bf.track(hero_a.fit, untimed, **keywords)
    assert caught.value.code == code and SECRET not in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_the_journal_is_whole_after_a_kill(hero_a, untimed, tmp_path):
    bf.track(hero_a.fit, untimed[:20], out=tmp_path)
    path = tmp_path / "journal.jsonl"
    whole = path.read_bytes()
    path.write_bytes(whole + whole[:100])
    assert bf.track(hero_a.fit, untimed[:21], out=tmp_path).warnings == ()
    assert path.read_bytes().startswith(whole) and len(entries(tmp_path)) == 2
    path.write_bytes(b"[damaged\n" + path.read_bytes())
    assert codes(bf.track(hero_a.fit, untimed[:21], out=tmp_path).warnings) == ["damaged_journal"]


def test_a_later_call_does_not_rewrite_the_history(hero_a, untimed, tmp_path):
    shifted = scaled(untimed, 1.06, 20)
    before = bf.track(hero_a.fit, shifted[:21], out=tmp_path)
    after = bf.track(hero_a.fit, shifted[:28], out=tmp_path)
    assert final(after)["median"] > 1.04 * final(before)["median"]
    assert after.history[: len(before.history)].equals(before.history)
    assert after.history.set_index("step")["median"][21_000] == final(before)["median"]
    # Without a journal, the history is worked out again, and the shift counts once it is noticed.
    again = bf.track(hero_a.fit, shifted[:28]).history.set_index("step")["median"]
    assert again[21_000] == pytest.approx(final(before)["median"], rel=0.005)


class Stopped(Exception):
    """In place of Ctrl-C."""


def between_polls(monkeypatch, *actions):
    """Do one of these in place of each wait, and stop when they run out."""
    waiting = list(actions)

    def sleep(seconds):
        if not waiting:
            raise Stopped
        waiting.pop(0)()

    monkeypatch.setattr("bayes_forecast.tracking.delivery.sleep", sleep)


def test_following_outlasts_an_outage_and_a_restart(
    hero_a, untimed, webhook, tmp_path, monkeypatch, caplog
):
    live, out, seen = tmp_path / "live.csv", tmp_path / "out", []
    keywords = {"out": out, "notify": webhook.url, "follow": lambda one: seen.append(one.status)}

    def write(log):
        return lambda: log.to_csv(live, index=False)

    def answer(code):
        return lambda: setattr(webhook, "code", code)

    assert refusal(bf.track, hero_a.fit, live, **keywords)
    write(untimed[:15])()
    blown_up = write(scaled(untimed[:18], 3, 15))
    between_polls(monkeypatch, live.unlink, answer(500), blown_up, answer(200), live.unlink)
    with pytest.raises(Stopped), caplog.at_level(logging.WARNING):
        bf.track(hero_a.fit, live, **keywords)
    assert (seen, webhook.statuses, len(caplog.records)) == (["on track", "alarm"], ["alarm"], 2)

    between_polls(monkeypatch, blown_up, write(untimed[:20]), write(untimed))
    assert bf.track(hero_a.fit, live, **keywords).standing["ended"][0]
    assert webhook.statuses == ["alarm", "on track"] and len(entries(out)) == 5


def test_a_half_rewritten_log_is_no_recovery(hero_a, untimed, tmp_path, monkeypatch):
    live, seen = tmp_path / "live.csv", []
    blown_up = scaled(untimed[:18], 3, 15)
    blown_up.to_csv(live, index=False)
    logs = [blown_up[:12], blown_up, blown_up[:14], blown_up[:14]]
    between_polls(monkeypatch, *(partial(log.to_csv, live, index=False) for log in logs))
    with pytest.raises(Stopped):
        bf.track(hero_a.fit, live, follow=lambda one: seen.append(one.standing["step"][0]))
    assert seen == [18_000, 14_000]


def test_a_source_that_stays_away_goes_stale(hero_a, untimed, webhook, tmp_path, monkeypatch):
    live, now = tmp_path / "live.csv", time.time()
    untimed[:15].assign(timestamp=now - 600 * np.arange(15)[::-1]).to_csv(live, index=False)

    def a_day_passes():
        monkeypatch.setattr(time, "time", lambda: now + 86_400)

    between_polls(monkeypatch, live.unlink, a_day_passes, a_day_passes)
    with pytest.raises(Stopped):
        bf.track(hero_a.fit, live, follow=True, notify=webhook.url)
    assert webhook.statuses == ["stale"]


def test_the_monitor_agrees_with_track_and_survives_a_restart(
    hero_a, hero_a_file, untimed, webhook, tmp_path
):
    fit = tmp_path / "fit.nc"
    fit.write_bytes(hero_a_file.read_bytes())
    monitor = bf.Monitor(fit, notify=webhook.url)
    assert monitor.update(step=0, loss=10.8).status == "too early to judge"
    for step, loss in untimed[:9].itertuples(index=False):
        monitor.update(step=step, loss=np.float64(loss), grad_norm=0.3)
    update = monitor.update(step=10_000, loss=float("nan"))
    assert (update.status, update["forecast/sick"]) == ("alarm", 1)

    monitor = bf.Monitor(fit, notify=webhook.url)
    assert monitor.status == "alarm"
    update = monitor.update(step=9000, loss=untimed["loss"][8])
    expected = bf.track(hero_a.fit, untimed[:9])
    assert update.status == monitor.status == "on track"
    assert update["forecast/final_median"] == pytest.approx(
        final(expected)["median"], abs=0.05 * width(final(expected))
    )
    assert all(type(value) is float and np.isfinite(value) for value in update.values())
    assert pickle.loads(pickle.dumps(update)).status == "on track"
    assert webhook.statuses == ["alarm", "on track"]
    from_outside = bf.track(hero_a.fit, tmp_path / "fit.monitor/evaluations.jsonl")
    pd.testing.assert_frame_equal(from_outside.final.iloc[:, :7], expected.final, rtol=1e-8)


def test_the_monitor_never_raises_into_the_loop(hero_a, untimed, tmp_path):
    monitor = bf.Monitor(hero_a.fit, out=tmp_path / "out")
    (tmp_path / "out").write_text("a file where the folder should be")
    for step, loss in ((1000, None), ("one", 2.0), (float("nan"), 2.0), (10**9, 2.0)):
        assert monitor.update(step=step, loss=loss).status == "unknown"
    assert monitor.update(step=10_000, loss=untimed["loss"][9]).status == "on track"
    assert refusal(bf.Monitor, hero_a.fit, events=tmp_path / "missing.csv")


def test_the_monitor_imports_no_sampler(hero_a_file, tmp_path):
    code = (
        "import sys, bayes_forecast as bf;"
        "print(bf.Monitor(sys.argv[1], out=sys.argv[2]).update(step=10_000, loss=2.355).status);"
        "print(*sys.modules)"
    )
    words = [sys.executable, "-c", code, hero_a_file, tmp_path]
    status, modules = subprocess.check_output(words, text=True).splitlines()
    assert status == "on track" and Path(tmp_path, "journal.jsonl").exists()
    assert not {"pymc", "pytensor", "arviz", "numba", "matplotlib"} & set(modules.split())


@pytest.mark.parametrize(("factor", "posts"), [(3, ["alarm"]), (1, ["alarm", "on track"])])
def test_a_cut_journal_neither_repeats_nor_loses_an_alert(
    hero_a, untimed, webhook, tmp_path, factor, posts
):
    for log in (untimed[:20], scaled(untimed[:22], 3, 20)):
        bf.track(hero_a.fit, log, out=tmp_path, notify=webhook.url)
    path = tmp_path / "journal.jsonl"
    path.write_bytes(path.read_bytes()[:-10])
    bf.track(hero_a.fit, scaled(untimed[:23], factor, 20), out=tmp_path, notify=webhook.url)
    assert webhook.statuses == posts


def test_a_foreign_line_in_the_journal_is_no_alert(hero_a, untimed, webhook, tmp_path):
    bf.track(hero_a.fit, untimed[:20], out=tmp_path, notify=webhook.url)
    with (tmp_path / "journal.jsonl").open("a") as file:
        file.write('{"status": "stale"}\n{"time": 1, "status": "", "reached": 3, "history": 4}\n')
    tracking = bf.track(hero_a.fit, untimed[:21], out=tmp_path, notify=webhook.url)
    assert (codes(tracking.warnings), webhook.posts) == (["damaged_journal"], [])


def test_a_report_that_cannot_be_written_repeats_no_entry(hero_a, untimed, tmp_path, monkeypatch):
    live = tmp_path / "live.csv"
    untimed[:15].to_csv(live, index=False)

    def refuse(*arguments, **keywords):
        raise bf.InputError("No room.", "unwritable_output")

    def grow():
        monkeypatch.setattr(bf.Tracking, "_save", refuse)
        untimed[:16].to_csv(live, index=False)

    between_polls(monkeypatch, grow, grow, grow)
    with pytest.raises(Stopped):
        bf.track(hero_a.fit, live, follow=True, out=tmp_path / "out")
    assert len(entries(tmp_path / "out")) == 2


def test_the_monitor_judges_the_loss_whatever_comes_with_it(hero_a, untimed, tmp_path):
    declared = tmp_path / "events.csv"
    events((5000, "note")).to_csv(declared, index=False)
    monitor = bf.Monitor(hero_a.fit, events=declared)
    declared.unlink()
    extras = [{"phase": "stable"}, {"tokens": 0}, {"grad_norm": np.ones(3)}, {}]
    for (step, loss), extra in zip(untimed[9:13].to_numpy(), extras, strict=True):
        assert monitor.update(step=step, loss=np.array([loss]), **extra).status == "on track"
    assert monitor.update(step=14_000, loss=np.nan, phase="stable").status == "alarm"
    assert (len(monitor.tracking.evaluations), len(monitor.tracking.events)) == (5, 1)


def test_the_monitor_alerts_once_while_its_folder_is_away(
    hero_a, untimed, webhook, tmp_path, caplog
):
    out, away = tmp_path / "out", tmp_path / "away"
    monitor = bf.Monitor(hero_a.fit, out=out, notify=webhook.url)
    monitor.update(step=10_000, loss=untimed["loss"][9])
    out.rename(away)
    out.write_text("a file where the folder should be")
    for step, code, told in ((11_000, 500, []), (12_000, 200, ["alarm"]), (13_000, 200, ["alarm"])):
        webhook.code = code
        monitor.update(step=step, loss=np.nan)
        assert webhook.statuses == told
    assert caplog.text and str(tmp_path) not in caplog.text
    out.unlink()
    away.rename(out)
    monitor.update(step=14_000, loss=np.nan)
    monitor.update(step=11_000, loss=untimed["loss"][10])
    assert webhook.statuses == ["alarm", "on track"]
