"""What `calibrate` says."""

from collections.abc import Iterable

from bayes_forecast.intervals import Row
from bayes_forecast.notes import Note, counted, listed

LOW_COVERAGE_REMEDY = (
    "Do not rely on them for ladders like these. Start from a variant with larger errors, or add "
    "cases."
)
ONE_FAMILY = Note(
    "With one family, leaving it out leaves nothing to learn from, so the scores are those of the "
    "start.",
    "one_family",
)


def _evidence(overall: Row) -> str:
    families = "family" if overall["families"] == 1 else "families"
    return f"{counted(overall['cases'], 'case')} in {overall['families']} {families}"


def headline(overall: Row) -> str:
    return (
        f"Learnt from {_evidence(overall)}. With each family left out of the learning, the 90% "
        f"intervals held {overall['in_90']:.0f}% of its outcomes, and the median was off by "
        f"{overall['error']:.2f}% (score {overall['score']:.2f})."
    )


def file_header(overall: Row) -> list[str]:
    return [
        f"# Written by `bayes-forecast calibrate` from {_evidence(overall)}.",
        "# A prior is a central 90% `range`, or a pinned `value`. docs/model.md has the equations.",
    ]


def far_from_start(names: Iterable[str]) -> Note:
    return Note(
        f"The cases move {listed(names)} as far as one calibration may. Check the new variant with "
        "a backtest, and calibrate again from it if it still misses.",
        "far_from_start",
    )


def selection_bias(start: str) -> Note:
    return Note(
        "The scores are out of sample only for cases that played no part in making the start, "
        f"{start!r}.",
        "selection_bias",
    )
