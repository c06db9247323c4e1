"""What a result says besides its numbers. Programs go by the `code`; the wording may change."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

# Findings short of a problem that can still change the answer, and so stand beside it.
_PROMINENT = {
    "held_out_near_miss",
    "off_trend",
    "priors_overrule",
    "refitted",
    "score_falls",
    "unused_columns",
}
# Assumptions that change no number. The page and the JSON have them, and a terminal does not.
_ROUTINE = {"checkpoints_assumed", "unfinished"}
# The topics of the checks that every answer from one fit shares.
_FIT_TOPICS = {"columns", "fit", "held_out", "identification", "rungs", "sampler"}


class Note(str):
    """A warning or an assumption, with a `code` and the run, metric or recipe it is `about`."""

    code: str
    about: str | None

    def __new__(cls, text: str, code: str = "note", about: str | None = None) -> Self:
        note = super().__new__(cls, text)
        note.code = code
        note.about = about
        return note

    def of(self, name: str) -> "Note":
        """The same note, led by what it is about."""
        return Note(f"{name}: {self}", self.code, name)


@dataclass(frozen=True)
class Finding:
    """The outcome of one check, with its figures in `values`.

    A `problem` means that the result should not be relied on.
    """

    topic: str
    level: Literal["ok", "note", "problem"]
    text: str
    remedy: str = ""
    code: str = field(default="finding", kw_only=True)
    values: Mapping[str, float | str] = field(default_factory=dict, kw_only=True, compare=False)


def problems(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.level == "problem"]


def is_prominent(finding: Finding) -> bool:
    return finding.level == "note" and finding.code in _PROMINENT


def is_about_the_fit(finding: Finding) -> bool:
    return finding.topic in _FIT_TOPICS


def is_routine(assumption: str) -> bool:
    return isinstance(assumption, Note) and assumption.code in _ROUTINE


def listed(names: Iterable[object], most: int = 4) -> str:
    """The first few names, and how many are left out."""
    words = [str(name) for name in names]
    first = ", ".join(words[:most])
    return f"{first} and {len(words) - most:,} more" if len(words) > most else first


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
