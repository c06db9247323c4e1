"""Match a live log to the saved plan: each row's run, and its place along that run in tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit
from bayes_forecast.formatting import format_count
from bayes_forecast.notes import Finding, Note, listed
from bayes_forecast.prediction import DRAWS
from bayes_forecast.prediction.run_plan import ENDED, REPLANNABLE, RunPlan, run_plans, same_setting
from bayes_forecast.record import Issued
from bayes_forecast.runs.calendar import Calendar
from bayes_forecast.runs.columns import Plan, PlanView, as_number, checked_setting
from bayes_forecast.runs.hero import MOST_CHECKPOINTS, OVERSHOOT, SCHEDULE_SETTINGS
from bayes_forecast.runs.runset import LiveLog, RunSet
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.sentences import tracking as say
from bayes_forecast.tracking.silence import Clock, Heartbeat, heartbeat

SAME_BATCH = 0.06  # derived: 4M is often written for 4,194,304
SAME_COUNT = 0.01  # a judgement: a log's own size or length often differs from the rounded plan's
PLACES_IN_A_PHASE = 6  # a judgement: enough to draw a short cooldown


@dataclass(frozen=True, eq=False)
class StepMap:
    """Steps and tokens that are known to coincide. Beyond them, the last batch size goes on."""

    steps: np.ndarray
    tokens: np.ndarray

    @classmethod
    def of(cls, logged: pd.DataFrame, planned: pd.DataFrame, batch_tokens: float) -> Self:
        """From the log's columns if it has both, else from the batch size, else from the plan's."""
        for rows in (logged, {"step": [1.0], "tokens": [batch_tokens]}, planned):
            steps = np.asarray(rows["step"], dtype=float)
            tokens = np.asarray(rows["tokens"], dtype=float)
            known = (steps > 0) & (tokens > 0)
            if known.any():
                steps, first = np.unique(steps[known], return_index=True)
                return cls(np.r_[0.0, steps], np.r_[0.0, tokens[known][first]])
        return cls(np.empty(0), np.empty(0))

    def __bool__(self) -> bool:
        return bool(len(self.steps))

    @property
    def batch_tokens(self) -> float:
        if not self:
            return np.nan
        return float((self.tokens[-1] - self.tokens[-2]) / (self.steps[-1] - self.steps[-2]))

    def tokens_at(self, steps: ArrayLike, what: str = "The live log") -> np.ndarray:
        if not self:
            raise InputError(
                f"{what} counts in steps, and neither the log nor the saved plan says how many "
                f"tokens a step has. Give {option('batch_tokens')}.",
                "unknown_batch",
            )
        steps = np.asarray(steps, dtype=float)
        beyond = np.maximum(steps - self.steps[-1], 0) * self.batch_tokens
        return np.interp(steps, self.steps, self.tokens) + beyond

    def steps_at(self, tokens: ArrayLike) -> np.ndarray:
        """NaN where nothing says."""
        tokens = np.asarray(tokens, dtype=float)
        if not self:
            return tokens * np.nan
        beyond = np.maximum(tokens - self.tokens[-1], 0) / (self.batch_tokens or np.inf)
        return np.round(np.interp(tokens, self.tokens, self.steps) + beyond)


@dataclass(frozen=True, eq=False)
class Options:
    """What the user says of the run besides its log, under the names of `track`'s keywords."""

    events: pd.DataFrame | None = None
    since: float | str | None = None
    batch_tokens: float | str | None = None
    hero: RunSet | None = None
    replan_from: float | str | None = None
    changes: Plan = field(default_factory=dict)
    tokens_per_day: float | str | None = None
    start_date: date | str | None = None
    refit: bool = False
    draws: int = DRAWS
    intervals: tuple[float, ...] = ()
    own_plans: Mapping[str, str] = field(default_factory=dict)
    clock: Clock = field(default_factory=Clock)

    def __post_init__(self) -> None:
        changes = self.changes
        if self.hero is not None and (changes or self.replan_from is not None):
            other = option(next(iter(changes), "replan_from"))
            text = f"{option('hero')} is the whole plan as it stands, so leave out {other}."
            raise InputError(text, "conflicting_options")
        settings = [name for name in SCHEDULE_SETTINGS if name in changes]
        if "phases" in changes and settings:
            text = f"Give {option('phases')} or {option(settings[0])}, not both."
            raise InputError(text, "conflicting_options")
        if changes and "phases" not in changes and self.replan_from is None:
            raise InputError(
                "A changed plan needs the step at which it takes over. "
                f"Give {option('replan_from')}.",
                "incomplete_change",
            )
        if self.replan_from is not None and not changes:
            choices = ", ".join(map(option, ("phases", "total_tokens", "schedule")))
            text = f"{option('replan_from')} needs the change, such as {choices}."
            raise InputError(text, "incomplete_change")


@dataclass(frozen=True, eq=False)
class LiveRun:
    """One planned run with its log. Every place is in tokens.

    Attributes
    ----------
    evaluations : pandas.DataFrame
        `run`, `step`, `tokens` and `loss`, in order.
    watched : dict of str to pandas.DataFrame
        The same for each watched metric.
    log_end : float
        How far any series of the log has got.
    checkpoints : pandas.DataFrame
        `step` and `tokens` to forecast, indexed by their place in the result's table.
    events : pandas.DataFrame
        Those that the user declared; then past changes of mix and re-warms, of the kind "planned".
    since : float
        Alarms that began earlier are acknowledged.
    heartbeat : Heartbeat or None
        None where the run has ended or not begun, or nothing tells the time.
    unread_lines : int
        The log's latest whole lines that could not be read.
    """

    plan: RunPlan
    step_map: StepMap
    calendar: Calendar | None
    evaluations: pd.DataFrame
    watched: dict[str, pd.DataFrame]
    log_end: float
    checkpoints: pd.DataFrame
    events: pd.DataFrame
    since: float
    findings: list[Finding]
    heartbeat: Heartbeat | None = None
    unread_lines: int = 0

    @property
    def reached(self) -> float:
        return self.evaluations["tokens"].to_numpy().max(initial=0)

    @property
    def moves(self) -> list[tuple[float, str]]:
        """The tokens and the kind of each event at which the loss is allowed to move."""
        events = zip(self.events["tokens"], self.events["kind"], strict=True)
        return sorted((tokens, kind) for tokens, kind in events if kind != "note")

    @property
    def breaks(self) -> np.ndarray:
        return np.array([tokens for tokens, _ in self.moves])

    def way_ahead(self, count: int) -> np.ndarray:
        """Even places from the latest evaluation to the end, and some more in each phase."""
        total = self.plan.total
        first = min(self.reached, total) or total / count
        even = np.linspace(first, total, count)
        phase_starts = [tokens for tokens, *_ in self.plan.phase_starts]
        starts = np.unique([self.plan.as_issued_until, *phase_starts])
        starts = starts[starts < total]
        ends = np.r_[starts, total][1:]
        within = np.linspace(starts, ends, PLACES_IN_A_PHASE, endpoint=False)
        return np.union1d(even, within[within > first])


def align(
    fit: Fit, issued: Issued, log: LiveLog, watched: Sequence[LiveLog], options: Options
) -> list[LiveRun]:
    """One record for each planned run."""
    blank = int((~log.rows["logged"]).sum())
    if blank > MOST_CHECKPOINTS:
        raise InputError(
            f"The log has {blank:,} blank rows to forecast, and the limit is "
            f"{MOST_CHECKPOINTS:,}. Keep fewer.",
            "too_many_checkpoints",
        )
    plans = run_plans(issued.hero, sizing_of(fit.ladder))
    names = list(plans)
    logged = _rows_by_run(log, names)
    also_logged = {one.metric: _rows_by_run(one, names) for one in watched}
    new_plans = _new_plans(options.hero, names)
    runs = []
    for name, plan in plans.items():
        own_watched = {metric: rows[name] for metric, rows in also_logged.items()}
        new = new_plans.get(name)
        run = _live_run(plan, issued, log, logged[name], own_watched, new, options)
        runs.append(replace(run, unread_lines=max(one.unread_lines for one in (log, *watched))))
    return runs


def alignment_notes(fit: Fit, log: LiveLog, runs: list[LiveRun], options: Options) -> list[Note]:
    """What was assumed in matching the log to the plan."""
    notes = []
    if log.metric != fit.metric:
        notes.append(say.same_metric(log.metric, fit.metric))
    named = [str(name) for name in log.rows["run"].unique() if name]
    if len(runs) == 1 and named and named != [runs[0].plan.name]:
        notes.append(say.same_run(named[0], runs[0].plan.name))
    if len(runs) > 1 and (options.events is not None or options.changes):
        notes.append(say.EVERY_RUN)
    is_replanned = options.hero is not None or options.changes
    if is_replanned and not any(run.plan.change for run in runs):
        notes.append(say.PLAN_UNCHANGED)
    if any(0 < run.log_end < ENDED * run.plan.total and not run.heartbeat for run in runs):
        notes.append(say.no_timestamps())
    return notes


def _live_run(
    plan: RunPlan,
    issued: Issued,
    log: LiveLog,
    rows: pd.DataFrame,
    watched: dict[str, pd.DataFrame],
    new: RunSet | None,
    options: Options,
) -> LiveRun:
    planned = issued.hero.checkpoints[issued.hero.checkpoints["run"] == plan.name]
    in_log = _known(log.plans, rows["run"][:1])
    reach = _known(log.reach, rows["run"][:1])
    stated = _known(new.plans, new.plans.index) if new else {}

    batch = float({**plan.issued, **stated}["batch_tokens"])
    if options.batch_tokens is not None:
        batch = float(checked_setting("batch_tokens", options.batch_tokens))
        in_log["batch_tokens"] = batch
    step_map = StepMap.of(rows, planned, in_log.get("batch_tokens", batch))
    findings = _batch_findings(plan.name, step_map, StepMap.of(rows[:0], planned, batch))
    if not batch > 0:
        batch = step_map.batch_tokens

    if options.replan_from is not None:
        start = _tokens_at(step_map, options.replan_from, "replan_from")
        plan = plan.changed_from(start, options.changes, batch)
    elif new:
        plan = plan.changed_to(stated, new.logged_rates.get(new.plans.index[0]), batch)
    elif options.changes or "phases" in in_log:
        whole = {key: checked_setting(key, value) for key, value in options.changes.items()}
        plan = plan.changed_to(whole or in_log, None, batch)
    _require_same_plan(plan, in_log)

    known_until = _known_until(rows, issued, options)
    rows = _placed(rows, plan, step_map, findings, known_until)
    has_blanks = not log.rows["logged"].all()
    checkpoints = rows if has_blanks else _checkpoints(plan, planned, new)
    past = _logged(rows)
    watched = {
        name: _logged(_placed(own, plan, step_map, until=known_until))
        for name, own in watched.items()
    }
    if step_map and "step" in reach:
        log_end = float(step_map.tokens_at(reach["step"]))
    else:
        log_end = float(reach.get("tokens", 0.0))
    log_end = min(max(log_end, past["tokens"].to_numpy().max(initial=0)), known_until, plan.total)
    beat = None
    if 0 < log_end < ENDED * plan.total:
        series = [past, *watched.values()]
        beat = heartbeat(options.clock, plan.name, log_end, series, reach.get("time", np.nan))

    # A run that has not begun, and has no batch size yet, must not hold up the others.
    has_steps = bool(step_map or len(past))
    since = 0.0
    if has_steps and options.since is not None:
        since = _tokens_at(step_map, options.since, "since")
    declared = options.events if has_steps else None
    return LiveRun(
        plan=plan,
        step_map=step_map,
        calendar=_calendar(past, issued, options),
        evaluations=past.drop(columns="time"),
        watched=watched,
        log_end=log_end,
        checkpoints=_placed(checkpoints, plan, step_map)[["step", "tokens"]],
        events=_events(declared, plan, step_map, past["tokens"].max()),
        since=since,
        findings=findings,
        heartbeat=beat,
    )


def _known_until(rows: pd.DataFrame, issued: Issued, options: Options) -> float:
    """How far a replayed run had got, by its calendar. Timestamps cut a log as it is read."""
    logged = _logged(rows)
    if not options.clock.is_replay or logged.empty or logged["time"].notna().any():
        return np.inf
    calendar = _calendar(logged, issued, options)
    if not calendar:
        raise InputError(
            f"The log has no timestamps, so {option('as_of').rstrip('=')} cannot tell what was "
            f"known then. Give {option('start_date')} and {option('tokens_per_day')}.",
            "incomplete_dates",
        )
    return calendar.tokens_at(options.clock.now)


def _checkpoints(plan: RunPlan, planned: pd.DataFrame, new: RunSet | None) -> pd.DataFrame:
    """Those of the new plan's file, or else the issued ones, cut or carried on to the new end."""
    if new and new.checkpoints[["step", "tokens"]].notna().any(axis=None):
        rows = new.checkpoints
    elif plan.change:
        tokens = plan.checkpoints(planned["tokens"].to_numpy())
        rows = pd.DataFrame({"tokens": tokens, "step": np.nan})
    else:
        return planned
    return rows.set_axis(np.full(len(rows), planned.index[0]))


def _calendar(past: pd.DataFrame, issued: Issued, options: Options) -> Calendar | None:
    saved = issued.calendar
    if past.empty and options.start_date is None and not saved:
        return None
    pace, start = options.tokens_per_day, options.start_date
    return Calendar.of(pace, start, past["tokens"], past["time"], saved)


def _rows_by_run(log: LiveLog, names: list[str]) -> dict[str, pd.DataFrame]:
    """The log's rows under the plan's run names, indexed by their place in the log."""
    found = {str(name): rows for name, rows in log.rows.groupby("run", sort=False, observed=True)}
    if len(names) == 1 and len(found) == 1:
        return {names[0]: log.rows}
    if len(names) == 1 and len(found) > 1:
        raise InputError(
            f"The live log has {len(found)} runs, {listed(map(repr, found), 12)}, and the saved "
            f"plan one. Choose with FILE#RUN, as in 'FILE#{list(found)[-1]}'; for a run and its "
            "fork, give both that way, the older first.",
            "several_runs",
        )
    unknown = [name for name in found if name not in names]
    if unknown:
        cause = f"has a run {unknown[0]!r} that the saved plan lacks"
        raise InputError(
            f"The live log {cause if unknown[0] else 'names no run'}. Choose one with FILE#RUN, "
            f"or give it a `run` column with names from: {listed(names, 12)}.",
            "unknown_run",
        )
    return {name: found.get(name, log.rows[:0]) for name in names}


def _new_plans(runs: RunSet | None, names: list[str]) -> dict[str, RunSet]:
    if runs is None:
        return {}
    if len(names) == 1 and len(runs.plans) == 1:
        return {names[0]: runs}
    unknown = [name for name in runs.plans.index if name not in names]
    if unknown:
        raise InputError(
            f"The plan has a run {unknown[0]!r} that the saved one lacks. "
            f"That has: {listed(names, 12)}.",
            "unknown_run",
        )
    return {name: runs.select([name]) for name in runs.plans.index}


def _known(table: pd.DataFrame | None, names: Iterable[str]) -> Plan:
    """What a table by run says of the first of these runs."""
    rows = [] if table is None else table[table.index.isin(names)].to_dict("records")
    if not rows:
        return {}
    return {name: value for name, value in rows[0].items() if _is_given(value)}


def _is_given(value: object) -> bool:
    return bool(pd.notna(value)) and value != ""


def _batch_findings(name: str, logged: StepMap, planned: StepMap) -> list[Finding]:
    if not (logged and planned):
        return []
    batches = np.diff(logged.tokens) / np.diff(logged.steps)
    expected = np.diff(planned.tokens_at(logged.steps)) / np.diff(logged.steps)
    ratios = batches / expected
    if len(ratios) > 1:
        ratios = ratios[1:]  # the first stretch depends on whether steps count from 0
    if np.abs(ratios - 1).min() < SAME_BATCH:
        return []
    is_ramp = bool(np.ptp(ratios) > SAME_BATCH * ratios.max())
    return [say.batch_mismatch(name, batches[-1], expected[-1], is_ramp)]


def _require_same_plan(plan: RunPlan, in_log: PlanView) -> None:
    versions = [plan.issued]
    if plan.change:
        versions += [plan.change.plan, plan.change.stated]
    for name in ("params", *REPLANNABLE):
        allowed = [version[name] for version in versions if _is_given(version.get(name))]
        value = in_log.get(name, "other")
        if value == "other" or not allowed:
            continue
        if any(same_setting(value, other, SAME_COUNT) for other in allowed):
            continue
        given = value if name == "schedule" else f"{value:.4g}"
        saved = allowed[-1] if name == "schedule" else f"{allowed[-1]:.4g}"
        remedy = (
            f"If the plan has changed, give {option('hero')}, or {option('replan_from')} and "
            f"{option(name, given)}."
        )
        if name == "params":
            remedy = "Check that this is the run that was forecast."
        raise InputError(
            f"The live log gives {plan.name!r} {name} {given}, and the saved plan {saved}. "
            + remedy,
            "plan_mismatch",
        )


def _placed(
    rows: pd.DataFrame,
    plan: RunPlan,
    step_map: StepMap,
    findings: Sequence[Finding] = (),
    until: float = np.inf,
) -> pd.DataFrame:
    """The rows with `tokens` throughout, and `step` wherever it can be known.

    Those that were logged beyond `until` are left out.
    """
    steps = rows["step"].to_numpy(float)
    tokens = rows["tokens"].to_numpy(float, copy=True)
    by_step = np.isnan(tokens) & ~np.isnan(steps)
    if by_step.any():
        tokens[by_step] = step_map.tokens_at(steps[by_step])
    tokens[np.isnan(tokens)] = plan.total
    if np.isfinite(until):
        is_known = (tokens <= until) | ~rows["logged"].to_numpy(bool)
        return _placed(rows.assign(tokens=tokens)[is_known], plan, step_map, findings)
    if (tokens > OVERSHOOT * plan.total).any():
        cause = findings[0].text if findings else "Check the tokens in a step."
        raise InputError(
            f"The live log has {plan.name!r} at {format_count(tokens.max())} tokens, past its "
            f"planned {format_count(plan.total)}. {cause} If the run was extended, give "
            f"{option('hero')}, or {option('replan_from')} and {option('total_tokens')}.",
            "past_the_end",
        )
    if (tokens <= 0).any():
        raise InputError(
            f"The live log has a row for {plan.name!r} at 0 tokens, where there is no loss. "
            "Remove it.",
            "bad_value",
        )
    steps = np.where(np.isnan(steps), step_map.steps_at(tokens), steps)
    return rows.assign(run=plan.name, tokens=tokens, step=steps)


def _tokens_at(step_map: StepMap, step: float | str, keyword: str) -> float:
    label = option(keyword).rstrip("=")
    number = as_number(label, step)
    if not 0 <= number < np.inf:
        raise InputError(f"{label} is {number:g}. Give a step, from 0 on.", "bad_value")
    return float(step_map.tokens_at(number, label))


def _logged(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that are no blanks, in order."""
    rows = rows[rows["logged"].astype(bool)].reindex(
        columns=["run", "step", "tokens", "loss", "time"]
    )
    return rows.sort_values("tokens", kind="stable", ignore_index=True)


def _events(
    declared: pd.DataFrame | None, plan: RunPlan, step_map: StepMap, reached: float
) -> pd.DataFrame:
    rows = []
    if declared is not None:
        for row in declared.sort_values("step", kind="stable").to_dict("records"):
            tokens = float(step_map.tokens_at(row["step"], "The table of events"))
            rows.append(row | {"tokens": tokens})
    for tokens, kind, mix in plan.phase_starts:
        if (mix or kind == "rewarm") and tokens < reached:
            event = say.planned_event(bool(mix))
            rows.append({"event": event, "kind": "planned", "tokens": tokens})
    events = pd.DataFrame(rows, columns=["step", "event", "kind", "tokens"])
    return events.astype({"step": float, "tokens": float})
