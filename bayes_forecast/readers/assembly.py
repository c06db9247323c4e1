"""Opens sources and puts their launches together into runs with plans, as they or a ladder.toml name them."""

from __future__ import annotations

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.readers.cleaning import Run, Tally, clean
from bayes_forecast.readers.launches import (
    are_one_run,
    begin_apart,
    in_order,
    oldest_first,
    part_versions,
    steps_of,
)
from bayes_forecast.readers.layout import LongLayout, WideLayout, find_layout
from bayes_forecast.readers.names import (
    NothingLoggedError,
    Wanted,
    is_loss,
    named_columns,
    natural_order,
)
from bayes_forecast.readers.plans import is_dense
from bayes_forecast.readers.sources import (
    Source,
    describe,
    locate,
    open_tables,
    read_failures,
    split_selection,
)
from bayes_forecast.readers.table import Segment, by_run, check_run_count, is_selected
from bayes_forecast.runs.columns import Plan

if TYPE_CHECKING:
    from bayes_forecast.readers.ladder_file import HeroEntry, LadderFile, RunEntry

_TOML_SECTION = re.compile(rb"^\s*(\[\[runs\]\]|\[hero\])\s*$", re.M)


@dataclass
class Log:
    """What one source holds. `unread` names the columns that were not understood."""

    origin: str
    metrics: list[str]
    segments: list[Segment]
    notes: list[Note]
    unread: list[str]


@dataclass
class Assembly:
    origin: str
    metrics: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    perplexity: bool = False


def load(source: Source, wanted: Wanted, folder: Path | None = None) -> Log:
    """Read a source; a relative path starts at `folder`."""
    source, selection = split_selection(source, folder)
    origin = describe(source, folder)
    if selection:
        wanted = replace(wanted, runs=(selection,))
    with read_failures(origin):
        tables = open_tables(source, wanted, folder)
        layouts = [find_layout(table, wanted) for table in tables]
        metrics, notes = _choose_metrics(origin, layouts, wanted)
        segments = [segment for layout in layouts for segment in layout.segments(metrics)]
    for table in tables:
        notes += table.notes
        table.blocks = lambda _: ()  # frees the cells
    if not segments:
        raise NothingLoggedError(
            " ".join([f"{origin} has no rows of data to read.", *notes]), code="no_rows"
        )
    runs = by_run(segments)
    empty = dict.fromkeys(table.run for table in tables if table.run and table.run not in runs)
    segments = [part for run in runs.values() for part in part_versions(run, metrics, notes)]
    check_run_count(origin, len(by_run(segments)))
    if empty and not selection:
        notes.append(
            Note(
                f"Left out {counted(len(empty), 'run')} with no rows: {listed(empty, 12)}.",
                "silent_runs",
            )
        )
    unread = list(dict.fromkeys(name for layout in layouts for name in layout.unread))
    return Log(
        origin,
        metrics,
        select(origin, segments, selection) if selection else segments,
        notes,
        unread,
    )


def select(origin: str, segments: list[Segment], pattern: str) -> list[Segment]:
    """The segments whose run has this name or ID, or else matches it as a glob."""
    exact = [segment for segment in segments if segment.name == pattern]
    found = exact or [
        segment for segment in segments if is_selected(pattern, segment.name, segment.table.run_id)
    ]
    if not found:
        names = listed(filter(None, by_run(segments)), 12) or "one without a name"
        raise InputError(
            f"{origin} has no run {pattern!r}. Its runs are: {names}.", code="unknown_run"
        )
    return found


def open_ladder_file(source: Source) -> tuple[Path, LadderFile] | None:
    """The parsed file, if the source is a ladder.toml."""
    if isinstance(source, pd.DataFrame):
        return None
    with read_failures(describe(source)):
        path = locate(source)
        if not isinstance(path, Path) or not path.is_file():
            return None
        with path.open("rb") as file:
            if path.suffix.lower() != ".toml" and not _TOML_SECTION.search(file.read(2**14)):
                return None
        from bayes_forecast.readers.ladder_file import (
            read_ladder_file,
        )  # pydantic is slow to import

        return path, read_ladder_file(path)


def assemble(source: Source, wanted: Wanted) -> Assembly:
    """The runs of one source. Segments that take over from one another are one run."""
    log = load(source, wanted)
    assembly = Assembly(log.origin, log.metrics, notes=log.notes, unread=log.unread)
    for name, segments in _runs_of(log, assembly.notes).items():
        assembly.runs.append(_join(name, segments, {}, assembly))
    return assembly


def assemble_launches(sources: Sequence[Source], wanted: Wanted) -> Assembly:
    """The runs of several sources, which are launches of one run unless they name different ones."""
    assembly = Assembly(listed(map(describe, sources)))
    found = [_load_or_skip(source, wanted, None, assembly.notes) for source in sources]
    logs = [log for log in found if isinstance(log, Log)]
    if not logs:
        raise NothingLoggedError(str(found[0]), code="no_metric")
    _agree_on_metrics(assembly, logs, wanted)
    metric, named = assembly.metrics[0], [_runs_of(log, assembly.notes) for log in logs]
    launches: dict[str, list[list[Segment]]] = {}
    for runs in named:
        for name, segments in runs.items():
            launches.setdefault(name, []).append(segments)
    histories = [
        [part for launch in launches[name] for part in launch] for name in launches if name
    ]
    if all(len(runs) == 1 for runs in named) and not begin_apart(histories, metric):
        launches = {
            next(iter(launches)) if len(launches) == 1 else "": [
                next(iter(runs.values())) for runs in named
            ]
        }
    for name, parts in launches.items():
        segments = [segment for launch in in_order([parts], metric) for segment in launch]
        assembly.runs.append(_join(name, segments, {}, assembly))
    return assembly


def assemble_entries(
    path: Path, file: LadderFile, entries: Sequence[RunEntry | HeroEntry], wanted: Wanted
) -> Assembly:
    """The runs that entries of a ladder.toml describe. Each source is read once."""
    assembly = Assembly(str(path), perplexity=file.perplexity)
    if file.guesses and wanted.purpose == "ladder":
        text = (
            f"{path} still has {counted(file.guesses, 'value')} marked as guessed. A run that stopped early needs "
            "the length that was planned. Check them, and remove the marks."
        )
        assembly.notes.append(Note(text, "unchecked_guesses"))
    shared = wanted.metric or file.metric or file.defaults.metric or file.columns.get("loss")
    patterns = tuple(pattern for entry in entries for pattern in entry.select or [entry.name])
    logs: dict[tuple[str, Wanted], Log | NothingLoggedError] = {}
    for entry in entries:
        place = f"{path}, run {entry.name!r}"
        if not entry.source:
            raise InputError(
                f"{place} has no `source`. Give the path or link of its log.",
                code="bad_ladder_file",
            )
        columns = dict(named_columns(file.columns | dict(wanted.columns) | entry.named_columns()))
        own = entry.metric or entry.columns.get("loss")
        own = None if wanted.metric and wanted.metric != file.metric else own
        columns.pop("loss", None)
        asked = replace(wanted, metric=own or shared, runs=patterns, columns=tuple(columns.items()))
        found = []
        try:
            for source in (
                match for pattern in entry.source for match in _expand(pattern, path.parent)
            ):
                if (source, asked) not in logs:
                    logs[source, asked] = _load_or_skip(source, asked, path.parent, assembly.notes)
                log = logs[source, asked]
                found.append(
                    _relabel(log, shared) if own and shared and isinstance(log, Log) else log
                )
            usable = [log for log in found if isinstance(log, Log)]
            if len(entries) == 1 and not usable and isinstance(found[0], InputError):
                raise found[0]
            segments = _pick(entry, usable, patterns, assembly.notes)
        except InputError as problem:
            raise InputError(f"{place}: {problem}", code=problem.code) from None
        _agree_on_metrics(assembly, usable, wanted)
        assembly.unread += [
            name for log in usable for name in log.unread if name not in assembly.unread
        ]
        assembly.runs.append(_join(entry.name, segments, entry.plan(), assembly, entry.extra))
    if not assembly.metrics:
        cause = next(iter(logs.values()), "it lists no runs. Add a [[runs]] for each.")
        raise InputError(f"{path}: {cause}", code="no_metric" if logs else "bad_ladder_file")
    return assembly


def _choose_metrics(
    origin: str, layouts: list[LongLayout | WideLayout], wanted: Wanted
) -> tuple[list[str], list[Note]]:
    if not wanted.losses:
        return [], []
    if layouts and all(layout.available is None for layout in layouts):
        name = wanted.metric or wanted.expected or "loss"
        return [name], [
            Note(
                f"{origin} does not name its metric; it is taken to be {name!r}.", "unnamed_metric"
            )
        ]
    available = list(dict.fromkeys(name for layout in layouts for name in layout.available or ()))
    try:
        metrics = wanted.choose(origin, available)
    except NothingLoggedError as problem:
        causes = [note for layout in layouts for note in layout.table.notes]
        raise NothingLoggedError(" ".join([str(problem), *causes]), code=problem.code) from None
    others = [name for name in available if is_loss(name) and name not in metrics]
    if others and not wanted.metric:
        text = f"Took {metrics[0]!r}, the fit's metric; {origin} also has {listed(others, 12)}."
        return metrics, [Note(text, "metric_chosen")]
    return metrics, []


def _runs_of(log: Log, notes: list[Note]) -> dict[str, list[Segment]]:
    runs = without_silent(by_run(log.segments), log.metrics, notes)
    together = [segment for segment in log.segments if segment.name in runs]
    if len(runs) > 1 and are_one_run(together, log.metrics[0]):
        runs = {"": together}
    return {name: oldest_first(segments, log.metrics[0]) for name, segments in runs.items()}


def without_silent(
    runs: dict[str, list[Segment]], metrics: list[str], notes: list[Note]
) -> dict[str, list[Segment]]:
    """Without the runs that logged none of the metrics, unless all did so. A table's blank rows do say something."""
    silent = [
        name
        for name, segments in runs.items()
        if not any(
            segment.blanks == "checkpoints" or segment.has(metric)
            for segment in segments
            for metric in metrics
        )
    ]
    if not silent or len(silent) == len(runs):
        return runs
    notes.append(
        Note(
            f"Left out {counted(len(silent), 'run')} without the metric: {listed(silent, 12)}.",
            "silent_runs",
        )
    )
    return {name: segments for name, segments in runs.items() if name not in silent}


def _expand(pattern: str, folder: Path) -> list[str]:
    place = locate(pattern, folder)
    if (
        not isinstance(place, Path)
        or not re.search(r"[*?\[]", pattern)
        or glob.glob(glob.escape(str(place)))
    ):  # noqa: PTH207
        return [pattern]
    pattern = str(place) if pattern.startswith("~") else pattern
    return sorted(glob.glob(pattern, root_dir=folder, recursive=True), key=natural_order) or [
        pattern
    ]  # noqa: PTH207


def _load_or_skip(
    source: Source, wanted: Wanted, folder: Path | None, notes: list[Note]
) -> Log | NothingLoggedError:
    try:
        log = load(source, wanted, folder)
    except NothingLoggedError as problem:
        notes.append(Note(f"Skipped a source: {problem}", "skipped_source"))
        return problem
    notes += log.notes
    return log


def _relabel(log: Log, metric: str) -> Log:
    """A run that logged the ladder's metric under a name of its own."""
    if len(log.metrics) > 1:
        return log
    segments = [
        replace(segment, metrics=dict.fromkeys([metric], *segment.metrics.values()))
        if segment.metrics
        else segment
        for segment in log.segments
    ]
    return replace(log, metrics=[metric], segments=segments)


def _agree_on_metrics(assembly: Assembly, logs: list[Log], wanted: Wanted) -> None:
    assembly.metrics = list(
        dict.fromkeys([*assembly.metrics, *(name for log in logs for name in log.metrics)])
    )
    if len(assembly.metrics) > 1 and not wanted.many:
        raise InputError(
            f"The sources ({assembly.origin}) have different metrics: {listed(assembly.metrics, 12)}. "
            "Set `metric` at the top of a ladder.toml, and again in each run that logs it under another name.",
            code="several_metrics",
        )


def _pick(
    entry: RunEntry | HeroEntry, logs: list[Log], claimed: tuple[str, ...], notes: list[Note]
) -> list[Segment]:
    """The entry's segments, in the order of its sources and then of its `select`."""
    for pattern in entry.select if entry.select and logs else ():
        select(
            listed(log.origin for log in logs), [s for log in logs for s in log.segments], pattern
        )
    picked: list[Segment] = []
    for log in logs:
        patterns = [
            p
            for p in entry.select or ()
            if any(is_selected(p, s.name, s.table.run_id) for s in log.segments)
        ]
        groups = [select(log.origin, log.segments, pattern) for pattern in patterns]
        for group in groups if entry.select else [_only_run(entry.name, log, claimed, notes)]:
            picked += [
                segment for segment in oldest_first(group, log.metrics[0]) if segment not in picked
            ]
    return picked


def _only_run(name: str, log: Log, claimed: tuple[str, ...], notes: list[Note]) -> list[Segment]:
    named = [
        s for s in log.segments if s.name == name or s.name.startswith((f"{name}/", f"{name} ("))
    ]
    named = [segment for segment in named if segment.name == name or segment.name not in claimed]
    if not named and any(segment.name in claimed for segment in log.segments):
        raise InputError(
            f"{log.origin} has no run of that name. Correct it, or add `select`.",
            code="unknown_run",
        )
    runs = without_silent(by_run(named or log.segments), log.metrics, notes)
    segments = [segment for segment in named or log.segments if segment.name in runs]
    if (
        len(runs) > 1
        and any(s.has(log.metrics[0]) for s in segments)
        and not are_one_run(segments, log.metrics[0])
    ):
        raise InputError(
            f"{log.origin} holds several runs ({listed(runs, 12)}). Say which with `select`; "
            'a list or a pattern such as "d768-*" joins several.',
            code="several_runs",
        )
    return segments


def stated_plan(segments: list[Segment], metric: str) -> Plan:
    """What the configurations say, of those launches alone whose points stand."""
    if any(segment.table.stated != segments[0].table.stated for segment in segments):
        owners = set(clean(Run("", segments), metric, Tally(), is_loss=False)["segment"].tolist())
        if owners:
            began = steps_of([segments[min(owners)]]).min(initial=np.inf)
            resumed = [
                s
                for s in segments[max(owners) :]
                if not s.has(metric) and steps_of([s]).min(initial=np.inf) > began
            ]
            resumed_from = [
                s for s in segments[: min(owners)] if steps_of([s]).min(initial=np.inf) < began
            ]
            segments = resumed_from + [segments[index] for index in sorted(owners)] + resumed
    plan = _layered([segment.table.stated for segment in segments])
    batched = [
        segment
        for segment in segments
        if "batch_tokens" in segment.table.stated and len(steps_of([segment]))
    ]
    if len({segment.table.stated["batch_tokens"] for segment in batched}) > 1:
        plan["batch_ramp"] = [(0, batched[0].table.stated["batch_tokens"])]
        for earlier, later in pairwise(batched):
            first, before = steps_of([later])[0], steps_of([earlier])
            plan["batch_ramp"].append(
                (before[before <= first].max(initial=0) + 1, later.table.stated["batch_tokens"])
            )
    return plan


def _layered(layers: list[Plan]) -> Plan:
    plan: Plan = {}
    for layer in layers:
        for keys in (
            {"total_tokens", "total_steps"},
            {"warmup_tokens", "warmup_steps"},
            {"batch_tokens", "batch_ramp"},
        ):
            if keys & set(layer):  # a value replaces an earlier one, in either form
                plan = {key: value for key, value in plan.items() if key not in keys}
        plan |= layer
    return plan


def _last_model(segments: list[Segment], metric: str, notes: list[Note]) -> list[Segment]:
    """Without the launches that trained a model of another size than the last one to log the metric."""
    sizes = [
        segment.table.stated.get("params") or segment.table.stated.get("total_params")
        for segment in segments
    ]
    known = [
        size for size, segment in zip(sizes, segments, strict=True) if size and segment.has(metric)
    ]
    others = [
        s
        for size, s in zip(sizes, segments, strict=True)
        if size and known and abs(size / known[-1] - 1) > 0.01
    ]
    if others:
        places = listed(segment.place(segment.rows[0]) for segment in others)
        notes.append(
            Note(f"Left out the launch of a model of another size, from {places}.", "other_model")
        )
    return [segment for segment in segments if segment not in others]


def _join(
    name: str, segments: list[Segment], given: Plan, assembly: Assembly, extras: Plan | None = None
) -> Run:
    notes, metric, of = (
        assembly.notes,
        next(iter(assembly.metrics), ""),
        f" of {name!r}" * bool(name),
    )
    segments = _last_model(segments, metric, notes)
    if len(segments) > 1:
        names = list(by_run(segments))
        parts = (
            names if len(names) > 1 else dict.fromkeys(segment.table.origin for segment in segments)
        )
        label = f"run {name!r}" if name else "one run"
        text = f"Joined {len(segments):,} launches into {label}, in this order: {listed(parts)}."
        notes.append(Note(text, "joined_launches"))
    told = _layered([*(segment.plan for segment in segments), given])
    plan = _layered([stated_plan(segments, metric), told])
    if "total_params" not in told and is_dense(plan):
        total = plan.pop("total_params")
        if plan.setdefault("params", total) == total and "params" not in told:
            notes.append(
                Note(
                    "Took a log's total parameters as all active, since it names no experts.",
                    "assumed_dense",
                )
            )
    taken = [key for key in plan if key not in (*told, "first_step", "sparse", "batch_ramp")]
    if taken:
        values = ", ".join(
            f"{key} = {plan[key]:{',.0f' if plan[key] >= 1 else 'g'}}" for key in taken
        )
        notes.append(Note(f"Took {values} from the log{of}.", "plan_from_log"))
    if "batch_ramp" in plan and "batch_tokens" not in told:
        notes.append(
            Note(
                f"The batch{of} differs between launches; tokens are counted launch by launch.",
                "batch_ramp",
            )
        )
    if plan.get("first_step") == 0 and "first_step" not in told:
        notes.append(
            Note("Counted steps from 0, as the trainer that wrote the log does.", "steps_from_zero")
        )
    own = {key: value for segment in segments for key, value in segment.extras.items()} | (
        extras or {}
    )
    return Run(name, segments, plan, "batch_tokens" in given, own)
