"""The links of one route as a PyMC model. `sampling` draws from it without compiling it."""

from collections.abc import Sequence

import numpy as np
import pymc as pm

from bayes_forecast.accuracy.link import PARAMETERS, Link


def build_model(links: Sequence[Link]) -> pm.Model:
    """Each parameter is made of `NAME_common`, which the tasks share, and `NAME_own`."""
    with pm.Model(coords={"task": [link.task.name for link in links]}) as model:
        by_task = {}
        for name, parameter in PARAMETERS.items():
            z = np.sqrt(1 - parameter.shared) * pm.Normal(f"{name}_own", dims="task")
            if parameter.shared:
                z += np.sqrt(parameter.shared) * pm.Normal(f"{name}_common")
            by_task[name] = pm.Deterministic(name, parameter.value(z, pm.math), dims="task")

        for index, link in enumerate(links):  # by number, since a task's name may hold a slash
            values = {name: variable[index] for name, variable in by_task.items()}
            rows = f"checkpoint_{index}"
            model.add_coord(rows, np.arange(len(link.position)))
            position = pm.Data(f"position_{index}", link.position, dims=rows)
            ramps = link.ramps(link.position)
            covariance = (
                link.floor_sd**2
                + values["bend"] ** 2 * (ramps @ ramps.T)
                + values["discrepancy"] ** 2 * link.discrepancy_covariance
                + values["noise"] ** 2 * link.noise_covariance
            )
            mean = link.sigmoid(values, position, pm.math)
            pm.MvNormal(f"accuracy_{index}", mean, covariance, observed=link.accuracy, dims=rows)
    return model
