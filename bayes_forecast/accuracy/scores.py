"""Benchmark scores as shares, each at its place in its run, with the tasks that they belong to.

A table of scores has `metric`, `run`, `tokens` and `value`, in order of tokens. Tasks' own losses are in it too.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_forecast.accuracy.tasks import MEAN, ONE_MINUS, Task, as_share, describe_task
from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.readers import Columns, Source, read_scores, read_text_table
from bayes_forecast.readers.names import fold, is_accuracy, is_loss
from bayes_forecast.runs.numbers import parse_number
from bayes_forecast.runs.runset import Ladder, RunSet, complete_columns

COLUMNS = ["metric", "run", "tokens", "value"]
TASK_COLUMNS = ("task", "chance", "questions", "loss", "weight")
USUAL_PATTERNS = ("*acc*", "*exact_match*")
FEWEST_RUNS = 2
EARLIEST = 0.1  # of a run; before that a model is ruled by its warm-up
ROWS_IN_ALL, MOST_ROWS_A_RUN, MOST_RUNS = 64, 8, 150
NEARBY = 0.02  # in log tokens: a score this close to a run's first or last loss is taken to be from there
_ACCURACY_WORD = re.compile(
    r"(?<![a-z])(?:len_norm|acc_norm|acc_per_char|accuracy|acc|exact_match)(?![a-z])", re.I
)
_ERROR_RATE = re.compile(
    r"(?<![a-z\d])(?:1|one)[ _]*(?:-|minus)[ _]*acc|^(?!.*acc).*(?<![a-z])err(?:or)?(?![a-z])", re.I
)
_SPREAD = re.compile(r"std_?err|(?<![a-z])std(?![a-z])", re.I)

type Given = dict[str, dict[str, Any]]  # what the user said of each task, by name or pattern


class Scores(NamedTuple):
    tasks: tuple[Task, ...]
    table: pd.DataFrame
    notes: list[Note]  # what reading them assumed


def read_tasks(source: Source) -> Given:
    """Read a table with `task` and any of `chance`, `questions`, `loss` and `weight`."""
    table = read_text_table(source, TASK_COLUMNS).rename(columns=fold)
    if "task" not in table or table.columns.has_duplicates or set(table) - set(TASK_COLUMNS):
        raise InputError(
            f"The tasks have the columns {listed(table, 8)}. They need `task`, and may have one each of "
            f"{', '.join(TASK_COLUMNS[1:])}.",
            code="bad_tasks",
        )
    given: Given = {}
    for number, row in table.iterrows():
        cells, place = (
            {name: cell for name, cell in row.items() if cell},
            f"row {number} of the tasks",
        )
        if not cells:
            continue
        if (name := cells.pop("task", None)) is None or name in given:
            raise InputError(
                f"In {place}, the task is {'repeated' if name else 'blank'}.", code="bad_tasks"
            )
        given[name] = {column: _task_cell(column, cell, place) for column, cell in cells.items()}
    if not given:
        raise InputError("The table of tasks has no rows. Add one for each task.", code="bad_tasks")
    return given


def _task_cell(column: str, cell: str, place: str) -> str | float:
    if column == "loss":
        return cell
    try:
        number = as_share(cell, column) if column == "chance" else parse_number(cell)
    except InputError:
        number = np.nan
    is_sound, wanted = {
        "chance": (number < 1, "a share below 1, such as 0.25"),
        "questions": (number >= 1 and number.is_integer(), "a whole number"),
        "weight": (0 <= number < np.inf, "a number, 0 or more"),
    }[column]
    if not is_sound:
        raise InputError(f"In {place}, {column} is {cell!r}. Give {wanted}.", code="bad_tasks")
    return int(number) if column == "questions" else number


def ladder_scores(
    sources: Sequence[Source],
    ladder: Ladder,
    given: Given,
    excluded: Iterable[str] = (),
    columns: Columns = None,
) -> Scores:
    """The tasks, their scores and own losses on the ladder's runs, and what was assumed."""
    patterns = list(given or USUAL_PATTERNS)
    losses = [said["loss"] for said in given.values() if "loss" in said]
    guessed = [] if losses else [guess for pattern in patterns for guess in _loss_names(pattern)]
    table, notes = _read(sources, [*patterns, *losses, *guessed], columns=columns)
    found = list(table["metric"].unique())
    chosen = _choose_tasks(found, given, ladder.metric)
    for metric, said in chosen.items():
        candidates = (
            [said["loss"]] if losses and "loss" in said else [] if losses else _loss_names(metric)
        )
        said["loss"] = next(
            (name for wanted in candidates for name in _matches(wanted, found)), None
        )
        if losses and candidates and not said["loss"]:
            raise InputError(
                f"The ladder has no {candidates[0]!r}, the loss of {metric!r}.",
                code="unknown_metric",
            )
        if said["loss"] == ladder.metric:
            said["loss"] = None
    own_losses = {said["loss"] for said in chosen.values()}

    table = table[table["metric"].isin({*chosen, *own_losses}) & ~table["run"].isin(list(excluded))]
    if strangers := list(table["run"][~table["run"].isin(ladder.plans.index)].unique()):
        runs = listed(ladder.plans.index)
        text = (
            f"Left out the scores of {listed(map(repr, strangers))}: the ladder's runs are {runs}."
        )
        if len(strangers) == table["run"].nunique():
            raise InputError(f"{text} Name the runs alike in both.", code="unknown_run")
        notes.append(Note(text, code="scores_left_out"))
    table = _in_tokens(table[~table["run"].isin(strangers)], ladder)
    table = table[table["metric"].isin(list(chosen)) | (table["value"] > 0)]
    table, percent = _as_shares(table, chosen, notes)

    tasks = []
    for metric, said in chosen.items():
        rows = table[table["metric"].isin([metric, ONE_MINUS + metric])]
        placed = np.isfinite(loss_at(ladder.checkpoints, rows))
        if rows["run"][placed].nunique() < FEWEST_RUNS:
            raise InputError(
                f"{metric!r} is scored on fewer than {FEWEST_RUNS} runs at checkpoints that have {ladder.metric!r}, "
                "which cannot show how it scales. Score more runs, or leave it out.",
                code="too_few_runs",
            )
        if not placed.all():
            text = f"Left out {counted(int((~placed).sum()), 'score')} from before or after their run's logged losses."
            notes.append(Note(text, code="scores_left_out").of(metric))
        tasks.append(
            describe_task(
                rows["metric"].iloc[0], said, rows["value"].to_numpy(), percent=metric in percent
            )
        )
    if not any(task.weight for task in tasks):
        raise InputError(
            "Every task has the weight 0, so they have no mean. Give one a weight.",
            code="bad_tasks",
        )
    return Scores(tuple(tasks), table, notes + _task_notes(tasks))


def live_scores(
    source: Source, hero: RunSet, tasks: Sequence[Task], metric: str, *, perplexity: bool
) -> Scores:
    """What a running hero has scored, with its losses."""
    given = {task.metric: {"chance": task.chance, "percent": task.percent} for task in tasks}
    wanted = [*given, metric, *(task.loss for task in tasks if task.loss)]
    table, notes = _read([source], wanted, live=True)
    table = table.assign(
        metric=table["metric"].map(
            {n: w for w in wanted for n in _matches(w, table["metric"].unique())}
        )
    )
    if not table["metric"].isin(list(given)).any():
        raise InputError(f"The live log has no score of {listed(given)}.", code="unknown_metric")
    if table["run"].nunique() == len(hero.plans) == 1:
        table = table.assign(run=hero.plans.index[0])
    if strangers := list(table["run"][~table["run"].isin(hero.plans.index)].unique()):
        raise InputError(
            f"The live log has the run {strangers[0]!r}, and the plan has {listed(hero.plans.index)}. Name them alike.",
            code="unknown_run",
        )
    table = _in_tokens(table[table["metric"].isin(list(given)) | (table["value"] > 0)], hero)
    if (table["tokens"].to_numpy() > hero.plans["total_tokens"][table["run"]].to_numpy()).any():
        raise InputError(
            f"The live log goes past the hero's planned length. Give its {option('total_tokens')}.",
            code="past_the_end",
        )
    if perplexity:
        table.loc[table["metric"] == metric, "value"] = np.log(
            table["value"][table["metric"] == metric]
        )
    table = _as_shares(table, given, notes)[0]
    if silent := [task.name for task in tasks if task.name not in set(table["metric"])]:
        notes.append(Note(f"The live log has no score of {listed(silent)}.", code="no_live_score"))
    if metric not in set(table["metric"]):
        notes.append(
            Note(
                f"The live log has no {metric!r}, so it is taken to be as forecast.",
                code="no_live_loss",
            )
        )
    return Scores(tuple(tasks), table, notes)


def loss_at(logged: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
    """The `loss` at each row's `run` and `tokens`, interpolated in logs; NaN outside what that run logged."""
    found, names = np.full(len(rows), np.nan), rows["run"].to_numpy(object)
    places = np.log(
        rows["tokens"].fillna(1.0).to_numpy(float)
    )  # a run with compute alone has its end only
    for name, own in logged.groupby("run", observed=True):
        x, here = np.log(own["tokens"].fillna(1.0).to_numpy(float)), names == name
        here &= (places >= x[0] - NEARBY) & (places <= x[-1] + NEARBY)
        found[here] = np.exp(np.interp(places[here], x, np.log(own["loss"].to_numpy(float))))
    return found


def thinned(rows: pd.DataFrame, runs: RunSet) -> pd.DataFrame:
    """The same few checkpoints of each run however often it was scored, its last among them."""
    largest = runs.flops[rows["run"].unique()].nlargest(MOST_RUNS).index
    count = int(np.clip(ROWS_IN_ALL // max(len(largest), 1), 1, MOST_ROWS_A_RUN))
    kept = []
    for name, own in rows[rows["run"].isin(largest)].groupby("run", sort=False)["tokens"]:
        if len(own) > 1:
            own = own[own >= min(EARLIEST * runs.plans.at[name, "total_tokens"], own.iloc[-1])]
            targets = np.linspace(own.iloc[-1], own.iloc[0], count)
            own = (
                own
                if len(own) <= count
                else own.iloc[np.unique(np.abs(own.to_numpy()[:, None] - targets).argmin(0))]
            )
        kept += list(own.index)
    return rows.loc[kept]


def with_checkpoints[Runs: RunSet](runs: Runs, rows: pd.DataFrame) -> Runs:
    """The same runs, on the same learning rates, at other checkpoints."""
    rows = rows.assign(run=rows["run"].astype(str)).drop(columns="lr", errors="ignore")
    return replace(
        runs, checkpoints=complete_columns(runs.plans, rows)[1], given_rates=runs.logged_rates
    )


def _read(
    sources: Sequence[Source], patterns: list[str], *, live: bool = False, columns: Columns = None
) -> tuple[pd.DataFrame, list[Note]]:
    read = [
        read_scores(source, list(dict.fromkeys(patterns)), live=live, columns=columns)
        for source in sources
    ]
    table = pd.concat([table for table, _ in read], ignore_index=True).astype(
        {"metric": object, "run": object}
    )
    return table, [note for _, notes in read for note in notes]


def _matches(pattern: str, names: Iterable[str]) -> list[str]:
    names = list(names)
    if pattern in names:
        return [pattern]
    if re.search(r"[*?\[]", pattern):
        return [name for name in names if fnmatchcase(name.casefold(), pattern.casefold())]
    return [name for name in names if fold(name) == fold(pattern)]


def _loss_names(name: str) -> list[str]:
    """What a task's own loss may be called: `loss_mmlu` beside `acc_mmlu`."""
    if not (word := _ACCURACY_WORD.search(name)):
        return []
    return [
        name[: word.start()] + loss + name[word.end() :]
        for loss in ("bpb", "loss", "ce_loss", "nll")
    ]


def _choose_tasks(found: list[str], given: Given, loss: str) -> Given:
    chosen: Given = {}
    for pattern, said in (given or {pattern: {} for pattern in USUAL_PATTERNS}).items():
        names = _matches(pattern, found)
        if names != [pattern]:  # a pattern also catches what lies beside the scores
            names = [
                name
                for name in names
                if not (is_loss(name) or _SPREAD.search(name) or name == loss)
            ]
        if given and not names:
            raise InputError(
                f"The ladder has no score that matches {pattern!r}.", code="unknown_metric"
            )
        chosen = chosen | {
            name: chosen.get(name, {}) | said for name in names if given or is_accuracy(name)
        }
    if not chosen:
        raise InputError(
            f"No metric of the ladder is named like an accuracy. Name the scores with {option('task', 'eval/*/score')}"
            f" or {option('tasks', 'tasks.csv')}.",
            code="unknown_metric",
        )
    for name in chosen:
        if name == MEAN:
            raise InputError(
                f"{MEAN!r} stands for the mean of the tasks. Rename that metric.", code="bad_tasks"
            )
        if name == loss or (is_loss(name) and not _ACCURACY_WORD.search(name)):
            raise InputError(
                f"{name!r} is a loss, not a score. `forecast` forecasts losses.",
                code="loss_as_task",
            )
    return chosen


def _in_tokens(table: pd.DataFrame, runs: RunSet) -> pd.DataFrame:
    """Place each score by its run's plan: a step becomes tokens, and a score with neither is from the end."""
    plans = runs.plans.loc[table["run"]].set_axis(table.index)
    rates = (
        (runs.checkpoints["tokens"] / runs.checkpoints["step"])
        .groupby(runs.checkpoints["run"].astype(str))
        .last()
    )
    tokens = table["tokens"].fillna(
        table["step"] * plans["batch_tokens"].fillna(table["run"].map(rates))
    )
    if (lost := tokens.isna() & table["step"].notna()).any():
        raise InputError(
            f"The scores of {table['run'][lost].iloc[0]!r} have steps, but its plan has no batch_tokens to turn them "
            "into tokens. Add that.",
            code="missing_plan",
        )
    total = plans["total_tokens"]
    tokens = tokens.fillna(total).mask((tokens > total) & (tokens < 1.005 * total), total)
    table = table.assign(tokens=tokens)[COLUMNS].drop_duplicates(COLUMNS[:3], keep="last")
    return table[table["tokens"] != 0].sort_values(
        ["run", "tokens"], kind="stable", ignore_index=True
    )


def _as_shares(
    table: pd.DataFrame, tasks: Given, notes: list[Note]
) -> tuple[pd.DataFrame, set[str]]:
    """The table with accuracies from 0 to 1, and the tasks that were percentages. Runs may differ in that."""
    scores = table[table["metric"].isin(list(tasks))]
    for row in scores[~scores["value"].between(0, 100)].head(1).itertuples():
        raise InputError(
            f"{row.metric!r} is {row.value:g} in run {row.run!r}, which is neither a share nor a percentage.",
            code="bad_score",
        )
    highest = scores.groupby(["metric", "run"])["value"].transform("max")
    is_percent = highest > 1
    percent = {
        *scores["metric"][is_percent],
        *(name for name, said in tasks.items() if said.get("percent")),
    }
    # Up to 1 is a share where guessing scores more than 1%. Elsewhere it may be a hard task's percentage.
    guessable = [
        name for name, said in tasks.items() if describe_task(name, said, np.zeros(1)).chance > 0.02
    ]
    is_open = ~is_percent & ~scores["metric"].isin(guessable)
    all_percent = is_percent.any() and (is_percent | is_open).all()
    is_percent |= is_open & (all_percent | scores["metric"].isin(percent))
    for name, own in scores[is_open & is_percent & (highest > 0)].groupby("metric"):
        text = f"It stays under 1 in {listed(own['run'].unique())}, and is taken as a percentage there too."
        notes.append(Note(text, code="unit_assumed").of(str(name)))
    if percent := set(scores["metric"][is_percent]):
        notes.append(
            Note(f"Read as percentages: {listed(sorted(percent), 8)}.", code="percentages")
        )
    table = table.copy()
    table.loc[scores.index[is_percent], "value"] /= 100
    if rates := [name for name in tasks if _ERROR_RATE.search(name)]:
        flipped = table["metric"].isin(rates)
        table.loc[flipped, "value"] = 1 - table["value"][flipped]
        table.loc[flipped, "metric"] = ONE_MINUS + table["metric"][flipped]
        notes.append(
            Note(
                f"Taken as error rates, and turned into accuracies: {listed(rates, 8)}.",
                code="error_rate",
            )
        )
    return table, percent


def _task_notes(tasks: Sequence[Task]) -> list[Note]:
    def about(code: str, text: str, items: list[str]) -> list[Note]:
        return [Note(f"{text}: {listed(items, 20)}.", code=code)] if items else []

    notes = []
    for origin, how in {
        "name": "known by the benchmark's name",
        "inferred": "inferred from the lowest scores",
    }.items():
        items = [f"{task.name} {task.chance:.0%}" for task in tasks if task.chance_from == origin]
        notes += about(
            f"chance_{'recognised' if origin == 'name' else origin}", f"Chance levels {how}", items
        )
    hows = {
        "name": "known by the benchmark's name",
        "inferred": "inferred from the scores' digits",
        "assumed": "assumed",
    }
    for origin, how in hows.items():
        items = [
            f"{task.name} {task.questions:,}" for task in tasks if task.questions_from == origin
        ]
        notes += about(
            f"questions_{'recognised' if origin == 'name' else origin}",
            f"Numbers of questions {how}",
            items,
        )
    return notes
