"""JSON: a record on each line, or one document of records, pandas' layouts or a trainer's state."""

import re
import time
from collections.abc import Iterator, Mapping
from itertools import chain, pairwise
from typing import Any

import pandas as pd
from pydantic_core import from_json

from bayes_forecast.errors import InputError
from bayes_forecast.readers.names import is_loss, role_of, tidy_text, without_colour
from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import (
    MAX_EXTRA_COLUMNS,
    LeftOut,
    Table,
    frame_of,
    table_of,
    too_deep,
)
from bayes_forecast.readers.wanted import Wanted

type Json = Any

_REWRITE_SECONDS = 0.5  # a judgement: how long a trainer takes to write its state
_WRAPPERS = ("metrics", "summary", "config")
_RECORD_START = re.compile(r'\{\s*["}]')


def flatten(nested: Mapping[str, Json], prefix: str = "") -> dict[str, Json]:
    """Nested keys joined by slashes. Wrappers such as "metrics" add nothing to a name."""
    flat = {}
    for key, value in nested.items():
        if not isinstance(value, dict):
            flat[prefix + key] = value
        elif not prefix and key in _WRAPPERS:
            for name, inner in flatten(value).items():
                outer = nested.get(name)
                is_taken = not isinstance(outer, dict | None) and outer != inner
                flat[f"{key}/{name}" if is_taken else name] = inner
        else:
            flat |= flatten(value, f"{prefix}{key}/")
    return flat


def has_records(text: str) -> bool:
    """Whether some line is a whole record, and the text is not one document spread over lines."""
    if re.search(r'"tracker": ?"json_logger"', text):
        return True
    lines = [line.strip() for line in text.lstrip().split("\n", 50)[:50] if line.strip()]
    is_whole = [bool(_RECORD_START.match(line)) and line.endswith("}") for line in lines]
    return len(lines) > 1 and (is_whole[0] or (True, True) in pairwise(is_whole))


def open_json_lines(file: TextFile, wanted: Wanted) -> Table:
    table = Table(file.origin, pd.DataFrame(), unit="line")
    keys: dict[str, None] = {}
    frames = []
    for first, text in file.blocks():
        records = _records_by_line(table, first, without_colour(text), wanted)
        present = dict.fromkeys(chain.from_iterable(records.values()))
        keys |= present
        kept = wanted.columns_to_keep(keys, MAX_EXTRA_COLUMNS)
        present_and_kept = [key for key in kept if key in present]
        frames.append(frame_of(list(records.values()), list(records), present_and_kept))
    table.frame = pd.concat(frames)
    table.names = [tidy_text(key) for key in keys]
    is_typed = {"params", "total_flops"} & set(map(role_of, table.names))
    broken = [rows for rows in table.left_out if rows.cause == "unread_lines"]
    if broken and wanted.purpose != "live" and (is_typed or not wanted.reads_metrics):
        message = f"{table.place(broken[0].rows[0])} is not valid JSON. Mend it, or remove it."
        raise InputError(message, code="bad_json")  # only a log has reason to be torn
    has_levanters_means = any("/macro_loss" in name for name in table.names)
    if table.is_log or has_levanters_means or file.path.name == "eval_metrics.jsonl":
        table.stated["first_step"] = 0
    return table


def _records_by_line(table: Table, first: int, text: str, wanted: Wanted) -> dict[int, Json]:
    records = {}
    lines = text.split("\n")
    last = first + len(lines) - 1  # the line after the last break
    for number, line in enumerate(lines, first):
        start = line.find("{")
        if start < 0:
            if any(map(wanted.knows, re.findall(r'"([^"]+)":', line))):  # a record's torn end
                table.left_out.append(LeftOut("unread_lines", [number]))
            continue
        try:
            record = from_json(line[start:].rstrip(", \t"))
        except ValueError as problem:
            if "recursion limit" in str(problem):
                raise too_deep(table.place(number)) from None
            if number == last:  # a whole record closes its braces
                table.left_out.append(LeftOut("half_written", [number]))
            elif start == 0 or _RECORD_START.match(line, start):
                table.left_out.append(LeftOut("unread_lines", [number]))
            continue
        if record.get("tracker") == "json_logger":
            record = _from_levanter(table, record)
        elif line.count("{") > 1:
            record = flatten(record)
        if record:
            records[number] = record
    return records


def _from_levanter(table: Table, record: Json) -> Json:
    table.is_log = True
    if isinstance(record.get("hparams"), dict):
        config = flatten(record["hparams"])
        table.stated |= plan_in_config(config)
        batch = config.get("trainer/train_batch_size")
        if isinstance(batch, int) and batch > 0 and "sequence_length" in table.stated:
            table.stated.setdefault("batch_tokens", batch * table.stated["sequence_length"])
    if record.get("event") != "log" or not isinstance(record.get("metrics"), dict):
        return None
    metrics = flatten(record["metrics"])
    step = record.get("step")
    return metrics | {"step": metrics.get("global_step") if step is None else step}


def load_document(file: TextFile, *, retry: bool = True) -> Json:
    text = file.whole()
    try:
        return from_json(text)
    except ValueError as problem:
        cause = str(problem)
    if "recursion limit" in cause:
        raise too_deep(file.origin)
    # Trainers rewrite the file in place, so a fresh one may be caught half way.
    if retry and time.time() - file.path.stat().st_mtime < 10 * _REWRITE_SECONDS:
        time.sleep(_REWRITE_SECONDS)
        return load_document(file, retry=False)
    raise InputError(
        f"{file.origin} is not valid JSON: {cause}. Mend it, or try again if it is still being "
        "written.",
        code="bad_json",
    )


def open_json(origin: str, document: Json) -> Table:
    if isinstance(document, dict) and isinstance(document.get("log_history"), list):
        return _open_trainer_state(origin, document)
    return table_of(origin, list(_records(document, {})), "record")


def _open_trainer_state(origin: str, document: Json) -> Table:
    """Hugging Face's history. What `evaluate()` adds to a finished run may be of any data."""
    records: list[dict[str, Json]] = []
    left_out = []
    final_step = None
    at_last_step: set[str] = set()
    for row, entry in enumerate(document["log_history"], 1):
        record = flatten(entry) if isinstance(entry, dict) else {}
        step = record.get("step")
        if records and step != records[-1].get("step"):
            at_last_step = set()
        if record.pop("train_loss", None) is not None:  # the mean over all of training
            final_step = step
        if not record.get("num_input_tokens_seen"):  # stays 0 unless counting is switched on
            record.pop("num_input_tokens_seen", None)
        if step is not None and step == final_step:
            for key in [key for key in record if key in at_last_step and not role_of(key)]:
                left_out.append(LeftOut("second_value", [row], key))
                del record[key]
        at_last_step.update(record)
        records.append(record)
    table = table_of(origin, records, "record")
    table.is_log = True
    table.left_out = left_out
    table.stated = plan_in_config({"max_steps": document.get("max_steps")})
    return table


def _records(node: Json, shared: dict[str, Json]) -> Iterator[dict[str, Json]]:
    """Every row under `node`, each with the values that the levels above it give."""
    if isinstance(node, dict):
        yield from _records_in_object(node, shared)
    elif isinstance(node, list) and node and all(isinstance(row, list) for row in node):
        header, *rows = node
        if len(header) == 3 and not any(isinstance(cell, str) for cell in header):
            header = ["Wall time", "Step", "Value"]  # TensorBoard's download
            rows = node
        for row in rows:
            yield shared | dict(zip(map(str, header), row, strict=False))
    elif isinstance(node, list):
        for item in node:
            yield from _records(item, shared)


def _records_in_object(node: Json, shared: dict[str, Json]) -> Iterator[dict[str, Json]]:
    is_one_run = "summary" in node or "config" in node
    if not any(isinstance(value, dict | list) for value in node.values()):
        yield shared | node
    elif isinstance(node.get("columns"), list) and isinstance(node.get("data"), list):
        yield from _records([node["columns"], *node["data"]], shared)
    elif isinstance(node.get("schema"), dict) and "data" in node:
        yield from _records(node["data"], shared)
    elif all(isinstance(value, dict) for value in node.values()) and not is_one_run:
        yield from _records_by_label(node, shared)
    else:
        yield from _records_in_lists(flatten(node), shared)


def _records_in_lists(flat: Json, shared: dict[str, Json]) -> Iterator[dict[str, Json]]:
    """An object's lists are tables of records, or else the columns of one."""
    lists = {key: value for key, value in flat.items() if isinstance(value, list) and value}
    tables = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    shared = shared | {key: value for key, value in flat.items() if not isinstance(value, list)}
    for key, rows in tables.items():
        named = {"run": key.rpartition("/")[2]} if len(tables) > 1 else {}
        yield from _records(rows, named | shared)
    if tables:
        return
    if not any(map(_is_known, lists)):
        yield shared
        return
    # Nothing says which of a longer list's places a shorter one fills.
    for length in dict.fromkeys(len(cells) for key, cells in lists.items() if _is_known(key)):
        keys = [key for key, cells in lists.items() if len(cells) == length]
        for row in zip(*(lists[key] for key in keys), strict=True):
            yield shared | dict(zip(keys, row, strict=True))


def _records_by_label(node: Json, shared: dict[str, Json]) -> Iterator[dict[str, Json]]:
    if any(map(_is_known, node)):  # columns, each keyed by row
        for label in dict.fromkeys(chain.from_iterable(node.values())):
            yield shared | {key: column.get(label) for key, column in node.items()}
        return
    for label, item in node.items():
        yield from _records(item, shared if label.isdigit() else shared | {"run": label})


def _is_known(key: str) -> bool:
    return role_of(key) is not None or is_loss(key)
