"""The checks that go with every forecast, on Marin's ladder with one fault put in."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.checks.findings import quick_findings
from bayes_forecast.inference.laplace import fit_laplace, screened_model
from bayes_forecast.model.error_models import Predictive
from bayes_forecast.model.features import points_of
from tests.ladders import MARIN, simulated_ladder

LADDER = pd.read_csv(MARIN / "ladder.csv")
PROGRESS = LADDER["tokens"] / LADDER["total_tokens"]
FIRST_ROWS, LAST_ROWS = LADDER.groupby("run").head(1).index, LADDER.groupby("run").tail(1).index


def scaled(where, factor):
    return LADDER.assign(loss=LADDER["loss"] * np.where(where, factor, 1))


def doubts(fit, *topics):
    return [each for each in quick_findings(fit) if each.level != "ok" and each.topic in topics]


def test_a_healthy_ladder_has_no_problem(marin_fit):
    assert doubts(marin_fit, "sampler", "rungs", "spikes") == []


def test_one_ratio_of_tokens_to_size_cannot_separate_the_exponents(marin_fit):
    (note,) = doubts(marin_fit, "identification")
    assert "790 tokens a parameter, so the size and data exponents cannot be separated" in note.text
    assert doubts(bf.fit(simulated_ladder(ratios=(10, 80), checkpoints=5)), "identification") == []


def test_a_law_with_one_exponent_has_none_to_separate():
    assert doubts(bf.fit(LADDER, model="compute"), "identification") == []


@pytest.mark.parametrize(
    ("run", "factor", "cause"), [("d768", 1.06, "too small"), ("d1536", 1.04, "diverged"), ("d1024", 0.95, "counted")]
)
def test_an_off_trend_rung_is_named_and_its_neighbours_are_not(run, factor, cause):
    (found,) = doubts(bf.fit(scaled(LADDER["run"] == run, factor)), "rungs")
    assert found.level == "problem"
    assert found.text.startswith(f"{run} is off trend")
    assert cause in found.text
    assert f"--exclude {run}" in found.remedy


def test_a_wild_final_loss_is_named_among_many():
    table = simulated_ladder(ratios=(10, 20, 40, 80), checkpoints=1)
    table.loc[table["run"] == "150M-20x", "loss"] *= 1.5
    (found,) = doubts(bf.fit(table), "rungs")
    assert (found.level, found.text.split()[0]) == ("problem", "150M-20x")


def test_a_diverged_run_is_named_with_the_place():
    table = scaled((LADDER["run"] == "d1024") & (PROGRESS > 0.52), 0.6 + PROGRESS)
    (found,) = doubts(bf.fit(table), "rungs", "spikes")
    assert (found.level, found.text.split(":")[0]) == ("problem", "Diverged, leaving its course for good")
    assert "d1024 at 55%" in found.text


@pytest.mark.parametrize("row", LAST_ROWS)
def test_a_spike_on_a_last_row_is_a_problem(row):
    (found,) = doubts(bf.fit(scaled(LADDER.index == row, 1.05)), "rungs", "spikes")
    assert found.level == "problem"
    assert f"last checkpoint of {LADDER['run'][row]}" in found.text


def test_a_spike_that_passed_is_named_and_leaves_the_hero_alone(marin_forecast):
    fit = bf.fit(scaled((LADDER["run"] == "d2048") & np.isclose(PROGRESS, 0.7, atol=0.01), 1.05))
    (found,) = doubts(fit, "rungs", "spikes")
    assert (found.level, "d2048 at 70%" in found.text) == ("note", True)
    final = bf.forecast(fit, MARIN / "hero.csv").final["median"].item()
    assert final == pytest.approx(marin_forecast.final["median"].item(), rel=0.005)


def test_no_mid_run_spike_moves_the_hero_by_half_a_percent(marin_forecast):
    """At the posterior's mode, which makes every checkpoint affordable and leaves no sampling error."""

    def final_loss(table):
        model = screened_model(bf.load_model(), bf.read_ladder(table))
        end = points_of(model.data.scaling, marin_forecast.hero)[[-1]]
        return np.exp(Predictive(model, model.prior.values(fit_laplace(model).mode[None]), end).mean.item())

    moved = [final_loss(scaled(LADDER.index == row, 1.05)) for row in LADDER.index.drop([*FIRST_ROWS, *LAST_ROWS])]
    assert moved == pytest.approx([final_loss(LADDER)] * 69, rel=0.005)


def test_two_rungs_are_not_declared_on_trend():
    (note,) = doubts(bf.fit(LADDER, exclude=["d768", "d1024"]), "rungs")
    assert "cannot be checked" in note.text


def test_the_checks_need_no_heavy_library(marin_folder):
    script = "import sys, bayes_forecast as bf; bf.forecast(bf.load(sys.argv[1])).findings; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script, marin_folder], capture_output=True, text=True, check=True)
    assert "bayes_forecast.checks.off_trend" in loaded.stdout
    assert not {"arviz", "arviz_stats", "pymc", "scipy.stats", "scipy.linalg"} & set(loaded.stdout.split())
