"""Keeps text that users wrote, such as run names, from acting as a formula or a terminal command."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from bayes_forecast.formatting import printable as printable
from bayes_forecast.formatting import short_label as short_label

if TYPE_CHECKING:
    import pandas as pd

# Apostrophes already in front count too, so that the reader can always take exactly one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def write_csv(table: pd.DataFrame, path: Path | str) -> None:
    """Write a table without its index. Text that a spreadsheet would run gets a leading apostrophe."""
    safe = table.copy()
    for position, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":
            safe.isetitem(position, table.iloc[:, position].map(_defuse))
    safe.columns = safe.columns.map(_defuse)
    safe.to_csv(path, index=False, lineterminator="\n", encoding="utf-8")


def _defuse(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
