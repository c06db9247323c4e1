"""Forecast a hero's benchmark scores from a ladder."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.accuracy.link import PRIORS, parameters
from bayes_forecast.accuracy.result import AccuracyForecast, find_task
from bayes_forecast.accuracy.routes import ROUTES, Chain, Prediction, RungBacktest, backtest_rungs
from bayes_forecast.accuracy.sampling import FEWEST_EFFECTIVE, LinkPosterior
from bayes_forecast.accuracy.scores import Given, Scores, ladder_scores, live_scores, read_tasks
from bayes_forecast.accuracy.tasks import MEAN, Task, as_share
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, LadderSource, as_ladder, fit
from bayes_forecast.forecasting import (
    Forecast,
    HeroSource,
    forecast,
    resolve_hero,
    run_ends,
    with_run_ends,
)
from bayes_forecast.intervals import as_intervals
from bayes_forecast.notes import Finding, Note, counted, listed, problems
from bayes_forecast.progress import announce
from bayes_forecast.readers import Columns, Source, read_ladder, read_plan
from bayes_forecast.results import warns
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.threads import single_threaded

DRAWS, FEWEST_DRAWS = 4000, 1000
MOST_VALUES = 40_000_000  # draws times tasks times checkpoints
DRAWS_KEPT = 500  # of the links' parameters
FIT_KEYWORDS = ("model", "priors", "floor", "exclude", "best", "metric", "seed", "draws")
FEWEST_INSIDE, MOST_LIVE_SIGMAS = 0.5, 5.0

type AtLeast = float | str | Mapping[str, float | str] | list[tuple[str, float | str]] | tuple[()]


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
    **settings: Any,
) -> AccuracyForecast:
    """Forecast the scores that a hero will be measured at, on each benchmark and on their weighted mean.

    Parameters
    ----------
    ladder : path, DataFrame, Ladder, Fit or AccuracyForecast
        Small runs with a loss and scores. A `Ladder` or a `Fit` holds no scores, so it needs `scores`. An earlier
        `AccuracyForecast` is given again, for another hero or with `live` scores if there are any.
    hero : path or DataFrame, optional
        The plan, as for `forecast`.
    tasks : path or DataFrame, optional
        A table with `task` and any of `chance`, `questions`, `loss` (the task's own) and `weight`.
    task : str or list of str, optional
        Names or patterns of scores, such as "eval/*/acc_norm". By default, all that are named like an accuracy.
    scores : path, DataFrame or a list of them, optional
        Where the scores are, if not beside the loss: a folder of lm-evaluation-harness's results, say.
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
    **settings
        The keywords of `fit` for the loss, such as `metric` and `seed`, and those of `forecast` for the hero, such
        as `params` and `total_tokens`.

    Returns
    -------
    AccuracyForecast

    Examples
    --------
    >>> scores = bf.forecast_accuracy("scored.csv", task="acc_*", params="7B", total_tokens="1T", at_least=0.7)
    >>> list(scores.probabilities["task"]), scores.draws["accuracy"].dims
    (['mean'], ('draw', 'task', 'checkpoint'))
    """
    fitting = {
        name: value for name in FIT_KEYWORDS if (value := settings.pop(name, None)) is not None
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    patterns, intervals = [task] if isinstance(task, str) else list(task), as_intervals(intervals)
    earlier = ladder if isinstance(ladder, AccuracyForecast) else None
    fitted = earlier.fit if earlier else ladder if isinstance(ladder, Fit) else None
    if fitted:
        read_anew = {"tasks": tasks, "task": patterns or None, "scores": scores} if earlier else {}
        _refuse_refit(fitted, fitting | read_anew | {"columns": columns})
        whole = rungs = fitted.ladder
    else:
        reading = {"metric": fitting.pop("metric", None), "perplexity": perplexity}
        whole = (
            as_ladder(ladder, **reading)
            if isinstance(ladder, Ladder)
            else read_ladder(ladder, **reading, columns=columns)
        )
        rungs = as_ladder(
            whole, exclude=fitting.pop("exclude", ()), best=fitting.pop("best", False)
        )

    if earlier:
        scored = earlier._scored
    elif scores is None and isinstance(ladder, Ladder | Fit):
        raise InputError(
            f"That holds the loss alone. Give the scores with {option('scores')}.", code="no_scores"
        )
    else:
        sources: Any = (
            scores if isinstance(scores, list | tuple) else [ladder if scores is None else scores]
        )
        given: Given = {pattern: {} for pattern in patterns} | (
            {} if tasks is None else read_tasks(tasks)
        )
        excluded = whole.plans.index.difference(rungs.plans.index)
        scored = ladder_scores(sources, rungs, given, excluded, columns if scores is None else None)
    asked = _questions(at_least, scored.tasks)
    if earlier and hero is None and live is None and not settings:
        return replace(
            earlier,
            _intervals=intervals or earlier._intervals,
            _at_least=asked or earlier._at_least,
        )

    # Everything that can be refused is, before the slow work.
    spacing = {name: settings.pop(name, None) for name in ("every_tokens", "every_steps")}
    runs, _ = resolve_hero(rungs, fitted.issued if fitted else None, hero, settings, **spacing)
    count = _draw_count(len(scored.tasks), len(runs.checkpoints))
    seen = Scores(scored.tasks, scored.table[:0], [])
    if live is not None:
        seen = live_scores(live, runs, scored.tasks, rungs.metric, perplexity=perplexity)
    elif earlier and len(earlier._live):
        seen.notes.append(
            Note(
                f"The earlier live scores are left out. Give them with {option('live')}.",
                "live_left_out",
            )
        )
    loss = forecast(fitted or fit(rungs, **fitting), hero, **spacing, **settings)
    return replace(_from_loss(loss, scored, seen, count), _intervals=intervals, _at_least=asked)


def _from_loss(loss: Forecast, scored: Scores, seen: Scores, count: int) -> AccuracyForecast:
    routes = ROUTES if _is_plain(loss.fit.ladder) and _is_plain(loss.hero) else ROUTES[:2]
    chain = Chain(
        loss.fit, scored.tasks, scored.table, with_run_ends(loss.hero), seen.table, count, routes
    )
    announce(f"Linking {counted(len(scored.tasks), 'task')} to the ladder")
    with single_threaded():
        tried = backtest_rungs(chain)
        weights = tried.weights if tried else dict.fromkeys(routes, 1.0)
        posteriors = chain.sample()
        predicted = chain.predict(posteriors, weights)
    return AccuracyForecast(
        fit=loss.fit,
        hero=loss.hero,
        routes=_routes_table(predicted, weights, loss.hero),
        posterior=_posterior(chain, posteriors),
        findings=(*_findings(chain, predicted, tried), *loss.findings),
        warnings=(*map(_emergence_note, predicted.at_chance), *loss.warnings),
        assumptions=tuple(
            dict.fromkeys(
                [
                    *(note for note in scored.notes if note.code != "final_losses"),
                    *seen.notes,
                    *_method_notes(chain),
                    *loss.assumptions,
                ]
            )
        ),
        _scored=scored,
        _live=seen.table,
        _samples=_with_measured(chain, predicted.draws),
    )


def _refuse_refit(fitted: Fit, keywords: Mapping[str, object]) -> None:
    for name, value in keywords.items():
        if value is not None and not (name == "metric" and value == fitted.metric):
            raise InputError(
                f"{option(name)} needs a new fit. Give the ladder instead.", code="needs_new_fit"
            )


def _questions(at_least: AtLeast, tasks: tuple[Task, ...]) -> tuple[tuple[str, float], ...]:
    if not isinstance(at_least, Mapping | list | tuple):
        at_least = {MEAN: at_least}
    pairs = at_least.items() if isinstance(at_least, Mapping) else at_least
    return tuple((find_task(name, tasks), as_share(score, "The score")) for name, score in pairs)


def _draw_count(tasks: int, checkpoints: int) -> int:
    if (count := MOST_VALUES // (tasks * checkpoints)) < FEWEST_DRAWS:
        raise InputError(
            f"{counted(tasks, 'task')} at {checkpoints:,} checkpoints are too many to draw. Ask for at most "
            f"{MOST_VALUES // FEWEST_DRAWS // tasks:,}, as with {option('every_tokens')}.",
            code="too_many_checkpoints",
        )
    return min(count, DRAWS)


def is_accuracy_case(folder: Path) -> bool:
    return (folder / "tasks.csv").is_file()


def score_accuracy_case(folder: Path, **fitting: Any) -> pd.DataFrame:
    """Forecast a case's `hero.csv` from its plan alone: the rows of `accuracy.csv` that have a `truth`."""
    plan = read_plan(folder / "hero.csv")
    plan = replace(plan, plans=plan.plans.drop(columns=plan.extra_columns))  # those may be outcomes
    fitting["metric"] = fitting.get("metric") or "loss"
    result = forecast_accuracy(folder / "ladder.csv", plan, tasks=folder / "tasks.csv", **fitting)
    truth = live_scores(
        folder / "hero.csv", result.hero, result._tasks, result.fit.metric, perplexity=False
    ).table
    truth = truth.rename(columns={"metric": "task", "value": "truth"})
    rows = result.table.merge(
        truth, on=[name for name in ("task", "run", "tokens") if name in result.table]
    )
    return rows.assign(
        sampler_ok=all(found.topic != "sampler" for found in problems(result.findings))
    )


def _is_plain(runs: RunSet) -> bool:
    """Whether size and tokens tell all: the direct law knows no repeated data, change of data or mix of sparsities."""
    plans = runs.plans
    sparsity = (plans["total_params"] / plans["params"]).dropna()
    is_repeated = (plans["epochs"].fillna(plans["total_tokens"] / plans["unique_tokens"]) > 4).any()
    return not (
        is_repeated
        or plans["phase_start_tokens"].notna().any()
        or sparsity.max() > 3 * sparsity.min()
    )


def _with_measured(chain: Chain, draws: np.ndarray) -> np.ndarray:
    """A score that has been measured is no longer in doubt."""
    places = (
        chain.hero.checkpoints[["run", "tokens"]]
        .astype({"run": object})
        .reset_index(names="column")
    )
    known = chain.live.astype({"run": object}).merge(places, on=["run", "tokens"])
    for index, task in enumerate(chain.tasks):
        own = known[known["metric"] == task.name]
        draws[:, index, own["column"].to_numpy(int)] = own["value"].to_numpy()
    return draws


def _routes_table(
    predicted: Prediction, weights: Mapping[str, float], hero: RunSet
) -> pd.DataFrame:
    rows = [
        (task, run, route, weights[route], *quantiles[[1, 0, 2], end])
        for (route, task), quantiles in predicted.by_route.items()
        for run, end in zip(hero.plans.index, run_ends(hero), strict=True)
    ]
    table = pd.DataFrame(
        rows, columns=["task", "run", "route", "weight", "median", "lower_90", "upper_90"]
    )
    return table.assign(
        weight=table["weight"] / table.groupby(["task", "run"])["weight"].transform("sum")
    )


def _posterior(chain: Chain, posteriors: Mapping[str, LinkPosterior]) -> xr.Dataset:
    """NaN where a task lacks a route."""
    names = [task.name for task in chain.tasks]
    values = np.full((len(PRIORS), len(posteriors), len(names), DRAWS_KEPT), np.nan, np.float32)
    for number, (route, posterior) in enumerate(posteriors.items()):
        for name, z in zip(chain.links[route], posterior.z, strict=True):
            values[:, number, names.index(name)] = np.hstack(
                list(parameters(z[:DRAWS_KEPT]).values())
            ).T
    variables = {
        name: (("route", "task", "draw"), array) for name, array in zip(PRIORS, values, strict=True)
    }
    return xr.Dataset(variables, coords={"route": list(posteriors), "task": names})


def _emergence_note(task: str) -> Note:
    text = (
        "Even the best rungs are at chance, so the ladder cannot tell when this task will emerge. The interval runs "
        "from staying there to taking off at once. A cloze form of the task, or a larger rung, would narrow it."
    )
    return Note(text, code="at_chance").of(task)


def _method_notes(chain: Chain) -> list[Note]:
    notes, names = [], [task.name for task in chain.tasks]
    used, logged = sum(map(len, chain.rows.values())), int(chain.scores["metric"].isin(names).sum())
    if used < logged:
        notes.append(
            Note(
                f"The links use {used:,} of the ladder's {logged:,} scores, spread along each run.",
                "thinned",
            )
        )
    if "direct" not in chain.routes:
        text = "The direct law in size and tokens is left out, as it knows no repeats, phases or sparsity."
        notes.append(Note(text, code="route_left_out"))
    if unused := [
        t.loss for t in chain.tasks if t.loss and t.name not in chain.links.get("task_loss", {})
    ]:
        notes.append(
            Note(
                f"Left out for being logged on too few scored runs: {listed(unused)}.",
                "route_left_out",
            )
        )
    if count := int(chain.live["metric"].isin(names).sum()):
        notes.append(
            Note(f"Updated with {counted(count, 'score')} of the hero.", code="live_scores")
        )
    return notes


def _findings(chain: Chain, predicted: Prediction, tried: RungBacktest | None) -> list[Finding]:
    findings = []
    for name, (link, *_) in chain.links["loss"].items():
        low, high = (part.mean() for part in np.array_split(link.accuracy, 2))
        if low - high > max(2 * link.task.margin, np.diff(link.accuracy).std()):
            text = f"{name} falls as the loss improves, from {low:.1%} to {high:.1%}, and the model only knows a rise."
            remedy = "If it is an error rate, put `error` in its name; otherwise leave it out."
            findings.append(Finding("tasks", "problem", text, remedy, code="score_falls"))
    if chain.live_sigmas > MOST_LIVE_SIGMAS:
        text = f"The hero's loss is {chain.live_sigmas:.0f} standard deviations from its forecast."
        remedy = f"Check the run with `track`. If the log holds a perplexity, give {option('perplexity', True)}."
        findings.append(Finding("live", "problem", text, remedy, code="live_loss_off"))
    if tried:
        text = (
            f"Forecast from the smaller rungs, the scores of {listed(tried.runs)} are off by "
            f"{100 * tried.error:.1f} points on average, and {tried.inside:.0%} are inside their 90% intervals."
        )
        failed = tried.inside < FEWEST_INSIDE
        remedy = (
            "The hero's may miss too. Check that those rungs were trained and scored like the others."
            * failed
        )
        findings.append(
            Finding("backtest", "problem" if failed else "ok", text, remedy, code="score_backtest")
        )
    else:
        text = "The ladder has too few scored rungs to backtest on, so the routes weigh the same."
        findings.append(Finding("backtest", "note", text, "Add a rung.", code="no_score_backtest"))
    text = f"The links' effective sample size is at least {predicted.effective:,.0f}."
    failed = predicted.effective < FEWEST_EFFECTIVE / 4
    remedy = (
        "That is too few. Try another seed, and look for a task whose scores follow no curve."
        * failed
    )
    return [
        *findings,
        Finding("sampler", "problem" if failed else "ok", text, remedy, code="link_sampler"),
    ]
