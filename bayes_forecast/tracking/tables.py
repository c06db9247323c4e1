"""The updated forecast as tables and labelled draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.intervals import summarise
from bayes_forecast.tracking.inputs import LiveRun
from bayes_forecast.tracking.update import Updated

Intervals = tuple[float, ...]
OUTLOOK_PLACES = 25


def frame(rows: list[dict[str, Any]], columns: Sequence[str]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=list(columns))
    return table.assign(**{name: _whole(table[name]) for name in columns if name.endswith("step")})


def checkpoints(
    runs: list[LiveRun], updates: list[Updated], intervals: Intervals, rng: np.random.Generator
) -> tuple[pd.DataFrame, xr.Dataset]:
    """The table, and draws at its checkpoints that are still to come."""
    parts, curves, losses = [], [], []
    for run, updated in zip(runs, updates, strict=True):
        tokens, knots = run.checkpoints["tokens"].to_numpy(), updated.run.knots
        reached = run.evaluations["tokens"].to_numpy().max(initial=0)
        # A step is rounded, and may count from 0, so a checkpoint one step on is the same one.
        ahead = (tokens > reached) & ~(run.clock.steps_at(tokens) <= run.clock.steps_at(reached) + 1)
        curve = updated.curve(tokens[ahead])
        curves.append(np.exp(curve))
        losses.append(_measured(curve, updated, rng))
        # The past can have a hundred thousand rows, so there the quantiles are interpolated instead of the draws.
        past = knots[: np.searchsorted(knots, tokens[~ahead].max(initial=0)) + 1]
        at_knots = summarise(_measured(updated.curve(past), updated, rng), intervals)
        columns = {name: np.interp(np.log(tokens), np.log(past), values) for name, values in at_knots.items()}
        for name, values in summarise(losses[-1], intervals).items():
            columns[name][ahead] = values
        parts.append(_places(run, tokens, run.checkpoints["step"]).assign(**columns, ahead=ahead))
        parts[-1].index = run.checkpoints.index
    table = pd.concat(parts)
    order = np.argsort(table.index[table["ahead"]], kind="stable")
    table = table.sort_index(kind="stable").reset_index(drop=True)
    table = table.drop(columns="step") if table["step"].isna().all() else table
    to_come = table[table.pop("ahead")].filter(["run", "tokens", "progress", "step"])
    draws = xr.Dataset(
        {
            name: (("draw", "checkpoint"), np.hstack(part)[:, order])
            for name, part in (("curve", curves), ("loss", losses))
        },
        coords={name: ("checkpoint", column.to_numpy()) for name, column in to_come.items()},
    )
    return table, draws


def finals(
    runs: list[LiveRun], updates: list[Updated], intervals: Intervals, rng: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The end of each run as it will be measured, the same without offsets, and how that moved with each reading."""
    measured, real, history = [], [], []
    for run, updated in zip(runs, updates, strict=True):
        end, noise = np.array([run.route.total]), updated.noise * rng.standard_normal(updated.noise.shape)
        place = {"run": run.route.name, "tokens": run.route.total}
        measured.append(place | summarise(np.exp(updated.curve(end) + noise)[:, 0], intervals))
        real.append(place | summarise(np.exp(updated.curve(end, offsets=False) + noise)[:, 0], intervals))
        latest = run.evaluations.iloc[[updated.run.screened.readings.members[i][-1] for i in updated.run.used]]
        places = _places(run, latest["tokens"].to_numpy(), latest["step"])
        history.append(places.assign(**summarise(np.exp(updated.history + noise), intervals)))
    return pd.DataFrame(measured), pd.DataFrame(real), pd.concat(history, ignore_index=True)


def outlook(runs: list[LiveRun], updates: list[Updated], rng: np.random.Generator) -> pd.DataFrame:
    """The forecast from now to the end, wherever the checkpoints are, and on both sides of each event."""
    parts = []
    for run, updated in zip(runs, updates, strict=True):
        tokens = run.way_ahead(OUTLOOK_PLACES)
        events = np.array([term.tokens for term in updated.run.terms if term.tokens > tokens[0]])
        tokens = np.unique(np.r_[tokens, events, events * (1 - 1e-9)])
        # One draw of noise for all places keeps the edges of a plotted band smooth.
        loss = np.exp(updated.curve(tokens) + updated.noise * rng.standard_normal(updated.noise.shape))
        parts.append(_places(run, tokens, pd.Series(run.clock.steps_at(tokens))).assign(**summarise(loss)))
    return pd.concat(parts, ignore_index=True)


def _measured(curve: np.ndarray, updated: Updated, rng: np.random.Generator) -> np.ndarray:
    return np.exp(curve + updated.noise * rng.standard_normal(curve.shape))


def _places(run: LiveRun, tokens: np.ndarray, steps: pd.Series) -> pd.DataFrame:
    columns = {"tokens": tokens, "progress": tokens / run.route.total, "step": _whole(steps).array}
    return pd.DataFrame({"run": np.full(len(tokens), run.route.name, dtype=object), **columns}).astype({"run": str})


def _whole(steps: pd.Series) -> pd.Series:
    return steps.astype(float).round().astype("Int64")
