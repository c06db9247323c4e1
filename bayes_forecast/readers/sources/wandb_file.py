"""The `run-ID.wandb` file of an offline run, decoded by W&B's own messages.

The file is a LevelDB log: blocks of 32 KiB, across which a record may be split into pieces.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from pydantic_core import from_json

from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.privacy import shown_names
from bayes_forecast.readers.sources.clients import client_failures, import_extra
from bayes_forecast.readers.sources.json_records import Json, flatten
from bayes_forecast.readers.table import LeftOut, Table, frame_of
from bayes_forecast.readers.wanted import Wanted

MARK = b":W&B"
_FILE_HEADER_SIZE = 7
_BLOCK_SIZE = 2**15
_PIECE = struct.Struct("<IHB")  # checksum, length, kind
_LAST_KINDS = (1, 4)  # a whole record, and the last piece of one


def open_run_file(path: Path, origin: str, wanted: Wanted) -> Table:
    messages = import_extra("wandb.proto.wandb_internal_pb2", "wandb", origin)
    left_out: list[LeftOut] = []
    history = {}
    config: dict[str, Json] = {}
    run = messages.RunRecord()
    with client_failures(origin, "Check that W&B wrote it."):
        for number, content in _records(path, left_out):
            record = messages.Record.FromString(content)
            if record.HasField("history"):
                history[number] = _items(record.history.item)
            elif record.HasField("run"):
                run = record.run
                config |= _items(run.config.update)
            elif record.HasField("config"):
                config |= _items(record.config.update)
    names = list(dict.fromkeys(chain.from_iterable(history.values())))
    frame = frame_of(list(history.values()), list(history), wanted.columns_to_keep(names, 0))
    table = Table(origin, frame, names, "record", is_log=True, left_out=left_out)
    table.run = shown_names([run.display_name or run.run_id])[0]
    table.run_id = run.run_id
    table.stated = plan_in_config(config)
    return table


def _items(items: Iterable[Json]) -> dict[str, Json]:
    values = {}
    for item in items:
        values[item.key or ".".join(item.nested_key)] = from_json(item.value_json)
    return flatten(values)


def _records(path: Path, left_out: list[LeftOut]) -> Iterator[tuple[int, bytes]]:
    number = 1
    content = b""
    with path.open("rb") as file:
        file.seek(_FILE_HEADER_SIZE)
        while True:
            rest_of_block = -file.tell() % _BLOCK_SIZE
            if rest_of_block < _PIECE.size:  # too small for a piece, so it is padding
                file.read(rest_of_block)
            header = file.read(_PIECE.size)
            if not header and not content:
                return
            checksum, length, kind = _PIECE.unpack(header.ljust(_PIECE.size, b"\0"))
            piece = file.read(length)
            if len(header) < _PIECE.size or len(piece) < length:
                left_out.append(LeftOut("half_written", [number]))
                return
            if zlib.crc32(bytes([kind]) + piece) != checksum:
                left_out.append(LeftOut("damaged_rest", [number]))
                return
            content += piece
            if kind in _LAST_KINDS:
                yield number, content
                number += 1
                content = b""
