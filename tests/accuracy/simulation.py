"""Ladders with benchmark scores: from a closed form, and from the model itself."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit

from bayes_forecast.accuracy.link import PRIORS, Link, parameters
from bayes_forecast.accuracy.routes import SURPRISE, Chain
from bayes_forecast.accuracy.tasks import Task
from bayes_forecast.prediction import sample_heroes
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


def coverage_of_simulations(fit, hero, ladders, tasks, seed, draws=500):
    """Whether each true score is inside its 90% interval, by ladder and task, with the mean of tasks last.

    The rungs' losses are the fit's. The hero's loss is drawn from their forecast, and all scores from the priors.
    """
    rng, inside = np.random.default_rng(seed), []
    rows = fit.ladder.checkpoints[["run", "tokens"]].astype({"run": object})
    shared = np.array([prior.shared for prior in PRIORS.values()])
    for _ in range(ladders):
        made = [
            Task(f"task {i}", rng.choice([0, 0.25, 0.5]), rng.choice([300, 2000, 10000]))
            for i in range(tasks)
        ]
        blank = pd.concat(
            [rows.assign(metric=task.name, value=0.5) for task in made], ignore_index=True
        )
        chain = Chain(
            replace(fit, seed=int(rng.integers(2**31))), tuple(made), blank, hero, blank[:0], draws
        )
        _, origin, unit = chain._link("loss", made[0])
        end = (-np.log(rng.choice(sample_heroes(fit, hero, draws)[1][:, -1])) - origin) / unit
        end *= np.exp(SURPRISE["loss"] * rng.standard_normal())
        position = np.r_[(-np.log(fit.ladder.checkpoints["loss"]) - origin) / unit, end]
        order, run = np.argsort(position), np.r_[fit.ladder.run_index, -1]
        common, scores = rng.standard_normal(len(shared)), np.empty((tasks, len(position)))
        for index, task in enumerate(made):
            p = parameters(
                (np.sqrt(shared) * common + np.sqrt(1 - shared) * rng.standard_normal(len(shared)))[
                    None
                ]
            )
            link = Link(task, "logistic", position[order], position[order], run[order])
            link = replace(link, accuracy=link.sigmoid(p, link.position)[0])
            covariance = (
                p["discrepancy"] ** 2 * link.discrepancy_covariance
                + p["noise"] ** 2 * link.noise_covariance
            )
            scores[index, order] = rng.multivariate_normal(
                link.accuracy, covariance + link.floor_sd**2
            ).clip(0, 1)
        chain = replace(chain, scores=blank.assign(value=scores[:, :-1].ravel()))
        drawn = chain.predict(chain.sample(200), dict.fromkeys(chain.routes, 1.0)).draws[:, :, -1]
        low, high = np.quantile(np.c_[drawn, drawn.mean(axis=1)], [0.05, 0.95], axis=0)
        truth = np.r_[scores[:, -1], scores[:, -1].mean()]
        inside.append((low <= truth) & (truth <= high))
    return np.array(inside)
