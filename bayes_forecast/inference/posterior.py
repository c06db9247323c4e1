"""One variant's posterior on one ladder. A fit is one of these, or a weighted few."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from bayes_forecast.errors import InputError
from bayes_forecast.model.features import Points, points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.model.priors import BOUNDS, Draws
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.sentences import sampling as sentences

# The thresholds of Vehtari et al. (2021), for four chains.
MOST_R_HAT = 1.01
FEWEST_ESS = 400
# Judgement: the share of draws that may diverge.
MOST_DIVERGENT = 0.005

SAMPLE_STATS = ("diverging", "energy", "depth", "n_steps", "step_size", "logp")
PYMC_NAMES = {"depth": "tree_depth", "logp": "lp"}  # where they differ from nutpie's


def by_chain_and_draw(values: Mapping[str, np.ndarray]) -> xr.Dataset:
    """Arrays of `(chains, draws)` as a Dataset."""
    chains, draws = next(iter(values.values())).shape
    variables = {name: (("chain", "draw"), array) for name, array in values.items()}
    return xr.Dataset(variables, coords={"chain": np.arange(chains), "draw": np.arange(draws)})


@dataclass(frozen=True)
class SamplerHealth:
    """The worst value of each diagnostic over the parameters."""

    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int
    draws: int

    @property
    def problems(self) -> list[str]:
        """Why the draws cannot be trusted; empty if they can. A NaN counts as a failure."""
        found = []
        if not self.r_hat <= MOST_R_HAT:
            found.append(sentences.chains_disagree(self.r_hat, MOST_R_HAT))
        if not self.ess_bulk >= FEWEST_ESS:
            found.append(sentences.too_few_effective(self.ess_bulk, FEWEST_ESS))
        if self.divergences >= MOST_DIVERGENT * self.draws:
            found.append(sentences.diverged(self.divergences, self.draws))
        return found


def sampler_health(
    samples: Mapping[str, np.ndarray], stats: Mapping[str, np.ndarray]
) -> SamplerHealth:
    """ArviZ's diagnostics of `(chains, draws)` arrays."""
    # A saved fit is loaded without it.
    from arviz_stats.base import array_stats

    stacked = np.array(list(samples.values()))
    parameters, chains, draws = stacked.shape
    compared = stacked
    if chains == 1:  # a single chain is judged by its two halves
        compared = stacked[..., : draws - draws % 2].reshape(parameters, 2, -1)
    with np.errstate(all="ignore"):
        return SamplerHealth(
            r_hat=float(np.max(array_stats.rhat(compared))),
            ess_bulk=float(np.min(array_stats.ess(stacked, method="bulk"))),
            ess_tail=float(np.min(array_stats.ess(stacked, method="tail", prob=(0.05, 0.95)))),
            divergences=int(np.sum(stats.get("diverging", 0))),
            draws=chains * draws,
        )


@dataclass(frozen=True, eq=False)
class Posterior:
    """A model with its draws. The `samples` and `sample_stats` are `(chains, draws)`."""

    model: LadderModel
    samples: Mapping[str, np.ndarray]
    sample_stats: Mapping[str, np.ndarray]
    health: SamplerHealth
    handed_in: bool = False  # sampled by the user, perhaps under other priors than the variant's

    @property
    def name(self) -> str:
        return self.model.variant.name

    @property
    def shape(self) -> tuple[int, ...]:
        """Chains and draws."""
        return next(iter(self.samples.values())).shape

    def to_dataset(self) -> xr.Dataset:
        """The posterior, with the floor in the unit of the loss beside its share."""
        values = dict(self.samples)
        if "floor_share" in values:
            values["floor"] = values["floor_share"] * self.model.data.scaling.lowest_loss
        return by_chain_and_draw(values)

    def draws(self, count: int | None = None) -> Draws:
        """Every draw, or `count` spread evenly over the chains, repeated if there are fewer."""
        total = self.shape[0] * self.shape[1]
        chosen = np.arange(total) if count is None else np.arange(count) * total // count
        return {name: values.ravel()[chosen] for name, values in self.samples.items()}

    def points(self, runs: RunSet) -> Points:
        """The checkpoints of fully planned runs, in this fit's coordinates."""
        return points_of(self.model.data.scaling, runs)

    def predict(self, points: Points, count: int | None = None) -> Predictive:
        """The predictive distribution at these points, for `count` of the draws."""
        return Predictive(self.model, self.draws(count), points)


def handed_in(model: LadderModel, trace: xr.DataTree) -> Posterior:
    """The posterior that a user sampled from the PyMC model, or from a copy with other priors."""
    groups = {name: group.dataset for name, group in getattr(trace, "children", {}).items()}
    if "posterior" not in groups:
        raise InputError(
            "The draws have no posterior group. Give what pm.sample returned.", "not_a_trace"
        )
    observed = groups.get("observed_data", {}).get("log_loss")
    if observed is not None and not _same_values(observed.values, model.data.log_loss):
        raise InputError(
            "The draws were fitted to other losses. Give the ladder and the keywords that "
            "build_model had.",
            "other_data",
        )
    samples = _parameters_in(groups, model)
    stray = out_of_bounds(model, samples)
    if stray:
        raise InputError(
            f"Some draws of {stray} are outside its range. Truncate its prior.",
            "draws_out_of_bounds",
        )

    given_stats = groups.get("sample_stats", {})
    stats = {}
    for name in SAMPLE_STATS:
        given = given_stats.get(PYMC_NAMES.get(name), given_stats.get(name))
        if given is not None:
            stats[name] = given.values
    moving = {name: values for name, values in samples.items() if np.ptp(values)}
    health = sampler_health(moving or samples, stats)
    return Posterior(model, samples, stats, health, handed_in=True)


def out_of_bounds(model: LadderModel, samples: Mapping[str, np.ndarray]) -> str | None:
    """The first parameter with a draw outside its support."""
    for name, support in model.prior.kinds.items():
        low, high = BOUNDS[support]
        if not ((samples[name] > low) & (samples[name] < high)).all():
            return name
    return None


def _same_values(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second)


def _parameters_in(groups: Mapping[str, xr.Dataset], model: LadderModel) -> dict[str, np.ndarray]:
    """Every parameter as `(chains, draws)`: sampled, set as data, or pinned by the variant."""
    posterior = groups["posterior"].transpose("chain", "draw", ...)
    constants: Mapping = groups.get("constant_data", {})
    shape = (posterior.sizes["chain"], posterior.sizes["draw"])
    pinned = model.prior.values(np.zeros(len(model.prior.centre)))
    samples = {}
    for name in model.prior.kinds:
        given = posterior.get(name, constants.get(name))
        if given is None and name in model.prior.free:
            raise InputError(
                f"The draws lack {name}, which the model {model.variant.name!r} needs.",
                "missing_draws",
            )
        values = pinned[name] if given is None else given.values
        samples[name] = np.broadcast_to(values, shape).astype(float)
    return samples
