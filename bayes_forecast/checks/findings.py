"""The checks that are quick enough to go with every forecast, put together."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from bayes_forecast.checks.counts import count_findings, hero_count_findings
from bayes_forecast.checks.predictive import (
    conflict_findings,
    free_exponents,
    lies_on_one_line,
    predictive_checks,
    predictive_findings,
)
from bayes_forecast.checks.refits import (
    Refit,
    answer_text,
    held_out,
    held_out_finding,
    largest_end,
    overruled_findings,
)
from bayes_forecast.checks.rungs import FEWEST_OTHERS, Rungs, spike_findings, trend_findings
from bayes_forecast.errors import option
from bayes_forecast.fitting import Fit
from bayes_forecast.inference.laplace import laplace_posterior
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.notes import Finding, listed, problems
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.threads import single_threaded

ALIKE = 1.3  # rungs within this factor of each other have "about" the same value
LEFT_OUT = {"off_trend": "what is off trend", "held_out_miss": "the largest scale"}


@dataclass(frozen=True, eq=False)
class LadderChecks:
    """All that does not depend on the hero."""

    findings: list[Finding]  # causes before their symptoms
    offsets: pd.DataFrame
    held_out: pd.DataFrame
    without: Refit | None  # the rungs that a problem names
    own: Refit


_checked: WeakKeyDictionary[Posterior, LadderChecks] = WeakKeyDictionary()


def quick_findings(fit: Fit, hero: RunSet | None = None) -> list[Finding]:
    """Problems first, and a cause before its symptoms. With a planned hero, they give its other answers too.

    Of a combination, every sampler is checked, and the ladder is judged by the heaviest variant.
    """
    with single_threaded():
        checks, member = ladder_checks(fit), fit.main
        found = [*fit.remarks, *checks.findings, *sampler_findings(fit), *_design_findings(fit)]
        found += _unused_findings(fit, hero)
        if hero is not None:
            end = largest_end(hero)
            if checks.without:
                found = [_with_answer(each, checks.without, end) for each in found]
            if not any(each.topic == "counts" for each in found):
                found = hero_count_findings(fit.ladder, hero) + found
            # A ladder with a known fault has no answer of its own that is worth giving.
            if not (
                member.handed_in
                or any(each.topic in ("counts", "rungs") for each in problems(found))
            ):
                found += overruled_findings(member, checks.own, end)
    return sorted(found, key=lambda finding: finding.level != "problem")


def ladder_checks(fit: Fit) -> LadderChecks:
    """Worked out once for a posterior, however many what-ifs ask."""
    ladder, member = fit.ladder, fit.main
    if member in _checked:
        return _checked[member]
    rungs, (smaller, forecasts) = Rungs(ladder, member), held_out(ladder, member)
    spikes = np.unique(np.concatenate([each.model.data.spikes for each in fit.components]))
    found = [*count_findings(ladder), *trend_findings(member)]
    found += rungs.group_findings(_unread(fit, ladder))
    # With a fault that runs through the ladder, there is no trend for a rung to be off.
    off_trend, offsets, tested = (
        [] if problems(found) else rungs.findings(),
        rungs.offsets,
        held_out_finding(forecasts),
    )
    if smaller and problems(off_trend) and tested.level == "problem":
        # Large rungs that miss together make their neighbour look wrong. Without them, it may be on trend.
        top = forecasts["run"].unique()
        below = Rungs(ladder.without(top), laplace_posterior(smaller.model, seed=0)).offsets
        if len(below) > FEWEST_OTHERS and not (
            below["off_trend"].any() or offsets["run"][offsets["off_trend"]].isin(top).any()
        ):
            off_trend, offsets = [], offsets.assign(off_trend=False)
    found += [*off_trend, *spike_findings(ladder, spikes)]
    symptoms = [
        *predictive_findings(predictive_checks(member)),
        tested,
        *conflict_findings(member),
    ]
    for symptom in symptoms:
        if not problems(found):
            found.append(symptom)
        elif symptom.level != "ok" or symptom.topic == "held_out":
            found.append(
                replace(symptom, level="note", remedy="See the problem first.")
                if symptom.remedy
                else symptom
            )
    missed = any(each.code == "held_out_miss" for each in problems(found))
    without = rungs.without_steering if problems(off_trend) else smaller if missed else None
    _checked[member] = LadderChecks(found, offsets, forecasts, without, Refit.widened(member.model))
    return _checked[member]


def sampler_ok(fit: Fit) -> bool:
    return not any(member.health.problems for member in fit.components)


def sampler_findings(fit: Fit) -> list[Finding]:
    found = []
    for member in fit.components:
        health, which = (
            member.health,
            f"The sampler for {member.name}" if fit.components[1:] else "The sampler",
        )
        if health.problems:
            text = f"{which} cannot be trusted: {'; '.join(health.problems)}."
            remedy = f"Leave out {option('draws')} or raise it, exclude runs that are off trend, or narrow the priors."
            found.append(Finding("sampler", "problem", text, remedy, code="sampler_failed"))
        else:
            text = f"{which} can be trusted (R-hat {health.r_hat:.3f}, effective sample size {health.ess_bulk:,.0f}, "
            found.append(
                Finding(
                    "sampler", "ok", f"{text}{health.divergences} divergent).", code="sampler_ok"
                )
            )
    return found


def _with_answer(finding: Finding, without: Refit, end: RunSet) -> Finding:
    if finding.level != "problem" or finding.code not in LEFT_OUT:
        return finding
    answer, run = without.final(end), end.plans.index[0]
    text = f"Without {LEFT_OUT[finding.code]}, {'the hero' if run == 'hero' else run} ends at {answer_text(answer)}."
    return replace(
        finding, text=f"{finding.text} {text}", values={**finding.values, "run": run, **answer}
    )


def _unread(fit: Fit, runs: RunSet) -> list[str]:
    """The user's own columns that no law of this fit reads."""
    read = {name for member in fit.components for name in member.model.law.features}
    return [name for name in runs.extra_columns if name not in read]


def _unused_findings(fit: Fit, hero: RunSet | None) -> list[Finding]:
    unused = {"ladder": _unread(fit, fit.ladder), "plan": _unread(fit, hero) if hero else []}
    parts = [
        f"the {whose}'s {listed(map(repr, names), 12)}" for whose, names in unused.items() if names
    ]
    if not parts:
        return []
    text = f"The model does not use these columns, so they change nothing: {'; '.join(parts)}."
    remedy = "If one matters, give it the name of a plan column, or read it in a law of your own."
    values = {name: whose for whose, names in unused.items() for name in names}
    return [Finding("columns", "note", text, remedy, code="unused_columns", values=values)]


def _design_findings(fit: Fit) -> list[Finding]:
    """Whether the rungs' sizes and lengths can separate the exponents of a law that has one for each."""
    member = next((member for member in fit.components if len(free_exponents(member)) > 1), None)
    if member is None:
        return []
    if not lies_on_one_line(member):
        text = "The rungs vary size and length apart, so each effect is measured."
        return [Finding("identification", "ok", text, code="exponents_separated")]
    cause, remedy = _why_on_one_line(fit.ladder)
    text = f"{cause}, so the size and data exponents cannot be separated: the priors decide how they share the gain."
    remedy = f"If the hero splits its compute otherwise, {remedy}."
    return [Finding("identification", "note", text, remedy, code="exponents_confounded")]


def _why_on_one_line(ladder: Ladder) -> tuple[str, str]:
    plans, remedy = ladder.plans, "add a rung of an existing size with a very different length"
    if sizing_of(ladder) == "compute":
        return "The ladder has compute alone", "give each rung's params and total_tokens"
    if _alike(ratios := plans["total_tokens"] / plans["params"]):
        return (
            f"All rungs have about {format_count(float(f'{ratios.median():.2g}'))} tokens a parameter",
            remedy,
        )
    if _alike(plans["total_tokens"]):
        return "All rungs have about the same length", remedy
    if _alike(plans["params"]):
        return "All rungs have about the same size", "add a rung of another size"
    return "A rung's size all but fixes its length here", remedy


def _alike(values: pd.Series) -> bool:
    return bool(values.notna().all() and values.max() < ALIKE * values.min())
