"""TensorBoard event files, decoded by TensorBoard's own messages.

Its loader is not used: it stops silently at the first bad byte, and checks sums in pure Python.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.readers.names import names_evaluation, names_training, tidy_text
from bayes_forecast.readers.sources.clients import import_extra
from bayes_forecast.readers.table import LeftOut, Table, table_of_scalars
from bayes_forecast.readers.wanted import Wanted

if TYPE_CHECKING:
    from tensorboard.compat.proto.tensor_pb2 import TensorProto

# A record is its length, the length's checksum, the event, and the event's checksum.
_HEADER = struct.Struct("<QI")
_CHECKSUM_SIZE = 4
_BFLOAT16 = 14  # in TensorFlow's DataType
_COLUMNS = ["row", "step", "time", "tag", "value"]
_SCALAR = struct.Struct(f"{len(_COLUMNS)}d")
_OTHER_AXES = {" vs tokens": "tokens", " vs samples": "samples"}


def is_event_file(path: Path, head: bytes) -> bool:
    return b"brain.Event:" in head[12:64] or (".tfevents." in path.name and b"\0" in head)


def open_events(path: Path, origin: str, wanted: Wanted, split: str = "") -> Table:
    """The scalars of one file. `split` is its folder, such as `validation`, which leads a tag."""
    messages = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard", origin)
    decode_error = import_extra("google.protobuf.message", "tensorboard", origin).DecodeError
    decode = messages.Event.FromString
    tags = _Tags(wanted, split)
    left_out: list[LeftOut] = []
    restarts = []
    scalars = bytearray()
    for number, content in _records(path, origin, left_out):
        try:
            event = decode(content)
        except decode_error:
            message = f"{origin}, record {number} is not a TensorBoard event."
            raise InputError(message, code="unknown_format") from None
        values = event.summary.value[:]  # a list iterates three times as fast
        if not values and event.session_log.status == messages.SessionLog.START:
            restarts.append((number, event.step))  # what `purge_step` writes
        for value in values:
            scalar = value.simple_value
            if not scalar and not value.HasField("simple_value"):
                scalar = _scalar_in(value.tensor) if value.HasField("tensor") else None
            code = None if scalar is None else tags[value.tag]
            if code is not None:
                scalars += _SCALAR.pack(number, event.step, event.wall_time, code, scalar)
    frame = pd.DataFrame(np.frombuffer(scalars).reshape(-1, len(_COLUMNS)), columns=_COLUMNS)
    table = table_of_scalars(origin, frame, tags.names, wanted, "event")
    table.left_out = left_out
    table.restarts = restarts
    _move_other_axes(table)
    return table


class _Tags(dict[str, int | None]):
    """Each tag's place in `names`, or None if its values cannot matter."""

    def __init__(self, wanted: Wanted, split: str) -> None:
        self.wanted = wanted
        self.split = split
        self.names: list[str] = []

    def __missing__(self, tag: str) -> int | None:
        name = tidy_text(tag)
        says_its_split = names_training(name) or names_evaluation(name)
        names_its_data = not self.split.isalpha()  # `eval_c4` and `eval_pile` share their tags
        if self.split and (names_its_data or not says_its_split) and not self.wanted.places(name):
            name = f"{self.split}/{name}"
        self.names.append(name)
        is_kept = name in self.wanted.columns_to_keep(self.names, most_others=0)
        self[tag] = len(self.names) - 1 if is_kept else None
        return self[tag]


def _move_other_axes(table: Table) -> None:
    """Megatron writes a tag such as `lm loss vs tokens` with the tokens in place of the step."""
    frame = table.frame
    for ending, axis in _OTHER_AXES.items():
        names = [name for name in frame if name.endswith(ending)]
        is_moved = frame[names].notna().any(axis=1)
        if names and axis not in frame:
            frame[axis] = frame["step"].where(is_moved)
            table.names.append(axis)
        frame["step"] = frame["step"].mask(is_moved)


def _scalar_in(tensor: TensorProto) -> float | None:
    from tensorboard.util.tensor_util import make_ndarray

    if any(axis.size != 1 for axis in tensor.tensor_shape.dim[:]):
        return None
    if len(tensor.float_val) == 1:
        return tensor.float_val[0]
    if tensor.dtype == _BFLOAT16:  # the upper half of a float32, which NumPy does not know
        half = tensor.tensor_content or struct.pack("<H", next(iter(tensor.half_val), 0))
        return struct.unpack("<f", bytes(2) + half[:2])[0]
    try:
        values = make_ndarray(tensor)
    except (TypeError, ValueError, KeyError):
        return None
    return float(values.item()) if values.dtype.kind in "fiu" else None


def _records(path: Path, origin: str, left_out: list[LeftOut]) -> Iterator[tuple[int, bytes]]:
    """The number and content of each intact record."""
    crc32c = import_extra("google_crc32c", "tensorboard", origin).value
    lengths: dict[bytes, int] = {}  # by header, of which there are few
    with path.open("rb") as file:
        for number in count(1):
            header = file.read(_HEADER.size)
            if header not in lengths:
                if len(header) < _HEADER.size:
                    break
                length, checksum = _HEADER.unpack(header)
                if _masked(crc32c(header[:8])) != checksum:  # the next record cannot be found
                    left_out.append(LeftOut("damaged_rest", [number]))
                    return
                lengths[header] = length
            content = file.read(lengths[header])
            ending = file.read(_CHECKSUM_SIZE)
            if len(ending) < _CHECKSUM_SIZE:
                break
            if int.from_bytes(ending, "little") == _masked(crc32c(content)):
                yield number, content
            else:
                left_out.append(LeftOut("damaged_events", [number]))
    if header:
        left_out.append(LeftOut("half_written", [number]))


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
