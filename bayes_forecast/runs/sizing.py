"""One convention for size and length, so that a ladder and its hero are measured alike."""

from typing import Literal

import numpy as np
import pandas as pd

from bayes_forecast.runs.runset import RunSet

USUAL_TOKENS_PER_PARAM = 20.0

# "params": size is the parameter count. "flops": size is the ladder's own compute over 6 x tokens.
# "compute": nothing but compute is known.
Sizing = Literal["params", "flops", "compute"]


def sizing_of(ladder: RunSet) -> Sizing:
    plans = ladder.plans
    if (plans["params"].isna() & plans["total_tokens"].isna()).any():
        return "compute"
    return "flops" if plans["total_flops"].notna().all() or plans["params"].isna().any() else "params"


def size_and_length(runs: RunSet, sizing: Sizing) -> tuple[np.ndarray, np.ndarray]:
    """Each run's size and planned tokens as the laws see them."""
    plans, flops = runs.plans, runs.flops
    if sizing == "compute":
        size = np.sqrt(flops.to_numpy() / (6 * USUAL_TOKENS_PER_PARAM))
        return size, USUAL_TOKENS_PER_PARAM * size
    length = plans["total_tokens"].fillna(flops / (6 * plans["params"])).to_numpy()
    return (plans["params"].to_numpy() if sizing == "params" else flops.to_numpy() / (6 * length)), length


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
