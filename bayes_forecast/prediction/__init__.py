"""The one predictive distribution for heroes, and the one step that conditions it on readings.

A forecast is that step with no readings. A change of plan is the same step on the whole new plan.
"""

from bayes_forecast.prediction.cooldown import cooled_columns
from bayes_forecast.prediction.curves import DRAWS, sample_heroes

__all__ = ["DRAWS", "cooled_columns", "sample_heroes"]
