"""One JSON document: records, any of pandas' layouts, runs by name, or Hugging Face's trainer state."""

import json
import time
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from bayes_forecast.errors import InputError
from bayes_forecast.readers.names import Wanted, is_loss, role_of
from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.sources.json_text import flatten, parse
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Record, Table, batches_of, collect

_REWRITE_SECONDS = 0.5


def open_json(file: TextFile, wanted: Wanted) -> Table:
    document = _load(file)
    is_trainer_state = isinstance(document, dict) and isinstance(document.get("log_history"), list)
    records = _history(document["log_history"]) if is_trainer_state else _records(document, {})
    table = collect(file.origin, batches_of(enumerate(records, 1)), wanted, unit="record", is_log=is_trainer_state)
    table.notes = file.notes
    if is_trainer_state:
        table.stated = plan_in_config({"max_steps": document.get("max_steps")})
    return table


def _load(file: TextFile, *, retry: bool = True) -> Any:
    try:
        return parse(file.whole(), file.origin)
    except InputError:
        raise
    except ValueError as problem:
        # Trainers rewrite the file in place, so a fresh one may be caught half way.
        if retry and time.time() - file.path.stat().st_mtime < 10 * _REWRITE_SECONDS:
            time.sleep(_REWRITE_SECONDS)
            return _load(file, retry=False)
        cause = str(problem)
        if isinstance(problem, json.JSONDecodeError):
            cause = f"{problem.msg.removesuffix(' at')} at line {problem.lineno}, column {problem.colno}"
        raise InputError(
            f"{file.origin} is not valid JSON: {cause}. Mend it, or try again if it is still being written."
        ) from None


def _history(entries: list[Any]) -> Iterator[Record]:
    for entry in entries:
        record = flatten(entry) if isinstance(entry, dict) else {}
        record.pop("train_loss", None)  # the mean over all of training, not a point of the curve
        if not record.get("num_input_tokens_seen"):  # stays 0 unless counting is switched on
            record.pop("num_input_tokens_seen", None)
        yield record


def _records(node: Any, shared: Record) -> Iterator[Record]:
    """Every row under `node`, each with the values that the levels above it give."""
    if isinstance(node, list):
        if node and all(isinstance(row, list) for row in node):
            is_download = len(node[0]) == 3 and not any(isinstance(cell, str) for cell in node[0])
            header, rows = (["Wall time", "Step", "Value"], node) if is_download else (node[0], node[1:])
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
    if all(isinstance(value, dict) for value in node.values()) and not {"summary", "config"} & set(node):
        yield from _records_by_label(node, shared)
        return
    flat = flatten(node)
    lists = {key: value for key, value in flat.items() if isinstance(value, list) and value}
    tables = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    shared = shared | {key: value for key, value in flat.items() if not isinstance(value, list)}
    if tables:
        for key, rows in tables.items():
            yield from _records(rows, ({"run": key.rpartition("/")[2]} if len(tables) > 1 else {}) | shared)
    elif any(role_of(key) or is_loss(key) for key in lists):
        longest = max(map(len, lists.values()))
        columns = {key: cells for key, cells in lists.items() if len(cells) == longest or role_of(key) or is_loss(key)}
        yield from (shared | dict(zip(columns, row, strict=True)) for row in zip_longest(*columns.values()))
    else:
        yield shared


def _records_by_label(node: dict[str, Record], shared: Record) -> Iterator[Record]:
    if any(role_of(key) or is_loss(key) for key in node):  # columns, each keyed by row
        labels = dict.fromkeys(label for column in node.values() for label in column)
        yield from (shared | {key: column.get(label) for key, column in node.items()} for label in labels)
    else:
        for label, item in node.items():
            yield from _records(item, shared if label.isdigit() else shared | {"run": label})
