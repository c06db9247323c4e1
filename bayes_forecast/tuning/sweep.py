"""A sweep as the model reads it: each run's scale, its setting, and how it ended."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import Note, listed
from bayes_forecast.runs.columns import PLAN_COLUMNS
from bayes_forecast.runs.runset import Ladder, RunSet, complete_columns
from bayes_forecast.runs.sweeps import FINISHED, ends_of, groups_of, settings_of
from bayes_forecast.sentences import tuning as say

SETTINGS = ("peak_lr", "batch_tokens")
# The user's own columns whose values have different optima.
RECIPE_COLUMN = re.compile(r"(.*[./])?(recipe|optimi[sz]er|parametri[sz]ation)", re.IGNORECASE)
DIVERGED = 1.1  # judgement: times the loss of a lower rate at the same scale and batch
BLOWN_UP = 1.5  # judgement: times the best loss at this scale or a smaller one
MOST_SCALES = 100  # judgement: the sampler's time grows with their square


@dataclass(frozen=True, eq=False)
class Sweep:
    """Runs at several settings, by scale: one size, length and schedule.

    Attributes
    ----------
    runs : pandas.DataFrame
        By run, in order of `scale`: `params`, `total_tokens`, `peak_lr`, `batch_tokens`, `loss`,
        `diverged`, and `excess`, which is 100 log(loss / the scale's best loss).
    notes : tuple of Note
    """

    runs: pd.DataFrame
    notes: tuple[Note, ...]

    @cached_property
    def scales(self) -> pd.DataFrame:
        """By scale, in order of compute: `params`, `total_tokens`, `runs` and `diverged`."""
        return self.runs.groupby("scale").agg(
            params=("params", "first"),
            total_tokens=("total_tokens", "first"),
            runs=("diverged", "size"),
            diverged=("diverged", "sum"),
        )

    @cached_property
    def winners(self) -> pd.DataFrame:
        """The best run of each scale that has a healthy one, by scale."""
        healthy = self.runs[~self.runs["diverged"]]
        best = healthy.loc[healthy.groupby("scale")["loss"].idxmin()]
        return best.reset_index().set_index("scale")

    @property
    def states_batch(self) -> bool:
        return bool(self.runs["batch_tokens"].notna().all())

    @cached_property
    def varies_batch(self) -> bool:
        """Whether any scale was run at several batch sizes."""
        return bool(self.runs.groupby("scale")["batch_tokens"].nunique().max() > 1)

    @property
    def last_batch(self) -> float:
        """The batch of the largest scale's best run."""
        return float(self.winners["batch_tokens"].iloc[-1])

    def runs_to_add(self) -> pd.DataFrame:
        """A run beyond each edge of a grid on which its best run lies, the largest scale first."""
        rows = []
        for scale, runs in reversed(list(self.runs.groupby("scale"))):
            if len(runs) == 1:
                continue
            if scale not in self.winners.index:
                slowest = runs.loc[runs["peak_lr"].idxmin()]
                rows.append(_beyond(slowest, "peak_lr", "lowest"))
                continue
            best = self.winners.loc[scale]
            for setting in SETTINGS:
                tried = runs[setting]
                if setting == "batch_tokens" and tried.nunique() < 2:
                    continue
                if best[setting] == tried.min():
                    rows.append(_beyond(best, setting, "lowest"))
                if best[setting] == tried.max():
                    rows.append(_beyond(best, setting, "highest"))
        return pd.DataFrame(rows, columns=["params", "total_tokens", *SETTINGS, "setting", "edge"])


def _beyond(run: pd.Series, setting: str, edge: str) -> dict[str, object]:
    value = run[setting] * (2.0 if edge == "highest" else 0.5)
    return {**run, setting: value, "setting": setting, "edge": edge}


def sweep_of(ladder: Ladder) -> Sweep:
    """The sweep among a ladder's runs, with those that gave no usable loss."""
    every = _with_failed_runs(ladder)
    settings = settings_of(every)
    runs = every.plans[["params", "total_tokens"]].join([settings[list(SETTINGS)], ends_of(every)])
    runs["scale"] = groups_of(every, ())
    # `settings_of` rounds, which tells equal settings. The values themselves are as stated.
    stated = every.plans[list(SETTINGS)].fillna(runs[list(SETTINGS)])
    for name in SETTINGS:
        runs[name] = stated[name].groupby([runs["scale"], runs[name]]).transform("first")
    _require_a_sweep(every, runs)

    notes: list[Note] = []
    runs = _with_known_outcome(runs, notes)
    runs = _at_best_other_settings(runs, settings.drop(columns=list(SETTINGS)), notes)
    runs = _numbered_by_compute(runs, notes)
    _require_a_sweep(every, runs)
    runs["diverged"] = _has_diverged(runs)
    healthy_loss = runs["loss"].mask(runs["diverged"])
    if healthy_loss.isna().all():
        raise InputError("Every run of the sweep diverged. Add lower rates.", "all_diverged")
    best_loss = healthy_loss.groupby(runs["scale"]).transform("min")
    runs["excess"] = 100 * np.log(healthy_loss / best_loss)
    if runs["diverged"].any():
        blank = list(runs.index[runs["loss"].isna()])
        notes.append(say.diverged_runs(int(runs["diverged"].sum()), len(runs), blank, DIVERGED))
    return Sweep(runs.drop(columns="progress"), tuple(notes))


def pared_down(ladder: Ladder) -> Ladder | None:
    """The least of a ladder that gives the same sweep: no column of the user's, and no curves."""
    try:
        runs = sweep_of(ladder).runs
    except InputError:
        return None
    every = _with_failed_runs(ladder)
    plans = every.plans.loc[runs.index, list(PLAN_COLUMNS)].assign(**runs[list(SETTINGS)])
    ends = runs[["loss"]].reset_index()
    has_loss = np.isfinite(runs["loss"]).to_numpy()
    failed = RunSet(*complete_columns(plans[~has_loss], ends[~has_loss]))
    tables = complete_columns(plans[has_loss], ends[has_loss])
    return Ladder(*tables, ladder.metric, failed=None if has_loss.all() else failed)


def _with_failed_runs(ladder: Ladder) -> RunSet:
    """The ladder's runs and its failed ones, each of which has only its failure as a checkpoint."""
    if ladder.failed is None:
        return ladder
    failed = ladder.failed.plans
    for column in ladder.data_columns:  # the ladder may have been cut to the hero's data set
        if column in failed:
            failed = failed[failed[column].isin(ladder.plans[column])]
    plans = pd.concat([ladder.plans.drop(failed.index, errors="ignore"), failed])
    healthy_rows = ladder.checkpoints[~ladder.checkpoints["run"].isin(failed.index)]
    failed_rows = ladder.failed.checkpoints[ladder.failed.checkpoints["run"].isin(failed.index)]
    rows = pd.concat([each.astype({"run": str}) for each in (healthy_rows, failed_rows)])
    return RunSet(*complete_columns(plans, rows))


def _require_a_sweep(every: RunSet, runs: pd.DataFrame) -> None:
    tried = runs.groupby("scale")[list(SETTINGS)].nunique()
    if not (tried > 1).any(axis=None):
        raise InputError(
            "No two runs of one size and length differ in `peak_lr` or `batch_tokens`, so there "
            f"is no sweep. If those columns have other names, give them with {option('columns')}.",
            "no_sweep",
        )
    with_loss = runs[np.isfinite(runs["loss"])]
    for name in ("params", "total_tokens", *SETTINGS):
        lacking = with_loss.index[with_loss[name].isna()]
        is_unstated_batch = name == "batch_tokens" and len(lacking) == len(with_loss)
        if len(lacking) and not is_unstated_batch:
            raise InputError(
                f"Tuning needs each run's `{name}`, and there is none for {listed(lacking)}. Add "
                f"it, or leave them out with {option('exclude')}.",
                "missing_column",
            )
    recipes = [name for name in every.extra_columns if RECIPE_COLUMN.fullmatch(name)]
    for column in (*recipes, *every.data_columns):
        values = every.plans.loc[with_loss.index, column].unique()
        if len(values) > 1:
            raise InputError(
                f"The sweep has several values of `{column}` ({listed(values)}), and each has its "
                f"own optimum. Choose one with {option('where')}.",
                "several_recipes",
            )


def _with_known_outcome(runs: pd.DataFrame, notes: list[Note]) -> pd.DataFrame:
    """Without runs that stopped early in good health, or that may never have been started."""
    has_loss = np.isfinite(runs["loss"])
    farthest = runs["progress"].where(has_loss).groupby(runs["scale"]).transform("max")
    is_unfinished = has_loss & (runs["progress"] < FINISHED * farthest)
    is_only_planned = runs.groupby("scale")["loss"].transform("count") == 0
    stated = runs.columns[runs[has_loss].notna().all()].drop("loss")
    is_unplaced = runs[stated].isna().any(axis=1)
    unknown = is_unfinished | is_only_planned | is_unplaced
    if unknown.any():
        notes.append(say.outcome_unknown(list(runs.index[unknown])))
    return runs[~unknown]


def _at_best_other_settings(
    runs: pd.DataFrame, others: pd.DataFrame, notes: list[Note]
) -> pd.DataFrame:
    """At each rate and batch, the runs with the best weight decay and so on. Seeds all stay."""
    others = others.loc[runs.index]
    swept = [name for name in others if others[name].groupby(runs["scale"]).nunique().max() > 1]
    if not swept:
        return runs
    notes.append(say.other_settings(swept))
    cell = [runs[name] for name in ("scale", *SETTINGS)]
    loss = runs["loss"].fillna(np.inf)
    alike = loss.groupby([*cell, *(others[name] for name in swept)], dropna=False)
    typical = alike.transform("median").fillna(np.inf)
    return runs[typical == typical.groupby(cell, dropna=False).transform("min")]


def _numbered_by_compute(runs: pd.DataFrame, notes: list[Note]) -> pd.DataFrame:
    """Scales numbered from 0. Of too many, those with several runs stay, and then the largest."""
    by_scale = runs.assign(compute=runs["params"] * runs["total_tokens"]).groupby("scale")
    scales = pd.DataFrame({"is_swept": by_scale.size() > 1, "compute": by_scale["compute"].first()})
    kept = scales.sort_values(["is_swept", "compute"]).tail(MOST_SCALES)
    if len(kept) < len(scales):
        notes.append(say.scales_left_out(len(kept), len(scales)))
    number = kept["compute"].rank(method="first").astype(int) - 1
    runs = runs[runs["scale"].isin(kept.index)]
    runs = runs.assign(scale=runs["scale"].map(number))
    return runs.sort_values(["scale", "batch_tokens", "peak_lr", "loss"])


def _has_diverged(runs: pd.DataFrame) -> pd.Series:
    """A loss that is missing, or far above that of a lower rate. A slow run has not diverged."""
    loss = runs["loss"].fillna(np.inf)
    line = [runs["scale"], runs["batch_tokens"]]
    best_so_far = loss.groupby(line, dropna=False).cummin()

    scales = runs.loc[loss.groupby(runs["scale"]).idxmin()]
    sizes = scales[["params", "total_tokens"]].to_numpy()
    is_no_larger = (sizes[None] <= sizes[:, None]).all(axis=2)
    reachable = np.where(is_no_larger, loss[scales.index].to_numpy(), np.inf).min(axis=1)
    is_blown_up = loss > BLOWN_UP * reachable[runs["scale"]]
    is_slower = runs["peak_lr"] < scales["peak_lr"].to_numpy()[runs["scale"]]
    all_blown_up = is_blown_up.groupby(runs["scale"]).transform("all")
    is_too_fast = is_blown_up & (all_blown_up | ~is_slower)
    return np.isinf(loss) | (loss > DIVERGED * best_so_far) | is_too_fast
