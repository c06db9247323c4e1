import json

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from tests.decisions.conftest import codes, quick_fit
from tests.ladders import MARIN

HERO = {"params": 1e10, "total_tokens": 2e11}


@pytest.mark.parametrize(
    ("column", "expected"), [("lower_90", 0.05), ("median", 0.5), ("upper_90", 0.95)]
)
def test_the_probability_agrees_with_the_forecast(marin_forecast, column, expected):
    result = bf.target(marin_forecast.fit, loss=marin_forecast.final[column].item())
    assert result.final["probability"].item() == pytest.approx(expected, abs=1e-3)
    assert result.table["probability"].is_monotonic_increasing
    assert result.table["probability"].iloc[-1] == result.final["probability"].item()


def test_the_checkpoint_is_where_the_forecast_passes_the_target(marin_fit):
    plan = {"params": "23B", "total_tokens": "18T", "batch_tokens": "18M", "every_tokens": "180B"}
    table = bf.forecast(marin_fit, **plan).table
    when = bf.target(marin_fit, loss=table["median"][39], **plan).when.set_index("quantity")
    assert when.loc["progress", "median"] == pytest.approx(0.4, abs=0.02)
    assert when.loc["progress", "lower_90"] < 0.35 and when.loc["progress", "upper_90"] > 0.45
    assert when.loc["step", "median"] == pytest.approx(1e6 * when.loc["progress", "median"])


@pytest.mark.parametrize("name", ["marin_fit", "combination", "compute_only_fit"])
def test_the_run_that_is_needed_has_the_probability_asked_for(request, name):
    fit = request.getfixturevalue(name)
    plan = {"total_flops": 30 * fit.ladder.flops.max()}
    loss = bf.forecast(fit, **plan).final["median"].item()
    needed = bf.target(fit, loss=loss, probability=0.8, **plan).needed
    assert list(needed["scaling"]) == (
        ["both"] if name == "compute_only_fit" else ["both", "tokens", "best"]
    )
    as_planned = needed[needed["scaling"] != "best"]
    assert (as_planned["times_hero"] > 1).all()
    assert np.allclose(as_planned["median"], plan["total_flops"], rtol=0.1)
    for _, row in needed[["params", "total_tokens", "total_flops"]].iterrows():
        assert bf.target(fit, loss=loss, **row.dropna()).final[
            "probability"
        ].item() == pytest.approx(0.8, abs=0.04)  # five standard errors


def test_a_loss_below_the_floor_is_out_of_reach(grid_fit):
    result = bf.target(grid_fit, loss=0.5, **HERO)
    answer = result.to_dict()
    assert answer["when"] == [] and {row["total_flops"] for row in answer["needed"]} == {None}
    assert result.final["probability"].item() == 0


def test_so_is_one_just_below_a_pinned_floor(grid):
    result = bf.target(quick_fit(grid, floor=2.0), loss=1.999, params="100B", total_tokens="10T")
    assert result.final["probability"].item() == result.by_compute["probability"].max() == 0


def test_a_cap_on_data_puts_a_target_out_of_reach_of_a_longer_run(exact_fit):
    loss = 0.97 * bf.forecast(exact_fit, **HERO).final["median"].item()
    free, capped = (
        bf.target(exact_fit, loss=loss, unique_tokens=cap, **HERO) for cap in (None, 2e10)
    )
    longer = [
        result.needed.set_index("scaling").at["tokens", "total_flops"] for result in (free, capped)
    ]
    assert np.isfinite(longer).tolist() == [True, False] and "data_capped" in codes(
        capped.assumptions
    )


def test_dates_follow_the_pace(marin_forecast):
    result = bf.target(marin_forecast.fit, loss=2.3, tokens_per_day="100B", start_date="2026-01-01")
    days = (pd.Timestamp(result.dates.at[0, "median"]) - pd.Timestamp("2026-01-01")) / pd.Timedelta(
        days=1
    )
    assert days == pytest.approx(
        result.when.set_index("quantity").at["tokens", "median"] / 1e11, abs=0.01
    )


def test_a_live_log_gives_the_tracked_answer_between_checkpoints(
    marin_forecast, cli, marin_folder, tmp_path
):
    live = pd.read_csv(MARIN / "as_logged.csv").query("step < 200_000")
    tracking = bf.track(marin_forecast.fit, live)
    end = bf.target(marin_forecast.fit, loss=tracking.final["median"].item(), live=live)
    assert end.final["probability"].item() == pytest.approx(0.5, abs=5 * np.sqrt(2 * 0.25 / 4000))
    assert end.table["tokens"].iloc[0] == tracking.evaluations["tokens"].max() and end.needed.empty
    # The plan has no checkpoint from 65% to its end.
    place = tracking.outlook.iloc[(tracking.outlook["progress"] - 0.8).abs().argmin()]
    live.to_csv(tmp_path / "live.csv", index=False)
    words = [
        "--live",
        tmp_path / "live.csv",
        "--tokens-per-day",
        "100B",
        "--start-date",
        "2026-01-01",
        "--json",
    ]
    answer = json.loads(
        cli("target", marin_folder, "--loss", place["median"], *words, "--out", tmp_path)[1]
    )
    when = pd.DataFrame(answer["when"]).set_index("quantity")
    assert when.at["progress", "median"] == pytest.approx(place["progress"], abs=0.02)
    days = (pd.Timestamp(answer["dates"][0]["median"]) - pd.Timestamp("2026-01-01")) / pd.Timedelta(
        days=1
    )
    assert days == pytest.approx(when.at["tokens", "median"] / 1e11, abs=0.01)


def test_an_open_alarm_is_a_problem_for_the_target(marin_forecast):
    live = pd.read_csv(MARIN / "as_logged.csv").query("step < 200_000")
    live.loc[live.index[-6:], "loss"] += 0.5
    with pytest.warns(bf.ForecastWarning) as caught:
        bf.target(marin_forecast.fit, loss=2.05, live=live)
    assert "open_alarm" in [each.message.code for each in caught]


def test_a_target_that_the_ladder_has_passed_is_questioned(grid_fit):
    assert "target_passed" in codes(bf.target(grid_fit, loss=20, **HERO).warnings)


def test_a_long_stretch_without_checkpoints_is_pointed_out(marin_forecast):
    assert "checkpoint_gap" in codes(bf.target(marin_forecast.fit, loss=2.05).warnings)
    assert "checkpoint_gap" not in codes(
        bf.target(marin_forecast.fit, loss=2.05, every_tokens="1T").warnings
    )


def test_each_run_of_a_plan_has_its_own_answer(marin_fit):
    plan = pd.DataFrame(
        {"run": ["big", "small"], "params": [2e10, 4e9], "total_tokens": [1.6e13, 3e12]}
    )
    result = bf.target(marin_fit, plan, loss=2.15)
    big, small = result.final["probability"]
    assert big > 0.9 and small < 0.1 and set(result.needed["run"]) == {"big", "small"}


def test_it_agrees_with_allocate_on_a_hero_that_is_badly_split(grid_fit):
    hero = {"params": 5e8, "total_tokens": 2e12}
    best = bf.allocate(grid_fit, **hero).best["median"]
    result = bf.target(grid_fit, loss=best["loss"], probability=0.5, **hero)
    times = result.needed.set_index("scaling")["times_hero"]
    assert times["best"] == pytest.approx(1, rel=0.1) and times["both"] > 2
    (split,) = result.best_split.itertuples()
    assert split.params == pytest.approx(best["params"], rel=1e-3)
    assert split.probability == pytest.approx(0.5, abs=0.06)
    assert f"{split.probability:.0%}" in repr(result)
