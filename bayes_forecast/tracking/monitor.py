"""Track a run from inside its training loop."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import Row
from bayes_forecast.notes import listed
from bayes_forecast.readers import Source
from bayes_forecast.runs.runset import LiveLog, RunSet
from bayes_forecast.sentences import tracking as say
from bayes_forecast.storage import load_one
from bayes_forecast.tracking import alerts
from bayes_forecast.tracking.delivery import LOGGER, RETRIED, entry_of, recorded
from bayes_forecast.tracking.journal import Journal, append_line, read_lines
from bayes_forecast.tracking.logs import Logs, with_context
from bayes_forecast.tracking.result import Tracking, figures
from bayes_forecast.tracking.silence import Clock
from bayes_forecast.tracking.tracking import issued_forecast, judge, settings_of

EVALUATIONS = "evaluations.jsonl"
MONITOR_DRAWS = 1000  # a judgement: the median is then good to 1% of the 90% interval
PREFIX = "forecast/"
_PLACES = ("step", "tokens", "timestamp")


class Update(dict[str, float]):
    """The numbers for a logger, under names such as "forecast/final_median".

    Attributes
    ----------
    status : str
        As `Tracking.status`, or "unknown" if the evaluation could not be judged.
    text : str
        The three lines that `track` prints.
    """

    def __init__(
        self, status: str = "", text: str = "", numbers: Mapping[str, float] | None = None
    ):
        super().__init__(numbers or {})
        self.status = status
        self.text = text


class Monitor:
    """Judge each evaluation as the training loop makes it.

    Parameters
    ----------
    fit : path or Fit
        The `fit.nc` of a forecast of one run.
    out : str or path, optional
        A folder for the evaluations and the journal, from which a restarted job goes on. By
        default it is beside the file: `fit.monitor` for `fit.nc`. For a `Fit`, there is none.
    notify : str, optional
        A webhook to tell when the status changes; by default `BAYES_FORECAST_NOTIFY`.
    metric : str, optional
        One metric of a file that has several.
    events, hero : optional
        As for `track`. Files are read again at every update.
    **keywords
        Those of `track` that describe the run, such as `batch_tokens` and `since`.

    Attributes
    ----------
    status : str
        That of the latest update.
    tracking : Tracking or None
        The whole of the latest result.

    Examples
    --------
    >>> monitor = bf.Monitor("hero/fit.nc", out="monitor/")
    >>> update = monitor.update(step=3000, loss=2.73)
    >>> update.status, update["forecast/open_alarms"]
    ('too early to judge', 0.0)
    """

    def __init__(
        self,
        fit: str | PathLike[str] | Fit,
        *,
        out: str | PathLike[str] | None = None,
        notify: str | None = None,
        metric: str | None = None,
        events: Source | None = None,
        hero: Source | RunSet | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(fit, Fit):
            path = Path(fit).expanduser()
            fit = load_one(path, metric)
            path = path / "fit.nc" if path.is_dir() else path
            name = "monitor" if metric is None else f"{metric.replace('/', '_')}.monitor"
            out = path.with_suffix(f".{name}") if out is None else out
        runs = list(issued_forecast(fit).hero.plans.index)
        if len(runs) > 1:
            text = f"A monitor follows one run, and this plan has {listed(runs)}. Forecast one."
            raise InputError(text, "several_runs")
        if notify and out is None:
            text = f"Alerts come from the journal. Give {option('out')} too."
            raise InputError(text, "conflicting_options")
        self.status = "too early to judge"
        self.tracking: Tracking | None = None
        self._fit = fit
        _ = fit.components  # a fit of another revision is refitted now, and not in the loop
        self._run = runs[0]
        self._events = events
        self._hero = hero
        self._settings = settings_of(**keywords, draws=MONITOR_DRAWS)
        self._webhook = alerts.webhook(notify)
        self._rows: list[Row] = []
        self._journal = None if out is None else Journal(Path(out).expanduser().absolute())
        if self._journal:
            for row, _ in read_lines(self._journal.path.with_name(EVALUATIONS)):
                if row:
                    self._add(row)
            if self._journal.latest:
                self.status = self._journal.latest["status"]
        self._context = self._read_context()  # a wrong path is refused before the loop
        self._told = alerts.last_told(self._journal) if self._journal else None
        self._is_telling_directly = False
        self._complaints: set[str] = set()

    def update(
        self,
        *,
        step: SupportsFloat,
        loss: SupportsFloat,
        tokens: SupportsFloat | None = None,
        **watched: SupportsFloat,
    ) -> Update:
        """Add an evaluation, and judge the run. This never raises.

        A step that is not past the last one is a rollback, and voids the evaluations from it on.

        Parameters
        ----------
        step, loss : number or tensor
        tokens : number, optional
            Trained so far, where the plan's batch size does not tell.
        **watched
            Other metrics to watch, such as `grad_norm` or `tokens_per_sec`.

        Returns
        -------
        dict of str to float
            With the attributes `status` and `text`.
        """
        try:
            row = {"step": _number("step", step), "loss": _number("loss", loss)}
            if not 0 <= row["step"] < math.inf:
                raise InputError(f"The step is {step}.", "bad_value")
            row |= self._extras({"tokens": tokens, **watched})
            update = self._judged(row | {"timestamp": time.time()})
        except Exception as problem:  # whatever goes wrong here, the training goes on
            update = Update("unknown", say.monitor_failed(str(problem)), {f"{PREFIX}sick": 1.0})
            LOGGER.warning(update.text)
        self.status = update.status
        return update

    def _extras(self, values: Mapping[str, object]) -> Row:
        """One that is of no use must cost neither this evaluation nor those that follow."""
        row = {}
        for name, value in values.items():
            if value is None:
                continue
            try:
                row[name] = _number(name, value)
            except InputError as problem:
                self._complain(say.monitor_left_out(str(problem)))
        if not 0 < row.get("tokens", 0) < math.inf:
            row.pop("tokens", None)  # then the step tells
        return row

    def _complain(self, text: str) -> None:
        """Once, since it may be so at every evaluation."""
        if text not in self._complaints:
            self._complaints.add(text)
            LOGGER.warning(text)

    def _read_context(self) -> Logs:
        return with_context({}, [], None, self._events, self._hero, {})

    def _judged(self, row: Row) -> Update:
        self._add(row)
        self._keep(row)
        table = pd.DataFrame(self._rows)
        watched = table.columns.difference([*_PLACES, "loss"])
        try:
            self._context = self._read_context()
        except InputError as problem:
            LOGGER.warning(say.monitor_context_stands(str(problem)))
        logs = replace(
            self._context,
            tracked={self._fit.metric: self._log(table, "loss", self._fit.metric)},
            watched=[self._log(table, name, name) for name in watched],
        )
        self.tracking = self._recorded(logs)
        numbers = figures(self.tracking, self._run)
        text = "\n".join(self.tracking._headline())
        return Update(
            self.tracking.status, text, {PREFIX + name: numbers[name] for name in numbers}
        )

    def _add(self, row: Row) -> None:
        while self._rows and self._rows[-1]["step"] >= row["step"]:
            self._rows.pop()
        self._rows.append(row)

    def _keep(self, row: Row) -> None:
        if not self._journal:
            return
        try:
            self._journal.path.parent.mkdir(parents=True, exist_ok=True)
            append_line(self._journal.path.with_name(EVALUATIONS), row)
        except OSError as problem:
            LOGGER.warning(say.monitor_not_kept(problem.strerror or str(problem)))

    def _log(self, table: pd.DataFrame, column: str, metric: str) -> LiveLog:
        """A value that is not positive is a failure, as NaN is. Step 0 has nothing to judge."""
        is_logged = np.array([column in row and row["step"] > 0 for row in self._rows])
        rows = table[is_logged].reindex(columns=[*_PLACES, column])
        values = rows.pop(column)
        rows = rows.rename(columns={"timestamp": "time"})
        rows = rows.assign(run="", loss=values.where(values > 0), logged=True)
        reach = pd.DataFrame({"step": [self._rows[-1]["step"]]}, index=[""])
        return LiveLog(rows, metric, reach=reach)

    def _recorded(self, logs: Logs) -> Tracking:
        clock = Clock()
        tracking = judge(self._fit, logs, clock, self._settings)
        if not self._journal:
            return tracking
        try:
            if self._is_telling_directly:
                with self._journal.held():
                    alerts.skip_to_end(self._journal, self._told)
                self._is_telling_directly = False
            tracking = recorded(tracking, clock, self._journal, self._webhook)
        except InputError as problem:
            LOGGER.warning(say.monitor_not_kept(str(problem)))
            self._tell_directly(entry_of(tracking, clock, self._journal))
        else:
            self._told = alerts.last_told(self._journal)
        for note in tracking.warnings:
            if note.code in RETRIED:
                LOGGER.warning(note)
        return tracking

    def _tell_directly(self, entry: Row) -> None:
        """A full disk stops the journal, and is just when the team must still hear."""
        if not self._webhook:
            return
        self._is_telling_directly = True
        failures = alerts.tell(self._webhook, entry, self._told)
        if failures:
            LOGGER.warning(failures[0])
        else:
            self._told = entry["status"]


def _number(name: str, value: Any) -> float:
    """From a number, its text, or an array or tensor that holds one."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} is not a single number.", "bad_value") from None
