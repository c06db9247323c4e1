"""A matrix-vector product as plain loops. PyTensor's own finds BLAS through Python, which cannot be cached."""

from collections.abc import Callable, Sequence

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import grad_not_implemented
from pytensor.graph import Apply, Op, Variable
from pytensor.link.numba.dispatch.basic import numba_funcify

from bayes_forecast.model.priors import Array


class MatVec(Op):
    """`matrix @ vector`, or `vector @ matrix` when transposed; the matrix is data."""

    __props__ = ("transposed",)

    def __init__(self, transposed: bool) -> None:
        self.transposed = transposed

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, [pt.as_tensor(value) for value in inputs], [pt.dvector()])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], output_storage: list[list[np.ndarray | None]]) -> None:
        matrix, vector = inputs
        output_storage[0][0] = vector @ matrix if self.transposed else matrix @ vector

    def pullback(self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Variable]) -> list:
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
    return numba.njit(_down_columns if op.transposed else _across_rows, fastmath={"reassoc", "contract"})
