"""Reads ladders, hero plans, live logs and events from whatever the training stack wrote.

A source is a path, a DataFrame, a W&B run, an MLflow store or a ladder.toml. It is opened as tables (`sources`),
split into runs (`layout`, `assembly`), cleaned in one shared step (`cleaning`), and validated (`validation`).
Every problem with it is an `InputError`, and nothing is ever written to it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, listed
from bayes_forecast.readers.assembly import (
    Assembly,
    assemble,
    assemble_entries,
    assemble_launches,
    open_ladder_file,
)
from bayes_forecast.readers.cells import ROW, ColumnReader
from bayes_forecast.readers.names import Wanted, fold, named_columns
from bayes_forecast.readers.sources import Source, describe, open_tables, read_failures
from bayes_forecast.readers.table import Table
from bayes_forecast.readers.validation import (
    build_ladder,
    build_live,
    build_scores,
    plan_in_entry,
    plan_in_table,
)
from bayes_forecast.runs.runset import EVENT_KINDS, Ladder, LiveLog, RunSet

type Sources = Source | Sequence[Source]
type Columns = Mapping[str, str] | None

__all__ = [
    "Source",
    "Sources",
    "read_events",
    "read_ladder",
    "read_ladders",
    "read_live",
    "read_lives",
    "read_plan",
    "read_runs",
    "read_scores",
    "read_text_table",
]


def read_ladder(
    source: Source, *, metric: str | None = None, perplexity: bool = False, columns: Columns = None
) -> Ladder:
    """Read and clean small runs for fitting.

    Parameters
    ----------
    source : str, path or DataFrame
        A table, a training log or its folder, a W&B run, an MLflow store, or a ladder.toml.
    metric : str, optional
        The loss to read, where the source has several.
    perplexity : bool
        Whether the metric is a perplexity, whose logarithm is then taken.
    columns : dict, optional
        Your names for columns that are not recognised, such as ``{"params": "size"}``.

    Returns
    -------
    Ladder
        The runs' `plans` and `checkpoints`. Its `notes` say what was dropped, converted or assumed.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"size": ["61M", "162M"], "tokens": ["1.2B", "3.2B"], "loss": [3.52, 3.15]})
    >>> bf.read_ladder(table, columns={"params": "size"}).plans["params"].to_dict()
    {'162M-3.2B': 162000000.0, '61M-1.2B': 61000000.0}
    """
    (found,) = _ladders(source, _wanted(Wanted(metric), columns), perplexity).values()
    return _fittable(*found)


def read_ladders(
    source: Source, *, metric: str, perplexity: bool = False, columns: Columns = None
) -> dict[str, Ladder]:
    """Read one ladder for each metric that matches a glob such as 'loss_*'."""
    found = _ladders(source, _wanted(Wanted(metric, many=True), columns), perplexity)
    return {name: _fittable(*pair) for name, pair in found.items()}


def read_runs(
    source: Source, *, metric: str | None = None, perplexity: bool = False, columns: Columns = None
) -> dict[str, Ladder]:
    """Read and clean runs, by metric, even if they cannot be fitted yet.

    Then the last note says why: its code is "not_a_ladder", and it is `about` the code that `read_ladder` would raise.
    """
    found = _ladders(source, _wanted(Wanted(metric, many=metric is not None), columns), perplexity)
    return {
        name: replace(
            ladder,
            notes=(*ladder.notes, Note(f"Not yet a ladder. {lack}", "not_a_ladder", lack.code)),
        )
        if lack
        else ladder
        for name, (ladder, lack) in found.items()
    }


def read_plan(source: Source) -> RunSet:
    """Read the plan of one or several heroes. Rows keep their order, and losses are never read."""
    opened = open_ladder_file(source)
    if not opened:
        return plan_in_table(source)
    path, file = opened
    plan = plan_in_entry(path, file.hero) if file.hero else None
    if not plan:
        message = f"{path} plans no hero. Add a [hero] section with its params and total_tokens."
        raise InputError(message, code="bad_ladder_file")
    return plan


def read_live(
    source: Sources,
    *,
    metric: str | None = None,
    expected: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
) -> LiveLog:
    """Read a running hero's log, or a list of its launches. Without a `metric`, `expected` picks among several."""
    assembly = _live(
        source, _wanted(Wanted(metric, expected=expected, purpose="live"), columns), perplexity
    )
    return build_live(assembly, assembly.metrics[0])


def read_lives(
    source: Sources, *, metric: str, perplexity: bool = False, columns: Columns = None
) -> dict[str, LiveLog]:
    """Read a running hero's log for each metric that matches a glob."""
    assembly = _live(
        source, _wanted(Wanted(metric, many=True, purpose="live"), columns), perplexity
    )
    return {name: build_live(assembly, name) for name in assembly.metrics}


def read_scores(
    source: Source, patterns: Sequence[str], *, live: bool = False, columns: Columns = None
) -> tuple[pd.DataFrame, list[Note]]:
    """Read the metrics that match any name or glob as `metric`, `run`, `tokens`, `step` and `value`, with notes.

    Restarts are resolved and steps become tokens as for a loss, but any finite value stands. Where nothing
    matches, the table is empty.
    """
    wanted = Wanted(
        patterns[0],
        many=True,
        scores=True,
        also=tuple(patterns[1:]),
        purpose="live" if live else "ladder",
    )
    wanted = replace(
        wanted, columns=tuple(pair for pair in named_columns(columns) if pair[0] != "loss")
    )
    try:
        assembly = _live(source, wanted, False) if live else _rungs(source, wanted, False)[0]
    except InputError as problem:
        if problem.code != "no_metric":
            raise
        assembly = Assembly(describe(source), notes=[Note(str(problem), problem.code)])
    return build_scores(assembly, live=live)


def read_events(source: Source) -> pd.DataFrame:
    """Read a table of `step`, `event` and `kind`, in its own order."""
    origin, wanted = describe(source), Wanted(purpose="events")
    with read_failures(origin):
        table = _one_table(source, wanted)
        roles = wanted.find_roles(origin, table.header)
        for role in ("step", "event", "kind"):
            if role not in roles:
                raise InputError(
                    f"{origin} has no `{role}` column. Events need step, event and kind; it has: "
                    f"{listed(table.header, 12) or 'none'}.",
                    code="missing_column",
                )
        step, event, kind = roles["step"], roles["event"], roles["kind"]
        reader = ColumnReader(table, numbers=[step], counts=[step], labels=[event, kind])
        arrays = reader.whole()
    steps = arrays[step].astype(float)
    names, kinds = (
        np.array(list(reader.texts[column]), object)[arrays[column]] for column in (event, kind)
    )
    for row, at, text in zip(arrays[ROW], steps, kinds, strict=True):
        if not (at >= 0 and at.is_integer()):
            raise reader.refusal(
                row,
                step,
                "give the event's step as a whole number without separators.",
                "bad_value",
            )
        if fold(text) not in EVENT_KINDS:
            cause = f"{text[:60]!r} is not a kind. Use one of {', '.join(EVENT_KINDS)}."
            raise reader.refusal(row, kind, cause, "bad_value")
    events = pd.DataFrame({"step": steps, "event": names, "kind": [fold(text) for text in kinds]})
    return events.astype({"event": str, "kind": str})


def read_text_table(source: Source, known: Sequence[str]) -> pd.DataFrame:
    """Read a small table as texts, "" for a blank, by row number. `known` names help to find its header.

    A column of numbers is spelt plainly, whatever its decimal mark, separators and percent signs.
    """
    with read_failures(describe(source)):
        table = _one_table(source, Wanted(also=tuple(known), purpose="events"))
        reader = ColumnReader(
            table, labels=[position for position, name in enumerate(table.header) if name]
        )
        arrays = reader.whole()
    cells = {}
    for position in reader.texts:
        values = reader.values(position)
        texts = [
            value if isinstance(value, str) else "" if np.isnan(value) else f"{value:.15g}"
            for value in values
        ]
        cells[table.header[position]] = np.array(texts, object)[arrays[position]]
    return pd.DataFrame(cells, index=arrays[ROW], dtype=str)


def _one_table(source: Source, wanted: Wanted) -> Table:
    tables = open_tables(source, wanted)
    if len(tables) != 1:
        raise InputError(
            f"{describe(source)} is not one table. Name a single file.", code="unknown_format"
        )
    return tables[0]


def _wanted(wanted: Wanted, columns: Columns) -> Wanted:
    named = dict(named_columns(columns))
    loss = named.pop("loss", None)
    return replace(wanted, metric=wanted.metric or loss, columns=tuple(named.items()))


def _rungs(source: Source, wanted: Wanted, perplexity: bool) -> tuple[Assembly, RunSet | None]:
    opened = open_ladder_file(source)
    if not opened:
        return replace(assemble(source, wanted), perplexity=perplexity), None
    path, file = opened
    hero = plan_in_entry(path, file.hero) if file.hero else None
    assembly = assemble_entries(path, file, [run.over(file.defaults) for run in file.runs], wanted)
    return replace(assembly, perplexity=perplexity or file.perplexity), hero


def _ladders(
    source: Source, wanted: Wanted, perplexity: bool
) -> dict[str, tuple[Ladder, InputError | None]]:
    assembly, hero = _rungs(source, wanted, perplexity)
    built = {metric: build_ladder(assembly, metric) for metric in assembly.metrics}
    return {metric: (replace(ladder, hero=hero), lack) for metric, (ladder, lack) in built.items()}


def _live(source: Sources, wanted: Wanted, perplexity: bool) -> Assembly:
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise InputError("The list of logs is empty. Give at least one.", code="no_rows")
    files = [opened for opened in map(open_ladder_file, sources) if opened]
    if not files:
        assembly = (
            assemble(sources[0], wanted)
            if len(sources) == 1
            else assemble_launches(sources, wanted)
        )
        return replace(assembly, perplexity=perplexity)
    path, file = files[0]
    if len(sources) > 1 or not file.hero or not file.hero.source:
        message = f"{path} must name the live logs itself. List them all as the `source` of its [hero] section."
        raise InputError(message, code="bad_ladder_file")
    return replace(
        assemble_entries(path, file, [file.hero], wanted), perplexity=perplexity or file.perplexity
    )


def _fittable(ladder: Ladder, lack: InputError | None) -> Ladder:
    if lack:
        raise lack
    return ladder
