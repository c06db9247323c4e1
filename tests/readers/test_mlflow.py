"""A real SQLite store, written and read by MLflow's client."""

import json
import math
import shutil
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bayes_forecast.readers import read_ladder, read_live, read_runs, table
from bayes_forecast.readers.drafting import draft_ladder
from tests.readers.checks import codes, counted, refused, untouched
from tests.readers.marin import (
    ABANDONED,
    RUNS,
    assert_is_marin,
    history,
    launches,
    write_ladder_file,
)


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
            client.log_batch(
                run_id, [Metric("eval/loss", v, time, s) for time, (s, v) in enumerate(points)]
            )
            if points == [(1, 9.0)]:
                client.delete_run(run_id)
        yield folder / "mlflow.db"


def test_marin_with_restarts_within_and_across_run_ids(store):
    before = store.read_bytes()
    ladder = read_ladder(
        write_ladder_file(store.parent, "eval/loss", lambda run: {"source": "mlflow.db"})
    )
    assert_is_marin(ladder)
    assert counted(ladder, "rolled_back") == ABANDONED
    assert store.read_bytes() == before


@pytest.mark.parametrize("form", ["{}#hero", "sqlite:///{}#hero"])
def test_nan_and_infinity_come_back_as_logged(store, form):
    rows = read_live(form.format(store)).rows
    assert rows.logged.all()
    assert str(rows.loss.tolist()) == "[3.5, nan, inf]"


def test_an_unknown_run_lists_the_known(store):
    with refused("unknown_run", "hero, d768"):
        read_live(f"{store}#herro")


def test_a_missing_store_is_not_created(tmp_path):
    with refused("missing_file"):
        read_live(f"sqlite:///{tmp_path / 'typo.db'}")
    assert not list(tmp_path.iterdir())


def test_another_database_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE things (name)")
    before = (tmp_path / "other.db").read_bytes()
    with refused("unknown_format"):
        read_live(tmp_path / "other.db")
    assert (tmp_path / "other.db").read_bytes() == before


def test_a_password_in_an_address_is_in_no_message(store):
    with refused("unreadable_source") as failure:
        read_live("mlflow+nosuchscheme://someone:hunter2secret@127.0.0.1/store")
    assert "hunter2secret" not in str(failure.value)


def test_a_file_store(tmp_path, monkeypatch, store):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient((tmp_path / "mlruns").as_uri())
    run_id = client.create_run(client.create_experiment("hero")).info.run_id
    client.log_metric(run_id, "eval/loss", 3.5, step=10)
    client.log_param(run_id, "batch_tokens", 100)
    (tmp_path / "mlruns" / ".trash").rmdir()  # which the client would make again
    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE")
    with untouched(tmp_path):
        for source in (tmp_path / "mlruns", f"mlflow+{(tmp_path / 'mlruns').as_uri()}"):
            assert read_live(source).rows[["step", "tokens", "loss"]].values.tolist() == [
                [10, 1000, 3.5]
            ]


@pytest.fixture
def old_store(tmp_path):
    """A store of an older schema, which the client would migrate; and a way to add runs."""
    database = sqlite3.connect(tmp_path / "mlflow.db", isolation_level=None)
    database.executescript("""
        CREATE TABLE alembic_version (version_num);
        INSERT INTO alembic_version VALUES ('bf29a5ff90ea');
        CREATE TABLE experiments (experiment_id, name, lifecycle_stage);
        INSERT INTO experiments VALUES (1, 'adamw', 'active'), (2, 'muon', 'active');
        CREATE TABLE runs (run_uuid, name, experiment_id, start_time, lifecycle_stage);
        CREATE TABLE metrics (key, value, timestamp, run_uuid, step, is_nan);
        CREATE TABLE params (key, value, run_uuid);
        CREATE TABLE tags (key, value, run_uuid);
    """)

    def add(name, points, experiment=1, **params):
        (count,) = database.execute("SELECT COUNT(*) FROM runs").fetchone()
        run_id = f"{count:032x}"
        database.execute(
            "INSERT INTO runs VALUES (?, ?, ?, ?, 'active')", (run_id, name, experiment, count)
        )
        for time, (key, step, value) in enumerate(points, 1_772_000_000_000):
            database.execute(
                "INSERT INTO metrics VALUES (?, ?, ?, ?, ?, 0)", (key, value, time, run_id, step)
            )
        database.executemany(
            "INSERT INTO params VALUES (?, ?, ?)", [(*pair, run_id) for pair in params.items()]
        )
        return run_id

    with closing(database):
        yield tmp_path / "mlflow.db", add, database


@pytest.mark.parametrize("journal", ["delete", "wal"])
@pytest.mark.parametrize(
    "form", ["{}", "sqlite:///{}", "mlflow+sqlite:///{}", "mlflow+sqlite+pysqlite:///{}"]
)
def test_an_older_store_is_not_migrated(old_store, form, journal):
    path, add, database = old_store
    add("hero", [("loss", 10, 3.5)])
    database.execute(f"PRAGMA journal_mode = {journal}")
    database.close()
    with untouched(path.parent):
        assert read_live(form.format(path)).rows[["step", "loss", "time"]].values.tolist() == [
            [10, 3.5, 1.772e9]
        ]


def test_runs_of_one_name_in_two_experiments_stay_apart(old_store):
    path, add, _ = old_store
    (
        add("d768", [("loss", 10, 3.5), ("loss", 20, 3.4)]),
        add("d768", [("loss", 10, 3.3)], experiment=2),
    )
    assert read_live(path).rows.run.tolist() == ["adamw/d768", "adamw/d768", "muon/d768"]
    assert read_live(f"{path}#muon/d768").rows.loss.tolist() == [3.3]
    with refused("unknown_run", "adamw/d768, muon/d768"):
        read_live(f"{path}#d768")


def test_one_run_is_read_whatever_the_size_of_the_store(old_store, monkeypatch):
    path, add, _ = old_store
    monkeypatch.setattr(table, "MAX_RUNS", 3)
    ids = [add(f"run{number}", [("loss", 10, number + 1)]) for number in range(5)]
    assert (
        read_live(f"{path}#{ids[2]}").rows.loss.tolist()
        == read_live(f"{path}#run2").rows.loss.tolist()
        == [3]
    )
    with refused("too_many_runs"):
        read_live(path)


@pytest.mark.parametrize("steps", [(0, 1), (0, 0)])
def test_the_trainers_step_may_be_a_metric(old_store, steps):
    path, add, _ = old_store
    first, second = steps
    add(
        "hero",
        [
            ("it", first, 500),
            ("loss", first, 4),
            *[("x", 0, 0)] * 5,
            ("loss", second, 3),
            ("it", second, 1000),
        ],
    )
    assert read_live(path, columns={"step": "it"}).rows[["step", "loss"]].values.tolist() == [
        [500, 4],
        [1000, 3],
    ]


def test_points_and_settings_come_from_the_same_launch(old_store):
    path, add, _ = old_store
    add("hero", [("loss", 10, 9)], batch_tokens="1", max_steps="20")
    add("hero", [("loss", 10, 4), ("loss", 20, 3)], batch_tokens="100")
    add("hero", [], batch_tokens="7")
    (runs,) = read_runs(path).values()
    assert (runs.checkpoints.tokens.tolist(), runs.plans.total_tokens.isna().all()) == (
        [1000, 2000],
        True,
    )


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"num_parameters": "8e9", "num_local_experts": "8"}, {"total_params": 8e9}),
        (
            {"num_parameters": "8e9", "num_active_params": "1e9"},
            {"params": 1e9, "total_params": 8e9},
        ),
        ({"num_parameters": "8e9", "num_experts": "1"}, {"params": 8e9}),
        (
            {"warmup_steps": "0.05", "max_steps": "1000", "batch_tokens": "10"},
            {"total_tokens": 10_000, "batch_tokens": 10, "warmup_tokens": 500},
        ),
    ],
)
def test_what_a_configuration_states(old_store, config, expected):
    path, add, _ = old_store
    add("hero", [("loss", 10, 4), ("loss", 20, 3)], **config)
    (runs,) = read_runs(path).values()
    assert runs.plans.select_dtypes(float).iloc[0].dropna().to_dict() == expected
    assert ("assumed_dense" in codes(runs)) == (expected == {"params": 8e9})


class Server(BaseHTTPRequestHandler):
    """The calls that reading makes of a tracking server."""

    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.calls.append(self.path)
        point = {"key": "loss", "value": 3.5, "step": 10, "timestamp": 1}
        runs = [
            {"info": {"run_id": name * 32, "run_name": name}, "data": {"metrics": [point]}}
            for name in "ab"
        ]
        answers = {
            "experiments/search": {"experiments": [{"experiment_id": "1", "name": "ladder"}]},
            "runs/get": {"run": runs[1]},
            "runs/search": {"runs": runs},
            "metrics/get-history": {"metrics": [point]},
        }
        content = json.dumps(
            next(answer for call, answer in answers.items() if call in self.path)
        ).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET


def test_a_server_by_address_and_by_link(store):
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.calls = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://someone:hunter2secret@127.0.0.1:{server.server_port}"
        try:
            logs = [read_live(f"{address}/#/experiments/1/runs/{'b' * 32}")]
            assert not any("search" in call for call in server.calls)
            logs.append(read_live(f"mlflow+{address}#b"))
            draft = draft_ladder([f"mlflow+{address}"], store.parent)
        finally:
            server.shutdown()
    assert [log.rows[["run", "loss"]].values.tolist() for log in logs] == [[["b", 3.5]]] * 2
    assert f'source = "mlflow+http://127.0.0.1:{server.server_port}"' in draft.text


@pytest.mark.parametrize("left", [("-wal",), ("-wal", "-shm")])
def test_a_write_ahead_log_is_read_and_left_as_it_is(old_store, tmp_path_factory, left):
    path, add, database = old_store
    database.execute("PRAGMA journal_mode = wal")
    add("hero", [("loss", 10, 3.5)])
    database.commit()
    folder = tmp_path_factory.mktemp("killed")
    for end in ("", *left):
        shutil.copy(f"{path}{end}", folder)
    with untouched(folder):
        assert read_live(folder / path.name).rows.loss.tolist() == [3.5]
    assert read_live(path).rows.loss.tolist() == [3.5]


def test_a_configuration_gives_the_length_of_training_and_counts_in_their_units(old_store):
    path, add, database = old_store
    settings = {
        "eval.max_steps": 50,
        "trainer.max_steps": 1000,
        "tokens_per_step": 2000,
        "n_params_M": 124,
    }
    add("hero", [("loss", 10, 3.5)], **settings)
    database.commit()
    plan = read_runs(path)["loss"].plans.iloc[0]
    assert (plan.total_tokens, plan.params) == (2e6, 124e6)


@pytest.mark.parametrize("trial", [[("loss", 10, 5.0), ("loss", 20, 4.0)], [("loss", 20, 4.0)]])
def test_a_later_trial_of_the_same_name_does_not_replace_a_finished_run(old_store, trial):
    path, add, _ = old_store
    finished = add("d768", [("loss", 10, 5.0), ("loss", 20, 4.0), ("loss", 30, 3.5)])
    add("d768", trial)
    assert read_live(path).rows.loss.tolist()[:3] == [5, 4, 3.5]
    assert read_live(f"{path}#{finished}").rows.loss.tolist() == [5, 4, 3.5]


def test_a_name_that_two_runs_share_has_to_be_chosen_from(old_store, saved):
    path, add, _ = old_store
    ids = [add("d768", [("loss", 10, level), ("loss", 20, level - 1)]) for level in (5, 4)]
    for select in ("", 'select = "d768"'):
        entry = saved(f'[[runs]]\nname = "d768"\nsource = "{path.name}"\n{select}', "ladder.toml")
        with refused("several_runs", *ids):
            read_runs(entry)


def test_a_published_forecast_is_no_run(old_store):
    path, add, database = old_store
    add("hero", [("loss", 10, 3.5)])
    companion = add("forecast", [("loss", 10, 9)])
    database.execute("INSERT INTO tags VALUES ('bayes_forecast.companion', '1', ?)", [companion])
    assert read_live(path).rows.loss.tolist() == [3.5]
