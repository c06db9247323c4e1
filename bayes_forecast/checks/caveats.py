"""What a forecast had to assume about its ladder, and where its hero is unlike that ladder."""

from collections.abc import Iterator

import numpy as np

from bayes_forecast.fitting import Fit
from bayes_forecast.model.thinning import LARGEST_RUNS
from bayes_forecast.model.training_data import runs_without_schedule
from bayes_forecast.model.variants import USER_REASON, Variant
from bayes_forecast.notes import Note
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.copies import copies_in
from bayes_forecast.runs.phases import rate_of
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.schedules import (
    ASSUMED_DECAY,
    ASSUMED_FINAL_LR,
    ASSUMED_SCHEDULE,
    ASSUMED_WARMUP,
)
from bayes_forecast.runs.sizing import reach, size_and_length, sizing_of
from bayes_forecast.sentences import caveats as say
from bayes_forecast.sentences import ladder as say_ladder

FARTHEST_TESTED = 500  # learnt: the backtests' farthest hero, in multiples of the largest rung
UNLIKE_RATIO = 3.0  # judgement: a hero's number is unlike the rungs' this far outside their range
UNLIKE_SHAPE = 0.25  # judgement: a gap between two schedules, as a share of their decay
MOST_COMPARED = 50  # judgement: rungs whose schedules are compared with the hero's
FINISHED = 0.95  # judgement: a run that got this far is not worth a note


def ladder_assumptions(fit: Fit, *, everything: bool = False) -> list[Note]:
    """Those that can change the answer; a diagnosis asks for `everything`."""
    ladder = fit.ladder
    notes = list(ladder.notes)
    notes += _rows_used(fit, everything)
    if everything and ladder.has_curves and ladder.plans["warmup_tokens"].isna().any():
        notes.append(say_ladder.warmup_assumed(ASSUMED_WARMUP))
    notes += _unfinished(ladder)
    notes += _schedules_assumed(ladder)
    notes += _sizes_unused(ladder)
    for component in fit.components:
        notes += _priors_given(component.model.variant)
    return list(dict.fromkeys(notes))


def _rows_used(fit: Fit, everything: bool) -> Iterator[Note]:
    ladder = fit.ladder
    data = fit.main.model.data
    left_out = data.runs_left_out(ladder)
    copies = copies_in(ladder, left_out) if left_out else {}
    if copies:
        yield say_ladder.copies_left_out(copies)
    if data.points.merged_runs.any():
        yield say_ladder.rungs_merged(len(ladder.plans), len(set(data.points.run)), LARGEST_RUNS)
    if everything and len(data.rows) + len(data.spikes) < len(ladder.checkpoints):
        yield say_ladder.checkpoints_thinned(len(data.rows), len(ladder.checkpoints))


def _unfinished(ladder: RunSet) -> Iterator[Note]:
    rows = ladder.checkpoints.assign(progress=ladder.progress)
    reached = rows.groupby("run", observed=True)["progress"].max()
    unfinished = reached[reached < FINISHED].sort_values()
    if len(unfinished):
        yield say_ladder.unfinished(unfinished.to_dict())


def _schedules_assumed(ladder: RunSet) -> Iterator[Note]:
    named = ladder.plans[~ladder.plans.index.isin(list(ladder.logged_rates))]
    defaults = [(name, "final_lr_fraction", final) for name, final in ASSUMED_FINAL_LR.items()]
    defaults.append(("wsd", "decay_fraction", ASSUMED_DECAY))
    settings = []
    for schedule, column, value in defaults:
        stated = named.loc[named["schedule"] == schedule, column]
        if schedule != "constant" and stated.isna().any():
            settings.append((schedule, column, value))
    unknown = runs_without_schedule(ladder)
    if unknown or settings:
        runs = None if len(unknown) == len(ladder.plans) else unknown
        yield say_ladder.schedule_assumed(ASSUMED_SCHEDULE, runs, settings)


def _sizes_unused(ladder: RunSet) -> Iterator[Note]:
    sizing = sizing_of(ladder)
    if sizing == "params" and ladder.plans["total_flops"].notna().any():
        yield say_ladder.flops_unused()
    if sizing == "compute" and ladder.plans["params"].notna().any():
        yield say_ladder.compute_only()


def _priors_given(variant: Variant) -> Iterator[Note]:
    if variant.floor:
        yield say_ladder.floor_given(np.ravel(variant.floor).tolist())
    for name, prior in variant.priors.items():
        if prior.reason == USER_REASON:
            yield say_ladder.prior_given(name, str(prior))


def hero_warnings(ladder: Ladder, hero: RunSet) -> list[Note]:
    """Where the ladder cannot vouch for this hero. Of many runs, the largest are named."""
    found = []
    log_scales = np.log(size_and_length(ladder, sizing_of(ladder))).round(2)
    scales = np.unique(log_scales, axis=1).shape[1]
    if scales <= 2:
        found.append(say.few_scales(scales))
    if hero.has_curves and not ladder.has_curves:
        found.append(say.no_curves())

    plans = hero.plans.assign(times_largest_rung=reach(ladder, hero))
    largest_first = plans.sort_values("times_largest_rung", ascending=False).to_dict("index")
    by_run = {name: list(_unlike(ladder, plan)) for name, plan in largest_first.items()}
    return found + say.of_hero_runs(by_run)


def _unlike(ladder: RunSet, plan: PlanView) -> Iterator[Note]:
    rungs = ladder.plans
    if plan["times_largest_rung"] > FARTHEST_TESTED:
        yield say.beyond_backtests(plan["times_largest_rung"])

    ratios = rungs["total_tokens"] / rungs["params"]
    compared = [
        (say.unlike_ratio, plan["total_tokens"] / plan["params"], ratios),
        (say.unlike_batch, plan["batch_tokens"], rungs["batch_tokens"]),
    ]
    if not plan["setting_cost"]:  # or else the forecast counts what the rate does
        compared.append((say.unlike_peak_lr, plan["peak_lr"], rungs["peak_lr"]))
    for warning, own, theirs in compared:
        if own < theirs.min() / UNLIKE_RATIO or own > theirs.max() * UNLIKE_RATIO:
            yield warning(own, theirs.min(), theirs.max())
    if plan["peak_lr"] > 0 and rungs["peak_lr"].isna().all():
        yield say.peak_lr_unused()

    named = set(rungs["schedule"]) & ASSUMED_FINAL_LR.keys()
    if named and plan["schedule"] in ASSUMED_FINAL_LR.keys() - named:
        yield say.unlike_schedule(plan["schedule"])
    if plan["phases"] and (named or ladder.logged_rates):
        shapes = [ladder.rate(name).shape for name in ladder.flops.nlargest(MOST_COMPARED).index]
        if np.abs(shapes - rate_of(plan).shape).max(axis=1).min() > UNLIKE_SHAPE:
            yield say.unlike_phases()

    # Where the rungs count FLOPs beside 6ND, a hero that counts them otherwise is refused.
    over_6nd = plan["total_flops"] / (6 * plan["params"] * plan["total_tokens"])
    rungs_count_both = (rungs["total_flops"] * ratios).notna().all()
    if abs(np.log(over_6nd)) > np.log(UNLIKE_RATIO) and not rungs_count_both:
        yield say.flops_unlike_6nd(over_6nd)
