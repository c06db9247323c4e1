import hashlib
import json
import subprocess
import sys

import pandas as pd
import pytest

from tests.ladders import MARIN

LADDER = MARIN / "ladder.csv"
HERO = ("--params", "23B", "--total-tokens", "18T")


def test_forecast_prints_its_answer_and_writes_its_files(cli, tmp_path):
    status, out, err = cli("forecast", LADDER, "--hero", MARIN / "hero.csv", "--interval", 99, "--out", tmp_path)
    assert status == 0
    assert "Sampling" in err
    assert all(part in out for part in ("should end with loss 2.0", "337 times", "can be trusted", "99% interval"))
    assert hashlib.sha256((tmp_path / "fit.nc").read_bytes()).hexdigest() in out
    table = pd.read_csv(tmp_path / "forecast.csv")
    assert list(table["tokens"]) == list(pd.read_csv(MARIN / "hero.csv")["tokens"])
    ordered = table[["lower_99", "lower_90", "lower_50", "median", "upper_50", "upper_90", "upper_99"]]
    assert (ordered.diff(axis=1).iloc[:, 1:] > 0).all(axis=None)


def test_a_rerun_gives_the_same_numbers_and_another_seed_does_not(cli):
    first, again, other = (
        json.loads(cli("forecast", LADDER, *HERO, "--json", *more)[1]) for more in ([], [], ["--seed", 1])
    )
    assert first == again
    assert other["final"] != first["final"]
    assert other["final"][0]["median"] == pytest.approx(first["final"][0]["median"], abs=0.005)


def test_a_saved_fit_answers_what_if_without_pymc(marin_folder, marin_forecast, tmp_path):
    words = ["forecast", str(marin_folder / "fit.nc"), "--total-tokens", "15T", "--out", str(tmp_path), "--json"]
    heavy = "{'pymc', 'pytensor', 'nutpie', 'arviz', 'numba'}"
    code = f"import sys, bayes_forecast.cli as c; c.main({words}); assert not {heavy} & set(sys.modules)"
    result = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert 0 < result["final"][0]["median"] - marin_forecast.final["median"][0] < 0.02


def test_help_imports_nothing_heavy():
    code = "import sys, bayes_forecast.cli as c; sys.modules['numpy'] = sys.modules['rich'] = None; c.main(['--help'])"
    assert b"forecast" in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout


def test_an_earlier_forecast_is_replaced_only_on_request(cli, marin_folder, tmp_path):
    (tmp_path / "forecast.csv").write_text("preregistered")
    status, _, err = cli("forecast", marin_folder, "--out", tmp_path)
    assert (status, [path.name for path in tmp_path.iterdir()]) == (2, ["forecast.csv"])
    assert "--overwrite" in err
    assert cli("forecast", marin_folder, "--out", tmp_path, "--overwrite")[0] == 0
    assert "median" in (tmp_path / "forecast.csv").read_text()


@pytest.mark.parametrize(
    ("failure", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left on device"), 2)]
)
def test_a_failure_while_writing_leaves_earlier_results_whole(
    cli, marin_folder, tmp_path, monkeypatch, failure, status
):
    def fail(*_):
        raise failure

    (tmp_path / "forecast.csv").write_text("earlier")
    monkeypatch.setattr("bayes_forecast.report.forecast.write_page", fail)
    assert cli("forecast", marin_folder, "--out", tmp_path, "--overwrite")[0] == status
    assert cli("forecast", marin_folder, "--out", tmp_path / "new" / "deeper")[0] == status
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"forecast.csv": "earlier"}


def test_a_bad_sample_is_not_presented_as_a_good_one(cli):
    _, out, _ = cli("forecast", LADDER, *HERO, "--draws", 20)
    assert "Warning: The sampler cannot be trusted" in out
    assert not json.loads(cli("forecast", LADDER, *HERO, "--draws", 20, "--json")[1])["sampler_ok"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ((), "Describe the hero"),
        (("--params", "lots"), "--params"),
        (("--params=-3",), "positive"),
        ((*HERO, "--floor", 2.6), "not below the ladder's lowest loss"),
        ((*HERO, "--prior", "alfa=0.2"), "no prior named 'alfa'"),
        ((*HERO, "--prior", "alpha"), "NAME=LOW..HIGH"),
        ((*HERO, "--model", "nonesuch"), "one of the models"),
        ((*HERO, "--exclude", "d9"), "No run is named 'd9'"),
        ((*HERO, "--every-steps", 100), "--batch-tokens"),
        ((*HERO, "--every-tokens", "1M"), "the limit is 5,000"),
        ((*HERO, "--interval", 0.9), "percentage"),
        ((*HERO, "--warmup-tokens", "20T"), "warm-up"),
        ((*HERO, "--seed", -1), "seed"),
    ],
)
def test_bad_input_gets_one_message_and_no_output(cli, tmp_path, words, complaint):
    status, out, err = cli("forecast", LADDER, *words, "--out", tmp_path / "out")
    assert (status, out, err.count("error:")) == (2, "", 1)
    assert complaint in err
    assert not (tmp_path / "out").exists()


def test_fit_options_are_refused_for_a_saved_fit(cli, marin_folder):
    status, _, err = cli("forecast", marin_folder / "fit.nc", "--floor", 1.5)
    assert status == 2
    assert "--floor needs a new fit" in err


def test_models_lists_variants_and_prints_one(cli):
    assert all(name in cli("models")[1] for name in ("default", "annealing", "per-progress", "textbook"))
    assert 'law = "compute"' in cli("models", "compute")[1]
