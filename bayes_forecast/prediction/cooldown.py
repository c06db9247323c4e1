"""Where a run would end if it were cooled down from each of its checkpoints."""

import numpy as np

from bayes_forecast.intervals import quantiles
from bayes_forecast.model.features import Points
from bayes_forecast.prediction.curves import (
    CURVES,
    DRAWS,
    Component,
    Mixture,
    evaluation_scores,
    interpolated,
    knots_among,
    scaling_of,
    shares,
    stream,
)
from bayes_forecast.prediction.run_plan import RunPlan, plans_of
from bayes_forecast.runs.runset import RunSet

COOLED_LEVELS = {"cooled_median": 0.5, "cooled_lower_90": 0.05, "cooled_upper_90": 0.95}
RATES = {"lr", "recent_lr", "slow_lr"}
# A judgement: each cooldown is a plan of its own, and their ends lie on a smooth curve.
COOLDOWNS_IN_ALL = 200
FEWEST_COOLDOWNS = 20
MOST_COOLDOWNS = 100


def cooled_columns(fit: Mixture, runs: RunSet) -> dict[str, np.ndarray]:
    """The `cooled_` columns by checkpoint; none without curves, or for a law without the rate."""
    if not runs.has_curves or not can_cool(fit):
        return {}
    plans = plans_of(runs, scaling_of(fit).sizing)
    latent = np.empty((len(COOLED_LEVELS), len(runs.checkpoints)))
    for index, plan in enumerate(plans):
        own = runs.run_index == index
        latent[:, own] = cooled_quantiles(fit, plan, runs.progress[own], len(plans))
    loss = np.exp(fit.weighted[0][0].model.link.log_loss(latent))
    return dict(zip(COOLED_LEVELS, loss, strict=True))


def can_cool(fit: Mixture) -> bool:
    """Whether every variant's law knows the learning rate."""
    return all(RATES & set(posterior.model.law.reads) for posterior, _ in fit.weighted)


def cooled_quantiles(fit: Mixture, plan: RunPlan, progress: np.ndarray, runs: int) -> np.ndarray:
    """Latent `(COOLED_LEVELS, points)` before any reading, for one of so many `runs`.

    Each cooldown takes the random numbers that a forecast of that plan alone would give its end.
    """
    if np.isnan(plan.total) or not len(progress):
        return np.full((len(COOLED_LEVELS), len(progress)), np.nan)
    most = int(np.clip(COOLDOWNS_IN_ALL // runs, FEWEST_COOLDOWNS, MOST_COOLDOWNS))
    knots = knots_among(plan, progress, most)
    cooldowns = [plan.cooled_from(share * plan.total) for share in knots.tolist()]
    end = np.ones(1)
    components = [Component(posterior, weight) for posterior, weight in fit.weighted]
    latent = []
    noise = []
    for number, (component, share) in enumerate(shares(components, DRAWS)):
        scaling = component.posterior.model.data.scaling
        ends = Points.join([cooldown.points_at(scaling, end) for cooldown in cooldowns])
        predictive = component.predict(ends, share)
        latent.append(predictive.sample_latent(stream(fit.seed, CURVES, number), jointly=False))
        noise.append(predictive.noise)
    measured = np.vstack(latent) + np.vstack(noise) * evaluation_scores(fit.seed, 0, end, DRAWS)
    return interpolated(quantiles(measured, list(COOLED_LEVELS.values())), knots, progress)
