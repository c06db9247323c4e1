import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import bayes_forecast as bf
from bayes_forecast.evaluation.comparison import SCORES, rank, rolling_folds, scored_rows
from bayes_forecast.evaluation.scores import crps
from tests.ladders import MARIN, simulated_ladder


def ranked(**log_scores):
    rows = [
        {"model": model, "scale": scale, **dict.fromkeys(SCORES, score)}
        for model, scores in log_scores.items()
        for scale, score in enumerate(scores)
    ]
    return rank(pd.DataFrame(rows), list(log_scores), seed=0)


def test_crps_matches_the_normal_closed_form():
    draws, truth = norm.ppf((np.arange(4000) + 0.5) / 4000)[:, None], np.array([0.0, 0.7, -3.0])
    exact = truth * (2 * norm.cdf(truth) - 1) + 2 * norm.pdf(truth) - 1 / np.sqrt(np.pi)
    assert crps(draws, truth) == pytest.approx(exact, abs=1e-3)


def test_marin_rolls_upward():
    folds = rolling_folds(bf.read_ladder(MARIN / "ladder.csv"))
    assert [fold.held_out for fold in folds] == [["d1536", "d2048"], ["d2048"]]


def test_no_fold_sees_a_rung_as_large_as_one_it_predicts():
    ladder = bf.read_ladder(
        simulated_ladder(sizes=5e7 * 2.0 ** np.arange(7), ratios=(5, 20, 80), checkpoints=1)
    )
    folds = rolling_folds(ladder)
    assert len(folds) == 4
    for fold in folds:
        assert fold.fitted.flops.max() < 0.9 * ladder.flops[fold.held_out].min()
        assert len(fold.fitted.plans) + len(fold.held_out) == 21


def test_spikes_and_the_start_of_a_run_are_not_scored():
    ladder = bf.read_ladder(MARIN / "ladder.csv")
    rows = scored_rows(ladder, np.array([19]))
    assert (19 in rows, 18 in rows) == (False, True)
    assert ladder.progress[rows].min() >= 0.1


def test_only_a_steady_and_large_gap_is_clear():
    table = ranked(erratic=[6, -2, 6, -2], close=[2.9] * 4, best=[3] * 4, poor=[1, 2, 1, 2])
    assert table.index[0] == "best"
    assert list(table.index[table["clearly_worse"]]) == ["poor"]
    assert table["weight"].sum() == pytest.approx(1)
    assert (
        table.at["best", "weight"] > table.at["close", "weight"] > 10 * table.at["poor", "weight"]
    )


def test_the_difference_from_the_best_has_a_paired_standard_error():
    table = ranked(best=[1, 3, 5, 7], steady=[0, 2, 4, 6], erratic=[1, 3, 1, 3])
    assert list(table["log_score_diff"]) == [0, -1, -2]
    assert list(table["log_score_diff_se"]) == pytest.approx([0, 0, np.sqrt(4 / 3)])
    assert list(table["log_score_se"]) == pytest.approx(np.sqrt([5 / 3, 5 / 3, 1 / 3]))


def test_one_held_out_scale_decides_nothing():
    table = ranked(best=[3], poor=[-5])
    assert not table["clearly_worse"].any()
    assert table["log_score_diff_se"].isna().all()
