"""The accelerator: one compilation of a law serves every ladder and prior, and is kept on disk between processes.

It leans on private parts of nutpie and Numba. Whatever fails here, `sampling` falls back on the PyMC model.
"""

import ctypes
import sys
import threading
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from types import ModuleType, SimpleNamespace

import numpy as np

from bayes_forecast.errors import ON_COMMAND_LINE
from bayes_forecast.inference._fast.cache import Callback, callback_for
from bayes_forecast.inference.laplace import Laplace
from bayes_forecast.inference.sampling import Compiled
from bayes_forecast.model.joint import JointModel, ladder_of
from bayes_forecast.model.ladder_model import LadderModel

# nutpie has changed those parts in a patch release.
TESTED = {"nutpie": "0.16.11", "numba": "0.68", "llvmlite": "0.50", "pytensor": "3.4"}
_importing = threading.Lock()
_POINTER = ctypes.c_void_p
_LOGP = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, _POINTER, _POINTER, _POINTER, _POINTER)


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, ctypes.c_uint64, _POINTER, _POINTER, _POINTER)
def _store_position(size: int, _stored: int, position: int, out: int, _data: int) -> int:
    ctypes.memmove(out, position, 8 * size)
    return 0


class Density:
    """Machine code with its data."""

    def __init__(self, callback: Callback, matrices: Sequence[np.ndarray]) -> None:
        self.callback = callback
        self.matrices = [np.ascontiguousarray(matrix, dtype=np.float64) for matrix in matrices]
        self.table = np.array(
            [(matrix.ctypes.data, *matrix.shape) for matrix in self.matrices], dtype=np.int64
        )

    def __call__(self, at: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density, up to a constant, and its gradient."""
        at, gradient, value = (
            np.ascontiguousarray(at, dtype=np.float64),
            np.empty(len(at)),
            np.full(1, np.nan),
        )
        _LOGP(self.callback.address)(
            len(at), *(array.ctypes.data for array in (at, gradient, value, self.table))
        )
        return float(value[0]), gradient


def density_of(model: LadderModel, origin: np.ndarray, axes: np.ndarray) -> Density:
    """In coordinates w, where the prior's standard normal ones are `origin + w @ axes`. `compiler` has the layout."""
    data, prior, basis = model.data, model.prior, model.errors.basis
    rows = [
        data.log_loss - np.log(data.scaling.typical_loss),
        basis.spectrum,
        *data.points.table(model.law.features),
    ]
    if joint := isinstance(model, JointModel):
        rows += list(np.eye(model.ladders)[:, ladder_of(model.owners, data.points)])
    affine = np.block(
        [[origin, prior.centre + origin @ prior.factor.T], [axes, axes @ prior.factor.T]]
    )
    matrices = [np.array(rows), data.scaling.constants[None], affine, basis.rotation]
    return Density(callback_for(model, joint), matrices)


def _import_nutpie() -> ModuleType:
    """In a command, without ArviZ's plots, which take a fifth of a forecast: nutpie calls only `from_dict`."""
    with _importing:
        if not ON_COMMAND_LINE.get() or "arviz" in sys.modules:
            return import_module("nutpie")
        sys.modules["arviz"] = import_module("arviz_base")
        try:
            return import_module("nutpie")
        finally:
            del sys.modules["arviz"]


def compiled(model: LadderModel, laplace: Laplace) -> Compiled:
    for name, tested in TESTED.items():
        if not f"{version(name)}.".startswith(f"{tested}."):
            raise RuntimeError(f"it was tested with {name} {tested}, not {version(name)}")
    nutpie = _import_nutpie()
    # Whitened by the Laplace fit, the posterior is nearly a standard normal, however many parameters it has.
    size, axes = len(laplace.mode), np.linalg.cholesky(laplace.covariance).T
    density = density_of(model, laplace.mode, axes)
    for at in (np.zeros(size), np.full(size, 0.1)):
        z = laplace.mode + at @ axes
        expected = model.log_likelihood(model.prior.values(z[None]))[0] - z @ z / 2
        if not np.isclose(density(at)[0], expected, rtol=1e-5, atol=1e-4):
            raise RuntimeError("its density differs from NumPy's")
    sampled = nutpie.compile_pymc.CompiledPyMCModel(
        compiled_logp_func=density.callback,
        compiled_expand_func=SimpleNamespace(address=ctypes.cast(_store_position, _POINTER).value),
        initial_point_func=lambda seed: np.random.default_rng(seed).standard_normal(size),
        user_data=density.table,
        shared_data={str(i): matrix for i, matrix in enumerate(density.matrices)},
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
    return Compiled(
        sampled, lambda trace: model.prior.values(laplace.mode + trace["w"].values @ axes), "diag"
    )
