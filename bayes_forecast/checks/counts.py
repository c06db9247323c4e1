"""A ladder's counts against each other and against the hero's: FLOPs, parameters, tokens, steps and batch."""

import numpy as np
import pandas as pd

from bayes_forecast.checks.caveats import FARTHEST_TESTED, reach
from bayes_forecast.errors import option
from bayes_forecast.notes import Finding, listed
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.sizing import flops_ratio, sizing_of

POSSIBLE_FLOPS = (
    0.1,
    30.0,
)  # times 6ND: from a forward pass of a model that is mostly embedding, to long context
JUMP = 1.8  # attention and embeddings move the ratio to 6ND smoothly with size; another convention makes it jump
POSSIBLE_TOKENS = (0.5, 1e6)  # a parameter, for the typical rung
OTHER_BATCH = 1.5
OTHER_UNIT = 300.0  # times the ladder's tokens a parameter, beyond its range
OUT_OF_REACH = 100 * FARTHEST_TESTED


def count_findings(ladder: RunSet) -> list[Finding]:
    return [
        *_flops_findings(ladder.plans),
        *_token_findings(ladder.plans),
        *_batch_findings(ladder, ""),
    ]


def hero_count_findings(ladder: RunSet, hero: RunSet) -> list[Finding]:
    plans, found = hero.plans, _batch_findings(hero, "the plan of ")
    if sizing_of(ladder) == "flops" and _over_6nd(ladder.plans).notna().any():
        own = _over_6nd(plans).dropna()
        theirs = pd.Series(
            [flops_ratio(ladder, plans.at[run, "params"]) for run in own.index], own.index, float
        )
        if len(odd := _worst_first(own / theirs, JUMP)):
            text = f"The total_flops of {listed(odd.index)} are {own[odd.index[0]]:.2g} times 6ND, where the ladder's "
            text += f"way of counting gives {theirs[odd.index[0]]:.2g}. The forecast goes by FLOPs."
            remedy = f"Count them as the ladder does, or leave out {option('total_flops')}; params are the active ones."
            found.append(_problem(text, remedy, "hero_flops_mismatch", odd))
    ratios, own = (each["total_tokens"] / each["params"] for each in (ladder.plans, plans))
    if len(odd := _worst_first(own / own.clip(ratios.min(), ratios.max()), OTHER_UNIT)):
        text = f"{odd.index[0]} has {format_count(own[odd.index[0]])} tokens a parameter and the typical rung "
        text += (
            f"{format_count(ratios.median())}, so one of them is probably counted in another unit."
        )
        remedy = "Give tokens, not steps or sequences, and look for a missing M, B or T."
        found.append(_problem(text, remedy, "hero_units_mismatch", odd))
    if not found and len(
        odd := _worst_first(pd.Series(reach(ladder, hero), plans.index).clip(1), OUT_OF_REACH)
    ):
        text = f"{odd.index[0]} has {format_count(odd.iloc[0])} times the largest rung's compute, a hundred times "
        text += "farther than any backtest reaches."
        found.append(
            _problem(
                text,
                "Check that both are counted in one unit, or add larger rungs.",
                "out_of_reach",
                odd,
            )
        )
    return found


def _flops_findings(plans: pd.DataFrame) -> list[Finding]:
    ratios = _over_6nd(plans).dropna()
    if ratios.empty:
        return []
    if not ratios.between(*POSSIBLE_FLOPS).any():
        text = f"The ladder's FLOPs are about {ratios.median():.2g} times 6ND, so that column cannot be each run's "
        text += "total compute. It may be per token, sequence or step, or in another unit; or the tokens may be."
        remedy = "Correct the column or remove it; without it, compute is 6 x params x tokens."
        return [Finding("counts", "problem", text, remedy, code="flops_not_total")]
    # Conventions part where the sorted ratios jump. The one nearest to 6ND is taken as right.
    logs = np.log(ratios).sort_values()
    convention = (logs.diff() > np.log(JUMP)).cumsum()
    usual = convention == logs.abs().groupby(convention).median().idxmin()
    if usual.all():
        return []
    odd = _worst_first(ratios[usual.index[~usual]], 1.0)
    text = f"The FLOPs of {listed(f'{run} ({ratio:.2g})' for run, ratio in odd.items())}, in multiples of 6ND, are "
    text += f"unlike the other rungs' {ratios[usual.index[usual]].median():.2g}. Their FLOPs, params or tokens are "
    text += "counted in another way."
    return [
        _problem(
            text, "Count every rung alike, or remove the column of FLOPs.", "flops_mismatch", odd
        )
    ]


def _token_findings(plans: pd.DataFrame) -> list[Finding]:
    ratios = (plans["total_tokens"] / plans["params"]).dropna()
    if ratios.empty:
        return []
    if POSSIBLE_TOKENS[0] < ratios.median() < POSSIBLE_TOKENS[1]:
        odd = _worst_first(ratios[~ratios.between(*POSSIBLE_TOKENS)] / ratios.median(), OTHER_UNIT)
        if odd.empty:
            return []
        text = f"{odd.index[0]} has {format_count(ratios[odd.index[0]])} tokens a parameter, and the typical rung "
        text += f"{format_count(ratios.median())}." + (
            f" So too {listed(odd.index[1:])}." if len(odd) > 1 else ""
        )
        return [
            _problem(
                text,
                "Look for a missing M, B or T in its params or tokens.",
                "tokens_implausible",
                odd,
            )
        ]
    text = f"The rungs have about {format_count(ratios.median())} tokens a parameter, unlike any pretraining run. "
    text += (
        "Their tokens may be steps or sequences."
        if ratios.median() < 1
        else "Their params may be in millions."
    )
    return [
        Finding(
            "counts",
            "problem",
            text,
            "Give params and tokens as plain counts.",
            code="tokens_implausible",
        )
    ]


def _batch_findings(runs: RunSet, whose: str) -> list[Finding]:
    """A batch may ramp up or grow, so it is enough that some stretch of the run agrees with the plan's."""
    if runs.plans["batch_tokens"].isna().all() or runs.checkpoints["step"].isna().all():
        return []
    rows = runs.checkpoints.assign(owner=runs.run_index).dropna(subset=["step", "tokens"])
    rows = rows.sort_values(["owner", "step"])
    owner, step, tokens = (rows[name].to_numpy() for name in ("owner", "step", "tokens"))
    same = np.r_[False, np.diff(owner) == 0][: len(owner)]
    steps, seen = (each - np.where(same, np.roll(each, 1), 0) for each in (step, tokens))
    told = steps >= np.where(same, 1, 10)  # a log may count its steps from 0
    per_step = pd.Series(seen[told] / steps[told]).groupby(runs.plans.index[owner[told]])
    batch, low, high = runs.plans["batch_tokens"], per_step.min(), per_step.max()
    logged = batch.reindex(low.index).clip(low, high)
    if not len(odd := _worst_first(logged / batch, OTHER_BATCH)):
        return []
    run = odd.index[0]
    text = f"In {whose}{run}, steps and tokens give {format_count(logged[run])} tokens a step, but batch_tokens is "
    text += f"{format_count(batch[run])}." + (
        f" So too in {listed(odd.index[1:])}." if len(odd) > 1 else ""
    )
    remedy = "Correct one of them. Steps are optimizer steps, and a batch counts all devices and accumulation."
    return [_problem(text, remedy, "batch_mismatch", odd)]


def _over_6nd(plans: pd.DataFrame) -> pd.Series:
    return plans["total_flops"] / (6 * plans["params"] * plans["total_tokens"])


def _worst_first(ratios: pd.Series, beyond: float) -> pd.Series:
    """Those that are off by this factor or more, either way."""
    size = np.abs(np.log(ratios[ratios > 0])).sort_values(ascending=False, kind="stable")
    return ratios[size.index[size >= np.log(beyond)]]


def _problem(text: str, remedy: str, code: str, factors: pd.Series) -> Finding:
    return Finding("counts", "problem", text, remedy, code=code, values=factors.to_dict())
