"""Text files in any usual encoding, read in blocks of whole lines."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from bayes_forecast.errors import InputError
from bayes_forecast.readers.limits import MAX_LINE_LENGTH, check_document_size, check_line_length

BLOCK_LENGTH = 2**21
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


class TextFile:
    def __init__(self, path: Path) -> None:
        self.path, self.origin = path, str(path)
        with path.open("rb") as file:
            head = file.read(2**16)
        self.encoding = _guess_encoding(head)
        self.start = head.decode(self.encoding, "replace")
        controls = sum(letter < " " and letter not in "\t\n\r\x1b\0" for letter in self.start[:1000])
        if controls > 2 + len(self.start[:1000]) / 50 or head[:2] in (b"\x80\x04", b"\x80\x05"):
            raise InputError(f"{path} is a binary file of a kind that is not read. Save the table as CSV.")
        self.notes = [f"{path} is not UTF-8, and was read as Windows-1252."] * (self.encoding == "cp1252")

    def blocks(self) -> Iterator[tuple[int, str]]:
        """The number of each block's first line, and its text. Only the last may lack a line end."""
        line, rest = 1, ""
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            while chunk := file.read(BLOCK_LENGTH):
                end = chunk.rfind("\n") + 1
                check_line_length(self.origin, line, len(rest) + (chunk.find("\n") if end else len(chunk)))
                if end:
                    block, rest = rest + chunk[:end], chunk[end:]
                    yield line, block
                    line += block.count("\n")
                else:
                    rest += chunk
        if rest:
            yield line, rest

    def first_lines(self, count: int) -> str:
        """Up to `count` lines, cut off a little past the longest that one may be."""
        text = ""
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            for _ in range(count):
                text += file.readline(MAX_LINE_LENGTH + BLOCK_LENGTH - len(text))
        return text

    def whole(self) -> str:
        check_document_size(self.origin, self.path.stat().st_size)
        return "".join(block for _, block in self.blocks())

    def half_written(self) -> str:
        return (
            f"Dropped the last line of {self.origin}: it looks half written. If it is whole, end it with a line break."
        )


def _guess_encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[:200:2], head[1:200:2]
    if 2 * odd.count(0) > len(odd) and 4 * even.count(0) < len(even):
        return "utf-16-le"
    if 2 * even.count(0) > len(even) and 4 * odd.count(0) < len(odd):
        return "utf-16-be"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"
