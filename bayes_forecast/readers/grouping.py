"""Tells which rows of a table are one run, and what the runs are called."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.formatting import format_count
from bayes_forecast.notes import listed
from bayes_forecast.readers.names import (
    PLAN_ROLES,
    fold,
    is_measured,
    names_evaluation,
    names_training,
    role_of,
)
from bayes_forecast.readers.privacy import is_secret_column, shown_names
from bayes_forecast.readers.table import MAX_RUNS, Table, check_run_count
from bayes_forecast.readers.wanted import Wanted, how_to_choose, how_to_name

_SIZES = ("params", "total_flops", "total_params")
_LAUNCH_COLUMN = re.compile(r"rank|attempt|launch|restart|job|host|gpu|worker|epoch|version")
_ARCHITECTURE = re.compile(r"depth|width|size|(n|num|numhidden)?layers?|dmodel|nembd|hiddensize")
_DATA_SET = re.compile(
    r"(eval|val|validation|test)?(data|dataset|set|subset|split|domain|corpus|task)(name)?"
)
_LATEST_POINTS = 10_000  # a judgement: enough to see two curves in one
_LEAST_TURNS = 0.9  # a judgement: the share of points whose neighbour is of another curve
_ROUGHER = 2  # a judgement: how much further a merged curve moves than its parts, at least
_CHECKPOINT_ENDING = re.compile(
    r"[-_/@. ]+\(?(?:global_?)?(?:step|iter|checkpoint|ckpt)[-_= ]?\d+k?\)?"
    r"(?:[-_]tokens?[-_]?[\d.]+[MBT])?$|@\d+k?$",
    re.I,
)
_PLAIN_VALUE = re.compile(r"[\w.+ -]{1,24}")
_SPLIT_FLAG = re.compile(r"(is)?(train(ing)?|eval(uation)?|val(idation)?|test)")
_YES_AND_NO = ({"true", "false"}, {"1", "0"}, {"yes", "no"})
_PLAIN_SPLIT = re.compile(r"[A-Za-z_/ -]{1,24}")


@dataclass
class Grouping:
    """A table's parsed rows, from which `runs` finds the runs.

    Attributes
    ----------
    rows : pandas.DataFrame
        A column for each role. Labels are categorical.
    extras : dict
        The user's own columns, by name.
    is_logged : numpy.ndarray
        Whether each row has a metric.
    metrics : dict
        Each metric's values, row for row.
    """

    table: Table
    wanted: Wanted
    roles: dict[str, str]
    rows: pd.DataFrame
    extras: dict[str, pd.Categorical]
    is_logged: np.ndarray
    metrics: dict[str, np.ndarray]

    def runs(self) -> tuple[np.ndarray, list[str]]:
        """Each row's run, numbered in order of first appearance, and the runs' names."""
        labels = self._names_in_a_column()
        keys = self._plan_keys_if_unnamed() if labels is None else self._name_keys(labels)
        codes = self._numbered(keys)
        check_run_count(self.table.origin, codes.max() + 1)
        names = self._first_names(codes, labels, has_keys=bool(keys))
        if "state" in self.rows and not is_constant(_numbers(self.rows["state"].array), codes):
            self._refuse_splits_of_the_data(self.roles["state"], self.rows["state"].array)
        for title, values in self._columns_that_may_split().items():
            if self._splits(title, values, codes):
                codes, names = self._split(title, values, codes, names)
        return codes, _told_apart(names)

    def _numbered(self, keys: list[np.ndarray]) -> np.ndarray:
        if not keys:
            return np.zeros(len(self.rows), np.int32)
        if len(keys) == 1:
            return pd.factorize(keys[0], use_na_sentinel=False)[0].astype(np.int32)
        frame = pd.DataFrame(dict(enumerate(keys)), copy=False)
        return frame.groupby(list(frame), sort=False, dropna=False).ngroup().to_numpy(np.int32)

    def _varies(self, *roles: str) -> bool:
        return any(self.rows[role].nunique() > 1 for role in roles if role in self.rows)

    def _axis(self) -> np.ndarray | None:
        for role in ("step", "tokens"):
            if role in self.rows:
                return self.rows[role].to_numpy()
        return None

    def _names_in_a_column(self) -> pd.Categorical | None:
        """A column that is the same for runs of different sizes does not name them."""
        if "run" not in self.rows or self.rows["run"].isna().all():
            return None
        labels = self.rows["run"].array.remove_unused_categories()
        if len(labels.categories) > 1:
            return self._without_checkpoints(labels)
        if self.wanted.purpose != "ladder":
            return labels
        for name, values in self.extras.items():
            if role_of(name) == "run" and len(values.categories) > 1:
                return values
        are_finals = self._varies("total_flops", "total_tokens") and self._axis() is None
        return None if are_finals or self._varies("params", "total_params") else labels

    def _without_checkpoints(self, labels: pd.Categorical) -> pd.Categorical:
        """Names such as `lab-1B-step1000`, one a row, are of checkpoints if their plans agree."""
        is_told = "run" in dict(self.wanted.columns)
        if is_told or not self.wanted.reads_metrics or labels.isna().any():
            return labels
        stems = labels.categories.str.replace(_CHECKPOINT_ENDING, "", regex=True)
        axis = self._axis()
        if stems.is_unique or (axis is not None and not is_constant(axis, labels.codes)):
            return labels
        runs = pd.Categorical(stems[labels.codes])
        plans = [_numbers(self.rows[role].array) for role in PLAN_ROLES if role in self.rows]
        if not all(is_constant(values, runs.codes) for values in plans):
            return labels
        title = self.roles["run"]
        if axis is None:
            raise InputError(
                f"The names in {self.table.origin} end in a step. If they are checkpoints, add a "
                f"`step` or `tokens` column. If they are runs, pass {how_to_name('run', title)}.",
                code="no_steps",
            )
        self.table.note(
            f"Took names in {self.table.origin} that end in a step as checkpoints of one run. If "
            f"each is a run, say so with {how_to_name('run', title)}.",
            "checkpoint_names",
        )
        return runs

    def _name_keys(self, labels: pd.Categorical) -> list[np.ndarray]:
        title = self.roles["run"]
        if len(labels.categories) == 1:
            return [np.zeros(len(labels), int)]
        if labels.isna().any():
            row = self.rows.index[labels.isna()][0]
            cause = "it is blank. Name the run in every row."
            raise self.table.refusal(row, title, cause, "blank_cell")
        if "state" in self.rows and has_a_row_for_each_run(self.table, self.rows):
            return [np.arange(len(labels))]
        may_be_family = (
            fold(title) in ("model", "modelname", "experiment") and "params" in self.rows
        )
        if may_be_family and not is_constant(self.rows["params"].to_numpy(), labels.codes):
            text = f"{title!r} in {self.table.origin} names families of runs."
            self.table.note(text, "split_runs")
            return [labels.codes, *self._plan_keys()]
        return [labels.codes]

    def _plan_keys_if_unnamed(self) -> list[np.ndarray]:
        differing = [*_SIZES, "total_tokens", "unique_tokens"]
        if self.wanted.purpose == "plan":
            differing.append("epochs")
        if not set(_SIZES) & set(self.rows) or not self._varies(*differing):
            return []
        rule = "each row is one finished run"
        if has_curves(self.rows):
            rule = "rows with one plan are one run"
        self.table.note(f"{self.table.origin} names no runs, so {rule}.", "unnamed_runs")
        return self._plan_keys()

    def _plan_keys(self) -> list[np.ndarray]:
        if not has_curves(self.rows):
            return [np.arange(len(self.rows))]
        return [_numbers(self.rows[role].array) for role in PLAN_ROLES if role in self.rows]

    def _first_names(
        self, codes: np.ndarray, labels: pd.Categorical | None, *, has_keys: bool
    ) -> list[str]:
        firsts = _first_rows(codes)
        if labels is None:
            return [self._size_and_length(row) if has_keys else self.table.run for row in firsts]
        shown = shown_names(list(labels.categories))
        names = [shown[max(labels.codes[row], 0)] for row in firsts]
        if len(set(names)) == len(names) or "state" in self.rows:
            return names
        sizes = map(self._size_and_length, firsts)
        return [f"{name} {size}" for name, size in zip(names, sizes, strict=True)]

    def _size_and_length(self, row: int) -> str:
        parts = []
        for roles in (_SIZES, ("total_tokens", "tokens")):
            values = [self.rows[role].iat[row] for role in roles if role in self.rows]
            parts += [format_count(value) for value in values if not np.isnan(value)][:1]
        return "-".join(parts)

    def _columns_that_may_split(self) -> dict[str, pd.Categorical]:
        """Those whose values can stand in a name come first."""
        columns = {}
        if "seed" in self.rows:
            columns["seed"] = self.rows["seed"].array
        is_ladder_table = self.wanted.purpose == "ladder" and not self.table.is_log
        if "lr" in self.rows and is_ladder_table and self.rows["lr"].nunique() <= MAX_RUNS:
            rates = pd.Categorical(self.rows["lr"])
            columns[self.roles["lr"]] = rates.rename_categories("{:.12g}".format)
        plain = {name: values for name, values in self.extras.items() if _is_plain(name, values)}
        return columns | plain | self.extras

    def _splits(self, title: str, values: pd.Categorical, runs: np.ndarray) -> bool:
        """Whether rows that differ in this column are different runs, though they share a name."""
        name = fold(title)
        counted = self.is_logged if self.is_logged.any() else ~self.is_logged
        if is_constant(values.codes[counted].astype(float), runs[counted]):
            return False
        is_always_filled = not values[counted].isna().any()
        if name in ("seed", "recipe"):
            return not is_constant(_numbers(values), runs)
        if _ARCHITECTURE.fullmatch(name) and is_always_filled:
            return True
        if is_measured(name) or not self.wanted.reads_metrics:
            return False
        self._refuse_splits_of_the_data(title, values)
        if _LAUNCH_COLUMN.search(name):
            return False
        return is_always_filled and self._are_side_by_side(name, values, runs)

    def _refuse_splits_of_the_data(self, title: str, values: pd.Categorical) -> None:
        present = values[self.is_logged].remove_unused_categories().categories
        is_flag = _SPLIT_FLAG.fullmatch(fold(title)) and set(map(fold, present)) in _YES_AND_NO
        training = [value for value in present if names_training(value)]
        # Beside `train`, a set may have digits, as `c4_val` has. Without it, those may be counts.
        words = [re.sub(r"\d", "", value) for value in present] if training else present
        is_plain = all(map(_PLAIN_SPLIT.fullmatch, words))
        if not is_flag and (not is_plain or is_secret_column(title)):
            return
        evaluation = [value for value in present if is_flag or names_evaluation(value)]
        has_unlabelled = values[self.is_logged].isna().any()
        if not evaluation or not (training or has_unlabelled or len(evaluation) > 1):
            return
        raise InputError(
            f"{self.table.origin} has a loss for each {title!r}: {listed(present, 12)}. "
            f"Choose one, as in {how_to_choose(title, evaluation[0])}.",
            code="several_metrics",
        )

    def _are_side_by_side(self, name: str, values: pd.Categorical, runs: np.ndarray) -> bool:
        """Whether each value brings a curve of its own, from one start or over the same ground."""
        axis = self._axis()
        if axis is None and not set(_SIZES) & set(self.rows):
            return False
        at = np.zeros(len(runs)) if axis is None else axis
        points = pd.DataFrame({"run": runs, "value": values.codes, "at": at})[self.is_logged]
        points = points.drop_duplicates()
        points["shared"] = points.duplicated(["run", "at"], keep=False)
        curves = points.groupby(["run", "value"]).agg(
            start=("at", "min"), end=("at", "max"), shared=("shared", "mean")
        )
        lowest = curves.groupby(level="run").min()
        highest = curves.groupby(level="run").max()
        common_span = lowest["end"] - highest["start"]
        whole_span = highest["end"] - lowest["start"]
        overlap = common_span >= whole_span / 2
        start_together = ~(lowest["start"] < highest["start"])
        if ((overlap & (highest["shared"] > 0.5)) | start_together).all():
            return True
        # At steps of their own, they may as well be the shards that one curve goes round.
        if not (overlap | start_together).all():
            return False
        return bool(_DATA_SET.fullmatch(name)) or self._zigzags(
            points.nlargest(_LATEST_POINTS, "at")
        )

    def _zigzags(self, points: pd.DataFrame) -> bool:
        """Whether the values take turns, and their curves are far smoother apart than as one."""
        for metric in self.metrics.values():
            own = points.assign(loss=metric[points.index])
            own = own[np.isfinite(own["loss"])].sort_values("at", kind="stable")
            changes = own.groupby("run")[["value", "loss"]].diff().dropna().abs()
            apart = own.groupby(["run", "value"])["loss"].diff().abs().sum()
            takes_turns = (changes["value"] > 0).mean() > _LEAST_TURNS
            if takes_turns and changes["loss"].sum() > _ROUGHER * apart > 0:
                return True
        return False

    def _split(
        self, title: str, values: pd.Categorical, runs: np.ndarray, names: list[str]
    ) -> tuple[np.ndarray, list[str]]:
        codes = self._numbered([runs, values.codes])
        check_run_count(self.table.origin, codes.max() + 1)
        firsts = _first_rows(codes)
        parts = np.bincount(runs[firsts])
        is_plain = _is_plain(title, values)
        split_names = []
        for row in firsts:
            name = names[runs[row]]
            value = values[row]
            if is_plain and not pd.isna(value) and (title == "seed" or parts[runs[row]] > 1):
                is_number = title == "seed" or value[0].isdigit()
                name = f"{name} {title} {value}" if is_number else f"{name} ({value})"
            split_names.append(name)
        if title != "seed":
            text = f"Took rows of {self.table.origin} that differ in {title!r} as different runs."
            self.table.note(text, "split_runs")
        return codes, split_names


def has_curves(rows: pd.DataFrame) -> bool:
    """Whether the columns can place a row part of the way through its run."""
    has_length = "total_tokens" in rows or "total_steps" in rows
    return has_length and ("tokens" in rows or "step" in rows)


def has_a_row_for_each_run(table: Table, rows: pd.DataFrame) -> bool:
    is_wandb_runs_table = {"runtime", "created"} <= set(map(fold, table.names))
    return is_wandb_runs_table or ("run" in rows and rows["run"].is_unique)


def is_constant(values: np.ndarray, runs: np.ndarray) -> bool:
    """Whether each run has one value at most, NaN aside."""
    known = ~np.isnan(values)
    some = np.zeros(runs.max(initial=0) + 1)
    some[runs[known]] = values[known]
    return bool((some[runs] == values)[known].all())


def _numbers(values: pd.api.extensions.ExtensionArray) -> np.ndarray:
    """Numbers as they are, and labels by their codes, with NaN for a blank."""
    if isinstance(values, pd.Categorical):
        return np.where(values.codes < 0, np.nan, values.codes)
    return np.asarray(values, float)


def _first_rows(codes: np.ndarray) -> np.ndarray:
    """Of codes that are numbered in order of first appearance."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def _is_plain(title: str, values: pd.Categorical) -> bool:
    """Whether a column's values may be shown in a run's name."""
    return not is_secret_column(title) and all(map(_PLAIN_VALUE.fullmatch, values.categories))


def _told_apart(names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    distinct = []
    for name in map(str.strip, names):
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})".strip())
    return distinct
