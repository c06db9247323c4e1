"""One variant set against one ladder: its prior, its law and its errors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType, SimpleNamespace
from typing import Self

import numpy as np

from bayes_forecast.model.error_models import ErrorModel
from bayes_forecast.model.features import Points
from bayes_forecast.model.laws import Law
from bayes_forecast.model.priors import Array, Draws, JointPrior
from bayes_forecast.model.terms import TERMS, WithTerms, terms_in
from bayes_forecast.model.training_data import TrainingData
from bayes_forecast.model.variants import Variant, error_model_of, for_terms, joint_prior, law_of


@dataclass(frozen=True, eq=False)
class LadderModel:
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
    def errors(self) -> ErrorModel:
        return error_model_of(self.variant)(self.variant.errors, self.data)

    def with_errors(self, errors: ErrorModel) -> Self:
        other = replace(self)
        vars(other)["errors"] = errors
        return other

    def with_losses(self, log_loss: np.ndarray) -> Self:
        """Other outcomes at the same rows, spared the slow decomposition of their covariance."""
        return replace(self, data=replace(self.data, log_loss=log_loss)).with_errors(self.errors)

    def relative_loss(
        self, parameters: Mapping[str, Array], x: SimpleNamespace, points: Points, xp: ModuleType
    ) -> Array:
        """The law at the points, whose features are `x`, over the typical loss; `xp` is NumPy or PyTensor."""
        return self.law.formula(SimpleNamespace(**parameters), x, xp)

    def log_law(self, draws: Draws, points: Points) -> np.ndarray:
        """The law's log loss, by draw and point. A term that `draws` lacks is at the centre of its prior."""
        scaling, unlearnt = self.data.scaling, self._unlearnt(points)
        columns = {
            name: values[:, None]
            for name, values in self.completed(draws, points, spread=0.0).items()
        }
        x = points.inputs(
            (*self.law.features, *(name for term in unlearnt for name in TERMS[term].features)),
            scaling,
        )
        law = WithTerms(lambda _, x, xp: self.relative_loss(columns, x, points, xp), unlearnt)
        loss = (
            law(SimpleNamespace(**columns), x, np)
            if unlearnt
            else self.relative_loss(columns, x, points, np)
        )
        return np.broadcast_to(
            np.log(loss * scaling.typical_loss), (len(next(iter(draws.values()))), len(points))
        )

    def completed(self, draws: Draws, points: Points, spread: float = 1.0) -> Draws:
        """The draws, with draws from the prior for the terms that these points call for and no rung does."""
        unlearnt = self._unlearnt(points)
        missing = [name for term in unlearnt for name in TERMS[term].priors if name not in draws]
        if not missing:
            return draws
        prior = joint_prior(for_terms(self.variant, tuple(TERMS)), self.data.scaling.lowest_loss)
        # The same numbers on every call, so that what-ifs and parts of one curve differ by their plans alone.
        z = np.random.default_rng(0).standard_normal(
            (len(next(iter(draws.values()))), len(prior.centre))
        )
        values = prior.values(spread * z)
        return {**draws, **{name: values[name] for name in missing}}

    def _unlearnt(self, points: Points) -> tuple[str, ...]:
        return tuple(term for term in terms_in(points) if term not in self.variant.terms)

    def residuals(self, draws: Draws) -> np.ndarray:
        """The rows' distance from the law, by draw and row."""
        return self.data.log_loss - self.log_law(draws, self.data.points)

    def log_likelihood(self, draws: Draws) -> np.ndarray:
        """Of the whole ladder, by draw, up to a constant."""
        return self.errors.log_likelihood(self.residuals(draws), draws)

    def simulate(self, draws: Draws, rng: np.random.Generator) -> np.ndarray:
        """New log losses for the ladder's rows, with every error term drawn afresh."""
        return self.log_law(draws, self.data.points) + self.errors.simulate(draws, rng)
