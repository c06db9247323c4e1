"""The result of `tune`."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from bayes_forecast.inference.posterior import by_chain_and_draw
from bayes_forecast.intervals import Row, records, summarise
from bayes_forecast.notes import Finding, Note
from bayes_forecast.results import Result
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.sentences import tuning as say
from bayes_forecast.tuning.posterior import SweepPosterior

if TYPE_CHECKING:
    import pymc as pm


@dataclass(frozen=True, eq=False, repr=False)
class Tuning(Result):
    """A hero's best peak learning rate and batch size.

    Attributes
    ----------
    table : pandas.DataFrame
        `tune.csv`: by `run` and `setting`, the median and intervals of the best value, and the
        `recommended` one, which has the least expected loss.
    costs : pandas.DataFrame
        By `run` and `choice` (recommended or planned): the setting, the median and intervals of
        the percent by which its loss is above the best setting's, and `probability_diverges`.
    to_add : pandas.DataFrame
        A run for each edge of a grid on which a scale's best run lies, the largest scale first.
    findings, warnings, assumptions
        As in a forecast.

    Examples
    --------
    >>> tuning = bf.tune("sweep.csv", params="1B", total_tokens="20B")  # doctest: +SKIP
    >>> tuning.table.set_index("setting")["recommended"]  # doctest: +SKIP
    """

    _presenter = "tuning"
    hero: RunSet
    table: pd.DataFrame
    costs: pd.DataFrame
    to_add: pd.DataFrame
    findings: tuple[Finding, ...]
    warnings: tuple[Note, ...]
    assumptions: tuple[Note, ...]
    _fit: SweepPosterior

    @property
    def runs(self) -> pd.DataFrame:
        """The sweep's runs as they were fitted, with their `scale` and whether they `diverged`."""
        return self._fit.model.sweep.runs.copy()

    @property
    def posterior(self) -> xr.Dataset:
        """The parameters by chain and draw."""
        return by_chain_and_draw(self._fit.samples)

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """By parameter: the posterior's median and intervals, its `prior` and the `reason`."""
        rows = []
        for name, prior in self._fit.model.priors.items():
            about = {"prior": str(prior), "reason": prior.reason}
            rows.append({"parameter": name, **summarise(self._fit.draws[name]), **about})
        return pd.DataFrame(rows)

    @cached_property
    def scales(self) -> pd.DataFrame:
        """By scale of the sweep and `setting`: the median and intervals of the best value."""
        model = self._fit.model
        rows = []
        for scale, about in enumerate(records(model.sweep.scales)):
            surface = self._fit.at_scale(scale)
            if model.sweep.varies_batch:
                best = {"peak_lr": surface.best_rate(), "batch_tokens": surface.best_batch}
            else:
                best = {"peak_lr": surface.best_rate(model.batch[model.scale == scale][0])}
            for setting, octaves in best.items():
                summary = summarise(model.natural(setting, octaves))
                rows.append({"scale": scale, **about, "setting": setting, **summary})
        return pd.DataFrame(rows)

    def to_pymc(self) -> pm.Model:
        """The PyMC model whose posterior this is.

        Returns
        -------
        pymc.Model
        """
        from bayes_forecast.tuning.pymc_model import pymc_model  # slow to import

        return pymc_model(self._fit.model)

    def to_datatree(self) -> xr.DataTree:
        """The groups `posterior` and `sample_stats`, for ArviZ.

        Returns
        -------
        xarray.DataTree
        """
        stats = by_chain_and_draw(self._fit.sample_stats)
        return xr.DataTree.from_dict({"posterior": self.posterior, "sample_stats": stats})

    def _best(self, run: str) -> dict[str, Row]:
        """One run's rows of `table` by setting, without a batch that was not swept."""
        rows = {row["setting"]: row for row in records(self.table[self.table["run"] == run])}
        if not self._fit.model.sweep.varies_batch:
            rows.pop("batch_tokens", None)
        return rows

    def _costs(self, run: str) -> dict[str, Row]:
        """One run's rows of `costs`, by choice."""
        return {row["choice"]: row for row in records(self.costs[self.costs["run"] == run])}

    def _headline(self) -> list[str]:
        lines = []
        for run, plan in self.hero.plans.to_dict("index").items():
            costs = self._costs(run)
            lines.append(say.recommendation(run, plan, costs["recommended"], self._best(run)))
            if "planned" in costs:
                lines.append(say.planned(costs["planned"]))
        return lines

    def _answer(self) -> dict[str, object]:
        return {
            "seed": self._fit.seed,
            "hero": records(self.hero.plans.reset_index()),
            "settings": records(self.table),
            "costs": records(self.costs),
            "to_add": records(self.to_add),
            "scales": records(self.scales),
            "parameters": records(self.parameters),
            "sampler_ok": not self._fit.health.problems,
            "sampler": asdict(self._fit.health),
        }
