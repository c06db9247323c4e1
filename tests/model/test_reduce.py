import numpy as np
import pytest

import bayes_forecast as bf
from bayes_forecast.model.training_data import reduce_ladder
from tests.ladders import simulated_ladder


def test_noise_is_measured_on_an_uneven_grid():
    ladder = bf.read_ladder(simulated_ladder(checkpoints=2000, noise=0.004).sample(frac=0.3, random_state=0))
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
    assert list(ladder.checkpoints["loss"][reduce_ladder(ladder).spikes]) == [table.loc[170, "loss"]]
