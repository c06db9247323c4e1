"""Several ladders as one model: a law for each, tied together so that what they share cancels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np

from bayes_forecast.model.error_model import ErrorModel
from bayes_forecast.model.features import Points
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Array, JointPrior
from bayes_forecast.model.variants import joint_prior


class Similarity(NamedTuple):
    """How alike two recipes are. The floor belongs to the evaluation, so they always share it.

    The defaults are judgements. Recipes worth comparing differ in one ingredient, so they are
    alike; at a correlation of 1, a gain could never change with scale.

    Attributes
    ----------
    level : float
        The correlation of their amplitudes.
    parameters : float
        That of their exponents, and of the law's other parameters.
    discrepancy : float
        That of their model discrepancies, at the ladder's centre.
    fade : float
        The power of a run's length by which a recipe's own part of the discrepancy shrinks.
    """

    level: float = 0.0
    parameters: float = 0.9
    discrepancy: float = 0.9
    fade: float = 0.0


@dataclass(frozen=True, eq=False)
class JointModel(LadderModel):
    """The law's parameters are `alpha[0]`, `alpha[1]`, ...; the error scales serve all ladders.

    Attributes
    ----------
    owners : mapping of str to int
        The ladder of every run that is fitted or predicted, by name.
    similarity : Similarity
    """

    owners: Mapping[str, int]
    similarity: Similarity = field(default_factory=Similarity)

    @property
    def ladders(self) -> int:
        return max(self.owners.values()) + 1

    @cached_property
    def prior(self) -> JointPrior:
        """Each ladder alone keeps the variant's prior.

        A parameter whose row of that prior's factor is f gets the rows f ⊗ R^½, one per ladder,
        where R is its correlation matrix between the ladders.
        """
        single = joint_prior(self.variant, self.data.scaling.lowest_loss)
        copies = []
        rows = []
        for index, name in enumerate(single.kinds):
            root = _equicorrelation_root(self._correlation_of(name), self.ladders)
            for ladder, copy in enumerate(self._copies_of(name)):
                copies.append((copy, name, index))
                rows.append(np.kron(single.factor[index], root[ladder]))

        def copied[T](by_name: Mapping[str, T]) -> dict[str, T]:
            return {copy: by_name[name] for copy, name, _ in copies if name in by_name}

        return JointPrior(
            kinds=copied(single.kinds),
            centre=single.centre[[index for _, _, index in copies]],
            # Shared parameters leave columns unused, and the sampler needs a square factor.
            factor=np.linalg.qr(np.transpose(rows), mode="r").T,
            distributions=copied(single.distributions),
            tails=copied(single.tails),
        )

    @cached_property
    def errors(self) -> ErrorModel:
        return ErrorModel(
            self.variant.errors,
            self.data,
            ladder_correlation=self.ladder_correlation,
            same_ladder=self._same_ladder,
        )

    def ladder_correlation(self, a: Points, b: Points) -> np.ndarray:
        """The factor on the discrepancy, as `(len(a), len(b))`.

        It is c + (1 - c) w w' within a ladder and c between two, for the `discrepancy` c and
        w = length^-fade.
        """
        # No rung shows that the fading goes on beyond the ladder, and assuming so would make a far
        # hero look certain.
        longest = self.data.points.log_length.max()

        def weights(points: Points) -> np.ndarray:
            return np.exp(-self.similarity.fade * np.minimum(points.log_length, longest))

        shared = self.similarity.discrepancy
        return shared + (1 - shared) * self._same_ladder(a, b) * np.outer(weights(a), weights(b))

    def relative_loss(
        self, parameters: Mapping[str, Array], x: SimpleNamespace, points: Points, xp: ModuleType
    ) -> Array:
        """The law, with each point under its own ladder's parameters."""
        ladders = self.ladder_of(points)
        by_point = {}
        for name in self.law.parameters:
            by_ladder = [xp.atleast_1d(parameters[copy]) for copy in self._copies_of(name)]
            by_point[name] = xp.concatenate(by_ladder, axis=-1)[..., ladders]
        return super().relative_loss(by_point, x, points, xp)

    def _copies_of(self, name: str) -> list[str]:
        if name not in self.law.parameters:
            return [name]
        return [f"{name}[{ladder}]" for ladder in range(self.ladders)]

    def _correlation_of(self, name: str) -> float:
        if name == "floor_share" or name not in self.law.parameters:
            return 1.0
        return self.similarity.level if name == "amplitude" else self.similarity.parameters

    def ladder_of(self, points: Points) -> np.ndarray:
        """Each point's ladder, by number."""
        return np.array([self.owners[run] for run in points.run], dtype=int)

    def _same_ladder(self, a: Points, b: Points) -> np.ndarray:
        return np.equal.outer(self.ladder_of(a), self.ladder_of(b))


def _equicorrelation_root(correlation: float, count: int) -> np.ndarray:
    """The symmetric square root of the `(count, count)` matrix with this off its unit diagonal."""
    mean = np.full((count, count), 1 / count)
    around_mean = np.sqrt(1 - correlation) * (np.eye(count) - mean)
    return around_mean + np.sqrt(1 + (count - 1) * correlation) * mean
