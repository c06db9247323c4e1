import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.runset import RunSet
from tests.ladders import simulated_ladder

TABLE = (
    simulated_ladder(checkpoints=3)
    .eval("depth = params / 1e7")
    .assign(**{"data/name": "web", "seen": range(12)})
)
RUNS = RunSet.from_table(TABLE)


def test_the_table_of_columns_loads_without_numpy():
    code = "import sys, bayes_forecast.runs.columns; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_columns_that_are_constant_in_a_run_travel_with_it():
    assert RUNS.extra_columns == ["depth", "data/name"]
    for again in (
        RunSet.from_dataset(RUNS.to_dataset()),
        RunSet.from_table(RUNS.to_table()),
        RUNS.without([]),
    ):
        pd.testing.assert_frame_equal(again.plans, RUNS.plans)


def test_a_file_from_before_a_column_was_added_loads():
    older = RunSet.from_dataset(RUNS.to_dataset().drop_vars(["epochs", "phases"]).drop_attrs())
    assert older.plans["epochs"].isna().all()
    assert list(older.plans["phases"]) == [""] * 4


def test_a_hero_takes_a_name_and_the_ladders_own_columns():
    hero = plan_hero(RUNS, None, {"params": "7B", "depth": "32", "name": "big"})[0]
    assert plan_hero(RUNS, hero, {"total_tokens": "1T"})[0].plans.at["big", "depth"] == 32
    assert set(hero.checkpoints["run"]) == {"big"}


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"width": 32}, "unknown_column"),
        ({"forked_from": "50M-20x"}, "unknown_column"),
        ({"epochs": 0}, "bad_value"),
        ({"epochs": [1, 2]}, "bad_value"),
        ({"mix_effect": (-0.03, 0), "phase_start_tokens": "800B"}, "bad_value"),
        ({"mix_effect": "-3%..0%"}, "bad_plan"),
        ({"epochs": 4, "unique_tokens": "100B"}, "bad_plan"),
        ({"phase_start_tokens": "2T"}, "bad_plan"),
        ({"total_params": "1B"}, "bad_plan"),
    ],
)
def test_a_plan_that_cannot_be_meant_is_refused(changes, code):
    with pytest.raises(bf.InputError) as caught:
        plan_hero(RUNS, None, {"params": "7B", "total_tokens": "1T"} | changes)
    assert caught.value.code == code


def test_a_what_if_keeps_the_data_set_and_the_sparsity():
    first = {
        "params": "7B",
        "total_params": "70B",
        "total_tokens": "1T",
        "unique_tokens": "250B",
        "epochs": 4,
    }
    hero = plan_hero(RUNS, None, first)[0]
    plan = plan_hero(RUNS, hero, {"params": "14B", "total_tokens": "2T"})[0].plans.iloc[0]
    np.testing.assert_array_equal(
        plan[["total_params", "unique_tokens", "epochs"]].astype(float), [14e10, 25e10, np.nan]
    )
    assert np.isnan(plan_hero(RUNS, hero, {"epochs": 8})[0].plans.at["hero", "unique_tokens"])
