"""CSV and its relatives, with any usual separator, and whatever people put around the table."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayes_forecast.errors import InputError
from bayes_forecast.notes import counted
from bayes_forecast.readers.cells import contains
from bayes_forecast.readers.names import fold, role_of, tidy_text
from bayes_forecast.readers.privacy import sets_a_secret
from bayes_forecast.readers.sources.text import MAX_LINE_LENGTH, RECENT_LINES, is_half_written
from bayes_forecast.readers.table import MAX_RUNS, LeftOut, Table
from bayes_forecast.readers.wanted import Wanted

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 50  # lines
_FIRST_ROWS = 5  # a judgement: the lines that tell a table from other text
_NUMBER = r"(?i)^\s*[*_`]*[-+]?(?:\.?\d|nan\s*$|inf)"
_ONLY_A_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*(e[-+]?\d+)? ?[kmbt%]?\s*", re.I)
_RULE = re.compile(r"[\s\x1a:=+-]*")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|[A-Z/0]+[!?])")
_RECENT_COUNTS = 10  # a judgement: the rows that show a log's rhythm
_LEAP = 5  # a judgement: the intervals by which a glued count is out of that rhythm, at least
_TOTALS = ("total", "totals", "grandtotal", "sum", "average", "avg", "mean", "median")


@dataclass(frozen=True)
class Header:
    line: int  # its last, if it takes two
    separator: str
    names: list[str]
    known: int  # how many of the names are understood
    lines: tuple[str, ...]  # its own text, and the next line that is not blank
    width: int  # of the widest line near the top

    @property
    def fits(self) -> bool:
        """Whether the next line has a cell for each name."""
        following = self.lines[-1]
        return not following or len(_split(following, self.separator)) == len(self.names)

    @property
    def heads_numbers(self) -> bool:
        """Whether it has names only, above a row with some number."""
        following = _split(self.lines[-1], self.separator)
        has_own_number = any(map(_ONLY_A_NUMBER.fullmatch, self.names))
        return self.fits and not has_own_number and any(map(_ONLY_A_NUMBER.fullmatch, following))


def find_header(start: str, wanted: Wanted) -> Header | None:
    """The line near the top, and the separator, that give the most known column names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    lines = start.split("\n", RECENT_LINES)[:RECENT_LINES]
    best = None
    for index in range(min(len(lines), _HEADER_WITHIN)):
        for header in _headers_at(lines, index, wanted):
            is_possible = header.known or (index == 0 and header.heads_numbers)
            if is_possible and (best is None or _merit(header) > _merit(best)):
                best = header
        if best and best.known >= 2 and best.heads_numbers:
            break
    return best and _with_second_row(best, lines, wanted)


def heads_rows(header: Header, start: str) -> bool:
    """Whether the line is no command, and most lines just under it are rows of numbers."""
    if sets_a_secret(header.lines[0]):
        return False
    below = start.split("\n", RECENT_LINES)[header.line : RECENT_LINES]
    lines = [line for line in below if not _is_rule(line)][:_FIRST_ROWS]
    rows = [_split(line, header.separator) for line in lines]
    if header.separator == " " and not header.known:  # any words have spaces between them
        return all(all(map(_is_number, row[1:])) for row in rows)
    numeric = [row for row in rows if len(row) == len(header.names) and any(map(_is_number, row))]
    return len(numeric) >= len(rows) / 2


def open_delimited(
    origin: str, blocks: Iterable[tuple[int, str]], header: Header, wanted: Wanted
) -> Table:
    """The table under a header. `blocks` are as `TextFile.blocks` gives them."""
    names = [name for name in header.names if name]
    table = Table(origin, pd.DataFrame(), names)
    reading = _Reading(table, header, wanted)
    frames = [reading.frame(text) for text in _body(blocks, header.line)]
    table.frame = _joined(frames or [reading.frame("")])
    _leave_out_totals(table)
    if wanted.reads_metrics:
        _leave_out_glued(table, wanted)
    if header.line > 1:
        skipped = counted(header.line - 1, "line")
        table.note(f"Skipped {skipped} above the header of {origin}.", "title_rows")
    return table


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])


def _is_number(cell: str) -> bool:
    return bool(re.match(_NUMBER, cell))


def _is_rule(line: str) -> bool:
    return bool(_RULE.fullmatch(re.sub(f"[{_SEPARATORS}]", "", line)))


def _count_known(names: Sequence[str], wanted: Wanted) -> int:
    filled = [name for name in names if name]
    if len(filled) == 1:  # a title may well have "loss" in it
        is_plain = fold(filled[0]) in map(fold, ("loss", *wanted.also))
        return int(is_plain or wanted.places(filled[0]))
    return len({name for name in filled if wanted.knows(name) and any(map(str.isalpha, name))})


def _merit(header: Header) -> tuple[int, int]:
    return header.known, sum(1 for name in header.names if name)


def _headers_at(lines: list[str], index: int, wanted: Wanted) -> Iterator[Header]:
    line = lines[index]
    following = next((later for later in lines[index + 1 :] if not _is_rule(later)), "")
    separators = [separator for separator in _SEPARATORS if separator in line]
    has_row_numbers = not separators and _heads_numbered_rows(line, following)
    if not separators:
        is_aligned = len(line.split()) + has_row_numbers == len(following.split()) > 1
        separators = [" "] if is_aligned and not set(following) & set(_SEPARATORS) else [","]
    for separator in separators:
        names = [tidy_text(name) for name in _split(line.lstrip("# "), separator)]
        if has_row_numbers and separator == " ":
            names.insert(0, "")
        known = _count_known(names, wanted)
        yield Header(index + 1, separator, names, known, (line, following), len(names))


def _heads_numbered_rows(line: str, following: str) -> bool:
    """As pandas and R print a table: the first column counts the rows, and has no name."""
    cells = following.split()
    return len(cells) == len(line.split()) + 1 > 2 and cells[0].strip('"') in ("0", "1")


def _with_second_row(header: Header, lines: list[str], wanted: Wanted) -> Header:
    """Join a header that takes two rows, such as `Loss` above `train` and `val`."""
    separator = header.separator
    rows = {
        number: [tidy_text(cell) for cell in _split(line, separator)]
        for number, line in enumerate(lines, 1)
        if not _is_rule(line)
    }
    below = [number for number in rows if number > header.line]
    above = rows.get(header.line - 1, [])
    names = header.names
    line = header.line
    if len(below) > 1 and _is_second_row(rows[below[0]], rows[below[1]], names):
        names = _joined_names(names, rows[below[0]], wanted)
        line = below[0]
    elif len(above) == len(names) and _needs_row_above(names, above):
        names = _joined_names(above, names, wanted)
    following = next((lines[number - 1] for number in below if number > line), "")
    width = max(len(names), *map(len, rows.values()))
    known = _count_known(names, wanted)
    return Header(line, separator, names, known, (header.lines[0], following), width)


def _is_second_row(row: list[str], following: list[str], names: list[str]) -> bool:
    has_number = any(re.search(r"(^|[\s:=])[-+]?\d", cell) or _is_number(cell) for cell in row)
    if has_number or row == names or row[0].startswith("#"):
        return False
    is_caption = row[0] and not any(row[1:])
    words_over_numbers = [
        word for word, cell in zip(row, following, strict=False) if word and _is_number(cell)
    ]
    return not is_caption and any(len(fold(word)) > 0 for word in words_over_numbers)


def _needs_row_above(names: list[str], above: list[str]) -> bool:
    """Whether the names repeat or have gaps, which the row above fills."""
    if len(set(filter(None, above))) < 2:  # a title
        return False
    filled = list(filter(None, names))
    has_gap = any(upper and not name for upper, name in zip(above, names, strict=True))
    return has_gap or len(set(filled)) < len(filled)


def _joined_names(upper: list[str], lower: list[str], wanted: Wanted) -> list[str]:
    width = max(len(upper), len(lower))
    upper = upper + [""] * (width - len(upper))
    lower = lower + [""] * (width - len(lower))
    repeats = Counter(lower)
    names = []
    group = ""
    for top, bottom in zip(upper, lower, strict=True):
        group = top or (group if bottom else "")  # a group's name stands over its first column
        both = f"{group} {bottom}".strip()
        if not bottom or bottom == top:
            names.append(top)
        elif role_of(both):
            names.append(both)
        elif wanted.knows(bottom) and repeats[bottom] == 1:
            names.append(bottom)
        else:
            names.append(top if role_of(top) else both)
    return names


def _body(blocks: Iterable[tuple[int, str]], header_line: int) -> Iterator[str]:
    """The text under the header, in blocks that do not end inside a quoted cell."""
    held = ""
    for line, text in blocks:
        skipped = header_line - line + 1
        if skipped > 0:
            text = "".join(text.split("\n", skipped)[skipped:])
        held += text
        if held.count('"') % 2 == 0 or len(held) > MAX_LINE_LENGTH:
            yield held
            held = ""
    if held:
        yield held


def _joined(frames: list[pd.DataFrame]) -> pd.DataFrame:
    return frames[0] if len(frames) == 1 else pd.concat(frames)


def _leave_out_totals(table: Table) -> None:
    frame = table.frame
    if len(frame) < 2 or not frame.shape[1]:
        return
    labels = [fold(cell) for cell in frame.iloc[-2:, 0].fillna("")]
    if labels[1] in _TOTALS and labels[0] != labels[1]:
        table.left_out.append(LeftOut("totals_row", [frame.index[-1]]))
        table.frame = frame.iloc[:-1]


def _leave_out_glued(table: Table, wanted: Wanted) -> None:
    """A crash inside a line's first cell leaves its digits before those of the next line."""
    frame = table.frame
    name = next(iter(frame), "")
    if role_of(name) not in ("step", "tokens") and name != wanted.step_key:
        return
    cells = frame.iloc[:, 0]
    lengths = pc.binary_length(pa.array(cells, pa.large_string())).fill_null(0)
    growth = np.diff(lengths.to_numpy(), append=0)
    longer = np.flatnonzero((growth[:-1] > 0) & (growth[1:] < 0)) + 1
    if len(longer) > max(2, len(frame) / _RECENT_COUNTS):  # the rows are in no order
        return
    glued = []
    for place in longer:
        before = list(cells.iloc[max(place - _RECENT_COUNTS, 0) : place])
        if _is_glued(before, cells.iat[place], list(cells.iloc[place + 1 : place + 2])):
            glued.append(frame.index[place])
    if glued:
        table.left_out.append(LeftOut("unread_lines", glued))
        table.frame = frame.drop(glued)


def _is_glued(before: list[str], cell: str, after: list[str]) -> bool:
    """Whether a count is the start of the one that was due, and then one to resume at."""
    if not all(str(text).isdecimal() for text in (*before, cell, *after)):
        return False
    counts = list(map(int, before))
    intervals = [later - earlier for earlier, later in pairwise(counts)]
    if len(intervals) < 2 or min(intervals[-2:]) < 0:
        return False
    longest = max(intervals)
    if int(cell) <= counts[-1] + _LEAP * longest:
        return False
    due = [counts[-1] + interval for interval in intervals if interval >= 0]
    for cut in range(1, len(cell)):
        resumed = int(cell[cut:])
        is_torn = any(str(count).startswith(cell[:cut]) for count in due)
        if not is_torn or cell[cut] == "0" or resumed > max(due):
            continue
        if after and min(np.abs(intervals)) <= int(after[0]) - resumed <= longest:
            return True
        if not after and longest and any((count - resumed) % longest == 0 for count in due):
            return True
    return False


class _Reading:
    """One pass over the rows under a header. A later header may change the columns."""

    def __init__(self, table: Table, header: Header, wanted: Wanted) -> None:
        self.table = table
        self.header = header
        self.wanted = wanted
        self.names: list[str] | None = header.names  # None while another table is passed over
        self.next_row = header.line + 1
        self.recent: list[str] = []
        self.has_plain_rows = False  # if every row begins with #, that is part of a name such as #1

    def frame(self, text: str) -> pd.DataFrame:
        grid = self._parse(self._without_cut_line(text))
        wordy = self._rows_without_numbers(grid)
        pieces = []
        start = grid.index.start
        not_data: list[int] = []
        for row, cells in zip(wordy.index, wordy.fillna("").to_numpy().tolist(), strict=True):
            cells = [tidy_text(cell) for cell in cells]
            if self._is_header(cells):
                pieces.append(self._named(grid.loc[start : row - 1].drop(not_data)))
                self._change_header(cells)
                start = row + 1
                not_data = []
            elif not self._is_data(row, cells):
                not_data.append(row)
        pieces.append(self._named(grid.loc[start:].drop(not_data)))
        return _joined(pieces)

    def _parse(self, text: str) -> pd.DataFrame:
        """Every cell as text, with a spare column that shows a row that is too long."""
        separator = self.header.separator
        try:
            grid = pd.read_csv(
                io.StringIO(text),
                sep=r"\s+" if separator == " " else separator,
                header=None,
                names=range(self.header.width + 1),
                dtype=str,
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
        except pd.errors.ParserError as problem:
            raise self._unparsed(str(problem)) from None
        if not isinstance(grid.index, pd.RangeIndex):  # pandas took surplus cells for an index
            raise self._ragged(self.next_row)
        grid.index += self.next_row
        self.next_row += len(grid)
        return grid

    def _unparsed(self, complaint: str) -> InputError:
        number = re.search(r"(line|row) (\d+)", complaint)
        row = self.next_row + int(number[2]) if number else self.next_row
        if "inside string" not in complaint:
            return self._ragged(row - 1)
        message = f"{self.table.place(row)} opens a quote that never closes. Close it."
        return InputError(message, code="open_quote")

    def _ragged(self, row: int) -> InputError:
        return InputError(
            f"{self.table.place(row)} has more cells than the header. Put quotes around cells "
            f"that contain {self.header.separator!r}, or mend the row.",
            code="ragged_row",
        )

    def _rows_without_numbers(self, grid: pd.DataFrame) -> pd.DataFrame:
        """Those that may be a header, a caption, a rule or a comment."""
        is_comment = grid[0].str.startswith(("#", "```")).to_numpy(bool)
        candidates = np.flatnonzero(~is_comment)
        for position in reversed(grid.columns):
            cells = grid[position].iloc[candidates]
            candidates = candidates[~contains(cells, _NUMBER)]
            if not len(candidates):
                break
        self.has_plain_rows |= len(candidates) + is_comment.sum() < len(grid)
        return grid.iloc[np.union1d(candidates, np.flatnonzero(is_comment))]

    def _is_header(self, cells: list[str]) -> bool:
        if list(filter(None, cells)) == list(filter(None, self.header.names)):
            return True
        filled = [cell for cell in cells if cell]
        if not self.wanted.reads_metrics or len(filled) < 2 or filled[0].startswith("#"):
            return False
        return any(map(self.wanted.places, filled))

    def _change_header(self, cells: list[str]) -> None:
        """Files that were joined go on, with new columns at most. Any other table is left."""
        spelling = {fold(name): name for name in self.header.names if name}
        self.names = None
        if set(spelling) <= set(map(fold, cells)):
            self.names = [spelling.get(fold(cell), cell) for cell in cells]
            self.table.names += [
                name for name in self.names if name and name not in self.table.names
            ]

    def _is_data(self, row: int, cells: list[str]) -> bool:
        if all(map(_RULE.fullmatch, cells)) or cells[0].startswith("```"):
            return False
        if self._is_comment(cells):
            if any(map(_ONLY_A_NUMBER.fullmatch, cells[1:])):
                self.table.left_out.append(LeftOut("commented_rows", [row]))
            return False
        is_alone = len(self.header.names) > 1 and not any(cells[1:])
        is_prose = " " in cells[0] and self.wanted.purpose != "table" and len(cells) > 3
        is_outside_bars = not self.header.names[0] and self.header.separator == "|"
        if (is_alone and (self.wanted.reads_metrics or is_prose)) or (is_outside_bars and cells[0]):
            self.table.left_out.append(LeftOut("text_rows", [row]))
            return False
        return True

    def _is_comment(self, cells: list[str]) -> bool:
        if not cells[0].startswith("#"):
            return False
        if cells[0].startswith("# ") or not any(cells[1:]):
            return True
        return self.has_plain_rows and not _SPREADSHEET_ERROR.fullmatch(cells[0])

    def _named(self, grid: pd.DataFrame) -> pd.DataFrame:
        if self.names is None:
            self.table.left_out.append(LeftOut("other_table", grid.index.to_numpy()))
            return pd.DataFrame(index=grid.index[:0])
        surplus = grid.iloc[:, len(self.names) :].dropna(how="all")
        for row, cells in zip(surplus.index, surplus.fillna("").to_numpy(), strict=True):
            if "".join(cells).strip():
                raise self._ragged(row)
        kept = set(self.wanted.columns_to_keep(filter(None, self.names), MAX_RUNS + 1))
        if self.wanted.purpose == "table":
            kept = set(filter(None, self.names))
        positions = [position for position, name in enumerate(self.names) if name in kept]
        return grid[positions].set_axis([self.names[position] for position in positions], axis=1)

    def _without_cut_line(self, text: str) -> str:
        whole, line_break, last = text.rpartition("\n")
        self.recent += whole.rsplit("\n", RECENT_LINES)[-RECENT_LINES:]
        self.recent = self.recent[-RECENT_LINES:]
        # Nothing appends to a plan or to events, and none of their rows may be dropped.
        if not last.strip() or not self.wanted.reads_metrics or whole.count('"') % 2:
            return text
        if not self._is_cut(last):
            return text
        row = self.next_row + text.count("\n")
        self.table.left_out.append(LeftOut("half_written", [row]))
        return whole + line_break

    def _is_cut(self, last: str) -> bool:
        separator = self.header.separator
        cells = _split(last, separator)
        if last.count('"') % 2:
            return True
        if last.startswith(("#", "```")) or fold(cells[0]) in _TOTALS:
            return False
        live = self.wanted.purpose == "live"
        rows = [_split(line, separator) for line in self.recent if not _is_rule(line)]
        rows = [row for row in rows if any(map(_is_number, row))]
        names = self.header.names
        if len(cells) < min(map(len, [names, *rows])):
            return True
        if last.endswith(('"', " ")) or not self._is_read(len(cells) - 1):
            return False
        keys = [
            position
            for position, name in enumerate(names[: len(cells) - 1])
            if role_of(name) in ("run", "params", "total_flops", "metric")
        ]
        alike = [row for row in rows if _agree(row, cells, keys)]
        return is_half_written(cells, rows if live and not alike else alike, live=live)

    def _is_read(self, position: int) -> bool:
        """Whether a cut in this column could change the result."""
        name = self.header.names[position] if position < len(self.header.names) else ""
        if role_of(name) == "run":  # a ladder's next run may be r1, after r11
            return self.wanted.purpose == "live"
        is_wide = self.header.known < 2
        return bool(name) and (is_wide or self.wanted.knows(name))


def _agree(row: list[str], cells: list[str], positions: list[int]) -> bool:
    return all(position < len(row) and row[position] == cells[position] for position in positions)
