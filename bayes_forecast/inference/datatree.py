"""A posterior with the groups that ArviZ reads.

The rows are correlated, so PyMC can give them no pointwise likelihood. Leave-one-out needs each
row's density given all the others (Bürkner, Gabry and Vehtari 2021), and replicates to match;
power-scaling needs the joint density.
"""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from bayes_forecast.inference.posterior import PYMC_NAMES, Posterior, by_chain_and_draw


def conditionals(posterior: Posterior) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean and standard deviation given all others, both as `(draws, rows)`.

    With P the rows' precision and r their residuals, those are y - P r / diag P and diag P^(-1/2).
    """
    model = posterior.model
    draws = posterior.draws()
    rotation = model.errors.basis.rotation
    weights = 1 / model.errors.variances(draws)
    weighted_residuals = (model.residuals(draws) @ rotation * weights) @ rotation.T
    precision = weights @ (rotation**2).T
    return model.data.log_loss - weighted_residuals / precision, precision**-0.5


def log_prior(posterior: Posterior) -> np.ndarray:
    """Return -½ |z|² as `(draws,)`. Scaling it by a power scales every prior's variance."""
    return -0.5 * (posterior.model.prior.standardised(posterior.draws()) ** 2).sum(axis=1)


def sampler_groups(posterior: Posterior) -> dict[str, xr.Dataset]:
    """`posterior` without what is pinned, and any `sample_stats`, under PyMC's names too."""
    moving = {name: values for name, values in posterior.samples.items() if np.ptp(values)}
    groups = {"posterior": by_chain_and_draw(moving or posterior.samples)}
    stats = dict(posterior.sample_stats)
    if stats:
        renamed = {PYMC_NAMES.get(name, name): values for name, values in stats.items()}
        groups["sample_stats"] = by_chain_and_draw(stats | renamed)
    return groups


def datatree(posterior: Posterior, seed: int) -> xr.DataTree:
    """Every group. Draws that were handed in may have had other priors, so they get no `prior`."""
    model = posterior.model
    shape = posterior.shape
    points = model.data.points
    rng = np.random.default_rng(seed)
    groups = sampler_groups(posterior)
    moving = [str(name) for name in groups["posterior"]]
    rows = {
        "row": np.arange(len(points)),
        "run": ("row", points.run.astype(str)),
        "progress": ("row", points.progress),
    }

    def by_row(values: np.ndarray) -> xr.Dataset:
        coords = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1]), **rows}
        variable = (("chain", "draw", "row"), values.reshape(*shape, -1))
        return xr.Dataset({"log_loss": variable}, coords)

    def with_floor(values: Mapping[str, np.ndarray]) -> xr.Dataset:
        named = {name: values[name].reshape(shape) for name in moving}
        if "floor_share" in named:
            named["floor"] = named["floor_share"] * model.data.scaling.lowest_loss
        return by_chain_and_draw(named)

    mean, spread = conditionals(posterior)
    groups["posterior"] = with_floor(posterior.samples)
    groups["observed_data"] = xr.Dataset({"log_loss": ("row", model.data.log_loss)}, rows)
    groups["log_likelihood"] = by_row(_pointwise_log_likelihood(posterior, mean, spread))
    groups["posterior_predictive"] = by_row(rng.normal(mean, spread))
    groups["new_ladders"] = by_row(model.simulate(posterior.draws(), rng))
    if not posterior.handed_in:
        prior = model.prior.draw(len(mean), rng)
        groups["prior"] = with_floor(prior)
        groups["prior_predictive"] = by_row(model.simulate(prior, rng))
        groups["log_prior"] = by_chain_and_draw({"joint": log_prior(posterior).reshape(shape)})
    return xr.DataTree.from_dict(groups)


def _pointwise_log_likelihood(
    posterior: Posterior, mean: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    """The conditional log densities, as `(draws, rows)`, adjusted to add up to the joint one."""
    observed = posterior.model.data.log_loss
    pointwise = -0.5 * (((observed - mean) / spread) ** 2 + np.log(2 * np.pi)) - np.log(spread)
    # ArviZ sums this group for power-scaling, and the conditionals miss the joint density by the
    # rows' dependence. Centred and shared out equally, that moves each row by little.
    dependence = posterior.model.log_likelihood(posterior.draws()) - pointwise.sum(axis=1)
    return pointwise + (dependence - dependence.mean())[:, None] / len(observed)
