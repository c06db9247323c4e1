"""One convention for size and length, so that a ladder and its hero are measured alike."""

from typing import Literal

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import RunSet

USUAL_TOKENS_PER_PARAM = 20.0
SAME_SPARSITY = (
    1.5  # one recipe's ratio of total to active parameters drifts by less than this with size
)

# "params": size is the parameter count. "flops": size is the ladder's own compute over 6 x tokens.
# "compute": nothing but compute is known.
Sizing = Literal["params", "flops", "compute"]


def sizing_of(ladder: RunSet) -> Sizing:
    plans = ladder.plans
    if (plans["params"].isna() & plans["total_tokens"].isna()).any():
        return "compute"
    return (
        "flops" if plans["total_flops"].notna().all() or plans["params"].isna().any() else "params"
    )


def size_and_length(runs: RunSet, sizing: Sizing) -> tuple[np.ndarray, np.ndarray]:
    """Each run's size and planned tokens as the laws see them."""
    plans, flops = runs.plans, runs.flops
    if sizing == "compute":
        size = np.sqrt(flops.to_numpy() / (6 * USUAL_TOKENS_PER_PARAM))
        return size, USUAL_TOKENS_PER_PARAM * size
    length = plans["total_tokens"].fillna(flops / (6 * plans["params"])).to_numpy()
    return (
        plans["params"].to_numpy() if sizing == "params" else flops.to_numpy() / (6 * length)
    ), length


def flops_ratio(ladder: RunSet, params: float) -> float:
    """The ladder's own FLOP count over 6ND, carried to a model of this size."""
    plans = ladder.plans
    log_ratio = np.log(plans["total_flops"] / (6 * plans["params"] * plans["total_tokens"]))
    by_size: pd.Series = log_ratio.groupby(np.log(plans["params"])).median().dropna()
    if by_size.empty:
        return 1.0
    sizes, excess = by_size.index.to_numpy(), by_size.to_numpy()
    if np.log(params) > sizes[-1] and len(sizes) > 1 and (excess * excess[-1] > 1e-8).all():
        # What 6ND misses (attention, embeddings) shrinks as a power of size; a line would cross zero.
        slope = min(np.polyfit(sizes, np.log(np.abs(excess)), 1)[0], 0.0)
        return float(np.exp(excess[-1] * np.exp(slope * (np.log(params) - sizes[-1]))))
    return float(np.exp(np.interp(np.log(params), sizes, excess)))


def log_sparsity(plans: pd.DataFrame) -> np.ndarray:
    """Each run's log of total over active parameters. A run that gives no total is dense."""
    return np.maximum(
        np.log(plans["total_params"].fillna(plans["params"]) / plans["params"]).to_numpy(), 0
    )


def varies(log_sparsities: np.ndarray) -> bool:
    """Whether these runs differ enough in sparsity to show what it does."""
    return bool(np.ptp(log_sparsities) > np.log(SAME_SPARSITY))


def unique_tokens(plan: PlanView, length: float) -> float:
    """The size of a run's data set; NaN if the plan does not say."""
    unique = plan.get("unique_tokens", np.nan)
    return unique if unique > 0 else length / plan.get("epochs", np.nan)


def check_data(place: str, plan: PlanView) -> None:
    """Refuse statements about a run's data and experts that are each possible, but not together."""
    total, unique, epochs, start, active, everything = (
        plan.get(name, np.nan)
        for name in (
            "total_tokens",
            "unique_tokens",
            "epochs",
            "phase_start_tokens",
            "params",
            "total_params",
        )
    )
    if abs(np.log(max(total / unique, 1) / max(epochs, 1))) > 0.05:
        cause = f"{epochs:g} epochs of {format_count(unique)} unique_tokens are not its {format_count(total)} tokens"
    elif start > total * 1.001:
        cause = f"phase_start_tokens of {format_count(start)} lies past its end at {format_count(total)}"
    elif active > everything * 1.005:
        cause = f"params of {format_count(active)} is more than total_params of {format_count(everything)}"
    elif plan.get("mix_effect") and np.isnan(start):
        cause = "mix_effect needs phase_start_tokens, to say where the mix changes; in phases, give it with the mix"
    elif np.isnan(total) and (unique > 0 or start > 0):
        cause = f"{'unique_tokens' if unique > 0 else 'phase_start_tokens'} needs the run's total_tokens"
    else:
        return
    raise InputError(f"{place}: {cause}. Correct that.", code="bad_plan")
