"""What a running hero has logged, and what its team has declared."""

from dataclasses import dataclass

import pandas as pd

EVENT_KINDS = ("note", "training", "measurement")


@dataclass(frozen=True, eq=False)
class LiveLog:
    """One metric of a live log.

    `rows` has `run` ("" where the log names none), `step` and `tokens` (either may be NaN throughout),
    `loss`, `logged`, and `time` (seconds since the epoch, UTC; NaN where unknown). A row that is `logged` with a NaN or
    infinite loss is a failure of the run; one that is not `logged` is a checkpoint to forecast. `plans` holds whatever
    plan columns the log had, by run, and `reach` the last `step` and `tokens` (either may be NaN) of any of its series.
    """

    rows: pd.DataFrame
    metric: str = "loss"
    notes: tuple[str, ...] = ()
    plans: pd.DataFrame | None = None
    reach: pd.DataFrame | None = None
