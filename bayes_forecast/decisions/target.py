"""Whether a hero reaches a loss, when, and what compute would: before launch, or from its log."""

from dataclasses import dataclass
from datetime import date
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.checks import FARTHEST_TESTED, reach
from bayes_forecast.decisions.decision import Decision, positive
from bayes_forecast.decisions.needed import BEST_SPLIT, BY_COMPUTE, NEEDED, compute_needed
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, require_fit
from bayes_forecast.forecasting import forecast
from bayes_forecast.intervals import Row, interval_levels, records, summarise
from bayes_forecast.notes import Finding, Note
from bayes_forecast.planning import HeroSource, checkpoint_columns, run_ends, with_run_ends
from bayes_forecast.prediction import DRAWS, sample_heroes
from bayes_forecast.readers import Source
from bayes_forecast.results import warns
from bayes_forecast.runs.calendar import Calendar
from bayes_forecast.runs.runset import LiveLog, RunSet
from bayes_forecast.sentences import decisions as say
from bayes_forecast.threads import single_threaded
from bayes_forecast.tracking import Tracking, future_draws, track

LIVE_KEYWORDS = ("events", "same_metric", "replan_from", "since")
LONG_GAP = 0.2  # a judgement: without a checkpoint for this share of a run, "when" says little
FEWEST_REACHING = 0.01  # derived: under this share of 4,000 draws, too few are left for an interval
WORTH_SAYING = 0.05  # a judgement: a smaller gain in probability is no reason to change the split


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
        The median and intervals of where in the run it gets there, and on what date, if it does.
    best_split : pandas.DataFrame
        Each run's compute split as `allocate` advises, and the `probability` then.
    needed, by_compute : pandas.DataFrame
        The run that ends there with `probability`, and the probability at other compute. With a
        live log, these and `best_split` are empty.

    Examples
    --------
    >>> fit = bf.load("hero/fit.nc")
    >>> result = bf.target(fit, loss=2.2, tokens_per_day="200B", start_date="2026-01-01")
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
    best_split: pd.DataFrame
    needed: pd.DataFrame
    by_compute: pd.DataFrame
    _bands: pd.DataFrame  # the loss's median and intervals, at the rows of `table`
    _tracking: Tracking | None

    @cached_property
    def findings(self) -> list[Finding]:
        """Whether to trust it."""
        if self._tracking is None:
            return super().findings
        alarms = self._tracking.open_alarms
        if alarms.empty:
            return list(self._tracking.findings)
        return [say.open_alarm(alarms["kind"].unique()), *self._tracking.findings]

    def _headline(self) -> list[str]:
        return [" ".join(self._sentences(final)) for final in records(self.final)]

    def _sentences(self, final: Row) -> list[str]:
        run = final["run"]
        along = self.table[self.table["run"] == run]
        progress = along["progress"].min() if self._tracking else None
        chance = final["probability"]
        said = [say.chance_of_target(self._who(run), self.metric, self.loss, chance, progress)]
        for split in records(self.best_split[self.best_split["run"] == run]):
            if split["probability"] > chance + WORTH_SAYING:
                said.append(say.chance_at_best_split(split))
        if self._tracking and along["probability"].iloc[0] > max(chance, FEWEST_REACHING) / 2:
            return [*said, say.already_there()]
        dates = records(self.dates[self.dates["run"] == run])
        return [*said, *map(say.day_of_target, dates)]

    def _answer(self) -> dict[str, object]:
        return super()._answer() | {
            "loss": self.loss,
            "probability": self.probability,
            "final": records(self.final),
            "when": records(self.when),
            "dates": records(self.dates),
            "best_split": records(self.best_split),
            "needed": records(self.needed),
            "checkpoints": records(self.table),
        }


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
    fit = require_fit(fit, "target")
    loss = positive(loss, "loss")
    probability = positive(probability, "probability")
    if not 0.01 <= probability <= 0.99:
        raise InputError(
            f"{option('probability', probability)} is not a share from 0.01 to 0.99, such as 0.9.",
            "bad_value",
        )
    keywords = {name: value for name, value in plan.items() if value is not None}
    keywords |= {"hero": hero, "tokens_per_day": tokens_per_day, "start_date": start_date}
    if live is None:
        return _before_launch(fit, loss, probability, keywords)
    return _from_log(fit, live, loss, probability, keywords)


def _before_launch(fit: Fit, loss: float, probability: float, keywords: dict[str, Any]) -> Target:
    for name in LIVE_KEYWORDS:
        if name in keywords:
            raise InputError(
                f"{option(name)} is about a live log. Give {option('live')} too.",
                "conflicting_options",
            )
    outlook = forecast(fit, **keywords)
    runs = with_run_ends(outlook.hero)
    with single_threaded():
        _, measured = sample_heroes(fit, runs, DRAWS)
        other = compute_needed(fit, runs, loss, probability)

    table = checkpoint_columns(runs)
    calendar = Calendar.of(keywords["tokens_per_day"], keywords["start_date"])
    if calendar:
        table["date"] = calendar.dates(table["tokens"])
    table["probability"] = np.nan
    for _, rows in table.sort_values("progress", kind="stable").groupby("run"):
        table.loc[rows.index, "probability"] = _below_for_good(measured[:, rows.index], loss)
    when, dates = _when(table)
    at_end = measured[:, run_ends(outlook.hero)]
    return Target(
        fit,
        assumptions=(*outlook.assumptions, *other.assumptions),
        warnings=(
            *outlook.warnings,
            *_unit_warnings(fit, loss),
            *_far_warnings(fit, runs, other.needed),
            *_gap_warnings(table),
        ),
        hero=outlook.hero,
        loss=loss,
        probability=probability,
        final=outlook.final.assign(probability=np.mean(at_end <= loss, axis=0)),
        table=table,
        when=when,
        dates=dates,
        best_split=other.best_split,
        needed=other.needed,
        by_compute=other.by_compute,
        _bands=pd.DataFrame(summarise(measured)),
        _tracking=None,
    )


def _from_log(
    fit: Fit, live: Source | LiveLog, loss: float, probability: float, keywords: dict[str, Any]
) -> Target:
    for name in keywords:
        if name not in signature(track).parameters:
            raise InputError(
                f"A running hero's {name} cannot be changed. Leave that out, or the live log.",
                "conflicting_options",
            )
    tracking = track(fit, live, **keywords)
    plans = [
        {"run": name, **updated.run.live.plan.current}
        for name, updated in tracking._updates.items()
    ]
    hero = RunSet.from_table(pd.DataFrame(plans))
    ahead = [_way_ahead(tracking, run, loss) for run in tracking.final["run"]]
    tables, bands = zip(*ahead, strict=True)
    table = pd.concat(tables, ignore_index=True).dropna(axis=1, how="all")
    when, dates = _when(table)
    final = tracking.final[["run", *interval_levels()]].assign(
        times_largest_rung=reach(fit.rungs_used, hero),
        probability=[along["probability"].iloc[-1] for along in tables],
    )
    return Target(
        fit,
        assumptions=tracking.assumptions,
        warnings=(*tracking.warnings, *_unit_warnings(fit, loss)),
        hero=hero,
        loss=loss,
        probability=probability,
        final=final,
        table=table,
        when=when,
        dates=dates,
        best_split=pd.DataFrame(columns=BEST_SPLIT),
        needed=pd.DataFrame(columns=NEEDED),
        by_compute=pd.DataFrame(columns=BY_COMPUTE),
        _bands=pd.concat(bands, ignore_index=True),
        _tracking=tracking,
    )


def _way_ahead(tracking: Tracking, run: str, loss: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A running hero's rows of `Target.table`, and the intervals of its loss there."""
    draws = future_draws(tracking, run)
    curve = draws["curve"].to_numpy()
    # One evaluation's noise serves the whole curve. With fresh noise at hundreds of places, some
    # would rise above the target long after the run has passed it.
    measured = curve * draws["loss"].to_numpy()[:, -1:] / curve[:, -1:]
    columns = [name for name in ("run", "tokens", "progress", "step", "date") if name in draws]
    table = pd.DataFrame({name: draws[name].to_numpy() for name in columns})
    table["step"] = table["step"].astype(float).round().astype("Int64")
    table["probability"] = _below_for_good(measured, loss)
    return table, pd.DataFrame(summarise(measured))


def _below_for_good(measured: np.ndarray, loss: float) -> np.ndarray:
    """By checkpoint, the share of a run's (draws, checkpoints) at or below `loss` from there on."""
    highest_ahead = np.maximum.accumulate(measured[:, ::-1], axis=1)[:, ::-1]
    return np.mean(highest_ahead <= loss, axis=0)


def _when(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """`Target.when` and `Target.dates`: where a run gets there for good, given that it does."""
    levels = interval_levels()
    places = []
    dates = []
    for name, run in table.sort_values("progress").groupby("run", sort=False):
        reached = run["probability"].to_numpy()
        if len(run) == 1 or reached[-1] < FEWEST_REACHING:
            continue
        positions = np.searchsorted(reached / reached[-1], list(levels.values()))
        at_levels = run.iloc[positions].dropna(axis=1)
        for unit, values in at_levels.filter(["tokens", "progress", "step"]).items():
            places.append((name, unit, *values.astype(float)))
        if "date" in at_levels:
            dates.append((name, *at_levels["date"]))
    return (
        pd.DataFrame(places, columns=["run", "quantity", *levels]),
        pd.DataFrame(dates, columns=["run", *levels]),
    )


def _gap_warnings(table: pd.DataFrame) -> list[Note]:
    """Where a run may well pass the target during a long stretch without checkpoints."""
    found = []
    for name, run in table.sort_values("progress").groupby("run", sort=False):
        progress = run["progress"].to_numpy()
        is_long = np.diff(progress) > LONG_GAP
        may_pass = np.diff(run["probability"]) > FEWEST_REACHING
        for start in np.flatnonzero(is_long & may_pass):
            found.append(say.checkpoint_gap(str(name), progress[start], progress[start + 1]))
    return found


def _unit_warnings(fit: Fit, loss: float) -> list[Note]:
    lowest = fit.ladder.checkpoints["loss"].min()
    return [say.target_passed(lowest)] if loss >= lowest else []


def _far_warnings(fit: Fit, hero: RunSet, needed: pd.DataFrame) -> list[Note]:
    """Whether even the cheapest way to the target lies beyond the backtests."""
    times_largest_rung = pd.Series(reach(fit.rungs_used, hero), hero.plans.index)
    cheapest = needed.groupby("run")["times_hero"].min() * times_largest_rung
    if (cheapest > FARTHEST_TESTED).any():
        return [say.needed_beyond_backtests(FARTHEST_TESTED)]
    return []
