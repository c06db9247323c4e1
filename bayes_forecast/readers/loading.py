"""Reads one source into launches, of the metrics that were asked for."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.readers.launches import Launch, by_run, part_versions
from bayes_forecast.readers.names import is_loss
from bayes_forecast.readers.privacy import shown_column
from bayes_forecast.readers.score_tables import arrange_scores
from bayes_forecast.readers.selection import choose_rows
from bayes_forecast.readers.sources import (
    Source,
    describe,
    open_tables,
    read_failures,
    split_selection,
)
from bayes_forecast.readers.table import Table, check_run_count, is_selected
from bayes_forecast.readers.wanted import NothingLoggedError, Wanted
from bayes_forecast.readers.wide_layout import Layout, find_layout


@dataclass
class Log:
    """What one source holds."""

    origin: str
    metrics: list[str]
    launches: list[Launch]
    notes: list[Note]
    unread: list[str]  # the columns that were not understood
    tables: list[Table]
    left_out: list[tuple[str, Launch]]  # with the cause


def load(source: Source, wanted: Wanted, folder: Path | None = None) -> Log:
    """Read a source. A relative path starts at `folder`."""
    source, selection = split_selection(source, folder)
    origin = describe(source, folder)
    if selection:
        wanted = replace(wanted, runs=(selection,))
    with read_failures(origin):
        tables = open_tables(source, wanted, folder)
        patterns = choose_rows(origin, tables, wanted)
        for table in tables if wanted.are_scores else ():
            arrange_scores(table, wanted)
        layouts = [find_layout(table, wanted) for table in tables]
        metrics, notes = _choose_metrics(origin, layouts, wanted)
        launches = list(chain.from_iterable(layout.launches(metrics) for layout in layouts))
    for table in tables:
        notes += table.notes
        table.frame = pd.DataFrame()  # frees the cells
        table.set_aside = []
    if not launches:
        raise NothingLoggedError(f"{origin} has no rows of data.{_causes(tables)}", code="no_rows")
    unread = list(dict.fromkeys(chain.from_iterable(layout.unread for layout in layouts)))
    log = Log(origin, metrics, [], notes, unread, tables, [])
    for run in by_run(launches).values():
        kept, evaluations = part_versions(run, next(iter(metrics), ""), notes)
        log.launches += kept
        log.left_out += [("evaluation_only", launch) for launch in evaluations]
    check_run_count(origin, len(by_run(log.launches)))
    for alternatives in filter(None, (patterns, [selection] if selection else [])):
        _keep_runs(log, alternatives)
    if not selection and not patterns:
        _note_empty_runs(log, launches)
    return log


def select(origin: str, launches: list[Launch], pattern: str) -> list[Launch]:
    """The launches of the runs that have this name or ID, or else match it as a glob."""
    found = [launch for launch in launches if launch.name == pattern]
    found = found or [launch for launch in launches if is_of_run(launch, pattern)]
    if not found:
        names = listed(filter(None, by_run(launches)), 12) or "one without a name"
        message = f"{origin} has no run {pattern!r}. Its runs are: {names}."
        raise InputError(message, code="unknown_run")
    return found


def is_of_run(launch: Launch, pattern: str) -> bool:
    """Runs that were parted still answer to the name that they shared."""
    is_parted_from_it = launch.name == f"{pattern}/{launch.version}" or launch.table.run == pattern
    return is_parted_from_it or is_selected(pattern, launch.name, launch.table.run_id)


def without_silent(
    runs: dict[str, list[Launch]], metrics: list[str], notes: list[Note]
) -> dict[str, list[Launch]]:
    """Without the runs that logged none of the metrics, unless all are such."""
    silent = [name for name, launches in runs.items() if _are_silent(launches, metrics)]
    if not silent or len(silent) == len(runs):
        return runs
    text = f"Left out {counted(len(silent), 'run')} without the metric: {listed(silent, 12)}."
    notes.append(Note(text, "silent_runs"))
    return {name: launches for name, launches in runs.items() if name not in silent}


def _are_silent(launches: list[Launch], metrics: list[str]) -> bool:
    """A table's blank rows do say something: they are checkpoints to forecast."""
    for launch in launches:
        if launch.blanks == "checkpoints" or any(map(launch.has, metrics)):
            return False
    return True


def _keep_runs(log: Log, patterns: list[str]) -> None:
    chosen = set()
    for pattern in patterns:
        chosen.update(select(log.origin, log.launches, pattern))
    log.left_out += [("other_runs", launch) for launch in log.launches if launch not in chosen]
    log.launches = [launch for launch in log.launches if launch in chosen]


def _note_empty_runs(log: Log, launches: list[Launch]) -> None:
    with_rows = {launch.table.run for launch in launches}
    names = dict.fromkeys(table.run for table in log.tables)
    empty = [name for name in names if name and name not in with_rows]
    if empty:
        text = f"Left out {counted(len(empty), 'run')} with no rows: {listed(empty, 12)}."
        log.notes.append(Note(text, "silent_runs"))


def _causes(tables: list[Table]) -> str:
    causes = {rows.cause for rows in chain.from_iterable(table.left_out for table in tables)}
    if "half_written" in causes:
        return " Its last line looks half written; if it is whole, add a line break."
    if causes & {"unread_lines", "damaged_events", "damaged_rest"}:
        return " Some of it could not be read."
    return ""


def _choose_metrics(
    origin: str, layouts: list[Layout], wanted: Wanted
) -> tuple[list[str], list[Note]]:
    if not wanted.reads_metrics:
        return [], []
    if layouts and all(layout.available is None for layout in layouts):
        name = shown_column(wanted.metric or wanted.expected or "loss")
        text = f"{origin} does not name its metric; it is taken to be {name!r}."
        return [name], [Note(text, "unnamed_metric")]
    names = chain.from_iterable(layout.available or () for layout in layouts)
    available = list(dict.fromkeys(names))
    try:
        metrics = wanted.choose(origin, available)
    except NothingLoggedError as problem:
        causes = _causes([layout.table for layout in layouts])
        raise NothingLoggedError(f"{problem}{causes}", code=problem.code) from None
    others = [name for name in available if is_loss(name) and name not in metrics]
    if others and not wanted.metric:
        text = f"Took {metrics[0]!r}, the fit's metric; {origin} also has {listed(others, 12)}."
        return metrics, [Note(text, "metric_chosen")]
    return metrics, []
