"""Finds the launches in a table: one row for each checkpoint, or one column for each run."""

import re
from collections import Counter
from collections.abc import Iterable
from statistics import median_low
from typing import Literal

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import counted, listed
from bayes_forecast.readers.cells import Cells, is_blank, label_of
from bayes_forecast.readers.grouping import (
    Grouping,
    has_a_row_for_each_run,
    has_curves,
    is_constant,
)
from bayes_forecast.readers.launches import Launch
from bayes_forecast.readers.names import (
    AXES,
    LABELS,
    PLAN_ROLES,
    fold,
    is_accuracy,
    is_loss,
    is_measured,
    is_perplexity,
    role_of,
)
from bayes_forecast.readers.plans import out_of_range, parse_schedule
from bayes_forecast.readers.privacy import is_secret_column, shown_cell, shown_names
from bayes_forecast.readers.table import (
    MAX_EXTRA_COLUMNS,
    MAX_RUNS,
    LeftOut,
    Table,
    check_run_count,
)
from bayes_forecast.readers.wanted import NothingLoggedError, Wanted, how_to_name
from bayes_forecast.runs.columns import PLAN_TEXTS, Plan, checked_setting

type Layout = LongLayout | WideLayout

_COUNTS = ("step", "total_steps", "warmup_steps", "batch_tokens", "sequence_length")
_WANDB_STATES = {"finished", "crashed", "failed", "killed", "running", "preempted", "pending"}
_TENSORBOARD_SAMPLE = 1000  # the points in a download from its page
_MOST_RATIO = 5  # a judgement: between the typical losses of runs that stand side by side
_PANEL_COLUMN = re.compile(r"(?P<run>.+) - (?P<metric>.+?)(?P<band>__MIN|__MAX)?", re.S)
# These are matched against folded names.
_COUNTERS = re.compile(r"epoch|index|unnamed\d+")
_RANK = re.compile(r"(global|local|dp)?rank")
_NOT_RUNS = re.compile(
    r"_.*|epoch|(wall)?time(stamp)?|date|index|unnamed\d+"
    r"|.*(acc|accuracy|norm|mfu|throughput|reward|score)"
)
_REMARKS = re.compile(
    r"(note|remark|comment|description|url|link|path|user|owner|tag)s?|created(at)?|runtime"
)
_REMEDIES = {
    "total_tokens": " If the column counts tokens so far, name it `tokens`.",
    "batch_tokens": " For a batch ramp, add a `tokens` column or use a ladder.toml.",
}


def find_layout(table: Table, wanted: Wanted) -> Layout:
    roles = wanted.find_roles(table.origin, table.names)
    if wanted.purpose != "live":
        roles.pop("time", None)
    if not wanted.reads_metrics or table.is_log:
        return LongLayout(table, wanted, roles)
    if _is_panel(table, wanted):
        return WideLayout(table, wanted, roles, is_panel=True)
    others = [name for name in table.names if name not in roles.values()]
    has_metric = any(is_loss(name) or wanted.asks_for(name) for name in others)
    may_be_runs = [name for name in others if not _NOT_RUNS.fullmatch(fold(name))]
    axes = set(roles) - {"time"}
    if len(may_be_runs) > 1 and not has_metric and axes and axes <= {"step", "tokens"}:
        return WideLayout(table, wanted, roles, is_panel=False)
    return LongLayout(table, wanted, roles)


class LongLayout:
    """One row for each checkpoint, or for each checkpoint and metric.

    Attributes
    ----------
    available : list of str or None
        The metrics. None is one column of values that the table does not name.
    unread : list of str
        The columns that were not understood.
    """

    def __init__(self, table: Table, wanted: Wanted, roles: dict[str, str]) -> None:
        self.table = table
        self.wanted = wanted
        ignored = ("event", "kind", *PLAN_ROLES, *LABELS) if table.is_log else ("event", "kind")
        self.roles = {role: name for role, name in roles.items() if role not in ignored}
        if table.is_log and "total_tokens" in roles:  # in a trainer's log this counts up
            self.roles.setdefault("tokens", roles["total_tokens"])
        unplaced = [name for name in table.names if name not in self.roles.values()]
        self.others = [name for name in unplaced if role_of(name) != "time"]
        self.losses = list(filter(is_loss, self.others))
        self.value = self._column_of_values()
        not_metrics = ("epoch", "rank") if table.is_log else ()
        self.available: list[str] | None = [
            _metric_name(name) for name in self.others if name not in not_metrics
        ]
        if self.value:
            self.available = None
        if "metric" in self.roles:
            self.available = list(Cells(table, []).labels(self.roles["metric"]).categories) or None
        self.unread: list[str] = []

    def _column_of_values(self) -> str | None:
        """The one column that holds every metric, if a `metric` column, or nothing, names them."""
        value = self.roles.pop("value", None)
        if self.losses:
            is_plain = list(map(fold, self.losses)) == ["loss"] and "metric" in self.roles
            value = self.losses[0] if is_plain else None
        if not value or not self.wanted.reads_metrics:
            self.roles.pop("metric", None)
            return None
        return value

    def launches(self, metrics: list[str]) -> list[Launch]:
        table = self.table
        columns = self._metric_columns(metrics)
        numbers = [name for role, name in self.roles.items() if role not in (*LABELS, "time")]
        cells = Cells(table, numbers, columns.values())
        self._count_rows_set_aside(columns)
        rows = self._parse_roles(cells)
        values = self._parse_metrics(cells, columns, rows)
        series = self._filled_series(cells, values, rows)
        extras = self._parse_extras(cells, columns.values())
        ranks = self._parse_ranks()
        is_kept = self._is_data(rows, values)
        if not is_kept.any():  # a launch may have marked its restart, and logged nothing yet
            marked = Launch(table.run, table, np.empty(0, int), {}, {}, table.version)
            return [marked] if table.restarts else []
        if not is_kept.all():
            rows = rows[is_kept]
            values, series, extras, ranks = (
                _taken(part, is_kept) for part in (values, series, extras, ranks)
            )
        rows = self._without_running_totals(rows)
        self._check_ranges(rows)
        self._note_conventions(rows)
        is_logged = _any_of([~np.isnan(column) for column in values.values()], len(rows))
        runs, names = Grouping(table, self.wanted, self.roles, rows, extras, is_logged).runs()
        self._refuse_steps_by_epoch(rows, runs, is_kept, is_logged)
        plans = self._plans(rows, runs, names)
        own_columns = self._own_columns(cells, extras, runs, len(names))
        axes = {role: rows[role].to_numpy() for role in AXES if role in rows} | ranks
        has_series = _any_of(series.values(), len(rows)) | table.is_log
        # Of series that are equally dense, one that is not read says more.
        densest = sorted(series, key=lambda name: series[name].sum())[-1:]
        is_chosen = np.ones(len(rows), bool)
        if "metric" in rows:
            is_chosen = rows["metric"].isin([*metrics, *densest]).to_numpy() | (not self.available)
        step_name = "" if self.wanted.step_key else self.roles.get("step", "")
        # A table that `import` wrote has a perplexity's name beside its logarithm.
        perplexities = [] if self.losses == [self.value] else filter(is_perplexity, values)
        shared = {
            "version": table.version,
            "is_dated": len(names) == 1,
            "blanks": self._meaning_of_blanks(),
            "perplexities": frozenset(perplexities),
            "step_name": step_name,
            "has_wandb_step": step_name == "_step",
            "repeats": self.wanted.repeats,
        }
        launches = []
        for run, own in enumerate(_rows_by_run(runs)):
            reach = _reach(_taken(axes, own), has_series[own], self.wanted)
            if not is_chosen[own].all():
                own = np.arange(len(rows))[own][is_chosen[own]]
            launch = Launch(
                names[run],
                table,
                rows.index.to_numpy()[own],
                _taken(axes, own),
                _taken(values, own),
                plan=plans[run],
                extras=own_columns[run],
                densest={name: series[name][own] for name in densest},
                reach=reach,
                **shared,  # type: ignore[arg-type]
            )
            launches.append(launch)
        return launches

    def _metric_columns(self, metrics: list[str]) -> dict[str, str]:
        """The column that holds each metric."""
        if self.value:
            held = [name for name in metrics if name in (self.available or metrics[:1])]
            return dict.fromkeys(held, self.value)
        names = [name for name in self.others if name in self.table.frame]
        return {_metric_name(name): name for name in names if _metric_name(name) in metrics}

    def _count_rows_set_aside(self, columns: dict[str, str]) -> None:
        for cause, frame in self.table.set_aside:
            for metric, name in columns.items():
                has_metric = frame[name].notna()
                if "metric" in self.roles:
                    has_metric &= frame[self.roles["metric"]].map(label_of) == metric
                self.table.left_out.append(LeftOut(cause, frame.index[has_metric], metric))

    def _parse_roles(self, cells: Cells) -> pd.DataFrame:
        columns = {}
        for role, name in self.roles.items():
            if role in LABELS:
                columns[role] = cells.labels(name)
            elif role == "time":
                columns[role] = cells.times(name)
            else:
                columns[role] = cells.numbers(name, is_count=role in _COUNTS)
        return pd.DataFrame(columns, index=self.table.frame.index, copy=False)

    def _parse_metrics(
        self, cells: Cells, columns: dict[str, str], rows: pd.DataFrame
    ) -> dict[str, np.ndarray]:
        parsed = {name: cells.measurements(name) for name in set(columns.values())}
        values = {metric: parsed[name] for metric, name in columns.items()}
        if "metric" not in rows or not self.available:
            return values
        return {name: np.where(rows["metric"] == name, values[name], np.nan) for name in values}

    def _filled_series(
        self, cells: Cells, values: dict[str, np.ndarray], rows: pd.DataFrame
    ) -> dict[str, np.ndarray]:
        """The rows that each measured series fills, whether or not it is read."""
        series = {name: ~np.isnan(column) for name, column in values.items()}
        if not self.wanted.reads_metrics:
            return series
        if self.value and "metric" in rows:
            has_value = cells.is_filled(self.value)
            for name in rows["metric"].value_counts().index[:1]:
                series.setdefault(name, has_value & (rows["metric"] == name).to_numpy())
            return series
        repeated = self.table.frame.columns[self.table.frame.columns.duplicated()]
        for name in filter(is_measured, self.others):
            if name in self.table.frame and name not in repeated:
                series.setdefault(_metric_name(name), cells.is_filled(name))
        return series

    def _parse_extras(self, cells: Cells, read: Iterable[str]) -> dict[str, pd.Categorical]:
        """The user's own columns, unless they have more values than there can be runs."""
        if self.table.is_log:
            return {}
        taken = {*read, self.value}
        self.unread = [name for name in self.others if name not in taken and _may_be_own(name)]
        repeats = Counter(self.table.frame.columns)
        names = [name for name in self.unread if not _REMARKS.fullmatch(fold(name))]
        extras = {}
        for name in [name for name in names if repeats[name] == 1][:MAX_EXTRA_COLUMNS]:
            if self.table.frame[name].astype("str").nunique() <= MAX_RUNS:
                extras[name] = cells.labels(name, any_case=True)
        return extras

    def _parse_ranks(self) -> dict[str, np.ndarray]:
        """A process's rank counts from 0, unlike that of an adapter or in a list of results."""
        for name in self.table.frame:
            if _RANK.fullmatch(fold(name)) and self.wanted.reads_metrics:
                ranks = pd.to_numeric(self.table.frame[name], errors="coerce").to_numpy(float)
                if self.table.is_log or (ranks == 0).any():
                    return {"rank": ranks}
        return {}

    def _is_data(self, rows: pd.DataFrame, values: dict[str, np.ndarray]) -> np.ndarray:
        """Neither an empty row, nor an unfinished run's last loss in W&B's table of runs."""
        has_metric = {name: ~np.isnan(column) for name, column in values.items()}
        has_role = rows.drop(columns="time", errors="ignore").notna().any(axis=1).to_numpy()
        is_data = _any_of([has_role, *has_metric.values()], len(rows))
        if "state" not in rows or has_curves(rows) or not self.wanted.reads_metrics:
            return is_data
        states = rows["state"].astype("str").str.lower()
        if not states.isin(_WANDB_STATES).any() or not has_a_row_for_each_run(self.table, rows):
            return is_data
        is_unfinished = (states.notna() & (states != "finished")).to_numpy()
        for metric, is_filled in has_metric.items():
            dropped = rows.index[is_unfinished & is_filled]
            self.table.left_out.append(LeftOut("unfinished_runs", dropped, metric))
        return is_data & ~is_unfinished

    def _without_running_totals(self, rows: pd.DataFrame) -> pd.DataFrame:
        """In a lone run's history, a total that changes from step to step is a running count."""
        if "step" not in rows or {"run", "params", "total_params"} & set(rows):
            return rows
        if "total_tokens" in rows and rows["total_tokens"].nunique() > 1:
            self.roles.setdefault("tokens", self.roles.pop("total_tokens"))
            counts = rows.get("tokens", rows["total_tokens"])
            rows = rows.drop(columns="total_tokens").assign(tokens=counts)
        if "total_flops" in rows and rows["total_flops"].nunique() > 1:
            name = self.roles.pop("total_flops")
            text = f"Left out {name!r}, which counts up rather than give the planned compute."
            self.table.note(text, "running_count")
            rows = rows.drop(columns="total_flops")
        return rows

    def _check_ranges(self, rows: pd.DataFrame) -> None:
        for role, name in self.roles.items():
            if role not in (*LABELS, "time"):
                _check_range(self.table, role, name, rows[role].to_numpy(), rows.index)

    def _note_conventions(self, rows: pd.DataFrame) -> None:
        table = self.table
        renamed = []
        for role, name in self.roles.items():
            if role in (*AXES, *PLAN_ROLES) and role != "time" and fold(name) != fold(role):
                renamed.append(f"{name!r} as {role}")
        if renamed:
            table.note(f"Read {', '.join(renamed)}.", "renamed_columns")
        if "walltime" in map(fold, table.names) and len(rows) == _TENSORBOARD_SAMPLE:
            table.note(
                f"{table.origin} has exactly 1,000 points, the size of TensorBoard's random "
                "sample. The event files have them all.",
                "sampled_export",
            )

    def _refuse_steps_by_epoch(
        self, rows: pd.DataFrame, runs: np.ndarray, is_kept: np.ndarray, is_logged: np.ndarray
    ) -> None:
        """A step that falls as the epoch rises is no rollback, and no epoch's length is known."""
        name = next((name for name in self.table.frame if fold(name) == "epoch"), None)
        if name is None or "step" not in rows:
            return
        epochs = pd.to_numeric(self.table.frame[name], errors="coerce").ffill().to_numpy(float)
        epochs = epochs[is_kept][is_logged]
        steps = rows["step"].to_numpy()[is_logged]
        is_same_run = np.diff(runs[is_logged]) == 0
        is_new_epoch = np.diff(np.fmax.accumulate(epochs)) > 0
        falls = np.flatnonzero((np.diff(steps) < 0) & is_same_run & is_new_epoch & (steps[1:] > 0))
        if len(falls):
            before, after = steps[falls[0] : falls[0] + 2]
            cause = (
                f"the step falls from {before:,.0f} to {after:,.0f} as the epoch rises, so it is "
                "counted within each epoch. Give the steps since the start of the run."
            )
            row = rows.index[is_logged][falls[0] + 1]
            raise self.table.refusal(row, self.roles["step"], cause, "steps_by_epoch")

    def _meaning_of_blanks(self) -> Literal["other series", "gaps", "checkpoints"]:
        has_several_labels = "metric" in self.roles and len(self.available or ()) > 1
        if self.table.is_log or has_several_labels:
            return "other series"
        is_history = {"_step", "epoch"} & set(map(fold, self.table.names))
        return "gaps" if is_history or len(self.losses) > 1 else "checkpoints"

    def _own_columns(
        self, cells: Cells, extras: dict[str, pd.Categorical], runs: np.ndarray, count: int
    ) -> list[Plan]:
        """Each run's values in those of the user's columns that describe runs."""
        describes_runs = {"run", "params", "total_flops"} & set(self.roles)
        is_history_in_a_ladder_file = self.wanted.runs and not describes_runs
        own: list[Plan] = [{} for _ in range(count)]
        if self.wanted.purpose == "live" or is_history_in_a_ladder_file:
            return own
        unused = list(self.unread)
        for name, labels in extras.items():
            values = pd.Series([*cells.values(labels), None]).replace("", None)
            codes = values.factorize()[0][labels.codes]
            is_known = codes >= 0
            if is_secret_column(name) or not is_constant(np.where(is_known, codes, np.nan), runs):
                continue
            unused.remove(name)
            by_run = pd.Series(labels.codes[is_known]).groupby(runs[is_known]).first()
            for run, code in by_run.items():
                value = values.iat[code]
                key = "recipe" if fold(name) == "recipe" else name
                own[run][key] = shown_cell(value) if isinstance(value, str) else value
        if unused:
            text = f"Did not use these columns of {self.table.origin}: {listed(unused, 12)}."
            self.table.note(text, "unused_columns")
        return own

    def _plans(self, rows: pd.DataFrame, runs: np.ndarray, names: list[str]) -> list[Plan]:
        plans: list[Plan] = [{} for _ in names]
        for role in [role for role in PLAN_ROLES if role in rows]:
            column = self._checked_texts(rows, role) if role in PLAN_TEXTS else rows[role]
            # Only the rows where the run or the value changes can say anything new.
            codes = column.factorize()[0]
            is_new = (np.diff(codes, prepend=-2) != 0) | (np.diff(runs, prepend=-1) != 0)
            places = np.flatnonzero(is_new & (codes >= 0))
            stated = pd.DataFrame({"run": runs[places], "value": column.array[places]})
            stated = stated.set_axis(rows.index[places]).drop_duplicates()
            has_several = stated.duplicated("run", keep=False)
            for run, value in zip(*(stated[~has_several][key] for key in stated), strict=True):
                plans[run][role] = value
            if has_several.any():
                self._refuse_two_values(role, stated[has_several], names)
        return plans

    def _refuse_two_values(self, role: str, stated: pd.DataFrame, names: list[str]) -> None:
        is_ramp = role == "batch_tokens" and "tokens" in self.roles
        if is_ramp or role in ("sequence_length", "epochs"):
            self.table.note(f"Left out {role} where it changes during a run.", "running_count")
            return
        run = stated["run"].iloc[0]
        values = stated["value"][stated["run"] == run]
        first, second = (shown_cell(label_of(value)) for value in values.iloc[:2])
        subject = f"run {names[run]!r}" if names[run] else "the run"
        cause = (
            f"{subject} has {second} here but {first} in {self.table.unit} {values.index[0]}. "
            f"A run has one {role}: correct it, or give different runs different names."
            f"{_REMEDIES.get(role, '')}"
        )
        raise self.table.refusal(values.index[1], self.roles[role], cause, "two_values")

    def _checked_texts(self, rows: pd.DataFrame, role: str) -> pd.Series:
        checked = []
        labels = rows[role].cat.remove_unused_categories()
        for text in labels.cat.categories:
            try:
                checked.append(_checked_text(role, text))
            except InputError as problem:
                row = rows.index[labels == text][0]
                refusal = self.table.refusal(row, self.roles[role], str(problem), problem.code)
                raise refusal from None
        codes, distinct = pd.Series([*checked, None], dtype=object).factorize()
        return pd.Series(pd.Categorical.from_codes(codes[labels.cat.codes], distinct))


class WideLayout:
    """One column for each run: W&B's panel export, or a sheet headed by the runs' names."""

    def __init__(
        self, table: Table, wanted: Wanted, roles: dict[str, str], *, is_panel: bool
    ) -> None:
        self.table = table
        self.wanted = wanted
        self.axes = {role: roles[role] for role in ("step", "tokens", "time") if role in roles}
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
            is_filled = _any_of(map(cells.is_filled, columns.values()), len(table.frame))
            own = _taken(axes, is_filled)
            launch = Launch(
                name,
                table,
                table.frame.index.to_numpy()[is_filled],
                own,
                _taken(values, is_filled),
                version=f"column {copy + 1}" if names.count(name) > 1 else "",
                is_dated=False,
                reach=_reach(own, np.ones(is_filled.sum(), bool), self.wanted),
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
        _check_range(self.table, role, name, values, self.table.frame.index)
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


def _metric_name(column: str) -> str:
    return "loss" if fold(column) == "loss" else column


def _may_be_own(name: str) -> bool:
    is_metric = is_loss(name) or is_accuracy(name)
    return not (is_metric or role_of(name) in AXES or _COUNTERS.fullmatch(fold(name)))


def _checked_text(role: str, text: str) -> float | str | None:
    if is_blank(text) or text.lower() == "nan":
        return None
    return parse_schedule(text) if role == "schedule" else checked_setting(role, text)


def _check_range(table: Table, role: str, name: str, values: np.ndarray, rows: pd.Index) -> None:
    problem = out_of_range(role, values)
    if problem:
        index, cause = problem
        raise table.refusal(rows[index], name, cause, "bad_value")
    if role == "step" and np.any(values % 1 > 0):
        index = int(np.argmax(values % 1 > 0))
        cause = f"{values[index]:g} is not a whole step. Write it without separators."
        raise table.refusal(rows[index], name, cause, "bad_value")


def _taken[Values: (np.ndarray, pd.Categorical)](
    columns: dict[str, Values], rows: np.ndarray | slice
) -> dict[str, Values]:
    return {name: values[rows] for name, values in columns.items()}


def _any_of(masks: Iterable[np.ndarray], length: int) -> np.ndarray:
    return np.logical_or.reduce([np.zeros(length, bool), *masks])


def _rows_by_run(runs: np.ndarray) -> list[np.ndarray | slice]:
    """Rows that stand together come as a slice, which shares a column's memory."""
    groups = np.split(np.argsort(runs, kind="stable"), np.bincount(runs).cumsum()[:-1])
    found: list[np.ndarray | slice] = []
    for rows in groups:
        stand_together = rows[-1] - rows[0] + 1 == len(rows)
        found.append(slice(rows[0], rows[-1] + 1) if stand_together else rows)
    return found


def _reach(axes: dict[str, np.ndarray], has_series: np.ndarray, wanted: Wanted) -> dict[str, float]:
    """The step and tokens of the last row with any series, and the latest time of one."""
    reach = {}
    for role in ("step", "tokens", "time") if wanted.purpose == "live" else ():
        values = axes[role][has_series] if role in axes else np.empty(0)
        values = values[~np.isnan(values)]
        if len(values):
            reach[role] = float(values.max() if role == "time" else values[-1])
    return reach
