import numpy as np
import pytest

import bayes_forecast as bf
from bayes_forecast.model.thinning import MOST_ROWS_IN_ALL, MOST_RUNS, reduce_ladder
from bayes_forecast.model.training_data import select_training_data
from tests.benchmarks.thinning import scattered_ladder
from tests.ladders import simulated_ladder, true_loss


def test_noise_is_measured_on_an_uneven_grid():
    ladder = bf.read_ladder(
        simulated_ladder(checkpoints=2000, noise=0.004).sample(frac=0.3, random_state=0)
    )
    reduction = reduce_ladder(ladder)
    assert reduction.noise == pytest.approx(0.004, rel=0.1)
    assert len(reduction.spikes) == 0


def test_each_run_keeps_a_dozen_rows_and_its_last():
    ladder = bf.read_ladder(simulated_ladder(checkpoints=500))
    kept = reduce_ladder(ladder).kept
    assert list(np.bincount(ladder.run_index[kept])) == [12] * 4
    assert np.count_nonzero(ladder.progress[kept] == 1) == 4


def test_one_low_reading_does_not_make_spikes_of_all_later_ones():
    table = simulated_ladder(checkpoints=100)
    table.loc[50, "loss"] *= 0.9
    table.loc[170, "loss"] *= 1.1
    ladder = bf.read_ladder(table)
    assert list(ladder.checkpoints["loss"][reduce_ladder(ladder).spikes]) == [
        table.loc[170, "loss"]
    ]


@pytest.mark.parametrize("slope", [0.004, 0.05, 0.2])
def test_the_slope_is_measured_despite_a_failed_rung(slope):
    table = simulated_ladder(ratios=(10, 20, 40), checkpoints=1)
    table["loss"] = 3 * (table["params"] * table["tokens"] / 1e18) ** -slope
    table.loc[10, "loss"] *= 2
    assert select_training_data(bf.read_ladder(table)).scaling.slope == pytest.approx(slope)


def test_rungs_of_one_compute_get_the_usual_slope():
    table = (
        simulated_ladder(checkpoints=1)
        .eval("total_tokens = 1e18 / params")
        .eval("tokens = total_tokens")
    )
    assert select_training_data(bf.read_ladder(table)).scaling.slope == 0.05


def test_a_very_large_sweep_is_averaged_and_keeps_its_largest_runs():
    ladder = bf.read_ladder(scattered_ladder(1200, scatter=0.01))
    data = select_training_data(ladder)
    runs, rows = 1 + data.points.merged_runs, ladder.checkpoints.iloc[data.rows]
    assert len(runs) <= MOST_RUNS
    assert runs.sum() == 1200
    assert set(ladder.flops.nlargest(40).index) <= set(data.points.run[runs == 1])
    off = data.log_loss - np.log(
        true_loss(ladder.plans.loc[rows["run"], "params"].to_numpy(), rows["tokens"])
    )
    assert np.std(off * np.sqrt(runs)) == pytest.approx(
        0.01, rel=0.15
    )  # an average's error, not one run's


def test_of_very_many_curves_every_run_keeps_its_end_and_the_largest_its_curve():
    ladder = bf.read_ladder(scattered_ladder(300, checkpoints=10))
    kept = reduce_ladder(ladder).kept
    assert len(kept) <= MOST_ROWS_IN_ALL
    assert np.count_nonzero(ladder.progress[kept] == 1) == 300
    assert np.count_nonzero(ladder.run_index[kept] == ladder.flops.argmax()) == 4
