"""The eigenbasis shortcuts against textbook Gaussian algebra."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from bayes_forecast.model.predictive import Predictive


@pytest.fixture
def one_draw(marin_forecast):
    member = marin_forecast.fit.main
    draws = member.draws(1)
    return member.model, draws, member.points(marin_forecast.hero)[::12]


def ladder_covariance(model, draws):
    return (
        draws["law_scale"] ** 2 * model.errors.shared_covariance
        + draws["run_scale"] ** 2 * model.errors.own_covariance
    )


def test_likelihood_differences_are_those_of_a_multivariate_normal(marin_fit):
    model, draws = marin_fit.main.model, marin_fit.main.draws(3)
    dense = [
        multivariate_normal.logpdf(
            residuals, cov=ladder_covariance(model, {k: v[i] for k, v in draws.items()})
        )
        for i, residuals in enumerate(model.residuals(draws))
    ]
    np.testing.assert_allclose(np.diff(model.log_likelihood(draws)), np.diff(dense), atol=1e-5)


def test_joint_draws_have_the_conditional_mean_and_covariance(one_draw):
    model, draws, points = one_draw
    errors, rows = model.errors, model.data.points
    cross = draws["law_scale"] ** 2 * errors.shared(points, rows)
    weights = np.linalg.solve(ladder_covariance(model, draws), cross.T).T
    mean = model.hero_law(draws, points)[0] + weights @ model.residuals(draws)[0]
    covariance = draws["law_scale"] ** 2 * errors.shared(points, points) - weights @ cross.T
    scales = {name: np.full(1, 0.02 if name == "departure" else 1.5) for name in errors.hero_priors}
    draws = {**draws, **scales}
    pairs = errors.pairs(points, points)
    for term in errors.hero_terms:
        covariance += draws[term.scale] ** 2 * errors.total([term], pairs)

    many = {name: np.repeat(value, 40_000) for name, value in draws.items()}
    predictive = Predictive(model, many, points)
    measured = predictive.sample(np.random.default_rng(0))[1]
    spread = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(predictive.mean[0], mean, atol=1e-8)
    np.testing.assert_allclose(sum(predictive.variances().values())[0], spread**2, rtol=1e-6)
    np.testing.assert_allclose((measured.mean(axis=0) - mean) / spread, 0, atol=0.03)
    np.testing.assert_allclose(
        (np.cov(measured.T) - covariance) / np.outer(spread, spread), 0, atol=0.03
    )


def test_simulated_ladders_have_the_models_covariance(one_draw):
    model, draws, _ = one_draw
    many = {name: np.repeat(value, 40_000) for name, value in draws.items()}
    covariance = ladder_covariance(model, draws)
    found = np.cov(model.simulate(many, np.random.default_rng(0)).T)
    np.testing.assert_allclose(
        (found - covariance) / np.sqrt(np.outer(*[np.diag(covariance)] * 2)), 0, atol=0.04
    )
