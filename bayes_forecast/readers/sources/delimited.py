"""CSV and its relatives, with any usual separator and anything above the header."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from bayes_forecast.errors import InputError
from bayes_forecast.readers.limits import MAX_LINE_LENGTH
from bayes_forecast.readers.names import Wanted, counted, is_summary, role_of, tidy_text
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Block, Table, header_score

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 50


@dataclass(frozen=True)
class Header:
    line: int
    text: str
    separator: str
    names: list[str]
    score: tuple[int, int]


def find_header(start: str, wanted: Wanted) -> Header | None:
    """The line near the top, and the separator, that give the most known column names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    lines = start.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    best = None
    for number, line in enumerate(lines, 1):
        following = next((later for later in lines[number:] if later.strip()), "")
        separators = [separator for separator in _SEPARATORS if separator in line]
        aligned = len(line.split()) == len(following.split()) > 1 and not set(following) & set(_SEPARATORS)
        for separator in separators or " " * aligned or ",":
            names = _split(line.lstrip("# "), separator)
            score = header_score(names, wanted)
            if score[0] and (best is None or score > best.score):
                best = Header(number, line, separator, [tidy_text(name) for name in names], score)
        if best and best.score[0] >= 3:
            break
    return best


def open_delimited(file: TextFile, header: Header, wanted: Wanted) -> Table:
    def blocks(positions: list[int]) -> Iterator[Block]:
        # Nothing appends to a plan or to events, and none of their rows may be dropped.
        return _Reading(file, header, positions).blocks(may_be_cut=wanted.losses)

    table = Table(file.origin, header.names, blocks, notes=file.notes)
    if header.line > 1:
        file.notes.append(f"Skipped {counted(header.line - 1, 'line')} above the header of {file.origin}.")
    if file.path.name == "metrics.csv" and {"epoch", "step"} <= set(header.names):
        table.stated["first_step"] = 0  # Lightning
    return table


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])


class _Reading:
    """One pass over the rows below the header."""

    def __init__(self, file: TextFile, header: Header, positions: list[int]) -> None:
        self.file, self.header, self.positions = file, header, positions
        self.width = len(header.names)
        self.skipped: list[int] = []
        self.short: list[int] = []

    def blocks(self, *, may_be_cut: bool) -> Iterator[Block]:
        previous = ""
        for line, text in self._texts():
            if not text.endswith("\n"):
                text, _, last = text.rpartition("\n")
                text += "\n" * bool(text)
                if may_be_cut and self._is_cut(last, previous + text):
                    self.file.notes.append(self.file.half_written())
                else:
                    text += last + "\n"
            if text := self._without_totals(text):
                yield self._regular(line, text) or self._irregular(line, text)
            previous = text[-(2**16) :]
        for rows, what in (
            (self.skipped, "Skipped {} of comments or repeated headers"),
            (self.short, "Took the missing cells as blank in {} shorter than the header"),
        ):
            if rows:
                place = f"first at {self.file.origin}, row {rows[0]}"
                self.file.notes.append(f"{what.format(counted(len(rows), 'row'))} ({place}).")

    def _texts(self) -> Iterator[tuple[int, str]]:
        """Blocks that do not end inside a quoted cell."""
        held, held_line = "", 0
        for line, text in self.file.blocks():
            if line <= self.header.line:
                pieces = text.split("\n", self.header.line - line + 1)
                line, text = self.header.line + 1, "".join(pieces[self.header.line - line + 1 :])
            held, held_line = held + text, held_line or line
            if held.count('"') % 2 == 0 or len(held) > MAX_LINE_LENGTH // 2:
                yield held_line, held
                held, held_line = "", 0
        if held:
            yield held_line, held

    def _without_totals(self, text: str) -> str:
        *above, last = text.rstrip(f"\n {self.header.separator}").rsplit("\n", 2)
        label, _, _ = last.partition(self.header.separator)
        if not above or not is_summary(label) or above[-1].startswith(label):
            return text
        self.file.notes.append(f"Left out the last row of {self.file.origin}, labelled {label!r}.")
        return "\n".join([*above, ""])

    def _is_cut(self, last: str, before: str) -> bool:
        """A file may end without a line end, so the last line is doubted only if it looks incomplete."""
        separator = self.header.separator
        cells = _split(last, separator)
        if not last.strip() or last.startswith(("#", "```")) or last.endswith('"'):
            return bool(last.count('"') % 2) and before.count('"') % 2 == 0
        earlier = [_split(line, separator) for line in before.split("\n")[-6:-1]]
        if last.count('"') % 2 or len(cells) < min([self.width, *map(len, filter(None, earlier))]):
            return True
        if len(cells) - 1 not in self.positions or not re.fullmatch(r"-?[\d.,]+(e[-+]?)?", cells[-1], re.I):
            return False
        decimals = [_decimals(row[-1]) for row in earlier if len(row) == len(cells) and row[-1]]
        lost_digits = bool(decimals) and min(decimals) >= max(4, _decimals(cells[-1]) + 2)
        is_metric = role_of(self.header.names[len(cells) - 1]) in (None, "value")
        return (is_metric and lost_digits) or not cells[-1][-1].isdigit()

    def _regular(self, line: int, text: str) -> Block | None:
        """The fast way, for a block in which every line is one full row."""
        separator = self.header.separator
        oddities = (f'{separator} "', self.header.text, "\n#", "```")
        if separator == " " or not self.positions or text[0] == "#" or any(odd in text for odd in oddities):
            return None
        names = [str(position) for position in self.positions]
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(text.encode()),
                arrow_csv.ReadOptions(
                    use_threads=False,
                    block_size=4 * len(text) + 1,
                    column_names=[str(position) for position in range(self.width)],
                ),
                arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(
                    include_columns=names,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != text.count("\n"):
            return None
        return Block(line + np.arange(len(table)), {int(name): table[name].combine_chunks() for name in names})

    def _irregular(self, line: int, text: str) -> Block:
        if self.header.separator == " ":
            text = "\n".join(part.strip() for part in text.split("\n"))
        reader = csv.reader(io.StringIO(text), delimiter=self.header.separator, skipinitialspace=True)
        rows, kept, next_row = [], [], line
        for cells in reader:
            row, next_row = next_row, line + reader.line_num
            if cells and cells[-1].endswith("\n") and next_row - row > 1 and text.count('"') % 2:
                raise InputError(f"{self.file.origin}, row {row} opens a quote that never closes. Close it.")
            if self._is_data(row, cells):
                rows.append(row)
                cells += [""] * (self.width - len(cells))
                kept.append([cells[position] or None for position in self.positions])
        columns = {
            position: pa.array([cells[index] for cells in kept], pa.string())
            for index, position in enumerate(self.positions)
        }
        return Block(np.array(rows, np.int64), columns)

    def _is_data(self, row: int, cells: list[str]) -> bool:
        if all(not cell.strip(" \t\0\x1a-:") for cell in cells):
            return False
        is_remark = cells[0].startswith(("# ", "```")) or (cells[0].startswith("#") and len(cells) != self.width)
        repeats_header = tidy_text(cells[0]) == self.header.names[0] and (
            [tidy_text(cell) for cell in cells] == self.header.names
        )
        if is_remark or repeats_header:
            self.skipped.append(row)
            return False
        if any(cell.strip() for cell in cells[self.width :]):
            raise InputError(
                f"{self.file.origin}, row {row} has {len(cells)} cells but the header has {self.width}. "
                f"Put quotes around cells that contain {self.header.separator!r}, or mend the row."
            )
        if len(cells) < self.width and self.header.names[-1]:
            self.short.append(row)
        return True


def _decimals(number: str) -> int:
    return len(number.replace(",", ".").partition(".")[2])
