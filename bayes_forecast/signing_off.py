"""One page to sign off a hero run. It composes the other results, and adds no statistics."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

from bayes_forecast.accuracy.forecasting import FIT_KEYWORDS, forecast_accuracy
from bayes_forecast.accuracy.result import AccuracyForecast
from bayes_forecast.accuracy.tasks import MEAN
from bayes_forecast.checks.diagnosis import Diagnosis, diagnose
from bayes_forecast.decisions.allocation import Allocation, allocate
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, LadderSource, fit
from bayes_forecast.forecasting import Forecast, forecast
from bayes_forecast.intervals import Row, records
from bayes_forecast.notes import Finding, Note, is_prominent, problems
from bayes_forecast.planning import HeroSource, resolve_hero
from bayes_forecast.readers import Source, read_ladder
from bayes_forecast.results import Result, warns
from bayes_forecast.runs.calendar import Calendar
from bayes_forecast.runs.runset import Ladder
from bayes_forecast.sentences import signoff as say
from bayes_forecast.sentences.forecast import plan_text
from bayes_forecast.sentences.signoff import Reply
from bayes_forecast.sentences.tuning import learning_rate_reply
from bayes_forecast.storage import without_paths
from bayes_forecast.tuning.recommending import tune
from bayes_forecast.tuning.result import Tuning

PARTS = ("forecast", "accuracy", "allocation", "tuning", "diagnosis")
# Short of a problem, these keep the page from a plain "yes" on trust.
DOUBTS = ("beyond_backtests", "predictive_misfit", "prior_conflict", "priors_overrule")
RISKS_SHOWN = 3
READING_KEYWORDS = ("metric", "perplexity", "columns", "where")
SPACING_KEYWORDS = ("every_tokens", "every_steps")
DATE_KEYWORDS = ("tokens_per_day", "start_date")


@dataclass(frozen=True, eq=False, repr=False)
class Signoff(Result):
    """What to know before launching a hero. Of several runs, it speaks of the largest.

    Attributes
    ----------
    forecast : Forecast
        The loss. Its `fit` is the one to preregister.
    diagnosis : Diagnosis
    accuracy : AccuracyForecast or None
    allocation : Allocation or None
    tuning : Tuning or None
    skipped : dict
        For each part that the inputs do not allow, why.
    risks : tuple of str
        The three largest, each with a `code`.

    Examples
    --------
    >>> page = bf.signoff(bf.load("hero/fit.nc"))
    >>> len(page.risks), page.accuracy
    (3, None)
    """

    _presenter = "signoff"
    forecast: Forecast
    diagnosis: Diagnosis
    accuracy: AccuracyForecast | None
    allocation: Allocation | None
    tuning: Tuning | None
    skipped: dict[str, Note]

    @property
    def _parts(self) -> dict[str, Result]:
        return {name: getattr(self, name) for name in PARTS if name not in self.skipped}

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """Those of every part."""
        parts = self._parts.values()
        return tuple(dict.fromkeys(chain.from_iterable(part.findings for part in parts)))

    @cached_property
    def warnings(self) -> tuple[Note, ...]:
        return _said_once(part.warnings for part in self._parts.values())

    @cached_property
    def assumptions(self) -> tuple[Note, ...]:
        return _said_once(part.assumptions for part in self._parts.values())

    @cached_property
    def risks(self) -> tuple[Note, ...]:
        """Failed checks, then where the hero is unlike the ladder, then what no ladder can show."""
        findings = self.findings
        near_misses = [finding for finding in findings if is_prominent(finding)]
        of_tuning = self.tuning.warnings if self.tuning else ()
        divergence = [note for note in of_tuning if note.code == "may_diverge"]
        ranked = [
            *map(say.risk_of, problems(findings)),
            *_said_once([divergence, self.forecast.warnings]),
            *map(say.risk_of, near_misses),
        ]
        if all(risk.code != "beyond_backtests" for risk in ranked):
            ranked.append(say.extrapolation_risk(self._final, self.diagnosis.variance_percent))
        floors = records(self.diagnosis.by_floor)
        if len(floors) > 1:
            ranked.append(say.floor_risk(floors[0], floors[-1]))
        ranked += [say.RECIPE_RISK, say.INSTABILITY_RISK]
        return tuple(ranked[:RISKS_SHOWN])

    @cached_property
    def _final(self) -> Row:
        """The end of the largest run."""
        return max(records(self.forecast.final), key=lambda row: row["times_largest_rung"])

    @property
    def _title(self) -> str:
        run = self._final["run"]
        plan = plan_text(self.forecast.hero.plans.loc[run].to_dict())
        return say.title(run, plan, len(self.forecast.final))

    @cached_property
    def _replies(self) -> dict[str, Reply]:
        """The questions of the first screen, with their answers."""
        return {
            "loss": say.loss(self._final, self.forecast.fit.metric),
            "scores": self._scores_reply(),
            "size": self._size_reply(),
            "learning_rate": self._rate_reply(),
            "trust": self._trust_reply(),
        }

    def _trust_reply(self) -> Reply:
        held_out = [finding for finding in self.findings if finding.topic == "held_out"]
        notes = [say.risk_of(finding) for finding in self.findings if finding.level == "note"]
        doubts = [note for note in (*self.warnings, *notes) if note.code in DOUBTS]
        return say.trust(len(problems(self.findings)), held_out[:1], doubts[:1])

    def _scores_reply(self) -> Reply:
        if not self.accuracy:
            return say.not_assessed(say.SCORES, self.skipped["accuracy"])
        final = self.accuracy.final
        rows = records(final[final["run"] == self._final["run"]])
        mean = next((row for row in rows if row["task"] == MEAN), None)
        return say.scores([row for row in rows if row is not mean], mean)

    def _size_reply(self) -> Reply:
        allocation = self.allocation
        if not allocation:
            return say.not_assessed(say.SIZE, self.skipped["allocation"])
        planned = records(allocation.table[allocation.table["planned"]])
        best = allocation.best.to_dict("index")
        if not planned:
            return say.SERVING_TAKES_ALL
        if allocation.rests_on_priors:
            return say.size_unknown(planned[0])
        return say.size(planned[0], best, allocation.within, bool(allocation.served_tokens))

    def _rate_reply(self) -> Reply:
        if not self.tuning:
            return say.not_assessed(say.LEARNING_RATE, self.skipped["tuning"])
        run = self._final["run"]
        return learning_rate_reply(self.tuning._costs(run), self.tuning._best(run))

    def _headline(self) -> list[str]:
        risks = [say.risk_line(risk) for risk in self.risks]
        return [self._title, *map(str, self._replies.values()), *risks]

    def _answer(self) -> dict[str, object]:
        parts = {name: part.to_dict() for name, part in self._parts.items()}
        return {
            "ok": not problems(self.findings),
            "answers": {name: reply._asdict() for name, reply in self._replies.items()},
            "risks": [_coded(risk) for risk in self.risks],
            "skipped": {name: _coded(reason) for name, reason in self.skipped.items()},
            **dict.fromkeys(PARTS),
            **parts,
        }


@warns
def signoff(
    ladder: LadderSource | Fit | AccuracyForecast,
    hero: HeroSource | None = None,
    *,
    tasks: Source | None = None,
    task: str | Iterable[str] = (),
    scores: Source | Sequence[Source] | None = None,
    served_tokens: float | str | None = None,
    sweep: LadderSource | None = None,
    mup: bool = False,
    **settings: Any,
) -> Signoff:
    """Forecast a hero, judge its plan and check the fit, as far as the inputs allow.

    Parameters
    ----------
    ladder : path, DataFrame, Ladder, Fit or AccuracyForecast
        Benchmark scores beside the loss are forecast too.
    hero : path or pandas.DataFrame, optional
        As for `forecast`.
    tasks, task, scores : optional
        As for `forecast_accuracy`.
    served_tokens : float or str, optional
        As for `allocate`: the size is then judged with the cost of serving.
    sweep : path, DataFrame or Ladder, optional
        Runs at several learning rates, as for `tune`, unless the ladder is such a sweep itself.
        It is read with the ladder's keywords.
    mup : bool
        As for `tune`.
    **settings
        The keywords of `fit`, such as `metric` and `seed`, and those of `forecast`, such as
        `params` and `total_tokens`.

    Returns
    -------
    Signoff
        `bf.save` writes it as `signoff.html`, beside the `fit.nc` to preregister.

    Examples
    --------
    >>> page = bf.signoff("ladder.csv", params="23B", total_tokens="18T")
    >>> [path.name for path in bf.save(page, "launch/")]
    ['fit.nc', 'signoff.html']
    """
    plan = {name: value for name, value in settings.items() if value is not None}
    reading = _taken(plan, READING_KEYWORDS)
    fitting = _taken(plan, FIT_KEYWORDS)
    dates = _taken(plan, DATE_KEYWORDS)
    # Bad dates are refused now, rather than after the slow work.
    Calendar.of(dates.get("tokens_per_day"), dates.get("start_date"))
    skipped: dict[str, Note] = {}

    about_scores: Row = {"tasks": tasks, "task": task, "scores": scores}
    scored = partial(forecast_accuracy, ladder, hero, **about_scores, **reading, **fitting, **plan)
    if task or tasks is not None or scores is not None:
        accuracy: AccuracyForecast | None = scored()
    else:
        accuracy = _if_possible(scored, "accuracy", skipped)

    if isinstance(ladder, Fit | AccuracyForecast):
        for keyword in reading | fitting:
            message = f"{option(keyword)} needs a new fit. Give the ladder instead."
            raise InputError(message, "needs_ladder")
        fitted = ladder if isinstance(ladder, Fit) else ladder.fit
    elif accuracy:
        fitted = replace(accuracy.fit, issued=None)
    else:
        fitted = _fit_for(hero, plan, ladder, reading, fitting)
    loss = forecast(fitted, hero, **plan, **dates)
    split = partial(allocate, loss.fit, served_tokens=served_tokens)
    allocation = split() if served_tokens else _if_possible(split, "allocation", skipped)
    tuning = None
    if sweep is not None:
        try:
            tuning = tune(sweep, loss.hero, mup=mup, seed=fitted.seed, **reading)
        except InputError as refusal:  # or it would read as a fault of the ladder
            raise InputError(f"In the sweep: {refusal}", refusal.code) from None
        if not fitted.ladder.sweep:
            tuning = replace(tuning, warnings=(*tuning.warnings, say.SETTING_NOT_IN_FORECAST))
    elif fitted.ladder.sweep:
        own_sweep = partial(tune, loss.fit, mup=mup, seed=fitted.seed)
        tuning = _if_possible(own_sweep, "tuning", skipped)
    else:
        skipped["tuning"] = say.no_sweep()
    return Signoff(loss, diagnose(loss.fit), accuracy, allocation, tuning, skipped)


def _fit_for(
    hero: HeroSource | None, plan: Row, ladder: LadderSource, reading: Row, fitting: Row
) -> Fit:
    """The ladder's fit, unless the hero is refused first."""
    if not isinstance(ladder, Ladder):
        ladder = read_ladder(ladder, **reading)
        reading = {}
    plan = dict(plan)
    spacing = _taken(plan, SPACING_KEYWORDS)
    resolve_hero(ladder, None, hero, plan, **spacing)
    return fit(ladder, **reading, **fitting)


def _if_possible[T](part: Callable[[], T], name: str, skipped: dict[str, Note]) -> T | None:
    """A part that nobody asked for by name is left out if it refuses, and the page says why."""
    try:
        return part()
    except InputError as refusal:
        skipped[name] = say.why_skipped(name, without_paths(str(refusal)), refusal.code)
        return None


def _said_once(by_part: Iterable[Iterable[Note]]) -> tuple[Note, ...]:
    """Each part's notes, without those that an earlier part has said in its own words."""
    said: list[Note] = []
    for notes in by_part:
        codes = {note.code for note in said}
        said += [note for note in notes if note.code not in codes]
    return tuple(said)


def _taken(keywords: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: keywords.pop(name) for name in names if name in keywords}


def _coded(note: Note) -> dict[str, str]:
    return {"code": note.code, "text": str(note)}
