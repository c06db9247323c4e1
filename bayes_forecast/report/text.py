"""Keeps text that users wrote, such as run names, from acting as a formula or a terminal command."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

# Apostrophes already in front count too, so that the reader can always take exactly one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_DIRECTION_MARKS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def write_csv(table: pd.DataFrame, path: Path | str) -> None:
    """Write a table without its index. Text that a spreadsheet would run gets a leading apostrophe."""
    safe = table.copy()
    for position, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":
            safe.isetitem(position, table.iloc[:, position].map(_defuse))
    safe.columns = safe.columns.map(_defuse)
    safe.to_csv(path, index=False, lineterminator="\n", encoding="utf-8")


def printable(text: object) -> str:
    """Text on one line, with control characters spelt out. Give Rich the result as `Text`, not as markup."""
    return "".join(ascii(letter)[1:-1] if _is_control(letter) else letter for letter in str(text))


def _defuse(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _is_control(letter: str) -> bool:
    return unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") or letter in _DIRECTION_MARKS


def short_label(metric: str, most: int = 32) -> str:
    """A long metric's name without its leading folders, as in .../c4_en/loss."""
    parts = metric.split("/")
    while len("/".join(parts)) > most and len(parts) > 2:
        parts.pop(0)
    return metric if len(parts) == metric.count("/") + 1 else "…/" + "/".join(parts)
