"""Checkpoints in the coordinates that laws and the error model use, and features by name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Self

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.model.priors import Z_90
from bayes_forecast.notes import listed
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.phases import UNNAMED_MIX, MixChange, mix_changes
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import GRID, SLOW_MEMORY, LearningRate
from bayes_forecast.runs.sizing import (
    USUAL_TOKENS_PER_PARAM,
    Sizing,
    log_sparsity,
    size_and_length,
    unique_tokens,
    varies,
)

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

Features = dict[str, np.ndarray | float]  # for a run's checkpoints, or one value for all
USUAL_AREA = (
    0.55  # under a cosine decay to a tenth, so that such a run's effective tokens are its tokens
)
MIX_ONSET = 0.001  # the share of its tokens on a new mix at which a run has begun to show it
SAME_GROWTH = 0.4  # in the log of that share
UNKNOWN_MIX = (
    -0.05,
    0.05,
)  # 90% range for a change of mix that no rung made and the user says nothing of
FEWEST_REPEATS = 0.01  # less is the rounding of one epoch
COOLDOWN = 0.1  # "if we cooled down now" adds this share of the tokens seen


@dataclass(frozen=True)
class Scaling:
    """Everything that is scaled to the ladder. A fit from before a field was added has its default."""

    sizing: Sizing
    log_size: float  # the ladder's centre
    log_length: float
    typical_loss: float  # geometric mean of the rungs' last losses: the unit in which laws work
    lowest_loss: float
    noise: float  # standard deviation of one evaluation's log loss
    has_curves: bool
    slope: float = 0.05  # how fast log loss falls with log compute over the rungs
    sparsity: Sequence[
        float
    ] = ()  # the lowest, mean and highest log sparsity; none where it plays no part
    # Each mix's name; whether the rungs tell tokens on it from their length; and its features' means at their ends.
    mixes: Sequence[tuple[str, bool, float, float, float]] = ()
    has_repeats: bool = False
    has_phases: bool = False
    has_variants: bool = (
        False  # whether rungs vary a base run's experts, repeats or mix, or fork from it
    )

    def __post_init__(self) -> None:
        for name in ("sparsity", "mixes"):  # JSON gives lists
            values = (
                tuple(value) if isinstance(value, list) else value for value in getattr(self, name)
            )
            object.__setattr__(self, name, tuple(values))

    @property
    def log_overtraining(self) -> float:
        return self.log_length - self.log_size - np.log(USUAL_TOKENS_PER_PARAM)

    @property
    def constants(self) -> np.ndarray:
        """The values of `CONSTANTS`."""
        return np.array([self.lowest_loss / self.typical_loss, self.log_overtraining])

    def with_plans(self, ladder: RunSet) -> Self:
        """With what the rungs' plans say of sparsity, repeated data and mixes."""
        plans, sparsity = ladder.plans.to_dict("records"), log_sparsity(ladder.plans)
        lengths = size_and_length(ladder, self.sizing)[1]
        ends: dict[str, np.ndarray] = {}
        for index, (plan, length) in enumerate(zip(plans, lengths, strict=True)):
            for name, values in _learnt_mix_features(
                self, mix_changes(plan), np.array([length])
            ).items():
                ends.setdefault(name, np.zeros((len(values), len(plans))))[:, index] = values[:, 0]
        mixes: list[tuple] = [
            (
                name,
                bool(self.has_curves or np.ptp(values[1]) > SAME_GROWTH),
                *map(float, values.mean(axis=1)),
            )
            for name, values in ends.items()
        ]
        repeats = any(
            length / unique_tokens(plan, length) > 1 + FEWEST_REPEATS
            for plan, length in zip(plans, lengths, strict=True)
        )
        phases, forks = ((ladder.plans[name] != "").any() for name in ("phases", "forked_from"))
        known = np.isfinite(sparsity).all() and self.sizing != "compute"
        return replace(
            self,
            sparsity=[float(summary(sparsity)) for summary in (np.min, np.mean, np.max)]
            if known
            else (),
            mixes=mixes,
            has_repeats=repeats,
            has_phases=bool(phases),
            has_variants=bool(mixes or repeats or forks or varies(sparsity)),
        )

    def mix_in_ladder(self, change: MixChange, changes: Sequence[MixChange]) -> str | None:
        """The rungs' name for this change of a run's mix, if they make it."""
        names = [name for name, *_ in self.mixes]
        if change.name in names:
            return change.name
        is_only = len(names) == len({other.name for other in changes}) == 1
        return names[0] if is_only and UNNAMED_MIX in (change.name, names[0]) else None


@dataclass(frozen=True, eq=False)
class Points:
    """One entry per checkpoint. The logs are centred on the ladder; rates are shares of the peak."""

    run: np.ndarray  # a name; checkpoints of one name share a run's offset and wander
    outline: np.ndarray  # the shape of the run's whole schedule, a row for each checkpoint
    log_size: np.ndarray
    log_length: np.ndarray  # planned tokens
    log_tokens: np.ndarray  # tokens seen
    log_area: np.ndarray  # tokens seen, weighted by the learning rate
    progress: np.ndarray
    lr: np.ndarray
    recent_lr: np.ndarray
    slow_lr: np.ndarray
    # The plan's numeric columns by name, NaN where unknown; and the terms' features, named "term.feature", which
    # are 0 where the term does nothing.
    extra: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.run)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        extra = {name: values[rows] for name, values in self.extra.items()}
        return replace(self, **{name: getattr(self, name)[rows] for name in _ARRAYS}, extra=extra)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        names = dict.fromkeys(name for part in parts for name in part.extra)
        return cls(
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS},
            extra={name: np.concatenate([part.feature(name) for part in parts]) for name in names},
        )

    @classmethod
    def from_features(
        cls, run: np.ndarray, outline: np.ndarray, features: Mapping[str, np.ndarray]
    ) -> Self:
        """The reverse of `table(names)`."""
        extra = {name: values for name, values in features.items() if name not in FEATURES}
        return cls(run, outline, **{name: features[name] for name in FEATURES}, extra=extra)

    @property
    def names(self) -> tuple[str, ...]:
        """Every feature that these points have."""
        return (*FEATURES, *self.extra)

    @property
    def features(self) -> np.ndarray:
        """The values of `FEATURES`, a row each."""
        return self.table(FEATURES)

    def feature(self, name: str) -> np.ndarray:
        if name in FEATURES:
            return getattr(self, name)
        return (
            self.extra[name]
            if name in self.extra
            else np.full(len(self), 0.0 if "." in name else np.nan)
        )

    def table(self, names: Iterable[str]) -> np.ndarray:
        """These features, a row each."""
        return np.array([self.feature(name) for name in names])

    def inputs(self, names: Sequence[str], scaling: Scaling) -> SimpleNamespace:
        """The `x` of a law that asks for these features, which every run must have."""
        for name in names[len(FEATURES) :]:
            if len(lacking := self.run[np.isnan(self.feature(name))]):
                raise InputError(
                    f"The law reads x.{name}, and there is no number {name!r} in the plan of "
                    f"{listed(map(repr, dict.fromkeys(lacking)))}. Give every rung and hero that column, or use one "
                    f"of {', '.join((*FEATURES, *CONSTANTS))}.",
                    code="missing_feature",
                )
        return law_inputs(self.table(names), scaling.constants, names)


_ARRAYS = tuple(field.name for field in fields(Points))[:-1]
FEATURES = _ARRAYS[2:]
CONSTANTS = ("lowest_loss", "log_overtraining")


def law_inputs(
    features: np.ndarray | TensorVariable,
    constants: np.ndarray | TensorVariable,
    names: Sequence[str] = FEATURES,
) -> SimpleNamespace:
    """The `x` that a law's formula receives, from arrays or from PyTensor variables with a row for each name."""
    named = {name: features[i] for i, name in enumerate(names)}
    return SimpleNamespace(**named, **{name: constants[i] for i, name in enumerate(CONSTANTS)})


def run_points(
    scaling: Scaling,
    name: str,
    size: float,
    length: float,
    rate: LearningRate,
    progress: np.ndarray,
    plan: PlanView | None = None,
) -> Points:
    """One run's checkpoints at these shares of its length. Without its `plan`, it is like the ladder in all else."""
    ones = np.ones(len(progress))
    log_length = np.log(length) - scaling.log_length
    points = Points(
        run=np.full(len(progress), name, dtype=object),
        outline=np.tile(rate.shape, (len(progress), 1)),
        log_size=ones * (np.log(size) - scaling.log_size),
        log_length=ones * log_length,
        log_tokens=log_length + np.log(progress),
        log_area=log_length + np.log(rate.area(progress) / USUAL_AREA),
        progress=np.minimum(progress, 1.0),
        lr=rate.at(progress),
        recent_lr=rate.lagged(progress, rate.memory),
        slow_lr=rate.lagged(progress, SLOW_MEMORY),
        extra={
            f"ladder.{has}": ones
            for has in ("repeats", "phases", "variants")
            if getattr(scaling, f"has_{has}")
        },
    )
    if plan is None:
        return points
    extra = {**points.extra, **_column_features(plan)} | _sparsity_features(scaling, plan)
    extra |= _repeat_features(plan, size, length, progress) | _mix_features(
        scaling, plan, length * progress
    )
    if plan.get("phases"):
        fallen = np.maximum.accumulate(
            rate.lagged(GRID, SLOW_MEMORY) - rate.lagged(GRID, rate.memory)
        )
        extra["phases.drop"] = (
            points.slow_lr - points.recent_lr + np.interp(progress, GRID, fallen)
        ) / 2
    return replace(points, extra={key: ones * value for key, value in extra.items()})


def points_of(scaling: Scaling, runs: RunSet, rows: np.ndarray | None = None) -> Points:
    """The runs' checkpoints, or those at the positions `rows`, in their order."""
    rows = np.arange(len(runs.checkpoints)) if rows is None else rows
    sizes, lengths = size_and_length(runs, scaling.sizing)
    progress, owner = runs.progress[rows], runs.run_index[rows]
    present = set(owner.tolist()) or {0}
    parts = [
        run_points(
            scaling,
            name,
            sizes[index],
            lengths[index],
            runs.rate(name),
            progress[owner == index],
            plan,
        )
        for index, (name, plan) in enumerate(runs.plans.to_dict("index").items())
        if index in present
    ]
    return Points.join(parts)[np.argsort(np.argsort(owner, kind="stable"))]


def cooled_points(scaling: Scaling, runs: RunSet) -> Points:
    """For each checkpoint, the end of a fork from it that decays the rate linearly to 0 over `COOLDOWN` more tokens."""
    sizes, lengths = size_and_length(runs, scaling.sizing)
    falling = np.minimum((1 - GRID) * (1 + COOLDOWN) / COOLDOWN, 1)
    fork, end, parts = LearningRate(falling, falling), np.ones(1), []
    for index, (name, plan) in enumerate(runs.plans.to_dict("index").items()):
        rate, progress = runs.rate(name), runs.progress[runs.run_index == index]
        now = run_points(scaling, name, sizes[index], lengths[index], rate, progress, plan)
        log_length, longer = now.log_tokens + np.log1p(COOLDOWN), progress * (1 + COOLDOWN)
        repeats = _repeat_features(plan, sizes[index], lengths[index], longer)
        repeats |= {"repeats.planned": repeats["repeats.seen"]} if repeats else {}
        area = rate.area(progress) + now.lr * progress * COOLDOWN / 2
        recent, slow = (now.lr * fork.lagged(end, memory) for memory in (rate.memory, SLOW_MEMORY))
        extra = {**now.extra, **repeats} | (
            {"phases.drop": slow - recent} if plan["phases"] else {}
        )
        cooled = replace(
            now,
            outline=np.c_[rate.at(longer[:, None] * np.linspace(0.1, 0.9, 9)), 0 * progress],
            log_length=log_length,
            log_tokens=log_length,
            log_area=now.log_length + np.log(area / USUAL_AREA),
            progress=np.ones(len(now)),
            lr=np.zeros(len(now)),
            recent_lr=recent,
            slow_lr=slow,
            extra={key: np.ones(len(now)) * value for key, value in extra.items()},
        )
        parts.append(cooled)
    return Points.join(parts)[np.argsort(np.argsort(runs.run_index, kind="stable"))]


def _column_features(plan: PlanView) -> Features:
    """The plan's numbers that a law can name."""
    numbers = {
        name: value
        for name, value in plan.items()
        if isinstance(value, int | float) and not np.isnan(value)
    }
    return {
        name: value
        for name, value in numbers.items()
        if name.isidentifier() and name not in FEATURES + CONSTANTS
    }


def _sparsity_features(scaling: Scaling, plan: PlanView) -> Features:
    """The run's log sparsity, and the one at which the law holds as it stands."""
    own = np.maximum(np.log(plan.get("total_params", np.nan) / plan.get("params", np.nan)), 0)
    if not scaling.sparsity:
        return {}
    lowest, mean, highest = scaling.sparsity
    if varies(np.array(scaling.sparsity)):
        return {"sparsity.own": np.nan_to_num(own), "sparsity.usual": mean}
    usual = np.clip(own, lowest, highest)
    return (
        {"sparsity.own": own, "sparsity.usual": usual} if np.any(np.abs(own - usual) > 1e-9) else {}
    )


def _repeat_features(plan: PlanView, size: float, length: float, progress: np.ndarray) -> Features:
    """Passes over the data after the first, so far and in all; and the model's and the data's size."""
    unique = unique_tokens(plan, length)
    if not np.any(length * np.maximum(progress.max(initial=1), 1) / unique > 1 + FEWEST_REPEATS):
        return {}
    return {
        "repeats.seen": np.maximum(length * progress / unique - 1, 0),
        "repeats.planned": np.maximum(length / unique - 1, 0),
        "repeats.log_params": np.log(size / 1e9),
        "repeats.log_unique": np.log(unique / 1e9),
    }


def _mix_features(scaling: Scaling, plan: PlanView, tokens: np.ndarray) -> Features:
    """For a mix that the rungs show, its onset and growth. For any other, the stated effect's middle and spread."""
    changes, learnt, features = mix_changes(plan), [], Features()
    for change in changes:
        if not change.effect and (name := scaling.mix_in_ladder(change, changes)):
            learnt.append(replace(change, name=name))
            continue
        low, high = np.log1p(change.effect or UNKNOWN_MIX)
        grown = _growth(_on_mix(change, tokens) / change.end) / _growth(
            1 - change.start / change.end
        )
        features["mix.shift"] = features.get("mix.shift", 0) + grown * (low + high) / 2 * bool(
            change.effect
        )
        key = f"mix.spread.{change.name}"
        features[key] = features.get(key, 0) + grown * (high - low) / (2 * Z_90)
    own = _learnt_mix_features(scaling, learnt, tokens)
    for name, by_tokens, *usual in scaling.mixes:
        onset, share, length = own.get(name, (0, 0, 0))
        features |= {f"mix.onset.{name}": onset - usual[0], f"mix.share.{name}": share - usual[1]}
        features[f"mix.tokens.{name}"] = share - usual[1] + by_tokens * (length - usual[2])
        features[f"mix.grown.{name}"] = share
    return features


def _learnt_mix_features(
    scaling: Scaling, changes: Iterable[MixChange], tokens: np.ndarray
) -> dict[str, np.ndarray]:
    """By mix, rows that are 0 until it begins, and then soon 1, the log of its share and the log of all tokens."""
    shares: dict[str, np.ndarray] = {}
    for change in changes:
        shares[change.name] = shares.get(change.name, 0) + _on_mix(change, tokens) / tokens
    onsets, log_tokens = (
        {name: -np.expm1(-share / MIX_ONSET) for name, share in shares.items()},
        np.log(tokens) - scaling.log_length,
    )
    return {
        name: np.array([onset, _growth(shares[name]), onset * log_tokens])
        for name, onset in onsets.items()
    }


def _on_mix(change: MixChange, tokens: np.ndarray) -> np.ndarray:
    return np.clip(tokens, change.start, change.end) - change.start


def _growth(share: np.ndarray | float) -> np.ndarray:
    return np.log1p(share / MIX_ONSET)
