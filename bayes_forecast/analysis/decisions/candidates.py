"""The runs that could be added to a ladder: the user's own, or a spread within the budget."""

import numpy as np
import pandas as pd

from bayes_forecast.analysis.caveats import listed
from bayes_forecast.analysis.decisions.family import Family
from bayes_forecast.analysis.forecast import HeroSource
from bayes_forecast.errors import InputError
from bayes_forecast.readers import read_plan
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import Ladder, RunSet, complete_columns
from bayes_forecast.runs.sizing import sizing_of

BUDGET_SHARES = (1, 1 / 3, 1 / 10, 1 / 30)
OTHER_RATIO = 4.0  # times fewer and more tokens a parameter than the ladder's: half and twice the size
MOST_CANDIDATES = 100


def plan_candidates(
    ladder: Ladder, hero: RunSet, given: HeroSource | None, budget: float | None
) -> tuple[RunSet, list[str]]:
    """Fully planned runs that the budget pays for, logged as the ladder is, and what was assumed."""
    if given is None and budget is None:
        raise InputError("Say what can be trained: give --budget FLOPS, --candidates PLAN, or both.")
    if given is None:
        assert budget is not None
        runs, _ = plan_hero(ladder, _spread(ladder, hero, budget), {})
        return runs, ["The candidates follow the largest rung's schedule and warm-up."]
    base = given if isinstance(given, RunSet) else read_plan(given)
    if len(base.plans) > MOST_CANDIDATES:
        raise InputError(f"There are {len(base.plans):,} candidates. Give at most {MOST_CANDIDATES}.")
    if ladder.has_curves and not base.has_curves:  # a lone row at the end is how a plan file names a run
        base = RunSet.from_table(base.plans.reset_index())
    runs, assumed = plan_hero(ladder, base, {})
    notes = [note.replace("he hero", "he candidate") for note in assumed]
    costs = runs.flops
    if budget is not None and len(dear := costs.index[costs > budget * (1 + 1e-9)]):
        if len(dear) == len(costs):
            raise InputError(
                f"The cheapest candidate costs {format_count(costs.min())} FLOPs, which is over the budget. Raise "
                "--budget, or leave out --candidates."
            )
        runs, notes = runs.without(dear), [f"Left out for costing more than the budget: {listed(list(dear))}.", *notes]
    return runs, notes


def _spread(ladder: Ladder, hero: RunSet, budget: float) -> RunSet:
    """A few shares of the budget, each at the ladder's tokens a parameter, fewer, more, and the hero's."""
    sizing = sizing_of(ladder)
    usual = Family(ladder, plan_hero(ladder, None, {"total_flops": budget})[0], sizing)
    planned = Family(ladder, hero, sizing)
    ratios = [1.0] if sizing == "compute" else [1.0, 1 / OTHER_RATIO, OTHER_RATIO]
    hero_ratio = planned.length / planned.size / (usual.length / usual.size)
    if np.abs(np.log(hero_ratio / np.array(ratios))).min() > np.log(OTHER_RATIO) / 2:
        ratios.append(hero_ratio)
    # Below the smallest rung nothing shows that the law holds.
    shares = [share for share in BUDGET_SHARES if share == 1 or share * budget >= ladder.flops.min()]
    sizes, lengths = usual.scaled(np.repeat(shares, len(ratios)))
    tilt = np.sqrt(np.tile(ratios, len(shares)))
    plans = usual.plans(sizes / tilt, lengths * tilt)
    if sizing == "compute":
        names = plans["total_flops"].map(format_count)
    else:
        names = plans["params"].map(format_count) + "-" + plans["total_tokens"].map(format_count)
    plans = plans.drop(columns="total_flops") if sizing == "params" else plans
    return RunSet(*complete_columns(plans.set_axis(names), pd.DataFrame({"run": names})))
