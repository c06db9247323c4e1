import json
from dataclasses import replace

import arviz_stats
import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import bayes_forecast as bf
from bayes_forecast.model.priors import bound, unbound
from tests.ladders import MARIN, simulated_ladder

LADDER = MARIN / "ladder.csv"
KEYS = "metric model seed ok verdict findings sampler_ok sampler parameters rungs residuals final by_floor"
KEYS += " by_prior_strength variance_percent warnings assumptions files"


@pytest.fixture(scope="module")
def diagnosis(marin_forecast):
    return bf.diagnose(marin_forecast.fit)


@pytest.fixture(scope="module")
def textbook_fit():
    """With what Marin's ladder cannot identify pinned, so that it samples quickly."""
    return bf.fit(LADDER, model="textbook", priors={"alpha": 0.2, "size_share": 0.5})


def said(diagnosis, level):
    return " ".join(finding.text for finding in diagnosis.findings if finding.level == level)


def with_member(fit, **changes):
    return replace(fit, members=(replace(fit.members[0], **changes),))


def test_marin_passes_with_its_exponents_in_doubt(diagnosis):
    assert diagnosis.ok
    assert repr(diagnosis).startswith("This fit passes every check")
    assert "size and data exponents cannot be separated" in repr(diagnosis)
    assert all(finding.remedy for finding in diagnosis.findings if finding.level != "ok")
    informed = diagnosis.parameters.set_index("parameter")["informed"]
    assert (informed["amplitude"], informed["surprise"]) == (True, False)


def test_the_final_loss_is_the_forecasts(diagnosis, marin_forecast):
    pd.testing.assert_frame_equal(diagnosis.final, marin_forecast.final, rtol=0.003)


def test_a_higher_floor_gives_a_higher_final_loss(diagnosis):
    assert len(diagnosis.by_floor) == 5
    assert (diagnosis.by_floor[["floor", "median"]].diff().dropna() > 0).all(axis=None)


def test_reweighting_agrees_with_a_fit_under_weaker_priors(marin_forecast):
    """The floor's prior is set against the ladder, so that its strength matters."""
    variant = bf.load_model().with_priors({"floor_share": (0.2, 0.3)})
    kinds = marin_forecast.fit.members[0].model.prior.kinds
    weaker = {}
    for name, prior in variant.priors.items():
        ends = unbound(kinds[name], np.array(prior.range))
        weaker[name] = tuple(bound(kinds[name], ends.mean() + (ends - ends.mean()) / np.sqrt(0.8), np))
    fits = [bf.fit(LADDER, model=variant, priors=priors, draws=3000) for priors in (None, weaker)]
    reweighted, refitted = (bf.diagnose(fit, marin_forecast.hero).by_prior_strength["median"] for fit in fits)
    assert refitted[1] - reweighted[1] > 0.002
    assert reweighted[0] - reweighted[1] == pytest.approx(refitted[1] - reweighted[1], rel=0.5)


def test_the_variance_is_shared_out_whole(diagnosis, marin_forecast):
    shares, draws = diagnosis.variance_percent, np.log(marin_forecast.draws.isel(checkpoint=-1))
    assert sum(shares.values()) == pytest.approx(100)
    (view,) = marin_forecast.fit.predict(marin_forecast.hero, 4000)
    assert shares["parameters"] == pytest.approx(100 * view.mean[:, -1].var() / draws["loss"].var().item(), abs=5)
    assert shares["law"] > shares["noise"] > 0


def test_the_textbook_model_is_told_that_its_rows_are_not_independent(textbook_fit):
    textbook = bf.diagnose(textbook_fit)
    assert "intervals are too narrow" in said(textbook, "problem")
    assert textbook.variance_percent["law"] == pytest.approx(0)
    assert bf.diagnose(bf.fit(simulated_ladder(ratios=(10, 80)), model="textbook")).ok


def test_a_light_variants_misfit_does_not_condemn_a_combination(marin_fit, textbook_fit):
    members = (*marin_fit.members, *textbook_fit.members)
    light, heavy = (bf.diagnose(replace(marin_fit, members=members, weights=(1 - each, each))) for each in (0.1, 0.4))
    assert (light.ok, heavy.ok) == (True, False)
    assert "textbook: Neighbouring checkpoints" in said(light, "note")


def test_a_ladder_noisier_than_the_model_allows_fails_the_predictive_check():
    fit = bf.fit(simulated_ladder(noise=0.005), model="textbook", priors={"run_scale": 0.1})
    assert "strays farther from the law" in said(bf.diagnose(fit), "problem")


def test_an_exponent_that_the_ladder_left_alone_is_named():
    fit = bf.fit(LADDER, priors={"alpha": (0.199, 0.201), "beta": (0.199, 0.201)})
    assert "did not inform alpha or beta" in said(bf.diagnose(fit), "note")


def test_a_bad_sampler_is_never_a_pass(marin_fit):
    assert repr(bf.diagnose(bf.fit(LADDER, draws=20))).startswith("Do not rely on this fit")
    stats = marin_fit.members[0].sample_stats
    stuck = bf.diagnose(with_member(marin_fit, sample_stats={**stats, "energy": np.sort(stats["energy"])}))
    assert "BFMI" in said(stuck, "problem")
    assert not stuck.to_dict()["sampler_ok"]


def test_without_a_hero_one_stands_in_and_a_pinned_floor_is_noted():
    pinned = bf.diagnose(bf.fit(LADDER, floor=1.5))
    assert pinned.final["times_largest_rung"].item() == pytest.approx(100)
    assert "No hero is planned" in pinned.assumptions[0]
    assert "floor is pinned" in said(pinned, "note")
    assert len(bf.plot(pinned).axes) == 5


def test_a_users_law_without_a_floor_can_be_diagnosed():
    def power(p, x, xp):
        return p.level * xp.exp(-p.slope * (x.log_size + x.log_tokens))

    bf.register_law("bare-power", power, parameters={"level": "positive", "slope": "exponent"})
    variant = bf.load_model().with_law("bare-power", {"level": (0.8, 1.2), "slope": (0.01, 0.2)})
    own = bf.diagnose(bf.fit(LADDER, model=variant))
    assert own.by_floor.empty
    assert "informed every exponent, taking slope" in said(own, "ok")


def test_arviz_reads_the_tree_and_its_likelihood_is_conditional(diagnosis):
    tree, member = diagnosis.to_datatree(), diagnosis.fit.members[0]
    assert tree["posterior_predictive"]["log_loss"].shape == (*member.samples["alpha"].shape, 48)
    assert np.isfinite(arviz_stats.loo(tree).elpd)
    model, draw = member.model, member.draws(1)
    covariance = (
        draw["law_scale"] ** 2 * model.errors.shared_covariance + draw["run_scale"] ** 2 * model.errors.own_covariance
    )
    residuals = model.residuals(draw)[0]
    joint, rest = (multivariate_normal(cov=covariance[i:, i:]).logpdf(residuals[i:]) for i in (0, 1))
    assert tree["log_likelihood"]["log_loss"][0, 0, 0].item() == pytest.approx(joint - rest)
    with pytest.raises(bf.InputError, match="no variant 'compute'"):
        diagnosis.to_datatree("compute")


def test_the_command_writes_its_files_and_keeps_names_as_text(cli, tmp_path):
    name = "$x_$<script>[bold]"
    table = pd.read_csv(LADDER)
    table.loc[table["run"] == "d768", "loss"] *= 1.08
    table.replace({"run": {"d768": f"={name}"}}).to_csv(tmp_path / "ladder.csv", index=False)
    (tmp_path / "$m_$.toml").write_text(cli("models", "default")[1])
    status, out, _ = cli("diagnose", tmp_path / "ladder.csv", "--model", tmp_path / "$m_$.toml", "--out", tmp_path)
    assert status == 0
    assert f"Warning: ={name} is off trend" in out
    assert name not in (tmp_path / "diagnosis.html").read_text()
    assert f"\n'={name}," in (tmp_path / "rungs.csv").read_text()
    assert {path.name for path in tmp_path.glob("*.png")} == {"diagnosis.png", "ranks.png", "energy.png"}
    assert list(pd.read_csv(tmp_path / "rungs.csv")) == ["run", "residual", "sigmas", "off_trend"]
    assert "--overwrite" in cli("diagnose", tmp_path / "ladder.csv", "--out", tmp_path)[2]


def test_exclude_fits_a_saved_fit_again(cli, marin_folder):
    result = json.loads(cli("diagnose", marin_folder, "--exclude", "d768", "--json")[1])
    assert list(result) == KEYS.split()
    assert [rung["run"] for rung in result["rungs"]] == ["d1024", "d1536", "d2048"]
    assert result["final"][0]["run"] == "535B-A23B"
    assert "No run is named 'd7'" in cli("diagnose", marin_folder, "--exclude", "d7")[2]
