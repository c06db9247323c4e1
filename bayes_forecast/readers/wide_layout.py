"""Tells a table that has a column for each run from any other, and finds its launches."""

import re
from collections import Counter
from statistics import median_low

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import counted, listed
from bayes_forecast.readers.cells import Cells
from bayes_forecast.readers.launches import Launch
from bayes_forecast.readers.layout import LongLayout, any_of, check_range, reach_of, taken
from bayes_forecast.readers.names import (
    fold,
    is_loss,
    is_measured,
    is_perplexity,
)
from bayes_forecast.readers.privacy import shown_column, shown_names
from bayes_forecast.readers.table import (
    LeftOut,
    Table,
    check_run_count,
)
from bayes_forecast.readers.wanted import NothingLoggedError, Wanted, how_to_name

type Layout = LongLayout | WideLayout

_MOST_RATIO = 5  # a judgement: between the typical losses of runs that stand side by side
_PANEL_COLUMN = re.compile(r"(?P<run>.+) - (?P<metric>.+?)(?P<band>__MIN|__MAX)?", re.S)
# Matched against folded names.
_NOT_RUNS = re.compile(
    r"_.*|epoch|(wall)?time(stamp)?|date|index|unnamed\d+"
    r"|.*(acc|accuracy|norm|mfu|throughput|reward|score)"
)


def find_layout(table: Table, wanted: Wanted) -> Layout:
    """Columns lose their folders here, except runs' names, which `shown_names` cuts together."""
    may_be_wide = wanted.reads_metrics and not table.is_log
    if may_be_wide and _is_panel(table, wanted):
        table.rename(_shown_in_panel)
        return WideLayout(table, wanted, _roles(table, wanted), is_panel=True)
    if may_be_wide and _is_headed_by_runs(table, wanted):
        return WideLayout(table, wanted, _roles(table, wanted), is_panel=False)
    table.rename(shown_column)
    return LongLayout(table, wanted, _roles(table, wanted))


def _roles(table: Table, wanted: Wanted) -> dict[str, str]:
    roles = wanted.find_roles(table.origin, table.names)
    if wanted.purpose != "live":
        roles.pop("time", None)
    return roles


def _shown_in_panel(title: str) -> str:
    run, dash, metric = title.rpartition(" - ")
    return run + dash + shown_column(metric)


def _is_headed_by_runs(table: Table, wanted: Wanted) -> bool:
    roles = _roles(table, wanted)
    others = [name for name in table.names if name not in roles.values()]
    has_metric = any(is_loss(name) or wanted.asks_for(name) for name in others)
    may_be_runs = [name for name in others if not _NOT_RUNS.fullmatch(fold(name))]
    axes = set(roles) - {"time"}
    return len(may_be_runs) > 1 and not has_metric and bool(axes) and axes <= {"step", "tokens"}


class WideLayout:
    """One column for each run: W&B's panel export, or a sheet headed by the runs' names."""

    def __init__(
        self, table: Table, wanted: Wanted, roles: dict[str, str], *, is_panel: bool
    ) -> None:
        self.table = table
        self.wanted = wanted
        self.axes: dict[str, str] = {
            role: roles[role] for role in ("step", "tokens", "time") if role in roles
        }
        if not set(self.axes) - {"time"}:
            raise InputError(
                f"{table.origin} is plotted against {table.names[0]!r}, which is neither steps "
                "nor tokens. Export it with one of those as the x axis, or say which it is: "
                f"{how_to_name('step', table.names[0])}.",
                code="no_steps",
            )
        self.is_panel = is_panel
        self.others = [name for name in table.names if name not in roles.values()]
        self.available: list[str] | None = None
        if is_panel:
            matches = filter(None, map(_PANEL_COLUMN.fullmatch, self.others))
            metrics = dict.fromkeys(match["metric"] for match in matches)
            self.available = [name for name in metrics if name != "_step"]
        else:
            check_run_count(table.origin, len(self.others))
        self.unread: list[str] = []

    def launches(self, metrics: list[str]) -> list[Launch]:
        table = self.table
        series = self._series(metrics)
        check_run_count(table.origin, len(series))
        read = [columns[metric] for columns in series.values() for metric in columns]
        cells = Cells(table, [name for role, name in self.axes.items() if role != "time"], read)
        axes = {role: self._axis(cells, role, name) for role, name in self.axes.items()}
        step_name = "" if self.wanted.step_key else self.axes.get("step", "")
        names = shown_names([run for run, _ in series])
        launches = []
        for name, ((_, copy), columns) in zip(names, series.items(), strict=True):
            values = {key: cells.measurements(columns[key]) for key in columns if key in metrics}
            self._count_rows_set_aside({key: columns[key] for key in values})
            is_filled = any_of(map(cells.is_filled, columns.values()), len(table.frame))
            own = taken(axes, is_filled)
            launch = Launch(
                name,
                table,
                table.frame.index.to_numpy()[is_filled],
                own,
                taken(values, is_filled),
                version=f"column {copy + 1}" if names.count(name) > 1 else "",
                is_dated=False,
                reach=reach_of(own, np.ones(is_filled.sum(), bool), self.wanted),
                perplexities=frozenset(filter(is_perplexity, values if self.is_panel else ())),
                step_name=step_name,
                has_wandb_step=self.is_panel and step_name in ("Step", "_step"),
                repeats=self.wanted.repeats,
            )
            launches.append(launch)
        if self.is_panel:
            self._note_averages(cells, read)
        else:
            self._check_are_runs(launches, metrics[0])
        return [launch for launch in launches if len(table.frame)]

    def _series(self, metrics: list[str]) -> dict[tuple[str, int], dict[str, str]]:
        """By run and its number among those of that name, the column of each of its series."""
        series: dict[tuple[str, int], dict[str, str]] = {}
        seen: Counter[str] = Counter()
        distinct = []
        for title in self.table.frame:
            copy = seen[title]
            seen[title] += 1
            distinct.append(f"{title} ({copy + 1})" if copy else title)
            match = _PANEL_COLUMN.fullmatch(title)
            if title not in self.others:
                continue
            if not self.is_panel and not _NOT_RUNS.fullmatch(fold(title)):
                series[title, copy] = {metrics[0]: distinct[-1]}
            if not self.is_panel or not match or match["band"]:
                continue
            if match["metric"] in metrics or is_measured(match["metric"]):
                series.setdefault((match["run"], copy), {})[match["metric"]] = distinct[-1]
        for frame in (self.table.frame, *(frame for _, frame in self.table.set_aside)):
            frame.columns = pd.Index(distinct)
        if self.is_panel:
            return series
        cells = Cells(self.table, [])
        return {key: own for key, own in series.items() if cells.is_filled(own[metrics[0]]).any()}

    def _axis(self, cells: Cells, role: str, name: str) -> np.ndarray:
        if role == "time":
            return cells.times(name)
        values = cells.numbers(name, is_count=role == "step")
        check_range(self.table, role, name, values, self.table.frame.index)
        return values

    def _count_rows_set_aside(self, columns: dict[str, str]) -> None:
        for cause, frame in self.table.set_aside:
            for metric, name in columns.items():
                self.table.left_out.append(LeftOut(cause, frame[name].dropna().index, metric))

    def _note_averages(self, cells: Cells, read: list[str]) -> None:
        averaged = 0
        for name in read:
            bands = (f"{name}__MIN", f"{name}__MAX")
            if set(bands) <= set(self.table.frame):
                averaged += int(np.sum(cells.measurements(bands[0]) < cells.measurements(bands[1])))
        if averaged:
            self.table.note(
                f"In {self.table.origin}, {counted(averaged, 'point')} had a MIN below the MAX: "
                "W&B averaged over a group or a range of steps. The run's link gives the values "
                "as logged.",
                "averaged_export",
            )

    def _check_are_runs(self, launches: list[Launch], metric: str) -> None:
        """Columns on different scales are different measures, not runs."""
        origin = self.table.origin
        values = [launch.metrics[metric] for launch in launches]
        typical = [np.median(own[own > 0]) for own in values if np.any(own > 0)]
        if typical and max(typical) > _MOST_RATIO * median_low(typical):
            raise NothingLoggedError(
                f"{origin} has no `loss` column. Choose among these with "
                f"{option('metric', 'NAME')}: {listed(self.others, 30)}.",
                code="no_metric",
            )
        names = listed((launch.name for launch in launches), 12)
        self.table.note(f"Read the columns of {origin} as runs: {names}.", "columns_as_runs")


def _is_panel(table: Table, wanted: Wanted) -> bool:
    series = [name for name in table.names if not wanted.places(name)]
    matches = list(filter(None, map(_PANEL_COLUMN.fullmatch, series)))
    if len(matches) < len(series) - 1 or wanted.metric in series:
        return False
    for match in matches:
        if match["band"] or is_loss(match["metric"]) or wanted.asks_for(match["metric"]):
            return True
    return False
