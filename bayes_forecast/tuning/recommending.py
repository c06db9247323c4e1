"""From a sweep and a hero's plan to the setting to train it with."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit, LadderSource, check_sampling, every_run
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.intervals import Row, as_intervals, records, summarise
from bayes_forecast.model.variants import Priors
from bayes_forecast.notes import Finding, Note
from bayes_forecast.readers import Columns, Source, Where, read_plan, read_sweep
from bayes_forecast.results import warns
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.counts import require_possible_hero
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.sentences import checks
from bayes_forecast.sentences import tuning as say
from bayes_forecast.tuning.cost import planned_cost, require_sweep_for
from bayes_forecast.tuning.posterior import SweepPosterior, fit_sweep
from bayes_forecast.tuning.result import Tuning
from bayes_forecast.tuning.sweep import Sweep

# Notes on reading that are untrue here, where such runs are kept; and those on a plan that matter.
OF_DROPPED_RUNS = ("silent_runs", "blank_loss", "nan_loss", "infinite_loss", "diverged_tail")
OF_SCALE = ("ratio_assumed", "scale_assumed")
SAME_SCALE = 0.5  # judgement: sizes or lengths within so many octaves show no exponent
FAR_FROM_PRIOR = 3.0  # judgement: in the prior's standard deviations


@warns
def tune(
    sweep: LadderSource | Fit,
    hero: Source | RunSet | None = None,
    *,
    mup: bool = False,
    priors: Priors | None = None,
    exclude: Iterable[str] = (),
    intervals: Iterable[float] | float = (),
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
    **plan: float | str | None,
) -> Tuning:
    """Find a hero's best peak learning rate and batch size, from sweeps at small scales.

    Parameters
    ----------
    sweep : path, pandas.DataFrame, Ladder or Fit
        Runs with `params`, `total_tokens`, `peak_lr` and perhaps `batch_tokens`. Keep those that
        diverged, with a large, blank or NaN loss.
    hero : path or pandas.DataFrame, optional
        A plan of one or several runs.
    mup : bool
        The rates are μP base rates, which should change little with size.
    priors : dict, optional
        As for `fit`. The result's `parameters` has their names.
    exclude : list of str
        Runs to leave out.
    intervals : float or several
        Widths in percent, besides 50 and 90.
    metric, perplexity, columns, where
        As for `read_ladder`.
    seed : int
    draws : int, optional
        For each of eight chains. By default the sampler draws until its result can be trusted.
    **plan
        The hero's `params` and `total_tokens`. A `batch_tokens` is held fixed, and a `peak_lr` is
        judged: its cost in loss, and its risk of divergence.

    Returns
    -------
    Tuning

    Examples
    --------
    >>> import pandas as pd
    >>> sweep = pd.DataFrame({"peak_lr": [1e-3, 2e-3, 4e-3, 8e-3], "loss": [3.34, 3.3, 3.33, 7.1]})
    >>> sweep = sweep.assign(run=list("abcd"), params="100M", total_tokens="2B")
    >>> tuning = bf.tune(sweep, params="1B", total_tokens="20B")
    >>> bool(tuning.table["recommended"].item() < 2e-3)
    True
    """
    check_sampling(seed, draws)
    widths = as_intervals(intervals)
    planned = hero if hero is None or isinstance(hero, RunSet) else read_plan(hero)
    if isinstance(sweep, Fit):
        require_sweep_for(sweep.ladder, {"peak_lr": None})
        planned = planned or (sweep.issued.hero if sweep.issued else None)
        sweep = sweep.ladder
    if isinstance(sweep, Ladder):
        planned = planned or sweep.hero
        ladder = every_run(sweep.sweep or sweep, metric, perplexity, exclude, columns, where)
    else:
        read = read_sweep(sweep, metric=metric, perplexity=perplexity, columns=columns, where=where)
        planned = planned or read.hero
        ladder = every_run(read, exclude=exclude)
    ladder = ladder.on_data_of(planned)
    heroes, assumed = plan_hero(ladder, planned, plan)
    require_possible_hero(ladder, heroes)
    if heroes.plans[["params", "total_tokens"]].isna().any(axis=None):
        message = "Tuning needs `params` and `total_tokens`, of the sweep's runs and of the hero."
        raise InputError(message, "missing_column")

    posterior = fit_sweep(ladder, priors, mup=mup, seed=seed, draws=draws)
    result = _tuning(posterior, heroes, widths)
    assumptions = [
        *(note for note in assumed if note.code in OF_SCALE),
        *result.assumptions,
        say.parametrisation(mup=mup),
        *(note for note in ladder.notes if note.code not in OF_DROPPED_RUNS),
    ]
    return replace(result, assumptions=tuple(assumptions))


def _tuning(posterior: SweepPosterior, heroes: RunSet, widths: tuple[float, ...]) -> Tuning:
    sweep = posterior.model.sweep
    to_add = sweep.runs_to_add()
    settings = []
    costs = []
    warnings = []
    for run, plan in heroes.plans.to_dict("index").items():
        rows = _best_settings(posterior, plan, widths)
        settings += [{"run": run, **row} for row in rows]
        recommended = plan | {row["setting"]: row["recommended"] for row in rows}
        for choice, chosen in {"recommended": recommended, "planned": plan}.items():
            cost = planned_cost(posterior, chosen)
            if cost:
                costs.append({"run": run, "choice": choice, **cost})
            if cost and choice == "planned" and cost["probability_diverges"] >= say.RISKY:
                note = say.may_diverge(cost)
                warnings.append(note if len(heroes.plans) == 1 else note.of(run))
    if len(to_add):
        scales = len(to_add.drop_duplicates(["params", "total_tokens"]))
        warnings.append(say.unbracketed(records(to_add)[0], scales, len(sweep.scales)))
    warnings += _unseen_exponents(posterior, heroes)
    return Tuning(
        hero=heroes,
        table=pd.DataFrame(settings),
        costs=pd.DataFrame(costs),
        to_add=to_add,
        findings=tuple(_findings(posterior)),
        warnings=tuple(warnings),
        assumptions=(*_batch_notes(sweep, heroes), *sweep.notes),
        _fit=posterior,
    )


def _best_settings(
    posterior: SweepPosterior, plan: PlanView, widths: tuple[float, ...]
) -> list[Row]:
    """One hero's rows of `tune.csv`. A batch that the sweep does not vary has no interval."""
    model = posterior.model
    surface = posterior.at(plan["params"], plan["total_tokens"])
    _, fixed_batch = posterior.octaves(plan)
    rate, batch = surface.recommended(fixed_batch)
    best_rates = model.natural("peak_lr", surface.best_rate(fixed_batch))
    recommended = float(model.natural("peak_lr", rate))
    rows = [{"setting": "peak_lr", **summarise(best_rates, widths), "recommended": recommended}]
    if model.sweep.states_batch:
        tokens = float(np.rint(model.natural("batch_tokens", batch)))
        best = np.array([tokens])
        if model.sweep.varies_batch:
            best = model.natural("batch_tokens", surface.best_batch)
        rows.append({"setting": "batch_tokens", **summarise(best, widths), "recommended": tokens})
    return rows


def _unseen_exponents(posterior: SweepPosterior, heroes: RunSet) -> list[Note]:
    """Where the hero leaves the sweep in a direction in which the sweep does not extend."""
    model = posterior.model
    swept = model.places[model.sweep.scales["runs"] > 1]
    places = model.place(heroes.plans["params"], heroes.plans["total_tokens"])
    is_narrow = np.ptp(swept, axis=0) < SAME_SCALE
    is_left = np.abs(places - swept.mean(axis=0)).max(axis=0) > SAME_SCALE
    unseen = np.array(["size", "length"])[is_narrow & is_left]
    return [say.exponents_from_priors(list(unseen))] if len(unseen) else []


def _batch_notes(sweep: Sweep, heroes: RunSet) -> Iterator[Note]:
    is_given = heroes.plans["batch_tokens"].notna()
    if not sweep.states_batch:
        yield say.batch_unstated(is_given=bool(is_given.any()))
    elif not sweep.varies_batch:
        yield say.batch_not_swept(sweep.last_batch, is_given=bool(is_given.all()))


def _findings(posterior: SweepPosterior) -> Iterator[Finding]:
    health = posterior.health
    if health.problems:
        yield checks.sampler_failed(None, health.problems)
    else:
        yield checks.sampler_ok(None, health.r_hat, health.ess_bulk, health.divergences)
    prior = posterior.model.prior
    scores = np.median(prior.standardised(posterior.draws), axis=0)
    for name, score in zip(prior.kinds, scores, strict=True):
        if name.endswith("_exponent") and abs(score) > FAR_FROM_PRIOR:
            median = float(np.median(posterior.draws[name]))
            yield say.against_prior(name, median, str(posterior.model.priors[name]))
