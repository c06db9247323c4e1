"""What a forecast had to assume about its ladder, and where its hero is unlike that ladder."""

import numpy as np

from bayes_forecast.fitting import Fit
from bayes_forecast.model.training_data import runs_without_schedule
from bayes_forecast.model.variants import USER_REASON
from bayes_forecast.notes import listed
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.schedules import ASSUMED_DECAY, ASSUMED_FINAL_LR, ASSUMED_SCHEDULE, ASSUMED_WARMUP
from bayes_forecast.runs.sizing import size_and_length, sizing_of

FARTHEST_TESTED = 500  # times the largest rung's compute
UNLIKE_RATIO = 3.0
UNFINISHED = 0.95


def ladder_assumptions(fit: Fit) -> list[str]:
    ladder, data = fit.ladder, fit.members[0].model.data
    plans, notes = ladder.plans, list(ladder.notes)
    if len(data.rows) < len(ladder.checkpoints):
        notes.append(
            f"The fit uses {len(data.rows):,} of the ladder's {len(ladder.checkpoints):,} checkpoints, spread "
            "along each run; neighbours repeat each other."
        )
    if len(data.spikes):
        spikes = zip(ladder.run_index[data.spikes[:5]], ladder.progress[data.spikes[:5]], strict=True)
        places = ", ".join(f"{plans.index[run]} at {share:.0%}" for run, share in spikes)
        more = f" and {len(data.spikes) - 5:,} more" if len(data.spikes) > 5 else ""
        notes.append(f"Left out for lying far off their run's course: {places}{more}.")
    reached = ladder.checkpoints.assign(share=ladder.progress).groupby("run", observed=True)["share"].max()
    if unfinished := [f"{name} ({share:.0%})" for name, share in reached.items() if share < UNFINISHED]:
        notes.append(f"Used as far as they got, with nothing filled in: {listed(unfinished)}.")
    if unknown := runs_without_schedule(ladder):
        which = "the rungs" if len(unknown) == len(plans) else listed(unknown)
        notes.append(f"No schedule is known for {which}, so it is taken as {ASSUMED_SCHEDULE}.")
    for schedule, final in ASSUMED_FINAL_LR.items():
        if schedule != "constant" and plans["final_lr_fraction"][plans["schedule"] == schedule].isna().any():
            notes.append(f"Rungs on {schedule} without a final_lr_fraction are taken to end at {final:g}.")
    if plans["decay_fraction"][plans["schedule"] == "wsd"].isna().any():
        notes.append(f"Rungs on wsd without a decay_fraction are taken to decay for the last {ASSUMED_DECAY:.0%}.")
    if ladder.has_curves and plans["warmup_tokens"].isna().any():
        notes.append(f"Where no warm-up is given, it is taken as {ASSUMED_WARMUP:.0%} of the run.")
    if sizing_of(ladder) == "params" and plans["total_flops"].notna().any():
        notes.append("Only some rungs have total_flops, so all are measured by params and tokens.")
    if sizing_of(ladder) == "compute" and plans["params"].notna().any():
        notes.append("Some rungs have compute alone, so all are measured by compute.")
    for member in fit.members:
        variant = member.model.variant
        notes += (
            [f"The floor is set to {' to '.join(f'{end:g}' for end in np.ravel(variant.floor))}."]
            if variant.floor
            else []
        )
        notes += [
            f"The prior for {name} is set to {prior}."
            for name, prior in variant.priors.items()
            if prior.reason == USER_REASON
        ]
    return list(dict.fromkeys(notes))


def reach(ladder: RunSet, hero: RunSet) -> np.ndarray:
    """Each hero run's compute over the largest rung's, counted alike."""
    sizing = sizing_of(ladder)
    return np.prod(size_and_length(hero, sizing), axis=0) / np.prod(size_and_length(ladder, sizing), axis=0).max()


def hero_warnings(ladder: Ladder, hero: RunSet) -> list[str]:
    found = []
    sizes, lengths = size_and_length(ladder, sizing_of(ladder))
    if (scales := len(np.unique(np.log([sizes, lengths]).round(2), axis=1).T)) <= 2:
        found.append(
            f"The ladder has {'two scales' if scales == 2 else 'one scale'} only, which cannot show how the loss "
            "bends towards its floor. The priors decide that, so the interval is wide; add a rung of another size."
        )
    if hero.has_curves and not ladder.has_curves:
        found.append(
            "The ladder has final losses alone, which cannot inform a curve. Before the end of the run, the "
            "forecast rests on the priors."
        )
    named = ladder.plans["schedule"].isin(ASSUMED_FINAL_LR)
    for (name, plan), times in zip(hero.plans.iterrows(), reach(ladder, hero), strict=True):
        who = "The hero" if len(hero.plans) == 1 else str(name)
        if times > FARTHEST_TESTED:
            found.append(f"{who} has {times:,.0f} times the largest rung's compute, beyond any backtest.")
        if times < 1e-3:
            found.append(f"{who} is far smaller than the ladder. Are its numbers missing a B or a T?")
        if unlike := _unlike_ratio(ladder, plan["params"], plan["total_tokens"]):
            found.append(f"{who} {unlike}")
        if named.any() and plan["schedule"] in ASSUMED_FINAL_LR.keys() - set(ladder.plans["schedule"]):
            found.append(f"{who} has a {plan['schedule']} schedule, which no rung ran.")
        own_count = plan["total_flops"] / (6 * plan["params"] * plan["total_tokens"])
        if abs(np.log(own_count)) > np.log(UNLIKE_RATIO):
            found.append(f"{who} has total_flops of {own_count:.2g} times 6ND. Check that params counts active ones.")
    return found


def _unlike_ratio(ladder: RunSet, params: float, tokens: float) -> str | None:
    ratios = (ladder.plans["total_tokens"] / ladder.plans["params"]).dropna()
    ratio = tokens / params
    if ratios.empty or not (ratio < ratios.min() / UNLIKE_RATIO or ratio > ratios.max() * UNLIKE_RATIO):
        return None
    span = " to ".join(dict.fromkeys(format_count(end) for end in (ratios.min(), ratios.max())))
    advice = " For a mixture of experts, params means active parameters, not total." if ratio < ratios.min() else ""
    return f"has {format_count(ratio)} tokens a parameter, unlike the ladder's {span}.{advice}"
