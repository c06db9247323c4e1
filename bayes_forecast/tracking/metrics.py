"""Track every metric of a fit, and name those that moved."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.fitting import MetricsFit, matching
from bayes_forecast.intervals import records
from bayes_forecast.multimetric import (
    correlation,
    mean_remark,
    mean_sentences,
    merged,
    merged_findings,
    require_any,
    require_metrics,
    stacked,
    with_mean,
)
from bayes_forecast.notes import Finding, listed, problem_texts
from bayes_forecast.readers import Source, read_events, read_live, read_lives
from bayes_forecast.results import Result
from bayes_forecast.runs.live import LiveLog
from bayes_forecast.tracking import Tracking, track
from bayes_forecast.tracking.result import WORST_FIRST
from bayes_forecast.tracking.standing import TOO_EARLY
from bayes_forecast.tracking.tables import frame

MOVED_COLUMNS = ("metric", "run", "direction", "reason", "step", "tokens", "size")


@dataclass(frozen=True, eq=False, repr=False)
class MetricsTracking(Result):
    """A `Tracking` for each metric in `trackings`, with their tables joined under a `metric` column.

    `table`, `final` and `final_without_offsets` end with the "mean" over the metrics. `moved` has a row for each
    reason to think that a metric moved, and `failures` says why a metric could not be tracked.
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
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...]

    def __repr__(self) -> str:
        problems = problem_texts(self.findings)
        return "\n".join([moved_sentence(self), *mean_sentences(self.final, self.fit.pattern), *problems])

    @property
    def status(self) -> str:
        """The worst among the metrics."""
        return min((one.status for one in self.trackings.values()), key=WORST_FIRST.index)

    @property
    def reliable(self) -> bool:
        """Whether every metric was tracked and can be trusted; if not, `findings` says why."""
        return not problem_texts(self.findings)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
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
            "findings": [asdict(finding) for finding in self.findings],
            "warnings": list(self.warnings),
            "assumptions": list(self.assumptions),
        }


def track_metrics(
    fit: MetricsFit,
    live: Source,
    *,
    metric: str | None = None,
    perplexity: bool = False,
    watch: str | None = None,
    events: Source | None = None,
    intervals: Iterable[float] = (),
    **options: Any,
) -> MetricsTracking:
    """Track the fit's metrics, or those that match the glob `metric`. The other arguments are `track`'s."""
    fit = matching(require_metrics(fit, "track_metrics"), metric)
    if options.get("same_metric"):
        raise InputError("Several metrics are matched by name. Rename the log's columns, or track one with --metric.")
    logs = read_lives(live, metric=fit.pattern, perplexity=perplexity)
    watched: LiveLog | None = read_live(live, metric=watch) if watch else None
    options |= {"events": None if events is None else read_events(events), "intervals": tuple(intervals)}
    trackings: dict[str, Tracking] = {}
    failures = dict(fit.failures)
    for name, one in fit.fits.items():
        try:
            if name not in logs:
                raise InputError("The live log does not have it.")
            trackings[name] = track(one, logs[name], watch=None if trackings else watched, **options)
        except InputError as problem:
            failures[name] = str(problem)
    require_any(trackings, {name: failures[name] for name in fit.fits if name in failures}, "tracked")

    def each(attribute: str) -> dict[str, Any]:
        return {name: getattr(one, attribute) for name, one in trackings.items()}

    correlated, seed = correlation({name: fit.fits[name] for name in trackings}), one.seed
    standing, declared = stacked(each("standing")), stacked(each("events"))
    alarms = pd.concat(each("alarms").values()).sort_values("tokens", kind="stable", ignore_index=True)
    unfitted = [name for name in logs if name not in fit.fits and name not in failures and name != watch]
    notes = [f"Only in the log, and so not tracked: {listed(unfitted)}."] if unfitted else []
    return MetricsTracking(
        fit=fit,
        trackings=trackings,
        failures=failures,
        table=with_mean(each("table"), correlated, seed),
        final=with_mean(each("final"), correlated, seed),
        final_without_offsets=with_mean(each("final_without_offsets"), correlated, seed),
        standing=standing,
        alarms=alarms,
        events=declared,
        moved=_moved(standing, alarms[alarms["metric"].isin(trackings)], declared),
        findings=merged_findings(each("findings"), failures),
        warnings=merged(each("warnings")),
        assumptions=(mean_remark(correlated), *notes, *merged(each("assumptions"))),
    )


def moved_sentence(tracking: MetricsTracking) -> str:
    count, moved = len(tracking.trackings), tracking.moved
    if moved.empty:
        too_early = (tracking.standing["standing"] == TOO_EARLY).all()
        return f"All {count} metrics are {TOO_EARLY}." if too_early else f"None of the {count} metrics has moved."
    ways = [f"{way}: {listed(list(rows['metric'].unique()), 12)}" for way, rows in moved.groupby("direction")]
    return f"{moved['metric'].nunique()} of {count} metrics moved ({'; '.join(ways)})."


def _moved(standing: pd.DataFrame, alarms: pd.DataFrame, events: pd.DataFrame) -> pd.DataFrame:
    """Alarms that are open or explained, declared events whose size is clearly not 0, and standings off track."""
    rows = [row | {"reason": row["kind"]} for row in records(alarms[alarms["status"].isin(["open", "explained"])])]
    rows += [
        row | {"reason": "event", "size": row["median"]}
        for row in records(events[events["status"] == "estimated"])
        if row["lower_90"] * row["upper_90"] > 0
    ]
    rows += [
        row | {"reason": row["standing"], "size": row["difference"]}
        for row in records(standing[standing["standing"].isin(["ahead", "behind"])])
    ]
    return frame([row | {"direction": "down" if (row["size"] or 0) < 0 else "up"} for row in rows], MOVED_COLUMNS)
