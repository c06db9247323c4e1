"""A comparison in words."""

from collections.abc import Mapping, Sequence

import pandas as pd

from bayes_forecast.analysis.caveats import listed
from bayes_forecast.analysis.trust import Finding
from bayes_forecast.posterior.fit import Fit
from bayes_forecast.readers.names import counted

LOWEST_COVERAGE = 50  # percent inside the 90% interval; a run's checkpoints miss together, so this is lenient


def verdict(table: pd.DataFrame) -> str:
    best, *rivals = table["model"][~table["clearly_worse"]]
    if len(table) == 1:
        return f"Only {best} can use this ladder, so there is nothing to rank."
    if table["log_score"].isna().all():
        return "The ladder is too short to tell the variants apart: holding out a rung takes three scales of compute."
    if not rivals:
        return f"The variant that extrapolates best is {best}, and every other is clearly worse."
    if not table["clearly_worse"].any():
        return f"The ladder is too short to tell the variants apart: {best} leads, but not clearly."
    return (
        f"The variant that extrapolates best is {best}, but the ladder is too short to tell it from {_either(rivals)}."
    )


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def ranking_findings(
    table: pd.DataFrame, held_out: pd.DataFrame, folds: Mapping[tuple[str, int], Fit]
) -> list[Finding]:
    found = []
    if len(table) > 1 and (~table["clearly_worse"]).sum() > 1:
        scales = held_out["scale"].nunique()
        text = f"The ranking rests on {counted(scales, 'held-out scale')} of compute, which leaves it open."
        found.append(Finding("ranking", "note", text, "Use the combination, or add a larger rung."))
    if worse := list(table["model"][table["clearly_worse"]]):
        found.append(Finding("ranking", "ok", f"Clearly worse than the best: {listed(worse, len(worse))}."))
    if (coverage := table["in_90"].iloc[0]) < LOWEST_COVERAGE:
        text = f"Even the best variant's 90% intervals held only {coverage:.0f}% of the held-out checkpoints."
        remedy = "Look for off-trend rungs with `diagnose`, and take the hero's interval as too narrow."
        found.append(Finding("ranking", "problem", text, remedy))
    shaky = {name for (name, _), fit in folds.items() if fit.members[0].health.problems}
    if names := [name for name in table["model"] if name in shaky]:
        text = f"The sampler failed its checks in a fold of {listed(names, len(names))}, so those scores are rough."
        found.append(Finding("sampler", "note", text, "Leave out --draws or raise it, or narrow the priors."))
    return found


def briefly(findings: Sequence[Finding]) -> list[Finding]:
    """A combination's findings, with one line for its samplers if all are sound."""
    if any(each.topic == "sampler" and each.level != "ok" for each in findings):
        return list(findings)
    sound = Finding("sampler", "ok", "The sampler can be trusted for every variant in the combination.")
    return [sound, *(each for each in findings if each.topic != "sampler")]
