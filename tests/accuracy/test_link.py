"""The link's algebra and its sampler, against dense formulas and the PyMC model."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from bayes_forecast.accuracy.link import (
    PARAMETERS,
    RUN_SHARE,
    Heroes,
    Link,
    parameters,
    shock_count,
)
from bayes_forecast.accuracy.pymc_model import build_model
from bayes_forecast.accuracy.sampling import FARTHEST, SHARED, sample_links
from bayes_forecast.accuracy.tasks import Task
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.planning import resolve_hero
from tests.accuracy.simulation import HERO, coverage_of_simulations


def link_of(name="a", shape="logistic", rows=12, wobble=0.004):
    position = np.linspace(-6, 0, rows)
    accuracy = 0.25 + 0.6 * expit(0.4 * position + 0.3) + wobble * np.sin(5 * np.arange(rows))
    return Link(Task(name, 0.25, 2000), shape, position, accuracy, np.arange(rows) // 2)


def test_the_pymc_model_has_the_density_that_is_sampled():
    links = [link_of("eval/a"), link_of("b", "gompertz", rows=7)]
    density = build_model(links).compile_logp(mode="FAST_COMPILE")
    rng, gaps = np.random.default_rng(DEFAULT_SEED), []
    for _ in range(4):
        own, common = (
            rng.standard_normal((2, len(PARAMETERS))),
            rng.standard_normal(len(PARAMETERS)) * (SHARED > 0),
        )
        point = {f"{name}_own": own[:, i] for i, name in enumerate(PARAMETERS)}
        point |= {f"{name}_common": common[i] for i, name in enumerate(PARAMETERS) if SHARED[i]}
        z = np.sqrt(1 - SHARED) * own + np.sqrt(SHARED) * common
        ours = sum(link.log_likelihood(z[[i]])[0] for i, link in enumerate(links))
        gaps.append(density(point) - ours + ((own**2).sum() + (common**2).sum()) / 2)
    assert np.ptp(gaps) < 1e-6


def test_the_sampler_agrees_with_weighted_draws_from_the_pooled_prior():
    links, rng = (
        [link_of(rows=2), link_of("b", rows=8, wobble=0.03)],
        np.random.default_rng(DEFAULT_SEED),
    )
    common = np.sqrt(SHARED) * rng.standard_normal((500_000, len(PARAMETERS)))
    prior = common + np.sqrt(1 - SHARED) * rng.standard_normal((2, *common.shape))
    weights = softmax(sum(link.log_likelihood(z) for link, z in zip(links, prior, strict=True)))
    mean = np.einsum("d,tdp->tp", weights, prior)
    sd = np.sqrt(np.einsum("d,tdp->tp", weights, prior**2) - mean**2)
    z = sample_links(links, 4000, rng, enough=3000).z
    tolerance = 5 * np.sqrt(weights @ weights + 1 / 1000)
    assert tolerance < 0.25
    assert (np.abs(z.mean(axis=1) - mean) < tolerance * sd).all()
    assert z.std(axis=1) == pytest.approx(sd, rel=tolerance)
    alone = sample_links(links[:1], 4000, rng).z
    # The irregular task has raised the other's discrepancy.
    assert z[0, :, 3].mean() > alone[0, :, 3].mean() + 0.25


def test_draws_are_those_of_gaussian_conditioning():
    link = link_of()
    count = 20_000
    rng = np.random.default_rng(DEFAULT_SEED)
    z = np.tile([0.4, 0.4, 0.4, 0.4, 0.4, 1.5], (count, 1))
    position = np.array([link.position[5], 3.0])
    run = np.array([2, 9])
    shocks = rng.standard_normal((count, shock_count(run)))
    heroes = Heroes(np.tile(position, (count, 1)), run, np.ones((count, 1)), shocks)
    draws = link.predict(z, heroes, rng)

    p = {name: value[0, 0] for name, value in parameters(z).items()}
    everywhere = np.r_[link.position, position]
    runs = np.r_[link.run, run]
    seen = slice(len(link.position))
    sd = link.noise_sd(np.r_[link.trend, draws.mean(axis=0)], everywhere)
    correlation = RUN_SHARE * np.equal.outer(runs, runs) + (1 - RUN_SHARE) * np.eye(len(sd))
    variance = link.brownian_variance(everywhere)
    ramps = link.ramps(everywhere)
    prior = (
        link.floor_sd**2
        + p["bend"] ** 2 * (ramps @ ramps.T)
        + p["discrepancy"] ** 2 * np.minimum.outer(variance, variance)
        + p["noise"] ** 2 * np.outer(sd, sd) * correlation
    )
    gain = np.linalg.solve(prior[seen, seen], prior[seen, -2:]).T
    mean = link.sigmoid(p, position) + gain @ (link.accuracy - link.sigmoid(p, link.position))
    spread = np.sqrt(np.diag(prior[-2:, -2:] - gain @ prior[seen, -2:]))
    assert (np.abs(draws.mean(axis=0) - mean) < 5 * spread / np.sqrt(count)).all()
    assert draws.std(axis=0) == pytest.approx(spread, rel=0.03)
    assert spread[1] > 1.5 * spread[0]  # the link's own error grows beyond the ladder


@pytest.mark.parametrize("rows", [2, 64])
def test_the_likelihood_is_finite_as_far_out_as_the_sampler_goes(rows):
    directions = np.random.default_rng(DEFAULT_SEED).standard_normal((20_000, len(PARAMETERS)))
    z = FARTHEST * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    assert np.isfinite(link_of(rows=rows).log_likelihood(z)).all()


def test_the_bound_leaves_every_score_seen_as_it_is():
    link = Link(
        Task("a", 0, 100), "logistic", np.arange(3.0), np.array([0, 0.6, 0.96]), np.arange(3)
    )
    assert link.score(link.accuracy) == pytest.approx(link.accuracy)
    assert link.score(np.array([-1, 0.98, 5])) == pytest.approx([0, 0.96 + 0.04 * np.tanh(0.5), 1])


def test_intervals_cover_ladders_simulated_from_the_model(loss_fit):
    hero = resolve_hero(loss_fit.ladder, None, plan=HERO, every_tokens=HERO["total_tokens"])[0]
    inside = coverage_of_simulations(
        loss_fit, hero, ladders=16, tasks=3, seed=DEFAULT_SEED, draws=300
    )[:, :-1]
    assert inside.mean() > 0.7  # a coarse guard; the benchmark draws 200 ladders
