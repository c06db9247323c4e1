"""Whether to believe a fit: the checks that go with every forecast, `diagnose` and `prior`."""

from bayes_forecast.checks.caveats import FARTHEST_TESTED, hero_warnings, ladder_assumptions
from bayes_forecast.checks.findings import quick_findings, sampler_findings, sampler_ok
from bayes_forecast.checks.plans import plan_notes
from bayes_forecast.checks.predictive import lies_on_one_line
from bayes_forecast.runs.sizing import reach

__all__ = [
    "FARTHEST_TESTED",
    "hero_warnings",
    "ladder_assumptions",
    "lies_on_one_line",
    "plan_notes",
    "quick_findings",
    "reach",
    "sampler_findings",
    "sampler_ok",
]
