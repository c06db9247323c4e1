"""One variant set against one ladder: its prior, its mean and its likelihood."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

import numpy as np

from bayes_forecast.model.error_models.v1 import ErrorModel
from bayes_forecast.model.features import Points, law_inputs
from bayes_forecast.model.laws import Law, find_law
from bayes_forecast.model.priors import JointPrior
from bayes_forecast.model.training_data import TrainingData
from bayes_forecast.model.variants import Variant, joint_prior

Draws = Mapping[str, np.ndarray]  # each parameter's values, one a draw


@dataclass(frozen=True, eq=False)
class Basis:
    """A rotation in which rows are independent, with variance law_scale^2 x spectrum + run_scale^2."""

    rotation: np.ndarray  # rotated = residuals @ rotation
    spectrum: np.ndarray

    @classmethod
    def of(cls, shared: np.ndarray, own: np.ndarray) -> "Basis":
        whitening = np.linalg.inv(np.linalg.cholesky(own))
        spectrum, vectors = np.linalg.eigh(whitening @ shared @ whitening.T)
        return cls(whitening.T @ vectors, np.maximum(spectrum, 0.0))

    def variances(self, draws: Draws) -> np.ndarray:
        return draws["law_scale"][:, None] ** 2 * self.spectrum + draws["run_scale"][:, None] ** 2


@dataclass(frozen=True, eq=False)
class LadderModel:
    variant: Variant
    data: TrainingData

    @cached_property
    def law(self) -> Law:
        return find_law(self.variant.law)

    @cached_property
    def prior(self) -> JointPrior:
        return joint_prior(self.variant, self.data.scaling.lowest_loss)

    @property
    def errors(self) -> ErrorModel:
        return ErrorModel(self.variant.errors, self.data.scaling)

    @cached_property
    def shared_covariance(self) -> np.ndarray:
        """The part of the rows' covariance that `law_scale` multiplies."""
        return self.errors.law(self.data.points, self.data.points)

    @cached_property
    def own_covariance(self) -> np.ndarray:
        """The part that `run_scale` multiplies."""
        errors, points = self.errors, self.data.points
        return errors.run(points) + np.diag(errors.noise(points)) + errors.high_loss(points, self.data.excess)

    @cached_property
    def basis(self) -> Basis:
        return Basis.of(self.shared_covariance, self.own_covariance)

    def log_law(self, draws: Draws, points: Points) -> np.ndarray:
        """The law's log loss, by draw and point."""
        scaling = self.data.scaling
        parameters = SimpleNamespace(**{name: values[:, None] for name, values in draws.items()})
        loss = self.law.formula(parameters, law_inputs(points.features, scaling.constants), np)
        return np.broadcast_to(np.log(loss * scaling.typical_loss), (len(draws["run_scale"]), len(points)))

    def residuals(self, draws: Draws) -> np.ndarray:
        """The rows' distance from the law, by draw and row."""
        return self.data.log_loss - self.log_law(draws, self.data.points)

    def log_likelihood(self, draws: Draws) -> np.ndarray:
        """Of the whole ladder, by draw, up to a constant."""
        rotated, variances = self.residuals(draws) @ self.basis.rotation, self.basis.variances(draws)
        return -0.5 * (rotated**2 / variances + np.log(variances)).sum(axis=1)

    def simulate(self, draws: Draws, rng: np.random.Generator) -> np.ndarray:
        """New log losses for the ladder's rows, with every error term drawn afresh."""
        variances = self.basis.variances(draws)
        rotated = np.sqrt(variances) * rng.standard_normal(variances.shape)
        return self.log_law(draws, self.data.points) + rotated @ self.basis.rotation.T @ self.own_covariance
