"""A member with the groups that ArviZ reads. The error terms are integrated out, so PyMC cannot supply them."""

import numpy as np
import xarray as xr

from bayes_forecast.checks.identification import standardised
from bayes_forecast.inference.posterior import Posterior, by_chain_and_draw


def conditional_log_likelihood(member: Posterior) -> np.ndarray:
    """Each row's density given all other rows, by draw: what leave-one-out needs when rows are correlated."""
    model, draws = member.model, member.draws()
    rotation, weights = model.errors.basis.rotation, 1 / model.errors.variances(draws)
    pull = (model.residuals(draws) @ rotation * weights) @ rotation.T
    precision = weights @ (rotation**2).T
    return 0.5 * (np.log(precision / (2 * np.pi)) - pull**2 / precision)


def log_prior(member: Posterior) -> np.ndarray:
    """By draw, up to a constant, on the unbounded scale: scaling it by a power scales every prior's variance."""
    return -0.5 * (standardised(member) ** 2).sum(axis=1)


def datatree(member: Posterior, seed: int) -> xr.DataTree:
    model, rng = member.model, np.random.default_rng(seed)
    shape, points, free = member.shape, model.data.points, model.prior.free
    rows = {"row": np.arange(len(points)), "run": ("row", points.run), "progress": ("row", points.progress)}

    def by_row(values: np.ndarray) -> xr.Dataset:
        frame = by_chain_and_draw(member.samples).coords
        return xr.Dataset({"log_loss": (("chain", "draw", "row"), values.reshape(*shape, -1))}, {**frame, **rows})

    prior = model.prior.draw(int(np.prod(shape)), rng)
    groups = {
        "posterior": by_chain_and_draw({name: member.samples[name] for name in free}),
        "prior": by_chain_and_draw({name: prior[name].reshape(shape) for name in free}),
        "sample_stats": by_chain_and_draw(member.sample_stats),
        "observed_data": xr.Dataset({"log_loss": ("row", model.data.log_loss)}, rows),
        "log_likelihood": by_row(conditional_log_likelihood(member)),
        "log_prior": by_chain_and_draw({"joint": log_prior(member).reshape(shape)}),
        "posterior_predictive": by_row(model.simulate(member.draws(), rng)),
    }
    return xr.DataTree.from_dict(groups)
