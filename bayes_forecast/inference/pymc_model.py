"""The PyMC model. All data and prior settings are in four matrices, so that it compiles once per law."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_forecast.inference.matrices import MATRICES
from bayes_forecast.inference.matvec import vector_times
from bayes_forecast.model.error_models import ErrorModel
from bayes_forecast.model.features import FEATURES, law_inputs
from bayes_forecast.model.laws import Law
from bayes_forecast.model.priors import named_parameters


def data_matrices() -> list[Any]:
    """Placeholders for `MATRICES`, to be made inside a model."""
    return [pm.Data(name, np.ones((2, 2))) for name in MATRICES]


def observe(log_law: Any, rows: Any, rotation: Any, law_scale: Any, run_scale: Any) -> None:
    """The likelihood with every error term integrated out: the rotated residuals are independent."""
    log_loss, spectrum = rows[len(FEATURES)], rows[len(FEATURES) + 1]
    rotated, variance = vector_times(log_loss - log_law, rotation), law_scale**2 * spectrum + run_scale**2
    pm.Potential("log_loss", -0.5 * pt.sum(rotated**2 / variance + pt.log(variance)))


def build_model(law: Law) -> pm.Model:
    with pm.Model() as model:
        rows, constants, prior, rotation = data_matrices()
        z = pm.Normal("z", shape=len({**law.parameters, **ErrorModel.parameters}))
        p = named_parameters({**law.parameters, **ErrorModel.parameters}, prior[0] + vector_times(z, prior[1:]), pt)
        log_law = pt.log(law.formula(p, law_inputs(rows, constants[0]), pt))
        observe(log_law, rows, rotation, p.law_scale, p.run_scale)
    return model
