"""What trainers print: lines with a step and `name: value`, `name=value` or `name value` pairs.

Lines that differ only in their digits have their fields at the same places, so each such shape is parsed once.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note
from bayes_forecast.readers.names import Wanted, fold, is_accuracy, is_loss, role_of, without_colour
from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Batch, Record, Table, collect
from bayes_forecast.runs.columns import Plan
from bayes_forecast.runs.numbers import parse_number

_ZEROS = str.maketrans("123456789", "0" * 9)
_WHOLE = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)"
_NUMBER = rf"[-+]?(?:(?:{_WHOLE}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf)\b)"
_WORD = r"(?!(?i:nan|inf)\b)[A-Za-z_][\w/.@()-]*+"
_STEP = re.compile(
    r"(?<![\w/])(?<!per )(?P<name>(?:(?:global|trainer|train|optimizer)[_/]?|global )*"
    r"(?:step|iter(?:ation|_num)?|(?:num_)?updates?|batch(?==\d+/)|s(?=:\d+ (?:t[er]l|eval):)))\b"
    rf"['\"]? *[:=#]? *\[?(?P<step>\d+(?:\.\d+)?k\b|{_WHOLE}(?!\.\d*[1-9]|[a-z]| ms\b))"
    rf"(?: *(?:/|of) *(?P<total_steps>\d+(?:\.\d+)?k\b|{_WHOLE}))?",
    re.I,
)
# Where a line has several counters, the first of these that fits counts the optimizer's steps.
_COUNTERS = ("global|optimizer|num_", "step", "")
_EVALUATION_PROGRESS = re.compile(
    r"\b(?:e?val|validat)(?!.*\b(?:at|after)\b)", re.I
)  # as in [Eval batch=10/10]
_EPOCH = re.compile(r"\bepoch['\"]? *[:=]? *\[?(\d+(?:\.\d+)?)", re.I)
_SET = re.compile(
    r"\b(?:(?:split|mode|stage)[:=] *(e?val\w*|test)\b|(?:dataset|eval_set|domain)[:=] *([\w./-]+))",
    re.I,
)
_PAIR = re.compile(
    rf"(?<![\w/.@=-])(?P<name>{_WORD}(?: {_WORD}){{0,4}})['\"]?(?: *[:=] *| +)['\"]?(?:tensor\()?"
    rf"(?P<value>{_NUMBER})(?P<unit>[A-Za-z]*)"
)
_LOSS_PAIR = re.compile(rf"loss\w*['\"]? *[:= ] *['\"]?{_NUMBER}", re.I)
_NOISE = re.compile(r"^(?:.*\b(?:INFO|DEBUG|WARNING|m?s|secs?|[GM]i?B|\w+/s(?:ec)?) )| value$")
_SPLIT = re.compile(
    r"(?<![\w/.-])(validation|validate|valid|val|evaluation|eval|test)(-[\w./-]+)?(?![\w/.])", re.I
)
_OWN_SPLIT = re.compile(r"train|(?<![a-z])e?val(?!ue)|test", re.I)
_SUMMARY = re.compile(r"best|final|last|min|max|mean|average", re.I)
_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?")
_COUNT = rf"({_WHOLE}(?:\.\d+)?(?: ?(?:[KMBGT]|million|billion)\b)?)"
# What a launch prints of its plan, under the names of a configuration. A small total_batch_size may be in sequences.
_SETTINGS = {
    name: re.compile(pattern.replace("{}", _COUNT).replace("{=}", r"[ .:=|]+"), re.I)
    for name, pattern in {
        "n_params": r"(?<!active )(?<!embedding )(?:number (?:of )?(?:trainable )?|total |num_)param(?:eter)?s{=}{}"
        r"|^total +: (\d{1,3}(?:,\d{3}){2,})$|size: {} total parameters",
        "n_params_in_billions": r"total number of parameters in billions{=}{}",
        "active_params": r"active(?: param(?:eter)?s)?{=}(\d{1,3}(?:,\d{3}){2,}|[\d.]+ ?[MB]\b)",
        "num_experts": r"\b(?:moe_)?num_experts{=}{}",
        "total_tokens": r"total number of training tokens{=}{}",
        "total_steps": r"total (?:optimization )?steps{=}{}",
        "warmup_steps": r"total steps \d+ \(warmup (\d+)\)",
        "batch_tokens": r"(?:tokens per (?:iteration will be|iteration|step|batch)){=}{}"
        r"|total_batch_size(?={=}[\d,]{5}){=}{}|{} tokens per (?:train )?step|total batch size {} =>",
        "batch_sequences": r"(?:global batch size|\b(?:global|train)_batch_size){=}{}",
        "sequence_length": r"(?:\bseq_length|sequence length|maximum context length){=}{}",
    }.items()
}
_ANY_SETTING = re.compile(r"param|total|active|expert|tokens per|batch.size|length", re.I)
_ABBREVIATIONS = {"trl": "train_loss", "tel": "val_loss"}  # llm.c
# Trainers whose metrics get the names that their trackers use, by a line that only they print.
_TRAINERS = {
    "megatron": (r"iteration +\d+/ *\d+ \| *consumed samples|lm loss", {}),
    "torchtitan": (
        r"step: +\d+ +loss: ",
        {"loss": "loss_metrics/global_avg_loss", "loss validate": "validation_metrics/loss"},
    ),
    "nanochat": (
        r"step \d+/\d+ \([\d.]+%\) \| loss: |Step \d+ \| Validation bpb",
        {"loss": "train/loss", "Validation bpb": "val/bpb"},
    ),
    "nanogpt": (
        r"step \d+: train loss [^,\n]+, val loss|iter \d+: loss ",
        {"train loss": "train/loss", "val loss": "val/loss", "loss": "batch loss"},
    ),
}


@dataclass
class _Shape:
    """Where lines of one shape hold what."""

    step: slice | None = None
    counter: str = ""  # what the line calls its step
    lesser: dict[str, slice] = field(
        default_factory=dict
    )  # its other counters, such as `iter` beside `step`
    fields: dict[str, slice] = field(default_factory=dict)
    planned: dict[str, slice] = field(default_factory=dict)
    may_set: bool = False  # whether it may print a setting
    is_special: bool = False  # whether its record needs `_Reading._amend`
    has_digits: bool = False  # in a name, which the shape therefore does not tell


def find_trainer(text: str, wanted: Wanted) -> str | None:
    """The trainer that printed this, "" for any other with steps and losses, or None."""
    start = 0
    while start < len(text):  # a piece at a time, since the first usually tells
        end = text.find("\n", start + 2**13) + 1 or len(text)
        piece, start = without_colour(text[start:end]), end
        if _STEP.search(piece):
            trainer = next(
                (name for name, (pattern, _) in _TRAINERS.items() if re.search(pattern, piece)), ""
            )
            if any(records for _, (_, records) in _Reading(trainer, wanted).batches(1, piece, {})):
                return trainer
    return None


def prints_a_loss(line: str) -> bool:
    return bool(_LOSS_PAIR.search(without_colour(line)))


def refuse_without_steps(file: TextFile) -> None:
    """Say so if the text prints losses, but no steps to place them."""
    lines = list(filter(prints_a_loss, file.start.splitlines()))
    if len(lines) > 1 and "'epoch':" in lines[0]:
        raise InputError(
            f"{file.origin} has the epochs that Hugging Face's Trainer prints, but no steps. Give the "
            "trainer_state.json in its output folder, or the folder itself.",
            code="no_steps",
        )
    if len(lines) > 1:
        raise InputError(
            f"{file.origin} prints losses but no steps, as in {lines[0].strip()[:80]!r}. Print the step on the same "
            "line, as in `step: 100 loss: 3.21`, or convert it to a CSV with step and loss columns.",
            code="no_steps",
        )


def open_console(file: TextFile, trainer: str, wanted: Wanted) -> list[Table]:
    """One table for each launch that printed settings of its own."""
    reading, tables = _Reading(trainer, wanted), []
    for launch, batches in groupby(reading.read(file), key=lambda pair: pair[0]):
        table = collect(
            file.origin, (batch for _, batch in batches), wanted, unit="line", is_log=True
        )
        table.stated = _plan(reading.settings[launch])
        tables.append(table)
    tables[0].notes = file.notes
    if reading.unplaced:
        text = (
            f"Left out the loss on line {reading.unplaced} of {file.origin}, which is above every step. A loss on a "
            "line of its own is placed at the step printed above it; if yours come first, print the step with them."
        )
        file.notes.append(Note(text, "unplaced_points"))
    return tables


def _plan(settings: dict[str, str]) -> Plan:
    plan = plan_in_config(settings)
    if settings.get("batch_sequences", "").isdigit() and "sequence_length" in plan:
        plan.setdefault("batch_tokens", int(settings["batch_sequences"]) * plan["sequence_length"])
    if {"total_tokens", "total_steps"} <= set(plan):
        plan.setdefault("batch_tokens", plan["total_tokens"] / plan["total_steps"])
    return plan


class _Reading:
    def __init__(self, trainer: str, wanted: Wanted) -> None:
        self.trainer, self.wanted = trainer, wanted
        self.names = _TRAINERS[trainer][1] if trainer else {}
        self.settings: list[dict[str, str]] = [{}]  # by launch
        self.step = ""  # the last one printed
        self.lesser: dict[
            str, tuple[str, str]
        ] = {}  # each other counter's last value, and the step beside it
        self.unplaced = 0  # the first line with a loss, if no step stands above it
        self.has_records = False  # in this launch

    def read(self, file: TextFile) -> Iterator[tuple[int, Batch]]:
        shapes: dict[str, _Shape] = {}
        for first, text in file.blocks():
            text = without_colour(text)
            if text.endswith("\n"):
                shapes = {}
            elif not self._is_whole(text, shapes):  # a number that was cut short still parses
                file.note_half_written()
                text = ""
            batch = self._columns(first, text, shapes)
            yield from [batch] if batch else self.batches(first, text, shapes)

    def _columns(
        self, first: int, text: str, shapes: dict[str, _Shape]
    ) -> tuple[int, Batch] | None:
        """The fast way, for a block of few shapes in which no line depends on another."""
        lines, keys = (
            pc.split_pattern(pa.array([part]), "\n").values
            for part in (text, text.translate(_ZEROS))
        )
        keys = keys.dictionary_encode()
        if len(keys.dictionary) > len(lines) / 20:
            return None
        codes = keys.indices.to_numpy()
        groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
        found = [self._parse(lines[rows[0]].as_py()) for rows in groups]
        shapes.update(zip(keys.dictionary.to_pylist(), found, strict=True))
        is_plain = not any(
            s.may_set or s.is_special or s.has_digits or (s.fields and not s.step) for s in found
        )
        if (
            not is_plain
            or self.lesser
            or any(s.lesser for s in found)
            or not any(shape.fields for shape in found)
        ):
            return None
        pieces, planned = [], None
        for rows, shape in sorted(zip(groups, found, strict=True), key=lambda pair: pair[0][-1]):
            last = lines[rows[-1]].as_py()
            self.step = last[shape.step] if shape.step else self.step
            if shape.step and shape.fields:
                own, places = lines.take(rows), {"step": shape.step} | shape.fields
                cells = {
                    name: pc.utf8_slice_codeunits(own, at.start, at.stop)
                    for name, at in places.items()
                }
                pieces.append(pa.table({"": first + rows} | cells))
                planned = (last, shape) if shape.planned else planned
        table = pa.concat_tables(pieces, promote_options="default").sort_by("")
        return self._finish((table[""].to_numpy(), table.drop_columns("")), planned)

    def batches(
        self, first: int, text: str, shapes: dict[str, _Shape]
    ) -> Iterator[tuple[int, Batch]]:
        """The records in a block, with the number of their launch."""
        numbers: list[int] = []
        records: list[Record] = []
        planned = None
        lines = zip(text.split("\n"), text.translate(_ZEROS).split("\n"), strict=True)
        for number, (line, key) in enumerate(lines, first):
            shape = shapes.get(key)
            if shape is None or shape.has_digits:
                shape = shapes[key] = self._parse(line)
            if shape.step:
                self.step = (
                    self._count(line, shape.step, shape)
                    if shape.lesser or self.lesser
                    else line[shape.step]
                )
            if shape.fields and not self.step:
                self.unplaced = self.unplaced or number
            elif shape.fields:
                record = {"step": self.step}
                for name, place in shape.fields.items():
                    record[name] = line[place]
                numbers.append(number)
                records.append(self._amend(record) if shape.is_special else record)
                planned = (line, shape) if shape.planned else planned
            elif shape.may_set:
                found = {name: pattern.search(line) for name, pattern in _SETTINGS.items()}
                printed = {
                    name: next(filter(None, match.groups()))
                    for name, match in found.items()
                    if match
                }
                changes = any(
                    self.settings[-1].get(name, value) != value for name, value in printed.items()
                )
                if changes and (records or self.has_records):
                    yield self._finish((numbers, records), planned)
                    numbers, records, planned, self.has_records = [], [], None, False
                    self.settings.append(dict(self.settings[-1]))
                self.settings[-1] |= printed
        yield self._finish((numbers, records), planned)

    def _count(self, line: str, place: slice, shape: _Shape) -> str:
        """The optimizer's step. A line with only a lesser counter is placed by the last one that had both."""
        if shape.counter in self.lesser:
            now, then, step = map(parse_number, (line[place], *self.lesser[shape.counter]))
            return str(int(step + (now - then) // max(round(then / max(step, 1)), 1)))
        self.lesser |= {name: (line[at], line[place]) for name, at in shape.lesser.items()}
        return line[place]

    def _finish(self, batch: Batch, planned: tuple[str, _Shape] | None) -> tuple[int, Batch]:
        if planned:
            self.settings[-1] |= {
                name: planned[0][place] for name, place in planned[1].planned.items()
            }
        self.has_records = self.has_records or len(batch[0]) > 0
        return len(self.settings) - 1, batch

    def _amend(self, record: dict[str, str]) -> dict[str, str]:
        if (
            self.trainer == "nanochat"
        ):  # training steps count from 0, while an evaluation gives the steps done
            return record | {"step": str(int(record["step"]) + 1)}
        return {"step": "", "lm loss": "nan"} | record  # Megatron leaves out a loss that is NaN

    def _parse(self, line: str) -> _Shape:
        line, shape = line[:4000], _Shape()
        counters = list(_STEP.finditer(line))
        step = next(
            (one for kind in _COUNTERS for one in counters if re.search(kind, one["name"], re.I)),
            None,
        )
        if step:
            shape.step, shape.counter = slice(*step.span("step")), fold(step["name"])
            shape.lesser = {fold(one["name"]): slice(*one.span("step")) for one in counters}
            del shape.lesser[shape.counter]
            shape.planned = (
                {"total_steps": slice(*step.span("total_steps"))} if step["total_steps"] else {}
            )
            pairs = list(_PAIR.finditer(_STEP.sub(lambda one: "|" * len(one[0]), line)))
        else:  # a loss on a line of its own belongs to the step printed above it
            alone = (
                None
                if self.trainer
                else _PAIR.fullmatch(line, len(line) - len(line.lstrip()), len(line.rstrip()))
            )
            pairs = [alone] if alone and not _SUMMARY.search(alone["name"]) else []
        metrics, others = self._fields(line, pairs)
        is_megatron = self.trainer == "megatron" and bool(shape.planned) and "|" in line
        if not metrics and not is_megatron:
            if step and shape.planned and _EVALUATION_PROGRESS.search(line[: step.start()]):
                return _Shape()
            return _Shape(shape.step, shape.counter, may_set=bool(_ANY_SETTING.search(line)))
        if "total_weights" in others and all(
            name == "loss" for name in metrics
        ):  # MaxText's tokens in a step
            shape.planned["batch_tokens"] = others["total_weights"]
        shape.fields = metrics | {
            name: place for name, place in others.items() if name != "total_weights"
        }
        shape.fields |= {"epoch": slice(*epoch.span(1))} if (epoch := _EPOCH.search(line)) else {}
        time = _TIME.search(line) if self.wanted.purpose == "live" else None
        shape.fields |= {"timestamp": slice(*time.span())} if time else {}
        shape.is_special = is_megatron or (self.trainer == "nanochat" and "train/loss" in metrics)
        shape.has_digits = any(letter.isdigit() for name in metrics for letter in name)
        return shape

    def _fields(
        self, line: str, pairs: list[re.Match[str]]
    ) -> tuple[dict[str, slice], dict[str, slice]]:
        """The places of a line's metrics, and of the other numbers that matter."""
        metrics, others, split = {}, {}, None
        sets = _SET.findall(line) if pairs else []
        subset = "".join(f" {name}" for _, name in sets if name)
        for pair in (pair for pair in pairs if not pair["unit"]):
            name, place = _NOISE.sub("", pair["name"]), slice(*pair.span("value"))
            name = _ABBREVIATIONS.get(name, name)
            is_axis = role_of(name) in ("tokens", "samples", "lr") and len(name) > 1
            if is_axis or name == "total_weights" or name in dict(self.wanted.columns).values():
                others[name] = place
            elif is_loss(name) or is_accuracy(name) or self._is_named(name):
                if (
                    split is None
                ):  # as in "validation-web loss at iteration 100 on test set | lm loss value: 3.5"
                    words = _SPLIT.findall(line, 0, pair.start()) or [
                        (word, "") for word, _ in sets if word
                    ]
                    split = (
                        f" {words[-1][0].lower()}{max(ending for _, ending in words)}"
                        if words
                        else ""
                    )
                name += "" if _OWN_SPLIT.search(name) else split
                name += subset if _OWN_SPLIT.search(name) and "train" not in name.lower() else ""
                metrics[self.names.get(name, name)] = place
        repeats = [
            name
            for name in metrics
            if re.search("ppl|perplex", name, re.I) and not self._is_named(name)
        ]
        if len(repeats) < len(metrics):  # a perplexity beside its loss is not another metric
            metrics = {name: place for name, place in metrics.items() if name not in repeats}
        return metrics, others

    def _is_named(self, name: str) -> bool:
        """By name, not by a glob: most of what a line holds is no metric."""
        return fold(name) in map(
            fold, (self.wanted.metric or self.wanted.expected or "", *self.wanted.also)
        )

    def _is_whole(self, line: str, shapes: dict[str, _Shape]) -> bool:
        """Whether a last line without its line break is as long as the earlier ones like it."""
        shape = self._parse(line)
        if any(
            place.stop == len(line) and line[place].isdigit() for place in shape.fields.values()
        ):
            return False
        own, *earlier = (
            re.sub(r"(?<![.0+-]) *0++(?!$)", "0", key).rstrip()
            for key in (line.translate(_ZEROS), *shapes)
        )
        return not own or {other for other in earlier if other.startswith(own)} == {own}
