"""What a ladder can tell about a law's parameters, and what it leaves to the priors."""

import numpy as np
import pandas as pd

from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.priors import Draws

INFORMED_WIDTH, INFORMED_SHIFT = 0.8, 1.0
ONE_LINE = 0.15  # standard deviation of the rungs across their main direction, in log size and log length


def standardised(member: Posterior, draws: Draws | None = None) -> np.ndarray:
    """Draws in the coordinates in which the prior is standard normal."""
    return member.model.prior.standardised(draws or member.draws())


def learning(member: Posterior) -> pd.DataFrame:
    """By free parameter: the posterior's `width` and `shift` in prior standard deviations, and `informed`."""
    prior = member.model.prior
    spread = np.linalg.norm(prior.factor, axis=1)
    free = spread > 0
    scaled = (prior.normal(member.draws()) - prior.centre)[:, free] / spread[free]
    width, shift = scaled.std(axis=0), scaled.mean(axis=0)
    informed = (width < INFORMED_WIDTH) | (np.abs(shift) > INFORMED_SHIFT)
    return pd.DataFrame({"width": width, "shift": shift, "informed": informed}, index=prior.free)


def free_exponents(member: Posterior) -> list[str]:
    prior = member.model.prior
    return [name for name in prior.free if prior.kinds[name] == "exponent"]


def lies_on_one_line(member: Posterior) -> bool:
    """Whether a rung's size all but fixes its length, or the reverse."""
    points = member.model.data.points
    scales = np.unique([points.log_size, points.log_length], axis=1)
    return bool(np.linalg.eigvalsh(np.cov(scales, bias=True))[0] < ONE_LINE**2)
