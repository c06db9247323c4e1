"""Each parameter's prior against its posterior, and how well it was sampled."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

from bayes_forecast.checks.caveats import hero_warnings, ladder_assumptions, reach
from bayes_forecast.checks.findings import design_findings, rung_findings, sampler_findings, spike_findings
from bayes_forecast.checks.identification import free_exponents, learning, lies_on_one_line
from bayes_forecast.checks.off_trend import rung_offsets
from bayes_forecast.diagnostics.datatree import datatree
from bayes_forecast.diagnostics.posterior_predictive import replicate
from bayes_forecast.diagnostics.sensitivity import Ending, floor_finding, shares_finding, strength_finding
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit, Job, as_ladder, fit_all
from bayes_forecast.forecasting import HeroSource, hero_or_stand_in
from bayes_forecast.inference.posterior import FEWEST_ESS, Posterior
from bayes_forecast.intervals import interval_levels, records, summarise
from bayes_forecast.notes import Finding, counted, problem_texts
from bayes_forecast.results import Result
from bayes_forecast.threads import single_threaded

LOWEST_BFMI = 0.3
CONFLICT_SIGMAS = 3.0
TOPICS = ("sampler", "fit", "rungs", "spikes", "identification", "sensitivity")
LIGHT_WEIGHT = 0.25  # a lighter variant that fits badly is outvoted by the rest of its combination


def parameter_table(member: Posterior) -> pd.DataFrame:
    """A row for each parameter that is not pinned."""
    rows = []
    for name, informed in learning(member)["informed"].items():
        values, (low, high) = member.samples[name], member.model.prior.ends(name)
        row = {"model": member.name, "parameter": name, "prior_lower_90": low, "prior_upper_90": high}
        row |= summarise(values.ravel()) | {"informed": informed}
        with np.errstate(all="ignore"):
            row["r_hat"] = float(array_stats.rhat(values))
            row["ess_bulk"] = float(array_stats.ess(values, method="bulk"))
            row["ess_tail"] = float(array_stats.ess(values, method="tail", prob=(0.05, 0.95)))
        rows.append(row)
    return pd.DataFrame(rows)


def lowest_bfmi(member: Posterior) -> float:
    return float(np.min(array_stats.bfmi(member.sample_stats["energy"])))


def energy_findings(member: Posterior) -> list[Finding]:
    """The sampler's checks beyond those that go with every forecast."""
    found, bfmi = [], lowest_bfmi(member)
    if not bfmi >= LOWEST_BFMI:
        text = f"The sampler explores the tails poorly (energy BFMI {bfmi:.2f}, under {LOWEST_BFMI})."
        found.append(Finding("sampler", "problem", text, "Narrow the widest priors, or exclude off-trend runs."))
    if not member.health.problems and not member.health.ess_tail >= FEWEST_ESS:
        text = f"The intervals' ends rest on few effective draws ({member.health.ess_tail:.0f}, under {FEWEST_ESS})."
        found.append(Finding("sampler", "note", text, "Fit again with more --draws."))
    return found


def prior_findings(member: Posterior) -> list[Finding]:
    learnt, found = learning(member), []
    exponents = free_exponents(member)
    if idle := [name for name in exponents if not learnt.at[name, "informed"]]:
        text = f"The ladder did not inform {' or '.join(idle)}: the fit has much the same range as the prior."
        remedy = f"Add rungs over a wider range of scales, or state what you know with --prior {idle[0]}=LOW..HIGH."
        found.append(Finding("identification", "note", text, remedy))
    elif exponents:
        widths = ", ".join(f"{name} to {learnt.at[name, 'width']:.0%}" for name in exponents)
        text = f"The ladder informed every exponent, taking {widths} of the prior's width."
        if {"alpha", "beta"} <= set(exponents) and lies_on_one_line(member):
            text = f"Their common level is informed, which takes {widths} of the prior's width."
        found.append(Finding("identification", "ok", text))
    # The error model's scales have priors that are meant to hold against the ladder.
    shifts = learnt["shift"].drop(list(member.model.errors.parameters), errors="ignore")
    for name, shift in shifts[shifts.abs() > CONFLICT_SIGMAS].items():
        text = f"The ladder pulls {name} far {'above' if shift > 0 else 'below'} its prior's range."
        remedy = f"See whether the forecast moves with a wider --prior {name}=LOW..HIGH."
        found.append(Finding("identification", "note", text, remedy))
    return found


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """Whether to believe a fit. docs/diagnostics.md describes each table.

    `final`, `by_floor`, `by_prior_strength` and `variance_percent` are about the final loss of the largest hero
    run. In a combination, `rungs` and `residuals` are the heaviest variant's.
    """

    _presenter = "diagnosis"
    fit: Fit
    findings: tuple[Finding, ...]
    parameters: pd.DataFrame
    rungs: pd.DataFrame
    residuals: pd.DataFrame
    final: pd.DataFrame
    by_floor: pd.DataFrame
    by_prior_strength: pd.DataFrame
    variance_percent: dict[str, float]
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...]

    def __repr__(self) -> str:
        doubts = [f"{each.text} {each.remedy}" for each in self.findings if each.level != "ok"]
        return "\n".join([self.verdict, *doubts])

    @property
    def ok(self) -> bool:
        """Whether no check found a problem."""
        return not problem_texts(self.findings)

    @property
    def verdict(self) -> str:
        levels = [finding.level for finding in self.findings]
        if problems := levels.count("problem"):
            return f"Do not rely on this fit yet: it has {counted(problems, 'problem')}."
        notes = levels.count("note")
        return "This fit passes every check" + (f", with {counted(notes, 'note')} to read." if notes else ".")

    def to_datatree(self, model: str | None = None) -> xr.DataTree:
        """The draws for ArviZ, with `log_likelihood`, `posterior_predictive` and `prior` groups.

        `model` picks a variant of a combination; the default is the heaviest.
        """
        members = {member.name: member for member in self.fit.members}
        if model is not None and model not in members:
            raise InputError(f"This fit has no variant {model!r}. It has: {', '.join(members)}.")
        with single_threaded():
            return datatree(members[model] if model else self.fit.members[0], self.fit.seed)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        members = self.fit.members
        tables = ("parameters", "rungs", "residuals", "final", "by_floor", "by_prior_strength")
        return {
            "metric": self.fit.metric,
            "model": self.fit.model,
            "seed": self.fit.seed,
            "ok": self.ok,
            "verdict": self.verdict,
            "findings": [asdict(finding) for finding in self.findings],
            "sampler_ok": not any(each.topic == "sampler" and each.level == "problem" for each in self.findings),
            "sampler": [{"model": each.name, **asdict(each.health), "bfmi": lowest_bfmi(each)} for each in members],
            **{name: records(getattr(self, name)) for name in tables},
            "variance_percent": self.variance_percent,
            "warnings": list(self.warnings),
            "assumptions": list(self.assumptions),
        }


def diagnose(
    fit: Fit, hero: HeroSource | None = None, *, exclude: Iterable[str] = (), **plan: float | str | None
) -> Diagnosis:
    """Check a fit's sampler, its agreement with the ladder, what the ladder informed, and what the hero hangs on.

    The hero is given as to `forecast`; without one, the fit's saved plan serves, or else a stand-in. `exclude`
    fits the same variants again without those runs, and diagnoses that fit.
    """
    if not isinstance(fit, Fit):
        raise InputError("diagnose() takes the result of fit() or load(). Fit the ladder first.")
    runs, assumed = hero_or_stand_in(fit.ladder, fit.issued, hero, plan)
    fit = _without(fit, exclude)
    times = reach(fit.ladder, runs)
    largest = runs.select([runs.plans.index[times.argmax()]])
    with single_threaded():
        offsets, ending = rung_offsets(fit.members[0]), Ending.of(fit, largest)
        by_floor, by_strength, shares = ending.by_floor(), ending.by_prior_strength(), ending.shares()
        replicated = [replicate(member, fit.seed) for member in fit.members]
    final = by_strength.loc[by_strength["strength"] == 1, list(interval_levels())].reset_index(drop=True)
    final.insert(0, "run", largest.plans.index)
    width = (final["upper_90"] - final["lower_90"]).item()

    findings = [*sampler_findings(fit), *rung_findings(fit.ladder, offsets), *spike_findings(fit)]
    findings += design_findings(fit)
    for (member, weight), (_, checked) in zip(fit.weighted, replicated, strict=True):
        if weight < LIGHT_WEIGHT:
            checked = [replace(each, level="note") if each.level == "problem" else each for each in checked]
        own = [*energy_findings(member), *checked, *prior_findings(member)]
        findings += [replace(each, text=f"{member.name}: {each.text}") for each in own] if fit.members[1:] else own
    findings += [floor_finding(by_floor, width), strength_finding(by_strength, width), shares_finding(shares)]
    if fit.members[1:]:
        assumed.append(f"Rungs and residuals are judged by the heaviest variant, {fit.members[0].name}.")
    return Diagnosis(
        fit=fit,
        findings=tuple(sorted(findings, key=lambda finding: TOPICS.index(finding.topic))),
        parameters=pd.concat(map(parameter_table, fit.members), ignore_index=True),
        rungs=offsets,
        residuals=replicated[0][0],
        final=final.assign(times_largest_rung=times.max()),
        by_floor=by_floor,
        by_prior_strength=by_strength,
        variance_percent=shares,
        warnings=tuple(hero_warnings(fit.ladder, largest)),
        assumptions=(*assumed, *ladder_assumptions(fit)),
    )


def _without(fit: Fit, exclude: Iterable[str]) -> Fit:
    ladder = as_ladder(fit.ladder, exclude=exclude)
    if ladder is fit.ladder:
        return fit
    fits, failures = fit_all({i: Job(member.model.variant, ladder, fit.seed) for i, member in enumerate(fit.members)})
    if failures:
        raise InputError(f"The fit cannot be repeated without those runs. {next(iter(failures.values()))}")
    return Fit(ladder, tuple(each.members[0] for each in fits.values()), fit.weights, fit.seed)
