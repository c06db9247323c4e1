"""A launch is one stretch of a run. Steps and losses tell which are one run, and in what order."""

from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Literal, NamedTuple

import numpy as np

from bayes_forecast.notes import Note, listed
from bayes_forecast.readers.names import is_model_size, size_in_name
from bayes_forecast.readers.table import Table
from bayes_forecast.runs.columns import Plan

# Judgements, all of them.
_MOST_OVERLAP = 0.25  # of the whole span, between differently named launches of one run
_MOST_JUMP = 0.1  # in loss, from one such launch to the next
_MOST_RESUMED_JUMP = 0.25  # the same, where the steps alone show that a launch was resumed
_MOST_REPEAT_GAP = 0.02  # in loss, between two attempts at one run
_RESUMED_AFTER = 1.5  # logging intervals, past which a launch's first step is not a beginning


@dataclass(frozen=True, eq=False)
class Launch:
    """One stretch of one run, as numbers in the order of writing, but not yet cleaned."""

    name: str  # "" where the source names none
    table: Table
    rows: np.ndarray
    axes: dict[str, np.ndarray]  # those of `names.AXES` that the source has, and any `rank`
    metrics: dict[str, np.ndarray]  # NaN is not logged; see `table.LOGGED_NAN`
    version: str = ""
    is_dated: bool = True  # whether the source lists its launches oldest first
    blanks: Literal["other series", "gaps", "checkpoints"] = "other series"  # what they stand for
    plan: Plan = field(default_factory=dict)  # from columns
    extras: Plan = field(default_factory=dict)  # from the user's own columns
    densest: dict[str, np.ndarray] = field(default_factory=dict)  # one series, and its rows
    reach: dict[str, float] = field(default_factory=dict)  # the last step, tokens and time
    perplexities: frozenset[str] = frozenset()  # the metrics whose names say that they are
    step_name: str = ""  # the column that was taken for the step unasked
    has_wandb_step: bool = False  # if so, it may count calls to `log`
    repeats: str | None = None  # the user's choice among several values of one checkpoint

    def has(self, metric: str) -> bool:
        return self.count(metric) > 0

    def count(self, metric: str) -> int:
        return int(np.sum(~np.isnan(self.metrics.get(metric, []))))


class _Curve(NamedTuple):
    positions: np.ndarray
    losses: np.ndarray


def by_run(launches: Iterable[Launch]) -> dict[str, list[Launch]]:
    runs: dict[str, list[Launch]] = {}
    for launch in launches:
        runs.setdefault(launch.name, []).append(launch)
    return runs


def steps_of(launches: Sequence[Launch]) -> np.ndarray:
    """The distinct steps of any series."""
    steps = np.concatenate([launch.axes.get("step", np.empty(0)) for launch in launches])
    return np.unique(steps[~np.isnan(steps)])


def oldest_first(launches: Sequence[Launch], metric: str) -> list[Launch]:
    """Order launches that carry no dates. W&B lists the newest first, unless told otherwise."""
    if len(launches) < 2 or any(launch.is_dated for launch in launches):
        return list(launches)
    alone = [[launch] for launch in launches]
    return in_order([alone[::-1], alone], metric)


def in_order(orders: list[list[list[Launch]]], metric: str) -> list[Launch]:
    """The likeliest of these orders of groups, unless that by first step replays fewer points.

    The group that starts first is the oldest, so a fork is followed even where its parent logged
    further.
    """
    positions = {id(group): _curve(group, metric).positions for group in orders[0]}

    def start(group: list[Launch]) -> float:
        return positions[id(group)].min(initial=np.inf)

    def merit(order: list[list[Launch]]) -> tuple[bool, int]:
        points = np.concatenate([positions[id(group)] for group in order])
        lowest_later = np.minimum.accumulate(np.append(points, np.inf)[::-1])[::-1][1:]
        starts_first = bool(len(points)) and points[0] == points.min()
        return starts_first, int(np.sum(points < lowest_later))

    best = max(orders, key=merit)
    best = max(best, sorted(best, key=start), key=merit)
    return list(chain.from_iterable(best))


def are_one_run(launches: Sequence[Launch], metric: str) -> bool:
    """Whether differently named launches take over from one another, in steps and in loss."""
    if _are_told_apart(launches):
        return False
    curves = [_curve([launch], metric) for launch in launches]
    curves = [curve for curve in curves if len(curve.positions)]
    curves.sort(key=lambda curve: curve.positions[0])
    if all(len(curve.positions) < 2 for curve in curves):
        return False
    overlap = 0.0
    for earlier, later in pairwise(curves):
        start = later.positions[0]
        if start == earlier.positions[0] or _jump(earlier, later) > _MOST_JUMP:
            return False
        overlap += max(0.0, min(earlier.positions[-1], later.positions[-1]) - start)
    span = max(curve.positions[-1] for curve in curves) - curves[0].positions[0]
    return overlap <= _MOST_OVERLAP * span


def begin_apart(histories: Iterable[Sequence[Launch]], metric: str) -> bool:
    """A fork may carry its parent's history, but one run does not begin with two losses."""
    beginnings = set()
    for history in histories:
        curve = _curve(history, metric)
        if len(curve.positions):
            beginnings.add((curve.positions[0], f"{curve.losses[0]:.4g}"))
    return _conflict(beginnings)


def part_versions(
    launches: list[Launch], metric: str, notes: list[Note]
) -> tuple[list[Launch], list[Launch]]:
    """Launches of one name are one run only if they continue each other; the others get names.

    Returns the launches of runs, and those that only evaluated a run afterwards.
    """
    versions: dict[str, list[Launch]] = {}
    for launch in _with_trials_apart(oldest_first(launches, metric)):
        versions.setdefault(launch.version, []).append(launch)
    if len(versions) < 2 or not metric:
        return launches, []
    runs: list[list[Launch]] = []
    evaluations = []
    for version, parts in versions.items():
        is_numbered = "version_" in version
        if is_numbered and _only_evaluates(parts, runs):
            evaluations += parts
            continue
        run = _resumed(parts, runs, metric)
        if not run and not is_numbered:
            run = next((run for run in reversed(runs) if _goes_with(run, parts, metric)), [])
        if run:
            run += parts
        else:
            runs.append(parts)
    if len(runs) == 1:
        return runs[0], evaluations
    names = [f"{run[0].name}/{run[0].version}".strip("/") for run in runs]
    text = f"Took {listed(names, 12)} as different runs: none continues another."
    notes.append(Note(text, "split_runs"))
    renamed = []
    for name, run in zip(names, runs, strict=True):
        renamed += [replace(launch, name=name) for launch in run]
    return renamed, evaluations


def _with_trials_apart(launches: list[Launch]) -> list[Launch]:
    """In one folder, a file that begins the run again and stops short is a version of its own."""
    if len({launch.table.origin for launch in launches}) < 2:
        return launches
    if any(launch.version or launch.table.restarts for launch in launches):
        return launches
    groups = [[launches[0]]]
    for launch in launches[1:]:
        own = [earlier for earlier in groups[-1] if earlier.table.rank == launch.table.rank]
        if _begins_again_and_stops_short(own, [launch]):
            groups.append([])
        groups[-1].append(launch)
    if len(groups) == 1:
        return launches
    numbered = []
    for number, group in enumerate(groups, 1):
        numbered += [replace(launch, version=f"launch {number}") for launch in group]
    return numbered


def _begins_again_and_stops_short(earlier: list[Launch], later: list[Launch]) -> bool:
    for before, after in _shared_series(earlier, later):
        if len(after) > 1 and before[0] in after and after[-1] < before[-1]:
            return True
    return False


def _shared_series(earlier: list[Launch], later: list[Launch]) -> list[tuple[np.ndarray, ...]]:
    """The steps before and after, of each series that both logged."""
    before = _steps_by_series(earlier)
    after = _steps_by_series(later)
    return [(before[name], after[name]) for name in before if name in after]


def _steps_by_series(launches: list[Launch]) -> dict[str, np.ndarray]:
    found: dict[str, list[np.ndarray]] = {}
    for launch in launches:
        steps = launch.axes.get("step", np.full(len(launch.rows), np.nan))
        filled = {name: ~np.isnan(values) for name, values in launch.metrics.items()}
        for name, is_filled in (launch.densest | filled).items():
            own = steps[is_filled & ~np.isnan(steps)]
            if len(own):
                found.setdefault(name, []).append(own)
    return {name: np.unique(np.concatenate(pieces)) for name, pieces in found.items()}


def _only_evaluates(parts: list[Launch], runs: list[list[Launch]]) -> bool:
    steps = steps_of(parts)
    trained = [done for done in map(steps_of, runs) if len(done) > 1]
    return len(steps) < 2 and any(steps.max(initial=0) <= done[-1] for done in trained)


def _resumed(parts: list[Launch], runs: list[list[Launch]], metric: str) -> list[Launch]:
    """The run whose steps and loss these launches take up best, if any."""
    steps = steps_of(parts)
    if not len(steps):
        return []
    if len(steps) > 1 and steps[0] < _RESUMED_AFTER * np.median(np.diff(steps)):
        return []
    best: list[Launch] = []
    least_jump = _MOST_RESUMED_JUMP
    for run in runs:
        began = steps_of(run).min(initial=np.inf)
        if began >= steps[0] or _differ_in_size(run, parts):
            continue
        jump = _jump(_curve(run, metric), _curve(parts, metric))
        if jump <= least_jump:
            best = run
            least_jump = jump
    return best


def _goes_with(run: list[Launch], parts: list[Launch], metric: str) -> bool:
    """Whether launches from the start are another writer's, or go over all of the run again."""
    shared = _shared_series(run, parts)
    if _differ_in_size(run, parts) or any(after[-1] < before[-1] for before, after in shared):
        return False
    earlier = _curve(run, metric)
    later = _curve(parts, metric)
    if len(earlier.positions) < 2 or not len(later.positions):
        return True
    first_half = slice(len(earlier.positions) // 2 + 1)
    again = np.interp(earlier.positions[first_half], later.positions, later.losses)
    return bool(np.median(np.abs(again / earlier.losses[first_half] - 1)) < _MOST_REPEAT_GAP)


def _differ_in_size(run: list[Launch], parts: list[Launch]) -> bool:
    tables = (run[-1].table, parts[0].table)
    sizes = {table.stated.get("params") for table in tables} - {None}
    return len(sizes) > 1 or _conflict(tables[0].architecture | tables[1].architecture)


def _are_told_apart(launches: Sequence[Launch]) -> bool:
    settings = set()
    for launch in launches:
        if launch.plan or launch.version or launch.table.stands_alone:
            return True
        for key, value in launch.extras.items():
            is_known = value != "" and not (isinstance(value, float) and np.isnan(value))
            if is_known and (key == "recipe" or is_model_size(key)):
                settings.add((key, value))
    sizes_in_names = {size_in_name(launch.name) for launch in launches} - {0}
    return len(sizes_in_names) > 1 or _conflict(settings)


def _conflict(pairs: Set[tuple[Hashable, object]]) -> bool:
    """Whether a key has two values."""
    return len(dict(pairs)) < len(pairs)


def _curve(launches: Sequence[Launch], metric: str) -> _Curve:
    """The usable points, in order of step or else of tokens."""
    all_positions = [np.empty(0)]
    all_losses = [np.empty(0)]
    for launch in launches:
        axis = launch.axes.get("step", launch.axes.get("tokens"))
        if metric in launch.metrics and axis is not None:
            all_positions.append(axis)
            all_losses.append(launch.metrics[metric])
    positions = np.concatenate(all_positions)
    losses = np.concatenate(all_losses)
    usable = np.flatnonzero(np.isfinite(positions) & np.isfinite(losses) & (losses > 0))
    usable = usable[np.argsort(positions[usable], kind="stable")]
    return _Curve(positions[usable], losses[usable])


def _jump(earlier: _Curve, later: _Curve) -> float:
    """The share by which a later curve begins away from an earlier one, or from its power law."""
    if not len(earlier.positions) or not len(later.positions):
        return _MOST_RESUMED_JUMP
    positions, losses = earlier
    start = later.positions[0]
    # After a rollback, only the losses before the step gone back to are comparable.
    last = max(int(np.searchsorted(positions, start)) - 1, 0)
    middle = last // 2
    trend = 1.0
    if 0 < positions[middle] < positions[last]:
        distance = np.log(start / positions[last]) / np.log(positions[last] / positions[middle])
        trend = min(losses[last] / losses[middle], 1) ** distance
    expected = [trend * losses[last]]
    if start <= positions[-1]:
        expected.append(np.interp(start, positions, losses))
    return float(np.abs(later.losses[0] / np.array(expected) - 1).min())
