"""Print blocks with Rich. Charts are for the page, and are passed over."""

import textwrap
from collections.abc import Iterable

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from bayes_forecast.formatting import printable
from bayes_forecast.report.blocks import (
    Alarm,
    Alert,
    Answer,
    Block,
    Bullets,
    Code,
    Heading,
    Paragraph,
    Problem,
    Replies,
    Table,
    problems_first,
    without_charts,
)
from bayes_forecast.sentences.signoff import Reply

WIDTH = 120  # at most
STYLES = {
    Answer: "bold",
    Heading: "bold cyan",
    Paragraph: "",
    Problem: "bold red",
    Alarm: "bold red",
}


def show(blocks: Iterable[Block]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    previous = None
    for block in problems_first(without_charts(blocks)):
        if previous and not _belong_together(previous, block):
            console.print()
        console.print(_renderable(block, console.width), soft_wrap=isinstance(block, Code))
        previous = block


def _belong_together(first: Block, second: Block) -> bool:
    return isinstance(first, Heading) or (isinstance(first, Alert) and isinstance(second, Alert))


def _renderable(block: Block, width: int) -> RenderableType:
    match block:
        case Bullets(items):
            return Text("\n".join(_wrapped(f"- {item}", width, "  ") for item in items))
        case Table():
            return _grid(block)
        case Replies(items):
            return Text("\n").join(_reply(reply, width) for reply in items)
        case Code(text):
            return Text(printable(text))
        case Alert(text):
            return Text(_wrapped(f"Warning: {text}", width), "yellow")
        case Answer(text) | Heading(text) | Paragraph(text) | Problem(text) | Alarm(text):
            return Text(_wrapped(text, width), STYLES[type(block)])
    raise TypeError(f"A terminal cannot show a {type(block).__name__}.")


def _reply(reply: Reply, width: int) -> Text:
    lines = Text(_wrapped(f"{reply.question} {reply.answer}", width, "  "), "bold")
    detail = Text(_wrapped(f"  {reply.detail}", width, "  "), "not bold")
    return Text("\n").join([lines, detail]) if reply.detail else lines


def _grid(table: Table) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False)
    for index, name in enumerate(table.header):
        is_text = index < table.text_columns
        grid.add_column(
            Text(printable(name)), justify="left" if is_text else "right", overflow="fold"
        )
    for row in table.rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid


def _wrapped(text: str, width: int, indent: str = "") -> str:
    return textwrap.fill(printable(text), width, subsequent_indent=indent, break_on_hyphens=False)
