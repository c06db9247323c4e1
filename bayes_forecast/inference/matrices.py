"""A problem's numbers, packed as the compiled model reads them."""

import numpy as np

from bayes_forecast.model.ladder_model import LadderModel

MATRICES = ("rows", "constants", "prior", "rotation")


def pack(model: LadderModel) -> list[np.ndarray]:
    """The values of `MATRICES`; `rows` is the features, then log loss, then the spectrum."""
    data, prior = model.data, model.prior
    log_loss = data.log_loss - np.log(data.scaling.typical_loss)
    return [
        np.vstack([data.points.features, log_loss, model.errors.basis.spectrum]),
        data.scaling.constants[None],
        np.vstack([prior.centre, prior.factor.T]),
        model.errors.basis.rotation,
    ]
