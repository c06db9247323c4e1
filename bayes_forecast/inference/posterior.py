"""One variant's posterior on one ladder. A fit is one of these, or a weighted few."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from bayes_forecast.errors import InputError
from bayes_forecast.model.error_models import Predictive
from bayes_forecast.model.features import Points, points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import BOUNDS, Draws
from bayes_forecast.runs.runset import RunSet

MOST_R_HAT, FEWEST_ESS, MOST_DIVERGENT = 1.01, 400, 0.005
SAMPLE_STATS = ("diverging", "energy", "depth", "n_steps", "step_size", "logp")
PYMC_NAMES = {"depth": "tree_depth", "logp": "lp"}


def by_chain_and_draw(values: Mapping[str, np.ndarray]) -> xr.Dataset:
    chains, draws = next(iter(values.values())).shape
    variables = {name: (("chain", "draw"), array) for name, array in values.items()}
    return xr.Dataset(variables, coords={"chain": np.arange(chains), "draw": np.arange(draws)})


@dataclass(frozen=True)
class SamplerHealth:
    """The worst value over the parameters."""

    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int
    draws: int

    @property
    def problems(self) -> list[str]:
        """Why the draws cannot be trusted; empty if they can."""
        found = []
        if not self.r_hat <= MOST_R_HAT:
            found.append(f"the chains disagree (R-hat {self.r_hat:.3f}, over {MOST_R_HAT})")
        if not self.ess_bulk >= FEWEST_ESS:
            found.append(f"the effective sample size is {self.ess_bulk:.0f}, under {FEWEST_ESS}")
        if self.divergences >= MOST_DIVERGENT * self.draws:
            found.append(f"{self.divergences} of {self.draws} draws diverged")
        return found


def sampler_health(
    samples: Mapping[str, np.ndarray], stats: Mapping[str, np.ndarray]
) -> SamplerHealth:
    from arviz_stats.base import array_stats

    stacked = np.array(list(samples.values()))
    with np.errstate(all="ignore"):
        return SamplerHealth(
            # A single chain is judged by its two halves.
            r_hat=float(
                np.max(array_stats.rhat(stacked if stacked.shape[1] > 1 else _halves(stacked)))
            ),
            ess_bulk=float(np.min(array_stats.ess(stacked, method="bulk"))),
            ess_tail=float(np.min(array_stats.ess(stacked, method="tail", prob=(0.05, 0.95)))),
            divergences=int(np.sum(stats.get("diverging", 0))),
            draws=stacked[0].size,
        )


def _halves(stacked: np.ndarray) -> np.ndarray:
    return stacked[..., : stacked.shape[-1] // 2 * 2].reshape(len(stacked), 2, -1)


@dataclass(frozen=True, eq=False)
class Posterior:
    model: LadderModel
    samples: Mapping[str, np.ndarray]  # by chain and draw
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
        return Predictive(self.model, self.draws(count), points)


def handed_in(model: LadderModel, trace: xr.DataTree) -> Posterior:
    """The posterior that a user sampled from the PyMC model, or from a copy with other priors."""
    groups = {name: group.dataset for name, group in getattr(trace, "children", {}).items()}
    if "posterior" not in groups:
        raise InputError(
            "The draws have no posterior group. Give what pm.sample returned.", "not_a_trace"
        )
    seen = groups.get("observed_data", {}).get("log_loss")
    if seen is not None and (
        seen.shape != model.data.log_loss.shape or not np.allclose(seen, model.data.log_loss)
    ):
        raise InputError(
            "The draws were fitted to other losses. Give the ladder and the keywords that build_model had.",
            "other_data",
        )
    posterior, samples = groups["posterior"].transpose("chain", "draw", ...), {}
    shape, pinned = (
        (posterior.sizes["chain"], posterior.sizes["draw"]),
        model.prior.draw(1, np.random.default_rng(0)),
    )
    for name in model.prior.kinds:
        given = posterior.get(name, groups.get("constant_data", {}).get(name))
        if given is None and name in model.prior.free:
            raise InputError(
                f"The draws lack {name}, which the model {model.variant.name!r} needs.",
                "missing_draws",
            )
        samples[name] = np.broadcast_to(
            pinned[name] if given is None else given.values, shape
        ).astype(float)
    if stray := out_of_bounds(model, samples):
        raise InputError(
            f"Some draws of {stray} are outside its range. Truncate its prior.",
            "draws_out_of_bounds",
        )
    given_stats = groups.get("sample_stats", {})
    names = {
        own: name
        for own in SAMPLE_STATS
        for name in (own, PYMC_NAMES.get(own))
        if name in given_stats
    }
    stats = {own: given_stats[name].values for own, name in names.items()}
    moving = {name: values for name, values in samples.items() if np.ptp(values)}
    return Posterior(
        model, samples, stats, sampler_health(moving or samples, stats), handed_in=True
    )


def out_of_bounds(model: LadderModel, samples: Mapping[str, np.ndarray]) -> str | None:
    """The first parameter with a draw that its kind does not allow."""
    for name, kind in model.prior.kinds.items():
        if not ((samples[name] > BOUNDS[kind][0]) & (samples[name] < BOUNDS[kind][1])).all():
            return name
    return None
