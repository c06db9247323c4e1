"""What a hero's own rate and batch cost, written into its plan for the forecast's model to read."""

from dataclasses import replace

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.intervals import Row, summarise
from bayes_forecast.notes import Note
from bayes_forecast.runs.columns import PlanView, range_text
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.sentences import tuning as say
from bayes_forecast.tuning.posterior import SweepPosterior, fit_sweep
from bayes_forecast.tuning.sweep import SETTINGS, sweep_of


def planned_cost(posterior: SweepPosterior, plan: PlanView) -> Row | None:
    """The plan's setting, its cost in percent and its risk; None if it has none to judge."""
    rate, batch = posterior.octaves(plan)
    if rate is None and (batch is None or not posterior.model.sweep.varies_batch):
        return None
    surface = posterior.at(plan["params"], plan["total_tokens"])
    return {
        "peak_lr": plan["peak_lr"],
        "batch_tokens": np.nan if batch is None else plan["batch_tokens"],
        **summarise(100 * surface.cost(rate, batch)),
        "probability_diverges": float(surface.risk(rate, batch).mean()),
    }


def with_setting_cost(ladder: Ladder, hero: RunSet) -> tuple[RunSet, list[Note]]:
    """The hero with `setting_cost` filled in from the ladder's sweep, and what to say of it."""
    is_stated = hero.plans[list(SETTINGS)].notna().any()
    if ladder.sweep is None or not is_stated.any():
        return hero, []
    try:
        sweep = sweep_of(ladder.sweep)
    except InputError as refusal:
        if refusal.code == "no_sweep":  # it is a sweep of something else
            return hero, []
        return hero, [say.setting_not_counted(str(refusal))]
    if not is_stated["peak_lr"] and not sweep.varies_batch:
        return hero, []

    posterior = fit_sweep(ladder.sweep)
    plans = hero.plans.copy()
    notes = []
    for name, plan in hero.plans.to_dict("index").items():
        cost = planned_cost(posterior, plan)
        if cost is None:
            continue
        plans.loc[name, "setting_cost"] = _symmetric_range(cost)
        own = [say.setting_counted(cost)]
        if cost["probability_diverges"] >= say.RISKY:
            own.append(say.may_diverge(cost))
        notes += [note if len(plans) == 1 else note.of(name) for note in own]
    if notes and posterior.health.problems:
        notes.append(say.cost_unreliable(posterior.health.problems))
    return replace(hero, plans=plans), notes


def _symmetric_range(cost: Row) -> str:
    """The cost is skewed and the model's term is normal, so its median and width are matched."""
    median, low, high = np.log1p([cost[name] / 100 for name in ("median", "lower_90", "upper_90")])
    half_width = (high - low) / 2
    return range_text((np.expm1(median - half_width), np.expm1(median + half_width)))


def without_setting_cost(ladder: Ladder, hero: RunSet) -> RunSet:
    """A plan that is about to change, without the cost that the sweep gave it before."""
    if ladder.sweep is None:
        return hero
    return replace(hero, plans=hero.plans.assign(setting_cost=""))


def require_sweep_for(ladder: Ladder, changes: PlanView) -> None:
    """Refuse a new rate where the rungs are a sweep's winners, and the other runs are gone."""
    is_of_winners = any(note.code == "best_of_sweep" for note in ladder.notes)
    states_rates = ladder.plans["peak_lr"].notna().any()
    if "peak_lr" in changes and is_of_winners and states_rates and ladder.sweep is None:
        raise InputError(
            "This fit holds only the best runs of its sweep, so it cannot tell what another "
            "peak_lr costs. Give the sweep itself.",
            "needs_ladder",
        )
