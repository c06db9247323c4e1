"""Turns columns of cells, however they were typed, into numbers and names."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayes_forecast.errors import InputError
from bayes_forecast.readers.names import tidy_text
from bayes_forecast.runs.numbers import parse_number

# In a metric's values NaN means "not logged", so a NaN that was logged travels as this.
LOGGED_NAN = -math.inf

_BLANK = re.compile(r"|:?[-\u2013\u2014]+:?|na|n/a|#n/a|<na>|null|none", re.I)
_COMMA_IS_DECIMAL = r"^[-+]?((\d{1,3}([. \x{a0}\x{202f}]\d{3})+|\d{4,}|0),\d|\d+,(\d{1,2}|\d{4,})(\D|$))"
_POINTS_GROUP = r"^[-+]?\d{1,3}(\.\d{3}){2,}$"
_POINT_IS_DECIMAL = r"^[-+]?((\d{4,}|0)\.\d|\d+\.(\d{1,2}|\d{4,})(\D|$)|\d+(,\d{3}){2,}|\d+,\d{3}\.)"
_SWAP_MARKS = str.maketrans(",.", ".,")


class BadCellError(ValueError):
    """The cell at `index` of a column cannot be used."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


def to_cells(values: Sequence[object]) -> pa.Array:
    """Python values as a column. Mixed types and integers past 64 bits are kept as text."""
    try:
        cells = pa.array(values)
        if not pa.types.is_nested(cells.type):
            return cells
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
        pass
    texts = [None if value is None else str(value).encode(errors="replace") for value in values]
    return pa.array(texts, pa.string())


def shows_decimal_comma(cells: pa.Array, *, is_loss: bool) -> bool | None:
    """Whether 1,234 means a little over one, judged by the cells that can be read one way only, if any."""
    texts = _sample(cells)
    commas, points = _count(texts, f"{_COMMA_IS_DECIMAL}|{_POINTS_GROUP}"), _count(texts, _POINT_IS_DECIMAL)
    if is_loss and not commas and not points:  # losses are not in the thousands
        commas, points = _count(texts, ","), _count(texts, r"\.")
    return commas > points if commas or points else None


def holds_only_words(cells: pa.Array) -> bool:
    texts = [text for text in _sample(cells).to_pylist() if not is_blank(text)]
    return bool(texts) and not any(re.match(r"[-+.]*(\d|nan$|inf)", text, re.I) for text in texts)


def read_numbers(cells: pa.Array, *, decimal_comma: bool, is_loss: bool) -> np.ndarray:
    """Floats, with NaN for a blank. A cell that spells NaN is a blank too, unless it is a loss."""
    nan = LOGGED_NAN if is_loss else math.nan
    if not _is_numeric(cells):
        cells = _as_text(cells)
        cells = _cast_plain(cells, decimal_comma) or _parse_distinct(cells, decimal_comma, is_loss)
    values = pc.cast(cells, pa.float64(), safe=False)
    return np.array(pc.if_else(pc.is_nan(values), nan, values).to_numpy(zero_copy_only=False), float)


def read_labels(cells: pa.Array) -> tuple[np.ndarray, list[str]]:
    """Each cell's index into a list of texts. A blank is the empty text."""
    encoded = _as_text(cells).fill_null("").dictionary_encode()
    return encoded.indices.to_numpy(), [tidy_text(text) for text in encoded.dictionary.to_pylist()]


def is_blank(text: str) -> bool:
    return _BLANK.fullmatch(text) is not None


def _is_numeric(cells: pa.Array) -> bool:
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)
    return any(is_kind(cells.type) for is_kind in kinds)


def _as_text(cells: pa.Array) -> pa.Array:
    try:
        return pc.cast(cells, pa.string())
    except pa.ArrowException:
        return pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()], pa.string())


def _sample(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(_as_text(cells[:0] if _is_numeric(cells) else cells.drop_null()[:500]))


def _count(texts: pa.Array, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(texts, pattern)).as_py() or 0


def _cast_plain(texts: pa.Array, decimal_comma: bool) -> pa.Array | None:
    """The fast way, for a column that a program wrote."""
    if decimal_comma:
        if pc.any(pc.match_substring(texts, ".")).as_py():
            return None
        texts = pc.replace_substring(texts, ",", ".")
    try:
        return pc.cast(pc.ascii_trim_whitespace(texts), pa.float64())
    except pa.ArrowInvalid:
        return None


def _parse_distinct(texts: pa.Array, decimal_comma: bool, is_loss: bool) -> pa.Array:
    codes, distinct = read_labels(texts)
    values = []
    for code, text in enumerate(distinct):
        if is_loss and re.fullmatch(r"\d{1,3}\.\d{3}" if decimal_comma else r"\d{1,3},\d{3}", text):
            cause = f"{text!r} is ambiguous. Use the column's decimal mark, and none between thousands."
            raise BadCellError(int(np.argmax(codes == code)), cause)
        try:
            values.append(_parse(text, decimal_comma))
        except InputError:
            style = "with a decimal comma, as in the other cells" if decimal_comma else "like 3.21, 23B or 2.7e24"
            cause = f"{text[:60]!r} is not a number. Write it {style}, or remove the row if it is not data."
            raise BadCellError(int(np.argmax(codes == code)), cause) from None
    return pa.array(values, pa.float64()).take(codes)


def _parse(text: str, decimal_comma: bool) -> float | None:
    if is_blank(text):
        return None
    if not re.search("[\u00b2\u00b3\u00b9\u2070-\u2079]", text):  # or a power of ten would become digits
        text = unicodedata.normalize("NFKC", text)
    if decimal_comma:
        text = text.translate(_SWAP_MARKS)
    if text.endswith("%"):
        return parse_number(text[:-1]) / 100
    try:
        return float(text)
    except ValueError:
        return parse_number(text)
