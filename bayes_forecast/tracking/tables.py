"""The updated forecast as tables: by checkpoint, at the end, after each evaluation, and ahead."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import Row, summarise
from bayes_forecast.tracking.alignment import LiveRun
from bayes_forecast.tracking.forks import cooled_columns
from bayes_forecast.tracking.update import PLACES_AHEAD, Updated

type Intervals = tuple[float, ...]


def frame(rows: list[Row], columns: Sequence[str]) -> pd.DataFrame:
    """A table with these columns, in which steps and counts are whole numbers."""
    table = pd.DataFrame(rows, columns=list(columns))
    counts = [name for name in columns if name.endswith(("step", "evaluations"))]
    return table.assign(**{name: _whole(table[name]) for name in counts})


def checkpoints(
    fit: Fit, updates: list[Updated], intervals: Intervals
) -> tuple[pd.DataFrame, xr.Dataset]:
    """The forecast at every checkpoint, and joint draws at those that are still to come."""
    parts, curves, losses = [], [], []
    tokens_by_run = [updated.run.live.checkpoints["tokens"].to_numpy() for updated in updates]
    cooled_by_run = cooled_columns(fit, updates, tokens_by_run)
    for updated, tokens, cooled in zip(updates, tokens_by_run, cooled_by_run, strict=True):
        live = updated.run.live
        # A step is rounded, and may count from 0, so a checkpoint one step on is the same one.
        is_reached = live.step_map.steps_at(tokens) <= live.step_map.steps_at(live.reached) + 1
        ahead = (tokens > live.reached) & ~is_reached
        curve, loss = updated.draws(tokens[ahead])
        curves.append(curve)
        losses.append(loss)

        columns = _past_intervals(updated, tokens, tokens[~ahead].max(initial=0), intervals)
        for name, values in summarise(loss, intervals).items():
            columns[name][ahead] = values
        columns |= cooled | {"ahead": ahead}
        part = places(live, tokens, live.checkpoints["step"], columns)
        parts.append(part.set_axis(live.checkpoints.index))

    table = pd.concat(parts)
    order = np.argsort(table.index[table["ahead"]], kind="stable")
    table = table.sort_index(kind="stable", ignore_index=True)
    if table["step"].isna().all():
        table = table.drop(columns="step")
    to_come = table[table.pop("ahead")].filter(["run", "tokens", "progress", "step"])
    return table, dataset(to_come, np.hstack(curves)[:, order], np.hstack(losses)[:, order])


def _past_intervals(
    updated: Updated, tokens: np.ndarray, until: float, intervals: Intervals
) -> dict[str, np.ndarray]:
    """The past can have 100,000 rows, so its quantiles are interpolated instead of its draws."""
    knots = updated.knots
    knots = knots[: np.searchsorted(knots, until) + 1]
    at_knots = summarise(updated.draws(knots)[1], intervals)
    return {
        name: np.interp(np.log(tokens), np.log(knots), values) for name, values in at_knots.items()
    }


def final(updates: list[Updated], intervals: Intervals, *, offsets: bool = True) -> pd.DataFrame:
    """The end of each run as it will be measured, or without declared changes of measurement."""
    rows = []
    for updated in updates:
        plan = updated.run.plan
        _, loss = updated.draws(np.array([plan.total]), offsets=offsets)
        rows.append({"run": plan.name, "tokens": plan.total} | summarise(loss[:, 0], intervals))
    return pd.DataFrame(rows)


def history(updates: list[Updated], intervals: Intervals) -> pd.DataFrame:
    """The forecast of each run's end after each of its readings."""
    parts = []
    for updated in updates:
        run = updated.run
        latest = run.live.evaluations.iloc[[run.readings.members[index][-1] for index in run.used]]
        columns = summarise(updated.history, intervals)
        parts.append(places(run.live, latest["tokens"].to_numpy(), latest["step"], columns))
    return pd.concat(parts, ignore_index=True)


def outlook(updates: list[Updated]) -> pd.DataFrame:
    """The forecast from now to the end, at even places and on both sides of each event."""
    parts = []
    for updated in updates:
        live = updated.run.live
        tokens = live.way_ahead(PLACES_AHEAD)
        events = np.array([term.tokens for term in updated.run.terms if term.tokens > tokens[0]])
        tokens = np.unique(np.r_[tokens, events, events * (1 - 1e-9)])
        parts.append(places(live, tokens, None, summarise(updated.draws(tokens)[1])))
    return pd.concat(parts, ignore_index=True)


def places(
    live: LiveRun,
    tokens: np.ndarray,
    steps: pd.Series | None = None,
    columns: Mapping[str, np.ndarray] | None = None,
) -> pd.DataFrame:
    """`run`, `tokens`, `progress` and `step`, followed by `columns`."""
    if steps is None:
        steps = pd.Series(live.step_map.steps_at(tokens))
    return pd.DataFrame(
        {
            "run": pd.array([live.plan.name] * len(tokens), dtype="str"),
            "tokens": tokens,
            "progress": tokens / live.plan.total,
            "step": _whole(steps).array,
            **(columns or {}),
        }
    )


def dataset(where: pd.DataFrame, curve: np.ndarray, loss: np.ndarray) -> xr.Dataset:
    dims = ("draw", "checkpoint")
    coords = {name: ("checkpoint", column.to_numpy()) for name, column in where.items()}
    return xr.Dataset({"curve": (dims, curve), "loss": (dims, loss)}, coords=coords)


def dated(table: pd.DataFrame, runs: list[LiveRun]) -> pd.DataFrame:
    """The table with a `date`, if any run has a calendar."""
    if not any(run.calendar for run in runs):
        return table
    dates = np.full(len(table), None)
    tokens = table["tokens"].to_numpy(float)
    for run in runs:
        own = (table["run"] == run.plan.name).to_numpy() & np.isfinite(tokens)
        if run.calendar and own.any():
            dates[own] = run.calendar.dates(tokens[own])
    return table.assign(date=dates)


def _whole(steps: pd.Series) -> pd.Series:
    return steps.astype(float).round().astype("Int64")
