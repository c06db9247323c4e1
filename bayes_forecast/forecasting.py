"""Forecast a hero run from a fit."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.checks.caveats import hero_warnings, ladder_assumptions, reach
from bayes_forecast.checks.findings import quick_findings, sampler_ok
from bayes_forecast.checks.plans import plan_notes
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import ISSUED_DRAWS, ISSUED_LEVELS, Fit, Issued, require_fit
from bayes_forecast.intervals import as_intervals, final_sentence, quantiles, records, summarise
from bayes_forecast.model.error_models import above_floor
from bayes_forecast.model.features import cooled_points
from bayes_forecast.notes import Finding, Note
from bayes_forecast.readers import Source, read_plan
from bayes_forecast.results import Result, warns
from bayes_forecast.runs.calendar import Calendar
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.hero import SCALE, Spacing, plan_hero, require_few_enough, with_plan_of
from bayes_forecast.runs.numbers import format_count, parse_number
from bayes_forecast.runs.runset import Ladder, RunSet, complete_columns
from bayes_forecast.threads import single_threaded

DRAWS = ISSUED_DRAWS
HeroSource = Source | RunSet
STAND_IN_REACH = 100
COOLED_DRAWS, COOLED_CHUNK = 2000, 250
COOLED_LEVELS = {"cooled_median": 0.5, "cooled_lower_90": 0.05, "cooled_upper_90": 0.95}
RATES = {"lr", "recent_lr", "slow_lr"}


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
        Joint draws over `draw` and `checkpoint`: `curve` without evaluation noise, and `loss` as it will be measured.
    fit : Fit
        The fit with this forecast as issued, which is what `track` needs.
    findings, warnings, assumptions
        Whether to trust it, where the hero is unlike the ladder, and what was assumed. Each has a `code`.

    Examples
    --------
    >>> forecast = bf.forecast(bf.load("hero/fit.nc"))
    >>> chance_of_two = float((forecast.draws["loss"][:, -1] < 2.0).mean())
    """

    _presenter = "forecast"
    fit: Fit
    hero: RunSet
    draws: xr.Dataset
    table: pd.DataFrame
    final: pd.DataFrame
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...]

    def _headline(self) -> list[str]:
        plans = records(self.hero.plans)
        return [
            final_sentence(row, self.fit.metric, plan_text(plan))
            for row, plan in zip(records(self.final), plans, strict=True)
        ]

    @cached_property
    def findings(self) -> list[Finding]:
        """Whether to trust it."""
        return quick_findings(self.fit, self.hero)

    def to_datatree(self, model: str | None = None) -> xr.DataTree:
        """What `Fit.to_datatree` gives, and the hero's draws as the group `predictions`."""
        tree = self.fit.to_datatree(model)
        chains = self.fit.main.shape[0]
        draws = self.draws.isel(draw=slice(self.draws.sizes["draw"] // chains * chains))
        by_chain = draws.coarsen(draw=draws.sizes["draw"] // chains).construct(
            draw=("chain", "draw")
        )
        tree["predictions"] = by_chain.assign_coords(
            {dim: np.arange(size) for dim, size in by_chain.sizes.items()}
        )
        return tree

    def _answer(self) -> dict[str, object]:
        return {
            "metric": self.fit.metric,
            "model": self.fit.model,
            "seed": self.fit.seed,
            "hero": records(self.hero.plans.reset_index()),
            "final": records(self.final),
            "checkpoints": records(self.table),
            "sampler_ok": sampler_ok(self.fit),
            "sampler": [
                {"model": member.name, **asdict(member.health)} for member in self.fit.components
            ],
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

    Parameters
    ----------
    fit : Fit
    hero : path or pandas.DataFrame, optional
        A plan of one or several runs. What it leaves out follows the fit's saved plan, and then the ladder.
    every_tokens, every_steps : float or str, optional
        The spacing of the checkpoints.
    intervals : float or several
        Widths in percent, besides 50 and 90.
    tokens_per_day, start_date : optional
        The run's pace and first day, such as "2026-03-01". With them, the tables have a `date`.
    **plan
        Plan columns, which describe the hero or change its plan: `params`, `total_tokens`, `total_flops`,
        `schedule` and the others of docs/plans.md; and its `name`. Counts may be text such as "23B".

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
    fit, intervals = require_fit(fit, "forecast"), as_intervals(intervals)
    runs, assumed = resolve_hero(fit.ladder, fit.issued, hero, plan, every_tokens, every_steps)
    calendar = Calendar.of(tokens_per_day, start_date)
    shown, ends = len(runs.checkpoints), run_ends(runs)
    with single_threaded():
        curve, loss = fit.sample(with_run_ends(runs), DRAWS)
        cooled = cooldown_columns(fit, runs)
        learnt, unlearnt = plan_notes(fit.main, fit.ladder, runs)
    places = checkpoint_columns(runs)
    draws = xr.Dataset(
        {
            "curve": (("draw", "checkpoint"), curve[:, :shown]),
            "loss": (("draw", "checkpoint"), loss[:, :shown]),
        },
        coords={name: ("checkpoint", column.to_numpy()) for name, column in places.items()},
        attrs={"metric": fit.metric},
    )
    final = pd.DataFrame({"run": runs.plans.index, **summarise(loss[:, ends], intervals)})
    if not (fit.issued and runs is fit.issued.hero):
        fit = replace(
            fit, issued=Issued(runs, quantiles(loss[:, :shown], ISSUED_LEVELS), tuple(assumed))
        )
    table = places.assign(**summarise(loss[:, :shown], intervals), **cooled)
    final["times_largest_rung"] = reach(fit.ladder, runs)
    if calendar:
        if runs.plans["total_tokens"].isna().any():
            raise InputError(
                f"Dates need the hero's length. Give {option('total_tokens')}.", "incomplete_dates"
            )
        table["date"], final["date"] = (
            calendar.dates(table["tokens"]),
            calendar.dates(runs.plans["total_tokens"]),
        )
        learnt.append(calendar.note)
    return Forecast(
        fit=fit,
        hero=runs,
        draws=draws,
        table=table,
        final=final,
        assumptions=(*assumed, *learnt, *ladder_assumptions(fit)),
        warnings=(*hero_warnings(fit.ladder, runs), *unlearnt),
    )


def resolve_hero(
    ladder: Ladder,
    issued: Issued | None,
    hero: HeroSource | None = None,
    plan: PlanView | None = None,
    every_tokens: float | str | None = None,
    every_steps: float | str | None = None,
) -> tuple[RunSet, list[Note]]:
    """The hero, fully planned, and what was assumed: from `hero`, else the saved plan, else the ladder's."""
    changes = {name: value for name, value in (plan or {}).items() if value is not None}
    spacing = Spacing(
        *(
            parse_number(every) if isinstance(every, str) else every
            for every in (every_tokens, every_steps)
        )
    )
    if hero is None and issued and not changes and spacing == Spacing():
        return issued.hero, list(issued.assumptions)
    if hero is None:
        hero = issued.hero if issued else ladder.hero
    base = hero if hero is None or isinstance(hero, RunSet) else read_plan(hero)
    read = base.reading_notes if base else ()
    earlier = issued.hero if issued else ladder.hero
    if (
        base
        and earlier
        and len(earlier.plans) == 1
        and base.plans[list(SCALE)].isna().all(axis=None)
    ):
        # A plan that lists only checkpoints, or only a schedule, is for the run that was planned before.
        base = with_plan_of(base, earlier)
    runs, assumed = plan_hero(ladder, base, changes, spacing)
    require_few_enough(len(runs.checkpoints))
    return runs, [*read, *assumed]


def plan_text(plan: PlanView) -> str:
    """What a run is, as in "22.8B active of 535B parameters, 18T tokens, linear schedule"."""
    size, total, tokens, flops = (
        format_count(plan[name]) if pd.notna(plan[name]) else ""
        for name in ("params", "total_params", "total_tokens", "total_flops")
    )
    size = f"{size} active of {total}" if size and total not in ("", size) else size
    parts = [
        size and f"{size} parameters",
        tokens and f"{tokens} tokens",
        "" if size and tokens else f"{flops} FLOPs",
    ]
    unique = plan.get("unique_tokens")
    epochs = (
        plan["total_tokens"] / unique if tokens and pd.notna(unique) else plan.get("epochs") or 1
    )
    parts.append(f"{epochs:.3g} epochs" if epochs > 1.01 else "")
    schedule = "" if plan["schedule"] in ("", "other") else f"{plan['schedule']} schedule"
    return ", ".join(filter(None, [*parts, "in phases" if plan.get("phases") else schedule]))


def checkpoint_columns(runs: RunSet) -> pd.DataFrame:
    """`run`, `progress`, and `tokens` and `step` where they are known: how every table names a checkpoint."""
    rows = runs.checkpoints
    table = pd.DataFrame(
        {"run": rows["run"].astype(str), "tokens": rows["tokens"], "progress": runs.progress}
    )
    table["step"] = rows["step"].round().astype("Int64")
    return table.dropna(axis=1, how="all")


def run_ends(runs: RunSet) -> np.ndarray:
    """The position of each run's end among the checkpoints of `with_run_ends(runs)`."""
    ends = np.full(len(runs.plans), -1)
    at_end = np.flatnonzero(runs.progress >= 1 - 1e-9)
    ends[runs.run_index[at_end]] = at_end
    ends[ends < 0] = len(runs.checkpoints) + np.arange(np.count_nonzero(ends < 0))
    return ends


def with_run_ends(runs: RunSet) -> RunSet:
    """The checkpoints, followed by the end of each run that has none there."""
    plans = runs.plans[run_ends(runs) >= len(runs.checkpoints)]
    steps = (plans["total_tokens"] / plans["batch_tokens"]).round()
    added = pd.DataFrame({"tokens": plans["total_tokens"], "step": steps}).reset_index()
    return replace(
        runs, checkpoints=complete_columns(runs.plans, pd.concat([runs.checkpoints, added]))[1]
    )


def has_hero(
    ladder: Ladder, issued: Issued | None, hero: HeroSource | None, plan: PlanView
) -> bool:
    return any(part is not None for part in (hero, issued, ladder.hero, *plan.values()))


def hero_or_stand_in(
    ladder: Ladder, issued: Issued | None, hero: HeroSource | None, plan: PlanView
) -> tuple[RunSet, list[Note]]:
    """The hero as `forecast` would plan it, or else one far beyond the ladder; and what was assumed."""
    if has_hero(ladder, issued, hero, plan):
        return resolve_hero(ladder, issued, hero, plan)
    runs, assumed = plan_hero(ladder, None, {"total_flops": STAND_IN_REACH * ladder.flops.max()})
    note = f"No hero is planned, so one with {STAND_IN_REACH} times the largest rung's compute stands in."
    note += (
        f" Give {option('hero')}, or {option('params')} and {option('total_tokens')}, for your own."
    )
    return runs, [Note(note, "stand_in_hero"), *assumed]


def cooldown_columns(fit: Fit, runs: RunSet) -> dict[str, np.ndarray]:
    """The loss after a linear decay to 0 over a tenth more tokens, by checkpoint.

    There are no columns where nothing is left to forecast, or where a law knows nothing of the learning rate.
    """
    if not runs.has_curves or not all(
        RATES & set(member.model.law.reads) for member in fit.components
    ):
        return {}
    rng, parts = np.random.default_rng(fit.seed), []
    for member, weight in fit.weighted:
        if count := round(weight * COOLED_DRAWS):
            points, z = (
                cooled_points(member.model.data.scaling, runs),
                rng.standard_normal((count, 1)),
            )
            # Each fork stands alone, so the covariance between them is never needed.
            views = (
                member.predict(points[start : start + COOLED_CHUNK], count)
                for start in range(0, len(points), COOLED_CHUNK)
            )
            parts.append(
                above_floor(
                    member.model, np.hstack([view.mean + z * view.spread for view in views])
                )
            )
    return dict(
        zip(
            COOLED_LEVELS,
            np.exp(np.quantile(np.vstack(parts), list(COOLED_LEVELS.values()), axis=0)),
            strict=True,
        )
    )
