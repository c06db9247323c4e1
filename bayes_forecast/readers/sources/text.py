"""Text files, read in blocks of whole lines."""

from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note
from bayes_forecast.readers.table import MAX_LINE_LENGTH, check_document_size

BLOCK_LENGTH = 2**21
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_PART_OF_A_CHARACTER = bytes(range(128, 256))


class TextFile:
    def __init__(self, path: Path) -> None:
        self.path, self.origin = path, str(path)
        with path.open("rb") as file:
            sample = file.read(8 * BLOCK_LENGTH)
        if (
            not (whole := sample.rstrip(_PART_OF_A_CHARACTER)).isascii()
            or len(sample) == 8 * BLOCK_LENGTH
        ):
            sample = whole  # it may end in the middle of a character
        found = from_bytes(
            sample, cp_isolation=_ENCODINGS, threshold=float("inf"), language_threshold=1.0
        ).best()
        self.encoding = found.encoding if found else "utf_8"
        self.start = _plain(sample[: 2**16].decode(self.encoding, "replace"))
        if (
            sum(letter < " " and letter not in "\t\n\r\x1b" for letter in self.start[:1000])
            > 2 + len(self.start[:1000]) / 50
        ):
            message = f"{path} is a binary file of a kind that is not read. Save the table as CSV."
            raise InputError(message, code="unknown_format")
        self.notes: list[Note] = []
        if not self.encoding.startswith("utf"):
            self.notes.append(
                Note(f"{path} is not UTF-8, and was read as {self.encoding}.", "encoding")
            )

    def blocks(self) -> Iterator[tuple[int, str]]:
        """The number of each block's first line, and its text. Only the last may lack a line end."""
        line, rest = 1, ""
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            while chunk := file.read(BLOCK_LENGTH):
                end = chunk.rfind("\n") + 1
                if len(rest) + (chunk.find("\n") if end else len(chunk)) > MAX_LINE_LENGTH:
                    raise InputError(
                        f"{self.origin}, line {line} is longer than the limit of 16 MiB. Write one record a line.",
                        code="line_too_long",
                    )
                if end:
                    block, rest = _plain(rest + chunk[:end]), chunk[end:]
                    if "\ufffd" in block:
                        text = f"{self.origin} has bytes that are not {self.encoding}; they are shown as \ufffd."
                        self.notes.append(Note(text, "undecoded_bytes"))
                    yield line, block
                    line += block.count("\n")
                else:
                    rest += chunk
        if _plain(rest):
            yield line, _plain(rest)

    def first_lines(self, count: int) -> str:
        """Up to `count` lines, cut off a little past the longest that one may be."""
        text = ""
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            for _ in range(count):
                text += file.readline(MAX_LINE_LENGTH + BLOCK_LENGTH - len(text))
        return _plain(text)

    def whole(self) -> str:
        check_document_size(self.origin, self.path.stat().st_size)
        return "".join(block for _, block in self.blocks())

    def note_half_written(self) -> None:
        text = f"Dropped the last line of {self.origin}: it looks half written. If it is whole, end it with a line break."
        self.notes.append(Note(text, "half_written"))


def _plain(text: str) -> str:
    """Without a byte order mark, no-break spaces, or the zeros that a crash leaves in a file."""
    return text.replace("\0", "").replace("\xa0", " ").removeprefix("\ufeff")
