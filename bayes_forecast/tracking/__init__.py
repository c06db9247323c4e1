"""Track a live run: where it stands, where it will end, and whether it has left its course.

The log is placed along the plan (`alignment`, `run_plan`) and searched for `anomalies` against its own `noise`. It
then moves the `prior_curve` (`update`), from which come the `alarms`, the result (`tracking`) and its
`sentences`.
"""

from bayes_forecast.tracking.tracking import Tracking, future_draws, track

__all__ = ["Tracking", "future_draws", "track"]
