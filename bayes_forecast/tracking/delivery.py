"""Take each result to where the team looks, once or for as long as the run lasts."""

import ctypes
import gc
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.intervals import Row, records
from bayes_forecast.notes import Note
from bayes_forecast.runs.calendar import DAY, moment_of
from bayes_forecast.runs.columns import as_number
from bayes_forecast.sentences import tracking as say
from bayes_forecast.tracking import alerts
from bayes_forecast.tracking.dashboards import Dashboard
from bayes_forecast.tracking.journal import Journal
from bayes_forecast.tracking.logs import Logs
from bayes_forecast.tracking.result import Tracking, of_run, published
from bayes_forecast.tracking.silence import SHORTEST_WAIT, Clock

POLL_SECONDS = 60.0  # a judgement: soon enough for an alert, and no load on a tracker's server
HOUR = 3600
RETRIED = ("alert_not_sent", "not_published")  # the codes of what a later poll tries again
LOGGER = logging.getLogger("bayes_forecast")


class Tracked(Protocol):
    """The result for one metric or for several."""

    @property
    def status(self) -> str: ...
    def _headline(self) -> list[str]: ...
    def _trackings(self) -> Mapping[str, Tracking]: ...
    def _with_trackings(self, trackings: Mapping[str, Tracking]) -> Self: ...
    def _save(self, folder: Path, *, overwrite: bool) -> object: ...


@dataclass(frozen=True)
class Output:
    """The folder of the journal, and what writes a result's other files there."""

    folder: Path
    save: Callable[[Any], object]

    @classmethod
    def of(cls, out: "str | PathLike[str] | Output", overwrite: bool) -> "Output":
        if isinstance(out, Output):
            return out
        folder = Path(out).expanduser()
        return cls(folder, lambda result: result._save(folder, overwrite=overwrite))


@dataclass(frozen=True, repr=False)
class Delivery:
    """When to look at a log, and where to say what it shows: `track`'s keywords, checked."""

    out: Output | None = None
    webhook: str | None = None
    dashboards: Sequence[Dashboard] = ()
    follow: bool | Callable[[Any], object] = False
    poll_seconds: float = POLL_SECONDS
    as_of: float | None = None
    stale_after: float | None = None

    @classmethod
    def of(
        cls,
        *,
        out: str | PathLike[str] | Output | None = None,
        overwrite: bool = False,
        notify: str | None = None,
        publish: str | Iterable[str] = (),
        follow: bool | Callable[[Any], object] = False,
        poll_seconds: float | str | None = None,
        as_of: date | str | None = None,
        stale_after_hours: float | str | None = None,
    ) -> Self:
        if notify and out is None and not follow:
            raise InputError(
                f"An alert is a change from the last call, which the journal records. Give "
                f"{option('out')} too.",
                "conflicting_options",
            )
        if follow and as_of is not None:
            text = f"Give {option('follow', True)} or {option('as_of')}, not both."
            raise InputError(text, "conflicting_options")
        if poll_seconds is not None and not follow:
            text = f"{option('poll_seconds')} needs {option('follow', True)}."
            raise InputError(text, "conflicting_options")
        hours = _positive("stale_after_hours", stale_after_hours)
        places = [publish] if isinstance(publish, str) else publish
        return cls(
            out=None if out is None else Output.of(out, overwrite),
            webhook=alerts.webhook(notify),
            dashboards=[Dashboard.of(place) for place in dict.fromkeys(places)],
            follow=follow,
            poll_seconds=_positive("poll_seconds", poll_seconds) or POLL_SECONDS,
            as_of=None if as_of is None else _end_of(as_of),
            stale_after=hours and hours * HOUR,
        )

    def clock(self, journal: Journal | None) -> Clock:
        now = time.time() if self.as_of is None else self.as_of
        sightings = journal.sightings if journal else None
        return Clock(now, self.as_of is not None, self.stale_after, sightings)


def deliver[R: Tracked](
    read: Callable[[float | None], Logs],
    judge: Callable[[Logs, Clock], R],
    delivery: Delivery,
) -> R:
    """Read the logs as of a time, judge them, and pass the result on; with `follow`, to the end."""
    with ExitStack() as stack:
        journal = Journal(delivery.out.folder) if delivery.out else None
        if delivery.follow and not journal:
            journal = Journal(Path(stack.enter_context(TemporaryDirectory())))
        if journal and delivery.follow:
            return Follower(read, judge, delivery, journal).to_the_end()
        _refuse_going_back(journal, delivery.as_of)
        clock = delivery.clock(journal)
        result = _passed_on(judge(read(delivery.as_of), clock), clock, delivery, journal)
        if delivery.out:
            delivery.out.save(result)
        return result


def recorded[R: Tracked](result: R, clock: Clock, journal: Journal, webhook: str | None) -> R:
    """Enter the result in the journal, send the alerts that are due, and give it that history."""
    with journal.held():
        if webhook:
            alerts.subscribe(journal)
        journal.append(entry_of(result, clock, journal))
        warnings = alerts.send_pending(journal, webhook) if webhook else []
    if journal.damaged:
        warnings.append(say.damaged_journal(journal.damaged))
    trackings = {
        name: replace(tracking, _journaled=_history(tracking, journal))
        for name, tracking in result._trackings().items()
    }
    return _warned(result._with_trackings(trackings), warnings)


def _passed_on[R: Tracked](
    result: R, clock: Clock, delivery: Delivery, journal: Journal | None
) -> R:
    """The alerts go first, since nothing else is as urgent."""
    if journal:
        result = recorded(result, clock, journal, delivery.webhook)
    elif delivery.webhook:
        result = _warned(result, [say.no_journal(alerts.VARIABLE)])
    return _warned(result, _publish(result, delivery.dashboards))


def _publish(result: Tracked, dashboards: Sequence[Dashboard]) -> list[Note]:
    if not dashboards:
        return []
    runs = [run for tracking in result._trackings().values() for run in published(tracking)]
    return [failure for dashboard in dashboards for failure in dashboard.publish(runs)]


@dataclass(eq=False, repr=False)
class Follower[R: Tracked]:
    """Polls the logs, and passes on a result whenever they have changed or gone stale.

    While the source is away, the last logs that could be used stand, and so go stale by the clock.
    """

    read: Callable[[float | None], Logs]
    judge: Callable[[Logs, Clock], R]
    delivery: Delivery
    journal: Journal
    logs: Logs | None = None
    result: R | None = None
    complaint: str | None = None
    was_shorter: bool = False

    def to_the_end(self) -> R:
        """Until the run has ended, and its last alert is sent."""
        self._say(self._first_logs())
        while not (self.result and _is_over(self.result)):
            sleep(self.delivery.poll_seconds)
            self.poll()
        return self.result

    def poll(self) -> None:
        assert self.logs and self.result
        try:
            latest = self.read(None)
            # A file that is being rewritten looks like a rollback, until the next poll.
            is_settled = latest.length >= self.logs.length or self.was_shorter
            self.was_shorter = latest.length < self.logs.length
            if is_settled and latest.fingerprint() != self.logs.fingerprint():
                self._say(latest)
                return
            self.complaint = None
        except InputError as problem:
            self._complain(problem)
        try:
            if _has_gone_stale(self.result, time.time()):
                self._say(self.logs)
            else:
                self.result = _tried_again(self.result, self.delivery, self.journal)
        except InputError as problem:
            self._complain(problem)

    def _first_logs(self) -> Logs:
        """A source that this journal has followed before gets a while to come back."""
        deadline = time.time() + SHORTEST_WAIT
        while True:
            try:
                return self.read(None)
            except InputError as problem:
                if not self.journal.latest or time.time() > deadline:
                    raise
                self._complain(problem)
            sleep(self.delivery.poll_seconds)

    def _say(self, logs: Logs) -> None:
        clock = self.delivery.clock(self.journal)
        self.result = _passed_on(self.judge(logs, clock), clock, self.delivery, self.journal)
        self.logs = logs
        self.was_shorter = False
        self.complaint = None
        # Last, so that a report that cannot be written does not repeat the entry at every poll.
        if self.delivery.out:
            self.delivery.out.save(self.result)
        if callable(self.delivery.follow):
            self.delivery.follow(self.result)
        _release_memory()

    def _complain(self, problem: InputError) -> None:
        if str(problem) != self.complaint:
            self.complaint = str(problem)
            LOGGER.warning(say.trying_again(self.complaint))


def _release_memory() -> None:
    """A figure is a cycle of large buffers, and glibc keeps what is freed unless it is asked."""
    gc.collect()
    with suppress(OSError, AttributeError):  # another C library
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def _tried_again[R: Tracked](result: R, delivery: Delivery, journal: Journal) -> R:
    """Send what failed before, and refresh the gauges, whose time shows that this is alive."""
    failures = []
    if delivery.webhook and _has_failed(result, "alert_not_sent"):
        with journal.held():
            failures += alerts.send_pending(journal, delivery.webhook)
    is_behind = _has_failed(result, "not_published")
    due = [one for one in delivery.dashboards if is_behind or one.kind == "prometheus"]
    failures += _publish(result, due)
    return _warned(result, failures, instead_of=RETRIED)


def _has_failed(result: Tracked, code: str) -> bool:
    return any(note.code == code for note in next(iter(result._trackings().values())).warnings)


def _has_gone_stale(result: Tracked, now: float) -> bool:
    for tracking in result._trackings().values():
        for run in tracking._runs:
            if run.heartbeat and not run.heartbeat.has_stopped and now > run.heartbeat.deadline:
                return True
    return False


def _is_over(result: Tracked) -> bool:
    has_ended = all(tracking._has_ended() for tracking in result._trackings().values())
    return has_ended and not _has_failed(result, "alert_not_sent")


def _warned[R: Tracked](result: R, warnings: list[Note], instead_of: Sequence[str] = ()) -> R:
    """The result with these warnings, and without those of the codes `instead_of`."""
    trackings = {}
    for name, tracking in result._trackings().items():
        kept = [note for note in tracking.warnings if note.code not in instead_of]
        is_same = (*kept, *warnings) == tracking.warnings  # then it keeps the tables it has made
        trackings[name] = tracking if is_same else replace(tracking, warnings=(*kept, *warnings))
    return result._with_trackings(trackings)


def entry_of(result: Tracked, clock: Clock, journal: Journal) -> Row:
    """What is said now, under the keys of `--json`."""
    said = datetime.fromtimestamp(clock.now, UTC).isoformat(timespec="milliseconds")
    entry: Row = {"time": said, "status": result.status, "text": result._headline()}
    entry |= {"standing": [], "final": [], "alarms": [], "history": [], "reached": {}}
    for tracking in result._trackings().values():
        metric = {"metric": tracking.fit.metric}
        entry["standing"] += [metric | row for row in records(tracking.standing)]
        entry["final"] += [metric | row for row in records(tracking.final)]
        entry["alarms"] += records(tracking.open_alarms)
        entry["reached"] |= {run.plan.name: run.log_end for run in tracking._runs}
        for now in records(tracking._latest_history()):
            entry["history"] += _unrecorded(tracking, metric | now | {"said": said}, journal)
    return entry


def _unrecorded(tracking: Tracking, now: Row, journal: Journal) -> list[Row]:
    """The rows that a run's history gains: the present, after any evaluations that no call saw."""
    recorded = journal.history[now["metric"], now["run"]]
    last = recorded[-1] if recorded else {"tokens": 0, "median": None}
    if (last["tokens"], last["median"]) == (now["tokens"], now["median"]):
        return []

    def unseen(table: pd.DataFrame) -> pd.DataFrame:
        own = of_run(table, now["run"])
        return own[own["tokens"].between(last["tokens"], now["tokens"], inclusive="neither")]

    if unseen(tracking.evaluations).empty:
        return [now]
    earlier = records(unseen(tracking.history))
    return [*({"metric": now["metric"], **row, "said": None} for row in earlier), now]


def _history(tracking: Tracking, journal: Journal) -> list[Row]:
    rows = []
    for run in tracking._runs:
        rows += journal.history[tracking.fit.metric, run.plan.name]
    return rows


def _refuse_going_back(journal: Journal | None, as_of: float | None) -> None:
    if as_of is None or not journal or not journal.latest:
        return
    if as_of < moment_of(journal.latest["time"], "time") - 1:
        raise InputError(
            f"The journal goes on to {journal.latest['time'][:10]}, and its past is never "
            f"rewritten. To replay an earlier day, give {option('out')} another folder.",
            "journal_is_later",
        )


def _end_of(as_of: date | str) -> float:
    """A time as it is, and a day at its end. Never later than now, since the journal keeps it."""
    moment = moment_of(as_of, "as_of")
    is_day = len(str(as_of).strip()) <= len("2026-03-01")
    return min(moment + DAY - 1 if is_day else moment, time.time())


def _positive(keyword: str, value: float | str | None) -> float | None:
    if value is None:
        return None
    label = option(keyword).rstrip("=")
    number = as_number(label, value)
    if not 0 < number < np.inf:
        raise InputError(f"{label} is {number:g}. Give a positive number.", "bad_value")
    return number
