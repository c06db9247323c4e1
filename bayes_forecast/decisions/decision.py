"""What every decision has in common: the fit behind it, its hero, its small print, and its words for numbers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_forecast.checks import hero_warnings, ladder_assumptions, quick_findings, sampler_ok
from bayes_forecast.checks.plans import plan_notes
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, Issued
from bayes_forecast.forecasting import HeroSource, plan_text, resolve_hero
from bayes_forecast.intervals import Row, records
from bayes_forecast.notes import Finding, Note
from bayes_forecast.results import Result
from bayes_forecast.runs.columns import PlanView, as_number
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import Ladder, RunSet

DRAWS = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Decision(Result):
    _fit: Fit
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    hero: RunSet

    @property
    def metric(self) -> str:
        """The name of the loss."""
        return self._fit.metric

    @cached_property
    def findings(self) -> list[Finding]:
        """Whether to trust it."""
        return quick_findings(self._fit, self.hero)

    def _about_fit(self) -> dict[str, object]:
        fit = self._fit
        return {
            "metric": fit.metric,
            "model": fit.model,
            "seed": fit.seed,
            "sampler_ok": sampler_ok(fit),
        }

    def _answer(self) -> dict[str, object]:
        return self._about_fit() | {"hero": records(self.hero.plans.reset_index())}

    def _who(self, run: str | None = None) -> str:
        """As in "the hero (23B parameters, 18T tokens, linear schedule)"."""
        run = self.hero.plans.index[0] if run is None else run
        return f"{'the hero' if run == 'hero' else run} ({plan_text(self.hero.plans.loc[run].to_dict())})"


def positive(value: float | str, keyword: str) -> float:
    label = option(keyword).rstrip("=")
    if not 0 < (number := as_number(label, value)) < np.inf:
        raise InputError(f"{label} is {number:g}. Give a positive, finite number.", "bad_value")
    return number


def one_hero(
    ladder: Ladder, issued: Issued | None, hero: HeroSource | None, plan: PlanView
) -> tuple[RunSet, list[str]]:
    """The hero, fully planned, and what was assumed. Of several runs it is the largest."""
    runs, assumed = resolve_hero(ladder, issued, hero, plan)
    largest = str(runs.flops.idxmax())
    notes: list[str] = [
        note
        for note in assumed  # only the end of this run matters
        if getattr(note, "code", "") != "checkpoints_assumed"
        and getattr(note, "about", None) in (None, largest)
    ]
    if len(runs.plans) == 1:
        return runs, notes
    chosen = Note(
        f"The plan has {len(runs.plans)} runs; this is about the largest, {largest}.",
        "largest_hero",
    )
    return runs.select([largest]), [chosen, *notes]


def end_warnings(ladder: Ladder, run: RunSet) -> list[str]:
    """The hero's warnings, without those about checkpoints on its way."""
    return list(hero_warnings(ladder, RunSet.from_table(run.plans.reset_index())))


def caveats(fit: Fit, run: RunSet) -> tuple[list[str], list[str]]:
    """The assumptions and the warnings of a forecast of this run's end."""
    learnt, unlike = plan_notes(fit.main, fit.ladder, run)
    return [*learnt, *ladder_assumptions(fit)], list(
        dict.fromkeys([*end_warnings(fit.ladder, run), *unlike])
    )


def chance_text(probability: float) -> str:
    """A few thousand draws of an imperfect model cannot show certainty."""
    return (
        "under 1%"
        if probability < 0.01
        else "over 99%"
        if probability > 0.99
        else f"{probability:.0%}"
    )


def times_text(value: float) -> str:
    return (
        f"{value:.2f}x"
        if 0.1 <= value < 10
        else f"{value:.3g}x"
        if value < 999
        else f"{value:,.0f}x"
    )


def run_text(row: Row) -> str:
    """A run by its size and length where they are known, and by its compute."""
    flops = f"{format_count(row['total_flops'])} FLOPs"
    if row["params"] is None or row["total_tokens"] is None:
        return f"a run of {flops}"
    return f"{format_count(row['params'])} parameters on {format_count(row['total_tokens'])} tokens ({flops})"
