"""Forecast every metric of a fit, and their mean."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from os import cpu_count
from typing import Any

import pandas as pd

from bayes_forecast.analysis.forecast import Forecast, HeroSource, final_sentence, forecast
from bayes_forecast.analysis.intervals import records
from bayes_forecast.analysis.metrics.mean import MEAN, correlation, mean_remark, with_mean
from bayes_forecast.analysis.metrics.remarks import merged, merged_findings
from bayes_forecast.analysis.trust import Finding, sampler_ok
from bayes_forecast.errors import InputError
from bayes_forecast.posterior.metrics_fit import MetricsFit, matching
from bayes_forecast.readers import read_plan
from bayes_forecast.runs.runset import RunSet

MOST_THREADS = 4  # each holds a forecast's covariances


@dataclass(frozen=True, eq=False, repr=False)
class MetricsForecast:
    """A `Forecast` for each metric in `forecasts`.

    `table` and `final` are theirs one after another under a `metric` column, followed by the "mean" over the
    metrics. `correlation` is what that mean allows for. `fit` carries the forecasts as issued.
    """

    fit: MetricsFit
    forecasts: Mapping[str, Forecast]
    table: pd.DataFrame
    final: pd.DataFrame
    correlation: pd.DataFrame
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        failed = [f"{name} could not be fitted: {reason}" for name, reason in self.fit.failures.items()]
        return "\n".join([*mean_sentences(self.final, self.fit.pattern), *failed])

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """Whether to trust it."""
        return merged_findings({name: one.findings for name, one in self.forecasts.items()}, self.fit.failures)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        first = next(iter(self.forecasts.values()))
        return {
            "metrics": list(self.forecasts),
            "failures": dict(self.fit.failures),
            "model": first.fit.model,
            "seed": first.fit.seed,
            "hero": records(first.hero.plans.reset_index()),
            "final": records(self.final),
            "checkpoints": records(self.table),
            "correlation": self.correlation.to_numpy().tolist(),
            "sampler_ok": all(map(sampler_ok, self.fit.fits.values())),
            "findings": [asdict(finding) for finding in self.findings],
            "warnings": list(self.warnings),
            "assumptions": list(self.assumptions),
        }


def forecast_metrics(
    fit: MetricsFit,
    hero: HeroSource | None = None,
    *,
    metric: str | None = None,
    intervals: Iterable[float] = (),
    **plan: Any,
) -> MetricsForecast:
    """Forecast the fit's metrics, or those that match the glob `metric`. The other arguments are `forecast`'s."""
    fit = matching(require_metrics(fit, "forecast_metrics"), metric)
    hero = hero if hero is None or isinstance(hero, RunSet) else read_plan(hero)
    intervals = tuple(intervals)
    with ThreadPoolExecutor(min(cpu_count() or 1, MOST_THREADS)) as pool:
        results = pool.map(lambda one: forecast(one, hero, intervals=intervals, **plan), fit.fits.values())
        forecasts = dict(zip(fit.fits, results, strict=True))
    correlated, seed = correlation(fit.fits), next(iter(fit.fits.values())).seed
    return MetricsForecast(
        fit=replace(fit, fits={name: one.fit for name, one in forecasts.items()}),
        forecasts=forecasts,
        table=with_mean({name: one.table for name, one in forecasts.items()}, correlated, seed),
        final=with_mean({name: one.final for name, one in forecasts.items()}, correlated, seed),
        correlation=correlated,
        assumptions=(mean_remark(correlated), *merged({name: one.assumptions for name, one in forecasts.items()})),
        warnings=merged({name: one.warnings for name, one in forecasts.items()}),
    )


def require_metrics(fit: MetricsFit, function: str) -> MetricsFit:
    if not isinstance(fit, MetricsFit):
        single = function.removesuffix("_metrics")
        raise InputError(f"{function}() takes a fit of several metrics, from fit_metrics(). For one, use {single}().")
    return fit


def mean_sentences(final: pd.DataFrame, pattern: str) -> list[str]:
    return [final_sentence(row, f"mean {pattern}") for row in records(final[final["metric"] == MEAN])]
