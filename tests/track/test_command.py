import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.files import sha256
from tests.ladders import MARIN
from tests.track.simulation import TOTAL, events


@pytest.fixture
def live(as_logged, tmp_path):
    """Up to just after the undeclared change of context."""
    as_logged[as_logged["step"] < 270_000].to_csv(tmp_path / "live.csv", index=False)
    return tmp_path / "live.csv"


def test_cron_gets_a_status_and_the_files_are_replaced(cli, marin_folder, live, tmp_path):
    fit, before = marin_folder / "fit.nc", sha256(marin_folder / "fit.nc")
    status, out, _ = cli("track", fit, live, "--out", tmp_path / "today", "--json", "--fail-on-alarm")
    assert (status, json.loads(out)["status"]) == (3, "alarm")
    status, out, _ = cli("track", fit, live, "--out", tmp_path / "today", "--fail-on-alarm", "--since", 260_000)
    assert status == 0 and "acknowledged" in out
    assert {path.name for path in (tmp_path / "today").iterdir()} == {
        "forecast.csv",
        "history.csv",
        "track.png",
        "report.html",
    }
    assert list(pd.read_csv(tmp_path / "today/forecast.csv")) == list(pd.read_csv(marin_folder / "forecast.csv"))
    assert sha256(fit) == before


def test_json_keys_are_a_promise(on_course):
    assert list(on_course.to_dict()) == [
        *("metric", "model", "seed", "status", "reliable", "standing", "final", "final_without_offsets", "alarms"),
        *("events", "history", "checkpoints", "findings", "warnings", "assumptions"),
    ]


def test_a_forecasts_folder_is_never_replaced(cli, marin_folder, live, tmp_path):
    folder = shutil.copytree(marin_folder, tmp_path / "hero")
    status, _, error = cli("track", folder, live, "--out", folder, "--overwrite")
    assert status == 2 and "never replaces" in error
    assert sha256(folder / "forecast.csv") == sha256(marin_folder / "forecast.csv")


def test_someone_elses_report_is_not_replaced_unasked(on_course, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(bf.InputError, match="--overwrite"):
        bf.save(on_course, tmp_path)


def test_nothing_that_samples_is_imported(marin_folder, live, tmp_path):
    code = "import sys; from bayes_forecast.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    words = ["track", marin_folder, live, "--out", tmp_path / "today"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True)
    assert not {"pymc", "pytensor", "arviz", "arviz_stats", "nutpie", "numba", "scipy.stats"} & set(done.stdout.split())


def test_another_metric_is_refused_until_confirmed(planned, log, on_course):
    renamed = log.rename(columns={"loss": "val_loss"})
    with pytest.raises(bf.InputError, match="--same-metric"):
        bf.track(planned.fit, renamed)
    assert bf.track(planned.fit, renamed, same_metric=True).table.equals(on_course.table)


def test_a_log_that_does_not_fit_the_plan_is_refused(marin_fit, planned, log):
    with pytest.raises(bf.InputError, match="no forecast"):
        bf.track(marin_fit, log)
    with pytest.raises(bf.InputError, match="--replan-from"):
        bf.track(planned.fit, log.assign(total_tokens=2 * TOTAL))
    with pytest.raises(bf.InputError, match="saved plan lacks"):
        bf.track(planned.fit, log.assign(run=["a", "b"] * 20))


def test_steps_need_a_batch_size(marin_fit, log):
    fit = bf.forecast(marin_fit, params="23B", total_tokens="18T").fit
    with pytest.raises(bf.InputError, match="--batch-tokens"):
        bf.track(fit, log)
    assert bf.track(fit, log, batch_tokens=46_137_344).standing["progress"][0] == pytest.approx(2 / 3, abs=0.01)


def test_user_text_stays_text(cli, marin_fit, log, tmp_path):
    name = "=<script>$x_$[bold]"
    bf.save(bf.forecast(marin_fit, pd.read_csv(MARIN / "hero.csv").assign(run=name)).fit, tmp_path / "fit.nc")
    log.to_csv(tmp_path / "live.csv", index=False)
    events((100_000, "training")).assign(event=name).to_csv(tmp_path / "events.csv", index=False)
    files = [tmp_path / "fit.nc", tmp_path / "live.csv", "--events", tmp_path / "events.csv"]
    status, out, _ = cli("track", *files, "--out", tmp_path / "today")
    assert status == 0 and out.count(name) >= 3
    assert name not in (tmp_path / "today/report.html").read_text()
    assert (tmp_path / "today/history.csv").read_text().splitlines()[1].startswith("'=")


@pytest.mark.parametrize("rows", [slice(0, 1), slice(-1, None), slice(None)])
def test_the_first_and_the_last_day_can_be_shown(marin_forecast, as_logged, rows):
    assert bf.plot(bf.track(marin_forecast.fit, as_logged[rows])).axes
