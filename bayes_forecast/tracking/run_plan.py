"""A run's plan as the model's coordinates, with a change of plan spliced in from a given point on."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_forecast.errors import InputError, option
from bayes_forecast.model.features import TERM_FEATURES, Points, Scaling, run_points
from bayes_forecast.runs.columns import Plan, PlanView, checked_setting
from bayes_forecast.runs.hero import SCHEDULE_SETTINGS
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.phases import (
    Phase,
    cut,
    mix_changes,
    parse_phases,
    phases_of,
    phases_text,
    rate_of,
    settled_phases,
    stated_phases,
    with_phases,
)
from bayes_forecast.runs.runset import RunSet, complete_columns
from bayes_forecast.runs.schedules import GRID, LearningRate
from bayes_forecast.runs.sizing import Sizing, size_and_length

REPLANNABLE = ("total_tokens", *SCHEDULE_SETTINGS)
FIXED = ("params", "total_params", "unique_tokens", "peak_lr")  # another value means another run
RATES = ("lr", "recent_lr", "slow_lr")
ENDED = 0.995  # a last evaluation often falls a few steps short of the plan
SAME_RATE = 0.005  # of the peak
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
    name: str
    issued: PlanView
    size: float  # as the laws see it
    length: float
    rate: LearningRate
    change: PlanChange | None = None

    @property
    def current(self) -> PlanView:
        return self.change.plan if self.change else self.issued

    @property
    def total(self) -> float:
        return self.current["total_tokens"]

    @property
    def as_issued_until(self) -> float:
        return self.change.tokens if self.change else np.inf

    @cached_property
    def phase_starts(self) -> list[tuple[float, str, str]]:
        """Where the plan turns to another kind of phase or another mix: the tokens, that kind and that mix."""
        kinds = {
            a.until: b.kind
            for a, b in pairwise(stated_phases(self.current))
            if a.kind not in (b.kind, "warmup")
        }
        mixes = {
            change.start: change.name for change in mix_changes(self.current) if change.start > 0
        }
        return [
            (tokens, kinds.get(tokens, ""), mixes.get(tokens, ""))
            for tokens in sorted(kinds | mixes)
        ]

    def share(self, tokens: ArrayLike) -> np.ndarray:
        """Of the run as issued, so that a change of plan does not move the past."""
        return np.asarray(tokens) / self.issued["total_tokens"]

    def points(self, scaling: Scaling, tokens: np.ndarray) -> Points:
        """Up to a change, the coordinates as issued; after it, ones that lead on from there along the new plan."""
        issued = self._issued_points(scaling, self.share(tokens))
        if not (change := self.change):
            return issued
        length, start = self.length * float(self.share(self.total)), np.array([change.tokens])
        left = self._issued_points(scaling, self.share(start))
        joined, later = (
            run_points(
                scaling, self.name, self.size, length, change.rate, at / self.total, change.plan
            )
            for at in (start, tokens)
        )
        progress = self._annealed_progress(change, tokens, later.lr)
        to_go = 1 - (progress - left.progress) / np.maximum(1 - left.progress, 1e-9)
        moved = {
            name: later.feature(name)
            + to_go * np.nan_to_num(left.feature(name) - joined.feature(name))
            for name in ("log_area", *RATES, *TERM_FEATURES)
        }
        later = replace(
            later,
            progress=progress,
            log_length=later.log_tokens - np.log(progress),
            schedule_shape=issued.schedule_shape,
            log_area=moved["log_area"],
            **{name: np.maximum(moved[name], 0) for name in RATES},
            **{name: moved[name] for name in TERM_FEATURES},
        )
        return Points.join([issued, later])[
            np.arange(len(tokens)) + len(tokens) * (tokens > change.tokens)
        ]

    def paced_points(self, scaling: Scaling, tokens: np.ndarray, points: Points) -> Points:
        """`points` on the issued schedule, which they follow no faster than tokens are seen.

        The errors take these coordinates, so that a run that stops soon is not given the doubt of a long way to go.
        """
        paced = self._issued_points(scaling, self._paced_progress(tokens))
        log_length = points.log_tokens - np.log(paced.progress)
        kept = (*TERM_FEATURES, "columns", "stated_mixes", "learnt_mixes", "log_tokens")
        return replace(paced, log_length=log_length, **{n: getattr(points, n) for n in kept})

    def at_checkpoints(self, tokens: np.ndarray) -> RunSet:
        """The plan as it stands."""
        plans, rows = (
            pd.DataFrame([self.current], [self.name]),
            pd.DataFrame({"run": self.name, "tokens": tokens}),
        )
        return RunSet(*complete_columns(plans, rows), given_rates={self.name: self.rate})

    def _issued_points(self, scaling: Scaling, share: np.ndarray) -> Points:
        return run_points(scaling, self.name, self.size, self.length, self.rate, share, self.issued)

    def _paced_progress(self, tokens: np.ndarray) -> np.ndarray:
        start, end = (
            min(self.as_issued_until, self.total),
            max(self.total, self.issued["total_tokens"]),
        )
        return np.interp(tokens, [0, start, end], [0, min(float(self.share(start)), 1), 1])

    def _annealed_progress(
        self, change: PlanChange, tokens: np.ndarray, lr: np.ndarray
    ) -> np.ndarray:
        """The share of the issued run that is most like each place: later at a lower rate, earlier at a higher."""
        paced = self._paced_progress(tokens)
        planned, lowest = self.rate.at(paced), min(self.rate.decay[-1], change.rate.decay[-1])
        hastened = paced + (1 - paced) * np.clip(
            (planned - lr) / np.maximum(planned - lowest, 1e-9), 0, 1
        )
        latest = 1 - GRID[1] * np.searchsorted(
            np.maximum.accumulate(self.rate.decay[::-1]), lr - 1e-9
        )
        return np.minimum(hastened, np.maximum(latest, min(float(self.share(change.tokens)), 1)))

    def checkpoints(self, planned: np.ndarray) -> np.ndarray:
        """The planned checkpoints, cut or carried on to the end of a changed plan."""
        kept = np.sort(planned[planned < self.total])
        last = kept[-1] if len(kept) else self.as_issued_until
        spacing = max(
            np.median(np.diff(np.sort(planned), prepend=0)),
            (self.total - last) / MOST_ADDED_CHECKPOINTS,
        )
        return np.r_[kept, np.arange(last + spacing, self.total - spacing / 2, spacing), self.total]

    def changed_from(self, tokens: float, changes: PlanView, batch_tokens: float) -> Self:
        """With these settings, or these further phases, from `tokens` on; itself, if they change nothing."""
        changes = {name: checked_setting(name, value) for name, value in changes.items()}
        total, before = (
            changes.get("total_tokens", self.total),
            cut(phases_of(self.issued, self.rate), tokens),
        )
        if "phases" not in changes and all(
            same_setting(value, self.issued[name]) for name, value in changes.items()
        ):
            return self
        if not 0 < tokens <= self.total * (1 + 1e-9) or (
            tokens >= total and "phases" not in changes
        ):
            raise InputError(
                f"{option('replan_from')} is at {format_count(tokens)} tokens, which is not inside both the issued run "
                f"of {format_count(self.total)} and the new one. Give the step at which the new plan takes over.",
                "change_outside_run",
            )
        if "phases" in changes:
            after = parse_phases(changes["phases"], batch_tokens, total_tokens=total, after=before)
            total = changes.get("total_tokens", after[-1].until)
        else:
            after = self._rest_of_schedule(tokens, changes)
        plan = with_phases(self.issued, (*before, *after)) | {"total_tokens": total}
        return replace(self, change=PlanChange(tokens, settled_phases(plan), changes))

    def changed_to(
        self, stated: PlanView, logged: LearningRate | None, batch_tokens: float
    ) -> Self:
        """With a plan of the whole run, from wherever it leaves the issued one; itself, if it never does."""
        for name in FIXED:
            if (
                name in stated
                and self.issued[name] > 0
                and not same_setting(stated[name], self.issued[name], 0.01)
            ):
                raise InputError(
                    f"The plan gives {self.name!r} {name} {format_count(stated[name])}, and the saved one "
                    f"{format_count(self.issued[name])}. Only the length, the learning rate's schedule and the data "
                    "mix can change in mid-run; for another run, make another forecast.",
                    "another_run",
                )
        changes = {name: stated[name] for name in (*REPLANNABLE, "phases") if name in stated}
        plan = self._with_settings(changes) | {"batch_tokens": batch_tokens}
        plan |= {
            name: stated[name]
            for name in ("warmup_tokens", "phase_start_tokens", "mix_effect")
            if name in stated
        }
        if "phases" in stated:
            phases = parse_phases(stated["phases"], batch_tokens, total_tokens=plan["total_tokens"])
        elif plan["phases"] and not logged:
            phases = stated_phases(self.issued)
        else:
            phases = phases_of(plan | {"phases": ""}, logged or self._kept_rate(changes))
        plan = with_phases({**plan, "total_tokens": self.total}, phases)
        plan = settled_phases(plan | {"total_tokens": stated.get("total_tokens", phases[-1].until)})
        start = _parting(with_phases(self.issued, phases_of(self.issued, self.rate)), plan)
        if same_setting(start, self.total) and same_setting(plan["total_tokens"], self.total):
            return self
        start = min(start, plan["total_tokens"] * (1 - 1e-9))
        return replace(self, change=PlanChange(start, plan, changes | {"phases": plan["phases"]}))

    def _with_settings(self, changes: PlanView) -> Plan:
        plan = dict(self.issued)
        if changes.get("schedule", plan["schedule"]) != plan["schedule"]:
            plan |= {"final_lr_fraction": np.nan, "decay_fraction": np.nan, "phases": ""}
        return plan | dict(changes)

    def _kept_rate(self, changes: PlanView) -> LearningRate | None:
        """The issued rate, where no schedule's name describes it and the changes name none."""
        is_named = self.issued["schedule"] and np.array_equal(
            rate_of(self.issued).decay, self.rate.decay
        )
        moved = [
            name
            for name in SCHEDULE_SETTINGS
            if not same_setting(changes.get(name), self.issued[name])
        ]
        return None if is_named or changes.keys() & moved else self.rate

    def _rest_of_schedule(self, tokens: float, changes: PlanView) -> tuple[Phase, ...]:
        """What is left of the wanted decay, stretched to start where the rate stands. Mixes keep their place."""
        plan = self._with_settings(changes)
        if "decay_fraction" in changes and plan["schedule"] != "wsd":
            raise InputError(
                f"{option('decay_fraction')} belongs to a wsd schedule. Add {option('schedule', 'wsd')}, or drop it.",
                "conflicting_options",
            )
        if changes.get("schedule") == "other" or (
            plan["phases"] and "final_lr_fraction" in changes
        ):
            raise InputError(
                f"A changed plan needs {option('phases')}, or one of the schedules cosine, linear, wsd or constant.",
                "incomplete_plan",
            )
        total, wanted = plan["total_tokens"], self._kept_rate(changes) or rate_of(plan)
        mixes = {
            change.start: change
            for change in mix_changes({**self.issued, "phase_start_tokens": np.nan})
        }
        bends = [total * GRID[np.flatnonzero(wanted.decay >= wanted.decay[0] - 1e-9)[-1]], *mixes]
        places = np.union1d(
            np.linspace(tokens, total, PIECES + 1), [at for at in bends if tokens < at < total]
        )
        now, final = float(self.rate.at(self.share(tokens))), wanted.decay[-1]
        to_fall = wanted.at(places / total) - final
        rates = (
            final + (now - final) * to_fall / to_fall[0]
            if to_fall[0] > 1e-9
            else np.full(len(places), now)
        )
        pieces = []
        for (start, until), (high, low) in zip(
            pairwise(places.tolist()), pairwise(rates.tolist()), strict=True
        ):
            piece, mix = (
                Phase("stable" if abs(high - low) < 1e-9 else "decay", until, max(low, 0.0)),
                mixes.get(start),
            )
            pieces.append(replace(piece, mix=mix.name, mix_effect=mix.effect) if mix else piece)
        return tuple(pieces)


def same_setting(given: Any, planned: Any, tolerance: float = 1e-3) -> bool:
    """Equal up to the rounding in 18T for 18.005T."""
    if given is None or isinstance(given, str):
        return given == planned
    return bool(abs(given - planned) <= tolerance * abs(planned))


def run_plans(hero: RunSet, sizing: Sizing) -> dict[str, RunPlan]:
    sizes, lengths = size_and_length(hero, sizing)
    plans = {}
    for index, (name, plan) in enumerate(hero.plans.to_dict("index").items()):
        if pd.isna(plan["total_tokens"]):
            raise InputError(
                f"The saved plan does not say how long {name!r} is, so its log cannot be placed. Forecast from the "
                f"saved fit with {option('total_tokens')}, and track that.",
                "incomplete_plan",
            )
        plans[name] = RunPlan(name, plan, sizes[index], lengths[index], hero.rate(name))
    return plans


def _parting(first: PlanView, second: PlanView) -> float:
    """The last end of a phase up to which two plans in phases have the same learning rate and data mixes."""
    phases, end = (
        [stated_phases(first), stated_phases(second)],
        min(first["total_tokens"], second["total_tokens"]),
    )
    mixes = [
        {(round(np.log(m.start + 1), 3), m.name, m.effect): m.start for m in mix_changes(p)}
        for p in (first, second)
    ]
    end = min([end, *((mixes[0] | mixes[1])[key] for key in mixes[0].keys() ^ mixes[1].keys())])
    for until in sorted(
        {end, *(phase.until for own in phases for phase in own if phase.until < end)}, reverse=True
    ):
        if until > 0:
            a, b = (rate_of({"phases": phases_text(cut(own, until))}).decay for own in phases)
            if np.abs(a - b).max() < SAME_RATE:
                return until
    return GRID[1] * first["total_tokens"]
