"""Puts launches together into runs with plans, as a source names them or as a ladder.toml says."""

from __future__ import annotations

import glob
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.readers.cleaning import Run
from bayes_forecast.readers.loading import load, select
from bayes_forecast.readers.log import Log, Segment, by_run, is_selected
from bayes_forecast.readers.names import NothingLoggedError, Wanted, counted, listing
from bayes_forecast.readers.restarts import are_one_run, oldest_first
from bayes_forecast.readers.sources import Source, describe, locate, read_failures
from bayes_forecast.readers.sources.folders import natural_order
from bayes_forecast.readers.table import Plan

if TYPE_CHECKING:
    from bayes_forecast.readers.ladder_file import HeroEntry, LadderFile, RunEntry

_TOML_SECTION = re.compile(rb"^\s*(\[\[runs\]\]|\[hero\])\s*$", re.M)


@dataclass
class Gathered:
    origin: str
    metrics: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    perplexity: bool = False


def open_ladder_file(source: Source) -> tuple[Path, LadderFile] | None:
    """The parsed file, if the source is a ladder.toml."""
    if isinstance(source, pd.DataFrame):
        return None
    with read_failures(describe(source)):
        if not isinstance(path := locate(source), Path) or not path.is_file():
            return None
        with path.open("rb") as file:
            if path.suffix.lower() != ".toml" and not _TOML_SECTION.search(file.read(2**14)):
                return None
        from bayes_forecast.readers.ladder_file import read_ladder_file  # pydantic is slow to import

        return path, read_ladder_file(path)


def gather(source: Source, wanted: Wanted) -> Gathered:
    """The runs of one source. Segments that take over from one another are one run."""
    log = load(source, wanted)
    gathered = Gathered(log.origin, log.metrics, notes=list(log.notes))
    runs = by_run(log.segments)
    silent = [name for name, segments in runs.items() if _is_silent(segments, log.metrics)]
    if silent and len(silent) < len(runs):
        gathered.notes.append(f"Left out {counted(len(silent), 'run')} without the metric: {listing(silent)}.")
        runs = {name: segments for name, segments in runs.items() if name not in silent}
    together = [segment for segment in log.segments if segment.name in runs]
    if len(runs) > 1 and are_one_run(together, log.metrics[0]):
        runs = {"": together}
    for name, segments in runs.items():
        gathered.runs.append(_join(name, oldest_first(segments, log.metrics[0]), {}, gathered.notes))
    return gathered


def gather_entries(path: Path, file: LadderFile, entries: list[RunEntry | HeroEntry], wanted: Wanted) -> Gathered:
    """The runs that entries of a ladder.toml describe. Each source is read once."""
    gathered = Gathered(str(path), perplexity=file.perplexity)
    shared = wanted.metric or file.metric or file.defaults.metric
    patterns = tuple(pattern for entry in entries for pattern in entry.select or [entry.name])
    logs: dict[tuple[str, Wanted], Log | NothingLoggedError] = {}
    for entry in entries:
        place = f"{path}, run {entry.name!r}"
        if not entry.source:
            raise InputError(f"{place} has no `source`. Give the path or link of its log.")
        own = None if wanted.metric and wanted.metric != file.metric else entry.metric
        asked = replace(wanted, metric=own or shared, step_key=entry.step_key, tokens_key=entry.tokens_key)
        asked = replace(asked, runs=patterns)
        found = []
        for source in (match for pattern in entry.source for match in _expand(pattern, path.parent)):
            if (source, asked) not in logs:
                logs[source, asked] = _load_for(place, source, asked, path.parent, gathered.notes)
            log = logs[source, asked]
            found.append(_relabel(log, shared) if own and shared and isinstance(log, Log) else log)
        usable = [log for log in found if isinstance(log, Log)]
        if not usable and len(entries) == 1:
            raise InputError(f"{place}: {found[0]}")
        if usable:
            _agree_on_metrics(gathered, usable, wanted)
        gathered.runs.append(_join(entry.name, _pick(place, entry, usable, patterns), entry.plan(), gathered.notes))
    if not gathered.metrics:
        raise InputError(f"{path}: {next(iter(logs.values()), 'it lists no runs. Add a [[runs]] for each.')}")
    return gathered


def _expand(pattern: str, folder: Path) -> list[str]:
    place = locate(pattern, folder)
    if not isinstance(place, Path) or not re.search(r"[*?\[]", pattern) or glob.glob(glob.escape(str(place))):  # noqa: PTH207
        return [pattern]
    pattern = str(place) if pattern.startswith("~") else pattern
    return sorted(glob.glob(pattern, root_dir=folder, recursive=True), key=natural_order) or [pattern]  # noqa: PTH207


def _load_for(place: str, source: str, wanted: Wanted, folder: Path, notes: list[str]) -> Log | NothingLoggedError:
    try:
        log = load(source, wanted, folder)
    except NothingLoggedError as problem:
        notes.append(f"Skipped a source of {place}: {problem}")
        return problem
    except InputError as problem:
        raise InputError(f"{place}: {problem}") from None
    notes += log.notes
    return log


def _relabel(log: Log, metric: str) -> Log:
    """A run that logged the ladder's metric under a name of its own."""
    if len(log.metrics) > 1:
        return log
    segments = [
        replace(segment, metrics=dict.fromkeys([metric], *segment.metrics.values())) if segment.metrics else segment
        for segment in log.segments
    ]
    return replace(log, metrics=[metric], segments=segments)


def _agree_on_metrics(gathered: Gathered, logs: list[Log], wanted: Wanted) -> None:
    gathered.metrics = list(dict.fromkeys([*gathered.metrics, *(name for log in logs for name in log.metrics)]))
    if len(gathered.metrics) > 1 and not wanted.many:
        raise InputError(
            f"The sources in {gathered.origin} have different metrics: {listing(gathered.metrics)}. "
            "Set `metric` at the top, and again in each run that logs it under another name."
        )


def _pick(place: str, entry: RunEntry | HeroEntry, logs: list[Log], claimed: tuple[str, ...]) -> list[Segment]:
    """The entry's segments, in the order of its sources and then of its `select`."""
    for pattern in entry.select or ():
        try:
            if logs:
                select(listing(log.origin for log in logs), [s for log in logs for s in log.segments], pattern)
        except InputError as problem:
            raise InputError(f"{place}: {problem}") from None
    picked: list[Segment] = []
    for log in logs:
        patterns = [p for p in entry.select or () if any(is_selected(p, s.name, s.run_id) for s in log.segments)]
        groups = [select(log.origin, log.segments, pattern) for pattern in patterns]
        for group in groups if entry.select else [_only_run(place, entry.name, log, claimed)]:
            picked += [segment for segment in oldest_first(group, log.metrics[0]) if segment not in picked]
    return picked


def _only_run(place: str, name: str, log: Log, claimed: tuple[str, ...]) -> list[Segment]:
    named = [s for s in log.segments if s.name == name or s.name.startswith(f"{name}/")]
    if not named and any(segment.name in claimed for segment in log.segments):
        raise InputError(f"{place}: {log.origin} has no run of that name. Correct it, or add `select`.")
    segments = named or log.segments
    runs = [run for run, parts in by_run(segments).items() if not _is_silent(parts, log.metrics)]
    if len(runs) > 1 and not are_one_run(segments, log.metrics[0]):
        raise InputError(
            f"{place}: {log.origin} holds several runs ({listing(runs)}). Say which with `select`; "
            'a list or a pattern such as "d768-*" joins several.'
        )
    return [segment for segment in segments if segment.name in runs or not runs]


def _is_silent(segments: list[Segment], metrics: list[str]) -> bool:
    """Whether a trainer logged none of the metrics. A table's blank rows do say something."""
    return not any(segment.blanks == "checkpoints" or segment.has(metric) for segment in segments for metric in metrics)


def _join(name: str, segments: list[Segment], given: Plan, notes: list[str]) -> Run:
    if len(segments) > 1:
        names = list(by_run(segments))
        parts = names if len(names) > 1 else dict.fromkeys(segment.origin for segment in segments)
        label = f"run {name!r}" if name else "one run"
        notes.append(f"Joined {len(segments):,} launches into {label}, in this order: {listing(parts, 4)}.")
    plan: Plan = {}
    for layer in (*(s.stated for s in segments), *(s.plan for s in segments), given):
        for length in ("total", "warmup"):  # a length replaces an earlier one, in either unit
            if {f"{length}_tokens", f"{length}_steps"} & set(layer):
                plan = {key: value for key, value in plan.items() if key not in (f"{length}_tokens", f"{length}_steps")}
        plan |= layer
    told = {*given, *(key for segment in segments for key in segment.plan)}
    if from_logs := [key for key in plan if key not in told and key != "first_step"]:
        values = ", ".join(f"{key} = {plan[key]:,.0f}" for key in from_logs)
        notes.append(f"Took {values} from the log{f' of {name!r}' * bool(name)}.")
    if plan.get("first_step") == 0 and "first_step" not in told:
        notes.append("Counted steps from 0, as the trainer that wrote the log does.")
    return Run(name, segments, plan, trust_steps="batch_tokens" in given)
