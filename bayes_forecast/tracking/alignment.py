"""Match a live log to the saved plan: which run each row belongs to, and where along it the row lies, in tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, Issued
from bayes_forecast.forecasting import HeroSource
from bayes_forecast.notes import Finding, Note, listed
from bayes_forecast.readers import Source, read_live, read_plan
from bayes_forecast.runs.calendar import Calendar
from bayes_forecast.runs.columns import PlanView, as_number, checked_setting
from bayes_forecast.runs.hero import MOST_CHECKPOINTS, OVERSHOOT, SCHEDULE_SETTINGS
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import LiveLog, RunSet
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.tracking.run_plan import REPLANNABLE, Plan, RunPlan, run_plans, same_setting

LiveSource = Source | Sequence[Source] | LiveLog
SAME_BATCH = 0.06  # 4M is often written for 4,194,304
PLACES_IN_A_PHASE = 6


@dataclass(frozen=True, eq=False)
class StepMap:
    """Steps and tokens that are known to coincide. Beyond the last pair, the last batch size goes on."""

    steps: np.ndarray
    tokens: np.ndarray

    @classmethod
    def of(cls, logged: pd.DataFrame, planned: pd.DataFrame, batch_tokens: float) -> Self:
        """From the log's own columns if it has both, else from the batch size, else from the plan's columns."""
        for rows in (logged, {"step": [1.0], "tokens": [batch_tokens]}, planned):
            steps, tokens = (np.asarray(rows[name], dtype=float) for name in ("step", "tokens"))
            if (known := (steps > 0) & (tokens > 0)).any():
                steps, first = np.unique(steps[known], return_index=True)
                return cls(np.r_[0.0, steps], np.r_[0.0, tokens[known][first]])
        return cls(np.empty(0), np.empty(0))

    def __bool__(self) -> bool:
        return bool(len(self.steps))

    @property
    def batch_tokens(self) -> float:
        return (
            float((self.tokens[-1] - self.tokens[-2]) / (self.steps[-1] - self.steps[-2]))
            if self
            else np.nan
        )

    def tokens_at(self, steps: ArrayLike, what: str = "The live log") -> np.ndarray:
        if not self:
            raise InputError(
                f"{what} counts in steps, and neither the log nor the saved plan says how many tokens a step has. "
                f"Give {option('batch_tokens')}.",
                "unknown_batch",
            )
        steps = np.asarray(steps, dtype=float)
        return (
            np.interp(steps, self.steps, self.tokens)
            + np.maximum(steps - self.steps[-1], 0) * self.batch_tokens
        )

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
    hero: HeroSource | None = None
    replan_from: float | str | None = None
    changes: Plan = field(default_factory=dict)
    tokens_per_day: float | str | None = None
    start_date: date | str | None = None


@dataclass(frozen=True, eq=False)
class LiveRun:
    plan: RunPlan
    step_map: StepMap
    calendar: Calendar | None
    evaluations: pd.DataFrame  # `run`, `step`, `tokens` and `loss`, in order
    watched: pd.DataFrame | None
    log_end: float  # how far any series of the log has got
    checkpoints: (
        pd.DataFrame
    )  # `step` and `tokens` to forecast, indexed by their place in the table
    events: (
        pd.DataFrame
    )  # those that the user declared; then, of the kind "planned", past changes of mix and re-warms
    since: float
    findings: list[Finding]

    @property
    def reached(self) -> float:
        return self.evaluations["tokens"].to_numpy().max(initial=0)

    @property
    def breaks(self) -> np.ndarray:
        """Where the loss is allowed to move."""
        return np.sort(
            self.events["tokens"].to_numpy(float)[self.events["kind"].to_numpy() != "note"]
        )

    def way_ahead(self, count: int) -> np.ndarray:
        """Evenly spaced tokens from the latest evaluation to the end, and some more in each short phase."""
        total = self.plan.total
        even = np.linspace(min(self.reached, total) or total / count, total, count)
        starts = np.unique(
            [self.plan.as_issued_until, *(tokens for tokens, *_ in self.plan.phase_starts)]
        )
        starts = starts[starts < total]
        within = np.linspace(
            starts, np.r_[starts[1:], total][: len(starts)], PLACES_IN_A_PHASE, endpoint=False
        )
        return np.union1d(even, within[within > even[0]])


def open_log(
    fit: Fit,
    live: LiveSource,
    metric: str | None,
    same_metric: bool,
    perplexity: bool,
    watch: str | LiveLog | None,
) -> tuple[LiveLog, LiveLog | None]:
    """The log of the fit's metric, and that of the watched one."""
    if not isinstance(live, LiveLog):
        log = read_live(live, metric=metric, expected=fit.metric, perplexity=perplexity)
        watch = read_live(live, metric=watch) if isinstance(watch, str) else watch
    elif perplexity or isinstance(watch, str) or metric not in (None, live.metric):
        raise InputError(
            "This log has been read already. Give metric and perplexity, and read watch, with read_live.",
            "conflicting_options",
        )
    else:
        log = live
    if log.metric != fit.metric and not same_metric:
        raise InputError(
            f"The live log has {log.metric!r}, and the fit is of {fit.metric!r}. If both are the same evaluation, "
            f"confirm it with {option('same_metric', True)}; otherwise choose the right one with {option('metric')}.",
            "other_metric",
        )
    if watch and watch.metric == log.metric:
        raise InputError(
            f"{log.metric!r} is tracked already. Give {option('watch')} another metric, such as the training loss.",
            "conflicting_options",
        )
    return log, watch


def align(
    fit: Fit, issued: Issued, log: LiveLog, watched: LiveLog | None, options: Options
) -> list[LiveRun]:
    """One record for each planned run."""
    _check_options(options)
    if (blank := int((~log.rows["logged"]).sum())) > MOST_CHECKPOINTS:
        raise InputError(
            f"The log has {blank:,} blank rows to forecast, and the limit is {MOST_CHECKPOINTS:,}. Keep fewer.",
            "too_many_checkpoints",
        )
    plans, runs = run_plans(issued.hero, sizing_of(fit.ladder)), []
    logged, also_logged = (
        _rows_by_run(log, list(plans)),
        _rows_by_run(watched, list(plans)) if watched else {},
    )
    new_plans = _new_plans(options.hero, list(plans))
    for name, plan in plans.items():
        rows, planned = (
            logged[name],
            issued.hero.checkpoints[issued.hero.checkpoints["run"] == name],
        )
        in_log, reach = (_known(table, rows["run"][:1]) for table in (log.plans, log.reach))
        new = new_plans.get(name)
        stated = _known(new.plans, new.plans.index) if new else {}
        batch = float({**plan.issued, **stated}["batch_tokens"])
        if options.batch_tokens is not None:
            in_log["batch_tokens"] = batch = float(
                checked_setting("batch_tokens", options.batch_tokens)
            )
        step_map = StepMap.of(rows, planned, in_log.get("batch_tokens", batch))
        findings = _batch_findings(name, step_map, StepMap.of(rows[:0], planned, batch))

        batch = batch if batch > 0 else step_map.batch_tokens
        if options.replan_from is not None:
            plan = plan.changed_from(
                _tokens_at(step_map, options.replan_from, "replan_from"), options.changes, batch
            )
        elif new:
            plan = plan.changed_to(stated, new.logged_rates.get(new.plans.index[0]), batch)
        elif options.changes or "phases" in in_log:
            whole = {key: checked_setting(key, value) for key, value in options.changes.items()}
            plan = plan.changed_to(whole or in_log, None, batch)
        _require_same_plan(plan, in_log)

        rows = _placed(rows, plan, step_map, findings)
        if not log.rows["logged"].all():
            planned = rows
        elif new and new.checkpoints[["step", "tokens"]].notna().any(axis=None):
            planned = new.checkpoints.set_axis(np.full(len(new.checkpoints), planned.index[0]))
        elif plan.change:
            tokens = plan.checkpoints(planned["tokens"].to_numpy())
            planned = pd.DataFrame(
                {"tokens": tokens, "step": np.nan}, index=np.full(len(tokens), planned.index[0])
            )
        past = rows[rows["logged"].astype(bool)]
        # A run that has not begun, and has no batch size yet, must not keep the others from being tracked.
        has_steps, has_dates = (
            bool(step_map or len(past)),
            options.start_date is not None or len(past),
        )
        timed = past.dropna(subset="time") if "time" in past else past[:0].assign(time=np.nan)
        log_end = (
            step_map.tokens_at(reach["step"])
            if step_map and "step" in reach
            else reach.get("tokens", 0.0)
        )
        runs.append(
            LiveRun(
                plan,
                step_map,
                Calendar.of(
                    options.tokens_per_day, options.start_date, timed["tokens"], timed["time"]
                )
                if has_dates
                else None,
                _evaluations(rows),
                _evaluations(_placed(also_logged[name], plan, step_map)) if watched else None,
                min(float(log_end), plan.total),
                _placed(planned, plan, step_map)[["step", "tokens"]],
                _events(
                    options.events if has_steps else None, plan, step_map, past["tokens"].max()
                ),
                _tokens_at(step_map, options.since, "since")
                if has_steps and options.since is not None
                else 0.0,
                findings,
            )
        )
    return runs


def alignment_notes(fit: Fit, log: LiveLog, runs: list[LiveRun], options: Options) -> list[Note]:
    notes = []
    if log.metric != fit.metric:
        notes.append(
            Note(
                f"The log's {log.metric!r} is taken to be the fit's {fit.metric!r}, as confirmed.",
                "same_metric",
            )
        )
    named = [str(name) for name in log.rows["run"].unique() if name]
    if len(runs) == 1 and named and named != [runs[0].plan.name]:
        notes.append(
            Note(
                f"The log's run {named[0]!r} is taken to be the plan's {runs[0].plan.name!r}.",
                "same_run",
            )
        )
    if len(runs) > 1 and (options.events is not None or options.changes):
        notes.append(
            Note(
                "Events and changes of plan apply to every run whose steps are known.", "every_run"
            )
        )
    if (options.hero is not None or options.changes) and not any(run.plan.change for run in runs):
        notes.append(Note("The given plan is the one that was issued.", "plan_unchanged"))
    return notes


def _check_options(options: Options) -> None:
    changes = options.changes
    if options.hero is not None and (changes or options.replan_from is not None):
        other = option(next(iter(changes), "replan_from"))
        raise InputError(
            f"{option('hero')} is the whole plan as it stands, so leave out {other}.",
            "conflicting_options",
        )
    if "phases" in changes and (clash := [name for name in SCHEDULE_SETTINGS if name in changes]):
        raise InputError(
            f"Give {option('phases')} or {option(clash[0])}, not both.", "conflicting_options"
        )
    if changes and "phases" not in changes and options.replan_from is None:
        raise InputError(
            f"A changed plan needs the step at which it takes over. Give {option('replan_from')}.",
            "incomplete_change",
        )
    if options.replan_from is not None and not changes:
        choices = ", ".join(map(option, ("phases", "total_tokens", "schedule")))
        raise InputError(
            f"{option('replan_from')} needs the change, such as {choices}.", "incomplete_change"
        )


def _rows_by_run(log: LiveLog, names: list[str]) -> dict[str, pd.DataFrame]:
    """The log's rows under the plan's run names, indexed by their place in the log."""
    found = {str(name): rows for name, rows in log.rows.groupby("run", sort=False, observed=True)}
    if len(found) == 1 == len(names):
        return {names[0]: log.rows}
    if len(found) > 1 == len(names):
        raise InputError(
            f"The live log has {len(found)} runs, {listed(map(repr, found), 12)}, and the saved plan one. Choose with "
            f"FILE#RUN, as in 'FILE#{list(found)[-1]}'; for a run and its fork, give both that way, the older first.",
            "several_runs",
        )
    if unknown := [name for name in found if name not in names]:
        cause = (
            f"has a run {unknown[0]!r} that the saved plan lacks" if unknown[0] else "names no run"
        )
        raise InputError(
            f"The live log {cause}. Choose one with FILE#RUN, or give it a `run` column with names from: "
            f"{listed(names, 12)}.",
            "unknown_run",
        )
    return {name: found.get(name, log.rows[:0]) for name in names}


def _new_plans(hero: HeroSource | None, names: list[str]) -> dict[str, RunSet]:
    if hero is None:
        return {}
    runs = hero if isinstance(hero, RunSet) else read_plan(hero)
    if len(runs.plans) == 1 == len(names):
        return {names[0]: runs}
    if unknown := [name for name in runs.plans.index if name not in names]:
        text = f"The plan has a run {unknown[0]!r} that the saved one lacks. That has: {listed(names, 12)}."
        raise InputError(text, "unknown_run")
    return {name: runs.select([name]) for name in runs.plans.index}


def _known(table: pd.DataFrame | None, names: Iterable[str]) -> Plan:
    """What a table by run says of the first of these."""
    rows = [] if table is None else table[table.index.isin(names)].to_dict("records")
    return {
        name: value
        for row in rows[:1]
        for name, value in row.items()
        if pd.notna(value) and value != ""
    }


def _batch_findings(name: str, logged: StepMap, planned: StepMap) -> list[Finding]:
    if not (logged and planned):
        return []
    batches = np.diff(logged.tokens) / np.diff(logged.steps)
    expected = np.diff(planned.tokens_at(logged.steps)) / np.diff(logged.steps)
    own = slice(
        1 if len(batches) > 1 else 0, None
    )  # the first stretch depends on whether steps count from 0
    ratios = batches[own] / expected[own]
    if np.abs(ratios - 1).min() < SAME_BATCH:
        return []
    text = (
        f"The log of {name} has {format_count(batches[-1])} tokens a step, which contradicts the plan's "
        f"{format_count(expected[-1])}. The log's count is used, and decides how far the run has got."
    )
    remedy = f"Correct the log's tokens, or confirm them with {option('batch_tokens', round(batches[-1]))}."
    is_ramp = np.ptp(ratios) > SAME_BATCH * ratios.max()
    return [
        Finding("counts", "note" if is_ramp else "problem", text, remedy, code="batch_mismatch")
    ]


def _require_same_plan(plan: RunPlan, in_log: PlanView) -> None:
    known = [plan.issued, *([plan.change.plan, plan.change.stated] if plan.change else [])]
    for name in ("params", *REPLANNABLE):
        allowed = [one[name] for one in known if pd.notna(one.get(name)) and one[name] != ""]
        value = in_log.get(name, "other")
        # A log's own count of a size or a length often differs from the plan's rounded one.
        if (
            value != "other"
            and allowed
            and not any(same_setting(value, other, 0.01) for other in allowed)
        ):
            given, saved = (
                each if name == "schedule" else f"{each:.4g}" for each in (value, allowed[-1])
            )
            remedy = f"If the plan has changed, give {option('hero')}, or {option('replan_from')} and {option(name, given)}."
            raise InputError(
                f"The live log gives {plan.name!r} {name} {given}, and the saved plan {saved}. "
                + ("Check that this is the run that was forecast." if name == "params" else remedy),
                "plan_mismatch",
            )


def _placed(
    rows: pd.DataFrame, plan: RunPlan, step_map: StepMap, doubts: Sequence[Finding] = ()
) -> pd.DataFrame:
    """The rows with `tokens` throughout, and `step` wherever it can be known."""
    steps, tokens = (rows[name].to_numpy(float, copy=True) for name in ("step", "tokens"))
    if (by_step := np.isnan(tokens) & ~np.isnan(steps)).any():
        tokens[by_step] = step_map.tokens_at(steps[by_step])
    tokens[np.isnan(tokens)] = plan.total
    if (tokens > OVERSHOOT * plan.total).any():
        raise InputError(
            f"The live log has {plan.name!r} at {format_count(tokens.max())} tokens, past its planned "
            f"{format_count(plan.total)}. {doubts[0].text if doubts else 'Check the tokens in a step.'} If the run "
            f"was extended, give {option('hero')}, or {option('replan_from')} and {option('total_tokens')}.",
            "past_the_end",
        )
    if (tokens <= 0).any():
        text = f"The live log has a row for {plan.name!r} at 0 tokens, where there is no loss. Remove it."
        raise InputError(text, "bad_value")
    return rows.assign(
        run=plan.name,
        tokens=tokens,
        step=np.where(np.isnan(steps), step_map.steps_at(tokens), steps),
    )


def _tokens_at(step_map: StepMap, step: float | str, keyword: str) -> float:
    label = option(keyword).rstrip("=")
    if not 0 <= (number := as_number(label, step)) < np.inf:
        raise InputError(f"{label} is {number:g}. Give a step, from 0 on.", "bad_value")
    return float(step_map.tokens_at(number, label))


def _evaluations(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.loc[rows["logged"].astype(bool), ["run", "step", "tokens", "loss"]]
    return rows.sort_values("tokens", kind="stable", ignore_index=True)


def _events(
    declared: pd.DataFrame | None, plan: RunPlan, step_map: StepMap, reached: float
) -> pd.DataFrame:
    rows = (
        [] if declared is None else declared.sort_values("step", kind="stable").to_dict("records")
    )
    rows = [
        row | {"tokens": float(step_map.tokens_at(row["step"], "The table of events"))}
        for row in rows
    ]
    rows += [
        {
            "event": f"the planned {'change of mix' if mix else 're-warm'}",
            "kind": "planned",
            "tokens": tokens,
        }
        for tokens, kind, mix in plan.phase_starts
        if (mix or kind == "rewarm") and tokens < reached
    ]
    return pd.DataFrame(rows, columns=["step", "event", "kind", "tokens"]).astype(
        {"step": float, "tokens": float}
    )
