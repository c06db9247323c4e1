"""Finds the launches in a table that has a row for each checkpoint."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import listed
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
from bayes_forecast.readers.privacy import is_secret_column, shown_cell, shown_column
from bayes_forecast.readers.table import (
    MAX_EXTRA_COLUMNS,
    MAX_RUNS,
    LeftOut,
    Table,
)
from bayes_forecast.readers.wanted import Wanted, how_to_name, two_columns
from bayes_forecast.runs.columns import PLAN_TEXTS, Plan, checked_setting

_COUNTS = ("step", "total_steps", "warmup_steps", "batch_tokens", "sequence_length")
# As W&B and MLflow call them.
_UNFINISHED = {"crashed", "failed", "killed", "running", "preempted", "pending", "scheduled"}
_SAME_STEP = 0.01  # a judgement: the share by which two counts of steps agree, beyond one step
_TENSORBOARD_SAMPLE = 1000  # the points in a download from its page
# These are matched against folded names.
_COUNTERS = re.compile(r"epoch|index|unnamed\d+")
_EPOCH_OR_RANK = re.compile(r"(?:global|local|dp)?(epoch|rank)")
_STEPS = re.compile(r"[a-z]*(step|iter|iteration)s?\d*")
_OPTIMIZER_STEPS = re.compile(r"[a-z]*(global|optimizer)steps?")
_REMARKS = re.compile(
    r"(note|remark|comment|description|url|link|path|user|owner|tag)s?|created(at)?|runtime"
)
_REMEDIES = {
    "total_tokens": " If the column counts tokens so far, name it `tokens`.",
    "batch_tokens": " For a batch ramp, add a `tokens` column or use a ladder.toml.",
}


@dataclass
class _Parsed:
    """A table's cells as numbers and labels, row for row."""

    rows: pd.DataFrame  # a column for each role
    values: dict[str, np.ndarray]  # by metric
    series: dict[str, np.ndarray]  # the rows that each measured series fills, read or not
    extras: dict[str, pd.Categorical]  # the user's own columns
    counters: dict[str, np.ndarray]  # the epoch and the rank

    @property
    def is_logged(self) -> np.ndarray:
        return any_of([~np.isnan(column) for column in self.values.values()], len(self.rows))

    def only(self, is_kept: np.ndarray) -> "_Parsed":
        return _Parsed(
            self.rows[is_kept],
            taken(self.values, is_kept),
            taken(self.series, is_kept),
            taken(self.extras, is_kept),
            taken(self.counters, is_kept),
        )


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
            labels = Cells(table, []).labels(self.roles["metric"])
            self.available = list(map(shown_column, labels.categories)) or None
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
        if "metric" not in self.roles and not self.losses and "run" in self.roles:
            names = Cells(self.table, []).labels(self.roles["run"]).categories
            if any(map(is_loss, names)):  # as in name,step,value
                self.roles["metric"] = self.roles.pop("run")
        return value

    def launches(self, metrics: list[str]) -> list[Launch]:
        table = self.table
        columns = self._metric_columns(metrics)
        numbers = [name for role, name in self.roles.items() if role not in (*LABELS, "time")]
        cells = Cells(table, numbers, columns.values())
        self._count_rows_set_aside(columns)
        parsed = self._parse(cells, columns)
        if not len(parsed.rows):  # a launch may have marked its restart, and logged nothing yet
            marked = Launch(table.run, table, np.empty(0, int), {}, {}, table.version)
            return [marked] if table.restarts else []
        rows = parsed.rows = self._without_running_totals(parsed.rows)
        self._check_ranges(rows)
        self._refuse_rival_steps(parsed)
        self._note_conventions(rows)
        grouping = Grouping(
            table, self.wanted, self.roles, rows, parsed.extras, parsed.is_logged, parsed.values
        )
        runs, names = grouping.runs()
        self._refuse_steps_by_epoch(parsed, runs)
        plans = self._plans(rows, runs, names)
        own_columns = self._own_columns(cells, parsed.extras, runs, len(names))
        whole = self._whole_table(parsed, is_dated=len(names) == 1)
        has_series = any_of(parsed.series.values(), len(rows)) | table.is_log
        is_chosen = np.ones(len(rows), bool)
        if "metric" in rows and self.available:
            is_chosen = rows["metric"].isin([*metrics, *whole.densest]).to_numpy()
        launches = []
        for run, own in enumerate(_rows_by_run(runs)):
            reach = reach_of(taken(whole.axes, own), has_series[own], self.wanted)
            if not is_chosen[own].all():
                own = np.arange(len(rows))[own][is_chosen[own]]
            launch = replace(
                whole,
                name=names[run],
                rows=whole.rows[own],
                axes=taken(whole.axes, own),
                metrics=taken(whole.metrics, own),
                densest=taken(whole.densest, own),
                plan=plans[run],
                extras=own_columns[run],
                reach=reach,
            )
            launches.append(launch)
        return launches

    def _parse(self, cells: Cells, columns: dict[str, str]) -> _Parsed:
        rows = self._parse_roles(cells)
        values = self._parse_metrics(cells, columns, rows)
        series = self._filled_series(cells, values, rows)
        extras = self._parse_extras(cells, columns.values())
        parsed = _Parsed(rows, values, series, extras, self._parse_counters())
        is_data = self._is_data(rows, values)
        return parsed if is_data.all() else parsed.only(is_data)

    def _whole_table(self, parsed: _Parsed, *, is_dated: bool) -> Launch:
        """As if it were one launch."""
        axes = {role: parsed.rows[role].to_numpy() for role in AXES if role in parsed.rows}
        # A process's rank counts from 0, unlike that of an adapter or in a list of results.
        ranks = parsed.counters.get("rank")
        if ranks is not None and np.any(ranks == 0):
            axes["rank"] = ranks
        elif self.table.rank is not None:
            axes["rank"] = np.full(len(parsed.rows), float(self.table.rank))
        # Of series that are equally dense, one that is not read comes last, and says more.
        densest = sorted(parsed.series, key=lambda name: parsed.series[name].sum())[-1:]
        # A table that `import` wrote has a perplexity's name beside its logarithm.
        are_logarithms = self.losses == [self.value]
        step_name = "" if self.wanted.step_key else self.roles.get("step", "")
        return Launch(
            self.table.run,
            self.table,
            parsed.rows.index.to_numpy(),
            axes,
            parsed.values,
            version=self.table.version,
            is_dated=is_dated,
            blanks=self._meaning_of_blanks(),
            densest={name: parsed.series[name] for name in densest},
            perplexities=frozenset(() if are_logarithms else filter(is_perplexity, parsed.values)),
            step_name=step_name,
            has_wandb_step=step_name == "_step",
            repeats=self.wanted.repeats,
        )

    def _metric_columns(self, metrics: list[str]) -> dict[str, str]:
        """The column that holds each metric."""
        if self.value:
            held = [name for name in metrics if name in (self.available or metrics[:1])]
            return dict.fromkeys(held, self.value)
        names = [name for name in self.others if name in self.table.frame]
        columns: dict[str, str] = {}
        for name in [name for name in names if _metric_name(name) in metrics]:
            if columns.setdefault(_metric_name(name), name) != name:  # `loss` and `Loss`
                raise two_columns(self.table.origin, name)
        return columns

    def _count_rows_set_aside(self, columns: dict[str, str]) -> None:
        for cause, frame in self.table.set_aside:
            for metric, name in columns.items():
                has_metric = frame[name].notna()
                if "metric" in self.roles:
                    labels = frame[self.roles["metric"]].map(label_of).astype("category")
                    has_metric &= labels.map(shown_column) == metric
                self.table.left_out.append(LeftOut(cause, frame.index[has_metric], metric))

    def _parse_roles(self, cells: Cells) -> pd.DataFrame:
        columns = {}
        for role, name in self.roles.items():
            if role == "metric":
                columns[role] = cells.labels(name).rename_categories(shown_column)
            elif role in LABELS:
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

    def _parse_counters(self) -> dict[str, np.ndarray]:
        counters = {}
        for name, column in self.table.frame.items() if self.wanted.reads_metrics else ():
            counter = _EPOCH_OR_RANK.fullmatch(fold(name))
            if counter:
                counters[counter[1]] = pd.to_numeric(column, errors="coerce").to_numpy(float)
        return counters

    def _is_data(self, rows: pd.DataFrame, values: dict[str, np.ndarray]) -> np.ndarray:
        """Neither an empty row, nor an unfinished run's last loss in a tracker's table of runs."""
        has_metric = {name: ~np.isnan(column) for name, column in values.items()}
        has_role = rows.drop(columns="time", errors="ignore").notna().any(axis=1).to_numpy()
        is_data = any_of([has_role, *has_metric.values()], len(rows))
        names = [name for name in self.table.frame if fold(name) in ("state", "status")]
        if not names or self.table.is_log or has_curves(rows) or not self.wanted.reads_metrics:
            return is_data
        if not has_a_row_for_each_run(self.table, rows):
            return is_data
        states = pd.Series(Cells(self.table, []).labels(names[0])).astype("str")
        is_unfinished = states.str.lower().isin(_UNFINISHED).to_numpy()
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
                check_range(self.table, role, name, rows[role].to_numpy(), rows.index)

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

    def _refuse_rival_steps(self, parsed: _Parsed) -> None:
        """Another count may be the optimizer's, or that of a shorter series beside it."""
        if "step" not in parsed.rows or self.wanted.step_key or self.table.is_log:
            return
        taken_name = self.roles["step"]
        steps = parsed.rows["step"].to_numpy()
        is_logged = parsed.is_logged
        frame = self.table.frame
        for name in [name for name in self.others if _STEPS.fullmatch(fold(name))]:
            if list(frame).count(name) != 1:
                continue
            column = frame[name].loc[parsed.rows.index]
            counts = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
            is_filled = ~np.isnan(counts)
            is_own = (is_filled == is_logged).all() and (~np.isnan(steps) != is_logged).any()
            is_optimizers = fold(taken_name) == "step" and _OPTIMIZER_STEPS.fullmatch(fold(name))
            if not is_optimizers and not (is_own and _fills_the_top(is_logged)):
                continue
            differs = is_logged & (np.abs(counts - steps) > 1 + _SAME_STEP * steps)
            if differs.any():
                row = int(np.argmax(differs))
                cause = (
                    f"the step is {steps[row]:,.0f} here, but {counts[row]:,.0f} in {name!r}. Say "
                    f"which counts the optimizer's steps for this metric: "
                    f"{how_to_name('step', name)} or {how_to_name('step', taken_name)}."
                )
                raise self.table.refusal(parsed.rows.index[row], taken_name, cause, "several_steps")

    def _refuse_steps_by_epoch(self, parsed: _Parsed, runs: np.ndarray) -> None:
        """A step that falls as the epoch rises is no rollback, and no epoch's length is known."""
        rows = parsed.rows
        if "epoch" not in parsed.counters or "step" not in rows:
            return
        is_logged = parsed.is_logged
        epochs = pd.Series(parsed.counters["epoch"]).groupby(runs).ffill().to_numpy()[is_logged]
        steps = rows["step"].to_numpy()[is_logged]
        is_same_run = np.diff(runs[is_logged]) == 0
        is_new_epoch = np.diff(epochs) > 0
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


def _metric_name(column: str) -> str:
    return "loss" if fold(column) == "loss" else column


def _fills_the_top(is_filled: np.ndarray) -> bool:
    """Whether a series fills the top rows only, as one pasted beside a longer one does."""
    return bool(is_filled[: is_filled.sum()].all())


def _may_be_own(name: str) -> bool:
    is_metric = is_loss(name) or is_accuracy(name)
    return not (is_metric or role_of(name) in AXES or _COUNTERS.fullmatch(fold(name)))


def _checked_text(role: str, text: str) -> float | str | None:
    if is_blank(text) or text.lower() == "nan":
        return None
    text = shown_cell(text)
    return parse_schedule(text) if role == "schedule" else checked_setting(role, text)


def check_range(table: Table, role: str, name: str, values: np.ndarray, rows: pd.Index) -> None:
    problem = out_of_range(role, values)
    if problem:
        index, cause = problem
        raise table.refusal(rows[index], name, cause, "bad_value")
    if role == "step" and np.any(values % 1 > 0):
        index = int(np.argmax(values % 1 > 0))
        cause = f"{values[index]:g} is not a whole step. Write it without separators."
        raise table.refusal(rows[index], name, cause, "bad_value")


def taken[Values: (np.ndarray, pd.Categorical)](
    columns: dict[str, Values], rows: np.ndarray | slice
) -> dict[str, Values]:
    return {name: values[rows] for name, values in columns.items()}


def any_of(masks: Iterable[np.ndarray], length: int) -> np.ndarray:
    return np.logical_or.reduce([np.zeros(length, bool), *masks])


def _rows_by_run(runs: np.ndarray) -> list[np.ndarray | slice]:
    """Rows that stand together come as a slice, which shares a column's memory."""
    groups = np.split(np.argsort(runs, kind="stable"), np.bincount(runs).cumsum()[:-1])
    found: list[np.ndarray | slice] = []
    for rows in groups:
        stand_together = rows[-1] - rows[0] + 1 == len(rows)
        found.append(slice(rows[0], rows[-1] + 1) if stand_together else rows)
    return found


def reach_of(
    axes: dict[str, np.ndarray], has_series: np.ndarray, wanted: Wanted
) -> dict[str, float]:
    """The step and tokens of the last row with any series, and the latest time of one."""
    reach = {}
    for role in ("step", "tokens", "time") if wanted.purpose == "live" else ():
        values = axes[role][has_series] if role in axes else np.empty(0)
        values = values[~np.isnan(values)]
        if len(values):
            reach[role] = float(values.max() if role == "time" else values[-1])
    return reach
