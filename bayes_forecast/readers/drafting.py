"""Drafts a ladder.toml from logs, and marks what they do not say."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.readers.ladder_file import FILL_IN, FORMAT
from bayes_forecast.readers.loading import load
from bayes_forecast.readers.log import Log, Segment, by_run
from bayes_forecast.readers.names import (
    PLAN_ROLES,
    NothingLoggedError,
    SeveralMetricsError,
    Wanted,
    counted,
)
from bayes_forecast.readers.restarts import are_one_run, oldest_first
from bayes_forecast.readers.sources import describe, locate
from bayes_forecast.readers.table import Plan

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
_NOT_A_NAME = re.compile(r"trainer_state|(eval_)?metrics|events\.out.*|checkpoint-\d+|version_\d+|lightning_logs")


@dataclass(frozen=True)
class Draft:
    text: str
    runs: list[str]
    to_fill: list[str]
    notes: list[str]


@dataclass
class _Entry:
    name: str
    segments: list[Segment]
    sources: list[str]
    select: list[str] = field(default_factory=list)


def draft_ladder(sources: Sequence[str], folder: Path, *, metric: str | None = None, perplexity: bool = False) -> Draft:
    """Draft the file that would be saved in `folder`; its paths are relative to that."""
    logs, tables, candidates, notes = _survey(sources, metric)
    entries = _join_launches([entry for source, log in logs.items() for entry in _entries(source, log, folder)])
    _name_apart(entries)
    lines = [f"# A ladder for bayes-forecast. Replace every {FILL_IN} with its value.", f"format = {FORMAT}"]
    to_fill = []
    if len(candidates) > 1:
        lines += [f'metric = "{FILL_IN}"  # one of:', *(f"#   {_toml(name)}" for name in candidates[:40])]
        to_fill.append("metric")
    else:
        lines.append(f"metric = {_toml(candidates[0])}")
    lines += ["perplexity = true"] * perplexity + ["", _OPTIONAL]
    for entry in entries:
        plan = _known_plan(entry, tables)
        unknown = _unknown(entry, plan)
        lines += ["[[runs]]", f"name = {_toml(entry.name)}", f"source = {_toml(entry.sources)}"]
        lines += [f"select = {_toml(entry.select)}"] * bool(entry.select)
        lines += [f"{key} = {_toml(value)}  # from the log: check it" for key, value in plan.items()]
        lines += [f'{key} = "{FILL_IN}"  # {_ASKED[key]}' for key in unknown] + [""]
        to_fill += [f"{key} of {entry.name}" for key in unknown]
        if len(entry.select) > 1 or len(entry.sources) > 1:
            notes.append(f"Joined {len(entry.segments)} launches that follow one another into {entry.name!r}.")
    text = "\n".join([*lines, _HERO])
    return Draft(text, [entry.name for entry in entries], to_fill, list(dict.fromkeys(notes)))


def _survey(sources: Sequence[str], metric: str | None) -> tuple[dict[str, Log], dict[str, Plan], list[str], list[str]]:
    """The logs by source, the plans that a table of runs gives by name, the candidate metrics, and notes."""
    logs: dict[str, Log] = {}
    failures: dict[str, NothingLoggedError] = {}
    candidates: dict[str, list[str]] = {}
    for source in dict.fromkeys(sources):
        try:
            try:
                logs[source] = load(source, Wanted(metric))
                candidates[source] = logs[source].metrics
            except SeveralMetricsError as problem:
                candidates[source] = problem.candidates
                logs[source] = load(source, Wanted(problem.candidates[0]))
        except NothingLoggedError as problem:
            failures[source] = problem
    curves = {segment.name for log in logs.values() for segment in log.segments if len(segment.rows) > 1}
    tables: dict[str, Plan] = {}
    notes = []
    for source in [*failures, *(s for s, log in logs.items() if all(len(x.rows) == 1 for x in log.segments))]:
        if plans := {name: plan for name, plan in _plans_in(source).items() if name and name in curves}:
            tables |= plans
            logs.pop(source, None)
            notes.append(f"Took the plans of {counted(len(plans), 'run')} from {describe(source)}.")
        elif source in failures:
            notes.append(f"Left out a source: {failures[source]}")
    if not logs:
        raise next(iter(failures.values()))
    return logs, tables, list(dict.fromkeys(name for source in logs for name in candidates[source])), notes


def _plans_in(source: str) -> dict[str, Plan]:
    if not isinstance(place := locate(source), Path) or place.is_dir():
        return {}
    try:
        return {segment.name: segment.plan for segment in load(source, Wanted(losses=False)).segments}
    except InputError:
        return {}


def _entries(source: str, log: Log, folder: Path) -> list[_Entry]:
    place = locate(source)
    written = Path(os.path.relpath(place, folder)).as_posix() if isinstance(place, Path) else describe(source)
    if isinstance(place, Path) and Path(source).is_absolute() and written.startswith(".."):
        written = place.as_posix()
    parts = (
        *Path(place).absolute().parent.parts[1:],
        Path(place).stem if Path(place).is_file() else Path(place).name,
    )
    fallback = next((part for part in reversed(parts) if part and not _NOT_A_NAME.match(part)), "run")
    runs = by_run(log.segments)
    return [
        _Entry(name or fallback, segments, [written], [name] if len(runs) > 1 else [])
        for name, segments in runs.items()
        if any(segment.has(log.metrics[0]) for segment in segments)
    ]


def _join_launches(entries: list[_Entry]) -> list[_Entry]:
    """Entries whose names differ only in a trailing number, and that continue one another, become one."""
    families: dict[str, list[_Entry]] = {}
    for entry in entries:
        families.setdefault(entry.name.rstrip("0123456789").rstrip("-_ .") or entry.name, []).append(entry)
    joined = []
    for stem, family in families.items():
        owners = {replace(segment, dated=False): entry for entry in family for segment in entry.segments}
        metric = next(iter(family[0].segments[0].metrics), "")
        if len(family) == 1 or not are_one_run(list(owners), metric):
            joined += family
            continue
        ordered = [owners[segment] for segment in oldest_first(list(owners), metric)]
        sources = list(dict.fromkeys(source for entry in ordered for source in entry.sources))
        names = list(dict.fromkeys(name for entry in ordered for name in entry.select))
        joined.append(_Entry(stem, list(owners), sources, names))
    return joined


def _name_apart(entries: list[_Entry]) -> None:
    """Files that all have one name, such as train.log, are told apart by their folders."""
    counts = Counter(entry.name for entry in entries)
    seen: Counter[str] = Counter()
    for entry in entries:
        if counts[entry.name] > 1:
            folders = [part for part in Path(entry.sources[0]).parent.parts if part not in (entry.name, "..")]
            entry.name = folders[-1] if folders else entry.name
        seen[entry.name] += 1
        entry.name += f" ({seen[entry.name]})" * (seen[entry.name] > 1)


def _known_plan(entry: _Entry, tables: dict[str, Plan]) -> Plan:
    plan: Plan = {}
    for segment in entry.segments:
        plan |= segment.stated | tables.get(segment.name, {}) | segment.plan
    for length in ("total", "warmup"):
        if f"{length}_tokens" in plan:
            plan.pop(f"{length}_steps", None)
    return {key: plan[key] for key in PLAN_ROLES if key in plan}


def _unknown(entry: _Entry, plan: Plan) -> list[str]:
    axes = {name for s in entry.segments for name, values in s.axes.items() if not np.isnan(values).all()}
    has_tokens = "tokens" in axes or ("samples" in axes and "sequence_length" in plan)
    is_final = sum(len(segment.rows) for segment in entry.segments) == 1 and (has_tokens or "total_flops" in plan)
    known = {
        "params": {"params", "total_flops"} & set(plan),
        "total_tokens": is_final or {"total_tokens", "total_steps"} & set(plan),
        "batch_tokens": has_tokens or "step" not in axes or "batch_tokens" in plan,
    }
    return [key for key, is_known in known.items() if not is_known]


def _toml(value: str | float | list[str]) -> str:
    if isinstance(value, list):
        return _toml(value[0]) if len(value) == 1 else f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str):  # a JSON string is a TOML string, once DEL is escaped too
        return json.dumps(value.encode(errors="replace").decode(), ensure_ascii=False).replace("\x7f", "\\u007f")
    return f"{value:_.0f}" if value % 1 == 0 and value < 1e15 else repr(value)
