"""Sets of runs: a ladder, a hero's plan, and a live log."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.results import Plottable
from bayes_forecast.runs.columns import PLAN_COLUMNS, PLAN_NUMBERS, PLAN_TEXTS
from bayes_forecast.runs.phases import mix_changes, rate_of
from bayes_forecast.runs.schedules import GRID, LearningRate, is_logged, logged_rate, memory_of

if TYPE_CHECKING:
    import xarray as xr

CHECKPOINT_NUMBERS = ("tokens", "step", "lr", "loss")
EVENT_KINDS = ("note", "training", "measurement")


@dataclass(frozen=True, eq=False)
class RunSet:
    """Runs with every column present: numbers are float64, and unknown is NaN ("" for text).

    `plans` is indexed by run name and has `PLAN_COLUMNS`, then any columns of the user's own. `checkpoints` has a
    categorical `run` and `CHECKPOINT_NUMBERS`; a checkpoint without `tokens` is the end of its run. A planned hero
    keeps a logged learning rate in `given_rates`, so that it does not depend on which checkpoints are asked for.
    """

    plans: pd.DataFrame
    checkpoints: pd.DataFrame
    given_rates: Mapping[str, LearningRate] = field(default_factory=dict, kw_only=True)
    reading_notes: tuple[Note, ...] = field(
        default=(), kw_only=True
    )  # of a plan file; a ladder has `notes`

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Self:
        """Split a clean table that has one row per checkpoint. Nothing is validated here."""
        by_run = table.drop(columns=list(CHECKPOINT_NUMBERS), errors="ignore").groupby(
            "run", sort=False, observed=True
        )
        plans = by_run.first()
        plans = plans[
            [name for name in plans if name in PLAN_COLUMNS or by_run[name].nunique().max() == 1]
        ]
        return cls(*complete_columns(plans, table))

    def to_table(self) -> pd.DataFrame:
        """One row per checkpoint, without the columns that nothing fills."""
        plans = self.plans.mask(self.plans == "")
        rows = self.checkpoints.dropna(axis=1, how="all")
        table = (
            plans.dropna(axis=1, how="all").iloc[self.run_index].rename_axis("run").reset_index()
        )
        return pd.concat([table, rows.drop(columns="run").reset_index(drop=True)], axis=1)

    @property
    def extra_columns(self) -> list[str]:
        """The user's own columns in `plans`."""
        return [name for name in self.plans if name not in PLAN_COLUMNS]

    @property
    def run_index(self) -> np.ndarray:
        """Each checkpoint's row in `plans`."""
        runs = self.checkpoints["run"].cat
        return self.plans.index.get_indexer(runs.categories)[runs.codes]

    @property
    def progress(self) -> np.ndarray:
        """Each checkpoint's share of its run."""
        share = (
            self.checkpoints["tokens"].to_numpy()
            / self.plans["total_tokens"].to_numpy()[self.run_index]
        )
        return np.where(np.isnan(share), 1.0, share)

    @property
    def has_curves(self) -> bool:
        """Whether any checkpoint lies well before the end of its run."""
        return bool((self.progress < 0.9).any())

    @property
    def flops(self) -> pd.Series:
        """Each run's planned compute: its own count, or else 6 x params x tokens."""
        return self.plans["total_flops"].fillna(
            6.0 * self.plans["params"] * self.plans["total_tokens"]
        )

    @cached_property
    def logged_rates(self) -> dict[str, LearningRate]:
        """The learning rate of each run that spells it out, in phases or else in a logged column."""
        lr = self.checkpoints["lr"].to_numpy()
        known = np.flatnonzero(np.isfinite(lr))
        progress, lr, owner, rates = self.progress[known], lr[known], self.run_index[known], {}
        for index in np.unique(owner):
            if is_logged(own := lr[owner == index]):
                rates[self.plans.index[index]] = logged_rate(
                    self.plans.iloc[index], progress[owner == index], own
                )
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

        They are a change of data mix, a re-warm and a second pass over the data. Such a rise is no spike.
        """
        stages, progress, owner = (
            np.zeros(len(self.checkpoints), dtype=int),
            self.progress,
            self.run_index,
        )
        for index, (name, plan) in enumerate(self.plans.to_dict("index").items()):
            total = plan["total_tokens"]
            starts = [change.start / total for change in mix_changes(plan)]
            starts += [1.01 * plan["unique_tokens"] / total, 1.01 / plan["epochs"]]
            if plan["phases"]:
                starts += list(
                    GRID[:-1][np.diff(np.diff(self.rate(name).decay) > 0, prepend=0) > 0]
                )
            stages[owner == index] = (progress[owner == index, None] > starts).sum(axis=1)
        return stages

    def select(self, names: Iterable[str]) -> Self:
        """Only these runs."""
        wanted = list(names)
        self._require(wanted)
        plans = self.plans[self.plans.index.isin(wanted)]
        plans, rows = complete_columns(
            plans, self.checkpoints[self.checkpoints["run"].isin(wanted)]
        )
        return replace(self, plans=plans, checkpoints=rows)

    def without(self, names: Iterable[str]) -> Self:
        """All runs but these."""
        unwanted = list(names)
        self._require(unwanted)
        return self.select(self.plans.index.difference(unwanted))

    def _require(self, names: list[str]) -> None:
        if unknown := [name for name in names if name not in self.plans.index]:
            known = listed(self.plans.index, 20)
            raise InputError(
                f"No run is named {unknown[0]!r}. The runs are: {known}.", code="unknown_run"
            )

    def to_dataset(self) -> xr.Dataset:
        """The runs over the dimensions `run` and `checkpoint`."""
        import xarray as xr

        # The user's columns go by number, since netCDF allows only some names.
        keys = {name: name for name in PLAN_COLUMNS} | {
            name: f"extra_{i}" for i, name in enumerate(self.extra_columns)
        }
        variables: dict[str, tuple] = {
            key: ("run", self.plans[name].to_numpy()) for name, key in keys.items()
        }
        variables["run_index"] = ("checkpoint", self.run_index.astype(np.int32))
        for name in CHECKPOINT_NUMBERS:
            if self.checkpoints[name].notna().any():
                variables[name] = ("checkpoint", self.checkpoints[name].to_numpy(float))
        if given := [
            index for index, name in enumerate(self.plans.index) if name in self.given_rates
        ]:
            rates = [self.given_rates[name] for name in self.plans.index[given]]
            variables["rate_run_index"] = ("rate", np.array(given))
            variables["rate_curves"] = (
                ("rate", "curve", "grid"),
                np.array([(r.decay, r.applied) for r in rates]),
            )
        attrs = {"extra_columns": json.dumps(self.extra_columns)}
        return xr.Dataset(variables, coords={"run": self.plans.index.to_numpy(object)}, attrs=attrs)

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        names = [str(name) for name in dataset["run"].values]
        keys = {name: name for name in PLAN_COLUMNS if name in dataset}  # an older file has fewer
        keys |= {
            name: f"extra_{i}"
            for i, name in enumerate(json.loads(dataset.attrs.get("extra_columns", "[]")))
        }
        plans = pd.DataFrame({name: dataset[key].values for name, key in keys.items()}, index=names)
        rows = pd.DataFrame(
            {name: dataset[name].values for name in CHECKPOINT_NUMBERS if name in dataset}
        )
        rows["run"] = pd.Categorical.from_codes(dataset["run_index"].values, names)
        rates = {}
        if "rate_curves" in dataset:
            pairs = zip(
                dataset["rate_run_index"].values, dataset["rate_curves"].values, strict=True
            )
            rates = {names[index]: LearningRate(*curves) for index, curves in pairs}
        return cls(*complete_columns(plans, rows), given_rates=rates)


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

    def __repr__(self) -> str:
        size = (
            f"{counted(len(self.plans), 'rung')} and {counted(len(self.checkpoints), 'checkpoint')}"
        )
        return f"<Ladder of {self.metric!r}: {size}, {self.flops.min():.2g} to {self.flops.max():.2g} FLOPs>"


def complete_columns(
    plans: pd.DataFrame, checkpoints: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give a pair of tables the columns and types that a `RunSet` holds. Other columns of `plans` stay."""
    extra = [name for name in plans if name not in (*PLAN_COLUMNS, *CHECKPOINT_NUMBERS, "run")]
    columns = {}
    for name in (*PLAN_COLUMNS, *extra):
        if name not in plans:
            columns[name] = np.full(len(plans), "" if name in PLAN_TEXTS else np.nan)
        elif name in PLAN_NUMBERS or (
            name in extra and pd.api.types.is_numeric_dtype(plans[name].infer_objects())
        ):
            columns[str(name)] = plans[name].to_numpy(float, na_value=np.nan)
        else:
            columns[str(name)] = np.array(
                ["" if pd.isna(value) else str(value) for value in plans[name]], dtype=str
            )
    full = pd.DataFrame(columns, index=pd.Index([str(name) for name in plans.index], name="run"))
    rows = checkpoints.reindex(columns=CHECKPOINT_NUMBERS).astype(float).reset_index(drop=True)
    runs = pd.Categorical(checkpoints["run"]).rename_categories(str).set_categories(full.index)
    rows.insert(0, "run", runs)
    return full, rows


@dataclass(frozen=True, eq=False)
class LiveLog:
    """One metric of a live log.

    `rows` has `run` ("" where the log names none), `step` and `tokens` (either may be NaN throughout),
    `loss`, `logged`, and `time` (seconds since the epoch, UTC; NaN where unknown). A row that is `logged` with a NaN or
    infinite loss is a failure of the run; one that is not `logged` is a checkpoint to forecast. `plans` holds whatever
    plan columns the log had, by run, and `reach` the last `step` and `tokens` (either may be NaN) of any of its series.
    """

    rows: pd.DataFrame
    metric: str = "loss"
    notes: tuple[str, ...] = ()
    plans: pd.DataFrame | None = None
    reach: pd.DataFrame | None = None
    unread_lines: int = 0  # whole lines, later than the last that was read, that could not be
