"""Several ladders as one problem: a law for each, tied together so that what they share cancels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from bayes_forecast.model.error_models import ErrorModel
from bayes_forecast.model.features import Points
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import JointPrior
from bayes_forecast.model.variants import joint_prior

# The correlation between two recipes' parameters, and between their laws' errors. Recipes that are worth
# comparing differ in one ingredient, so they are alike; at 1 a gain could never fade or grow with scale.
LIKENESS = 0.9
# The floor belongs to the evaluation data. The level is what is being measured, so it is not pooled at all.
LIKENESS_OF = {"floor_share": 1.0, "amplitude": 0.0}


def ladder_of(owners: Mapping[str, int], points: Points) -> np.ndarray:
    return np.array([owners[run] for run in points.run], dtype=int)


@dataclass(frozen=True, eq=False)
class JointModel(LadderModel):
    """The law's parameters are named `alpha[0]`, `alpha[1]`, ...; the error model's factors serve all ladders."""

    owners: Mapping[str, int]  # the ladder of every run that is fitted or predicted, by name

    @property
    def ladders(self) -> int:
        return max(self.owners.values()) + 1

    @cached_property
    def prior(self) -> JointPrior:
        """Each ladder alone keeps the variant's prior."""
        single, own = joint_prior(self.variant, self.data.scaling.lowest_loss), self.law.parameters
        count, mean = self.ladders, np.full((self.ladders, self.ladders), 1 / self.ladders)
        kinds, centre, factor = {}, [], []
        for (name, kind), middle, row in zip(single.kinds.items(), single.centre, single.factor, strict=True):
            likeness = LIKENESS_OF.get(name, LIKENESS) if name in own else 1.0
            root = np.sqrt(1 - likeness) * (np.eye(count) - mean) + np.sqrt(1 + (count - 1) * likeness) * mean
            for ladder in range(count if name in own else 1):
                kinds[f"{name}[{ladder}]" if name in own else name] = kind
                centre.append(middle)
                factor.append(np.kron(row, root[ladder]))
        # Shared parameters leave directions unused, and the sampler needs as many coordinates as parameters.
        given = {name: prior for name in kinds if (prior := single.distributions.get(name.partition("[")[0]))}
        return JointPrior(kinds, np.array(centre), np.linalg.qr(np.transpose(factor), mode="r").T, given)

    @cached_property
    def errors(self) -> ErrorModel:
        return replace(LadderModel(self.variant, self.data).errors, likeness=self._likeness)

    def _likeness(self, a: Points, b: Points) -> np.ndarray:
        return np.where(ladder_of(self.owners, a)[:, None] == ladder_of(self.owners, b), 1.0, LIKENESS)

    def relative_loss(self, parameters: Mapping[str, Any], x: SimpleNamespace, points: Points, xp: ModuleType) -> Any:
        ladders = ladder_of(self.owners, points)

        def by_point(name: str) -> Any:
            by_ladder = [xp.atleast_1d(parameters[f"{name}[{ladder}]"]) for ladder in range(self.ladders)]
            return xp.concatenate(by_ladder, axis=-1)[..., ladders]

        return super().relative_loss({name: by_point(name) for name in self.law.parameters}, x, points, xp)
