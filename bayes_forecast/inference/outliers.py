"""Find the rungs that the rest of a ladder contradicts.

Each rung is either right, and ends where the model allows, or wrong, and ends anywhere. For a set S
of wrong rungs, the ladder's last losses y have the log probability

    log p(y outside S) + Σ_{i in S} [log(prior odds) + log Cauchy(y_i - forecast of it; scale)]

where the first term is the Laplace approximation of the evidence. Rungs that are wrong by one large
factor pay for it once. The search climbs to the most probable S. Only last losses count, since a
wrong count or unit moves a whole curve at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayes_forecast.inference.laplace import Laplace, fit_laplace, linearised_precision
from bayes_forecast.model.error_model import ErrorModel
from bayes_forecast.model.error_terms import ErrorTerm, failed_rung
from bayes_forecast.model.features import USUAL_SLOPE
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.model.training_data import TrainingData
from bayes_forecast.model.variants import Variant

WRONG_ODDS = 0.02  # judgement: that a given rung is wrong, before its loss is seen
WRONG_SCALE = 0.1  # judgement: the typical miss of a wrong rung, in log loss
# Derived: the largest rung sets the headline, and a 90% interval must allow for whatever has a
# probability of 5%. A fit without that rung holds whether it is right or wrong.
LEAST_ODDS_OF_LARGEST = 0.05 / 0.95
SMALLEST_MISS = 0.02  # judgement: seeds and tuning explain this much, so no rung is left out for it
SMALLEST_MISS_OF_FEW = 0.05  # judgement: two sound rungs of a real ladder can miss a third by this
OTHER_SCALE = 1.3  # judgement: no tuning moves a loss by this factor
SHARED_SPREAD = 0.03  # judgement: between the misses of rungs that are wrong for one cause
SUSPECT_SIGMAS = 2.5  # judgement: a rung is tried without if it is this far off, linearised
CLEAR_SIGMAS = 4.0  # derived: about where the odds turn, for a rung predicted to within 1%
FEW_RUNGS = 8  # judgement: so few cannot outvote a wild one, so each is tried without
MOST_SINGLES = 2  # judgement: of more rungs, how many are tried without, one at a time
MOST_ROUNDS = 4  # judgement: each round can leave out many
PRIOR_ROWS = 4  # judgement: the fitted scatter counts as this many rows against the others' misfit


class _NoFailedRungs(ErrorModel):
    """Without the term that excuses a failed rung, so that such a rung stands out."""

    @property
    def terms(self) -> tuple[ErrorTerm, ...]:
        return tuple(term for term in super().terms if term.kernel is not failed_rung)


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """That some rungs are wrong and the others right.

    Attributes
    ----------
    variant : Variant
    ends : TrainingData
        The last row of each rung.
    wrong : (rungs,) of bool
    """

    variant: Variant
    ends: TrainingData
    wrong: np.ndarray

    @cached_property
    def model(self) -> LadderModel:
        """Of the right rungs."""
        data = self.ends.rescaled_to(~self.wrong)
        model = LadderModel(self.variant, data)
        return model.with_errors(_NoFailedRungs(self.variant.errors, data))

    @cached_property
    def laplace(self) -> Laplace:
        return fit_laplace(self.model)

    @cached_property
    def misses(self) -> np.ndarray:
        """The log loss of each wrong rung, less its forecast from the right ones."""
        if not self.wrong.any():
            return np.zeros(0)
        draws = self.model.prior.values(self.laplace.mode[None])
        forecast = Predictive(self.model, draws, self.ends.points[self.wrong]).mean[0]
        return self.ends.log_loss[self.wrong] - forecast

    @cached_property
    def log_probability(self) -> float:
        """The sum in this module's docstring."""
        model = self.model
        mode = self.laplace.mode
        at_mode = model.log_likelihood(model.prior.values(mode[None]))[0] - mode @ mode / 2
        constant = np.linalg.slogdet(2 * np.pi * model.errors.own_covariance).logabsdet
        volume = np.linalg.slogdet(self.laplace.covariance).logabsdet
        return float(at_mode + (volume - constant) / 2 + _log_probability_of(self.misses))

    @property
    def is_tie(self) -> bool:
        """Whether as many rungs are wrong as right, so that it could be the other way round."""
        return bool(2 * self.wrong.sum() == len(self.wrong))

    def replaces(self, other: Hypothesis) -> bool:
        """Whether to go by this rather than by another, in which fewer rungs are wrong."""
        if np.abs(self.misses).min() <= self._least_miss:
            return False
        largest = self.ends.points.log_compute.argmax()
        leaves_out_largest = self.wrong[largest] and not other.wrong[largest] and not self.is_tie
        least_odds = LEAST_ODDS_OF_LARGEST if leaves_out_largest else 1.0
        return self.log_probability - other.log_probability > np.log(least_odds)

    @property
    def _least_miss(self) -> float:
        """The fewer rungs contradict the wrong ones, the more their forecast rests on priors."""
        right = np.count_nonzero(~self.wrong)
        if right == 1:
            return float(np.log(OTHER_SCALE))
        return SMALLEST_MISS_OF_FEW if right == 2 or self.is_tie else SMALLEST_MISS

    @property
    def scatter(self) -> float:
        """The right rungs' scatter around their trend, in its prior's standard deviations."""
        prior = self.model.prior
        index = list(prior.kinds).index(self.model.errors.names.own)
        row = prior.factor[index]
        return float(row @ self.laplace.mode / np.linalg.norm(row)) if row.any() else 0.0

    @cached_property
    def _linear(self) -> tuple[np.ndarray, np.ndarray]:
        return linearised_precision(self.model, self.laplace)

    def contrasts(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far each group of right rungs is from the rest, as `_contrasts` gives it."""
        return _contrasts(*self._linear, groups)

    def suspects(self) -> Iterator[np.ndarray]:
        """Sets of positions among the right rungs that are worth a fit without them."""
        suspicion = _suspicion(*self._linear)
        largest = self.model.data.points.log_compute.argmax()
        if suspicion.max() > SUSPECT_SIGMAS or self.scatter > SUSPECT_SIGMAS or suspicion[largest]:
            singles = len(suspicion) if len(suspicion) <= FEW_RUNGS else MOST_SINGLES
            yield from np.argsort(-suspicion)[:singles, None]
            yield np.array([largest])
            yield _clear_outliers(*self._linear)
        yield from self._beyond_a_step()
        yield from _on_other_scales(self.model.data)

    def _beyond_a_step(self) -> Iterator[np.ndarray]:
        """The largest few rungs, if they miss together and so vouch for each other."""
        log_compute = self.model.data.points.log_compute
        groups = log_compute >= np.unique(log_compute)[:, None]
        groups = groups[groups.sum(axis=1) < len(log_compute) / 2]
        if len(groups):
            offsets, sigmas = self.contrasts(groups)
            worst = np.abs(sigmas).argmax()
            if abs(sigmas[worst]) > SUSPECT_SIGMAS and abs(offsets[worst]) > SMALLEST_MISS:
                yield np.flatnonzero(groups[worst])

    def with_wrong(self, rungs: np.ndarray) -> Hypothesis:
        """The same, with these positions among the right rungs wrong too."""
        wrong = self.wrong.copy()
        wrong[np.flatnonzero(~self.wrong)[rungs]] = True
        return replace(self, wrong=wrong)


def most_probable(start: Hypothesis, trusted: np.ndarray) -> Hypothesis:
    """Climb from the start. No rung that is `trusted`, as `(rungs,)` of bool, can be wrong."""
    best = start
    for _ in range(MOST_ROUNDS):
        rivals = {}
        for suspects in best.suspects():
            rival = best.with_wrong(suspects[~trusted[~best.wrong][suspects]])
            if best.wrong.sum() < rival.wrong.sum() <= len(trusted) / 2:
                rivals[rival.wrong.tobytes()] = rival
        accepted = [rival for rival in rivals.values() if rival.replaces(best)]
        if not accepted:
            break
        best = max(accepted, key=lambda hypothesis: hypothesis.log_probability)
    return best


def _log_probability_of(misses: np.ndarray) -> float:
    """That these rungs are wrong and miss by so much. Those on another scale may share a cause."""

    def wrong_by(miss: np.ndarray | float) -> np.ndarray:
        return np.log(WRONG_ODDS * WRONG_SCALE / (np.pi * (WRONG_SCALE**2 + miss**2)))

    apart = wrong_by(misses).sum()
    if len(misses) < 2 or np.abs(misses).min() < np.log(OTHER_SCALE):
        return float(apart)
    scores = np.diff(np.sort(misses)) / SHARED_SPREAD
    alike = -0.5 * scores**2 - np.log(np.sqrt(2 * np.pi) * SHARED_SPREAD)
    return float(np.logaddexp(apart, wrong_by(misses.mean()) + alike.sum()))


def _contrasts(
    residuals: np.ndarray, precision: np.ndarray, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's offset gᵀ P r / gᵀ P g, and that over its standard error.

    The `groups` are indicators `(groups, rungs)`; without them each rung is its own. A wild group
    inflates the fitted scatter and would hide behind it, so the others' misfit sets the scale.
    """
    pull = precision @ residuals
    misfit = residuals @ pull
    if groups is None:
        information = np.diag(precision)
    else:
        information = (groups @ precision * groups).sum(axis=1)
        pull = groups @ pull
    offsets = pull / information
    others_misfit = np.maximum(misfit - offsets * pull, 0)
    scatter = (others_misfit + PRIOR_ROWS) / (len(residuals) - 1 + PRIOR_ROWS)
    return offsets, offsets * np.sqrt(information / scatter)


def _suspicion(residuals: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Each rung's miss given the others, in standard deviations; 0 if it is too small to matter."""
    misses, sigmas = _contrasts(residuals, precision)
    return np.where(np.abs(misses) > SMALLEST_MISS, np.abs(sigmas), 0.0)


def _clear_outliers(residuals: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """A bad rung makes its neighbours look bad, so each is set aside before the next is judged."""
    left = np.arange(len(residuals))
    while len(left) > len(residuals) / 2 + 1:
        suspicion = _suspicion(residuals[left], precision)
        worst = suspicion.argmax()
        if suspicion[worst] < CLEAR_SIGMAS:
            break
        # The precision of the other rows is a Schur complement.
        column = precision[worst]
        others = np.arange(len(left)) != worst
        precision = (precision - np.outer(column, column) / column[worst])[np.ix_(others, others)]
        left = left[others]
    return np.setdiff1d(np.arange(len(residuals)), left)


def _on_other_scales(data: TrainingData) -> Iterator[np.ndarray]:
    """The rungs beyond each wide gap in the losses, which may hide each other from any fit."""
    level = data.log_loss + USUAL_SLOPE * (data.points.log_size + data.points.log_tokens)
    order = np.argsort(level)
    for gap in np.flatnonzero(np.diff(level[order]) > np.log(OTHER_SCALE)):
        yield min(order[: gap + 1], order[gap + 1 :], key=len)
