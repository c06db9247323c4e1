"""Tells from their steps and losses which launches are one run, and in what order."""

from collections.abc import Hashable, Sequence, Set
from dataclasses import replace
from itertools import pairwise

import numpy as np

from bayes_forecast.notes import Note, listed
from bayes_forecast.readers.cleaning import surviving
from bayes_forecast.readers.names import is_model_size, size_in_name
from bayes_forecast.readers.table import Segment, Table

type Curve = tuple[np.ndarray, np.ndarray]  # positions and losses

_MOST_OVERLAP = 0.25  # of the whole span, between launches of one run
_MOST_JUMP = 0.1  # in loss, from one launch to the next
_MOST_RESUMED_JUMP = (
    0.25  # the same, where the steps alone show that the launch was resumed from something
)
_MOST_REPEAT_GAP = 0.02  # in loss, between two attempts at one run


def oldest_first(segments: Sequence[Segment], metric: str) -> list[Segment]:
    """Order launches that carry no dates. W&B lists the newest first, unless the user sorted them."""
    if len(segments) < 2 or any(segment.dated for segment in segments):
        return list(segments)
    launches = [[segment] for segment in segments]
    return [segment for (segment,) in in_order([launches[::-1], launches], metric)]


def are_one_run(segments: Sequence[Segment], metric: str) -> bool:
    """Whether differently named segments take over from one another, in steps and in loss."""
    curves = [
        curve for curve in (_curve([segment], metric) for segment in segments) if len(curve[0])
    ]
    curves.sort(key=lambda curve: curve[0][0])
    if _are_told_apart(segments) or max((len(x) for x, _ in curves), default=0) < 2:
        return False
    overlap = 0.0
    for earlier, later in pairwise(curves):
        overlap += max(0.0, min(earlier[0][-1], later[0][-1]) - later[0][0])
        if later[0][0] == earlier[0][0] or _jump(earlier, later) > _MOST_JUMP:
            return False
    return overlap <= _MOST_OVERLAP * (max(x[-1] for x, _ in curves) - curves[0][0][0])


def part_versions(segments: list[Segment], metrics: list[str], notes: list[Note]) -> list[Segment]:
    """Trainers number or date each launch in a folder, of whatever run. Those that continue no other get a name."""
    versions: dict[str, list[Segment]] = {}
    for segment in segments:
        versions.setdefault(segment.table.version, []).append(segment)
    if len(versions) < 2 or not metrics:
        return segments
    chains: list[list[Segment]] = []
    for version, parts in versions.items():
        steps, trained = steps_of(parts), [chain for chain in chains if len(steps_of(chain)) > 1]
        is_dated = "version_" not in version
        if (
            not is_dated
            and len(steps) < 2
            and any(steps.max(initial=0) <= steps_of(chain)[-1] for chain in trained)
        ):
            notes.append(
                Note(
                    f"Left out {version}, which logged one step only, as validate() does.",
                    "evaluation_only",
                )
            )
            continue
        curve = _curve(parts, metrics[0])
        chain = _resumed(parts[0].table, steps, curve, trained, metrics[0])
        if not chain and is_dated:  # begun again from nothing, a run goes as it did before
            chain = next(
                (chain for chain in reversed(chains) if _repeats(_curve(chain, metrics[0]), curve)),
                [],
            )
        if chain:
            chain += parts
        else:
            chains.append(parts)
    if len(chains) == 1:
        return chains[0]
    names = [f"{chain[0].name}/{chain[0].table.version}".strip("/") for chain in chains]
    notes.append(
        Note(f"Took {listed(names, 12)} as different runs: none continues another.", "split_runs")
    )
    return [
        replace(segment, name=name)
        for name, chain in zip(names, chains, strict=True)
        for segment in chain
    ]


def in_order(orders: list[list[list[Segment]]], metric: str) -> list[list[Segment]]:
    """The likeliest of these orders of launches, unless that by first step abandons fewer points.

    The launch that starts first is the oldest, so a fork is followed even where its parent logged further.
    """
    positions = {id(launch): _curve(launch, metric)[0] for launch in orders[0]}

    def start(launch: list[Segment]) -> float:
        return positions[id(launch)].min(initial=np.inf)

    def merit(order: list[list[Segment]]) -> tuple[bool, int]:
        points = np.concatenate([positions[id(launch)] for launch in order])
        return bool(len(points)) and points[0] == points.min(), int(surviving(points).sum())

    best = max(orders, key=merit)
    return max(best, sorted(best, key=start), key=merit)


def steps_of(segments: Sequence[Segment]) -> np.ndarray:
    """The distinct steps of any series."""
    steps = np.unique(
        np.concatenate([segment.axes.get("step", np.empty(0)) for segment in segments])
    )
    return steps[~np.isnan(steps)]


def begin_apart(histories: Sequence[Sequence[Segment]], metric: str) -> bool:
    """A fork may carry its parent's history, but one run does not begin at one step with different losses."""
    curves = [_curve(history, metric) for history in histories]
    return _conflict({(x[0], float(f"{loss[0]:.4g}")) for x, loss in curves if len(x)})


def _are_told_apart(segments: Sequence[Segment]) -> bool:
    settings = {
        (key, value) for s in segments for key, value in s.extras.items() if value == value != ""
    }
    return (
        any(s.plan or s.table.version or s.table.stands_alone for s in segments)
        or len({size_in_name(segment.name) for segment in segments} - {0}) > 1
        or _conflict(
            {(key, value) for key, value in settings if key == "recipe" or is_model_size(key)}
        )
    )


def _resumed(
    table: Table, steps: np.ndarray, curve: Curve, chains: list[list[Segment]], metric: str
) -> list[Segment]:
    """The chain of launches whose steps and loss this one takes up best, if any."""
    if not len(steps) or (len(steps) > 1 and steps[0] < 1.5 * np.median(np.diff(steps))):
        return []
    jumps = [
        (_jump(_curve(chain, metric), curve), chain)
        for chain in reversed(chains)
        if steps_of(chain)[0] < steps[0]
        and not _conflict(chain[-1].table.architecture | table.architecture)
    ]
    jump, chain = min(jumps, key=lambda pair: pair[0], default=(np.inf, []))
    return chain if jump <= _MOST_RESUMED_JUMP else []


def _conflict(pairs: Set[tuple[Hashable, object]]) -> bool:
    """Whether a key has two values."""
    return len(dict(pairs)) < len(pairs)


def _curve(segments: Sequence[Segment], metric: str) -> Curve:
    """The usable points, by step or else by tokens."""
    positions, losses = [np.empty(0)], [np.empty(0)]
    for segment in segments:
        if metric in segment.metrics and {"step", "tokens"} & set(segment.axes):
            positions.append(segment.axes["step" if "step" in segment.axes else "tokens"])
            losses.append(segment.metrics[metric])
    x, loss = np.concatenate(positions), np.concatenate(losses)
    usable = np.flatnonzero(np.isfinite(x) & np.isfinite(loss) & (loss > 0))
    usable = usable[np.argsort(x[usable], kind="stable")]
    return x[usable], loss[usable]


def _jump(earlier: Curve, later: Curve) -> float:
    """By what share a later curve begins away from an earlier one; the most that passes, if either is empty."""
    (x, loss), (next_x, next_loss) = earlier, later
    if not len(x) or not len(next_x):
        return _MOST_RESUMED_JUMP
    # After a rollback, only the losses before the step gone back to are comparable.
    last = max(np.searchsorted(x, next_x[0]) - 1, 0)
    levels = [np.interp(next_x[0], x, loss)] * int(next_x[0] <= x[-1])
    middle = last // 2
    trend = 1.0
    if 0 < x[middle] < x[last]:
        trend = min(loss[last] / loss[middle], 1) ** (
            np.log(next_x[0] / x[last]) / np.log(x[last] / x[middle])
        )
    return float(np.abs(next_loss[0] / np.array([*levels, trend * loss[last]]) - 1).min())


def _repeats(earlier: Curve, later: Curve) -> bool:
    """Whether two curves agree, over the first half of the steps that they share, or share too few to tell."""
    _, first, second = np.intersect1d(earlier[0], later[0], return_indices=True)
    gaps = np.abs(later[1][second] / earlier[1][first] - 1)
    return len(gaps) < 2 or bool(np.median(gaps[: len(gaps) // 2 + 1]) < _MOST_REPEAT_GAP)
