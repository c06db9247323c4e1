"""Whether a hero reaches a loss, when, and what compute would: before launch, or from its live log."""

from dataclasses import dataclass
from datetime import date
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.checks import FARTHEST_TESTED, reach
from bayes_forecast.decisions.decision import DRAWS, Decision, chance_text, positive
from bayes_forecast.decisions.scaled_run import ScaledRun, first_below
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, require_fit
from bayes_forecast.forecasting import DRAWS as FORECAST_DRAWS
from bayes_forecast.forecasting import (
    HeroSource,
    checkpoint_columns,
    forecast,
    run_ends,
    with_run_ends,
)
from bayes_forecast.intervals import Row, interval_levels, records, summarise
from bayes_forecast.notes import Finding, Note
from bayes_forecast.prediction import sample_heroes
from bayes_forecast.readers import Source
from bayes_forecast.results import warns
from bayes_forecast.runs.calendar import Calendar
from bayes_forecast.runs.runset import LiveLog, RunSet
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.threads import single_threaded
from bayes_forecast.tracking import Tracking, future_draws, track

LOG_TIMES = np.log(10) * np.linspace(-6, 6, 193)  # of the hero's compute
LONG_GAP = 0.2  # of a run
FEWEST_REACHING = 0.01  # below this share of the draws, too few are left to say when
NEEDED = [
    "run",
    "scaling",
    "params",
    "total_tokens",
    "total_flops",
    "times_hero",
    *interval_levels(),
]
BY_COMPUTE = ["run", "scaling", "total_flops", "probability"]


@dataclass(frozen=True, eq=False, repr=False)
class Target(Decision):
    """A hero's prospects of measuring `loss` or less.

    Attributes
    ----------
    final : pandas.DataFrame
        Each run's final loss, and its `probability` of ending at or below the target.
    table : pandas.DataFrame
        The `probability` of having got there for good, along each run.
    when, dates : pandas.DataFrame
        The median and intervals of where in the run it gets there, and on what date, should it do so.
    needed, by_compute : pandas.DataFrame
        The run that ends there with `probability`, and the probability at other compute. Empty with a live log.

    Examples
    --------
    >>> result = bf.target(bf.load("hero/fit.nc"), loss=2.2, tokens_per_day="200B", start_date="2026-01-01")
    >>> result.dates.at[0, "median"][:4]
    '2026'
    """

    _presenter = "target"
    loss: float
    probability: float
    final: pd.DataFrame
    table: pd.DataFrame
    when: pd.DataFrame
    dates: pd.DataFrame
    needed: pd.DataFrame
    by_compute: pd.DataFrame
    _bands: pd.DataFrame  # of the loss, at the rows of `table`
    _tracking: Tracking | None

    @cached_property
    def findings(self) -> list[Finding]:
        """Whether to trust it."""
        if self._tracking is None:
            return super().findings
        found = list(self._tracking.findings)
        if len(alarms := self._tracking.open_alarms):
            text = f"The run has an open alarm ({', '.join(alarms['kind'].unique())}), so it may have left its course."
            found.insert(
                0, Finding("alarms", "problem", text, "See what `track` says.", code="open_alarm")
            )
        return found

    def _headline(self) -> list[str]:
        return [
            " ".join([self._chance(row), *self._day(row["run"])]) for row in records(self.final)
        ]

    def _chance(self, row: Row) -> str:
        goal = f"{self._who(row['run'])} ends with {self.metric} {self.loss:g} or less"
        if self._tracking is None:
            return f"The probability that {goal} is {chance_text(row['probability'])}."
        now = self.table["progress"][self.table["run"] == row["run"]].min()
        return f"With {now:.1%} of the run done, the probability that {goal} is {chance_text(row['probability'])}."

    def _day(self, run: str) -> list[str]:
        along = self.table[self.table["run"] == run]
        if (
            self._tracking
            and along["probability"].iloc[0]
            > max(along["probability"].iloc[-1], FEWEST_REACHING) / 2
        ):
            return ["It is probably there already."]
        return [
            f"If it gets there, it does so about {row['median'][:10]}, and with 90% probability between "
            f"{row['lower_90'][:10]} and {row['upper_90'][:10]}."
            for row in records(self.dates[self.dates["run"] == run])
        ]

    def _answer(self) -> dict[str, object]:
        tables = {
            name: records(getattr(self, name)) for name in ("final", "when", "dates", "needed")
        }
        settings = {"loss": self.loss, "probability": self.probability}
        return super()._answer() | settings | tables | {"checkpoints": records(self.table)}


@warns
def target(
    fit: Fit,
    hero: HeroSource | None = None,
    *,
    loss: float | str,
    probability: float = 0.9,
    live: Source | LiveLog | None = None,
    tokens_per_day: float | str | None = None,
    start_date: date | str | None = None,
    **plan: Any,
) -> Target:
    """Say whether the hero will reach a loss, when, and what compute would.

    Parameters
    ----------
    fit : Fit
    hero : path or pandas.DataFrame, optional
        As for `forecast`; with `live`, as for `track`.
    loss : float
        The target, for the loss as it will be measured.
    probability : float
        How sure the run that is `needed` should be of ending there.
    live : path or pandas.DataFrame, optional
        The running hero's log. The answer then starts from where the run stands, on a fine grid.
    tokens_per_day, start_date : optional
        Give dates. A live log with timestamps needs neither.
    **plan
        The keywords of `forecast`; with `live`, those of `track`, such as `events`.

    Returns
    -------
    Target

    Examples
    --------
    >>> result = bf.target(bf.load("hero/fit.nc"), loss=2.2)
    >>> bool(result.final["probability"].item() > 0.9)
    True
    """
    fit, loss, probability = (
        require_fit(fit, "target"),
        positive(loss, "loss"),
        positive(probability, "probability"),
    )
    if not 0.01 <= probability <= 0.99:
        raise InputError(
            f"{option('probability', probability)} is not a share from 0.01 to 0.99, such as 0.9.",
            "bad_value",
        )
    plan = {name: value for name, value in plan.items() if value is not None}
    if live is not None:
        return _from_log(
            fit,
            live,
            loss,
            probability,
            plan | {"hero": hero, "tokens_per_day": tokens_per_day, "start_date": start_date},
        )
    if idle := [name for name in ("events", "same_metric", "replan_from", "since") if name in plan]:
        raise InputError(
            f"{option(idle[0])} is about a live log. Give {option('live')} too.",
            "conflicting_options",
        )
    calendar = Calendar.of(tokens_per_day, start_date)
    outlook = forecast(fit, hero, **plan)
    runs = with_run_ends(outlook.hero)
    with single_threaded():
        measured = sample_heroes(fit, runs, FORECAST_DRAWS)[1]
        families = [
            ScaledRun(fit.ladder, runs.select([name]), sizing_of(fit.ladder))
            for name in runs.plans.index
        ]
        scaled = [
            _scale(fit, family, how, loss, probability)
            for family in families
            for how in _scalings(family)
        ]
    needed, by_compute = (
        pd.concat(tables, ignore_index=True) for tables in zip(*scaled, strict=True)
    )
    table = checkpoint_columns(runs)
    if calendar:
        if "tokens" not in table or table["tokens"].isna().any():
            raise InputError(
                f"Dates need the hero's length. Give {option('total_tokens')}.", "incomplete_dates"
            )
        table["date"] = calendar.dates(table["tokens"])
    table["probability"] = _reached_for_good(runs, measured <= loss)
    when, dates = _when(table)
    notes = [calendar.note] if calendar else []
    if any(family.plan["unique_tokens"] > 0 for family in families):
        notes.append(
            Note(
                "A run of other compute has the hero's unique tokens, and repeats them.",
                "data_capped",
            )
        )
    return Target(
        fit,
        assumptions=tuple(dict.fromkeys([*outlook.assumptions, *notes])),
        warnings=(
            *outlook.warnings,
            *_unit_warnings(fit, loss),
            *_far_warnings(fit, runs, needed),
            *_gap_warnings(table),
        ),
        hero=outlook.hero,
        loss=loss,
        probability=probability,
        final=outlook.final.assign(
            probability=(measured[:, run_ends(outlook.hero)] <= loss).mean(axis=0)
        ),
        table=table,
        when=when,
        dates=dates,
        needed=needed,
        by_compute=by_compute,
        _bands=pd.DataFrame(summarise(measured)),
        _tracking=None,
    )


def _from_log(
    fit: Fit, live: Source | LiveLog, loss: float, probability: float, keywords: dict[str, Any]
) -> Target:
    if unknown := [name for name in keywords if name not in signature(track).parameters]:
        message = (
            f"A running hero's {unknown[0]} cannot be changed. Leave that out, or the live log."
        )
        raise InputError(message, "conflicting_options")
    tracking = track(fit, live, **keywords)
    plans = {name: updated.run.live.plan.current for name, updated in tracking._updates.items()}
    tables, bands, hero = (
        [],
        [],
        RunSet.from_table(pd.DataFrame(plans.values()).assign(run=list(plans))),
    )
    for run in tracking.final["run"]:
        draws = future_draws(tracking, run)
        # The last evaluation's noise throughout: hundreds of noisy looks would stay below later than the run does.
        measured = draws["curve"].values * (draws["loss"] / draws["curve"]).values[:, -1:]
        reached = np.logical_and.accumulate(measured[:, ::-1] <= loss, axis=1).mean(axis=0)[::-1]
        places = pd.DataFrame(
            {
                name: draws[name].values
                for name in ("run", "tokens", "progress", "step", "date")
                if name in draws.coords
            }
        )
        tables.append(
            places.assign(
                step=places["step"].astype(float).round().astype("Int64"), probability=reached
            )
        )
        bands.append(pd.DataFrame(summarise(measured)))
    table = pd.concat(tables, ignore_index=True).dropna(axis=1, how="all")
    when, dates = _when(table)
    final = tracking.final[["run", *interval_levels()]].assign(
        times_largest_rung=reach(fit.ladder, hero)
    )
    return Target(
        fit,
        assumptions=tracking.assumptions,
        warnings=(*tracking.warnings, *_unit_warnings(fit, loss)),
        hero=hero,
        loss=loss,
        probability=probability,
        final=final.assign(probability=[own["probability"].iloc[-1] for own in tables]),
        table=table,
        when=when,
        dates=dates,
        needed=pd.DataFrame(columns=NEEDED),
        by_compute=pd.DataFrame(columns=BY_COMPUTE),
        _bands=pd.concat(bands, ignore_index=True),
        _tracking=tracking,
    )


def _reached_for_good(runs: RunSet, below: np.ndarray) -> np.ndarray:
    """For each checkpoint, the share of draws that are below there and at all later ones of the run."""
    shares, owner, progress = np.empty(below.shape[1]), runs.run_index, runs.progress
    for run in range(len(runs.plans)):
        own = np.flatnonzero(owner == run)
        backwards = own[np.argsort(-progress[own], kind="stable")]
        shares[backwards] = np.logical_and.accumulate(below[:, backwards], axis=1).mean(axis=0)
    return shares


def _when(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Quantiles of the first place from which a run stays below, among the draws that have one; and their dates."""
    levels, rows, dates = interval_levels(), [], []
    for name, run in table.sort_values("progress").groupby("run", sort=False):
        reached = run["probability"].to_numpy()
        if len(run) > 1 and reached[-1] >= FEWEST_REACHING:
            places = run.iloc[np.searchsorted(reached / reached[-1], list(levels.values()))]
            units = places.filter(["tokens", "progress", "step"]).dropna(axis=1).astype(float)
            rows += [(name, unit, *values) for unit, values in units.items()]
            dates += [(name, *places["date"])] if "date" in places.dropna(axis=1) else []
    return pd.DataFrame(rows, columns=["run", "quantity", *levels]), pd.DataFrame(
        dates, columns=["run", *levels]
    )


def _gap_warnings(table: pd.DataFrame) -> list[Note]:
    """Where a run may well pass the target during a long stretch without checkpoints."""
    found = []
    for name, run in table.sort_values("progress").groupby("run", sort=False):
        steps = run[["progress", "probability"]].diff()
        for end, gap in zip(
            run["progress"],
            steps["progress"].where(steps["probability"] > FEWEST_REACHING),
            strict=True,
        ):
            if gap > LONG_GAP:
                text = f"{name} has no checkpoint between {end - gap:.0%} and {end:.0%}, where it may pass the target."
                found.append(
                    Note(
                        f"{text} Add {option('every_tokens')} to see when.",
                        "checkpoint_gap",
                        str(name),
                    )
                )
    return found


def _scalings(family: ScaledRun) -> list[str]:
    return ["both"] if family.sizing == "compute" else ["both", "tokens"]


def _scale(
    fit: Fit, family: ScaledRun, scaling: str, loss: float, probability: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row of `needed` and the rows of `by_compute`, for growing `both` size and tokens, or the `tokens` alone."""

    def grown(log_times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        times = np.exp(log_times)
        return (
            family.scaled(times)
            if scaling == "both"
            else (np.full(len(times), family.size), family.length * times)
        )

    parts = family.predict(fit, *grown(LOG_TIMES), DRAWS)
    chance = np.concatenate([part.probability_below(np.log(loss)) for part in parts]).mean(axis=0)

    def log_times_for(level: float) -> float:
        """Searched outwards from the hero, as the model is vague about runs that are far from it either way."""
        start = len(LOG_TIMES) // 2
        way, sign = (
            (slice(start, None), -1) if chance[start] < level else (slice(start, None, -1), 1)
        )
        found = first_below(LOG_TIMES[way], sign * chance[way], np.array(sign * level))
        return np.nan if np.isclose(abs(found), LOG_TIMES[-1]) else float(found)

    labels = {"run": family.run.plans.index[0], "scaling": scaling}
    log_times = log_times_for(probability)
    row = labels | family.plans(*grown(np.array([log_times]))).iloc[0].to_dict()
    row["times_hero"] = np.exp(log_times)
    row |= {
        name: family.flops * np.exp(log_times_for(level))
        for name, level in interval_levels().items()
    }
    curve = labels | {"total_flops": family.flops * np.exp(LOG_TIMES), "probability": chance}
    return pd.DataFrame([row]), pd.DataFrame(curve)


def _unit_warnings(fit: Fit, loss: float) -> list[Note]:
    best = fit.ladder.checkpoints["loss"].min()
    text = f"The ladder has already measured {best:.4g}, which is below the target. Is the unit the same?"
    return [Note(text, "target_passed")] if loss >= best else []


def _far_warnings(fit: Fit, hero: RunSet, needed: pd.DataFrame) -> list[Note]:
    times = needed["times_hero"] * needed["run"].map(
        pd.Series(reach(fit.ladder, hero), hero.plans.index)
    )
    text = f"The compute that gets there is over {FARTHEST_TESTED:,} times the largest rung's, beyond any backtest."
    return [Note(text, "needed_beyond_backtests")] if (times > FARTHEST_TESTED).any() else []
