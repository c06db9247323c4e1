"""Sets of runs: a ladder, a hero's plan, and a live log."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.results import Plottable
from bayes_forecast.runs.columns import PLAN_COLUMNS, PLAN_NUMBERS, PLAN_TEXTS
from bayes_forecast.runs.phases import mix_changes, rate_of
from bayes_forecast.runs.schedules import GRID, LearningRate, is_logged, logged_rate, memory_of
from bayes_forecast.sentences import ladder as say

if TYPE_CHECKING:
    import xarray as xr

CHECKPOINT_NUMBERS = ("tokens", "step", "lr", "loss")
EVENT_KINDS = ("note", "training", "measurement")
# The user's own columns that say what a run was trained on, with or without a config's prefix.
DATA_COLUMN = re.compile(r"(.*[./])?(train(ing)?_)?(data|data_?set|corpus)(_name)?", re.IGNORECASE)
CURVE_END = 0.9  # judgement: a checkpoint before this share of its run is not a final loss
ONE_EPOCH = 1.01  # judgement: up to here, a second pass over the data is the rounding of the first


@dataclass(frozen=True, eq=False)
class RunSet:
    """Runs with every column present: numbers are float64, and unknown is NaN ("" for text).

    Attributes
    ----------
    plans : pandas.DataFrame
        Indexed by run name, with `PLAN_COLUMNS` and then any columns of the user's own.
    checkpoints : pandas.DataFrame
        A categorical `run`, and `CHECKPOINT_NUMBERS`. A row without `tokens` is the end of its run.
    given_rates : mapping
        A planned hero's logged learning rate, which must not depend on the checkpoints asked for.
    reading_notes : tuple of Note
        From reading a plan file. A ladder has `notes` instead.
    """

    plans: pd.DataFrame
    checkpoints: pd.DataFrame
    given_rates: Mapping[str, LearningRate] = field(default_factory=dict, kw_only=True)
    reading_notes: tuple[Note, ...] = field(default=(), kw_only=True)

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Self:
        """Split a clean table that has one row per checkpoint. Nothing is validated here."""
        stated = table.drop(columns=list(CHECKPOINT_NUMBERS), errors="ignore")
        by_run = stated.groupby("run", sort=False, observed=True)
        plans = by_run.first()
        constant = by_run.nunique().max() == 1
        kept = [name for name in plans if name in PLAN_COLUMNS or constant[name]]
        return cls(*complete_columns(plans[kept], table))

    def to_table(self) -> pd.DataFrame:
        """One row per checkpoint, without the columns that nothing fills."""
        plans = self.plans.mask(self.plans == "").dropna(axis=1, how="all")
        rows = self.checkpoints.dropna(axis=1, how="all")
        table = plans.iloc[self.run_index].rename_axis("run").reset_index()
        return pd.concat([table, rows.drop(columns="run").reset_index(drop=True)], axis=1)

    @property
    def extra_columns(self) -> list[str]:
        """The user's own columns in `plans`."""
        return [name for name in self.plans if name not in PLAN_COLUMNS]

    @property
    def data_columns(self) -> list[str]:
        """Those of the user's own columns that name the data set."""
        named = [name for name in self.extra_columns if DATA_COLUMN.fullmatch(name)]
        return [name for name in named if self.plans[name].dtype != float]

    def groups(self, column: str) -> list[str | float]:
        """The values by which a column splits the runs; none if each run has its own."""
        values = list(self.plans[column].unique())
        return values if len(values) < len(self.plans) else []

    @property
    def run_index(self) -> np.ndarray:
        """Each checkpoint's row in `plans`."""
        runs = self.checkpoints["run"].cat
        return self.plans.index.get_indexer(runs.categories)[runs.codes]

    @property
    def progress(self) -> np.ndarray:
        """Each checkpoint's share of its run."""
        total = self.plans["total_tokens"].to_numpy()[self.run_index]
        share = self.checkpoints["tokens"].to_numpy() / total
        return np.where(np.isnan(share), 1.0, share)

    @property
    def has_curves(self) -> bool:
        """Whether any checkpoint lies well before the end of its run."""
        return bool((self.progress < CURVE_END).any())

    @property
    def flops(self) -> pd.Series:
        """Each run's planned compute: its own count, or else 6 x params x tokens."""
        plans = self.plans
        return plans["total_flops"].fillna(6.0 * plans["params"] * plans["total_tokens"])

    @cached_property
    def logged_rates(self) -> dict[str, LearningRate]:
        """The learning rate of each run that spells it out, in phases or in a logged column."""
        lr = self.checkpoints["lr"].to_numpy()
        known = np.isfinite(lr)
        progress = self.progress
        owner = self.run_index
        rates = {}
        for index in np.unique(owner[known]):
            rows = known & (owner == index)
            if is_logged(lr[rows]):
                plan = self.plans.iloc[index]
                rates[self.plans.index[index]] = logged_rate(plan, progress[rows], lr[rows])
        rates |= {name: rate for name, rate in self.given_rates.items() if name in self.plans.index}
        phased = self.plans[self.plans["phases"] != ""].to_dict("index")
        return rates | {name: rate_of(plan) for name, plan in phased.items()}

    def rate(self, name: str) -> LearningRate:
        """The run's phases or logged learning rate, or else its named schedule."""
        plan = self.plans.loc[name].to_dict()
        if name in self.logged_rates:
            return replace(self.logged_rates[name], memory=memory_of(plan))
        return rate_of(plan)

    @cached_property
    def stages(self) -> np.ndarray:
        """For each checkpoint, how many reasons for its loss to rise the plan has given by then.

        They are a change of data mix, a re-warm and a second pass over the data. Such a rise is no
        spike.
        """
        stages = np.zeros(len(self.checkpoints), dtype=int)
        progress = self.progress
        owner = self.run_index
        for index, (name, plan) in enumerate(self.plans.to_dict("index").items()):
            total = plan["total_tokens"]
            starts = [change.start / total for change in mix_changes(plan)]
            starts += [ONE_EPOCH * plan["unique_tokens"] / total, ONE_EPOCH / plan["epochs"]]
            if plan["phases"]:
                rising = np.diff(self.rate(name).decay) > 0
                starts += list(GRID[:-1][np.diff(rising, prepend=0) > 0])
            stages[owner == index] = (progress[owner == index, None] > starts).sum(axis=1)
        return stages

    def select(self, names: Iterable[str]) -> Self:
        """Only these runs."""
        wanted = list(names)
        self._require(wanted)
        plans = self.plans[self.plans.index.isin(wanted)]
        rows = self.checkpoints[self.checkpoints["run"].isin(wanted)]
        plans, rows = complete_columns(plans, rows)
        return replace(self, plans=plans, checkpoints=rows)

    def without(self, names: Iterable[str]) -> Self:
        """All runs but these."""
        unwanted = list(names)
        self._require(unwanted)
        return self.select(self.plans.index.difference(unwanted))

    def _require(self, names: list[str]) -> None:
        unknown = [name for name in names if name not in self.plans.index]
        if unknown:
            known = listed(self.plans.index, 20)
            raise InputError(
                f"No run is named {unknown[0]!r}. The runs are: {known}.", code="unknown_run"
            )

    def to_dataset(self) -> xr.Dataset:
        """The runs over the dimensions `run` and `checkpoint`."""
        import xarray as xr

        variables: dict[str, tuple] = {
            key: ("run", self.plans[name].to_numpy())
            for name, key in _variable_names(self.extra_columns).items()
        }
        variables["run_index"] = ("checkpoint", self.run_index.astype(np.int32))
        for name in CHECKPOINT_NUMBERS:
            if self.checkpoints[name].notna().any():
                variables[name] = ("checkpoint", self.checkpoints[name].to_numpy(float))
        given = np.flatnonzero(self.plans.index.isin(list(self.given_rates)))
        if len(given):
            rates = [self.given_rates[name] for name in self.plans.index[given]]
            curves = np.array([(rate.decay, rate.applied) for rate in rates])
            variables["rate_run_index"] = ("rate", given)
            variables["rate_curves"] = (("rate", "curve", "grid"), curves)
        attrs = {"extra_columns": json.dumps(self.extra_columns)}
        return xr.Dataset(variables, coords={"run": self.plans.index.to_numpy(object)}, attrs=attrs)

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """The reverse of `to_dataset`. An older file has fewer plan columns."""
        names = [str(name) for name in dataset["run"].values]
        keys = _variable_names(json.loads(dataset.attrs.get("extra_columns", "[]")))
        stored = {name: dataset[key].values for name, key in keys.items() if key in dataset}
        plans = pd.DataFrame(stored, index=names)
        logged = {name: dataset[name].values for name in CHECKPOINT_NUMBERS if name in dataset}
        rows = pd.DataFrame(logged)
        rows["run"] = pd.Categorical.from_codes(dataset["run_index"].values, names)
        rates = {}
        if "rate_curves" in dataset:
            owners = dataset["rate_run_index"].values
            for index, curves in zip(owners, dataset["rate_curves"].values, strict=True):
                rates[names[index]] = LearningRate(*curves)
        return cls(*complete_columns(plans, rows), given_rates=rates)


def _variable_names(extra_columns: Iterable[str]) -> dict[str, str]:
    """By plan column. The user's own go by number, since netCDF allows only some names."""
    numbered = {name: f"extra_{index}" for index, name in enumerate(extra_columns)}
    return {name: name for name in PLAN_COLUMNS} | numbered


@dataclass(frozen=True, eq=False, repr=False)
class Ladder(RunSet, Plottable):
    """Validated small runs, sorted by run and tokens. Every loss is positive and finite.

    Attributes
    ----------
    plans : pandas.DataFrame
        A row for each rung, with the columns of docs/plans.md and any of the user's own.
    checkpoints : pandas.DataFrame
        `run`, `tokens`, `step`, `lr` and `loss`.
    metric : str
    notes : tuple of str
        Whatever reading dropped, converted or assumed. Each has a `code`.
    hero : RunSet or None
        The plan that a ladder.toml names.
    account : dict
        What became of the source's values of the metric: how many were "kept", and how many were
        left out for each cause.
    sweep : Ladder or None
        Where these are the best runs of a sweep, all of its runs.
    failed : RunSet or None
        The runs with a `peak_lr` that diverged or have no loss, which `tune` learns from. Each has
        one checkpoint, whose loss is infinite, or NaN for a blank.

    Examples
    --------
    >>> ladder = bf.read_ladder("ladder.csv")
    >>> len(ladder.without(["d768"]).plans)
    3
    """

    _presenter = "ladder"
    metric: str = "loss"
    notes: tuple[Note, ...] = ()
    hero: RunSet | None = None
    account: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    sweep: Ladder | None = field(default=None, kw_only=True)
    failed: RunSet | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        rungs = counted(len(self.plans), "rung")
        checkpoints = counted(len(self.checkpoints), "checkpoint")
        span = f"{self.flops.min():.2g} to {self.flops.max():.2g} FLOPs"
        return f"<Ladder of {self.metric!r}: {rungs} and {checkpoints}, {span}>"

    def select(self, names: Iterable[str]) -> Self:
        """Only these runs. The rest of a sweep goes too, or it would bring the others back."""
        return replace(super().select(names), sweep=None)

    def without(self, names: Iterable[str]) -> Self:
        """All runs but these, which may be among the failed ones."""
        if self.failed is None:
            return super().without(names)
        unwanted = pd.Index(list(names))
        only_failed = self.failed.plans.index.difference(self.plans.index)
        others = self.failed.plans.index.difference(unwanted)
        failed = self.failed.select(others) if len(others) else None
        return replace(super().without(unwanted.difference(only_failed)), failed=failed)

    def on_data_of(self, hero: RunSet | None) -> Self:
        """Of rungs from several data sets, those of the one that the hero's plan names."""
        if hero is None:
            return self
        ladder = self
        for column in self.data_columns:
            named = set(hero.plans.get(column, [])) - {""}
            if len(named) == 1 and len(ladder.groups(column)) > 1:
                ladder = ladder._with_value(column, named.pop())
        return ladder

    def _with_value(self, column: str, value: str) -> Self:
        runs = self.plans.index[self.plans[column] == value]
        if len(runs) < 2:
            raise InputError(
                f"The hero's {column} is {value!r}, and a fit needs two rungs with that. The "
                f"rungs have: {listed(self.groups(column), 20)}.",
                "too_few_rungs",
            )
        note = say.rungs_chosen(column, value, kept=len(runs), total=len(self.plans))
        return replace(self.select(runs), notes=(*self.notes, note))


def complete_columns(
    plans: pd.DataFrame, checkpoints: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give two tables the columns and types of a `RunSet`. Other columns of `plans` stay."""
    extra = [name for name in plans if name not in (*PLAN_COLUMNS, *CHECKPOINT_NUMBERS, "run")]
    extra_numbers = [name for name in extra if is_numeric_dtype(plans[name].infer_objects())]
    columns = {}
    for name in (*PLAN_COLUMNS, *extra):
        if name not in plans:
            columns[name] = np.full(len(plans), "" if name in PLAN_TEXTS else np.nan)
        elif name in PLAN_NUMBERS or name in extra_numbers:
            columns[str(name)] = plans[name].to_numpy(float, na_value=np.nan)
        else:
            texts = ["" if pd.isna(value) else str(value) for value in plans[name]]
            columns[str(name)] = np.array(texts, dtype=str)
    full = pd.DataFrame(columns, index=pd.Index([str(name) for name in plans.index], name="run"))
    rows = checkpoints.reindex(columns=CHECKPOINT_NUMBERS).astype(float).reset_index(drop=True)
    runs = pd.Categorical(checkpoints["run"]).rename_categories(str).set_categories(full.index)
    rows.insert(0, "run", runs)
    return full, rows


@dataclass(frozen=True, eq=False)
class LiveLog:
    """One metric of a live log.

    Attributes
    ----------
    rows : pandas.DataFrame
        `run` ("" where the log names none), `step` and `tokens` (either may be NaN throughout),
        `loss`, `logged`, and `time` (seconds since the epoch, UTC; NaN where unknown). A row that
        is `logged` with a NaN or infinite loss is a failure of the run; one that is not `logged` is
        a checkpoint to forecast.
    plans : pandas.DataFrame or None
        By run, whatever plan columns the log had.
    reach : pandas.DataFrame or None
        By run, the last `step` and `tokens` (either may be NaN) of any of its series.
    """

    rows: pd.DataFrame
    metric: str = "loss"
    notes: tuple[str, ...] = ()
    plans: pd.DataFrame | None = None
    reach: pd.DataFrame | None = None
    unread_lines: int = 0  # whole lines, later than the last that was read, that could not be
