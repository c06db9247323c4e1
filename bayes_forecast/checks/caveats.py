"""What a forecast had to assume about its ladder, and where its hero is unlike that ladder."""

from collections.abc import Iterator

import numpy as np

from bayes_forecast.fitting import Fit
from bayes_forecast.model.thinning import LARGEST_RUNS
from bayes_forecast.model.training_data import runs_without_schedule
from bayes_forecast.model.variants import USER_REASON
from bayes_forecast.notes import Note, listed
from bayes_forecast.readers.benchmarks import recognise
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.phases import rate_of
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.schedules import (
    ASSUMED_DECAY,
    ASSUMED_FINAL_LR,
    ASSUMED_SCHEDULE,
    ASSUMED_WARMUP,
)
from bayes_forecast.runs.sizing import size_and_length, sizing_of

FARTHEST_TESTED = 500  # times the largest rung's compute
UNLIKE_SHAPE, MOST_COMPARED = (
    0.25,
    50,
)  # a gap between two schedules, as a share of their decay; rungs
UNLIKE_RATIO = 3.0
UNFINISHED = 0.95
MOST_RUNS = 3


def ladder_assumptions(fit: Fit, *, everything: bool = False) -> list[Note]:
    """Those that can change the answer; a diagnosis asks for `everything`."""
    ladder, data = fit.ladder, fit.main.model.data
    plans, notes = (
        ladder.plans,
        [note if isinstance(note, Note) else Note(note, "note") for note in ladder.notes],
    )
    if (fitted := len(set(data.points.run))) < len(plans):
        text = f"Of the ladder's {len(plans):,} runs, neighbours are averaged into {fitted:,}; the {LARGEST_RUNS} "
        notes.append(Note(f"{text}largest stand alone.", "rungs_merged"))
    if everything and len(data.rows) < len(ladder.checkpoints):
        text = f"The fit uses {len(data.rows):,} of the ladder's {len(ladder.checkpoints):,} checkpoints, spread "
        notes.append(
            Note(f"{text}along each run; neighbours repeat each other.", "checkpoints_thinned")
        )
    if everything and ladder.has_curves and plans["warmup_tokens"].isna().any():
        notes.append(
            Note(
                f"Where no warm-up is given, it is {ASSUMED_WARMUP:.0%} of the run.",
                "warmup_assumed",
            )
        )
    reached = (
        ladder.checkpoints.assign(share=ladder.progress)
        .groupby("run", observed=True)["share"]
        .max()
    )
    if unfinished := [
        f"{name} ({share:.0%})"
        for name, share in reached[reached < UNFINISHED].sort_values().items()
    ]:
        notes.append(
            Note(
                f"Used as far as they got, with nothing filled in: {listed(unfinished)}.",
                "unfinished",
            )
        )
    if taken := list(_schedules_taken(ladder)):
        notes.append(
            Note(f"Where the ladder does not say, {'; '.join(taken)}.", "rung_schedule_assumed")
        )
    if sizing_of(ladder) == "params" and plans["total_flops"].notna().any():
        notes.append(
            Note(
                "Only some rungs have total_flops, so all are measured by params and tokens.",
                "flops_unused",
            )
        )
    if sizing_of(ladder) == "compute" and plans["params"].notna().any():
        notes.append(
            Note("Some rungs have compute alone, so all are measured by compute.", "compute_only")
        )
    for variant in (member.model.variant for member in fit.components):
        if variant.floor:
            ends = " to ".join(f"{end:g}" for end in np.ravel(variant.floor))
            notes.append(Note(f"The floor is set to {ends}.", "floor_given"))
        given = {
            name: prior for name, prior in variant.priors.items() if prior.reason == USER_REASON
        }
        notes += [
            Note(f"The prior for {name} is set to {prior}.", "prior_given")
            for name, prior in given.items()
        ]
    return list(dict.fromkeys(notes))


def _schedules_taken(ladder: RunSet) -> Iterator[str]:
    plans = ladder.plans[~ladder.plans.index.isin(list(ladder.logged_rates))]
    if unknown := runs_without_schedule(ladder):
        which = (
            "the rungs' schedule"
            if len(unknown) == len(ladder.plans)
            else f"the schedule of {listed(unknown)}"
        )
        yield f"{which} is taken as {ASSUMED_SCHEDULE}"
    for schedule, final in ASSUMED_FINAL_LR.items():
        if (
            schedule != "constant"
            and plans["final_lr_fraction"][plans["schedule"] == schedule].isna().any()
        ):
            yield f"the final_lr_fraction of {schedule} is taken as {final:g}"
    if plans["decay_fraction"][plans["schedule"] == "wsd"].isna().any():
        yield f"the decay_fraction of wsd is taken as {ASSUMED_DECAY:g}"


def reach(ladder: RunSet, hero: RunSet) -> np.ndarray:
    """Each hero run's compute over the largest rung's, counted alike."""
    sizing = sizing_of(ladder)
    return (
        np.prod(size_and_length(hero, sizing), axis=0)
        / np.prod(size_and_length(ladder, sizing), axis=0).max()
    )


def hero_warnings(ladder: Ladder, hero: RunSet) -> list[Note]:
    """Where the ladder cannot vouch for this hero. Of many runs, the largest are named."""
    found = []
    if (
        scales := len(
            np.unique(np.log(size_and_length(ladder, sizing_of(ladder))).round(2), axis=1).T
        )
    ) <= 2:
        text = f"The ladder has {'two scales' if scales == 2 else 'one scale'} only, which cannot show how the loss "
        text += "bends towards its floor. The priors decide that, so the interval is wide; add a rung of another size."
        found.append(Note(text, "few_scales"))
    if hero.has_curves and not ladder.has_curves:
        text = "The ladder has final losses alone, which cannot inform a curve. Before the end of the run, the "
        found.append(Note(f"{text}forecast rests on the priors.", "no_curves"))
    if recognise(ladder.metric)[0] is not None:
        text = f"{ladder.metric!r} is a benchmark's own loss. Those are less regular than a validation loss and tend "
        text += "to flatten sooner, so read the interval as too narrow; `accuracy` forecasts the score itself."
        found.append(Note(text, "task_loss"))
    by_code: dict[str, dict[str, str]] = {}
    runs = hero.plans.assign(times_largest_rung=reach(ladder, hero)).sort_values(
        "times_largest_rung", ascending=False
    )
    for name, plan in runs.to_dict("index").items():
        for code, text in _unlike(ladder, plan):
            by_code.setdefault(code, {})[name] = text
    for code, texts in by_code.items():
        for name in list(texts)[:MOST_RUNS]:
            one = len(runs) == 1
            found.append(
                Note(f"{'The hero' if one else name} {texts[name]}", code, None if one else name)
            )
        if others := list(texts)[MOST_RUNS:]:
            found.append(Note(f"Likewise for {listed(others)}.", code))
    return found


def _unlike(ladder: RunSet, plan: PlanView) -> Iterator[tuple[str, str]]:
    rungs, times = ladder.plans, plan["times_largest_rung"]
    if times > FARTHEST_TESTED:
        yield (
            "beyond_backtests",
            f"has {times:,.0f} times the largest rung's compute, beyond any backtest.",
        )
    if times < 1e-3:
        yield (
            "hero_too_small",
            "is far smaller than the ladder. Are its numbers missing a B or a T?",
        )
    ratio, ratios = plan["total_tokens"] / plan["params"], rungs["total_tokens"] / rungs["params"]
    advice = " For a mixture of experts, params means active parameters, not total." * bool(
        ratio < ratios.min()
    )
    unmodelled = " The model takes no account of that."
    for code, own, theirs, what, more in (
        ("unlike_ratio", ratio, ratios, "tokens a parameter", advice),
        ("unlike_batch", plan["batch_tokens"], rungs["batch_tokens"], "tokens a step", unmodelled),
        (
            "unlike_peak_lr",
            plan["peak_lr"],
            rungs["peak_lr"],
            "as its peak learning rate",
            unmodelled,
        ),
    ):
        if own < theirs.min() / UNLIKE_RATIO or own > theirs.max() * UNLIKE_RATIO:
            span = " to ".join(
                dict.fromkeys(format_count(end) for end in (theirs.min(), theirs.max()))
            )
            yield code, f"has {format_count(own)} {what}, unlike the ladder's {span}.{more}"
        elif code == "unlike_peak_lr" and own > 0 and theirs.isna().all():
            yield "unused_columns", f"has a peak_lr, and the rungs have none.{unmodelled}"
    named = set(rungs["schedule"]) & ASSUMED_FINAL_LR.keys()
    if named and plan["schedule"] in ASSUMED_FINAL_LR.keys() - named:
        yield "unlike_schedule", f"has a {plan['schedule']} schedule, which no rung ran."
    if plan["phases"] and (named or ladder.logged_rates):
        outlines = np.array(
            [ladder.rate(name).shape for name in ladder.flops.nlargest(MOST_COMPARED).index]
        )
        if np.abs(outlines - rate_of(plan).shape).max(axis=1).min() > UNLIKE_SHAPE:
            yield "unlike_schedule", "has phases whose learning rate is unlike any rung's."
    count = plan["total_flops"] / (6 * plan["params"] * plan["total_tokens"])
    # Where the rungs count FLOPs beside 6ND, the hero's are checked against theirs instead.
    if abs(np.log(count)) > np.log(UNLIKE_RATIO) and (rungs["total_flops"] * ratios).isna().any():
        yield (
            "flops_unlike_6nd",
            f"has total_flops of {count:.2g} times 6ND. Check that params counts active ones.",
        )
