"""One variant's posterior on one ladder. A fit is one of these, or a weighted few."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from bayes_forecast.model.error_models import Predictive
from bayes_forecast.model.features import Points, points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Draws
from bayes_forecast.runs.runset import RunSet

MOST_R_HAT, FEWEST_ESS, MOST_DIVERGENT = 1.01, 400, 0.005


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
            found.append(f"too few draws are effective ({self.ess_bulk:.0f}, under {FEWEST_ESS})")
        if self.divergences >= MOST_DIVERGENT * self.draws:
            found.append(f"{self.divergences} of {self.draws} draws diverged")
        return found


@dataclass(frozen=True, eq=False)
class Posterior:
    model: LadderModel
    samples: Mapping[str, np.ndarray]  # by chain and draw
    sample_stats: Mapping[str, np.ndarray]
    health: SamplerHealth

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
