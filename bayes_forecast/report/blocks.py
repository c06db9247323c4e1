"""The parts of a summary. The terminal and the HTML report both render these, and treat all text as text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bayes_forecast.report.charts import Chart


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


Block = Answer | Heading | Paragraph | Alert | Problem | Code | Bullets | Table | Chart


def section(title: str, items: Sequence[str]) -> list[Block]:
    """A headed list, or nothing if it would be empty."""
    return [Heading(title), Bullets(items)] if items else []


def problems_first(blocks: Iterable[Block]) -> list[Block]:
    return sorted(blocks, key=lambda block: not isinstance(block, Problem))
