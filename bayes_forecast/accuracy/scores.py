"""Benchmark scores as shares, each at its place in its run.

A table of scores has `metric`, `run`, `tokens` and `value`, in order of run and tokens. It holds
the tasks' own losses too.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_forecast.accuracy.selection import Selection
from bayes_forecast.accuracy.tasks import (
    ONE_MINUS,
    Request,
    Requests,
    Task,
    choose_tasks,
    describe_task,
    is_error_rate,
    known_chance,
    matching_names,
    task_notes,
    wanted_patterns,
)
from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note, listed
from bayes_forecast.readers import Columns, Source, read_scores
from bayes_forecast.readers.names import is_perplexity
from bayes_forecast.readers.sources import lm_eval
from bayes_forecast.runs.runset import Ladder, RunSet, complete_columns
from bayes_forecast.sentences import accuracy as sentences

PLACE = ["metric", "run", "tokens"]
FEWEST_RUNS = 2  # derived: one run cannot show how a score scales
# The rest are judgements.
EARLIEST = 0.1  # of a run; before that a model is ruled by its warm-up
ROWS_IN_ALL = 64  # of a task that are fitted,
MOST_ROWS_PER_RUN = 8
MOST_RUNS = 150
NEARBY = 0.02  # in log tokens: a score this close to a run's first or last loss is from there
LAST_STEP = 1.005  # of the planned tokens: a score up to here is from the run's end
GUESSABLE = 0.02  # above this chance level, a score under 1 cannot be a percentage


class Scores(NamedTuple):
    """Tasks, their table of scores, and what reading it assumed or left out."""

    tasks: tuple[Task, ...]
    table: pd.DataFrame
    notes: list[Note]


@dataclass(frozen=True, eq=False)
class _Found:
    """What some sources hold."""

    logged: pd.DataFrame  # from logs and tables: `metric`, `run`, `tokens`, `step` and `value`
    evaluations: pd.DataFrame  # from harnesses, as `lm_eval.read_evaluations` gives them
    notes: list[Note]

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys([*self.logged["metric"], *self.evaluations["metric"]]))

    def table(self, metrics: Iterable[str]) -> tuple[pd.DataFrame, list[Note]]:
        """These metrics from all sources, with a harness's `shots` and `questions`; and notes."""
        wanted = list(metrics)
        settled, notes = lm_eval.settle(self.evaluations[self.evaluations["metric"].isin(wanted)])
        logged = self.logged[self.logged["metric"].isin(wanted)]
        numbers = ["tokens", "step", "value", "shots", "questions"]
        types = {"metric": object, "run": object} | dict.fromkeys(numbers, float)
        parts = [part.reindex(columns=list(types)).astype(types) for part in (logged, settled)]
        return pd.concat(parts, ignore_index=True), [*self.notes, *notes]


def _read(
    sources: Sequence[Source],
    patterns: list[str],
    selection: Selection,
    live: bool = False,
    columns: Columns = None,
) -> _Found:
    logged = [pd.DataFrame(columns=["metric", "run", "tokens", "step", "value"])]
    evaluations = [lm_eval.read_evaluations([], Path())]
    notes = []
    for source in sources:
        path = Path(source) if isinstance(source, str | os.PathLike) else None
        results = lm_eval.find_results(path) if path else []
        if path and results:
            evaluations.append(lm_eval.read_evaluations(results, path))
        else:
            reader = partial(read_scores, source, patterns, live=live, columns=columns)
            # A choice of runs is among the rungs, and would leave out the hero.
            table, own_notes = selection.read(reader, without="run" if live else None)
            logged.append(table)
            notes += own_notes
    return _Found(pd.concat(logged), pd.concat(evaluations, ignore_index=True), notes)


def ladder_scores(
    sources: Sequence[Source],
    ladder: Ladder,
    requests: Requests,
    excluded: Iterable[str] = (),
    columns: Columns = None,
    selection: Selection | None = None,
) -> Scores:
    """The tasks, with their scores and own losses on the ladder's runs.

    `excluded` are runs that were left out of the ladder. The shots of `selection` choose for
    the tasks that were scored at several numbers of shots, where `requests` does not.
    """
    selection = selection or Selection()
    found = _read(sources, wanted_patterns(requests), selection, columns=columns)
    shots = selection.shots() if len(found.evaluations) else None
    groups = dict(zip(found.evaluations["metric"], found.evaluations["groups"], strict=True))
    chosen, notes = choose_tasks(found.metrics, requests, ladder.metric, groups)
    if not requests:
        notes += _tasks_without_a_metric(found.evaluations, chosen)

    # Another model's results may lie in the same folder, and their settings are no concern here.
    evaluations, stranger_notes = _of_runs(found.evaluations, ladder, excluded)
    evaluations, shot_notes = _at_shots(evaluations, chosen, shots)
    logged, more_stranger_notes = _of_runs(found.logged, ladder, excluded)
    own_losses = [request.loss for request in chosen.values() if request.loss]
    table, read_notes = _Found(logged, evaluations, found.notes).table([*chosen, *own_losses])
    notes = [*read_notes, *stranger_notes, *more_stranger_notes, *shot_notes, *notes]

    stated = table.groupby("metric")[["shots", "questions"]].max()
    table, percentages, unit_notes = _as_shares(table, chosen)
    table, loss_notes = _as_losses(table, own_losses)
    table, place_notes = _in_tokens(table, ladder)
    notes += [*unit_notes, *loss_notes, *place_notes]

    tasks = []
    for metric, request in chosen.items():
        name = ONE_MINUS + metric if is_error_rate(metric) else metric
        rows = table[table["metric"] == name]
        is_placed = np.isfinite(loss_at(ladder.checkpoints, rows))
        if rows["run"][is_placed].nunique() < FEWEST_RUNS:
            causes = [note for note in notes if note.startswith("Left out")]
            raise InputError(
                f"{metric!r} is scored on fewer than {FEWEST_RUNS} runs at checkpoints that have "
                f"{ladder.metric!r}, which cannot show how it scales. "
                + " ".join([*causes, "Score more runs, or leave it out."]),
                "too_few_runs",
            )
        if not is_placed.all():
            notes.append(sentences.outside_the_losses(metric, int((~is_placed).sum())))
        request = replace(request, shots=_count(stated.at[metric, "shots"]))
        questions = _count(stated.at[metric, "questions"])
        scores = rows["value"].to_numpy()
        tasks.append(describe_task(name, request, scores, questions, metric in percentages))
    if not any(task.weight for task in tasks):
        message = "Every task has the weight 0, so they have no mean. Give one a weight."
        raise InputError(message, "bad_tasks")
    return Scores(tuple(tasks), table, notes + task_notes(tasks))


def _count(value: float) -> int | None:
    return None if np.isnan(value) else int(value)


def _tasks_without_a_metric(evaluations: pd.DataFrame, chosen: Requests) -> list[Note]:
    """A harness's tasks that the usual patterns miss, such as HumanEval with its pass@1."""
    used = set(evaluations["task"][evaluations["metric"].isin(list(chosen))])
    is_covered = evaluations["task"].isin(used) | ~evaluations["groups"].map(
        used.isdisjoint
    ).astype(bool)
    missed = list(evaluations[~is_covered].drop_duplicates("task")["metric"])
    return [sentences.not_asked_for(missed)] if missed else []


def _of_runs(
    table: pd.DataFrame, ladder: Ladder, excluded: Iterable[str]
) -> tuple[pd.DataFrame, list[Note]]:
    """The rows of the ladder's runs, and a note of the others unless they were excluded."""
    table = table[~table["run"].isin(list(excluded))]
    is_known = table["run"].isin(ladder.plans.index)
    if is_known.all():
        return table, []
    note = sentences.unknown_runs(list(table["run"][~is_known].unique()), list(ladder.plans.index))
    if not is_known.any():
        raise InputError(f"{note} Name the runs alike in both.", "unknown_run")
    return table[is_known], [note]


def _at_shots(
    evaluations: pd.DataFrame, tasks: Requests, if_mixed: int | None = None
) -> tuple[pd.DataFrame, list[Note]]:
    """Without the evaluations of a task, and of its own loss, at other shots than were chosen."""
    notes = []
    for metric, request in tasks.items():
        stated = evaluations["shots"].where(evaluations["metric"].isin([metric, request.loss]))
        shots = request.shots
        if shots is None and stated.nunique() > 1:
            shots = if_mixed
        is_other = stated.notna() & (stated != shots)
        if shots is not None and is_other.any():
            runs = list(evaluations["run"][is_other].unique())
            notes.append(sentences.other_shots(metric, shots, runs))
            evaluations = evaluations[~is_other]
    return evaluations, notes


def live_scores(
    source: Source,
    hero: RunSet,
    tasks: Sequence[Task],
    metric: str,
    *,
    perplexity: bool,
    selection: Selection | None = None,
) -> Scores:
    """What a running hero has scored, with its loss `metric` and its tasks' own losses."""
    requests = {t.metric: Request(t.chance, loss=t.loss, shots=t.shots) for t in tasks}
    losses = [metric, *(task.loss for task in tasks if task.loss)]
    wanted = list(dict.fromkeys([*requests, *losses]))
    found = _read([source], wanted, selection or Selection(), live=True)
    evaluations, shot_notes = _at_shots(found.evaluations, requests)
    evaluations, trial_notes = _without_trials(evaluations, tasks)
    ladder_names = {own: name for name in wanted for own in matching_names(name, found.metrics)}
    table, notes = replace(found, evaluations=evaluations).table(ladder_names)
    table["metric"] = table["metric"].map(ladder_names)
    notes += [*shot_notes, *trial_notes]
    if not table["metric"].isin(list(requests)).any():
        message = f"The live log has no score of {listed(requests)}."
        raise InputError(" ".join([message, *shot_notes, *trial_notes]), "unknown_metric")

    if table["run"].nunique() == len(hero.plans) == 1:
        table["run"] = hero.plans.index[0]
    strangers = table["run"][~table["run"].isin(hero.plans.index)]
    if len(strangers):
        raise InputError(
            f"The live log has the run {strangers.iloc[0]!r}, and the plan has "
            f"{listed(hero.plans.index)}. Name them alike.",
            "unknown_run",
        )
    table, _, unit_notes = _as_shares(table, requests, [t.metric for t in tasks if t.percent])
    table, loss_notes = _as_losses(table, losses, metric if perplexity else None)
    table, place_notes = _in_tokens(table, hero)
    notes += [*unit_notes, *loss_notes, *place_notes]
    if (table["tokens"] > table["run"].map(hero.plans["total_tokens"])).any():
        raise InputError(
            f"The live log goes past the hero's planned length. Give its {option('total_tokens')}.",
            "past_the_end",
        )

    unscored = [task.name for task in tasks if task.name not in set(table["metric"])]
    if unscored:
        notes.append(sentences.no_live_score(unscored))
    if metric not in set(table["metric"]):
        notes.append(sentences.no_live_loss(metric))
    return Scores(tuple(tasks), table, notes)


def _without_trials(
    evaluations: pd.DataFrame, tasks: Sequence[Task]
) -> tuple[pd.DataFrame, list[Note]]:
    """Without the hero's evaluations on fewer questions than the rungs were asked."""
    questions = evaluations["metric"].map({task.metric: task.questions for task in tasks})
    is_trial = evaluations["is_trial"] & (evaluations["questions"].fillna(0) < questions)
    notes = [sentences.live_trials(int(is_trial.sum()))] if is_trial.any() else []
    return evaluations[~is_trial], notes


def _as_shares(
    table: pd.DataFrame, tasks: Mapping[str, Request], known_percentages: Iterable[str] = ()
) -> tuple[pd.DataFrame, set[str], list[Note]]:
    """The table with accuracies from 0 to 1, the tasks that were percentages, and notes."""
    table = table.copy()
    scores = table[table["metric"].isin(list(tasks))]
    impossible = scores[~scores["value"].between(0, 100)]
    if len(impossible):
        metric, run, value = impossible[["metric", "run", "value"]].iloc[0]
        raise InputError(
            f"{metric!r} is {value:g} in run {run!r}, which is neither a share nor a percentage.",
            "bad_score",
        )

    # Runs may differ in their unit. One that stays under 1 is in shares where guessing scores more
    # than that; elsewhere it may be a hard task's percentage.
    highest = scores.groupby(["metric", "run"])["value"].transform("max")
    is_above_one = highest > 1
    guessable = [name for name in tasks if (known_chance(name, tasks[name]) or 0) > GUESSABLE]
    could_be_either = ~is_above_one & ~scores["metric"].isin(guessable)
    nothing_is_a_share = is_above_one.any() and (is_above_one | could_be_either).all()
    is_elsewhere = scores["metric"].isin([*scores["metric"][is_above_one], *known_percentages])
    is_assumed = could_be_either & (is_elsewhere | nothing_is_a_share)
    is_percent = is_above_one | is_assumed
    table.loc[scores.index[is_percent], "value"] /= 100

    notes = []
    for metric, own in scores[is_assumed & (highest > 0)].groupby("metric"):
        notes.append(sentences.unit_assumed(str(metric), list(own["run"].unique())))
    percentages = set(scores["metric"][is_percent])
    if percentages:
        notes.append(sentences.percentages(sorted(percentages)))

    error_rates = [name for name in tasks if is_error_rate(name)]
    if error_rates:
        is_rate = table["metric"].isin(error_rates)
        table.loc[is_rate, "value"] = 1 - table["value"][is_rate]
        table.loc[is_rate, "metric"] = ONE_MINUS + table["metric"][is_rate]
        notes.append(sentences.error_rates(error_rates))
    return table, percentages, notes


def _as_losses(
    table: pd.DataFrame, losses: Sequence[str], perplexity: str | None = None
) -> tuple[pd.DataFrame, list[Note]]:
    """Take the log of the loss `perplexity` and of those named so, and drop what cannot be."""
    perplexities = [name for name in losses if name == perplexity or is_perplexity(name)]
    is_converted = table["metric"].isin(perplexities) & (table["value"] > 0)
    table = table.copy()
    table.loc[is_converted, "value"] = np.log(table["value"][is_converted])
    is_impossible = table["metric"].isin(losses) & (table["value"] <= 0)
    notes = [sentences.losses_not_positive(int(is_impossible.sum()))] if is_impossible.any() else []
    return table[~is_impossible], notes


def _in_tokens(table: pd.DataFrame, runs: RunSet) -> tuple[pd.DataFrame, list[Note]]:
    """Place each score by its run's plan. One with neither tokens nor a step is from the end."""
    tokens = table["tokens"].copy()
    for name, steps in table["step"][tokens.isna()].dropna().groupby(table["run"]):
        tokens[steps.index] = _tokens_at(runs, str(name), steps.to_numpy())
    total = table["run"].map(runs.plans["total_tokens"]).astype(float)
    is_at_the_end = tokens.isna() | tokens.between(total, LAST_STEP * total)
    table = table.assign(tokens=tokens.mask(is_at_the_end, total))[[*PLACE, "value"]]

    notes = []
    is_untrained = table["tokens"] == 0
    if is_untrained.any():
        notes.append(sentences.before_training(int(is_untrained.sum())))
    table = table[~is_untrained].drop_duplicates(keep="last")
    is_replaced = table.duplicated(PLACE, keep="last")
    if is_replaced.any():
        notes.append(sentences.scored_twice(list(table["run"][is_replaced].unique())))
    return table[~is_replaced].sort_values(["run", "tokens"], ignore_index=True), notes


def _tokens_at(runs: RunSet, name: str, steps: np.ndarray) -> np.ndarray:
    """By the run's own steps and tokens, which follow a batch ramp, or else by its batch."""
    pairs = runs.checkpoints[runs.checkpoints["run"] == name][["step", "tokens"]].dropna()
    pairs = pairs[pairs["step"] > 0].drop_duplicates("step").sort_values("step")
    batch = runs.plans.at[name, "batch_tokens"]
    if pairs.empty:
        if np.isnan(batch):
            raise InputError(
                f"The scores of {name!r} have steps, but its plan has no batch_tokens to turn them "
                "into tokens. Add that.",
                "missing_plan",
            )
        return steps * batch
    known_steps = np.r_[0.0, pairs["step"]]
    known_tokens = np.r_[0.0, pairs["tokens"]]
    last_batch = np.diff(known_tokens)[-1] / np.diff(known_steps)[-1]
    beyond = np.maximum(steps - known_steps[-1], 0)
    return np.interp(steps, known_steps, known_tokens) + last_batch * beyond


def loss_at(logged: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
    """The logged `loss` at each row's `run` and `tokens`, interpolated in logs.

    It is NaN outside what that run logged.
    """
    losses = np.full(len(rows), np.nan)
    runs = rows["run"].to_numpy(object)
    wanted = _log_tokens(rows)
    for name, own in logged.groupby("run", observed=True):
        known = _log_tokens(own)
        inside = (runs == name) & (wanted >= known[0] - NEARBY) & (wanted <= known[-1] + NEARBY)
        log_loss = np.log(own["loss"].to_numpy(float))
        losses[inside] = np.exp(np.interp(wanted[inside], known, log_loss))
    return losses


def _log_tokens(rows: pd.DataFrame) -> np.ndarray:
    """A run with compute alone has only its end, which any one number can stand for."""
    return np.log(rows["tokens"].fillna(1.0).to_numpy(float))


def thinned(rows: pd.DataFrame, runs: RunSet) -> pd.DataFrame:
    """The same few checkpoints of each run however often it was scored, its last among them."""
    largest = runs.flops[rows["run"].unique()].nlargest(MOST_RUNS).index
    count = int(np.clip(ROWS_IN_ALL // max(len(largest), 1), 1, MOST_ROWS_PER_RUN))
    kept = []
    for name, tokens in rows[rows["run"].isin(largest)].groupby("run", sort=False)["tokens"]:
        if len(tokens) > 1:
            start = min(EARLIEST * runs.plans.at[name, "total_tokens"], tokens.iloc[-1])
            tokens = tokens[tokens >= start]
        if len(tokens) > count:
            targets = np.linspace(tokens.iloc[-1], tokens.iloc[0], count)
            nearest = np.abs(tokens.to_numpy()[:, None] - targets).argmin(axis=0)
            tokens = tokens.iloc[np.unique(nearest)]
        kept += list(tokens.index)
    return rows.loc[kept]


def with_checkpoints[Runs: RunSet](runs: Runs, rows: pd.DataFrame) -> Runs:
    """The same runs, on the same learning rates, at other checkpoints."""
    rows = rows.assign(run=rows["run"].astype(str)).drop(columns="lr", errors="ignore")
    _, checkpoints = complete_columns(runs.plans, rows)
    return replace(runs, checkpoints=checkpoints, given_rates=runs.logged_rates)
