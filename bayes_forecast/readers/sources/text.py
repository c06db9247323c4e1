"""Text files in blocks of whole lines, and the one rule for a last line that lacks its break."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from charset_normalizer import from_bytes

from bayes_forecast.errors import InputError
from bayes_forecast.readers.table import check_document_size

BLOCK_LENGTH = 2**21
MAX_LINE_LENGTH = 16 * 2**20
RECENT_LINES = 200  # a judgement: the lines against which a last one is compared

_START_LENGTH = 2**18
_SAMPLE_BYTES = 4 * 2**20  # from which the encoding is found
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_NOT_ASCII = bytes(range(128, 256))
_UNFINISHED_NUMBER = re.compile(r"\+|[-+]?[\d.,]*(\d[.,]|\de[-+]?)|na?|in?", re.I)
_FAILURE = re.compile(r"[-+]?(nan|inf|infinity)", re.I)
_MOST_DECIMALS = 10  # a judgement: further digits are a float's rounding error
_LEAST_CHANCE = 0.02  # a judgement: of a whole number being so short, below which it is not


class TextFile:
    def __init__(self, path: Path, origin: str) -> None:
        self.path = path
        self.origin = origin
        with path.open("rb") as file:
            sample = file.read(_SAMPLE_BYTES).rstrip(_NOT_ASCII)  # ends in a whole character
        # Whatever decodes will do: weighed as prose, UTF-8 with a few symbols loses to cp1252.
        matches = from_bytes(
            sample,
            steps=1,
            chunk_size=1,
            cp_isolation=_ENCODINGS,
            threshold=float("inf"),
            language_threshold=1.0,
        )
        self.encoding = matches[0].encoding

    def blocks(self) -> Iterator[tuple[int, str]]:
        """The number of each block's first line, and its text. Only the last may lack a break."""
        line = 1
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            for text in iter(lambda: file.read(BLOCK_LENGTH), ""):
                rest_of_line = file.readline(MAX_LINE_LENGTH)
                if len(rest_of_line) == MAX_LINE_LENGTH:
                    raise InputError(
                        f"{self.origin} has a line longer than the limit of 16 MiB. "
                        "Write one record a line.",
                        code="line_too_long",
                    )
                block = _plain(text + rest_of_line)
                yield line, block
                line += block.count("\n")

    def start(self) -> str:
        """Enough to tell the format by: at least two lines, even if the first is very long."""
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            start = file.read(_START_LENGTH)
            return _plain(start + file.readline(MAX_LINE_LENGTH) + file.readline(MAX_LINE_LENGTH))

    def whole(self) -> str:
        check_document_size(self.origin, self.path.stat().st_size)
        return _plain(self.path.read_text(self.encoding, errors="replace"))


def is_half_written(last: Sequence[str], earlier: Sequence[Sequence[str]], *, live: bool) -> bool:
    """Whether a last line without its line break stops short of the lines like it.

    Parameters
    ----------
    last : sequence of str
        The line's cells.
    earlier : sequence of sequences of str
        The cells of recent lines of the same kind and run.
    live : bool
        Whether the file is likely to be in the middle of a line. If so, a line that could be
        either is half written; if not, it is whole.
    """
    if not earlier:
        return live
    if len(last) < min(map(len, earlier)):
        return True
    cell = last[-1].strip()
    above = [cells[len(last) - 1].strip() for cells in earlier if len(cells) >= len(last)]
    filled = [text for text in above if text and not _FAILURE.fullmatch(text)]
    if not cell:
        return live and all(above)
    if _FAILURE.fullmatch(cell):
        return False
    if not filled:
        return live
    return _stops_short(cell.rstrip("\ufffd"), filled, live=live)


def _stops_short(cell: str, above: list[str], *, live: bool) -> bool:
    is_constant = len(set(above)) == 1
    if is_constant and (live or len(above) > 2) and above[0].startswith(cell):
        return cell != above[0] and not re.fullmatch(r"\.0*", above[0][len(cell) :])
    if not all(re.match(r"[-+]?[\d.]", text) for text in above):
        return live and cell not in above and any(text.startswith(cell) for text in above)
    if _UNFINISHED_NUMBER.fullmatch(cell) or (live and cell == "-"):
        return True
    if cell.isdigit() and all(map(str.isdigit, above)):
        counts = [int(text) for text in above[-3:]]
        is_rising = all(early < late for early, late in pairwise(counts))
        if is_rising and (live or len(counts) > 1):
            return int(cell) <= counts[-1]
    if cell[-1:].isalpha() or cell.endswith("%"):  # a unit closes a number
        return False
    if live:
        has_unit = above[-1][-1].isalpha()
        lacks_exponent = "e" in above[-1].lower() and "e" not in cell.lower()
        is_too_short = not any("." in text for text in above) and len(cell) < len(above[-1])
        lacks_decimals = _decimals(cell) < max(map(_decimals, above))
        return has_unit or lacks_exponent or is_too_short or lacks_decimals
    # Writers drop trailing zeros: one digit in ten is such, and was not in any number above.
    missing = min(map(_decimals, above)) - _decimals(cell)
    chance = 0.1**missing * 0.9 ** len(above)
    return missing > 0 and chance < _LEAST_CHANCE


def _decimals(number: str) -> int:
    return min(len(number.replace(",", ".").partition(".")[2]), _MOST_DECIMALS)


def _plain(text: str) -> str:
    """Without a byte order mark, no-break spaces, or the zeros that a crash leaves in a file."""
    return text.replace("\0", "").replace("\xa0", " ").removeprefix("\ufeff")
