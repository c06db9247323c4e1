"""A run's plan as the model's coordinates, with a change of plan spliced in from a given point on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.model.features import Points, Scaling, run_points
from bayes_forecast.runs.hero import SCHEDULE_SETTINGS, checked_setting
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import GRID, LearningRate, named_rate
from bayes_forecast.runs.sizing import Sizing, size_and_length

REPLANNABLE = ("total_tokens", *SCHEDULE_SETTINGS)
RATE_FEATURES = ("log_area", "lr", "recent_lr", "slow_lr")
ENDED = 0.995  # a last evaluation often falls a few steps short of the plan
MOST_ADDED_CHECKPOINTS = 200


@dataclass(frozen=True, eq=False)
class Turn:
    """The plan that holds after `tokens`. Its `rate` includes the part of the run already trained."""

    tokens: float
    plan: Mapping[str, Any]
    rate: LearningRate


@dataclass(frozen=True, eq=False)
class Route:
    name: str
    plan: Mapping[str, Any]  # as issued
    size: float  # as the laws see it
    length: float
    rate: LearningRate
    turn: Turn | None = None

    @property
    def current_plan(self) -> Mapping[str, Any]:
        return self.turn.plan if self.turn else self.plan

    @property
    def total(self) -> float:
        return self.current_plan["total_tokens"]

    def share(self, tokens: np.ndarray) -> np.ndarray:
        """Of the run as issued, so that a change of plan does not move the past."""
        return tokens / self.plan["total_tokens"]

    def points(self, scaling: Scaling, tokens: np.ndarray) -> Points:
        """Up to a turn, the coordinates as issued; after it, ones that lead from there to the new plan's end."""
        issued = run_points(scaling, self.name, self.size, self.length, self.rate, self.share(tokens))
        if not self.turn:
            return issued
        turn, length = self.turn, self.length * self.total / self.plan["total_tokens"]
        start = np.array([turn.tokens])
        left = run_points(scaling, self.name, self.size, self.length, self.rate, self.share(start))
        joined = run_points(scaling, self.name, self.size, length, turn.rate, start / self.total)
        later = run_points(scaling, self.name, self.size, length, turn.rate, tokens / self.total)
        to_go = np.clip((self.total - tokens) / (self.total - turn.tokens), 0, 1)
        progress = 1 - to_go * (1 - left.progress)
        gaps = {name: getattr(left, name) - getattr(joined, name) for name in RATE_FEATURES}
        rates = {name: getattr(later, name) + to_go * gap for name, gap in gaps.items()}
        # The schedule is compared with the rungs' along that progress, so a mere cut keeps its likeness to them.
        decay = turn.rate.at(np.interp(GRID, [0, left.progress[0], 1], [0, turn.tokens / self.total, 1]))
        outline = LearningRate(decay, decay).outline
        later = replace(
            later,
            progress=progress,
            log_length=later.log_tokens - np.log(progress),
            outline=outline + to_go[:, None] * (left.outline - outline),
            **{name: values if name == "log_area" else np.maximum(values, 0) for name, values in rates.items()},
        )
        return Points.join([issued, later])[np.arange(len(tokens)) + len(tokens) * (tokens > turn.tokens)]

    def checkpoints(self, planned: np.ndarray) -> np.ndarray:
        """The planned checkpoints, cut or carried on to the end of a changed plan."""
        if not self.turn:
            return planned
        kept = np.sort(planned[planned < self.total])
        last = kept[-1] if len(kept) else self.turn.tokens
        spacing = max(np.median(np.diff(np.sort(planned), prepend=0)), (self.total - last) / MOST_ADDED_CHECKPOINTS)
        return np.r_[kept, np.arange(last + spacing, self.total - spacing / 2, spacing), self.total]

    def replanned(self, tokens: float, changes: Mapping[str, Any]) -> "Route":
        """This route with the changes made from `tokens` on; itself, if they change nothing."""
        changes = {name: checked_setting(name, value) for name, value in changes.items()}
        moved = {name for name, value in changes.items() if not same_setting(value, self.plan[name])}
        if not moved:
            return self
        plan = dict(self.plan)
        if "schedule" in moved:
            plan |= {"final_lr_fraction": np.nan, "decay_fraction": np.nan}
        plan |= changes
        if not 0 < tokens < min(plan["total_tokens"], self.plan["total_tokens"] * (1 + 1e-9)):
            raise InputError(
                f"--replan-from is at {format_count(tokens)} tokens, which is not inside both the issued run of "
                f"{format_count(self.plan['total_tokens'])} and the new one of {format_count(plan['total_tokens'])}. "
                "Give the step at which the new plan takes over."
            )
        if "decay_fraction" in moved and plan["schedule"] != "wsd":
            raise InputError("--decay-fraction belongs to a wsd schedule. Add --schedule wsd, or leave it out.")
        if "schedule" in moved and plan["schedule"] == "other":
            raise InputError("A changed plan needs a schedule of known shape: cosine, linear, wsd or constant.")
        is_named = self.plan["schedule"] and np.array_equal(named_rate(self.plan).decay, self.rate.decay)
        wanted = named_rate(plan) if is_named or moved & set(SCHEDULE_SETTINGS) else self.rate
        return replace(self, turn=Turn(tokens, plan, self._spliced(tokens, plan["total_tokens"], wanted)))

    def _spliced(self, tokens: float, total: float, wanted: LearningRate) -> LearningRate:
        """The rate as trained, then the rest of the wanted decay, stretched to start where the rate stands."""
        before, final = self.share(GRID * total), wanted.decay[-1]
        now, to_fall = np.interp(self.share(np.array(tokens)), GRID, self.rate.decay), wanted.decay - final
        from_here = np.interp(tokens / total, GRID, to_fall)
        after = final + (now - final) * to_fall / from_here if from_here > 1e-9 else np.full_like(GRID, now)
        decay = np.where(GRID * total <= tokens, self.rate.at(before), after)
        warming = np.divide(self.rate.applied, self.rate.decay, out=np.ones_like(GRID), where=self.rate.decay > 0)
        return LearningRate(decay, decay * np.interp(before, GRID, warming))


def same_setting(given: Any, planned: Any) -> bool:
    """Equal up to the rounding in 18T for 18.005T."""
    return given == planned if isinstance(given, str) else bool(np.isclose(given, planned, rtol=1e-3, atol=0))


def routes_of(hero: RunSet, sizing: Sizing) -> dict[str, Route]:
    sizes, lengths = size_and_length(hero, sizing)
    routes = {}
    for index, (name, plan) in enumerate(hero.plans.to_dict("index").items()):
        if pd.isna(plan["total_tokens"]):
            raise InputError(
                f"The saved plan does not say how long {name!r} is, so its log cannot be placed. Run `forecast` on "
                "the saved fit with --total-tokens, and track that."
            )
        routes[name] = Route(name, plan, sizes[index], lengths[index], hero.rate(name))
    return routes
