"""Forecast every metric of a fit, and their mean."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from os import cpu_count
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.checks.findings import sampler_ok
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import DEFAULT_SEED, Fit, Job, MetricsFit, as_ladder, check_sampling, fit_all, matching
from bayes_forecast.forecasting import Forecast, HeroSource, forecast
from bayes_forecast.intervals import final_sentence, interval_levels, records, summarise
from bayes_forecast.model.error_models import gaussian_draws
from bayes_forecast.model.variants import Floor, ModelSource, Priors, load_model
from bayes_forecast.notes import Finding, listed
from bayes_forecast.readers import NOT_YET, Source, read_plan, read_runs
from bayes_forecast.results import Result, quietly
from bayes_forecast.runs.runset import Ladder, RunSet

MOST_THREADS = 4  # each holds a forecast's covariances
MEAN = "mean"
# Metrics share a recipe, a law and its priors, so until rungs say otherwise their errors mostly agree.
USUAL_CORRELATION = 0.7
USUAL_WEIGHT = 8  # in rungs: a correlation from fewer than these is mostly chance
DRAWS, FEW_DRAWS, ROWS_AT_ONCE = 4000, 200, 1000


@dataclass(frozen=True, eq=False, repr=False)
class MetricsForecast(Result):
    """A `Forecast` for each metric in `forecasts`.

    `table` and `final` are theirs one after another under a `metric` column, followed by the "mean" over the
    metrics. `correlation` is what that mean allows for. `fit` carries the forecasts as issued.
    """

    _presenter = "metrics_forecast"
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
        results = pool.map(lambda one: quietly(forecast, one, hero, intervals=intervals, **plan), fit.fits.values())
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


def fit_metrics(
    ladder: Source | Mapping[str, Ladder],
    metric: str = "loss_*",
    *,
    model: ModelSource = "default",
    priors: Priors | None = None,
    floor: Floor | None = None,
    exclude: Iterable[str] = (),
    perplexity: bool = False,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
    executor: Executor | None = None,
) -> MetricsFit:
    """Fit each metric that matches the glob `metric`, as `fit` would fit it alone, with one compilation.

    `ladder` is a path, a DataFrame, or ladders by metric. The fits run on `executor` if one is given, and else
    on this machine's cores. A metric that cannot be fitted goes into `failures`, and the others are kept.
    """
    check_sampling(seed, draws)
    variant = load_model(model).with_priors(priors, floor=floor)
    ladders = ladder if isinstance(ladder, Mapping) else read_runs(ladder, metric=metric, perplexity=perplexity)
    if MEAN in ladders:
        raise InputError(f"A metric is named {MEAN!r}, as the mean over all is. Give a pattern that leaves it out.")
    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    jobs, failures = {}, {}
    for name, one in ladders.items():
        try:
            jobs[name] = Job(variant, as_ladder(_fittable(one), exclude=excluded), seed, draws)
        except InputError as problem:
            failures[name] = str(problem)
    fits, failed = fit_all(jobs, executor)
    return MetricsFit(metric, require_any(fits, failures | failed, "fitted"), failures | failed)


def require_any[Result](results: dict[str, Result], failures: Mapping[str, str], verb: str) -> dict[str, Result]:
    if not results:
        causes = [f"{name}: {reason}" for name, reason in failures.items()]
        raise InputError(f"No metric could be {verb}. {causes[0] if causes else 'None was given.'}")
    return results


def _fittable(ladder: Ladder) -> Ladder:
    if ladder.notes and ladder.notes[-1].startswith(NOT_YET):
        raise InputError(ladder.notes[-1].removeprefix(NOT_YET).strip())
    return ladder


def correlation(fits: Mapping[str, Fit]) -> pd.DataFrame:
    """Between the metrics' errors: how their laws miss the same rungs, shrunk towards the usual."""
    misses = pd.DataFrame({name: _misses(fit) for name, fit in fits.items()}).fillna(0.0).to_numpy()
    unit = misses / np.maximum(np.linalg.norm(misses, axis=0), 1e-12)
    share = len(misses) / (len(misses) + USUAL_WEIGHT)
    shrunk = share * unit.T @ unit + (1 - share) * USUAL_CORRELATION
    np.fill_diagonal(shrunk, 1.0)
    return pd.DataFrame(shrunk, index=list(fits), columns=list(fits))


def with_mean(tables: Mapping[str, pd.DataFrame], correlated: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The tables one after another under a `metric` column, and then their mean, joined by a Gaussian copula."""
    first = next(iter(tables.values()))
    if any(len(table) != len(first) for table in tables.values()):
        raise InputError("The metrics have different checkpoints, so they have no mean. Give them the same ones.")
    intervals = [float(name.removeprefix("lower_")) for name in first if name.startswith("lower_")]
    levels = dict(sorted(interval_levels(intervals).items(), key=lambda item: item[1]))
    scores = gaussian_draws(
        correlated.loc[list(tables), list(tables)].to_numpy(), DRAWS // 2, np.random.default_rng(seed)
    )
    knots = np.array([NormalDist().inv_cdf(level) for level in levels.values()])
    shares = np.hstack([_interpolation(np.r_[column, -column], knots) for column in scores.T]) / len(tables)
    quantiles = np.vstack([table[list(levels)].to_numpy().T for table in tables.values()])
    parts = np.array_split(quantiles, len(first) // ROWS_AT_ONCE + 1, axis=1)
    columns = pd.concat([pd.DataFrame(summarise(shares @ part, intervals)) for part in parts], ignore_index=True)
    return stacked({**tables, MEAN: first.reset_index(drop=True).assign(**columns)})


def stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["metric"]).reset_index("metric").reset_index(drop=True)


def mean_remark(correlated: pd.DataFrame) -> str:
    count = len(correlated)
    usual = (correlated.to_numpy().sum() - count) / max(count * (count - 1), 1)
    return (
        f"The mean weighs {count} metrics equally. Their errors are taken to be correlated as the rungs' are, drawn "
        f"towards {USUAL_CORRELATION}: {usual:.2f} on average."
    )


def _misses(fit: Fit) -> pd.Series:
    """Each rung's distance from the law over the later half of its rows, where the hero's end is decided."""
    member = fit.members[0]
    points, residuals = member.model.data.points, member.model.residuals(member.draws(FEW_DRAWS))
    rows = pd.DataFrame({"run": points.run, "progress": points.progress, "miss": residuals.mean(axis=0)})
    late = rows[rows["progress"] >= rows.groupby("run")["progress"].transform("median")]
    misses = late.groupby("run")["miss"].mean()
    return misses - misses.mean()


def _interpolation(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Weights on a metric's quantiles that give its value at each normal score, carried straight on at the ends."""
    below = np.clip(np.searchsorted(knots, scores) - 1, 0, len(knots) - 2)
    share = (scores - knots[below]) / (knots[below + 1] - knots[below])
    weights = np.zeros((len(scores), len(knots)))
    weights[np.arange(len(scores)), below], weights[np.arange(len(scores)), below + 1] = 1 - share, share
    return weights


def merged(texts: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
    """Each text once, led by the metrics that it is about unless it is about all."""
    about: dict[str, list[str]] = {}
    for metric, own in texts.items():
        for text in dict.fromkeys(own):
            about.setdefault(text, []).append(metric)
    return tuple(_about(names, text, len(texts)) for text, names in about.items())


def merged_findings(findings: Mapping[str, Iterable[Finding]], failures: Mapping[str, str]) -> tuple[Finding, ...]:
    """Every failure and doubt under its metric's name, and one line for the metrics that raise none."""
    found = [
        Finding("metric", "problem", f"{name} is left out, of the mean too: {reason}")
        for name, reason in failures.items()
    ]
    doubts: dict[Finding, list[str]] = {}
    for metric, own in findings.items():
        for finding in own:
            if finding.level != "ok":
                doubts.setdefault(finding, []).append(metric)
    found += [replace(finding, text=_about(names, finding.text, len(findings))) for finding, names in doubts.items()]
    troubled = {name for finding, names in doubts.items() if finding.level == "problem" for name in names}
    if sound := len(findings) - len(troubled):
        found.append(Finding("metric", "ok", f"No check finds a problem in {sound} of {len(findings)} metrics."))
    return tuple(found)


def _about(names: list[str], text: str, count: int) -> str:
    return text if len(names) == count else f"{listed(names)}: {text}"
