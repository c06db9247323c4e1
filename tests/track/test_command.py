import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.files import sha256
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.notes import problems
from bayes_forecast.report.blocks import Table
from bayes_forecast.report.charts import Dots
from bayes_forecast.report.outputs import report_of
from tests.ladders import MARIN
from tests.track.simulation import BATCH, TOTAL, codes, events, refusal, scaled
from tests.track.webhook import SECRET

HALFWAY = ("2026-02-19", "2026-02-20")  # midnight between them, and a step is rounded


@pytest.fixture
def live(as_logged, tmp_path):
    """Up to just after the undeclared change of context."""
    as_logged[as_logged["step"] < 270_000].to_csv(tmp_path / "live.csv", index=False)
    return tmp_path / "live.csv"


def test_cron_gets_a_status_and_the_files_are_replaced(cli, marin_folder, live, tmp_path):
    fit, before = marin_folder / "fit.nc", sha256(marin_folder / "fit.nc")
    status, out, _ = cli(
        "track", fit, live, "--out", tmp_path / "today", "--json", "--fail-on-alarm"
    )
    assert (status, json.loads(out)["status"]) == (3, "alarm")
    status, out, _ = cli(
        "track",
        fit,
        live,
        "--out",
        tmp_path / "today",
        "--fail-on-alarm",
        "--since",
        260_000,
        "--details",
    )
    assert status == 0 and "acknowledged" in out
    assert {path.name for path in (tmp_path / "today").iterdir()} == {
        "forecast.csv",
        "history.csv",
        "options.csv",
        "journal.jsonl",
        "track.png",
        "report.html",
    }
    assert list(pd.read_csv(tmp_path / "today/forecast.csv")) == list(
        pd.read_csv(marin_folder / "forecast.csv")
    )
    assert sha256(fit) == before


def test_json_keys_are_a_promise(on_course):
    assert list(on_course.to_dict()) == [
        *(
            "metric",
            "model",
            "seed",
            "status",
            "reliable",
            "standing",
            "final",
            "final_without_offsets",
            "alarms",
        ),
        *(
            "events",
            "history",
            "checkpoints",
            "options",
            "findings",
            "warnings",
            "assumptions",
            "notes",
        ),
    ]


def test_a_forecasts_folder_is_never_replaced(cli, marin_folder, live, tmp_path):
    folder = shutil.copytree(marin_folder, tmp_path / "hero")
    assert cli("track", folder, live, "--out", folder, "--overwrite")[0] == 0
    assert (folder / "track_forecast.csv").exists()
    assert sha256(folder / "forecast.csv") == sha256(marin_folder / "forecast.csv")


def test_someone_elses_report_is_not_replaced_unasked(on_course, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(bf.InputError):
        bf.save(on_course, tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_nothing_that_samples_is_imported(marin_folder, live, tmp_path):
    code = "import sys; from bayes_forecast.cli import main; assert main(sys.argv[1:]) == 0"
    code += "; print(*sys.modules)"
    words = ["track", marin_folder, live, "--out", tmp_path / "today"]
    done = subprocess.run(
        [sys.executable, "-c", code, *words], capture_output=True, text=True, check=True
    )
    assert (
        tmp_path / "today/track.png"
    ).exists() and "bayes_forecast.tracking" in done.stdout.split()
    assert not {"pymc", "pytensor", "arviz", "arviz_stats", "nutpie", "numba", "scipy.stats"} & set(
        done.stdout.split()
    )


def test_another_metric_is_refused_until_confirmed(planned, log, on_course):
    renamed = log.rename(columns={"loss": "val_loss"})
    assert refusal(bf.track, planned.fit, renamed) == "other_metric"
    assert bf.track(planned.fit, renamed, same_metric=True).table.equals(on_course.table)


def test_a_log_that_does_not_fit_the_plan_is_refused(marin_fit, planned, log):
    assert refusal(bf.track, marin_fit, log) == "no_forecast"
    assert refusal(bf.track, planned.fit, log.assign(total_tokens=2 * TOTAL)) == "plan_mismatch"
    with pytest.raises(bf.InputError, match=r"'a', 'b'.*FILE#RUN") as caught:
        bf.track(planned.fit, log.assign(run=["a", "b"] * 20))
    assert caught.value.code == "several_runs"


def test_tokens_that_contradict_the_plans_batch_are_a_problem_until_confirmed(planned, log):
    doubled = log[:20].assign(tokens=2 * BATCH * log["step"][:20])
    with pytest.warns(bf.ForecastWarning):
        tracking = bf.track(planned.fit, doubled)
    assert not tracking.reliable and tracking.findings[0].code == "batch_mismatch"
    assert "batch_mismatch" not in codes(
        bf.track(planned.fit, doubled, batch_tokens=2 * BATCH).findings
    )
    ramp = log.assign(tokens=log["step"] * BATCH)
    ramp["step"] += np.minimum(ramp["step"], 30_000)  # half the batch at first
    assert "batch_mismatch" not in codes(bf.track(planned.fit, ramp).findings)


def test_a_problem_of_the_fit_is_not_hidden(planned, log):
    member = planned.fit.main
    unhealthy = replace(
        planned.fit, components=(replace(member, health=replace(member.health, r_hat=1.2)),)
    )
    ladder = pd.read_csv(MARIN / "ladder.csv")
    ladder.loc[ladder["run"] == ladder["run"].unique()[1], "loss"] *= 2
    with pytest.warns(bf.ForecastWarning):
        wrong = bf.forecast(
            laplace_fit(bf.load_model("default"), bf.read_ladder(ladder)), planned.hero
        )
    for fit, expected in (
        (unhealthy, {"sampler_failed"}),
        (wrong.fit, set(codes(problems(wrong.findings)))),
    ):
        with pytest.warns(bf.ForecastWarning):
            tracking = bf.track(fit, log)
        assert expected <= set(codes(problems(tracking.findings))) and not tracking.reliable


def test_several_logs_are_the_launches_of_one_run(cli, marin_folder, log, tmp_path):
    log.to_csv(tmp_path / "whole.csv", index=False)
    log[:25].to_csv(tmp_path / "first.csv", index=False)
    log[25:].to_csv(tmp_path / "second.csv", index=False)
    whole = json.loads(cli("track", marin_folder, tmp_path / "whole.csv", "--json")[1])
    parts = json.loads(
        cli("track", marin_folder, tmp_path / "first.csv", tmp_path / "second.csv", "--json")[1]
    )
    assert parts["history"] == whole["history"] and len(whole["history"]) > 30


def test_one_interval_needs_no_list(planned, log):
    assert {"lower_99", "upper_99"} <= set(bf.track(planned.fit, log, intervals=99).final)


def test_dates_come_from_a_pace_or_from_the_log(planned, log, on_course):
    paced = bf.track(planned.fit, log, tokens_per_day=TOTAL / 100, start_date="2026-01-01")
    stamped = bf.track(
        planned.fit, log.assign(_timestamp=1_767_225_600 + 8.64e6 * log["step"] * BATCH / TOTAL)
    )
    for tracking in (paced, stamped):
        assert (
            tracking.final["date"][0] == "2026-04-11 00:00"
            and tracking.table["date"][29][:10] in HALFWAY
        )
        assert bf.plot(tracking).axes[0].get_xticklabels()[-1].get_text() == "400K\n04-13"
        json.dumps(tracking.to_dict())
    assert "date" not in on_course.table
    assert refusal(bf.track, planned.fit, log, tokens_per_day="100B") == "incomplete_dates"
    assert (
        refusal(bf.track, planned.fit, log, tokens_per_day="100B", start_date="1/2/26")
        == "bad_value"
    )


def test_events_and_phases_are_named_on_the_plot_and_every_line_is_in_the_legend(planned, log):
    phases = "stable tokens=2T; decay tokens=2T lr=0 mix=maths"
    tracking = bf.track(
        planned.fit, log, events=events((100_000, "training")), replan_from=270_000, phases=phases
    )
    figure = bf.plot(tracking)
    assert {"training 100000", "stable", "decay, maths"} <= {
        text.get_text() for text in figure.axes[0].texts
    }
    run, residuals, history = report_of(tracking).figure.charts
    assert all(layer.label for layer in (*run.layers, *history.layers))
    # The residuals share the legend above them.
    explained = {(type(layer), layer.colour) for layer in run.layers}
    assert all(one.label or (type(one), one.colour) in explained for one in residuals.layers)


def test_steps_need_a_batch_size(marin_fit, log):
    fit = bf.forecast(marin_fit, params="23B", total_tokens="18T").fit
    assert refusal(bf.track, fit, log) == "unknown_batch"
    assert bf.track(fit, log, batch_tokens=46_137_344).standing["progress"][0] == pytest.approx(
        2 / 3, abs=0.01
    )


def test_user_text_stays_text(cli, marin_fit, log, tmp_path):
    name = "=<script>$x_$[bold]"
    bf.save(
        bf.forecast(marin_fit, pd.read_csv(MARIN / "hero.csv").assign(run=name)).fit,
        tmp_path / "fit.nc",
    )
    log.to_csv(tmp_path / "live.csv", index=False)
    events((100_000, "training")).assign(event=name).to_csv(tmp_path / "events.csv", index=False)
    files = [tmp_path / "fit.nc", tmp_path / "live.csv", "--events", tmp_path / "events.csv"]
    status, out, _ = cli("track", *files, "--details", "--out", tmp_path / "today")
    assert status == 0 and out.count(name) >= 3
    assert name not in (tmp_path / "today/report.html").read_text()
    assert (tmp_path / "today/history.csv").read_text().splitlines()[1].startswith("'=")


@pytest.mark.parametrize("rows", [slice(0, 1), slice(-1, None), slice(None)])
def test_the_first_and_the_last_day_can_be_shown(marin_forecast, as_logged, rows):
    assert bf.plot(bf.track(marin_forecast.fit, as_logged[rows])).axes


def test_a_day_is_three_lines_and_no_file_holds_the_webhook(
    cli, hero_a_file, untimed, webhook, tmp_path
):
    scaled(untimed[:24], 3, 20).to_csv(tmp_path / "live.csv", index=False)
    webhook.code = 404
    words = ["track", hero_a_file, tmp_path / "live.csv", "--out", tmp_path / "today"]
    words += [
        "--option",
        "slow=decay until=200B lr=0",
        "--publish",
        f"prometheus:{tmp_path}/a.prom",
    ]
    status, out, err = cli(*words, "--notify", webhook.url)
    assert status == 0 and len(out.splitlines()) == 3 and "404" in err
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in text for text in [*written, out.encode(), err.encode()])

    options = pd.read_csv(tmp_path / "today/options.csv").set_index("option")
    assert options["from_step"]["roll back"] == 20_000 and options["tokens"]["slow"] == 200e9
    page = (tmp_path / "today/report.html").read_text()
    assert re.search(r'<p class="(\w+)"', page)[1] == "alarm"


def test_following_prints_each_result_and_ends_with_the_run(
    cli, hero_a_file, untimed, tmp_path, monkeypatch
):
    live, days = tmp_path / "live.csv", [40, 30, 30]
    untimed[:20].to_csv(live, index=False)
    monkeypatch.setattr(
        "bayes_forecast.tracking.delivery.sleep",
        lambda seconds: untimed[: days.pop()].to_csv(live, index=False),
    )
    status, out, _ = cli("track", hero_a_file, live, "--follow", "--fail-on-alarm")
    assert (status, len(out.splitlines()), days) == (0, 9, [])


def test_the_plot_has_steps_and_residuals(hero_a, untimed):
    log = scaled(untimed[:24], 1.02, 0).assign(
        loss=lambda rows: rows["loss"].mask(rows.index == 22, np.inf)
    )
    run, residuals, _ = report_of(bf.track(hero_a.fit, log)).figure.charts
    logged, off_the_scale = (layer for layer in residuals.layers if isinstance(layer, Dots))
    assert run.x_limits()[1] == pytest.approx(40_000, rel=0.05) and list(off_the_scale.x) == [
        23_000
    ]
    assert np.median(logged.y) == pytest.approx(2, abs=0.2)


def test_the_post_mortem_sets_what_was_measured_apart_from_estimates(hero_a, untimed):
    remeasured = scaled(untimed, 1.1, 30)
    tracking = bf.track(hero_a.fit, remeasured, events=events((30_500, "measurement")))
    table = next(block for block in report_of(tracking).blocks if isinstance(block, Table))
    (_, measured), (name, estimate), (_, issued), *_ = table.rows
    assert float(measured) == pytest.approx(remeasured["loss"].iloc[-1], abs=0.001)
    assert "estimate" in name and float(estimate) == pytest.approx(
        untimed["loss"].iloc[-1], abs=0.01
    )
    assert float(issued.split()[0]) == pytest.approx(hero_a.final["median"][0], abs=0.001)
