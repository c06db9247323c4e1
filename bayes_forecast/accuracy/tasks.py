"""Which metrics are tasks, and what is known of each: chance level, questions, loss and weight."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note, listed
from bayes_forecast.readers import Source, read_text_table
from bayes_forecast.readers.benchmarks import recognise
from bayes_forecast.readers.names import fold, is_accuracy, is_loss
from bayes_forecast.runs.numbers import parse_number
from bayes_forecast.sentences import accuracy as sentences

type Origin = Literal["given", "stated", "name", "inferred", "assumed"]

MEAN = "mean"  # the name of the tasks' weighted mean
ONE_MINUS = "1 minus "  # leads the name of an error rate that was turned into an accuracy
TASK_COLUMNS = ("task", "chance", "questions", "loss", "weight", "shots")
USUAL_PATTERNS = ("*acc*", "*exact_match*")
USUAL_CHANCES = (0.0, 0.2, 0.25, 1 / 3, 0.5)
LOSS_WORDS = ("bpb", "loss", "ce_loss", "nll")
# Of one task's metrics, the first of these that it has stands for it.
PREFERRED_METRICS = ("acc_norm", "len_norm", "acc_per_char", "accuracy", "acc", "exact_match")

# All of these are judgements.
ASSUMED_QUESTIONS = 1000
MOST_INFERRED_QUESTIONS = 25_000  # beyond this, single precision lets any scores fit some count
BELOW_CHANCE = 0.03  # how far a tenth of the scores may lie under the chance level
FEWEST_SUBJECTS = 4  # tasks whose names extend a task's, for that to be taken as their group

_METRIC_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(PREFERRED_METRICS)})(?![a-z])", re.I)
_ERROR_RATE = re.compile(
    r"(?<![a-z\d])(?:1|one)[ _]*(?:-|minus)[ _]*acc|^(?!.*acc).*(?<![a-z])err(?:or)?(?![a-z])", re.I
)
_SPREAD = re.compile(
    r"std_?err|(?<![a-z])(?:std|stdev|stddev|sem)(?![a-z])|acc\w*[_/ ](?:se|sd|ci)$", re.I
)


@dataclass(frozen=True)
class Request:
    """What the user says of a task, or of all that match a pattern. None is unsaid."""

    chance: float | None = None
    questions: int | None = None
    loss: str | None = None
    weight: float | None = None
    shots: int | None = None

    def updated(self, other: "Request") -> "Request":
        """With whatever the other says in place of this."""
        said = {name: value for name, value in vars(other).items() if value is not None}
        return replace(self, **said)


type Requests = dict[str, Request]  # by name or pattern


@dataclass(frozen=True)
class Task:
    """A benchmark, as the model uses it."""

    name: str
    chance: float
    questions: int
    chance_from: Origin = "given"
    questions_from: Origin = "given"
    loss: str | None = None  # the metric that holds the task's own loss
    weight: float = 1.0  # in the mean of the tasks
    percent: bool = False  # whether the ladder logged it from 0 to 100
    shots: int | None = None  # where a harness states them

    @property
    def metric(self) -> str:
        """Its name in the logs."""
        return self.name.removeprefix(ONE_MINUS)

    @property
    def margin(self) -> float:
        """How far above chance guessing can get: two binomial standard deviations, or a point."""
        return max(2 * float(np.sqrt(self.chance * (1 - self.chance) / self.questions)), 0.01)


def read_tasks(source: Source) -> tuple[Requests, list[Note]]:
    """Read a table with `task` and any of the other `TASK_COLUMNS`. Further columns are noted."""
    table = read_text_table(source, TASK_COLUMNS)
    unread = [name for name in table if fold(name) not in TASK_COLUMNS]
    known = table.drop(columns=unread).rename(columns=fold)
    if "task" not in known or known.columns.has_duplicates:
        raise InputError(
            f"The tasks have the columns {listed(table, 8)}. They need `task`, and may have one "
            f"each of {', '.join(TASK_COLUMNS[1:])}.",
            "bad_tasks",
        )
    absent = [name for name in TASK_COLUMNS if name not in known]
    for name in unread:
        meant = get_close_matches(fold(name), absent, cutoff=0.8)
        if meant:
            raise InputError(
                f"The tasks have a column {name!r}. Name it `{meant[0]}` if it holds that, and "
                "otherwise something unlike it.",
                "bad_tasks",
            )

    requests: Requests = {}
    for number, row in known.iterrows():
        cells = {column: cell for column, cell in row.items() if cell}
        if not cells:
            continue
        place = f"row {number} of the tasks"
        name = cells.pop("task", None)
        if name is None or name in requests:
            fault = "repeated" if name else "blank"
            raise InputError(f"In {place}, the task is {fault}.", "bad_tasks")
        requests[name] = _request(cells, place)
    if not requests:
        raise InputError("The table of tasks has no rows. Add one for each task.", "bad_tasks")
    return requests, [sentences.unread_columns(unread)] if unread else []


def _request(cells: Mapping[str, str], place: str) -> Request:
    def number(column: str, wanted: str, lowest: float, below: float = np.inf) -> float | None:
        if column not in cells:
            return None
        try:
            value = _cell_number(column, cells[column])
        except InputError:
            value = np.nan
        is_count = column in ("questions", "shots")
        if not lowest <= value < below or (is_count and not value.is_integer()):
            message = f"In {place}, {column} is {cells[column]!r}. Give {wanted}."
            raise InputError(message, "bad_tasks")
        return value

    questions = number("questions", "a whole number", lowest=1)
    shots = number("shots", "a whole number", lowest=0)
    return Request(
        chance=number("chance", "a share below 1, such as 0.25", lowest=0, below=1),
        questions=None if questions is None else int(questions),
        loss=cells.get("loss"),
        weight=number("weight", "a number, 0 or more", lowest=0),
        shots=None if shots is None else int(shots),
    )


def _cell_number(column: str, cell: str) -> float:
    if column == "chance":
        return as_share(cell, column)
    return parse_number(cell.removesuffix("-shot"))


def as_share(value: float | str, what: str) -> float:
    """A score as typed (0.6, 60 or 60%), as a share."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = np.nan
    if not 0 <= number <= 100:
        message = f"{what} is {value!r}. Give a share such as 0.25, or a percentage."
        raise InputError(message, "bad_score")
    return number / 100 if number > 1 or text.endswith("%") else number


def matching_names(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that a glob matches; or that a plain name does, whatever their punctuation."""
    names = list(names)
    if pattern in names:
        return [pattern]
    if re.search(r"[*?\[]", pattern):
        return [name for name in names if fnmatchcase(name.casefold(), pattern.casefold())]
    return [name for name in names if fold(name) == fold(pattern)]


def is_error_rate(name: str) -> bool:
    return bool(_ERROR_RATE.search(name))


def wanted_patterns(requests: Requests) -> list[str]:
    """What to read of the logs: the tasks, and their own losses as named or as usually called."""
    patterns = list(requests or USUAL_PATTERNS)
    losses = [request.loss for request in requests.values() if request.loss]
    if not losses:
        for pattern in patterns:
            losses += _usual_loss_names(pattern)
    return list(dict.fromkeys([*patterns, *losses]))


def _usual_loss_names(name: str) -> list[str]:
    """What a task's own loss may be called: `loss_mmlu` beside `acc_mmlu`."""
    if not _METRIC_WORD.search(name):
        return []
    return [_METRIC_WORD.sub(word, name, count=1) for word in LOSS_WORDS]


def choose_tasks(
    found: Sequence[str], requests: Requests, loss: str, groups: Mapping[str, Sequence[str]]
) -> tuple[Requests, list[Note]]:
    """The metrics that are tasks, each with what the user says of it and its own loss.

    Parameters
    ----------
    found : list of str
        The metrics that were read.
    requests : dict
        If empty, every metric that is named like an accuracy is asked for.
    loss : str
        The ladder's metric.
    groups : dict
        By metric, the groups that a harness puts its task in.
    """
    scores = [name for name in found if not (is_loss(name) or _SPREAD.search(name) or name == loss)]
    chosen: Requests = {}
    caught = []
    if not requests:
        usual = {name for pattern in USUAL_PATTERNS for name in matching_names(pattern, scores)}
        caught = [name for name in scores if name in usual and is_accuracy(name)]
        chosen = dict.fromkeys(_one_for_each_task(caught, groups), Request())
    for pattern, request in requests.items():
        names = [pattern] if pattern in found else matching_names(pattern, scores)
        if not names:
            message = f"The ladder has no score that matches {pattern!r}."
            raise InputError(message, "unknown_metric")
        caught += names
        for name in _one_for_each_task(names, groups):
            chosen[name] = chosen.get(name, Request()).updated(request)
    _require_scores(chosen, loss)

    are_losses_named = any(request.loss for request in requests.values())
    for name, request in chosen.items():
        own = _own_loss(name, request, found, are_losses_named)
        chosen[name] = replace(request, loss=None if own == loss else own)
    passed_over = [name for name in dict.fromkeys(caught) if name not in chosen]
    return chosen, [sentences.counted_once(passed_over)] if passed_over else []


def _require_scores(chosen: Requests, loss: str) -> None:
    if not chosen:
        raise InputError(
            "No metric of the ladder is named like an accuracy. Name the scores with "
            f"{option('task', 'eval/*/score')} or {option('tasks', 'tasks.csv')}.",
            "unknown_metric",
        )
    for name in chosen:
        if name == MEAN:
            message = f"{MEAN!r} stands for the mean of the tasks. Rename that metric."
            raise InputError(message, "bad_tasks")
        if name == loss or (is_loss(name) and not _METRIC_WORD.search(name)):
            message = f"{name!r} is a loss, not a score. `forecast` forecasts losses."
            raise InputError(message, "loss_as_task")


def _own_loss(name: str, request: Request, found: Sequence[str], named_only: bool) -> str | None:
    if request.loss:
        matches = matching_names(request.loss, found)
        if not matches:
            message = f"The ladder has no {request.loss!r}, the loss of {name!r}."
            raise InputError(message, "unknown_metric")
        return matches[0]
    if named_only:
        return None
    for usual in _usual_loss_names(name):
        for match in matching_names(usual, found):
            return match
    return None


def _one_for_each_task(names: Sequence[str], groups: Mapping[str, Sequence[str]]) -> list[str]:
    """Of the metrics that a pattern matches: one for each task, and no subject of a group."""
    metrics_of: dict[str, list[str]] = {}
    for name in names:
        task = name.rpartition("/")[0] if name in groups else _task_of(name)
        metrics_of.setdefault(task, []).append(name)
    best = {task: min(metrics, key=_preference) for task, metrics in metrics_of.items()}

    subjects = {task for task, name in best.items() if best.keys() & set(groups.get(name, ()))}
    if not any(groups.values()):
        # A plain table states no groups, but mmlu_anatomy and its like are still parts of mmlu.
        for group in best:
            extending = {task for task in best if task.startswith(f"{group}_")}
            if len(extending) >= FEWEST_SUBJECTS:
                subjects |= extending
    return [name for task, name in best.items() if task not in subjects]


def _task_of(name: str) -> str:
    """A metric's name without the word for the metric, as `eval_piqa` for `eval/piqa/acc_norm`."""
    if not _METRIC_WORD.search(name):
        return name
    return "_".join(re.findall(r"[^\W_]+", _METRIC_WORD.sub("", name, count=1)))


def _preference(name: str) -> int:
    word = _METRIC_WORD.search(name)
    return PREFERRED_METRICS.index(word[0].casefold()) if word else len(PREFERRED_METRICS)


def known_chance(metric: str, request: Request) -> float | None:
    """The chance level, if the user gives it or the benchmark is well known."""
    return recognise(metric)[0] if request.chance is None else request.chance


def describe_task(
    name: str, request: Request, scores: np.ndarray, stated_questions: int | None, percent: bool
) -> Task:
    """Complete what the user gave, from the harness, the task's name and its scores (shares)."""
    usual_chance, usual_questions = recognise(name.removeprefix(ONE_MINUS))
    chance, chance_from = _first_known(
        {"given": request.chance, "name": usual_chance, "inferred": _lowest_chance(scores)}
    )
    questions, questions_from = _first_known(
        {
            "given": request.questions,
            "stated": stated_questions,
            "inferred": _denominator(scores),
            "name": usual_questions,
            "assumed": ASSUMED_QUESTIONS,
        }
    )
    return Task(
        name=name,
        chance=chance,
        questions=questions,
        chance_from=chance_from,
        questions_from=questions_from,
        loss=request.loss,
        weight=1.0 if request.weight is None else request.weight,
        percent=percent,
        shots=request.shots,
    )


def _first_known[T](values: Mapping[Origin, T | None]) -> tuple[T, Origin]:
    return next((value, origin) for origin, value in values.items() if value is not None)


def _lowest_chance(scores: np.ndarray) -> float:
    """The highest usual level that the worst scores do not fall clearly below."""
    highest = np.quantile(scores, 0.1) + BELOW_CHANCE
    return max(level for level in USUAL_CHANCES if level <= highest)


def _denominator(scores: np.ndarray) -> int | None:
    """The fewest questions of which every score is a whole number, unless they are just rounded."""
    distinct = np.unique(scores)[-40:]
    is_rounded = np.allclose(distinct, distinct.round(5), rtol=0, atol=6e-8)
    if len(distinct) < 5 or is_rounded:
        return None
    counts = np.arange(1, MOST_INFERRED_QUESTIONS + 1)[:, None]
    nearest = np.rint(distinct * counts) / counts
    fits = (np.abs(distinct - nearest) < 6e-7).all(axis=1)  # scores are often logged to 6 places
    return int(fits.argmax()) + 1 if fits.any() else None


def task_notes(tasks: Sequence[Task]) -> list[Note]:
    """Whatever was neither given nor stated."""
    notes = []
    for origin in ("name", "inferred"):
        chances = {task.name: task.chance for task in tasks if task.chance_from == origin}
        if chances:
            notes.append(sentences.chance_levels(origin, chances))
    for origin in ("name", "inferred", "assumed"):
        counts = {task.name: task.questions for task in tasks if task.questions_from == origin}
        if counts:
            notes.append(sentences.question_counts(origin, counts))
    return notes


def find_task(name: str, tasks: Sequence[Task]) -> str:
    """The task of that name, or the only one whose name holds it. One task is its own mean."""
    names = [task.name for task in tasks]
    if name == MEAN:
        return MEAN if len(names) > 1 else names[0]
    if name in names:
        return name
    found = [each for each in names if name.casefold() in each.casefold()]
    if len(found) != 1:
        cause = "could be any of" if found else "is not among"
        message = f"The task {name!r} {cause}: {listed(found or names, 20)}."
        raise InputError(message, "unknown_task")
    return found[0]
