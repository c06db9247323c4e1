"""Forecast a hero run from a fit.

A new plan is first issued: drawn from the model, and kept as data. Every forecast is then read from
that data, so one that was loaded years later is the same as the first.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.checks.caveats import hero_warnings, ladder_assumptions, reach
from bayes_forecast.checks.findings import quick_findings
from bayes_forecast.checks.plans import plan_notes
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, require_fit
from bayes_forecast.intervals import (
    as_intervals,
    interval_levels,
    quantiles,
    records,
)
from bayes_forecast.model.features import points_of
from bayes_forecast.notes import Finding, Note
from bayes_forecast.planning import (
    HeroSource,
    checkpoint_columns,
    resolve_hero,
    run_ends,
    with_run_ends,
)
from bayes_forecast.prediction import cooled_columns, sample_heroes
from bayes_forecast.record import ISSUED_LEVELS, Issued, level_row
from bayes_forecast.results import Result, warns
from bayes_forecast.runs.calendar import Calendar
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.sentences.forecast import final_sentence, plan_text
from bayes_forecast.sentences.tuning import SETTING_WARNINGS
from bayes_forecast.threads import single_threaded

if TYPE_CHECKING:
    import pymc as pm


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Result):
    """A hero's loss at every checkpoint.

    Attributes
    ----------
    table : pandas.DataFrame
        The median and intervals of the loss by checkpoint: `forecast.csv`.
    final : pandas.DataFrame
        The same at the end of each run, with `times_largest_rung`.
    draws : xarray.Dataset
        Joint draws over `draw` and `checkpoint`: `curve` without evaluation noise, and `loss` as
        it will be measured.
    fit : Fit
        The fit with this forecast as issued, which is what `track` needs.
    findings, warnings, assumptions
        Whether to trust it, where the hero is unlike the ladder, and what was assumed. Each has a
        `code`.

    Examples
    --------
    >>> forecast = bf.forecast(bf.load("hero/fit.nc"))
    >>> chance_of_two = float((forecast.draws["loss"][:, -1] < 2.0).mean())
    """

    _presenter = "forecast"
    fit: Fit
    hero: RunSet
    table: pd.DataFrame
    final: pd.DataFrame
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...]

    @cached_property
    def findings(self) -> list[Finding]:
        """Whether to trust it."""
        stored = _issued(self.fit).findings
        return quick_findings(self.fit, self.hero) if stored is None else list(stored)

    @cached_property
    def draws(self) -> xr.Dataset:
        """Joint draws of `curve` and `loss`, over `draw` and `checkpoint`."""
        curve, loss = _issued_draws(self.fit)
        count = len(self.hero.checkpoints)
        places = checkpoint_columns(self.hero)
        return xr.Dataset(
            {
                "curve": (("draw", "checkpoint"), curve[:, :count].astype(float)),
                "loss": (("draw", "checkpoint"), loss[:, :count].astype(float)),
            },
            coords={name: ("checkpoint", column.to_numpy()) for name, column in places.items()},
            attrs={"metric": self.fit.metric},
        )

    def to_pymc(self, model: str | None = None) -> pm.Model:
        """The fit's PyMC model with the hero in it, as `hero_loss` over `checkpoint`.

        `pm.sample_posterior_predictive(trace, var_names=["hero_loss"])` then forecasts.

        Parameters
        ----------
        model : str, optional
            One variant of a combination; by default the heaviest.

        Returns
        -------
        pymc.Model
        """
        from bayes_forecast.inference.pymc_model import pymc_model  # slow to import

        ladder_model = self.fit.ladder_model(model)
        return pymc_model(ladder_model, points_of(ladder_model.data.scaling, self.hero))

    def to_datatree(self, model: str | None = None) -> xr.DataTree:
        """What `Fit.to_datatree` gives, and the hero's draws as the group `predictions`.

        Parameters
        ----------
        model : str, optional
            One variant of a combination, by default the heaviest. The predictions are its own.

        Returns
        -------
        xarray.DataTree
        """
        component = self.fit.components[self.fit.index_of(model)]
        chains, draws_per_chain = component.shape
        alone = replace(self.fit, components=(component,), weights=(1.0,))
        with single_threaded():
            # One curve for each draw of the posterior, in its order, as ArviZ expects.
            curve, loss = sample_heroes(alone, self.hero, chains * draws_per_chain)
        dims = ("chain", "draw", "checkpoint")
        shape = (chains, draws_per_chain, -1)
        places = checkpoint_columns(self.hero)
        coords = {name: ("checkpoint", column.to_numpy()) for name, column in places.items()}
        predictions = xr.Dataset(
            {"curve": (dims, curve.reshape(shape)), "loss": (dims, loss.reshape(shape))},
            coords=coords,
            attrs={"metric": self.fit.metric},
        )
        tree = self.fit.to_datatree(model)
        positions = {dim: np.arange(size) for dim, size in predictions.sizes.items()}
        tree["predictions"] = predictions.assign_coords(positions)
        return tree

    def _headline(self) -> list[str]:
        ends = zip(records(self.final), records(self.hero.plans), strict=True)
        return [final_sentence(row, self.fit.metric, plan_text(plan)) for row, plan in ends]

    def _answer(self) -> dict[str, object]:
        samplers = [{"model": name, **asdict(health)} for name, health in self.fit.health.items()]
        return {
            "metric": self.fit.metric,
            "model": self.fit.model,
            "seed": self.fit.seed,
            "hero": records(self.hero.plans.reset_index()),
            "final": records(self.final),
            "checkpoints": records(self.table),
            "sampler_ok": not self.fit.problems,
            "sampler": samplers,
        }


@warns
def forecast(
    fit: Fit,
    hero: HeroSource | None = None,
    *,
    every_tokens: float | str | None = None,
    every_steps: float | str | None = None,
    intervals: Iterable[float] | float = (),
    tokens_per_day: float | str | None = None,
    start_date: date | str | None = None,
    **plan: float | str | None,
) -> Forecast:
    """Forecast a hero's loss at every checkpoint.

    With no hero and no change of plan, it gives the fit's forecast exactly as it was issued.

    Parameters
    ----------
    fit : Fit
    hero : path or pandas.DataFrame, optional
        A plan of one or several runs. What it leaves out follows the fit's saved plan, and then
        the ladder.
    every_tokens, every_steps : float or str, optional
        The spacing of the checkpoints.
    intervals : float or several
        Widths in percent, besides 50 and 90.
    tokens_per_day, start_date : optional
        The run's pace and first day, such as "2026-03-01". With them, the tables have a `date`.
        They are kept with the forecast, and its what-ifs follow them.
    **plan
        Plan columns, which describe the hero or change its plan: `params`, `total_tokens`,
        `total_flops`, `schedule` and the others of docs/plans.md; and its `name`. Counts may be
        text such as "23B".

    Returns
    -------
    Forecast

    Warns
    -----
    ForecastWarning
        For each problem that a check finds.

    Examples
    --------
    >>> forecast = bf.forecast(bf.fit("ladder.csv"), params="23B", total_tokens="18T")
    >>> forecast.final["median"].round(1).item()
    2.0
    """
    fit = require_fit(fit, "forecast")
    levels = interval_levels(as_intervals(intervals))
    issued = fit.issued
    runs, assumed = resolve_hero(fit.ladder, issued, hero, plan, every_tokens, every_steps)

    calendar = Calendar.of(tokens_per_day, start_date)
    has_length = runs.plans["total_tokens"].notna().all()
    if calendar and not has_length:
        message = f"Dates need the hero's length. Give {option('total_tokens')}."
        raise InputError(message, "incomplete_dates")
    if not calendar and issued and hero is None and has_length:
        calendar = issued.calendar

    if issued is None or runs is not issued.hero:
        issued = _issue(fit, runs, assumed, levels.values())
        with single_threaded():
            issued = replace(issued, cooled=cooled_columns(fit, runs))
        fit = fit.as_fitted_today()
    return _read(replace(fit, issued=replace(issued, calendar=calendar)), levels)


def forecast_without_cooldowns(fit: Fit, hero: RunSet, intervals: Iterable[float]) -> Forecast:
    """What `forecast` gives for a new fit, less the `cooled_` columns, which are slow to draw."""
    levels = interval_levels(intervals)
    runs, assumed = resolve_hero(fit.ladder, None, hero)
    return _read(replace(fit, issued=_issue(fit, runs, assumed, levels.values())), levels)


def _issue(fit: Fit, hero: RunSet, assumed: list[Note], levels: Iterable[float]) -> Issued:
    """Draw a new forecast from the model."""
    with single_threaded():
        curve, loss = _sample(fit, hero)
        learnt, unlearnt = plan_notes(fit.main, fit.ladder, hero)
    other_levels = [level for level in levels if level_row(level) is None]
    found = quantiles(loss, [*ISSUED_LEVELS, *other_levels])
    usual, others = np.split(found, [len(ISSUED_LEVELS)])
    at_checkpoints, at_ends = np.split(usual, [len(hero.checkpoints)], axis=1)
    about_setting = [note for note in assumed if note.code in SETTING_WARNINGS]
    return Issued(
        hero=hero,
        quantiles=at_checkpoints,
        final_quantiles=at_ends,
        assumptions=tuple(note for note in assumed if note not in about_setting),
        model_assumptions=(*learnt, *ladder_assumptions(fit)),
        warnings=(*about_setting, *hero_warnings(fit.rungs_used, hero), *unlearnt),
        # Only the fit that was loaded can set its issued interval beside the new one.
        findings=tuple(quick_findings(fit, hero)) if fit.needs_refit else None,
        other_quantiles=dict(zip(other_levels, others, strict=True)),
        curve=curve.astype(np.float32),
        loss=loss.astype(np.float32),
    )


def _sample(fit: Fit, hero: RunSet) -> tuple[np.ndarray, np.ndarray]:
    """Joint draws of the curve and the measured loss, as `(draws, checkpoints + runs)`."""
    curve, loss = sample_heroes(fit, with_run_ends(hero))
    points = np.concatenate([np.arange(len(hero.checkpoints)), run_ends(hero)])
    curve = curve[:, points]  # one copy at a time, since each can be hundreds of megabytes
    return curve, loss[:, points]


def _issued(fit: Fit) -> Issued:
    assert fit.issued is not None, "a forecast's fit holds that forecast"
    return fit.issued


def _read(fit: Fit, levels: dict[str, float]) -> Forecast:
    """The fit's issued forecast, with a column for each of these levels."""
    issued = _issued(fit)
    hero = issued.hero
    columns = pd.DataFrame({name: issued.quantile(level) for name, level in levels.items()})
    if columns.isna().any(axis=None):
        _, loss = _issued_draws(fit)
        drawn = quantiles(loss.astype(float), list(levels.values()))
        columns = columns.fillna(pd.DataFrame(drawn.T, columns=columns.columns))

    count = len(hero.checkpoints)
    table = checkpoint_columns(hero).reset_index(drop=True).join(columns[:count])
    table = table.assign(**issued.cooled)
    final = columns[count:].reset_index(drop=True)
    final.insert(0, "run", hero.plans.index)
    final["times_largest_rung"] = reach(fit.rungs_used, hero)
    assumptions = [*issued.assumptions, *issued.model_assumptions]
    if issued.calendar:
        table["date"] = issued.calendar.dates(table["tokens"])
        final["date"] = issued.calendar.dates(hero.plans["total_tokens"])
        assumptions.append(issued.calendar.note)
    return Forecast(fit, hero, table, final, tuple(assumptions), issued.warnings)


def _issued_draws(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """The issued draws of the curve and the measured loss, as `(draws, checkpoints + runs)`.

    Formats 1 and 2 kept quantiles alone. There, a refit gives the dependence between checkpoints,
    and at each one its draws are mapped onto the stored quantiles: x -> x * Q_stored(p) / Q_new(p),
    where x = Q_new(p). Beyond the outermost quantiles the ratio stays as it is there.
    """
    issued = _issued(fit)
    if issued.curve is not None and issued.loss is not None:
        return issued.curve, issued.loss
    with single_threaded():
        curve, loss = _sample(fit, issued.hero)
    new = quantiles(loss, ISSUED_LEVELS)
    ratios = np.hstack([issued.quantiles, issued.final_quantiles]) / new
    for point in np.flatnonzero(np.isfinite(ratios[0])):
        for draws in (curve, loss):
            draws[:, point] *= np.interp(draws[:, point], new[:, point], ratios[:, point])
    return curve, loss
