import hashlib
import json
import subprocess
import sys

import pandas as pd
import pytest

from bayes_forecast.inference import DEFAULT_SEED
from tests.ladders import MARIN

LADDER = MARIN / "ladder.csv"
HERO = ("--params", "23B", "--total-tokens", "18T")


def test_forecast_prints_its_answer_and_writes_its_files(cli, tmp_path):
    status, out, _ = cli(
        "forecast", LADDER, "--hero", MARIN / "hero.csv", "--interval", 99, "--out", tmp_path
    )
    assert status == 0
    assert hashlib.sha256((tmp_path / "fit.nc").read_bytes()).hexdigest() in out
    table = pd.read_csv(tmp_path / "forecast.csv")
    assert list(table["tokens"]) == list(pd.read_csv(MARIN / "hero.csv")["tokens"])
    assert all(f"{table[name].iloc[-1]:.3f}" in out for name in ("median", "lower_90", "upper_99"))
    ordered = table[
        ["lower_99", "lower_90", "lower_50", "median", "upper_50", "upper_90", "upper_99"]
    ]
    assert (ordered.diff(axis=1).iloc[:, 1:] > 0).all(axis=None)


def test_a_rerun_gives_the_same_numbers_and_another_seed_does_not(cli):
    first, again, other = (
        json.loads(cli("forecast", LADDER, *HERO, "--json", *more)[1])
        for more in ([], [], ["--seed", DEFAULT_SEED + 1])
    )
    assert first == again
    assert other["final"] != first["final"]
    assert other["final"][0]["median"] == pytest.approx(
        first["final"][0]["median"], abs=0.006
    )  # five standard errors


def test_a_saved_fit_answers_what_if_without_pymc(marin_folder, marin_forecast, tmp_path):
    words = [
        "forecast",
        str(marin_folder / "fit.nc"),
        "--total-tokens",
        "15T",
        "--out",
        str(tmp_path),
        "--json",
    ]
    heavy = "{'pymc', 'pytensor', 'nutpie', 'arviz', 'numba'}"
    code = f"import sys, bayes_forecast.cli as c; c.main({words})\n"
    code += f"assert not {heavy} & set(sys.modules)"
    result = json.loads(
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    )
    assert 0 < result["final"][0]["median"] - marin_forecast.final["median"][0] < 0.02


def test_help_imports_nothing_heavy():
    code = "import sys; sys.modules['numpy'] = sys.modules['rich'] = None\n"
    code += "from bayes_forecast.cli import main; main(['--help'])"
    assert (
        b"forecast"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    )


def test_an_earlier_forecast_is_replaced_only_on_request(cli, marin_folder, tmp_path):
    (tmp_path / "forecast.csv").write_text("preregistered")
    assert cli.refusal("forecast", marin_folder, "--out", tmp_path) == "output_exists"
    assert [path.name for path in tmp_path.iterdir()] == ["forecast.csv"]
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
    monkeypatch.setattr("bayes_forecast.report.page.page", fail)
    assert cli("forecast", marin_folder, "--out", tmp_path, "--overwrite")[0] == status
    assert cli("forecast", marin_folder, "--out", tmp_path / "new" / "deeper")[0] == status
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "forecast.csv": "earlier"
    }


def test_a_bad_sample_is_not_presented_as_a_good_one(cli):
    result = json.loads(cli("forecast", LADDER, *HERO, "--draws", 20, "--json")[1])
    (problem,) = (each for each in result["findings"] if each["code"] == "sampler_failed")
    assert (result["sampler_ok"], problem["level"]) == (False, "problem")
    out = " ".join(cli("forecast", LADDER, *HERO, "--draws", 20)[1].split())
    assert out.index(problem["text"]) < out.index(f"{result['final'][0]['median']:.3f}")


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ((), "no_hero"),
        (("--params=-3",), "bad_value"),
        ((*HERO, "--floor", 2.6), "floor_too_high"),
        ((*HERO, "--floor", "1.7..1.2"), "bad_prior"),
        ((*HERO, "--prior", "alfa=0.2"), "unknown_prior"),
        ((*HERO, "--model", "nonesuch"), "unknown_model"),
        ((*HERO, "--exclude", "d9"), "unknown_run"),
        ((*HERO, "--every-steps", 100), "incomplete_plan"),
        ((*HERO, "--every-tokens", "1M"), "too_many_checkpoints"),
        ((*HERO, "--interval", 0.9), "bad_interval"),
        ((*HERO, "--warmup-tokens", "20T"), "bad_plan"),
        ((*HERO, "--seed", -1), "bad_seed"),
        ((*HERO, "--start-date", "2026-03-01"), "incomplete_dates"),
    ],
)
def test_bad_input_gets_its_code_and_no_output(cli, tmp_path, words, code):
    assert cli.refusal("forecast", LADDER, *words, "--out", tmp_path / "out") == code
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("words", [("--params", "lots"), (*HERO, "--prior", "alpha")])
def test_a_flag_that_cannot_be_read_gets_one_message(cli, words):
    status, out, err = cli("forecast", LADDER, *words)
    assert (status, out, len(err.splitlines())) == (2, "", 1)


def test_fit_options_are_refused_for_a_saved_fit(cli, marin_folder):
    assert cli.refusal("forecast", marin_folder / "fit.nc", "--floor", 1.5) == "needs_ladder"


def test_an_out_that_cannot_be_written_is_refused_before_the_fit(cli, tmp_path, monkeypatch):
    monkeypatch.delattr("bayes_forecast.fitting.fit_variant")
    (tmp_path / "file").touch()
    assert (
        cli.refusal("forecast", LADDER, *HERO, "--out", tmp_path / "file" / "out")
        == "unwritable_output"
    )


def test_of_two_commands_with_one_out_only_one_writes(marin_folder, tmp_path):
    words = [
        sys.executable,
        "-m",
        "bayes_forecast",
        "forecast",
        marin_folder,
        "--out",
        tmp_path,
        "--json",
    ]
    rivals = [
        subprocess.Popen([*words, "--total-tokens", n], stdout=subprocess.PIPE)
        for n in ("10T", "12T")
    ]
    results = sorted((json.loads(each.communicate()[0]) for each in rivals), key=len)
    assert results[0]["error"]["code"] == "output_exists"
    assert (
        results[1]["fit_sha256"] == hashlib.sha256((tmp_path / "fit.nc").read_bytes()).hexdigest()
    )


def test_a_hero_has_its_name_and_its_dates(cli, marin_folder):
    dates = ["--tokens-per-day", "100B", "--start-date", "2026-03-01"]
    result = json.loads(
        cli("forecast", marin_folder, "--name", "Big", "--total-tokens", "10T", *dates, "--json")[1]
    )
    assert [(row["run"], row["date"]) for row in result["final"]] == [("Big", "2026-06-09 00:00")]


def test_a_column_can_be_named(cli, tmp_path):
    pd.read_csv(LADDER).rename(columns={"total_tokens": "how long"}).to_csv(
        tmp_path / "ladder.csv", index=False
    )
    named = cli(
        "forecast", tmp_path / "ladder.csv", *HERO, "--column", "total_tokens=how long", "--json"
    )[1]
    assert (
        json.loads(named)["final"]
        == json.loads(cli("forecast", LADDER, *HERO, "--json")[1])["final"]
    )


def test_models_lists_variants_and_prints_one(cli):
    assert all(
        name in cli("models")[1]
        for name in ("default", "classic", "annealing", "per-progress", "textbook")
    )
    assert 'law = "compute"' in cli("models", "compute")[1]


def test_a_plans_column_that_changes_along_the_run_is_named(cli, marin_folder, tmp_path):
    plan = pd.read_csv(MARIN / "hero.csv")
    codes = []
    for table in (plan, plan.assign(context=range(len(plan)))):
        table.to_csv(tmp_path / "plan.csv", index=False)
        notes = json.loads(
            cli("forecast", marin_folder, "--hero", tmp_path / "plan.csv", "--json")[1]
        )["notes"]
        codes.append("unused_columns" in {note["code"] for note in notes})
    assert codes == [False, True]


def test_a_rung_without_its_b_is_refused(cli, tmp_path):
    rows = "s,70M,1.4B,3.71\nm,160M,3.2B,3.35\nl,410M,8.2,3.02\nxl,1B,20B,2.77\nxxl,1.4B,28B,2.69\n"
    (tmp_path / "ladder.csv").write_text(f"run,params,total_tokens,loss\n{rows}")
    assert (
        cli.refusal("forecast", tmp_path / "ladder.csv", "--params", "7B") == "tokens_implausible"
    )


def test_phases_are_checked_against_the_ladder_and_for_absolute_rates(cli, marin_folder):
    def codes(phases):
        return {
            note["code"]
            for note in json.loads(cli("forecast", marin_folder, "--phases", phases, "--json")[1])[
                "notes"
            ]
        }

    assert "unlike_schedule" in codes("warmup until=1%; stable until=80%; decay")
    assert "unlike_schedule" not in codes("warmup until=1%; decay lr=0.05")
    absolute = "warmup until=1%; stable until=80% lr=3e-4; decay lr=3e-5"
    assert cli.refusal("forecast", marin_folder, "--phases", absolute) == "bad_phases"
