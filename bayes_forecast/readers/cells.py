"""Turns a table's columns, however their cells were typed, into numbers, times and names."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note
from bayes_forecast.readers.names import split_unit, tidy_text
from bayes_forecast.readers.table import MAX_RUNS, Block, Table, check_run_count
from bayes_forecast.runs.numbers import parse_number

type Arrays = dict[int, np.ndarray]
ROW, WITNESSED = (
    -1,
    -2,
)  # where an `Arrays` keeps the rows' numbers, and whether some other series fills the row
# In a metric's values NaN means "not logged", so a NaN that was logged travels as this.
LOGGED_NAN = -math.inf

_BLANK = re.compile(r"|:?[-\u2013\u2014]+:?|na|n/a|#n/a|<na>|null|none", re.I)
_COMMA_IS_DECIMAL = (
    r"^[-+]?((\d{1,3}([. \x{a0}\x{202f}]\d{3})+|\d{4,}|0),\d|\d+,(\d{1,2}|\d{4,})(\D|$))"
)
_POINTS_GROUP = r"^[-+]?\d{1,3}(\.\d{3}){2,}$"
_POINT_IS_DECIMAL = (
    r"^[-+]?((\d{4,}|0)\.\d|\d+\.(\d{1,2}|\d{4,})(\D|$)|\d+(,\d{3}){2,}|\d+,\d{3}\.)"
)
_SWAP_MARKS = str.maketrans(",.", ".,")
_EPOCH_SECONDS = (1e9, 4e9)  # 2001 to 2096; a smaller number is time elapsed


class ColumnReader:
    """Numbers, losses and times come as floats, and labels as indices into `texts`, where 0 is a blank.

    `counts` are the numbers that must be whole. An `extra` is a label until it has more values than there can be
    runs, and is then given up. Of `witnesses` it is only recorded whether any is filled.
    """

    def __init__(
        self,
        table: Table,
        *,
        numbers: Sequence[int] = (),
        counts: Sequence[int] = (),
        losses: Sequence[int] = (),
        labels: Sequence[int] = (),
        extras: Sequence[int] = (),
        witnesses: Sequence[int] = (),
        time: int | None = None,
        run: int | None = None,
    ) -> None:
        self.table, self.numbers, self.counts, self.losses = (
            table,
            numbers,
            counts,
            dict.fromkeys(losses),
        )
        self.extras, self.witnesses, self.time, self.run = list(extras), witnesses, time, run
        self.texts: dict[int, dict[str, int]] = {
            position: {"": 0} for position in (*labels, *extras)
        }
        self._commas: dict[
            int, bool
        ] = {}  # a column that does not show its decimal mark follows the others

    def refusal(self, row: float, position: int, cause: str, code: str = "bad_cell") -> InputError:
        table = self.table
        return InputError(
            f"{table.origin}, {table.unit} {int(row)}, column {table.header[position]!r}: {cause}",
            code,
        )

    def blocks(self) -> Iterator[Arrays]:
        times = [] if self.time is None else [self.time]
        for block in self.table.blocks(
            sorted({*self.numbers, *self.losses, *self.texts, *self.witnesses, *times})
        ):
            self._learn_decimal_marks(block)
            arrays = {position: self._labels(block, position) for position in self.texts}
            if self.run is not None:
                check_run_count(self.table.origin, len(self.texts[self.run]) - 1)
            for position in (*self.numbers, *self.losses):
                arrays[position] = self._numbers(block, position)
            filled = np.zeros(len(block.rows), bool)
            for position in arrays.keys() - self.extras:
                filled |= (
                    arrays[position] > 0 if position in self.texts else ~np.isnan(arrays[position])
                )
            for position in [
                position
                for position in self.extras
                if len(self.texts.get(position, ())) > MAX_RUNS + 1
            ]:
                del self.texts[position], arrays[position]
            arrays |= {position: self._times(block, position) for position in times}
            if self.witnesses:
                arrays[WITNESSED] = np.any(
                    [_is_filled(block.cells(position)) for position in self.witnesses], axis=0
                )
            arrays[ROW] = block.rows
            yield (
                arrays
                if filled.all()
                else {position: values[filled] for position, values in arrays.items()}
            )

    def whole(self) -> Arrays:
        pieces: dict[int, list[np.ndarray]] = {}
        for arrays in self.blocks():
            for position, values in arrays.items():
                pieces.setdefault(position, []).append(values)
        positions = [
            ROW,
            *self.numbers,
            *self.losses,
            *self.texts,
            *([] if self.time is None else [self.time]),
        ]
        positions += [WITNESSED] * bool(self.witnesses)
        return {
            at: np.concatenate(pieces.pop(at, [np.empty(0, np.int32)]))
            for at in dict.fromkeys(positions)
        }

    def values(self, position: int) -> list[float] | list[str]:
        """A label's distinct values: as numbers if they all are, and otherwise as texts."""
        texts = ["" if is_blank(text) else text for text in self.texts[position]]
        shown = _shows_decimal_comma(pa.array(texts), is_loss=False)
        try:
            numbers = [
                _parse(text, any(self._commas.values()) if shown is None else shown)
                for text in texts
            ]
        except InputError:
            return texts
        return [math.nan if number is None else number for number in numbers]

    def _labels(self, block: Block, position: int) -> np.ndarray:
        codes, texts = _distinct(
            block.cells(position), 2 * MAX_RUNS if position in self.extras else None
        )
        known = self.texts[position]
        if position in self.extras:  # AdamW and adamw are one recipe
            spellings = {_plainly(text): text for text in [*texts[::-1], *known]}
            texts = [spellings[_plainly(text)] for text in texts]
        return np.array([known.setdefault(text, len(known)) for text in texts], np.int32)[codes]

    def _learn_decimal_marks(self, block: Block) -> None:
        for position in (*self.numbers, *self.losses):
            if position not in self._commas and position in block.columns:
                shown = _shows_decimal_comma(
                    block.columns[position], is_loss=position in self.losses
                )
                if shown and not any(self._commas.values()):
                    text = f"Read the commas in {self.table.origin} as decimal marks."
                    self.table.notes.append(Note(text, "decimal_comma"))
                if shown is not None:
                    self._commas[position] = shown

    def _numbers(self, block: Block, position: int) -> np.ndarray:
        """Floats, with NaN for a blank. A cell that spells NaN is a blank too, unless it is a loss."""
        cells, is_loss = block.cells(position), position in self.losses
        unit = 1.0 if is_loss else split_unit(self.table.header[position])[1]
        if not _is_numeric(cells):
            comma, cells = self._commas.get(position, any(self._commas.values())), _as_text(cells)
            if position in self.counts and position not in self._commas and not comma and unit == 1:
                self._refuse_thousands_points(block, position, cells)
            cells = _cast_plain(cells, comma) or self._parse_distinct(block, position, comma)
        cells = pc.cast(cells, pa.float64(), safe=False)
        cells = pc.if_else(pc.is_nan(cells), LOGGED_NAN if is_loss else math.nan, cells)
        values = np.array(cells.to_numpy(zero_copy_only=False), float)
        return values if unit == 1 else np.round(values * unit, 3)

    def _refuse_thousands_points(self, block: Block, position: int, texts: pa.Array) -> None:
        if not pc.any(pc.match_substring(texts, ".")).as_py():
            return
        index = pc.index(
            pc.match_substring_regex(texts, r"^\s*[1-9]\d{0,2}\.\d{3}\s*$"), True
        ).as_py()
        if index >= 0:
            text = texts[index].as_py().strip()
            cause = f"{text!r} may be {text.replace('.', '')} or {float(text):g}. Write it without separators."
            raise self.refusal(block.rows[index], position, cause, "ambiguous_number")

    def _parse_distinct(self, block: Block, position: int, comma: bool) -> pa.Array:
        codes, distinct = _distinct(block.cells(position))
        values = []
        for code, text in enumerate(distinct):
            if position in self.losses and re.fullmatch(
                r"\d{1,3}\.\d{3}" if comma else r"\d{1,3},\d{3}", text
            ):
                cause = f"{text!r} is ambiguous. Use the column's decimal mark, and none between thousands."
                raise self.refusal(
                    block.rows[np.argmax(codes == code)], position, cause, "ambiguous_number"
                )
            try:
                values.append(_parse(text, comma))
            except InputError:
                style = (
                    "with a decimal comma, as in the other cells"
                    if comma
                    else "like 3.21, 23B or 2.7e24"
                )
                cause = f"{text[:60]!r} is not a number. Write it {style}, or remove the row if it is not data."
                raise self.refusal(
                    block.rows[np.argmax(codes == code)], position, cause, "not_a_number"
                ) from None
        return pa.array(values, pa.float64()).take(codes)

    def _times(self, block: Block, position: int) -> np.ndarray:
        """Seconds since the epoch, from those, finer units or ISO dates. A date without a zone is in UTC."""
        cells = block.cells(position)
        numbers = (
            cells
            if _is_numeric(cells)
            else _cast_plain(_as_text(cells), any(self._commas.values()))
        )
        if numbers is not None:
            values = np.array(
                pc.cast(numbers, pa.float64(), safe=False).to_numpy(zero_copy_only=False), float
            )
            for _ in ("milli", "micro", "nano"):
                values[values > _EPOCH_SECONDS[1]] /= 1000
            return np.where(
                (values > _EPOCH_SECONDS[0]) & (values < _EPOCH_SECONDS[1]), values, np.nan
            )
        texts = (
            _as_text(cells).to_pandas().str.strip().str.removesuffix(" UTC").str.replace(",", ".")
        )
        dates = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
        if (dates.isna().to_numpy() & _is_filled(cells)).any():
            name, origin = self.table.header[position], self.table.origin
            text = f"Left out the cells of {name!r} in {origin} that are not dates such as 2026-03-01 10:00."
            self.table.notes.append(Note(text, "unread_times"))
        return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float)


def is_blank(text: str) -> bool:
    return _BLANK.fullmatch(text) is not None


def holds_only_words(cells: pa.Array) -> bool:
    texts = [text for text in _sample(cells).to_pylist() if not is_blank(text)]
    return bool(texts) and not any(re.match(r"[-+.]*(\d|nan$|inf)", text, re.I) for text in texts)


def _shows_decimal_comma(cells: pa.Array, *, is_loss: bool) -> bool | None:
    """Whether 1,234 means a little over one, judged by the cells that can be read one way only, if any."""
    texts = _sample(cells)
    commas, points = (
        _count(texts, f"{_COMMA_IS_DECIMAL}|{_POINTS_GROUP}"),
        _count(texts, _POINT_IS_DECIMAL),
    )
    if is_loss and not commas and not points:  # losses are not in the thousands
        commas, points = _count(texts, ","), _count(texts, r"\.")
    return commas > points if commas or points else None


def _plainly(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _distinct(cells: pa.Array, most: int | None = None) -> tuple[np.ndarray, list[str]]:
    """Each cell's index into a list of texts. A blank is the empty text. Those past the `most` share the last."""
    encoded = _as_text(cells).fill_null("").dictionary_encode()
    texts = [tidy_text(text) for text in encoded.dictionary[:most].to_pylist()]
    return np.minimum(encoded.indices.to_numpy(), len(texts) - 1), texts


def _is_filled(cells: pa.Array) -> np.ndarray:
    filled = (
        cells.is_valid() if _is_numeric(cells) else pc.match_substring_regex(_as_text(cells), r"\d")
    )
    return filled.fill_null(False).to_numpy(zero_copy_only=False)


def _is_numeric(cells: pa.Array) -> bool:
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)
    return any(is_kind(cells.type) for is_kind in kinds)


def _as_text(cells: pa.Array) -> pa.Array:
    try:
        return pc.cast(cells, pa.string())
    except pa.ArrowException:
        return pa.array(
            [None if cell is None else str(cell) for cell in cells.to_pylist()], pa.string()
        )


def _sample(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(
        _as_text(cells[:0] if _is_numeric(cells) else cells.drop_null()[:500])
    )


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


def _parse(text: str, decimal_comma: bool) -> float | None:
    if is_blank(text):
        return None
    if not re.search(
        "[\u00b2\u00b3\u00b9\u2070-\u2079]", text
    ):  # or a power of ten would become digits
        text = unicodedata.normalize("NFKC", text)
    if decimal_comma:
        text = text.translate(_SWAP_MARKS)
    if text.endswith("%"):
        return parse_number(text[:-1]) / 100
    try:
        return float(text)
    except ValueError:
        return parse_number(text)
