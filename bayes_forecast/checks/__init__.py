"""The checks and caveats that go with every forecast."""

from bayes_forecast.checks.caveats import FARTHEST_TESTED, hero_warnings, ladder_assumptions, reach
from bayes_forecast.checks.findings import quick_findings, sampler_findings, sampler_ok
from bayes_forecast.checks.predictive import lies_on_one_line

__all__ = [
    "FARTHEST_TESTED",
    "hero_warnings",
    "ladder_assumptions",
    "lies_on_one_line",
    "quick_findings",
    "reach",
    "sampler_findings",
    "sampler_ok",
]
