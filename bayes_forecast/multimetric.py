"""Forecast every metric of a fit, and their mean."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.checks.findings import sampler_ok
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import (
    DEFAULT_SEED,
    Fit,
    Job,
    MetricsFit,
    as_ladder,
    check_sampling,
    fit_all,
    matching,
)
from bayes_forecast.forecasting import Forecast, HeroSource, forecast
from bayes_forecast.intervals import (
    as_intervals,
    final_sentence,
    interval_levels,
    records,
    summarise,
)
from bayes_forecast.model.gaussian import gaussian_draws
from bayes_forecast.model.variants import Floor, ModelSource, Priors, load_model
from bayes_forecast.notes import Finding, Note, counted, problems
from bayes_forecast.parallel import run_all
from bayes_forecast.readers import Source, read_plan, read_runs
from bayes_forecast.results import Result, merged_doubts, merged_notes, warns
from bayes_forecast.runs.runset import Ladder, RunSet

MEAN = "mean"
# Metrics share a recipe, a law and its priors, so until rungs say otherwise their errors mostly agree.
USUAL_CORRELATION = 0.7
USUAL_WEIGHT = 8  # in rungs: a correlation from fewer than these is mostly chance
DRAWS, FEW_DRAWS, ROWS_AT_ONCE = 4000, 200, 1000


@dataclass(frozen=True, eq=False, repr=False)
class MetricsForecast(Result):
    """A forecast for each of several metrics, and for their mean.

    Attributes
    ----------
    forecasts : mapping of str to Forecast
    table, final : pandas.DataFrame
        Theirs, one after another under a `metric` column, followed by the "mean" over the metrics.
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

    _presenter = "metrics_forecast"
    fit: MetricsFit
    forecasts: Mapping[str, Forecast]
    table: pd.DataFrame
    final: pd.DataFrame
    correlation: pd.DataFrame
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...]

    def _headline(self) -> list[str]:
        return mean_sentences(self.final, self.fit.pattern)

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """Whether to trust it."""
        return merged_findings(
            {name: one.findings for name, one in self.forecasts.items()}, self.fit.failures
        )

    def _answer(self) -> dict[str, object]:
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
    >>> result = bf.forecast_metrics(bf.fit_metrics("domains.csv"), params="23B", total_tokens="18T")
    """
    fit = matching(require_metrics(fit, "forecast_metrics"), metric)
    hero = hero if hero is None or isinstance(hero, RunSet) else read_plan(hero)
    intervals = as_intervals(intervals)
    calls = {
        name: partial(forecast, one, hero, intervals=intervals, **plan)
        for name, one in fit.fits.items()
    }
    forecasts, refusals = run_all(calls, None, f"Forecasting {counted(len(calls), 'metric')}")
    for refusal in refusals.values():
        raise InputError(refusal, refusal.code)
    correlated, seed = correlation(fit.fits), next(iter(fit.fits.values())).seed
    return MetricsForecast(
        fit=replace(fit, fits={name: one.fit for name, one in forecasts.items()}),
        forecasts=forecasts,
        table=with_mean({name: one.table for name, one in forecasts.items()}, correlated, seed),
        final=with_mean({name: one.final for name, one in forecasts.items()}, correlated, seed),
        correlation=correlated,
        assumptions=(
            mean_remark(correlated),
            *merged_notes({name: one.assumptions for name, one in forecasts.items()}),
        ),
        warnings=merged_notes({name: one.warnings for name, one in forecasts.items()}),
    )


def require_metrics(fit: MetricsFit, function: str) -> MetricsFit:
    if not isinstance(fit, MetricsFit):
        single = function.removesuffix("_metrics")
        raise InputError(
            f"{function}() takes a fit of several metrics, from fit_metrics(). For one, use {single}().",
            "not_a_fit",
        )
    return fit


def mean_sentences(final: pd.DataFrame, pattern: str) -> list[str]:
    return [
        final_sentence(row, f"mean {pattern}") for row in records(final[final["metric"] == MEAN])
    ]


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
    model, priors, floor, exclude, best, perplexity, seed, draws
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
    ladders = (
        ladder
        if isinstance(ladder, Mapping)
        else read_runs(ladder, metric=metric, perplexity=perplexity)
    )
    if MEAN in ladders:
        raise InputError(
            f"A metric is named {MEAN!r}, as the mean over all is. Give a pattern that leaves it out.",
            "reserved_name",
        )
    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    jobs, failures = {}, {}
    for name, one in ladders.items():
        try:
            jobs[name] = Job(
                variant, as_ladder(_fittable(one), exclude=excluded, best=best), seed, draws
            )
        except InputError as error:
            failures[name] = Note(str(error), error.code)
    fits, failed = fit_all(jobs, executor)
    return MetricsFit(metric, require_any(fits, failures | failed, "fitted"), failures | failed)


def require_any[T](results: dict[str, T], failures: Mapping[str, str], verb: str) -> dict[str, T]:
    if not results:
        causes = [f"{name}: {reason}" for name, reason in failures.items()]
        code = getattr(next(iter(failures.values()), None), "code", "no_metric")
        raise InputError(
            f"No metric could be {verb}. {causes[0] if causes else 'None was given.'}", code
        )
    return results


def _fittable(ladder: Ladder) -> Ladder:
    for note in ladder.notes:
        if note.code == "not_a_ladder":
            raise InputError(note, note.about or note.code)
    return ladder


def correlation(fits: Mapping[str, Fit]) -> pd.DataFrame:
    """Between the metrics' errors: how their laws miss the same rungs, shrunk towards the usual."""
    misses = pd.DataFrame({name: _misses(fit) for name, fit in fits.items()}).fillna(0.0).to_numpy()
    unit = misses / np.maximum(np.linalg.norm(misses, axis=0), 1e-12)
    share = len(misses) / (len(misses) + USUAL_WEIGHT)
    shrunk = share * unit.T @ unit + (1 - share) * USUAL_CORRELATION
    np.fill_diagonal(shrunk, 1.0)
    return pd.DataFrame(shrunk, index=list(fits), columns=list(fits))


def with_mean(
    tables: Mapping[str, pd.DataFrame], correlated: pd.DataFrame, seed: int
) -> pd.DataFrame:
    """The tables one after another under a `metric` column, and then their mean, joined by a Gaussian copula."""
    first = next(iter(tables.values()))
    if any(len(table) != len(first) for table in tables.values()):
        raise InputError(
            "The metrics have different checkpoints, so they have no mean. Give them the same ones.",
            "unlike_checkpoints",
        )
    intervals = [float(name.removeprefix("lower_")) for name in first if name.startswith("lower_")]
    levels = dict(sorted(interval_levels(intervals).items(), key=lambda item: item[1]))
    scores = gaussian_draws(
        correlated.loc[list(tables), list(tables)].to_numpy(),
        DRAWS // 2,
        np.random.default_rng(seed),
    )
    knots = np.array([NormalDist().inv_cdf(level) for level in levels.values()])
    shares = np.hstack(
        [_interpolation(np.r_[column, -column], knots) for column in scores.T]
    ) / len(tables)
    quantiles = np.vstack([table[list(levels)].to_numpy().T for table in tables.values()])
    parts = np.array_split(quantiles, len(first) // ROWS_AT_ONCE + 1, axis=1)
    columns = pd.concat(
        [pd.DataFrame(summarise(shares @ part, intervals)) for part in parts], ignore_index=True
    )
    places = first.drop(columns=first.filter(like="cooled_").columns).reset_index(drop=True)
    return stacked({**tables, MEAN: places.assign(**columns)})


def stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["metric"]).reset_index("metric").reset_index(drop=True)


def mean_remark(correlated: pd.DataFrame) -> Note:
    count = len(correlated)
    usual = (correlated.to_numpy().sum() - count) / max(count * (count - 1), 1)
    return Note(
        f"The mean weighs {count} metrics equally. Their errors are taken to be correlated as the rungs' are, drawn "
        f"towards {USUAL_CORRELATION}: {usual:.2f} on average.",
        "mean_of_metrics",
    )


def _misses(fit: Fit) -> pd.Series:
    """Each rung's distance from the law over the later half of its rows, where the hero's end is decided."""
    member = fit.main
    points, residuals = member.model.data.points, member.model.residuals(member.draws(FEW_DRAWS))
    rows = pd.DataFrame(
        {"run": points.run, "progress": points.progress, "miss": residuals.mean(axis=0)}
    )
    late = rows[rows["progress"] >= rows.groupby("run")["progress"].transform("median")]
    misses = late.groupby("run")["miss"].mean()
    return misses - misses.mean()


def _interpolation(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Weights on a metric's quantiles that give its value at each normal score, carried straight on at the ends."""
    below = np.clip(np.searchsorted(knots, scores) - 1, 0, len(knots) - 2)
    share = (scores - knots[below]) / (knots[below + 1] - knots[below])
    weights = np.zeros((len(scores), len(knots)))
    weights[np.arange(len(scores)), below], weights[np.arange(len(scores)), below + 1] = (
        1 - share,
        share,
    )
    return weights


def merged_findings(
    findings: Mapping[str, Iterable[Finding]], failures: Mapping[str, str]
) -> tuple[Finding, ...]:
    """Every failure and doubt under its metric's name, and one line for the metrics that raise none."""
    found = [
        Finding(
            "metric",
            "problem",
            f"{name} is left out, of the mean too: {reason}",
            code="metric_failed",
        )
        for name, reason in failures.items()
    ]
    found += merged_doubts(findings)
    if sound := sum(not problems(own) for own in findings.values()):
        text = f"No check finds a problem in {sound} of {len(findings)} metrics."
        found.append(Finding("metric", "ok", text, code="metrics_sound"))
    return tuple(found)
