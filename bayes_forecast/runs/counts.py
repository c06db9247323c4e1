"""Refuse counts that cannot all be true: of FLOPs, parameters, tokens, steps and epochs."""

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.formatting import format_count
from bayes_forecast.notes import listed
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.sizing import flops_ratio, reach, sizing_of

# Times 6ND, by judgement: from a model that is mostly embeddings to a very long context.
POSSIBLE_FLOPS = (0.1, 30.0)
# Derived: conventions differ by a factor of 2 (multiply-adds) or 3 (the forward pass alone).
OTHER_CONVENTION = 1.8
SAME_RATIO = 1.3  # judgement: ratios to 6ND within this factor show no trend with size
POSSIBLE_TOKENS = (0.5, 1e6)  # judgement: per parameter, for the typical rung
FEWEST_TOKENS = 0.005  # judgement: per parameter, for any rung; a real one has 0.036
OTHER_UNIT = 300.0  # judgement: a missing suffix is a factor of 1,000, and so is a sequence
SHORT_RUN = 1.0  # judgement: so many tokens per parameter can be meant, however long the rungs are
OTHER_BATCH = 1.5  # derived: below the 2 of a forgotten device or accumulation step
SMALLEST_BATCH = 1 / 30  # judgement: of the smallest rung's; a sequence has hundreds of tokens
FIRST_STEPS = 10  # judgement: a log may count from 0, which matters before this step
POSSIBLE_REACH = (1e-3, 1e5)  # judgement: times the smallest rung's compute, and the largest's
# Derived: beyond this, the prior's interval for repeats reaches the loss of an untrained model.
EPOCHS_BY_PRIOR = 64.0
EPOCHS_BEYOND_RUNGS = 5.0  # judgement: times the most that a rung runs
MOST_EPOCHS = 1000.0  # judgement: the backtests end at 400


def require_possible_ladder(ladder: RunSet) -> None:
    """Raise an InputError if the rungs' counts contradict each other."""
    _require_total_flops(ladder.plans)
    _require_possible_tokens(ladder.plans)
    _require_planned_batch(ladder)


def require_possible_hero(ladder: RunSet, hero: RunSet) -> None:
    """Raise an InputError if a hero is counted unlike its ladder, or is beyond any model."""
    require_possible_ladder(ladder)  # or the hero would be blamed for the ladder's fault
    _require_planned_batch(hero)
    _require_same_convention(ladder, hero.plans)
    _require_same_units(ladder.plans, hero.plans)
    _require_within_reach(ladder, hero)
    _require_few_epochs(ladder.plans, hero.plans)


def _require_total_flops(plans: pd.DataFrame) -> None:
    ratios = _over_6nd(plans)
    if ratios.empty:
        return
    if not ratios.between(*POSSIBLE_FLOPS).any():
        raise InputError(
            f"The ladder's FLOPs are about {ratios.median():.2g} times 6ND, so that column cannot "
            "be each run's total compute. It may be per token, sequence or step, or the tokens "
            "may be in another unit. Correct that, or remove the column of FLOPs.",
            "flops_not_total",
        )
    convention = _conventions(ratios, plans["params"])
    nearest_to_6nd = np.log(ratios).abs().groupby(convention).median().idxmin()
    usual = convention[ratios.index] == nearest_to_6nd
    if not usual.all():
        odd = [f"{run} ({ratio:.2g})" for run, ratio in _beyond(ratios[~usual], 1.0).items()]
        raise InputError(
            f"The FLOPs of {listed(odd)}, in multiples of 6ND, are unlike the other rungs' "
            f"{ratios[usual].median():.2g}. Count every rung's FLOPs, params and tokens alike, "
            "or remove the column of FLOPs.",
            "flops_mismatch",
        )


def _conventions(ratios: pd.Series, params: pd.Series) -> pd.Series:
    """By run, a number for its way of counting FLOPs: a new one starts where the ratios jump.

    What 6ND misses (embeddings, attention) fades with size, so a step towards 6ND is no jump if
    the size grows by as much.
    """
    log_ratio = np.log(ratios).sort_values()
    step = log_ratio.diff()
    growth = np.log(params[log_ratio.index]).diff()
    tolerance = np.log(SAME_RATIO)
    fades_from_above = (log_ratio.shift() > -tolerance) & (-growth >= step)
    fades_from_below = (log_ratio < tolerance) & (growth >= step)
    jumps = (step > np.log(OTHER_CONVENTION)) & ~fades_from_above & ~fades_from_below
    return jumps.cumsum()


def _require_possible_tokens(plans: pd.DataFrame) -> None:
    ratios = _tokens_per_parameter(plans)
    if ratios.empty:
        return
    typical = ratios.median()
    if not POSSIBLE_TOKENS[0] < typical < POSSIBLE_TOKENS[1]:
        guess = "tokens may be steps or sequences" if typical < 1 else "params may be in millions"
        raise InputError(
            f"The rungs have about {format_count(typical)} tokens per parameter, unlike any "
            f"pretraining run. Their {guess}. Give both as plain counts.",
            "tokens_implausible",
        )
    odd = _beyond(ratios[~ratios.between(FEWEST_TOKENS, POSSIBLE_TOKENS[1])] / typical, OTHER_UNIT)
    if len(odd):
        named = [f"{run} has {format_count(ratios[run])}" for run in odd.index]
        raise InputError(
            f"The typical rung has {format_count(typical)} tokens per parameter, but "
            f"{listed(named)}. Look for a missing M, B or T.",
            "tokens_implausible",
        )


def _require_planned_batch(runs: RunSet) -> None:
    """A batch may ramp up or grow, so it is enough that some stretch of a run has the plan's."""
    batch = runs.plans["batch_tokens"].dropna()
    if batch.empty or runs.checkpoints["step"].isna().all():
        return
    rows = runs.checkpoints.dropna(subset=["step", "tokens"]).astype({"run": str})
    rows = rows.sort_values(["run", "step"])
    stretches = rows.groupby("run")[["step", "tokens"]].diff()
    stretches = stretches.fillna(rows[rows["step"] >= FIRST_STEPS])
    per_step = (stretches["tokens"] / stretches["step"])[stretches["step"] > 0]
    by_run = per_step.groupby(rows["run"])
    logged = batch.reindex(by_run.min().index).clip(by_run.min(), by_run.max())
    odd = _beyond(logged / batch, OTHER_BATCH)
    if len(odd):
        run = odd.index[0]
        raise InputError(
            f"Steps and tokens contradict batch_tokens in {listed(odd.index)}: in {run} they give "
            f"{format_count(logged[run])} tokens per step, not {format_count(batch[run])}. Correct "
            "one of them. Steps are optimizer steps, and a batch counts all devices.",
            "batch_mismatch",
        )


def _require_same_convention(ladder: RunSet, heroes: pd.DataFrame) -> None:
    rungs = _over_6nd(ladder.plans)
    if sizing_of(ladder) != "flops" or rungs.empty:
        return
    has_trend = rungs.max() > SAME_RATIO * rungs.min()
    for run, ratio in _over_6nd(heroes).items():
        expected = flops_ratio(ladder, heroes.at[run, "params"])
        # A ratio that moves with size may have come all the way to 6ND.
        low, high = sorted([expected, 1.0 if has_trend else expected])
        if not low / OTHER_CONVENTION < ratio < high * OTHER_CONVENTION:
            raise InputError(
                f"The total_flops of {run} are {ratio:.2g} times 6ND, where the ladder's way of "
                f"counting gives {expected:.2g}. Count them as the ladder does, or leave out "
                f"{option('total_flops')}. For a mixture of experts, params are the active ones.",
                "hero_flops_mismatch",
            )


def _require_same_units(rungs: pd.DataFrame, heroes: pd.DataFrame) -> None:
    usual = _tokens_per_parameter(rungs)
    ratios = _tokens_per_parameter(heroes)
    relative = ratios / ratios.clip(usual.min(), usual.max())
    is_only_short = (relative < 1) & (ratios >= SHORT_RUN)
    odd = _beyond(relative[~is_only_short], OTHER_UNIT)
    if len(odd):
        run = odd.index[0]
        raise InputError(
            f"The plan of {run} has {format_count(ratios[run])} tokens per parameter and the "
            f"typical rung {format_count(usual.median())}. Give tokens, not steps or sequences, "
            "and look for a missing M, B or T.",
            "hero_units_mismatch",
        )
    smallest = rungs["batch_tokens"].min()
    for run, batch in heroes["batch_tokens"].items():
        if batch < SMALLEST_BATCH * smallest:
            raise InputError(
                f"The plan of {run} has {format_count(batch)} tokens per step, and no rung under "
                f"{format_count(smallest)}. Give the batch in tokens, not in sequences.",
                "hero_units_mismatch",
            )


def _require_within_reach(ladder: RunSet, hero: RunSet) -> None:
    smallest = reach(ladder, ladder).min()
    for run, times in zip(hero.plans.index, reach(ladder, hero), strict=True):
        if times < POSSIBLE_REACH[0] * smallest:
            raise InputError(
                f"The plan of {run} is far smaller than every rung. Look for a missing M, B or T.",
                "hero_too_small",
            )
        if times > POSSIBLE_REACH[1]:
            raise InputError(
                f"The plan of {run} has {format_count(times)} times the largest rung's compute, "
                "which no ladder can forecast. Check the units of both, or add larger rungs.",
                "out_of_reach",
            )


def _require_few_epochs(rungs: pd.DataFrame, heroes: pd.DataFrame) -> None:
    shown = EPOCHS_BEYOND_RUNGS * _epochs(rungs).max()
    most = np.clip(shown, EPOCHS_BY_PRIOR, MOST_EPOCHS)
    epochs = _epochs(heroes)
    if epochs.max() > most:
        raise InputError(
            f"The plan of {epochs.idxmax()} runs {epochs.max():,.0f} epochs, and this ladder can "
            f"say what repeated data does up to {most:,.0f}. Check {option('unique_tokens')}, or "
            "add rungs that repeat their data as often.",
            "too_many_epochs",
        )


def _over_6nd(plans: pd.DataFrame) -> pd.Series:
    return (plans["total_flops"] / (6 * plans["params"] * plans["total_tokens"])).dropna()


def _tokens_per_parameter(plans: pd.DataFrame) -> pd.Series:
    return (plans["total_tokens"] / plans["params"]).dropna()


def _epochs(plans: pd.DataFrame) -> pd.Series:
    return (plans["total_tokens"] / plans["unique_tokens"]).fillna(plans["epochs"]).fillna(1.0)


def _beyond(ratios: pd.Series, factor: float) -> pd.Series:
    """Those that are off by this factor or more, either way, the worst first."""
    size = np.log(ratios[ratios > 0]).abs().sort_values(ascending=False, kind="stable")
    return ratios[size.index[size >= np.log(factor)]]
