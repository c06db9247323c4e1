import json

import pandas as pd
import pytest

import bayes_forecast as bf
from tests.diagnose.faults import INPUTS
from tests.ladders import MARIN, simulated_ladder

LADDER, HERO = MARIN / "ladder.csv", MARIN / "hero.csv"


def test_the_priors_allow_marin_and_are_far_wider_than_its_fit(marin_forecast):
    prior = bf.prior_predictive(LADDER, HERO)
    before, after = prior.final.iloc[0], marin_forecast.final.iloc[0]
    assert before["lower_90"] < after["median"] < before["upper_90"]
    assert before["upper_90"] - before["lower_90"] > 2 * (after["upper_90"] - after["lower_90"])
    assert [finding.level for finding in prior.findings] == ["ok"]
    assert prior.draws.sizes["checkpoint"] == len(prior.table)
    assert prior.table["loss"].count() == 48


def test_priors_that_rule_out_the_ladder_are_a_problem():
    (finding,) = bf.prior_predictive(LADDER, priors={"amplitude": (3, 4)}).findings
    assert (finding.level, finding.code) == ("problem", "priors_rule_out")


def test_a_wrong_rung_does_not_scale_the_priors():
    prior = bf.prior_predictive(INPUTS / "rung-an-eighth.csv")
    assert "r1000" not in set(prior.table["run"])
    assert "r1000" in next(note for note in prior.assumptions if note.code == "off_trend")


def test_draws_without_a_loss_are_counted():
    bf.register_law(
        "level", lambda p, x, xp: p.level + 0 * x.progress, parameters={"level": "real"}
    )
    prior = bf.prior_predictive(LADDER, model=bf.load_model().with_law("level", {"level": (0, 2)}))
    assert prior.draws.sizes["draw"] == pytest.approx(1900, abs=40)
    assert prior.findings[-1].code == "prior_draws_dropped"


def test_a_variant_says_what_it_misses():
    with pytest.raises(bf.InputError) as refusal:
        bf.prior_predictive(simulated_ladder(checkpoints=1), model="annealing")
    assert refusal.value.code == "unsuitable_model"


def test_the_command_follows_a_changed_prior(cli, tmp_path, marin_folder):
    usual = json.loads(cli("prior", LADDER, "--params", "23B", "--json")[1])
    status, _, _ = cli("prior", LADDER, "--params", "23B", "--floor", "2.2", "--out", tmp_path)
    assert status == 0
    assert set(usual) >= {
        "metric",
        "model",
        "seed",
        "final",
        "checkpoints",
        "findings",
        "assumptions",
        "files",
    }
    assert (
        usual["final"][0]["median"] < 2.2 < pd.read_csv(tmp_path / "prior.csv")["median"].iloc[-1]
    )
    assert (tmp_path / "prior.png").exists()
    assert cli.refusal("prior", marin_folder) == "needs_ladder"
