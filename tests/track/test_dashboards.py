"""What is published is read back by each tool's own library."""

import json
import struct
import threading

import pytest

import bayes_forecast as bf
from bayes_forecast.readers import read_live
from tests.track.simulation import codes, final, refusal, scaled
from tests.track.wandb_server import StandIn

NAMES = [
    f"{band}_{edge}"
    for band in ("issued", "updated")
    for edge in ("median", "lower_90", "upper_90")
]


def by_step(table, column="median"):
    return table.set_index("step")[column].to_dict()


def published_thrice(fit, log, place):
    """Twice with one log, and then with a longer one; the last result."""
    for count in (15, 15, 20):
        tracking = bf.track(fit, log[:count], publish=place)
        assert tracking.warnings == ()
    return tracking


def test_tensorboard_overlays_the_bands_on_the_trainers_tag(hero_a, untimed, tmp_path):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
    from tensorboard.summary import Writer

    writer = Writer(str(tmp_path))
    for step, loss in untimed[:20].itertuples(index=False):
        writer.add_scalar("eval/loss", loss, step)
    writer.close()
    (own,) = tmp_path.iterdir()
    before = own.read_bytes()

    # This one stays open, as a running TensorBoard does.
    board = EventMultiplexer(size_guidance={"scalars": 0})
    earlier = untimed[:15].rename(columns={"loss": "eval/loss"})
    for live in (earlier, earlier, tmp_path, tmp_path):
        tracking = bf.track(hero_a.fit, live, same_metric=True, publish=f"tensorboard:{tmp_path}")
        board.AddRunsFromDirectory(str(tmp_path)).Reload()
    runs = {name.split("/")[-1]: name for name in board.Runs() if name != "."}
    assert sorted(runs) == sorted(NAMES) and own.read_bytes() == before
    assert sum(path.stat().st_size > 0 for path in tmp_path.rglob("*tfevents*")) == 1 + len(NAMES)

    def series(name, tag="eval/loss"):
        points = board.Scalars(runs[name], tag)
        assert len(points) == len({point.step for point in points})
        return {point.step: point.value for point in points}

    assert series("issued_upper_90") == pytest.approx(by_step(hero_a.table, "upper_90"), rel=1e-5)
    updated = series("updated_median")
    assert {step: updated[step] for step in tracking.table["step"]} == pytest.approx(
        by_step(tracking.table)
    )
    ends = series("updated_median", "eval/loss_final_forecast")
    assert ends == pytest.approx(by_step(tracking.history)) and max(ends) == 20_000


def test_mlflow_gets_companion_runs(hero_a, untimed, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    client = MlflowClient(uri)
    experiment = client.create_experiment("pretraining")
    trainer = client.create_run(experiment, run_name="hero").info.run_id
    points = [Metric("loss", loss, 0, step) for step, loss in untimed[:20].itertuples(index=False)]
    client.log_batch(trainer, points)

    tracking = published_thrice(hero_a.fit, untimed, f"mlflow:{uri}#pretraining")
    runs = {run.info.run_name: run for run in client.search_runs([experiment])}
    assert set(runs) == {"hero", "forecast hero loss", "forecast hero loss ahead"}
    assert list(runs["hero"].data.metrics) == ["loss"]

    def series(name, run="forecast hero loss"):
        points = client.get_metric_history(runs[run].info.run_id, f"forecast/{name}")
        assert len(points) == len({point.step for point in points})
        return {point.step: point.value for point in points}

    assert series("issued_median") == pytest.approx(by_step(hero_a.table), rel=1e-5)
    assert series("updated_median")[20_000] == by_step(tracking.table)[20_000]
    assert series("updated_median", "forecast hero loss ahead")[40_000] == final(tracking)["median"]
    assert series("final_median")[20_000] == pytest.approx(final(tracking)["median"])
    assert read_live(uri).rows["step"].tolist() == list(untimed["step"][:20])


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    for name in ("HOME", "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr("sys.argv", ["bayes-forecast", "--notify", "a-secret-address"])
    import wandb

    yield wandb
    wandb.teardown()


def test_wandb_is_resumed_where_it_stands(hero_a, untimed, wandb, monkeypatch):
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0123456789" * 4)
        tracking = published_thrice(hero_a.fit, untimed, "wandb:team/project")
        server.shutdown()
    steps = {
        run.split("-")[-1]: [row["_step"] for row in rows] for run, rows in server.history.items()
    }
    assert steps == {"issued": list(untimed["step"]), "updated": list(untimed["step"][:20])}
    assert b"a-secret-address" not in server.received
    (ahead,) = [
        one["forecast/ahead"] for one in server.summaries.values() if "forecast/ahead" in one
    ]
    assert (ahead["step"][-1], ahead["median"][-1]) == (40_000, final(tracking)["median"])


def test_wandb_offline_gets_each_step_once(hero_a, untimed, wandb, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    trainer = wandb.init(id="trainer", settings=wandb.Settings(x_disable_meta=True, silent=True))
    tracking = published_thrice(hero_a.fit, untimed, "wandb:team/project")
    assert wandb.run is trainer and trainer.step == 0
    trainer.finish()

    rows = {"issued": [], "updated": []}
    for path in sorted(tmp_path.glob("wandb/offline-run-*/run-forecast-*.wandb")):
        assert b"a-secret-address" not in path.read_bytes()
        rows[path.stem.split("-")[-1]] += wandb_history(path)
    issued = {row["_step"]: row["forecast/issued_median"] for row in rows["issued"]}
    assert len(rows["issued"]) == 40 and issued == pytest.approx(by_step(hero_a.table), rel=1e-5)
    assert [row["_step"] for row in rows["updated"]] == list(range(1000, 20_001, 1000))
    latest = rows["updated"][-1]
    assert latest["forecast/final_median"] == pytest.approx(final(tracking)["median"])


def wandb_history(path):
    """The client's own records, out of its file's LevelDB framing of 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, record, rows = path.read_bytes(), 7, b"", []
    while place + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, place)
        record += data[place + 7 : place + 7 + length]
        place += 7 + length
        if -place % 32768 < 7:
            place += -place % 32768
        if kind in (1, 4):  # a whole record, or its last part
            items = Record.FromString(record).history.item
            rows.append(
                {one.key or ".".join(one.nested_key): json.loads(one.value_json) for one in items}
            )
            record = b""
    return [row for row in rows if row]


def test_prometheus_gets_gauges(hero_a, untimed, tmp_path):
    from prometheus_client.parser import text_string_to_metric_families

    name = 'the "hero"\\ {1}'
    fit, path = bf.forecast(hero_a.fit, name=name).fit, tmp_path / "forecast.prom"
    tracking = published_thrice(fit, untimed, f"prometheus:{path}")

    def gauges():
        families = text_string_to_metric_families(path.read_text())
        samples = [sample for family in families for sample in family.samples]
        found = {(one.name, one.labels.get("status")): one.value for one in samples}
        assert len(found) == len(samples)
        assert {one.labels.get("run", name) for one in samples} == {name}
        return found

    assert gauges()["bayes_forecast_final_median", None] == final(tracking)["median"]
    assert (
        gauges()["bayes_forecast_status", "on track"],
        gauges()["bayes_forecast_sick", None],
    ) == (1, 0)
    bf.track(fit, scaled(untimed[:20], float("inf"), 19), publish=f"prometheus:{path}")
    assert (gauges()["bayes_forecast_status", "alarm"], gauges()["bayes_forecast_sick", None]) == (
        1,
        1,
    )

    path.write_text("someone_elses 1\n")
    assert refusal(bf.track, fit, untimed, publish=f"prometheus:{path}") == "output_exists"


def test_a_dashboard_that_fails_holds_up_no_other(hero_a, untimed, tmp_path):
    (tmp_path / "file").touch()
    places = [
        f"tensorboard:{tmp_path / 'file'}",
        "mlflow:nosuchscheme://me:hunter/2@127.0.0.1/store",
    ]
    tracking = bf.track(
        hero_a.fit, untimed[:20], publish=[*places, f"prometheus:{tmp_path}/a.prom"]
    )
    assert codes(tracking.warnings) == ["not_published"] * 2 and (tmp_path / "a.prom").exists()
    assert "hunter" not in repr(tracking)
