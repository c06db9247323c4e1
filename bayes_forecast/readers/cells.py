"""Turns a table's columns, however their cells were typed, into numbers, times and labels."""

import math
import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayes_forecast.errors import InputError
from bayes_forecast.readers.names import split_unit, tidy_text
from bayes_forecast.readers.privacy import shown_cell
from bayes_forecast.readers.table import LOGGED_NAN, Table
from bayes_forecast.readers.wanted import two_columns
from bayes_forecast.runs.numbers import parse_number

_BLANK = re.compile(r"|:?[-\u2013\u2014]+:?|na|n/a|#n/a|<na>|null|none", re.I)
_COMMA_IS_DECIMAL = re.compile(
    r"[-+]?((\d{1,3}([. \xa0\u202f]\d{3})+|\d{4,}|0),\d|\d+,(\d{1,2}|\d{4,})(\D|$)"
    r"|\d{1,3}(\.\d{3}){2,}$)"
)
_POINT_IS_DECIMAL = re.compile(
    r"[-+]?((\d{4,}|0)\.\d|\d+\.(\d{1,2}|\d{4,})(\D|$)|\d+(,\d{3}){2,}|\d+,\d{3}\.)"
)
_SWAP_MARKS = str.maketrans(",.", ".,")
_SUPERSCRIPT = re.compile("[\u00b2\u00b3\u00b9\u2070-\u2079]")
# What a paper puts after a figure: its error, or the mark of a footnote.
_ANNOTATION = re.compile(r"\s*(?:\(?(?:±|\+/?-)\s*[\d.,]+%?\)?|[*†‡]+)$")
_SAMPLE = 500  # a judgement: cells of a column that are searched for its decimal mark
_EPOCH_SECONDS = (1e9, 4e9)  # 2001 to 2096; a smaller number is time elapsed
# Left out, since several zones share a name such as CST.
_ZONE_NAME = r" (?:UTC|[A-Z]{1,2}[DEGKMS]T)\b"
_WHOLE_DATE = r"\d+[/.-]\w+[/.-]\d+|[A-Za-z]{3}.*\b20\d\d\b"  # and not a time of day alone


class Cells:
    """Reads the columns of one table. One that does not show its decimal mark follows the rest.

    Parameters
    ----------
    table : Table
    numbers, losses : iterable of str
        The columns that show the decimal mark.
    """

    def __init__(self, table: Table, numbers: Iterable[str], losses: Iterable[str] = ()) -> None:
        self.table = table
        self._commas: dict[str, bool] = {}
        for names, is_loss in ((numbers, False), (losses, True)):
            for name in names:
                shown = _shows_decimal_comma(_sample(self._column(name)), is_loss=is_loss)
                if shown is not None:
                    self._commas[name] = shown
        if any(self._commas.values()):
            table.note(f"Read the commas in {table.origin} as decimal marks.", "decimal_comma")

    def numbers(self, name: str, *, is_count: bool = False) -> np.ndarray:
        """Floats in the unit that the heading gives, with NaN for a blank."""
        unit = split_unit(name)[1]
        if is_count and unit == 1 and name not in self._commas and not self._has_commas(name):
            self._refuse_ambiguous(name, r"[1-9]\d{0,2}\.\d{3}")
        values = self._floats(name)
        values = np.where(values == LOGGED_NAN, np.nan, values)
        return values if unit == 1 else np.round(values * unit, 3)

    def measurements(self, name: str) -> np.ndarray:
        """Floats, with NaN for a blank and `LOGGED_NAN` for a cell that spells NaN."""
        thousands_mark = r"\." if self._has_commas(name) else ","
        self._refuse_ambiguous(name, rf"\d{{1,3}}{thousands_mark}\d{{3}}")
        return self._floats(name)

    def labels(self, name: str, *, any_case: bool = False) -> pd.Categorical:
        """Texts in order of first appearance, missing where blank."""
        codes, distinct = self._column(name).factorize()
        texts = pd.Series([label_of(cell) or None for cell in distinct], dtype=object)
        if any_case:  # AdamW and adamw are one recipe
            plain = texts.map(_plainly, na_action="ignore")
            texts = texts.groupby(plain).transform("first")
        merged, categories = texts.factorize()
        return pd.Categorical.from_codes(np.append(merged, -1)[codes], categories)

    def values(self, labels: pd.Categorical) -> list[float] | list[str]:
        """The categories: as numbers if they all are, and otherwise as texts."""
        texts = ["" if is_blank(text) else text for text in labels.categories]
        comma = _shows_decimal_comma(texts[:_SAMPLE], is_loss=False)
        if comma is None:
            comma = any(self._commas.values())
        try:
            numbers = [parse_cell(text, decimal_comma=comma) for text in texts]
        except InputError:
            return texts
        return [math.nan if number == LOGGED_NAN else number for number in numbers]

    def times(self, name: str) -> np.ndarray:
        """Seconds since 1970, from those, finer units or dates. Without an offset they are UTC."""
        column = self._column(name)
        if pd.api.types.is_numeric_dtype(column):
            return _epoch_seconds(column.to_numpy(float, na_value=np.nan))
        texts = column.astype("str").str.strip().str.replace(_ZONE_NAME, "", regex=True)
        texts = texts.str.replace(r",(\d)", r".\1", regex=True)
        numbers = _cast(texts)
        if numbers is not None:
            return _epoch_seconds(numbers)
        dates = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
        is_other_style = dates.isna() & contains(texts, _WHOLE_DATE)
        others = _local_dates(texts[is_other_style])
        if others is None:
            self.table.note(
                f"The dates of {name!r} in {self.table.origin} may have the day or the month "
                "first. Write them as in 2026-03-01 10:00.",
                "ambiguous_dates",
            )
        elif len(others):
            dates = dates.dt.as_unit("us").fillna(others.dt.as_unit("us"))
        if others is not None and (dates.isna() & contains(texts, r"\d")).any():
            self.table.note(
                f"Left out the cells of {name!r} in {self.table.origin} that are not dates "
                "such as 2026-03-01 10:00.",
                "unread_times",
            )
        return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float)

    def is_filled(self, name: str) -> np.ndarray:
        column = self._column(name)
        if pd.api.types.is_numeric_dtype(column):
            return column.notna().to_numpy()
        return contains(column.astype("str"), r"(?i)\d|^\s*[-+]?(nan|inf)\s*$")

    def _column(self, name: str) -> pd.Series:
        column = self.table.frame[name]
        if isinstance(column, pd.DataFrame):
            raise two_columns(self.table.origin, name)
        return column

    def _has_commas(self, name: str) -> bool:
        return self._commas.get(name, any(self._commas.values()))

    def _floats(self, name: str) -> np.ndarray:
        column = self._column(name)
        if pd.api.types.is_numeric_dtype(column):
            return column.to_numpy(float, na_value=np.nan)
        comma = self._has_commas(name)
        texts = column.astype("str")
        numbers = _cast(texts.str.translate(_SWAP_MARKS) if comma else texts)
        if numbers is not None:
            return numbers
        codes, distinct = texts.factorize()
        values = np.full(len(distinct) + 1, np.nan)
        for code, text in enumerate(distinct):
            try:
                values[code] = parse_cell(text, decimal_comma=comma)
            except InputError:
                style = "with a decimal comma" if comma else "like 3.21, 23B or 2.7e24"
                cause = (
                    f"{shown_cell(text)[:60]!r} is not a number. Write it {style}, "
                    "or remove the row if it is not data."
                )
                row = column.index[np.argmax(codes == code)]
                raise self.table.refusal(row, name, cause, "not_a_number") from None
        return values[codes]

    def _refuse_ambiguous(self, name: str, pattern: str) -> None:
        column = self._column(name)
        if pd.api.types.is_numeric_dtype(column):
            return
        texts = column.astype("str")
        ambiguous = texts[contains(texts, rf"^\s*{pattern}\s*$")]
        if len(ambiguous):
            text = ambiguous.iloc[0].strip()
            whole, rest = re.split("[.,]", text)
            cause = (
                f"{text!r} may be {whole}{rest} or {float(f'{whole}.{rest}'):g}. "
                "Use the table's decimal mark, and no mark between thousands."
            )
            raise self.table.refusal(ambiguous.index[0], name, cause, "ambiguous_number")


def parse_cell(text: str, *, decimal_comma: bool = False) -> float:
    """A typed number such as 1.2B, 45% or **2.58 ± 0.01**. A blank is NaN."""
    text = _ANNOTATION.sub("", tidy_text(text))
    if is_blank(text):
        return math.nan
    if not _SUPERSCRIPT.search(text):  # or a power of ten would become digits
        text = unicodedata.normalize("NFKC", text)
    text = text.strip("*")
    if decimal_comma:
        text = text.translate(_SWAP_MARKS)
    if text.endswith("%"):
        return parse_number(text[:-1]) / 100
    try:
        number = float(text)
    except ValueError:
        return parse_number(text)
    return LOGGED_NAN if math.isnan(number) else number


def parse_printed(texts: pd.Series) -> np.ndarray:
    """Numbers that a program printed, with a decimal point."""
    numbers = _cast(texts)
    if numbers is not None:
        return numbers
    codes, distinct = texts.factorize()
    return np.array([parse_cell(text) for text in distinct])[codes]


def contains(texts: pd.Series, pattern: str) -> np.ndarray:
    """As `Series.str.contains`, which searches in Python for a pattern such as ``\\d``."""
    found = pc.match_substring_regex(pa.array(texts, pa.large_string()), pattern)
    return found.fill_null(False).to_numpy(zero_copy_only=False)


def label_of(cell: object) -> str:
    if isinstance(cell, float):
        return "" if cell == LOGGED_NAN else f"{cell:.15g}"
    return tidy_text(str(cell))


def is_blank(text: str) -> bool:
    return _BLANK.fullmatch(text) is not None


def _cast(texts: pd.Series) -> np.ndarray | None:
    """Floats, if every cell is one as a program writes it."""
    try:
        numbers = pc.cast(pa.array(texts), pa.float64())
    except pa.ArrowInvalid:
        return None
    return pc.if_else(pc.is_nan(numbers), LOGGED_NAN, numbers).to_numpy(zero_copy_only=False)


def _sample(column: pd.Series) -> list[str]:
    if pd.api.types.is_numeric_dtype(column):
        return []
    filled = np.flatnonzero(column.notna())[:_SAMPLE]
    return [label_of(cell) for cell in column.iloc[filled]]


def _shows_decimal_comma(texts: list[str], *, is_loss: bool) -> bool | None:
    """Whether 1,234 is a little over one, by the cells that can be read one way only, if any."""
    commas = sum(1 for text in texts if _COMMA_IS_DECIMAL.match(text))
    points = sum(1 for text in texts if _POINT_IS_DECIMAL.match(text))
    if is_loss and not commas and not points:  # losses are not in the thousands
        commas = sum(1 for text in texts if "," in text)
        points = sum(1 for text in texts if "." in text)
    return commas > points if commas or points else None


def _plainly(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _local_dates(texts: pd.Series) -> pd.Series | None:
    """With the day or the month first, whichever goes back less often; None if that cannot tell."""
    month_first, day_first = (
        pd.to_datetime(texts, format="mixed", dayfirst=dayfirst, utc=True, errors="coerce")
        for dayfirst in (False, True)
    )
    if month_first.equals(day_first):
        return month_first
    month_first_reversals = (month_first.diff() < pd.Timedelta(0)).sum()
    day_first_reversals = (day_first.diff() < pd.Timedelta(0)).sum()
    if month_first_reversals == day_first_reversals:
        return None
    return month_first if month_first_reversals < day_first_reversals else day_first


def _epoch_seconds(values: np.ndarray) -> np.ndarray:
    earliest, latest = _EPOCH_SECONDS
    for _ in ("milli", "micro", "nano"):
        values = np.where(values > latest, values / 1000, values)
    return np.where((values > earliest) & (values < latest), values, np.nan)
