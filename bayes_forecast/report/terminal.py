"""Print blocks with Rich. Charts are for the report, and are passed over."""

import textwrap
from collections.abc import Iterable

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from bayes_forecast.report.blocks import (
    Alert,
    Answer,
    Block,
    Bullets,
    Code,
    Heading,
    Problem,
    Table,
    problems_first,
)
from bayes_forecast.report.charts import Chart
from bayes_forecast.report.text import printable

STYLES = {Answer: "bold", Heading: "bold cyan", Alert: "yellow", Problem: "bold red"}


def show(blocks: Iterable[Block]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = min(console.width, 120) if console.is_terminal else 120
    previous = None
    for block in problems_first(blocks):
        if isinstance(block, Chart):
            continue
        if (
            previous
            and not isinstance(previous, Heading)
            and not (isinstance(previous, Alert) and isinstance(block, Alert))
        ):
            console.print()
        console.print(_renderable(block, console.width), soft_wrap=isinstance(block, Code))
        previous = block


def _renderable(block: Block, width: int) -> RenderableType:
    if isinstance(block, Bullets):
        return Text("\n".join(_wrapped(f"- {item}", width, "  ") for item in block.items))
    if isinstance(block, Table):
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False)
        for index, name in enumerate(block.header):
            grid.add_column(
                Text(printable(name)),
                justify="left" if index < block.text_columns else "right",
                overflow="fold",
            )
        for row in block.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        return grid
    assert not isinstance(block, Chart)
    if isinstance(block, Code):
        return Text(printable(block.text))
    text = f"Warning: {block.text}" if isinstance(block, Alert) else block.text
    return Text(_wrapped(text, width), STYLES.get(type(block), ""))


def _wrapped(text: str, width: int, indent: str = "") -> str:
    return textwrap.fill(printable(text), width, subsequent_indent=indent, break_on_hyphens=False)
