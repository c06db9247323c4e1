"""The runs that `design` and `next_rung` choose from, and the budget that pays for them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.decisions.decision import positive
from bayes_forecast.decisions.scaled_run import ScaledRun
from bayes_forecast.errors import InputError, option
from bayes_forecast.formatting import format_count
from bayes_forecast.planning import HeroSource, only_run_ends
from bayes_forecast.readers import read_plan
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.runset import RunSet, complete_columns

ROUNDING = 1 + 1e-9  # a run that costs exactly the budget is within it


def budget_in_flops(budget: float | str, hero_flops: float) -> float:
    """The `budget` keyword: FLOPs, or a share of the hero's such as "1%" or 0.01."""
    if isinstance(budget, str) and budget.strip().endswith("%"):
        return hero_flops * positive(budget.strip().removesuffix("%"), "budget") / 100
    number = positive(budget, "budget")
    return hero_flops * number if number < 1 else number


def read_candidates(source: HeroSource, most: int) -> RunSet:
    """A plan of runs, without its checkpoints and any losses that it has."""
    runs = source if isinstance(source, RunSet) else read_plan(source)
    if len(runs.plans) > most:
        raise InputError(
            f"There are {len(runs.plans):,} candidates. Give at most {most}.", "too_many_candidates"
        )
    ends = runs.plans["total_tokens"].rename("tokens").reset_index()
    return RunSet(*complete_columns(runs.plans, ends), given_rates=runs.logged_rates)


def planned_like(pattern: RunSet, runs: RunSet) -> RunSet:
    """The runs at their ends, with what their plans leave out taken from the runs of `pattern`."""
    planned, _ = plan_hero(pattern, runs, {})
    # A rung without total_params would count as dense, whatever the others are.
    largest = pattern.plans.loc[pattern.flops.idxmax()]
    as_sparse = planned.plans["params"] * largest["total_params"] / largest["params"]
    plans = planned.plans.fillna({"total_params": as_sparse})
    return only_run_ends(replace(planned, plans=plans))


def grid_of_runs(
    like: ScaledRun,
    costs: np.ndarray,
    ratios: np.ndarray,
    rounded: Callable[[float], float] = float,
) -> RunSet:
    """A run for every cost in FLOPs and every ratio of length to size, named after its scale."""
    if like.sizing == "compute":
        plans = pd.DataFrame({"total_flops": list(map(rounded, costs))})
        names = plans["total_flops"].map(format_count)
    else:
        sizes = np.sqrt(np.outer(costs, 1 / (6 * ratios))).ravel()
        exact = like.plans(sizes, sizes * np.tile(ratios, len(costs)))
        plans = exact[["params", "total_tokens"]].map(rounded)
        if like.sizing == "flops":
            change = plans.prod(axis=1) / (exact["params"] * exact["total_tokens"])
            plans["total_flops"] = change * exact["total_flops"]
        names = plans["params"].map(format_count) + "-" + plans["total_tokens"].map(format_count)
    plans = plans.set_axis(names)[~names.duplicated().to_numpy()]
    return RunSet(*complete_columns(plans, pd.DataFrame({"run": plans.index})))


def over_budget(runs: RunSet, budget: float) -> pd.Index:
    """The runs that cost too much, which must not be all."""
    costs = runs.flops
    if costs.min() > budget * ROUNDING:
        raise InputError(
            f"The cheapest candidate costs {format_count(costs.min())} FLOPs, which is over the "
            f"budget. Raise {option('budget')}, or leave out {option('candidates')}.",
            "over_budget",
        )
    return costs.index[costs > budget * ROUNDING]
