"""Hide what finished heroes did, forecast them from their ladders, and score the forecasts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binom

from bayes_forecast.accuracy.forecasting import is_accuracy_case, score_accuracy_case
from bayes_forecast.checks import reach, sampler_ok
from bayes_forecast.errors import InputError, option
from bayes_forecast.evaluation.baselines import BASELINES, baseline_bands, shifted
from bayes_forecast.evaluation.cases import Case, case_folders, family_of, read_case, split_ladder
from bayes_forecast.evaluation.comparison import named_variants
from bayes_forecast.evaluation.scores import (
    EARLIEST_SCORED,
    FIGURES,
    average,
    distance_band,
    score_checkpoints,
)
from bayes_forecast.fitting import (
    DEFAULT_SEED,
    LadderSource,
    as_ladder,
    check_sampling,
    every_run,
    fit_variant,
)
from bayes_forecast.forecasting import forecast_without_cooldowns
from bayes_forecast.intervals import Row, interval_levels, records
from bayes_forecast.model.laws import Law, adopt_law, find_law
from bayes_forecast.model.variants import Floor, ModelSource, Priors, Variant
from bayes_forecast.notes import Finding, Note, counted
from bayes_forecast.parallel import run_all
from bayes_forecast.readers import Columns, Where
from bayes_forecast.results import Result, merged_notes, warns
from bayes_forecast.runs.columns import as_number
from bayes_forecast.sentences import backtest as sentences
from bayes_forecast.threads import single_threaded
from bayes_forecast.tracking import track

WIDTHS = (10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)  # the intervals of the calibration plot
NESTING = ["family", "case", "task", "run"]
SIGNIFICANCE = 0.05  # a judgement: the chance of calling honest intervals too narrow

type Method = Variant | str  # a baseline goes by its name
type AnyCase = Case | Path  # a case of accuracies stays a folder


@dataclass(frozen=True, eq=False, repr=False)
class Backtest(Result):
    """Forecasts of finished runs, scored against what those did. See docs/backtest.md.

    Attributes
    ----------
    table, families, overall : pandas.DataFrame
        `error`, `signed_error`, `score`, `in_50`, `in_90`, `width_90` and `early_in_90` for each
        model: by case, by family, and as the mean over families.
    distances : pandas.DataFrame
        The same by `distance`: the hero's multiple of the largest rung's compute, in four bands.
    checkpoints : pandas.DataFrame
        Every scored forecast beside its `outcome`.
    calibration : pandas.DataFrame
        The `coverage` of each model's `interval`s from 10% to 99%.
    skipped : pandas.DataFrame
        The `reason` for each `model` and `case` that has no forecast.
    seen : float
        The share of each hero that the forecasts had seen.

    Examples
    --------
    >>> result = bf.backtest("ladder.csv", hero_flops=1e21)
    >>> result.table["case"].tolist()
    ['ladder']
    """

    _presenter = "backtest"
    table: pd.DataFrame
    families: pd.DataFrame
    overall: pd.DataFrame
    distances: pd.DataFrame
    checkpoints: pd.DataFrame
    calibration: pd.DataFrame
    skipped: pd.DataFrame
    seen: float
    seed: int
    findings: tuple[Finding, ...]
    warnings: tuple[Note, ...]
    assumptions: tuple[Note, ...]

    def _headline(self) -> list[str]:
        scored = self.overall.dropna(subset="score")
        return [sentences.headline(row, self.seen) for row in records(scored)]

    def _answer(self) -> dict[str, object]:
        return {
            "seed": self.seed,
            "seen": self.seen,
            "overall": records(self.overall),
            "distances": records(self.distances),
            "families": records(self.families),
            "cases": records(self.table),
            "calibration": records(self.calibration),
            "skipped": records(self.skipped),
        }


@warns
def backtest(
    cases: LadderSource | Sequence[str | Path],
    *,
    hero_flops: float | str | None = None,
    models: ModelSource | Iterable[ModelSource] = "default",
    baselines: bool = False,
    seen: float = 0.0,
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
) -> Backtest:
    """Score forecasts of runs that have finished, with their outcomes hidden from the fit.

    Parameters
    ----------
    cases : path, list of paths, or a ladder
        A folder of cases, each a folder with a `ladder.csv` and a `hero.csv` that has outcomes; or
        such folders themselves. With `hero_flops`, one table of runs.
    hero_flops : float or str, optional
        The table's runs with at least this compute are the heroes, and the others their ladder.
    models : name, path, Variant, or several
    baselines : bool
        Also score the two least-squares fits.
    seen : float
        Show `track` this share of each hero first, and score the rest.
    priors, floor, exclude, best, metric, perplexity, columns, where, seed, draws
        As for `fit`. `exclude` needs one table.
    executor : concurrent.futures.Executor, optional
        Runs the cases; by default, threads here.

    Returns
    -------
    Backtest

    Examples
    --------
    >>> result = bf.backtest("ladder.csv", hero_flops=1e21, seen=0.3)
    >>> bool(result.overall["error"].item() < 5)
    True
    """
    check_sampling(seed, draws)
    seen = as_number(option("seen"), seen)
    if not 0 <= seen < 1:
        raise InputError(
            f"{option('seen', seen)} is not a share below 1. Give one such as 0.3.", "bad_value"
        )
    variants, prior_notes = named_variants(models, priors, list(BASELINES))
    found = read_backtest_cases(
        cases, hero_flops, metric, perplexity, exclude, best, columns, where
    )

    methods: dict[str, Mapping[str, Method]] = {}
    for name, variant in variants.items():
        methods[name] = dict.fromkeys(found, variant.with_priors(floor=floor))
    if baselines:
        methods |= {name: dict.fromkeys(found, name) for name in BASELINES}
    result = score_cases(found, methods, seen, seed, draws, executor, metric, perplexity)
    return replace(result, assumptions=(*prior_notes, *result.assumptions))


def read_backtest_cases(
    source: LadderSource | Sequence[str | Path],
    hero_flops: float | str | None,
    metric: str | None,
    perplexity: bool,
    exclude: Iterable[str],
    best: bool = False,
    columns: Columns = None,
    where: Where = None,
) -> dict[str, AnyCase]:
    """The cases by name, from the arguments of `backtest`."""
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if hero_flops is not None:
        if len(sources) != 1:
            raise InputError(
                f"{option('hero_flops')} splits one table, and {len(sources)} are given.",
                "no_cases",
            )
        name = Path(sources[0]).stem if isinstance(sources[0], str | os.PathLike) else "ladder"
        runs = every_run(sources[0], metric, perplexity, exclude, columns, where)
        return {name: split_ladder(name, runs, as_number(option("hero_flops"), hero_flops), best)}

    if not sources or any(_is_table(each) for each in sources):
        raise InputError(
            f"Give a folder of cases, or one table with {option('hero_flops')} to say which runs "
            "are the heroes.",
            "no_cases",
        )
    if exclude:
        raise InputError(
            f"{option('exclude')} needs one table. Remove the run from its case.",
            "conflicting_options",
        )
    found: dict[str, AnyCase] = {}
    for each in sources:
        for folder in case_folders(str(each)):
            name = folder.resolve().name
            if name in found:
                message = f"Two cases are named {name!r}. Rename one's folder."
                raise InputError(message, "name_taken")
            if is_accuracy_case(folder) and (columns or where):
                message = f"The case {name!r} has scores, and is read as it stands. Edit its files."
                raise InputError(message, "conflicting_options")
            if is_accuracy_case(folder):
                found[name] = folder
            else:
                found[name] = read_case(folder, metric, perplexity, best, columns, where)
    return found


def _is_table(source: object) -> bool:
    return not isinstance(source, str | os.PathLike) or Path(source).is_file()


def score_cases(
    found: Mapping[str, AnyCase],
    methods: Mapping[str, Mapping[str, Method]],
    seen: float,
    seed: int,
    draws: int | None,
    executor: Executor | None,
    metric: str | None = None,
    perplexity: bool = False,
) -> Backtest:
    """Forecast every case with every model, and score the forecasts.

    `methods` is by model and then by case, so that a model may differ from one family to the next.
    """
    usable = {name: case for name, case in found.items() if _has_both_sides(case, seen)}
    if not usable:
        raise InputError(
            f"No hero has checkpoints both within and after its first {100 * seen:g}%. Leave out "
            f"{option('seen')}.",
            "no_cases",
        )
    calls = {}
    for model in methods:
        for name, case in usable.items():
            method = methods[model][name]
            law = find_law(method.law) if isinstance(method, Variant) else None
            if isinstance(case, Case):
                call = partial(_loss_forecasts, method, case, seen, seed, draws)
            else:
                call = partial(_accuracy_forecasts, method, case, seed, draws, metric, perplexity)
            calls[model, name] = partial(_with_law, law, call)
    forecasts, failures = run_all(calls, executor, f"Backtesting {counted(len(usable), 'case')}")
    if not forecasts:
        first_reason = next(iter(failures.values()))
        raise InputError(f"Nothing could be forecast. {first_reason}", "nothing_fitted")

    rows = pd.concat(forecasts, names=["model", "case"]).reset_index(["model", "case"])
    rows = rows.reset_index(drop=True)
    rows["family"] = rows["case"].map(family_of)
    scores = _scores(rows)

    by_case = average(scores, ["task", "run"], keep=["model", "measure", "family", "case"])
    sampler_sound = rows.groupby(["model", "case"])["sampler_ok"].all()
    by_case = by_case.join(sampler_sound, on=["model", "case"])
    by_family = average(by_case, [], keep=["model", "measure", "family"])
    overall = _over_families(scores, ["model", "measure"])
    distances = _by_distance(scores)
    skipped = pd.DataFrame(
        [(model, case, str(reason), reason.code) for (model, case), reason in failures.items()],
        columns=["model", "case", "reason", "code"],
    )

    failed = by_case[~by_case["sampler_ok"]]
    sampler = sentences.sampler(list(zip(failed["model"], failed["case"], strict=True)))
    warnings = [
        sentences.cases_skipped(str(model), list(own["case"]), len(usable))
        for model, own in skipped.groupby("model", sort=False)
    ]
    places = ["model", "measure", *NESTING, "tokens", "progress", "times_largest_rung"]
    return Backtest(
        table=by_case[["model", "measure", "family", "case", *FIGURES, "sampler_ok"]],
        families=by_family[["model", "measure", "family", *FIGURES]],
        overall=overall[["model", "measure", "cases", "families", *FIGURES]],
        distances=distances[["model", "measure", "distance", "cases", "families", *FIGURES]],
        checkpoints=rows.reindex(columns=[*places, "outcome", *interval_levels()]),
        calibration=_calibration(overall),
        skipped=skipped,
        seen=seen,
        seed=seed,
        findings=(sampler, *_coverage_findings(overall, distances)),
        warnings=tuple(warnings),
        assumptions=tuple(_assumptions(found, usable, seen)),
    )


def _has_both_sides(case: AnyCase, seen: float) -> bool:
    """Whether there is something to show `track`, if it is to see anything, and more to score."""
    if not seen:
        return True
    if not isinstance(case, Case):
        return False
    return bool((case.hero.progress <= seen).any() and case.unseen(seen).any())


def _with_law(law: Law | None, call: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    if law:
        adopt_law(law)  # a worker process has not run the user's register_law
    return call()


def _loss_forecasts(
    method: Method, case: Case, seen: float, seed: int, draws: int | None
) -> pd.DataFrame:
    """One method's forecast at each checkpoint that it has not seen, beside the outcome."""
    hero = case.hero
    live = hero.checkpoints[["run", "tokens"]].astype({"run": str})
    live["loss"] = np.where(hero.progress <= seen, case.outcomes, np.nan)
    if isinstance(method, str):
        with single_threaded():
            bands = baseline_bands(method, case.ladder, hero, seed, WIDTHS)
        bands = shifted(bands, live["run"], live["loss"].to_numpy())
        is_sound = True
    else:
        rungs = case.ladder
        if rungs.sweep and set(find_law(method.law).reads) & set(rungs.plans):
            rungs = as_ladder(rungs.sweep, variant=method)  # its law may read the swept setting
        fit = fit_variant(method, replace(rungs, hero=None), seed, draws)
        issued = forecast_without_cooldowns(fit, hero, WIDTHS)
        table = issued.table
        if seen:
            table = track(issued.fit, live, same_metric=True, intervals=WIDTHS).table
        bands = table[list(interval_levels(WIDTHS))]
        is_sound = sampler_ok(fit)
    rows = bands.assign(
        measure="loss",
        task="",
        run=live["run"],
        tokens=live["tokens"],
        progress=hero.progress,
        times_largest_rung=np.asarray(reach(case.ladder, hero))[hero.run_index],
        outcome=case.outcomes,
        sampler_ok=is_sound,
    )
    return rows[case.unseen(seen)]


def _accuracy_forecasts(
    method: Method, folder: Path, seed: int, draws: int | None, metric: str | None, perplexity: bool
) -> pd.DataFrame:
    if isinstance(method, str):
        raise InputError(
            "The least-squares baselines forecast a loss, not accuracies.", "unsuitable_model"
        )
    rows = score_accuracy_case(
        folder, model=method, seed=seed, draws=draws, metric=metric, perplexity=perplexity
    )
    return rows.assign(measure="accuracy")


def _scores(rows: pd.DataFrame) -> pd.DataFrame:
    """The figures at each checkpoint, beside the columns that they are averaged by."""
    parts = []
    for measure, own in rows.groupby("measure"):
        scores = score_checkpoints(own, own["outcome"], own["progress"], measure == "loss")
        parts.append(scores.set_axis(own.index))
    places = rows[["model", "measure", *NESTING]]
    return places.assign(distance=distance_band(rows["times_largest_rung"])).join(pd.concat(parts))


def _over_families(scores: pd.DataFrame, keep: list[str]) -> pd.DataFrame:
    """The mean figures, and how many cases and families are behind them."""
    groups = scores.groupby(keep, observed=True)
    counts = groups.agg(cases=("case", "nunique"), families=("family", "nunique"))
    return average(scores, NESTING, keep).join(counts, on=keep)


def _by_distance(scores: pd.DataFrame) -> pd.DataFrame:
    """For each model and measure, the nearest band first."""
    table = _over_families(scores, ["model", "measure", "distance"])
    table["position"] = table.groupby(["model", "measure"], sort=False).ngroup()
    return table.sort_values(["position", "distance"], ignore_index=True).astype({"distance": str})


def _calibration(overall: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for row in records(overall):
        for width in WIDTHS:
            coverage = row.get(f"in_{width}")
            if coverage is not None:
                rows.append((row["model"], row["measure"], width, coverage))
    return pd.DataFrame(rows, columns=["model", "measure", "interval", "coverage"])


def _coverage_findings(overall: pd.DataFrame, distances: pd.DataFrame) -> list[Finding]:
    """Where 90% intervals held too little: over all cases, or else at some distance."""
    findings = []
    for row in records(overall[~overall["model"].isin(BASELINES)]):
        if _is_too_narrow(row, SIGNIFICANCE):
            findings.append(sentences.low_coverage(row))
            continue
        is_own = (distances["model"] == row["model"]) & (distances["measure"] == row["measure"])
        bands = records(distances[is_own])
        for band in bands:
            if _is_too_narrow(band, SIGNIFICANCE / len(bands)):  # Bonferroni's correction
                findings.append(sentences.low_coverage(band))
    return findings


def _is_too_narrow(figures: Row, significance: float) -> bool:
    """A binomial test in which a family is one trial, since its checkpoints miss together."""
    if figures["in_90"] is None:
        return False
    held = round(figures["in_90"] / 100 * figures["families"])
    return bool(binom.cdf(held, figures["families"], 0.9) < significance)


def _assumptions(
    found: Mapping[str, AnyCase], usable: Mapping[str, AnyCase], seen: float
) -> list[Note]:
    families = len({family_of(name) for name in usable})
    standard_error = 100 * np.sqrt(0.9 * 0.1 / families)
    notes = [
        sentences.averaging(EARLIEST_SCORED),
        sentences.coverage_precision(families, standard_error),
    ]
    left_out = [name for name in found if name not in usable]
    if left_out:
        notes.append(sentences.cases_left_out(left_out, seen))
    from_reading = {name: case.notes for name, case in usable.items() if isinstance(case, Case)}
    return [*notes, *merged_notes(from_reading)]
