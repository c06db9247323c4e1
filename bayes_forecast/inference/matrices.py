"""A problem's numbers, packed as the compiled model reads them."""

import numpy as np

from bayes_forecast.posterior.problem import Problem

MATRICES = ("rows", "constants", "prior", "rotation")


def pack(problem: Problem) -> list[np.ndarray]:
    """The values of `MATRICES`; `rows` is the features, then log loss, then the spectrum."""
    evidence, prior = problem.evidence, problem.prior
    log_loss = evidence.log_loss - np.log(evidence.frame.typical_loss)
    return [
        np.vstack([evidence.points.features, log_loss, problem.basis.spectrum]),
        evidence.frame.constants[None],
        np.vstack([prior.centre, prior.factor.T]),
        problem.basis.rotation,
    ]
