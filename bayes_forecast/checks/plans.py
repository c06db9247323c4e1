"""What a forecast says about its hero's repeated data, sparsity, mixes and phases: who answers, ladder or prior."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bayes_forecast.errors import option
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.features import UNKNOWN_MIX, Points, run_points
from bayes_forecast.notes import Note, listed
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.phases import UNNAMED_MIX, mix_changes
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import LearningRate
from bayes_forecast.runs.sizing import SAME_SPARSITY, log_sparsity, size_and_length

DRAWS = 500
BEYOND = 2.0  # times the most that a rung shows
NEGLIGIBLE = 0.1  # in log sparsity, or as a rise of the rate over its peak
MOST_RUNS = 4
LEARNT = {"repeats_learnt", "sparsity_learnt", "mix_learnt", "mix_stated"}


def plan_notes(member: Posterior, ladder: RunSet, hero: RunSet) -> tuple[list[Note], list[Note]]:
    """Assumptions, where the rungs or the user answer for the hero's plan; and warnings, where a prior does."""
    scaling, by_code = member.model.data.scaling, dict[str, list[Note]]()
    sizes, lengths = size_and_length(hero, scaling.sizing)
    for index, (name, plan) in enumerate(hero.plans.to_dict("index").items()):
        rate = hero.rate(name)
        end = run_points(scaling, name, sizes[index], lengths[index], rate, np.ones(1), plan)
        said = [
            *_repeats(member, end),
            *_sparsity(member, ladder, plan, end),
            *_mixes(member, plan),
            *_rewarm(rate),
        ]
        for note in said:
            by_code.setdefault(note.code, []).append(
                note if len(hero.plans) == 1 else note.of(name)
            )
    notes = []
    for code, alike in by_code.items():
        notes += alike[:MOST_RUNS]
        if others := dict.fromkeys(note.about for note in alike[MOST_RUNS:] if note.about):
            notes.append(Note(f"Likewise for {listed(others)}.", code))
    blank = ladder.plans.index[ladder.plans["total_params"].isna()]
    if (
        len(blank)
        and {"sparsity_learnt", "sparsity_beyond_ladder", "sparsity_from_prior"} & by_code.keys()
    ):
        which = "the rungs" if len(blank) == len(ladder.plans) else listed(blank)
        text = f"For lack of total_params, {which} count as dense. If they have experts, add that column and fit again."
        notes.append(Note(text, "rungs_taken_as_dense"))
    return [note for note in notes if note.code in LEARNT], [
        note for note in notes if note.code not in LEARNT
    ]


def _repeats(member: Posterior, end: Points) -> Iterator[Note]:
    epochs, most = (1 + points.repeats_seen.max() for points in (end, member.model.data.points))
    if epochs == 1:
        return
    fresh = end.with_fresh_data()
    what = f"Against fresh data, {epochs:.3g} epochs change the final loss by {_effect(member, end, fresh)}."
    if most == 1:
        text = f"{what} No rung repeats data, so a prior answers for that; a few rungs with repeats would narrow it."
        yield Note(text, "repeats_from_prior")
    elif epochs > BEYOND * most:
        yield Note(
            f"{what} No rung passes {most:.3g}, so much of that rests on a prior.",
            "repeats_beyond_ladder",
        )
    else:
        yield Note(
            f"{what} That is learnt from rungs of up to {format_count(most)} epochs.",
            "repeats_learnt",
        )


def _sparsity(member: Posterior, ladder: RunSet, plan: PlanView, end: Points) -> Iterator[Note]:
    own = np.log(plan["total_params"] / plan["params"])
    if np.isnan(own) or np.isnan(rungs := log_sparsity(ladder.plans)).any():
        return
    span = " to ".join(
        dict.fromkeys(f"{ratio:.3g}" for ratio in np.exp([rungs.min(), rungs.max()]))
    )
    what = f"The hero's ratio of total to active parameters is {np.exp(own):.3g}, and the rungs' is {span}."
    outside = abs(own - np.clip(own, rungs.min(), rungs.max()))
    if "sparsity" in member.model.variant.terms:
        if outside > np.log(BEYOND):
            yield Note(
                f"{what} What experts give is extrapolated that far.", "sparsity_beyond_ladder"
            )
        else:
            yield Note(f"{what} What experts give is learnt from the rungs.", "sparsity_learnt")
    elif (end.sparsity_own != end.sparsity_usual).any() and outside > NEGLIGIBLE:
        like_rungs = replace(end, sparsity_own=end.sparsity_usual)
        effect = _effect(member, end, like_rungs)
        text = f"{what} The ladder cannot show what that changes, so a prior from other ladders "
        text += f"adds {effect} to the final loss."
        yield Note(text, "sparsity_from_prior")
    elif outside > np.log(SAME_SPARSITY):
        yield Note(
            f"{what} This fit takes no account of that; fit again, with params given.",
            "sparsity_ignored",
        )


def _mixes(member: Posterior, plan: PlanView) -> Iterator[Note]:
    scaling, changes = member.model.data.scaling, mix_changes(plan)
    for change in changes:
        name = "" if change.name == UNNAMED_MIX else f" to {change.name!r}"
        what = f"The change of data mix{name} at {format_count(change.start)} tokens"
        if change.effect:
            yield Note(
                f"{what} is taken to change the loss by {_range(change.effect)}, as stated.",
                "mix_stated",
            )
        elif scaling.mix_in_ladder(change, changes):
            yield Note(
                f"{what} is taken to be the one that the rungs make, and is learnt from them.",
                "mix_learnt",
            )
        else:
            yield Note(
                f"{what} is one that no rung makes, so it is taken to change the loss by {_range(UNKNOWN_MIX)}. A loss "
                f"on the added data can fall far more. State a range with {option('mix_effect')}, or add such rungs.",
                "mix_from_prior",
            )


def _rewarm(rate: LearningRate) -> Iterator[Note]:
    if (rise := np.max(rate.decay - np.minimum.accumulate(rate.decay))) > NEGLIGIBLE:
        text = f"The learning rate rises again, by {rise:.2g} of its peak. No backtest covers a re-warm."
        yield Note(text, "rewarm_untested")


def _effect(member: Posterior, end: Points, without: Points) -> str:
    """By the law, without its discrepancy."""
    both = Points.join([end, without])
    log_law = member.model.log_law(member.model.completed(member.draws(DRAWS), both), both)
    low, middle, high = np.expm1(np.quantile(log_law[:, 0] - log_law[:, 1], [0.05, 0.5, 0.95]))
    return f"{middle:+.1%} ({_range((low, high))})"


def _range(ends: tuple[float, float]) -> str:
    return f"{ends[0]:+.1%} to {ends[1]:+.1%}"
