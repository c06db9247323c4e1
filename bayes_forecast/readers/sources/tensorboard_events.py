"""TensorBoard event files.

The records are framed here and decoded by TensorBoard's own message classes. Its loader stops silently at the
first bad byte, and checks sums in pure Python, many times slower.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from bayes_forecast.errors import InputError
from bayes_forecast.readers.limits import MAX_LINE_LENGTH
from bayes_forecast.readers.names import Wanted, counted, is_loss
from bayes_forecast.readers.sources.extras import import_extra
from bayes_forecast.readers.table import Batch, Record, Table, collect

type Checksum = Callable[[bytes], int]

# A record is its length, the length's checksum, the event, and the event's checksum.
_HEADER, _SUM = struct.Struct("<QI"), struct.Struct("<I")
_READ_SIZE = 2**17


def is_event_file(path: Path, head: bytes) -> bool:
    return b"brain.Event:" in head[12:64] or (".tfevents." in path.name and b"\0" in head)


def open_events(path: Path, wanted: Wanted) -> Table:
    notes: list[str] = []
    table = collect(str(path), _scalars(path, wanted, notes), wanted, unit="event", is_log=True)
    table.notes = notes
    return table


def _scalars(path: Path, wanted: Wanted, notes: list[str]) -> Iterator[Batch]:
    decode = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard", str(path)).Event.FromString
    decode_error = import_extra("google.protobuf.message", "tensorboard", str(path)).DecodeError
    unread: set[str] = set()
    read: set[str] = set()
    for first, events in _records(path, notes):
        numbers, records = [], []
        for number, data in enumerate(events, first):
            try:
                event = decode(data)
            except decode_error:
                raise InputError(
                    f"{path}, record {number} is not a TensorBoard event. Give the file that the trainer logged."
                ) from None
            record: Record = {}
            for value in event.summary.value[:]:  # a list iterates three times as fast
                if (tag := value.tag) not in read:
                    if tag in unread:
                        continue
                    # Any tag passes once, so that it can be offered as a metric.
                    (read if is_loss(tag) or wanted.names(tag) or wanted.places(tag) else unread).add(tag)
                if (scalar := value.simple_value or _scalar(value)) is not None:
                    record[tag] = scalar
            if record:
                record["step"] = event.step
                numbers.append(number)
                records.append(record)
        yield numbers, records


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return value.simple_value
    if not value.HasField("tensor") or any(axis.size != 1 for axis in value.tensor.tensor_shape.dim[:]):
        return None
    if len(floats := value.tensor.float_val) == 1:
        return floats[0]
    from tensorboard.util.tensor_util import make_ndarray

    try:
        array = make_ndarray(value.tensor)
    except (TypeError, ValueError, KeyError):
        return None
    return float(array.item()) if array.dtype.kind in "fiu" else None


def _records(path: Path, notes: list[str]) -> Iterator[tuple[int, list[bytes]]]:
    """Batches of intact events, each with the number of its first."""
    crc32c, size = _find_crc32c(), path.stat().st_size
    position, number, damaged = 0, 1, 0
    with path.open("rb") as file:
        while position < size:
            file.seek(position)
            header = file.read(_HEADER.size)
            length, length_sum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            span = _HEADER.size + length + _SUM.size
            if len(header) == _HEADER.size and _mask(crc32c(header[:8])) != length_sum:
                lost = counted(size - position, "byte")
                notes.append(f"{path} is damaged at event {number}; its last {lost} could not be read.")
                break
            if position + span > size:
                notes.append(f"Dropped the last event of {path}, which is half written.")
                break
            events: list[bytes] = []
            if length <= MAX_LINE_LENGTH:  # anything longer is a graph or media, not a scalar
                events, used = _intact(header + file.read(max(span, _READ_SIZE)), crc32c)
                damaged += not events
            if events:
                yield number, events
            position += used if events else span
            number += len(events) or 1
    if damaged:
        notes.append(f"Skipped {counted(damaged, 'damaged event')} in {path}.")


def _intact(buffer: bytes, crc32c: Checksum) -> tuple[list[bytes], int]:
    """The events up to the first that is damaged or cut off, and the bytes that they take."""
    events, position = [], 0
    with suppress(struct.error, OverflowError):
        while True:
            start = position + _HEADER.size
            end = start + _HEADER.unpack_from(buffer, position)[0]
            if _SUM.unpack_from(buffer, end)[0] != _mask(crc32c(data := buffer[start:end])):
                break
            events.append(data)
            position = end + _SUM.size
    return events, position


def _mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _find_crc32c() -> Checksum:
    try:
        from google_crc32c import value
    except ImportError:
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c

        return crc32c
    return value
