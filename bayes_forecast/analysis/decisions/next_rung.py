"""Which run to add to a ladder: rank candidates by how much a refit with them would narrow the hero's interval."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.analysis.caveats import ladder_assumptions
from bayes_forecast.analysis.decisions.candidates import plan_candidates
from bayes_forecast.analysis.decisions.decision import (
    Decision,
    end_warnings,
    one_hero,
    positive,
    require_fit,
    run_text,
)
from bayes_forecast.analysis.decisions.family import Family
from bayes_forecast.analysis.forecast import HeroSource, forecast
from bayes_forecast.analysis.intervals import records, summarise
from bayes_forecast.model.evidence import Evidence, gather_evidence
from bayes_forecast.posterior.fit import Fit
from bayes_forecast.posterior.problem import Problem
from bayes_forecast.posterior.refit import OtherOutcome, approximate_forecast, mixture_width, rung_outcomes
from bayes_forecast.runs.runset import RunSet, complete_columns
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.threads import single_threaded

log = logging.getLogger(__name__)
OUTCOMES = 40  # simulated for each candidate: the fewest that leave two beyond each end of a 90% interval
DRAWS_AN_OUTCOME = 10
WORTHWHILE = 0.01  # a smaller narrowing is lost in the rounding of the interval itself


@dataclass(frozen=True, eq=False, repr=False)
class NextRung(Decision):
    """Candidate runs, the best for their compute first.

    In `table`, `narrowing` is the share by which the run is expected to narrow the 90% interval of the hero's
    final loss, and the usual interval columns are over how the run may turn out. `final` is today's forecast.
    """

    hero: RunSet
    budget: float | None
    candidates: RunSet
    final: pd.DataFrame
    table: pd.DataFrame

    def __repr__(self) -> str:
        return self._with_doubts(*advice(self))

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self._as_dict(
            hero=records(self.hero.plans.reset_index()),
            budget=self.budget,
            final=records(self.final),
            candidates=records(self.table),
        )


def next_rung(
    fit: Fit,
    hero: HeroSource | None = None,
    *,
    budget: float | str | None = None,
    candidates: HeroSource | None = None,
    **plan: float | str | None,
) -> NextRung:
    """Rank runs by how much each would narrow the interval of the hero, given as for `forecast`, per FLOP.

    `candidates` is a plan file or DataFrame; without it, a spread of runs that cost up to `budget` FLOPs is tried.
    """
    require_fit(fit, "next_rung")
    budget = None if budget is None else positive(budget, "--budget")
    run, assumed = one_hero(fit.ladder, fit.issued, hero, plan)
    runs, about_candidates = plan_candidates(fit.ladder, run, candidates, budget)
    final = forecast(fit, run).final
    family = Family(fit.ladder, run, sizing_of(fit.ladder))
    log.info("Trying %d outcomes of each of %d candidates", OUTCOMES, len(runs.plans))
    with single_threaded():
        today = _width(fit, [member.problem for member in fit.members], family)
        widths = [_widths_after(fit, runs.select([name]), family) for name in runs.plans.index]
    narrowing = 1 - np.transpose(widths) / today
    expected = narrowing.mean(axis=0)
    table = runs.plans[["params", "total_tokens"]].assign(
        total_flops=runs.flops,
        narrowing=expected,
        **summarise(narrowing),
        narrowing_per_flop=expected / runs.flops,
        width_90=(1 - expected) * (final["upper_90"] - final["lower_90"]).item(),
    )
    notes = [*assumed, *about_candidates, "Each candidate is judged as the only run that is added."]
    notes += ["The weights of the combination are taken to stay as they are."] if len(fit.members) > 1 else []
    warnings = end_warnings(fit.ladder, run)
    if runs.flops.max() >= run.flops.item():
        warnings.append("A candidate costs as much as the hero. Is the budget meant for one more small run?")
    return NextRung(
        fit,
        assumptions=(*notes, *ladder_assumptions(fit)),
        warnings=tuple(warnings),
        hero=run,
        budget=budget,
        candidates=runs,
        final=final,
        table=table.sort_values("narrowing_per_flop", ascending=False, kind="stable").reset_index(),
    )


def advice(result: NextRung) -> list[str]:
    rows = [row for row in records(result.table) if row["narrowing"] >= WORTHWHILE]
    if not rows:
        return [f"No candidate is expected to narrow the hero's 90% interval by even {WORTHWHILE:.0%}."]
    thrifty, strongest = rows[0], max(rows, key=lambda row: row["narrowing"])
    gain = f"it should narrow the hero's 90% interval by {thrifty['narrowing']:.0%}"
    said = [f"The best per FLOP is {run_text(thrifty)}: {gain}."]
    if strongest is not thrifty:
        said.append(f"The most narrowing, {strongest['narrowing']:.0%}, comes from {run_text(strongest)}.")
    if thrifty["run"] != result.table["run"].iloc[0]:
        said.append(f"Candidates that narrow it by under {WORTHWHILE:.0%} are passed over.")
    return said


def _widths_after(fit: Fit, candidate: RunSet, hero: Family) -> np.ndarray:
    """The hero's width after each of the candidate's likely outcomes.

    A rung also moves what is scaled to the ladder, such as the floor's prior and the distance to the nearest
    rung. Reweighting the present draws would miss that, so the larger ladder is set up as a refit would do it.
    """
    name = max(fit.ladder.plans.index, key=len) + "+"  # which no rung can have
    rate = candidate.rate(candidate.plans.index[0])
    rows = candidate.checkpoints.iloc[np.argsort(candidate.progress, kind="stable")].assign(run=name)
    run = RunSet(*complete_columns(candidate.plans.set_axis([name]), rows), given_rates={name: rate})
    parts, rng = list(fit.predict(run, OUTCOMES * DRAWS_AN_OUTCOME)), np.random.default_rng(fit.seed)
    evidence = _evidence_with(fit, run, np.exp(np.median(np.concatenate([part.mean for part in parts]), axis=0)))
    old, new = np.split(evidence.rows, [np.searchsorted(evidence.rows, len(fit.ladder.checkpoints))])
    used = new - len(fit.ladder.checkpoints)
    drawn = np.concatenate([rung_outcomes(replace(part, points=part.points[used]), rng) for part in parts])
    # Evenly spaced in the final loss, so that a few outcomes stand for all of them.
    outcomes = drawn[np.argsort(drawn[:, -1])[DRAWS_AN_OUTCOME // 2 :: DRAWS_AN_OUTCOME]]
    designs = [Problem(member.problem.variant, evidence) for member in fit.members]
    ladders = (np.r_[evidence.log_loss[: len(old)], outcome] for outcome in outcomes)
    return np.array([_width(fit, [OtherOutcome.of(design, rows) for design in designs], hero) for rows in ladders])


def _evidence_with(fit: Fit, run: RunSet, loss: np.ndarray) -> Evidence:
    ladder, before = fit.ladder, fit.members[0].problem.evidence
    rows = pd.concat([ladder.checkpoints.astype({"run": str}), run.checkpoints.astype({"run": str}).assign(loss=loss)])
    larger = RunSet(*complete_columns(pd.concat([ladder.plans, run.plans]), rows), given_rates=run.given_rates)
    after = gather_evidence(larger, list(before.spikes))
    return replace(after, frame=replace(after.frame, noise=before.frame.noise))  # a median curve has no noise


def _width(fit: Fit, problems: list[Problem], hero: Family) -> float:
    point = hero.ends(problems[0].evidence.frame, *hero.scaled(np.ones(1)))
    return mixture_width([approximate_forecast(problem, point) for problem in problems], fit.weights)
