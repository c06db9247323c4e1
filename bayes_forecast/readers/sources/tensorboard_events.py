"""TensorBoard event files.

The records are framed here and decoded by TensorBoard's own message classes. Its loader stops silently at the
first bad byte, and checks sums in pure Python, many times slower.
"""

import struct
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from bayes_forecast.readers.limits import MAX_LINE_LENGTH
from bayes_forecast.readers.names import Wanted, counted, is_loss
from bayes_forecast.readers.sources.extras import import_extra
from bayes_forecast.readers.table import Record, Table, batches_of, collect

_HEADER = struct.Struct("<QI")


def is_event_file(path: Path, head: bytes) -> bool:
    return b"brain.Event:" in head[12:64] or ".tfevents." in path.name


def open_events(path: Path, wanted: Wanted) -> Table:
    notes: list[str] = []
    table = collect(str(path), batches_of(_scalars(path, wanted, notes)), wanted, unit="event", is_log=True)
    table.notes = notes
    return table


def _scalars(path: Path, wanted: Wanted, notes: list[str]) -> Iterator[tuple[int, Record]]:
    event = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard", str(path)).Event()
    decode_error = import_extra("google.protobuf.message", "tensorboard", str(path)).DecodeError

    @cache
    def matters(tag: str) -> bool:
        return is_loss(tag) or wanted.names(tag) or wanted.places(tag)

    seen: set[str] = set()
    for number, data in _records(path, notes):
        try:
            event.ParseFromString(data)
        except decode_error:
            notes.append(f"Skipped event {number} of {path}, which is not a TensorBoard event.")
            continue
        record: Record = {}
        for value in event.summary.value:
            tag = value.tag
            if matters(tag) or tag not in seen:  # other tags are noted once, to be offered as metrics
                seen.add(tag)
                if (scalar := value.simple_value or _scalar(value)) is not None:
                    record[tag] = scalar
        if record:
            record["step"] = event.step
            yield number, record


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return value.simple_value
    if not value.HasField("tensor") or any(axis.size != 1 for axis in value.tensor.tensor_shape.dim):
        return None
    from tensorboard.util.tensor_util import make_ndarray

    try:
        array = make_ndarray(value.tensor)
    except (TypeError, ValueError, KeyError):
        return None
    return float(array.item()) if array.dtype.kind in "fiu" else None


def _records(path: Path, notes: list[str]) -> Iterator[tuple[int, bytes]]:
    checksum, number, damaged = _masked_checksum(), 0, 0
    size, position = path.stat().st_size, 0
    with path.open("rb") as file:
        while position < size:
            number += 1
            header = file.read(_HEADER.size)
            length, length_sum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            position += _HEADER.size + length + 4
            if length <= MAX_LINE_LENGTH and position <= size:
                body = file.read(length + 4)
                if length and checksum(data := body[:-4]) == int.from_bytes(body[-4:], "little"):
                    yield number, data
                    continue
            if len(header) == _HEADER.size and checksum(header[:8]) != length_sum:
                lost = counted(size - position + _HEADER.size + length + 4, "byte")
                notes.append(f"{path} is damaged at event {number}; its last {lost} could not be read.")
                break
            if position > size:
                notes.append(f"Dropped the last event of {path}, which is half written.")
                break
            damaged += 0 < length <= MAX_LINE_LENGTH  # anything longer is a graph or media, not a scalar
            file.seek(position)
    if damaged:
        notes.append(f"Skipped {counted(damaged, 'damaged event')} in {path}.")


def _masked_checksum() -> Callable[[bytes], int]:
    try:
        from google_crc32c import value as crc32c
    except ImportError:
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

        return masked_crc32c

    def masked(data: bytes) -> int:
        crc = crc32c(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

    return masked
