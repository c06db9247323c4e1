"""TensorBoard event files.

The records are framed here and decoded by TensorBoard's own message classes. Its loader stops silently at the
first bad byte, and checks sums in pure Python, many times slower.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted
from bayes_forecast.readers.names import Wanted
from bayes_forecast.readers.sources.clients import import_extra
from bayes_forecast.readers.table import MAX_LINE_LENGTH, Table, is_kept, scalars_table

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary

type Checksum = Callable[[bytes], int]

# A record is its length, the length's checksum, the event, and the event's checksum.
_HEADER, _SUM_SIZE = struct.Struct("<QI"), 4
_READ_SIZE = 2**17
_PROBE = 1234.5  # exact as a float32
_UNREAD, _IRREGULAR = -1, -2  # in place of a tag's index
_COLUMNS = ["row", "step", "time", "tag", "value"]


def is_event_file(path: Path, head: bytes) -> bool:
    return b"brain.Event:" in head[12:64] or (".tfevents." in path.name and b"\0" in head)


def open_events(path: Path, wanted: Wanted) -> Table:
    notes: list[Note] = []
    decoder = _Decoder(path, wanted)
    pieces = [decoder.scalars(*batch) for batch in _records(path, notes)]
    scalars = pd.DataFrame(
        np.concatenate([np.empty((0, len(_COLUMNS))), *pieces]), columns=_COLUMNS
    )
    table = scalars_table(
        str(path), scalars.astype({"row": int, "tag": int}), list(decoder.tags), wanted, "event"
    )
    table.notes, table.purges = notes, decoder.purges
    return table


class _Decoder:
    """Most events are a time, a step, bytes that depend on the tag alone, and a float. Those bytes are decoded once."""

    def __init__(self, path: Path, wanted: Wanted) -> None:
        self.path, self.wanted = path, wanted
        self.messages = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard", str(path))
        self.decode_error = import_extra(
            "google.protobuf.message", "tensorboard", str(path)
        ).DecodeError
        self.tags: dict[str, int] = {}  # every one is listed, so that it can be offered as a metric
        self.purges: list[tuple[int, int]] = []
        self._bodies: dict[bytes, int] = {}

    def scalars(
        self, first: int, buffer: bytes, starts: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        """The `_COLUMNS` of the wanted scalars in the events that lie at these places."""
        data = np.frombuffer(buffer + bytes(32), np.uint8)
        has_time = data[starts] == 0x09
        at = starts + 9 * has_time
        times = np.where(has_time, _gather(data, starts + 1, "<f8"), np.nan)
        steps, goes_on = np.zeros(len(at)), data[at] == 0x10
        at += goes_on
        for shift in range(0, 56, 7):  # a variable-length integer
            steps += goes_on * (data[at] & 0x7F) * 2.0**shift
            at, goes_on = at + goes_on, goes_on & (data[at] > 0x7F)
        bodies = [
            buffer[start:end] for start, end in zip(at.tolist(), (ends - 4).tolist(), strict=True)
        ]
        self._bodies = {
            body: self._bodies.get(body) or self._probe(body) for body in dict.fromkeys(bodies)
        }
        tags = np.where(
            goes_on, _IRREGULAR, np.fromiter(map(self._bodies.get, bodies), int, len(bodies))
        )
        with np.errstate(invalid="ignore"):  # the end of an irregular event can be any bits
            values = _gather(data, ends - 4, "<f4").astype(float)
        regular = np.column_stack([first + np.arange(len(at)), steps, times, tags, values])[
            tags >= 0
        ]
        others = [
            row
            for index in np.flatnonzero(tags == _IRREGULAR).tolist()
            for row in self._decode(first + index, buffer[starts[index] : ends[index]])
        ]
        rows = np.concatenate([regular, np.reshape(others, (-1, len(_COLUMNS)))])
        return rows[np.argsort(rows[:, 0], kind="stable")]

    def _index(self, tag: str) -> int:
        index = self.tags.setdefault(tag, len(self.tags))
        return index if is_kept(tag, self.wanted) else _UNREAD

    def _probe(self, body: bytes) -> int:
        """The tag of events that hold these bytes and then their one value."""
        with suppress(self.decode_error):
            event: Event = self.messages.Event.FromString(body + struct.pack("<f", _PROBE))
            values = event.summary.value
            if (
                len(values) == 1
                and _scalar(values[0]) == _PROBE
                and not event.step
                and not event.wall_time
            ):
                return self._index(values[0].tag)
        return _IRREGULAR

    def _decode(self, number: int, data: bytes) -> Iterator[tuple[float, ...]]:
        try:
            event: Event = self.messages.Event.FromString(data)
        except self.decode_error:
            raise InputError(
                f"{self.path}, record {number} is not a TensorBoard event. Give the file that the trainer logged.",
                code="unknown_format",
            ) from None
        if event.session_log.status == self.messages.SessionLog.START:  # what `purge_step` writes
            self.purges.append((number, event.step))
            yield number, event.step, event.wall_time, _UNREAD, np.nan
        for value in event.summary.value[:]:  # a list iterates three times as fast
            scalar = _scalar(value)
            if scalar is not None and (index := self._index(value.tag)) != _UNREAD:
                yield number, event.step, event.wall_time, index, scalar


def _gather(data: np.ndarray, starts: np.ndarray, dtype: str) -> np.ndarray:
    return data[starts[:, None] + np.arange(np.dtype(dtype).itemsize)].view(dtype)[:, 0]


def _scalar(value: "Summary.Value") -> float | None:
    if value.HasField("simple_value"):
        return value.simple_value
    if not value.HasField("tensor") or any(
        axis.size != 1 for axis in value.tensor.tensor_shape.dim[:]
    ):
        return None
    if len(value.tensor.float_val) == 1:
        return value.tensor.float_val[0]
    from tensorboard.util.tensor_util import make_ndarray

    try:
        array = make_ndarray(value.tensor)
    except (TypeError, ValueError, KeyError):
        return None
    return float(array.item()) if array.dtype.kind in "fiu" else None


def _records(path: Path, notes: list[Note]) -> Iterator[tuple[int, bytes, np.ndarray, np.ndarray]]:
    """Batches of intact events: the number of the first, bytes, and where in those each starts and ends."""
    crc32c, size = _find_crc32c(), path.stat().st_size
    position, number, damaged = 0, 1, 0
    with path.open("rb") as file:
        while position < size:
            file.seek(position)
            header = file.read(_HEADER.size)
            length, length_sum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            span = _HEADER.size + length + _SUM_SIZE
            if len(header) == _HEADER.size and _mask(np.array(crc32c(header[:8]))) != length_sum:
                lost = counted(size - position, "byte")
                notes.append(
                    Note(
                        f"{path} is damaged at event {number}; its last {lost} could not be read.",
                        "damaged_events",
                    )
                )
                break
            if position + span > size:
                notes.append(
                    Note(
                        f"Dropped the last event of {path}, which is half written.", "half_written"
                    )
                )
                break
            count = 0
            if length <= MAX_LINE_LENGTH:  # anything longer is a graph or media, not a scalar
                buffer = header + file.read(max(span, _READ_SIZE))
                starts, ends = _intact(buffer, crc32c)
                count, damaged = len(starts), damaged + (not len(starts))
            if count:
                yield number, buffer, starts, ends
            position += int(ends[-1]) + _SUM_SIZE if count else span
            number += count or 1
    if damaged:
        notes.append(
            Note(f"Skipped {counted(damaged, 'damaged event')} in {path}.", "damaged_events")
        )


def _intact(buffer: bytes, crc32c: Checksum) -> tuple[np.ndarray, np.ndarray]:
    """Where the events start and end, up to the first that is damaged or cut off."""
    unpack, last = _HEADER.unpack_from, len(buffer) - _SUM_SIZE
    bounds, sums, start = [], [], _HEADER.size
    while start <= last:
        end = start + unpack(buffer, start - 12)[0]
        if end > last:
            break
        bounds.append(end)
        sums.append(crc32c(buffer[start:end]))
        start = end + 16
    ends = np.array(bounds, np.int64)
    is_bad = _gather(np.frombuffer(buffer, np.uint8), ends, "<u4") != _mask(
        np.array(sums, np.int64)
    )
    ends = ends[: np.argmax(np.append(is_bad, True))]
    return np.append(_HEADER.size, ends + 16)[: len(ends)], ends


def _mask(crc: np.ndarray) -> np.ndarray:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _find_crc32c() -> Checksum:
    try:
        from google_crc32c import value
    except ImportError:
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c

        return crc32c
    return value
