"""A forecast of benchmark scores, and its saved form."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.accuracy.routes import Chain
from bayes_forecast.accuracy.scores import Scores
from bayes_forecast.accuracy.tasks import MEAN, Task, as_share
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit
from bayes_forecast.forecasting import checkpoint_columns, run_ends, with_run_ends
from bayes_forecast.intervals import Row, records, summarise
from bayes_forecast.notes import Finding, Note, listed
from bayes_forecast.results import Result
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.storage import Groups, fit_from_groups, fit_groups

if TYPE_CHECKING:
    import pymc as pm

FORMAT = 1
MOST_RUNS_SAID = 3


@dataclass(frozen=True, eq=False, repr=False)
class AccuracyForecast(Result):
    """A hero's benchmark scores at every checkpoint, as shares from 0 to 1.

    Attributes
    ----------
    table, final : DataFrame
        The intervals of each task, and of their `mean`, by checkpoint and at the end of each run.
    draws : Dataset
        Joint draws of what will be measured: `accuracy` by `draw`, `task` and `checkpoint`, and the weighted `mean`.
    tasks : DataFrame
        Each task's `chance` and `questions` with where they came from, its `loss` and `weight`, and `at_chance`.
    routes : DataFrame
        What each route says by itself of the end of each run, with its `weight` in that task's mixture.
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
        """The mean of the largest runs, and the probabilities that were asked for."""
        means = self.final[self.final["task"] == find_task(MEAN, self._tasks)].set_index(
            "run", drop=False
        )
        largest = records(means.loc[self.hero.flops.nlargest(MOST_RUNS_SAID).index])
        return [
            f"{_who(row)} should end at {row['median']:.1%} {_where(row)}, and with 90% probability between "
            f"{row['lower_90']:.1%} and {row['upper_90']:.1%}."
            for row in largest
        ] + [
            f"{_who(row)} scores at least {row['at_least']:.1%} {_where(row)} with a probability of "
            f"{_probability_text(row['probability'])}."
            for row in records(self.probabilities)
        ]

    def _headline(self) -> list[str]:
        table = self.final[["run", "task", "median", "lower_90", "upper_90"]]
        return [*self._sentences(), table.to_string(index=False, float_format="{:.1%}".format)]

    @cached_property
    def _by_name(self) -> dict[str, np.ndarray]:
        draws = {task.name: self._samples[:, index] for index, task in enumerate(self._tasks)}
        if len(draws) > 1:
            weights = np.array([task.weight for task in self._tasks])
            draws[MEAN] = np.clip(
                np.einsum("dtc,t->dc", self._samples, weights / weights.sum()), 0, 1
            )
        return draws

    @cached_property
    def draws(self) -> xr.Dataset:
        places = checkpoint_columns(self.hero)
        mean = self._by_name[find_task(MEAN, self._tasks)]
        return xr.Dataset(
            {
                "accuracy": (("draw", "task", "checkpoint"), self._samples[..., : len(places)]),
                MEAN: (("draw", "checkpoint"), mean[:, : len(places)]),
            },
            coords={name: ("checkpoint", column.to_numpy()) for name, column in places.items()}
            | {"task": [task.name for task in self._tasks]},
        )

    @cached_property
    def table(self) -> pd.DataFrame:
        places = checkpoint_columns(self.hero)
        return self._summary(places, np.arange(len(places)))

    @cached_property
    def final(self) -> pd.DataFrame:
        return self._summary(pd.DataFrame({"run": self.hero.plans.index}), run_ends(self.hero))

    def _summary(self, places: pd.DataFrame, columns: np.ndarray) -> pd.DataFrame:
        parts = [
            pd.DataFrame(
                {
                    "task": name,
                    **places,
                    **summarise(draws[:, columns].astype(float), self._intervals),
                }
            )
            for name, draws in self._by_name.items()
        ]
        return pd.concat(parts, ignore_index=True)

    @property
    def tasks(self) -> pd.DataFrame:
        table = (
            pd.DataFrame(map(asdict, self._tasks))
            .drop(columns="percent")
            .rename(columns={"name": "task"})
        )
        return table.assign(
            at_chance=table["task"].isin([n.about for n in self.warnings if n.code == "at_chance"])
        )

    @property
    def probabilities(self) -> pd.DataFrame:
        rows = [
            (task, run, score, self.probability(score, task, run))
            for task, score in self._at_least
            for run in self.hero.plans.index
        ]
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
        runs = list(self.hero.plans.index)
        if run not in runs and (run is not None or len(runs) > 1):
            raise InputError(f"Choose a run among: {listed(runs, 20)}.", code="unknown_run")
        draws = self._by_name[find_task(task, self._tasks)][
            :, run_ends(self.hero)[runs.index(run or runs[0])]
        ]
        return float((draws >= np.float32(as_share(at_least, "The score"))).mean())

    def to_pymc(self, route: str = "loss") -> pm.Model:
        """The links of one route as a PyMC model, on the scores that were fitted.

        Parameters
        ----------
        route : {"loss", "task_loss", "direct"}

        Returns
        -------
        pymc.Model
            `accuracy_0`, `accuracy_1`, ... are the observed scores, in the order of the coordinate `task`.

        Examples
        --------
        >>> scores = bf.forecast_accuracy("scored.csv", params="7B", total_tokens="1T")
        >>> "ceiling" in scores.to_pymc().named_vars
        True
        """
        from bayes_forecast.accuracy.pymc_model import build_model

        if route not in (routes := list(self.routes["route"].unique())):
            raise InputError(
                f"This forecast has no route {route!r}. It has: {listed(routes)}.",
                code="unknown_route",
            )
        chain = Chain(
            self.fit,
            self._tasks,
            self._scored.table,
            with_run_ends(self.hero),
            self._live,
            len(self._samples),
        )
        return build_model([link for link, *_ in chain.links[route].values()])

    def _answer(self) -> dict[str, object]:
        return {
            "metric": self.fit.metric,
            "model": self.fit.model,
            "seed": self.fit.seed,
            "hero": records(self.hero.plans.reset_index()),
            "tasks": records(self.tasks),
            "final": records(self.final),
            "probabilities": records(self.probabilities),
            "routes": records(self.routes),
            "checkpoints": records(self.table),
        }


def find_task(name: str, tasks: tuple[Task, ...]) -> str:
    """The task of that name, or the only one whose name holds it. One task is its own mean."""
    names = [task.name for task in tasks]
    if name == MEAN:
        return MEAN if len(names) > 1 else names[0]
    found = (
        [name] if name in names else [each for each in names if name.casefold() in each.casefold()]
    )
    if len(found) != 1:
        cause = "could be any of" if found else "is not among"
        raise InputError(
            f"The task {name!r} {cause}: {listed(found or names, 20)}.", code="unknown_task"
        )
    return found[0]


def _who(row: Row) -> str:
    return "The hero" if row["run"] == "hero" else row["run"]


def _where(row: Row) -> str:
    return "on average over the tasks" if row["task"] == MEAN else f"on {row['task']}"


def _probability_text(probability: float) -> str:
    return (
        "under 1%"
        if probability < 0.01
        else "over 99%"
        if probability > 0.99
        else f"{probability:.0%}"
    )


def accuracy_groups(result: AccuracyForecast) -> Groups:
    """The fit of the loss as `fit.nc` has it, and the rest below `accuracy`."""
    notes = {
        "warnings": result.warnings,
        "assumptions": result.assumptions,
        "read_notes": result._scored.notes,
    }
    about: dict[str, object] = {
        name: [{"text": note, **vars(note)} for note in each] for name, each in notes.items()
    }
    about |= {
        "tasks": list(map(asdict, result._tasks)),
        "findings": list(map(asdict, result.findings)),
    }
    about |= {"intervals": result._intervals, "at_least": result._at_least}
    tables = {"scores": result._scored.table, "live": result._live, "routes": result.routes}
    return fit_groups(result.fit) | {
        "accuracy": xr.Dataset(
            {"accuracy": (("draw", "task", "checkpoint"), result._samples)},
            coords={"task": [task.name for task in result._tasks]},
            attrs={"format": FORMAT} | {name: json.dumps(value) for name, value in about.items()},
        ),
        "accuracy_posterior": result.posterior,
        **{
            f"accuracy_{name}": xr.Dataset(
                {column: ("row", table[column].to_numpy()) for column in table}
            )
            for name, table in tables.items()
        },
    }


def accuracy_from_groups(groups: Groups) -> AccuracyForecast:
    stored = dict(groups["accuracy"].attrs)
    if (found := stored.pop("format")) > FORMAT:
        raise InputError(
            f"These scores have format {found}, so upgrade bayes-forecast to open them.",
            "newer_format",
        )
    about = {name: json.loads(text) for name, text in stored.items()}
    warnings, assumptions, read_notes = (
        tuple(Note(**note) for note in about[name])
        for name in ("warnings", "assumptions", "read_notes")
    )
    scores, live, routes = (
        pd.DataFrame({column: array.values for column, array in groups[f"accuracy_{name}"].items()})
        for name in ("scores", "live", "routes")
    )
    return AccuracyForecast(
        fit=fit_from_groups(groups),
        hero=RunSet.from_dataset(groups["hero"]),
        routes=routes,
        posterior=groups["accuracy_posterior"],
        findings=tuple(Finding(**finding) for finding in about["findings"]),
        warnings=warnings,
        assumptions=assumptions,
        _scored=Scores(tuple(Task(**task) for task in about["tasks"]), scores, list(read_notes)),
        _live=live,
        _samples=groups["accuracy"]["accuracy"].values,
        _intervals=tuple(about["intervals"]),
        _at_least=tuple(map(tuple, about["at_least"])),
    )
