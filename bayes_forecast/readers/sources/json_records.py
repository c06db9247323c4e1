"""JSON: one document (records, pandas' layouts, Hugging Face's trainer state) or a record on each line."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted
from bayes_forecast.readers.names import Wanted, is_loss, role_of
from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import (
    MAX_DEPTH,
    Batch,
    Record,
    Table,
    batches_of,
    collect,
    too_deep,
)
from bayes_forecast.runs.columns import Plan

type Json = Any

_REWRITE_SECONDS = 0.5
_ALL_BUT_BRACKETS = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[^"\[\]{}]++')
_WRAPPERS = ("metrics", "summary", "config")


def parse(text: str, place: str) -> Json:
    """Parse JSON, bare NaN included. Raises ValueError if it is not JSON."""
    if text.count("{") + text.count("[") > MAX_DEPTH:
        brackets = np.frombuffer(_ALL_BUT_BRACKETS.sub("", text).encode(), np.uint8)
        opens = (brackets == ord("{")) | (brackets == ord("["))
        if (
            np.cumsum(np.where(opens, np.int8(1), np.int8(-1)), dtype=np.int32).max(initial=0)
            > MAX_DEPTH
        ):
            raise too_deep(place)
    return json.loads(text)


def flatten(nested: Mapping[str, Json], prefix: str = "") -> Record:
    """Nested keys joined by slashes. Wrappers such as "metrics" add nothing to a name."""
    flat: Record = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= flatten(value, prefix if not prefix and key in _WRAPPERS else f"{prefix}{key}/")
        else:
            flat[prefix + key] = value
    return flat


def has_records(text: str) -> bool:
    """Whether some line is a whole record, and the text is not one document spread over lines."""
    if re.search(r'"tracker": ?"json_logger"', text):
        return True
    lines = [line.strip() for line in text.lstrip().split("\n", 50)[:50]]
    whole = [bool(re.match(r'\{\s*["}]', line)) and line.endswith("}") for line in lines if line]
    return len(whole) > 1 and (whole[0] or (True, True) in pairwise(whole))


def open_json_lines(file: TextFile, wanted: Wanted) -> Table:
    reading = _Lines(file)
    table = collect(file.origin, reading.batches(), wanted, unit="line", is_log=False)
    table.is_log, table.stated, table.notes = reading.is_levanter, reading.stated, file.notes
    is_evaluation = file.path.name == "eval_metrics.jsonl" or any(
        "/macro_loss" in n for n in table.header
    )
    if reading.is_levanter or is_evaluation:
        table.stated["first_step"] = 0
    for (count, first), what in (
        (reading.broken, "of broken JSON"),
        (reading.other, "without a record"),
    ):
        if count:
            text = (
                f"Skipped {counted(count, 'line')} {what} (first at {file.origin}, line {first})."
            )
            table.notes.append(Note(text, "skipped_lines"))
    return table


def open_json(file: TextFile, document: Json, wanted: Wanted) -> Table:
    is_trainer_state = isinstance(document, dict) and isinstance(document.get("log_history"), list)
    records = _history(document["log_history"]) if is_trainer_state else _records(document, {})
    table = collect(
        file.origin,
        batches_of(enumerate(records, 1)),
        wanted,
        unit="record",
        is_log=is_trainer_state,
    )
    table.notes = file.notes
    if is_trainer_state:
        table.stated = plan_in_config({"max_steps": document.get("max_steps")})
    return table


def load_document(file: TextFile, *, retry: bool = True) -> Json:
    try:
        return parse(file.whole(), file.origin)
    except InputError:
        raise
    except ValueError as problem:
        # Trainers rewrite the file in place, so a fresh one may be caught half way.
        if retry and time.time() - file.path.stat().st_mtime < 10 * _REWRITE_SECONDS:
            time.sleep(_REWRITE_SECONDS)
            return load_document(file, retry=False)
        cause = str(problem)
        if isinstance(problem, json.JSONDecodeError):
            cause = f"{problem.msg.removesuffix(' at')} at line {problem.lineno}, column {problem.colno}"
        raise InputError(
            f"{file.origin} is not valid JSON: {cause}. Mend it, or try again if it is still being written.",
            code="bad_json",
        ) from None


def _history(entries: list[Json]) -> Iterator[Record]:
    for entry in entries:
        record = flatten(entry) if isinstance(entry, dict) else {}
        record.pop("train_loss", None)  # the mean over all of training, not a point of the curve
        if not record.get("num_input_tokens_seen"):  # stays 0 unless counting is switched on
            record.pop("num_input_tokens_seen", None)
        yield record


def _records(node: Json, shared: Record) -> Iterator[Record]:
    """Every row under `node`, each with the values that the levels above it give."""
    if isinstance(node, list):
        if node and all(isinstance(row, list) for row in node):
            is_download = len(node[0]) == 3 and not any(isinstance(cell, str) for cell in node[0])
            header, rows = (
                (["Wall time", "Step", "Value"], node) if is_download else (node[0], node[1:])
            )
            yield from (shared | dict(zip(map(str, header), row, strict=False)) for row in rows)
        else:
            for item in node:
                yield from _records(item, shared)
    elif isinstance(node, dict):
        yield from _records_in_object(node, shared)


def _records_in_object(node: Record, shared: Record) -> Iterator[Record]:
    if not any(isinstance(value, dict | list) for value in node.values()):
        yield shared | node
        return
    if isinstance(node.get("columns"), list) and isinstance(node.get("data"), list):
        yield from _records([node["columns"], *node["data"]], shared)
        return
    if isinstance(node.get("schema"), dict) and "data" in node:
        yield from _records(node["data"], shared)
        return
    if all(isinstance(value, dict) for value in node.values()) and not {"summary", "config"} & set(
        node
    ):
        yield from _records_by_label(node, shared)
        return
    flat = flatten(node)
    lists = {key: value for key, value in flat.items() if isinstance(value, list) and value}
    tables = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    shared = shared | {key: value for key, value in flat.items() if not isinstance(value, list)}
    if tables:
        for key, rows in tables.items():
            yield from _records(
                rows, ({"run": key.rpartition("/")[2]} if len(tables) > 1 else {}) | shared
            )
    elif any(role_of(key) or is_loss(key) for key in lists):
        longest = max(map(len, lists.values()))
        columns = {
            key: cells
            for key, cells in lists.items()
            if len(cells) == longest or role_of(key) or is_loss(key)
        }
        yield from (
            shared | dict(zip(columns, row, strict=True)) for row in zip_longest(*columns.values())
        )
    else:
        yield shared


def _records_by_label(node: dict[str, Record], shared: Record) -> Iterator[Record]:
    if any(role_of(key) or is_loss(key) for key in node):  # columns, each keyed by row
        labels = dict.fromkeys(label for column in node.values() for label in column)
        yield from (
            shared | {key: column.get(label) for key, column in node.items()} for label in labels
        )
    else:
        for label, item in node.items():
            yield from _records(item, shared if label.isdigit() else shared | {"run": label})


class _Lines:
    def __init__(self, file: TextFile) -> None:
        self.file = file
        self.is_levanter = False
        self.stated: Plan = {}
        self.broken = self.other = (0, 0)  # how many such lines, and the first

    def batches(self) -> Iterator[Batch]:
        for first, text in self.file.blocks():
            lines = text.removesuffix("\n").split("\n")
            records = _flat_records(text, lines)
            if records:
                yield range(first, first + len(lines)), records
                continue
            found = [
                (n, self._record(n, line, text[-1] == "\n")) for n, line in enumerate(lines, first)
            ]
            yield (
                [number for number, record in found if record],
                [record for _, record in found if record],
            )

    def _record(self, number: int, line: str, complete: bool) -> Record | None:
        start = line.find("{")
        if start < 0 or not line[start + 1 :].lstrip().startswith(('"', "}")):
            if line.strip() == "{" and not complete:
                self.file.note_half_written()
            elif line.strip():
                self.other = (self.other[0] + 1, self.other[1] or number)
            return None
        try:
            text = line[start:].rstrip().removesuffix("\x1b[0m").removesuffix(",")
            record = parse(text, f"{self.file.origin}, line {number}")
        except InputError:
            raise
        except ValueError:
            if complete:
                self.broken = (self.broken[0] + 1, self.broken[1] or number)
            else:
                self.file.note_half_written()
            return None
        return self._levanter(record) if record.get("tracker") == "json_logger" else flatten(record)

    def _levanter(self, record: Record) -> Record | None:
        self.is_levanter = True
        if isinstance(record.get("hparams"), dict):
            config = flatten(record["hparams"])
            self.stated |= plan_in_config(config)
            batch = config.get("trainer/train_batch_size")
            if isinstance(batch, int) and batch > 0 and "sequence_length" in self.stated:
                self.stated.setdefault("batch_tokens", batch * self.stated["sequence_length"])
        if record.get("event") != "log" or not isinstance(record.get("metrics"), dict):
            return None
        metrics = flatten(record["metrics"])
        step = record.get("step")
        return metrics | {"step": metrics.get("global_step") if step is None else step}


def _flat_records(text: str, lines: list[str]) -> list[Record] | None:
    """The fast way, for a block in which every line is one record without nesting."""
    if (
        "[" in text
        or text.count("{") != len(lines)
        or text.count("}\n") != len(lines)
        or "json_logger" in text
    ):
        return None
    try:
        records = json.loads(f"[{','.join(lines)}]")
    except (ValueError, RecursionError):
        return None
    return (
        records
        if len(records) == len(lines) and all(type(item) is dict for item in records)
        else None
    )
