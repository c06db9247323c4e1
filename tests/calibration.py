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


def simulated_ranks(trials, seed=0, unfrozen=False):
    """The truth's rank among the draws, as a share, for each parameter and for the hero's final loss.

    Marin's ladder gives the design. Whatever is scaled to the data stays at its value there, except for the
    column `hero, nothing frozen`, for which the simulated table goes through `fit` like any other.
    """
    ladder = bf.read_ladder(MARIN / "ladder.csv")
    template = LadderModel(bf.load_model(), select_training_data(ladder))
    hero = resolve_hero(ladder, None, MARIN / "hero.csv", every_tokens=1e20)[0]
    hero_points = points_of(template.data.scaling, hero)
    ranks = []
    for trial in range(trials):
        rng = np.random.default_rng([seed, trial])
        truth = template.prior.draw(1, rng)
        log_loss = template.simulate(truth, rng)[0]
        model = template.with_losses(log_loss)
        outcome = Predictive(model, truth, hero_points).sample(rng)[1].item()
        member = sample_posterior(model, seed=trial, draws=250)
        below = {name: values < truth[name] for name, values in member.draws(RANK_DRAWS).items()}
        below["hero"] = member.predict(hero_points, RANK_DRAWS).sample(rng)[1] < outcome
        if unfrozen:
            rows = ladder.checkpoints.iloc[template.data.rows].assign(loss=np.exp(log_loss))
            fit = bf.fit(
                replace(ladder, checkpoints=rows.reset_index(drop=True)), seed=trial, draws=250
            )
            draws = bf.forecast(fit, hero).draws["loss"].values[::20][:RANK_DRAWS]
            below["hero, nothing frozen"] = np.log(draws) < outcome
        ranks.append(
            {name: (flags.sum() + rng.random()) / (RANK_DRAWS + 1) for name, flags in below.items()}
        )
    return pd.DataFrame(ranks)


def is_uniform(ranks, probability):
    """Whether the ranks' distribution stays inside ArviZ's simultaneous band."""
    _, observed, lower, upper = ecdf_pit(np.asarray(ranks), probability, n_simulations=20_000)
    return bool(((lower <= observed) & (observed <= upper)).all())


def coverage(ranks):
    return 100 * ((ranks > 0.05) & (ranks < 0.95)).mean()
