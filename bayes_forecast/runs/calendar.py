"""When a run reaches each count of tokens."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note
from bayes_forecast.runs.columns import as_number
from bayes_forecast.runs.numbers import format_count

DAY = 86_400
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
    ) -> Self | None:
        """From the options, and from a log's tokens and timestamps if it has any. None if nothing gives dates."""
        pace = (
            None
            if tokens_per_day is None
            else as_number(option("tokens_per_day").rstrip("="), tokens_per_day)
        )
        if pace is not None and not 0 < pace < np.inf:
            raise InputError(
                f"The pace is {pace:g}. Give {option('tokens_per_day')} a positive number.",
                "bad_value",
            )
        known = np.c_[tokens, seconds]
        known = known[np.isfinite(known).all(axis=1)]
        if start_date is not None:
            known = np.r_[[[0.0, _seconds(start_date)]], known]
        places, first = np.unique(known[:, 0], return_index=True)
        times = np.maximum.accumulate(known[first, 1])
        if pace and len(places):
            text = f"Dates assume {format_count(pace)} tokens a day from {_texts(times[-1:])[0][:10]} on."
            return cls(places, times, pace, Note(text, "dates_assumed"))
        # The later half shows today's batch and hardware, and is long enough to hold the usual stoppages.
        half = min(int(np.searchsorted(places, places[-1:].sum() / 2)), len(places) - 2)
        if half >= 0 and times[-1] > times[half]:
            pace = float(DAY * (places[-1] - places[half]) / (times[-1] - times[half]))
            text = f"Dates assume the pace of the log's later half, stoppages included: {format_count(pace)} tokens a day."
            return cls(places, times, pace, Note(text, "dates_from_log"))
        if pace or start_date is not None:
            raise InputError(
                f"Dates need {option('start_date' if pace else 'tokens_per_day')} too.",
                "incomplete_dates",
            )
        return None

    def seconds_at(self, tokens: np.ndarray) -> np.ndarray:
        beyond = tokens - np.clip(tokens, self.tokens[0], self.tokens[-1])
        return np.interp(tokens, self.tokens, self.seconds) + DAY * beyond / self.tokens_per_day

    def dates(self, tokens: ArrayLike) -> np.ndarray:
        """As text, in UTC and to the minute: "2026-03-01 14:05". The first ten characters are the day."""
        seconds = self.seconds_at(np.atleast_1d(np.asarray(tokens, dtype=float)))
        if (
            self.note.code == "dates_from_log"
        ):  # nobody asked for these, so a standstill must not be an error
            seconds = np.clip(seconds, 0, LAST_DATE)
        if (np.abs(seconds) > LAST_DATE).any():
            raise InputError(
                f"At {format_count(self.tokens_per_day)} tokens a day the run takes thousands of years. Is "
                f"{option('tokens_per_day')} missing a B?",
                "bad_value",
            )
        return _texts(seconds)


def _texts(seconds: np.ndarray) -> np.ndarray:
    minutes = np.round(seconds / 60).astype("datetime64[m]")
    return np.array(
        [text.replace("T", " ") for text in np.datetime_as_string(minutes).tolist()], dtype=object
    )


def _seconds(day: date | str) -> float:
    try:
        moment = datetime.fromisoformat(str(day).strip())
    except ValueError:
        raise InputError(
            f"{option('start_date', str(day))} is not a date. Write it like 2026-03-01.",
            "bad_value",
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
