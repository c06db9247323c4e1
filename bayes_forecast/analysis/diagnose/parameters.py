"""Each parameter's prior against its posterior, and how well it was sampled."""

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats

from bayes_forecast.analysis.identification import free_exponents, learning, lies_on_one_line
from bayes_forecast.analysis.intervals import summarise
from bayes_forecast.analysis.trust import Finding
from bayes_forecast.model.laws.registry import ERROR_PARAMETERS
from bayes_forecast.posterior.member import FEWEST_ESS, Member

LOWEST_BFMI = 0.3
CONFLICT_SIGMAS = 3.0


def parameter_table(member: Member) -> pd.DataFrame:
    """A row for each parameter that is not pinned."""
    rows = []
    for name, informed in learning(member)["informed"].items():
        values, (low, high) = member.posterior[name], member.problem.variant.priors[name].ends
        row = {"model": member.name, "parameter": name, "prior_lower_90": low, "prior_upper_90": high}
        row |= summarise(values.ravel()) | {"informed": informed}
        with np.errstate(all="ignore"):
            row["r_hat"] = float(array_stats.rhat(values))
            row["ess_bulk"] = float(array_stats.ess(values, method="bulk"))
            row["ess_tail"] = float(array_stats.ess(values, method="tail", prob=(0.05, 0.95)))
        rows.append(row)
    return pd.DataFrame(rows)


def lowest_bfmi(member: Member) -> float:
    return float(np.min(array_stats.bfmi(member.sample_stats["energy"])))


def energy_findings(member: Member) -> list[Finding]:
    """The sampler's checks beyond those that go with every forecast."""
    found, bfmi = [], lowest_bfmi(member)
    if not bfmi >= LOWEST_BFMI:
        text = f"The sampler explores the tails poorly (energy BFMI {bfmi:.2f}, under {LOWEST_BFMI})."
        found.append(Finding("sampler", "problem", text, "Narrow the widest priors, or exclude off-trend runs."))
    if not member.health.problems and not member.health.ess_tail >= FEWEST_ESS:
        text = f"The intervals' ends rest on few effective draws ({member.health.ess_tail:.0f}, under {FEWEST_ESS})."
        found.append(Finding("sampler", "note", text, "Fit again with more --draws."))
    return found


def prior_findings(member: Member) -> list[Finding]:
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
    shifts = learnt["shift"].drop(list(ERROR_PARAMETERS), errors="ignore")
    for name, shift in shifts[shifts.abs() > CONFLICT_SIGMAS].items():
        text = f"The ladder pulls {name} far {'above' if shift > 0 else 'below'} its prior's range."
        remedy = f"See whether the forecast moves with a wider --prior {name}=LOW..HIGH."
        found.append(Finding("identification", "note", text, remedy))
    return found
