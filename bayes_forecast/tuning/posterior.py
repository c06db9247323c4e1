"""A sweep's posterior, and what it says of any setting at any scale."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.inference.posterior import SamplerHealth, sampler_health
from bayes_forecast.model.priors import Draws
from bayes_forecast.model.variants import Priors
from bayes_forecast.runs.runset import Ladder
from bayes_forecast.threads import single_threaded
from bayes_forecast.tuning.model import TRENDS, SweepModel, bowl, declared_priors, past_the_cliff
from bayes_forecast.tuning.sampling import sample
from bayes_forecast.tuning.sweep import sweep_of

USUAL_DRAWS = 800  # per chain
FEW_RUNS = 100  # judgement: up to here, more draws cost little and are often needed
TARGET_ACCEPTS = (0.87, 0.93, 0.96)  # each further attempt takes smaller steps, and twice the draws
DIVERGENCE_COST = 10.0  # judgement: a divergence weighs as much as a loss so many percent higher

type Setting = np.ndarray | float | None  # in octaves; None stands for the best one of each draw


@dataclass(frozen=True, eq=False)
class Surface:
    """The loss over rate and batch at one scale. Every array is `(draws,)`, in octaves.

    Attributes
    ----------
    values : mapping
        The named parameters, and each trend at this scale.
    usual_batch : float
        What stands for the best batch where the sweep does not vary it.
    error : numpy.ndarray
        The factor by which a run's excess loss differs from the bowls'.
    """

    values: Draws
    usual_batch: float
    error: np.ndarray

    @property
    def best_batch(self) -> np.ndarray:
        return self.values.get("batch", np.full(len(self.error), self.usual_batch))

    def best_rate(self, batch: Setting = None) -> np.ndarray:
        batch = self.best_batch if batch is None else batch
        return self.values["rate"] + self.values.get("rate_batch_exponent", 0.0) * batch

    def excess(self, rate: Setting, batch: Setting) -> np.ndarray:
        """The bowls' height: 100 log(loss / the best setting's), for a run that stays stable."""
        offsets = {"rate": self._rate_offset(rate, batch)}
        if "batch" in self.values and batch is not None:
            offsets["batch"] = batch - self.best_batch
        total = np.zeros(len(self.error))
        for name, offset in offsets.items():
            curvature = np.exp2(self.values[f"{name}_curvature"])
            total = total + curvature * bowl(offset, self.values[f"{name}_skew"])
        return total

    def cost(self, rate: Setting, batch: Setting) -> np.ndarray:
        """The share by which a stable run's loss is above the best setting's."""
        return np.expm1(self.excess(rate, batch) * self.error / 100)

    def risk(self, rate: Setting, batch: Setting) -> np.ndarray:
        """The chance of divergence."""
        offset = self._rate_offset(rate, batch)
        return past_the_cliff(offset, self.values["cliff"], self.values["cliff_width"])

    def recommended(self, batch: float | None) -> tuple[float, float]:
        """The rate and batch with the least expected loss. A `batch` that is given stays."""
        from scipy.optimize import minimize  # slow to import

        if batch is None and "batch" not in self.values:
            batch = self.usual_batch

        def expected_loss(setting: np.ndarray) -> float:
            own_batch = setting[1] if batch is None else batch
            risk = self.risk(setting[0], own_batch)
            # What a fixed batch costs is lost at any rate, so it does not weigh against the risk.
            sunk = 0.0 if batch is None else self.excess(None, batch)
            excess = np.minimum(self.excess(setting[0], own_batch) - sunk, DIVERGENCE_COST)
            return float(np.mean((1 - risk) * excess + risk * DIVERGENCE_COST))

        start = [np.median(self.best_rate(batch))]
        if batch is None:
            start.append(np.median(self.best_batch))
        simplex = np.vstack([start, start - np.eye(len(start)) / 2])
        options = {"initial_simplex": simplex, "xatol": 0.005}
        found = minimize(expected_loss, start, method="Nelder-Mead", options=options).x
        return found[0], found[1] if batch is None else batch

    def _rate_offset(self, rate: Setting, batch: Setting) -> np.ndarray:
        return np.zeros(len(self.error)) if rate is None else rate - self.best_rate(batch)


@dataclass(frozen=True, eq=False)
class SweepPosterior:
    """A model with its draws, as `(chains, draws)`; `departures` have `scales` as a third axis."""

    model: SweepModel
    samples: Mapping[str, np.ndarray]
    departures: Mapping[str, np.ndarray]
    sample_stats: Mapping[str, np.ndarray]
    health: SamplerHealth
    seed: int

    @cached_property
    def draws(self) -> Draws:
        return {name: values.ravel() for name, values in self.samples.items()}

    def at_scale(self, scale: int) -> Surface:
        """The surface of one of the sweep's own scales."""
        departures = {name: own[..., scale].ravel() for name, own in self.departures.items()}
        return self._surface(self.model.places[[scale]], departures, np.zeros(1))

    def at(self, params: float, tokens: float) -> Surface:
        """The surface of a new run, whose departures are Gaussian given those of the scales.

        Every run gets the same random numbers, so that answers change smoothly with the plan.
        """
        rng = np.random.default_rng([self.seed, 1])
        count = self.health.draws
        place = self.model.place([params], [tokens])
        departures = {}
        for name, known in self.departures.items():
            covariance = TRENDS[name].covariance(np.vstack([self.model.places, place]))
            weights = np.linalg.solve(covariance[:-1, :-1], covariance[:-1, -1])
            spread = np.sqrt(covariance[-1, -1] - weights @ covariance[:-1, -1])
            departures[name] = (known @ weights).ravel() + spread * rng.standard_normal(count)
        return self._surface(place, departures, rng.standard_normal(count))

    def octaves(self, plan: Mapping[str, float]) -> tuple[float | None, float | None]:
        """A plan's rate and batch. None stands for one that it or the sweep does not state."""
        rate = float(self.model.octaves("peak_lr", plan["peak_lr"]))
        batch = float(self.model.octaves("batch_tokens", plan["batch_tokens"]))
        return None if np.isnan(rate) else rate, None if np.isnan(batch) else batch

    def _surface(self, place: np.ndarray, departures: Draws, normal: np.ndarray) -> Surface:
        model = self.model
        values = dict(self.draws)
        for name, departure in departures.items():
            values[name] = model.power_law(name, self.draws, place)[:, 0] + departure
        usual_batch = np.nan_to_num(model.octaves("batch_tokens", model.sweep.last_batch))
        return Surface(values, float(usual_batch), np.exp(values["misfit"] * normal))


def fit_sweep(
    ladder: Ladder,
    priors: Priors | None = None,
    *,
    mup: bool = False,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
) -> SweepPosterior:
    """Sample `draws` per chain; without a number, as many as it takes to trust them."""
    if priors:
        return _fit(ladder, priors, mup, seed, draws)
    return _remembered_fit(ladder, None, mup, seed, draws)


def _fit(
    ladder: Ladder, priors: Priors | None, mup: bool, seed: int, draws: int | None
) -> SweepPosterior:
    sweep = sweep_of(ladder)
    model = SweepModel(sweep, declared_priors(sweep, priors, mup=mup))
    rng = np.random.default_rng(seed)
    first_draws = 3 * USUAL_DRAWS // 2 if len(sweep.runs) <= FEW_RUNS else USUAL_DRAWS
    for attempt, target_accept in enumerate(TARGET_ACCEPTS):
        count = draws or first_draws * 2**attempt
        with single_threaded():
            chains = sample(model.log_density, model.size, count, target_accept, rng)
        samples = model.prior.values(chains.z[..., : len(model.priors)])
        departures = model.departures(chains.z)
        judged = {name: samples[name] for name in model.prior.free}
        judged |= {name: own[..., -1] for name, own in departures.items()}  # of the largest scale
        health = sampler_health(judged, chains.stats)
        if draws or not health.problems:
            break
    return SweepPosterior(model, samples, departures, chains.stats, health, seed)


# Every what-if of a forecast asks again about the same sweep.
_remembered_fit = lru_cache(maxsize=2)(_fit)
