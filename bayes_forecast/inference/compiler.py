"""Compile a PyMC model's log density and gradient to the C callback that nutpie calls.

`nutpie.compile_pymc_model` does the same but cannot keep its result between processes.
"""

import warnings
from typing import Any

import numba
import numpy as np
import pymc as pm
import pytensor
from numba import types
from nutpie.compile_pymc import address_as_void_pointer
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.replace import graph_replace

from bayes_forecast.inference.matrices import MATRICES

_DOUBLES = types.CPointer(types.float64)
SIGNATURE = types.int64(types.uint64, _DOUBLES, _DOUBLES, _DOUBLES, types.CPointer(types.int64))
NOT_FINITE = 4  # nutpie takes a positive status as a point to step back from


def compile_callback(model: pm.Model) -> Any:
    """A Numba `CFunc` for a model with the one vector `z` and the data in `MATRICES`."""
    (z,) = model.value_vars
    inputs = [model[name].type() for name in MATRICES]
    replacements = dict(zip((model[name] for name in MATRICES), inputs, strict=True))
    logp = graph_replace(model.logp(), replacements, strict=False)  # a law need not read the constants
    logp = rewrite_pregrad(logp)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", numba.NumbaWarning)
        outputs: list[Any] = [logp, pytensor.grad(logp, z)]
        graph = pytensor.function([z, *inputs], outputs, mode="NUMBA", on_unused_input="ignore").vm.jit_fn

        @numba.njit
        def matrix(table: Any, i: int) -> Any:
            shape = (table[3 * i + 1], table[3 * i + 2])
            return numba.carray(address_as_void_pointer(table[3 * i]), shape, np.float64)

        def callback(size: Any, position: Any, gradient_out: Any, value_out: Any, table: Any) -> int:
            at = numba.carray(position, (size,))
            value, gradient = graph(at, matrix(table, 0), matrix(table, 1), matrix(table, 2), matrix(table, 3))
            total = value_out[0] = value.item()
            for i in range(size):
                gradient_out[i] = gradient[i]
                total += gradient[i]
            return 0 if np.isfinite(total) else NOT_FINITE

        return numba.cfunc(SIGNATURE)(callback)


def machine_code(function: Any) -> bytes | None:
    """The callback's object file, unless it holds addresses that only this process can use."""
    library = function._library
    return None if library.has_dynamic_globals else library.serialize_using_object_code()[2][0]
