"""The sign-off says what its parts say, and what it could not assess."""

import json

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.files import sha256
from bayes_forecast.fitting import laplace_fit
from tests.accuracy.simulation import scored_ladder
from tests.ladders import MARIN, simulated_ladder
from tests.tuning.sweeps import best_rate, simulated_sweep

HERO = {"params": "7B", "total_tokens": "1T"}


def quick_fit(table):
    return laplace_fit(bf.load_model("default"), bf.read_ladder(table))


def statuses(signoff):
    return {name: reply["status"] for name, reply in signoff.to_dict()["answers"].items()}


@pytest.fixture(scope="module")
def grid_fit():
    """A ladder that varies both size and tokens."""
    return quick_fit(simulated_ladder(np.geomspace(5e7, 2e9, 6), np.geomspace(5, 320, 5), 1, 0.002))


def test_the_command_writes_one_page_beside_the_forecasts_own_fit(
    cli, marin_folder, marin_forecast, tmp_path
):
    status, out, _ = cli("signoff", marin_folder, "--out", tmp_path, "--json")
    result = json.loads(out)
    assert status == 0
    assert {path.name for path in tmp_path.iterdir()} == {"signoff.html", "fit.nc"}
    assert result["fit_sha256"] == sha256(tmp_path / "fit.nc")
    assert result["fit_sha256"] in (tmp_path / "signoff.html").read_text()
    assert result["forecast"]["final"] == marin_forecast.to_dict()["final"]
    assert bf.forecast(bf.load(tmp_path)).table.equals(marin_forecast.table)
    assert {name: reply["status"] for name, reply in result["answers"].items()} == {
        "loss": "forecast",
        "scores": "not_assessed",
        "size": "caution",  # all rungs have one ratio of tokens to parameters
        "learning_rate": "not_assessed",
        "trust": "good",
    }
    assert (len(result["risks"]), result["accuracy"]) == (3, None)


def test_scores_beside_the_loss_are_found_and_the_loss_is_the_forecasts(cli, tmp_path):
    ladder = scored_ladder().drop(columns="acc_mmlu")
    signoff = bf.signoff(ladder, draws=100, **HERO)
    alone = bf.forecast(bf.fit(ladder, draws=100), **HERO)
    mean = signoff.accuracy.final.set_index("task").loc["mean"]
    answer = signoff.to_dict()["answers"]["scores"]["answer"]
    assert all(f"{mean[name]:.1%}" in answer for name in ("median", "lower_90", "upper_90"))
    pd.testing.assert_frame_equal(signoff.forecast.table, alone.table)

    bf.save(signoff.accuracy, tmp_path)
    again = json.loads(cli("signoff", tmp_path / "accuracy.nc", "--json")[1])
    assert again["answers"]["scores"]["answer"] == answer


def test_scores_that_were_asked_for_are_not_skipped():
    with pytest.raises(bf.InputError):
        bf.signoff(MARIN / "ladder.csv", task="mmlu", **HERO)


def test_the_best_size_passes_and_one_far_from_it_fails(grid_fit):
    best = bf.allocate(grid_fit, total_flops=1e22).best["median"]
    sizes = []
    for factor in (1, 1 / 30):
        plan = {"params": best["params"] * factor, "total_tokens": best["total_tokens"] / factor}
        sizes.append(statuses(bf.signoff(grid_fit, **plan))["size"])
    assert sizes == ["good", "bad"]


def test_a_sweep_beside_the_ladder_judges_the_planned_rate(grid_fit):
    plan = {"params": 2e9, "total_tokens": 4e10, "peak_lr": 32 * best_rate(2e9)}
    signoff = bf.signoff(grid_fit, sweep=simulated_sweep(), **plan)
    assert statuses(signoff)["learning_rate"] == "bad"
    assert "may_diverge" in [risk.code for risk in signoff.risks]
    assert "setting_not_in_forecast" in [note.code for note in signoff.warnings]


def test_a_problem_denies_trust_and_is_the_first_risk():
    with pytest.warns(bf.ForecastWarning):
        signoff = bf.signoff(MARIN / "ladder.csv", draws=20, params="23B", total_tokens="18T")
    first = next(finding for finding in signoff.findings if finding.level == "problem")
    assert (statuses(signoff)["trust"], signoff.to_dict()["ok"]) == ("bad", False)
    assert signoff.risks[0].code == first.code


def test_a_hero_unlike_the_ladder_comes_before_the_standing_risks(marin_fit):
    signoff = bf.signoff(marin_fit, params="23B", total_tokens="18T", schedule="constant")
    codes = [risk.code for risk in signoff.risks]
    assert codes.index("unlike_schedule") < codes.index("extrapolation")


def test_a_hero_beyond_any_backtest_is_trusted_only_with_care(marin_fit):
    page = bf.signoff(marin_fit, params="535B", total_tokens="18T")
    assert page.to_dict()["answers"]["trust"]["status"] == "caution"
    assert {"beyond_backtests", "extrapolation"} & {risk.code for risk in page.risks} == {
        "beyond_backtests"
    }


def test_a_part_that_the_ladder_does_not_allow_is_named():
    table = simulated_ladder(np.geomspace(5e7, 2e9, 6), [20], 1, 0.002)
    table["total_flops"] = 6 * table["params"] * table["total_tokens"]
    signoff = bf.signoff(table[["run", "total_flops", "loss"]], total_flops=1e22, draws=100)
    assert (signoff.allocation, signoff.skipped["allocation"].code) == (None, "compute_only")
    assert statuses(signoff)["size"] == "not_assessed"


def test_no_hero_is_refused_before_the_fit(cli, monkeypatch):
    monkeypatch.delattr("bayes_forecast.fitting.fit_variant")
    assert cli.refusal("signoff", MARIN / "ladder.csv") == "no_hero"
