"""Set a variant against a ladder, without the checkpoints that the others contradict."""

from dataclasses import replace

import numpy as np

from bayes_forecast.inference.laplace import fit_laplace, linearised_precision
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.thinning import bumps
from bayes_forecast.model.training_data import require_suitable, select_training_data
from bayes_forecast.model.variants import Variant, law_of
from bayes_forecast.runs.columns import PLAN_COLUMNS
from bayes_forecast.runs.runset import RunSet

# Judgements: a spike is this many standard deviations, and this much log loss, from what the other
# rows predict; and a ladder with more of them has another fault.
SPIKE_SIGMAS = 4.0
SMALLEST_SPIKE = 0.015
MOST_SPIKES = 5


def screened_model(variant: Variant, ladder: RunSet) -> LadderModel:
    """The model of the ladder, with its worst spikes left out one by one."""
    require_suitable(variant, ladder)
    ladder = _without_unread_numbers(ladder, variant)
    spikes: list[int] = []
    while True:
        model = LadderModel(variant, select_training_data(ladder, spikes))
        spike = _worst_spike(model, ladder) if len(spikes) < MOST_SPIKES else None
        if spike is None:
            return model
        spikes.append(int(model.data.rows[spike]))


def _without_unread_numbers(ladder: RunSet, variant: Variant) -> RunSet:
    """A column that the law does not read must not matter, since a saved fit does not keep it."""
    read = {*PLAN_COLUMNS, *law_of(variant).reads}
    unread = [name for name in ladder.plans.select_dtypes("number") if name not in read]
    return replace(ladder, plans=ladder.plans.drop(columns=unread)) if unread else ladder


def _worst_spike(model: LadderModel, ladder: RunSet) -> int | None:
    """The row that is farthest from its leave-one-out prediction, (P r)_i / P_ii, if too far."""
    _, run, counts = np.unique(model.data.points.run, return_inverse=True, return_counts=True)
    # Without neighbours, or a model of how they agree, a spike cannot be told from an unusual run.
    has_neighbours = counts[run] >= 3
    if model.errors.independent or not has_neighbours.any():
        return None
    residuals, precision = linearised_precision(model, fit_laplace(model))
    miss = np.abs(precision @ residuals / np.diag(precision))
    # The model also misses the steep start of a run, so a spike has to stand out in the log itself.
    stands_out = np.minimum(miss, bumps(ladder, model.data.rows)) > SMALLEST_SPIKE
    sigmas = np.where(has_neighbours & stands_out, miss * np.sqrt(np.diag(precision)), 0)
    return int(sigmas.argmax()) if sigmas.max() > SPIKE_SIGMAS else None
