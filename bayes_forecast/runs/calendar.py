"""When a run reaches each count of tokens."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from bayes_forecast.errors import InputError, option
from bayes_forecast.formatting import format_count
from bayes_forecast.notes import Note
from bayes_forecast.runs.columns import as_number
from bayes_forecast.sentences import tracking as say

DAY = 86_400  # seconds
LAST_DATE = datetime(9999, 12, 31, tzinfo=UTC).timestamp()


@dataclass(frozen=True, eq=False)
class Calendar:
    """Tokens and times that are known to coincide, and the pace beyond them."""

    tokens: np.ndarray
    seconds: np.ndarray  # since the epoch
    tokens_per_day: float
    note: Note

    @classmethod
    def of(
        cls,
        tokens_per_day: float | str | None,
        start_date: date | str | None,
        tokens: ArrayLike = (),
        seconds: ArrayLike = (),
        saved: "Calendar | None" = None,
    ) -> Self | None:
        """The calendar that the options give, or else a log's timestamps, or else a saved one.

        None if nothing gives dates.
        """
        pace = _pace(tokens_per_day)
        known = np.c_[tokens, seconds]
        known = known[np.isfinite(known).all(axis=1)]
        if start_date is not None:
            known = np.r_[[[0.0, moment_of(start_date, "start_date")]], known]
        if saved and not len(known):
            known = np.c_[saved.tokens, saved.seconds]
        places, first = np.unique(known[:, 0], return_index=True)
        times = np.maximum.accumulate(known[first, 1])

        logged_pace = _later_pace(places, times)
        if logged_pace and not pace:
            return cls(places, times, logged_pace, say.dates_from_log(logged_pace))
        if saved and not pace:
            pace = saved.tokens_per_day
        if pace and len(places):
            return cls(places, times, pace, say.dates_assumed(pace, time_text(times[-1])[:10]))
        if pace or start_date is not None:
            missing = option("start_date" if pace else "tokens_per_day")
            raise InputError(f"Dates need {missing} too.", "incomplete_dates")
        return None

    def seconds_at(self, tokens: np.ndarray) -> np.ndarray:
        beyond = tokens - np.clip(tokens, self.tokens[0], self.tokens[-1])
        return np.interp(tokens, self.tokens, self.seconds) + DAY * beyond / self.tokens_per_day

    def tokens_at(self, seconds: float) -> float:
        beyond = seconds - np.clip(seconds, self.seconds[0], self.seconds[-1])
        known = np.interp(seconds, self.seconds, self.tokens)
        return float(known + self.tokens_per_day * beyond / DAY)

    def dates(self, tokens: ArrayLike) -> np.ndarray:
        """As text, in UTC and to the minute: "2026-03-01 14:05"."""
        seconds = self.seconds_at(np.atleast_1d(np.asarray(tokens, dtype=float)))
        if self.note.code == "dates_from_log":
            # Nobody asked for these dates, so a run at a standstill must not be an error.
            seconds = np.clip(seconds, 0, LAST_DATE)
        if (np.abs(seconds) > LAST_DATE).any():
            raise InputError(
                f"At {format_count(self.tokens_per_day)} tokens per day the run takes thousands "
                f"of years. Is {option('tokens_per_day')} missing a B?",
                "bad_value",
            )
        return _texts(seconds)


def moment_of(day: date | str, keyword: str) -> float:
    """Seconds since the epoch. A time without a zone is in UTC."""
    try:
        moment = datetime.fromisoformat(str(day).strip())
    except ValueError:
        text = f"{option(keyword, str(day))} is not a date. Write it like 2026-03-01."
        raise InputError(text, "bad_value") from None
    if not moment.tzinfo:
        moment = moment.replace(tzinfo=UTC)
    return moment.timestamp()


def time_text(seconds: float) -> str:
    """One time, as `Calendar.dates` writes it."""
    return _texts(np.array([seconds]))[0]


def _pace(tokens_per_day: float | str | None) -> float | None:
    if tokens_per_day is None:
        return None
    pace = as_number(option("tokens_per_day").rstrip("="), tokens_per_day)
    if not 0 < pace < np.inf:
        text = f"The pace is {pace:g}. Give {option('tokens_per_day')} a positive number."
        raise InputError(text, "bad_value")
    return pace


def _later_pace(tokens: np.ndarray, seconds: np.ndarray) -> float | None:
    """Tokens per day over the later half, which has today's hardware and the usual stoppages."""
    if len(tokens) < 2:
        return None
    half = min(int(np.searchsorted(tokens, tokens[-1] / 2)), len(tokens) - 2)
    elapsed = seconds[-1] - seconds[half]
    return float(DAY * (tokens[-1] - tokens[half]) / elapsed) if elapsed > 0 else None


def _texts(seconds: np.ndarray) -> np.ndarray:
    minutes = np.round(seconds / 60).astype("datetime64[m]")
    stamps = np.datetime_as_string(minutes).tolist()
    return np.array([stamp.replace("T", " ") for stamp in stamps], dtype=object)
