"""Several ladders as one model: a law for each, tied together so that what they share cancels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np

from bayes_forecast.model.error_model import ErrorModel
from bayes_forecast.model.features import Points
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Array, JointPrior
from bayes_forecast.model.variants import joint_prior


class Likeness(NamedTuple):
    """Correlations between two recipes. The floor belongs to the evaluation data, so they always share it.

    Recipes that are worth comparing differ in one ingredient, so they are alike; at 1, a gain could never fade or
    grow with scale. The level is what is being measured, so it is not pooled unless many recipes show their spread.
    """

    level: float = 0.0
    parameters: float = 0.9
    discrepancy: float = 0.9
    fade: float = (
        0.0  # the power of a run's length by which a recipe's own part of the discrepancy shrinks
    )


def ladder_of(owners: Mapping[str, int], points: Points) -> np.ndarray:
    return np.fromiter(map(owners.__getitem__, points.run), int, len(points))


@dataclass(frozen=True, eq=False)
class JointModel(LadderModel):
    """The law's parameters are named `alpha[0]`, `alpha[1]`, ...; the error model's factors serve all ladders."""

    owners: Mapping[str, int]  # the ladder of every run that is fitted or predicted, by name
    likeness: Likeness = Likeness()  # noqa: RUF009 (it is immutable)

    @property
    def ladders(self) -> int:
        return max(self.owners.values()) + 1

    @cached_property
    def prior(self) -> JointPrior:
        """Each ladder alone keeps the variant's prior."""
        single, own = joint_prior(self.variant, self.data.scaling.lowest_loss), self.law.parameters
        count, mean = self.ladders, np.full((self.ladders, self.ladders), 1 / self.ladders)
        kinds, centre, factor, special = (
            {},
            [],
            [],
            {"floor_share": 1.0, "amplitude": self.likeness.level},
        )
        for (name, kind), middle, row in zip(
            single.kinds.items(), single.centre, single.factor, strict=True
        ):
            likeness = special.get(name, self.likeness.parameters) if name in own else 1.0
            root = (
                np.sqrt(1 - likeness) * (np.eye(count) - mean)
                + np.sqrt(1 + (count - 1) * likeness) * mean
            )
            for ladder in range(count if name in own else 1):
                kinds[f"{name}[{ladder}]" if name in own else name] = kind
                centre.append(middle)
                factor.append(np.kron(row, root[ladder]))
        # Shared parameters leave directions unused, and the sampler needs as many coordinates as parameters.
        given = {
            name: prior
            for name in kinds
            if (prior := single.distributions.get(name.partition("[")[0]))
        }
        return JointPrior(
            kinds, np.array(centre), np.linalg.qr(np.transpose(factor), mode="r").T, given
        )

    @cached_property
    def errors(self) -> ErrorModel:
        return replace(
            LadderModel(self.variant, self.data).errors,
            ladder_correlation=self.in_common,
            same_ladder=self._same_ladder,
        )

    def in_common(self, a: Points, b: Points) -> np.ndarray:
        """The discrepancy's factor: a part that all ladders share, and one that is each ladder's own."""
        # No rung shows that the fading goes on beyond the ladder, and assuming so would make a far hero look certain.
        longest, (*_, shared, fade) = self.data.points.log_length.max(), self.likeness
        first, second = (
            np.exp(-fade * np.minimum(points.log_length, longest)) for points in (a, b)
        )
        return shared + (1 - shared) * self._same_ladder(a, b) * np.outer(first, second)

    def _same_ladder(self, a: Points, b: Points) -> np.ndarray:
        return ladder_of(self.owners, a)[:, None] == ladder_of(self.owners, b)

    def relative_loss(
        self, parameters: Mapping[str, Array], x: SimpleNamespace, points: Points, xp: ModuleType
    ) -> Array:
        ladders = ladder_of(self.owners, points)

        def by_point(name: str) -> Array:
            by_ladder = [
                xp.atleast_1d(parameters[f"{name}[{ladder}]"]) for ladder in range(self.ladders)
            ]
            return xp.concatenate(by_ladder, axis=-1)[..., ladders]

        return super().relative_loss(
            {name: by_point(name) for name in self.law.parameters}, x, points, xp
        )
