"""Score held-out rungs, and turn the scores into a ranking with weights."""

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax
from scipy.stats import norm

from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import summarise
from bayes_forecast.model.features import points_of
from bayes_forecast.runs.runset import Ladder

SCORES = ["log_score", "crps", "error", "in_50", "in_90"]
DRAWS, RESAMPLES = 2000, 4000
# A variant is clearly worse once the held-out scales are 20 times likelier under the best, in nearly every resampling.
CLEAR_LOG_ODDS, CLEAR_SHARE, FEWEST_SCALES = np.log(20), 0.9, 2


def score_rungs(fit: Fit, ladder: Ladder, rows: np.ndarray) -> pd.DataFrame:
    """`SCORES` by run, averaged over these of the ladder's checkpoints. All but the log score are in percent."""
    member, truth = fit.members[0], ladder.checkpoints["loss"].to_numpy()[rows]
    view = member.predict(points_of(member.model.data.scaling, ladder, rows), DRAWS)
    spread = np.sqrt(sum(view.variances().values()))
    # The same noise for every variant, so that chance does not enter their differences.
    loss = np.exp(view.mean + spread * np.random.default_rng(fit.seed).standard_normal(view.mean.shape))
    bands = summarise(loss)
    scores = {
        "log_score": logsumexp(norm.logpdf(np.log(truth), view.mean, spread), axis=0) - np.log(DRAWS),
        "crps": 100 * crps(loss, truth) / truth,
        "error": 100 * np.abs(bands["median"] / truth - 1),
    }
    for width in ("50", "90"):
        scores[f"in_{width}"] = 100.0 * ((bands[f"lower_{width}"] <= truth) & (truth <= bands[f"upper_{width}"]))
    return pd.DataFrame({"run": view.points.run, **scores}).groupby("run", sort=False, as_index=False).mean()


def crps(draws: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score: twice the pinball loss, averaged over every quantile."""
    levels = (np.arange(len(draws))[:, None] + 0.5) / len(draws)
    miss = truth - np.sort(draws, axis=0)
    return 2 * np.maximum(levels * miss, (levels - 1) * miss).mean(axis=0)


def rank(held_out: pd.DataFrame, models: list[str], seed: int) -> pd.DataFrame:
    """By model, best first: `weight`, `SCORES` and `clearly_worse`. Each held-out scale counts as one observation.

    The weights are pseudo-Bayesian model averaging with the Bayesian bootstrap, so few scales give even weights.
    """
    if held_out.empty:
        return pd.DataFrame(
            {"weight": 1 / len(models), **dict.fromkeys(SCORES, np.nan), "clearly_worse": False}, models
        )
    by_scale = held_out.groupby(["model", "scale"])[SCORES].mean()
    table = by_scale.groupby("model").mean().loc[models].sort_values("log_score", ascending=False, kind="stable")
    scores = by_scale["log_score"].unstack().loc[table.index].to_numpy()
    count = scores.shape[1]
    totals = count * np.random.default_rng(seed).dirichlet(np.ones(count), RESAMPLES) @ scores.T
    is_behind = (scores[0] - scores).sum(axis=1) > CLEAR_LOG_ODDS
    is_steady = (totals[:, :1] > totals).mean(axis=0) >= CLEAR_SHARE
    table.insert(0, "weight", softmax(totals, axis=1).mean(axis=0))
    return table.assign(clearly_worse=is_behind & is_steady & (count >= FEWEST_SCALES))
