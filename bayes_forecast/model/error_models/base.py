"""What every error model is: Gaussian terms around the law's log loss, in three groups with a sampled scale each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from bayes_forecast.model.priors import Draws, Kind, Strict
from bayes_forecast.model.terms import discrepancy

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

    from bayes_forecast.model.features import Points, Scaling
    from bayes_forecast.model.training_data import TrainingData

MERGED = "merged.runs"  # a feature of the rows of a very large ladder: how many other runs each stands for


class Scales[T](NamedTuple):
    """One value for each group of terms."""

    shared: T  # the model discrepancy, which all runs share
    own: T  # a run's offset, autocorrelated noise and evaluation noise
    unseen: T  # what no rung could show


class ErrorSettings(Strict):
    """The `[errors]` table of a variant file."""

    version: int = 1


@dataclass(frozen=True, eq=False)
class Basis:
    """A rotation that makes both parts of the rows' covariance diagonal, so that a likelihood costs one product."""

    rotation: np.ndarray  # rotated = residuals @ rotation
    spectrum: np.ndarray  # of the shared part; the own part becomes the identity

    @classmethod
    def of(cls, shared: np.ndarray, own: np.ndarray) -> Basis:
        whitening = np.linalg.inv(np.linalg.cholesky(own))
        spectrum, vectors = np.linalg.eigh(whitening @ shared @ whitening.T)
        return cls(whitening.T @ vectors, np.maximum(spectrum, 0.0))


def _alike(a: Points, b: Points) -> float:
    return 1.0


@dataclass(frozen=True, eq=False)
class ErrorModel(ABC):
    """The errors of one ladder. A version supplies the kernels: covariances of log loss, before their scale."""

    Settings: ClassVar[type[ErrorSettings]]
    names: ClassVar[Scales[str]] = Scales("law_scale", "run_scale", "surprise")
    parameters: ClassVar[dict[str, Kind]] = dict.fromkeys(names, "positive")

    settings: ErrorSettings
    data: TrainingData
    # Multiplies what runs have in common, where they belong to different ladders.
    likeness: Callable[[Points, Points], np.ndarray | float] = field(default=_alike, kw_only=True)
    same_ladder: Callable[[Points, Points], np.ndarray | float] = field(
        default=_alike, kw_only=True
    )
    given_own: np.ndarray | None = field(
        default=None, kw_only=True
    )  # stands in for `own_covariance`

    @property
    def scaling(self) -> Scaling:
        return self.data.scaling

    @property
    def independent(self) -> bool:
        """Whether there is nothing but noise."""
        return False

    @abstractmethod
    def _discrepancy(self, a: Points, b: Points) -> np.ndarray: ...

    @abstractmethod
    def _surprise(self, points: Points) -> np.ndarray: ...

    @abstractmethod
    def _high_loss(self, points: Points, excess: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def run(self, points: Points) -> np.ndarray:
        """Each run's offset and autocorrelated noise."""

    @abstractmethod
    def noise(self, points: Points) -> np.ndarray:
        """The variance of each evaluation."""

    def lasting_noise(self, points: Points) -> np.ndarray:
        """What one run carries from an evaluation to the next, for an update on its log."""
        return self.run(points)

    def setbacks(self, points: Points, excess: np.ndarray) -> np.ndarray:
        """The log loss by which each row is worse than smaller, shorter runs allow. Such rows count for little."""
        return np.zeros(len(points))

    def tempered(self, means: np.ndarray, points: Points) -> np.ndarray:
        """The draws' conditional means, by draw and point, as a forecast uses them."""
        return means

    def shared(self, a: Points, b: Points) -> np.ndarray:
        """The model discrepancy: a Gaussian process over scale and the share of the run."""
        return (self._discrepancy(a, b) + discrepancy(a, b)) * self.likeness(a, b)

    def unseen(self, points: Points) -> np.ndarray:
        """Among runs that are not in the ladder, what no rung could show."""
        return self._surprise(points) * self.likeness(points, points)

    def scales(self, draws: Draws) -> Scales[np.ndarray]:
        """As columns, with a row for each draw."""
        return Scales(*(draws[name][:, None] for name in self.names))

    @cached_property
    def shared_covariance(self) -> np.ndarray:
        """Of the ladder's rows."""
        return self.shared(self.data.points, self.data.points)

    @cached_property
    def own_covariance(self) -> np.ndarray:
        """Of the ladder's rows."""
        if self.given_own is not None:
            return self.given_own
        points = self.data.points
        high_loss = self._high_loss(points, self.data.excess) * self.likeness(points, points)
        return (self.run(points) + np.diag(self.noise(points))) / (
            1 + points.feature(MERGED)
        ) + high_loss

    @cached_property
    def basis(self) -> Basis:
        return Basis.of(self.shared_covariance, self.own_covariance)

    def covariance(self, draws: Draws) -> np.ndarray:
        """Of the ladder's rows, at the first draw."""
        shared, own, _ = (scale[0, 0] for scale in self.scales(draws))
        return shared**2 * self.shared_covariance + own**2 * self.own_covariance

    def variances(self, draws: Draws) -> np.ndarray:
        """Of the rotated rows, by draw."""
        scales = self.scales(draws)
        return rotated_variances(scales.shared, scales.own, self.basis.spectrum)

    def log_likelihood(self, residuals: np.ndarray, draws: Draws) -> np.ndarray:
        """Of all rows together, by draw, up to a constant."""
        variances = self.variances(draws)
        return -0.5 * ((residuals @ self.basis.rotation) ** 2 / variances + np.log(variances)).sum(
            axis=1
        )

    def simulate(self, draws: Draws, rng: np.random.Generator) -> np.ndarray:
        """New errors for the ladder's rows, by draw."""
        variances = self.variances(draws)
        return (
            np.sqrt(variances)
            * rng.standard_normal(variances.shape)
            @ self.basis.rotation.T
            @ self.own_covariance
        )


def rotated_variances[T: (np.ndarray, TensorVariable)](shared: T, own: T, spectrum: T) -> T:
    """For arrays and PyTensor variables alike."""
    return shared**2 * spectrum + own**2


def gaussian_draws(covariance: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Zero-mean draws from a covariance that may be singular."""
    jitter = np.diag(1e-9 * np.diag(covariance) + 1e-14)
    factor = np.linalg.cholesky(covariance + jitter).astype(
        np.float32
    )  # ample for draws, and twice as quick
    return (rng.standard_normal((count, len(covariance)), dtype=np.float32) @ factor.T).astype(
        float
    )
