"""Name the rungs and checkpoints that a fit left out, and set each rung against the others."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bayes_forecast.checks.refits import Refit
from bayes_forecast.inference.laplace import Laplace, linearised_precision
from bayes_forecast.inference.outliers import FEW_RUNGS, OTHER_SCALE
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.notes import Finding
from bayes_forecast.runs.copies import copies_in
from bayes_forecast.runs.runset import Ladder
from bayes_forecast.runs.sizing import size_and_length, sizing_of
from bayes_forecast.sentences import checks as say

FEWEST_RUNGS = 3  # derived: two rungs have no trend for either to be off
LARGE_SHARE = 1 / 3  # judgement: of the largest rung's compute, from which a forecast leans on it
SAME_RATIO = 1.3  # judgement: rungs within this factor have the same tokens per parameter
ODD_RATIO = 1.65  # judgement: one that is this far from them has other counts
BITS_PER_NAT = 1 / np.log(2)


def contradicted(ladder: Ladder, posterior: Posterior) -> pd.DataFrame:
    """By run that was left out as wrong: its last `loss`, the `median` forecast of it, `sigmas`."""
    left_out = posterior.model.data.runs_left_out(ladder)
    copies = copies_in(ladder, left_out) if left_out else {}
    wrong = [run for run in left_out if run not in copies]
    if not wrong:
        return pd.DataFrame(columns=["loss", "median", "sigmas"], dtype=float)
    is_last = np.append(np.diff(ladder.run_index) != 0, True)
    rows = np.flatnonzero(is_last & ladder.checkpoints["run"].isin(wrong))
    return Refit(posterior.model).measured(ladder, rows).set_index("run")


def rung_finding(ladder: Ladder, posterior: Posterior) -> Finding:
    """Which rungs the others contradict. That is a problem if a forecast would lean on one."""
    wrong = contradicted(ladder, posterior)
    if wrong.empty:
        fitted = len(set(posterior.model.data.points.run))
        return say.on_trend() if fitted >= FEWEST_RUNGS else say.too_few_rungs()
    factors = (wrong["loss"] / wrong["median"]).sort_values(
        key=lambda factor: np.log(factor).abs(), ascending=False
    )
    worst = factors.index[0]
    cause, hint = _cause(ladder, worst, wrong.at[worst, "loss"], wrong.at[worst, "median"])
    return say.off_trend(factors.to_dict(), cause, hint, _leans_on(ladder, list(factors.index)))


def _leans_on(ladder: Ladder, runs: list[str]) -> bool:
    flops = ladder.flops
    return len(flops) <= FEW_RUNGS or flops[runs].max() >= LARGE_SHARE * flops.max()


def _cause(ladder: Ladder, run: str, loss: float, expected: float) -> tuple[str, str]:
    """A likely cause of a wrong rung, and a key of `HINTS` that says more."""
    doublings = abs(np.log2(loss / expected))
    if doublings > np.log2(OTHER_SCALE):
        if np.isclose(np.log(loss), expected, rtol=0.05):
            return "other_scale", "perplexity"
        if np.isclose(doublings, np.log2(BITS_PER_NAT), atol=0.05):
            return "other_scale", "bits"
        if doublings > 0.5 and np.isclose(doublings, round(doublings), atol=0.1):
            return "other_scale", "devices"
        return "other_scale", "other_scale"

    ratios = (ladder.plans["total_tokens"] / ladder.plans["params"]).dropna()
    others = ratios.drop(run, errors="ignore")
    others_agree = others.max() < SAME_RATIO * others.min()
    odd_ratio = abs(np.log(ratios.get(run, np.nan) / others.median())) > np.log(ODD_RATIO)
    if others_agree and odd_ratio:
        return "counts", "ratio"
    if loss < expected:
        return "counts", "counts"
    sizes, _ = size_and_length(ladder, sizing_of(ladder))
    if np.isclose(sizes[ladder.plans.index.get_loc(run)], sizes.min(), rtol=0.01):
        return "too_small", "too_small"
    return "training", "training"


def spike_findings(ladder: Ladder, posteriors: list[Posterior]) -> Iterator[Finding]:
    """Of the checkpoints that were left out of runs that count, the highest rises first."""
    owner = np.append(ladder.run_index, -1)
    loss = ladder.checkpoints["loss"].to_numpy()
    spikes = [each.model.data.spikes_within_runs(ladder) for each in posteriors]
    rows = np.unique(np.concatenate(spikes))
    if not len(rows):
        return
    stretches = np.split(
        rows, np.flatnonzero((np.diff(rows) > 1) | (np.diff(owner[rows]) != 0)) + 1
    )
    stretches.sort(key=lambda stretch: -loss[stretch].max() / loss[stretch[0] - 1])

    diverged: list[say.Place] = []
    at_end: list[say.Place] = []
    passed: list[say.Place] = []
    for stretch in stretches:
        place = say.Place(ladder.plans.index[owner[stretch[0]]], ladder.progress[stretch[0]])
        if owner[stretch[-1] + 1] == owner[stretch[0]]:
            passed.append(place)
        elif len(stretch) > 1:
            diverged.append(place)
        else:
            at_end.append(place)
    if diverged:
        yield say.diverged(diverged, _leans_on(ladder, [place.run for place in diverged]))
    if at_end:
        yield say.spike_at_end(at_end, _leans_on(ladder, [place.run for place in at_end]))
    if passed:
        yield say.spike_passed(passed)


def rung_table(ladder: Ladder, posterior: Posterior) -> pd.DataFrame:
    """Where each rung ends against what the others predict: `residual` in percent, and `sigmas`.

    With P the rows' precision and r their residuals, the rows I of one run miss their prediction
    from all other runs by (P_II)⁻¹ (P r)_I, whose covariance is (P_II)⁻¹.
    """
    model = posterior.model
    centre = model.prior.standardised(posterior.draws()).mean(axis=0)
    residuals, precision = linearised_precision(model, Laplace(centre, np.eye(len(centre))))
    pull = precision @ residuals
    rows = {}
    for run in dict.fromkeys(model.data.points.run):
        own = np.flatnonzero(model.data.points.run == run)
        last = np.linalg.inv(precision[np.ix_(own, own)])[-1]
        miss = last @ pull[own]
        rows[run] = (100 * np.expm1(miss), miss / np.sqrt(last[-1]), False)
    for run, end in contradicted(ladder, posterior).iterrows():
        rows[run] = (100 * (end["loss"] / end["median"] - 1), end["sigmas"], True)
    in_order = [(run, *rows[run]) for run in ladder.plans.index if run in rows]
    return pd.DataFrame(in_order, columns=["run", "residual", "sigmas", "off_trend"])
