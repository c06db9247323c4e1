"""The direct law, which places a checkpoint by its size and tokens without any loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from scipy.special import expit

from bayes_forecast.model.features import Points
from bayes_forecast.runs.phases import mix_changes
from bayes_forecast.runs.runset import RunSet

MOST_EPOCHS = 4  # up to which repeated data is about as good as fresh (Muennighoff et al. 2023)
# The rest are judgements.
SAME_SPARSITY = 3.0  # the widest ratio between two runs' total over active parameters
WEIGHT_EFOLDS = 6.0  # of compute, over which a checkpoint's weight in the fit falls by e
LEAST_SCATTER = 0.003  # of a task's scores around its polynomial


class DirectLaw(NamedTuple):
    """`-log(s N^-alpha + (1 - s) D^-beta) - lr_cost lr`, with N and D centred on the ladder.

    Under a Gompertz link this is the law of Krajewski et al.
    """

    logit_size_share: float
    log_alpha: float
    log_beta: float
    lr_cost: float

    def position(self, points: Points) -> np.ndarray:
        """Higher for a better model, as `(points,)`."""
        size_share = expit(self.logit_size_share)
        size_term = size_share * np.exp(-np.exp(self.log_alpha) * points.log_size)
        token_term = (1 - size_share) * np.exp(-np.exp(self.log_beta) * points.log_area)
        return -np.log(size_term + token_term) - self.lr_cost * points.recent_lr


# Judgements: the law's normal prior.
PRIOR_MEAN = DirectLaw(0.0, np.log(0.25), np.log(0.25), 0.1)
PRIOR_SD = DirectLaw(1.0, 0.3, 0.3, 0.15)


def applies(ladder: RunSet, hero: RunSet) -> bool:
    """Whether size and tokens tell all: the law knows no repeats, change of mix or sparsity."""
    plans = pd.concat([ladder.plans, hero.plans])
    epochs = plans["epochs"].fillna(plans["total_tokens"] / plans["unique_tokens"])
    changes_mix = any(mix_changes(plan) for plan in plans.to_dict("records"))
    # A rung that states no total is dense, and a hero that states none is like the rungs.
    sparsity = pd.concat([_sparsity(ladder).fillna(1.0), _sparsity(hero)])
    is_sparsity_alike = sparsity.max() <= SAME_SPARSITY * sparsity.min()
    return bool(is_sparsity_alike and not changes_mix and not (epochs > MOST_EPOCHS).any())


def _sparsity(runs: RunSet) -> pd.Series:
    return runs.plans["total_params"] / runs.plans["params"]


def fit_direct_law(tasks: Sequence[tuple[Points, np.ndarray]]) -> DirectLaw:
    """The one law along which all tasks' scores line up best, by least squares with its prior.

    `tasks` has each task's checkpoints and its scores there.
    """
    scales = []
    for points, scores in tasks:
        scatter = np.hypot(_misfit(PRIOR_MEAN, points, scores).std(), LEAST_SCATTER)
        # Checkpoints of one run, and tasks of one checkpoint, partly repeat each other.
        repetition = len(points) / len(set(points.run)) * np.sqrt(len(tasks))
        scales.append(scatter * np.sqrt(repetition))

    def residuals(values: np.ndarray) -> np.ndarray:
        parts = [(values - PRIOR_MEAN) / PRIOR_SD]
        for (points, scores), scale in zip(tasks, scales, strict=True):
            parts.append(_misfit(DirectLaw(*values), points, scores) / scale)
        return np.concatenate(parts)

    return DirectLaw(*least_squares(residuals, PRIOR_MEAN, ftol=1e-4).x)


def _misfit(law: DirectLaw, points: Points, scores: np.ndarray) -> np.ndarray:
    """The weighted residuals of a polynomial in position, at most cubic, as `(points,)`."""
    log_compute = points.log_size + points.log_area
    weights = np.exp((log_compute - log_compute.max()) / WEIGHT_EFOLDS)
    powers = np.clip(len(set(points.run)) - 1, 2, 4)
    design = weights[:, None] * np.vander(law.position(points), powers)
    weighted = weights * scores
    return weighted - design @ np.linalg.lstsq(design, weighted)[0]
