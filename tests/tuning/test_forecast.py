"""A forecast from a sweep counts the cost of the hero's own setting."""

from dataclasses import replace

import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.tuning import posterior
from tests.tuning.sweeps import best_rate, excess, simulated_sweep
from tests.tuning.test_tune import HERO, codes

pytestmark = pytest.mark.filterwarnings("ignore::bayes_forecast.ForecastWarning")
SLOW = best_rate(2e9) / 8


@pytest.fixture(scope="module")
def fit():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(posterior, "USUAL_DRAWS", 250)
        yield bf.fit(simulated_sweep(), draws=250)


@pytest.fixture(scope="module")
def as_tuned(fit):
    return bf.forecast(fit, **HERO)


@pytest.fixture(scope="module")
def slow(fit):
    return bf.forecast(fit, **HERO, peak_lr=SLOW)


def test_it_counts_the_cost_of_the_heros_rate(as_tuned, slow):
    before, after = (each.final.iloc[0] for each in (as_tuned, slow))
    truth = excess(*HERO.values(), SLOW)
    assert after["median"] / before["median"] - 1 == pytest.approx(truth, rel=0.4)
    assert after["upper_90"] / after["lower_90"] > before["upper_90"] / before["lower_90"]
    assert "setting_counted" in codes(slow.assumptions)
    assert "setting_counted" not in codes(as_tuned.assumptions)


def test_a_what_if_from_the_file_gives_the_same_answer(as_tuned, slow, tmp_path):
    bf.save(as_tuned, tmp_path / "fit.nc")
    again = bf.forecast(bf.load(tmp_path / "fit.nc"), peak_lr=SLOW)
    pd.testing.assert_frame_equal(again.final, slow.final)


def test_a_better_rate_takes_the_cost_away_again(as_tuned, slow):
    better = bf.forecast(slow.fit, peak_lr=best_rate(2e9))
    assert better.final["median"].item() == pytest.approx(as_tuned.final["median"].item(), 0.015)


def test_a_fit_without_its_sweep_refuses_another_rate(fit):
    older = replace(fit, ladder=replace(fit.ladder, sweep=None))
    with pytest.raises(bf.InputError) as refusal:
        bf.forecast(older, **HERO, peak_lr=SLOW)
    assert refusal.value.code == "needs_ladder"


def test_a_sign_off_judges_the_rate(fit, tmp_path):
    page = bf.signoff(fit, **HERO, peak_lr=32 * best_rate(2e9))
    assert "may_diverge" in codes(page.risks)
    assert page.to_dict()["answers"]["learning_rate"]["status"] == "bad"
    assert page.tuning.table["recommended"].item() < 2 * best_rate(2e9)
    bf.save(page, tmp_path)
    assert "Best peak learning rate" in (tmp_path / "signoff.html").read_text()
