"""Fit every variant on every fold, rank them, and combine them into one fit."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax
from scipy.stats import norm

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
from bayes_forecast.forecasting import HeroSource, forecast, has_hero, hero_or_stand_in, plan_text
from bayes_forecast.intervals import final_sentence, records, summarise
from bayes_forecast.model.error_models import above_floor
from bayes_forecast.model.features import points_of
from bayes_forecast.model.training_data import reduce_ladder, require_suitable
from bayes_forecast.model.variants import (
    Floor,
    ModelSource,
    Priors,
    Variant,
    list_models,
    load_model,
)
from bayes_forecast.notes import Finding, Note, counted, listed
from bayes_forecast.results import Result, warns
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import size_and_length, sizing_of
from bayes_forecast.threads import single_threaded

PLACES = ["model", "fold", "run", "scale", "times_largest_rung"]
SCORES = ["log_score", "crps", "error", "in_50", "in_90"]
DRAWS, RESAMPLES = 2000, 4000
# A variant is clearly worse once the held-out scales are 20 times likelier under the best, in nearly every resampling.
CLEAR_LOG_ODDS, CLEAR_SHARE, FEWEST_SCALES = np.log(20), 0.9, 2
ONE_SCALE = 1.5  # rungs within this factor in compute miss together, so they count as one test
FEWEST_FITTED, MOST_FOLDS = 2, 4
COMBINATION = "combination"
LIGHTEST_WEIGHT = 0.02  # lighter variants would get too few of a forecast's draws to matter
WHOLE = 0  # the number of the fit on every rung; folds count from 1
LOWEST_COVERAGE = (
    50  # percent inside the 90% interval; a run's checkpoints miss together, so this is lenient
)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Variants ranked by how they predict rungs larger than those they were fitted on.

    Attributes
    ----------
    table : pandas.DataFrame
        The ranking, best first, with each variant's `weight`.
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
    skipped: dict[str, str]
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...]
    _hero: RunSet
    _checkpoints: pd.DataFrame  # every held-out forecast beside its outcome

    def _headline(self) -> list[str]:
        largest = self.final[self.final["model"] == COMBINATION].sort_values("times_largest_rung")
        row = records(largest)[-1]
        hero = final_sentence(row, self.fit.metric, plan_text(self._hero.plans.loc[row["run"]]))
        return [self.verdict, f"The combination is {self.fit.model}. {hero}"]

    @property
    def verdict(self) -> str:
        """Which variant is best, and whether the ladder can tell."""
        return verdict(self.table)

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
    floor, exclude, best, metric, perplexity, seed, draws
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
    variants, about_priors = named_variants(
        list_models() if models is None else models, priors, [COMBINATION]
    )
    rungs = as_ladder(ladder, metric, perplexity, exclude, best)
    runs, assumed = hero_or_stand_in(rungs, None, hero, plan)
    folds = dict(enumerate(rolling_folds(rungs), start=1))
    ladders = {WHOLE: rungs} | {number: fold.fitted for number, fold in folds.items()}

    jobs: dict[tuple[str, int], Job] = {}
    skipped: dict[str, str] = {}
    for name, variant in variants.items():
        try:
            require_suitable(variant, rungs)
            variant = variant.with_priors(floor=floor)
            jobs |= {
                (name, number): Job(variant, part, seed, draws) for number, part in ladders.items()
            }
        except InputError as problem:
            skipped[name] = Note(str(problem), problem.code)
    fitted, failures = fit_all(jobs, executor)
    for (name, number), reason in failures.items():
        place = (
            "" if number == WHOLE else f"On the {len(ladders[number].plans)} smallest rungs alone: "
        )
        skipped.setdefault(name, Note(place + reason, reason.code))
    fits = {name: fitted.pop((name, WHOLE)) for name in variants if name not in skipped}
    if not fits:
        raise InputError(
            f"No variant could be fitted. {' '.join(dict.fromkeys(skipped.values()))}",
            "nothing_fitted",
        )

    with single_threaded():
        checkpoints = _held_out_forecasts(rungs, folds, fits, fitted)
    by_run = checkpoints.groupby(PLACES, sort=False, as_index=False)
    held_out = by_run[SCORES].mean() if len(checkpoints) else checkpoints
    table = rank(held_out, list(fits), seed)
    table["weight"], doubts = usable_weights(table["weight"], fits)
    weights = table["weight"][table["weight"] > 0].sort_values(ascending=False, kind="stable")
    combined = Fit(
        rungs, tuple(fits[name].main for name in weights.index), tuple(weights.tolist()), seed
    )
    table = table.rename_axis("model").reset_index()

    together = forecast(combined, runs)
    finals = {name: forecast(fits[name], runs).final for name in table["model"]} | {
        COMBINATION: together.final
    }
    if has_hero(rungs, None, hero, plan) and (issued := together.fit.issued):
        combined = replace(combined, issued=replace(issued, assumptions=tuple(assumed)))
    return Comparison(
        fit=combined,
        fits=fits,
        table=table,
        held_out=held_out,
        final=pd.concat(finals, names=["model"]).reset_index("model").reset_index(drop=True),
        skipped={name: skipped[name] for name in variants if name in skipped},
        findings=(*ranking_findings(table, held_out, fitted), *doubts, *briefly(together.findings)),
        warnings=together.warnings,
        assumptions=(
            *assumed,
            *about_priors,
            *_scoring_notes(rungs, held_out),
            *together.assumptions,
        ),
        _hero=runs,
        _checkpoints=checkpoints,
    )


def named_variants(
    models: ModelSource | Iterable[ModelSource], priors: Priors | None, taken: Sequence[str]
) -> tuple[dict[str, Variant], list[Note]]:
    """The variants by name, each with those of `priors` that it has; and notes of those that it has not."""
    variants: dict[str, Variant] = {}
    for variant in map(
        load_model, [models] if isinstance(models, str | Path | Variant) else models
    ):
        if variant.name in (*variants, *taken):
            message = f"The name {variant.name!r} is taken. Give each variant, or its file, a name of its own."
            raise InputError(message, "name_taken")
        variants[variant.name] = variant
    if not variants:
        raise InputError(
            f"There is no variant. Name some, or leave out {option('models')}.", "no_models"
        )
    notes = []
    for key, prior in (priors or {}).items():
        lacking = {}
        for name, variant in variants.items():
            try:
                variants[name] = variant.with_priors({key: prior})
            except InputError as problem:
                if problem.code != "unknown_prior":
                    raise
                lacking[name] = problem
        if len(lacking) == len(variants):
            raise next(iter(lacking.values()))
        if lacking:
            notes.append(
                Note(
                    f"There is no {key} to set in {listed(lacking, len(lacking))}.", "prior_unused"
                )
            )
    return variants, notes


def scales_of(ladder: Ladder) -> pd.Series:
    """Each rung's scale, named by the most compute that a rung of that scale has."""
    scales, top = {}, np.inf
    for run, flops in ladder.flops.sort_values(ascending=False).items():
        top = flops if flops * ONE_SCALE < top else top
        scales[run] = top
    return pd.Series(scales).reindex(ladder.plans.index)


def rolling_folds(ladder: Ladder) -> list[Fold]:
    """From the fold that fits a third of the scales to the one that holds out the largest alone."""
    scales = scales_of(ladder)
    steps = np.unique(scales)
    first = max(FEWEST_FITTED, len(steps) // 3)
    if first >= len(steps):
        return []
    folds = []
    for cut in np.unique(np.rint(np.linspace(first, len(steps) - 1, MOST_FOLDS)).astype(int)):
        fitted = ladder.select(scales.index[scales < steps[cut]])
        # A rung with compute alone cannot be placed by a fit that measures size and length.
        measurable = np.isfinite(size_and_length(ladder, sizing_of(fitted))).all(axis=0)
        folds.append(Fold(fitted, list(scales.index[(scales >= steps[cut]) & measurable])))
    return [fold for fold in folds if fold.held_out]


def scored_rows(ladder: Ladder, spikes: np.ndarray) -> np.ndarray:
    """Positions of the checkpoints on which every variant is scored: a few of each run, and always its last."""
    rows = reduce_ladder(ladder, spikes.tolist()).kept
    is_last = np.r_[np.diff(ladder.run_index[rows]) != 0, True]
    return rows[is_last | (ladder.progress[rows] >= EARLIEST_SCORED)]


def _held_out_forecasts(
    ladder: Ladder,
    folds: Mapping[int, Fold],
    fits: Mapping[str, Fit],
    fitted: Mapping[tuple[str, int], Fit],
) -> pd.DataFrame:
    spikes = np.concatenate([fit.main.model.data.spikes for fit in fits.values()])
    rows, scales, parts = scored_rows(ladder, spikes), scales_of(ladder), []
    for number, fold in folds.items():
        wanted = rows[ladder.plans.index[ladder.run_index[rows]].isin(fold.held_out)]
        for name in fits:
            scores = score_rungs(fitted[name, number], ladder, wanted)
            times = ladder.flops[scores["run"]].to_numpy() / fold.fitted.flops.max()
            parts.append(
                scores.assign(
                    model=name,
                    fold=number,
                    scale=scores["run"].map(scales),
                    times_largest_rung=times,
                )
            )
    return (
        pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=[*PLACES, *SCORES])
    )


def usable_weights(weights: pd.Series, fits: Mapping[str, Fit]) -> tuple[pd.Series, list[Finding]]:
    """Without the variants that weigh next to nothing, or whose draws cannot be trusted."""
    kept, found = weights.where(weights >= min(LIGHTEST_WEIGHT, weights.max()), 0.0), []
    shaky = [name for name, fit in fits.items() if fit.main.health.problems]
    # Dropping most of the weight would hand the forecast to worse variants; then the failure stays, as a problem.
    if shaky and kept[shaky].sum() < kept.sum() / 2:
        kept[shaky] = 0.0
        text = f"The sampler cannot be trusted for {listed(shaky, len(shaky))}, left out of the combination."
        found.append(
            Finding(
                "sampler",
                "note",
                text,
                f"Ignore those hero forecasts, or raise {option('draws')}.",
                code="variant_dropped",
            )
        )
    return kept / kept.sum(), found


def _scoring_notes(ladder: Ladder, held_out: pd.DataFrame) -> list[Note]:
    if held_out.empty:
        return [Note("With no rung held out, the variants weigh the same.", "nothing_held_out")]
    notes = [
        Note(
            f"Variants that would weigh under {LIGHTEST_WEIGHT:.0%} are left out of the combination.",
            "scoring",
        )
    ]
    if ladder.has_curves:
        notes.append(
            Note(
                f"Spikes and the first {EARLIEST_SCORED:.0%} of a held-out run are not scored.",
                "scoring",
            )
        )
    scales = scales_of(ladder)
    if unscored := list(
        scales.index[scales >= held_out["scale"].min()].difference(held_out["run"])
    ):
        notes.append(
            Note(
                f"Not scored, for want of a size that the smaller rungs have: {listed(unscored)}.",
                "unscored",
            )
        )
    return notes


def verdict(table: pd.DataFrame) -> str:
    best, *rivals = table["model"][~table["clearly_worse"]]
    if len(table) == 1:
        return f"Only {best} can use this ladder, so there is nothing to rank."
    if table["log_score"].isna().all():
        return "The ladder is too short to tell the variants apart: holding out a rung takes three scales of compute."
    if not rivals:
        return f"The variant that extrapolates best is {best}, and every other is clearly worse."
    if not table["clearly_worse"].any():
        return f"The ladder is too short to tell the variants apart: {best} leads, but not clearly."
    return f"The variant that extrapolates best is {best}, but the ladder is too short to tell it from {_either(rivals)}."


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def ranking_findings(
    table: pd.DataFrame, held_out: pd.DataFrame, folds: Mapping[tuple[str, int], Fit]
) -> list[Finding]:
    found = []
    if len(table) > 1 and (~table["clearly_worse"]).sum() > 1:
        scales = held_out["scale"].nunique()
        text = f"The ranking rests on {counted(scales, 'held-out scale')} of compute, which leaves it open."
        found.append(
            Finding(
                "ranking",
                "note",
                text,
                "Use the combination, or add a larger rung.",
                code="ranking_open",
            )
        )
    if worse := list(table["model"][table["clearly_worse"]]):
        found.append(
            Finding(
                "ranking",
                "ok",
                f"Clearly worse than the best: {listed(worse, len(worse))}.",
                code="clearly_worse",
            )
        )
    if (coverage := table["in_90"].iloc[0]) < LOWEST_COVERAGE:
        text = f"Even the best variant's 90% intervals held only {coverage:.0f}% of the held-out checkpoints."
        remedy = (
            "Look for off-trend rungs with `diagnose`, and take the hero's interval as too narrow."
        )
        found.append(Finding("ranking", "problem", text, remedy, code="low_coverage"))
    shaky = {name for (name, _), fit in folds.items() if fit.main.health.problems}
    if names := [name for name in table["model"] if name in shaky]:
        text = f"The sampler failed its checks in a fold of {listed(names, len(names))}, so those scores are rough."
        found.append(
            Finding(
                "sampler",
                "note",
                text,
                f"Leave out {option('draws')} or raise it, or narrow the priors.",
                code="fold_sampler",
            )
        )
    return found


def briefly(findings: Sequence[Finding]) -> list[Finding]:
    """A combination's findings, with one line for its samplers if all are sound."""
    if any(each.topic == "sampler" and each.level != "ok" for each in findings):
        return list(findings)
    sound = Finding(
        "sampler",
        "ok",
        "The sampler can be trusted for every variant in the combination.",
        code="sampler_ok",
    )
    return [sound, *(each for each in findings if each.topic != "sampler")]


def score_rungs(fit: Fit, ladder: Ladder, rows: np.ndarray) -> pd.DataFrame:
    """The forecast at these of the ladder's checkpoints, its `outcome` and `SCORES`."""
    member, truth = fit.main, ladder.checkpoints["loss"].to_numpy()[rows]
    view = member.predict(points_of(member.model.data.scaling, ladder, rows), DRAWS)
    # The same noise for every variant, so that chance does not enter their differences.
    noise = np.random.default_rng(fit.seed).standard_normal(view.mean.shape)
    loss = np.exp(above_floor(member.model, view.mean + view.spread * noise))
    bands = summarise(loss)
    return score_checkpoints(bands, truth).assign(
        **bands,
        run=view.points.run,
        tokens=ladder.checkpoints["tokens"].to_numpy()[rows],
        outcome=truth,
        log_score=logsumexp(norm.logpdf(np.log(truth), view.mean, view.spread), axis=0)
        - np.log(DRAWS),
        crps=100 * crps(loss, truth) / truth,
    )


def rank(held_out: pd.DataFrame, models: list[str], seed: int) -> pd.DataFrame:
    """By model, best first: `weight`, `SCORES` and `clearly_worse`. Each held-out scale counts as one observation.

    The weights are pseudo-Bayesian model averaging with the Bayesian bootstrap, so few scales give even weights.
    """
    if held_out.empty:
        return pd.DataFrame(
            {"weight": 1 / len(models), **dict.fromkeys(SCORES, np.nan), "clearly_worse": False},
            models,
        )
    by_scale = held_out.groupby(["model", "scale"])[SCORES].mean()
    table = (
        by_scale.groupby("model")
        .mean()
        .loc[models]
        .sort_values("log_score", ascending=False, kind="stable")
    )
    scores = by_scale["log_score"].unstack().loc[table.index].to_numpy()
    count = scores.shape[1]
    totals = count * np.random.default_rng(seed).dirichlet(np.ones(count), RESAMPLES) @ scores.T
    is_behind = (scores[0] - scores).sum(axis=1) > CLEAR_LOG_ODDS
    is_steady = (totals[:, :1] > totals).mean(axis=0) >= CLEAR_SHARE
    table.insert(0, "weight", softmax(totals, axis=1).mean(axis=0))
    return table.assign(clearly_worse=is_behind & is_steady & (count >= FEWEST_SCALES))
