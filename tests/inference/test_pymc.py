"""The model that PyMC users see is the one that the accelerator samples."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import bayes_forecast as bf
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.model.distributions import described
from bayes_forecast.model.variants import joint_prior, model_path
from tests.ladders import MARIN

QUICK = {"mode": "FAST_COMPILE"}
LADDER = MARIN / "ladder.csv"


@pytest.fixture(scope="module")
def trace(marin_fit):
    settings = {
        "chains": 2,
        "cores": 1,
        "tune": 400,
        "progressbar": False,
        "random_seed": DEFAULT_SEED,
    }
    return pm.sample(600, model=marin_fit.to_pymc(), nuts_sampler="pymc", **settings)


def code_of(call, *arguments, **keywords):
    with pytest.raises(bf.InputError) as refusal:
        call(*arguments, **keywords)
    return refusal.value.code


def with_posterior(trace, posterior):
    return xr.DataTree.from_dict(
        {"posterior": posterior, "observed_data": trace["observed_data"].dataset}
    )


def test_pymcs_own_nuts_forecasts_as_the_accelerator_does(trace, marin_fit, marin_forecast):
    fit = bf.from_pymc(trace, marin_fit)
    theirs, ours = bf.forecast(fit, MARIN / "hero.csv").final, marin_forecast.final
    # A 5% quantile of n draws has a standard error of 2.1 / sqrt(n) standard deviations.
    spread = (ours["upper_90"] - ours["lower_90"]).item() / 3.29
    error = 2.1 * spread * np.sqrt(1 / fit.main.health.ess_bulk + 1 / 2000)
    for name in ("lower_90", "median", "upper_90"):
        assert theirs[name].item() == pytest.approx(ours[name].item(), abs=4.5 * error)


def test_draws_that_are_handed_back_track_and_save(trace, tmp_path):
    forecast = bf.forecast(bf.from_pymc(trace, LADDER), MARIN / "hero.csv")
    bf.save(forecast.fit, tmp_path / "fit.nc")
    loaded = bf.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(bf.forecast(loaded).table, forecast.table)
    np.testing.assert_array_equal(loaded.posterior["alpha"], trace["posterior"]["alpha"])
    assert "handed_in" in {finding.code for finding in bf.diagnose(loaded).findings}
    assert 1.9 < bf.track(loaded, pd.read_csv(MARIN / "hero.csv")[:40]).final["median"].item() < 2.1


def test_draws_of_another_model_are_refused(trace, marin_fit):
    posterior = trace["posterior"].to_dataset()
    assert code_of(bf.from_pymc, trace, LADDER, exclude=["d768"]) == "other_data"
    assert (
        code_of(bf.from_pymc, with_posterior(trace, posterior.drop_vars("beta")), marin_fit)
        == "missing_draws"
    )
    negative = with_posterior(trace, posterior.assign(alpha=-posterior["alpha"]))
    assert code_of(bf.from_pymc, negative, marin_fit) == "draws_out_of_bounds"
    assert code_of(bf.from_pymc, {"alpha": [0.2]}, marin_fit) == "not_a_trace"
    assert code_of(bf.from_pymc, trace, marin_fit, floor=1.5) == "needs_ladder"


def test_chains_that_disagree_are_not_taken_on_trust(trace, marin_fit):
    posterior = trace["posterior"].to_dataset()
    apart = with_posterior(
        trace, posterior.assign(alpha=posterior["alpha"] * (1 + posterior["chain"]))
    )
    with pytest.warns(bf.ForecastWarning) as caught:
        bf.from_pymc(apart, marin_fit)
    assert [each.message.code for each in caught] == ["sampler_failed"]


def test_the_log_likelihood_is_the_multivariate_normal(trace, marin_fit):
    few, model = trace.isel(chain=[0], draw=[0, 1]), marin_fit.main.model
    found = pm.compute_log_likelihood(
        few, model=marin_fit.to_pymc(), progressbar=False, compile_kwargs=QUICK
    )
    draws = {name: few["posterior"][name].values[0, :1] for name in model.prior.kinds}
    expected = stats.multivariate_normal.logpdf(
        model.residuals(draws)[0], cov=model.errors.covariance(draws)
    )
    assert found["log_likelihood"]["log_loss"].values[0, 0] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "settings", [{}, {"priors": {"alpha": 0.2}, "floor": 1.5}], ids=["free", "pinned"]
)
def test_the_prior_predictive_is_that_of_the_variant(settings):
    built = bf.build_model(LADDER, **settings)
    count = 500
    drawn = pm.sample_prior_predictive(
        count, model=built, random_seed=DEFAULT_SEED, compile_kwargs=QUICK
    )
    lowest_loss = bf.read_ladder(LADDER).to_table()["loss"].min()
    prior = joint_prior(bf.load_model().with_priors(**settings), lowest_loss)
    assert {variable.name for variable in built.free_RVs} == set(prior.free)
    values = prior.draw(count, np.random.default_rng(0))
    values |= {name: drawn["prior"][name].values[0] for name in prior.free}
    free = np.isin(list(prior.kinds), prior.free)
    offsets = (prior.normal(values) - prior.centre)[:, free]
    root = np.linalg.cholesky(prior.factor[free] @ prior.factor[free].T)
    white = np.linalg.solve(root, offsets.T)
    np.testing.assert_allclose(
        white @ white.T / count, np.eye(free.sum()), atol=5 * np.sqrt(2 / count)
    )
    errors = (drawn["prior_predictive"]["log_loss"] - drawn["prior"]["law"]).values[0]
    assert errors.shape == (count, 48)
    assert np.corrcoef(errors[:, -2:].T)[0, 1] > 0.5  # neighbours of one run miss the law together


def test_the_graph_shows_the_parameters_and_no_feature_can_be_set(marin_fit):
    model = marin_fit.to_pymc()
    source = pm.model_to_graphviz(model).source
    assert all(edge in source for edge in ("alpha -> beta", "beta -> law", "law -> log_loss"))
    assert not model.data_vars


@pytest.mark.parametrize(
    ("settings", "plan"),
    [({}, {}), ({"floor": 2.2}, {"epochs": 8})],
    ids=["plain", "a floor, and repeats that no rung has"],
)
def test_posterior_predictive_sampling_forecasts_the_hero(settings, plan):
    fit = bf.fit(LADDER, **settings)
    forecast = bf.forecast(fit, params="23B", total_tokens="18T", every_tokens="6T", **plan)
    posterior = xr.DataTree.from_dict({"posterior": fit.posterior.isel(draw=slice(None, None, 4))})
    drawn = pm.sample_posterior_predictive(
        posterior,
        model=forecast.to_pymc(),
        var_names=["hero_loss"],
        random_seed=DEFAULT_SEED,
        progressbar=False,
        compile_kwargs=QUICK,
    )
    hero_loss = drawn["posterior_predictive"]["hero_loss"]
    assert hero_loss.dims == ("chain", "draw", "checkpoint")
    for column, level in (("lower_90", 0.05), ("median", 0.5), ("upper_90", 0.95)):
        below = (hero_loss < forecast.table[column].to_numpy()).mean(["chain", "draw"])
        np.testing.assert_allclose(below, level, atol=5 * np.sqrt(level * (1 - level) / 700))


def test_a_gamma_prior_is_sampled_through_pymc_and_kept(tmp_path):
    # Nothing in a ladder informs this parameter, so its posterior is its prior.
    fit = bf.fit(LADDER, model="compute", priors={"surprise": pm.Gamma.dist(alpha=4, beta=1000)})
    draws = fit.posterior["surprise"]
    for level in (0.05, 0.5, 0.95):
        error = np.sqrt(
            level * (1 - level) / float(az.ess(draws.values, method="quantile", prob=level))
        )
        assert float((draws < stats.gamma.ppf(level, 4, scale=1e-3)).mean()) == pytest.approx(
            level, abs=4.5 * error
        )
    forecast = bf.forecast(fit, MARIN / "hero.csv")
    bf.save(forecast.fit, tmp_path / "fit.nc")
    loaded = bf.load(tmp_path / "fit.nc")
    assert bf.forecast(loaded).table.equals(forecast.table)
    assert loaded.to_pymc()["surprise"].owner.op.name == "gamma"
    row = bf.diagnose(loaded).parameters.set_index("parameter").loc["surprise"]
    assert row["prior_upper_90"] == pytest.approx(stats.gamma.ppf(0.95, 4, scale=1e-3), rel=0.01)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Gamma", {"alpha": 2, "beta": 3}),
        ("HalfNormal", {"sigma": 2}),
        ("StudentT", {"nu": 3, "mu": 1, "sigma": 2}),
        ("TruncatedNormal", {"mu": 1, "sigma": 2, "lower": 0}),
    ],
)
def test_a_distribution_is_stored_by_its_own_name(name, parameters):
    assert described(getattr(pm, name).dist(**parameters)) == (name, pytest.approx(parameters))


def test_any_other_is_stored_by_its_density():
    variant = bf.load_model().with_priors(
        {"alpha": pm.Truncated.dist(pm.Gamma.dist(2, 10), upper=0.3)}
    )
    expected = stats.gamma.ppf(
        np.array([0.05, 0.95]) * stats.gamma.cdf(0.3, 2, scale=0.1), 2, scale=0.1
    )
    np.testing.assert_allclose(joint_prior(variant, 2.0).ends("alpha"), expected, rtol=0.02)
    assert not any("alpha" in pair.between for pair in variant.correlations)


def test_a_variant_file_names_a_distribution_and_a_range_for_the_floor(tmp_path):
    text = (
        model_path("textbook")
        .read_text()
        .replace('law = "chinchilla"', 'law = "chinchilla"\nfloor = [1.2, 1.8]')
    )
    normal = 'distribution = "Normal"\nparameters = { mu = 0.1, sigma = 0.1 }'
    (tmp_path / "mine.toml").write_text(text.replace("range = [0.1, 1.0]", normal, 1))
    prior = joint_prior(bf.load_model(tmp_path / "mine.toml"), 2.0)
    np.testing.assert_allclose(2.0 * prior.ends("floor_share"), [1.2, 1.8])
    np.testing.assert_allclose(
        prior.ends("alpha"), stats.truncnorm.ppf([0.05, 0.95], -1, 99, 0.1, 0.1), rtol=0.03
    )
    assert (
        bf.build_model(LADDER, model=tmp_path / "mine.toml")["alpha"].owner.op.name
        == "truncated_normal"
    )


@pytest.mark.parametrize(
    "prior",
    [
        pm.Poisson.dist(3),
        pm.Flat.dist(),
        2 * pm.Gamma.dist(2, 3),
        pm.Normal.dist(-5, 1),
        pm.Gamma.dist([2, 3], 3),
    ],
    ids=["discrete", "improper", "expression", "negative", "vector"],
)
def test_a_distribution_that_cannot_serve_is_refused(prior):
    assert code_of(bf.load_model().with_priors, {"alpha": prior}) == "bad_prior"


@pytest.mark.parametrize("model", ["chinchilla", "coupled", "compute"])
def test_the_printed_law_is_the_fitted_one(model, marin_fit):
    from bayes_forecast.model.fitted_law import fitted_law
    from bayes_forecast.model.ladder_model import LadderModel

    fitted = LadderModel(bf.load_model(model), marin_fit.main.model.data)
    draws, points, scaling = (
        fitted.prior.draw(1, np.random.default_rng(0)),
        fitted.data.points,
        fitted.data.scaling,
    )
    points = points[points.progress == 1]
    size, tokens = (
        np.exp(points.log_size + scaling.log_size),
        np.exp(points.log_tokens + scaling.log_length),
    )
    law = fitted_law(fitted, draws)
    names = law.table["median"].to_dict() | {"N": size, "D": tokens, "C": 6 * size * tokens}
    printed = eval(law.formula.removeprefix("L = ").replace("^", "**"), names)
    np.testing.assert_allclose(printed, np.exp(fitted.log_law(draws, points)[0]))
