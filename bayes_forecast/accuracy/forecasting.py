"""Forecast a hero's benchmark scores from a ladder."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.accuracy.link import PARAMETERS, Link, parameters
from bayes_forecast.accuracy.result import AccuracyForecast
from bayes_forecast.accuracy.routes import Prediction, ScoreModel
from bayes_forecast.accuracy.sampling import LinkPosterior
from bayes_forecast.accuracy.scores import Scores, ladder_scores, live_scores
from bayes_forecast.accuracy.selection import Selection
from bayes_forecast.accuracy.tasks import MEAN, Request, Task, as_share, find_task, read_tasks
from bayes_forecast.accuracy.weights import RungBacktest, backtest_rungs
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, LadderSource, as_ladder, every_run, fit
from bayes_forecast.forecasting import Forecast, forecast
from bayes_forecast.intervals import as_intervals
from bayes_forecast.model.variants import load_model
from bayes_forecast.notes import Finding, Note, counted, problems
from bayes_forecast.planning import HeroSource, as_runs, resolve_hero, run_ends, with_run_ends
from bayes_forecast.progress import announce
from bayes_forecast.readers import Columns, Source, Where, read_plan
from bayes_forecast.results import warns
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.sentences import accuracy as sentences
from bayes_forecast.threads import single_threaded

FIT_KEYWORDS = ("model", "priors", "floor", "exclude", "best", "metric", "seed", "draws")

# All of these are judgements.
DRAWS = 4000
FEWEST_DRAWS = 1000
MOST_VALUES = 40_000_000  # draws times tasks times checkpoints: 160 MB
DRAWS_KEPT = 500  # of the links' parameters
FEWEST_INSIDE = 0.5  # the share of held-out scores in their 90% intervals
FEWEST_EFFECTIVE = 100  # draws of a link

type Score = float | str
type AtLeast = Score | Mapping[str, Score] | list[tuple[str, Score]] | tuple[()]


@warns
def forecast_accuracy(
    ladder: LadderSource | Fit | AccuracyForecast,
    hero: HeroSource | None = None,
    *,
    tasks: Source | None = None,
    task: str | Iterable[str] = (),
    scores: Source | Sequence[Source] | None = None,
    live: Source | None = None,
    at_least: AtLeast = (),
    intervals: Iterable[float] = (),
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    **settings: Any,
) -> AccuracyForecast:
    """Forecast the score that a hero will be measured at on each benchmark, and their mean.

    Parameters
    ----------
    ladder : path, DataFrame, Ladder, Fit or AccuracyForecast
        Small runs with a loss and scores. A `Ladder` or a `Fit` holds no scores, so it needs
        `scores`. An earlier `AccuracyForecast` is given again, for another hero or with `live`
        scores if there are any.
    hero : path or DataFrame, optional
        The plan, as for `forecast`.
    tasks : path or DataFrame, optional
        A table with `task` and any of `chance`, `questions`, `loss` (the task's own), `weight` and
        `shots`.
    task : str or list of str, optional
        Names or patterns of scores, such as "eval/*/acc_norm". By default, all that are named like
        an accuracy.
    scores : path, DataFrame or a list of them, optional
        Where the scores are, if not beside the loss: a folder of the results of
        lm-evaluation-harness or lighteval, say.
    live : path or DataFrame, optional
        The running hero's log, with its scores so far.
    at_least : float, str, dict or list of pairs, optional
        A score for the mean, or scores by task, whose probability goes into `probabilities`.
    intervals : list of float
        Widths in percent, beside 50 and 90.
    perplexity : bool
        Whether the loss is logged as a perplexity.
    columns : dict, optional
        Your names for the ladder's columns, as for `read_ladder`.
    where : dict, optional
        Which rows to read, as for `read_ladder`. A condition holds for each source that has its
        column, and `shots` chooses among a harness's results.
    **settings
        The keywords of `fit` for the loss, such as `metric` and `seed`, and those of `forecast` for
        the hero, such as `params` and `total_tokens`.

    Returns
    -------
    AccuracyForecast

    Examples
    --------
    >>> plan = {"params": "7B", "total_tokens": "1T"}
    >>> scores = bf.forecast_accuracy("scored.csv", task="acc_*", at_least=0.7, **plan)
    >>> list(scores.probabilities["task"]), scores.draws["accuracy"].dims
    (['mean'], ('draw', 'task', 'checkpoint'))
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    fitting = {name: settings.pop(name) for name in FIT_KEYWORDS if name in settings}
    spacing = {name: settings.pop(name, None) for name in ("every_tokens", "every_steps")}
    patterns = [task] if isinstance(task, str) else list(task)
    intervals = as_intervals(intervals)
    hero = None if hero is None else as_runs(hero)
    selection = Selection(where)

    earlier = ladder if isinstance(ladder, AccuracyForecast) else None
    fitted = None
    if isinstance(ladder, AccuracyForecast):
        reading = {"tasks": tasks, "task": patterns or None, "scores": scores, "columns": columns}
        _refuse_refit(ladder.fit, fitting | reading)
        fitted = ladder.fit
        rungs = fitted.ladder
        scored = ladder._scored
    elif isinstance(ladder, Fit):
        _refuse_refit(ladder, fitting | {"columns": columns})
        fitted = ladder
        rungs = fitted.ladder
        scored = _read_scores(_score_sources(ladder, scores), rungs, tasks, patterns, selection)
    else:
        sources = _score_sources(ladder, scores)
        metric = fitting.pop("metric", None)
        if isinstance(ladder, Ladder):
            whole = every_run(ladder, metric, perplexity, columns=columns)
        else:
            whole = selection.read(partial(every_run, ladder, metric, perplexity, columns=columns))
        rungs = as_ladder(
            whole.on_data_of(hero),
            exclude=fitting.pop("exclude", ()),
            best=fitting.pop("best", False),
            variant=load_model(fitting.get("model", "default")),
        )
        excluded = whole.plans.index.difference(rungs.plans.index)
        own_columns = columns if scores is None else None
        scored = _read_scores(sources, rungs, tasks, patterns, selection, excluded, own_columns)

    thresholds = _thresholds(at_least, scored.tasks)
    is_new_hero = hero is not None or settings or any(spacing.values())
    if earlier and not is_new_hero and live is None:
        selection.require_all_used()
        intervals = intervals or earlier._intervals
        return replace(earlier, _intervals=intervals, _at_least=thresholds or earlier._at_least)

    # Whatever can be refused is refused here, before the slow work.
    runs, _ = resolve_hero(rungs, fitted.issued if fitted else None, hero, settings, **spacing)
    count = _draw_count(len(scored.tasks), len(runs.checkpoints))
    if live is not None:
        seen = live_scores(
            live, runs, scored.tasks, rungs.metric, perplexity=perplexity, selection=selection
        )
    else:
        had_live = earlier is not None and len(earlier._live) > 0
        notes = [sentences.live_left_out()] if had_live else []
        seen = Scores(scored.tasks, scored.table[:0], notes)
    selection.require_all_used()

    loss = forecast(fitted or fit(rungs, **fitting), hero, **spacing, **settings)
    result = _from_loss(loss, scored, seen, count)
    return replace(result, _intervals=intervals, _at_least=thresholds)


def _refuse_refit(fitted: Fit, keywords: Mapping[str, object]) -> None:
    for name, value in keywords.items():
        is_same_metric = name == "metric" and value == fitted.metric
        if value is not None and not is_same_metric:
            message = f"{option(name)} needs a new fit. Give the ladder instead."
            raise InputError(message, "needs_new_fit")


def _score_sources(
    ladder: LadderSource | Fit, scores: Source | Sequence[Source] | None
) -> list[Source]:
    if isinstance(scores, Sequence) and not isinstance(scores, str):
        return list(scores)
    if scores is not None:
        return [scores]
    if isinstance(ladder, Ladder | Fit):
        message = f"That holds the loss alone. Give the scores with {option('scores')}."
        raise InputError(message, "no_scores")
    return [ladder]


def _read_scores(
    sources: Sequence[Source],
    rungs: Ladder,
    tasks: Source | None,
    patterns: Sequence[str],
    selection: Selection,
    excluded: Iterable[str] = (),
    columns: Columns = None,
) -> Scores:
    requests = dict.fromkeys(patterns, Request())
    notes: list[Note] = []
    if tasks is not None:
        listed_tasks, notes = read_tasks(tasks)
        requests |= listed_tasks
    scored = ladder_scores(sources, rungs, requests, excluded, columns, selection)
    return scored._replace(notes=notes + scored.notes)


def _thresholds(at_least: AtLeast, tasks: Sequence[Task]) -> tuple[tuple[str, float], ...]:
    if not isinstance(at_least, Mapping | list | tuple):
        at_least = {MEAN: at_least}
    pairs = at_least.items() if isinstance(at_least, Mapping) else at_least
    return tuple((find_task(name, tasks), as_share(score, "The score")) for name, score in pairs)


def _draw_count(tasks: int, checkpoints: int) -> int:
    count = MOST_VALUES // (tasks * checkpoints)
    if count < FEWEST_DRAWS:
        most = MOST_VALUES // FEWEST_DRAWS // tasks
        raise InputError(
            f"{counted(tasks, 'task')} at {checkpoints:,} checkpoints are too many to draw. Ask "
            f"for at most {most:,}, as with {option('every_tokens')}.",
            "too_many_checkpoints",
        )
    return min(count, DRAWS)


def _from_loss(loss: Forecast, scored: Scores, seen: Scores, count: int) -> AccuracyForecast:
    hero = with_run_ends(loss.hero)
    model = ScoreModel(loss.fit, scored.tasks, scored.table, hero, seen.table, count)
    announce(f"Linking {counted(len(scored.tasks), 'task')} to the ladder")
    with single_threaded():
        backtest = backtest_rungs(model)
        weights = backtest.weights if backtest else dict.fromkeys(model.routes, 1.0)
        posteriors = model.sample()
        prediction = model.predict(posteriors, weights)

    at_chance = [name for name, (link, _) in model.links["loss"].items() if link.is_at_chance]
    # That the scores are final ones says nothing of the loss, which may have curves.
    reading_notes = [note for note in scored.notes if note.code != "final_losses"]
    assumptions = [*reading_notes, *seen.notes, *_model_notes(model), *loss.assumptions]
    return AccuracyForecast(
        fit=loss.fit,
        hero=loss.hero,
        routes=_routes_table(prediction, weights, loss.hero),
        posterior=_posterior(model, posteriors),
        findings=(*_findings(model, posteriors, backtest), *loss.findings),
        warnings=(*map(sentences.at_chance, at_chance), *loss.warnings),
        assumptions=tuple(dict.fromkeys(assumptions)),
        _scored=scored,
        _live=seen.table,
        _samples=prediction.draws,
    )


def _routes_table(
    prediction: Prediction, weights: Mapping[str, float], hero: RunSet
) -> pd.DataFrame:
    ends = dict(zip(hero.plans.index, run_ends(hero), strict=True))
    rows = []
    for (route, task), (lower, median, upper) in prediction.by_route.items():
        for run, end in ends.items():
            rows.append((task, run, route, weights[route], median[end], lower[end], upper[end]))
    columns = ["task", "run", "route", "weight", "median", "lower_90", "upper_90"]
    table = pd.DataFrame(rows, columns=columns)
    table["weight"] /= table.groupby(["task", "run"])["weight"].transform("sum")
    return table


def _posterior(model: ScoreModel, posteriors: Mapping[str, LinkPosterior]) -> xr.Dataset:
    """Each parameter by `route`, `task` and `draw`; NaN where a task lacks a route."""
    tasks = [task.name for task in model.tasks]
    shape = (len(posteriors), len(tasks), DRAWS_KEPT)
    arrays = {name: np.full(shape, np.nan, np.float32) for name in PARAMETERS}
    for number, (route, posterior) in enumerate(posteriors.items()):
        for task, z in zip(model.links[route], posterior.z, strict=True):
            for name, values in parameters(z[:DRAWS_KEPT]).items():
                arrays[name][number, tasks.index(task)] = values[:, 0]
    variables = {name: (("route", "task", "draw"), array) for name, array in arrays.items()}
    return xr.Dataset(variables, coords={"route": list(posteriors), "task": tasks})


def _model_notes(model: ScoreModel) -> list[Note]:
    notes = []
    for task in model.tasks:
        if task.loss and task.name not in model.links.get("task_loss", {}):
            reason = model.losses.refusals.get(task.loss)
            notes.append(sentences.own_loss_left_out(task.loss, reason))
    is_score = model.live["metric"].isin([task.name for task in model.tasks])
    if is_score.any():
        notes.append(sentences.live_scores(int(is_score.sum())))
    return notes


def _findings(
    model: ScoreModel, posteriors: Mapping[str, LinkPosterior], backtest: RungBacktest | None
) -> list[Finding]:
    findings = []
    for link, _ in model.links["loss"].values():
        findings += _fall_findings(link)
    for metric, (logged, expected) in model.losses.contradicted.items():
        findings.append(sentences.live_loss_off(metric, logged, expected))
    if backtest:
        has_failed = backtest.inside < FEWEST_INSIDE
        findings.append(
            sentences.rung_backtest(backtest.runs, backtest.error, backtest.inside, has_failed)
        )
    else:
        findings.append(sentences.no_rung_backtest())
    effective = min(float(posterior.effective.min()) for posterior in posteriors.values())
    return [*findings, sentences.link_sampler(effective, effective < FEWEST_EFFECTIVE)]


def _fall_findings(link: Link) -> list[Finding]:
    """A score that falls over the whole ladder may be an error rate under another name."""
    worse_half, better_half = np.array_split(link.accuracy, 2)
    noise = max(2 * link.task.margin, np.diff(link.accuracy).std())
    if worse_half.mean() - better_half.mean() <= noise:
        return []
    return [sentences.score_falls(link.task.name, worse_half.mean(), better_half.mean())]


def is_accuracy_case(folder: Path) -> bool:
    """Whether a backtest's case is one of benchmark scores."""
    return (folder / "tasks.csv").is_file()


def score_accuracy_case(folder: Path, metric: str | None = None, **fitting: Any) -> pd.DataFrame:
    """Forecast a case's `hero.csv` from its plan alone: the rows that have an `outcome`."""
    plan = read_plan(folder / "hero.csv")
    plan = replace(plan, plans=plan.plans.drop(columns=plan.extra_columns))  # they may be outcomes
    result = forecast_accuracy(
        folder / "ladder.csv", plan, tasks=folder / "tasks.csv", metric=metric or "loss", **fitting
    )
    finished = live_scores(
        folder / "hero.csv", result.hero, result._tasks, result.fit.metric, perplexity=False
    )
    outcomes = finished.table.rename(columns={"metric": "task", "value": "outcome"})
    keys = [name for name in ("task", "run", "tokens") if name in result.table]
    rows = result.table.merge(outcomes, on=keys)
    times_largest_rung = result.hero.flops / result.fit.ladder.flops.max()
    return rows.assign(
        times_largest_rung=rows["run"].map(times_largest_rung),
        sampler_ok=all(problem.topic != "sampler" for problem in problems(result.findings)),
    )
