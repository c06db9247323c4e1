"""Sample the posterior of several ladders at once."""

from typing import Any

import numpy as np

from bayes_forecast.inference.cache import compiled
from bayes_forecast.inference.fitting import sample_posterior
from bayes_forecast.inference.matrices import pack
from bayes_forecast.inference.nuts import Density
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.joint import JointModel, ladder_of
from bayes_forecast.model.laws import Law


def joint_density(model: JointModel) -> Density:
    law = model.law
    key = ("joint", law.name, law.formula, tuple(law.parameters.items()))
    callback = compiled(
        key, f"the law {law.name!r} for several ladders", lambda: _build(law), keep_on_disk=law.built_in
    )
    rows, *others = pack(model)
    membership = np.eye(model.ladders)[:, ladder_of(model.owners, model.data.points)]
    return Density(callback, [np.vstack([rows, membership]), *others])


def sample_jointly(model: JointModel, *, seed: int, draws: int | None = None) -> Posterior:
    return sample_posterior(model, seed=seed, draws=draws, density_of=joint_density)


def _build(law: Law) -> Any:
    from bayes_forecast.inference.joint_model import build_joint_model

    return build_joint_model(law)
