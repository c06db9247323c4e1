"""Read everything about a run that can change from one look to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note
from bayes_forecast.readers import Source, read_events, read_live, read_plan
from bayes_forecast.runs.runset import LiveLog, RunSet

type LiveSource = Source | Sequence[Source] | LiveLog
type Watches = str | LiveLog | Sequence[str | LiveLog] | None


@dataclass(frozen=True, eq=False)
class Logs:
    """The tracked metrics' logs, the watched ones', the declared events and the present plan.

    Where several metrics are tracked, `unread` says why one could not be read, and `unfitted`
    names those that only the log has.
    """

    tracked: Mapping[str, LiveLog]
    watched: Sequence[LiveLog] = ()
    events: pd.DataFrame | None = None
    hero: RunSet | None = None
    unread: Mapping[str, str] = field(default_factory=dict)
    unfitted: Sequence[str] = ()

    @property
    def length(self) -> int:
        return sum(len(log.rows) for log in self.tracked.values())

    def fingerprint(self) -> list[object]:
        """Equal for two readings between which nothing has changed."""
        logs = [*self.tracked.values(), *self.watched]
        tables = [self.events]
        for log in logs:
            tables += [log.rows, log.reach]
        if self.hero:
            tables += [self.hero.plans, self.hero.checkpoints]
        hashes = [pd.util.hash_pandas_object(one).sum() for one in tables if one is not None]
        return [*hashes, *(log.unread_lines for log in logs)]


def with_context(
    tracked: Mapping[str, LiveLog],
    live: LiveSource,
    watch: Watches,
    events: Source | None,
    hero: Source | RunSet | None,
    reading: Mapping[str, Any],
) -> Logs:
    """The tracked logs, with what else `track` was given. `reading` is for `read_live`."""
    for log in tracked.values():
        _require_clear_dates(log)
    reading = {**reading, "perplexity": False}
    names = [watch] if isinstance(watch, str | LiveLog) else list(watch or ())
    watched = {}
    for name in names:
        log = name if isinstance(name, LiveLog) else read_live(live, metric=name, **reading)
        if any(log.metric == other.metric for other in tracked.values()):
            raise InputError(
                f"{log.metric!r} is tracked already. Give {option('watch')} another metric, such "
                "as the training loss.",
                "conflicting_options",
            )
        watched[log.metric] = log
    return Logs(
        tracked,
        list(watched.values()),
        None if events is None else read_events(events),
        hero if hero is None or isinstance(hero, RunSet) else read_plan(hero),
    )


def _require_clear_dates(log: LiveLog) -> None:
    """Without its dates, a log that has stopped would pass for a live one."""
    for note in log.notes:
        if isinstance(note, Note) and note.code == "ambiguous_dates":
            raise InputError(str(note), note.code)
