"""Runs of one size and length that differ in learning rate or batch size: a sweep, whose worse runs are not seeds."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.errors import option
from bayes_forecast.notes import Finding, Note, counted
from bayes_forecast.runs.runset import Ladder, RunSet

SAME_RUN = (
    "params",
    "total_params",
    "total_tokens",
    "unique_tokens",
    "epochs",
    "phase_start_tokens",
    "decay_fraction",
)
SAME_TEXT = ("schedule", "phases", "recipe")
ROUNDING = 0.02  # a length rounds to a whole batch
FEWEST_SETTINGS = 3  # two may be an accident of hardware
FINISHED = 0.95


def sweep_finding(ladder: RunSet) -> Finding | None:
    """A problem, if the ladder holds a sweep: the fit would follow its typical run, and the hero will be tuned."""
    runs = _runs(ladder)
    swept = runs[runs.groupby("group")["setting"].transform("nunique") >= FEWEST_SETTINGS]
    if swept.empty:
        return None
    by_group = swept.groupby("group")
    varied = [
        what
        for name, what in (("lr", "learning rate"), ("batch", "batch size"))
        if by_group[name].nunique().max() > 1
    ]
    gap = (by_group["loss"].median() / by_group["loss"].min()).median() - 1
    return Finding(
        "rungs",
        "problem",
        f"{len(swept):,} runs, at {counted(by_group.ngroups, 'scale')}, are a sweep over {' and '.join(varied)}, not "
        f"seeds. The fit follows the typical run, which ends {gap:.1%} above the best, so a tuned hero will end lower.",
        f"Keep the best run of each size and length with {option('best', True)}.",
        code="sweep",
    )


def keep_best(ladder: Ladder) -> Ladder:
    """Of each size and length, only the setting whose finished runs end lowest on average, with all its seeds."""
    runs = _runs(ladder)
    # Without a setting to go by, the user's word makes each run one.
    alike = runs.groupby("group")["setting"].transform("nunique") == 1
    unstated = runs["lr"].isna() & alike
    runs["setting"] = runs["setting"].mask(unstated, -1 - np.arange(len(runs)))
    finished = runs[
        runs["progress"] >= FINISHED * runs.groupby("group")["progress"].transform("max")
    ]
    best = finished.groupby(["group", "setting"])["loss"].mean().groupby("group").idxmin()
    kept = finished.index[pd.MultiIndex.from_frame(finished[["group", "setting"]]).isin(list(best))]
    if len(kept) == len(runs):
        note = Note(
            "No two runs of one size and length differ in their settings, so all are kept.",
            "no_sweep",
        )
    else:
        note = Note(
            f"Kept the best of each size and length: {len(kept):,} of {len(runs):,} runs. The forecast is for a hero "
            "tuned as well as they were; the lowest of many noisy losses is a little lucky (selection bias).",
            "best_of_sweep",
        )
    return replace(ladder.select(kept), notes=(*ladder.notes, note))


def _runs(ladder: RunSet) -> pd.DataFrame:
    """By run: its `group` of runs that are otherwise alike, its `setting` of `lr` and `batch`, and where it ended."""
    plans = ladder.plans
    by_run = ladder.checkpoints.assign(progress=ladder.progress).groupby("run", observed=False)
    sized = plans["params"].notna() & plans["total_tokens"].notna()
    keys = [_alike(plans[name]) for name in SAME_RUN] + [_alike(plans["total_flops"].mask(sized))]
    keys += [plans[name] for name in SAME_TEXT if name in plans]
    runs = by_run[["loss", "progress"]].last().set_axis(plans.index)
    logged = pd.Series(by_run["lr"].max().to_numpy(), plans.index).where(
        by_run["lr"].count().to_numpy() > 1
    )
    runs["lr"], runs["batch"] = (
        _alike(plans["peak_lr"].fillna(logged), 0.1),
        _alike(plans["batch_tokens"]),
    )
    runs["group"] = plans.groupby(keys, dropna=False).ngroup()
    runs["setting"] = runs.groupby(["lr", "batch"], dropna=False).ngroup()
    return runs


def _alike(values: pd.Series, rounding: float = ROUNDING) -> pd.Series:
    """A label that values share if they are within rounding of the lowest among them."""
    labels, lowest = {}, -np.inf
    for value in np.unique(values.dropna()):
        lowest = labels[value] = lowest if value <= lowest * (1 + rounding) else value
    return values.map(labels).astype(float)
