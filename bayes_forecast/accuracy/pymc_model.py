"""The links of one route as a PyMC model. `sampling` draws from the same posterior without compiling it."""

from collections.abc import Sequence

import numpy as np
import pymc as pm

from bayes_forecast.accuracy.link import PRIORS, Link


def build_model(links: Sequence[Link]) -> pm.Model:
    """Each parameter is part `NAME_common`, which the tasks share, and part `NAME_own`."""
    with pm.Model(coords={"task": [link.task.name for link in links]}) as model:
        values = {}
        for name, prior in PRIORS.items():
            z = np.sqrt(1 - prior.shared) * pm.Normal(f"{name}_own", dims="task")
            if prior.shared:
                z += np.sqrt(prior.shared) * pm.Normal(f"{name}_common")
            values[name] = pm.Deterministic(name, prior.value(z, pm.math), dims="task")
        for index, link in enumerate(links):  # by number, since a task's name may hold a slash
            p = {name: value[index] for name, value in values.items()}
            rows = f"checkpoint_{index}"
            model.add_coord(rows, np.arange(len(link.position)))
            position = pm.Data(f"position_{index}", link.position, dims=rows)
            covariance = (
                link.floor_sd**2
                + p["discrepancy"] ** 2 * link.discrepancy_covariance
                + p["noise"] ** 2 * link.noise_covariance
            )
            mean = link.sigmoid(p, position, pm.math)
            pm.MvNormal(f"accuracy_{index}", mean, covariance, observed=link.accuracy, dims=rows)
    return model
