"""Checkpoints in the coordinates that the law and the error terms use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.model.priors import Z_90
from bayes_forecast.notes import listed
from bayes_forecast.runs.columns import PlanView, parse_range
from bayes_forecast.runs.phases import UNNAMED_MIX, MixChange, mix_changes
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import SLOW_MEMORY, LearningRate
from bayes_forecast.runs.sizing import (
    USUAL_TOKENS_PER_PARAM,
    Sizing,
    log_sparsity,
    size_and_length,
    unique_tokens,
    varies,
)

if TYPE_CHECKING:
    pass

# Derived: the area under a cosine decay to a tenth, whose effective tokens are then its tokens.
USUAL_AREA = 0.55
# Learnt: how fast log loss falls with log compute on a typical ladder of language models.
USUAL_SLOPE = 0.05
# Judgement: the share of its tokens on a new mix at which a run has begun to show it.
MIX_ONSET = 0.001
# Judgement: rungs whose log share on a mix differs by less cannot tell that share from length.
SAME_MIX_SHARE = 0.4
# Judgement: the 90% range for a change of mix that no rung made and the user says nothing of.
UNKNOWN_MIX = (-0.05, 0.05)
# Judgement: fewer repeats than this are the rounding of one epoch.
FEWEST_REPEATS = 0.01

# What a law finds in `x`, besides the plan's numeric columns.
FEATURES = (
    "log_size",
    "log_length",
    "log_tokens",
    "log_area",
    "progress",
    "lr",
    "recent_lr",
    "slow_lr",
)
CONSTANTS = ("lowest_loss", "log_overtraining")
# What the terms of `terms.py` read. Each is 0 where its term does nothing.
SPARSITY_FEATURES = ("sparsity_own", "sparsity_usual")
REPEAT_FEATURES = ("repeats_seen", "repeats_planned", "repeats_log_params", "repeats_log_unique")
TERM_FEATURES = (*SPARSITY_FEATURES, *REPEAT_FEATURES, "mix_shift")


class LadderMix(NamedTuple):
    """A change of data mix that rungs make, with the means of its features at their ends."""

    name: str
    by_tokens: bool  # whether the rungs tell the tokens on it from their length
    onset: float
    log_share: float
    log_tokens: float


@dataclass(frozen=True)
class Scaling:
    """Everything that is scaled to the ladder, which is the empirical Bayes part of the model."""

    sizing: Sizing
    log_size: float  # the ladder's centre
    log_length: float
    typical_loss: float  # the geometric mean of the rungs' last losses: the unit in which laws work
    lowest_loss: float
    noise: float  # the standard deviation of one evaluation's log loss
    has_curves: bool
    slope: float = USUAL_SLOPE  # how fast log loss falls with log compute over the rungs
    sparsity: tuple[float, ...] = ()  # the lowest, mean and highest log sparsity, where known
    mixes: tuple[LadderMix, ...] = ()
    has_repeats: bool = False
    has_variants: bool = False  # whether rungs vary a base run's experts, repeats or mix, or fork

    @property
    def log_overtraining(self) -> float:
        """The log of the ladder's tokens per parameter over the compute-optimal 20."""
        return self.log_length - self.log_size - np.log(USUAL_TOKENS_PER_PARAM)

    @property
    def constants(self) -> np.ndarray:
        """The values of `CONSTANTS`."""
        return np.array([self.lowest_loss / self.typical_loss, self.log_overtraining])

    def with_plans(self, ladder: RunSet) -> Self:
        """Add what the rungs' plans say of sparsity, repeated data and mixes."""
        plans = ladder.plans.to_dict("records")
        _, lengths = size_and_length(ladder, self.sizing)
        mixes = _ladder_mixes(self, plans, lengths)
        unique = [unique_tokens(plan, length) for plan, length in zip(plans, lengths, strict=True)]
        has_repeats = bool((lengths / unique > 1 + FEWEST_REPEATS).any())
        has_forks = (ladder.plans["forked_from"] != "").any()

        sparsity = log_sparsity(ladder.plans)
        summary: tuple[float, ...] = ()
        if np.isfinite(sparsity).all() and self.sizing != "compute":
            summary = (float(sparsity.min()), float(sparsity.mean()), float(sparsity.max()))
        return replace(
            self,
            sparsity=summary,
            mixes=mixes,
            has_repeats=has_repeats,
            has_variants=bool(mixes or has_repeats or has_forks or varies(sparsity)),
        )

    def mix_in_ladder(self, change: MixChange, changes: Sequence[MixChange]) -> str | None:
        """The rungs' name for one of a run's `changes` of mix, if they make it."""
        names = [mix.name for mix in self.mixes]
        if change.name in names:
            return change.name
        one_on_each_side = len(names) == 1 and len({other.name for other in changes}) == 1
        if one_on_each_side and UNNAMED_MIX in (change.name, names[0]):
            return names[0]
        return None


@dataclass(frozen=True, eq=False)
class Points:
    """Checkpoints as the model sees them. Every array has one entry per checkpoint.

    Logs of size and tokens are centred on the ladder, and rates are shares of the peak.
    """

    run: np.ndarray  # checkpoints with one name share a run's own errors
    schedule_shape: np.ndarray  # (points, 10): the run's whole schedule
    log_size: np.ndarray
    log_length: np.ndarray  # planned tokens
    log_tokens: np.ndarray  # tokens seen
    log_area: np.ndarray  # tokens seen, weighted by the learning rate
    progress: np.ndarray
    lr: np.ndarray
    recent_lr: np.ndarray
    slow_lr: np.ndarray
    lr_drop: np.ndarray  # how fast the rate has been falling, now and at most so far
    sparsity_own: np.ndarray  # the log of total over active parameters
    sparsity_usual: np.ndarray  # the value of that at which the law holds as it stands
    repeats_seen: np.ndarray  # passes over the data after the first
    repeats_planned: np.ndarray
    repeats_log_params: np.ndarray  # in billions
    repeats_log_unique: np.ndarray
    mix_shift: np.ndarray  # in log loss, the middle of what mixes and `setting_cost` state
    merged_runs: np.ndarray  # in a very large ladder, how many other runs a row stands for
    # The plan's numeric columns, NaN where a run lacks one.
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    # For each mix that no rung shows, the standard deviation of its effect on log loss.
    stated_mixes: Mapping[str, np.ndarray] = field(default_factory=dict)
    # For each mix that the rungs show, (points, 4): its onset, the log of the tokens on it and of
    # their share, all centred on the ladder; and that last log uncentred.
    learnt_mixes: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.run)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        chosen = {name: getattr(self, name)[rows] for name in _ARRAYS}
        for name in _MAPPINGS:
            chosen[name] = {key: values[rows] for key, values in getattr(self, name).items()}
        return replace(self, **chosen)

    @classmethod
    def join(cls, parts: Sequence[Points]) -> Self:
        """The checkpoints of all parts, in order."""
        joined = {}
        for name in _ARRAYS:
            joined[name] = np.concatenate([getattr(part, name) for part in parts])
        lengths = [len(part) for part in parts]
        return cls(
            **joined,
            columns=_join_mappings([part.columns for part in parts], lengths, np.nan),
            stated_mixes=_join_mappings([part.stated_mixes for part in parts], lengths, 0.0),
            learnt_mixes=_join_mappings([part.learnt_mixes for part in parts], lengths, 0.0),
        )

    @property
    def log_compute(self) -> np.ndarray:
        """The log of each run's planned compute, centred on the ladder."""
        return self.log_size + self.log_length

    @property
    def features(self) -> np.ndarray:
        """The values of `FEATURES`, as `(features, points)`."""
        return self.table(FEATURES)

    def feature(self, name: str) -> np.ndarray:
        """A feature or a column of the plan, NaN if there is none of that name."""
        if name in FEATURES or name in TERM_FEATURES:
            return getattr(self, name)
        return self.columns.get(name, np.full(len(self), np.nan))

    def table(self, names: Iterable[str]) -> np.ndarray:
        """These features, as `(names, points)`."""
        return np.array([self.feature(name) for name in names])

    def with_fresh_data(self) -> Self:
        """The same runs, had they repeated no data."""
        return self._zeroed(REPEAT_FEATURES)

    def without_terms(self) -> Self:
        """The same runs on fresh data, with the ladder's sparsity and mixes."""
        return replace(self._zeroed(TERM_FEATURES), stated_mixes={}, learnt_mixes={})

    def inputs(self, names: Sequence[str], scaling: Scaling) -> SimpleNamespace:
        """The `x` of a law that reads these features, which every run must have."""
        for name in names:
            lacking = dict.fromkeys(self.run[np.isnan(self.feature(name))])
            if lacking and name not in FEATURES:
                raise InputError(
                    f"The law reads x.{name}, and there is no number {name!r} in the plan of "
                    f"{listed(map(repr, lacking))}. Give every rung and hero that column, or use "
                    f"one of {', '.join((*FEATURES, *CONSTANTS))}.",
                    code="missing_feature",
                )
        features = dict(zip(names, self.table(names), strict=True))
        constants = dict(zip(CONSTANTS, scaling.constants, strict=True))
        return SimpleNamespace(**features, **constants)

    def _zeroed(self, names: Iterable[str]) -> Self:
        zeros: dict = dict.fromkeys(names, np.zeros(len(self)))
        return replace(self, **zeros)


_MAPPINGS = ("columns", "stated_mixes", "learnt_mixes")
_ARRAYS = tuple(each.name for each in fields(Points) if each.name not in _MAPPINGS)


def _join_mappings(
    mappings: Sequence[Mapping[str, np.ndarray]], lengths: Sequence[int], fill: float
) -> dict[str, np.ndarray]:
    """Concatenate arrays by key, with `fill` for the parts that lack one."""
    joined: dict[str, np.ndarray] = {}
    start = 0
    for mapping, length in zip(mappings, lengths, strict=True):
        for key, values in mapping.items():
            if key not in joined:
                joined[key] = np.full((sum(lengths), *values.shape[1:]), fill)
            joined[key][start : start + length] = values
        start += length
    return joined


def run_points(
    scaling: Scaling,
    name: str,
    size: float | np.ndarray,
    length: float | np.ndarray,
    rate: LearningRate,
    progress: np.ndarray,
    plan: PlanView | None = None,
) -> Points:
    """One run's checkpoints at these shares of its length.

    Without its `plan`, the run is like the ladder in all else. `size` and `length` may have a value
    per checkpoint, which gives many runs of one name at once.
    """
    ones = np.ones(len(progress))
    log_length = np.log(length) - scaling.log_length
    features = dict.fromkeys((*TERM_FEATURES, "merged_runs"), np.zeros(len(progress)))
    columns: dict[str, np.ndarray] = {}
    stated: dict[str, np.ndarray] = {}
    learnt: dict[str, np.ndarray] = {}
    if plan is not None:
        columns = {key: ones * value for key, value in _numeric_columns(plan).items()}
        features |= _sparsity_features(scaling, plan)
        features |= _repeat_features(plan, size, length, progress)
        features["mix_shift"], stated, learnt = _mix_features(scaling, plan, length * progress)
        if plan.get("setting_cost"):  # a stated shift and spread, as a stated mix has
            low, high = np.log1p(parse_range(plan["setting_cost"]))
            features["mix_shift"] = features["mix_shift"] + (low + high) / 2
            stated[f"setting_cost {plan['setting_cost']}"] = ones * (high - low) / (2 * Z_90)
    return Points(
        run=np.full(len(progress), name, dtype=object),
        schedule_shape=np.tile(rate.shape, (len(progress), 1)),
        log_size=ones * (np.log(size) - scaling.log_size),
        log_length=ones * log_length,
        log_tokens=log_length + np.log(progress),
        log_area=log_length + np.log(rate.area(progress) / USUAL_AREA),
        progress=np.minimum(progress, 1.0),
        lr=rate.at(progress),
        recent_lr=rate.lagged(progress, rate.memory),
        slow_lr=rate.lagged(progress, SLOW_MEMORY),
        lr_drop=rate.drop(progress),
        **{key: ones * value for key, value in features.items()},
        columns=columns,
        stated_mixes=stated,
        learnt_mixes=learnt,
    )


def points_of(scaling: Scaling, runs: RunSet, rows: np.ndarray | None = None) -> Points:
    """The runs' checkpoints, or those at the positions `rows`, in their order."""
    if rows is None:
        rows = np.arange(len(runs.checkpoints))
    sizes, lengths = size_and_length(runs, scaling.sizing)
    progress = runs.progress[rows]
    owner = runs.run_index[rows]
    present = set(owner.tolist()) or {0}

    parts = []
    for index, (name, plan) in enumerate(runs.plans.to_dict("index").items()):
        if index in present:
            shares = progress[owner == index]
            rate = runs.rate(name)
            parts.append(
                run_points(scaling, name, sizes[index], lengths[index], rate, shares, plan)
            )
    by_run = np.argsort(owner, kind="stable")
    return Points.join(parts)[np.argsort(by_run)]


def _numeric_columns(plan: PlanView) -> dict[str, float]:
    """The plan's numbers that a law can name."""
    reserved = {*FEATURES, *CONSTANTS, *TERM_FEATURES}
    columns = {}
    for name, value in plan.items():
        is_number = isinstance(value, int | float) and not np.isnan(value)
        if is_number and name.isidentifier() and name not in reserved:
            columns[name] = value
    return columns


def _sparsity_features(scaling: Scaling, plan: PlanView) -> dict[str, np.ndarray]:
    """The run's log sparsity, and the one at which the law holds as it stands."""
    if not scaling.sparsity:
        return {}
    lowest, mean, highest = scaling.sparsity
    own = np.maximum(np.log(plan.get("total_params", np.nan) / plan.get("params", np.nan)), 0)
    if varies(np.array(scaling.sparsity)):
        return {"sparsity_own": np.nan_to_num(own), "sparsity_usual": np.asarray(mean)}
    # Rungs of one sparsity say nothing of it, so only the distance from their range counts.
    usual = np.clip(own, lowest, highest)
    if np.any(np.abs(own - usual) > 1e-9):
        return {"sparsity_own": own, "sparsity_usual": usual}
    return {}


def _repeat_features(
    plan: PlanView, size: float | np.ndarray, length: float | np.ndarray, progress: np.ndarray
) -> dict[str, np.ndarray]:
    """Passes over the data after the first, so far and in all; and the model's and data's size."""
    unique = unique_tokens(plan, length)  # type: ignore[arg-type]
    most_epochs = length * progress.max(initial=1) / unique
    if not np.any(most_epochs > 1 + FEWEST_REPEATS):
        return {}
    return {
        "repeats_seen": np.maximum(length * progress / unique - 1, 0),
        "repeats_planned": np.maximum(length / unique - 1, 0),
        "repeats_log_params": np.log(size / 1e9),
        "repeats_log_unique": np.log(unique / 1e9),
    }


def _mix_features(
    scaling: Scaling, plan: PlanView, tokens: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return `mix_shift`, `stated_mixes` and `learnt_mixes` for one run at these tokens."""
    changes = mix_changes(plan)
    shift = np.zeros(len(tokens))
    stated: dict[str, np.ndarray] = {}
    shown_by_rungs = []
    for change in changes:
        name_in_ladder = scaling.mix_in_ladder(change, changes)
        if name_in_ladder and not change.effect:
            shown_by_rungs.append(replace(change, name=name_in_ladder))
            continue
        low, high = np.log1p(change.effect or UNKNOWN_MIX)
        so_far = _log_share(_tokens_on(change, tokens) / change.end)
        reached = so_far / _log_share(1 - change.start / change.end)
        if change.effect:
            shift += reached * (low + high) / 2
        stated[change.name] = stated.get(change.name, 0) + reached * (high - low) / (2 * Z_90)

    own = _mix_regressors(scaling, shown_by_rungs, tokens)
    learnt = {}
    for mix in scaling.mixes:
        onset, log_share, log_tokens = own.get(mix.name, np.zeros((3, len(tokens))))
        centred_share = log_share - mix.log_share
        on_mix = centred_share + (log_tokens - mix.log_tokens) if mix.by_tokens else centred_share
        learnt[mix.name] = np.column_stack([onset - mix.onset, on_mix, centred_share, log_share])
    return shift, stated, learnt


def _ladder_mixes(
    scaling: Scaling, plans: Sequence[PlanView], lengths: np.ndarray
) -> tuple[LadderMix, ...]:
    """Each mix that some rung turns to."""
    at_ends: dict[str, np.ndarray] = {}
    for index, plan in enumerate(plans):
        regressors = _mix_regressors(scaling, mix_changes(plan), lengths[[index]])
        for name, values in regressors.items():
            at_ends.setdefault(name, np.zeros((3, len(plans))))
            at_ends[name][:, index] = values[:, 0]
    mixes = []
    for name, values in at_ends.items():
        by_tokens = bool(scaling.has_curves or np.ptp(values[1]) > SAME_MIX_SHARE)
        mixes.append(LadderMix(name, by_tokens, *values.mean(axis=1).tolist()))
    return tuple(mixes)


def _mix_regressors(
    scaling: Scaling, changes: Iterable[MixChange], tokens: np.ndarray
) -> dict[str, np.ndarray]:
    """For each mix, `(3, points)` that are 0 until it begins.

    With s the share of the tokens so far that were of the mix, they are a step 1 - exp(-s / onset),
    log(1 + s / onset), and that step times the log of all tokens.
    """
    shares: dict[str, np.ndarray] = {}
    for change in changes:
        shares[change.name] = shares.get(change.name, 0) + _tokens_on(change, tokens) / tokens
    log_tokens = np.log(tokens) - scaling.log_length
    regressors = {}
    for name, share in shares.items():
        onset = -np.expm1(-share / MIX_ONSET)
        regressors[name] = np.array([onset, _log_share(share), onset * log_tokens])
    return regressors


def _tokens_on(change: MixChange, tokens: np.ndarray) -> np.ndarray:
    return np.clip(tokens, change.start, change.end) - change.start


def _log_share(share: np.ndarray | float) -> np.ndarray:
    return np.log1p(share / MIX_ONSET)
