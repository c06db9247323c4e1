"""Fit every variant on every fold, rank them, and combine them into one fit."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from bayes_forecast.errors import InputError, option
from bayes_forecast.evaluation.scores import EARLIEST_SCORED, crps, score_checkpoints
from bayes_forecast.fitting import (
    DEFAULT_SEED,
    Fit,
    Job,
    LadderSource,
    as_ladder,
    check_sampling,
    fit_all,
)
from bayes_forecast.forecasting import forecast
from bayes_forecast.intervals import records, summarise
from bayes_forecast.model.features import points_of
from bayes_forecast.model.laws import find_law
from bayes_forecast.model.training_data import reduce_ladder, require_suitable
from bayes_forecast.model.variants import (
    Floor,
    ModelSource,
    Priors,
    Variant,
    list_models,
    load_model,
)
from bayes_forecast.notes import Finding, Note
from bayes_forecast.planning import HeroSource, as_runs, has_hero, hero_or_stand_in
from bayes_forecast.readers import Columns, Where
from bayes_forecast.results import Result, warns
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import size_and_length, sizing_of
from bayes_forecast.sentences import comparison as sentences
from bayes_forecast.sentences.forecast import final_sentence, plan_text
from bayes_forecast.threads import single_threaded

PLACES = ["model", "fold", "run", "scale", "times_largest_rung"]
SCORES = ["log_score", "crps", "error", "in_50", "in_90"]
STANDARD_ERRORS = ["log_score_se", "log_score_diff", "log_score_diff_se", "crps_se"]
COMBINATION = "combination"
WHOLE = 0  # the number of the fit on every rung; folds count from 1

# All of these are judgements.
DRAWS = 2000  # of each held-out forecast
RESAMPLES = 4000  # of the Bayesian bootstrap
ONE_SCALE = 1.5  # rungs within this factor in compute miss together, so they count as one test
FEWEST_FITTED = 2  # scales in a fold
MOST_FOLDS = 4
CLEAR_LOG_ODDS = np.log(20)  # a variant is clearly worse if it is this far behind the best,
CLEAR_SHARE = 0.9  # and behind in this share of the resamples,
FEWEST_SCALES = 2  # over at least this many held-out scales
LIGHTEST_WEIGHT = 0.02  # lighter variants would get too few of a forecast's draws to matter
LOWEST_COVERAGE = 50  # percent in the 90% interval; lenient, as a run's checkpoints miss together


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Variants ranked by how they predict rungs larger than those they were fitted on.

    Attributes
    ----------
    table : pandas.DataFrame
        The ranking, best first, with each variant's `weight`, its scores and their standard errors.
    held_out : pandas.DataFrame
        The scores by variant, fold and run.
    final : pandas.DataFrame
        The hero's final loss under each variant and their combination.
    fit : Fit
        The weighted combination.
    fits : dict
        Each variant's own fit.
    skipped : dict
        Why a variant is absent.

    Examples
    --------
    >>> comparison = bf.compare("ladder.csv", "plan.csv", models=["default", "compute"])
    >>> sorted(comparison.fits)
    ['compute', 'default']
    """

    _presenter = "comparison"
    fit: Fit
    fits: dict[str, Fit]
    table: pd.DataFrame
    held_out: pd.DataFrame
    final: pd.DataFrame
    skipped: dict[str, Note]
    findings: tuple[Finding, ...]
    warnings: tuple[Note, ...]
    assumptions: tuple[Note, ...]
    _hero: RunSet
    _checkpoints: pd.DataFrame  # every held-out forecast beside its outcome

    def _headline(self) -> list[str]:
        combined = self.final[self.final["model"] == COMBINATION]
        largest = records(combined.sort_values("times_largest_rung"))[-1]
        plan = plan_text(self._hero.plans.loc[largest["run"]])
        hero = final_sentence(largest, self.fit.metric, plan)
        return [self.verdict, sentences.combination(self.fit.model, hero)]

    @property
    def verdict(self) -> str:
        """Which variant is best, and whether the ladder can tell."""
        models = self.table["model"]
        is_worse = self.table["clearly_worse"]
        best, *close = models[~is_worse]
        return sentences.verdict(best, close, list(models[is_worse]), not self.held_out.empty)

    def _answer(self) -> dict[str, object]:
        return {
            "metric": self.fit.metric,
            "model": self.fit.model,
            "seed": self.fit.seed,
            "verdict": self.verdict,
            "models": records(self.table),
            "held_out": records(self.held_out),
            "final": records(self.final),
            "skipped": [
                {"model": name, "reason": str(reason)} for name, reason in self.skipped.items()
            ],
        }


@dataclass(frozen=True, eq=False)
class Fold:
    """Smaller rungs to fit, and larger ones to predict."""

    fitted: Ladder
    held_out: list[str]


@warns
def compare(
    ladder: LadderSource,
    hero: HeroSource | None = None,
    *,
    models: ModelSource | Iterable[ModelSource] | None = None,
    priors: Priors | None = None,
    floor: Floor | None = None,
    exclude: Iterable[str] = (),
    best: bool = False,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
    executor: Executor | None = None,
    **plan: float | str | None,
) -> Comparison:
    """Rank model variants by how they extrapolate on a ladder, and combine them.

    Parameters
    ----------
    ladder : path, pandas.DataFrame or Ladder
    hero : path or pandas.DataFrame, optional
        As for `forecast`.
    models : names, paths or Variants, optional
        By default, all that ship.
    priors : dict, optional
        As for `fit`. Each goes to the variants that have a prior of its name.
    floor, exclude, best, metric, perplexity, columns, where, seed, draws
        As for `fit`.
    executor : concurrent.futures.Executor, optional
        Runs the fits; by default, threads here.
    **plan
        As for `forecast`.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> comparison = bf.compare("ladder.csv", "plan.csv", models=["default", "compute"])
    >>> comparison.final["model"].tolist()[-1]
    'combination'
    """
    check_sampling(seed, draws)
    wanted = list_models() if models is None else models
    variants, prior_notes = named_variants(wanted, priors, [COMBINATION])
    # All variants get the same rungs, so a sweep stays whole if a user's law reads its setting.
    own_laws = [variant for variant in variants.values() if not find_law(variant.law).built_in]
    reader = own_laws[0] if own_laws else None
    rungs = as_ladder(
        ladder, metric, perplexity, exclude, best, variant=reader, columns=columns, where=where
    )
    if hero is not None:
        hero = as_runs(hero)
        rungs = rungs.on_data_of(hero)
    runs, hero_notes = hero_or_stand_in(rungs, None, hero, plan)
    folds = dict(enumerate(rolling_folds(rungs), start=1))

    ladders = {WHOLE: rungs} | {number: fold.fitted for number, fold in folds.items()}
    fold_fits, skipped = _fit_variants(variants, ladders, floor, seed, draws, executor)
    fits = {name: fold_fits.pop((name, WHOLE)) for name in variants if name not in skipped}
    if not fits:
        reasons = " ".join(dict.fromkeys(skipped.values()))
        raise InputError(f"No variant could be fitted. {reasons}", "nothing_fitted")

    with single_threaded():
        checkpoints = _held_out_forecasts(rungs, folds, fits, fold_fits)
    held_out = checkpoints
    if len(checkpoints):
        held_out = checkpoints.groupby(PLACES, sort=False, as_index=False)[SCORES].mean()
    table = rank(held_out, list(fits), seed)
    table["weight"], weight_findings = usable_weights(table["weight"], fits)
    combined = _combine(rungs, fits, table["weight"], seed)
    table = table.rename_axis("model").reset_index()

    together = forecast(combined, runs)
    finals = {name: forecast(fits[name], runs).final for name in table["model"]}
    finals[COMBINATION] = together.final
    issued = together.fit.issued
    if issued and has_hero(rungs, None, hero, plan):
        combined = replace(combined, issued=replace(issued, assumptions=tuple(hero_notes)))
    return Comparison(
        fit=combined,
        fits=fits,
        table=table,
        held_out=held_out,
        final=pd.concat(finals, names=["model"]).reset_index("model").reset_index(drop=True),
        skipped={name: skipped[name] for name in variants if name in skipped},
        findings=(
            *_ranking_findings(table, held_out, fold_fits),
            *weight_findings,
            *_with_one_sampler_line(together.findings),
        ),
        warnings=together.warnings,
        assumptions=(
            *hero_notes,
            *prior_notes,
            *_scoring_notes(rungs, held_out),
            *together.assumptions,
        ),
        _hero=runs,
        _checkpoints=checkpoints,
    )


def named_variants(
    models: ModelSource | Iterable[ModelSource], priors: Priors | None, taken: Sequence[str]
) -> tuple[dict[str, Variant], list[Note]]:
    """The variants by name, each with those of `priors` that it has; and notes of the others."""
    sources = [models] if isinstance(models, str | Path | Variant) else models
    variants: dict[str, Variant] = {}
    for source in sources:
        variant = load_model(source)
        if variant.name in variants or variant.name in taken:
            raise InputError(
                f"The name {variant.name!r} is taken. Give each variant, or its file, a name of "
                "its own.",
                "name_taken",
            )
        variants[variant.name] = variant
    if not variants:
        raise InputError(
            f"There is no variant. Name some, or leave out {option('models')}.", "no_models"
        )

    notes = []
    for key, prior in (priors or {}).items():
        refusals = {}
        for name, variant in variants.items():
            try:
                variants[name] = variant.with_priors({key: prior})
            except InputError as error:
                if error.code != "unknown_prior":
                    raise
                refusals[name] = error
        if len(refusals) == len(variants):
            raise next(iter(refusals.values()))
        if refusals:
            notes.append(sentences.prior_unused(key, list(refusals)))
    return variants, notes


def _fit_variants(
    variants: Mapping[str, Variant],
    ladders: Mapping[int, Ladder],
    floor: Floor | None,
    seed: int,
    draws: int | None,
    executor: Executor | None,
) -> tuple[dict[tuple[str, int], Fit], dict[str, Note]]:
    """The fits by variant and fold, and why a variant could not be fitted on all of them."""
    jobs = {}
    skipped = {}
    for name, variant in variants.items():
        try:
            require_suitable(variant, ladders[WHOLE])
            with_floor = variant.with_priors(floor=floor)
        except InputError as error:
            skipped[name] = Note(str(error), error.code)
            continue
        for number, rungs in ladders.items():
            jobs[name, number] = Job(with_floor, rungs, seed, draws)

    fits, failures = fit_all(jobs, executor)
    # A few small rungs may make no ladder for any variant. That fold is dropped, and no variant.
    fitted_folds = {number for _, number in fits}
    for (name, number), reason in failures.items():
        if number == WHOLE:
            skipped[name] = reason
        elif number in fitted_folds and name not in skipped:
            skipped[name] = sentences.fold_failed(reason, len(ladders[number].plans))
    return fits, skipped


def scales_of(ladder: Ladder) -> pd.Series:
    """Each rung's scale, named by the most compute that a rung of that scale has."""
    scales = {}
    scale = np.inf
    for run, flops in ladder.flops.sort_values(ascending=False).items():
        if flops * ONE_SCALE < scale:
            scale = flops
        scales[run] = scale
    return pd.Series(scales).reindex(ladder.plans.index)


def rolling_folds(ladder: Ladder) -> list[Fold]:
    """From the fold that fits a third of the scales to the one that holds out the largest alone."""
    scales = scales_of(ladder)
    distinct = np.unique(scales)
    fewest = max(FEWEST_FITTED, len(distinct) // 3)
    if fewest >= len(distinct):
        return []
    counts = np.rint(np.linspace(fewest, len(distinct) - 1, MOST_FOLDS)).astype(int)
    folds = []
    for count in np.unique(counts):
        is_fitted = scales < distinct[count]
        fitted = ladder.select(scales.index[is_fitted])
        # A rung with compute alone cannot be placed by a fit that measures size and length.
        is_measurable = np.isfinite(size_and_length(ladder, sizing_of(fitted))).all(axis=0)
        held_out = list(scales.index[~is_fitted & is_measurable])
        if held_out:
            folds.append(Fold(fitted, held_out))
    return folds


def scored_rows(ladder: Ladder, spikes: np.ndarray) -> np.ndarray:
    """Positions of the checkpoints that are scored: a few of each run, and always its last."""
    rows = reduce_ladder(ladder, spikes.tolist()).kept
    is_last = np.r_[np.diff(ladder.run_index[rows]) != 0, True]
    return rows[is_last | (ladder.progress[rows] >= EARLIEST_SCORED)]


def _held_out_forecasts(
    ladder: Ladder,
    folds: Mapping[int, Fold],
    fits: Mapping[str, Fit],
    fold_fits: Mapping[tuple[str, int], Fit],
) -> pd.DataFrame:
    """Every variant's forecast of the same held-out checkpoints, with its scores."""
    spikes = np.concatenate([fit.main.model.data.spikes for fit in fits.values()])
    rows = scored_rows(ladder, spikes)
    run_of_row = ladder.plans.index[ladder.run_index[rows]]
    scales = scales_of(ladder)
    parts = []
    for number, fold in folds.items():
        wanted = rows[run_of_row.isin(fold.held_out)]
        if not len(wanted) or any((name, number) not in fold_fits for name in fits):
            continue
        times_largest_rung = ladder.flops / fold.fitted.flops.max()
        for name in fits:
            scores = _score_rungs(fold_fits[name, number], ladder, wanted)
            scores["model"] = name
            scores["fold"] = number
            scores["scale"] = scores["run"].map(scales)
            scores["times_largest_rung"] = scores["run"].map(times_largest_rung)
            parts.append(scores)
    if not parts:
        return pd.DataFrame(columns=[*PLACES, *SCORES])
    return pd.concat(parts, ignore_index=True)


def _score_rungs(fit: Fit, ladder: Ladder, rows: np.ndarray) -> pd.DataFrame:
    """The forecast at these of the ladder's checkpoints, its `outcome` and `SCORES`."""
    outcome = ladder.checkpoints["loss"].to_numpy()[rows]
    points = points_of(fit.main.model.data.scaling, ladder, rows)
    predictive = fit.main.predict(points, DRAWS)
    # The same noise for every variant, so that chance does not enter their differences.
    noise = np.random.default_rng(fit.seed).standard_normal(predictive.mean.shape)
    loss = np.exp(fit.main.model.link.log_loss(predictive.mean + predictive.spread * noise))
    log_density = predictive.log_density(np.log(outcome))
    bands = summarise(loss)
    return score_checkpoints(bands, outcome).assign(
        **bands,
        run=ladder.plans.index[ladder.run_index[rows]],
        tokens=ladder.checkpoints["tokens"].to_numpy()[rows],
        outcome=outcome,
        log_score=logsumexp(log_density, axis=0) - np.log(DRAWS),
        crps=100 * crps(loss, outcome) / outcome,
    )


def rank(held_out: pd.DataFrame, models: list[str], seed: int) -> pd.DataFrame:
    """By model, best first: `weight`, `SCORES`, `clearly_worse` and `STANDARD_ERRORS`.

    Each held-out scale counts as one observation, so a standard error is the scales' standard
    deviation over the root of their number. That of the difference from the best is paired, as
    ArviZ's `dse` is. The weights are pseudo-Bayesian model averaging with the Bayesian bootstrap
    (Yao et al. 2018), so few scales give even weights.
    """
    columns = ["weight", *SCORES, "clearly_worse", *STANDARD_ERRORS]
    if held_out.empty:
        table = pd.DataFrame({"weight": 1 / len(models), "clearly_worse": False}, index=models)
        return table.reindex(columns=columns)

    by_scale = held_out.groupby(["model", "scale"])[SCORES].mean()
    table = by_scale.groupby("model").mean().loc[models]
    table = table.sort_values("log_score", ascending=False, kind="stable")
    log_scores = by_scale["log_score"].unstack().loc[table.index]  # (models, scales)
    differences = log_scores - log_scores.iloc[0]
    table["log_score_se"] = log_scores.sem(axis=1)
    table["log_score_diff"] = differences.mean(axis=1)
    table["log_score_diff_se"] = differences.sem(axis=1)
    table["crps_se"] = by_scale["crps"].groupby("model").sem()

    scales = log_scores.shape[1]
    shares = np.random.default_rng(seed).dirichlet(np.ones(scales), RESAMPLES)
    totals = scales * shares @ log_scores.to_numpy().T  # (resamples, models)
    table["weight"] = softmax(totals, axis=1).mean(axis=0)
    is_far_behind = differences.sum(axis=1) < -CLEAR_LOG_ODDS
    is_steadily_behind = (totals < totals[:, :1]).mean(axis=0) >= CLEAR_SHARE
    table["clearly_worse"] = is_far_behind & is_steadily_behind & (scales >= FEWEST_SCALES)
    return table[columns]


def usable_weights(weights: pd.Series, fits: Mapping[str, Fit]) -> tuple[pd.Series, list[Finding]]:
    """Without the variants that weigh next to nothing, or whose draws cannot be trusted."""
    kept = weights.where(weights >= min(LIGHTEST_WEIGHT, weights.max()), 0.0)
    unsound = [name for name, fit in fits.items() if fit.main.health.problems]
    findings = []
    # Dropping most of the weight would hand the forecast to worse variants. The failure then stays,
    # as a problem of the combination.
    if unsound and kept[unsound].sum() < kept.sum() / 2:
        kept[unsound] = 0.0
        findings.append(sentences.variants_dropped(unsound))
    return kept / kept.sum(), findings


def _combine(ladder: Ladder, fits: Mapping[str, Fit], weights: pd.Series, seed: int) -> Fit:
    weights = weights[weights > 0].sort_values(ascending=False, kind="stable")
    components = tuple(fits[name].main for name in weights.index)
    return Fit(ladder, components, tuple(weights.tolist()), seed)


def _scoring_notes(ladder: Ladder, held_out: pd.DataFrame) -> list[Note]:
    if held_out.empty:
        return [sentences.nothing_held_out()]
    notes = []
    scales = scales_of(ladder)
    larger = scales.index[scales >= held_out["scale"].min()]
    unscored = list(larger.difference(held_out["run"]))
    if unscored:
        notes.append(sentences.unscored(unscored))
    return notes


def _ranking_findings(
    table: pd.DataFrame, held_out: pd.DataFrame, fold_fits: Mapping[tuple[str, int], Fit]
) -> list[Finding]:
    findings = []
    worse = list(table["model"][table["clearly_worse"]])
    if len(table) - len(worse) > 1:
        findings.append(sentences.ranking_open(held_out["scale"].nunique()))
    if worse:
        findings.append(sentences.clearly_worse(worse))
    best_coverage = table["in_90"].iloc[0]
    if best_coverage < LOWEST_COVERAGE:
        findings.append(sentences.low_coverage(best_coverage))
    failed = {name for (name, _), fit in fold_fits.items() if fit.main.health.problems}
    unsound = [name for name in table["model"] if name in failed]
    if unsound:
        findings.append(sentences.fold_sampler(unsound))
    return findings


def _with_one_sampler_line(findings: Sequence[Finding]) -> list[Finding]:
    """A combination's findings, with one for all its samplers if they are sound."""
    if any(each.topic == "sampler" and each.level != "ok" for each in findings):
        return list(findings)
    return [sentences.samplers_ok(), *(each for each in findings if each.topic != "sampler")]
