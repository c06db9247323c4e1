"""Tables with one column per run: W&B's panel export, or a sheet headed by run names."""

import re
from collections import Counter

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.readers.cells import holds_only_words
from bayes_forecast.readers.columns import ROW, Arrays, ColumnReader
from bayes_forecast.readers.limits import check_run_count
from bayes_forecast.readers.log import Segment
from bayes_forecast.readers.names import Wanted, counted, fold, is_loss, listing
from bayes_forecast.readers.plans import out_of_range
from bayes_forecast.readers.table import Table

_PANEL_COLUMN = re.compile(r"(?P<run>.+) - (?P<metric>.+?)(?P<band>__MIN|__MAX)?", re.S)
_NOT_RUNS = re.compile(
    r"_.*|epoch|(wall)?time(stamp)?|date|index|unnamed\d+|.*(acc|accuracy|norm|mfu|throughput|reward|score)"
)


def is_panel(table: Table, wanted: Wanted) -> bool:
    series = [name for name in table.header if name and not wanted.places(name)]
    matches = [match for name in series if (match := _PANEL_COLUMN.fullmatch(name))]
    if not matches or len(matches) < len(series) - 1 or wanted.metric in series:
        return False
    return any(match["band"] or is_loss(match["metric"]) or wanted.names(match["metric"]) for match in matches)


def is_headed_by_runs(table: Table, wanted: Wanted, roles: dict[str, int]) -> bool:
    series = _run_columns(table, roles)
    has_metric = any(is_loss(name) or wanted.names(name) for name in series.values())
    return len(series) > 1 and not has_metric and bool(roles) and set(roles) <= {"step", "tokens"}


def _run_columns(table: Table, roles: dict[str, int]) -> dict[int, str]:
    return {
        position: name
        for position, name in enumerate(table.header)
        if name and position not in roles.values() and not _NOT_RUNS.fullmatch(fold(name))
    }


class WideLayout:
    """`available` names the metrics; None means that the headings are run names and nothing more."""

    def __init__(self, table: Table, roles: dict[str, int], *, panel: bool) -> None:
        self.table = table
        self.axes: dict[str, int] = {role: roles[role] for role in ("step", "tokens") if role in roles}
        if not self.axes:
            raise InputError(
                f"{table.origin} is plotted against {table.header[0]!r}, which is neither steps nor tokens. "
                "Export it with one of those as the x axis, or set step_key or tokens_key in a ladder.toml."
            )
        # By run, its occurrence among runs of that name, metric and band.
        self.series: dict[tuple[str, int, str, str], int] = {}
        seen: Counter[tuple[str, str, str]] = Counter()
        for position, name in _run_columns(table, roles).items():
            match = _PANEL_COLUMN.fullmatch(name) if panel else None
            if match or not panel:
                run, metric, band = match.groups("") if match else (name, "", "")
                self.series[run, seen[run, metric, band], metric, band] = position
                seen[run, metric, band] += 1
        check_run_count(table.origin, len({key[:2] for key in self.series}))
        metrics = dict.fromkeys(key[2] for key in self.series if key[2] != "_step")
        self.available = list(metrics) if panel else None

    def segments(self, metrics: list[str]) -> list[Segment]:
        table = self.table
        series = {key: position for key, position in self.series.items() if key[2] in (*metrics, "")}
        if self.available is None and (top := next(iter(table.blocks(list(series.values()))), None)):
            series = {key: at for key, at in series.items() if not holds_only_words(top.cells(at))}
        runs: dict[tuple[str, int], dict[str, int]] = {}
        for (run, occurrence, metric, band), position in series.items():
            if not band:
                runs.setdefault((run, occurrence), {})[metric or metrics[0]] = position
        bands = [
            (low, series[(*key[:3], "__MAX")])
            for key, low in series.items()
            if key[3] == "__MIN" and (*key[:3], "__MAX") in series
        ]
        reader = ColumnReader(table, numbers=list(self.axes.values()), losses=list(series.values()))
        pieces: dict[tuple[str, int], list[Arrays]] = {run: [] for run in runs}
        averaged = 0
        for arrays in reader.blocks():
            for role, position in self.axes.items():
                if problem := out_of_range(role, arrays[position]):
                    raise reader.refusal(arrays[ROW][problem[0]], position, problem[1])
            averaged += sum(int((arrays[low] < arrays[high]).sum()) for low, high in bands)
            for key, columns in runs.items():
                filled = ~np.isnan([arrays[position] for position in columns.values()]).all(axis=0)
                positions = (ROW, *self.axes.values(), *columns.values())
                pieces[key].append({position: arrays[position][filled] for position in positions})
        if averaged:
            table.notes.append(
                f"In {table.origin}, {counted(averaged, 'point')} had a MIN below the MAX: W&B averaged over "
                "a group or a range of steps. The run's link gives the values as logged."
            )
        if self.available is None:
            table.notes.append(f"Read the columns of {table.origin} as runs: {listing(r for r, _ in runs)}.")
        return [self._segment(run[0], runs[run], parts) for run, parts in pieces.items() if parts]

    def _segment(self, name: str, columns: dict[str, int], parts: list[Arrays]) -> Segment:
        arrays = {position: np.concatenate([part[position] for part in parts]) for position in parts[0]}
        axes = {role: arrays[position] for role, position in self.axes.items()}
        metrics = {metric: arrays[position] for metric, position in columns.items()}
        return Segment(name, self.table.origin, self.table.unit, arrays[ROW], axes, metrics, "table", False)
