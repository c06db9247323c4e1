"""What the decisions have in common: a fit, one hero, and the caveats of its forecast."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_forecast.checks import hero_warnings, ladder_assumptions, quick_findings, sampler_ok
from bayes_forecast.checks.plans import plan_notes
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import records
from bayes_forecast.notes import Finding, Note
from bayes_forecast.planning import HeroSource, resolve_hero
from bayes_forecast.record import Issued
from bayes_forecast.results import Result
from bayes_forecast.runs.columns import PlanView, as_number
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.sentences import decisions as say
from bayes_forecast.sentences.forecast import plan_text

DRAWS = 2000  # a judgement: the ends of a 90% interval then move by about 2% of its width


@dataclass(frozen=True, eq=False, repr=False)
class Decision(Result):
    """An answer about a hero, from a fit."""

    _fit: Fit
    assumptions: tuple[str, ...]
    warnings: tuple[Note, ...]
    hero: RunSet

    @property
    def metric(self) -> str:
        """The name of the loss."""
        return self._fit.metric

    @cached_property
    def findings(self) -> list[Finding]:
        """Whether to trust it."""
        return quick_findings(self._fit, self.hero)

    def _answer(self) -> dict[str, object]:
        return about_fit(self._fit) | {"hero": records(self.hero.plans.reset_index())}

    def _who(self, run: str | None = None) -> str:
        return hero_text(self.hero, run)


def about_fit(fit: Fit) -> dict[str, object]:
    """The JSON keys that say where an answer came from."""
    return {
        "metric": fit.metric,
        "model": fit.model,
        "seed": fit.seed,
        "sampler_ok": sampler_ok(fit),
    }


def hero_text(hero: RunSet, run: str | None = None) -> str:
    """One run of a plan in words; by default its first."""
    run = run or hero.plans.index[0]
    return say.hero_text(run, plan_text(hero.plans.loc[run].to_dict()))


def positive(value: float | str, keyword: str) -> float:
    """A keyword's value as a number, which must be positive and finite."""
    label = option(keyword).rstrip("=")
    number = as_number(label, value)
    if not 0 < number < np.inf:
        raise InputError(f"{label} is {number:g}. Give a positive, finite number.", "bad_value")
    return number


def one_hero(
    ladder: Ladder, issued: Issued | None, hero: HeroSource | None, plan: PlanView
) -> tuple[RunSet, list[Note]]:
    """The hero, fully planned, and what was assumed of its end. Of several runs, the largest."""
    runs, assumed = resolve_hero(ladder, issued, hero, plan)
    largest = str(runs.flops.idxmax())
    about_it = [note for note in assumed if note.about in (None, largest)]
    notes = [note for note in about_it if note.code != "checkpoints_assumed"]
    if len(runs.plans) == 1:
        return runs, notes
    return runs.select([largest]), [say.largest_hero(len(runs.plans), largest), *notes]


def end_warnings(ladder: Ladder, run: RunSet) -> list[Note]:
    """The hero's warnings, without those about checkpoints on its way."""
    end = RunSet.from_table(run.plans.reset_index())
    return hero_warnings(ladder, end)


def caveats(fit: Fit, run: RunSet) -> tuple[list[Note], list[Note]]:
    """The assumptions and the warnings of a forecast of this run's end."""
    learnt, from_priors = plan_notes(fit.main, fit.ladder, run)
    assumptions = [*learnt, *ladder_assumptions(fit)]
    warnings = [*end_warnings(fit.rungs_used, run), *from_priors]
    return assumptions, list(dict.fromkeys(warnings))
