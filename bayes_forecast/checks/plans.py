"""Who answers for a hero's repeated data, sparsity, mixes and phases: the rungs, or a prior."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.features import UNKNOWN_MIX, Points, run_points
from bayes_forecast.notes import Note
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.phases import UNNAMED_MIX, mix_changes
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import LearningRate
from bayes_forecast.runs.sizing import SAME_SPARSITY, log_sparsity, size_and_length
from bayes_forecast.sentences import caveats as say

DRAWS = 500
BEYOND = 2.0  # judgement: times the most that a rung shows
NEGLIGIBLE = 0.1  # judgement: in log sparsity, or as a rise of the rate over its peak
LEARNT = {"repeats_learnt", "sparsity_learnt", "mix_learnt", "mix_stated"}
OF_SPARSITY = {"sparsity_learnt", "sparsity_beyond_ladder", "sparsity_from_prior"}


def plan_notes(posterior: Posterior, ladder: RunSet, hero: RunSet) -> tuple[list[Note], list[Note]]:
    """The assumptions, where the rungs or the user answer; and the warnings, where a prior does."""
    scaling = posterior.model.data.scaling
    sizes, lengths = size_and_length(hero, scaling.sizing)
    by_run = {}
    for index, (name, plan) in enumerate(hero.plans.to_dict("index").items()):
        rate = hero.rate(name)
        end = run_points(scaling, name, sizes[index], lengths[index], rate, np.ones(1), plan)
        by_run[name] = [
            *_repeats(posterior, end),
            *_sparsity(posterior, ladder, plan, end),
            *_mixes(posterior, plan),
            *_rewarm(rate),
        ]
    notes = say.of_hero_runs(by_run)

    blank = list(ladder.plans.index[ladder.plans["total_params"].isna()])
    if blank and any(note.code in OF_SPARSITY for note in notes):
        notes.append(say.rungs_taken_as_dense(blank, len(ladder.plans)))
    assumptions = [note for note in notes if note.code in LEARNT]
    warnings = [note for note in notes if note.code not in LEARNT]
    return assumptions, warnings


def _repeats(posterior: Posterior, end: Points) -> Iterator[Note]:
    epochs = 1 + end.repeats_seen.max()
    if epochs == 1:
        return
    most = 1 + posterior.model.data.points.repeats_seen.max()
    effect = _effect(posterior, end, end.with_fresh_data())
    if most == 1:
        yield say.repeats_from_prior(epochs, effect)
    elif epochs > BEYOND * most:
        yield say.repeats_beyond_ladder(epochs, effect, most)
    else:
        yield say.repeats_learnt(epochs, effect, most)


def _sparsity(posterior: Posterior, ladder: RunSet, plan: PlanView, end: Points) -> Iterator[Note]:
    own = np.log(plan["total_params"] / plan["params"])
    rungs = log_sparsity(ladder.plans)
    if np.isnan(own) or np.isnan(rungs).any():
        return
    ratios = say.Sparsity(*np.exp([own, rungs.min(), rungs.max()]))
    outside = abs(own - np.clip(own, rungs.min(), rungs.max()))
    if "sparsity" in posterior.model.variant.terms:
        if outside > np.log(BEYOND):
            yield say.sparsity_beyond_ladder(ratios)
        else:
            yield say.sparsity_learnt(ratios)
    elif (end.sparsity_own != end.sparsity_usual).any() and outside > NEGLIGIBLE:
        like_rungs = replace(end, sparsity_own=end.sparsity_usual)
        yield say.sparsity_from_prior(ratios, _effect(posterior, end, like_rungs))
    elif outside > np.log(SAME_SPARSITY):
        yield say.sparsity_ignored(ratios)


def _mixes(posterior: Posterior, plan: PlanView) -> Iterator[Note]:
    changes = mix_changes(plan)
    for change in changes:
        name = None if change.name == UNNAMED_MIX else change.name
        if change.effect:
            yield say.mix_stated(name, change.start, change.effect)
        elif posterior.model.data.scaling.mix_in_ladder(change, changes):
            yield say.mix_learnt(name, change.start)
        else:
            yield say.mix_from_prior(name, change.start, UNKNOWN_MIX)


def _rewarm(rate: LearningRate) -> Iterator[Note]:
    rise = np.max(rate.decay - np.minimum.accumulate(rate.decay))
    if rise > NEGLIGIBLE:
        yield say.rewarm_untested(rise)


def _effect(posterior: Posterior, end: Points, without: Points) -> say.Effect:
    """The change of the final loss from `without` to `end`, by the law alone."""
    model = posterior.model
    both = Points.join([end, without])
    log_law = model.log_law(model.completed(posterior.draws(DRAWS), both), both)
    change = np.expm1(log_law[:, 0] - log_law[:, 1])
    return say.Effect(*np.quantile(change, [0.5, 0.05, 0.95]))
