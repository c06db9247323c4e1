"""A tracked run as a result, and the views of it that others take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import Row, interval_levels, records
from bayes_forecast.notes import Finding, Note, problems
from bayes_forecast.prediction.run_plan import ENDED
from bayes_forecast.record import ISSUED_LEVELS
from bayes_forecast.results import Result
from bayes_forecast.sentences import tracking as say
from bayes_forecast.sentences.forecast import plan_text
from bayes_forecast.threads import single_threaded
from bayes_forecast.tracking import tables
from bayes_forecast.tracking.alignment import LiveRun, Options
from bayes_forecast.tracking.anomalies import FAILURES
from bayes_forecast.tracking.dashboards import EDGES, Published
from bayes_forecast.tracking.options import options_table
from bayes_forecast.tracking.standing import SICK, WORST_FIRST, expected_quantiles
from bayes_forecast.tracking.update import Updated

GRAVEST_FIRST = (*FAILURES, "implausible", "stopped", "unreadable")  # before all other alarms


@dataclass(frozen=True, eq=False, repr=False)
class Tracking(Result):
    """A running hero against its forecast. docs/tracking.md has every table's columns.

    Attributes
    ----------
    final, final_without_offsets : pandas.DataFrame
        The end of each run as it will be measured, and without declared changes of measurement.
    standing, alarms, events : pandas.DataFrame
        Where each run stands, what happened to it, and the size of each declared event.
    evaluations : pandas.DataFrame
        The log.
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
    final: pd.DataFrame
    final_without_offsets: pd.DataFrame
    standing: pd.DataFrame
    alarms: pd.DataFrame
    events: pd.DataFrame
    evaluations: pd.DataFrame
    findings: tuple[Finding, ...]
    warnings: tuple[Note, ...]
    assumptions: tuple[str, ...]
    _updates: Mapping[str, Updated]
    _settings: Options
    _logged_as: str
    _journaled: Sequence[Row] | None = None

    # The tables below take most of a call's time, and a monitor in a training loop needs none.

    @property
    def table(self) -> pd.DataFrame:
        """The updated forecast by checkpoint: `forecast.csv`."""
        return self._checkpoints[0]

    @property
    def draws(self) -> xr.Dataset:
        """Joint draws of `curve` and `loss` at the checkpoints that are still to come."""
        return self._checkpoints[1]

    @cached_property
    def outlook(self) -> pd.DataFrame:
        """The updated forecast at even places from now to the end."""
        return tables.dated(tables.outlook(self._updated), self._runs)

    @cached_property
    def history(self) -> pd.DataFrame:
        """The forecast of the end after each evaluation; with a journal, as it was said then."""
        if self._journaled is None:
            return tables.dated(tables.history(self._updated, self._settings.intervals), self._runs)
        types = self._latest_history().dtypes.to_dict()
        return pd.DataFrame(self._journaled, columns=[*types, "said"]).astype(types)

    @cached_property
    def options(self) -> pd.DataFrame:
        """What could be done now, each against continuing: `options.csv`."""
        with single_threaded():
            return options_table(
                self.fit, self._updated, self.alarms, self._logged_as, self._settings
            )

    @cached_property
    def _checkpoints(self) -> tuple[pd.DataFrame, xr.Dataset]:
        with single_threaded():
            table, draws = tables.checkpoints(self.fit, self._updated, self._settings.intervals)
        return tables.dated(table, self._runs), draws.assign_attrs(metric=self.fit.metric)

    @property
    def _updated(self) -> list[Updated]:
        return list(self._updates.values())

    @property
    def open_alarms(self) -> pd.DataFrame:
        """The rows of `alarms` that nothing has explained or undone."""
        return self.alarms[self.alarms["status"] == "open"]

    @property
    def status(self) -> str:
        """The worst standing among the runs, or "alarm" while one is open.

        A log that has stopped, with nothing else wrong, is "stale".
        """
        return min(map(self._status_of, self._updates), key=WORST_FIRST.index)

    @property
    def reliable(self) -> bool:
        """Whether the fit and its update can be trusted; if not, `findings` says why."""
        return not problems(self.findings)

    @property
    def _runs(self) -> list[LiveRun]:
        return [updated.run.live for updated in self._updates.values()]

    @cached_property
    def _rows(self) -> dict[str, dict[str, Row]]:
        """The tables that have a row for each run, by name and run."""
        rows = {}
        for name in ("standing", "final", "final_without_offsets"):
            rows[name] = {row["run"]: row for row in records(getattr(self, name))}
        return rows

    @cached_property
    def _alarms(self) -> list[Row]:
        return records(self.alarms)

    def _row(self, table: str, run: str) -> Row:
        return dict(self._rows[table][run])

    def _alarms_of(self, run: str, *statuses: str) -> list[Row]:
        return [one for one in self._alarms if one["run"] == run and one["status"] in statuses]

    def _status_of(self, run: str) -> str:
        if any(alarm["kind"] != "stopped" for alarm in self._alarms_of(run, "open")):
            return "alarm"
        return self._row("standing", run)["standing"]

    def _has_ended(self) -> bool:
        return all(run.log_end >= ENDED * run.plan.total for run in self._runs)

    def _trackings(self) -> Mapping[str, "Tracking"]:
        return {self.fit.metric: self}

    def _with_trackings(self, trackings: Mapping[str, Self]) -> Self:
        return trackings[self.fit.metric]

    def _latest_history(self) -> pd.DataFrame:
        """The present forecast of each begun run's end, as a row of `history`."""
        parts = []
        for run in self._runs:
            latest = run.evaluations.tail(1)
            end = of_run(self.final_without_offsets, run.plan.name).filter(regex="median|_")
            columns = {name: values.to_numpy()[: len(latest)] for name, values in end.items()}
            parts.append(tables.places(run, latest["tokens"].to_numpy(), latest["step"], columns))
        return tables.dated(pd.concat(parts, ignore_index=True), self._runs)

    def _headline(self) -> list[str]:
        """The status; then for each run where it stands, and where it will end."""
        lines = [say.status_line(self.status, gravest_first(self._alarms), self.reliable)]
        for run in self._updates:
            lines += run_sentences(self, run)
        return lines

    def _answer(self) -> dict[str, object]:
        names = ("standing", "final", "final_without_offsets", "alarms", "events", "history")
        return {
            "metric": self.fit.metric,
            "model": self.fit.model,
            "seed": self.fit.seed,
            "status": self.status,
            "reliable": self.reliable,
            **{name: records(getattr(self, name)) for name in names},
            "checkpoints": records(self.table),
            "options": records(self.options),
        }


def of_run(table: pd.DataFrame, run: str) -> pd.DataFrame:
    return table[table["run"].to_numpy() == run]


def gravest_first(alarms: Sequence[Row]) -> list[Row]:
    """The open alarms by gravity, and then the latest first."""
    raised = [alarm for alarm in reversed(alarms) if alarm["status"] == "open"]
    order = {kind: place for place, kind in enumerate(GRAVEST_FIRST)}
    return sorted(raised, key=lambda alarm: order.get(alarm["kind"], len(order)))


def run_sentences(tracking: Tracking, run: str) -> list[str]:
    """Where a run stands, and where it will end or how it did."""
    metric = tracking.fit.metric
    standing = tracking._row("standing", run)
    stands = say.standing_sentence(standing, metric, tracking._status_of(run) in SICK)
    lasting = tracking._alarms_of(run, "open", "acknowledged")
    kinds = {alarm["kind"] for alarm in lasting if alarm["metric"] == tracking._logged_as}
    if standing["ended"]:
        return [stands, say.outcome_sentence(standing, metric)]
    final = tracking._row("final", run)
    if "implausible" in kinds:
        return [stands, say.NO_END]
    if standing["standing"] == "stale":
        final["date"] = None  # the pace is unknown
    is_failed = not kinds.isdisjoint(FAILURES)
    events = of_run(tracking.events, run)
    to_come = int(((events["kind"] == "measurement") & (events["status"] == "to come")).sum())
    return [stands, say.end_sentence(final, metric, hero_text(tracking, run), is_failed, to_come)]


def hero_text(tracking: Tracking, run: str) -> str:
    plan = tracking._updates[run].run.plan
    text = plan_text(plan.current)
    return say.replanned(text) if plan.change else text


def issued_table(tracking: Tracking, run: str) -> pd.DataFrame:
    """A run's forecast as it was issued, at its checkpoints in order."""
    issued = tracking.fit.issued
    assert issued
    checkpoints = issued.hero.checkpoints.assign(**_interval_columns(issued.quantiles))
    return of_run(checkpoints, run).sort_values("tokens")


def expected_table(tracking: Tracking, run: str, tokens: np.ndarray) -> pd.DataFrame:
    """What a run is judged against at these tokens; NaN where nothing was stored."""
    issued = tracking.fit.issued
    assert issued
    expected = expected_quantiles(tracking.fit, issued, tracking._updates[run].run.plan, tokens)
    return pd.DataFrame({"tokens": tokens, **_interval_columns(expected)})


def _interval_columns(quantiles: np.ndarray) -> dict[str, np.ndarray]:
    levels = interval_levels()
    return {name: quantiles[np.abs(ISSUED_LEVELS - levels[name]).argmin()] for name in levels}


def future_draws(tracking: Tracking, run: str, count: int = 400) -> xr.Dataset:
    """Joint draws of `curve` and `loss` at even places from the latest evaluation to the end."""
    updated = tracking._updates[run]
    live = updated.run.live
    tokens = np.linspace(live.way_ahead(count)[0], live.plan.total, count)
    where = tables.dated(tables.places(live, tokens), [live])
    return tables.dataset(where.astype({"step": float}), *updated.draws(tokens))


def figures(tracking: Tracking, run: str) -> dict[str, float]:
    """A run's present state as the numbers of `sentences.tracking.FIGURES` that are known."""
    final = tracking._row("final", run)
    values = tracking._row("standing", run) | {f"final_{edge}": final[edge] for edge in EDGES}
    values["sick"] = tracking._status_of(run) in SICK
    values["open_alarms"] = len(tracking._alarms_of(run, "open"))
    return {name: float(values[name]) for name in say.FIGURES if values[name] is not None}


def published(tracking: Tracking) -> list[Published]:
    """Each run as dashboards show it."""
    issued = tracking.fit.issued
    assert issued
    runs = []
    for live in tracking._runs:
        name = live.plan.name
        # The checkpoints come last, so that they stand where the outlook has the same step.
        updated = pd.concat([of_run(tracking.outlook, name), of_run(tracking.table, name)])
        is_past = updated["tokens"] <= live.reached
        runs.append(
            Published(
                run=name,
                metric=tracking._logged_as,
                issued_on=issued.date,
                issued=_by_step(issued_table(tracking, name), live),
                past=_by_step(updated[is_past], live),
                ahead=_by_step(updated[~is_past], live).loc[_steps(live, live.reached) + 1 :],
                final=_by_step(of_run(tracking.history, name), live),
                statuses={status: status == tracking._status_of(name) for status in WORST_FIRST},
                figures=figures(tracking, name),
            )
        )
    return runs


def _steps(live: LiveRun, tokens: np.ndarray | float) -> np.ndarray:
    """A log without steps has tokens for its axis."""
    steps = live.step_map.steps_at(tokens) if live.step_map else np.round(tokens)
    return steps.astype(np.int64)


def _by_step(table: pd.DataFrame, live: LiveRun) -> pd.DataFrame:
    """The band, with the last row for each step."""
    band = table[list(EDGES)].set_axis(_steps(live, table["tokens"].to_numpy(float)))
    return band[~band.index.duplicated(keep="last")].sort_index()
