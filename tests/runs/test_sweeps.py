import numpy as np
import pandas as pd

from bayes_forecast.runs.runset import Ladder
from bayes_forecast.runs.sweeps import keep_best, sweep_finding
from tests.ladders import simulated_ladder

TUNED = simulated_ladder(checkpoints=2, noise=0)


def copies(*changes):
    """The tuned ladder once for each change, which is a suffix for the names, a factor on the loss, and columns."""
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


def kept(table):
    return {name.rpartition("-")[2] for name in keep_best(Ladder.from_table(table)).plans.index}


def test_a_sweep_is_a_problem_until_the_best_are_kept():
    ladder = Ladder.from_table(SWEEP)
    assert (sweep_finding(ladder).code, sweep_finding(ladder).level) == ("sweep", "problem")
    best = keep_best(ladder)
    np.testing.assert_allclose(best.checkpoints["loss"], TUNED["loss"])
    assert sweep_finding(best) is None
    assert [note.code for note in best.notes] == ["best_of_sweep"]


def test_batches_that_round_the_length_are_one_sweep():
    lengths = [
        {"batch_tokens": 2**k * 1e5, "total_tokens": TUNED["total_tokens"] * (1 + k / 1000)}
        for k in range(3)
    ]
    table = copies(("-a", 1.01, lengths[0]), ("-b", 1, lengths[1]), ("-c", 1.02, lengths[2]))
    assert sweep_finding(Ladder.from_table(table)).code == "sweep"
    assert kept(table) == {"b"}


def test_seeds_and_other_data_are_no_sweep():
    seeds = copies(*((f"-{seed}", 1 + seed / 1000, {"peak_lr": 1e-3}) for seed in range(4)))
    assert sweep_finding(Ladder.from_table(seeds)) is None
    assert kept(seeds) == set("0123")
    assert sweep_finding(Ladder.from_table(SWEEP.assign(epochs=SWEEP["peak_lr"] * 1000))) is None


def test_the_best_setting_is_judged_on_all_its_seeds_and_on_finished_runs():
    lucky = copies(("-lucky", 0.995, {"peak_lr": 1e-3}))
    stopped = copies(("-stopped", 0.5, {"peak_lr": 8e-3})).query("tokens < total_tokens")
    assert kept(pd.concat([SWEEP, lucky, stopped])) == {"best"}


def test_without_settings_each_run_is_one():
    assert kept(SWEEP.drop(columns="peak_lr")) == {"best"}
