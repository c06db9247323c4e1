"""A sweep: runs of one size and length that differ in their settings. Its worse runs are not seeds.

A hero will be tuned, so a ladder keeps the best setting of each size and length.
"""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.sentences import ladder as say

SAME_NUMBERS = (
    "params",
    "total_params",
    "total_tokens",
    "unique_tokens",
    "epochs",
    "phase_start_tokens",
    "decay_fraction",
    "fork_tokens",
)
SAME_TEXTS = ("schedule", "phases", "recipe")
# The user's own columns that are settings too, with or without a config's prefix.
OTHER_SETTING = re.compile(
    r"(.*[./_])?(weight_decay|wd|beta_?[12]|momentum|eps|epsilon|dropout|grad_clip|max_grad_norm)",
    re.IGNORECASE,
)
ROUNDING = 0.02  # judgement: a length rounds to a whole batch
LOGGED_ROUNDING = 0.1  # judgement: a logged rate is seldom read at its very peak
FINISHED = 0.95  # judgement: of the way that the group's farthest run got


def keep_best(ladder: Ladder, *, unstated: bool = True, read: Collection[str] = ()) -> Ladder:
    """Keep, of each size and length, the setting that ends lowest on average, with all its seeds.

    Parameters
    ----------
    ladder : Ladder
    unstated : bool
        Where runs state no settings, take each for a setting of its own, and not for a seed.
    read : collection of str
        Columns that the law reads. It explains what they do, so no run is dropped for them.

    Returns
    -------
    Ladder
        With every run in `sweep`; or the ladder itself if it holds no sweep.
    """
    settings = settings_of(ladder).drop(columns=list(read), errors="ignore")
    runs = ends_of(ladder).assign(group=groups_of(ladder, read))
    differs = settings.groupby(runs["group"]).transform("nunique") > 1
    swept = differs.any(axis=1)
    stated = settings.where(differs).assign(group=runs["group"])
    runs["setting"] = stated.groupby(list(stated), dropna=False).ngroup()
    if unstated:
        silent = ~swept & (settings["peak_lr"].isna() if "peak_lr" in settings else False)
        runs["setting"] = runs["setting"].mask(silent, -1 - np.arange(len(runs)))
        swept |= silent & runs["group"].duplicated(keep=False)

    if not swept.any():
        if unstated and ladder.sweep is None:
            return replace(ladder, notes=(*ladder.notes, say.no_sweep()))
        return ladder
    winners = _winners(runs[swept])
    kept = ladder.select([*runs.index[~swept], *winners])
    largest_first = ladder.flops[winners].sort_values(ascending=False, kind="stable").index
    won_with = {run: settings.loc[run, differs.loc[run]].to_dict() for run in largest_first}
    note = say.best_of_sweep(won_with, swept=int(swept.sum()))
    return replace(kept, notes=(*ladder.notes, note), sweep=ladder.sweep or ladder)


def _winners(runs: pd.DataFrame) -> pd.Index:
    """The finished runs of each group's best setting."""
    farthest = runs.groupby("group")["progress"].transform("max")
    finished = runs[runs["progress"] >= FINISHED * farthest]
    mean_loss = finished.groupby("setting")["loss"].transform("mean")
    best_run = mean_loss.groupby(finished["group"]).idxmin()
    return finished.index[finished["setting"].isin(finished["setting"][best_run])]


def ends_of(ladder: RunSet) -> pd.DataFrame:
    """By run, its last `loss` and `progress`."""
    rows = ladder.checkpoints.assign(progress=ladder.progress)
    by_run = rows.groupby("run", observed=False)
    return by_run[["loss", "progress"]].last().set_axis(ladder.plans.index)


def groups_of(ladder: RunSet, read: Collection[str]) -> pd.Series:
    """By run, a number that it shares with the runs that differ in their settings alone."""
    plans = ladder.plans
    sized = plans["params"].notna() & plans["total_tokens"].notna()
    keys = [_rounded(plans[name]) for name in SAME_NUMBERS]
    keys.append(_rounded(plans["total_flops"].mask(sized)))
    keys += [plans[name] for name in (*SAME_TEXTS, *ladder.data_columns, *read) if name in plans]
    return plans.groupby(keys, dropna=False).ngroup()


def settings_of(ladder: RunSet) -> pd.DataFrame:
    """By run, `peak_lr`, `batch_tokens` and the user's other settings; NaN where not stated."""
    plans = ladder.plans
    logged = ladder.checkpoints.groupby("run", observed=False)["lr"]
    logged_peak = logged.max().where(logged.count() > 1).set_axis(plans.index)
    settings = {
        "peak_lr": _rounded(plans["peak_lr"].fillna(logged_peak), LOGGED_ROUNDING),
        "batch_tokens": _rounded(plans["batch_tokens"]),
    }
    for name in ladder.extra_columns:
        if OTHER_SETTING.fullmatch(name) and plans[name].dtype == float:
            settings[name] = plans[name]
    return pd.DataFrame(settings)


def _rounded(values: pd.Series, rounding: float = ROUNDING) -> pd.Series:
    """Each value as the lowest of those that it is within rounding of."""
    labels = {}
    lowest = -np.inf
    for value in np.unique(values.dropna()):
        if value > lowest * (1 + rounding):
            lowest = value
        labels[value] = lowest
    return values.map(labels).astype(float)
