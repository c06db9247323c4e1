"""The PyMC model of several ladders. Their number is in the data too, so that it compiles once per law."""

from types import SimpleNamespace

import pymc as pm
import pytensor.tensor as pt

from bayes_forecast.inference.matvec import vector_times
from bayes_forecast.inference.pymc_model import data_matrices, observe
from bayes_forecast.model.error_models import ErrorModel
from bayes_forecast.model.features import FEATURES, law_inputs
from bayes_forecast.model.laws import Law
from bayes_forecast.model.priors import bound, named_parameters


def build_joint_model(law: Law) -> pm.Model:
    """`rows` ends in one row for each ladder, which is 1 at that ladder's checkpoints."""
    with pm.Model() as model:
        rows, constants, prior, rotation = data_matrices()
        membership = rows[len(FEATURES) + 2 :]
        z = pm.Normal("z", shape=(prior.shape[1],))
        unbounded = prior[0] + vector_times(z, prior[1:])
        by_ladder = unbounded[: -len(ErrorModel.parameters)].reshape((len(law.parameters), -1))
        by_row = {
            name: vector_times(bound(kind, by_ladder[i], pt), membership)
            for i, (name, kind) in enumerate(law.parameters.items())
        }
        scales = named_parameters(ErrorModel.parameters, unbounded[-len(ErrorModel.parameters) :], pt)
        log_law = pt.log(law.formula(SimpleNamespace(**by_row), law_inputs(rows, constants[0]), pt))
        observe(log_law, rows, rotation, scales.law_scale, scales.run_scale)
    return model
