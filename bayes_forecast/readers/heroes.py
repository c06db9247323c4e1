"""A hero's plan and its live log."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.readers.cells import LOGGED_NAN
from bayes_forecast.readers.cleaning import Run, Tally, clean, convert_perplexity, unit_notes
from bayes_forecast.readers.gathering import Gathered
from bayes_forecast.readers.loading import load
from bayes_forecast.readers.names import Wanted
from bayes_forecast.readers.plans import check_plan, in_tokens, past_the_end, plan_columns, tokens_at
from bayes_forecast.readers.sources import Source
from bayes_forecast.readers.table import Plan
from bayes_forecast.runs.live import LiveLog
from bayes_forecast.runs.runset import RunSet, complete_columns

if TYPE_CHECKING:
    from bayes_forecast.readers.ladder_file import HeroEntry


def plan_in_table(source: Source, folder: Path | None = None) -> RunSet:
    log = load(source, Wanted(losses=False), folder)
    plans, pieces = {}, []
    for segment in log.segments:
        name = segment.name or "hero"
        plan = plans[name] = _checked(f"{log.origin}, run {name!r}", segment.plan)
        rows = pd.DataFrame(segment.axes, index=segment.rows).reindex(columns=["step", "tokens", "lr"])
        for column in ("tokens", "step"):
            if len(zeros := rows.index[(rows[column] == 0) & ~(rows["tokens"] > 0)]):
                raise InputError(
                    f"{segment.place(zeros[0])}, column {column!r}: there is no loss to forecast at 0. "
                    "Give a positive number, or remove the row."
                )
        planned = plan.get("total_tokens", np.inf)
        tokens = rows["tokens"].to_numpy()
        tokens = np.where(np.isnan(tokens), tokens_at(rows["step"].to_numpy(), plan), tokens)
        if (past := tokens > planned * (1 + 1e-9)).any():
            raise past_the_end(segment.place(rows.index[past][0]), name, tokens[past][0], planned)
        pieces.append(rows.assign(run=name, tokens=np.minimum(tokens, planned)))
    return RunSet(*complete_columns(_plan_table(plans), pd.concat(pieces).sort_index(kind="stable")))


def plan_in_entry(path: Path, hero: HeroEntry) -> RunSet | None:
    """The plan that `[hero]` gives, if it gives one."""
    if hero.plan_file and hero.plan():
        raise InputError(f"{path}: [hero] has both a plan_file and plan values. Keep one or the other.")
    if hero.plan_file:
        return plan_in_table(hero.plan_file, path.parent)
    plan = _checked(f"{path}, [hero]", hero.plan())
    if not plan_columns(plan):
        return None
    return RunSet(*complete_columns(_plan_table({hero.name: plan}), pd.DataFrame({"run": [hero.name]})))


def build_live(gathered: Gathered, metric: str) -> LiveLog:
    tally, plans, pieces = Tally(), {}, []
    for run in gathered.runs:
        points = _live_points(gathered, run, metric, tally)
        logged = ~np.isnan(points["loss"])
        loss = np.where((points["loss"] == LOGGED_NAN) | (points["loss"] == 0), np.nan, points["loss"])
        columns = {"step": points["step"], "tokens": points["tokens"], "loss": loss, "logged": logged}
        pieces.append(pd.DataFrame({"run": run.name, **columns}, index=points["row"]))
        if run.trust_steps or any(segment.plan for segment in run.segments):
            plans[run.name] = in_tokens(run.plan)
            check_plan(f"{gathered.origin}, {run.label}", plans[run.name])
    rows = pd.concat(pieces)
    is_one_table = all(len(run.segments) == 1 and run.segments[0].blanks == "checkpoints" for run in gathered.runs)
    if is_one_table:
        in_file_order = rows.sort_index(kind="stable")
        # A forecast has one row for each of the table's, so their order stands unless it is all history.
        if not rows["logged"].all() or all(piece.index.is_monotonic_increasing for piece in pieces):
            rows = in_file_order
    losses = rows["loss"].to_numpy()
    notes = [*gathered.notes, *tally.sentences()]
    notes += unit_notes(metric, losses[np.isfinite(losses)], converted=gathered.perplexity)
    table = complete_columns(_plan_table(plans), rows[:0])[0] if plans else None
    return LiveLog(rows.reset_index(drop=True), metric, tuple(dict.fromkeys(notes)), table)


def _live_points(gathered: Gathered, run: Run, metric: str, tally: Tally) -> np.ndarray:
    points = clean(run, metric, tally, live=True)
    if not run.plan and len(points) and np.isnan(points["step"]).all() and np.isnan(points["tokens"]).all():
        raise InputError(f"{gathered.origin} has no `step` or `tokens` column to say when {metric!r} was logged.")
    # Trainers log 0 for a window in which no loss was finite.
    tally.count("Read {} with a loss of 0 as NaN", run, points[points["loss"] == 0])
    if gathered.perplexity:
        convert_perplexity(run, metric, points)
    return points


def _checked(place: str, given: Plan) -> Plan:
    plan = in_tokens(given)
    for length in ("total", "warmup"):
        if f"{length}_steps" in plan and f"{length}_tokens" not in plan:
            raise InputError(f"{place} has {length}_steps but no batch_tokens. Add it, or give {length}_tokens.")
    check_plan(place, plan)
    return plan


def _plan_table(plans: dict[str, Plan]) -> pd.DataFrame:
    return pd.DataFrame([plan_columns(plan) for plan in plans.values()], index=list(plans))
