"""Which warnings and assumptions go with a tracked run."""

from collections.abc import Iterator

import numpy as np

from bayes_forecast.checks.plans import plan_notes
from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import Row
from bayes_forecast.notes import Finding, Note
from bayes_forecast.record import ISSUED_LEVELS
from bayes_forecast.sentences import tracking as say
from bayes_forecast.tracking.anomalies import FAILURES
from bayes_forecast.tracking.examination import EVENT_SIZES
from bayes_forecast.tracking.update import Updated


def run_notes(fit: Fit, updated: Updated, standing: Row) -> tuple[list[Note], list[Note]]:
    """A run's warnings and its assumptions."""
    warnings = list(_warnings(updated, standing))
    assumptions = list(_assumptions(updated))
    plan = updated.run.plan
    if plan.change:
        end = plan.at_checkpoints(np.array([plan.total]))
        learnt, unlearnt = plan_notes(fit.main, fit.ladder, end)
        warnings += unlearnt
        assumptions += learnt
    return warnings, assumptions


def alarm_findings(alarms: list[Row]) -> list[Finding]:
    """An update that rests on another run's log, or on an old part of this one's, is a problem."""
    findings = []
    for alarm in alarms:
        if alarm["kind"] == "implausible":
            findings.append(say.implausible_loss(alarm["run"]))
        if alarm["kind"] == "unreadable":
            findings.append(say.unread_lines(alarm["run"]))
    return findings


def _warnings(updated: Updated, standing: Row) -> Iterator[Note]:
    run = updated.run
    lasting = {episode.kind for episode in run.episodes if episode.end is None}
    if lasting.intersection(FAILURES):
        yield say.RUN_FAILED
        return
    if "spike" in lasting:
        yield say.UNSETTLED_JUMP
    if np.isclose(standing["percentile"], 100 * ISSUED_LEVELS[[0, -1]]).any():
        yield say.far_from_forecast(standing["difference"] / standing["expected_median"])
    for term in run.terms:
        if term.declared and run.is_under_way(term):
            yield say.event_under_way(run.live.events["event"].iloc[term.source])


def _assumptions(updated: Updated) -> Iterator[Note]:
    run = updated.run
    used = sum(len(run.readings.members[index]) for index in run.used)
    if used < len(run.live.evaluations):
        yield say.evaluations_left_out(used, len(run.live.evaluations))
    if run.readings.group_size > 1:
        yield say.evaluations_averaged(run.readings.group_size)
    if used:
        yield say.noise(np.median(updated.noise), run.autocorrelated)

    kinds = {term.kind for term in run.terms}
    if "shift" in kinds:
        yield say.SHIFT_LASTS
    if "drift" in kinds:
        yield say.DRIFT_GOES_ON
    for kind in sorted(kinds & {"training", "measurement"}):
        yield say.event_prior(kind, EVENT_SIZES[kind])

    change = run.plan.change
    if change:
        rate = float(run.plan.rate.at(run.plan.share(change.tokens)))
        is_named = "phases" not in change.stated
        yield say.plan_changed(change.tokens, run.plan.total, rate if is_named else None)
    if run.live.calendar:
        yield run.live.calendar.note
