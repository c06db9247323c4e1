"""What ArviZ makes of a fit, against the closed forms of a law with one linear parameter."""

from dataclasses import replace
from types import SimpleNamespace

import arviz as az
import numpy as np
import pytest
from matplotlib import pyplot
from scipy.stats import multivariate_normal, norm

import bayes_forecast as bf
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.model.priors import Z_90
from tests.ladders import simulated_ladder

DRAWS, PRIOR_SPREAD = 20_000, 0.03


@pytest.fixture(scope="module")
def linear(marin_fit):
    """The Laplace approximation of such a model is exact, so its draws are the posterior's."""

    def law(p, x, xp):
        return xp.exp(p.level - 0.056 * (x.log_size + x.log_tokens))

    bf.register_law("linear-level", law, parameters={"level": "real"})
    priors = {
        "level": (-Z_90 * PRIOR_SPREAD, Z_90 * PRIOR_SPREAD),
        "law_scale": 1,
        "run_scale": 0.7,
        "surprise": 0.001,
    }
    ladder = bf.read_ladder(simulated_ladder(checkpoints=6, noise=0.003))
    fit = laplace_fit(
        bf.load_model().with_law("linear-level", priors), ladder, marin_fit.seed, DRAWS
    )
    model = fit.main.model
    at_zero = model.prior.values(np.zeros((1, len(model.prior.centre))))
    errors, residuals = model.errors.covariance(at_zero), model.residuals(at_zero)[0]
    precision = np.linalg.inv(errors + PRIOR_SPREAD**2)
    # Each row against all the others, with the parameter integrated out.
    spread = np.diag(precision) ** -0.5
    scores = precision @ residuals * spread
    return SimpleNamespace(
        tree=fit.to_datatree(), errors=errors, residuals=residuals, scores=scores, spread=spread
    )


def test_loo_is_the_closed_form(linear):
    exact = norm.logpdf(linear.scores) - np.log(linear.spread)
    assert az.loo(linear.tree, pointwise=True).elpd_i.values == pytest.approx(exact, abs=0.02)


def test_loo_pit_is_the_closed_form(linear):
    exact = norm.cdf(linear.scores)
    assert np.ptp(exact) > 0.5
    assert az.loo_pit(linear.tree)["log_loss"].values == pytest.approx(
        exact, abs=5 * 0.5 / np.sqrt(DRAWS)
    )


@pytest.mark.parametrize("group", ["prior", "likelihood"])
def test_power_scaling_gives_the_conjugate_posterior(linear, group):
    pull, information = np.linalg.solve(
        linear.errors, np.c_[linear.residuals, np.ones(len(linear.errors))]
    ).sum(axis=0)
    powers = {"prior": 1.0, "likelihood": 1.0, group: 1.3}
    variance = 1 / (powers["likelihood"] * information + powers["prior"] / PRIOR_SPREAD**2)
    level, logs = (
        linear.tree["posterior"]["level"].values.ravel(),
        linear.tree[f"log_{group}"].dataset.to_dataarray(),
    )
    weights = np.exp(
        0.3 * logs.sum([dim for dim in logs.dims if dim not in ("chain", "draw")]).values.ravel()
    )
    error = 5 / np.sqrt(DRAWS)
    assert np.average(level, weights=weights) == pytest.approx(
        powers["likelihood"] * pull * variance, abs=error * np.sqrt(variance)
    )
    assert np.cov(level, aweights=weights) == pytest.approx(variance, rel=1.5 * error)


def test_new_ladders_and_the_prior_predictive_have_the_models_covariance(linear):
    added = {
        "new_ladders": linear.tree["posterior"]["level"].var().item(),
        "prior_predictive": PRIOR_SPREAD**2,
    }
    for group, variance in added.items():
        found = linear.tree[group]["log_loss"].var(("chain", "draw")).values
        assert found == pytest.approx(np.diag(linear.errors) + variance, rel=5 * np.sqrt(2 / DRAWS))


def test_on_a_real_ladder_the_likelihood_sums_to_the_joint_and_loo_is_that_of_the_conditionals(
    marin_fit,
):
    tree, member = marin_fit.to_datatree(), marin_fit.main
    model, total, draws = (
        member.model,
        tree["log_likelihood"]["log_loss"].sum("row").values.ravel(),
        member.draws(),
    )
    joint, conditional = [], []
    for index, residuals in enumerate(model.residuals(draws)):
        covariance = model.errors.covariance(
            {name: values[index:] for name, values in draws.items()}
        )
        precision = np.linalg.inv(covariance)
        conditional.append(
            norm.logpdf(
                precision @ residuals / np.diag(precision), scale=np.diag(precision) ** -0.5
            )
        )
        joint += [multivariate_normal(cov=covariance).logpdf(residuals)] if index < 20 else []
    assert np.diff(total[:20]) == pytest.approx(np.diff(joint), abs=1e-4)
    exact = tree.copy(deep=True)
    exact["log_likelihood"]["log_loss"].values[:] = np.reshape(conditional, (*member.shape, -1))
    assert az.loo(tree).elpd == pytest.approx(az.loo(exact).elpd, abs=0.5)
    assert az.loo_pit(tree)["log_loss"].values == pytest.approx(
        az.loo_pit(exact)["log_loss"].values, abs=0.02
    )


def test_arviz_summarises_and_plots_it(marin_forecast):
    tree, alpha = marin_forecast.to_datatree(), marin_forecast.fit.main.samples["alpha"]
    assert {"diverging", "energy", "lp", "tree_depth"} <= set(tree["sample_stats"].data_vars)
    assert float(
        az.summary(tree, var_names=["alpha", "floor"]).at["alpha", "mean"]
    ) == pytest.approx(alpha.mean(), abs=0.005)
    low, high = az.hdi(tree, var_names="alpha", prob=0.9)["alpha"].values
    assert np.mean((alpha >= low) & (alpha <= high)) == pytest.approx(0.9, abs=0.005)
    sensitivity = az.psense_summary(tree, var_names=["surprise", "anneal_gain"])
    assert sensitivity.at["surprise", "prior"] > sensitivity.at["surprise", "likelihood"]
    plots = [az.plot_prior_posterior(tree, var_names=["alpha"]), az.plot_loo_pit(tree)]
    plots += [
        az.plot_ppc_dist(tree, group=group, num_samples=5)
        for group in ("prior_predictive", "new_ladders")
    ]
    assert all(plot.viz["figure"].item().axes[0].has_data() for plot in plots)
    pyplot.close("all")


def test_draws_that_were_handed_in_claim_no_prior(marin_fit):
    member = replace(marin_fit.main, sample_stats={}, handed_in=True)
    tree = replace(marin_fit, components=(member,)).to_datatree()
    assert set(tree.children) == {
        "posterior",
        "observed_data",
        "log_likelihood",
        "posterior_predictive",
        "new_ladders",
    }
