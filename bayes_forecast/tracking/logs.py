"""Read everything about a run that can change from one look to the next."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.readers import Source, read_events, read_live, read_plan
from bayes_forecast.runs.runset import LiveLog, RunSet

type LiveSource = Source | Sequence[Source] | LiveLog
type Watches = str | LiveLog | Sequence[str | LiveLog] | None


@dataclass(frozen=True, eq=False)
class Logs:
    """The tracked metrics' logs, the watched ones', the declared events and the present plan."""

    tracked: Sequence[LiveLog]
    watched: Sequence[LiveLog] = ()
    events: pd.DataFrame | None = None
    hero: RunSet | None = None

    def fingerprint(self) -> list[object]:
        """Equal for two readings between which nothing has changed."""
        logs = [*self.tracked, *self.watched]
        tables = [self.events]
        for log in logs:
            tables += [log.rows, log.reach]
        if self.hero:
            tables += [self.hero.plans, self.hero.checkpoints]
        hashes = [pd.util.hash_pandas_object(one).sum() for one in tables if one is not None]
        return [*hashes, *(log.unread_lines for log in logs)]


def with_context(
    tracked: Sequence[LiveLog],
    live: LiveSource,
    watch: Watches,
    events: Source | None,
    hero: Source | RunSet | None,
    until: float | None,
) -> Logs:
    """The tracked logs, with what else `track` was given."""
    names = [watch] if isinstance(watch, str | LiveLog) else list(watch or ())
    watched = {}
    for name in names:
        log = name if isinstance(name, LiveLog) else read_live(live, metric=name)
        if any(log.metric == other.metric for other in tracked):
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
