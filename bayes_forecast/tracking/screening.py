"""What shows in a log without any model: NaN, large spikes and divergence. Quick on a million rows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

Kind = Literal["shift", "drift", "spike", "nan", "divergence"]

BASELINE_ROWS, NOISE_ROWS = 9, 200
SMALLEST_RISE = 0.01  # in log loss
SPIKE_SIGMAS = 7.0  # high, because a dense log gives noise very many chances
DIVERGED = 0.1  # a loss this far above its best has lost most of what scaling up bought


@dataclass(frozen=True)
class Episode:
    """Positions among a run's evaluations."""

    kind: Kind
    start: int
    noticed: int
    end: int | None = None  # the first evaluation that is back on course
    size: float = np.nan  # in log loss


def failures(loss: np.ndarray) -> list[Episode]:
    """Each stretch of evaluations that are NaN or infinite."""
    edges = np.flatnonzero(np.diff(np.r_[False, ~np.isfinite(loss), False]))
    return [Episode("nan", start, start, end if end < len(loss) else None) for start, end in edges.reshape(-1, 2)]


def rises(log_loss: np.ndarray, longest: int) -> list[Episode]:
    """Jumps above the level just before. One of more than `longest` evaluations may have others inside it."""
    baseline = pd.Series(log_loss).rolling(BASELINE_ROWS, min_periods=1).median().shift().to_numpy()
    margin = _margin(log_loss)
    found: list[Episode] = []
    clear = 0
    for start in np.flatnonzero(log_loss > baseline + margin).tolist():
        if start >= clear:
            end = _first_below(log_loss, start, baseline[start] + margin[start] / 2)
            stop = len(log_loss) if end is None else end
            found.append(Episode("spike", start, start, end, log_loss[start:stop].max() - baseline[start]))
            clear = stop if stop - start <= longest else start + BASELINE_ROWS
    return found


def divergence(log_loss: np.ndarray, since: int) -> Episode | None:
    """Whether the last two evaluations are far above the best level since position `since`."""
    values = log_loss[since:]
    if len(values) < 3:
        return None
    best = np.minimum.accumulate(pd.Series(values).rolling(BASELINE_ROWS, min_periods=1).median().to_numpy())
    margin = np.minimum.accumulate(_margin(log_loss)[since:][::-1])[::-1].clip(max=DIVERGED)
    above = values - best
    start = np.flatnonzero(above <= margin)[-1] + 1
    far = np.flatnonzero(above[start:] > DIVERGED + margin[start - 1]) + start
    # A loss that has come halfway down from its peak is a spike on the mend.
    if len(far) < 2 or far[-2] < len(values) - 2 or above[-2:].max() < above[start:].max() / 2:
        return None
    return Episode("divergence", since + start, since + far[1], None, above[-1])


def _margin(log_loss: np.ndarray) -> np.ndarray:
    """How far noise alone could lift each evaluation, judged from those before it."""
    bends = pd.Series(log_loss).diff().diff().abs()
    noise = 1.48 / np.sqrt(6) * bends.rolling(NOISE_ROWS, min_periods=BASELINE_ROWS).median().shift()
    return np.maximum(SPIKE_SIGMAS * noise, SMALLEST_RISE).fillna(DIVERGED).to_numpy()


def _first_below(values: np.ndarray, start: int, level: float) -> int | None:
    reach = 64
    while not (below := values[start : start + reach] < level).any():
        if start + reach >= len(values):
            return None
        reach *= 8
    return start + int(below.argmax())
