"""Drafts a ladder.toml from logs, and marks what they do not say."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted
from bayes_forecast.readers.assembly import stated_plan
from bayes_forecast.readers.cleaning import clean
from bayes_forecast.readers.ladder_file import FILL_IN, FORMAT, GUESS
from bayes_forecast.readers.launches import Launch, are_one_run, by_run, oldest_first
from bayes_forecast.readers.loading import Log, load, without_silent
from bayes_forecast.readers.names import PLAN_ROLES, size_in_name
from bayes_forecast.readers.plans import is_dense
from bayes_forecast.readers.points import Points, Run
from bayes_forecast.readers.sources import describe, locate
from bayes_forecast.readers.sources.folders import run_and_split
from bayes_forecast.readers.wanted import (
    REPEATS,
    Columns,
    NothingLoggedError,
    SeveralMetricsError,
    Wanted,
    Where,
)
from bayes_forecast.runs.columns import Plan

type Guesses = dict[str, tuple[float, str]]  # by key, the value and the reason

_ASKED = {
    "params": 'parameters, the active ones for a mixture of experts, such as "1.2B"',
    "total_tokens": 'the planned length, such as "48B", even if the run stopped early',
    "batch_tokens": "tokens per step, or a ramp: [{from_step = 0, tokens = 1048576}, ...]",
}
_OPTIONAL = """\
# Shared by all runs; a run's own value wins. The schedule is optional, and sharpens the forecast.
[defaults]
# schedule = "cosine"  # or linear, wsd, constant, other
# warmup_steps = 1000  # or warmup_tokens
# final_lr_fraction = 0.1
# first_step = 0  # if the trainer counts its steps from 0
"""
_HERO = """\
# The run to forecast. It can also be given on the command line.
# [hero]
# params = "23B"
# total_tokens = "18T"
"""
_NOTES_ABOUT_RUNS = (
    "silent_runs",
    "split_runs",
    "unread_runs",
    "skipped_source",
    "checkpoint_names",
)
_NOT_A_NAME = re.compile(
    r"trainer_state|(eval_)?metrics|events\.out.*|checkpoint-\d+|version_\d+|lightning_logs"
)
_MOST_METRICS = 40  # that a draft lists


@dataclass(frozen=True)
class Draft:
    text: str
    runs: list[str]
    to_fill: list[str]
    guessed: list[str]
    notes: list[Note]


@dataclass
class _Entry:
    name: str
    metric: str
    launches: list[Launch]
    sources: list[str]
    select: list[str] = field(default_factory=list)

    def has_axis(self, name: str) -> bool:
        return any(np.isfinite(launch.axes.get(name, np.nan)).any() for launch in self.launches)


@dataclass
class _Survey:
    logs: dict[str, Log] = field(default_factory=dict)
    candidates: dict[str, list[str]] = field(default_factory=dict)  # each source's metrics
    plans: dict[str, dict[str, Plan]] = field(default_factory=dict)  # by table of runs, and run


def draft_ladder(
    sources: Sequence[str],
    folder: Path,
    *,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
) -> Draft:
    """Draft the file that would be saved in `folder`; its paths are relative to that."""
    wanted = Wanted(metric).told(columns, where)
    notes: list[Note] = []
    survey = _survey(sources, wanted, notes)
    entries = []
    for source, log in survey.logs.items():
        entries += _entries(source, log, folder, notes)
    entries = _join_launches(entries, notes)
    _name_apart(entries)
    sizes = _sizes_by_name(survey.plans, entries, notes)
    candidates = list(dict.fromkeys(chain(*(survey.candidates[name] for name in survey.logs))))
    lines = _top_lines(candidates, wanted, perplexity=perplexity)
    to_fill = ["metric"] if len(candidates) > 1 else []
    guessed = []
    for entry in entries:
        plan, guesses, blanks = _what_is_known(entry, sizes.get(entry.name, {}))
        lines += _entry_lines(entry, plan, guesses, blanks)
        to_fill += [f"{key} of {entry.name}" for key in blanks]
        guessed += [f"{key} of {entry.name}" for key in guesses]
    names = [entry.name for entry in entries]
    return Draft("\n".join([*lines, _HERO]), names, to_fill, guessed, list(dict.fromkeys(notes)))


def _top_lines(candidates: list[str], wanted: Wanted, *, perplexity: bool) -> list[str]:
    lines = [
        f"# A ladder for bayes-forecast. Replace every {FILL_IN}, and check every {GUESS}.",
        f"format = {FORMAT}",
    ]
    if len(candidates) > 1:
        lines.append(f'metric = "{FILL_IN}"  # one of:')
        lines += [f"#   {_toml(name)}" for name in candidates[:_MOST_METRICS]]
    else:
        lines.append(f"metric = {_toml(candidates[0])}")
    where = {column: list(values) for column, values in wanted.where}
    if wanted.repeats:
        where[REPEATS] = [wanted.repeats]
    for key, pairs in (("columns", dict(wanted.columns)), ("where", where)):
        if pairs:
            inside = ", ".join(f"{_toml(name)} = {_toml(pairs[name])}" for name in pairs)
            lines.append(f"{key} = {{{inside}}}")
    if perplexity:
        lines.append("perplexity = true")
    return [*lines, "", _OPTIONAL]


def _entry_lines(entry: _Entry, plan: Plan, guesses: Guesses, blanks: list[str]) -> list[str]:
    lines = ["[[runs]]", f"name = {_toml(entry.name)}", f"source = {_toml(entry.sources)}"]
    if entry.select:
        lines.append(f"select = {_toml(entry.select)}")
    for key, value in plan.items():
        lines.append(f"{key} = {_toml(value)}  # from the log: check it")
    for key, (value, reason) in guesses.items():
        lines.append(f"{key} = {_toml(value)}  # {GUESS}: {reason}")
    for key in blanks:
        lines.append(f'{key} = "{FILL_IN}"  # {_ASKED[key]}')
    return [*lines, ""]


def _survey(sources: Sequence[str], wanted: Wanted, notes: list[Note]) -> _Survey:
    """Tell the logs from the tables that give their runs' plans."""
    survey = _Survey()
    failures: dict[str, InputError] = {}
    for source in dict.fromkeys(sources):
        try:
            survey.logs[source], survey.candidates[source] = _load_any_metric(source, wanted)
        except NothingLoggedError as problem:
            failures[source] = problem
        except InputError as problem:  # a table of plans need not have the logs' columns
            if problem.code != "missing_column" or not _plans_in(source):
                raise
            failures[source] = problem
    if not survey.logs:
        raise next(iter(failures.values()))
    for source, failure in failures.items():
        survey.plans[source] = _plans_in(source)
        if not survey.plans[source]:
            del survey.plans[source]
            notes.append(Note(f"Left out a source: {failure}", "skipped_source"))
    finals = [source for source, log in survey.logs.items() if _has_finals_only(log)]
    curves = set()
    for source in set(survey.logs) - set(finals):
        curves.update(_names_of(source, survey.logs[source]))
    for source in finals if curves else ():
        plans = _plans_in(source)
        if curves & set(plans):  # otherwise they are further runs, with their final losses
            survey.plans[source] = plans
            del survey.logs[source]
    return survey


def _load_any_metric(source: str, wanted: Wanted) -> tuple[Log, list[str]]:
    try:
        log = load(source, wanted)
    except SeveralMetricsError as problem:
        return load(source, replace(wanted, metric=problem.candidates[0])), problem.candidates
    return log, log.metrics


def _has_finals_only(log: Log) -> bool:
    return all(len(launch.rows) == 1 for launch in log.launches)


def _plans_in(source: str) -> dict[str, Plan]:
    place = locate(source)
    if not isinstance(place, Path) or place.is_dir():
        return {}
    try:
        launches = load(source, Wanted(purpose="plan")).launches
    except InputError:
        return {}
    plans = {launch.name: launch.plan for launch in launches if launch.name and launch.plan}
    for name in list(plans):  # a run may be listed by its splits' folders
        plans.setdefault(run_and_split(name)[0] or name, plans[name])
    return plans


def _sizes_by_name(
    tables: dict[str, dict[str, Plan]], entries: list[_Entry], notes: list[Note]
) -> dict[str, Plan]:
    """Each entry's plan from the tables, which may name it, its launches or its file."""
    sizes: dict[str, Plan] = {}
    for source, plans in tables.items():
        matched = 0
        for entry in entries:
            names = [entry.name, *by_run(entry.launches)]
            for path in map(Path, entry.sources):
                names += [path.stem, path.name, path.as_posix()]
            name = next((name for name in names if name in plans), None)
            if name:
                sizes[entry.name] = sizes.get(entry.name, {}) | plans[name]
                matched += 1
        text = f"Took the plans of {counted(matched, 'run')} from {describe(source)}."
        notes.append(Note(text, "plans_from_table"))
    return sizes


def _names_of(source: str, log: Log) -> list[str]:
    """The names of a log's runs. One without a name is called after its file or folder."""
    place = locate(source)
    parts: list[str] = []
    if isinstance(place, Path):
        own = place.stem if place.is_file() else place.name
        parts = [own, *reversed(place.absolute().parent.parts[1:])]
    fallback = next((part for part in parts if part and not _NOT_A_NAME.match(part)), "run")
    return [name or fallback for name in by_run(log.launches)]


def _entries(source: str, log: Log, folder: Path, notes: list[Note]) -> list[_Entry]:
    place = locate(source)
    written = describe(source)
    if isinstance(place, Path):
        written = Path(os.path.relpath(place, folder)).as_posix()
    metric = log.metrics[0]
    runs = by_run(log.launches)
    notes += [note for note in log.notes if note.code in _NOTES_ABOUT_RUNS]
    kept = without_silent(runs, log.metrics, notes)
    entries = []
    for name, title in zip(runs, _names_of(source, log), strict=True):
        if name in kept and any(launch.has(metric) for launch in runs[name]):
            select = [name] if len(runs) > 1 else []
            entries.append(
                _Entry(title, metric, oldest_first(runs[name], metric), [written], select)
            )
    return entries


def _join_launches(entries: list[_Entry], notes: list[Note]) -> list[_Entry]:
    """Entries that continue one another, and differ only in a name's last number, become one."""
    by_stem: dict[str, list[_Entry]] = {}
    for entry in entries:
        stem = entry.name.rstrip("0123456789").rstrip("-_ .") or entry.name
        by_stem.setdefault(stem, []).append(entry)
    joined = []
    for stem, alike in by_stem.items():
        metric = alike[0].metric
        owners: dict[Launch, _Entry] = {}
        for entry in alike:
            owners |= {replace(launch, is_dated=False): entry for launch in entry.launches}
        if len(alike) == 1 or not are_one_run(list(owners), metric):
            joined += alike
            continue
        launches = oldest_first(list(owners), metric)
        sources = dict.fromkeys(chain.from_iterable(owners[launch].sources for launch in launches))
        select = dict.fromkeys(chain.from_iterable(owners[launch].select for launch in launches))
        joined.append(_Entry(stem, metric, launches, list(sources), list(select)))
        text = f"Joined {len(launches)} launches that follow one another into {stem!r}."
        notes.append(Note(text, "joined_launches"))
    return joined


def _name_apart(entries: list[_Entry]) -> None:
    """Files that all have one name, such as train.log, are told apart by their folders."""
    counts = Counter(entry.name for entry in entries)
    seen: Counter[str] = Counter()
    for entry in entries:
        folders = Path(entry.sources[0]).parent.parts
        others = [folder for folder in folders if folder not in (entry.name, "..")]
        if counts[entry.name] > 1 and others:
            entry.name = others[-1]
        seen[entry.name] += 1
        if seen[entry.name] > 1:
            entry.name += f" ({seen[entry.name]})"


def _what_is_known(entry: _Entry, sizes: Plan) -> tuple[Plan, Guesses, list[str]]:
    """What the logs and tables state, what can be guessed, and what has to be filled in."""
    stated = stated_plan(entry.launches, entry.metric)
    told = dict(sizes)
    for launch in entry.launches:
        told |= launch.plan
    plan = stated | told
    guesses: Guesses = {}
    if "total_params" in stated and is_dense(plan):
        total = plan.pop("total_params")
        if "params" not in plan:
            guesses["params"] = (total, "the log's total, if the model is dense")
    has_tokens = entry.has_axis("tokens") or (
        entry.has_axis("samples") and "sequence_length" in plan
    )
    has_batch = "batch_tokens" in plan or {"total_tokens", "total_steps"} <= set(plan)
    # A batch in the file would overrule the log's own count of tokens, or its ramp.
    if (has_tokens or "batch_ramp" in plan) and "batch_tokens" not in told:
        plan.pop("batch_tokens", None)
    for length in ("total", "warmup"):
        if f"{length}_tokens" in plan:
            plan.pop(f"{length}_steps", None)
    blanks = []
    if not {"params", "total_flops"} & {*plan, *guesses}:
        if size_in_name(entry.name):
            guesses["params"] = (size_in_name(entry.name), "from the run's name")
        else:
            blanks.append("params")
    is_one_row = sum(len(launch.rows) for launch in entry.launches) == 1
    is_final = is_one_row and (has_tokens or "total_flops" in plan)
    if not is_final and not {"total_tokens", "total_steps"} & set(plan):
        length_guess = _last_logged_length(entry, stated)
        guesses |= length_guess
        if not length_guess:
            blanks.append("total_tokens")
    if entry.has_axis("step") and not has_tokens and not has_batch:
        blanks.append("batch_tokens")
    return {key: plan[key] for key in PLAN_ROLES if key in plan}, guesses, blanks


def _last_logged_length(entry: _Entry, stated: Plan) -> Guesses:
    reason = "the last logged; if the run stopped early, give what was planned"
    run = Run(entry.name, entry.launches, stated)
    found = clean(Points(run, entry.metric, is_loss=False, repeats="last"))
    ends = {}
    for axis in ("step", "tokens"):
        last_row = entry.launches[-1].axes.get(axis, np.empty(0))[-1:]
        ends[axis] = float(np.fmax.reduce([np.nan, *found[axis][-1:], *last_row]))
    if ends["step"] > 0:
        return {"total_steps": (ends["step"] + 1 - stated.get("first_step", 1), reason)}
    return {"total_tokens": (ends["tokens"], reason)} if ends["tokens"] > 0 else {}


def _toml(value: str | float | list[str]) -> str:
    if isinstance(value, list):
        return _toml(value[0]) if len(value) == 1 else f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str):  # a JSON string is a TOML string, once DEL is escaped too
        text = value.encode(errors="replace").decode()
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
    return f"{value:_.0f}" if value % 1 == 0 and value < 1e15 else repr(float(value))
