"""Simulation-based calibration of the default model: fit ladders drawn from its own prior."""

from dataclasses import replace

import numpy as np
import pandas as pd
from arviz_stats.ecdf_utils import ecdf_pit

import bayes_forecast as bf
from bayes_forecast.inference.sampling import sample_posterior
from bayes_forecast.model.features import points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.model.training_data import select_training_data
from bayes_forecast.planning import resolve_hero
from tests.ladders import MARIN

RANK_DRAWS = 199  # thinned from 1,000, so that they are close to independent
# These mean the same whatever the ladder's losses are. The others are relative to them.
ABSOLUTE = ("floor", "alpha", "beta", "coupling")


def simulated_ranks(trials, seed=0):
    """The truth's rank among the draws, as a share, by trial and quantity.

    Marin's ladder gives the design. In the first table, whatever is scaled to the data stays at its
    value there, which tests the sampler. In the second, each simulated table goes through `fit` and
    `forecast` like a user's, which tests the product. A ladder that it refuses has no row there.
    """
    ladder = bf.read_ladder(MARIN / "ladder.csv")
    template = LadderModel(bf.load_model(), select_training_data(ladder))
    hero = resolve_hero(ladder, None, MARIN / "hero.csv", every_tokens=1e20)[0]
    hero_points = points_of(template.data.scaling, hero)
    frozen = []
    as_it_runs = []
    for trial in range(trials):
        rng = np.random.default_rng([seed, trial])
        truth = template.prior.draw(1, rng)
        log_loss = template.simulate(truth, rng)[0]
        model = template.with_losses(log_loss)
        for name, prior in model.errors.hero_priors.items():
            truth[name] = prior.at(rng.standard_normal(1))
        truth["hero"] = Predictive(model, dict(truth), hero_points).sample(rng)[1][0]
        truth["floor"] = truth["floor_share"] * template.data.scaling.lowest_loss

        posterior = sample_posterior(model, seed=trial, draws=250)
        draws = dict(posterior.draws(RANK_DRAWS))
        draws["hero"] = posterior.predict(hero_points, RANK_DRAWS).sample(rng)[1][:, 0]
        frozen.append(_ranks(truth, draws, rng))

        rows = ladder.checkpoints.iloc[template.data.rows].assign(loss=np.exp(log_loss))
        simulated = replace(ladder, checkpoints=rows.reset_index(drop=True))
        try:
            fit = bf.fit(simulated, seed=trial, draws=250)
        except bf.InputError:
            continue
        draws = {name: fit.posterior[name].values.ravel()[::5] for name in ABSOLUTE}
        draws["hero"] = np.log(bf.forecast(fit, hero).draws["loss"].values[::20, 0])
        as_it_runs.append(_ranks(truth, draws, rng))
    return pd.DataFrame(frozen), pd.DataFrame(as_it_runs)


def _ranks(truth, draws, rng):
    ranks = {}
    for name, values in draws.items():
        below = np.sum(values[:RANK_DRAWS] < truth[name])
        ranks[name] = (below + rng.random()) / (RANK_DRAWS + 1)
    return ranks


def is_uniform(ranks, probability):
    """Whether the ranks' distribution stays inside ArviZ's simultaneous band."""
    _, observed, lower, upper = ecdf_pit(np.asarray(ranks), probability, n_simulations=20_000)
    return bool(((lower <= observed) & (observed <= upper)).all())


def coverage(ranks):
    return 100 * ((ranks > 0.05) & (ranks < 0.95)).mean()
