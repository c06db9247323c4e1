"""Which points stand when a run was restarted, rolled back or spread over several launches."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from bayes_forecast.readers.log import Segment

_MOST_OVERLAP = 0.25  # of the whole span, between launches of one run
_MOST_JUMP = 0.1  # in loss, from one launch to the next


def surviving(positions: np.ndarray) -> np.ndarray:
    """Of points in write order, those that no later point went back to, or behind."""
    later = np.append(np.minimum.accumulate(positions[::-1])[::-1][1:], np.inf)
    return positions < later


def resumed_at(last: float, since: np.ndarray) -> float:
    """Where a restart that has not yet logged the metric again began, or infinity if there is none.

    `last` is the metric's last position, and `since` those of everything written after it. One stray
    position does not count, as an evaluation may report late.
    """
    behind = since[np.argmax(since < last) :] if len(since) else since
    is_replay = len(behind) > 1 and behind[0] < behind[-1] < last and (np.diff(behind) >= 0).all()
    return float(behind[0]) if is_replay else np.inf


def is_shuffled(positions: np.ndarray) -> bool:
    """Whether a table's rows were reordered. Restarts go back now and then, and repeat steps."""
    backwards = int((np.diff(positions) < 0).sum())
    if backwards and (np.diff(positions) <= 0).all():
        return True
    return backwards >= max(2, len(positions) / 4) and len(np.unique(positions)) > 0.9 * len(positions)


def oldest_first(segments: Sequence[Segment], metric: str) -> list[Segment]:
    """Order launches that carry no dates. W&B lists the newest first, unless the user sorted them."""
    if len(segments) < 2 or any(segment.dated for segment in segments):
        return list(segments)
    curves = {segment: _curve(segment, metric)[0] for segment in segments}

    def kept(order: list[Segment]) -> int:
        return int(surviving(np.concatenate([curves[segment] for segment in order])).sum())

    listed = max(list(segments)[::-1], list(segments), key=kept)
    by_start = sorted(listed, key=lambda segment: curves[segment].min(initial=np.inf))
    return listed if kept(listed) >= kept(by_start) else by_start


def are_one_run(segments: Sequence[Segment], metric: str) -> bool:
    """Whether differently named segments take over from one another, in steps and in loss."""
    curves = [curve for segment in segments if len((curve := _curve(segment, metric))[0])]
    curves.sort(key=lambda curve: curve[0][0])
    if any(segment.plan for segment in segments) or max((len(x) for x, _ in curves), default=0) < 2:
        return False
    overlap = 0.0
    for (x, loss), (next_x, next_loss) in pairwise(curves):
        overlap += max(0.0, min(x[-1], next_x[-1]) - next_x[0])
        # After a rollback, only the losses before the step gone back to are comparable.
        levels = np.array([np.interp(next_x[0], x, loss), loss[np.searchsorted(x, next_x[0]) - 1]])
        if next_x[0] == x[0] or np.abs(next_loss[0] / levels - 1).min() > _MOST_JUMP:
            return False
    return overlap <= _MOST_OVERLAP * (max(x[-1] for x, _ in curves) - curves[0][0][0])


def _curve(segment: Segment, metric: str) -> tuple[np.ndarray, np.ndarray]:
    positions = segment.axes.get("step", segment.axes.get("tokens"))
    if positions is None or metric not in segment.metrics:
        return np.empty(0), np.empty(0)
    loss = segment.metrics[metric]
    usable = np.flatnonzero(np.isfinite(positions) & np.isfinite(loss) & (loss > 0))
    usable = usable[np.argsort(positions[usable], kind="stable")]
    return positions[usable], loss[usable]
