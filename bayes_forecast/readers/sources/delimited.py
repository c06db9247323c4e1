"""CSV and its relatives, with any usual separator and anything above the header."""

import csv
import io
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted
from bayes_forecast.readers.names import LABELS, Wanted, is_summary, tidy_text
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import MAX_LINE_LENGTH, Block, Table, header_score
from bayes_forecast.runs.numbers import parse_number

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 50
_RECENT_ROWS = 20  # against which a last line without its line break is judged


@dataclass(frozen=True)
class Header:
    line: int
    text: str
    separator: str
    names: list[str]
    score: tuple[int, int]
    following: str  # the next line that is not blank

    @property
    def fits(self) -> bool:
        """Whether the next line has a cell for each name."""
        return not self.following or len(_split(self.following, self.separator)) == len(self.names)

    @property
    def heads_numbers(self) -> bool:
        """Whether it has names only, above a row with some number."""
        is_number = [
            [_number(cell) >= 0 for cell in row]
            for row in (self.names, _split(self.following, self.separator))
        ]
        return self.fits and not any(is_number[0]) and any(is_number[1])


def find_header(start: str, wanted: Wanted) -> Header | None:
    """The line near the top, and the separator, that give the most known column names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    lines = start.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    best = None
    for number, line in enumerate(lines, 1):
        following = next((later for later in lines[number:] if later.strip()), "")
        separators = [separator for separator in _SEPARATORS if separator in line]
        aligned = len(line.split()) == len(following.split()) > 1 and not set(following) & set(
            _SEPARATORS
        )
        for separator in separators or " " * aligned or ",":
            names = _split(line.lstrip("# "), separator)
            score = header_score(names, wanted)
            header = Header(
                number, line, separator, [tidy_text(name) for name in names], score, following
            )
            is_possible = score[0] or (number == 1 and separators and header.heads_numbers)
            if is_possible and (best is None or score > best.score):
                best = header
        if best and best.score[0] >= 3:
            break
    return best


def open_delimited(file: TextFile, header: Header, wanted: Wanted) -> Table:
    def blocks(positions: list[int]) -> Iterator[Block]:
        return _Reading(file, header, positions, wanted).blocks()

    table = Table(file.origin, header.names, blocks, notes=file.notes)
    if header.line > 1:
        text = f"Skipped {counted(header.line - 1, 'line')} above the header of {file.origin}."
        file.notes.append(Note(text, "title_rows"))
    if file.path.name == "metrics.csv" and {"epoch", "step"} <= set(header.names):
        table.stated["first_step"] = 0  # Lightning
    return table


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])


class _Reading:
    """One pass over the rows below the header."""

    def __init__(
        self, file: TextFile, header: Header, positions: list[int], wanted: Wanted
    ) -> None:
        self.file, self.header, self.positions, self.wanted = file, header, positions, wanted
        self.width = len(header.names)
        self.skipped: list[int] = []
        self.short: list[int] = []

    def blocks(self) -> Iterator[Block]:
        previous = ""
        for line, text in self._texts():
            if not text.endswith("\n"):
                text, _, last = text.rpartition("\n")
                text += "\n" * bool(text)
                # Nothing appends to a plan or to events, and none of their rows may be dropped.
                if self.wanted.losses and self._is_cut(last, previous + text):
                    self.file.note_half_written()
                else:
                    text += last + "\n"
            text = self._without_totals(text)
            if text:
                yield self._regular(line, text) or self._irregular(line, text)
            previous = text if len(text) < 2**16 else text[-(2**16) :].partition("\n")[2]
        for rows, what, code in (
            (self.skipped, "Skipped {} of comments or repeated headers", "skipped_lines"),
            (
                self.short,
                "Took the missing cells as blank in {} shorter than the header",
                "short_rows",
            ),
        ):
            if rows:
                place = f"first at {self.file.origin}, row {rows[0]}"
                self.file.notes.append(
                    Note(f"{what.format(counted(len(rows), 'row'))} ({place}).", code)
                )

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
        self.file.notes.append(
            Note(f"Left out the last row of {self.file.origin}, labelled {label!r}.", "totals_row")
        )
        return "\n".join([*above, ""])

    def _is_cut(self, last: str, before: str) -> bool:
        """A file may end without a line break, so its last line is doubted only if it contradicts those before."""
        if last.endswith("\ufffd"):  # part of a character
            return True
        if last.count('"') % 2:
            return before.count('"') % 2 == 0
        if not last.strip() or last.startswith(("#", "```")):
            return False
        cells = _split(last, self.header.separator)
        rows = (_split(line, self.header.separator) for line in before.split("\n")[-_RECENT_ROWS:])
        earlier = [row for row in rows if any(row)]
        if len(cells) < min([self.width, *map(len, earlier[-5:])]):
            return not is_summary(cells[0])
        at = len(cells) - 1
        if last.endswith(('"', " ")) or at not in self.positions or is_summary(cells[0]):
            return False
        roles = self.wanted.find_roles(self.file.origin, self.header.names)
        role = next((role for role, position in roles.items() if position == at), "value")
        if role == "run":
            return self.wanted.purpose == "live" and _is_prefix(
                cells[at], [row[-1] for row in earlier]
            )
        keys = [
            roles[name]
            for name in ("run", "params", "total_flops", "metric")
            if roles.get(name, at) < at
        ]
        alike = [
            row[at].strip()
            for row in earlier
            if len(row) > at and all(row[key] == cells[key] for key in keys)
        ]
        if self.wanted.purpose != "live":
            return _contradicts(cells[at].strip(), alike, role)
        column = alike or [row[at].strip() for row in earlier if len(row) > at]
        return _contradicts(cells[at].strip(), alike, role) or _is_shorter(
            cells[at].strip(), column, role
        )

    def _regular(self, line: int, text: str) -> Block | None:
        """The fast way, for a block in which every line is one full row."""
        separator = self.header.separator
        oddities = (f'{separator} "', self.header.text, "\n#", "```")
        if (
            separator == " "
            or not self.positions
            or text[0] == "#"
            or any(odd in text for odd in oddities)
        ):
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
        return Block(
            line + np.arange(len(table)),
            {int(name): table[name].combine_chunks() for name in names},
        )

    def _irregular(self, line: int, text: str) -> Block:
        if self.header.separator == " ":
            text = "\n".join(part.strip() for part in text.split("\n"))
        reader = csv.reader(
            io.StringIO(text), delimiter=self.header.separator, skipinitialspace=True
        )
        rows, kept, next_row = [], [], line
        for cells in reader:
            row, next_row = next_row, line + reader.line_num
            if cells and cells[-1].endswith("\n") and next_row - row > 1 and text.count('"') % 2:
                message = (
                    f"{self.file.origin}, row {row} opens a quote that never closes. Close it."
                )
                raise InputError(message, code="open_quote")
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
        is_remark = cells[0].startswith(("# ", "```")) or (
            cells[0].startswith("#") and len(cells) != self.width
        )
        repeats_header = tidy_text(cells[0]) == self.header.names[0] and (
            [tidy_text(cell) for cell in cells] == self.header.names
        )
        if is_remark or repeats_header:
            self.skipped.append(row)
            return False
        if any(cell.strip() for cell in cells[self.width :]):
            raise InputError(
                f"{self.file.origin}, row {row} has {len(cells)} cells but the header has {self.width}. "
                f"Put quotes around cells that contain {self.header.separator!r}, or mend the row.",
                code="ragged_row",
            )
        if len(cells) < self.width and self.header.names[-1]:
            self.short.append(row)
        return True


def _contradicts(cell: str, earlier: list[str], role: str) -> bool:
    """Whether a last cell cannot be whole, given the same run's earlier cells in its column."""
    earlier = [text for text in earlier if text]
    if role in LABELS or not cell:
        return (
            role != "metric" and bool(cell) and len(set(earlier)) == 1 and _is_prefix(cell, earlier)
        )
    if re.fullmatch(r"[-+]|[-+]?[\d.,]*(\.|\de[-+]?)", cell, re.I) and cell != "-":
        return True
    if role in ("step", "tokens", "samples"):
        *before, now = (_number(text) for text in (*earlier[-3:], cell))
        return (
            len(before) > 1
            and before == sorted(before)
            and now < before[-1]
            and len(cell) < len(earlier[-1]) + 1
        )
    if role != "value":
        is_constant = len(earlier) > 2 and len(set(earlier)) == 1
        return is_constant and _is_prefix(cell, earlier) and _number(cell) != _number(earlier[0])
    if not earlier or not re.fullmatch(r"[\d.,]+", cell):
        return False
    fewest = min(map(_decimals, earlier[-5:]))
    return fewest >= max(4, _decimals(cell) + 2) or (
        len(earlier) > 1 and fewest > 1 and not _decimals(cell)
    )


def _is_shorter(cell: str, earlier: list[str], role: str) -> bool:
    """The stricter test for a live log, which is often caught in the middle of a line, and has another soon."""
    filled = [text for text in earlier if text and text.lower() not in ("nan", "inf")]
    if not cell:
        return all(earlier) if earlier else False
    if cell.lower() in ("nan", "inf"):
        return False
    if role in LABELS:
        return _is_prefix(cell, filled)
    if not filled:
        return role == "value" and _decimals(cell) < 2
    if np.isnan(_number(filled[-1])):  # as for dates
        return len(cell) < min(map(len, filled))
    if role in ("step", "tokens", "samples"):
        is_rising = len(set(filled)) == len(filled)
        return not (_number(cell) > _number(filled[-1]) or (cell == filled[-1] and not is_rising))
    if (
        "e" in filled[-1].lower()
        and "e" not in cell.lower()
        and _number(cell) > 100 * _number(filled[-1])
    ):
        return True
    decimals = [_decimals(text) for text in filled]  # past ten, they are a float's rounding error
    usual = max(
        [min(statistics.median_high(decimals), 10), *(count for count in decimals if count < 10)]
    )
    return (
        np.isnan(_number(cell))
        or _decimals(cell) < usual
        or (not usual and len(cell) < len(filled[-1]))
    )


def _is_prefix(cell: str, earlier: list[str]) -> bool:
    return cell not in earlier and any(text.startswith(cell) for text in earlier)


def _number(text: str) -> float:
    try:
        return parse_number(
            text if "." in text or re.search(r",\d{3}$", text) else text.replace(",", ".")
        )
    except InputError:
        return np.nan


def _decimals(number: str) -> int:
    return len(number.replace(",", ".").partition(".")[2])
