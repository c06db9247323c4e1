"""What is known of each benchmark: its chance level, its number of questions, its own loss and its weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.readers.benchmarks import recognise

type Origin = Literal["given", "name", "inferred", "assumed"]

USUAL_CHANCES = (0.0, 0.2, 0.25, 1 / 3, 0.5)
MEAN, ONE_MINUS = (
    "mean",
    "1 minus ",
)  # the name of the mean of tasks; what an error rate's name is led by
ASSUMED_QUESTIONS, MOST_INFERRED_QUESTIONS = 1000, 25_000


@dataclass(frozen=True)
class Task:
    name: str
    chance: float
    questions: int
    chance_from: Origin = "given"
    questions_from: Origin = "given"
    loss: str | None = None  # the metric that holds the task's own loss
    weight: float = 1.0  # in the mean of tasks
    percent: bool = False  # whether the ladder logged it from 0 to 100

    @property
    def metric(self) -> str:
        """Its name in the logs."""
        return self.name.removeprefix(ONE_MINUS)

    @property
    def margin(self) -> float:
        """How far above chance guessing can get by luck."""
        return max(2 * float(np.sqrt(self.chance * (1 - self.chance) / self.questions)), 0.01)


def describe_task(
    name: str, given: Mapping[str, Any], scores: np.ndarray, *, percent: bool = False
) -> Task:
    """Complete what the user gave from the task's name and from its scores, which are shares."""
    chance, questions = recognise(name.removeprefix(ONE_MINUS))
    chances: dict[Origin, Any] = {
        "given": given.get("chance"),
        "name": chance,
        "inferred": _lowest_chance(scores),
    }
    counts: dict[Origin, Any] = {
        "given": given.get("questions"),
        "inferred": _denominator(scores),
        "name": questions,
    }
    counts |= {"assumed": ASSUMED_QUESTIONS}
    chance_from, questions_from = (
        next(key for key in found if found[key] is not None) for found in (chances, counts)
    )
    loss, weight = given.get("loss"), given.get("weight", 1.0)
    return Task(
        name,
        chances[chance_from],
        counts[questions_from],
        chance_from,
        questions_from,
        loss,
        weight,
        percent,
    )


def as_share(value: float | str, what: str) -> float:
    """A score as typed: 0.6, 60 or 60%."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = np.nan
    if not 0 <= number <= 100:
        raise InputError(
            f"{what} is {value!r}. Give a share such as 0.25, or a percentage.", code="bad_score"
        )
    return number / 100 if number > 1 or text.endswith("%") else number


def _lowest_chance(scores: np.ndarray) -> float:
    """The highest usual level that the worst scores do not fall clearly below."""
    return max(level for level in USUAL_CHANCES if level <= np.quantile(scores, 0.1) + 0.03)


def _denominator(scores: np.ndarray) -> int | None:
    """The fewest questions of which every score is a whole number, unless the scores are merely rounded."""
    distinct = np.unique(scores)[-40:]
    if len(distinct) < 5 or np.allclose(distinct, distinct.round(5), rtol=0, atol=6e-8):
        return None
    counts = np.arange(1, MOST_INFERRED_QUESTIONS + 1)[:, None]
    fits = (np.abs(distinct - np.rint(distinct * counts) / counts) < 6e-7).all(axis=1)
    return int(fits.argmax()) + 1 if fits.any() else None
