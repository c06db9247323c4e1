"""Credible intervals for a pretraining run's loss, from a ladder of small runs.

The names in `__all__` are the public API; every module below this one is private.
"""

from importlib import import_module
from typing import Any

# Imported on first use, so that `--help` does not wait for pandas.
_HOMES = {
    "errors": ["InputError"],
    "readers": ["read_ladder"],
    "runs.runset": ["Ladder"],
    "model.catalogue": ["list_models", "load_model"],
    "model.laws": ["register_law"],
    "model.variant": ["Variant"],
    "posterior.fit": ["Fit"],
    "analysis.fitting": ["fit"],
    "analysis.loading": ["load"],
    "analysis.forecast": ["Forecast", "forecast"],
    "analysis.diagnose": ["Diagnosis", "PriorPredictive", "diagnose", "prior_predictive"],
    "analysis.compare": ["Comparison", "compare"],
    "analysis.track": ["Tracking", "track"],
    "analysis.decisions.allocate": ["Allocation", "allocate"],
    "analysis.decisions.target": ["Target", "target"],
    "analysis.decisions.speedup": ["Speedup", "speedup"],
    "analysis.decisions.next_rung": ["NextRung", "next_rung"],
    "analysis.metrics": [
        "MetricsFit",
        "MetricsForecast",
        "MetricsTracking",
        "fit_metrics",
        "forecast_metrics",
        "track_metrics",
    ],
    "presentation.outputs": ["plot", "save"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("bayes-forecast")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
