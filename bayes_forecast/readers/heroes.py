"""What is read of a hero: its plan, and its live log."""

from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.readers.assembly import Assembly
from bayes_forecast.readers.ladder_file import LadderFile
from bayes_forecast.readers.ladders import (
    clean_losses,
    plan_at_logged_rate,
    unit_notes,
    unread_columns,
)
from bayes_forecast.readers.launches import Launch
from bayes_forecast.readers.loading import load
from bayes_forecast.readers.plans import (
    check_plan,
    in_tokens,
    past_the_end,
    plan_columns,
    plan_table,
    tokens_at,
    tokens_between,
)
from bayes_forecast.readers.points import Points, Run
from bayes_forecast.readers.sources import Source
from bayes_forecast.readers.table import LOGGED_NAN
from bayes_forecast.readers.wanted import Wanted
from bayes_forecast.runs.columns import Plan
from bayes_forecast.runs.runset import LiveLog, RunSet, complete_columns

_UNREADABLE = ("unread_lines", "damaged_events", "damaged_rest", "text_rows", "other_table")


def plan_in_table(source: Source, wanted: Wanted, folder: Path | None = None) -> RunSet:
    log = load(source, wanted, folder)
    plans = {}
    extras = {}
    pieces = []
    for launch in log.launches:
        name = launch.name or "hero"
        plans[name] = _hero_plan(f"{log.origin}, run {name!r}", launch.plan)
        extras[name] = launch.extras
        pieces.append(_planned_checkpoints(name, launch, plans[name]))
    rows = pd.concat(pieces).sort_index(kind="stable")
    notes = [*log.notes, *Assembly(log.origin, logs=[log]).account("").notes()]
    return RunSet(*complete_columns(plan_table(plans, extras), rows), reading_notes=tuple(notes))


def plan_in_ladder_file(file: LadderFile) -> RunSet | None:
    """The plan that `[hero]` gives, if it gives one."""
    hero = file.hero
    if not hero:
        return None
    if hero.plan_file and hero.plan():
        message = f"{file.origin}: [hero] has both a plan_file and plan values. Keep one of them."
        raise InputError(message, code="bad_ladder_file")
    if hero.plan_file:
        return plan_in_table(hero.plan_file, Wanted(purpose="plan"), file.folder)
    plan = _hero_plan(f"{file.origin}, [hero]", hero.plan())
    if not plan_columns(plan):
        return None
    plans = plan_table({hero.name: plan}, {hero.name: hero.own_columns()})
    return RunSet(*complete_columns(plans, pd.DataFrame({"run": [hero.name]})))


def build_live(assembly: Assembly, metric: str) -> LiveLog:
    account = assembly.account(metric)
    plans = {}
    reach = {}
    pieces = []
    unread_lines = 0
    for run in assembly.runs:
        points = Points(run, metric, account, repeats=run.repeats)
        found = clean_losses(assembly, points, live=True)
        is_placed = ~np.isnan(np.fmax(found["step"], found["tokens"]))
        if not run.plan and len(found) and not is_placed.any():
            raise InputError(
                f"{assembly.origin} has no `step` or `tokens` column to say when {metric!r} was "
                f"logged.{unread_columns(assembly, 'step')}",
                code="no_steps",
            )
        logged = found[~np.isnan(found["loss"])]
        pieces.append(_live_rows(points, found))
        reach[run.name] = _reach(run, logged)
        unread_lines = max(unread_lines, _latest_unread_lines(assembly, points, logged))
        if run.batch_is_given or any(launch.plan for launch in run.launches):
            plans[run.name] = plan_at_logged_rate(points, logged)
            check_plan(f"{assembly.origin}, {run.label}", plans[run.name])
    rows = _in_order_of_the_table(assembly, pieces).reset_index(drop=True)
    notes = [*assembly.notes, *account.notes(), *unit_notes(metric, rows["loss"].to_numpy())]
    return LiveLog(
        rows,
        metric,
        tuple(dict.fromkeys(notes)),
        plans=complete_columns(plan_table(plans), rows[:0])[0] if plans else None,
        reach=pd.DataFrame(list(reach.values()), pd.Index(list(reach), name="run")),
        unread_lines=unread_lines,
    )


def _hero_plan(place: str, given: Plan) -> Plan:
    plan = in_tokens(given)
    for length in ("total", "warmup"):
        if f"{length}_steps" in plan and f"{length}_tokens" not in plan:
            raise InputError(
                f"{place} has {length}_steps but no batch_tokens. Add it, or give {length}_tokens.",
                code="missing_column",
            )
    check_plan(place, plan)
    return plan


def _planned_checkpoints(name: str, launch: Launch, plan: Plan) -> pd.DataFrame:
    rows = pd.DataFrame(launch.axes, index=launch.rows).reindex(columns=["step", "tokens", "lr"])
    for column in ("tokens", "step"):
        zeros = rows.index[(rows[column] == 0) & ~(rows["tokens"] > 0)]
        if len(zeros):
            cause = "there is no loss to forecast at 0. Give a positive number, or remove the row."
            raise launch.table.refusal(zeros[0], column, cause, "bad_value")
    planned = plan.get("total_tokens", np.inf)
    tokens = rows["tokens"].to_numpy()
    tokens = np.where(np.isnan(tokens), tokens_at(rows["step"].to_numpy(), plan), tokens)
    is_past = tokens > planned * (1 + 1e-9)
    if is_past.any():
        place = launch.table.place(rows.index[is_past][0])
        raise past_the_end(place, name, tokens[is_past][0], planned)
    return rows.assign(run=name, tokens=np.minimum(tokens, planned))


def _live_rows(points: Points, found: np.ndarray) -> pd.DataFrame:
    loss = found["loss"]
    points.count("zero_as_nan", found[loss == 0])  # trainers log 0 where no loss was finite
    columns = {
        "run": points.run.name,
        "step": found["step"],
        "tokens": found["tokens"],
        "loss": np.where((loss == LOGGED_NAN) | (loss == 0), np.nan, loss),
        "logged": ~np.isnan(loss),
        "time": found["time"],
    }
    return pd.DataFrame(columns, index=found["row"])


def _in_order_of_the_table(assembly: Assembly, pieces: list[pd.DataFrame]) -> pd.DataFrame:
    """A forecast has a row for each of a table's, so their order stands unless all is history."""
    rows = pd.concat(pieces)
    launches = list(chain.from_iterable(run.launches for run in assembly.runs))
    is_one_table = len({launch.table for launch in launches}) == 1
    if not is_one_table or len(launches) > len(pieces) or launches[0].blanks != "checkpoints":
        return rows
    are_in_order = all(piece.index.is_monotonic_increasing for piece in pieces)
    return rows.sort_index(kind="stable") if are_in_order or not rows["logged"].all() else rows


def _reach(run: Run, logged: np.ndarray) -> dict[str, float]:
    """How far any series has got: the last of the trainer's rows, or the metric's last point."""
    sizes = run.series_sizes()
    densest = max(sizes, key=sizes.__getitem__, default="")
    trainers = [launch for launch in run.launches if densest in launch.densest] or run.launches
    last = trainers[-1].reach if trainers else {}
    reach = {}
    for axis in ("step", "tokens"):
        reach[axis] = float(np.fmax.reduce([last.get(axis, np.nan), *logged[axis][-1:]]))
    times = [launch.reach.get("time", np.nan) for launch in run.launches]
    reach["time"] = float(np.fmax.reduce([np.nan, *times]))
    known = logged[~np.isnan(logged["step"] + logged["tokens"])]
    if len(known) and reach["step"] > known["step"][-1]:
        lags_behind = reach["tokens"] <= known["tokens"][-1]
        if lags_behind or run.batch_is_given:
            step = np.array([reach["step"]])
            reach["tokens"] = float(
                tokens_between(step, known["step"], known["tokens"], run.plan)[0]
            )
    return reach


def _latest_unread_lines(assembly: Assembly, points: Points, logged: np.ndarray) -> int:
    """The whole lines that could not be read: past the metric's last point, or past every row."""
    launches = points.run.launches
    newest = int(logged["launch"].max(initial=0))
    last_point: dict[str, int] = {}
    last_row: dict[str, int] = {}
    unread: set[tuple[str, int]] = set()
    for index, launch in enumerate(launches[newest:], newest):
        origin = launch.table.origin
        has_metric = ~np.isnan(launch.metrics.get(points.metric, np.full(len(launch.rows), np.nan)))
        is_placed = np.zeros(len(launch.rows), bool)
        for axis in {"step", "tokens", "samples"} & set(launch.axes):
            is_placed |= ~np.isnan(launch.axes[axis])
        last_row[origin] = int(launch.rows.max(initial=0))
        if index == newest:
            last_point[origin] = int(launch.rows[has_metric & is_placed].max(initial=0))
        if is_placed.any():
            rows = launch.rows[has_metric & ~is_placed]
            unread.update((origin, row) for row in rows[rows > last_point.get(origin, 0)])
    tables = list(chain.from_iterable(log.tables for log in assembly.logs))
    first = tables.index(launches[newest].table) if launches else 0
    for table in tables[first:]:
        if table.origin not in last_row and table.run != tables[first].run:
            continue
        for found in table.left_out:
            if found.cause in _UNREADABLE and found.metric in (None, points.metric, *table.names):
                latest = last_point if found.metric == points.metric else last_row
                since = latest.get(table.origin, 0)
                unread.update((table.origin, row) for row in found.rows if row > since)
    return len(unread)
