"""Ladders with benchmark scores: from a closed form, and from the model itself."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit

from bayes_forecast.accuracy.link import RUN_SHARE, Link, parameters
from bayes_forecast.accuracy.routes import ROUTES, ScoreModel
from bayes_forecast.accuracy.sampling import SHARED
from bayes_forecast.accuracy.tasks import Task
from tests.ladders import simulated_ladder

# Chance, questions, and the loss at which a task is half learned. MMLU's lies beyond every rung.
TASKS = {
    "acc_hellaswag": (0.25, 10042, 2.5),
    "acc_piqa": (0.5, 1838, 2.7),
    "acc_mmlu": (0.25, 14042, 0.0),
}
HERO = {"params": 1e10, "total_tokens": 5e11}


def true_score(task, loss):
    chance, _, middle = TASKS[task]
    return chance + (0.92 - chance) * expit(2.5 * (middle - loss))


def with_scores(table, tasks=TASKS, seed=0):
    rng = np.random.default_rng(seed)
    counts = {task: rng.binomial(TASKS[task][1], true_score(task, table["loss"])) for task in tasks}
    return table.assign(**{task: count / TASKS[task][1] for task, count in counts.items()})


def scored_ladder(**settings):
    return with_scores(simulated_ladder(**{"ratios": (20, 80), "checkpoints": 5} | settings))


def prior_scores(task, z, position, run, rng):
    """One draw of a task's scores from the prior, by dense algebra. The last is the hero's."""
    order = np.argsort(position[:-1])
    values = parameters(z[None])
    rungs = Link(task, "logistic", position[order], np.zeros(len(order)), run[order])
    mean = rungs.sigmoid(values, position)[0]
    rungs = replace(rungs, accuracy=mean[order])

    variance = np.maximum(rungs.brownian_variance(position), 0)
    ramps = rungs.ramps(position)
    sd = rungs.noise_sd(mean, position)
    correlation = RUN_SHARE * np.equal.outer(run, run) + (1 - RUN_SHARE) * np.eye(len(run))
    covariance = (
        rungs.floor_sd**2
        + values["bend"] ** 2 * (ramps @ ramps.T)
        + values["discrepancy"] ** 2 * np.minimum.outer(variance, variance)
        + values["noise"] ** 2 * np.outer(sd, sd) * correlation
    )
    return rng.multivariate_normal(mean, covariance).clip(0, 1)


def coverage_of_simulations(fit, hero, ladders, tasks, seed, draws=500):
    """Whether each true score is in its 90% interval, by ladder and task, with their mean last.

    The rungs' losses are the fit's. The hero's is drawn from their forecast, and all scores from
    the priors.
    """
    rng = np.random.default_rng(seed)
    rows = fit.ladder.checkpoints[["run", "tokens"]].astype({"run": object})
    run = np.r_[fit.ladder.run_index, -1]
    by_loss = np.argsort(-fit.ladder.checkpoints["loss"].to_numpy())
    inside = []
    for _ in range(ladders):
        made = [
            Task(f"task {index}", rng.choice([0, 0.25, 0.5]), rng.choice([300, 2000, 10000]))
            for index in range(tasks)
        ]
        blank = pd.concat([rows.assign(metric=t.name, value=0.5) for t in made], ignore_index=True)
        seeded = replace(fit, seed=int(rng.integers(2**31)))
        model = ScoreModel(seeded, tuple(made), blank, hero, blank[:0], draws, ("loss",))

        link, hero_position = model.links["loss"][made[0].name]
        position = np.empty(len(run))
        position[by_loss] = link.position
        distance_factor = np.exp(ROUTES["loss"].distance_error * rng.standard_normal())
        position[-1] = distance_factor * rng.choice(hero_position[:, -1])

        common = np.sqrt(SHARED) * rng.standard_normal(len(SHARED))
        scores = np.empty((tasks, len(run)))
        for index, task in enumerate(made):
            z = common + np.sqrt(1 - SHARED) * rng.standard_normal(len(SHARED))
            scores[index] = prior_scores(task, z, position, run, rng)

        model = replace(model, scores=blank.assign(value=scores[:, :-1].ravel()))
        drawn = model.predict(model.sample(200), {"loss": 1.0}).draws[:, :, -1]
        low, high = np.quantile(np.c_[drawn, drawn.mean(axis=1)], [0.05, 0.95], axis=0)
        truth = np.r_[scores[:, -1], scores[:, -1].mean()]
        inside.append((low <= truth) & (truth <= high))
    return np.array(inside)
