import json

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.intervals import summarise
from bayes_forecast.multimetric.mean import with_mean
from tests.ladders import MARIN

NAMES = ["loss_web", "loss_code", "loss_books"]


def test_each_metric_is_forecast_as_it_would_be_alone(domains, forecasts):
    alone = bf.forecast(
        bf.fit(domains, metric="loss_code"), MARIN / "hero.csv", every_steps=10_000
    ).table
    table = forecasts.table
    assert list(table) == ["metric", *alone] and list(table["metric"].unique()) == [*NAMES, "mean"]
    assert (
        table[table["metric"] == "loss_code"]
        .drop(columns="metric")
        .reset_index(drop=True)
        .equals(alone)
    )


@pytest.mark.parametrize("rho", [0.0, 0.6, 1.0])
def test_the_mean_of_gaussians_has_the_width_that_their_correlation_gives(rho):
    draws = np.random.default_rng(0).standard_normal((200_000, 1))
    tables = {
        "a": pd.DataFrame(summarise(2 + 0.1 * draws)),
        "b": pd.DataFrame(summarise(4 + 0.2 * draws)),
    }
    correlation = pd.DataFrame([[1, rho], [rho, 1]], index=list(tables), columns=list(tables))
    mean = with_mean(tables, correlation, seed=1).iloc[-1]
    assert mean["median"] == pytest.approx(3, abs=0.002)
    assert mean["upper_90"] - 3 == pytest.approx(1.645 * np.sqrt(0.05 + 0.04 * rho) / 2, rel=0.05)


def test_the_mean_is_taken_where_every_metric_has_the_same_checkpoint():
    draws = np.random.default_rng(0).standard_normal((1000, 1))

    def table(tokens, losses):
        return pd.DataFrame({"run": "hero", "tokens": tokens, **summarise(losses + 1e-4 * draws)})

    tables = {
        "a": table([1e9, 2e9, 3e9], np.array([3.0, 2.8, 2.6])),
        "b": table([2e9, 2.5e9, 3e9], np.array([1.8, 1.7, 1.6])),
    }
    correlation = pd.DataFrame(np.eye(2), index=list(tables), columns=list(tables))
    both = with_mean(tables, correlation, seed=1)
    mean = both[both["metric"] == "mean"]
    assert len(both) == 8
    assert list(mean["tokens"]) == [2e9, 3e9]
    assert list(mean["median"]) == pytest.approx([2.3, 2.1], abs=1e-3)


def test_metrics_that_were_issued_for_different_heroes_have_no_mean(fitted):
    lengths = {"loss_web": "18T", "loss_code": "9T"}
    fits = {
        name: bf.forecast(fitted[name], params="23B", total_tokens=length).fit
        for name, length in lengths.items()
    }
    with pytest.raises(bf.InputError) as refusal:
        bf.forecast_metrics(bf.MetricsFit("loss_*", fits, {}))
    assert refusal.value.code == "unlike_checkpoints"


def test_the_issued_mean_needs_no_model(forecasts, folder, monkeypatch):
    monkeypatch.setattr("bayes_forecast.model.REVISION", -1)
    monkeypatch.setattr("bayes_forecast.multimetric.mean.USUAL_WEIGHT", 1)
    again = bf.forecast_metrics(bf.load(folder))
    pd.testing.assert_frame_equal(again.table, forecasts.table, check_exact=True)


def test_the_correlation_follows_the_ladder_without_trusting_four_rungs(forecasts):
    correlation = forecasts.correlation["loss_web"]
    assert correlation["loss_books"] < correlation["loss_code"] < 0.9
    assert correlation["loss_code"] > 0.75 and correlation["loss_books"] > 0


def test_one_file_holds_every_metric_and_serves_without_a_refit(
    cli, forecasts, folder, tmp_path, monkeypatch
):
    monkeypatch.delattr("bayes_forecast.fitting.fit_variant")
    status, out, _ = cli("forecast", folder / "fit.nc", "--out", tmp_path / "again", "--json")
    assert status == 0 and json.loads(out)["metrics"] == NAMES
    assert (tmp_path / "again/forecast.csv").read_text() == (folder / "forecast.csv").read_text()
    bf.save(bf.load(folder), tmp_path / "copy.nc")
    assert bf.forecast(bf.load(tmp_path / "copy.nc")["loss_web"]).table.equals(
        forecasts.forecasts["loss_web"].table
    )


def test_a_name_or_a_pattern_picks_from_the_saved_metrics(cli, folder):
    assert (
        json.loads(cli("forecast", folder, "--metric", "loss_code", "--json")[1])["metric"]
        == "loss_code"
    )
    assert (
        json.loads(cli("forecast", folder, "--metric", "loss_*b*", "--json")[1])["metrics"]
        == NAMES[::2]
    )
    assert cli.refusal("diagnose", folder) == "several_metrics"
    assert cli.refusal("forecast", folder, "--metric", "loss_math") == "unknown_metric"


def test_a_failed_fit_is_reported_and_the_others_are_kept(cli, domains, tmp_path):
    one_rung = domains["loss_web"].where(domains["run"] == domains["run"][0])
    domains.assign(loss_books=one_rung).to_csv(tmp_path / "ladder.csv", index=False)
    # The floor is above all that loss_code reached.
    hero = ["--params", "23B", "--total-tokens", "18T", "--floor", 1.6, "--draws", 50, "--json"]
    status, out, _ = cli(
        "forecast", tmp_path / "ladder.csv", "--metric", "loss_*", *hero, "--out", tmp_path / "out"
    )
    assert (
        status,
        [each["code"] for each in json.loads(out)["findings"]].count("metric_failed"),
    ) == (0, 2)
    saved = bf.load(tmp_path / "out")
    assert list(saved.fits) == ["loss_web"] and set(saved.failures) == {"loss_code", "loss_books"}
    assert saved.failures["loss_code"].code == "floor_too_high"


def test_when_every_fit_fails_the_cause_is_raised(domains):
    with pytest.raises(bf.InputError) as refusal:
        bf.fit_metrics(domains, floor=50)
    assert refusal.value.code == "floor_too_high"
