"""Whether to believe a fit, and what a model expects before one."""

from bayes_forecast.analysis.diagnose.diagnosis import Diagnosis, diagnose
from bayes_forecast.analysis.diagnose.prior import PriorPredictive, prior_predictive

__all__ = ["Diagnosis", "PriorPredictive", "diagnose", "prior_predictive"]
