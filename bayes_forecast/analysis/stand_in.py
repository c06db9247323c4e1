"""A hero for questions that need one, whether or not the user has planned it."""

from collections.abc import Mapping
from typing import Any

from bayes_forecast.analysis.forecast import HeroSource, resolve_hero
from bayes_forecast.posterior.fit import Issued
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.runset import Ladder, RunSet

STAND_IN_REACH = 100


def has_hero(ladder: Ladder, issued: Issued | None, hero: HeroSource | None, plan: Mapping[str, Any]) -> bool:
    return any(part is not None for part in (hero, issued, ladder.hero, *plan.values()))


def hero_or_stand_in(
    ladder: Ladder, issued: Issued | None, hero: HeroSource | None, plan: Mapping[str, Any]
) -> tuple[RunSet, list[str]]:
    """The hero as `forecast` would plan it, or else one far beyond the ladder; and what was assumed."""
    if has_hero(ladder, issued, hero, plan):
        return resolve_hero(ladder, issued, hero, plan)
    runs, assumed = plan_hero(ladder, None, {"total_flops": STAND_IN_REACH * ladder.flops.max()})
    note = f"No hero is planned, so one with {STAND_IN_REACH} times the largest rung's compute stands in."
    return runs, [f"{note} Give --hero, or --params and --total-tokens, for your own.", *assumed]
