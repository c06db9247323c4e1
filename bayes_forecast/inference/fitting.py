"""Sample one problem's posterior."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.inference.cache import compiled
from bayes_forecast.inference.laplace import fit_laplace
from bayes_forecast.inference.matrices import pack
from bayes_forecast.inference.nuts import CHAINS, Density, sample
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.laws import Law
from bayes_forecast.progress import announce
from bayes_forecast.threads import single_threaded

log = logging.getLogger(__name__)
FEW_ROWS = 100  # up to here, draws cost next to nothing


def density_of(model: LadderModel) -> Density:
    law = model.law
    key = (law.name, law.formula, tuple(law.parameters.items()))
    callback = compiled(key, f"the law {law.name!r}", lambda: _build(law), keep_on_disk=law.built_in)
    return Density(callback, pack(model))


def sample_posterior(
    model: LadderModel, *, seed: int, draws: int | None = None, density_of: Callable[[Any], Density] = density_of
) -> Posterior:
    """Sample `draws` a chain; without a number, as many as it takes to trust them."""
    prior, rows = model.prior, len(model.data.rows)
    if not prior.free:
        raise InputError("Every prior is pinned, so there is nothing to fit. Give at least one a range.")
    with single_threaded():
        laplace, density = fit_laplace(model), density_of(model)
        _require_agreement(model, density, laplace.mode)
        announce(f"Sampling {CHAINS} chains of {model.variant.name!r} on {rows} checkpoints")
        trace = sample(
            density,
            laplace,
            lambda z: {name: values for name, values in prior.values(z).items() if name in prior.free},
            seed=seed,
            draws=draws or (1000 if rows <= FEW_ROWS else 500),
            persist=draws is None,
        )
    return Posterior(model, prior.values(trace.z), trace.sample_stats, trace.health)


def _build(law: Law) -> Any:
    from bayes_forecast.inference.pymc_model import build_model

    return build_model(law)


def _require_agreement(model: LadderModel, density: Density, z: np.ndarray) -> None:
    """Forecasts use the NumPy form of the law, so the compiled one has to be the same function."""
    expected = model.log_likelihood(model.prior.values(z[None]))[0] - (z**2 + np.log(2 * np.pi)).sum() / 2
    if not np.isclose(density(z)[0], expected, rtol=1e-5, atol=1e-4):
        raise InputError(
            f"The law {model.law.name!r} gives other values compiled than in NumPy. Its formula must depend "
            "on nothing but its arguments."
        )
