"""Compile a law's log density and gradient to the C callback that nutpie calls.

`nutpie.compile_pymc_model` does the same but cannot keep its result between processes.
"""

import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numba import types
from numba.core.ccallback import CFunc
from nutpie.compile_pymc import address_as_void_pointer
from pytensor.gradient import grad_not_implemented
from pytensor.graph import Apply, Op, Variable, rewrite_graph
from pytensor.link.numba.dispatch.basic import numba_funcify
from pytensor.tensor import TensorVariable

from bayes_forecast.inference.nuts import exact_rounding
from bayes_forecast.model.features import law_inputs
from bayes_forecast.model.gaussian import rotated_variances
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Array, bound, with_tails

_DOUBLES = types.CPointer(types.float64)
SIGNATURE = types.int64(types.uint64, _DOUBLES, _DOUBLES, _DOUBLES, types.CPointer(types.int64))
NOT_FINITE = 4  # nutpie takes a positive status as a point to step back from


def log_density(
    model: LadderModel, joint: bool, w: TensorVariable, matrices: list[TensorVariable]
) -> TensorVariable:
    """The log posterior of any ladder under this model's law, at the sampler's coordinates `w`.

    All data and prior settings are in five matrices. `rows` has the log loss, the spectrum, the
    features and, for several ladders, a row for each that is 1 at its checkpoints. `affine` takes
    w to the prior's standard normal coordinates, followed by the parameters' normal offsets.
    `marginals` has their centres, and the two constants of their tails.
    """
    rows, constants, affine, marginals, rotation = matrices
    kinds = model.law.parameters
    features = model.law.features
    errors = model.errors
    both = affine[0] + vector_times(w, affine[1:])
    z = both[: w.shape[0]]
    unbounded = marginals[0] + with_tails(both[w.shape[0] :], marginals[1], marginals[2], pt)

    scales = {}
    for index, (name, support) in enumerate(errors.parameters.items()):
        scales[name] = bound(support, unbounded[index - len(errors.parameters)], pt)
    if joint:
        unbounded = unbounded[: -len(scales)].reshape((len(kinds), -1))
    parameters = {}
    for index, (name, support) in enumerate(kinds.items()):
        parameters[name] = bound(support, unbounded[index], pt)
        if joint:
            parameters[name] = vector_times(parameters[name], rows[2 + len(features) :])

    x = law_inputs(rows[2:], constants[0], features)
    law = model.law.formula(SimpleNamespace(**parameters), x, pt)
    rotated = vector_times(rows[0] - pt.log(law), rotation)
    variance = rotated_variances(scales[errors.names.shared], scales[errors.names.own], rows[1])
    return -0.5 * (pt.sum(rotated**2 / variance + pt.log(variance)) + pt.sum(z**2))


def compile_callback(model: LadderModel, joint: bool) -> CFunc:
    """The log density and its gradient, as a C function with nutpie's signature."""
    w = pt.dvector()
    inputs = [pt.dmatrix() for _ in range(5)]
    density = log_density(model, joint, w, inputs)
    logp: Any = rewrite_graph(density, include=("canonicalize", "stabilize"))
    with exact_rounding(), warnings.catch_warnings():
        warnings.simplefilter("ignore", numba.NumbaWarning)
        outputs: list[Any] = [logp, pytensor.grad(logp, w)]
        function = pytensor.function([w, *inputs], outputs, mode="NUMBA", on_unused_input="ignore")
        graph = function.vm.jit_fn

        @numba.njit
        def matrix(table: np.ndarray, i: int) -> np.ndarray:
            shape = (table[3 * i + 1], table[3 * i + 2])
            return numba.carray(address_as_void_pointer(table[3 * i]), shape, np.float64)

        def callback(
            size: int,
            position: Any,
            gradient_out: np.ndarray,
            value_out: np.ndarray,
            table: np.ndarray,
        ) -> int:
            at = numba.carray(position, (size,))
            value, gradient = graph(
                at,
                matrix(table, 0),
                matrix(table, 1),
                matrix(table, 2),
                matrix(table, 3),
                matrix(table, 4),
            )
            total = value.item()
            value_out[0] = total
            for i in range(size):
                gradient_out[i] = gradient[i]
                total += gradient[i]
            return 0 if np.isfinite(total) else NOT_FINITE

        return numba.cfunc(SIGNATURE)(callback)


def machine_code(function: CFunc) -> bytes | None:
    """The callback's object file, unless it holds addresses that only this process can use."""
    library = function._library  # type: ignore[attr-defined]
    return None if library.has_dynamic_globals else library.serialize_using_object_code()[2][0]


class MatVec(Op):
    """`matrix @ vector`, or `vector @ matrix` when transposed; the matrix is data.

    It is plain loops: PyTensor's own product finds BLAS through Python, and cannot be cached.
    """

    __props__ = ("transposed",)

    def __init__(self, transposed: bool) -> None:
        self.transposed = transposed

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, [pt.as_tensor(value) for value in inputs], [pt.dvector()])

    def perform(
        self,
        node: Apply,
        inputs: Sequence[np.ndarray],
        output_storage: list[list[np.ndarray | None]],
    ) -> None:
        matrix, vector = inputs
        output_storage[0][0] = vector @ matrix if self.transposed else matrix @ vector

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list:
        return [
            grad_not_implemented(self, 0, inputs[0]),
            MatVec(not self.transposed)(inputs[0], cotangents[0]),
        ]


def vector_times(vector: Array, matrix: Array) -> pt.TensorVariable:
    return pt.as_tensor(MatVec(transposed=True)(matrix, vector))


def _across_rows(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    out = np.empty(matrix.shape[0])
    for i in range(matrix.shape[0]):
        total = 0.0
        for j in range(matrix.shape[1]):
            total += matrix[i, j] * vector[j]
        out[i] = total
    return out


def _down_columns(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    out = np.zeros(matrix.shape[1])
    for i in range(matrix.shape[0]):
        weight = vector[i]
        for j in range(matrix.shape[1]):
            out[j] += weight * matrix[i, j]
    return out


@numba_funcify.register(MatVec)
def _compile(op: MatVec, **_: object) -> Callable:
    return numba.njit(
        _down_columns if op.transposed else _across_rows, fastmath={"reassoc", "contract"}
    )
