"""One variant set against one ladder: its prior, its law and its errors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType, SimpleNamespace
from typing import Self

import numpy as np

from bayes_forecast.model.error_model import ErrorModel
from bayes_forecast.model.features import Points
from bayes_forecast.model.laws import Law
from bayes_forecast.model.link import Link
from bayes_forecast.model.priors import Array, Draws, JointPrior
from bayes_forecast.model.terms import TERMS, WithTerms, parameters_of, terms_in
from bayes_forecast.model.training_data import TrainingData
from bayes_forecast.model.variants import Variant, for_terms, joint_prior, law_of

# A power law diverges in a run's first steps, where a real loss stops at an untrained model's.
# Judgements: the law starts to level off at 1.5 times the ladder's highest loss, and never passes
# 3.3 times it, which for language models is near the log of the vocabulary's size.
LEVELS_OFF = 0.4
LEVELLING_RANGE = 0.8
# Measured: a law takes a third less time while its temporary arrays fit in the processor's cache.
VALUES_AT_ONCE = 50_000


@dataclass(frozen=True, eq=False)
class LadderModel:
    """The joint distribution of a variant's parameters and a ladder's log losses."""

    variant: Variant
    data: TrainingData

    def __post_init__(self) -> None:
        object.__setattr__(self, "variant", for_terms(self.variant, terms_in(self.data.points)))

    @cached_property
    def law(self) -> Law:
        return law_of(self.variant)

    @cached_property
    def prior(self) -> JointPrior:
        return joint_prior(self.variant, self.data.scaling.lowest_loss)

    @cached_property
    def prior_with_all_terms(self) -> JointPrior:
        """The prior, with the parameters of the terms that no rung calls for."""
        return joint_prior(for_terms(self.variant, tuple(TERMS)), self.data.scaling.lowest_loss)

    @cached_property
    def errors(self) -> ErrorModel:
        return ErrorModel(self.variant.errors, self.data)

    @cached_property
    def link(self) -> Link:
        lowest_loss = self.data.scaling.lowest_loss
        return Link.above(self.variant.pinned_floor(lowest_loss), lowest_loss)

    def with_errors(self, errors: ErrorModel) -> Self:
        """The same model with another error model."""
        other = replace(self)
        vars(other)["errors"] = errors
        return other

    def with_losses(self, log_loss: np.ndarray) -> Self:
        """Other outcomes at the same rows, spared the slow decomposition of their covariance."""
        data = replace(self.data, log_loss=log_loss)
        return replace(self, data=data).with_errors(self.errors)

    def relative_loss(
        self, parameters: Mapping[str, Array], x: SimpleNamespace, points: Points, xp: ModuleType
    ) -> Array:
        """The law at the points, whose features are `x`, over the typical loss."""
        return self.law.formula(SimpleNamespace(**parameters), x, xp)

    def law_at(self, parameters: Mapping[str, Array], points: Points, xp: ModuleType) -> Array:
        """The law's log loss, inside the terms that these points call for, in NumPy or PyTensor."""
        unlearnt = self.unlearnt_terms(points)
        features = list(self.law.features)
        for term in unlearnt:
            features += TERMS[term].features

        def fitted(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
            return self.relative_loss(parameters, x, points, xp)

        x = points.inputs(features, self.data.scaling)
        loss = WithTerms(fitted, unlearnt)(SimpleNamespace(**parameters), x, xp)
        return xp.log(loss * self.data.scaling.typical_loss)

    def log_law(self, draws: Draws, points: Points) -> np.ndarray:
        """The law's log loss, as `(draws, points)`. A term that `draws` lacks is at its centre."""
        draws = self.completed(draws, points, spread=0.0)
        law = np.empty((_count(draws), len(points)))
        step = max(VALUES_AT_ONCE // max(len(points), 1), 1)
        for start in range(0, len(law), step):
            some = slice(start, start + step)
            columns = {name: values[some, None] for name, values in draws.items()}
            law[some] = self.law_at(columns, points, np)
        return law

    def hero_law(self, draws: Draws, points: Points) -> np.ndarray:
        """What is expected of heroes before any error term, as `(draws, points)`."""
        return self.for_heroes(self.log_law(draws, points), points, np)

    def for_heroes[T: Array](self, log_law: T, points: Points, xp: ModuleType) -> T:
        """The law y beyond the ladder: min(y, k) + w tanh(max(y - k, 0) / w) - drift × distance.

        It levels off far above the ladder's losses. And real heroes end a little below any law
        with a fixed floor, unless the user has said where the floor is.
        """
        knee = self.data.log_loss.max() + LEVELS_OFF
        above = xp.maximum(log_law - knee, 0)
        levelled = xp.minimum(log_law, knee) + LEVELLING_RANGE * xp.tanh(above / LEVELLING_RANGE)
        if self.variant.floor is not None or self.link.floor or self.errors.independent:
            return levelled
        return levelled - self.variant.errors.floor_drift * self.data.beyond(points)

    def unlearnt_terms(self, points: Points) -> tuple[str, ...]:
        """The terms that these points call for and no rung does."""
        return tuple(term for term in terms_in(points) if term not in self.variant.terms)

    def completed(self, draws: Draws, points: Points, spread: float = 1.0) -> Draws:
        """The draws, with draws from the prior for the parameters of unlearnt terms."""
        missing = [name for name in parameters_of(self.unlearnt_terms(points)) if name not in draws]
        if not missing:
            return draws
        prior = self.prior_with_all_terms
        # The same numbers on every call, so that what-ifs differ by their plans alone.
        z = np.random.default_rng(0).standard_normal((_count(draws), len(prior.centre)))
        values = prior.values(spread * z)
        return {**draws, **{name: values[name] for name in missing}}

    def residuals(self, draws: Draws) -> np.ndarray:
        """The rows' log loss less the law's, as `(draws, rows)`."""
        return self.data.log_loss - self.log_law(draws, self.data.points)

    def log_likelihood(self, draws: Draws) -> np.ndarray:
        """Of the whole ladder up to a constant, as `(draws,)`."""
        return self.errors.log_likelihood(self.residuals(draws), draws)

    def simulate(self, draws: Draws, rng: np.random.Generator) -> np.ndarray:
        """New log losses with every error term drawn afresh, as `(draws, rows)`."""
        return self.log_law(draws, self.data.points) + self.errors.simulate(draws, rng)


def _count(draws: Draws) -> int:
    return len(next(iter(draws.values())))
