"""The checks that are quick enough to go with every forecast."""

from dataclasses import dataclass
from typing import Literal

from bayes_forecast.posterior.fit import Fit


@dataclass(frozen=True)
class Finding:
    topic: str
    level: Literal["ok", "note", "problem"]
    text: str
    remedy: str = ""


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


def quick_findings(fit: Fit) -> list[Finding]:
    return sampler_findings(fit)
