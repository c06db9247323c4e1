"""What every result shares: its small print, and how it prints, plots and turns into JSON."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import asdict, replace
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from bayes_forecast.errors import ForecastWarning
from bayes_forecast.notes import Finding, Note, is_prominent, listed, problems
from bayes_forecast.sentences.captions import advice, finding_text

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.axes import Axes

_inside_a_call = ContextVar("inside_a_call", default=False)


def _outputs() -> ModuleType:
    """The package's one upward import, which the import contracts declare."""
    from bayes_forecast.report import outputs

    return outputs


class Plottable:
    """Anything that has a presenter: a result, a fit or a ladder."""

    _presenter: ClassVar[str]  # the name of its module in `report`

    def plot(self, ax: Axes | Iterable[Axes] | None = None) -> Axes | np.ndarray:
        """Draw the main figure with Matplotlib.

        Parameters
        ----------
        ax : Axes or several, optional
            The first panels are drawn on these. Without it, a new pyplot figure gets them all.

        Returns
        -------
        Axes, or an array of them
        """
        return _outputs().plot_on(self, ax)

    def _repr_html_(self) -> str | None:
        return _outputs().html(self)


class Result(Plottable):
    """An answer, with `findings` (whether to trust it), `warnings` and `assumptions`."""

    # Fields in some results, and worked out on demand in others.
    findings: Any
    warnings: Any
    assumptions: Any

    def _headline(self) -> list[str]:
        """The answer in sentences."""
        raise NotImplementedError

    def _answer(self) -> dict[str, object]:
        """The answer as JSON."""
        raise NotImplementedError

    def _save(self, folder: str | Path, *, overwrite: bool = False) -> list[Path]:
        """`bf.save`, for the layers below the report."""
        return _outputs().save(self, folder, overwrite=overwrite)

    def __repr__(self) -> str:
        lines = [finding_text(problem) for problem in problems(self.findings)]
        lines += self._headline()
        lines += [f"Warning: {text}" for text in cautions(self)]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        notes = [_note_record("warning", note) for note in self.warnings]
        notes += [_note_record("assumption", note) for note in self.assumptions]
        return self._answer() | {
            "findings": [asdict(finding) for finding in self.findings],
            "warnings": list(map(str, self.warnings)),
            "assumptions": list(map(str, self.assumptions)),
            "notes": notes,
        }


def cautions(result: Result) -> list[str]:
    """What stands under the answer: its warnings, and the notes that can change it."""
    prominent = [advice(finding) for finding in result.findings if is_prominent(finding)]
    return [*result.warnings, *prominent]


def warn_of(findings: Iterable[Finding], stacklevel: int = 3) -> None:
    if _inside_a_call.get():
        return
    for problem in problems(findings):
        warnings.warn(ForecastWarning(advice(problem), problem.code), stacklevel=stacklevel)


def warns[**P, R: Result](function: Callable[P, R]) -> Callable[P, R]:
    """Raise a public function's problems as warnings, and not again those of the ones it calls."""

    @wraps(function)
    def warning(*args: P.args, **keywords: P.kwargs) -> R:
        if _inside_a_call.get():
            return function(*args, **keywords)
        # Libraries' own catch_warnings, interleaved on threads, can leave every warning ignored.
        with warnings.catch_warnings():
            result = quietly(function, *args, **keywords)
        warn_of(result.findings)
        return result

    return warning


def quietly[**P, R](function: Callable[P, R], *args: P.args, **keywords: P.kwargs) -> R:
    """Call a public function as a part of another. Another thread cannot tell that by itself."""
    token = _inside_a_call.set(True)
    try:
        return function(*args, **keywords)
    finally:
        _inside_a_call.reset(token)


def merged_notes(notes: Mapping[str, Iterable[Note]]) -> tuple[Note, ...]:
    """The notes of several parts, such as metrics: each once, naming its parts unless all."""
    merged = []
    for note, names in _owners(notes).items():
        merged.append(note if len(names) == len(notes) else note.of(listed(names)))
    return tuple(merged)


def merged_doubts(findings: Mapping[str, Iterable[Finding]]) -> list[Finding]:
    """The same for the findings that are not `ok`."""
    merged = []
    for finding, names in _owners(findings).items():
        if len(names) < len(findings):
            finding = replace(finding, text=f"{listed(names)}: {finding.text}")
        if finding.level != "ok":
            merged.append(finding)
    return merged


def _owners[T](parts: Mapping[str, Iterable[T]]) -> dict[T, list[str]]:
    """The names of the parts that have each item."""
    owners: dict[T, list[str]] = {}
    for name, items in parts.items():
        for item in dict.fromkeys(items):
            owners.setdefault(item, []).append(name)
    return owners


def _note_record(kind: str, note: str) -> dict[str, str]:
    return {"kind": kind, "code": getattr(note, "code", "note"), "text": str(note)}
