"""One variant set against one ladder: its prior, its law and its errors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType, SimpleNamespace
from typing import Any, Self

import numpy as np

from bayes_forecast.model.error_models import ErrorModel
from bayes_forecast.model.features import FEATURES, Points
from bayes_forecast.model.laws import Law
from bayes_forecast.model.priors import Draws, JointPrior
from bayes_forecast.model.training_data import TrainingData
from bayes_forecast.model.variants import Variant, error_model_of, joint_prior, law_of


@dataclass(frozen=True, eq=False)
class LadderModel:
    variant: Variant
    data: TrainingData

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

    @property
    def features(self) -> tuple[str, ...]:
        """Those that the law may read."""
        return FEATURES

    def inputs(self, points: Points) -> SimpleNamespace:
        """The law's `x`."""
        return points.inputs(self.features, self.data.scaling)

    def relative_loss(self, parameters: Mapping[str, Any], x: SimpleNamespace, points: Points, xp: ModuleType) -> Any:
        """The law at the points, whose features are `x`, over the typical loss; `xp` is NumPy or PyTensor."""
        return self.law.formula(SimpleNamespace(**parameters), x, xp)

    def log_law(self, draws: Draws, points: Points) -> np.ndarray:
        """The law's log loss, by draw and point."""
        scaling, columns = self.data.scaling, {name: values[:, None] for name, values in draws.items()}
        loss = self.relative_loss(columns, self.inputs(points), points, np)
        return np.broadcast_to(np.log(loss * scaling.typical_loss), (len(next(iter(draws.values()))), len(points)))

    def residuals(self, draws: Draws) -> np.ndarray:
        """The rows' distance from the law, by draw and row."""
        return self.data.log_loss - self.log_law(draws, self.data.points)

    def log_likelihood(self, draws: Draws) -> np.ndarray:
        """Of the whole ladder, by draw, up to a constant."""
        return self.errors.log_likelihood(self.residuals(draws), draws)

    def simulate(self, draws: Draws, rng: np.random.Generator) -> np.ndarray:
        """New log losses for the ladder's rows, with every error term drawn afresh."""
        return self.log_law(draws, self.data.points) + self.errors.simulate(draws, rng)
