"""What a presenter lays out. The terminal and the page render blocks, and keep text as text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from bayes_forecast.report.charts import Chart, Sheet

if TYPE_CHECKING:
    import pandas as pd

    from bayes_forecast.fitting import Fit, MetricsFit
    from bayes_forecast.sentences.signoff import Reply

    # A table for a CSV file, a fit, text, a further page, or a function that writes a given path.
    type Content = pd.DataFrame | Fit | MetricsFit | str | Report | Callable[[Path], object]


@dataclass(frozen=True)
class Answer:
    text: str


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Alert:
    text: str


@dataclass(frozen=True)
class Problem:
    """Shown above everything else, so that a bad fit never reads as a good one."""

    text: str


@dataclass(frozen=True)
class Alarm:
    """A live run that needs attention: the one thing that is shown even above a problem."""

    text: str


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 0  # how many of the first columns hold words, and so align left
    minor_columns: Sequence[int] = ()  # which a phone's screen leaves out


@dataclass(frozen=True)
class Replies:
    """Questions with their answers."""

    items: Sequence[Reply]


Sentence = Answer | Heading | Paragraph | Alert | Alarm | Problem | Code
Block = Sentence | Bullets | Table | Replies | Chart


@dataclass(frozen=True)
class Files:
    """The names of a command's files, which are checked before any slow work."""

    command: str
    page: str | None
    figure: str | None
    others: tuple[str, ...] = ()
    routine: bool = False  # the command is rerun all the time, and replaces its own files unasked

    @property
    def names(self) -> list[str]:
        return [name for name in (*self.others, self.figure, self.page) if name]


@dataclass(frozen=True, eq=False)
class Report:
    """A result in full: its page, its figure, and the contents of its other files by name."""

    title: str
    blocks: Sequence[Block]
    figure: Sheet
    contents: Mapping[str, Content] = field(default_factory=dict)
    provenance: str = ""  # follows the command line under "How to reproduce it"


def section(title: str, items: Sequence[str]) -> list[Block]:
    """A headed list, or nothing if it would be empty."""
    return [Heading(title), Bullets(items)] if items else []


def charts_among(blocks: Iterable[Block]) -> list[Chart]:
    return [block for block in blocks if isinstance(block, Chart)]


def without_charts(blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if not isinstance(block, Chart)]


def problems_first(blocks: Iterable[Block]) -> list[Block]:
    return sorted(blocks, key=lambda block: {Alarm: 0, Problem: 1}.get(type(block), 2))
