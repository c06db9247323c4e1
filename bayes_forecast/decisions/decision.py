"""What every decision has in common: the fit behind it, its small print, and how it reads its settings."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayes_forecast.checks.caveats import hero_warnings
from bayes_forecast.checks.findings import quick_findings, sampler_ok
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit, Issued
from bayes_forecast.forecasting import HeroSource, resolve_hero
from bayes_forecast.notes import Finding, problem_texts
from bayes_forecast.results import Result
from bayes_forecast.runs.numbers import format_count, parse_number
from bayes_forecast.runs.runset import Ladder, RunSet

DRAWS = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Decision(Result):
    _fit: Fit
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def metric(self) -> str:
        return self._fit.metric

    @cached_property
    def findings(self) -> list[Finding]:
        """Whether to trust it."""
        return quick_findings(self._fit)

    def _as_dict(self, **answer: Any) -> dict[str, Any]:
        fit = self._fit
        small_print = {
            "sampler_ok": sampler_ok(fit),
            "findings": [asdict(finding) for finding in self.findings],
            "warnings": list(self.warnings),
            "assumptions": list(self.assumptions),
        }
        return {"metric": fit.metric, "model": fit.model, "seed": fit.seed, **answer, **small_print}

    def _with_doubts(self, *sentences: str) -> str:
        """A result that is printed in a notebook has no other place for its warnings."""
        problems = problem_texts(self.findings)
        return "\n".join([*sentences, *(f"Warning: {text}" for text in (*problems, *self.warnings))])


def require_fit(fit: Any, function: str) -> None:
    if not isinstance(fit, Fit):
        raise InputError(f"{function}() takes the result of fit() or load() for one metric. Fit the ladder first.")


def positive(value: float | str, flag: str) -> float:
    number = parse_number(value) if isinstance(value, str) else float(value)
    if not 0 < number < np.inf:
        raise InputError(f"{flag} is {number:g}. Give a positive, finite number.")
    return number


def one_hero(
    ladder: Ladder, issued: Issued | None, hero: HeroSource | None, plan: Mapping[str, Any]
) -> tuple[RunSet, list[str]]:
    """The hero, fully planned, and what was assumed. Of several runs it is the largest."""
    runs, assumed = resolve_hero(ladder, issued, hero, plan)
    assumed = [note for note in assumed if "checkpoints" not in note]  # only the end of the run matters
    if len(runs.plans) == 1:
        return runs, assumed
    largest = str(runs.flops.idxmax())
    others = tuple(f"{name}: " for name in runs.plans.index if name != largest)
    chosen = f"The plan has {len(runs.plans)} runs; this is about the largest, {largest}."
    return runs.select([largest]), [chosen, *(note for note in assumed if not note.startswith(others))]


def end_warnings(ladder: Ladder, run: RunSet) -> list[str]:
    """The hero's warnings, without those about checkpoints on its way."""
    return hero_warnings(ladder, RunSet.from_table(run.plans.reset_index()))


def chance_text(probability: float) -> str:
    """A few thousand draws of an imperfect model cannot show certainty."""
    return "under 1%" if probability < 0.01 else "over 99%" if probability > 0.99 else f"{probability:.0%}"


def times_text(value: float) -> str:
    return f"{value:.2f}x" if 0.1 <= value < 10 else f"{value:.3g}x" if value < 999 else f"{value:,.0f}x"


def run_text(row: Mapping[str, Any]) -> str:
    """A run by its size and length where they are known, and by its compute."""
    flops = f"{format_count(row['total_flops'])} FLOPs"
    if row["params"] is None or row["total_tokens"] is None:
        return f"a run of {flops}"
    return f"{format_count(row['params'])} parameters on {format_count(row['total_tokens'])} tokens ({flops})"
