"""Sample the posterior of several ladders at once."""

from typing import Any

import numpy as np

from bayes_forecast.inference.cache import compiled
from bayes_forecast.inference.fitting import sample_member
from bayes_forecast.inference.matrices import pack
from bayes_forecast.inference.nuts import Density
from bayes_forecast.model.laws import Law
from bayes_forecast.posterior.joint import JointProblem, ladder_of
from bayes_forecast.posterior.member import Member


def joint_density(problem: JointProblem) -> Density:
    law = problem.law
    key = ("joint", law.name, law.formula, tuple(law.parameters.items()))
    callback = compiled(
        key, f"the law {law.name!r} for several ladders", lambda: _build(law), keep_on_disk=law.built_in
    )
    rows, *others = pack(problem)
    membership = np.eye(problem.ladders)[:, ladder_of(problem.owners, problem.evidence.points)]
    return Density(callback, [np.vstack([rows, membership]), *others])


def sample_jointly(problem: JointProblem, *, seed: int, draws: int | None = None) -> Member:
    return sample_member(problem, seed=seed, draws=draws, density_of=joint_density)


def _build(law: Law) -> Any:
    from bayes_forecast.inference.joint_model import build_joint_model

    return build_joint_model(law)
