"""Many metrics at once: each is fitted by itself, and their mean allows for how they move together."""

from bayes_forecast.analysis.metrics.fitting import fit_metrics
from bayes_forecast.analysis.metrics.forecasting import MetricsForecast, forecast_metrics
from bayes_forecast.analysis.metrics.tracking import MetricsTracking, track_metrics
from bayes_forecast.posterior.metrics_fit import MetricsFit

__all__ = ["MetricsFit", "MetricsForecast", "MetricsTracking", "fit_metrics", "forecast_metrics", "track_metrics"]
