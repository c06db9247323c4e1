"""Drafts a ladder.toml from logs, and marks what they do not say."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted
from bayes_forecast.readers.assembly import Log, load, stated_plan, without_silent
from bayes_forecast.readers.cleaning import Run, Tally, clean
from bayes_forecast.readers.ladder_file import FILL_IN, FORMAT, GUESS
from bayes_forecast.readers.launches import are_one_run, oldest_first
from bayes_forecast.readers.names import (
    PLAN_ROLES,
    NothingLoggedError,
    SeveralMetricsError,
    Wanted,
    named_columns,
    size_in_name,
)
from bayes_forecast.readers.plans import is_dense
from bayes_forecast.readers.sources import describe, locate
from bayes_forecast.readers.table import Segment, by_run
from bayes_forecast.runs.columns import Plan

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
_ABOUT_RUNS = (
    "silent_runs",
    "split_runs",
    "unread_runs",
    "evaluation_only",
    "skipped_source",
    "unfinished_runs",
)
_NOT_A_NAME = re.compile(
    r"trainer_state|(eval_)?metrics|events\.out.*|checkpoint-\d+|version_\d+|lightning_logs"
)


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
    segments: list[Segment]
    sources: list[str]
    select: list[str] = field(default_factory=list)


def draft_ladder(
    sources: Sequence[str],
    folder: Path,
    *,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Mapping[str, str] | None = None,
) -> Draft:
    """Draft the file that would be saved in `folder`; its paths are relative to that."""
    named = dict(named_columns(columns))
    loss = named.pop("loss", None)
    notes: list[Note] = []
    logs, tables, candidates = _survey(
        sources, Wanted(metric or loss, columns=tuple(named.items())), notes
    )
    entries = _join_launches(
        [entry for source, log in logs.items() for entry in _entries(source, log, folder, notes)]
    )
    _name_apart(entries)
    sizes = _sizes_by_name(tables, entries, notes)
    lines = [
        f"# A ladder for bayes-forecast. Replace every {FILL_IN}, and check every {GUESS}.",
        f"format = {FORMAT}",
    ]
    to_fill, guessed = [], []
    if len(candidates) > 1:
        lines += [
            f'metric = "{FILL_IN}"  # one of:',
            *(f"#   {_toml(name)}" for name in candidates[:40]),
        ]
        to_fill.append("metric")
    else:
        lines.append(f"metric = {_toml(candidates[0])}")
    lines += [
        f"columns = {{{', '.join(f'{role} = {_toml(name)}' for role, name in named.items())}}}"
    ] * bool(named)
    lines += ["perplexity = true"] * perplexity + ["", _OPTIONAL]
    for entry in entries:
        plan, guesses = _known_plan(entry, sizes)
        unknown = _unknown(entry, plan | guesses)
        guesses |= _guesses(entry, unknown)
        lines += ["[[runs]]", f"name = {_toml(entry.name)}", f"source = {_toml(entry.sources)}"]
        lines += [f"select = {_toml(entry.select)}"] * bool(entry.select)
        lines += [
            f"{key} = {_toml(value)}  # from the log: check it" for key, value in plan.items()
        ]
        lines += [
            f"{key} = {_toml(value)}  # {GUESS}: {reason}"
            for key, (value, reason) in guesses.items()
        ]
        blanks = [
            key
            for key in unknown
            if key not in guesses and not (key == "total_tokens" and "total_steps" in guesses)
        ]
        lines += [f'{key} = "{FILL_IN}"  # {_ASKED[key]}' for key in blanks] + [""]
        to_fill += [f"{key} of {entry.name}" for key in blanks]
        guessed += [f"{key} of {entry.name}" for key in guesses]
        if len(entry.select) > 1 or len(entry.sources) > 1:
            text = f"Joined {len(entry.segments)} launches that follow one another into {entry.name!r}."
            notes.append(Note(text, "joined_launches"))
    text = "\n".join([*lines, _HERO])
    return Draft(
        text, [entry.name for entry in entries], to_fill, guessed, list(dict.fromkeys(notes))
    )


def _survey(
    sources: Sequence[str], wanted: Wanted, notes: list[Note]
) -> tuple[dict[str, Log], dict[str, dict[str, Plan]], list[str]]:
    """The logs by source, the plans that each table of runs gives by name, and the candidate metrics."""
    logs: dict[str, Log] = {}
    failures: dict[str, InputError] = {}
    candidates: dict[str, list[str]] = {}
    for source in dict.fromkeys(sources):
        try:
            try:
                logs[source] = load(source, wanted)
                candidates[source] = logs[source].metrics
            except SeveralMetricsError as problem:
                candidates[source] = problem.candidates
                logs[source] = load(source, replace(wanted, metric=problem.candidates[0]))
        except NothingLoggedError as problem:
            failures[source] = problem
    finals = [
        source
        for source, log in logs.items()
        if all(len(segment.rows) == 1 for segment in log.segments)
    ]
    tables = {}
    for source in [*failures, *(finals if len(finals) < len(logs) else ())]:
        plans = _plans_in(source)
        if plans:
            tables[source] = plans
        elif source in failures:
            notes.append(Note(f"Left out a source: {failures[source]}", "skipped_source"))
    if not logs:
        raise next(iter(failures.values()))
    curves = {
        name
        for source, log in logs.items()
        if source not in finals
        for name in _names_of(source, log)
    }
    for source in [source for source in finals if source in tables]:
        if curves & set(tables[source]):
            del logs[source]
        else:  # further runs, with their final losses
            del tables[source]
    return logs, tables, list(dict.fromkeys(name for source in logs for name in candidates[source]))


def _plans_in(source: str) -> dict[str, Plan]:
    place = locate(source)
    if not isinstance(place, Path) or place.is_dir():
        return {}
    try:
        segments = load(source, Wanted(purpose="plan")).segments
    except InputError:
        return {}
    return {segment.name: segment.plan for segment in segments if segment.name and segment.plan}


def _sizes_by_name(
    tables: dict[str, dict[str, Plan]], entries: list[_Entry], notes: list[Note]
) -> dict[str, Plan]:
    """Each entry's plan from the tables, which may name it, its launches or its file."""
    sizes: dict[str, Plan] = {}
    for source, plans in tables.items():
        found: dict[str, Plan] = {}
        for entry in entries:
            files = [
                name
                for path in map(Path, entry.sources)
                for name in (path.stem, path.name, path.as_posix())
            ]
            names = [
                name for name in (entry.name, *by_run(entry.segments), *files) if name in plans
            ]
            found |= {entry.name: sizes.get(entry.name, {}) | plans[names[0]]} if names else {}
        sizes |= found
        text = f"Took the plans of {counted(len(found), 'run')} from {describe(source)}, which lists {len(plans):,}."
        notes.append(Note(text, "plans_from_table"))
    return sizes


def _names_of(source: str, log: Log) -> list[str]:
    """The names of a log's runs. One without a name is called after its file or folder."""
    path = Path(locate(source))
    parts = (*path.absolute().parent.parts[1:], path.stem if path.is_file() else path.name)
    fallback = next(
        (part for part in reversed(parts) if part and not _NOT_A_NAME.match(part)), "run"
    )
    return [name or fallback for name in by_run(log.segments)]


def _entries(source: str, log: Log, folder: Path, notes: list[Note]) -> list[_Entry]:
    place = locate(source)
    written = (
        Path(os.path.relpath(place, folder)).as_posix()
        if isinstance(place, Path)
        else describe(source)
    )
    if isinstance(place, Path) and Path(source).is_absolute() and written.startswith(".."):
        written = place.as_posix()
    runs = by_run(log.segments)
    notes += [note for note in log.notes if note.code in _ABOUT_RUNS]
    kept = without_silent(runs, log.metrics, notes)
    return [
        _Entry(
            title,
            oldest_first(runs[name], log.metrics[0]),
            [written],
            [name] if len(runs) > 1 else [],
        )
        for name, title in zip(runs, _names_of(source, log), strict=True)
        if name in kept and any(segment.has(log.metrics[0]) for segment in runs[name])
    ]


def _join_launches(entries: list[_Entry]) -> list[_Entry]:
    """Entries whose names differ only in a trailing number, and that continue one another, become one."""
    families: dict[str, list[_Entry]] = {}
    for entry in entries:
        families.setdefault(
            entry.name.rstrip("0123456789").rstrip("-_ .") or entry.name, []
        ).append(entry)
    joined = []
    for stem, family in families.items():
        owners = {
            replace(segment, dated=False): entry for entry in family for segment in entry.segments
        }
        metric = _metric(family[0])
        if len(family) == 1 or not are_one_run(list(owners), metric):
            joined += family
            continue
        segments = oldest_first(list(owners), metric)
        ordered = [owners[segment] for segment in segments]
        sources = list(dict.fromkeys(source for entry in ordered for source in entry.sources))
        names = list(dict.fromkeys(name for entry in ordered for name in entry.select))
        joined.append(_Entry(stem, segments, sources, names))
    return joined


def _name_apart(entries: list[_Entry]) -> None:
    """Files that all have one name, such as train.log, are told apart by their folders."""
    counts = Counter(entry.name for entry in entries)
    seen: Counter[str] = Counter()
    for entry in entries:
        if counts[entry.name] > 1:
            folders = [
                part
                for part in Path(entry.sources[0]).parent.parts
                if part not in (entry.name, "..")
            ]
            entry.name = folders[-1] if folders else entry.name
        seen[entry.name] += 1
        entry.name += f" ({seen[entry.name]})" * (seen[entry.name] > 1)


def _metric(entry: _Entry) -> str:
    return next((metric for segment in entry.segments for metric in segment.metrics), "")


def _known_plan(entry: _Entry, sizes: dict[str, Plan]) -> tuple[Plan, dict[str, tuple[float, str]]]:
    """What the logs and tables state, and what can be guessed from that, with the reason."""
    stated, guesses = stated_plan(entry.segments, _metric(entry)), {}
    told = {key: value for segment in entry.segments for key, value in segment.plan.items()}
    plan = stated | sizes.get(entry.name, {}) | told
    if "total_params" in stated and is_dense(plan):
        total = plan.pop("total_params")
        guesses = (
            {}
            if "params" in plan
            else {"params": (total, "the log's total, if the model is dense")}
        )
    for length in ("total", "warmup"):
        if f"{length}_tokens" in plan:
            plan.pop(f"{length}_steps", None)
    if "batch_ramp" in plan:  # reading takes it from the logs again
        return {
            key: plan[key] for key in PLAN_ROLES if key in plan and key != "batch_tokens"
        }, guesses
    return {key: plan[key] for key in PLAN_ROLES if key in plan}, guesses


def _guesses(entry: _Entry, unknown: list[str]) -> dict[str, tuple[float, str]]:
    guesses: dict[str, tuple[float, str]] = {}
    if "params" in unknown and (size := size_in_name(entry.name)):
        guesses["params"] = (size, "from the run's name")
    if "total_tokens" in unknown:
        reason = "the last logged; if the run stopped early, give what was planned"
        stated = stated_plan(entry.segments, _metric(entry))
        points = clean(
            Run(entry.name, entry.segments, stated), _metric(entry), Tally(), is_loss=False
        )
        ends = {
            axis: [*points[axis][-1:], *entry.segments[-1].axes.get(axis, ())[-1:]]
            for axis in ("tokens", "step")
        }
        tokens, step = (float(np.fmax.reduce([np.nan, *values])) for values in ends.values())
        if step > 0:
            guesses["total_steps"] = (step + 1 - stated.get("first_step", 1), reason)
        elif tokens > 0:
            guesses["total_tokens"] = (tokens, reason)
    return guesses


def _unknown(entry: _Entry, plan: Plan) -> list[str]:
    axes = {
        name
        for s in entry.segments
        for name, values in s.axes.items()
        if not np.isnan(values).all()
    }
    has_tokens = "tokens" in axes or ("samples" in axes and "sequence_length" in plan)
    is_final = sum(len(segment.rows) for segment in entry.segments) == 1 and (
        has_tokens or "total_flops" in plan
    )
    is_stated = any("batch_tokens" in segment.table.stated for segment in entry.segments)
    is_stated = is_stated or (
        "total_tokens" in plan and "total_steps" in stated_plan(entry.segments, _metric(entry))
    )
    known = {
        "params": {"params", "total_flops"} & set(plan),
        "total_tokens": is_final or {"total_tokens", "total_steps"} & set(plan),
        "batch_tokens": has_tokens or "step" not in axes or "batch_tokens" in plan or is_stated,
    }
    return [key for key, is_known in known.items() if not is_known]


def _toml(value: str | float | list[str]) -> str:
    if isinstance(value, list):
        return _toml(value[0]) if len(value) == 1 else f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str):  # a JSON string is a TOML string, once DEL is escaped too
        return json.dumps(value.encode(errors="replace").decode(), ensure_ascii=False).replace(
            "\x7f", "\\u007f"
        )
    return f"{value:_.0f}" if value % 1 == 0 and value < 1e15 else repr(value)
