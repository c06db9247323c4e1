"""The checks that are quick enough to go with every forecast, put together."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import pandas as pd

from bayes_forecast.checks.predictive import (
    conflict_findings,
    free_exponents,
    lies_on_one_line,
    predictive_findings,
)
from bayes_forecast.checks.refits import (
    Refit,
    held_out,
    held_out_finding,
    largest_end,
    overruled_findings,
)
from bayes_forecast.checks.rungs import SAME_RATIO, rung_finding, spike_findings
from bayes_forecast.fitting import Fit
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.notes import Finding, problems
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.sentences import checks as say
from bayes_forecast.threads import single_threaded


@dataclass(frozen=True, eq=False)
class LadderChecks:
    """All that does not depend on the hero."""

    findings: list[Finding]  # causes before their symptoms
    held_out: pd.DataFrame
    without: dict[str, Refit]  # by a finding's code, the fit without the rungs that it names
    wide: Refit


_checked: WeakKeyDictionary[Posterior, LadderChecks] = WeakKeyDictionary()


def quick_findings(fit: Fit, hero: RunSet | None = None) -> list[Finding]:
    """Problems first, and a cause before its symptoms. Some give another answer for the hero.

    Of a combination, every sampler is checked, and the ladder is judged by the heaviest variant.
    """
    with single_threaded():
        checks = ladder_checks(fit)
        found = [
            *fit.remarks,
            *checks.findings,
            *sampler_findings(fit),
            *_design_findings(fit),
            *_unused_findings(fit, hero),
        ]
        if hero is not None:
            end = largest_end(hero)
            found = [_with_answer(finding, checks, end) for finding in found]
            if not fit.main.handed_in:
                found += overruled_findings(fit.main, checks.wide, end)
    return problems_first(found)


def problems_first(findings: Iterable[Finding]) -> list[Finding]:
    """Otherwise in their order."""
    return sorted(findings, key=lambda finding: finding.level != "problem")


def ladder_checks(fit: Fit) -> LadderChecks:
    """Worked out once for a posterior, however many what-ifs ask."""
    posterior = fit.main
    if posterior in _checked:
        return _checked[posterior]
    smaller, forecasts = held_out(fit.ladder, posterior)
    found = [rung_finding(fit.ladder, posterior), *spike_findings(fit.ladder, list(fit.components))]
    symptoms = [
        *predictive_findings(posterior),
        held_out_finding(forecasts),
        *conflict_findings(posterior),
    ]
    for symptom in symptoms:
        has_cause = symptom.level == "problem" and problems(found)
        found.append(say.as_symptom(symptom) if has_cause else symptom)

    without = {"off_trend": Refit(posterior.model)}
    if smaller:
        without["held_out_miss"] = smaller
    _checked[posterior] = LadderChecks(found, forecasts, without, Refit.widened(posterior.model))
    return _checked[posterior]


def _with_answer(finding: Finding, checks: LadderChecks, end: RunSet) -> Finding:
    if finding.level != "problem" or finding.code not in checks.without:
        return finding
    return say.with_answer(finding, checks.without[finding.code].final(end))


def sampler_ok(fit: Fit) -> bool:
    """Whether the draws of every variant can be trusted."""
    return not any(health.problems for health in fit.health.values())


def sampler_findings(fit: Fit) -> list[Finding]:
    """One for each variant."""
    found = []
    for component in fit.components:
        health = component.health
        name = component.name if len(fit.components) > 1 else None
        if health.problems:
            found.append(say.sampler_failed(name, health.problems))
        else:
            found.append(say.sampler_ok(name, health.r_hat, health.ess_bulk, health.divergences))
    return found


def _unused_findings(fit: Fit, hero: RunSet | None) -> Iterator[Finding]:
    """The user's own columns that no law of this fit reads."""
    read = set(fit.ladder.data_columns)  # they have chosen the rungs
    for component in fit.components:
        read.update(component.model.law.features)
    of_ladder = [name for name in fit.ladder.extra_columns if name not in read]
    of_plan = [name for name in hero.extra_columns if name not in read] if hero else []
    if of_ladder or of_plan:
        yield say.unused_columns(of_ladder, of_plan)


def _design_findings(fit: Fit) -> Iterator[Finding]:
    """Whether the rungs can separate the exponents of a law that has one for size and for data."""
    with_two = [each for each in fit.components if len(free_exponents(each)) > 1]
    if with_two and lies_on_one_line(with_two[0]):
        yield say.exponents_confounded(_what_rungs_share(fit.ladder))
    elif with_two:
        yield say.exponents_separated()


def _what_rungs_share(ladder: Ladder) -> str:
    """A key of `ON_ONE_LINE`."""
    if sizing_of(ladder) == "compute":
        return "compute"
    plans = ladder.plans
    candidates = {
        "ratio": plans["total_tokens"] / plans["params"],
        "length": plans["total_tokens"],
        "size": plans["params"],
    }
    for name, values in candidates.items():
        if values.notna().all() and values.max() < SAME_RATIO * values.min():
            return name
    return "line"
