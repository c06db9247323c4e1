"""Run nutpie's NUTS on a compiled callback, and judge the draws with ArviZ."""

import ctypes
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import nutpie
from arviz_stats.base import array_stats
from nutpie.compile_pymc import CompiledPyMCModel

from bayes_forecast.inference.cache import Callback
from bayes_forecast.inference.laplace import Laplace
from bayes_forecast.inference.posterior import SamplerHealth

log = logging.getLogger(__name__)
CHAINS, TUNE = 4, 250
TARGET_ACCEPTS = (0.85, 0.95, 0.99)  # each further attempt takes smaller steps, and twice the draws
SAMPLE_STATS = ("diverging", "energy", "depth", "n_steps", "step_size", "logp")
_POINTER = ctypes.c_void_p
_LOGP = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, _POINTER, _POINTER, _POINTER, _POINTER)


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, ctypes.c_uint64, _POINTER, _POINTER, _POINTER)
def _store_position(size: int, _stored: int, position: int, out: int, _data: int) -> int:
    ctypes.memmove(out, position, 8 * size)
    return 0


class Density:
    """A compiled model with its data."""

    def __init__(self, callback: Callback, matrices: Sequence[np.ndarray]) -> None:
        self.callback = callback
        self.matrices = [np.ascontiguousarray(matrix, dtype=np.float64) for matrix in matrices]
        self.table = np.array([(matrix.ctypes.data, *matrix.shape) for matrix in self.matrices], dtype=np.int64)

    def __call__(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient."""
        z, gradient, value = np.ascontiguousarray(z, dtype=np.float64), np.empty(len(z)), np.full(1, np.nan)
        _LOGP(self.callback.address)(len(z), *(array.ctypes.data for array in (z, gradient, value, self.table)))
        return float(value[0]), gradient


@dataclass(frozen=True, eq=False)
class Trace:
    z: np.ndarray  # by chain, draw and coordinate
    sample_stats: dict[str, np.ndarray]
    health: SamplerHealth


def sample(
    density: Density,
    start: Laplace,
    watched: Callable[[np.ndarray], Mapping[str, np.ndarray]],
    *,
    seed: int,
    draws: int,
    persist: bool = True,
) -> Trace:
    """Sample, and with `persist` try harder while the quantities that `watched` gives are unhealthy."""
    model = _nutpie_model(density, start)
    for attempt, target_accept in enumerate(TARGET_ACCEPTS):
        running = nutpie.sample(
            model,
            draws=draws * 2**attempt,
            tune=TUNE * 2**attempt,
            chains=CHAINS,
            seed=seed,
            target_accept=target_accept,
            adaptation="low_rank",
            progress_bar=False,
            save_warmup=False,
            blocking=False,
        )
        try:
            result = running.wait()
        except KeyboardInterrupt:  # left to itself, nutpie would return the unfinished chains as a result
            running.cancel()
            raise
        z = result["posterior"]["z"].values
        stats = {name: result["sample_stats"][name].values for name in SAMPLE_STATS}
        trace = Trace(z, stats, _health(watched(z), stats["diverging"]))
        if not (persist and trace.health.problems) or target_accept == TARGET_ACCEPTS[-1]:
            break
        log.info("Sampling again, more carefully: %s", trace.health.problems[0])
    return trace


def _health(values: Mapping[str, np.ndarray], diverging: np.ndarray) -> SamplerHealth:
    stacked = np.array(list(values.values()))
    with np.errstate(all="ignore"):
        return SamplerHealth(
            r_hat=float(np.max(array_stats.rhat(stacked))),
            ess_bulk=float(np.min(array_stats.ess(stacked, method="bulk"))),
            ess_tail=float(np.min(array_stats.ess(stacked, method="tail", prob=(0.05, 0.95)))),
            divergences=int(diverging.sum()),
            draws=diverging.size,
        )


def _nutpie_model(density: Density, start: Laplace) -> Any:
    size, spread = len(start.mode), np.linalg.cholesky(start.covariance)
    return CompiledPyMCModel(
        compiled_logp_func=density.callback,
        compiled_expand_func=SimpleNamespace(address=ctypes.cast(_store_position, _POINTER).value),
        initial_point_func=lambda seed: start.mode + spread @ np.random.default_rng(seed).standard_normal(size),
        user_data=density.table,
        shared_data={str(i): matrix for i, matrix in enumerate(density.matrices)},
        shared_var_keys={},
        n_expanded=size,
        shape_info=(["z"], [slice(0, size)], [(size,)]),
        logp_func=None,
        expand_func=None,
        dims={},
        _n_dim=size,
        _shapes={"z": (size,)},
        _coords={},
    )
