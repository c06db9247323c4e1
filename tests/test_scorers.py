"""The benchmarks' scorers give the figures that one works out by hand."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.benchmarks import score, score_accuracy, score_reach, score_sweeps, scoring

SPREAD = {"lower_90": 1.0, "lower_50": 1.5, "median": 2.0, "upper_50": 2.5, "upper_90": 3.0}


def point(value):
    return dict.fromkeys(scoring.QUANTILES, value)


def test_the_score_is_twice_the_mean_pinball_loss():
    # At 2.5 the five losses are 0.075, 0.25, 0.25, 0 and 0.025, with a mean of 0.12.
    expected = {"error": 20, "score": 9.6, "in_50": 100, "in_90": 100, "width_90": 80}
    assert score.judge(2.5, SPREAD) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("truth", "in_50", "in_90"),
    [(0.9, 0, 0), (1.0, 0, 100), (1.5, 100, 100), (2.6, 0, 100), (3.1, 0, 0)],
)
def test_an_interval_covers_its_ends_and_nothing_beyond(truth, in_50, in_90):
    figures = score.judge(truth, SPREAD)
    assert (figures["in_50"], figures["in_90"]) == (in_50, in_90)


def test_crossed_quantiles_are_refused():
    with pytest.raises(ValueError, match="ordered"):
        score.judge(2.0, SPREAD | {"median": 2.6})


def test_accuracy_is_scored_in_points():
    expected = {"error": 10, "score": 10, "in_50": 0, "in_90": 0, "width_90": 0}
    assert score_accuracy.judge(0.5, point(0.6)) == pytest.approx(expected)


def test_runs_count_alike_and_early_or_seen_checkpoints_do_not():
    checkpoints = [("a", 5), ("a", 50), ("a", 100), ("b", 100)]
    hero = [
        {"run": run, "tokens": tokens, "total_tokens": 100, "loss": 2.0}
        for run, tokens in checkpoints
    ]
    forecast = [point(3.0), point(2.02), point(2.06), point(2.2)]  # off by 50, 1, 3 and 10%
    unseen = score.summarise(hero, forecast, seen=0)
    assert unseen["error"] == pytest.approx((2 + 10) / 2)
    assert unseen["early_in_90"] == 0
    assert score.summarise(hero, forecast, seen=0.5)["error"] == pytest.approx((3 + 10) / 2)


def test_families_count_alike(tmp_path):
    errors = {tmp_path / "a-1": 1, tmp_path / "a-2": 3, tmp_path / "b": 10}
    record = tmp_path / "figures.json"
    status = scoring.score_cases(errors, lambda case: {"error": errors[case]}, ["error"], record)
    assert status == 0
    assert json.loads(record.read_text())["overall"] == {"error": (2 + 10) / 2}


def test_reach_averages_checkpoints_then_runs_then_cases_then_families():
    checkpoints = [
        ("a", "a-1", "x", 1),
        ("a", "a-1", "x", 3),  # run x: 2
        ("a", "a-1", "y", 6),  # case a-1: 4
        ("a", "a-2", "x", 8),  # family a: 6
        ("b", "b", "x", 20),
    ]
    rows = pd.DataFrame(checkpoints, columns=["family", "case", "run", "miss"])
    figures = score_reach.summarise(rows.assign(outcome=100, **point(100 - rows["miss"])))
    assert figures[["error", "signed", "score"]].tolist() == pytest.approx([13, -13, 13])
    assert figures["families"] == 2


def bowl():
    """Runs whose loss rises by 1% for each squared octave from a rate of 2^-8."""
    return [{"peak_lr": 2.0**octave, "loss": 100 + (octave + 8) ** 2} for octave in range(-10, -5)]


def test_a_grid_finds_the_bottom_of_a_bowl_and_the_regret_of_missing_it():
    grid = score_sweeps.Grid(bowl())
    assert grid.best == pytest.approx([-8, 0])
    figures = score_sweeps.judge(grid, {"peak_lr": point(2**-6.5)})
    assert figures["regret"] == pytest.approx(1.5**2, abs=0.01)
    assert figures["lr_error"] == pytest.approx(1.5)
    assert figures["score"] == pytest.approx(1.5)
    assert figures["diverged"] == 0


def test_halfway_to_a_diverged_run_is_an_even_chance_of_diverging():
    grid = score_sweeps.Grid([*bowl(), {"peak_lr": 2.0**-5, "loss": ""}])
    regret, diverged = grid.regret(np.array([-5.5, 0]))
    assert diverged == pytest.approx(50)
    # The last healthy run is 4% above the best, and a divergence costs 10%.
    assert regret == pytest.approx((4 + 10) / 2, abs=0.01)
