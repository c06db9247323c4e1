"""Where a run would end if it were cooled down now, from each of its checkpoints."""

import numpy as np

from bayes_forecast.fitting import Fit
from bayes_forecast.model.error_models import above_floor
from bayes_forecast.model.features import cooled_points
from bayes_forecast.runs.runset import RunSet

DRAWS, CHUNK = 2000, 250
LEVELS = {"cooled_median": 0.5, "cooled_lower_90": 0.05, "cooled_upper_90": 0.95}
RATES = {"lr", "recent_lr", "slow_lr"}


def cooldown_columns(fit: Fit, runs: RunSet) -> dict[str, np.ndarray]:
    """The loss after a linear decay to 0 over a tenth more tokens, by checkpoint.

    There are no columns where nothing is left to forecast, or where a law knows nothing of the learning rate.
    """
    if not runs.has_curves or not all(RATES & set(member.model.law.reads) for member in fit.members):
        return {}
    rng, parts = np.random.default_rng(fit.seed), []
    for member, weight in fit.weighted:
        if count := round(weight * DRAWS):
            points, z = cooled_points(member.model.data.scaling, runs), rng.standard_normal((count, 1))
            # Each fork stands alone, so the covariance between them is never needed.
            views = (member.predict(points[start : start + CHUNK], count) for start in range(0, len(points), CHUNK))
            parts.append(above_floor(member.model, np.hstack([view.mean + z * view.spread for view in views])))
    return dict(zip(LEVELS, np.exp(np.quantile(np.vstack(parts), list(LEVELS.values()), axis=0)), strict=True))
