"""A real SQLite store, written and read by MLflow's client."""

import json
import math
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bayes_forecast.errors import InputError
from bayes_forecast.readers import read_ladder, read_live
from bayes_forecast.readers.drafting import draft_ladder
from tests.readers.marin import ABANDONED, RUNS, assert_is_marin, history, launches, write_ladder_file


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.chdir(folder)
        from mlflow import MlflowClient
        from mlflow.entities import Metric

        client = MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
        experiment = client.create_experiment("ladder")
        runs = [("hero", [(10, 3.5), (20, math.nan), (30, math.inf)]), ("d768", [(1, 9.0)])]
        runs += [("d768", launch) for launch in launches("d768")]
        runs += [(run, history(run)) for run in RUNS if run != "d768"]
        for started, (name, points) in enumerate(runs, 1):
            run_id = client.create_run(experiment, start_time=started, run_name=name).info.run_id
            client.log_batch(run_id, [Metric("eval/loss", v, time, s) for time, (s, v) in enumerate(points)])
            if points == [(1, 9.0)]:
                client.delete_run(run_id)
        yield folder / "mlflow.db"


def test_marin_with_restarts_within_and_across_run_ids(store):
    before = store.read_bytes()
    ladder = read_ladder(write_ladder_file(store.parent, "eval/loss", lambda run: {"source": "mlflow.db"}))
    assert_is_marin(ladder)
    assert f"Dropped {ABANDONED} points that a restart" in " ".join(ladder.notes)
    assert store.read_bytes() == before


@pytest.mark.parametrize("form", ["{}#hero", "sqlite:///{}#hero"])
def test_nan_and_infinity_come_back_as_logged(store, form):
    rows = read_live(form.format(store)).rows
    assert rows.logged.all()
    assert str(rows.loss.tolist()) == "[3.5, nan, inf]"


def test_an_unknown_run_lists_the_known(store):
    with pytest.raises(InputError, match=r"no run 'herro'.*hero, d768"):
        read_live(f"{store}#herro")


def test_a_missing_store_is_not_created(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_live(f"sqlite:///{tmp_path / 'typo.db'}")
    assert not list(tmp_path.iterdir())


def test_another_database_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE things (name)")
    before = (tmp_path / "other.db").read_bytes()
    with pytest.raises(InputError, match="not an MLflow store"):
        read_live(tmp_path / "other.db")
    assert (tmp_path / "other.db").read_bytes() == before


def test_a_password_in_an_address_is_in_no_message(store):
    with pytest.raises(InputError, match="Cannot read") as failure:
        read_live("mlflow+nosuchscheme://someone:hunter2secret@127.0.0.1/store")
    assert "hunter2secret" not in str(failure.value)


def test_a_file_store(tmp_path, monkeypatch, store):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient((tmp_path / "mlruns").as_uri())
    run_id = client.create_run(client.create_experiment("hero")).info.run_id
    client.log_metric(run_id, "eval/loss", 3.5, step=10)
    assert read_live(tmp_path / "mlruns").rows[["step", "loss"]].values.tolist() == [[10, 3.5]]


class Server(BaseHTTPRequestHandler):
    """The three calls that reading makes of a tracking server."""

    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        point = {"key": "loss", "value": 3.5, "step": 10, "timestamp": 1}
        runs = [{"info": {"run_id": name * 32, "run_name": name}, "data": {"metrics": [point]}} for name in "ab"]
        answers = {
            "experiments/search": {"experiments": [{"experiment_id": "1", "name": "ladder"}]},
            "runs/get": {"run": runs[1]},
            "runs/search": {"runs": runs},
            "metrics/get-history": {"metrics": [point]},
        }
        content = json.dumps(next(answer for call, answer in answers.items() if call in self.path)).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET


def test_a_server_by_address_and_by_link(store):
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://someone:hunter2secret@127.0.0.1:{server.server_port}"
        try:
            logs = [read_live(f"mlflow+{address}#b"), read_live(f"{address}/#/experiments/1/runs/{'b' * 32}")]
            draft = draft_ladder([f"mlflow+{address}"], store.parent)
        finally:
            server.shutdown()
    assert [log.rows[["run", "loss"]].values.tolist() for log in logs] == [[["b", 3.5]]] * 2
    assert f'source = "mlflow+http://127.0.0.1:{server.server_port}"' in draft.text
