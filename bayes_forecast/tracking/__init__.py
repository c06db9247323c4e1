"""Track a live run: where it stands, where it will end, and whether it has left its course.

The log is placed along the plan (`inputs`, `placing`, `route`), screened and searched for changes
(`examination`, `screening`, `changes`), and then updates the fit's expectation (`course`, `update`, `refit`).
"""

from bayes_forecast.tracking.result import Tracking
from bayes_forecast.tracking.tracking import track

__all__ = ["Tracking", "track"]
