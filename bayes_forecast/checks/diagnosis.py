"""Every check of a fit: those of a forecast, and the slower ones."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats import psense
from arviz_stats.base import array_stats

from bayes_forecast.checks.caveats import hero_warnings, ladder_assumptions
from bayes_forecast.checks.findings import ladder_checks, problems_first, quick_findings
from bayes_forecast.checks.plans import plan_notes
from bayes_forecast.checks.predictive import (
    conflict_findings,
    free_exponents,
    learning,
    lies_on_one_line,
    predictive_findings,
)
from bayes_forecast.checks.residuals import loo_pit_finding, residual_table
from bayes_forecast.checks.rungs import rung_table
from bayes_forecast.checks.sensitivity import FinalLoss, floor_finding, strength_finding
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit, Job, as_ladder, fit_all, require_fit
from bayes_forecast.inference.datatree import datatree
from bayes_forecast.inference.posterior import FEWEST_ESS, Posterior
from bayes_forecast.intervals import records, summarise
from bayes_forecast.notes import Finding, is_prominent, problems
from bayes_forecast.planning import HeroSource, hero_or_stand_in, only_run_ends
from bayes_forecast.results import Result, warns
from bayes_forecast.runs.sizing import reach
from bayes_forecast.sentences import diagnosis as say
from bayes_forecast.threads import single_threaded

LOWEST_BFMI = 0.3  # ArviZ's threshold
SENSITIVE = 0.05  # the threshold of ArviZ's psense_summary
LIGHT_WEIGHT = 0.25  # judgement: a lighter variant that fits badly is outvoted by the others
TABLES = ("parameters", "rungs", "residuals", "held_out", "final", "by_floor", "by_prior_strength")


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """Whether to believe a fit. docs/diagnostics.md has each table's columns.

    Attributes
    ----------
    findings : tuple of Finding
        The outcome of every check, problems first.
    parameters : pandas.DataFrame
        Prior against posterior, R-hat, effective sample size and power-scaling sensitivity.
    held_out : pandas.DataFrame
        The largest scale's checkpoints, against their forecast from the smaller rungs.
    rungs, residuals : pandas.DataFrame
        Each rung against the others, and each checkpoint against the fit. In a combination, by
        the heaviest variant.
    final, by_floor, by_prior_strength : pandas.DataFrame
        The largest hero run's final loss, and how it moves with the floor and the priors' power.
    variance_percent : dict
        Its variance, split into `parameters`, `law`, `unseen` (on any rung) and `noise`.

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
        return say.verdict(levels.count("problem"), levels.count("note"))

    def to_datatree(self, model: str | None = None) -> xr.DataTree:
        """The draws for ArviZ, as `Fit.to_datatree` gives them."""
        return self.fit.to_datatree(model)

    def _headline(self) -> list[str]:
        notes = [each for each in self.findings if each.level == "note" and not is_prominent(each)]
        return [self.verdict, *map(say.note_line, notes)]

    def _answer(self) -> dict[str, object]:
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
            **{name: records(getattr(self, name)) for name in TABLES},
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
    """Check a fit's sampler, its agreement with the ladder, and what the forecast depends on.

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
    times = reach(fit.rungs_used, runs)
    largest = runs.select([runs.plans.index[times.argmax()]])
    with single_threaded():
        trees = [datatree(component, fit.seed) for component in fit.components]
        tables = list(map(_parameter_table, fit.components, trees))
        rungs = rung_table(fit.ladder, fit.main)
        residuals = residual_table(fit.main, trees[0], fit.seed)
        final_loss = FinalLoss.of(fit, only_run_ends(largest))
        learnt, unlearnt = plan_notes(fit.main, fit.ladder, largest)
        findings = [*quick_findings(fit, largest), *_component_findings(fit)]

    final = {"run": largest.plans.index[0], **final_loss.intervals()}
    width = final["upper_90"] - final["lower_90"]
    by_floor = final_loss.by_floor()
    by_strength = final_loss.by_prior_strength()
    shares = final_loss.variance_percent()
    findings += [
        loo_pit_finding(residuals["loo_pit"].to_numpy()),
        floor_finding(by_floor, width),
        strength_finding(by_strength, width),
        *_power_scaling_findings(tables[0]),
        say.variance_split(shares),
    ]
    if len(fit.components) > 1:
        assumed.append(say.heaviest_variant(fit.main.name))
    return Diagnosis(
        fit=fit,
        findings=tuple(problems_first(findings)),
        parameters=pd.concat(tables, ignore_index=True),
        rungs=rungs,
        residuals=residuals,
        held_out=ladder_checks(fit).held_out.copy(),
        final=pd.DataFrame([final]).assign(times_largest_rung=times.max()),
        by_floor=by_floor,
        by_prior_strength=by_strength,
        variance_percent=shares,
        warnings=(*hero_warnings(fit.rungs_used, largest), *unlearnt),
        assumptions=(*assumed, *learnt, *ladder_assumptions(fit, everything=True)),
    )


def _without(fit: Fit, exclude: Iterable[str]) -> Fit:
    names = [exclude] if isinstance(exclude, str) else list(exclude)
    if not names:
        return fit
    ladder = as_ladder(fit.ladder, exclude=names, variant=fit.main.model.variant)
    jobs = [Job(component.model.variant, ladder, fit.seed) for component in fit.components]
    fits, failures = fit_all(dict(enumerate(jobs)))
    if failures:
        reason = next(iter(failures.values()))
        raise InputError(f"The fit cannot be repeated without those runs. {reason}", reason.code)
    return Fit(ladder, tuple(each.main for each in fits.values()), fit.weights, fit.seed)


def _parameter_table(posterior: Posterior, tree: xr.DataTree) -> pd.DataFrame:
    """A row for each parameter that is not pinned."""
    informed = learning(posterior)["informed"]
    names = [name for name in informed.index if name in tree["posterior"]]
    groups = ["likelihood"] if posterior.handed_in else ["prior", "likelihood"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="arviz_stats")
        sensitivity = {group: psense(tree, var_names=names, group=group) for group in groups}
    rows = []
    for name in names:
        values = posterior.samples[name]
        low, high = posterior.model.prior.ends(name)
        row = {
            "model": posterior.name,
            "parameter": name,
            "prior_lower_90": low,
            "prior_upper_90": high,
            **summarise(values.ravel()),
            "informed": informed[name],
            **_convergence(values),
        }
        for group in ("prior", "likelihood"):
            known = group in sensitivity
            row[f"{group}_sensitivity"] = float(sensitivity[group][name]) if known else np.nan
        rows.append(row)
    return pd.DataFrame(rows)


def _convergence(values: np.ndarray) -> dict[str, float]:
    """Of one parameter's `(chains, draws)`. A single chain is judged by its two halves."""
    chains = values if len(values) > 1 else values[:, : values.size // 2 * 2].reshape(2, -1)
    with np.errstate(all="ignore"):
        return {
            "r_hat": float(array_stats.rhat(chains)),
            "ess_bulk": float(array_stats.ess(values, method="bulk")),
            "ess_tail": float(array_stats.ess(values, method="tail", prob=(0.05, 0.95))),
        }


def _power_scaling_findings(parameters: pd.DataFrame) -> Iterator[Finding]:
    """The parameters that ArviZ's psense_summary flags, by its own rule."""
    to_prior = parameters["prior_sensitivity"] >= SENSITIVE
    to_likelihood = parameters["likelihood_sensitivity"] >= SENSITIVE
    if to_prior.any():
        names = parameters["parameter"]
        yield say.prior_informative(
            both=list(names[to_prior & to_likelihood]),
            prior_alone=list(names[to_prior & ~to_likelihood]),
        )


def _component_findings(fit: Fit) -> Iterator[Finding]:
    """What `quick_findings` does not say of each variant."""
    for posterior, weight in fit.weighted:
        found = []
        if posterior is not fit.main:
            found = predictive_findings(posterior) + conflict_findings(posterior)
        if weight < LIGHT_WEIGHT:
            found = [replace(each, level="note") if problems([each]) else each for each in found]
        for finding in (*found, *_energy_findings(posterior), *_learning_findings(posterior)):
            yield say.of_variant(finding, posterior.name) if len(fit.weights) > 1 else finding


def _bfmi(posterior: Posterior) -> float | None:
    """The lowest of the chains', if their sampler has an energy."""
    energy = posterior.sample_stats.get("energy")
    return None if energy is None else float(np.min(array_stats.bfmi(energy)))


def _energy_findings(posterior: Posterior) -> Iterator[Finding]:
    bfmi = _bfmi(posterior)
    if bfmi is not None and not bfmi >= LOWEST_BFMI:
        yield say.low_bfmi(bfmi, LOWEST_BFMI)
    health = posterior.health
    if not health.problems and not health.ess_tail >= FEWEST_ESS:
        yield say.low_tail_ess(health.ess_tail, FEWEST_ESS)


def _learning_findings(posterior: Posterior) -> Iterator[Finding]:
    exponents = free_exponents(posterior)
    if posterior.handed_in or not exponents:
        return
    learnt = learning(posterior).loc[exponents]
    if learnt["informed"].all():
        together = len(exponents) > 1 and lies_on_one_line(posterior)
        yield say.exponents_informed(learnt["width"].to_dict(), together)
    else:
        yield say.exponent_uninformed(learnt["width"][~learnt["informed"]].to_dict())
