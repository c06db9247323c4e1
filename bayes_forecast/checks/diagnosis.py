"""Every check of a fit: those of a forecast, and the slower ones."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

from bayes_forecast.checks import hero_warnings, ladder_assumptions, quick_findings, reach
from bayes_forecast.checks.findings import ladder_checks
from bayes_forecast.checks.plans import plan_notes
from bayes_forecast.checks.predictive import (
    conflict_findings,
    free_exponents,
    learning,
    lies_on_one_line,
    predictive_checks,
    predictive_findings,
    replicates,
)
from bayes_forecast.checks.sensitivity import (
    Ending,
    floor_finding,
    shares_finding,
    strength_finding,
)
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, Job, as_ladder, fit_all, require_fit
from bayes_forecast.inference.posterior import FEWEST_ESS, Posterior
from bayes_forecast.intervals import interval_levels, records, summarise
from bayes_forecast.notes import Finding, Note, counted, is_prominent, problems
from bayes_forecast.planning import HeroSource, hero_or_stand_in
from bayes_forecast.results import Result, warns
from bayes_forecast.threads import single_threaded

LOWEST_BFMI = 0.3
LIGHT_WEIGHT = 0.25  # a lighter variant that fits badly is outvoted by the rest of its combination
REPLICATES = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """Whether to believe a fit. docs/diagnostics.md has each table's columns.

    Attributes
    ----------
    findings : tuple of Finding
        The outcome of every check, problems first.
    parameters : pandas.DataFrame
        Prior against posterior, R-hat and effective sample size.
    held_out : pandas.DataFrame
        The largest scale's checkpoints, against their forecast from the smaller rungs.
    rungs, residuals : pandas.DataFrame
        Each rung against the others, and each checkpoint against the law. In a combination, by the heaviest variant.
    final, by_floor, by_prior_strength : pandas.DataFrame
        The final loss of the largest hero run, and how it moves with the floor and with the priors' power.
    variance_percent : dict
        Its variance, split into `parameters`, `law`, `unseen` (what no rung could inform) and `noise`.

    Examples
    --------
    >>> diagnosis = bf.diagnose(bf.load("hero/fit.nc"))
    >>> diagnosis.held_out["run"].unique().tolist()
    ['d2048']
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
    held_out: pd.DataFrame

    @property
    def ok(self) -> bool:
        """Whether no check found a problem."""
        return not problems(self.findings)

    @property
    def verdict(self) -> str:
        """The outcome in one sentence."""
        levels = [finding.level for finding in self.findings]
        if count := levels.count("problem"):
            return f"Do not rely on this fit yet: it has {counted(count, 'problem')}."
        notes = levels.count("note")
        return "No check finds a problem with this fit" + (
            f"; read its {counted(notes, 'note')}." if notes else "."
        )

    def to_datatree(self, model: str | None = None) -> xr.DataTree:
        """The draws for ArviZ, as `Fit.to_datatree` gives them."""
        return self.fit.to_datatree(model)

    def _headline(self) -> list[str]:
        notes = [each for each in self.findings if each.level == "note" and not is_prominent(each)]
        return [self.verdict, *(f"Note: {each.text} {each.remedy}" for each in notes)]

    def _answer(self) -> dict[str, object]:
        tables = (
            "parameters",
            "rungs",
            "residuals",
            "held_out",
            "final",
            "by_floor",
            "by_prior_strength",
        )
        return {
            "metric": self.fit.metric,
            "model": self.fit.model,
            "seed": self.fit.seed,
            "ok": self.ok,
            "verdict": self.verdict,
            "sampler_ok": not any(each.topic == "sampler" for each in problems(self.findings)),
            "sampler": [
                {"model": each.name, **asdict(each.health), "bfmi": _bfmi(each)}
                for each in self.fit.components
            ],
            **{name: records(getattr(self, name)) for name in tables},
            "variance_percent": self.variance_percent,
        }


@warns
def diagnose(
    fit: Fit,
    hero: HeroSource | None = None,
    *,
    exclude: Iterable[str] = (),
    **plan: float | str | None,
) -> Diagnosis:
    """Check a fit's sampler, its agreement with the ladder, what the ladder informed, and what the hero hangs on.

    Parameters
    ----------
    fit : Fit
    hero, **plan
        As for `forecast`. Without a hero, the fit's saved plan serves, or else a stand-in.
    exclude : list of str, optional
        Fit the same variants again without these runs, and diagnose that fit.

    Returns
    -------
    Diagnosis

    Warns
    -----
    ForecastWarning
        For each problem that a check finds.

    Examples
    --------
    >>> bf.diagnose(bf.load("hero/fit.nc")).ok
    True
    """
    runs, assumed = hero_or_stand_in(require_fit(fit, "diagnose").ladder, fit.issued, hero, plan)
    fit = _without(fit, exclude)
    times, heaviest = reach(fit.ladder, runs), fit.main
    largest = runs.select([runs.plans.index[times.argmax()]])
    findings = quick_findings(fit, largest)
    with single_threaded():
        ending, checks = Ending.of(fit, largest), ladder_checks(fit)
        by_floor, by_strength, shares = (
            ending.by_floor(),
            ending.by_prior_strength(),
            ending.shares(),
        )
        for member, weight in fit.weighted:
            # The heaviest variant's fit to the ladder is among the quick findings.
            own = (
                []
                if member is heaviest
                else predictive_findings(predictive_checks(member)) + conflict_findings(member)
            )
            if weight < LIGHT_WEIGHT:
                own = [
                    replace(each, level="note") if each.level == "problem" else each for each in own
                ]
            own += [*_energy_findings(member), *_learning_findings(member)]
            findings += (
                [replace(each, text=f"{member.name}: {each.text}") for each in own]
                if fit.components[1:]
                else own
            )
        residuals, (learnt, unlearnt) = (
            _residual_table(heaviest, fit.seed),
            plan_notes(heaviest, fit.ladder, largest),
        )
    final = by_strength.loc[by_strength["strength"] == 1, list(interval_levels())].reset_index(
        drop=True
    )
    final.insert(0, "run", largest.plans.index)
    width = (final["upper_90"] - final["lower_90"]).item()
    findings += [
        floor_finding(by_floor, width),
        strength_finding(by_strength, width),
        shares_finding(shares),
    ]
    if fit.components[1:]:
        assumed.append(
            Note(
                f"The ladder is judged by the heaviest variant, {heaviest.name}.",
                "heaviest_variant",
            )
        )
    return Diagnosis(
        fit=fit,
        findings=tuple(sorted(findings, key=lambda finding: finding.level != "problem")),
        parameters=pd.concat(map(_parameter_table, fit.components), ignore_index=True),
        rungs=checks.offsets.copy(),
        residuals=residuals,
        held_out=checks.held_out.copy(),
        final=final.assign(times_largest_rung=times.max()),
        by_floor=by_floor,
        by_prior_strength=by_strength,
        variance_percent=shares,
        warnings=(*hero_warnings(fit.ladder, largest), *unlearnt),
        assumptions=(*assumed, *learnt, *ladder_assumptions(fit, everything=True)),
    )


def _without(fit: Fit, exclude: Iterable[str]) -> Fit:
    ladder = as_ladder(fit.ladder, exclude=exclude)
    if ladder is fit.ladder:
        return fit
    fits, failures = fit_all(
        {i: Job(member.model.variant, ladder, fit.seed) for i, member in enumerate(fit.components)}
    )
    if failures:
        reason = next(iter(failures.values()))
        raise InputError(f"The fit cannot be repeated without those runs. {reason}", reason.code)
    return Fit(ladder, tuple(each.main for each in fits.values()), fit.weights, fit.seed)


def _parameter_table(member: Posterior) -> pd.DataFrame:
    """A row for each parameter that is not pinned."""
    rows = []
    for name, informed in learning(member)["informed"].items():
        values, (low, high) = member.samples[name], member.model.prior.ends(name)
        row = {
            "model": member.name,
            "parameter": name,
            "prior_lower_90": low,
            "prior_upper_90": high,
        }
        row |= summarise(values.ravel()) | {"informed": informed}
        with np.errstate(all="ignore"):
            chains = values if len(values) > 1 else values[:, : values.size // 2 * 2].reshape(2, -1)
            row["r_hat"] = float(array_stats.rhat(chains))
            row["ess_bulk"] = float(array_stats.ess(values, method="bulk"))
            row["ess_tail"] = float(array_stats.ess(values, method="tail", prob=(0.05, 0.95)))
        rows.append(row)
    return pd.DataFrame(rows)


def _residual_table(member: Posterior, seed: int) -> pd.DataFrame:
    """The fitted rows, with the intervals of simulated ladders and their `residual` from the law in percent."""
    data, (_, law, errors) = member.model.data, replicates(member, REPLICATES, seed)
    rows = {"run": data.points.run, "progress": data.points.progress, "loss": np.exp(data.log_loss)}
    residual = 100 * np.expm1(data.log_loss - np.median(law, axis=0))
    return pd.DataFrame({**rows, **summarise(np.exp(law + errors)), "residual": residual})


def _bfmi(member: Posterior) -> float | None:
    """The lowest of the chains', if their sampler has an energy."""
    energy = member.sample_stats.get("energy")
    return None if energy is None else float(np.min(array_stats.bfmi(energy)))


def _energy_findings(member: Posterior) -> list[Finding]:
    """The sampler's checks beyond those that go with every forecast."""
    found, bfmi, tail = [], _bfmi(member), member.health.ess_tail
    if bfmi is not None and not bfmi >= LOWEST_BFMI:
        text = (
            f"The sampler explores the tails poorly (energy BFMI {bfmi:.2f}, under {LOWEST_BFMI})."
        )
        remedy = "Narrow the widest priors, or exclude off-trend runs."
        found.append(Finding("sampler", "problem", text, remedy, code="low_bfmi"))
    if not member.health.problems and not tail >= FEWEST_ESS:
        text = f"The intervals' ends rest on few draws (tail effective sample size {tail:.0f}, under {FEWEST_ESS})."
        found.append(
            Finding(
                "sampler",
                "note",
                text,
                f"Fit again with more {option('draws')}.",
                code="low_tail_ess",
            )
        )
    return found


def _learning_findings(member: Posterior) -> list[Finding]:
    learnt, exponents = learning(member), free_exponents(member)
    if member.handed_in or not exponents:
        return []
    if idle := [name for name in exponents if not learnt.at[name, "informed"]]:
        text = f"The ladder did not inform {' or '.join(idle)}: the fit has much the same range as the prior."
        remedy = f"Add rungs over a wider range of scales, or state what you know with {option('priors')}."
        widths = learnt["width"][idle].to_dict()
        return [
            Finding(
                "identification", "note", text, remedy, code="exponent_uninformed", values=widths
            )
        ]
    taken = ", ".join(f"{name} to {learnt.at[name, 'width']:.0%}" for name in exponents)
    text = f"The ladder informed every exponent, taking {taken} of the prior's width."
    if {"alpha", "beta"} <= set(exponents) and lies_on_one_line(member):
        text = f"The exponents' common level is informed, which takes {taken} of the prior's width."
    return [Finding("identification", "ok", text, code="exponents_informed")]
