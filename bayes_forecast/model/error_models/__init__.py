"""Error models: what the law misses. A version is frozen with its constants once a release has saved fits with it."""

from bayes_forecast.model.error_models.base import ErrorModel, ErrorSettings, gaussian_draws
from bayes_forecast.model.error_models.prediction import Predictive, above_floor
from bayes_forecast.model.error_models.v1 import ErrorsV1
from bayes_forecast.model.error_models.v2 import ErrorsV2

__all__ = ["VERSIONS", "ErrorModel", "ErrorSettings", "Predictive", "above_floor", "gaussian_draws"]

VERSIONS: dict[int, type[ErrorModel]] = {1: ErrorsV1, 2: ErrorsV2}
