"""A posterior with the groups that ArviZ reads.

The rows are correlated, so PyMC can give them no pointwise likelihood. Leave-one-out needs each row's density given
all the others (Bürkner, Gabry and Vehtari 2021), and replicates to match; power-scaling needs the joint density.
"""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from bayes_forecast.inference.posterior import PYMC_NAMES, Posterior, by_chain_and_draw


def conditionals(member: Posterior) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of each row's log loss given all other rows, by draw and row."""
    model, draws = member.model, member.draws()
    rotation, weights = model.errors.basis.rotation, 1 / model.errors.variances(draws)
    pull, precision = (
        (model.residuals(draws) @ rotation * weights) @ rotation.T,
        weights @ (rotation**2).T,
    )
    return model.data.log_loss - pull / precision, precision**-0.5


def log_prior(member: Posterior) -> np.ndarray:
    """By draw, up to a constant, on the unbounded scale: scaling it by a power scales every prior's variance."""
    return -0.5 * (member.model.prior.standardised(member.draws()) ** 2).sum(axis=1)


def sampler_groups(member: Posterior) -> dict[str, xr.Dataset]:
    """`posterior`, without what is pinned, and any `sample_stats` under PyMC's names."""
    moving = {name: values for name, values in member.samples.items() if np.ptp(values)}
    groups = {"posterior": by_chain_and_draw(moving or member.samples)}
    if stats := dict(member.sample_stats):
        groups["sample_stats"] = by_chain_and_draw(
            stats | {PYMC_NAMES.get(name, name): stats[name] for name in stats}
        )
    return groups


def datatree(member: Posterior, seed: int) -> xr.DataTree:
    """Draws that were handed in may have had other priors, so their tree has no groups for the prior."""
    model, rng, groups = member.model, np.random.default_rng(seed), sampler_groups(member)
    shape, points, observed = member.shape, model.data.points, model.data.log_loss
    rows = {
        "row": np.arange(len(points)),
        "run": ("row", points.run.astype(str)),
        "progress": ("row", points.progress),
    }
    frame = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1]), **rows}

    def by_row(values: np.ndarray) -> xr.Dataset:
        return xr.Dataset(
            {"log_loss": (("chain", "draw", "row"), values.reshape(*shape, -1))}, frame
        )

    def with_floor(values: Mapping[str, np.ndarray]) -> xr.Dataset:
        named = {
            name: values[name].reshape(shape)
            for name in map(str, groups["posterior"])
            if name != "floor"
        }
        if "floor_share" in named:
            named["floor"] = named["floor_share"] * model.data.scaling.lowest_loss
        return by_chain_and_draw(named)

    mean, spread = conditionals(member)
    pointwise = -0.5 * (((observed - mean) / spread) ** 2 + np.log(2 * np.pi)) - np.log(spread)
    # ArviZ sums this group for power-scaling, and the conditionals miss the joint density by the rows' dependence.
    # Centred and shared out equally, that makes the sum exact up to a constant and moves each row by little.
    dependence = model.log_likelihood(member.draws()) - pointwise.sum(axis=1)
    shared_out = (dependence - dependence.mean())[:, None] / len(observed)
    groups |= {
        "posterior": with_floor(member.samples),
        "observed_data": xr.Dataset({"log_loss": ("row", observed)}, rows),
        "log_likelihood": by_row(pointwise + shared_out),
        "posterior_predictive": by_row(rng.normal(mean, spread)),
        "new_ladders": by_row(model.simulate(member.draws(), rng)),
    }
    if not member.handed_in:
        prior = model.prior.draw(len(mean), rng)
        groups["prior"], groups["prior_predictive"] = (
            with_floor(prior),
            by_row(model.simulate(prior, rng)),
        )
        groups["log_prior"] = by_chain_and_draw({"joint": log_prior(member).reshape(shape)})
    return xr.DataTree.from_dict(groups)
