"""The journal: what `track` said each time, as lines of JSON that are only ever appended."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bayes_forecast.errors import InputError
from bayes_forecast.files import locked
from bayes_forecast.intervals import Row
from bayes_forecast.readers.privacy import shown_path
from bayes_forecast.runs.calendar import moment_of
from bayes_forecast.tracking.silence import RECENT

JOURNAL = "journal.jsonl"
_ENTRY_TYPES = {
    "time": str,
    "status": str,
    "reached": dict,
    **dict.fromkeys(("text", "standing", "final", "alarms", "history"), list),
}


def is_entry(record: Row) -> bool:
    return all(isinstance(record.get(key), kind) for key, kind in _ENTRY_TYPES.items())


def append_line(path: Path, record: Row) -> None:
    """Add one line, with a single write that is on the disk when this returns.

    A kill or a full disk in mid-write can leave part of a line. That was never a record, so it is
    cut off first.
    """
    line = json.dumps(record).encode() + b"\n"
    with path.open("a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            size = path.read_bytes().rfind(b"\n") + 1
            file.truncate(size)
        if file.write(line) < len(line):
            file.truncate(size)
            raise OSError("the disk is full")
        os.fsync(file.fileno())


def read_lines(path: Path, start: int = 0) -> Iterator[tuple[Row | None, int]]:
    """Each whole line from byte `start` on, with the byte that follows it. None if damaged."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(start)
        for line in file:
            if not line.endswith(b"\n"):
                return
            start += len(line)
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            yield record if isinstance(record, dict) else None, start


class Journal:
    """What a folder's journal holds so far. Each line is read once.

    Attributes
    ----------
    size : int
        The bytes that have been read.
    latest : dict or None
        The last entry.
    history : dict
        By metric and run, the forecasts of the end in the order in which they were recorded.
    sightings : dict
        By run, the latest few counts of tokens that the log reached, each with the time (seconds
        since the epoch) at which it was first seen there.
    damaged : int
        How many lines are no entry.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL
        self._forget()
        self.catch_up()

    def _forget(self) -> None:
        self.size = 0
        self.damaged = 0
        self.latest: Row | None = None
        self.history: dict[tuple[str, str], list[Row]] = defaultdict(list)
        self.sightings: dict[str, deque[tuple[float, float]]] = {}

    def catch_up(self) -> None:
        """Read what was appended meanwhile, by this process or another."""
        with self._failures():
            if not self.path.exists() or self.path.stat().st_size < self.size:
                self._forget()  # somebody has moved the journal away, to begin a new one
            for entry, end in read_lines(self.path, self.size):
                self.size = end
                if entry and is_entry(entry):
                    self._take(entry)
                else:
                    self.damaged += 1

    def _take(self, entry: Row) -> None:
        self.latest = entry
        for row in entry["history"]:
            self.history[row["metric"], row["run"]].append(row)
        for run, tokens in entry["reached"].items():
            seen = self.sightings.setdefault(run, deque(maxlen=RECENT + 1))
            if not seen or seen[-1][0] != tokens:
                seen.append((tokens, moment_of(entry["time"], "time")))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other writers waiting, so that two calls at once send one alert."""
        with self._failures():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
            with locked(self.path):
                self.catch_up()
                yield

    def append(self, entry: Row) -> None:
        """Call this while the journal is `held`."""
        append_line(self.path, entry)
        self.catch_up()

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as problem:
            text = f"Cannot keep {shown_path(self.path)}: {problem.strerror or problem}."
            raise InputError(text, "unwritable_output") from problem
