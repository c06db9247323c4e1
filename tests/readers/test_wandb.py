"""The real W&B client, against a stand-in server on loopback."""

import math
import threading
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest
import xarray as xr

from bayes_forecast.cli import main
from bayes_forecast.readers import read_ladder, read_live, read_lives
from bayes_forecast.readers.sources import wandb_api
from tests.readers.checks import counted, refused
from tests.readers.marin import ABANDONED, RUNS, assert_is_marin, history, write_ladder_file
from tests.readers.wandb_server import API_KEY, StandIn

HERO = [
    {"_step": 10, "train/loss": 3.9},
    {"_step": 20, "train/loss": 3.7, "eval/loss": 3.8},
    {"_step": 10_000, "train/loss": math.nan, "eval/loss": 3.1},
    {"_step": 25_000, "train/loss": 2.9},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    with StandIn() as stand_in, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        for name in ("HOME", "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "XDG_CACHE_HOME"):
            patch.setenv(name, str(home))
        patch.setenv("WANDB_BASE_URL", stand_in.url)
        patch.setenv("WANDB_API_KEY", API_KEY)
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        import wandb

        stand_in.add(
            "live", HERO, name="hero", config={"model": {"n_params": 2.3e10}, "api_key": API_KEY}
        )
        stand_in.add("done", HERO, name="hero", finished=True)
        yield stand_in
        wandb.teardown()
        stand_in.shutdown()


def test_marin_from_live_and_finished_runs(server, tmp_path):
    for index, run in enumerate(RUNS):
        rows = [
            {"_step": n, "train/global_step": s, "eval/loss": v}
            for n, (s, v) in enumerate(history(run))
        ]
        server.add(run, rows, finished=bool(index % 2))
    ladder = read_ladder(
        write_ladder_file(tmp_path, "eval/loss", lambda run: {"source": f"team/ladder/{run}"})
    )
    assert_is_marin(ladder)
    assert counted(ladder, "rolled_back") == ABANDONED


@pytest.mark.parametrize("run_id", ["live", "done"])
def test_nan_is_kept_apart_from_not_logged(server, run_id):
    logs = read_lives(f"wandb://team/hero/{run_id}", metric="*/loss")
    assert logs["eval/loss"].rows.step.tolist() == [20, 10_000]
    rows = logs["train/loss"].rows
    assert rows.step.tolist() == [10, 20, 10_000, 25_000]
    assert rows.logged.all()
    assert rows.loss.isna().tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    "form", ["{}/team/hero/runs/live?nw=x", "{}/wandb/team/hero/runs/live/overview"]
)
def test_links(server, form):
    link = Path(form.format(server.url))  # as an argument of type Path arrives
    assert read_live(link, expected="eval/loss").rows.loss.tolist() == [3.8, 3.1]


def test_a_misspelt_metric_lists_those_logged(server):
    with refused("no_metric", "train/loss, eval/loss"):
        read_live("team/hero/live", metric="val/loss")


def test_a_missing_run_is_one_message(server):
    with refused("unreadable_source", "team/hero/gone"):
        read_live("team/hero/gone")


def test_a_link_cannot_send_the_key_to_another_server(server):
    with refused("unknown_server", "localhost"):
        read_live(f"http://localhost:{server.server_port}/team/hero/runs/live")


def test_the_key_is_in_no_message_even_if_the_server_echoes_it(server):
    with refused("unreadable_source") as failure:
        read_live("team/private/live")
    assert API_KEY not in "".join(traceback.format_exception(failure.value))


def test_the_key_is_in_no_output(server, tmp_path, capfd):
    link = f"{server.url}/team/hero/runs/live?accessToken={API_KEY}"
    for command, name in (("init", "ladder.toml"), ("import", "hero.csv")):
        assert main([command, link, "--metric", "eval/loss", "--out", str(tmp_path / name)]) == 0
        assert API_KEY not in (tmp_path / name).read_text() + "".join(capfd.readouterr())
    assert "params = 23_000_000_000" in (tmp_path / "ladder.toml").read_text()


def test_the_key_is_in_no_saved_fit_or_report(server, tmp_path, capfd):
    for run in RUNS:
        server.add(
            run,
            [
                {"_step": n, "train/global_step": s, "eval/loss": v}
                for n, (s, v) in enumerate(history(run))
            ],
        )
    links = {
        run: {"source": f"{server.url}/team/ladder/runs/{run}?accessToken={API_KEY}"}
        for run in RUNS
    }
    ladder, out = write_ladder_file(tmp_path, "eval/loss", links.get), tmp_path / "hero"
    assert (
        main(["forecast", str(ladder), "--params", "23B", "--draws", "50", "--out", str(out)]) == 0
    )
    stored = xr.open_datatree(out / "fit.nc")
    texts = [
        str([node.attrs, *(v.values.tolist() for v in node.variables.values())])
        for node in stored.subtree
    ]
    texts += [path.read_bytes().decode("latin-1") for path in out.iterdir()]
    assert API_KEY not in "".join([*texts, *capfd.readouterr()])


@pytest.mark.parametrize("run_id", ["a=1+b", "me@host", "two words"])
def test_an_id_is_unquoted(server, run_id):
    server.add(run_id, HERO)
    for source in (
        f"{server.url}/team/hero/runs/{quote(run_id, safe='')}",
        f"wandb://team/hero/{run_id}",
    ):
        assert read_live(source, metric="eval/loss").rows.loss.tolist() == [3.8, 3.1]


def test_times_and_how_far_the_run_has_got(server):
    server.add("timed", [row | {"_timestamp": 1.7e9 + row["_step"]} for row in HERO])
    log = read_live("team/hero/timed", metric="eval/loss")
    assert (log.rows.time.tolist(), log.reach.step.tolist()) == (
        [1.7e9 + 20, 1.7e9 + 10_000],
        [25_000],
    )


def test_a_rate_limit_is_reported_rather_than_waited_out(server, monkeypatch):
    monkeypatch.setattr(wandb_api, "_PATIENCE", 0.5)
    monkeypatch.setattr(server, "limited", ["SampledHistoryPage"])
    with refused("rate_limited", "team/hero/live"):
        read_live("team/hero/live", metric="eval/loss")
