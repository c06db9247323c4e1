import numpy as np
import pandas as pd
import pytest

from bayes_forecast.runs.runset import Ladder
from bayes_forecast.runs.sweeps import keep_best
from tests.ladders import simulated_ladder

TUNED = simulated_ladder(checkpoints=2, noise=0)


def copies(*changes):
    """The tuned ladder once for each change: a suffix for the names, a factor, and columns."""
    tables = [
        TUNED.assign(run=TUNED["run"] + name, loss=TUNED["loss"] * factor, **more)
        for name, factor, more in changes
    ]
    return pd.concat(tables, ignore_index=True)


SWEEP = copies(
    ("-low", 1.02, {"peak_lr": 1e-3}),
    ("-best", 1, {"peak_lr": 2e-3}),
    ("-high", 1.5, {"peak_lr": 4e-3}),
)


def kept(table, unstated=False, **keywords):
    best = keep_best(Ladder.from_table(table), unstated=unstated, **keywords)
    return {name.rpartition("-")[2] for name in best.plans.index}


def test_the_best_runs_are_kept_and_named_and_the_others_stay_reachable():
    ladder = Ladder.from_table(SWEEP)
    best = keep_best(ladder, unstated=False)
    np.testing.assert_allclose(best.checkpoints["loss"], TUNED["loss"])
    (note,) = best.notes
    assert note.code == "best_of_sweep"
    assert all(name in note for name in [*best.plans.index, "0.002"])
    assert best.sweep is ladder
    assert keep_best(best) is best


def test_a_selection_does_not_bring_the_other_runs_back():
    best = keep_best(Ladder.from_table(SWEEP))
    assert best.without(best.plans.index[-1:]).sweep is None


@pytest.mark.parametrize("setting", ["peak_lr", "batch_tokens", "optimizer/weight_decay"])
def test_two_values_of_any_setting_are_a_sweep(setting):
    assert kept(copies(("-a", 1.05, {setting: 1}), ("-b", 1, {setting: 3}))) == {"b"}


def test_batches_that_round_the_length_are_one_sweep():
    lengths = [
        {"batch_tokens": 2**k * 1e5, "total_tokens": TUNED["total_tokens"] * (1 + k / 1000)}
        for k in range(3)
    ]
    table = copies(("-a", 1.01, lengths[0]), ("-b", 1, lengths[1]), ("-c", 1.02, lengths[2]))
    assert kept(table) == {"b"}


@pytest.mark.parametrize("unstated", [False, True])
def test_seeds_are_no_sweep(unstated):
    seeds = copies(*((f"-{seed}", 1 + seed / 1000, {"peak_lr": 1e-3}) for seed in range(4)))
    assert kept(seeds, unstated) == set("0123")


def test_runs_on_other_data_do_not_compete():
    everything = {"low", "best", "high"}
    assert kept(SWEEP.assign(epochs=SWEEP["peak_lr"] * 1000)) == everything
    assert kept(SWEEP.assign(dataset=SWEEP["peak_lr"].astype(str) + " web")) == everything


def test_a_law_that_reads_the_setting_keeps_every_run():
    assert kept(SWEEP, read=["peak_lr"]) == {"low", "best", "high"}


def test_the_best_setting_is_judged_on_all_its_seeds_and_on_finished_runs():
    lucky = copies(("-lucky", 0.995, {"peak_lr": 1e-3}))
    stopped = copies(("-stopped", 0.5, {"peak_lr": 8e-3})).query("tokens < total_tokens")
    assert kept(pd.concat([SWEEP, lucky, stopped])) == {"best"}


def test_runs_that_state_no_settings_are_a_sweep_only_on_the_users_word():
    silent = SWEEP.drop(columns="peak_lr")
    assert kept(silent) == {"low", "best", "high"}
    assert kept(silent, unstated=True) == {"best"}
