"""JSON Lines: a tidy table, a history dump, or Levanter's logs with other lines between the records."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise

from bayes_forecast.errors import InputError
from bayes_forecast.readers.names import Wanted, counted
from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.sources.json_text import flatten, parse
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Batch, Plan, Record, Table, collect


def has_records(text: str) -> bool:
    """Whether some line is a whole record, and the text is not one document spread over lines."""
    if re.search(r'"tracker": ?"json_logger"', text):
        return True
    lines = [line.strip() for line in text.lstrip().split("\n", 50)[:50]]
    whole = [line.startswith("{") and line.endswith("}") for line in lines if line]
    return len(whole) > 1 and (whole[0] or (True, True) in pairwise(whole))


def open_json_lines(file: TextFile, wanted: Wanted) -> Table:
    reading = _Reading(file)
    table = collect(file.origin, reading.batches(), wanted, unit="line", is_log=False)
    table.is_log, table.stated, table.notes = reading.is_levanter, reading.stated, file.notes
    is_evaluation = file.path.name == "eval_metrics.jsonl" or any("/macro_loss" in n for n in table.header)
    if reading.is_levanter or is_evaluation:
        table.stated["first_step"] = 0
    for (count, first), what in ((reading.broken, "of broken JSON"), (reading.other, "without a record")):
        if count:
            table.notes.append(f"Skipped {counted(count, 'line')} {what} (first at {file.origin}, line {first}).")
    return table


class _Reading:
    def __init__(self, file: TextFile) -> None:
        self.file = file
        self.is_levanter = False
        self.stated: Plan = {}
        self.broken = self.other = (0, 0)  # how many such lines, and the first

    def batches(self) -> Iterator[Batch]:
        for first, text in self.file.blocks():
            lines = text.removesuffix("\n").split("\n")
            if records := _flat_records(text, lines):
                yield range(first, first + len(lines)), records
                continue
            found = [(n, self._record(n, line, text[-1] == "\n")) for n, line in enumerate(lines, first)]
            yield [number for number, record in found if record], [record for _, record in found if record]

    def _record(self, number: int, line: str, complete: bool) -> Record | None:
        start = line.find("{")
        if start < 0 or not line[start + 1 :].lstrip().startswith(('"', "}")):
            if line.strip():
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
                self.file.notes.append(self.file.half_written())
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
    if "[" in text or text.count("{") != len(lines) or text.count("}\n") != len(lines) or "json_logger" in text:
        return None
    try:
        records = json.loads(f"[{','.join(lines)}]")
    except (ValueError, RecursionError):
        return None
    return records if len(records) == len(lines) and all(type(item) is dict for item in records) else None
