"""Fit a model variant to a ladder, and what a fit holds."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.errors import InputError, option
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.inference.datatree import datatree
from bayes_forecast.inference.laplace import laplace_posterior
from bayes_forecast.inference.posterior import Posterior, SamplerHealth, handed_in
from bayes_forecast.inference.screening import screened_model
from bayes_forecast.intervals import interval_levels, summarise
from bayes_forecast.model.fitted_law import FittedLaw, fitted_law
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.laws import Law, adopt_law, find_law
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.model.variants import Floor, ModelSource, Priors, Variant, load_model
from bayes_forecast.notes import Finding, Note, counted
from bayes_forecast.parallel import run_all
from bayes_forecast.prediction import sample_heroes
from bayes_forecast.readers import Columns, Source, Where, read_ladder
from bayes_forecast.record import Issued, Record, StoredComponent, now
from bayes_forecast.results import Plottable, warn_of
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sweeps import keep_best
from bayes_forecast.sentences import forecast as sentences
from bayes_forecast.threads import single_threaded

if TYPE_CHECKING:
    import pymc as pm

LadderSource = Source | Ladder

LIBRARIES = ("bayes-forecast", "pymc", "pytensor", "nutpie", "arviz", "numpy", "xarray")
FEWEST_DRAWS = 10  # per chain; a judgement of the fewest from which R-hat can be computed


def _library_versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Plottable):
    """The posterior of one model variant on a ladder, or a weighted combination of several.

    Attributes
    ----------
    ladder : Ladder
    seed : int
    date : str
    versions : dict
        Of the libraries that fitted it.

    Examples
    --------
    >>> fit = bf.load("hero/fit.nc")
    >>> alpha = fit.posterior["alpha"].quantile([0.05, 0.95])
    """

    _presenter = "ladder"
    ladder: Ladder
    components: Sequence[Posterior]  # the heaviest first; of a fit that was loaded, a `Record`
    weights: tuple[float, ...] = (1.0,)
    seed: int = DEFAULT_SEED
    issued: Issued | None = None
    date: str = field(default_factory=now)
    versions: dict[str, str] = field(default_factory=_library_versions)

    def __repr__(self) -> str:
        lines = [f"Problem: {problem.text}" for problem in self.problems]
        lines.append(
            f"<Fit of {self.model!r} to {self.metric!r} on {len(self.ladder.plans)} rungs>"
        )
        lines.append(repr(self.law))
        return "\n".join(lines)

    # What was fitted. None of these needs the model, so a loaded fit gives them from its record.

    @property
    def record(self) -> Record | None:
        """What the file held, if this fit was loaded."""
        return self.components if isinstance(self.components, Record) else None

    @property
    def _as_fitted(self) -> Sequence[Posterior | StoredComponent]:
        return self.record.stored if self.record else self.components

    @property
    def metric(self) -> str:
        """The name of the loss that was fitted."""
        return self.ladder.metric

    @property
    def model(self) -> str:
        """The variant's name, or those of a combination with their weights."""
        if len(self.weights) == 1:
            return self._as_fitted[0].name
        pairs = zip(self._as_fitted, self.weights, strict=True)
        return " + ".join(f"{weight:.0%} {component.name}" for component, weight in pairs)

    @cached_property
    def rungs_used(self) -> Ladder:
        """The ladder without the runs of which the heaviest variant left out every checkpoint."""
        left_out = self.record.stored[0].spikes if self.record else self.main.model.data.spikes
        used = np.unique(np.delete(self.ladder.run_index, left_out))
        if len(used) == len(self.ladder.plans):
            return self.ladder
        return self.ladder.select(self.ladder.plans.index[used])

    @property
    def posterior(self) -> xr.Dataset:
        """The parameters by chain and draw; in a combination, those of the heaviest variant."""
        if self.record:
            return self.record.stored[0].posterior.copy()
        return self.main.to_dataset()

    @property
    def law(self) -> FittedLaw:
        """The heaviest variant's law, which prints as a formula. Its `table` has the intervals."""
        if self.record:
            return self.record.law
        return fitted_law(self.main.model, self.main.draws())

    @property
    def health(self) -> dict[str, SamplerHealth]:
        """The sampler's diagnostics, by variant."""
        return {component.name: component.health for component in self._as_fitted}

    @property
    def problems(self) -> list[Finding]:
        """Those of the draws themselves. The checks of the ladder go with each answer."""
        failed = [health for health in self.health.values() if health.problems]
        return [sentences.sampler_problem(health.problems) for health in failed]

    # What needs the model. A loaded fit builds it here, and refits it if it is not the stored one.

    @property
    def needs_refit(self) -> bool:
        """Whether it was loaded, and its stored draws are not of today's model."""
        return self.record is not None and self.record.needs_refit

    @property
    def has_model(self) -> bool:
        """Whether `components` are at hand: no refit is needed, and no law is unknown."""
        try:
            return not self.needs_refit
        except InputError:
            return False

    @property
    def main(self) -> Posterior:
        """The heaviest component."""
        return self.components[0]

    @property
    def weighted(self) -> list[tuple[Posterior, float]]:
        return list(zip(self.components, self.weights, strict=True))

    @cached_property
    def remarks(self) -> list[Finding]:
        """Where the draws of `components` came from, if that bears on trusting them."""
        if self.record and self.record.needs_refit:
            return [self._refit_finding(law_changed=self.record.is_todays_revision)]
        if any(component.handed_in for component in self._as_fitted):
            return [sentences.handed_in_finding()]
        return []

    def _refit_finding(self, law_changed: bool) -> Finding:
        """The issued interval beside today's, at the last checkpoint of the largest run."""
        if self.issued is None:
            return sentences.refit_finding(law_changed, self.date, None, None)
        hero = self.issued.hero
        row = np.lexsort([hero.progress, hero.flops.to_numpy()[hero.run_index]])[-1]
        issued = {"run": hero.plans.index[hero.run_index[row]], "progress": hero.progress[row]}
        for name, level in interval_levels().items():
            issued[name] = float(self.issued.quantile(level)[row])
        checkpoint = replace(hero, checkpoints=hero.checkpoints.iloc[[row]])
        with single_threaded():
            _, loss = sample_heroes(self, checkpoint)
        return sentences.refit_finding(law_changed, self.issued.date, issued, summarise(loss[:, 0]))

    def as_fitted_today(self) -> Fit:
        """The fit that answers new questions, without a forecast: this one, or else its refit."""
        components = tuple(self.components)
        if self.needs_refit:
            return Fit(self.ladder, components, self.weights, self.seed)
        return replace(self, components=components, issued=None)

    def index_of(self, model: str | None) -> int:
        """The position of a variant among the components; by default the heaviest."""
        names = [component.name for component in self._as_fitted]
        if model is None:
            return 0
        if model not in names:
            message = f"This fit has no variant {model!r}. It has: {', '.join(names)}."
            raise InputError(message, "unknown_model")
        return names.index(model)

    def ladder_model(self, model: str | None = None) -> LadderModel:
        """Today's model of one variant. It takes no sampling, even where the draws would."""
        index = self.index_of(model)
        return self.record.models[index] if self.record else self.components[index].model

    def to_pymc(self, model: str | None = None) -> pm.Model:
        """The PyMC model whose posterior this is. `from_pymc` takes draws from it back.

        Parameters
        ----------
        model : str, optional
            One variant of a combination; by default the heaviest.

        Returns
        -------
        pymc.Model
        """
        from bayes_forecast.inference.pymc_model import pymc_model  # slow to import

        return pymc_model(self.ladder_model(model))

    def to_datatree(self, model: str | None = None) -> xr.DataTree:
        """The draws for ArviZ, with the prior, the predictives, `log_likelihood` and `log_prior`.

        Parameters
        ----------
        model : str, optional
            One variant of a combination; by default the heaviest.

        Returns
        -------
        xarray.DataTree
        """
        component = self.components[self.index_of(model)]
        with single_threaded():
            return datatree(component, self.seed)

    def predict(self, runs: RunSet, count: int) -> Iterator[Predictive]:
        """Each component's predictive for fully planned runs, with its share of `count` draws."""
        boundaries = np.rint(np.cumsum([0, *self.weights]) * count).astype(int)
        for component, share in zip(self.components, np.diff(boundaries), strict=True):
            if share:
                yield component.predict(component.points(runs), share)


@dataclass(frozen=True, eq=False, repr=False)
class MetricsFit:
    """A fit for each of several metrics; `fit[METRIC]` gives one.

    Attributes
    ----------
    pattern : str
        What the metrics' names matched.
    fits : mapping of str to Fit
    failures : mapping of str to str
        Why a metric could not be fitted.

    Examples
    --------
    >>> bf.fit_metrics("domains.csv", "loss_*")["loss_code"].metric
    'loss_code'
    """

    pattern: str
    fits: Mapping[str, Fit]
    failures: Mapping[str, str]
    correlation: pd.DataFrame | None = None  # between the metrics' errors, as issued

    def __repr__(self) -> str:
        failed = f", {len(self.failures)} failed" if self.failures else ""
        return f"<MetricsFit of {len(self.fits)} metrics matching {self.pattern!r}{failed}>"

    def __getitem__(self, metric: str) -> Fit:
        if metric in self.failures:
            message = f"The fit of {metric!r} failed: {self.failures[metric]}"
            raise InputError(message, "metric_failed")
        if metric not in self.fits:
            message = f"This fit has no metric {metric!r}. It has: {', '.join(self.fits)}."
            raise InputError(message, "unknown_metric")
        return self.fits[metric]


def matches(metric: str, pattern: str) -> bool:
    """Whether a metric's name is this one, or fits it as a pattern with `*` or `?`."""
    return metric == pattern or fnmatchcase(metric.casefold(), pattern.casefold())


def matching(fit: MetricsFit, pattern: str | None) -> MetricsFit:
    """Only the metrics that match; all of them without a pattern."""
    if pattern is None:
        return fit
    fits = {name: one for name, one in fit.fits.items() if matches(name, pattern)}
    if not fits:
        message = f"No metric of this fit matches {pattern!r}. It has: {', '.join(fit.fits)}."
        raise InputError(message, "unknown_metric")
    failures = {name: cause for name, cause in fit.failures.items() if matches(name, pattern)}
    return replace(fit, pattern=pattern, fits=fits, failures=failures)


def fit(
    ladder: LadderSource,
    *,
    model: ModelSource = "default",
    priors: Priors | None = None,
    floor: Floor | None = None,
    exclude: Iterable[str] = (),
    best: bool = False,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
) -> Fit:
    """Fit a scaling law to a ladder.

    Parameters
    ----------
    ladder : path, pandas.DataFrame or Ladder
    model : str, path or Variant
        One of `list_models()`, or your own.
    priors : dict, optional
        By name: a number pins a parameter, a pair is its 90% range, and a PyMC distribution is
        used as it is.
    floor : float or (float, float), optional
        The loss that no scale gets below, or its 90% range.
    exclude : list of str
        Runs to leave out.
    best : bool
        Keep the best run of each size and length, even where the runs state no settings.
    metric, perplexity, columns, where
        As for `read_ladder`.
    seed : int
    draws : int, optional
        For each of four chains. By default the sampler draws until its result can be trusted.

    Returns
    -------
    Fit

    Examples
    --------
    >>> fit = bf.fit("ladder.csv", floor=(1.3, 1.7), priors={"alpha": (0.15, 0.3)})
    """
    variant = load_model(model).with_priors(priors, floor=floor)
    rungs = as_ladder(
        ladder, metric, perplexity, exclude, best, variant=variant, columns=columns, where=where
    )
    return _warned(fit_variant(variant, rungs, seed, draws))


def build_model(
    ladder: LadderSource,
    *,
    model: ModelSource = "default",
    priors: Priors | None = None,
    floor: Floor | None = None,
    exclude: Iterable[str] = (),
    best: bool = False,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
) -> pm.Model:
    """The PyMC model that `fit` would sample.

    Parameters
    ----------
    ladder, model, priors, floor, exclude, best, metric, perplexity, columns, where
        As for `fit`.

    Returns
    -------
    pymc.Model
        With a variable for each parameter, the `law`, and the observed `log_loss` over `row`.

    Examples
    --------
    >>> bf.build_model("ladder.csv").observed_RVs
    [log_loss]
    """
    from bayes_forecast.inference.pymc_model import pymc_model  # slow to import

    variant = load_model(model).with_priors(priors, floor=floor)
    rungs = as_ladder(
        ladder, metric, perplexity, exclude, best, variant=variant, columns=columns, where=where
    )
    return pymc_model(_screened(variant, rungs))


def from_pymc(
    trace: xr.DataTree,
    ladder: LadderSource | Fit,
    *,
    model: ModelSource | None = None,
    priors: Priors | None = None,
    floor: Floor | None = None,
    exclude: Iterable[str] = (),
    best: bool = False,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    seed: int = DEFAULT_SEED,
) -> Fit:
    """Make a fit of draws that you sampled from the PyMC model, or from a copy with other priors.

    Parameters
    ----------
    trace : xarray.DataTree
        What `pm.sample` returned.
    ladder : Fit, path, pandas.DataFrame or Ladder
        The fit whose `to_pymc()` was sampled, or else the ladder that `build_model` had.
    model, priors, floor, exclude, best, metric, perplexity, columns, where
        As they were given to `build_model`. With a fit, only `model`, as given to `to_pymc`.
    seed : int
        For the forecast's draws.

    Returns
    -------
    Fit

    Examples
    --------
    >>> fit = bf.load("hero/fit.nc")
    >>> mine = bf.from_pymc(pm.sample(model=fit.to_pymc()), fit)  # doctest: +SKIP
    """
    check_sampling(seed, None)
    if not isinstance(ladder, Fit):
        variant = load_model(model or "default").with_priors(priors, floor=floor)
        rungs = as_ladder(
            ladder, metric, perplexity, exclude, best, variant=variant, columns=columns, where=where
        )
        sampled = _screened(variant, rungs)
    elif any((priors, exclude, best, metric, perplexity, columns, where)) or floor is not None:
        message = "A fit has its own priors and ladder. Give build_model's ladder instead."
        raise InputError(message, "needs_ladder")
    else:
        rungs = replace(ladder.ladder, hero=ladder.issued.hero) if ladder.issued else ladder.ladder
        sampled = ladder.ladder_model(None if model is None else str(model))
    return _warned(Fit(rungs, (handed_in(sampled, trace),), seed=seed))


def _warned(fit: Fit) -> Fit:
    warn_of(fit.problems, stacklevel=4)
    return fit


def _screened(variant: Variant, ladder: Ladder) -> LadderModel:
    with single_threaded():
        return screened_model(variant, ladder)


def require_fit(fit: object, function: str) -> Fit:
    if isinstance(fit, Fit):
        return fit
    message = f"{function}() takes the result of fit() or load() for one metric."
    if isinstance(fit, MetricsFit):
        message += " For several metrics, pick one with fit[METRIC]."
    elif hasattr(fit, "fit"):
        message += " Give this result's .fit."
    raise InputError(message, "not_a_fit")


def check_sampling(seed: int, draws: int | None) -> None:
    if not 0 <= seed < 2**63:
        raise InputError(f"The seed is {seed}. Give a whole number from 0 to 2^63 - 1.", "bad_seed")
    if draws is not None and draws < FEWEST_DRAWS:
        message = f"{draws} draws per chain are too few to check. Give at least {FEWEST_DRAWS}."
        raise InputError(message, "too_few_draws")


def fit_variant(
    variant: Variant, ladder: Ladder, seed: int = DEFAULT_SEED, draws: int | None = None
) -> Fit:
    """Sample a variant's posterior on a ladder that has been read."""
    check_sampling(seed, draws)
    model = _screened(variant, ladder)
    from bayes_forecast.inference.sampling import sample_posterior  # slow to import

    return Fit(ladder, (sample_posterior(model, seed=seed, draws=draws),), seed=seed)


def laplace_fit(
    variant: Variant, ladder: Ladder, seed: int = DEFAULT_SEED, draws: int = 2000
) -> Fit:
    """A stand-in for `fit_variant` that takes milliseconds, from the Laplace approximation."""
    with single_threaded():
        posterior = laplace_posterior(screened_model(variant, ladder), seed, draws)
    return Fit(ladder, (posterior,), seed=seed)


def every_run(
    source: LadderSource,
    metric: str | None = None,
    perplexity: bool = False,
    exclude: Iterable[str] = (),
    columns: Columns = None,
    where: Where = None,
) -> Ladder:
    """Read the source unless it has been read, and leave out only the excluded runs."""
    if not isinstance(source, Ladder):
        source = read_ladder(
            source, metric=metric, perplexity=perplexity, columns=columns, where=where
        )
    elif perplexity or columns or where or metric not in (None, source.metric):
        message = "This ladder has been read already. Give the options for reading to read_ladder."
        raise InputError(message, "read_already")
    names = [exclude] if isinstance(exclude, str) else list(exclude)
    if not names:
        return source
    return replace(source.without(names), notes=(*source.notes, sentences.excluded_note(names)))


def as_ladder(
    source: LadderSource,
    metric: str | None = None,
    perplexity: bool = False,
    exclude: Iterable[str] = (),
    best: bool = False,
    *,
    variant: Variant | None = None,
    columns: Columns = None,
    where: Where = None,
) -> Ladder:
    """Read the source unless it has been read, and keep the runs that speak for the hero.

    Those are on its data set, not excluded, and the best of any sweep, unless the law of `variant`
    reads the setting that was swept.
    """
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    source = every_run(source, metric, perplexity, exclude, columns, where)
    read = find_law(variant.law).reads if variant else ()
    source = keep_best(source.on_data_of(source.hero), unstated=best, read=read)
    if (exclude or source.sweep) and len(source.plans) < 2:
        cause = option("exclude") if exclude else "Keeping the best of the sweep"
        message = f"{cause} leaves fewer than two rungs, and a fit needs two."
        raise InputError(message, "too_few_rungs")
    return source


@dataclass(frozen=True, eq=False)
class Job:
    """One fit, as it is sent to a worker."""

    variant: Variant
    ladder: Ladder
    seed: int = DEFAULT_SEED
    draws: int | None = None


def fit_all[Key: Hashable](
    jobs: Mapping[Key, Job], executor: Executor | None = None
) -> tuple[dict[Key, Fit], dict[Key, Note]]:
    """The fits, and the reason for each that failed, both in the order of `jobs`."""
    calls = {key: partial(run_job, job, find_law(job.variant.law)) for key, job in jobs.items()}
    fits, failures = run_all(calls, executor, f"Fitting {counted(len(jobs), 'model')}")
    # A worker process sends back a copy of the ladder, which would be held once for each fit.
    fits = {key: replace(fit, ladder=jobs[key].ladder) for key, fit in fits.items()}
    return fits, failures


def run_job(job: Job, law: Law) -> Fit:
    adopt_law(law)  # a worker process has not run the user's register_law
    return fit_variant(job.variant, job.ladder, job.seed, job.draws)
