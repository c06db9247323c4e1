"""From a source to its runs as logged: open it, find its layout, and read the chosen metrics."""

from dataclasses import replace
from pathlib import Path

from bayes_forecast.errors import InputError
from bayes_forecast.readers.limits import check_run_count
from bayes_forecast.readers.log import Log, Segment, by_run, is_selected
from bayes_forecast.readers.long_layout import LongLayout
from bayes_forecast.readers.names import NothingLoggedError, Wanted, is_loss, listing
from bayes_forecast.readers.sources import Source, describe, open_tables, read_failures, split_selection
from bayes_forecast.readers.table import Table
from bayes_forecast.readers.wide_layout import WideLayout, is_headed_by_runs, is_panel


def load(source: Source, wanted: Wanted, folder: Path | None = None) -> Log:
    """Read a source; a relative path starts at `folder`."""
    source, selection = split_selection(source, folder)
    origin = describe(source, folder)
    if selection:
        wanted = replace(wanted, runs=(selection,))
    with read_failures(origin):
        tables = open_tables(source, wanted, folder)
        layouts = [_layout(table, wanted) for table in tables]
        metrics, notes = _choose_metrics(origin, layouts, wanted)
        segments = [segment for layout in layouts for segment in layout.segments(metrics)]
    notes += [note for table in tables for note in table.notes]
    if not segments:
        raise NothingLoggedError(" ".join([f"{origin} has no rows of data to read.", *notes]))
    check_run_count(origin, len(by_run(segments)))
    return Log(origin, metrics, select(origin, segments, selection) if selection else segments, notes)


def select(origin: str, segments: list[Segment], pattern: str) -> list[Segment]:
    """The segments whose run has this name or ID, or else matches it as a glob."""
    exact = [segment for segment in segments if segment.name == pattern]
    found = exact or [segment for segment in segments if is_selected(pattern, segment.name, segment.run_id)]
    if not found:
        names = listing(name for name in by_run(segments) if name)
        raise InputError(f"{origin} has no run {pattern!r}. Its runs are: {names or 'one without a name'}.")
    return found


def _layout(table: Table, wanted: Wanted) -> LongLayout | WideLayout:
    roles = wanted.find_roles(table.origin, table.header)
    if wanted.losses and not table.is_log:
        panel = is_panel(table, wanted)
        if panel or is_headed_by_runs(table, wanted, roles):
            return WideLayout(table, roles, panel=panel)
    return LongLayout(table, wanted, roles)


def _choose_metrics(origin: str, layouts: list[LongLayout | WideLayout], wanted: Wanted) -> tuple[list[str], list[str]]:
    if not wanted.losses:
        return [], []
    if layouts and all(layout.available is None for layout in layouts):
        name = wanted.metric or wanted.expected or "loss"
        return [name], [f"{origin} does not name its metric; it is taken to be {name!r}."]
    available = list(dict.fromkeys(name for layout in layouts for name in layout.available or ()))
    try:
        metrics = wanted.choose(origin, available)
    except NothingLoggedError as problem:
        causes = [note for layout in layouts for note in layout.table.notes]
        raise NothingLoggedError(" ".join([str(problem), *causes])) from None
    others = [name for name in available if is_loss(name) and name not in metrics]
    if others and not wanted.metric:
        return metrics, [f"Took {metrics[0]!r}, the fit's metric; {origin} also has {listing(others)}."]
    return metrics, []
