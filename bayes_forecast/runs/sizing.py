"""One convention for size and length, so that a ladder and its hero are measured alike."""

from typing import Literal

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.formatting import format_count
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.runset import RunSet

USUAL_TOKENS_PER_PARAM = 20.0  # the compute optimum of Hoffmann et al.
# Judgement: one recipe's ratio of total to active parameters drifts by less than this with size.
SAME_SPARSITY = 1.5

# "params": size is the parameter count.
# "flops": size is the ladder's own count of compute, over 6 x tokens.
# "compute": nothing but compute is known.
Sizing = Literal["params", "flops", "compute"]


def sizing_of(ladder: RunSet) -> Sizing:
    """The best measure of size that every rung has."""
    plans = ladder.plans
    if (plans["params"].isna() & plans["total_tokens"].isna()).any():
        return "compute"
    if plans["total_flops"].notna().all() or plans["params"].isna().any():
        return "flops"
    return "params"


def size_and_length(runs: RunSet, sizing: Sizing) -> tuple[np.ndarray, np.ndarray]:
    """Each run's size and planned tokens as the laws see them, both of shape `(runs,)`."""
    plans = runs.plans
    flops = runs.flops
    if sizing == "compute":
        size = np.sqrt(flops.to_numpy() / (6 * USUAL_TOKENS_PER_PARAM))
        return size, USUAL_TOKENS_PER_PARAM * size
    length = plans["total_tokens"].fillna(flops / (6 * plans["params"])).to_numpy()
    if sizing == "params":
        return plans["params"].to_numpy(), length
    return flops.to_numpy() / (6 * length), length


def reach(ladder: RunSet, hero: RunSet) -> np.ndarray:
    """Each hero run's compute over the largest rung's, counted alike."""
    sizing = sizing_of(ladder)
    largest = np.prod(size_and_length(ladder, sizing), axis=0).max()
    return np.prod(size_and_length(hero, sizing), axis=0) / largest


def flops_ratio(ladder: RunSet, params: float) -> float:
    """The ladder's own FLOP count over 6ND, carried to a model of this size."""
    plans = ladder.plans
    log_ratio = np.log(plans["total_flops"] / (6 * plans["params"] * plans["total_tokens"]))
    by_size: pd.Series = log_ratio.groupby(np.log(plans["params"])).median().dropna()
    if by_size.empty:
        return 1.0
    log_sizes = by_size.index.to_numpy()
    excess = by_size.to_numpy()
    beyond = np.log(params) - log_sizes[-1]
    on_one_side = (excess * excess[-1] > 1e-8).all()
    if beyond > 0 and len(log_sizes) > 1 and on_one_side:
        # What 6ND misses shrinks as a power of size. A straight line would cross zero.
        slope = min(np.polyfit(log_sizes, np.log(np.abs(excess)), 1)[0], 0.0)
        return float(np.exp(excess[-1] * np.exp(slope * beyond)))
    return float(np.exp(np.interp(np.log(params), log_sizes, excess)))


def log_sparsity(plans: pd.DataFrame) -> np.ndarray:
    """Each run's log of total over active parameters. A run that gives no total is dense."""
    ratio = plans["total_params"].fillna(plans["params"]) / plans["params"]
    return np.maximum(np.log(ratio.to_numpy()), 0)


def varies(log_sparsities: np.ndarray) -> bool:
    """Whether these runs differ enough in sparsity to show what it does."""
    return bool(np.ptp(log_sparsities) > np.log(SAME_SPARSITY))


def unique_tokens(plan: PlanView, length: float) -> float:
    """The size of a run's data set; NaN if the plan does not say."""
    unique = plan.get("unique_tokens", np.nan)
    return unique if unique > 0 else length / plan.get("epochs", np.nan)


def check_data(place: str, plan: PlanView) -> None:
    """Refuse statements about a run's data and experts that are each possible, but not together."""
    cause = _contradiction(plan)
    if cause:
        raise InputError(f"{place}: {cause}. Correct that.", code="bad_plan")


def _contradiction(plan: PlanView) -> str | None:
    total = plan.get("total_tokens", np.nan)
    unique = plan.get("unique_tokens", np.nan)
    epochs = plan.get("epochs", np.nan)
    mix_start = plan.get("phase_start_tokens", np.nan)
    active = plan.get("params", np.nan)
    total_params = plan.get("total_params", np.nan)
    # Each comparison allows for counts that were rounded.
    if abs(np.log(max(total / unique, 1) / max(epochs, 1))) > 0.05:
        return (
            f"{epochs:g} epochs of {format_count(unique)} unique_tokens are not its "
            f"{format_count(total)} tokens"
        )
    if mix_start > total * 1.001:
        return (
            f"phase_start_tokens of {format_count(mix_start)} lies past its end at "
            f"{format_count(total)}"
        )
    if active > total_params * 1.005:
        return (
            f"params of {format_count(active)} is more than total_params of "
            f"{format_count(total_params)}"
        )
    if plan.get("mix_effect") and np.isnan(mix_start):
        return (
            "mix_effect needs phase_start_tokens, to say where the mix changes; in phases, give "
            "it with the mix"
        )
    for name in ("unique_tokens", "phase_start_tokens"):
        if np.isnan(total) and plan.get(name, np.nan) > 0:
            return f"{name} needs the run's total_tokens"
    return None
