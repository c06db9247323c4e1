"""Gather what the user gave into one record for each planned run, all counted in tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit, Issued
from bayes_forecast.readers import Source, read_live
from bayes_forecast.runs.hero import MOST_CHECKPOINTS, checked_setting
from bayes_forecast.runs.live import LiveLog
from bayes_forecast.runs.numbers import parse_number
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.tracking.placing import Clock, placed, require_same_plan, rows_by_run, stated_plan
from bayes_forecast.tracking.route import Route, routes_of

LiveSource = Source | LiveLog


@dataclass(frozen=True, eq=False)
class LiveRun:
    route: Route
    clock: Clock
    evaluations: pd.DataFrame  # `run`, `step`, `tokens` and `loss`, in order
    watched: pd.DataFrame | None
    checkpoints: pd.DataFrame  # `step` and `tokens` to forecast, indexed by their place in the table
    events: pd.DataFrame
    since: float

    def way_ahead(self, count: int) -> np.ndarray:
        """Evenly spaced tokens from the latest evaluation to the end."""
        reached = min(self.evaluations["tokens"].to_numpy().max(initial=0), self.route.total)
        return np.linspace(reached or self.route.total / count, self.route.total, count)


def open_log(
    fit: Fit, live: LiveSource, metric: str | None, same_metric: bool, perplexity: bool, watch: str | LiveLog | None
) -> tuple[LiveLog, LiveLog | None]:
    """The log of the fit's metric, and that of the watched one."""
    if not isinstance(live, LiveLog):
        log = read_live(live, metric=metric, expected=fit.metric, perplexity=perplexity)
        watch = read_live(live, metric=watch) if isinstance(watch, str) else watch
    elif perplexity or isinstance(watch, str) or metric not in (None, live.metric):
        raise InputError("This log has been read already. Give metric and perplexity, and read watch, with read_live.")
    else:
        log = live
    if log.metric != fit.metric and not same_metric:
        raise InputError(
            f"The live log has {log.metric!r}, and the fit is of {fit.metric!r}. If both are the same evaluation, "
            "confirm it with --same-metric; otherwise choose the right one with --metric."
        )
    if watch and watch.metric == log.metric:
        raise InputError(f"{log.metric!r} is tracked already. Give --watch another metric, such as the training loss.")
    return log, watch


def live_runs(
    fit: Fit,
    issued: Issued,
    log: LiveLog,
    watched: LiveLog | None,
    events: pd.DataFrame | None,
    since: float | str | None,
    batch_tokens: float | str | None,
    replan_from: float | str | None,
    changes: Mapping[str, Any],
) -> list[LiveRun]:
    changes = {name: value for name, value in changes.items() if value is not None}
    if changes and replan_from is None:
        raise InputError("A changed plan needs the step at which it takes over. Give --replan-from STEP.")
    if replan_from is not None and not changes:
        raise InputError("--replan-from needs the change: --total-tokens, --schedule, or a fraction of the schedule.")
    routes, runs = routes_of(issued.hero, sizing_of(fit.ladder)), []
    logged = rows_by_run(log, list(routes))
    also_logged = rows_by_run(watched, list(routes)) if watched else {}
    for name, route in routes.items():
        rows, stated = logged[name], stated_plan(log, logged[name])
        planned = issued.hero.checkpoints[issued.hero.checkpoints["run"] == name]
        batch = stated.get("batch_tokens", route.plan["batch_tokens"])
        clock = Clock.of(
            rows, planned, batch if batch_tokens is None else checked_setting("batch_tokens", batch_tokens)
        )
        if replan_from is not None:
            route = route.replanned(_tokens_at(clock, replan_from, "--replan-from"), changes)
        require_same_plan(route, stated)
        rows = placed(rows, route, clock)
        if not log.rows["logged"].all():
            planned = rows
        elif route.turn:
            tokens = route.checkpoints(planned["tokens"].to_numpy())
            planned = pd.DataFrame({"tokens": tokens, "step": np.nan}, index=np.full(len(tokens), planned.index[0]))
        runs.append(
            LiveRun(
                route,
                clock,
                _evaluations(rows),
                _evaluations(placed(also_logged[name], route, clock)) if watched else None,
                placed(planned, route, clock)[["step", "tokens"]],
                _placed_events(events, clock),
                0.0 if since is None else _tokens_at(clock, since, "--since"),
            )
        )
    if (blank := int((~log.rows["logged"]).sum())) > MOST_CHECKPOINTS:
        raise InputError(
            f"The log has {blank:,} blank rows to forecast, and the limit is {MOST_CHECKPOINTS:,}. Keep fewer."
        )
    return runs


def _tokens_at(clock: Clock, step: float | str, flag: str) -> float:
    number = parse_number(step) if isinstance(step, str) else float(step)
    if not 0 <= number < np.inf:
        raise InputError(f"{flag} is {number:g}. Give a step, from 0 on.")
    return float(clock.tokens_at(number, flag))


def _evaluations(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.loc[rows["logged"].astype(bool), ["run", "step", "tokens", "loss"]]
    return rows.sort_values("tokens", kind="stable").reset_index(drop=True)


def _placed_events(events: pd.DataFrame | None, clock: Clock) -> pd.DataFrame:
    if events is None or events.empty:
        return pd.DataFrame({"step": [], "event": [], "kind": [], "tokens": []})
    events = events.sort_values("step", kind="stable").reset_index(drop=True)
    return events.assign(tokens=clock.tokens_at(events["step"], "--events"))
