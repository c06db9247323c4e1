"""Cases for a backtest: a ladder, and larger runs whose outcomes are kept apart from their plan."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import as_ladder
from bayes_forecast.notes import Note
from bayes_forecast.readers import read_runs
from bayes_forecast.runs.hero import MOST_CHECKPOINTS
from bayes_forecast.runs.runset import Ladder, RunSet

LADDER, HERO = "ladder.csv", "hero.csv"


@dataclass(frozen=True, eq=False)
class Case:
    """`hero` is a plan without losses, and `outcomes` has the loss at each of its checkpoints."""

    name: str
    ladder: Ladder
    hero: RunSet
    outcomes: np.ndarray
    notes: tuple[str, ...] = ()  # what reading dropped, converted or assumed

    @classmethod
    def of(cls, name: str, ladder: Ladder, finished: RunSet, notes: Iterable[str] = ()) -> Case:
        """Hide the outcomes of the `finished` runs. Very long logs are thinned evenly, back from each run's end."""
        rows = finished.checkpoints
        every = -(-len(rows) // max(MOST_CHECKPOINTS - len(finished.plans), 1))
        rows = rows[
            rows.groupby("run", observed=True).cumcount(ascending=False) % every == 0
        ].reset_index(drop=True)
        rates = {
            run: rate
            for run, rate in finished.logged_rates.items()
            if not finished.plans.at[run, "phases"]
        }
        hero = RunSet(finished.plans, rows.assign(loss=np.nan), given_rates=rates)
        notes = [*ladder.notes, *notes]
        if every > 1:
            notes.append(Note(f"One in {every} of the heroes' checkpoints is scored.", "thinned"))
        return cls(name, ladder, hero, rows["loss"].to_numpy(), tuple(notes))

    @property
    def family(self) -> str:
        return family_of(self.name)

    def unseen(self, seen: float) -> np.ndarray:
        """Which checkpoints are still unknown once this share of each run is. A fork repeats its parent's rows."""
        rows = pd.MultiIndex.from_arrays([self.hero.checkpoints["tokens"].fillna(0), self.outcomes])
        return ~rows.isin(rows[self.hero.progress <= seen])


def family_of(name: str) -> str:
    """Cases of one family miss together, so each family counts once."""
    return name.split("-")[0]


def case_folders(folder: str | Path) -> list[Path]:
    """The cases in a folder, by name; or the folder itself, if it is one."""
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of cases.", "no_cases")
    is_case = {
        place: any((place / name).exists() for name in (LADDER, HERO))
        for place in (folder, *sorted(folder.iterdir()))
    }
    inner = [place for place in is_case if is_case[place] and place != folder]
    found = [folder] if (folder / HERO).exists() or (is_case[folder] and not inner) else inner
    if not found:
        raise InputError(
            f"{folder} holds no case. Give each a folder with a {LADDER} and a {HERO}, or give one table and "
            f"{option('hero_flops')}.",
            "no_cases",
        )
    return found


def read_case(
    folder: Path, metric: str | None = None, perplexity: bool = False, best: bool = False
) -> Case:
    for name in (LADDER, HERO):
        if not (folder / name).exists():
            raise InputError(f"The case {folder} has no {name}.", "incomplete_case")
    ladder = as_ladder(folder / LADDER, metric, perplexity, best=best)
    finished = read_runs(folder / HERO, metric=ladder.metric, perplexity=perplexity)[ladder.metric]
    # Heroes need not make a ladder, so the note that they do not is beside the point.
    notes = [note for note in finished.notes if getattr(note, "code", "") != "not_a_ladder"]
    return Case.of(folder.resolve().name, ladder, finished, notes)


def read_cases(
    folder: str | Path, metric: str | None = None, perplexity: bool = False
) -> list[Case]:
    return [read_case(place, metric, perplexity) for place in case_folders(folder)]


def split_ladder(name: str, runs: Ladder, hero_flops: float) -> Case:
    """The runs with at least `hero_flops` are the heroes, and the others their ladder."""
    heroes = runs.flops.index[runs.flops >= hero_flops * (1 - 1e-9)]
    if not len(heroes) or runs.flops.drop(heroes).nunique() < 2:
        raise InputError(
            f"{option('hero_flops', hero_flops)} must leave two rungs below it and a hero at or above it. The runs "
            f"have {runs.flops.min():.3g} to {runs.flops.max():.3g} FLOPs.",
            "bad_threshold",
        )
    return Case.of(name, runs.without(heroes), runs.select(heroes))
