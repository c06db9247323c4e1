"""Reads the chosen columns of a table as typed arrays, and says where a cell is wrong."""

from collections.abc import Iterator, Sequence

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.readers.cells import (
    BadCellError,
    read_labels,
    read_numbers,
    shows_decimal_comma,
)
from bayes_forecast.readers.limits import check_run_count
from bayes_forecast.readers.names import split_unit
from bayes_forecast.readers.table import Block, Table

type Arrays = dict[int, np.ndarray]
ROW = -1  # where an `Arrays` keeps the rows' numbers


class ColumnReader:
    """Numbers and losses come as floats, and labels as indices into `texts`, where 0 is a blank."""

    def __init__(
        self,
        table: Table,
        *,
        numbers: Sequence[int] = (),
        losses: Sequence[int] = (),
        labels: Sequence[int] = (),
        run: int | None = None,
    ) -> None:
        self.table, self.numbers, self.losses, self.run = table, numbers, dict.fromkeys(losses), run
        self.texts: dict[int, dict[str, int]] = {position: {"": 0} for position in labels}
        self._commas: dict[int, bool] = {}  # a column that does not show its decimal mark follows the others

    def refusal(self, row: float, position: int, cause: str) -> InputError:
        table = self.table
        return InputError(f"{table.origin}, {table.unit} {int(row)}, column {table.header[position]!r}: {cause}")

    def blocks(self) -> Iterator[Arrays]:
        for block in self.table.blocks(sorted({*self.numbers, *self.losses, *self.texts})):
            self._learn_decimal_marks(block)
            arrays = {position: self._labels(block, position) for position in self.texts}
            if self.run is not None:
                check_run_count(self.table.origin, len(self.texts[self.run]) - 1)
            for position in (*self.numbers, *self.losses):
                arrays[position] = self._numbers(block, position)
            filled = np.zeros(len(block.rows), bool)
            for position, values in arrays.items():
                filled |= values > 0 if position in self.texts else ~np.isnan(values)
            arrays[ROW] = block.rows
            yield (arrays if filled.all() else {position: values[filled] for position, values in arrays.items()})

    def whole(self) -> Arrays:
        positions = (ROW, *self.numbers, *self.losses, *self.texts)
        pieces: dict[int, list[np.ndarray]] = {position: [np.empty(0, np.int32)] for position in positions}
        for arrays in self.blocks():
            for position, values in arrays.items():
                pieces[position].append(values)
        return {position: np.concatenate(pieces.pop(position)) for position in list(pieces)}

    def _labels(self, block: Block, position: int) -> np.ndarray:
        codes, texts = read_labels(block.cells(position))
        known = self.texts[position]
        return np.array([known.setdefault(text, len(known)) for text in texts], np.int32)[codes]

    def _learn_decimal_marks(self, block: Block) -> None:
        for position in (*self.numbers, *self.losses):
            if position not in self._commas and position in block.columns:
                shown = shows_decimal_comma(block.columns[position], is_loss=position in self.losses)
                if shown and not any(self._commas.values()):
                    self.table.notes.append(f"Read the commas in {self.table.origin} as decimal marks.")
                if shown is not None:
                    self._commas[position] = shown

    def _numbers(self, block: Block, position: int) -> np.ndarray:
        comma = self._commas.get(position, any(self._commas.values()))
        try:
            values = read_numbers(block.cells(position), decimal_comma=comma, is_loss=position in self.losses)
        except BadCellError as problem:
            raise self.refusal(block.rows[problem.index], position, str(problem)) from None
        unit = split_unit(self.table.header[position])[1]
        return values if unit == 1 else np.round(values * unit, 3)
