"""A fitted ladder, and the forecast that was issued from it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np

from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.error_models import Predictive
from bayes_forecast.runs.runset import Ladder, RunSet

if TYPE_CHECKING:
    import xarray as xr

import os
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase

import xarray as xr

from bayes_forecast.errors import InputError
from bayes_forecast.inference.laplace import laplace_posterior, screened_model
from bayes_forecast.model.laws import Law, adopt_law, find_law
from bayes_forecast.model.variants import Floor, ModelSource, Priors, Variant, load_model
from bayes_forecast.notes import Note, counted
from bayes_forecast.progress import progress
from bayes_forecast.readers import Source, read_ladder
from bayes_forecast.threads import single_threaded

ISSUED_LEVELS = np.arange(1, 200) / 200
LIBRARIES = ("bayes-forecast", "pymc", "pytensor", "nutpie", "arviz", "numpy", "xarray")
LadderSource = Source | Ladder
FEWEST_DRAWS = 10


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True, eq=False)
class Issued:
    """A forecast as it was first given."""

    hero: RunSet
    quantiles: np.ndarray  # of the measured loss, by `ISSUED_LEVELS` and checkpoint
    assumptions: tuple[str, ...]
    date: str = field(default_factory=now)


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The posterior of one model variant on a ladder, or a weighted combination of several."""

    ladder: Ladder
    members: tuple[Posterior, ...]  # the heaviest first
    weights: tuple[float, ...] = (1.0,)
    seed: int = DEFAULT_SEED
    issued: Issued | None = None
    date: str = field(default_factory=now)
    versions: dict[str, str] = field(default_factory=lambda: {name: version(name) for name in LIBRARIES})

    def __repr__(self) -> str:
        return f"<Fit of {self.model!r} to {self.metric!r} on {len(self.ladder.plans)} rungs>"

    @property
    def metric(self) -> str:
        return self.ladder.metric

    @property
    def model(self) -> str:
        """The variant's name, or those of a combination with their weights."""
        if len(self.members) == 1:
            return self.members[0].name
        return " + ".join(f"{weight:.0%} {member.name}" for member, weight in self.weighted)

    @property
    def posterior(self) -> xr.Dataset:
        """The parameters by chain and draw; in a combination, those of the heaviest variant."""
        return self.members[0].to_dataset()

    @property
    def weighted(self) -> list[tuple[Posterior, float]]:
        return list(zip(self.members, self.weights, strict=True))

    def to_datatree(self, model: str | None = None) -> xr.DataTree:
        """The draws for ArviZ, with the prior, both predictive groups, `log_likelihood` and `log_prior`.

        Parameters
        ----------
        model : str, optional
            One variant of a combination; by default the heaviest.

        Returns
        -------
        xarray.DataTree
        """
        with single_threaded():
            return import_module("bayes_forecast.diagnostics.datatree").datatree(self._member(model), self.seed)

    def _member(self, name: str | None) -> Posterior:
        members = {member.name: member for member in self.members}
        if name is not None and name not in members:
            raise InputError(f"This fit has no variant {name!r}. It has: {', '.join(members)}.", "unknown_model")
        return self.members[0] if name is None else members[name]

    def predict(self, runs: RunSet, count: int) -> Iterator[Predictive]:
        """Each member's view of fully planned runs, with its share of `count` draws."""
        counts = np.diff(np.rint(np.cumsum([0, *self.weights]) * count)).astype(int)
        for member, share in zip(self.members, counts, strict=True):
            if share:
                yield member.predict(member.points(runs), share)

    def sample(self, runs: RunSet, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Joint draws of the noise-free and the measured loss, by draw and checkpoint. The seed fixes them."""
        rng = np.random.default_rng(self.seed)
        curve, measured = np.concatenate([part.sample(rng) for part in self.predict(runs, count)], axis=1)
        return np.exp(curve), np.exp(measured)


@dataclass(frozen=True, eq=False, repr=False)
class MetricsFit:
    """A `Fit` for each metric that matched `pattern`, and the reason for each that could not be fitted."""

    pattern: str
    fits: Mapping[str, Fit]
    failures: Mapping[str, str]

    def __repr__(self) -> str:
        failed = f", {len(self.failures)} failed" if self.failures else ""
        return f"<MetricsFit of {len(self.fits)} metrics matching {self.pattern!r}{failed}>"

    def __getitem__(self, metric: str) -> Fit:
        if metric in self.failures:
            raise InputError(f"The fit of {metric!r} failed: {self.failures[metric]}")
        if metric not in self.fits:
            raise InputError(f"This fit has no metric {metric!r}. Choose with --metric among: {', '.join(self.fits)}.")
        return self.fits[metric]


def matching(fit: MetricsFit, pattern: str | None) -> MetricsFit:
    """Only the metrics that match; all of them without a pattern."""
    if pattern is None:
        return fit
    names = [name for name in (*fit.fits, *fit.failures) if fnmatchcase(name.casefold(), pattern.casefold())]
    fits = {name: one for name, one in fit.fits.items() if name in names or name == pattern}
    if not fits:
        raise InputError(f"No metric of this fit matches {pattern!r}. It has: {', '.join(fit.fits)}.")
    failures = {name: reason for name, reason in fit.failures.items() if name in names}
    return replace(fit, pattern=pattern, fits=fits, failures=failures)


def fit(
    ladder: LadderSource,
    *,
    model: ModelSource = "default",
    priors: Priors | None = None,
    floor: Floor | None = None,
    exclude: Iterable[str] = (),
    metric: str | None = None,
    perplexity: bool = False,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
) -> Fit:
    """Fit a ladder, given as a path, a DataFrame or the result of `read_ladder`.

    `priors` replaces any of the model's by name: a number pins one, and a pair is its 90% range. `floor` pins
    the floor, in the unit of the loss. `exclude` names runs to leave out. `draws` is per chain; by default
    the sampler draws until its result can be trusted.
    """
    variant = load_model(model).with_priors(priors, floor=floor)
    return fit_variant(variant, as_ladder(ladder, metric, perplexity, exclude), seed, draws)


def require_fit(fit: object, function: str) -> Fit:
    if not isinstance(fit, Fit):
        several = " For several metrics, pick one with fit[METRIC]." if isinstance(fit, MetricsFit) else ""
        raise InputError(f"{function}() takes the result of fit() or load() for one metric.{several}", "not_a_fit")
    return fit


def laplace_fit(variant: Variant, ladder: Ladder, seed: int = DEFAULT_SEED, draws: int = 2000) -> Fit:
    """A stand-in for `fit_variant` that takes milliseconds: its draws come from the Laplace approximation."""
    with single_threaded():
        return Fit(ladder, (laplace_posterior(screened_model(variant, ladder), seed, draws),), seed=seed)


def check_sampling(seed: int, draws: int | None) -> None:
    if not 0 <= seed < 2**63:
        raise InputError(f"The seed is {seed}. Give a whole number from 0 to 2^63 - 1.")
    if draws is not None and draws < FEWEST_DRAWS:
        raise InputError(f"{draws} draws a chain are too few to check. Give at least {FEWEST_DRAWS}.")


def fit_variant(variant: Variant, ladder: Ladder, seed: int = DEFAULT_SEED, draws: int | None = None) -> Fit:
    check_sampling(seed, draws)
    with single_threaded():
        model = screened_model(variant, ladder)
    from bayes_forecast.inference.fitting import sample_posterior

    return Fit(ladder, (sample_posterior(model, seed=seed, draws=draws),), seed=seed)


def as_ladder(
    source: LadderSource, metric: str | None = None, perplexity: bool = False, exclude: Iterable[str] = ()
) -> Ladder:
    """Read the source unless it has been read, and leave out the excluded runs."""
    if not isinstance(source, Ladder):
        source = read_ladder(source, metric=metric, perplexity=perplexity)
    elif perplexity or metric not in (None, source.metric):
        raise InputError("This ladder has been read already. Give metric and perplexity to read_ladder instead.")
    if names := [exclude] if isinstance(exclude, str) else list(exclude):
        if len(source.plans.index.difference(names)) < 2:
            raise InputError("That leaves fewer than two rungs. Exclude fewer runs.")
        source = replace(source.without(names), notes=(*source.notes, f"Excluded on request: {', '.join(names)}."))
    return source


@dataclass(frozen=True, eq=False)
class Job:
    variant: Variant
    ladder: Ladder
    seed: int = DEFAULT_SEED
    draws: int | None = None


def fit_all[Key: Hashable](
    jobs: Mapping[Key, Job], executor: Executor | None = None
) -> tuple[dict[Key, Fit], dict[Key, Note]]:
    """The fits, and the reason for each that failed, both in the order of `jobs`."""
    # Threads suffice: the sampler releases the GIL, spreads its chains over cores, and they share compilations.
    pool = executor or ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // 3))
    futures, fits, failures = {}, {}, {}
    try:
        with progress(f"Fitting {counted(len(jobs), 'model')}", len(jobs)) as advance:
            futures = {key: pool.submit(_run, job, find_law(job.variant.law)) for key, job in jobs.items()}
            for key, future in futures.items():
                try:
                    fits[key] = replace(future.result(), ladder=jobs[key].ladder)
                except InputError as error:
                    failures[key] = Note(str(error), error.code)
                advance(1)
    finally:
        for future in futures.values():
            future.cancel()
        if executor is None:
            pool.shutdown()
    return fits, failures


def _run(job: Job, law: Law) -> Fit:
    adopt_law(law)  # a worker process has not run the user's register_law
    return fit_variant(job.variant, job.ladder, job.seed, job.draws)
