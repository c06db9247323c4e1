"""Ask one question of every metric, and put the answers together."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit, MetricsFit, matching
from bayes_forecast.intervals import records
from bayes_forecast.multimetric.mean import MEAN, USUAL_CORRELATION, correlation, with_mean
from bayes_forecast.notes import Finding, Note, counted, problems
from bayes_forecast.parallel import run_all
from bayes_forecast.results import Result, merged_doubts, merged_notes
from bayes_forecast.sentences import metrics as sentences


def over_metrics[T](
    calls: Mapping[str, Callable[[], T]], doing: str, executor: Executor | None = None
) -> tuple[dict[str, T], dict[str, Note]]:
    """What each metric's call gives, and why each of the others refused. All may not refuse."""
    if not calls:
        raise InputError("No metric was given.", "no_metric")
    results, failures = run_all(calls, executor, f"{doing} {counted(len(calls), 'metric')}")
    if not results:
        metric, cause = next(iter(failures.items()))
        if len(set(failures.values())) > 1:
            raise InputError(f"Every metric failed. {metric}: {cause}", cause.code)
        raise InputError(cause, cause.code)
    return results, failures


def chosen_metrics(fit: MetricsFit, pattern: str | None, function: str) -> MetricsFit:
    """The metrics that a call of `function` is about."""
    if not isinstance(fit, MetricsFit):
        raise InputError(
            f"{function}() takes a fit of several metrics, from fit_metrics(). "
            f"For one, use {function.removesuffix('_metrics')}().",
            "not_a_fit",
        )
    return matching(fit, pattern)


@dataclass(frozen=True, eq=False, repr=False)
class MetricsResult[Part: Result](Result):
    """One result for each metric, in `parts`, and what follows from all of them."""

    fit: MetricsFit
    parts: Mapping[str, Part]
    failures: Mapping[str, str]
    notes: tuple[Note, ...] = ()  # assumptions of the whole

    def __post_init__(self) -> None:
        _require_one_hero({name: self.fit[name] for name in self.parts})

    def each(self, attribute: str) -> dict[str, Any]:
        """An attribute of the parts, by metric."""
        return {name: getattr(part, attribute) for name, part in self.parts.items()}

    def with_mean(self, table: str) -> pd.DataFrame:
        """A table of the parts under a `metric` column, followed by their mean."""
        return with_mean(self.each(table), self.correlation, self._first_fit.seed)

    @property
    def _first_fit(self) -> Fit:
        return self.fit[next(iter(self.parts))]

    @cached_property
    def correlation(self) -> pd.DataFrame:
        """Between the metrics' errors."""
        names = list(self.parts)
        return correlation(self.fit).loc[names, names]

    @cached_property
    def table(self) -> pd.DataFrame:
        """The loss by metric and checkpoint."""
        return self.with_mean("table")

    @cached_property
    def final(self) -> pd.DataFrame:
        """The loss by metric, at the end of each run."""
        return self.with_mean("final")

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """Each failure and finding under its metric's name, and one line for the sound metrics."""
        by_metric = self.each("findings")
        found = [sentences.failed_finding(name, cause) for name, cause in self.failures.items()]
        found += merged_doubts(by_metric)
        sound = [name for name, own in by_metric.items() if not problems(own)]
        if sound:
            found.append(sentences.sound_finding(len(sound), len(by_metric)))
        return tuple(found)

    @cached_property
    def warnings(self) -> tuple[Note, ...]:
        return merged_notes(self.each("warnings"))

    @cached_property
    def assumptions(self) -> tuple[Note, ...]:
        count = len(self.parts)
        pairs = self.correlation.to_numpy()[np.triu_indices(count, 1)]
        average = pairs.mean() if len(pairs) else 1.0
        is_measured = not len(pairs) or bool((pairs != USUAL_CORRELATION).any())
        mean = sentences.mean_note(count, average, USUAL_CORRELATION, is_measured)
        return (mean, *self.notes, *merged_notes(self.each("assumptions")))

    def _headline(self) -> list[str]:
        return mean_sentences(self.final, self.fit.pattern)

    def _answer(self) -> dict[str, object]:
        return {
            "metrics": list(self.parts),
            "failures": dict(self.failures),
            "model": self._first_fit.model,
            "seed": self._first_fit.seed,
            "final": records(self.final),
            "checkpoints": records(self.table),
        }


def mean_sentences(final: pd.DataFrame, pattern: str) -> list[str]:
    return sentences.mean_sentences(records(final[final["metric"] == MEAN]), pattern)


def _require_one_hero(fits: Mapping[str, Fit]) -> None:
    """A plan with gaps is completed from each metric's own rungs, which may give other heroes."""
    scales = {}
    for name, fit in fits.items():
        if fit.issued:
            plans = fit.issued.hero.plans
            length = plans["total_tokens"].fillna(plans["total_flops"])
            scales[name] = pd.concat([plans["params"], length], axis=1)
    names = list(scales)
    for name in names[1:]:
        first = scales[names[0]]
        same_runs = scales[name].index.equals(first.index)
        if not (same_runs and np.allclose(scales[name], first, rtol=1e-6, equal_nan=True)):
            raise InputError(
                f"The forecasts of {names[0]} and {name} are for heroes of different size or "
                "length, so they have no mean. Give one plan with its params and total_tokens.",
                "unlike_checkpoints",
            )
