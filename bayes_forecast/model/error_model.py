"""The error terms of one ladder, added up by the scale that multiplies them.

    log loss ~ Normal(log law, law_scale² shared + run_scale² own)

Two sampled scales let one rotation make that covariance diagonal for every draw.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from bayes_forecast.model.error_terms import (
    CORRELATED,
    HERO_SCALES,
    INDEPENDENT,
    ErrorSettings,
    ErrorTerm,
    HeroScale,
    Pairs,
    outlier_excess,
)
from bayes_forecast.model.gaussian import Basis, rotated_variances
from bayes_forecast.model.priors import Draws, Support

if TYPE_CHECKING:
    from bayes_forecast.model.features import Points, Scaling
    from bayes_forecast.model.training_data import TrainingData

__all__ = ["ErrorModel", "ErrorSettings", "Scales"]

type Correlation = Callable[[Points, Points], np.ndarray | float]


class Scales[T](NamedTuple):
    """One value for each sampled scale."""

    shared: T  # the model discrepancy, which all runs share
    own: T  # a run's offset and noise
    surprise: T  # what no rung could show


def _one_ladder(a: Points, b: Points) -> float:
    return 1.0


@dataclass(frozen=True, eq=False)
class ErrorModel:
    """Covariances of log loss for one ladder and its heroes, each before its scale."""

    names: ClassVar[Scales[str]] = Scales("law_scale", "run_scale", "surprise")
    parameters: ClassVar[dict[str, Support]] = dict.fromkeys(names, "positive")
    hero_priors: ClassVar[dict[str, HeroScale]] = HERO_SCALES

    settings: ErrorSettings
    data: TrainingData
    # Where runs belong to several ladders: the factor on what they share, and which are of one.
    ladder_correlation: Correlation = field(default=_one_ladder, kw_only=True)
    same_ladder: Correlation = field(default=_one_ladder, kw_only=True)
    given_own: np.ndarray | None = field(default=None, kw_only=True)  # replaces `own_covariance`

    @property
    def scaling(self) -> Scaling:
        return self.data.scaling

    @property
    def independent(self) -> bool:
        """Whether the rungs have nothing but noise."""
        return self.settings.kind == "independent"

    @property
    def terms(self) -> tuple[ErrorTerm, ...]:
        return INDEPENDENT if self.independent else CORRELATED

    @property
    def hero_terms(self) -> list[ErrorTerm]:
        """The terms of a hero that are independent of the rungs'."""
        own = [term for term in self.terms if term.scale != self.names.shared]
        return [term for term in own if term.on != "rungs"]

    def pairs(self, a: Points, b: Points) -> Pairs:
        return Pairs(self.settings, self.data, a, b, self.same_ladder(a, b))

    def total(self, terms: Iterable[ErrorTerm], pairs: Pairs) -> np.ndarray:
        """The sum of these terms' covariances, as `(len(a), len(b))`."""
        total = np.zeros((len(pairs.a), len(pairs.b)))
        between_ladders = self.ladder_correlation(pairs.a, pairs.b)
        for term in terms:
            covariance = term.kernel(pairs)
            if term.part == "noise":
                total += np.diag(covariance)
            elif term.part == "trend":
                total += covariance * between_ladders
            else:
                total += covariance
        return total

    def shared(self, a: Points, b: Points, typical_run: bool = False) -> np.ndarray:
        """The model discrepancy between any runs, or its trend alone, as `(len(a), len(b))`."""
        terms = [term for term in self.terms if term.scale == self.names.shared]
        if typical_run:
            terms = [term for term in terms if term.part == "trend"]
        return self.total(terms, self.pairs(a, b))

    def scales(self, draws: Draws) -> Scales[np.ndarray]:
        """The sampled scales, each as `(draws, 1)`."""
        return Scales(*(draws[name][:, None] for name in self.names))

    @cached_property
    def shared_covariance(self) -> np.ndarray:
        """The model discrepancy among the ladder's rows, as `(rows, rows)`."""
        return self.shared(self.data.points, self.data.points)

    @cached_property
    def own_covariance(self) -> np.ndarray:
        """The rungs' own errors, as `(rows, rows)`."""
        if self.given_own is not None:
            return self.given_own
        terms = [term for term in self.terms if term.scale == self.names.own]
        on_rungs = [term for term in terms if term.on != "heroes"]
        return self.total(on_rungs, self.pairs(self.data.points, self.data.points))

    @cached_property
    def outlier_excess(self) -> np.ndarray:
        """The log loss by which each row is worse than smaller runs allow. Those count little."""
        if self.independent:
            return np.zeros(len(self.data.points))
        return outlier_excess(self.pairs(self.data.points, self.data.points))

    @cached_property
    def basis(self) -> Basis:
        return Basis.of(self.shared_covariance, self.own_covariance)

    def covariance(self, draws: Draws) -> np.ndarray:
        """Of the ladder's rows at the first draw, as `(rows, rows)`."""
        scales = self.scales(draws)
        shared = scales.shared[0] ** 2 * self.shared_covariance
        return shared + scales.own[0] ** 2 * self.own_covariance

    def variances(self, draws: Draws) -> np.ndarray:
        """Of the rotated rows, as `(draws, rows)`."""
        scales = self.scales(draws)
        return rotated_variances(scales.shared, scales.own, self.basis.spectrum)

    def log_likelihood(self, residuals: np.ndarray, draws: Draws) -> np.ndarray:
        """Return -½ Σ (r²/v + log v) over the rotated `(draws, rows)` residuals, as `(draws,)`."""
        variances = self.variances(draws)
        rotated = residuals @ self.basis.rotation
        return -0.5 * (rotated**2 / variances + np.log(variances)).sum(axis=1)

    def simulate(self, draws: Draws, rng: np.random.Generator) -> np.ndarray:
        """New errors for the ladder's rows, as `(draws, rows)`."""
        variances = self.variances(draws)
        rotated = np.sqrt(variances) * rng.standard_normal(variances.shape)
        # Since Rᵀ own R = I, the inverse of the rotation R is Rᵀ own.
        return rotated @ self.basis.rotation.T @ self.own_covariance
