"""Which run to add to a ladder: rank candidates by how much a refit with them would narrow the hero's interval."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.analysis.caveats import ladder_assumptions
from bayes_forecast.analysis.decisions.candidates import plan_candidates
from bayes_forecast.analysis.decisions.decision import (
    DRAWS,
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
from bayes_forecast.posterior.refit import OtherOutcome, approximate_forecast, mixture_width
from bayes_forecast.runs.runset import Ladder, RunSet, complete_columns
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.threads import single_threaded

log = logging.getLogger(__name__)
OUTCOMES = 40  # simulated for each candidate: the fewest that leave two beyond each end of a 90% interval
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
    said = [
        f"Per FLOP, train {run_text(thrifty)}: it should narrow the hero's 90% interval by {thrifty['narrowing']:.0%}."
    ]
    if strongest is not thrifty:
        said.append(f"The most narrowing, {strongest['narrowing']:.0%}, comes from {run_text(strongest)}.")
    return said


def with_rung(ladder: Ladder, run: RunSet, loss: np.ndarray) -> Ladder:
    """The ladder with this run, and these losses at its checkpoints, as its last."""
    name = max(ladder.plans.index, key=len) + "+"
    rows = run.checkpoints.assign(run=name, loss=loss).sort_values("tokens", kind="stable")
    plans = pd.concat([ladder.plans, run.plans.set_axis([name])])
    plans, rows = complete_columns(plans, pd.concat([ladder.checkpoints.astype({"run": str}), rows]))
    return replace(ladder, plans=plans, checkpoints=rows)


def _widths_after(fit: Fit, run: RunSet, hero: Family) -> np.ndarray:
    """The hero's width after each of the run's likely outcomes.

    A rung also moves what is scaled to the ladder, such as the floor's prior and the distance to the nearest
    rung. Reweighting the present draws would miss that, so the larger ladder is set up as a refit would do it.
    """
    run = replace(run, checkpoints=run.checkpoints.iloc[np.argsort(run.progress, kind="stable")])
    log_loss = np.log(fit.sample(run, DRAWS)[1])
    evidence = _evidence_with(fit, run, np.exp(np.median(log_loss, axis=0)))
    designs = [Problem(member.problem.variant, evidence) for member in fit.members]
    position = evidence.rows - len(fit.ladder.checkpoints)
    # Evenly spaced in the final loss, so that a few outcomes stand for all of them.
    outcomes = log_loss[np.argsort(log_loss[:, -1])[DRAWS // OUTCOMES // 2 :: DRAWS // OUTCOMES]]
    ladders = np.where(position >= 0, outcomes[:, np.maximum(position, 0)], evidence.log_loss)
    return np.array([_width(fit, [OtherOutcome.of(design, rows) for design in designs], hero) for rows in ladders])


def _evidence_with(fit: Fit, run: RunSet, loss: np.ndarray) -> Evidence:
    before = fit.members[0].problem.evidence
    after = gather_evidence(with_rung(fit.ladder, run, loss), list(before.spikes))
    return replace(after, frame=replace(after.frame, noise=before.frame.noise))  # a median curve has no noise


def _width(fit: Fit, problems: list[Problem], hero: Family) -> float:
    point = hero.ends(problems[0].evidence.frame, *hero.scaled(np.ones(1)))
    return mixture_width([approximate_forecast(problem, point) for problem in problems], fit.weights)
