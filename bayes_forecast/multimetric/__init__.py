"""Fit and forecast several metrics at once. `tracking.metrics` tracks them in the same way."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit, Job, MetricsFit, as_ladder, check_sampling, run_job
from bayes_forecast.forecasting import Forecast, forecast
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.intervals import as_intervals, records
from bayes_forecast.model.laws import Law, adopt_law, find_law
from bayes_forecast.model.variants import Floor, ModelSource, Priors, load_model
from bayes_forecast.multimetric.mapping import MetricsResult as MetricsResult
from bayes_forecast.multimetric.mapping import chosen_metrics, over_metrics
from bayes_forecast.multimetric.mapping import mean_sentences as mean_sentences
from bayes_forecast.multimetric.mean import MEAN as MEAN
from bayes_forecast.multimetric.mean import correlation
from bayes_forecast.multimetric.mean import stacked as stacked
from bayes_forecast.planning import HeroSource, as_runs
from bayes_forecast.readers import Columns, Source, Where, read_runs
from bayes_forecast.results import warns
from bayes_forecast.runs.runset import Ladder


def fit_metrics(
    ladder: Source | Mapping[str, Ladder],
    metric: str = "loss_*",
    *,
    model: ModelSource = "default",
    priors: Priors | None = None,
    floor: Floor | None = None,
    exclude: Iterable[str] = (),
    best: bool = False,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
    executor: Executor | None = None,
) -> MetricsFit:
    """Fit each of several metrics, as `fit` would fit it alone.

    Parameters
    ----------
    ladder : path, pandas.DataFrame, or mapping of str to Ladder
    metric : str
        A pattern for the metrics' names.
    model, priors, floor, exclude, best, perplexity, columns, where, seed, draws
        As for `fit`.
    executor : concurrent.futures.Executor, optional
        Where the fits run; by default on this machine's cores.

    Returns
    -------
    MetricsFit
        A metric that cannot be fitted goes into its `failures`, and the others are kept.

    Examples
    --------
    >>> list(bf.fit_metrics("domains.csv", "loss_*").fits)
    ['loss_web', 'loss_code']
    """
    check_sampling(seed, draws)
    variant = load_model(model).with_priors(priors, floor=floor)
    if not isinstance(ladder, Mapping):
        ladder = read_runs(
            ladder, metric=metric, perplexity=perplexity, columns=columns, where=where
        )
    if MEAN in ladder:
        message = f"A metric is named {MEAN!r}, as the mean is. Give a pattern that leaves it out."
        raise InputError(message, "reserved_name")

    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    law = find_law(variant.law)
    calls = {
        name: partial(_fit_one, Job(variant, rungs, seed, draws), law, excluded, best)
        for name, rungs in ladder.items()
    }
    return MetricsFit(metric, *over_metrics(calls, "Fitting", executor))


def _fit_one(job: Job, law: Law, excluded: list[str], best: bool) -> Fit:
    for note in job.ladder.notes:
        if note.code == "not_a_ladder":  # of a metric among several, reading refuses nothing
            raise InputError(note, note.about or note.code)
    adopt_law(law)  # what a sweep keeps depends on the columns that the law reads
    rungs = as_ladder(job.ladder, exclude=excluded, best=best, variant=job.variant)
    return run_job(replace(job, ladder=rungs), law)


class MetricsForecast(MetricsResult[Forecast]):
    """A forecast for each of several metrics, and for their mean.

    Attributes
    ----------
    forecasts : mapping of str to Forecast
    table, final : pandas.DataFrame
        Theirs, one after another under a `metric` column, followed by the "mean" of the metrics.
    correlation : pandas.DataFrame
        Between the metrics' errors, which that mean allows for.
    fit : MetricsFit
        With these forecasts as issued.

    Examples
    --------
    >>> result = bf.forecast_metrics(bf.fit_metrics("domains.csv"), "plan.csv")
    >>> list(result.final["metric"])
    ['loss_web', 'loss_code', 'mean']
    """

    _presenter = "metrics"

    @property
    def forecasts(self) -> Mapping[str, Forecast]:
        return self.parts

    def _answer(self) -> dict[str, object]:
        hero = next(iter(self.parts.values())).hero
        return super()._answer() | {
            "hero": records(hero.plans.reset_index()),
            "correlation": self.correlation.to_numpy().tolist(),
            "sampler_ok": not any(one.problems for one in self.fit.fits.values()),
        }


@warns
def forecast_metrics(
    fit: MetricsFit,
    hero: HeroSource | None = None,
    *,
    metric: str | None = None,
    intervals: Iterable[float] | float = (),
    **plan: Any,
) -> MetricsForecast:
    """Forecast several metrics, and their mean.

    Parameters
    ----------
    fit : MetricsFit
    metric : str, optional
        A pattern such as "loss_*"; by default all of the fit's.
    hero, intervals, **plan
        As for `forecast`.

    Returns
    -------
    MetricsForecast

    Examples
    --------
    >>> fit = bf.fit_metrics("domains.csv")
    >>> result = bf.forecast_metrics(fit, params="23B", total_tokens="18T")
    """
    fit = chosen_metrics(fit, metric, "forecast_metrics")
    runs = None if hero is None else as_runs(hero)
    widths = as_intervals(intervals)
    calls = {
        name: partial(forecast, one, runs, intervals=widths, **plan)
        for name, one in fit.fits.items()
    }
    forecasts, refusals = over_metrics(calls, "Forecasting")
    # To leave a metric out here would drop its fit from the file that is saved.
    for name, cause in refusals.items():
        raise InputError(f"{name}: {cause}", cause.code)

    as_issued = all(_is_as_issued(forecasts[name], one) for name, one in fit.fits.items())
    fit = replace(
        fit,
        fits={name: one.fit for name, one in forecasts.items()},
        correlation=fit.correlation if as_issued else None,
    )
    fit = replace(fit, correlation=correlation(fit))
    return MetricsForecast(fit, forecasts, fit.failures)


def _is_as_issued(result: Forecast, fit: Fit) -> bool:
    return fit.issued is not None and result.hero is fit.issued.hero
