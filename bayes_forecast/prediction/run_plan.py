"""One run's plan, and changes to it.

A changed plan is the whole new plan: the phases so far, and then the new ones. The model sees it
exactly as if it had been planned so from the start, and so gives one answer however it is asked.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_forecast.errors import InputError, option
from bayes_forecast.formatting import format_count
from bayes_forecast.model.features import Points, Scaling, run_points
from bayes_forecast.runs.columns import Plan, PlanView, checked_setting
from bayes_forecast.runs.hero import SCHEDULE_SETTINGS
from bayes_forecast.runs.phases import (
    Phase,
    cut,
    mix_changes,
    parse_phases,
    phases_of,
    rate_of,
    require_plausible_rate,
    settled_phases,
    stated_phases,
    with_phases,
)
from bayes_forecast.runs.runset import RunSet, complete_columns
from bayes_forecast.runs.schedules import GRID, LearningRate
from bayes_forecast.runs.sizing import Sizing, size_and_length

REPLANNABLE = ("total_tokens", *SCHEDULE_SETTINGS)
FIXED = ("params", "total_params", "unique_tokens", "peak_lr")  # another value means another run
COOLDOWN = 0.1  # "cool down now" adds this share of the tokens seen; a judgement
ENDED = 0.995  # a judgement: a last evaluation often falls a few steps short of the plan
SAME_RATE = 0.005  # of the peak; a judgement
PIECES = 20  # straight ones that stand for the rest of a named schedule
MOST_ADDED_CHECKPOINTS = 200


@dataclass(frozen=True, eq=False)
class PlanChange:
    """The whole run in phases, as it stands now. It leaves the issued plan at `tokens`."""

    tokens: float
    plan: PlanView
    stated: PlanView  # the change in the user's own terms

    @cached_property
    def rate(self) -> LearningRate:
        return rate_of(self.plan)


@dataclass(frozen=True, eq=False)
class RunPlan:
    """A run as it was `issued`, with its `size` and `length` as the laws see them."""

    name: str
    issued: PlanView
    size: float
    length: float
    rate: LearningRate
    change: PlanChange | None = None

    @property
    def current(self) -> PlanView:
        return self.change.plan if self.change else self.issued

    @property
    def current_rate(self) -> LearningRate:
        return self.change.rate if self.change else self.rate

    @property
    def total(self) -> float:
        """The run's tokens, as the plan stands."""
        return self.current["total_tokens"]

    @property
    def as_issued(self) -> Self:
        return replace(self, change=None)

    @property
    def as_issued_until(self) -> float:
        return self.change.tokens if self.change else np.inf

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        """The plan as it stands, however its schedule was given."""
        return phases_of(self.current, self.current_rate)

    @cached_property
    def phase_starts(self) -> list[tuple[float, str, str]]:
        """The tokens, the kind and the mix wherever the plan turns to another kind or mix."""
        kinds = {}
        for before, phase in pairwise(stated_phases(self.current)):
            if before.kind not in (phase.kind, "warmup"):
                kinds[before.until] = phase.kind
        mixes = {mix.start: mix.name for mix in mix_changes(self.current) if mix.start > 0}
        return [(at, kinds.get(at, ""), mixes.get(at, "")) for at in sorted(kinds | mixes)]

    def share(self, tokens: ArrayLike) -> np.ndarray:
        """Tokens as a share of the issued run, which a change of plan does not move."""
        return np.asarray(tokens) / self.issued["total_tokens"]

    def points(self, scaling: Scaling, tokens: np.ndarray) -> Points:
        """The model's coordinates after these tokens of the plan as it stands."""
        return self.points_at(scaling, tokens / self.total)

    def points_at(self, scaling: Scaling, progress: np.ndarray) -> Points:
        """The model's coordinates at these shares of the plan as it stands."""
        growth = float(self.share(self.total)) if self.change else 1.0
        # A ladder of compute alone splits any run's compute evenly between size and tokens.
        size_growth = np.sqrt(growth) if scaling.sizing == "compute" else 1.0
        size = self.size * size_growth
        length = self.length * growth / size_growth
        rate = self.current_rate
        return run_points(scaling, self.name, size, length, rate, progress, self.current)

    def at_checkpoints(self, tokens: np.ndarray) -> RunSet:
        """The plan as it stands, as a set of one run."""
        plans = pd.DataFrame([self.current], index=[self.name])
        rows = pd.DataFrame({"run": self.name, "tokens": tokens})
        return RunSet(*complete_columns(plans, rows), given_rates={self.name: self.rate})

    def checkpoints(self, planned: np.ndarray) -> np.ndarray:
        """The planned checkpoints in tokens, cut or carried on to the end of a changed plan."""
        kept = np.sort(planned[planned < self.total])
        last = kept[-1] if len(kept) else self.as_issued_until
        usual_spacing = np.median(np.diff(np.sort(planned), prepend=0))
        spacing = max(usual_spacing, (self.total - last) / MOST_ADDED_CHECKPOINTS)
        added = np.arange(last + spacing, self.total - spacing / 2, spacing)
        return np.r_[kept, added, self.total]

    def cooled_from(self, tokens: float) -> Self:
        """The plan with a linear decay to 0 from `tokens`, over `COOLDOWN` more of them."""
        phases = (*cut(self.phases, tokens), Phase("decay", (1 + COOLDOWN) * tokens, 0.0))
        return self._changed(tokens, with_phases(self.current, phases, as_table=False), {})

    def changed_from(self, tokens: float, changes: PlanView, batch_tokens: float) -> Self:
        """The plan with these settings or phases from `tokens` on; itself, if nothing changes."""
        changes = {name: checked_setting(name, value) for name, value in changes.items()}
        is_phased = "phases" in changes
        is_same = all(same_setting(value, self.current[name]) for name, value in changes.items())
        if is_same and not is_phased:
            return self
        total = changes.get("total_tokens", self.total)
        if not 0 < tokens <= self.total * (1 + 1e-9) or (tokens >= total and not is_phased):
            raise InputError(
                f"{option('replan_from')} is at {format_count(tokens)} tokens, which is not inside "
                f"both the issued run of {format_count(self.total)} and the new one. Give the step "
                "at which the new plan takes over.",
                "change_outside_run",
            )
        before = cut(self.phases, tokens)
        if is_phased:
            after = parse_phases(changes["phases"], batch_tokens, total, after=before)
            total = changes.get("total_tokens", after[-1].until)
        else:
            after = self._rest_of_schedule(tokens, changes)
        require_plausible_rate(after)
        plan = with_phases(self.current, (*before, *after)) | {"total_tokens": total}
        return self._changed(tokens, settled_phases(plan), changes)

    def changed_to(
        self, stated: PlanView, logged: LearningRate | None, batch_tokens: float
    ) -> Self:
        """The whole run as `stated`, with its `logged` rate if any; itself, if nothing changes."""
        self._require_same_run(stated)
        changes = {name: stated[name] for name in (*REPLANNABLE, "phases") if name in stated}
        plan = self._with_settings(changes) | {"batch_tokens": batch_tokens}
        for name in ("warmup_tokens", "phase_start_tokens", "mix_effect"):
            if name in stated:
                plan[name] = stated[name]

        if "phases" in stated:
            phases = parse_phases(stated["phases"], batch_tokens, plan["total_tokens"])
        elif plan["phases"] and not logged:
            phases = self.phases
        else:
            phases = phases_of(plan | {"phases": ""}, logged or self._kept_rate(changes))
        require_plausible_rate(phases)
        total = stated.get("total_tokens", phases[-1].until)
        plan = with_phases(plan | {"total_tokens": self.total}, phases)
        plan = settled_phases(plan | {"total_tokens": total})

        start = _parting(with_phases(self.current, self.phases), plan)
        if same_setting(start, self.total) and same_setting(total, self.total):
            return self
        start = min(start, total * (1 - 1e-9))
        return self._changed(start, plan, changes | {"phases": plan["phases"]})

    def _changed(self, tokens: float, plan: PlanView, stated: PlanView) -> Self:
        return replace(self, change=PlanChange(min(tokens, self.as_issued_until), plan, stated))

    def _require_same_run(self, stated: PlanView) -> None:
        for name in FIXED:
            saved = self.issued[name]
            if name in stated and saved > 0 and not same_setting(stated[name], saved, 0.01):
                raise InputError(
                    f"The plan gives {self.name!r} {name} {format_count(stated[name])}, and the "
                    f"saved one {format_count(saved)}. Only the length, the learning rate's "
                    "schedule and the data mix can change in mid-run; for another run, make "
                    "another forecast.",
                    "another_run",
                )

    def _with_settings(self, changes: PlanView) -> Plan:
        plan = dict(self.current)
        if changes.get("schedule", plan["schedule"]) != plan["schedule"]:
            plan |= {"final_lr_fraction": np.nan, "decay_fraction": np.nan, "phases": ""}
        return plan | dict(changes)

    def _kept_rate(self, changes: PlanView) -> LearningRate | None:
        """The rate as it stands, where no schedule's name describes it and no change names one."""
        plan = self.current
        if plan["schedule"] and np.array_equal(rate_of(plan).decay, self.current_rate.decay):
            return None
        for name in SCHEDULE_SETTINGS:
            if name in changes and not same_setting(changes[name], plan[name]):
                return None
        return self.current_rate

    def _rest_of_schedule(self, tokens: float, changes: PlanView) -> tuple[Phase, ...]:
        """What is left of the wanted decay, scaled to start where the rate stands.

        With w the wanted schedule and w₁ its last value, the rate at t is
        `w₁ + (rate now - w₁) (w(t) - w₁) / (w(now) - w₁)`. Changes of mix keep their place.
        """
        plan = self._with_settings(changes)
        _require_named_schedule(plan, changes)
        total = plan["total_tokens"]
        wanted = self._kept_rate(changes) or rate_of(plan)
        in_phases = mix_changes({**self.current, "phase_start_tokens": np.nan})
        mixes = {mix.start: mix for mix in in_phases}
        at_peak = np.flatnonzero(wanted.decay >= wanted.decay[0] - 1e-9)
        corners = [at for at in (total * GRID[at_peak[-1]], *mixes) if tokens < at < total]
        ends = np.union1d(np.linspace(tokens, total, PIECES + 1), corners)

        now = float(self.current_rate.at(np.array(tokens / self.total)))
        final = wanted.decay[-1]
        to_fall = wanted.at(ends / total) - final
        rates = np.full(len(ends), now)
        if to_fall[0] > 1e-9:
            rates = np.maximum(final + (now - final) * to_fall / to_fall[0], 0)

        pieces = []
        for index in range(1, len(ends)):
            is_level = abs(rates[index] - rates[index - 1]) < 1e-9
            piece = Phase("stable" if is_level else "decay", ends[index], rates[index])
            mix = mixes.get(ends[index - 1])
            pieces.append(replace(piece, mix=mix.name, mix_effect=mix.effect) if mix else piece)
        return tuple(pieces)


def _require_named_schedule(plan: PlanView, changes: PlanView) -> None:
    if "decay_fraction" in changes and plan["schedule"] != "wsd":
        raise InputError(
            f"{option('decay_fraction')} belongs to a wsd schedule. Add "
            f"{option('schedule', 'wsd')}, or drop it.",
            "conflicting_options",
        )
    if changes.get("schedule") == "other" or (plan["phases"] and "final_lr_fraction" in changes):
        raise InputError(
            f"A changed plan needs {option('phases')}, or one of the schedules cosine, linear, wsd "
            "or constant.",
            "incomplete_plan",
        )


def same_setting(given: float | str, planned: float | str, tolerance: float = 1e-3) -> bool:
    """Whether two values are equal, up to the rounding in 18T for 18.005T."""
    if isinstance(given, str) or isinstance(planned, str):
        return given == planned
    return bool(abs(given - planned) <= tolerance * abs(planned))


def plans_of(hero: RunSet, sizing: Sizing) -> list[RunPlan]:
    """The plan of each of these fully planned runs."""
    sizes, lengths = size_and_length(hero, sizing)
    plans = []
    for index, (name, plan) in enumerate(hero.plans.to_dict("index").items()):
        plans.append(RunPlan(name, plan, sizes[index], lengths[index], hero.rate(name)))
    return plans


def run_plans(hero: RunSet, sizing: Sizing) -> dict[str, RunPlan]:
    """The plans by name, for placing a log. Each must say how long its run is."""
    plans = {plan.name: plan for plan in plans_of(hero, sizing)}
    for name, plan in plans.items():
        if np.isnan(plan.total):
            raise InputError(
                f"The saved plan does not say how long {name!r} is, so its log cannot be placed. "
                f"Forecast from the saved fit with {option('total_tokens')}, and track that.",
                "incomplete_plan",
            )
    return plans


def _parting(first: PlanView, second: PlanView) -> float:
    """The last end of a phase up to which two plans in phases have the same rate and mixes."""
    end = min(first["total_tokens"], second["total_tokens"], _first_other_mix(first, second))
    both = (stated_phases(first), stated_phases(second))
    candidates = {phase.until for phase in (*both[0], *both[1]) if phase.until < end} | {end}
    for until in sorted(candidates - {0}, reverse=True):
        one, other = (rate_of({"phases": cut(phases, until)}).decay for phases in both)
        if np.abs(one - other).max() < SAME_RATE:
            return until
    return GRID[1] * first["total_tokens"]


def _first_other_mix(first: PlanView, second: PlanView) -> float:
    """The tokens at the first change of mix that only one of two plans makes."""

    def starts(plan: PlanView) -> dict[tuple, float]:
        changes = mix_changes(plan)
        return {(round(np.log1p(mix.start), 3), mix.name, mix.effect): mix.start for mix in changes}

    one, other = starts(first), starts(second)
    return min(((one | other)[key] for key in one.keys() ^ other.keys()), default=np.inf)
