"""Tables whose cells already have types: DataFrames, Parquet files and Excel workbooks."""

from __future__ import annotations

import csv
import io
import warnings
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import listed
from bayes_forecast.readers.names import role_of, tidy_text
from bayes_forecast.readers.sources.delimited import find_header, open_delimited
from bayes_forecast.readers.table import MAX_RUNS, Table, check_document_size, column_of
from bayes_forecast.readers.wanted import Wanted

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet.worksheet import Worksheet


def open_frame(frame: pd.DataFrame, origin: str) -> Table:
    """A DataFrame has one kind of NaN, so there it means a blank."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    names = [tidy_text(str(name)) for name in frame.columns]
    frame = frame.set_axis(names, axis=1)
    is_unnamed_text = frame.index.names == [None] and frame.index.inferred_type == "string"
    if is_unnamed_text and "run" not in map(role_of, names):
        frame = frame.assign(run=frame.index)
    return Table(origin, frame.reset_index(drop=True), unit="position")


def open_parquet(path: Path, origin: str, wanted: Wanted) -> Table:
    import pyarrow.parquet as parquet

    with parquet.ParquetFile(path) as file:
        stored = file.schema_arrow.names
        names = {key: tidy_text(key) for key in stored}
        has_run = "run" in map(role_of, stored)
        kept = set(wanted.columns_to_keep(names.values(), MAX_RUNS + 1))
        columns = {}
        for key, name in names.items():
            if name in kept or wanted.purpose == "table":
                columns[name] = column_of(file.read([key], use_threads=False)[key])
    index = columns.pop("__index_level_0__", columns.pop("index_level_0", None))
    if index is not None and not has_run and pd.api.types.is_string_dtype(index):
        columns["run"] = index  # pandas saved the runs' names as an index without a name
    frame = pd.DataFrame(columns, copy=False)
    frame.index += 1
    unkept = [name for name in names.values() if name not in kept]
    return Table(origin, frame, list(dict.fromkeys([*columns, *unkept])))


def open_workbook(path: Path, origin: str, wanted: Wanted) -> Table:
    """The first sheet that holds a table. Formulas give their saved values."""
    worksheets = _workbook(path, origin).worksheets
    visible_first = sorted(worksheets, key=lambda sheet: sheet.sheet_state != "visible")
    sheets = {sheet.title: _as_csv(sheet) for sheet in visible_first}
    headers = {}
    for title, text in sheets.items():
        header = find_header(text, wanted)
        if header:
            headers[title] = header
    if not headers:
        message = f"No sheet of {origin} has column names such as run, step and loss near its top."
        raise InputError(message, code="unknown_format")
    titles = [title for title, header in headers.items() if header.known > 1] or list(headers)
    title = titles[0]
    if len(sheets) > 1:
        origin = f"{origin}, sheet {title!r}"
    table = open_delimited(origin, [(1, sheets[title])], headers[title], wanted)
    others = [repr(other) for other in headers if other != title]
    if others:
        table.note(f"Read only {origin}, not {listed(others, 12)}.", "other_sheets")
    return table


def _as_csv(sheet: Worksheet) -> str:
    """A sheet as text, so that titles and totals are found as in any table."""
    rows = [list(row) for row in sheet.iter_rows(min_row=1, min_col=1, values_only=True)]
    for merged in sheet.merged_cells.ranges:
        value = rows[merged.min_row - 1][merged.min_col - 1]
        is_title = merged.min_col == 1 and merged.max_col == sheet.max_column > 1
        for row, column in () if is_title else merged.cells:
            rows[row - 1][column - 1] = value
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for cells in rows:
        writer.writerow(["" if cell is None else str(cell).replace("\n", " ") for cell in cells])
    return text.getvalue()


def _workbook(path: Path, origin: str) -> Workbook:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(part.file_size for part in archive.infolist())
        check_document_size(f"{origin}, unpacked,", unpacked)
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return openpyxl.load_workbook(file, data_only=True, keep_links=False)
    except (InputError, MemoryError):
        raise
    except Exception:  # openpyxl lets through whatever its XML and zip layers raise
        raise InputError(
            f"{origin} is a zip archive but not a readable .xlsx workbook. Save the table as CSV.",
            code="unknown_format",
        ) from None
