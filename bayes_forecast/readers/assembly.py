"""Puts launches together into runs with plans, as their sources or a ladder.toml name them."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.readers.account import Account
from bayes_forecast.readers.cleaning import clean
from bayes_forecast.readers.ladder_file import Entry, LadderFile
from bayes_forecast.readers.launches import (
    Launch,
    are_one_run,
    begin_apart,
    by_run,
    in_order,
    oldest_first,
    steps_of,
)
from bayes_forecast.readers.loading import Log, is_of_run, load, select, without_silent
from bayes_forecast.readers.names import fold, natural_order
from bayes_forecast.readers.plans import is_dense
from bayes_forecast.readers.points import Points, Run
from bayes_forecast.readers.privacy import shown_column, without_folders
from bayes_forecast.readers.selection import has_value
from bayes_forecast.readers.sources import Source, describe, locate
from bayes_forecast.readers.wanted import NothingLoggedError, Wanted
from bayes_forecast.runs.columns import Plan

_GLOB = re.compile(r"[*?\[]")
_SAME_SIZE = 0.01  # a judgement: the share by which two printed counts of one model may differ
# A later value replaces an earlier one in either form.
_FORMS = (
    {"total_tokens", "total_steps"},
    {"warmup_tokens", "warmup_steps"},
    {"batch_tokens", "batch_ramp"},
)


@dataclass
class Assembly:
    """Runs that are ready to be cleaned, and the logs that they came from."""

    origin: str
    metrics: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    logs: list[Log] = field(default_factory=list)
    left_out: list[tuple[str, Launch]] = field(default_factory=list)  # with the cause
    perplexity: bool = False

    @property
    def unread(self) -> list[str]:
        """The columns that were not understood."""
        return list(dict.fromkeys(chain.from_iterable(log.unread for log in self.logs)))

    def account(self, metric: str) -> Account:
        """A new account, of the values that were left out before they came to a run."""
        account = Account()
        left_out = list(self.left_out)
        for log in self.logs:
            left_out += log.left_out
            for table in log.tables:
                for found in table.left_out:
                    if found.metric in (None, metric) and len(found.rows):
                        account.count(found.cause, len(found.rows), table.place(found.rows[0]))
        placed = {launch for _, launch in left_out}
        placed.update(chain.from_iterable(run.launches for run in self.runs))
        for log in self.logs:
            left_out += [("other_runs", launch) for launch in log.launches if launch not in placed]
        for cause, launch in left_out:
            if launch.has(metric):
                account.count(cause, launch.count(metric), launch.table.place(launch.rows[0]))
        return account


def assemble(source: Source, wanted: Wanted) -> Assembly:
    """The runs of one source. Launches that take over from one another are one run."""
    log = load(source, wanted)
    assembly = Assembly(log.origin, log.metrics, notes=log.notes, logs=[log])
    for name, launches in _runs_of(log, assembly.notes).items():
        assembly.runs.append(_join(name, launches, assembly))
    return assembly


def assemble_launches(sources: Sequence[Source], wanted: Wanted) -> Assembly:
    """The runs of several sources, which are launches of one unless they name different ones."""
    assembly = Assembly(listed(map(describe, sources)))
    found = [_load_or_skip(source, wanted, None, assembly) for source in sources]
    if not assembly.logs:
        raise NothingLoggedError(str(found[0]), code="no_metric")
    _agree_on_metrics(assembly, wanted)
    metric = assembly.metrics[0]
    by_source = [_runs_of(log, assembly.notes) for log in assembly.logs]
    parts: dict[str, list[list[Launch]]] = {}
    for runs in by_source:
        for name, launches in runs.items():
            parts.setdefault(name, []).append(launches)
    histories = [list(chain.from_iterable(parts[name])) for name in parts if name]
    have_one_run_each = all(len(runs) == 1 for runs in by_source)
    if len(parts) > 1 and have_one_run_each and not begin_apart(histories, metric):
        parts = {"": [next(iter(runs.values())) for runs in by_source]}
    for name, groups in parts.items():
        assembly.runs.append(_join(name, in_order([groups], metric), assembly))
    return assembly


def assemble_entries(file: LadderFile, entries: Sequence[Entry], wanted: Wanted) -> Assembly:
    """The runs that entries of a ladder.toml describe. Each source is read once."""
    assembly = Assembly(file.origin)
    if file.guesses and wanted.purpose == "ladder":
        text = (
            f"{file.origin} still has {counted(file.guesses, 'value')} marked as guessed. A run "
            "that stopped early needs the length that was planned. Check them, and remove the "
            "marks."
        )
        assembly.notes.append(Note(text, "unchecked_guesses"))
    claimed = tuple(chain.from_iterable(entry.select or [entry.name] for entry in entries))
    entries, wanted = _chosen_entries(file, entries, replace(wanted, runs=claimed))
    loaded: dict[tuple[str, Wanted], Log | NothingLoggedError] = {}
    for entry in entries:
        try:
            found = _logs_of(entry, file, wanted, loaded, assembly)
            logs = [log for log in found if isinstance(log, Log)]
            if len(entries) == 1 and isinstance(found[0], InputError) and not logs:
                raise found[0]
            launches = _pick(entry, logs, wanted, assembly.notes)
        except InputError as problem:
            message = f"{file.origin}, run {entry.name!r}: {problem}"
            raise InputError(without_folders(message), code=problem.code) from None
        _agree_on_metrics(assembly, wanted)
        assembly.runs.append(
            _join(entry.name, launches, assembly, entry.plan(), entry.own_columns())
        )
    if not loaded:
        message = f"{file.origin} lists no runs. Add a [[runs]] for each."
        raise InputError(message, code="bad_ladder_file")
    if not assembly.metrics:
        raise InputError(f"{file.origin}: {next(iter(loaded.values()))}", code="no_metric")
    return assembly


def stated_plan(launches: list[Launch], metric: str) -> Plan:
    """What the configurations say, of those launches alone whose points stand."""
    if any(launch.table.stated != launches[0].table.stated for launch in launches):
        launches = _standing(launches, metric)
    plan = _layered([launch.table.stated for launch in launches])
    batched = [launch for launch in launches if "batch_tokens" in launch.table.stated]
    batched = [launch for launch in batched if len(steps_of([launch]))]
    if len({launch.table.stated["batch_tokens"] for launch in batched}) > 1:
        plan["batch_ramp"] = [(0, batched[0].table.stated["batch_tokens"])]
        for earlier, later in pairwise(batched):
            before = steps_of([earlier])
            resumed_from = before[before <= steps_of([later])[0]].max(initial=0)
            plan["batch_ramp"].append((resumed_from + 1, later.table.stated["batch_tokens"]))
    return plan


def _standing(launches: list[Launch], metric: str) -> list[Launch]:
    """The launches that own a point, with those that led up to them or went on from them."""
    points = Points(Run("", launches), metric, is_loss=False, repeats="last")
    owners = np.unique(clean(points)["launch"])
    if not len(owners):
        return launches
    starts = [steps_of([launch]).min(initial=np.inf) for launch in launches]
    began = starts[owners[0]]
    standing = []
    for index, launch in enumerate(launches):
        led_up = index < owners[0] and starts[index] < began
        went_on = index > owners[-1] and not launch.has(metric) and began < starts[index] < np.inf
        if index in owners or led_up or went_on:
            standing.append(launch)
    return standing


def _runs_of(log: Log, notes: list[Note]) -> dict[str, list[Launch]]:
    metric = log.metrics[0]
    runs = without_silent(by_run(log.launches), log.metrics, notes)
    together = [launch for launch in log.launches if launch.name in runs]
    if len(runs) > 1 and are_one_run(together, metric):
        runs = {"": together}
    return {name: oldest_first(launches, metric) for name, launches in runs.items()}


def _chosen_entries(
    file: LadderFile, entries: Sequence[Entry], wanted: Wanted
) -> tuple[Sequence[Entry], Wanted]:
    """Choose by what the file says of its runs. Other conditions are left for the sources."""
    remaining = []
    for column, values in wanted.where:
        cells = [_cell_of(entry, column) for entry in entries]
        if all(cell is None for cell in cells):
            remaining.append((column, values))
            continue
        pairs = zip(entries, cells, strict=True)
        entries = [entry for entry, cell in pairs if cell is not None and has_value(cell, values)]
        if not entries:
            raise InputError(f"No run of {file.origin} has that {column!r}.", code="no_rows")
    return entries, replace(wanted, where=tuple(remaining))


def _cell_of(entry: Entry, column: str) -> object:
    cells = {"run": entry.name, "name": entry.name} | entry.plan() | entry.extra
    return next((cell for key, cell in cells.items() if fold(key) == fold(column)), None)


def _logs_of(
    entry: Entry,
    file: LadderFile,
    wanted: Wanted,
    loaded: dict[tuple[str, Wanted], Log | NothingLoggedError],
    assembly: Assembly,
) -> list[Log | NothingLoggedError]:
    if not entry.source:
        message = "it has no `source`. Give the path or link of its log."
        raise InputError(message, code="bad_ladder_file")
    shared = wanted.metric or file.metric or file.defaults.metric or file.columns.get("loss")
    own = entry.metric or entry.columns.get("loss")
    if wanted.metric and wanted.metric != file.metric:
        own = None
    columns = file.columns | dict(wanted.columns) | entry.named_columns()
    asked = replace(wanted, metric=own or shared, where=())
    asked = asked.told(columns, file.where | entry.where | dict(wanted.where))
    found = []
    for source in chain.from_iterable(_expand(text, file.folder) for text in entry.source):
        if (source, asked) not in loaded:
            log = _load_or_skip(source, asked, file.folder, assembly)
            if own and shared and isinstance(log, Log):
                _relabel(log, shown_column(shared))
            loaded[source, asked] = log
        found.append(loaded[source, asked])
    return found


def _expand(pattern: str, folder: Path) -> list[str]:
    """The paths that match a glob, with 9 before 10."""
    place = locate(pattern, folder)
    if not isinstance(place, Path) or not _GLOB.search(pattern) or os.path.lexists(place):
        return [pattern]
    if pattern.startswith("~"):
        pattern = str(place)
    matches = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (may be absolute)
    return sorted(matches, key=natural_order) or [pattern]


def _load_or_skip(
    source: Source, wanted: Wanted, folder: Path | None, assembly: Assembly
) -> Log | NothingLoggedError:
    try:
        log = load(source, wanted, folder)
    except NothingLoggedError as problem:
        assembly.notes.append(Note(f"Skipped a source: {problem}", "skipped_source"))
        return problem
    assembly.notes += log.notes
    assembly.logs.append(log)
    return log


def _relabel(log: Log, metric: str) -> None:
    """For a run that logged the ladder's metric under a name of its own."""
    if len(log.metrics) > 1:
        return
    (own,) = log.metrics

    def relabelled(launch: Launch) -> Launch:
        metrics = {metric: launch.metrics[own]} if own in launch.metrics else {}
        densest = {metric if name == own else name: rows for name, rows in launch.densest.items()}
        perplexities = frozenset([metric] if launch.perplexities else [])
        return replace(launch, metrics=metrics, densest=densest, perplexities=perplexities)

    log.metrics = [metric]
    log.launches = list(map(relabelled, log.launches))
    log.left_out = [(cause, relabelled(launch)) for cause, launch in log.left_out]
    for table in log.tables:
        kept = [rows for rows in table.left_out if rows.metric in (None, own)]
        table.left_out = [replace(rows, metric=None) for rows in kept]


def _agree_on_metrics(assembly: Assembly, wanted: Wanted) -> None:
    names = chain.from_iterable(log.metrics for log in assembly.logs)
    assembly.metrics = list(dict.fromkeys(names))
    if len(assembly.metrics) > 1 and not wanted.many:
        raise InputError(
            f"The sources ({assembly.origin}) have different metrics: "
            f"{listed(assembly.metrics, 12)}. Set `metric` at the top of a ladder.toml, and "
            "again in each run that logs it under another name.",
            code="several_metrics",
        )


def _pick(entry: Entry, logs: list[Log], wanted: Wanted, notes: list[Note]) -> list[Launch]:
    """The entry's launches, in the order of its sources and then of its `select`."""
    everything = list(chain.from_iterable(log.launches for log in logs))
    if logs and not wanted.where:  # each pattern has to match somewhere
        for pattern in entry.select or ():
            select(listed(log.origin for log in logs), everything, pattern)
    picked: dict[Launch, None] = {}
    for log in logs:
        groups = [_selected(log, pattern, notes) for pattern in entry.select or ()]
        for group in groups or [_only_run(entry.name, log, wanted, notes)]:
            picked |= dict.fromkeys(oldest_first(group, log.metrics[0]))
    return list(picked)


def _selected(log: Log, pattern: str, notes: list[Note]) -> list[Launch]:
    """A glob joins the runs that it matches; a name has to be one run's."""
    if not any(is_of_run(launch, pattern) for launch in log.launches):
        return []
    launches = select(log.origin, log.launches, pattern)
    return launches if _GLOB.search(pattern) else _as_one_run(log, launches, notes)


def _only_run(name: str, log: Log, wanted: Wanted, notes: list[Note]) -> list[Launch]:
    """The run of this name, or else the log's only one."""
    named = []
    for launch in log.launches:
        is_part = (
            launch.name.startswith((f"{name}/", f"{name} (")) and launch.name not in wanted.runs
        )
        if launch.name == name or is_part:
            named.append(launch)
    if not named and any(launch.name in wanted.runs for launch in log.launches):
        if wanted.where:  # which left its rows out
            return []
        message = f"{log.origin} has no run of that name. Correct it, or add `select`."
        raise InputError(message, code="unknown_run")
    return _as_one_run(log, named or log.launches, notes)


def _as_one_run(log: Log, launches: list[Launch], notes: list[Note]) -> list[Launch]:
    metric = log.metrics[0]
    runs = without_silent(by_run(launches), log.metrics, notes)
    launches = [launch for launch in launches if launch.name in runs]
    has_metric = any(launch.has(metric) for launch in launches)
    if len(runs) > 1 and has_metric and not are_one_run(launches, metric):
        raise InputError(
            f"{log.origin} holds several runs ({listed(runs, 12)}). Say which with `select`; "
            'a list or a pattern such as "d768-*" joins several.',
            code="several_runs",
        )
    return launches


def _layered(layers: list[Plan]) -> Plan:
    plan: Plan = {}
    for layer in layers:
        for keys in _FORMS:
            if keys & set(layer):
                plan = {key: value for key, value in plan.items() if key not in keys}
        plan |= layer
    return plan


def _of_the_last_model(launches: list[Launch], metric: str, assembly: Assembly) -> list[Launch]:
    """Without the launches that trained a model of another size than the last to log the metric."""
    sizes = {}
    for launch in launches:
        size = launch.table.stated.get("params") or launch.table.stated.get("total_params")
        if size:
            sizes[launch] = size
    logging = [size for launch, size in sizes.items() if launch.has(metric)]
    if not logging:
        return launches
    others = [launch for launch, size in sizes.items() if abs(size / logging[-1] - 1) > _SAME_SIZE]
    assembly.left_out += [("other_model", launch) for launch in others]
    return [launch for launch in launches if launch not in others]


def _join(
    name: str,
    launches: list[Launch],
    assembly: Assembly,
    given: Plan | None = None,
    extras: Plan | None = None,
) -> Run:
    """The user's values outrank the columns, and the columns a configuration."""
    metric = next(iter(assembly.metrics), "")
    launches = _of_the_last_model(launches, metric, assembly)
    told = _layered([*(launch.plan for launch in launches), given or {}])
    plan = _layered([stated_plan(launches, metric), told])
    if "total_params" not in told and is_dense(plan):
        total = plan.pop("total_params")
        if "params" not in plan:
            plan["params"] = total
            text = "Took a log's total parameters as all active, since it names no experts."
            assembly.notes.append(Note(text, "assumed_dense"))
    own: Plan = {}
    for launch in launches:
        own |= launch.extras
    run = Run(name, launches, plan, "batch_tokens" in (given or {}), own | (extras or {}))
    assembly.notes += _notes_of(run, told)
    return run


def _notes_of(run: Run, told: Plan) -> list[Note]:
    notes = []
    plan = run.plan
    launches = [launch for launch in run.launches if any(map(launch.has, launch.metrics))]
    if len(launches) > 1:
        parts = list(by_run(launches))
        if len(parts) == 1:
            parts = list(dict.fromkeys(launch.table.origin for launch in launches))
        text = f"Joined {len(launches):,} launches into {run.label}, in this order"
        notes.append(Note(f"{text}: {listed(parts)}.", "joined_launches"))
    taken = [key for key in plan if key not in (*told, "first_step", "sparse", "batch_ramp")]
    if taken:
        values = ", ".join(f"{key} = {plan[key]:,.15g}" for key in taken)
        notes.append(Note(f"Took {values} from the log of {run.label}.", "plan_from_log"))
    if "batch_ramp" in plan and "batch_tokens" not in told:
        text = f"The batch of {run.label} differs between launches, and tokens are counted so."
        notes.append(Note(text, "batch_ramp"))
    if plan.get("first_step") == 0 and "first_step" not in told:
        text = "Counted steps from 0, as the trainer that wrote the log does."
        notes.append(Note(text, "steps_from_zero"))
    return notes
