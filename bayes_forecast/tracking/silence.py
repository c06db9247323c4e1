"""Whether a series has stopped while the log goes on, and whether the whole log has stopped."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

MISSED = 3  # a judgement: a series has stopped once it has missed so many values
RECENT = 10  # a judgement: the values that show a series' present spacing
SHORTEST_GAP = 0.002  # a judgement, as a share of the run: dense logs are written in batches
SHORTEST_WAIT = 3600.0  # a judgement, in seconds: a restart from a checkpoint can take an hour
WAIT_AT_UNKNOWN_PACE = 3 * 86_400.0  # a judgement, in seconds: few runs are evaluated less often
LONGEST_ZONE_LAG = 12 * 3600.0  # derived, in seconds: no time zone is further behind UTC
LONGEST_ZONE_LEAD = 14 * 3600.0  # derived, in seconds: and none is further ahead


def is_left_behind(tokens: np.ndarray, log_end: float, total: float) -> bool:
    """Whether a series that was logged at `tokens` has stopped, in a log that is at `log_end`."""
    if not len(tokens) or (len(tokens) == 1 and log_end <= total / 2):
        return False
    gaps = np.diff(tokens[-RECENT - 1 :]) if len(tokens) > 1 else tokens
    spacing = max(np.median(gaps), gaps[-1])
    return bool(log_end - tokens[-1] > max(MISSED * spacing, SHORTEST_GAP * total))


@dataclass(frozen=True, eq=False)
class Clock:
    """The time of one look at a log. Times are in seconds since the epoch.

    Attributes
    ----------
    is_replay : bool
        Whether `now` was given, so that what was logged later is not known yet.
    stale_after : float or None
        How many seconds a log may be silent, where the user says so.
    sightings : mapping
        By run, the tokens that earlier looks found the log at, each with the time of the first.
    """

    now: float = field(default_factory=time.time)
    is_replay: bool = False
    stale_after: float | None = None
    sightings: Mapping[str, Sequence[tuple[float, float]]] | None = None


@dataclass(frozen=True)
class Heartbeat:
    """When a log last grew, and from when on it counts as stopped."""

    last: float
    deadline: float
    now: float

    @property
    def has_stopped(self) -> bool:
        return self.now > self.deadline


def heartbeat(
    clock: Clock, run: str, log_end: float, series: list[pd.DataFrame], last_time: float
) -> Heartbeat | None:
    """By the log's timestamps, or else by when the journal saw it grow; None without either.

    `series` have `tokens` and `time`, and `last_time` is the latest time anywhere in the log.
    """
    seen = list((clock.sightings or {}).get(run, ()))
    if not seen or seen[-1][0] != log_end:
        seen.append((log_end, clock.now))
    # A time still to come is a wrong clock's, and would keep a dead job alive until then.
    latest = clock.now + LONGEST_ZONE_LEAD
    timed = [rows[rows["time"] <= latest] for rows in series if _ends_timed(rows, latest)]
    if timed:
        times = np.array([last_time, *(rows["time"].max() for rows in timed)])
        last = float(times[times <= latest].max())
        wait = min(usual_wait(rows["tokens"].to_numpy(), rows["time"].to_numpy()) for rows in timed)
        # A time without a zone is read as UTC, and may be a local one that is hours behind it.
        lag = seen[-1][1] - last if len(seen) > 1 else -time.localtime().tm_gmtoff
        wait += float(np.clip(lag, 0, LONGEST_ZONE_LAG))
    elif clock.sightings is not None:
        last = seen[-1][1]
        # The first look may have come just before a value, so its gap says nothing.
        wait = usual_wait(*np.reshape(seen[1:], (-1, 2)).T)
    else:
        return None
    return Heartbeat(last, last + (clock.stale_after or wait), clock.now)


def _ends_timed(rows: pd.DataFrame, latest: float) -> bool:
    """Whether one of the last two rows has a time. One blank does not put the clock out."""
    return bool((rows["time"].tail(2) <= latest).any())


def usual_wait(tokens: np.ndarray, seconds: np.ndarray) -> float:
    """How long a log that was at `tokens` at those times may stay silent.

    The next value is due after the recent median gap, or later where the values are being spaced
    out. Medians keep one long stoppage from excusing the next.
    """
    token_gaps = np.diff(tokens[-RECENT - 1 :])
    time_gaps = np.diff(seconds[-RECENT - 1 :])
    forward = (token_gaps > 0) & (time_gaps > 0)
    if not forward.any():
        return WAIT_AT_UNKNOWN_PACE
    token_gaps = token_gaps[forward]
    time_gaps = time_gaps[forward]
    due = max(np.median(time_gaps), token_gaps[-1] * np.median(time_gaps / token_gaps))
    return max(MISSED * float(due), SHORTEST_WAIT)
