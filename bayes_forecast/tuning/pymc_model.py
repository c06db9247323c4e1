"""A sweep's model as PyMC users read it. `SweepModel.log_density` has to agree with it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_forecast.inference.pymc_model import declare_priors
from bayes_forecast.tuning.model import (
    LEVEL_SPREAD,
    STRAY_FAILURES,
    TREND_TERMS,
    SweepModel,
    bowl,
    past_the_cliff,
    run_variance,
)


def pymc_model(model: SweepModel) -> pm.Model:
    """Each trend is a variable over `scale`. The runs' `excess` and `diverged` are observed."""
    runs = model.sweep.runs
    healthy = np.flatnonzero(~model.diverged)
    coords = {
        "scale": list(model.sweep.scales.index),
        "run": list(runs.index),
        "healthy_run": list(runs.index[healthy]),
    }
    with pm.Model(coords=coords) as built:
        values = declare_priors(model.prior)
        by_run = {}
        for name in model.trends:
            centre, size, tokens = (values[f"{name}_{term}"] for term in TREND_TERMS)
            power_law = centre + size * model.places[:, 0] + tokens * model.places[:, 1]
            departure = model.factors[name] @ pm.Normal(f"{name}_z", dims="scale")
            by_run[name] = pm.Deterministic(name, power_law + departure, dims="scale")[model.scale]

        best_rate = by_run["rate"] + values.get("rate_batch_exponent", 0.0) * model.batch
        offset = model.rate - best_rate
        mean = pm.Normal("level", 0, LEVEL_SPREAD, dims="scale")[model.scale]
        mean += 2 ** by_run["rate_curvature"] * bowl(offset, values["rate_skew"], pt)
        if "batch" in by_run:
            height = bowl(model.batch - by_run["batch"], values["batch_skew"], pt)
            mean += 2 ** by_run["batch_curvature"] * height
        excess = model.excess[healthy]
        spread = pt.sqrt(run_variance(values["noise"], values["misfit"], excess))
        pm.Normal("excess", mean[healthy], spread, observed=excess, dims="healthy_run")

        past = past_the_cliff(offset, by_run["cliff"], values["cliff_width"], pt)
        risk = STRAY_FAILURES + (1 - STRAY_FAILURES) * past
        pm.Bernoulli("diverged", risk, observed=model.diverged, dims="run")
    return built
