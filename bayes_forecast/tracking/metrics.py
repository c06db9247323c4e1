"""Track every metric of a fit, and name those that moved."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from inspect import signature
from typing import Any, Self

import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import MetricsFit, matches
from bayes_forecast.intervals import records
from bayes_forecast.multimetric.mapping import MetricsResult, chosen_metrics, over_metrics
from bayes_forecast.multimetric.mean import stacked
from bayes_forecast.notes import problems
from bayes_forecast.readers import Columns, Source, Where, read_live, read_lives
from bayes_forecast.results import warns
from bayes_forecast.runs.runset import LiveLog, RunSet
from bayes_forecast.sentences import metrics as sentences
from bayes_forecast.sentences.tracking import status_line
from bayes_forecast.tracking.alignment import Options
from bayes_forecast.tracking.delivery import Delivery, deliver
from bayes_forecast.tracking.logs import Logs, Watches, with_context
from bayes_forecast.tracking.result import Tracking, gravest_first
from bayes_forecast.tracking.silence import Clock
from bayes_forecast.tracking.standing import SILENCES, TOO_EARLY, WORST_FIRST
from bayes_forecast.tracking.tables import frame
from bayes_forecast.tracking.tracking import judge, settings_of

DELIVERY = tuple(signature(Delivery.of).parameters)
MOVED_COLUMNS = ("metric", "run", "direction", "reason", "step", "tokens", "size")


class MetricsTracking(MetricsResult[Tracking]):
    """Several metrics of a running hero against their forecasts.

    Attributes
    ----------
    trackings : mapping of str to Tracking
    table, final, final_without_offsets : pandas.DataFrame
        Theirs, one after another under a `metric` column, followed by the "mean" of the metrics.
    standing, alarms, events, options : pandas.DataFrame
        Theirs, under a `metric` column.
    moved : pandas.DataFrame
        A row for each reason to think that a metric moved.
    failures : mapping of str to str
        Why a metric could not be tracked.

    Examples
    --------
    >>> fit = bf.forecast_metrics(bf.fit_metrics("domains.csv"), "plan.csv").fit
    >>> list(bf.track_metrics(fit, "domains_live.csv").trackings)
    ['loss_web', 'loss_code']
    """

    _presenter = "metrics"

    @property
    def trackings(self) -> Mapping[str, Tracking]:
        return self.parts

    @property
    def status(self) -> str:
        """The worst among the metrics."""
        return min(self.each("status").values(), key=WORST_FIRST.index)

    @property
    def reliable(self) -> bool:
        """Whether every metric was tracked and can be trusted; if not, `findings` says why."""
        return not problems(self.findings)

    @cached_property
    def final_without_offsets(self) -> pd.DataFrame:
        return self.with_mean("final_without_offsets")

    @cached_property
    def standing(self) -> pd.DataFrame:
        return stacked(self.each("standing"))

    @cached_property
    def events(self) -> pd.DataFrame:
        return stacked(self.each("events"))

    @cached_property
    def options(self) -> pd.DataFrame:
        return stacked(self.each("options"))

    @cached_property
    def alarms(self) -> pd.DataFrame:
        alarms = pd.concat(self.each("alarms").values())  # each names its metric already
        return alarms.sort_values("tokens", kind="stable", ignore_index=True)

    @cached_property
    def moved(self) -> pd.DataFrame:
        """Alarms that stand, declared events whose size is clearly not 0, and runs off track."""
        rows = []
        for alarm in records(self.alarms):
            is_of_a_metric = alarm["metric"] in self.parts and alarm["kind"] not in SILENCES
            if is_of_a_metric and alarm["status"] in ("open", "explained"):
                rows.append(alarm | {"reason": alarm["kind"]})
        for event in records(self.events):
            if event["status"] == "estimated" and event["lower_90"] * event["upper_90"] > 0:
                rows.append(event | {"reason": "event", "size": event["median"]})
        for run in records(self.standing):
            if run["standing"] in ("ahead", "behind"):
                rows.append(run | {"reason": run["standing"], "size": run["difference"]})
        for row in rows:
            row["direction"] = "down" if (row["size"] or 0) < 0 else "up"
        return frame(rows, MOVED_COLUMNS)

    def _headline(self) -> list[str]:
        status = status_line(self.status, gravest_first(records(self.alarms)), self.reliable)
        return [status, moved_sentence(self), *super()._headline()]

    def _trackings(self) -> Mapping[str, Tracking]:
        return self.parts

    def _with_trackings(self, trackings: Mapping[str, Tracking]) -> Self:
        return type(self)(self.fit, trackings, self.failures, self.notes)

    def _answer(self) -> dict[str, object]:
        answer = super()._answer() | {"status": self.status, "reliable": self.reliable}
        for name in ("moved", "standing", "final_without_offsets", "alarms", "events", "options"):
            answer[name] = records(getattr(self, name))
        return answer


def moved_sentence(tracking: MetricsTracking) -> str:
    count = len(tracking.parts)
    if tracking.moved.empty:
        is_too_early = bool((tracking.standing["standing"] == TOO_EARLY).all())
        return sentences.unmoved_sentence(count, tracking.status, is_too_early)
    by_direction = tracking.moved.groupby("direction")["metric"].unique()
    return sentences.moved_sentence(count, by_direction.to_dict())


@warns
def track_metrics(
    fit: MetricsFit,
    live: Source | Sequence[Source],
    *,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    watch: Watches = None,
    events: Source | None = None,
    hero: Source | RunSet | None = None,
    **options: Any,
) -> MetricsTracking:
    """Track several metrics of a live log, and name those that moved.

    Parameters
    ----------
    fit : MetricsFit
        With forecasts as issued. The log's columns are matched to its metrics by name.
    metric : str, optional
        A pattern such as "loss_*"; by default all of the fit's.
    live, perplexity, columns, where, watch, events, hero, **options
        As for `track`.

    Returns
    -------
    MetricsTracking

    Examples
    --------
    >>> fit = bf.forecast_metrics(bf.fit_metrics("domains.csv"), "plan.csv").fit
    >>> moved = bf.track_metrics(fit, "domains_live.csv", events="events.csv").moved
    """
    fit = chosen_metrics(fit, metric, "track_metrics")
    if options.pop("same_metric", False):
        raise InputError(
            "Several metrics are matched by name. "
            f"Rename the log's columns, or track one with {option('metric')}.",
            "conflicting_options",
        )
    delivery = Delivery.of(**{name: options.pop(name) for name in DELIVERY if name in options})
    settings = settings_of(**options)

    def read(until: float | None) -> Logs:
        reading: dict[str, Any] = {"perplexity": perplexity, "until": until}
        reading |= {"columns": columns, "where": where}
        # One pass reads all that match. Ladders that were given by name need not match.
        follows_pattern = any(matches(name, fit.pattern) for name in fit.fits)
        matched = read_lives(live, metric=fit.pattern, **reading) if follows_pattern else {}

        def log_of(name: str) -> LiveLog:
            return matched.get(name) or read_live(live, metric=name, **reading)

        found, unread = over_metrics({name: partial(log_of, name) for name in fit.fits}, "Reading")
        logs = with_context(found, live, watch, events, hero, reading)
        watched = [log.metric for log in logs.watched]
        unfitted = [name for name in matched if name not in (*fit.fits, *fit.failures, *watched)]
        return replace(logs, unread=unread, unfitted=unfitted)

    return deliver(read, partial(_judge_each, fit, settings), delivery)


def _judge_each(fit: MetricsFit, settings: Options, logs: Logs, clock: Clock) -> MetricsTracking:
    calls: dict[str, partial[Tracking]] = {}
    for name, log in logs.tracked.items():
        # The watched series go with one metric, so that their alarms are raised once.
        own = replace(logs, tracked={name: log}, watched=() if calls else logs.watched)
        calls[name] = partial(judge, fit[name], own, clock, settings)
    trackings, refused = over_metrics(calls, "Tracking")
    notes = (sentences.not_tracked_note(logs.unfitted),) if logs.unfitted else ()
    return MetricsTracking(fit, trackings, {**fit.failures, **logs.unread, **refused}, notes)
