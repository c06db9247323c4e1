"""The posterior predictive check: does the ladder look like the ladders that the fitted model simulates?"""

import numpy as np
import pandas as pd

from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.intervals import summarise
from bayes_forecast.notes import Finding

REPLICATES = 1000
RARE = 0.005  # of simulated ladders


def replicate(member: Posterior, seed: int) -> tuple[pd.DataFrame, list[Finding]]:
    """The fitted rows with simulated intervals and their `residual` from the law in percent; and the verdict."""
    model, draws = member.model, member.draws(REPLICATES)
    points, observed = model.data.points, model.data.log_loss
    law, simulated = model.log_law(draws, points), model.simulate(draws, np.random.default_rng(seed))
    table = pd.DataFrame({"run": points.run, "progress": points.progress, "loss": np.exp(observed)})
    table = table.assign(**summarise(np.exp(simulated)))
    table["residual"] = 100 * np.expm1(observed - np.median(law, axis=0))

    residuals = np.array([observed - law, simulated - law])  # the ladder's, then a replicate's, for each draw
    whitened = residuals @ model.errors.basis.rotation / np.sqrt(model.errors.variances(draws))
    steps = np.diff(residuals)[..., points.run[1:] == points.run[:-1]]
    found = []
    if _is_rare((whitened**2).sum(axis=-1)):
        text = "The ladder strays farther from the law than the ladders that this fit simulates."
        remedy = "Exclude runs that are off trend, or see with `compare` whether another variant does better."
        found.append(Finding("fit", "problem", text, remedy))
    if steps.size and model.errors.independent and _is_rare((residuals**2).sum(axis=-1) / (steps**2).sum(axis=-1)):
        text = "Neighbouring checkpoints miss the law together, and this model takes them as independent evidence, "
        text += "so its intervals are too narrow."
        found.append(Finding("fit", "problem", text, "Use the default model, or another with correlated errors."))
    inside = table["loss"].between(table["lower_90"], table["upper_90"]).mean()
    text = f"The ladder looks like those that this fit simulates: {inside:.0%} of its checkpoints lie in their "
    return table, found or [Finding("fit", "ok", f"{text}90% interval.")]


def _is_rare(statistic: np.ndarray) -> bool:
    ladder, replicates = statistic
    return bool(np.mean(replicates >= ladder) < RARE)
