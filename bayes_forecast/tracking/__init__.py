"""Track a live run: where it stands, where it will end, and whether it has left its curve.

The log is placed along the plan (`alignment`) and searched for `anomalies`. It then moves the
forecast (`update`), from which come the `alarms`, the `standing`, the `tables` and the
`options` of the `result`. `delivery` takes that to the `journal`, the `alerts` and the
`dashboards`.
"""

from bayes_forecast.tracking.result import Tracking, future_draws
from bayes_forecast.tracking.tracking import track

__all__ = ["Tracking", "future_draws", "track"]
