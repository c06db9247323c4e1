"""The checks that are quick enough to go with every forecast."""

import shlex
from collections.abc import Iterable

import numpy as np
import pandas as pd

from bayes_forecast.checks.identification import free_exponents, lies_on_one_line
from bayes_forecast.checks.off_trend import FEWEST_OTHERS, excursions, rung_offsets
from bayes_forecast.fitting import Fit
from bayes_forecast.notes import Finding, listed
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import size_and_length, sizing_of
from bayes_forecast.threads import single_threaded

# An off-trend rung is a problem, and not just a note, where it can steer the fit.
FEW_RUNGS, LARGE_SHARE, WILD_SIGMAS = 8, 1 / 3, 8.0
MOST_NAMED = 4
ALIKE = 1.3  # rungs within this factor of each other have "about" the same value


def sampler_ok(fit: Fit) -> bool:
    return not any(member.health.problems for member in fit.members)


def sampler_findings(fit: Fit) -> list[Finding]:
    found = []
    for member in fit.members:
        health, which = (
            member.health,
            "The sampler" if len(fit.members) == 1 else f"The sampler for {member.name}",
        )
        if health.problems:
            remedy = "Leave out --draws or raise it, exclude runs that are off trend, or narrow the priors."
            found.append(
                Finding("sampler", "problem", f"{which} cannot be trusted: {'; '.join(health.problems)}.", remedy)
            )
        else:
            figures = f"R-hat {health.r_hat:.3f}, {health.ess_bulk:,.0f} effective draws"
            figures += f", {health.divergences} divergent"
            found.append(Finding("sampler", "ok", f"{which} can be trusted ({figures})."))
    return found


def quick_findings(fit: Fit, hero: RunSet | None = None) -> list[Finding]:
    """Of a combination, every sampler is checked, and the rungs are judged by the heaviest variant."""
    with single_threaded():
        offsets = rung_offsets(fit.members[0])
    return [*sampler_findings(fit), *rung_findings(fit.ladder, offsets), *spike_findings(fit), *design_findings(fit)]


def rung_findings(ladder: Ladder, offsets: pd.DataFrame) -> list[Finding]:
    if len(offsets) <= FEWEST_OTHERS:
        return [Finding("rungs", "note", "Two rungs cannot be checked against each other.", "Add a third.")]
    sizes = pd.Series(size_and_length(ladder, sizing_of(ladder))[0], ladder.plans.index)
    flops, found = ladder.flops, []
    worst_first = offsets[offsets["off_trend"]].sort_values("sigmas", key=np.abs, ascending=False)
    for run, offset, sigmas in worst_first[["run", "residual", "sigmas"]].itertuples(index=False):
        text = f"{run} is off trend: it ends {abs(offset):.1f}% {'above' if offset > 0 else 'below'} what the "
        text += "other rungs predict."
        if offset < 0:
            text += " Its size, data or evaluation may be counted otherwise than theirs."
        elif sizes[run] <= 1.01 * sizes.min():
            text += " No rung is smaller, so it may be too small for the law to hold."
        else:
            text += " It may have diverged, or be badly tuned or too short."
        steers = len(offsets) <= FEW_RUNGS or flops[run] >= LARGE_SHARE * flops.max() or abs(sigmas) > WILD_SIGMAS
        found.append(Finding("rungs", "problem" if steers else "note", text, f"Check it, or {_drop([run])}."))
    return found or [Finding("rungs", "ok", "No rung is off the trend of the others.")]


def spike_findings(fit: Fit) -> list[Finding]:
    left_out = np.unique(np.concatenate([member.model.data.spikes for member in fit.members]))
    every, found = excursions(fit.ladder, left_out), []
    if diverged := [each for each in every if not each.recovered and each.count > 1]:
        places = listed([f"{each.run} at {each.start:.0%}" for each in diverged], MOST_NAMED)
        text = f"Diverged, leaving its course for good: {places}. Only the checkpoints before that are used."
        remedy = f"If the trouble began earlier, {_drop(each.run for each in diverged)}."
        found.append(Finding("spikes", "problem", text, remedy))
    if last := [each.run for each in every if not each.recovered and each.count == 1]:
        text = f"A spike on the last checkpoint of {listed(last, MOST_NAMED)} is left out; nothing shows a recovery."
        found.append(Finding("spikes", "problem", text, f"Evaluate it again and correct the row, or {_drop(last)}."))
    if passing := [f"{each.run} at {each.start:.0%}" for each in every if each.recovered]:
        text = f"Spikes that passed are left out of the fit: {listed(passing, MOST_NAMED)}."
        found.append(Finding("spikes", "note", text, "Nothing needs doing unless the hero may be as unstable."))
    return found


def design_findings(fit: Fit) -> list[Finding]:
    """Whether the rungs' sizes and lengths can separate the exponents of a law that has one for each."""
    member = next((member for member in fit.members if len(free_exponents(member)) > 1), None)
    if member is None:
        return []
    if not lies_on_one_line(member):
        return [Finding("identification", "ok", "The rungs vary size and length apart, so each effect is measured.")]
    plans, remedy = fit.ladder.plans, "add a rung of an existing size with a very different length"
    ratios = plans["total_tokens"] / plans["params"]
    if sizing_of(fit.ladder) == "compute":
        cause, remedy = "The ladder has compute alone", "give each rung's params and total_tokens"
    elif _alike(ratios):
        cause = f"All rungs have about {format_count(float(f'{ratios.median():.2g}'))} tokens a parameter"
    elif _alike(plans["total_tokens"]):
        cause = "All rungs have about the same length"
    elif _alike(plans["params"]):
        cause, remedy = "All rungs have about the same size", "add a rung of another size"
    else:
        cause = "A rung's size all but fixes its length here"
    text = f"{cause}, so the size and data exponents cannot be separated: the priors decide how they share the gain."
    return [Finding("identification", "note", text, f"If the hero splits its compute otherwise, {remedy}.")]


def _alike(values: pd.Series) -> bool:
    return bool(values.notna().all() and values.max() < ALIKE * values.min())


def _drop(runs: Iterable[str]) -> str:
    return "leave it out with " + " ".join(f"--exclude {shlex.quote(run)}" for run in list(runs)[:MOST_NAMED])
