"""Track every metric of a fit, and name those that moved."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import MetricsFit, matching
from bayes_forecast.intervals import as_intervals, records
from bayes_forecast.multimetric import (
    correlation,
    mean_remark,
    mean_sentences,
    merged_findings,
    require_any,
    require_metrics,
    stacked,
    with_mean,
)
from bayes_forecast.notes import Finding, Note, listed, problems
from bayes_forecast.readers import Source, read_events, read_live, read_lives
from bayes_forecast.results import Result, merged_notes, warns
from bayes_forecast.sentences.tracking import MOST_SAID, alarm_sentence
from bayes_forecast.tracking.standing import TOO_EARLY, WORST_FIRST
from bayes_forecast.tracking.tables import frame
from bayes_forecast.tracking.tracking import Tracking, track

MOVED_COLUMNS = ("metric", "run", "direction", "reason", "step", "tokens", "size")


@dataclass(frozen=True, eq=False, repr=False)
class MetricsTracking(Result):
    """Several metrics of a running hero against their forecasts.

    Attributes
    ----------
    trackings : mapping of str to Tracking
    table, final, final_without_offsets : pandas.DataFrame
        Theirs, one after another under a `metric` column, followed by the "mean" over the metrics.
    standing, alarms, events : pandas.DataFrame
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

    _presenter = "metrics_tracking"
    fit: MetricsFit
    trackings: Mapping[str, Tracking]
    failures: Mapping[str, str]
    table: pd.DataFrame
    final: pd.DataFrame
    final_without_offsets: pd.DataFrame
    standing: pd.DataFrame
    alarms: pd.DataFrame
    events: pd.DataFrame
    moved: pd.DataFrame
    findings: tuple[Finding, ...]
    warnings: tuple[Note, ...]
    assumptions: tuple[Note, ...]

    @property
    def status(self) -> str:
        """The worst among the metrics."""
        return min((one.status for one in self.trackings.values()), key=WORST_FIRST.index)

    @property
    def reliable(self) -> bool:
        """Whether every metric was tracked and can be trusted; if not, `findings` says why."""
        return not problems(self.findings)

    def _headline(self) -> list[str]:
        raised = map(
            alarm_sentence, records(self.alarms[self.alarms["status"] == "open"].tail(MOST_SAID))
        )
        return [moved_sentence(self), *raised, *mean_sentences(self.final, self.fit.pattern)]

    def _answer(self) -> dict[str, object]:
        first = next(iter(self.trackings.values())).fit
        tables = ("moved", "standing", "final", "final_without_offsets", "alarms", "events")
        return {
            "metrics": list(self.trackings),
            "failures": dict(self.failures),
            "model": first.model,
            "seed": first.seed,
            "status": self.status,
            "reliable": self.reliable,
            **{name: records(getattr(self, name)) for name in tables},
            "checkpoints": records(self.table),
        }


@warns
def track_metrics(
    fit: MetricsFit,
    live: Source | Sequence[Source],
    *,
    metric: str | None = None,
    perplexity: bool = False,
    watch: str | None = None,
    events: Source | None = None,
    intervals: Iterable[float] | float = (),
    **options: Any,
) -> MetricsTracking:
    """Track several metrics of a live log, and name those that moved.

    Parameters
    ----------
    fit : MetricsFit
        With forecasts as issued. The log's columns are matched to its metrics by name.
    metric : str, optional
        A pattern such as "loss_*"; by default all of the fit's.
    live, perplexity, watch, events, intervals, **options
        As for `track`.

    Returns
    -------
    MetricsTracking

    Examples
    --------
    >>> fit = bf.forecast_metrics(bf.fit_metrics("domains.csv"), "plan.csv").fit
    >>> moved = bf.track_metrics(fit, "domains_live.csv", events="events.csv").moved
    """
    fit = matching(require_metrics(fit, "track_metrics"), metric)
    if options.pop("same_metric", False):
        text = f"Several metrics are matched by name. Rename the log's columns, or track one with {option('metric')}."
        raise InputError(text, "conflicting_options")
    # Ladders that were given by name need not follow the fit's pattern.
    is_pattern = any(fnmatchcase(name.casefold(), fit.pattern.casefold()) for name in fit.fits)
    logs = read_lives(live, metric=fit.pattern, perplexity=perplexity) if is_pattern else {}
    watched = read_live(live, metric=watch) if watch else None
    options |= {
        "events": None if events is None else read_events(events),
        "intervals": as_intervals(intervals),
    }
    trackings: dict[str, Tracking] = {}
    failures = dict(fit.failures)
    for name, one in fit.fits.items():
        try:
            log = logs.get(name) or read_live(live, metric=name, perplexity=perplexity)
            trackings[name] = track(
                one, log, same_metric=True, watch=None if trackings else watched, **options
            )
        except InputError as problem:
            failures[name] = Note(str(problem), problem.code)
    require_any(
        trackings, {name: failures[name] for name in fit.fits if name in failures}, "tracked"
    )

    def each(attribute: str) -> dict:
        return {name: getattr(one, attribute) for name, one in trackings.items()}

    correlated = correlation({name: fit.fits[name] for name in trackings})
    standing, declared = stacked(each("standing")), stacked(each("events"))
    alarms = pd.concat(each("alarms").values()).sort_values(
        "tokens", kind="stable", ignore_index=True
    )
    unfitted = [
        name for name in logs if name not in fit.fits and name not in failures and name != watch
    ]
    notes = (
        [Note(f"Only in the log, and so not tracked: {listed(unfitted)}.", "not_tracked")]
        if unfitted
        else []
    )
    means = {
        name: with_mean(each(name), correlated, one.seed)
        for name in ("table", "final", "final_without_offsets")
    }
    return MetricsTracking(
        fit=fit,
        trackings=trackings,
        failures=failures,
        **means,
        standing=standing,
        alarms=alarms,
        events=declared,
        moved=_moved(
            standing,
            alarms[alarms["metric"].isin(trackings) & (alarms["kind"] != "stale")],
            declared,
        ),
        findings=merged_findings(each("findings"), failures),
        warnings=merged_notes(each("warnings")),
        assumptions=(mean_remark(correlated), *notes, *merged_notes(each("assumptions"))),
    )


def moved_sentence(tracking: MetricsTracking) -> str:
    count, moved = len(tracking.trackings), tracking.moved
    if moved.empty and tracking.status in ("alarm", "failed", "stale"):
        return (
            "An alarm is open."
            if tracking.status == "alarm"
            else f"The run is marked {tracking.status}."
        )
    if moved.empty:
        too_early = (tracking.standing["standing"] == TOO_EARLY).all()
        return (
            f"All {count} metrics are {TOO_EARLY}."
            if too_early
            else f"None of the {count} metrics has moved."
        )
    ways = [
        f"{way}: {listed(list(rows['metric'].unique()), 12)}"
        for way, rows in moved.groupby("direction")
    ]
    return f"{moved['metric'].nunique()} of {count} metrics moved ({'; '.join(ways)})."


def _moved(standing: pd.DataFrame, alarms: pd.DataFrame, events: pd.DataFrame) -> pd.DataFrame:
    """Alarms that are open or explained, declared events whose size is clearly not 0, and standings off track."""
    rows = [
        row | {"reason": row["kind"]}
        for row in records(alarms[alarms["status"].isin(["open", "explained"])])
    ]
    rows += [
        row | {"reason": "event", "size": row["median"]}
        for row in records(events[events["status"] == "estimated"])
        if row["lower_90"] * row["upper_90"] > 0
    ]
    rows += [
        row | {"reason": row["standing"], "size": row["difference"]}
        for row in records(standing[standing["standing"].isin(["ahead", "behind"])])
    ]
    return frame(
        [row | {"direction": "down" if (row["size"] or 0) < 0 else "up"} for row in rows],
        MOVED_COLUMNS,
    )
