"""Track a live run against a saved forecast."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.checks import quick_findings, sampler_findings
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, require_fit
from bayes_forecast.forecasting import plan_text
from bayes_forecast.intervals import as_intervals, records
from bayes_forecast.notes import Finding, Note, problems
from bayes_forecast.readers import Source, read_events, read_live
from bayes_forecast.results import Result, warns
from bayes_forecast.runs.runset import LiveLog, RunSet
from bayes_forecast.sentences import tracking as say
from bayes_forecast.threads import single_threaded
from bayes_forecast.tracking import alarms, tables
from bayes_forecast.tracking.alignment import LiveRun, Options, align, alignment_notes
from bayes_forecast.tracking.examination import examine
from bayes_forecast.tracking.forks import cooled_now as cooled_from_now
from bayes_forecast.tracking.small_print import run_notes
from bayes_forecast.tracking.standing import STANDING_COLUMNS, WORST_FIRST, standing_row
from bayes_forecast.tracking.update import Updated, refitted, update

type LiveSource = Source | Sequence[Source] | LiveLog

SURPRISING_FALL = 5.0  # a judgement, in standard deviations: many, since the tails are heavy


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
        Where each run stands, what happened to it, and the size of each declared event.
    history, outlook, evaluations : pandas.DataFrame
        The forecast of the end after each evaluation, the way from now to the end, and the log.
    fit : Fit
        The one that was given.
    findings, warnings, assumptions
        Whether to trust it, what to look into, and what was assumed. Each has a `code`.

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
        if len(self.open_alarms):
            return "alarm"
        return min(self.standing["standing"], key=WORST_FIRST.index)

    @property
    def reliable(self) -> bool:
        """Whether the fit and its update can be trusted; if not, `findings` says why."""
        return not problems(self.findings)

    def _headline(self) -> list[str]:
        said = []
        for run in self._updates:
            for part in run_sentences(self, run):
                said += part
        return said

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
    hero: Source | RunSet | None = None,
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
    live : path, pandas.DataFrame, or a list of a run's launches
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
        A step, and what holds from there on. Without that step, `phases` are the whole run's.
    tokens_per_day, start_date : optional
        The run's pace and first day, in place of the log's timestamps and the saved calendar.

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
    issued = require_fit(fit, "track").issued
    if not issued:
        raise InputError(
            "This fit holds no forecast to track. Use forecast(fit, ...).fit, or the fit.nc that "
            "it saves.",
            "no_forecast",
        )
    widths = as_intervals(intervals)
    log, watched = _open_log(fit, live, metric, same_metric, perplexity, watch)
    changes = {
        "phases": phases,
        "total_tokens": total_tokens,
        "schedule": schedule,
        "final_lr_fraction": final_lr_fraction,
        "decay_fraction": decay_fraction,
    }
    options = Options(
        events=None if events is None else read_events(events),
        since=since,
        batch_tokens=batch_tokens,
        hero=hero,
        replan_from=replan_from,
        changes={name: value for name, value in changes.items() if value is not None},
        tokens_per_day=tokens_per_day,
        start_date=start_date,
    )
    runs = align(fit, issued, log, watched, options)

    findings = [finding for run in runs for finding in run.findings]
    warnings = [] if fit.main.model.data.scaling.has_curves else [say.NO_CURVES]
    assumptions = [note for one in (log, *watched) for note in one.notes]
    assumptions += alignment_notes(fit, log, runs, options)
    raised, standings, declared = [], [], []
    with single_threaded():
        updates, update_findings = _updated(fit, runs, refit)
        table, draws = tables.checkpoints(fit, updates, widths)
        for updated in updates:
            own_alarms = alarms.alarm_rows(updated, log.metric)
            standing = standing_row(fit, issued, updated, own_alarms, log.metric)
            warned, assumed = run_notes(fit, updated, standing)
            if len(runs) > 1:
                warned = [note.of(standing["run"]) for note in warned]
                assumed = [note.of(standing["run"]) for note in assumed]
            raised += own_alarms
            standings.append(standing)
            declared += alarms.event_rows(updated)
            warnings += warned
            assumptions += assumed
        raised.sort(key=lambda alarm: alarm["tokens"])
        found = {
            "table": table,
            "final": tables.final(updates, widths),
            "final_without_offsets": tables.final(updates, widths, offsets=False),
            "standing": tables.frame(standings, STANDING_COLUMNS),
            "history": tables.history(updates, widths),
            "outlook": tables.outlook(updates),
            "alarms": tables.frame(raised, alarms.ALARM_COLUMNS),
            "events": tables.frame(declared, alarms.EVENT_COLUMNS),
            "evaluations": pd.concat([run.evaluations for run in runs], ignore_index=True),
        }
    return Tracking(
        fit=fit,
        draws=draws.assign_attrs(metric=fit.metric),
        **{name: tables.dated(one, runs) for name, one in found.items()},
        findings=(*findings, *update_findings, *quick_findings(fit, issued.hero)),
        warnings=tuple(warnings),
        assumptions=tuple(dict.fromkeys(assumptions)),
        _updates={updated.run.plan.name: updated for updated in updates},
    )


def future_draws(tracking: Tracking, run: str, count: int = 400) -> xr.Dataset:
    """Joint draws of `curve` and `loss` at even places from the latest evaluation to the end."""
    updated = tracking._updates[run]
    live = updated.run.live
    tokens = np.linspace(live.way_ahead(count)[0], live.plan.total, count)
    where = tables.dated(tables.places(live, tokens), [live])
    return tables.dataset(where.astype({"step": float}), *updated.draws(tokens))


def cooled_now(tracking: Tracking, run: str) -> dict[str, float]:
    """The `cooled_` columns at a run's latest evaluation, if the law knows the learning rate."""
    return cooled_from_now(tracking.fit, list(tracking._updates.values()))[run]


def run_sentences(tracking: Tracking, run: str) -> tuple[list[str], list[str], list[str]]:
    """A run's open alarms, the gravest first; its standing; and its end, unless that has come."""
    metric = tracking.fit.metric
    (standing,) = records(tracking.standing[tracking.standing["run"] == run])
    (final,) = records(tracking.final[tracking.final["run"] == run])
    raised = records(tracking.open_alarms[tracking.open_alarms["run"] == run])
    raised.sort(key=lambda alarm: (alarm["kind"] not in alarms.FAILURES, -alarm["tokens"]))
    end = [] if standing["ended"] else [say.end_sentence(final, metric, hero_text(tracking, run))]
    return say.alarm_sentences(raised), [say.standing_sentence(standing, metric, bool(raised))], end


def hero_text(tracking: Tracking, run: str) -> str:
    plan = tracking._updates[run].run.plan
    text = plan_text(plan.current)
    return say.replanned(text) if plan.change else text


def _open_log(
    fit: Fit,
    live: LiveSource,
    metric: str | None,
    same_metric: bool,
    perplexity: bool,
    watch: str | LiveLog | None,
) -> tuple[LiveLog, list[LiveLog]]:
    """The log of the fit's metric, and those of the watched ones."""
    if isinstance(live, LiveLog):
        log = live
    else:
        log = read_live(live, metric=metric, expected=fit.metric, perplexity=perplexity)
    if log.metric != fit.metric and not same_metric:
        raise InputError(
            f"The live log has {log.metric!r}, and the fit is of {fit.metric!r}. If both are the "
            f"same evaluation, confirm it with {option('same_metric', True)}; otherwise choose "
            f"the right one with {option('metric')}.",
            "other_metric",
        )
    if watch is None:
        return log, []
    watched = watch if isinstance(watch, LiveLog) else read_live(live, metric=watch)
    if watched.metric == log.metric:
        raise InputError(
            f"{log.metric!r} is tracked already. Give {option('watch')} another metric, such as "
            "the training loss.",
            "conflicting_options",
        )
    return log, [watched]


def _updated(fit: Fit, runs: list[LiveRun], refit: bool) -> tuple[list[Updated], list[Finding]]:
    """The runs' updated forecasts, and whether to trust the update."""
    examined = examine(fit, runs)
    quick = update(fit, examined)
    if not any(len(run.used) for run in examined):
        return quick, [say.NO_EVALUATIONS]
    if not refit:
        worst = max(examined, key=lambda run: abs(run.extra_fall))
        is_surprising = abs(worst.extra_fall) >= SURPRISING_FALL
        return quick, [say.fall_finding(worst.plan.name, worst.extra_fall, is_surprising)]
    updates, sampled = refitted(fit, quick)
    sampler = sampler_findings(replace(fit, components=tuple(sampled)))
    return updates, [say.SAMPLED_AGAIN, *problems(sampler)]
