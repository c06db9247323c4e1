"""A posterior with the groups that ArviZ reads.

The rows are correlated, so PyMC can give them no pointwise likelihood. Leave-one-out needs each
row's density given all the others (Bürkner, Gabry and Vehtari 2021), and replicates to match.
Power-scaling needs the joint density.
"""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from bayes_forecast.inference.posterior import PYMC_NAMES, Posterior, by_chain_and_draw


def conditionals(posterior: Posterior) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of each row given all the others, both `(draws, rows)`.

    With P the precision and r the residuals, they are y_i - (P r)_i / P_ii and 1 / √P_ii.
    """
    model = posterior.model
    draws = posterior.draws()
    rotation = model.errors.basis.rotation
    weights = 1 / model.errors.variances(draws)
    pull = (model.residuals(draws) @ rotation * weights) @ rotation.T
    precision = weights @ (rotation**2).T
    return model.data.log_loss - pull / precision, precision**-0.5


def log_prior(posterior: Posterior) -> np.ndarray:
    """By draw and up to a constant, in the prior's standard normal coordinates.

    There, raising it to a power divides every prior's variance by that power.
    """
    return -0.5 * (posterior.model.prior.standardised(posterior.draws()) ** 2).sum(axis=1)


def sampler_groups(posterior: Posterior) -> dict[str, xr.Dataset]:
    """`posterior`, without what is pinned, and any `sample_stats` under PyMC's names too."""
    moving = {name: values for name, values in posterior.samples.items() if np.ptp(values)}
    groups = {"posterior": by_chain_and_draw(moving or posterior.samples)}
    stats = dict(posterior.sample_stats)
    if stats:
        renamed = {PYMC_NAMES.get(name, name): values for name, values in stats.items()}
        groups["sample_stats"] = by_chain_and_draw(stats | renamed)
    return groups


def datatree(posterior: Posterior, seed: int) -> xr.DataTree:
    """Every group; but none for the prior if the draws were handed in, as theirs may differ."""
    model = posterior.model
    rng = np.random.default_rng(seed)
    groups = sampler_groups(posterior)
    shape = posterior.shape
    points = model.data.points
    rows = {
        "row": np.arange(len(points)),
        "run": ("row", points.run.astype(str)),
        "progress": ("row", points.progress),
    }
    coords = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1]), **rows}

    def by_row(values: np.ndarray) -> xr.Dataset:
        variable = (("chain", "draw", "row"), values.reshape(*shape, -1))
        return xr.Dataset({"log_loss": variable}, coords)

    moving = [str(name) for name in groups["posterior"]]

    def with_floor(values: Mapping[str, np.ndarray]) -> xr.Dataset:
        named = {name: values[name].reshape(shape) for name in moving}
        if "floor_share" in named:
            named["floor"] = named["floor_share"] * model.data.scaling.lowest_loss
        return by_chain_and_draw(named)

    mean, spread = conditionals(posterior)
    groups |= {
        "posterior": with_floor(posterior.samples),
        "observed_data": xr.Dataset({"log_loss": ("row", model.data.log_loss)}, rows),
        "log_likelihood": by_row(_log_likelihood(posterior, mean, spread)),
        "posterior_predictive": by_row(rng.normal(mean, spread)),
        "new_ladders": by_row(model.simulate(posterior.draws(), rng)),
    }
    if not posterior.handed_in:
        prior = model.prior.draw(len(mean), rng)
        groups["prior"] = with_floor(prior)
        groups["prior_predictive"] = by_row(model.simulate(prior, rng))
        groups["log_prior"] = by_chain_and_draw({"joint": log_prior(posterior).reshape(shape)})
    return xr.DataTree.from_dict(groups)


def _log_likelihood(posterior: Posterior, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Each row's conditional log density, as `(draws, rows)`, made to sum to the joint one.

    ArviZ sums this group for power-scaling. What the conditionals miss of the joint density is
    centred and shared out equally, which makes the sum exact up to a constant and moves each row
    by little.
    """
    model = posterior.model
    scores = (model.data.log_loss - mean) / spread
    pointwise = -0.5 * (scores**2 + np.log(2 * np.pi)) - np.log(spread)
    dependence = model.log_likelihood(posterior.draws()) - pointwise.sum(axis=1)
    return pointwise + (dependence - dependence.mean())[:, None] / pointwise.shape[1]
