"""Fit every variant on every fold, rank them, and combine them into one fit."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax
from scipy.stats import norm

from bayes_forecast.errors import InputError
from bayes_forecast.evaluation.folds import Fold, rolling_folds, scales_of, scored_rows
from bayes_forecast.evaluation.scores import EARLIEST_SCORED, crps, score_checkpoints
from bayes_forecast.fitting import DEFAULT_SEED, Fit, Job, LadderSource, as_ladder, fit_all
from bayes_forecast.forecasting import HeroSource, forecast, has_hero, hero_or_stand_in
from bayes_forecast.intervals import records, summarise
from bayes_forecast.model.features import points_of
from bayes_forecast.model.training_data import require_suitable
from bayes_forecast.model.variants import ModelSource, Variant, list_models, load_model
from bayes_forecast.notes import Finding, counted, listed
from bayes_forecast.results import Result
from bayes_forecast.runs.runset import Ladder
from bayes_forecast.threads import single_threaded

SCORES = ["log_score", "crps", "error", "in_50", "in_90"]
DRAWS, RESAMPLES = 2000, 4000
# A variant is clearly worse once the held-out scales are 20 times likelier under the best, in nearly every resampling.
CLEAR_LOG_ODDS, CLEAR_SHARE, FEWEST_SCALES = np.log(20), 0.9, 2
COMBINATION = "combination"
LIGHTEST_WEIGHT = 0.02  # lighter variants would get too few of a forecast's draws to matter
WHOLE = 0  # the number of the fit on every rung; folds count from 1
LOWEST_COVERAGE = 50  # percent inside the 90% interval; a run's checkpoints miss together, so this is lenient


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Variants ranked by how they predict rungs larger than those they were fitted on.

    `table` ranks them, `held_out` has the scores by fold and run, and `final` the hero's final loss by variant.
    `fit` is their weighted combination, and `fits` has each one's own. `skipped` says why a variant is absent.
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

    def __repr__(self) -> str:
        return f"{self.verdict}\nThe combination is {self.fit.model}."

    @property
    def verdict(self) -> str:
        return verdict(self.table)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "metric": self.fit.metric,
            "model": self.fit.model,
            "seed": self.fit.seed,
            "verdict": self.verdict,
            "models": records(self.table),
            "held_out": records(self.held_out),
            "final": records(self.final),
            "skipped": [{"model": name, "reason": reason} for name, reason in self.skipped.items()],
            "findings": [asdict(finding) for finding in self.findings],
            "warnings": list(self.warnings),
            "assumptions": list(self.assumptions),
        }


def compare(
    ladder: LadderSource,
    hero: HeroSource | None = None,
    *,
    models: Iterable[ModelSource] | None = None,
    floor: float | None = None,
    exclude: Iterable[str] = (),
    metric: str | None = None,
    perplexity: bool = False,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
    executor: Executor | None = None,
    **plan: float | str | None,
) -> Comparison:
    """Rank `models` (names, files or variants; by default all that ship) by how they extrapolate on a ladder.

    The fits run on `executor`, or else on threads here. The other arguments are those of `fit` and `forecast`.
    """
    variants = _named_variants(models)
    rungs = as_ladder(ladder, metric, perplexity, exclude)
    runs, assumed = hero_or_stand_in(rungs, None, hero, plan)
    folds = dict(enumerate(rolling_folds(rungs), start=1))
    ladders = {WHOLE: rungs} | {number: fold.fitted for number, fold in folds.items()}

    jobs: dict[tuple[str, int], Job] = {}
    skipped = {}
    for name, variant in variants.items():
        try:
            require_suitable(variant, rungs)
            variant = variant.with_priors(floor=floor)
            jobs |= {(name, number): Job(variant, part, seed, draws) for number, part in ladders.items()}
        except InputError as problem:
            skipped[name] = str(problem)
    fitted, failures = fit_all(jobs, executor)
    for (name, number), reason in failures.items():
        place = "" if number == WHOLE else f"On the {len(ladders[number].plans)} smallest rungs alone: "
        skipped.setdefault(name, place + reason)
    fits = {name: fitted.pop((name, WHOLE)) for name in variants if name not in skipped}
    if not fits:
        raise InputError(f"No variant could be fitted. {' '.join(dict.fromkeys(skipped.values()))}")

    with single_threaded():
        held_out = _held_out_scores(rungs, folds, fits, fitted)
    table = rank(held_out, list(fits), seed)
    table["weight"], doubts = usable_weights(table["weight"], fits)
    weights = table["weight"][table["weight"] > 0].sort_values(ascending=False, kind="stable")
    combined = Fit(rungs, tuple(fits[name].members[0] for name in weights.index), tuple(weights.tolist()), seed)
    table = table.rename_axis("model").reset_index()

    together = forecast(combined, runs)
    finals = {name: forecast(fits[name], runs).final for name in table["model"]} | {COMBINATION: together.final}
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
        assumptions=(*assumed, *_scoring_notes(rungs, held_out), *together.assumptions),
    )


def _named_variants(models: Iterable[ModelSource] | None) -> dict[str, Variant]:
    sources = [models] if isinstance(models, str | Path | Variant) else list_models() if models is None else models
    variants: dict[str, Variant] = {}
    for variant in map(load_model, sources):
        if variant.name in (*variants, COMBINATION):
            raise InputError(f"The name {variant.name!r} is taken. Give each variant, or its file, a name of its own.")
        variants[variant.name] = variant
    if not variants:
        raise InputError("There is no variant to compare. Name some, or leave out `models` for all.")
    return variants


def _held_out_scores(
    ladder: Ladder, folds: Mapping[int, Fold], fits: Mapping[str, Fit], fitted: Mapping[tuple[str, int], Fit]
) -> pd.DataFrame:
    spikes = np.concatenate([fit.members[0].model.data.spikes for fit in fits.values()])
    rows, scales, parts = scored_rows(ladder, spikes), scales_of(ladder), []
    for number, fold in folds.items():
        wanted = rows[ladder.plans.index[ladder.run_index[rows]].isin(fold.held_out)]
        for name in fits:
            scores = score_rungs(fitted[name, number], ladder, wanted)
            times = ladder.flops[scores["run"]].to_numpy() / fold.fitted.flops.max()
            parts.append(
                scores.assign(model=name, fold=number, scale=scores["run"].map(scales), times_largest_rung=times)
            )
    columns = ["model", "fold", "run", "scale", "times_largest_rung", *SCORES]
    return pd.concat(parts, ignore_index=True)[columns] if parts else pd.DataFrame(columns=columns)


def usable_weights(weights: pd.Series, fits: Mapping[str, Fit]) -> tuple[pd.Series, list[Finding]]:
    """Without the variants that weigh next to nothing, or whose draws cannot be trusted."""
    kept, found = weights.where(weights >= min(LIGHTEST_WEIGHT, weights.max()), 0.0), []
    shaky = [name for name, fit in fits.items() if fit.members[0].health.problems]
    # Dropping most of the weight would hand the forecast to worse variants; then the failure stays, as a problem.
    if shaky and kept[shaky].sum() < kept.sum() / 2:
        kept[shaky] = 0.0
        text = f"The sampler cannot be trusted for {listed(shaky, len(shaky))}, left out of the combination."
        found.append(Finding("sampler", "note", text, "Ignore those hero forecasts, or fit with more --draws."))
    return kept / kept.sum(), found


def _scoring_notes(ladder: Ladder, held_out: pd.DataFrame) -> list[str]:
    if held_out.empty:
        return ["With no rung held out, the variants weigh the same."]
    notes = [f"Variants that would weigh under {LIGHTEST_WEIGHT:.0%} are left out of the combination."]
    if ladder.has_curves:
        notes.append(f"Spikes and the first {EARLIEST_SCORED:.0%} of each held-out run are not scored.")
    scales = scales_of(ladder)
    if unscored := list(scales.index[scales >= held_out["scale"].min()].difference(held_out["run"])):
        notes.append(f"Not scored, for want of a size that the smaller rungs have: {listed(unscored)}.")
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
    return (
        f"The variant that extrapolates best is {best}, but the ladder is too short to tell it from {_either(rivals)}."
    )


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def ranking_findings(
    table: pd.DataFrame, held_out: pd.DataFrame, folds: Mapping[tuple[str, int], Fit]
) -> list[Finding]:
    found = []
    if len(table) > 1 and (~table["clearly_worse"]).sum() > 1:
        scales = held_out["scale"].nunique()
        text = f"The ranking rests on {counted(scales, 'held-out scale')} of compute, which leaves it open."
        found.append(Finding("ranking", "note", text, "Use the combination, or add a larger rung."))
    if worse := list(table["model"][table["clearly_worse"]]):
        found.append(Finding("ranking", "ok", f"Clearly worse than the best: {listed(worse, len(worse))}."))
    if (coverage := table["in_90"].iloc[0]) < LOWEST_COVERAGE:
        text = f"Even the best variant's 90% intervals held only {coverage:.0f}% of the held-out checkpoints."
        remedy = "Look for off-trend rungs with `diagnose`, and take the hero's interval as too narrow."
        found.append(Finding("ranking", "problem", text, remedy))
    shaky = {name for (name, _), fit in folds.items() if fit.members[0].health.problems}
    if names := [name for name in table["model"] if name in shaky]:
        text = f"The sampler failed its checks in a fold of {listed(names, len(names))}, so those scores are rough."
        found.append(Finding("sampler", "note", text, "Leave out --draws or raise it, or narrow the priors."))
    return found


def briefly(findings: Sequence[Finding]) -> list[Finding]:
    """A combination's findings, with one line for its samplers if all are sound."""
    if any(each.topic == "sampler" and each.level != "ok" for each in findings):
        return list(findings)
    sound = Finding("sampler", "ok", "The sampler can be trusted for every variant in the combination.")
    return [sound, *(each for each in findings if each.topic != "sampler")]


def score_rungs(fit: Fit, ladder: Ladder, rows: np.ndarray) -> pd.DataFrame:
    """`SCORES` by run, averaged over these of the ladder's checkpoints. All but the log score are in percent."""
    member, truth = fit.members[0], ladder.checkpoints["loss"].to_numpy()[rows]
    view = member.predict(points_of(member.model.data.scaling, ladder, rows), DRAWS)
    spread = np.sqrt(sum(view.variances().values()))
    # The same noise for every variant, so that chance does not enter their differences.
    loss = np.exp(view.mean + spread * np.random.default_rng(fit.seed).standard_normal(view.mean.shape))
    scores = score_checkpoints(summarise(loss), truth).assign(
        run=view.points.run,
        log_score=logsumexp(norm.logpdf(np.log(truth), view.mean, spread), axis=0) - np.log(DRAWS),
        crps=100 * crps(loss, truth) / truth,
    )
    return scores.groupby("run", sort=False, as_index=False)[SCORES].mean()


def rank(held_out: pd.DataFrame, models: list[str], seed: int) -> pd.DataFrame:
    """By model, best first: `weight`, `SCORES` and `clearly_worse`. Each held-out scale counts as one observation.

    The weights are pseudo-Bayesian model averaging with the Bayesian bootstrap, so few scales give even weights.
    """
    if held_out.empty:
        return pd.DataFrame(
            {"weight": 1 / len(models), **dict.fromkeys(SCORES, np.nan), "clearly_worse": False}, models
        )
    by_scale = held_out.groupby(["model", "scale"])[SCORES].mean()
    table = by_scale.groupby("model").mean().loc[models].sort_values("log_score", ascending=False, kind="stable")
    scores = by_scale["log_score"].unstack().loc[table.index].to_numpy()
    count = scores.shape[1]
    totals = count * np.random.default_rng(seed).dirichlet(np.ones(count), RESAMPLES) @ scores.T
    is_behind = (scores[0] - scores).sum(axis=1) > CLEAR_LOG_ODDS
    is_steady = (totals[:, :1] > totals).mean(axis=0) >= CLEAR_SHARE
    table.insert(0, "weight", softmax(totals, axis=1).mean(axis=0))
    return table.assign(clearly_worse=is_behind & is_steady & (count >= FEWEST_SCALES))
