"""Hide what finished heroes did, forecast them from their ladders, and score the forecasts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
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
from bayes_forecast.evaluation.scores import EARLIEST_SCORED, FIGURES, average, score_checkpoints
from bayes_forecast.fitting import (
    DEFAULT_SEED,
    LadderSource,
    as_ladder,
    check_sampling,
    fit_variant,
)
from bayes_forecast.forecasting import forecast
from bayes_forecast.intervals import interval_levels, records
from bayes_forecast.model.laws import Law, adopt_law, find_law
from bayes_forecast.model.variants import Floor, ModelSource, Priors, Variant
from bayes_forecast.notes import Finding, Note, counted, listed
from bayes_forecast.parallel import run_all
from bayes_forecast.results import Result, merged_notes, warns
from bayes_forecast.runs.columns import as_number
from bayes_forecast.threads import single_threaded
from bayes_forecast.tracking import track

WIDTHS = (10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)  # the intervals of the calibration plot
NESTING = ["family", "case", "task", "run"]
UNLIKELY = 0.05  # coverage that honest intervals would fall to less often than this is reported
UNITS = {"loss": "%", "accuracy": " points"}


@dataclass(frozen=True, eq=False, repr=False)
class Backtest(Result):
    """Forecasts of finished runs, scored against what those did. docs/backtest.md defines the figures.

    Attributes
    ----------
    table, families, overall : pandas.DataFrame
        `error`, `signed_error`, `score`, `in_50`, `in_90`, `width_90` and `early_in_90` for each model: by case,
        by family, and as the mean over families.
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
    checkpoints: pd.DataFrame
    calibration: pd.DataFrame
    skipped: pd.DataFrame
    seen: float
    seed: int
    findings: tuple[Finding, ...]
    warnings: tuple[Note, ...]
    assumptions: tuple[Note, ...]

    def _headline(self) -> list[str]:
        when = f"With {100 * self.seen:g}% of each hero seen" if self.seen else "Before launch"
        return [
            f"{when}, the 90% intervals of {row['model']} held {row['in_90']:.0f}% of the outcomes in "
            f"{counted(row['cases'], 'case')}, and its median {row['measure']} was off by "
            f"{row['error']:.2f}{UNITS[row['measure']]} (score {row['score']:.2f})."
            for row in records(self.overall.dropna(subset="score"))
        ]

    def _answer(self) -> dict[str, object]:
        tables = {"overall": self.overall, "families": self.families, "cases": self.table}
        tables |= {"calibration": self.calibration, "skipped": self.skipped}
        return {"seed": self.seed, "seen": self.seen} | {
            name: records(table) for name, table in tables.items()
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
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
    executor: Executor | None = None,
) -> Backtest:
    """Score forecasts of runs that have finished, with their outcomes hidden from the fit.

    Parameters
    ----------
    cases : path, list of paths, or a ladder
        A folder of cases, each a folder with a `ladder.csv` and a `hero.csv` that has outcomes; or such folders
        themselves. With `hero_flops`, one table of runs.
    hero_flops : float or str, optional
        The table's runs with at least this compute are the heroes, and the others their ladder.
    models : name, path, Variant, or several
    baselines : bool
        Also score the two least-squares fits.
    seen : float
        Show `track` this share of each hero first, and score the rest.
    priors, floor, exclude, best, metric, perplexity, seed, draws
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
    if not 0 <= (seen := as_number(option("seen"), seen)) < 1:
        raise InputError(
            f"{option('seen', seen)} is not a share below 1. Give one such as 0.3.", "bad_value"
        )
    variants, about_priors = named_variants(models, priors, list(BASELINES))
    variants = {name: variant.with_priors(floor=floor) for name, variant in variants.items()}
    found = read_backtest_cases(cases, hero_flops, metric, perplexity, exclude, best)
    methods: dict[str, Variant | str] = {
        **variants,
        **{name: name for name in BASELINES if baselines},
    }
    by_case = {model: dict.fromkeys(found, method) for model, method in methods.items()}
    result = score_cases(found, by_case, seen, seed, draws, executor, metric, perplexity)
    return replace(result, assumptions=(*about_priors, *result.assumptions))


def score_cases(
    found: Mapping[str, Case | Path],
    methods: Mapping[str, Mapping[str, Variant | str]],
    seen: float,
    seed: int,
    draws: int | None,
    executor: Executor | None,
    metric: str | None = None,
    perplexity: bool = False,
) -> Backtest:
    """`methods` is by model and then by case, so that a model may differ from one family to the next."""
    usable = {name: case for name, case in found.items() if not seen or _can_be_tracked(case, seen)}
    if not usable:
        raise InputError(
            f"No hero has checkpoints both within and after its first {100 * seen:g}%. Leave out {option('seen')}.",
            "no_cases",
        )
    jobs = {
        (model, name): _Job(method[name], case, seen, seed, draws, metric, perplexity)
        for model, method in methods.items()
        for name, case in usable.items()
    }
    parts, failures = _run_all(jobs, executor, f"Backtesting {counted(len(usable), 'case')}")
    if not parts:
        raise InputError(
            f"Nothing could be forecast. {next(iter(failures.values()))}", "nothing_fitted"
        )
    rows = (
        pd.concat(parts, names=["model", "case"])
        .reset_index(["model", "case"])
        .reset_index(drop=True)
    )
    rows["family"] = rows["case"].map(family_of)
    places = rows[["model", "measure", *NESTING]]
    scores = pd.concat(
        score_checkpoints(
            own, own["outcome"], own["progress"], relative=measure == "loss"
        ).set_axis(own.index)
        for measure, own in rows.groupby("measure")
    )
    scores = places.join(scores)
    table = average(scores, NESTING[2:], ["model", "measure", *NESTING[:2]])
    families = average(table, [], ["model", "measure", "family"])
    overall = average(families, [], ["model", "measure"])
    counts = table.groupby(["model", "measure"]).agg(
        cases=("case", "size"), families=("family", "nunique")
    )
    overall = overall.join(counts, on=["model", "measure"])
    table = table.join(rows.groupby(["model", "case"])["sampler_ok"].all(), on=["model", "case"])
    columns = [f"in_{width}" for width in WIDTHS]
    calibration = overall.reindex(columns=["model", "measure", *columns])
    calibration = calibration.melt(
        ["model", "measure"], columns, "interval", "coverage", ignore_index=False
    )
    calibration = calibration.sort_index(kind="stable")
    calibration["interval"] = calibration["interval"].str.removeprefix("in_").astype(int)
    skipped = pd.DataFrame(
        [(*key, str(reason), reason.code) for key, reason in failures.items()],
        columns=["model", "case", "reason", "code"],
    )
    shown = [*places, "tokens", "progress", "times_largest_rung", "outcome", *interval_levels()]
    return Backtest(
        table=table[["model", "measure", "family", "case", *FIGURES, "sampler_ok"]],
        families=families[["model", "measure", "family", *FIGURES]],
        overall=overall[["model", "measure", "cases", "families", *FIGURES]],
        checkpoints=rows.reindex(columns=shown),
        calibration=calibration.dropna().reset_index(drop=True),
        skipped=skipped,
        seen=seen,
        seed=seed,
        findings=(
            *_sampler_findings(table),
            *_coverage_findings(overall[~overall["model"].isin(BASELINES)]),
        ),
        warnings=tuple(_skipped_warnings(skipped, len(usable))),
        assumptions=tuple(_assumptions(found, usable, seen)),
    )


def read_backtest_cases(
    source: LadderSource | Sequence[str | Path],
    hero_flops: float | str | None,
    metric: str | None,
    perplexity: bool,
    exclude: Iterable[str],
    best: bool = False,
) -> dict[str, Case | Path]:
    """The cases by name. One of accuracies stays a folder."""
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if hero_flops is not None:
        if len(sources) != 1:
            raise InputError(
                f"{option('hero_flops')} splits one table, and {len(sources)} are given.",
                "no_cases",
            )
        name = Path(sources[0]).stem if isinstance(sources[0], str | os.PathLike) else "ladder"
        runs = as_ladder(sources[0], metric, perplexity, exclude)
        case = split_ladder(name, runs, as_number(option("hero_flops"), hero_flops))
        # Only the rungs: picking the best hero would choose by the outcome.
        return {name: replace(case, ladder=as_ladder(case.ladder, best=best))}
    if not sources or any(
        not isinstance(each, str | os.PathLike) or Path(each).is_file() for each in sources
    ):
        raise InputError(
            f"Give a folder of cases, or one table with {option('hero_flops')} to say which runs are the heroes.",
            "no_cases",
        )
    if exclude:
        raise InputError(
            f"{option('exclude')} needs one table. Remove the run from its case.",
            "conflicting_options",
        )
    found: dict[str, Case | Path] = {}
    for folder in (place for each in sources for place in case_folders(str(each))):
        if (name := folder.resolve().name) in found:
            raise InputError(f"Two cases are named {name!r}. Rename one's folder.", "name_taken")
        found[name] = (
            folder if is_accuracy_case(folder) else read_case(folder, metric, perplexity, best)
        )
    return found


def _can_be_tracked(case: Case | Path, seen: float) -> bool:
    return isinstance(case, Case) and bool(
        (case.hero.progress <= seen).any() and case.unseen(seen).any()
    )


@dataclass(frozen=True, eq=False)
class _Job:
    method: Variant | str  # a baseline goes by its name
    case: Case | Path
    seen: float
    seed: int
    draws: int | None
    metric: str | None
    perplexity: bool


def _run_all[Key](
    jobs: Mapping[Key, _Job], executor: Executor | None, title: str
) -> tuple[dict[Key, pd.DataFrame], dict[Key, Note]]:
    laws = {
        key: find_law(job.method.law)
        for key, job in jobs.items()
        if isinstance(job.method, Variant)
    }
    return run_all(
        {key: partial(_forecasts, job, laws.get(key)) for key, job in jobs.items()}, executor, title
    )


def _forecasts(job: _Job, law: Law | None) -> pd.DataFrame:
    """One method's forecast at each checkpoint that it has not seen, beside the outcome."""
    if law:
        adopt_law(law)  # a worker process has not run the user's register_law
    if isinstance(case := job.case, Path):
        return _accuracy_forecasts(job, case)
    hero = case.hero
    live = hero.checkpoints[["run", "tokens"]].assign(
        loss=np.where(hero.progress <= job.seen, case.outcomes, np.nan)
    )
    if isinstance(job.method, str):
        with single_threaded():
            bands = baseline_bands(job.method, case.ladder, hero, job.seed, WIDTHS)
        bands, sound = shifted(bands, live["run"], live["loss"].to_numpy()), True
    else:
        fit = fit_variant(job.method, replace(case.ladder, hero=None), job.seed, job.draws)
        issued = forecast(fit, hero, intervals=WIDTHS)
        updated = (
            track(issued.fit, live.astype({"run": str}), same_metric=True, intervals=WIDTHS)
            if job.seen
            else issued
        )
        bands, sound = updated.table[list(interval_levels(WIDTHS))], sampler_ok(fit)
    rows = bands.assign(
        measure="loss",
        task="",
        run=live["run"].astype(str),
        tokens=live["tokens"],
        progress=hero.progress,
        times_largest_rung=np.asarray(reach(case.ladder, hero))[hero.run_index],
        outcome=case.outcomes,
        sampler_ok=sound,
    )
    return rows[case.unseen(job.seen)]


def _accuracy_forecasts(job: _Job, folder: Path) -> pd.DataFrame:
    if isinstance(job.method, str):
        raise InputError(
            "The least-squares baselines forecast a loss, not accuracies.", "unsuitable_model"
        )
    keywords = {
        "seed": job.seed,
        "draws": job.draws,
        "metric": job.metric,
        "perplexity": job.perplexity,
    }
    rows = score_accuracy_case(folder, model=job.method, **keywords)
    return rows.rename(columns={"truth": "outcome"}).assign(measure="accuracy")


def _sampler_findings(table: pd.DataFrame) -> list[Finding]:
    if (failed := table[~table["sampler_ok"]]).empty:
        return [
            Finding(
                "sampler", "ok", "The sampler passed its checks in every case.", code="sampler_ok"
            )
        ]
    text = f"The sampler failed its checks for {listed(failed['model'] + ' on ' + failed['case'])}."
    return [
        Finding(
            "sampler",
            "problem",
            text,
            f"Leave out {option('draws')}, or raise it.",
            code="sampler_failed",
        )
    ]


def _coverage_findings(overall: pd.DataFrame) -> list[Finding]:
    """A binomial test in which a family is one trial, since its checkpoints miss together."""
    found = []
    for row in records(overall.dropna(subset="in_90")):
        if binom.cdf(round(row["in_90"] / 100 * row["families"]), row["families"], 0.9) < UNLIKELY:
            text = (
                f"The 90% intervals of {row['model']} are too narrow: they held {row['in_90']:.0f}% over "
                f"{row['families']} families, which chance does not explain."
            )
            remedy = "Do not rely on them for ladders like these; `calibrate` learns error sizes from the cases."
            found.append(Finding("coverage", "problem", text, remedy, code="low_coverage"))
    return found


def _skipped_warnings(skipped: pd.DataFrame, cases: int) -> list[Note]:
    return [
        Note(
            f"{model} could not forecast {len(own)} of the {cases} cases, so its means are over the others: "
            f"{listed(own['case'])}.",
            "cases_skipped",
            str(model),
        )
        for model, own in skipped.groupby("model", sort=False)
    ]


def _assumptions(
    found: Mapping[str, Case | Path], usable: Mapping[str, Case | Path], seen: float
) -> list[Note]:
    families = len(set(map(family_of, usable)))
    notes = [
        Note(
            "Figures are averaged over a run's checkpoints, then runs, cases and families. The first "
            f"{EARLIEST_SCORED:.0%} of a run counts only in early_in_90.",
            "scoring",
        ),
        Note(
            f"A family's checkpoints miss together, so coverage rests on {counted(families, 'independent trial')} "
            f"and has a standard error of up to {30 / np.sqrt(families):.0f} points.",
            "scoring",
        ),
    ]
    if left := [name for name in found if name not in usable]:
        text = f"Left out for want of losses both within and after the first {100 * seen:g}%: {listed(left)}."
        notes.append(Note(text, "cases_left_out"))
    read = {
        name: [Note(note, getattr(note, "code", "note")) for note in case.notes]
        for name, case in usable.items()
        if isinstance(case, Case)
    }
    return [*notes, *merged_notes(read)]
