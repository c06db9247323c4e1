import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf

HERO = {"params": 1e10, "total_tokens": 2e11}


@pytest.mark.parametrize(("column", "expected"), [("lower_90", 0.05), ("median", 0.5), ("upper_90", 0.95)])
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
    assert list(needed["scaling"]) == (["both"] if name == "compute_only_fit" else ["both", "tokens"])
    assert (needed["times_hero"] > 1).all() and np.allclose(needed["median"], plan["total_flops"], rtol=0.1)
    for _, row in needed[["params", "total_tokens", "total_flops"]].iterrows():
        assert bf.target(fit, loss=loss, **row.dropna()).final["probability"].item() == pytest.approx(0.8, abs=0.025)


def test_a_loss_below_the_floor_is_out_of_reach(grid_fit):
    result = bf.target(grid_fit, loss=0.5, **HERO)
    answer = result.to_dict()
    assert answer["when"] == [] and {row["total_flops"] for row in answer["needed"]} == {None}
    assert "under 1%" in repr(result)


def test_a_target_that_the_ladder_has_passed_is_questioned(grid_fit):
    assert "Is the unit the same?" in repr(bf.target(grid_fit, loss=20, **HERO))


def test_a_long_stretch_without_checkpoints_is_pointed_out(marin_forecast):
    assert "no checkpoint between 65% and 100%" in repr(bf.target(marin_forecast.fit, loss=2.05))
    assert "no checkpoint" not in repr(bf.target(marin_forecast.fit, loss=2.05, every_tokens="1T"))


def test_each_run_of_a_plan_has_its_own_answer(marin_fit):
    plan = pd.DataFrame({"run": ["big", "small"], "params": [2e10, 4e9], "total_tokens": [1.6e13, 3e12]})
    result = bf.target(marin_fit, plan, loss=2.15)
    big, small = result.final["probability"]
    assert big > 0.9 and small < 0.1 and set(result.needed["run"]) == {"big", "small"}
