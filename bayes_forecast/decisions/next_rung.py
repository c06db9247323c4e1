"""Which run to add to a ladder: the one-run case of `design`, with every candidate ranked."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd

from bayes_forecast.decisions.candidates import (
    budget_in_flops,
    grid_of_runs,
    over_budget,
    planned_like,
    read_candidates,
)
from bayes_forecast.decisions.decision import Decision, caveats, one_hero
from bayes_forecast.decisions.expected_width import DRAWS, ExpectedLadder
from bayes_forecast.decisions.ladder_search import WORTHWHILE
from bayes_forecast.decisions.scaled_run import ScaledRun
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, require_fit
from bayes_forecast.forecasting import forecast
from bayes_forecast.intervals import interval_levels, records
from bayes_forecast.notes import Note, counted
from bayes_forecast.planning import HeroSource
from bayes_forecast.progress import progress
from bayes_forecast.results import warns
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.sentences import design as say
from bayes_forecast.threads import single_threaded

MOST_CANDIDATES = 100  # each takes five Laplace fits
BUDGET_SHARES = np.array([1, 1 / 3, 1 / 10, 1 / 30])
OTHER_RATIO = 4.0  # times fewer and more tokens per parameter than the ladder: twice, half the size
LEVELS = dict(sorted(interval_levels().items(), key=lambda item: item[1]))


@dataclass(frozen=True, eq=False, repr=False)
class NextRung(Decision):
    """Candidate runs, the best for their compute first.

    Attributes
    ----------
    table : pandas.DataFrame
        `narrowing` is the share by which a run should narrow the 90% interval of the hero's final
        loss. The usual interval columns are over how high or low that run may end.
    final : pandas.DataFrame
        Today's forecast.
    budget : float or None

    Examples
    --------
    >>> advice = bf.next_rung(bf.load("hero/fit.nc"), budget=3e18)
    >>> bool(advice.table["narrowing"].max() < 0.1)
    True
    """

    _presenter = "next_rung"
    budget: float | None
    candidates: RunSet
    final: pd.DataFrame
    table: pd.DataFrame

    def _headline(self) -> list[str]:
        worthwhile = records(self.table[self.table["narrowing"] >= WORTHWHILE])
        if not worthwhile:
            return [say.no_worthwhile_run(self._who(), WORTHWHILE)]
        said = [say.best_per_flop(worthwhile[0], self._who())]
        strongest = max(worthwhile, key=lambda row: row["narrowing"])
        if strongest is not worthwhile[0]:
            said.append(say.most_narrowing(strongest))
        return said

    def _answer(self) -> dict[str, object]:
        return super()._answer() | {
            "budget": self.budget,
            "final": records(self.final),
            "candidates": records(self.table),
        }


@warns
def next_rung(
    fit: Fit,
    hero: HeroSource | None = None,
    *,
    budget: float | str | None = None,
    candidates: HeroSource | None = None,
    **plan: float | str | None,
) -> NextRung:
    """Rank runs by how much each would narrow the hero's interval, per FLOP.

    Parameters
    ----------
    fit : Fit
    hero : path or pandas.DataFrame, optional
        As for `forecast`.
    budget : float or str, optional
        The most that the next run may cost: FLOPs, or a share of the hero's such as "1%".
    candidates : path or pandas.DataFrame, optional
        A plan of the runs to rank; by default, a spread of runs within the budget.
    **plan
        As for `forecast`.

    Returns
    -------
    NextRung

    Examples
    --------
    >>> import pandas as pd
    >>> runs = pd.DataFrame({"run": ["small", "large"], "params": [3e8, 4e9]})
    >>> table = bf.next_rung(bf.load("hero/fit.nc"), candidates=runs).table
    >>> table.sort_values("narrowing")["run"].tolist()
    ['small', 'large']
    """
    fit = require_fit(fit, "next_rung")
    run, assumed = one_hero(fit.ladder, fit.issued, hero, plan)
    flops = None if budget is None else budget_in_flops(budget, run.flops.item())
    runs, left_out = _candidates(fit.ladder, run, candidates, flops)
    final = forecast(fit, run).final
    with single_threaded():
        by_outcome = _narrowings(fit, runs, run)
        learnt, warnings = caveats(fit, run)
    if runs.flops.max() >= run.flops.item():
        warnings.append(say.candidate_too_large())

    narrowing = by_outcome[:, list(LEVELS).index("median")]
    intervals = dict(zip(LEVELS, np.sort(by_outcome, axis=1).T, strict=True))
    table = runs.plans[["params", "total_tokens"]].assign(
        total_flops=runs.flops,
        narrowing=narrowing,
        **{name: intervals[name] for name in interval_levels()},
        narrowing_per_flop=narrowing / runs.flops,
        width_90=(1 - narrowing) * (final["upper_90"] - final["lower_90"]).item(),
    )
    return NextRung(
        fit,
        assumptions=(*assumed, *left_out, say.like_the_ladder(), *learnt),
        warnings=tuple(warnings),
        hero=run,
        budget=flops,
        candidates=runs,
        final=final,
        table=table.sort_values("narrowing_per_flop", ascending=False, kind="stable").reset_index(),
    )


def _narrowings(fit: Fit, candidates: RunSet, hero: RunSet) -> np.ndarray:
    """The narrowing if a run ends at each of `LEVELS` of its forecast: `(candidates, levels)`."""
    expected = ExpectedLadder.from_fit(fit, candidates, hero)
    spreads = np.concatenate([each.spread for each in fit.predict(candidates, DRAWS)])
    scores = [NormalDist().inv_cdf(level) for level in LEVELS.values()]
    misses = np.outer(np.median(spreads, axis=0), scores)
    widths = np.empty(misses.shape)
    with progress(f"Trying {counted(len(misses), 'candidate')}", len(misses)) as advance:
        for candidate, own_misses in enumerate(misses):
            models = expected.models([candidate])
            for level, miss in enumerate(own_misses):
                log_loss = models[0].data.log_loss.copy()
                log_loss[-1] += miss
                refits = [model.with_losses(log_loss) for model in models]
                widths[candidate, level] = expected.width_under(refits)
            advance(1)
    # Any new row shifts the others' weights a little. A run can be left out, so it does no harm.
    return np.maximum(1 - widths / expected.width([]), 0)


def _candidates(
    ladder: Ladder, hero: RunSet, given: HeroSource | None, budget: float | None
) -> tuple[RunSet, list[Note]]:
    """Fully planned runs that the budget pays for, and a note that names any others."""
    if given is None:
        if budget is None:
            raise InputError(
                f"Say what can be trained: give {option('budget')}, {option('candidates')}, or "
                "both.",
                "no_candidates",
            )
        return planned_like(ladder, _spread(ladder, hero, budget)), []
    runs = planned_like(ladder, read_candidates(given, MOST_CANDIDATES))
    too_dear = over_budget(runs, budget or np.inf)
    if len(too_dear):
        return runs.without(too_dear), [say.over_budget(too_dear)]
    return runs, []


def _spread(ladder: Ladder, hero: RunSet, budget: float) -> RunSet:
    """A few shares of the budget, at the ladder's tokens per parameter, others, and the hero's."""
    like_rungs, _ = plan_hero(ladder, None, {"total_flops": budget})
    usual = ScaledRun(ladder, like_rungs, sizing_of(ladder))
    planned = ScaledRun(ladder, hero, usual.sizing)
    ratios = usual.length / usual.size * np.array([1, 1 / OTHER_RATIO, OTHER_RATIO])
    own = planned.length / planned.size
    if np.abs(np.log(own / ratios)).min() > np.log(OTHER_RATIO) / 2:
        ratios = np.append(ratios, own)
    costs = budget * BUDGET_SHARES
    # Below the smallest rung, nothing shows that the law holds.
    return grid_of_runs(usual, costs[costs >= min(budget, ladder.flops.min())], ratios)
