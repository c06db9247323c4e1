"""Search for the set of runs within a budget that leaves the hero's interval narrowest.

What a ladder can tell depends most on its largest rung. So a few large rungs are tried, each is
completed greedily under a linear model, and the expected width decides between those ladders.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_forecast.decisions.candidates import ROUNDING
from bayes_forecast.decisions.expected_width import ExpectedLadder
from bayes_forecast.runs.sizing import size_and_length, sizing_of

# Derived: a forecast tests itself by predicting its largest scale from two or more smaller ones.
FEWEST_SCALES = 3
SCALES_APART = 2.0  # a judgement: runs within this factor in compute are of one scale
MOST_RUNGS = 10  # a judgement: every run also has to be tuned and watched
# A judgement: rungs this far below the largest in compute are so far above its loss that the error
# model all but ignores them. Few backtested ladders span more.
WIDEST_SPAN = 1000.0
LEAST_GAIN = 0.01  # a judgement: a run must remove this share of the variance that runs can remove
WORTHWHILE = 0.01  # a judgement: a smaller narrowing is lost in the rounding of the interval


def count_scales(costs: Iterable[float]) -> int:
    """The most runs that can be picked with each `SCALES_APART` times the one before."""
    count = 0
    last = 0.0
    for cost in sorted(costs):
        if cost * ROUNDING >= SCALES_APART * last:
            count += 1
            last = cost
    return count


def cheapest_ladder(expected: ExpectedLadder, allowed: Iterable[int]) -> list[int] | None:
    """The cheapest candidates with which the ladder can test itself; None if none do that."""
    costs = list(expected.runs.flops[expected.trained])
    chosen = []
    for index in sorted(allowed, key=expected.costs.__getitem__):
        if count_scales(costs) < min(count_scales([*costs, expected.costs[index]]), FEWEST_SCALES):
            costs.append(expected.costs[index])
            chosen.append(index)
    return chosen if count_scales(costs) >= FEWEST_SCALES else None


def best_ladders(expected: ExpectedLadder, budgets: Sequence[float]) -> dict[float, list[int]]:
    """For each of these rising budgets that pays for a ladder, the candidates to train."""
    found: dict[float, list[int]] = {}
    best = None
    for budget in budgets:
        proposals = _Search(expected, budget).proposals()
        if best is not None:  # a larger budget need not be spent
            proposals.append(best)
        if proposals:
            best = _most_worthwhile(expected, proposals)
            found[budget] = best
    return found


def _most_worthwhile(expected: ExpectedLadder, proposals: list[list[int]]) -> list[int]:
    """The cheapest of the ladders that are about as good as the best."""
    narrowest = min(map(expected.width, proposals))
    good = [each for each in proposals if expected.width(each) <= (1 + WORTHWHILE) * narrowest]
    return min(good, key=lambda chosen: expected.costs[chosen].sum())


@dataclass(frozen=True, eq=False)
class _Search:
    """The search at one budget. Inside it, a run goes by its position among the `allowed`."""

    expected: ExpectedLadder
    budget: float

    def proposals(self) -> list[list[int]]:
        """Ladders within the budget that can test themselves, as positions of candidates."""
        every = np.flatnonzero(self.expected.costs <= self.budget * ROUNDING)
        cheapest = cheapest_ladder(self.expected, self.allowed)
        if cheapest is None or not self._is_affordable(cheapest):
            cheapest = cheapest_ladder(self.expected, every)
        if cheapest is None or not self._is_affordable(cheapest):
            return []
        if not len(self.allowed):
            return [cheapest]
        completed = [self._completed(start) for start in self._starts()]
        testable = [chosen for chosen in completed if self._scales(chosen) >= FEWEST_SCALES]
        return [cheapest, *(list(self.allowed[chosen]) for chosen in testable)]

    @cached_property
    def allowed(self) -> np.ndarray:
        costs = self.expected.costs
        is_affordable = costs <= self.budget * ROUNDING
        largest = costs[is_affordable].max(initial=0)
        return np.flatnonzero(is_affordable & (costs * WIDEST_SPAN >= largest))

    @cached_property
    def costs(self) -> np.ndarray:
        return self.expected.costs[self.allowed]

    @cached_property
    def covariance(self) -> np.ndarray:
        return self.expected.covariance(list(self.allowed))

    def _starts(self) -> list[list[int]]:
        """First rungs to try. The linear model undervalues being near the hero, and a wide span."""
        gains = _gains(self.covariance)
        within_half = np.where(self.costs <= self.budget / 2, gains, 0)
        tops = [gains.argmax(), within_half.argmax(), *np.argsort(self._distances())[:2]]
        starts = [[int(top)] for top in dict.fromkeys(tops)]
        smallest = int(self.costs.argmin())
        if not len(self.expected.trained):
            starts += [[top, smallest] for (top,) in starts if top != smallest]
        return [start for start in starts if self._is_affordable(self.allowed[start])]

    def _completed(self, start: list[int]) -> list[int]:
        """Add the run that gains most for its share of the compute and the rungs that are left."""
        chosen = list(start)
        covariance = self.covariance
        for run in chosen:
            covariance = _given(covariance, run)
        while len(chosen) < MOST_RUNGS:
            left = self.budget * ROUNDING - self.costs[chosen].sum()
            gains = _gains(covariance)
            is_open = self.costs <= left
            is_open[chosen] = False
            scales = self._scales(chosen)
            if scales < FEWEST_SCALES:
                is_open &= [self._scales([*chosen, run]) > scales for run in range(len(gains))]
            else:
                is_open &= gains >= LEAST_GAIN * covariance[-1, -1]
            if not is_open.any():
                break
            price = self.costs / left + 1 / (MOST_RUNGS - len(chosen))
            chosen.append(int(np.where(is_open, gains / price, -1).argmax()))
            covariance = _given(covariance, chosen[-1])
        return chosen

    def _distances(self) -> np.ndarray:
        """From each run to the hero, in log size and log length."""
        sizing = sizing_of(self.expected.runs)
        runs = np.log(size_and_length(self.expected.runs, sizing))[:, len(self.expected.trained) :]
        hero = np.log(size_and_length(self.expected.hero, sizing))
        return np.linalg.norm(runs[:, self.allowed] - hero, axis=0)

    def _scales(self, chosen: list[int]) -> int:
        return count_scales([*self._trained_costs, *self.costs[chosen]])

    @cached_property
    def _trained_costs(self) -> list[float]:
        return list(self.expected.runs.flops[self.expected.trained])

    def _is_affordable(self, candidates: Sequence[int] | np.ndarray) -> bool:
        return bool(self.expected.costs[candidates].sum() <= self.budget * ROUNDING)


def _gains(covariance: np.ndarray) -> np.ndarray:
    """The variance that each run would remove from the hero, who is last: cov² / var."""
    variances = np.diag(covariance)[:-1]
    squares = covariance[-1, :-1] ** 2
    return np.divide(squares, variances, out=np.zeros(len(squares)), where=variances > 0)


def _given(covariance: np.ndarray, run: int) -> np.ndarray:
    """The covariance once this run's loss is known."""
    return covariance - np.outer(covariance[run], covariance[run]) / covariance[run, run]
