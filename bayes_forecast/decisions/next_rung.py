"""Which run to add to a ladder: rank candidates by how much a refit with them would narrow the hero's interval."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.checks.caveats import ladder_assumptions
from bayes_forecast.decisions.decision import Decision, end_warnings, one_hero, positive, require_fit, run_text
from bayes_forecast.decisions.refit import approximate_forecast, mixture_width, rung_outcomes
from bayes_forecast.decisions.scaled_run import ScaledRun
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit
from bayes_forecast.forecasting import HeroSource, forecast
from bayes_forecast.intervals import records, summarise
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.training_data import TrainingData, select_training_data
from bayes_forecast.notes import listed
from bayes_forecast.readers import read_plan
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import Ladder, RunSet, complete_columns
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.threads import single_threaded

log = logging.getLogger(__name__)
OUTCOMES = 40  # simulated for each candidate: the fewest that leave two beyond each end of a 90% interval
DRAWS_AN_OUTCOME = 10
WORTHWHILE = 0.01  # a smaller narrowing is lost in the rounding of the interval itself
BUDGET_SHARES = (1, 1 / 3, 1 / 10, 1 / 30)
OTHER_RATIO = 4.0  # times fewer and more tokens a parameter than the ladder's: half and twice the size
MOST_CANDIDATES = 100


@dataclass(frozen=True, eq=False, repr=False)
class NextRung(Decision):
    """Candidate runs, the best for their compute first.

    In `table`, `narrowing` is the share by which the run is expected to narrow the 90% interval of the hero's
    final loss, and the usual interval columns are over how the run may turn out. `final` is today's forecast.
    """

    _presenter = "next_rung"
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
    family = ScaledRun(fit.ladder, run, sizing_of(fit.ladder))
    log.info("Trying %d outcomes of each of %d candidates", OUTCOMES, len(runs.plans))
    with single_threaded():
        today = _width(fit, [member.model for member in fit.members], family)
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


def _widths_after(fit: Fit, candidate: RunSet, hero: ScaledRun) -> np.ndarray:
    """The hero's width after each of the candidate's likely outcomes.

    A rung also moves what is scaled to the ladder, such as the floor's prior and the distance to the nearest
    rung. Reweighting the present draws would miss that, so the larger ladder is set up as a refit would do it.
    """
    name = max(fit.ladder.plans.index, key=len) + "+"  # which no rung can have
    rate = candidate.rate(candidate.plans.index[0])
    rows = candidate.checkpoints.iloc[np.argsort(candidate.progress, kind="stable")].assign(run=name)
    run = RunSet(*complete_columns(candidate.plans.set_axis([name]), rows), given_rates={name: rate})
    parts, rng = list(fit.predict(run, OUTCOMES * DRAWS_AN_OUTCOME)), np.random.default_rng(fit.seed)
    data = _evidence_with(fit, run, np.exp(np.median(np.concatenate([part.mean for part in parts]), axis=0)))
    old, new = np.split(data.rows, [np.searchsorted(data.rows, len(fit.ladder.checkpoints))])
    used = new - len(fit.ladder.checkpoints)
    drawn = np.concatenate([rung_outcomes(replace(part, points=part.points[used]), rng) for part in parts])
    # Evenly spaced in the final loss, so that a few outcomes stand for all of them.
    outcomes = drawn[np.argsort(drawn[:, -1])[DRAWS_AN_OUTCOME // 2 :: DRAWS_AN_OUTCOME]]
    designs = [LadderModel(member.model.variant, data) for member in fit.members]
    ladders = (np.r_[data.log_loss[: len(old)], outcome] for outcome in outcomes)
    return np.array([_width(fit, [design.with_losses(rows) for design in designs], hero) for rows in ladders])


def _evidence_with(fit: Fit, run: RunSet, loss: np.ndarray) -> TrainingData:
    ladder, before = fit.ladder, fit.members[0].model.data
    rows = pd.concat([ladder.checkpoints.astype({"run": str}), run.checkpoints.astype({"run": str}).assign(loss=loss)])
    larger = RunSet(*complete_columns(pd.concat([ladder.plans, run.plans]), rows), given_rates=run.given_rates)
    after = select_training_data(larger, list(before.spikes))
    return replace(after, scaling=replace(after.scaling, noise=before.scaling.noise))  # a median curve has no noise


def _width(fit: Fit, problems: list[LadderModel], hero: ScaledRun) -> float:
    point = hero.ends(problems[0].data.scaling, *hero.scaled(np.ones(1)))
    return mixture_width([approximate_forecast(model, point) for model in problems], fit.weights)


def plan_candidates(
    ladder: Ladder, hero: RunSet, given: HeroSource | None, budget: float | None
) -> tuple[RunSet, list[str]]:
    """Fully planned runs that the budget pays for, logged as the ladder is, and what was assumed."""
    if given is None and budget is None:
        raise InputError("Say what can be trained: give --budget FLOPS, --candidates PLAN, or both.")
    if given is None:
        assert budget is not None
        runs, _ = plan_hero(ladder, _spread(ladder, hero, budget), {})
        return runs, ["The candidates follow the largest rung's schedule and warm-up."]
    base = given if isinstance(given, RunSet) else read_plan(given)
    if len(base.plans) > MOST_CANDIDATES:
        raise InputError(f"There are {len(base.plans):,} candidates. Give at most {MOST_CANDIDATES}.")
    if ladder.has_curves and not base.has_curves:  # a lone row at the end is how a plan file names a run
        base = RunSet.from_table(base.plans.reset_index())
    runs, assumed = plan_hero(ladder, base, {})
    notes = [note.replace("he hero", "he candidate") for note in assumed]
    costs = runs.flops
    if budget is not None and len(dear := costs.index[costs > budget * (1 + 1e-9)]):
        if len(dear) == len(costs):
            raise InputError(
                f"The cheapest candidate costs {format_count(costs.min())} FLOPs, which is over the budget. Raise "
                "--budget, or leave out --candidates."
            )
        runs, notes = runs.without(dear), [f"Left out for costing more than the budget: {listed(list(dear))}.", *notes]
    return runs, notes


def _spread(ladder: Ladder, hero: RunSet, budget: float) -> RunSet:
    """A few shares of the budget, each at the ladder's tokens a parameter, fewer, more, and the hero's."""
    sizing = sizing_of(ladder)
    usual = ScaledRun(ladder, plan_hero(ladder, None, {"total_flops": budget})[0], sizing)
    planned = ScaledRun(ladder, hero, sizing)
    ratios = [1.0] if sizing == "compute" else [1.0, 1 / OTHER_RATIO, OTHER_RATIO]
    hero_ratio = planned.length / planned.size / (usual.length / usual.size)
    if np.abs(np.log(hero_ratio / np.array(ratios))).min() > np.log(OTHER_RATIO) / 2:
        ratios.append(hero_ratio)
    # Below the smallest rung nothing shows that the law holds.
    shares = [share for share in BUDGET_SHARES if share == 1 or share * budget >= ladder.flops.min()]
    sizes, lengths = usual.scaled(np.repeat(shares, len(ratios)))
    tilt = np.sqrt(np.tile(ratios, len(shares)))
    plans = usual.plans(sizes / tilt, lengths * tilt)
    if sizing == "compute":
        names = plans["total_flops"].map(format_count)
    else:
        names = plans["params"].map(format_count) + "-" + plans["total_tokens"].map(format_count)
    plans = plans.drop(columns="total_flops") if sizing == "params" else plans
    return RunSet(*complete_columns(plans.set_axis(names), pd.DataFrame({"run": names})))
