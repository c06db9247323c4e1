"""Sample a fit's variants again, with heroes' readings among their data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayes_forecast.model.features import Points
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.prediction.conditioning import Moments
from bayes_forecast.prediction.curves import DRAWS, Component, Hero, at_readings, shares


def sampled_with_readings(
    components: Sequence[Component], heroes: Sequence[Hero], seed: int
) -> list[Component]:
    """The weighed `components` that still count, each with a posterior that has seen the log."""
    from bayes_forecast.inference.sampling import sample_posterior  # imports PyMC

    sampled = []
    for component, share in shares(components, DRAWS):
        posterior = sample_posterior(_with_readings(component, heroes), seed=seed)
        # The ladder alone goes on correcting the law, and conditioning adds the readings.
        posterior = replace(posterior, model=component.posterior.model)
        sampled.append(Component(posterior, share / DRAWS, component.scales, True))
    return sampled


def _with_readings(component: Component, heroes: Sequence[Hero]) -> LadderModel:
    """The model with a row for each reading, and the hero scales at their root mean squares."""
    model = component.posterior.model
    data = model.data
    predictive, observed = at_readings(component.posterior, heroes)
    no_targets = np.empty(0, dtype=int)
    moments = Moments.of(predictive, list(component.scales), observed, no_targets, with_law=False)
    typical = np.sqrt([np.mean(values**2) for values in component.scales.values()])
    # The discrepancy is part of the model already, and it multiplies own errors by their scale.
    heroes_own = moments.among_at(typical) - predictive.typical_discrepancy()
    heroes_own /= np.mean(predictive.scales.own**2)

    added = len(observed.latent)
    between = np.zeros((len(data.log_loss), added))
    own = np.block([[model.errors.own_covariance, between], [between.T, heroes_own]])
    joint = replace(
        data,
        points=Points.join([data.points, predictive.points]),
        log_loss=np.r_[data.log_loss, observed.latent],
        excess=np.r_[data.excess, np.zeros(added)],
        rows=np.r_[data.rows, np.full(added, -1)],
    )
    errors = replace(model.errors, data=joint, given_own=own)
    return LadderModel(model.variant, joint).with_errors(errors)
