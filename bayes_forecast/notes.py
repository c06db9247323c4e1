"""What a result says besides its numbers. Programs go by the `code`; the wording may change."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

_PROMINENT = {"held_out_near_miss", "priors_overrule", "splits_rungs", "unused_columns"}


class Note(str):
    """A warning or an assumption: a sentence, with a `code` and the run, metric or recipe that it is `about`."""

    code: str
    about: str | None

    def __new__(cls, text: str, code: str = "note", about: str | None = None) -> Self:
        note = super().__new__(cls, text)
        note.code, note.about = code, about
        return note

    def of(self, name: str) -> "Note":
        """The same note, led by what it is about."""
        return Note(f"{name}: {self}", self.code, name)


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. A `problem` means that the result should not be relied on."""

    topic: str
    level: Literal["ok", "note", "problem"]
    text: str
    remedy: str = ""
    code: str = field(default="finding", kw_only=True)
    values: Mapping[str, float | str] = field(
        default_factory=dict, kw_only=True, compare=False
    )  # its figures


def problems(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.level == "problem"]


def is_prominent(finding: Finding) -> bool:
    """Whether it is short of a problem but can still change the answer, and so stands beside it like a warning."""
    return finding.level == "note" and finding.code in _PROMINENT


def listed(names: Iterable[object], most: int = 4) -> str:
    """The first few names, and how many are left out."""
    words = list(map(str, names))
    return ", ".join(words[:most]) + (
        f" and {len(words) - most:,} more" if len(words) > most else ""
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def problem_texts(findings: Iterable[Finding]) -> list[str]:
    return [finding.text for finding in problems(findings)]
