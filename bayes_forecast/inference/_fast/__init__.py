"""The accelerator: one compilation of a law serves every ladder and prior, and is kept on disk.

It leans on private parts of nutpie and Numba. Whatever fails here, `sampling` falls back on the
PyMC model.
"""

import ctypes
from collections.abc import Sequence
from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import nutpie
import xarray as xr

from bayes_forecast.inference._fast.cache import Callback, callback_for
from bayes_forecast.inference.laplace import Laplace
from bayes_forecast.inference.nuts import Compiled
from bayes_forecast.model.joint import JointModel
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import BOUNDS

# The release series that were tested, which are those that pyproject.toml allows.
TESTED = {"nutpie": "0.16", "numba": "0.68", "llvmlite": "0.50", "pytensor": "3.4"}

_POINTER = ctypes.c_void_p
_LOGP = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, _POINTER, _POINTER, _POINTER, _POINTER)


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, ctypes.c_uint64, _POINTER, _POINTER, _POINTER)
def _store_position(size: int, _stored: int, position: int, out: int, _data: int) -> int:
    """Nutpie's hook for what to keep of a draw: here the coordinates as they are."""
    ctypes.memmove(out, position, 8 * size)
    return 0


class Density:
    """Machine code with its data, which it finds through a table of addresses and shapes."""

    def __init__(self, callback: Callback, matrices: Sequence[np.ndarray]) -> None:
        self.callback = callback
        self.matrices = [np.ascontiguousarray(matrix, dtype=np.float64) for matrix in matrices]
        entries = [(matrix.ctypes.data, *matrix.shape) for matrix in self.matrices]
        self.table = np.array(entries, dtype=np.int64)

    def __call__(self, at: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density, up to a constant, and its gradient."""
        at = np.ascontiguousarray(at, dtype=np.float64)
        gradient = np.empty(len(at))
        value = np.full(1, np.nan)
        addresses = [array.ctypes.data for array in (at, gradient, value, self.table)]
        _LOGP(self.callback.address)(len(at), *addresses)
        return float(value[0]), gradient


def density_of(model: LadderModel, origin: np.ndarray, axes: np.ndarray) -> Density:
    """The density in coordinates w, where the prior's standard normal ones are `origin + w @ axes`.

    The compiled code is given four matrices:

    rows : (rows, 3 + features + constants)
        The log loss, the spectrum, the row's ladder by number, and what the law reads.
    affine : (parameters + 1, 2 parameters)
        Takes w to the prior's standard normal coordinates, followed by the parameters' normal
        offsets. Its last row is the origin.
    marginals : (parameters, 4)
        The centre, the two constants of the tails, and the kind of support.
    rotation : (rows, rows)
    """
    data = model.data
    prior = model.prior
    basis = model.errors.basis
    count = len(data.points)
    rows = [
        data.log_loss - np.log(data.scaling.typical_loss),
        basis.spectrum,
        model.ladder_of(data.points) if isinstance(model, JointModel) else np.zeros(count),
        *data.points.table(model.law.features),
        *np.outer(data.scaling.constants, np.ones(count)),
    ]
    affine = np.block([[axes, axes @ prior.factor.T], [origin, origin @ prior.factor.T]])
    kinds = [list(BOUNDS).index(support) for support in prior.kinds.values()]
    marginals = np.column_stack([prior.centre, *prior.tail_constants, kinds])
    return Density(callback_for(model), [np.column_stack(rows), affine, marginals, basis.rotation])


def compiled(model: LadderModel, laplace: Laplace) -> Compiled:
    """The model for nutpie, in coordinates that the Laplace fit whitens.

    There the posterior is nearly a standard normal, however many parameters it has.
    """
    for name, tested in TESTED.items():
        if not f"{version(name)}.".startswith(f"{tested}."):
            raise RuntimeError(f"it was tested with {name} {tested}, not {version(name)}")
    size = len(laplace.mode)
    axes = np.linalg.cholesky(laplace.covariance).T
    density = density_of(model, laplace.mode, axes)
    for at in (np.zeros(size), np.full(size, 0.1)):
        z = laplace.mode + at @ axes
        expected = model.log_likelihood(model.prior.values(z[None]))[0] - z @ z / 2
        if not np.isclose(density(at)[0], expected, rtol=1e-5, atol=1e-4):
            raise RuntimeError("its density differs from NumPy's")

    def initial_point(seed: int) -> np.ndarray:
        return np.random.default_rng(seed).standard_normal(size)

    def parameters(trace: xr.Dataset) -> dict[str, np.ndarray]:
        return model.prior.values(laplace.mode + trace["w"].values @ axes)

    sampled = nutpie.compile_pymc.CompiledPyMCModel(
        compiled_logp_func=density.callback,
        compiled_expand_func=SimpleNamespace(address=ctypes.cast(_store_position, _POINTER).value),
        initial_point_func=initial_point,
        user_data=density.table,
        shared_data={str(index): matrix for index, matrix in enumerate(density.matrices)},
        shared_var_keys={},
        n_expanded=size,
        shape_info=(["w"], [slice(0, size)], [(size,)]),
        logp_func=None,
        expand_func=None,
        dims={},
        _n_dim=size,
        _shapes={"w": (size,)},
        _coords={},
    )
    return Compiled(sampled, parameters, adaptation="diag")
