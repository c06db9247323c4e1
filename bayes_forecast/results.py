"""What every result shares: its small print, and how it prints, plots and turns into JSON."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import asdict, replace
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from bayes_forecast.errors import ForecastWarning
from bayes_forecast.notes import Finding, Note, is_prominent, listed, problems

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.axes import Axes

_inside_a_call = ContextVar("inside_a_call", default=False)


class Plottable:
    _presenter: ClassVar[
        str
    ]  # its module in `report`, which is imported only when something is shown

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
        return import_module("bayes_forecast.report.outputs").plot_on(self, ax)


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

    def __repr__(self) -> str:
        found = [f"Problem: {each.text} {each.remedy}".strip() for each in problems(self.findings)]
        return "\n".join(
            [*found, *self._headline(), *(f"Warning: {text}" for text in cautions(self))]
        )

    def _repr_html_(self) -> str:
        return import_module("bayes_forecast.report.outputs").html(self)

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        said = {"warning": self.warnings, "assumption": self.assumptions}
        return self._answer() | {
            "findings": [asdict(finding) for finding in self.findings],
            "warnings": list(map(str, self.warnings)),
            "assumptions": list(map(str, self.assumptions)),
            "notes": [
                {"kind": kind, "code": getattr(note, "code", "note"), "text": str(note)}
                for kind, notes in said.items()
                for note in notes
            ],
        }


def cautions(result: Result) -> list[str]:
    """What stands under the answer: its warnings, and the notes that can change it."""
    notes = [each for each in result.findings if is_prominent(each)]
    return [*result.warnings, *(f"{each.text} {each.remedy}".strip() for each in notes)]


def warn_of(findings: Iterable[Finding], stacklevel: int = 3) -> None:
    if not _inside_a_call.get():
        for finding in problems(findings):
            warnings.warn(
                ForecastWarning(f"{finding.text} {finding.remedy}".strip(), finding.code),
                stacklevel=stacklevel,
            )


def warns[**P, R: Result](function: Callable[P, R]) -> Callable[P, R]:
    """Raise a public function's problems as warnings, and not again those of the ones that it calls."""

    @wraps(function)
    def warning(*args: P.args, **keywords: P.kwargs) -> R:
        if _inside_a_call.get():
            return function(*args, **keywords)
        # Libraries' own catch_warnings, interleaved on our threads, can leave every warning ignored for good.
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
    """The notes of several parts, such as metrics: each once, led by the parts that it is about unless by all."""
    return tuple(
        note if len(names) == len(notes) else note.of(listed(names))
        for note, names in _owners(notes).items()
    )


def merged_doubts(findings: Mapping[str, Iterable[Finding]]) -> list[Finding]:
    """The same for the findings that are not `ok`."""
    return [
        finding
        if len(names) == len(findings)
        else replace(finding, text=f"{listed(names)}: {finding.text}")
        for finding, names in _owners(findings).items()
        if finding.level != "ok"
    ]


def _owners[T](parts: Mapping[str, Iterable[T]]) -> dict[T, list[str]]:
    owners: dict[T, list[str]] = {}
    for name, own in parts.items():
        for item in dict.fromkeys(own):
            owners.setdefault(item, []).append(name)
    return owners
