import json
from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.model.priors import bound, unbound
from bayes_forecast.model.variants import kinds_of
from tests.diagnose.faults import SIZES, SMALL_HERO, finals, quick_fit, usual_law
from tests.ladders import MARIN, simulated_ladder

LADDER = MARIN / "ladder.csv"
KEYS = """metric model seed ok verdict findings sampler_ok sampler parameters rungs residuals
held_out final by_floor by_prior_strength variance_percent warnings assumptions notes files"""


@pytest.fixture(scope="module")
def diagnosis(marin_forecast):
    return bf.diagnose(marin_forecast.fit)


@pytest.fixture(scope="module")
def textbook_fit():
    return quick_fit(LADDER, "textbook", priors={"alpha": 0.2, "size_share": 0.5})


def codes(diagnosis, level):
    return [finding.code for finding in diagnosis.findings if finding.level == level]


def with_member(fit, **changes):
    return replace(fit, components=(replace(fit.main, **changes),))


def test_marin_passes_with_its_exponents_in_doubt(diagnosis):
    assert diagnosis.ok
    assert "exponents_confounded" in codes(diagnosis, "note")
    assert all(each.text in repr(diagnosis) for each in diagnosis.findings if each.level == "note")
    assert "finding" not in {each.code for each in diagnosis.findings}
    assert all(finding.remedy for finding in diagnosis.findings if finding.level != "ok")
    informed = diagnosis.parameters.set_index("parameter")["informed"]
    assert (informed["amplitude"], informed["surprise"]) == (True, False)


def test_the_final_loss_is_the_forecasts(diagnosis, marin_forecast):
    pd.testing.assert_frame_equal(
        diagnosis.final, marin_forecast.final[diagnosis.final.columns], rtol=0.005
    )


def test_a_higher_floor_gives_a_higher_final_loss(diagnosis):
    assert len(diagnosis.by_floor) == 5
    assert (diagnosis.by_floor[["floor", "median"]].diff().dropna() > 0).all(axis=None)


def test_reweighting_agrees_with_a_fit_under_weaker_priors():
    """The ladder's floor is far above its prior, so that the priors' strength matters."""
    variant, ladder = bf.load_model(), finals(usual_law(SIZES, 1.82, 0.355))
    kinds, weaker = kinds_of(variant), {}
    for name, prior in variant.priors.items():
        ends = unbound(kinds[name], np.array(prior.range))
        weaker[name] = tuple(
            bound(kinds[name], ends.mean() + (ends - ends.mean()) / np.sqrt(0.8), np)
        )
    fits = [bf.fit(ladder, priors=priors, draws=6000) for priors in (None, weaker)]
    reweighted, refitted = (
        bf.diagnose(fit, **SMALL_HERO).by_prior_strength["median"] for fit in fits
    )
    assert refitted[1] - reweighted[1] > 0.002
    assert reweighted[0] - reweighted[1] == pytest.approx(refitted[1] - reweighted[1], rel=0.5)


def test_the_variance_is_shared_out_whole(diagnosis, marin_forecast):
    shares = diagnosis.variance_percent
    assert sum(shares.values()) == pytest.approx(100)
    assert min(shares["law"], shares["unseen"]) > shares["noise"] > 0
    (predictive,) = marin_forecast.fit.predict(marin_forecast.hero, 4000)
    from_parameters = np.ptp(np.quantile(predictive.mean[:, -1], [0.05, 0.95]))
    final = marin_forecast.final.iloc[0]
    in_all = np.log(final["upper_90"] / final["lower_90"])
    assert shares["parameters"] == pytest.approx(100 * (from_parameters / in_all) ** 2, abs=10)


def test_the_gaussian_process_takes_up_what_all_runs_share():
    table = simulated_ladder(checkpoints=12, noise=0.0005)
    wave = 1 + 0.006 * np.sin(6 * table["tokens"] / table["total_tokens"])
    own = np.where(table.index == 30, 1.008, 1)
    residuals = bf.diagnose(quick_fit(table.assign(loss=table["loss"] * wave * own))).residuals
    late = residuals[residuals["progress"] > 0.3]
    shared = late.groupby("progress")[["residual", "residual_after_gp"]].median().std()
    assert shared["residual_after_gp"] < shared["residual"] / 3
    assert late["residual_after_gp"].idxmax() == late["loo_pit"].idxmax() == 30


def test_loo_pit_and_power_scaling_are_arvizs_own(diagnosis):
    tree = diagnosis.to_datatree()
    pit = az.loo_pit(tree, pareto_pit=True)["log_loss"].to_numpy()
    assert diagnosis.residuals["loo_pit"].to_numpy() == pytest.approx(pit, abs=0.01)
    parameters = diagnosis.parameters.set_index("parameter")
    summary = az.psense_summary(tree, var_names=list(parameters.index), round_to=6)
    for group in ("prior", "likelihood"):
        own = parameters[f"{group}_sensitivity"].to_dict()
        assert own == pytest.approx(summary[group].to_dict(), abs=1e-5)
    (finding,) = (each for each in diagnosis.findings if each.code == "prior_informative")
    assert set(finding.values) == set(summary.index[summary["diagnosis"].str.contains("potential")])


@pytest.mark.parametrize(
    ("run_scale", "code"), [(0.4, "loo_pit_uniform"), (3, "loo_pit_wide"), (0.15, "loo_pit_misfit")]
)
def test_loo_pit_tells_errors_that_are_too_large_from_too_small(run_scale, code):
    """The ladder's noise is 0.4 times the variant's."""
    noise = 0.4 * bf.load_model("textbook").errors.run
    fit = quick_fit(simulated_ladder(noise=noise), "textbook", priors={"run_scale": run_scale})
    assert code in [finding.code for finding in bf.diagnose(fit).findings]


def test_a_rung_that_was_left_out_has_its_miss_in_the_table():
    rungs = bf.diagnose(quick_fit(finals(usual_law(SIZES) * [1, 1, 1.2, 1, 1]))).rungs
    assert rungs["off_trend"].tolist() == [False, False, True, False, False]
    assert rungs["residual"].to_numpy() == pytest.approx([0, 0, 20, 0, 0], abs=1)


def test_the_textbook_model_is_told_that_its_rows_are_not_independent(textbook_fit):
    textbook = bf.diagnose(textbook_fit)
    assert "errors_correlated" in codes(textbook, "problem")
    assert textbook.variance_percent["law"] == pytest.approx(0)
    assert bf.diagnose(quick_fit(simulated_ladder(ratios=(10, 80)), "textbook")).ok


def test_a_light_variants_misfit_does_not_condemn_a_combination(marin_fit, textbook_fit):
    members = (*marin_fit.components, *textbook_fit.components)
    light, heavy = (
        bf.diagnose(replace(marin_fit, components=members, weights=(1 - each, each)))
        for each in (0.1, 0.4)
    )
    assert (light.ok, heavy.ok) == (True, False)
    assert "errors_correlated" in codes(light, "note")


def test_a_ladder_noisier_than_the_model_allows_fails_the_predictive_check():
    fit = quick_fit(simulated_ladder(noise=0.005), "textbook", priors={"run_scale": 0.1})
    assert "predictive_misfit" in codes(bf.diagnose(fit), "problem")


def test_an_exponent_that_the_ladder_left_alone_is_named():
    fit = quick_fit(LADDER, priors={"alpha": (0.199, 0.201), "beta": (0.199, 0.201)})
    (finding,) = (each for each in bf.diagnose(fit).findings if each.code == "exponent_uninformed")
    assert list(finding.values) == ["alpha", "beta"]


def test_a_forecast_that_hangs_on_the_floor_or_the_priors_says_so():
    loose = bf.diagnose(
        quick_fit(finals()[:2], priors={"floor_share": (0.05, 0.9)}), total_flops=1e22
    )
    assert "floor_matters" in codes(loose, "note")
    bent = quick_fit(finals(usual_law(SIZES, 2.2, 0.45)), "classic", priors={"law_scale": 0.2})
    assert "priors_matter" in codes(bf.diagnose(bent, **SMALL_HERO), "note")


def test_a_bad_sampler_is_never_a_pass(marin_fit):
    assert "sampler_failed" in codes(bf.diagnose(bf.fit(LADDER, draws=20)), "problem")
    stats = marin_fit.main.sample_stats
    stuck = bf.diagnose(
        with_member(marin_fit, sample_stats={**stats, "energy": np.sort(stats["energy"])})
    )
    assert "low_bfmi" in codes(stuck, "problem")
    assert not stuck.to_dict()["sampler_ok"]
    thin_tails = with_member(marin_fit, health=replace(marin_fit.main.health, ess_tail=150))
    assert "low_tail_ess" in codes(bf.diagnose(thin_tails), "note")


def test_without_a_hero_one_stands_in_and_a_pinned_floor_is_noted():
    pinned = bf.diagnose(quick_fit(LADDER, floor=1.5))
    assert pinned.final["times_largest_rung"].item() == pytest.approx(100)
    assert "floor_pinned" in codes(pinned, "note")
    assert len(bf.plot(pinned).axes) == 8


def test_a_users_law_without_a_floor_can_be_diagnosed():
    def power(p, x, xp):
        return p.level * xp.exp(-p.slope * (x.log_size + x.log_tokens))

    bf.register_law("bare-power", power, parameters={"level": "positive", "slope": "exponent"})
    variant = bf.load_model().with_law("bare-power", {"level": (0.8, 1.2), "slope": (0.01, 0.2)})
    own = bf.diagnose(quick_fit(LADDER, variant))
    assert own.by_floor.empty
    assert "exponents_informed" in codes(own, "ok")


def test_the_held_out_curve_is_drawn_against_its_forecast(diagnosis):
    table = diagnosis.held_out
    assert (set(table["run"]), len(table)) == ({"d2048"}, 12)
    drawn = [line.get_ydata() for line in bf.plot(diagnosis).axes[0].lines]
    assert np.allclose(drawn, table[["median", "loss"]].T)


def test_draws_without_a_samplers_statistics_or_known_priors_can_be_diagnosed(marin_fit, tmp_path):
    handed_in = bf.diagnose(with_member(marin_fit, sample_stats={}, handed_in=True))
    assert handed_in.to_dict()["sampler"][0]["bfmi"] is None
    assert "prior_sensitivity_unknown" in codes(handed_in, "note")
    assert {path.name for path in bf.save(handed_in, tmp_path) if path.suffix == ".png"} == {
        "diagnosis.png",
        "ranks.png",
    }


def test_the_command_writes_its_files_and_keeps_names_as_text(cli, tmp_path):
    name = "$x_$<script>[bold]"
    table = pd.read_csv(LADDER)
    table.loc[table["run"] == "d768", "loss"] *= 2
    table.replace({"run": {"d768": f"={name}"}}).to_csv(tmp_path / "ladder.csv", index=False)
    (tmp_path / "$m_$.toml").write_text(cli("models", "default")[1])
    status, out, _ = cli(
        "diagnose", tmp_path / "ladder.csv", "--model", tmp_path / "$m_$.toml", "--out", tmp_path
    )
    assert status == 0
    assert name in out.splitlines()[0]
    assert name not in (tmp_path / "diagnosis.html").read_text()
    assert f"\n'={name}," in (tmp_path / "rungs.csv").read_text()
    assert {path.name for path in tmp_path.glob("*.png")} == {
        "diagnosis.png",
        "ranks.png",
        "energy.png",
    }
    assert list(pd.read_csv(tmp_path / "rungs.csv")) == ["run", "residual", "sigmas", "off_trend"]
    assert "--overwrite" in cli("diagnose", tmp_path / "ladder.csv", "--out", tmp_path)[2]


def test_exclude_fits_a_saved_fit_again(cli, marin_folder):
    result = json.loads(cli("diagnose", marin_folder, "--exclude", "d768", "--json")[1])
    assert set(result) == set(KEYS.split())
    assert [rung["run"] for rung in result["rungs"]] == ["d1024", "d1536", "d2048"]
    assert result["final"][0]["run"] == "535B-A23B"
    assert cli.refusal("diagnose", marin_folder, "--exclude", "d7") == "unknown_run"
