"""Each fitted checkpoint against the law, the Gaussian process, and all the other checkpoints."""

import warnings

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats import loo_pit
from arviz_stats.base import array_stats

from bayes_forecast.checks.predictive import replicates
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.intervals import summarise
from bayes_forecast.notes import Finding
from bayes_forecast.sentences import diagnosis as say

REPLICATES = 1000
SIGNIFICANCE = 0.01  # that of ArviZ's plot_loo_pit


def residual_table(posterior: Posterior, tree: xr.DataTree, seed: int) -> pd.DataFrame:
    """The fitted rows, with the intervals of simulated ladders, their residuals and LOO-PIT."""
    data = posterior.model.data
    _, law, errors = replicates(posterior, REPLICATES, seed)
    columns = {
        "run": data.points.run,
        "progress": data.points.progress,
        "loss": np.exp(data.log_loss),
        **summarise(np.exp(law + errors)),
        "residual": 100 * np.expm1(data.log_loss - np.median(law, axis=0)),
        "residual_after_gp": 100 * np.expm1(np.median(_own_errors(posterior), axis=0)),
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="arviz_stats")
        columns["loo_pit"] = loo_pit(tree, pareto_pit=True)["log_loss"].to_numpy()
    return pd.DataFrame(columns)


def _own_errors(posterior: Posterior) -> np.ndarray:
    """What the law and every term that runs share leave of each row, as `(draws, rows)`.

    That is b² K Σ⁻¹ r, where K is the covariance of a run's own offset and noise and b its scale.
    """
    model = posterior.model
    errors = model.errors
    draws = posterior.draws(REPLICATES)
    of_rungs = [term for term in errors.terms if term.on != "heroes"]
    own = [term for term in of_rungs if term.scale == errors.names.own and term.part != "trend"]
    covariance = errors.total(own, errors.pairs(model.data.points, model.data.points))
    rotation = errors.basis.rotation
    solved = (model.residuals(draws) @ rotation / errors.variances(draws)) @ rotation.T
    return errors.scales(draws).own ** 2 * solved @ covariance


def loo_pit_finding(pit: np.ndarray) -> Finding:
    """ArviZ's test of whether the LOO-PIT values are uniform, and which way they are not."""
    p_value = float(array_stats.uniformity_test(pit)[0])
    from_centre = np.abs(pit - 0.5)
    coverage = say.Coverage(np.mean(from_centre < 0.25), np.mean(from_centre < 0.45), p_value)
    if p_value >= SIGNIFICANCE:
        return say.loo_pit_uniform(coverage)
    # A few extreme values can reject uniformity alone, however many others are near the centre.
    has_outliers = (1 - 2 * from_centre.max()) * len(pit) < SIGNIFICANCE
    if coverage.in_50 > 0.5 and coverage.in_90 >= 0.9 and not has_outliers:
        return say.loo_pit_wide(coverage)
    return say.loo_pit_misfit(coverage)
