"""What trainers print, as a table for each launch.

Lines that differ only in their digits have their fields at the same places, so each such shape is
parsed once.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.readers.cells import parse_printed
from bayes_forecast.readers.names import fold, role_of, split_unit, without_colour
from bayes_forecast.readers.sources.console_lines import (
    COUNTER,
    SETTING,
    TOKENS_APART,
    Line,
    counter_rank,
    parse_line,
    prints_a_loss,
    trainer_of,
)
from bayes_forecast.readers.sources.console_settings import (
    may_print_settings,
    plan_of,
    printed_settings,
)
from bayes_forecast.readers.sources.text import RECENT_LINES, TextFile, is_half_written
from bayes_forecast.readers.table import LOGGED_NAN, LeftOut, Table
from bayes_forecast.readers.wanted import Wanted, how_to_name

_ZEROS = str.maketrans("123456789", "0" * 9)
_WORD_WITH_DIGITS = re.compile(r"(?<![\w.])[A-Za-z_][\w./-]*\d")
_BETWEEN_CELLS = re.compile(r"[\s:=|]+")
_ANY_NUMBER = re.compile(r"[-+]?\d[\d.,]*(?:e[-+]?\d+)?[KMBGT]?|nan|inf", re.I)
_SEARCHED_FOR_ITS_LIKE = 25 * RECENT_LINES  # evaluations are printed far apart


@dataclass
class _Records:
    """The cells of the lines that have the same fields."""

    rows: list[int] = field(default_factory=list)
    cells: list[tuple[str, ...]] = field(default_factory=list)


@dataclass
class _Shape:
    line: Line
    records: _Records | None = None
    take_cells: Callable[[str], tuple[str, ...]] = tuple
    take_names: Callable[[str], object] | None = None  # if a metric's name has digits
    may_print_settings: bool = False


def find_trainer(text: str, wanted: Wanted) -> str | None:
    """The trainer that printed this, "" for any other with steps and metrics, or None."""
    text = without_colour(text)
    has_step = False
    shapes = dict(zip(text.translate(_ZEROS).split("\n"), text.split("\n"), strict=True))
    for example in shapes.values():
        line = parse_line(example, "", wanted)
        has_step = has_step or line.has_step
        if has_step and line.metrics:
            return trainer_of(text)
    return None


def refuse_without_steps(origin: str, text: str) -> None:
    """Say so if the text prints losses, but no steps to place them."""
    lines = list(filter(prints_a_loss, without_colour(text).splitlines()))
    if len(lines) > 1 and "'epoch':" in lines[0]:
        raise InputError(
            f"{origin} has the epochs that Hugging Face's Trainer prints, but no steps. Give the "
            "trainer_state.json in its output folder, or the folder itself.",
            code="no_steps",
        )
    if len(lines) > 1:
        raise InputError(
            f"{origin} prints losses but no steps. Print the step on the same line, as in "
            "`step: 100 loss: 3.21`, or convert it to a CSV with step and loss columns. If the "
            f"step has another name, say so with {how_to_name('step')}.",
            code="no_steps",
        )


def open_console(file: TextFile, trainer: str, wanted: Wanted) -> list[Table]:
    """One table for each launch that printed settings of its own."""
    reading = _Reading(trainer, wanted)
    frames = [reading.frame(first, without_colour(text)) for first, text in file.blocks()]
    frame = pd.concat(frames).sort_index()
    frame = _with_steps(frame, trainer, wanted)
    frame = frame[frame[list(reading.metrics)].notna().any(axis=1)]
    tables = []
    ends = [*list(reading.launches)[1:], np.inf]
    for (start, settings), end in zip(reading.launches.items(), ends, strict=True):
        own = frame[(frame.index >= start) & (frame.index < end)]
        for name in [name for name in own if name.startswith(SETTING)]:
            for value in own.pop(name).dropna().tail(1):
                settings[name.removeprefix(SETTING)] = f"{value:.0f}"
        table = Table(file.origin, own, unit="line", is_log=True, stated=plan_of(settings))
        tables.append(table)
    tables[-1].left_out = reading.left_out()
    return tables


def _with_steps(frame: pd.DataFrame, trainer: str, wanted: Wanted) -> pd.DataFrame:
    """The optimizer's step of each line: its own, or else that printed above it."""
    names = [name.removeprefix(COUNTER) for name in frame if name.startswith(COUNTER)]
    names.sort(key=lambda name: counter_rank(name, wanted))
    steps = pd.Series(np.nan, frame.index)
    for name in names:
        counts = frame.pop(COUNTER + name)
        # A line with only a lesser counter is placed by the last line that had both.
        has_both = counts.notna() & steps.notna()
        count_then = counts.where(has_both).ffill()
        step_then = steps.where(has_both).ffill()
        lone = steps[steps.notna() & ~has_both]
        misnamed = _lesser_counts(lone, step_then.loc[lone.index], count_then.loc[lone.index])
        steps.loc[misnamed] = step_then.loc[misnamed]
        per_step = (count_then / step_then.clip(lower=1)).round().clip(lower=1)
        converted = step_then + (counts - count_then) // per_step
        steps = steps.fillna(converted).fillna(counts)
    steps = steps.ffill()
    # These count training steps from 0, while their evaluations give the steps done.
    training = {"nanochat": "train/loss"}.get(trainer, f"{SETTING}batch_tokens")
    if training in frame:
        is_training = frame[training].notna()
        if trainer == "nanochat" or (steps[is_training] == 0).any():
            steps = steps.mask(is_training, steps + 1)
    is_as_told = wanted.step_key and fold(wanted.step_key) in names
    frame[wanted.step_key if is_as_told else "step"] = steps
    return _with_tokens_apart(frame, steps)


def _lesser_counts(lone: pd.Series, step_then: pd.Series, count_then: pd.Series) -> pd.Index:
    """The lines whose `step` as a rule repeats the iteration above, as TinyLlama's does."""
    is_apart = (lone - step_then).abs() > 1
    is_repeat = is_apart & ((lone - count_then).abs() <= 1)
    return lone.index[is_repeat & (is_repeat.sum() > is_apart.sum() / 2)]


def _with_tokens_apart(frame: pd.DataFrame, steps: pd.Series) -> pd.DataFrame:
    """A count of tokens that has a line of its own holds for the other lines of its step."""
    names = [name for name in frame if name.startswith(TOKENS_APART)]
    if not names:
        return frame
    counts = pd.Series(np.nan, frame.index)
    for name in names:
        counts = counts.fillna(frame.pop(name) * split_unit(name.removeprefix(TOKENS_APART))[1])
    visits = (steps != steps.shift()).cumsum()
    counts = counts.where(steps.notna()).groupby(visits).transform("first")
    has_own = {"tokens", "total_tokens"} & set(map(role_of, frame))
    if counts.nunique() > 1 and not has_own:  # one that never changes is a setting
        frame["tokens"] = counts
    return frame


class _Reading:
    def __init__(self, trainer: str, wanted: Wanted) -> None:
        self.trainer = trainer
        self.wanted = wanted
        self.shapes: dict[object, _Shape] = {}
        self.records: dict[tuple[tuple[str, ...], tuple[str, ...]], _Records] = {}
        self.metrics: dict[str, None] = {}
        self.unread: dict[str, list[int]] = {}
        self.half_written: list[LeftOut] = []
        self.launches: dict[int, dict[str, str]] = {0: {}}  # their settings, by first line
        self.last_record = 0

    def left_out(self) -> list[LeftOut]:
        unread = [LeftOut("unread_lines", rows, metric) for metric, rows in self.unread.items()]
        return unread + self.half_written

    def frame(self, first: int, text: str) -> pd.DataFrame:
        """The fields in a block of lines, by line number."""
        lines = text.split("\n")
        if not lines[-1].strip() or self._is_cut(lines, first):
            lines.pop()
        keys = text.translate(_ZEROS).split("\n")
        self.shapes = self.shapes if len(self.shapes) < len(lines) else {}
        for number, (line, key) in enumerate(zip(lines, keys, strict=False), first):
            shape = self.shapes.get(key) or self._new_shape(key, line)
            if shape.take_names:
                named = (key, shape.take_names(line))
                shape = self.shapes.get(named) or self._new_shape(named, line)
            if shape.records:
                shape.records.rows.append(number)
                shape.records.cells.append(shape.take_cells(line))
            if shape.line.metrics:
                self.last_record = number
            elif shape.may_print_settings:
                self._take_settings(number, printed_settings(line))
            for metric in shape.line.unread:
                self.unread.setdefault(metric, []).append(number)
        frames = [self._emptied(*names, records) for names, records in self.records.items()]
        return pd.concat(frames) if frames else pd.DataFrame()

    def _new_shape(self, key: object, text: str) -> _Shape:
        line = parse_line(text, self.trainer, self.wanted)
        shape = _Shape(line, may_print_settings=may_print_settings(text) and not line.failed)
        self.metrics |= dict.fromkeys(line.metrics + line.failed)
        if line.fields:
            names = (tuple(line.fields), tuple(line.failed))
            shape.records = self.records.setdefault(names, _Records())
            shape.take_cells = itemgetter(*line.fields.values(), slice(0))  # always a tuple
        if re.search(r"\d", "".join(line.metrics + line.unread)):
            words = [slice(*word.span()) for word in _WORD_WITH_DIGITS.finditer(text)]
            shape.take_names = itemgetter(*words, slice(0))
        self.shapes[key] = shape
        return shape

    def _emptied(
        self, fields: tuple[str, ...], failed: tuple[str, ...], records: _Records
    ) -> pd.DataFrame:
        columns: dict[str, object] = dict.fromkeys(failed, LOGGED_NAN)
        for name, cells in zip(fields, zip(*records.cells, strict=True), strict=False):
            texts = pd.Series(cells, dtype="str")
            columns[name] = texts.array if name == "timestamp" else parse_printed(texts)
        frame = pd.DataFrame(columns, index=np.array(records.rows, int))
        records.rows.clear()
        records.cells.clear()
        return frame

    def _take_settings(self, number: int, printed: dict[str, str]) -> None:
        """A setting that changes after a launch has logged begins another launch."""
        start = max(self.launches)
        settings = self.launches[start]
        has_changed = any(settings.get(name, value) != value for name, value in printed.items())
        if has_changed and self.last_record > start:
            settings = self.launches[number] = dict(settings)
        settings |= printed

    def _is_cut(self, lines: list[str], first: int) -> bool:
        """A program ends every line that it prints, so one without its end is likely cut."""
        last = _BETWEEN_CELLS.split(lines[-1].lstrip())
        beginning = _skeleton(last[:-1])
        recent = [_BETWEEN_CELLS.split(line.lstrip()) for line in lines[-_SEARCHED_FOR_ITS_LIKE:-1]]
        alike = [cells for cells in recent if _skeleton(cells[: len(last) - 1]) == beginning]
        if not is_half_written(last, alike[-RECENT_LINES:], live=True):
            return False
        line = parse_line(lines[-1], self.trainer, self.wanted)
        for metric in line.metrics + line.unread:
            self.half_written.append(LeftOut("half_written", [first + len(lines) - 1], metric))
        return True


def _skeleton(cells: list[str]) -> list[str]:
    return [_ANY_NUMBER.sub("0", cell) for cell in cells]
