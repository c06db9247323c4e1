"""Cases for a backtest: a ladder, and larger runs whose outcomes are kept apart from their plan."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import as_ladder
from bayes_forecast.notes import Note
from bayes_forecast.readers import Columns, Where, read_runs
from bayes_forecast.runs.hero import MOST_CHECKPOINTS
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.sentences import backtest as sentences

LADDER = "ladder.csv"
HERO = "hero.csv"

# How a case is cut. All four are judgements.
FAR_SHARE = 0.25  # of the largest rung's compute, which the rungs of the `far` cut have at most
SAME_SIZE = 1.3  # rungs within this factor of the largest size are the heroes of the `next` cut
FEWEST_RUNGS = 3  # that a cut must keep
LEAST_SPAN = 2.0  # of a cut's compute, from its smallest rung to its largest


@dataclass(frozen=True, eq=False)
class Case:
    """A ladder and its finished heroes.

    Attributes
    ----------
    name : str
    ladder : Ladder
    hero : RunSet
        The plan, without losses.
    outcomes : numpy.ndarray
        The loss at each of the hero's checkpoints.
    notes : tuple of Note
        What reading dropped, converted or assumed.
    """

    name: str
    ladder: Ladder
    hero: RunSet
    outcomes: np.ndarray
    notes: tuple[Note, ...] = ()

    @classmethod
    def of(cls, name: str, ladder: Ladder, finished: RunSet, notes: Iterable[Note] = ()) -> Case:
        """Hide the outcomes of the `finished` runs. Long logs are thinned back from their ends."""
        rows = finished.checkpoints
        stride = math.ceil(len(rows) / max(MOST_CHECKPOINTS - len(finished.plans), 1))
        from_end = rows.groupby("run", observed=True).cumcount(ascending=False)
        rows = rows[from_end % stride == 0].reset_index(drop=True)

        # A logged learning rate is part of the plan, and must not be thinned with the losses.
        phases = finished.plans["phases"]
        rates = {run: rate for run, rate in finished.logged_rates.items() if not phases[run]}
        hero = RunSet(finished.plans, rows.assign(loss=np.nan), given_rates=rates)

        ladder = ladder.on_data_of(hero)
        notes = [*ladder.notes, *notes]
        if stride > 1:
            notes.append(sentences.thinned(stride))
        return cls(name, ladder, hero, rows["loss"].to_numpy(), tuple(notes))

    @property
    def family(self) -> str:
        return family_of(self.name)

    def unseen(self, seen: float) -> np.ndarray:
        """Which checkpoints are still unknown once this share of each run is known.

        A fork repeats its parent's rows, so those that the parent has shown are known too.
        """
        rows = pd.MultiIndex.from_arrays([self.hero.checkpoints["tokens"].fillna(0), self.outcomes])
        return ~rows.isin(rows[self.hero.progress <= seen])


def family_of(name: str) -> str:
    """A case's name up to its first hyphen. Cases of one family miss together."""
    return name.split("-")[0]


def cuts_of(case: Case) -> dict[str, Case]:
    """Cut a case to forecast at several distances.

    Returns
    -------
    dict of str to Case
        `all` is the case as it is, `far` has its heroes and only its smaller rungs, and `next`
        forecasts its largest size from the other rungs. A cut that would leave too short a ladder
        is absent. Each is named `CASE-CUT`, and so stays in its case's family.
    """
    ladder = case.ladder
    flops = ladder.flops
    params = ladder.plans["params"]
    size = params if params.notna().all() else flops**0.5
    cuts = {"all": Case(f"{case.name}-all", ladder, case.hero, case.outcomes, case.notes)}

    cheaper = flops[flops <= FAR_SHARE * flops.max()]
    if _is_a_ladder(cheaper):
        rungs = ladder.select(cheaper.index)
        cuts["far"] = Case(f"{case.name}-far", rungs, case.hero, case.outcomes, case.notes)

    smaller = flops[size <= size.max() / SAME_SIZE]
    if _is_a_ladder(smaller):
        rungs = ladder.select(smaller.index)
        cuts["next"] = Case.of(f"{case.name}-next", rungs, ladder.without(smaller.index))
    return cuts


def _is_a_ladder(flops: pd.Series) -> bool:
    return len(flops) >= FEWEST_RUNGS and flops.max() >= LEAST_SPAN * flops.min()


def case_folders(folder: str | Path) -> list[Path]:
    """The cases in a folder, by name; or the folder itself, if it is one."""
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of cases.", "no_cases")
    if (folder / HERO).exists():
        return [folder]
    inner = [place for place in sorted(folder.iterdir()) if _has_case_file(place)]
    if inner:
        return inner
    if _has_case_file(folder):
        return [folder]  # reading it names the file that is missing
    raise InputError(
        f"{folder} holds no case. Give each a folder with a {LADDER} and a {HERO}, or give one "
        f"table and {option('hero_flops')}.",
        "no_cases",
    )


def _has_case_file(folder: Path) -> bool:
    return (folder / LADDER).exists() or (folder / HERO).exists()


def read_case(
    folder: Path,
    metric: str | None = None,
    perplexity: bool = False,
    best: bool = False,
    columns: Columns = None,
    where: Where = None,
) -> Case:
    """Read a folder with a `ladder.csv` and a `hero.csv` that has outcomes."""
    for name in (LADDER, HERO):
        if not (folder / name).exists():
            raise InputError(f"The case {folder} has no {name}.", "incomplete_case")
    ladder = as_ladder(folder / LADDER, metric, perplexity, best=best, columns=columns, where=where)
    heroes = read_runs(
        folder / HERO, metric=ladder.metric, perplexity=perplexity, columns=columns, where=where
    )
    finished = heroes[ladder.metric]
    # Heroes need not make a ladder, so the note that they do not is beside the point.
    notes = [note for note in finished.notes if note.code != "not_a_ladder"]
    return Case.of(folder.resolve().name, ladder, finished, notes)


def read_cases(
    folder: str | Path, metric: str | None = None, perplexity: bool = False
) -> list[Case]:
    """Read every case in a folder."""
    return [read_case(place, metric, perplexity) for place in case_folders(folder)]


def split_ladder(name: str, runs: Ladder, hero_flops: float, best: bool = False) -> Case:
    """The runs with at least `hero_flops` are the heroes, and the others their ladder."""
    flops = runs.flops
    heroes = flops.index[flops >= hero_flops * (1 - 1e-9)]
    if heroes.empty or flops.drop(heroes).nunique() < 2:
        raise InputError(
            f"{option('hero_flops', hero_flops)} must leave two rungs below it and a hero at or "
            f"above it. The runs have {flops.min():.3g} to {flops.max():.3g} FLOPs.",
            "bad_threshold",
        )
    # Only the rungs are cut to the best of a sweep: to pick a hero would be to look at outcomes.
    rungs = as_ladder(replace(runs.without(heroes), hero=None), best=best)
    return Case.of(name, rungs, runs.select(heroes))
