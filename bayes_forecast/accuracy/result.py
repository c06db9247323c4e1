"""A forecast of benchmark scores, and its saved form."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.accuracy.routes import ScoreModel
from bayes_forecast.accuracy.scores import Scores
from bayes_forecast.accuracy.tasks import MEAN, Task, as_share, find_task
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import records, summarise
from bayes_forecast.notes import Finding, Note, listed
from bayes_forecast.planning import checkpoint_columns, run_ends, with_run_ends
from bayes_forecast.results import Result
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.sentences import accuracy as sentences
from bayes_forecast.sentences.forecast import plan_text
from bayes_forecast.storage import Groups, fit_from_groups, fit_groups
from bayes_forecast.storage.privacy import Redaction

if TYPE_CHECKING:
    import pymc as pm

FORMAT = 1  # of the groups of scores; the fit in the same file has a format of its own
MOST_RUNS_SAID = 3


@dataclass(frozen=True, eq=False, repr=False)
class AccuracyForecast(Result):
    """A hero's benchmark scores at every checkpoint, as shares from 0 to 1.

    Attributes
    ----------
    table, final : DataFrame
        The intervals of each task and of their `mean`, by checkpoint and at the end of each run.
    draws : Dataset
        Joint draws of what will be measured: `accuracy` by `draw`, `task` and `checkpoint`, and
        the weighted `mean`.
    tasks : DataFrame
        Each task's `chance` and `questions` with where they came from, its `loss`, `weight` and
        `shots`, and `at_chance`.
    routes : DataFrame
        What each route says by itself of the end of each run, with its `weight` in that task's
        mixture.
    probabilities : DataFrame
        The answers to `at_least`.
    posterior : Dataset
        The links' parameters by `route`, `task` and `draw`.
    fit : Fit
        The fit of the loss, with its forecast as issued.

    Examples
    --------
    >>> scores = bf.forecast_accuracy("scored.csv", params="7B", total_tokens="1T")
    >>> list(scores.final["task"])
    ['acc_hellaswag', 'acc_piqa', 'mean']
    >>> scores.probability(0.3, "hellaswag") > 0.9
    True
    """

    fit: Fit
    hero: RunSet
    routes: pd.DataFrame
    posterior: xr.Dataset
    findings: tuple[Finding, ...]
    warnings: tuple[Note, ...]
    assumptions: tuple[Note, ...]
    _scored: Scores
    _live: pd.DataFrame
    _samples: np.ndarray  # by draw, task and checkpoint of `with_run_ends(hero)`
    _intervals: tuple[float, ...] = ()
    _at_least: tuple[tuple[str, float], ...] = ()

    _presenter = "accuracy"

    @property
    def _tasks(self) -> tuple[Task, ...]:
        return self._scored.tasks

    def _sentences(self) -> list[str]:
        """The mean score of the largest runs, and the probabilities that were asked for."""
        means = self.final[self.final["task"] == find_task(MEAN, self._tasks)]
        largest = self.hero.flops.nlargest(MOST_RUNS_SAID).index
        rows = records(means.set_index("run", drop=False).loc[largest])
        plans = map(plan_text, records(self.hero.plans.loc[largest]))
        return [
            *map(sentences.final_score, rows, plans),
            *map(sentences.chance_of_score, records(self.probabilities)),
        ]

    def _headline(self) -> list[str]:
        table = self.final[["run", "task", "median", "lower_90", "upper_90"]]
        return [*self._sentences(), table.to_string(index=False, float_format="{:.1%}".format)]

    @cached_property
    def _by_name(self) -> dict[str, np.ndarray]:
        """Draws `(draws, checkpoints)` of each task, and of their mean if there are several."""
        draws = {task.name: self._samples[:, index] for index, task in enumerate(self._tasks)}
        if len(draws) > 1:
            weights = np.array([task.weight for task in self._tasks])
            mean = np.einsum("dtc,t->dc", self._samples, weights / weights.sum())
            draws[MEAN] = np.minimum(mean, 1.0)  # rounding can pass it
        return draws

    @cached_property
    def draws(self) -> xr.Dataset:
        places = checkpoint_columns(self.hero)
        mean = self._by_name[find_task(MEAN, self._tasks)]
        variables = {
            "accuracy": (("draw", "task", "checkpoint"), self._samples[..., : len(places)]),
            MEAN: (("draw", "checkpoint"), mean[:, : len(places)]),
        }
        coords = {name: ("checkpoint", column.to_numpy()) for name, column in places.items()}
        return xr.Dataset(variables, coords).assign_coords(task=[task.name for task in self._tasks])

    @cached_property
    def table(self) -> pd.DataFrame:
        places = checkpoint_columns(self.hero)
        return self._summary(places, np.arange(len(places)))

    @cached_property
    def final(self) -> pd.DataFrame:
        return self._summary(pd.DataFrame({"run": self.hero.plans.index}), run_ends(self.hero))

    def _summary(self, places: pd.DataFrame, checkpoints: np.ndarray) -> pd.DataFrame:
        parts = []
        for name, draws in self._by_name.items():
            bands = summarise(draws[:, checkpoints].astype(float), self._intervals)
            parts.append(pd.DataFrame({"task": name, **places, **bands}))
        return pd.concat(parts, ignore_index=True)

    @property
    def tasks(self) -> pd.DataFrame:
        table = pd.DataFrame(map(asdict, self._tasks)).rename(columns={"name": "task"})
        at_chance = [note.about for note in self.warnings if note.code == "at_chance"]
        return table.drop(columns="percent").assign(at_chance=table["task"].isin(at_chance))

    @property
    def probabilities(self) -> pd.DataFrame:
        rows = []
        for task, score in self._at_least:
            for run in self.hero.plans.index:
                rows.append((task, run, score, self.probability(score, task, run)))
        return pd.DataFrame(rows, columns=["task", "run", "at_least", "probability"])

    def probability(self, at_least: float | str, task: str = MEAN, run: str | None = None) -> float:
        """How likely the hero is to end with a score of at least this.

        Parameters
        ----------
        at_least : float or str
            A share such as 0.6, or a percentage such as 60 or "60%".
        task : str
            A task, or a part of its name that no other has. By default, the mean of the tasks.
        run : str, optional
            Which run, if the plan has several.

        Returns
        -------
        float

        Examples
        --------
        >>> scores = bf.forecast_accuracy("scored.csv", params="7B", total_tokens="1T")
        >>> scores.probability("99%", "piqa") < 0.05
        True
        """
        ends = dict(zip(self.hero.plans.index, run_ends(self.hero), strict=True))
        if run is None and len(ends) == 1:
            (run,) = ends
        if run not in ends:
            raise InputError(f"Choose a run among: {listed(ends, 20)}.", "unknown_run")
        draws = self._by_name[find_task(task, self._tasks)][:, ends[run]]
        return float((draws >= np.float32(as_share(at_least, "The score"))).mean())

    def to_pymc(self, route: str = "loss") -> pm.Model:
        """The links of one route as a PyMC model, on the scores that were fitted.

        Parameters
        ----------
        route : {"loss", "task_loss", "direct"}

        Returns
        -------
        pymc.Model
            `accuracy_0`, `accuracy_1`, ... are the observed scores, in the order of the coordinate
            `task`.

        Examples
        --------
        >>> scores = bf.forecast_accuracy("scored.csv", params="7B", total_tokens="1T")
        >>> "ceiling" in scores.to_pymc().named_vars
        True
        """
        from bayes_forecast.accuracy.pymc_model import build_model  # PyMC takes seconds to import

        hero = with_run_ends(self.hero)
        count = len(self._samples)
        links = ScoreModel(self.fit, self._tasks, self._scored.table, hero, self._live, count).links
        if route not in links:
            message = f"This forecast has no route {route!r}. It has: {listed(links)}."
            raise InputError(message, "unknown_route")
        return build_model([placed.link for placed in links[route].values()])

    def _answer(self) -> dict[str, object]:
        plans = self.hero.plans.drop(columns=self.hero.extra_columns)
        return {
            "metric": self.fit.metric,
            "model": self.fit.model,
            "seed": self.fit.seed,
            "hero": records(plans.reset_index()),
            "tasks": records(self.tasks),
            "final": records(self.final),
            "probabilities": records(self.probabilities),
            "routes": records(self.routes),
            "checkpoints": records(self.table),
        }


def accuracy_groups(result: AccuracyForecast) -> Groups:
    """The fit of the loss as `fit.nc` has it, and the groups of scores, without what is private."""
    redaction = Redaction(result.fit.ladder, [result.hero], (), result.findings)

    def stored(notes: Iterable[Note]) -> list[dict[str, object]]:
        return [{"text": note, **vars(note)} for note in map(redaction.note, notes)]

    about = {
        "warnings": stored(result.warnings),
        "assumptions": stored(result.assumptions),
        "read_notes": stored(result._scored.notes),
        "tasks": [asdict(task) for task in result._tasks],
        "findings": [asdict(redaction.finding(finding)) for finding in result.findings],
        "intervals": result._intervals,
        "at_least": result._at_least,
    }
    groups = fit_groups(result.fit)
    groups["accuracy"] = xr.Dataset(
        {"accuracy": (("draw", "task", "checkpoint"), result._samples)},
        coords={"task": [task.name for task in result._tasks]},
        attrs={"format": FORMAT, **{name: json.dumps(value) for name, value in about.items()}},
    )
    groups["accuracy_posterior"] = result.posterior
    groups["accuracy_scores"] = _as_group(result._scored.table)
    groups["accuracy_live"] = _as_group(result._live)
    groups["accuracy_routes"] = _as_group(result.routes)
    return groups


def accuracy_from_groups(groups: Groups) -> AccuracyForecast:
    """The reverse of `accuracy_groups`."""
    about = groups["accuracy"].attrs
    if about["format"] > FORMAT:
        raise InputError(
            f"These scores have format {about['format']}, so upgrade bayes-forecast to open them.",
            "newer_format",
        )

    def notes(name: str) -> tuple[Note, ...]:
        return tuple(Note(**note) for note in json.loads(about[name]))

    tasks = tuple(Task(**task) for task in json.loads(about["tasks"]))
    return AccuracyForecast(
        fit=fit_from_groups(groups),
        hero=RunSet.from_dataset(groups["hero"]),
        routes=_as_table(groups["accuracy_routes"]),
        posterior=groups["accuracy_posterior"],
        findings=tuple(Finding(**finding) for finding in json.loads(about["findings"])),
        warnings=notes("warnings"),
        assumptions=notes("assumptions"),
        _scored=Scores(tasks, _as_table(groups["accuracy_scores"]), list(notes("read_notes"))),
        _live=_as_table(groups["accuracy_live"]),
        _samples=groups["accuracy"]["accuracy"].values,
        _intervals=tuple(json.loads(about["intervals"])),
        _at_least=tuple((task, score) for task, score in json.loads(about["at_least"])),
    )


def _as_group(table: pd.DataFrame) -> xr.Dataset:
    return xr.Dataset({column: ("row", table[column].to_numpy()) for column in table})


def _as_table(group: xr.Dataset) -> pd.DataFrame:
    return pd.DataFrame({column: array.values for column, array in group.items()})
