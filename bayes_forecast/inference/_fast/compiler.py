"""Compile a law's log density and gradient to the C callback that nutpie calls.

`nutpie.compile_pymc_model` does the same but cannot keep its result between processes.
"""

import warnings
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numba import types
from numba.core.ccallback import CFunc
from nutpie.compile_pymc import address_as_void_pointer
from pytensor.graph import rewrite_graph
from pytensor.tensor import TensorVariable

from bayes_forecast.inference._fast.matvec import vector_times
from bayes_forecast.model.error_models.base import rotated_variances
from bayes_forecast.model.features import law_inputs
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import bound

_DOUBLES = types.CPointer(types.float64)
SIGNATURE = types.int64(types.uint64, _DOUBLES, _DOUBLES, _DOUBLES, types.CPointer(types.int64))
NOT_FINITE = 4  # nutpie takes a positive status as a point to step back from


def log_density(model: LadderModel, joint: bool, w: TensorVariable, matrices: list[TensorVariable]) -> TensorVariable:
    """Of any ladder under this model's law: all data and prior settings are in four matrices.

    `rows` has log loss, the spectrum, the features and, for several ladders, a row for each that is 1 at its
    checkpoints. `affine` takes w to the prior's standard normal coordinates and then the unbounded parameters.
    """
    rows, constants, affine, rotation = matrices
    kinds, errors, features = model.law.parameters, model.errors, model.law.features
    both = affine[0] + vector_times(w, affine[1:])
    z, unbounded = both[: w.shape[0]], both[w.shape[0] :]
    scales = {
        name: bound(kind, unbounded[i], pt)
        for i, (name, kind) in enumerate(errors.parameters.items(), -len(errors.parameters))
    }
    if joint:
        unbounded = unbounded[: -len(scales)].reshape((len(kinds), -1))
    parameters = {name: bound(kind, unbounded[i], pt) for i, (name, kind) in enumerate(kinds.items())}
    if joint:
        parameters = {name: vector_times(values, rows[2 + len(features) :]) for name, values in parameters.items()}
    law = model.law.formula(SimpleNamespace(**parameters), law_inputs(rows[2:], constants[0], features), pt)
    rotated = vector_times(rows[0] - pt.log(law), rotation)
    variance = rotated_variances(scales[errors.names.shared], scales[errors.names.own], rows[1])
    return -0.5 * (pt.sum(rotated**2 / variance + pt.log(variance)) + pt.sum(z**2))


def compile_callback(model: LadderModel, joint: bool) -> CFunc:
    w, inputs = pt.dvector(), [pt.dmatrix() for _ in range(4)]
    logp: Any = rewrite_graph(log_density(model, joint, w, inputs), include=("canonicalize", "stabilize"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", numba.NumbaWarning)
        outputs: list[Any] = [logp, pytensor.grad(logp, w)]
        graph = pytensor.function([w, *inputs], outputs, mode="NUMBA", on_unused_input="ignore").vm.jit_fn

        @numba.njit
        def matrix(table: np.ndarray, i: int) -> np.ndarray:
            shape = (table[3 * i + 1], table[3 * i + 2])
            return numba.carray(address_as_void_pointer(table[3 * i]), shape, np.float64)

        def callback(
            size: int, position: Any, gradient_out: np.ndarray, value_out: np.ndarray, table: np.ndarray
        ) -> int:
            at = numba.carray(position, (size,))
            value, gradient = graph(at, matrix(table, 0), matrix(table, 1), matrix(table, 2), matrix(table, 3))
            total = value_out[0] = value.item()
            for i in range(size):
                gradient_out[i] = gradient[i]
                total += gradient[i]
            return 0 if np.isfinite(total) else NOT_FINITE

        return numba.cfunc(SIGNATURE)(callback)


def machine_code(function: CFunc) -> bytes | None:
    """The callback's object file, unless it holds addresses that only this process can use."""
    library = function._library  # type: ignore[attr-defined]
    return None if library.has_dynamic_globals else library.serialize_using_object_code()[2][0]
