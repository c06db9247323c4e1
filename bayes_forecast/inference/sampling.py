"""Sample a posterior: through the accelerator, or else from the PyMC model.

PyMC, nutpie and Numba each take a second to import, so they are imported where they are used.
"""

import logging
import os
import warnings
from functools import cache

import numpy as np
import xarray as xr

from bayes_forecast.errors import InputError
from bayes_forecast.inference.laplace import Laplace, fit_laplace
from bayes_forecast.inference.nuts import CHAINS, Compiled, exact_rounding, run_nuts
from bayes_forecast.inference.posterior import SAMPLE_STATS, Posterior, sampler_health
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.progress import announce
from bayes_forecast.sentences import sampling as sentences
from bayes_forecast.threads import single_threaded

# Judgement: few tuning steps suffice, since chains start at the mode and know its curvature.
TUNE = 250
# Each further attempt takes smaller steps, and twice the draws.
TARGET_ACCEPTS = (0.85, 0.95, 0.99)
USUAL_DRAWS = 500
# Twice as many are drawn where they cost next to nothing, and where the worst of many R-hats would
# pass its limit by chance.
FEW_ROWS = 100
MANY_PARAMETERS = 50


def sample_posterior(model: LadderModel, *, seed: int, draws: int | None = None) -> Posterior:
    """Sample `draws` per chain; without a number, as many as it takes to trust them."""
    if not model.prior.free:
        raise InputError(
            "Every prior is pinned, so there is nothing to fit. Give one a range.", "nothing_to_fit"
        )
    with single_threaded():
        laplace = fit_laplace(model)
        if model.prior.distributions or os.environ.get("BAYES_FORECAST_ACCELERATOR") == "0":
            return _sample(model, reference(model, laplace), seed, draws)
        try:
            from bayes_forecast.inference import _fast

            return _sample(model, _fast.compiled(model, laplace), seed, draws)
        except Exception as failure:  # the accelerator leans on private parts of nutpie and Numba
            logging.getLogger(__name__).debug("The accelerator failed", exc_info=True)
            cause = str(failure).partition("\n")[0] or type(failure).__name__
        compiled = reference(model, laplace)
        _warn_once(cause)
        return _sample(model, compiled, seed, draws)


def reference(model: LadderModel, laplace: Laplace) -> Compiled:
    """Compile the PyMC model, through public calls alone."""
    import nutpie

    from bayes_forecast.inference.pymc_model import pymc_model

    announce(sentences.COMPILING_PYMC)
    built = pymc_model(model)
    mode = model.prior.values(laplace.mode[None])
    start = {variable.name: mode[variable.name][0] for variable in built.free_RVs}
    law = built["law"].eval(start, mode="FAST_COMPILE", on_unused_input="ignore")
    if not np.allclose(law, model.log_law(mode, model.data.points)[0]):
        raise InputError(
            f"The law {model.law.name!r} gives other values in PyTensor than in NumPy. Its formula "
            "must depend on nothing but its arguments.",
            "impure_law",
        )

    def parameters(trace: xr.Dataset) -> dict[str, np.ndarray]:
        shape = (trace.sizes["chain"], trace.sizes["draw"])
        values = {name: np.full(shape, pinned) for name, pinned in mode.items()}
        return values | {name: trace[name].values for name in mode if name in trace}

    names = [variable.name for variable in built.unobserved_RVs if variable.name in mode]
    with exact_rounding():
        compiled = nutpie.compile_pymc_model(
            built, initial_points=start, jitter_rvs=set(), var_names=names
        )
    return Compiled(compiled, parameters)


@cache
def _warn_once(cause: str) -> None:
    warnings.warn(sentences.accelerator_off(cause), stacklevel=2)


def _sample(model: LadderModel, compiled: Compiled, seed: int, draws: int | None) -> Posterior:
    rows = len(model.data.rows)
    first_draws = USUAL_DRAWS
    if rows <= FEW_ROWS or len(model.prior.free) > MANY_PARAMETERS:
        first_draws = 2 * USUAL_DRAWS

    text = sentences.sampling(CHAINS, model.variant.name, rows)
    for attempt, target_accept in enumerate(TARGET_ACCEPTS):
        count = (draws or first_draws) * 2**attempt
        trace = run_nuts(compiled, text, seed, count, TUNE * 2**attempt, target_accept)
        samples = compiled.parameters(trace["posterior"].dataset)
        stats = {name: np.asarray(trace["sample_stats"][name]) for name in SAMPLE_STATS}
        health = sampler_health({name: samples[name] for name in model.prior.free}, stats)
        if draws or not health.problems:
            break
        text = sentences.sampling_again(health.problems[0])
    return Posterior(model, samples, stats, health)
