"""Track a live run against a saved forecast."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from os import PathLike
from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd

from bayes_forecast.checks import quick_findings, sampler_findings
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, require_fit
from bayes_forecast.intervals import as_intervals
from bayes_forecast.notes import Finding, problems
from bayes_forecast.prediction.run_plan import REPLANNABLE
from bayes_forecast.readers import Columns, Source, Where, read_live
from bayes_forecast.record import Issued
from bayes_forecast.results import warns
from bayes_forecast.runs.runset import LiveLog, RunSet
from bayes_forecast.sentences import tracking as say
from bayes_forecast.threads import single_threaded
from bayes_forecast.tracking import alarms, tables
from bayes_forecast.tracking.alignment import LiveRun, Options, align, alignment_notes
from bayes_forecast.tracking.delivery import Delivery, deliver
from bayes_forecast.tracking.examination import examine
from bayes_forecast.tracking.logs import LiveSource, Logs, Watches, with_context
from bayes_forecast.tracking.options import require_possible
from bayes_forecast.tracking.result import Tracking
from bayes_forecast.tracking.silence import Clock
from bayes_forecast.tracking.small_print import alarm_findings, run_notes
from bayes_forecast.tracking.standing import STANDING_COLUMNS, standing_row
from bayes_forecast.tracking.update import Updated, refitted, update
from bayes_forecast.tracking.watches import is_throughput

SURPRISING_FALL = 4.0  # a judgement, in standard deviations: many, since the tails are heavy
_FIT_FINDINGS: WeakKeyDictionary[Fit, list[Finding]] = WeakKeyDictionary()


@warns
def track(
    fit: Fit,
    live: LiveSource,
    *,
    metric: str | None = None,
    same_metric: bool = False,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    watch: Watches = None,
    events: Source | None = None,
    since: float | str | None = None,
    stale_after_hours: float | str | None = None,
    as_of: date | str | None = None,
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
    options: Mapping[str, str] | None = None,
    tokens_per_day: float | str | None = None,
    start_date: date | str | None = None,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    notify: str | None = None,
    publish: str | Iterable[str] = (),
    follow: bool | Callable[[Tracking], object] = False,
    poll_seconds: float | str | None = None,
) -> Tracking:
    """Judge a live log against the forecast that a fit carries, and update that forecast.

    Parameters
    ----------
    fit : Fit
        With a forecast as issued: `forecast(...).fit`, or the result of `load`.
    live : path, pandas.DataFrame, or a list of a run's launches
    metric, same_metric, perplexity
        The log's column; that one of another name is the fit's metric; that it is a perplexity.
    columns, where : dict, optional
        As for `read_ladder`, of the log.
    watch : str or several, optional
        Other metrics of the log, which are screened for spikes, NaN, divergence and silence, and
        throughput for a fall.
    events : path or pandas.DataFrame, optional
        With `step`, `event` and `kind`: "note", "training" or "measurement".
    since : float, optional
        Alarms that began before this step are acknowledged, unless they have grown since.
    stale_after_hours : float, optional
        How long the log may be silent; by default three of its usual gaps, and at least an hour.
    as_of : date or str, optional
        Say what was known at the end of that day, or at that time.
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
    options : dict, optional
        Your own rows for the table of options: by name, the phases from now on.
    tokens_per_day, start_date : optional
        The run's pace and first day, in place of the log's timestamps and the saved calendar.
    out : str or path, optional
        A folder for the report, the tables and the journal.
    overwrite : bool
        Replace files there that an earlier `track` did not write.
    notify : str, optional
        A webhook to tell when the status changes; by default `BAYES_FORECAST_NOTIFY`.
    publish : str or several
        "tensorboard:DIR", "wandb:ENTITY/PROJECT", "mlflow:URI" or "prometheus:FILE".
    follow : bool or callable
        Poll the log until the run ends. A callable is given each new result.
    poll_seconds : float, optional
        The wait between polls; by default 60.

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
    issued_forecast(fit)
    delivery = Delivery.of(
        out=out,
        overwrite=overwrite,
        notify=notify,
        publish=publish,
        follow=follow,
        poll_seconds=poll_seconds,
        as_of=as_of,
        stale_after_hours=stale_after_hours,
    )
    settings = settings_of(
        since=since,
        refit=refit,
        intervals=intervals,
        batch_tokens=batch_tokens,
        hero=hero,
        replan_from=replan_from,
        phases=phases,
        total_tokens=total_tokens,
        schedule=schedule,
        final_lr_fraction=final_lr_fraction,
        decay_fraction=decay_fraction,
        options=options,
        tokens_per_day=tokens_per_day,
        start_date=start_date,
    )

    def read(until: float | None) -> Logs:
        reading: dict[str, Any] = {"perplexity": perplexity, "until": until}
        reading |= {"columns": columns, "where": where}
        if isinstance(live, LiveLog):
            log = live
        else:
            log = read_live(live, metric=metric, expected=fit.metric, **reading)
        if log.metric != fit.metric and not same_metric:
            raise InputError(
                f"The live log has {log.metric!r}, and the fit is of {fit.metric!r}. If both are "
                f"the same evaluation, confirm it with {option('same_metric', True)}; otherwise "
                f"choose the right one with {option('metric')}.",
                "other_metric",
            )
        return with_context({fit.metric: log}, live, watch, events, hero, reading)

    return deliver(read, lambda logs, clock: judge(fit, logs, clock, settings), delivery)


def issued_forecast(fit: Fit) -> Issued:
    issued = require_fit(fit, "track").issued
    if not issued:
        raise InputError(
            "This fit holds no forecast to track. Use forecast(fit, ...).fit, or the fit.nc that "
            "it saves.",
            "no_forecast",
        )
    return issued


def settings_of(**keywords: Any) -> Options:
    """Those of `track`'s keywords that say how to judge a log."""
    changes = {name: keywords.pop(name, None) for name in ("phases", *REPLANNABLE)}
    return Options(
        changes={name: value for name, value in changes.items() if value is not None},
        intervals=as_intervals(keywords.pop("intervals", ())),
        own_plans=keywords.pop("options", None) or {},
        **keywords,
    )


def judge(fit: Fit, logs: Logs, clock: Clock, settings: Options) -> Tracking:
    """The result for the one tracked metric of `logs`. This reads and writes nothing."""
    issued = issued_forecast(fit)
    (log,) = logs.tracked.values()
    options = replace(settings, events=logs.events, hero=logs.hero, clock=clock)
    widths = options.intervals
    runs = align(fit, issued, log, logs.watched, options)
    require_possible(runs, options.own_plans)

    findings = [finding for run in runs for finding in run.findings]
    warnings = [] if fit.main.model.data.scaling.has_curves else [say.NO_CURVES]
    assumptions = [note for one in (log, *logs.watched) for note in one.notes]
    assumptions += alignment_notes(fit, log, runs, options)
    assumptions += [say.watched(one.metric, is_throughput(one.metric)) for one in logs.watched]
    raised, standings, declared = [], [], []
    with single_threaded():
        updates, update_findings = _updated(fit, runs, options)
        for updated in updates:
            own_alarms = alarms.alarm_rows(fit, issued, updated, log.metric)
            standing = standing_row(fit, issued, updated, own_alarms, log.metric)
            warned, assumed = run_notes(fit, updated, standing)
            if len(runs) > 1:
                warned = [note.of(standing["run"]) for note in warned]
                assumed = [note.of(standing["run"]) for note in assumed]
            raised += own_alarms
            standings.append(standing)
            findings += alarm_findings(own_alarms)
            declared += alarms.event_rows(updated)
            warnings += warned
            assumptions += assumed
        raised.sort(key=lambda alarm: alarm["tokens"])
        found = {
            "final": tables.final(updates, widths),
            "final_without_offsets": tables.final(updates, widths, offsets=False),
            "standing": tables.frame(standings, STANDING_COLUMNS),
            "alarms": tables.frame(raised, alarms.ALARM_COLUMNS),
            "events": tables.frame(declared, alarms.EVENT_COLUMNS),
            "evaluations": pd.concat([run.evaluations for run in runs], ignore_index=True),
        }
    return Tracking(
        fit=fit,
        **{name: tables.dated(one, runs) for name, one in found.items()},
        findings=(*findings, *update_findings, *_fit_findings(fit)),
        warnings=tuple(warnings),
        assumptions=tuple(dict.fromkeys(assumptions)),
        _updates={updated.run.plan.name: updated for updated in updates},
        _settings=options,
        _logged_as=log.metric,
    )


def _fit_findings(fit: Fit) -> list[Finding]:
    """They do not depend on the log, and a monitor asks at every evaluation."""
    if fit not in _FIT_FINDINGS:
        _FIT_FINDINGS[fit] = quick_findings(fit, issued_forecast(fit).hero)
    return _FIT_FINDINGS[fit]


def _updated(
    fit: Fit, runs: list[LiveRun], options: Options
) -> tuple[list[Updated], list[Finding]]:
    """The runs' updated forecasts, and whether to trust the update."""
    examined = examine(fit, runs)
    quick = update(fit, examined, options.draws)
    if not any(len(run.used) for run in examined):
        return quick, [say.NO_EVALUATIONS]
    if not options.refit:
        worst = max(examined, key=lambda run: abs(run.extra_fall))
        is_surprising = abs(worst.extra_fall) >= SURPRISING_FALL
        return quick, [say.fall_finding(worst.plan.name, worst.extra_fall, is_surprising)]
    updates, sampled = refitted(fit, quick)
    sampler = sampler_findings(replace(fit, components=tuple(sampled)))
    return updates, [say.SAMPLED_AGAIN, *problems(sampler)]
