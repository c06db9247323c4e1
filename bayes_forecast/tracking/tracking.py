"""Track a live run against a saved forecast: the result and its tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.checks import quick_findings, sampler_findings
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, require_fit
from bayes_forecast.forecasting import HeroSource
from bayes_forecast.intervals import Row, as_intervals, records, summarise
from bayes_forecast.model.features import Z_90, Points, cooled_points
from bayes_forecast.notes import Finding, Note, problems
from bayes_forecast.readers import Source, read_events
from bayes_forecast.results import Result, warns
from bayes_forecast.runs.columns import Plan
from bayes_forecast.runs.runset import LiveLog
from bayes_forecast.threads import single_threaded
from bayes_forecast.tracking import alarms
from bayes_forecast.tracking.alarms import WORST_FIRST
from bayes_forecast.tracking.alignment import (
    LiveRun,
    LiveSource,
    Options,
    align,
    alignment_notes,
    open_log,
)
from bayes_forecast.tracking.prior_curve import CHANGE_ERROR, FEW_DRAWS, PriorCurve
from bayes_forecast.tracking.run_plan import RATES
from bayes_forecast.tracking.sentences import NO_CURVES, run_notes, run_sentences
from bayes_forecast.tracking.update import (
    PLACES_AHEAD,
    Observations,
    Updated,
    examine,
    resample,
    update,
    weigh,
)

WILDEST_FALL = 5.0  # standard deviations; many, since the forecast has heavy tails
Intervals = tuple[float, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Tracking(Result):
    """A running hero against its forecast. docs/tracking.md has every table's columns.

    Attributes
    ----------
    table : pandas.DataFrame
        The updated forecast by checkpoint: `forecast.csv`.
    draws : xarray.Dataset
        Joint draws of `curve` and `loss` at the checkpoints that are still to come.
    final, final_without_offsets : pandas.DataFrame
        The end of each run as it will be measured, and without declared changes of measurement.
    standing, alarms, events : pandas.DataFrame
        Where each run stands against the forecast, what happened to it, and the size of each declared event.
    history, outlook, evaluations : pandas.DataFrame
        The forecast of the end after each evaluation, the way from now to the end, and the log.
    fit : Fit
        The one that was given.
    findings, warnings, assumptions
        Whether to trust the update and the fit, what to look into, and what was assumed. Each has a `code`.

    Examples
    --------
    >>> tracking = bf.track(bf.load("hero/fit.nc"), "live.csv", events="events.csv")
    >>> sizes = tracking.events[["event", "median"]].dropna()
    """

    _presenter = "tracking"
    fit: Fit
    table: pd.DataFrame
    draws: xr.Dataset
    final: pd.DataFrame
    final_without_offsets: pd.DataFrame
    standing: pd.DataFrame
    history: pd.DataFrame
    outlook: pd.DataFrame
    alarms: pd.DataFrame
    events: pd.DataFrame
    evaluations: pd.DataFrame
    findings: tuple[Finding, ...]
    warnings: tuple[Note, ...]
    assumptions: tuple[str, ...]
    _updates: Mapping[str, Updated] = field(default_factory=dict)

    @property
    def open_alarms(self) -> pd.DataFrame:
        """The rows of `alarms` that nothing has explained or undone."""
        return self.alarms[self.alarms["status"] == "open"]

    @property
    def status(self) -> str:
        """The worst standing among the runs, or "alarm" while one is open."""
        return (
            "alarm"
            if len(self.open_alarms)
            else min(self.standing["standing"], key=WORST_FIRST.index)
        )

    @property
    def reliable(self) -> bool:
        """Whether the fit and its update can be trusted; if not, `findings` says why and what to do."""
        return not problems(self.findings)

    def _headline(self) -> list[str]:
        return [text for run in self._updates for part in run_sentences(self, run) for text in part]

    def _answer(self) -> dict[str, object]:
        tables = ("standing", "final", "final_without_offsets", "alarms", "events", "history")
        return {
            "metric": self.fit.metric,
            "model": self.fit.model,
            "seed": self.fit.seed,
            "status": self.status,
            "reliable": self.reliable,
            **{name: records(getattr(self, name)) for name in tables},
            "checkpoints": records(self.table),
        }


@warns
def track(
    fit: Fit,
    live: LiveSource,
    *,
    metric: str | None = None,
    same_metric: bool = False,
    perplexity: bool = False,
    watch: str | LiveLog | None = None,
    events: Source | None = None,
    since: float | str | None = None,
    refit: bool = False,
    intervals: Iterable[float] | float = (),
    batch_tokens: float | str | None = None,
    hero: HeroSource | None = None,
    replan_from: float | str | None = None,
    phases: str | Sequence[Mapping[str, object]] | None = None,
    total_tokens: float | str | None = None,
    schedule: str | None = None,
    final_lr_fraction: float | None = None,
    decay_fraction: float | None = None,
    tokens_per_day: float | str | None = None,
    start_date: date | str | None = None,
) -> Tracking:
    """Judge a live log against the forecast that a fit carries, and update that forecast.

    Parameters
    ----------
    fit : Fit
        With a forecast as issued: `forecast(...).fit`, or the result of `load`.
    live : path, pandas.DataFrame, the result of `read_live`, or a list of a run's launches
    metric, same_metric, perplexity
        The log's column; that one of another name is the fit's metric; that it is a perplexity.
    watch : str, optional
        A second metric of the log, which is screened for spikes, NaN, divergence and silence.
    events : path or pandas.DataFrame, optional
        With `step`, `event` and `kind`: "note", "training" or "measurement".
    since : float, optional
        Alarms that began before this step are not open.
    refit : bool
        Sample again, with the log among the data.
    intervals : float or several
        Widths in percent, besides 50 and 90.
    batch_tokens : float or str, optional
        Tokens in a step, in place of the saved plan's.
    hero : path or pandas.DataFrame, optional
        The whole plan as it stands now, with any number of changes.
    replan_from, phases, total_tokens, schedule, final_lr_fraction, decay_fraction : optional
        A step, and what holds from there on. Without that step, `phases` are those of the whole run.
    tokens_per_day, start_date : optional
        The run's pace and first day. With them, or timestamps in the log, the tables have a `date`.

    Returns
    -------
    Tracking

    Warns
    -----
    ForecastWarning
        For each problem of the fit or of the update.

    Examples
    --------
    >>> import pandas as pd
    >>> live = pd.read_csv("live.csv").query("step < 200_000")
    >>> bf.track(bf.load("hero/fit.nc"), live).status
    'on track'
    """
    if not (issued := require_fit(fit, "track").issued):
        text = "This fit holds no forecast to track. Use forecast(fit, ...).fit, or the fit.nc that it saves."
        raise InputError(text, "no_forecast")
    widths = as_intervals(intervals)
    log, watched = open_log(fit, live, metric, same_metric, perplexity, watch)
    changes: Plan = {"phases": phases, "total_tokens": total_tokens, "schedule": schedule}
    changes |= {"final_lr_fraction": final_lr_fraction, "decay_fraction": decay_fraction}
    changes = {name: value for name, value in changes.items() if value is not None}
    declared = None if events is None else read_events(events)
    options = Options(
        declared, since, batch_tokens, hero, replan_from, changes, tokens_per_day, start_date
    )
    runs, rng = align(fit, issued, log, watched, options), np.random.default_rng(fit.seed)
    with single_threaded():
        updates, findings = _updated(fit, runs, refit, rng)
        raised = [
            alarms.alarm_rows(one, log.metric, watched.metric if watched else None)
            for one in updates
        ]
        standings = [
            alarms.standing_row(fit, issued, *own, log.metric)
            for own in zip(updates, raised, strict=True)
        ]
        table, draws = _checkpoints(fit, updates, widths, rng)
        said = [run_notes(fit, *own) for own in zip(updates, standings, strict=True)]
    final, final_without_offsets, history = _finals(updates, widths, rng)
    in_order = sorted((row for rows in raised for row in rows), key=lambda row: row["tokens"])
    tables = {
        "table": table,
        "final": final,
        "final_without_offsets": final_without_offsets,
        "standing": frame(standings, alarms.STANDING_COLUMNS),
        "history": history,
        "outlook": pd.concat([_outlook(one, rng) for one in updates], ignore_index=True),
        "alarms": frame(in_order, alarms.ALARM_COLUMNS),
        "events": frame(
            [row for one in updates for row in alarms.event_rows(one)], alarms.EVENT_COLUMNS
        ),
        "evaluations": pd.concat([run.evaluations for run in runs], ignore_index=True),
    }
    warnings = [] if fit.main.model.data.scaling.has_curves else [NO_CURVES]
    assumptions = [
        *log.notes,
        *(watched.notes if watched else ()),
        *alignment_notes(fit, log, runs, options),
    ]
    for name, (warned, assumed) in zip((run.plan.name for run in runs), said, strict=True):
        warnings += [note if len(runs) == 1 else note.of(name) for note in warned]
        assumptions += [note if len(runs) == 1 else note.of(name) for note in assumed]
    return Tracking(
        fit=fit,
        draws=draws.assign_attrs(metric=fit.metric),
        **{name: _dated(one, runs) for name, one in tables.items()},
        findings=(
            *(one for run in runs for one in run.findings),
            *findings,
            *quick_findings(fit, issued.hero),
        ),
        warnings=tuple(warnings),
        assumptions=tuple(dict.fromkeys(assumptions)),
        _updates={one.run.plan.name: one for one in updates},
    )


def future_draws(tracking: Tracking, run: str, count: int = 400) -> xr.Dataset:
    """Joint draws of `curve` and `loss` at evenly spaced places, from a run's latest evaluation to its end."""
    updated, live = tracking._updates[run], tracking._updates[run].run.live
    tokens = np.linspace(live.way_ahead(count)[0], live.plan.total, count)
    curve, places = updated.curve(tokens), _dated(_places(live, tokens), [live])
    loss = updated.measured(curve, np.random.default_rng(tracking.fit.seed))
    return _dataset(places.astype({"step": float}), updated.loss(curve), loss)


def _updated(
    fit: Fit, runs: list[LiveRun], refit: bool, rng: np.random.Generator
) -> tuple[list[Updated], list[Finding]]:
    curves, examined = examine(fit, runs)
    seen = Observations(examined)
    weights = weigh(curves, seen)
    quick = update(curves, weights, seen, rng)
    if not len(seen.rows):
        text = "No evaluation can be used yet, so the forecast rests on the ladder alone."
        return quick, [Finding("update", "note", text, code="no_evaluations")]
    if not refit:
        worst = max(examined, key=lambda one: abs(one.extra_fall))
        way = f"{abs(worst.extra_fall):.1f} standard deviations {'more' if worst.extra_fall > 0 else 'less'}"
        text = (
            f"Since its first usable evaluation, {worst.plan.name} has fallen {way} than forecast"
        )
        if abs(worst.extra_fall) < WILDEST_FALL:
            return quick, [
                Finding(
                    "update", "ok", f"{text}, so the ladder's curve can be used.", code="update_ok"
                )
            ]
        remedy = f"Check its schedule, and that the evaluation is the ladder's; then add {option('refit', True)}."
        text += ", so the ladder's curve may not describe the rest of it either."
        return quick, [Finding("update", "problem", text, remedy, code="surprising_log")]
    sampled, plans, knots = [], [one.plan for one in examined], [one.knots for one in examined]
    for index in np.flatnonzero(weights.sum(axis=1) > 1e-6):
        sampled.append(
            resample(fit.components[index], curves[index], weights[index], seen, fit.seed)
        )
        curves[index] = replace(
            PriorCurve.of(sampled[-1], curves[index].weight, plans, knots), refitted=True
        )
    # The new draws have seen the whole log, so they cannot say what was known earlier.
    pairs = zip(update(curves, weights, seen, rng), quick, strict=True)
    updates = [
        replace(new, history=np.hstack([old.history[:, :-1], new.history[:, -1:]]))
        for new, old in pairs
    ]
    done = Finding(
        "update",
        "ok",
        "The parameters were sampled again, with the log among the data.",
        code="refitted",
    )
    return updates, [done, *problems(sampler_findings(replace(fit, components=tuple(sampled))))]


def frame(rows: list[Row], columns: Sequence[str]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=list(columns))
    return table.assign(
        **{name: _whole(table[name]) for name in columns if name.endswith(("step", "evaluations"))}
    )


def _checkpoints(
    fit: Fit, updates: list[Updated], intervals: Intervals, rng: np.random.Generator
) -> tuple[pd.DataFrame, xr.Dataset]:
    """The table, and draws at its checkpoints that are still to come."""
    parts, curves, losses = [], [], []
    for updated in updates:
        live, knots = updated.run.live, updated.run.knots
        tokens, steps_at = live.checkpoints["tokens"].to_numpy(), live.step_map.steps_at
        # A step is rounded, and may count from 0, so a checkpoint one step on is the same one.
        ahead = (tokens > live.reached) & ~(steps_at(tokens) <= steps_at(live.reached) + 1)
        curve = updated.curve(tokens[ahead])
        curves.append(updated.loss(curve))
        losses.append(updated.measured(curve, rng))
        # The past can have a hundred thousand rows, so there the quantiles are interpolated instead of the draws.
        past = knots[: np.searchsorted(knots, tokens[~ahead].max(initial=0)) + 1]
        at_knots = summarise(updated.measured(updated.curve(past), rng), intervals)
        columns = {
            name: np.interp(np.log(tokens), np.log(past), values)
            for name, values in at_knots.items()
        }
        for name, values in summarise(losses[-1], intervals).items():
            columns[name][ahead] = values
        columns |= _cooled(fit, updated, tokens, columns) | {"ahead": ahead}
        parts.append(
            _places(live, tokens, live.checkpoints["step"], columns).set_axis(
                live.checkpoints.index
            )
        )
    table = pd.concat(parts)
    order = np.argsort(table.index[table["ahead"]], kind="stable")
    table = table.sort_index(kind="stable", ignore_index=True)
    table = table.drop(columns="step") if table["step"].isna().all() else table
    to_come = table[table.pop("ahead")].filter(["run", "tokens", "progress", "step"])
    return table, _dataset(to_come, np.hstack(curves)[:, order], np.hstack(losses)[:, order])


def _cooled(
    fit: Fit, updated: Updated, tokens: np.ndarray, loss: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Where a cooldown from each place would end: the `loss` there, less the gain that the fit expects."""
    plan, knots = updated.run.plan, updated.run.knots
    if not all(set(RATES) & set(member.model.law.reads) for member in fit.components):
        return {}
    runs, gains = plan.at_checkpoints(knots), []
    for member, weight in fit.weighted:
        count, points = max(round(weight * FEW_DRAWS), 1), member.points(runs)
        # As after a change of plan, the ladder's correction for this run's own schedule goes on applying.
        cooled = replace(cooled_points(member.model.data.scaling, runs), outline=points.outline)
        gains.append(
            np.subtract(*np.hsplit(member.predict(Points.join([cooled, points]), count).mean, 2))
        )
    gain, spread = (
        np.interp(tokens, knots, summary(np.vstack(gains), axis=0))
        for summary in (np.median, np.std)
    )
    reach, middle = Z_90 * np.hypot(spread, CHANGE_ERROR * gain), loss["median"] * np.exp(gain)
    down, up = (
        np.hypot(np.log(loss[name] / loss["median"]), reach) for name in ("lower_90", "upper_90")
    )
    ends = {
        "cooled_median": middle,
        "cooled_lower_90": middle * np.exp(-down),
        "cooled_upper_90": middle * np.exp(up),
    }
    return {name: updated.loss(np.log(values)) for name, values in ends.items()}


def cooled_now(tracking: Tracking, run: str) -> dict[str, float]:
    """The `cooled_` columns at a run's latest evaluation; none where the law knows no learning rate."""
    now = tracking.outlook[tracking.outlook["run"] == run][:1]
    loss = {name: now[name].to_numpy() for name in ("median", "lower_90", "upper_90")}
    cooled = _cooled(tracking.fit, tracking._updates[run], now["tokens"].to_numpy(), loss)
    return {name: float(values[0]) for name, values in cooled.items()}


def _finals(
    updates: list[Updated], intervals: Intervals, rng: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The end of each run as it will be measured, the same without offsets, and how that moved with each reading."""
    measured, real, history = list[Row](), list[Row](), []
    for updated in updates:
        run, noise = updated.run, updated.noise * rng.standard_normal(updated.noise.shape)
        for rows, offsets in ((measured, True), (real, False)):
            end = updated.loss(updated.curve(np.array([run.plan.total]), offsets=offsets) + noise)
            rows.append(
                {"run": run.plan.name, "tokens": run.plan.total} | summarise(end[:, 0], intervals)
            )
        latest = run.live.evaluations.iloc[[run.readings.members[index][-1] for index in run.used]]
        columns = summarise(updated.loss(updated.history + noise), intervals)
        history.append(_places(run.live, latest["tokens"].to_numpy(), latest["step"], columns))
    return pd.DataFrame(measured), pd.DataFrame(real), pd.concat(history, ignore_index=True)


def _outlook(updated: Updated, rng: np.random.Generator) -> pd.DataFrame:
    """The forecast from now to the end, wherever the checkpoints are, and on both sides of each event."""
    tokens = updated.run.live.way_ahead(PLACES_AHEAD)
    events = np.array([term.tokens for term in updated.run.terms if term.tokens > tokens[0]])
    tokens = np.unique(np.r_[tokens, events, events * (1 - 1e-9)])
    # One draw of noise for all places keeps the edges of a plotted band smooth.
    loss = updated.loss(
        updated.curve(tokens) + updated.noise * rng.standard_normal(updated.noise.shape)
    )
    return _places(updated.run.live, tokens, None, summarise(loss))


def _places(
    live: LiveRun,
    tokens: np.ndarray,
    steps: pd.Series | None = None,
    columns: Mapping[str, np.ndarray] | None = None,
) -> pd.DataFrame:
    steps = pd.Series(live.step_map.steps_at(tokens)) if steps is None else steps
    places = {"tokens": tokens, "progress": tokens / live.plan.total, "step": _whole(steps).array}
    return pd.DataFrame(
        {"run": pd.array([live.plan.name] * len(tokens), dtype="str"), **places, **(columns or {})}
    )


def _dataset(places: pd.DataFrame, curve: np.ndarray, loss: np.ndarray) -> xr.Dataset:
    return xr.Dataset(
        {"curve": (("draw", "checkpoint"), curve), "loss": (("draw", "checkpoint"), loss)},
        coords={name: ("checkpoint", column.to_numpy()) for name, column in places.items()},
    )


def _dated(table: pd.DataFrame, runs: list[LiveRun]) -> pd.DataFrame:
    if not any(run.calendar for run in runs):
        return table
    dates, tokens = np.full(len(table), None), table["tokens"].to_numpy(float)
    for run in runs:
        if (
            run.calendar
            and (own := (table["run"] == run.plan.name).to_numpy() & np.isfinite(tokens)).any()
        ):
            dates[own] = run.calendar.dates(tokens[own])
    return table.assign(date=dates)


def _whole(steps: pd.Series) -> pd.Series:
    return steps.astype(float).round().astype("Int64")
