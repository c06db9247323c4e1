"""Compile a law's log density and gradient to the C callback that nutpie calls.

`nutpie.compile_pymc_model` does the same, but cannot keep its result between processes. Here each
formula of the model is compiled for one number at a time, with its derivatives from PyTensor, and
loops apply the chain rule. That compiles several times faster than one graph of arrays.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from numba import types
from numba.core.ccallback import CFunc
from numba.np.unsafe.ndarray import to_fixed_tuple
from nutpie.compile_pymc import address_as_void_pointer
from pytensor.tensor import TensorVariable

from bayes_forecast.inference.nuts import exact_rounding
from bayes_forecast.model.error_model import ErrorModel
from bayes_forecast.model.features import CONSTANTS
from bayes_forecast.model.gaussian import rotated_variances
from bayes_forecast.model.laws import Law
from bayes_forecast.model.priors import BOUNDS, bound, with_tails

_DOUBLES = types.CPointer(types.float64)
SIGNATURE = types.int64(types.uint64, _DOUBLES, _DOUBLES, _DOUBLES, types.CPointer(types.int64))
SCALES = len(ErrorModel.names)
NOT_FINITE = 4  # nutpie takes a positive status as a point to step back from

# These functions are only called from compiled code, and wrappers for Python are slow to compile.
_jit: Any = partial(numba.njit, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def compile_callback(law: Law) -> CFunc:
    """The log posterior of any ladder under this law, as a C function with nutpie's signature.

    All data and prior settings are in the four matrices of `_fast.density_of`.
    """
    count = len(law.parameters)
    width = count + len(law.features) + len(CONSTANTS)
    with exact_rounding(), warnings.catch_warnings():
        warnings.simplefilter("ignore", numba.NumbaWarning)
        parameter = _with_derivatives(_parameter, inputs=5, differentiated=1)
        log_law = _with_derivatives(partial(_log_law, law), inputs=width, differentiated=count)
        log_normal = _with_derivatives(_log_normal, inputs=4, differentiated=3)

        def callback(
            size: int, position: Any, gradient: np.ndarray, density: np.ndarray, table: np.ndarray
        ) -> int:
            rows = _matrix(table, 0)
            affine = _matrix(table, 1)
            marginals = _matrix(table, 2)
            rotation = _matrix(table, 3)
            shared = size - SCALES  # the error scales follow the law's parameters, in this order
            own = shared + 1
            ladders = shared // max(count, 1)

            # The prior's standard normal coordinates, and then the parameters' normal offsets.
            moved = _down_columns(affine, numba.carray(position, (size,)))
            moved_slopes = np.empty(2 * size)
            values = np.empty(size)
            value_slopes = np.empty(size)
            total = 0.0
            for j in range(size):
                z = affine[size, j] + moved[j]
                total -= z**2 / 2
                moved_slopes[j] = -z
                offset = affine[size, size + j] + moved[size + j]
                values[j], moved_slopes[size + j] = parameter(
                    offset, marginals[j, 0], marginals[j, 1], marginals[j, 2], marginals[j, 3]
                )
                value_slopes[j] = 0.0

            arguments = np.empty(width)
            residuals = np.empty(len(rows))
            jacobian = np.empty((len(rows), count))
            for i in range(len(rows)):
                for k in range(count):
                    arguments[k] = values[k * ladders + int(rows[i, 2])]
                for k in range(count, width):
                    arguments[k] = rows[i, 3 + k - count]
                at_row = log_law(*to_fixed_tuple(arguments, width))  # type: ignore[call-arg]
                residuals[i] = rows[i, 0] - at_row[0]
                for k in range(count):
                    jacobian[i, k] = at_row[1 + k]

            rotated = _down_columns(rotation, residuals)
            rotated_slopes = np.empty(len(rows))
            for i in range(len(rows)):
                term, rotated_slopes[i], by_shared, by_own = log_normal(
                    rotated[i], values[shared], values[own], rows[i, 1]
                )
                total += term
                value_slopes[shared] += by_shared
                value_slopes[own] += by_own
            density[0] = total

            # The chain rule, back through the rotation, the law, the bounds and the affine map.
            residual_slopes = _across_rows(rotation, rotated_slopes)
            for i in range(len(rows)):
                for k in range(count):
                    j = k * ladders + int(rows[i, 2])
                    value_slopes[j] -= residual_slopes[i] * jacobian[i, k]
            for j in range(size):
                moved_slopes[size + j] *= value_slopes[j]
            slopes = _across_rows(affine, moved_slopes)
            for j in range(size):
                gradient[j] = slopes[j]
                total += slopes[j]
            return 0 if np.isfinite(total) else NOT_FINITE

        return numba.cfunc(SIGNATURE)(callback)


def machine_code(function: CFunc) -> bytes | None:
    """The callback's object file, unless it holds addresses that only this process can use."""
    library = function._library  # type: ignore[attr-defined]
    return None if library.has_dynamic_globals else library.serialize_using_object_code()[2][0]


def _with_derivatives(
    formula: Callable[..., TensorVariable], inputs: int, differentiated: int
) -> Callable[..., Sequence[float]]:
    """A compiled function of numbers: the formula's value, and its derivatives in the first few."""
    numbers = [ps.float64() for _ in range(inputs)]
    tensors: list[Any] = [pt.tensor_from_scalar(number) for number in numbers]
    value = formula(*tensors)
    derivatives: Any = pytensor.grad(value, tensors[:differentiated], disconnected_inputs="ignore")
    outputs = [pt.scalar_from_tensor(each.astype("float64")) for each in (value, *derivatives)]
    return pytensor.function(numbers, outputs, mode="NUMBA", on_unused_input="ignore").vm.jit_fn


def _parameter(
    offset: TensorVariable,
    centre: TensorVariable,
    stretch: TensorVariable,
    gain: TensorVariable,
    kind: TensorVariable,
) -> TensorVariable:
    """A parameter from its normal offset. `kind` is the position of its support in `BOUNDS`."""
    unbounded = centre + with_tails(offset, stretch, gain, pt)
    value = unbounded
    for number, support in enumerate(BOUNDS):
        value = pt.switch(pt.eq(kind, number), bound(support, unbounded, pt), value)
    return value


def _log_law(law: Law, *arguments: TensorVariable) -> TensorVariable:
    """At one checkpoint, from the parameters, the features and the constants."""
    count = len(law.parameters)
    parameters = dict(zip(law.parameters, arguments[:count], strict=True))
    x = dict(zip([*law.features, *CONSTANTS], arguments[count:], strict=True))
    return pt.log(law.formula(SimpleNamespace(**parameters), SimpleNamespace(**x), pt))


def _log_normal(
    rotated: TensorVariable, shared: TensorVariable, own: TensorVariable, spectrum: TensorVariable
) -> TensorVariable:
    """The log density of one rotated residual, up to a constant."""
    variance = rotated_variances(shared, own, spectrum)
    return -0.5 * (rotated**2 / variance + pt.log(variance))


@_jit
def _matrix(table: np.ndarray, i: int) -> np.ndarray:
    shape = (table[3 * i + 1], table[3 * i + 2])
    return numba.carray(address_as_void_pointer(table[3 * i]), shape, np.float64)


# The products are plain loops: BLAS is found through Python, so a call to it cannot be cached.


@_jit(fastmath={"reassoc", "contract"})
def _across_rows(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return matrix @ vector."""
    out = np.empty(matrix.shape[0])
    for i in range(matrix.shape[0]):
        total = 0.0
        for j in range(matrix.shape[1]):
            total += matrix[i, j] * vector[j]
        out[i] = total
    return out


@_jit(fastmath={"reassoc", "contract"})
def _down_columns(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return vector @ matrix, over as many rows as the vector has entries."""
    out = np.empty(matrix.shape[1])
    for j in range(matrix.shape[1]):
        out[j] = 0.0
    for i in range(len(vector)):
        weight = vector[i]
        for j in range(matrix.shape[1]):
            out[j] += weight * matrix[i, j]
    return out
