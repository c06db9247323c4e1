"""Sample a posterior with nutpie's NUTS: through the accelerator, or else from the PyMC model."""

import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np
import xarray as xr

from bayes_forecast.errors import InputError
from bayes_forecast.inference.laplace import Laplace, fit_laplace
from bayes_forecast.inference.posterior import SAMPLE_STATS, Posterior, sampler_health
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.progress import announce, progress
from bayes_forecast.threads import single_threaded

CHAINS, TUNE = 4, 250
TARGET_ACCEPTS = (0.85, 0.95, 0.99)  # each further attempt takes smaller steps, and twice the draws
FEW_ROWS = 100  # up to here, draws cost next to nothing
MANY_PARAMETERS = 50
_compiling = threading.Lock()  # PyTensor's flags are the whole process's


@dataclass(frozen=True)
class Compiled:
    """What nutpie samples, and how to read the parameters off its trace."""

    model: object
    parameters: Callable[[xr.Dataset], dict[str, np.ndarray]]
    adaptation: str = "low_rank"


class ChainProgress(Protocol):
    finished_draws: int


def sample_posterior(model: LadderModel, *, seed: int, draws: int | None = None) -> Posterior:
    """Sample `draws` a chain; without a number, as many as it takes to trust them."""
    if not model.prior.free:
        raise InputError(
            "Every prior is pinned, so there is nothing to fit. Give one a range.", "nothing_to_fit"
        )
    with single_threaded():
        laplace = fit_laplace(model)
        if not model.prior.distributions and os.environ.get("BAYES_FORECAST_ACCELERATOR") != "0":
            try:
                from bayes_forecast.inference import _fast

                return _sample(model, _fast.compiled(model, laplace), seed, draws)
            except Exception as failure:  # it leans on private parts of nutpie and Numba
                logging.getLogger(__name__).debug("The accelerator failed", exc_info=True)
                cause = str(failure).partition("\n")[0] or type(failure).__name__
            compiled = reference(model, laplace)
            _warn_once(cause)
        else:
            compiled = reference(model, laplace)
        return _sample(model, compiled, seed, draws)


@contextmanager
def exact_rounding() -> Iterator[None]:
    """With fast math, code from PyTensor's own cache rounds otherwise than fresh code, and a seed's draws move."""
    import pytensor

    with _compiling, pytensor.config.change_flags(numba__fastmath=False):
        yield


def reference(model: LadderModel, laplace: Laplace) -> Compiled:
    """The PyMC model, through public calls alone."""
    import nutpie

    from bayes_forecast.inference.pymc_model import pymc_model

    announce("Compiling the PyMC model")
    built, mode = pymc_model(model), model.prior.values(laplace.mode[None])
    start = {variable.name: mode[variable.name][0] for variable in built.free_RVs}
    law = built["law"].eval(start, mode="FAST_COMPILE", on_unused_input="ignore")
    if not np.allclose(law, model.log_law(mode, model.data.points)[0]):
        raise InputError(
            f"The law {model.law.name!r} gives other values in PyTensor than in NumPy. Its formula must depend on "
            "nothing but its arguments.",
            "impure_law",
        )

    def parameters(trace: xr.Dataset) -> dict[str, np.ndarray]:
        shape = (trace.sizes["chain"], trace.sizes["draw"])
        return {
            name: trace[name].values if name in trace else np.full(shape, mode[name])
            for name in mode
        }

    names = [variable.name for variable in built.unobserved_RVs if variable.name in mode]
    with exact_rounding():
        compiled = nutpie.compile_pymc_model(
            built, initial_points=start, jitter_rvs=set(), var_names=names
        )
    return Compiled(compiled, parameters)


@cache
def _warn_once(cause: str) -> None:
    warnings.warn(
        f"The accelerator is off ({cause}), so PyMC compiles each fit. Only speed suffers.",
        stacklevel=2,
    )


def _sample(model: LadderModel, compiled: Compiled, seed: int, draws: int | None) -> Posterior:
    rows = len(model.data.rows)
    text = f"Sampling {CHAINS} chains of {model.variant.name!r} on {rows:,} checkpoints"
    # The worst of many R-hats passes its limit by chance in short chains.
    usual = 1000 if rows <= FEW_ROWS or len(model.prior.free) > MANY_PARAMETERS else 500
    for attempt, target_accept in enumerate(TARGET_ACCEPTS):
        count = (draws or usual) * 2**attempt
        trace = _run_nuts(compiled, text, seed, count, TUNE * 2**attempt, target_accept)
        samples = compiled.parameters(trace["posterior"].dataset)
        stats = {name: np.asarray(trace["sample_stats"][name]) for name in SAMPLE_STATS}
        health = sampler_health({name: samples[name] for name in model.prior.free}, stats)
        if draws or not health.problems:
            break
        text = f"Sampling again with smaller steps, as {health.problems[0]}"
    return Posterior(model, samples, stats, health)


def _run_nuts(
    compiled: Compiled, text: str, seed: int, draws: int, tune: int, target_accept: float
) -> xr.DataTree:
    import nutpie

    with progress(text, CHAINS * (draws + tune)) as advance:
        shown = 0

        def report(chains: list[ChainProgress]) -> None:
            nonlocal shown
            done = sum(chain.finished_draws for chain in chains)
            advance(done - shown)
            shown = done

        running = nutpie.sample(
            compiled.model,
            draws=draws,
            tune=tune,
            chains=CHAINS,
            seed=seed,
            target_accept=target_accept,
            adaptation=compiled.adaptation,
            progress_bar=False,
            progress_callback=report,
            save_warmup=False,
            blocking=False,
        )
        try:
            return running.wait()
        except (
            KeyboardInterrupt
        ):  # left to itself, nutpie would return the unfinished chains as a result
            running.cancel()
            raise
