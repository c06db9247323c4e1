"""Tables whose cells already have types: DataFrames, Parquet files and Excel workbooks."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.readers.names import Wanted, tidy_text
from bayes_forecast.readers.table import Block, Table, check_document_size, header_score, to_cells

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_BLOCK_CELLS = 2**20


def open_frame(frame: pd.DataFrame, origin: str) -> Table:
    """A DataFrame has one kind of NaN, so there it means a blank."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame

    def blocks(positions: list[int]) -> Iterator[Block]:
        columns = {position: _frame_cells(frame.iloc[:, position]) for position in positions}
        yield Block(np.arange(len(frame)), columns)

    return Table(origin, [tidy_text(str(name)) for name in frame.columns], blocks, unit="position")


def _frame_cells(column: pd.Series) -> pa.Array:
    if column.dtype == object:
        return to_cells(column.where(column.notna(), None).tolist())
    cells = pa.array(column, from_pandas=True)
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def open_parquet(path: Path) -> Table:
    import pyarrow.parquet as parquet

    names = parquet.read_schema(path).names

    def blocks(positions: list[int]) -> Iterator[Block]:
        wanted, row = [names[position] for position in positions], 1
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            size = max(1000, _BLOCK_CELLS // max(len(wanted), 1))
            for batch in file.iter_batches(size, columns=wanted, use_threads=False):
                columns = {position: batch[names[position]] for position in positions}
                yield Block(row + np.arange(len(batch)), columns)
                row += len(batch)

    return Table(str(path), [tidy_text(name) for name in names], blocks)


def open_workbook(path: Path, wanted: Wanted) -> Table:
    """The first sheet that holds a table. Formulas give their saved values and are never evaluated."""
    with _workbook(path) as book:
        tops = {sheet.title: list(islice(_rows(sheet), 50)) for sheet in book.worksheets}
    headers = {}
    for title, rows in tops.items():
        texts = [["" if cell is None else str(cell) for cell in row] for row in rows]
        scores = [header_score(row, wanted) for row in texts]
        if scores and max(scores)[0]:
            index = scores.index(max(scores))
            headers[title] = (index + 1, [tidy_text(name) for name in texts[index]], max(scores)[0])
    if not headers:
        message = f"No sheet of {path} has column names such as run, step and loss in its top rows."
        raise InputError(message, code="unknown_format")
    title = next((title for title, found in headers.items() if found[2] > 1), next(iter(headers)))
    line, header, _ = headers[title]

    def blocks(positions: list[int]) -> Iterator[Block]:
        with _workbook(path) as book:
            for batch in batched(enumerate(islice(_rows(book[title]), line, None), line + 1), 5000):
                columns = {
                    position: to_cells(
                        [row[position] if position < len(row) else None for _, row in batch]
                    )
                    for position in positions
                }
                yield Block(np.array([number for number, _ in batch]), columns)

    table = Table(f"{path}, sheet {title!r}" if len(tops) > 1 else str(path), header, blocks)
    if line > 1:
        table.notes.append(
            Note(
                f"Skipped {counted(line - 1, 'row')} above the header of {table.origin}.",
                "title_rows",
            )
        )
    if len(headers) > 1:
        others = listed((repr(other) for other in headers if other != title), 12)
        table.notes.append(Note(f"Read only {table.origin}, not {others}.", "other_sheets"))
    return table


def _rows(sheet: "ReadOnlyWorksheet") -> Iterator[Sequence[object]]:
    sheet.reset_dimensions()  # some writers record a wrong size
    return sheet.iter_rows(values_only=True)


@contextmanager
def _workbook(path: Path) -> Iterator["Workbook"]:
    import openpyxl

    check_document_size(str(path), path.stat().st_size)
    try:
        with zipfile.ZipFile(path) as archive:
            check_document_size(
                f"{path}, unpacked,", sum(part.file_size for part in archive.infolist())
            )
        with (
            path.open("rb") as file,
            warnings.catch_warnings(action="ignore", category=UserWarning),
        ):
            yield openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    except (InputError, MemoryError):
        raise
    except Exception as problem:  # openpyxl lets through whatever its XML and zip layers raise
        raise InputError(
            f"{path} is a zip archive but not a readable .xlsx workbook ({problem}). Save the table as CSV.",
            code="unknown_format",
        ) from problem
