"""Reads ladders, hero plans, live logs and events from whatever the training stack wrote.

A source is a path, a DataFrame, a W&B run, an MLflow store or a ladder.toml. It is opened as
tables (`sources`), split into launches (`layout`), joined into runs (`launches`,
`assembly`) and cleaned (`restarts`, `cleaning`). Three rules hold throughout: libraries parse;
nothing is dropped, merged or overruled on a guess; and every value of the metric is kept or is
counted under a cause (`account`). Nothing is ever written to a source.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, listed
from bayes_forecast.readers.assembly import Assembly, assemble, assemble_entries, assemble_launches
from bayes_forecast.readers.cells import Cells, label_of
from bayes_forecast.readers.heroes import build_live, plan_in_ladder_file, plan_in_table
from bayes_forecast.readers.ladder_file import open_ladder_file
from bayes_forecast.readers.ladders import build_ladder, build_scores
from bayes_forecast.readers.names import fold
from bayes_forecast.readers.selection import choose_rows
from bayes_forecast.readers.sources import Source, describe, open_tables, read_failures
from bayes_forecast.readers.table import Table
from bayes_forecast.readers.wanted import Columns, Wanted, Where
from bayes_forecast.runs.runset import EVENT_KINDS, Ladder, LiveLog, RunSet

type Sources = Source | Sequence[Source]

__all__ = [
    "Columns",
    "Source",
    "Sources",
    "Where",
    "read_events",
    "read_ladder",
    "read_ladders",
    "read_live",
    "read_lives",
    "read_plan",
    "read_runs",
    "read_scores",
    "read_sweep",
    "read_table",
    "read_text_table",
]

# One metric of a pattern may have these faults without stopping the others.
_FAULTS_OF_ONE_METRIC = ("no_usable_loss", "negative_loss", "not_a_perplexity")


def read_ladder(
    source: Source,
    *,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
) -> Ladder:
    """Read and clean small runs for fitting.

    Parameters
    ----------
    source : str, path or DataFrame
        A table, a training log or its folder, a W&B run, an MLflow store, or a ladder.toml.
    metric : str, optional
        The loss to read, where the source has several.
    perplexity : bool
        Whether the metric is a perplexity, though its name does not say so. Its log is taken.
    columns : dict, optional
        Your names for columns that are not recognised, such as ``{"params": "size"}``.
    where : dict, optional
        The rows to read, by a column's value or list of values, such as ``{"dataset": "web"}``.

    Returns
    -------
    Ladder
        The runs' `plans` and `checkpoints`. Its `account` counts the values kept and left out,
        and its `notes` say what was dropped, converted or assumed.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"size": ["61M", "162M"], "D": ["1.2B", "3.2B"], "loss": [3.52, 3.15]})
    >>> bf.read_ladder(table, columns={"params": "size"}).plans["params"].to_dict()
    {'162M-3.2B': 162000000.0, '61M-1.2B': 61000000.0}
    """
    ((ladder, lack),) = _ladders(source, Wanted(metric).told(columns, where), perplexity).values()
    if lack:
        raise lack
    return ladder


def read_sweep(
    source: Source,
    *,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
) -> Ladder:
    """As `read_ladder`, but the runs may all be of one size and length."""
    ((ladder, lack),) = _ladders(source, Wanted(metric).told(columns, where), perplexity).values()
    if lack and lack.code != "one_rung":
        raise lack
    return ladder


def read_ladders(
    source: Source,
    *,
    metric: str,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
) -> dict[str, Ladder]:
    """Read one ladder for each metric that matches a glob such as 'loss_*'."""
    found = _ladders(source, Wanted(metric, many=True).told(columns, where), perplexity)
    for _, lack in found.values():
        if lack:
            raise lack
    return {name: ladder for name, (ladder, _) in found.items()}


def read_runs(
    source: Source,
    *,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
) -> dict[str, Ladder]:
    """Read and clean runs, by metric, even if they cannot be fitted yet.

    Then the last note says why: its code is "not_a_ladder", and it is `about` the code that
    `read_ladder` would raise.
    """
    wanted = Wanted(metric, many=metric is not None).told(columns, where)
    runs = {}
    for name, (ladder, lack) in _ladders(source, wanted, perplexity).items():
        notes = [Note(f"Not yet a ladder. {lack}", "not_a_ladder", lack.code)] if lack else []
        runs[name] = replace(ladder, notes=(*ladder.notes, *notes))
    return runs


def read_plan(source: Source, *, columns: Columns = None, where: Where = None) -> RunSet:
    """Read the plan of one or several heroes. Rows keep their order, and losses are never read."""
    file = open_ladder_file(source)
    if not file:
        return plan_in_table(source, Wanted(purpose="plan").told(columns, where))
    plan = plan_in_ladder_file(file)
    if not plan:
        message = f"{file.origin} plans no hero. Add a [hero] with its params and total_tokens."
        raise InputError(message, code="bad_ladder_file")
    return plan


def read_live(
    source: Sources,
    *,
    metric: str | None = None,
    expected: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    until: float | None = None,
) -> LiveLog:
    """Read a running hero's log, or a list of its launches.

    Without a `metric`, `expected` picks among several. Rows timed after `until`, in seconds since
    1970, are left out as if they had not been written yet.
    """
    wanted = Wanted(metric, expected=expected, purpose="live", until=until)
    assembly = _live(source, wanted.told(columns, where), perplexity)
    return build_live(assembly, assembly.metrics[0])


def read_lives(
    source: Sources,
    *,
    metric: str,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    until: float | None = None,
) -> dict[str, LiveLog]:
    """Read a running hero's log for each metric that matches a glob."""
    wanted = Wanted(metric, many=True, purpose="live", until=until)
    return _for_each_metric(_live(source, wanted.told(columns, where), perplexity), build_live)


def read_scores(
    source: Source,
    patterns: Sequence[str],
    *,
    live: bool = False,
    columns: Columns = None,
    where: Where = None,
) -> tuple[pd.DataFrame, list[Note]]:
    """Read the metrics that match any name or glob, and notes on reading them.

    Restarts are resolved and steps become tokens as for a loss, but any finite value stands. The
    table has `metric`, `run`, `tokens`, `step` and `value`, and is empty where nothing matches.
    """
    first, *others = patterns
    wanted = Wanted(first, many=True, also=tuple(others), purpose="live" if live else "ladder")
    wanted = replace(wanted, are_scores=True).told(columns, where)
    try:
        assembly = _live(source, wanted, False) if live else _rungs(source, wanted, False)[0]
    except InputError as problem:
        if problem.code != "no_metric":
            raise
        assembly = Assembly(describe(source), notes=[Note(str(problem), problem.code)])
    return build_scores(assembly, live=live)


def read_events(source: Source) -> pd.DataFrame:
    """Read a table of `step`, `event` and `kind`, in its own order."""
    wanted = Wanted(purpose="table")
    table = _one_table(source, wanted)
    roles = wanted.find_roles(table.origin, table.names)
    for role in ("step", "event", "kind"):
        if role not in roles:
            raise InputError(
                f"{table.origin} has no `{role}` column. Events need step, event and kind; it "
                f"has: {listed(table.names, 12) or 'none'}.",
                code="missing_column",
            )
    cells = Cells(table, [roles["step"]])
    events = pd.DataFrame({"step": cells.numbers(roles["step"], is_count=True)}, table.frame.index)
    for role in ("event", "kind"):
        events[role] = cells.labels(roles[role]).astype(object)
    events = events.dropna(how="all").fillna({"event": "", "kind": ""})
    for row, step, _, kind in events.itertuples():
        if not (step >= 0 and step.is_integer()):
            cause = "give the event's step as a whole number without separators."
            raise table.refusal(row, roles["step"], cause, "bad_value")
        if fold(kind) not in EVENT_KINDS:
            cause = f"that is not a kind. Use one of {', '.join(EVENT_KINDS)}."
            raise table.refusal(row, roles["kind"], cause, "bad_value")
    events["kind"] = events["kind"].map(fold)
    return events.astype({"event": str, "kind": str}).reset_index(drop=True)


def read_table(source: Source, known: Sequence[str] = (), *, where: Where = None) -> pd.DataFrame:
    """Read any table, indexed by row number. `known` names help to find its header.

    A column of numbers comes as floats, whatever its decimal mark, separators and percent signs.
    Any other comes as text.
    """
    table = _one_table(source, Wanted(also=tuple(known), purpose="table").told(None, where))
    cells = Cells(table, [])
    columns = {}
    for name in table.frame:
        labels = cells.labels(name)
        values = pd.Series([*cells.values(labels), np.nan]).replace("", np.nan)
        columns[name] = values.array[labels.codes]
    return pd.DataFrame(columns, index=table.frame.index).dropna(how="all")


def read_text_table(source: Source, known: Sequence[str]) -> pd.DataFrame:
    """As `read_table`, but all as text: numbers spelt plainly, and "" for a blank."""
    table = read_table(source, known)
    return table.map(label_of).where(table.notna(), "").astype(str)


def _one_table(source: Source, wanted: Wanted) -> Table:
    origin = describe(source)
    with read_failures(origin):
        tables = open_tables(source, wanted)
    if len(tables) != 1:
        raise InputError(f"{origin} is not one table. Name a single file.", code="unknown_format")
    choose_rows(origin, tables, wanted)
    return tables[0]


def _rungs(source: Source, wanted: Wanted, perplexity: bool) -> tuple[Assembly, RunSet | None]:
    """The ladder's runs, and the hero's plan if a ladder.toml gives one."""
    file = open_ladder_file(source)
    if not file:
        assembly = assemble(source, wanted)
        return replace(assembly, perplexity=perplexity), None
    hero = plan_in_ladder_file(file)
    assembly = assemble_entries(file, [run.over(file.defaults) for run in file.runs], wanted)
    return replace(assembly, perplexity=perplexity or file.perplexity), hero


def _ladders(
    source: Source, wanted: Wanted, perplexity: bool
) -> dict[str, tuple[Ladder, InputError | None]]:
    assembly, hero = _rungs(source, wanted, perplexity)
    built = _for_each_metric(assembly, build_ladder)
    return {name: (replace(ladder, hero=hero), lack) for name, (ladder, lack) in built.items()}


def _for_each_metric[Built](
    assembly: Assembly, build: Callable[[Assembly, str], Built]
) -> dict[str, Built]:
    """Metrics that are no losses at all are left out, and named in the notes of the others."""
    built = {}
    faults = {}
    for metric in assembly.metrics:
        try:
            built[metric] = build(assembly, metric)
        except InputError as problem:
            if problem.code not in _FAULTS_OF_ONE_METRIC:
                raise
            faults[metric] = problem
    if not built:
        raise next(iter(faults.values()))
    if not faults:
        return built
    for metric, fault in faults.items():
        assembly.notes.append(Note(f"Left out {metric!r}. {fault}", "unusable_metric", metric))
    return {metric: build(assembly, metric) for metric in built}


def _live(source: Sources, wanted: Wanted, perplexity: bool) -> Assembly:
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise InputError("The list of logs is empty. Give at least one.", code="no_rows")
    file = next(filter(None, map(open_ladder_file, sources)), None)
    if not file:
        is_one = len(sources) == 1
        assembly = assemble(sources[0], wanted) if is_one else assemble_launches(sources, wanted)
        return replace(assembly, perplexity=perplexity)
    if len(sources) > 1 or not file.hero or not file.hero.source:
        raise InputError(
            f"{file.origin} must name the live logs itself. List them all as the `source` of its "
            "[hero] section.",
            code="bad_ladder_file",
        )
    assembly = assemble_entries(file, [file.hero], wanted)
    return replace(assembly, perplexity=perplexity or file.perplexity)
