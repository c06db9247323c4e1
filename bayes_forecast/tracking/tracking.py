"""Track a live run against a saved forecast."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.checks.findings import sampler_findings
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import interval_levels
from bayes_forecast.model.features import Points
from bayes_forecast.model.training_data import EARLIEST
from bayes_forecast.notes import Finding
from bayes_forecast.readers import Source, read_events
from bayes_forecast.runs.live import LiveLog
from bayes_forecast.threads import single_threaded
from bayes_forecast.tracking import incidents, remarks, tables
from bayes_forecast.tracking.course import Course, course_of
from bayes_forecast.tracking.examination import Screened, examine, screen
from bayes_forecast.tracking.inputs import LiveRun, LiveSource, live_runs, open_log
from bayes_forecast.tracking.refit import refit as refit_member
from bayes_forecast.tracking.result import Tracking
from bayes_forecast.tracking.standing import COLUMNS, first_judged, standing_of
from bayes_forecast.tracking.update import Observations, Updated, update, weigh

READINGS_IN_ALL, FEWEST_READINGS, MOST_READINGS = 600, 8, 200  # the work grows with their cube
LATEST_START = 0.1  # a ladder that was logged late, or only at the end, does not hold the update back for longer


def track(
    fit: Fit,
    live: LiveSource,
    *,
    metric: str | None = None,
    same_metric: bool = False,
    perplexity: bool = False,
    watch: str | LiveLog | None = None,
    events: Source | None = None,
    since: float | str | None = None,
    refit: bool = False,
    intervals: Iterable[float] = (),
    batch_tokens: float | str | None = None,
    replan_from: float | str | None = None,
    total_tokens: float | str | None = None,
    schedule: str | None = None,
    final_lr_fraction: float | None = None,
    decay_fraction: float | None = None,
) -> Tracking:
    """Judge a live log against the forecast that `fit` carries, and update that forecast.

    `live` is a path, a DataFrame or the result of `read_live`. `metric` picks its column, and `same_metric`
    confirms that one of another name is the fit's. `watch` names a second metric to screen for spikes and NaN.
    `events` has `step`, `event` and `kind`. Alarms that began before the step `since` are not open. From the
    step `replan_from` on, the keywords after it replace the saved plan's. `refit` samples again.
    """
    if not isinstance(fit, Fit):
        raise InputError("track() takes the fit of one metric: forecast(...).fit, or the result of load().")
    if not (issued := fit.issued):
        raise InputError("This fit holds no forecast to track. Use forecast(fit, ...).fit, or the fit.nc it saves.")
    intervals = tuple(intervals)
    interval_levels(intervals)
    log, watched = open_log(fit, live, metric, same_metric, perplexity, watch)
    changes: Mapping[str, Any] = {
        "total_tokens": total_tokens,
        "schedule": schedule,
        "final_lr_fraction": final_lr_fraction,
        "decay_fraction": decay_fraction,
    }
    declared = None if events is None else read_events(events)
    runs = live_runs(fit, issued, log, watched, declared, since, batch_tokens, replan_from, changes)
    with single_threaded():
        rng = np.random.default_rng(fit.seed)
        updates, findings = _updated(fit, runs, refit, rng)
        standing = tables.frame([standing_of(fit, issued, updated) for updated in updates], COLUMNS)
    alarms = []
    for run, updated in zip(runs, updates, strict=True):
        alarms += incidents.run_alarms(updated, log.metric, run.since)
        if watched and run.watched is not None:
            alarms += incidents.watched_alarms(run.watched, run.events, watched.metric, run.since)
    alarm_table = tables.frame(sorted(alarms, key=lambda alarm: alarm["tokens"]), incidents.ALARM_COLUMNS)
    table, draws = tables.checkpoints(runs, updates, intervals, rng)
    final, final_without_offsets, history = tables.finals(runs, updates, intervals, rng)
    return Tracking(
        fit=fit,
        table=table,
        draws=draws.assign_attrs(metric=fit.metric),
        final=final,
        final_without_offsets=final_without_offsets,
        standing=standing,
        history=history,
        outlook=tables.outlook(runs, updates, rng),
        alarms=alarm_table,
        events=tables.frame([row for one in updates for row in incidents.run_events(one)], incidents.EVENT_COLUMNS),
        evaluations=pd.concat([run.evaluations for run in runs], ignore_index=True),
        findings=tuple(findings),
        warnings=tuple(remarks.warnings(fit, updates)),
        assumptions=tuple(remarks.assumptions(fit, log, watched, runs, updates)),
    )


def observe(fit: Fit, runs: list[LiveRun]) -> tuple[list[Course], list[Points], Observations]:
    """Each variant's course and its points, and the runs examined against them."""
    most = int(np.clip(READINGS_IN_ALL // len(runs), FEWEST_READINGS, MOST_READINGS))
    screened = [screen(run.route, run.evaluations, run.events, _first_used(fit, run), most) for run in runs]
    knots = [_knots(run, one, most) for run, one in zip(runs, screened, strict=True)]
    columns = np.split(np.arange(sum(map(len, knots))), np.cumsum([len(tokens) for tokens in knots])[:-1])
    points = [
        Points.join([run.route.points(member.model.data.scaling, at) for run, at in zip(runs, knots, strict=True)])
        for member in fit.members
    ]
    courses = [course_of(member, weight, at) for (member, weight), at in zip(fit.weighted, points, strict=True)]
    seen = Observations([examine(one, courses, *places) for one, *places in zip(screened, knots, columns, strict=True)])
    return courses, points, seen


def _updated(
    fit: Fit, runs: list[LiveRun], refit: bool, rng: np.random.Generator
) -> tuple[list[Updated], list[Finding]]:
    courses, points, seen = observe(fit, runs)
    weights, effective = weigh(courses, seen)
    quick = update(courses, weights, seen, rng)
    if refit and len(seen.rows):
        sampled = []
        for index in np.flatnonzero(weights.sum(axis=1) > 1e-6):
            courses[index], member = refit_member(
                fit.members[index], courses[index], weights[index], points[index], seen, fit.seed
            )
            sampled.append(member)
        # The new draws have seen the whole log, so they cannot say what was known earlier.
        pairs = zip(update(courses, weights, seen, rng), quick, strict=True)
        updates = [replace(new, history=np.hstack([old.history[:, :-1], new.history[:, -1:]])) for new, old in pairs]
        return updates, [remarks.REFITTED, *sampler_findings(replace(fit, members=tuple(sampled)))]
    return quick, [remarks.update_finding(effective, len(seen.rows)), *sampler_findings(fit)]


def _first_used(fit: Fit, run: LiveRun) -> float:
    total = run.route.plan["total_tokens"]
    warmup = np.nan_to_num(run.route.plan["warmup_tokens"])
    return max(min(first_judged(fit, run.route), LATEST_START * total), EARLIEST * total, warmup)


def _knots(run: LiveRun, screened: Screened, most: int) -> np.ndarray:
    """Every reading, the way to the end, and the checkpoints or enough of them to interpolate the rest."""
    wanted = np.unique(run.checkpoints["tokens"])
    if len(wanted) > most:
        evenly = np.linspace(wanted[0] ** 0.5, wanted[-1] ** 0.5, most)[1:-1] ** 2
        wanted = np.r_[np.geomspace(wanted[0], evenly[0], 6)[:-1], evenly, wanted[-1]]
    return np.unique(np.r_[screened.readings.tokens, wanted, run.way_ahead(min(most, tables.OUTLOOK_PLACES))])
