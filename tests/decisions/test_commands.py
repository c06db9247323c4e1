import json
import subprocess
import sys

import pandas as pd
import pytest

import bayes_forecast as bf
from tests.decisions.conftest import refusal
from tests.ladders import MARIN

INTERVALS = "median lower_50 upper_50 lower_90 upper_90"
SHARED_KEYS = "metric model seed sampler_ok findings warnings assumptions notes files"
PROMISED = {  # a command's CSV columns, and its own JSON keys
    "allocate": (
        f"params total_tokens tokens_per_param planned {INTERVALS} probability_within "
        "compute_factor compute_factor_lower_90 compute_factor_upper_90",
        "hero total_flops served_tokens within rests_on_priors best sizes",
    ),
    "target": (
        "run tokens progress step probability",
        "hero loss probability final when dates best_split needed checkpoints",
    ),
    "speedup": (
        f"scale recipe baseline total_flops {INTERVALS} probability_better",
        "speedups ranking",
    ),
    "next-rung": (
        f"run params total_tokens total_flops narrowing {INTERVALS} narrowing_per_flop width_90",
        "hero budget final candidates",
    ),
}
HOSTILE = "=<script>$x_$[bold]"


@pytest.fixture
def requests(tmp_path):
    """What each command needs beside a first ladder or fit."""
    ladder = pd.read_csv(MARIN / "ladder.csv")
    ladder.assign(loss=0.99 * ladder["loss"]).to_csv(tmp_path / f"{HOSTILE}.csv", index=False)
    pd.DataFrame({"run": [HOSTILE], "params": [2e9]}).to_csv(
        tmp_path / "candidates.csv", index=False
    )
    return {
        "allocate": [],
        "target": ["--loss", "2.05"],
        "speedup": [tmp_path / f"{HOSTILE}.csv"],
        "next-rung": ["--candidates", tmp_path / "candidates.csv"],
    }


@pytest.mark.parametrize("command", PROMISED)
def test_files_columns_and_keys_are_as_promised(
    cli, marin_folder, tmp_path, requests, unsampled, command
):
    words, stem = (
        [command, marin_folder, *requests[command], "--out", tmp_path / "out"],
        command.replace("-", "_"),
    )
    status, out, _ = cli(*words, "--json")
    columns, keys = PROMISED[command]
    assert status == 0 and set(json.loads(out)) == {*keys.split(), *SHARED_KEYS.split()}
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        f"{stem}.{kind}" for kind in ("csv", "png", "html")
    } | ({"speedup_ranking.csv"} if command == "speedup" else set())
    assert list(pd.read_csv(tmp_path / "out" / f"{stem}.csv")) == columns.split()
    assert ",=" not in (tmp_path / "out" / f"{stem}.csv").read_text().replace("\n", ",")
    assert "<script>$" not in (tmp_path / "out" / f"{stem}.html").read_text()
    status, _, err = cli(*words)
    assert status == 2 and "--overwrite" in err


@pytest.mark.parametrize("command", ["target", "speedup"])
def test_a_bad_fit_is_flagged_above_the_answer(cli, requests, command):
    status, out, _ = cli(
        command, MARIN / "ladder.csv", *requests[command], "--total-flops", "1e24", "--draws", "15"
    )
    assert status == 0 and out.startswith("Problem:") and "--draws" in out.partition("\n\n")[0]


def test_a_saved_fit_needs_no_pymc(marin_folder, requests):
    calls = [
        [name, str(marin_folder), *map(str, requests[name])]
        for name in ("allocate", "target", "next-rung")
    ]
    code = (
        f"import sys; from bayes_forecast.cli import main; assert not any(map(main, {calls!r}))\n"
    )
    code += "assert not {'pymc', 'pytensor', 'nutpie', 'numba'} & set(sys.modules)"
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    ("function", "keywords", "code"),
    [
        ("allocate", {"within": 0}, "bad_value"),
        ("allocate", {"served_tokens": -1}, "bad_value"),
        ("allocate", {"params": 23, "total_tokens": "18T"}, "hero_units_mismatch"),
        ("target", {"loss": -1}, "bad_value"),
        ("target", {"loss": 2, "probability": 90}, "bad_value"),
        ("target", {"loss": 2, "tokens_per_day": "100B"}, "incomplete_dates"),
        ("target", {"loss": 2, "events": MARIN / "events.csv"}, "conflicting_options"),
        (
            "target",
            {"loss": 2, "live": MARIN / "as_logged.csv", "params": "1B"},
            "conflicting_options",
        ),
        ("next_rung", {}, "no_candidates"),
        ("next_rung", {"budget": 0}, "bad_value"),
        ("next_rung", {"budget": 1e20, "candidates": MARIN / "hero.csv"}, "over_budget"),
    ],
)
def test_bad_input_is_refused(marin_forecast, function, keywords, code):
    assert refusal(getattr(bf, function), marin_forecast.fit, **keywords) == code


def test_a_remedy_names_the_flag_or_the_keyword(cli, marin_folder, marin_forecast):
    status, out, err = cli("next-rung", marin_folder)
    assert (status, out) == (2, "") and "--budget" in err
    with pytest.raises(bf.InputError, match="budget="):
        bf.next_rung(marin_forecast.fit)


def test_the_library_asks_for_a_fit():
    assert refusal(bf.allocate, MARIN / "ladder.csv", total_flops=1e23) == "not_a_fit"
