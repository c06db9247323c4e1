"""Whether a hero reaches a loss, when, and what compute would."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from bayes_forecast.checks.caveats import FARTHEST_TESTED, reach
from bayes_forecast.decisions.decision import DRAWS, Decision, chance_text, positive, require_fit
from bayes_forecast.decisions.scaled_run import ScaledRun, first_below
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit
from bayes_forecast.forecasting import DRAWS as FORECAST_DRAWS
from bayes_forecast.forecasting import Forecast, HeroSource, checkpoint_columns, forecast, run_ends, with_run_ends
from bayes_forecast.intervals import interval_levels, records
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.threads import single_threaded

LOG_TIMES = np.log(10) * np.linspace(-6, 6, 193)  # of the hero's compute
LONG_GAP = 0.2  # of a run
FEWEST_REACHING = 0.01  # below this share of the draws, too few are left to say when


@dataclass(frozen=True, eq=False, repr=False)
class Target(Decision):
    """A hero's prospects of measuring `loss` or less.

    `final` has each run's probability of ending there, and `table` that of having got there for good by each
    checkpoint. `when` has the interval of that checkpoint, should there be one. `needed` has the run that ends
    there with `probability`, and `by_compute` the probability for runs of other compute.
    """

    _presenter = "target"
    hero: RunSet
    loss: float
    probability: float
    final: pd.DataFrame
    table: pd.DataFrame
    when: pd.DataFrame
    needed: pd.DataFrame
    by_compute: pd.DataFrame

    def __repr__(self) -> str:
        return self._with_doubts(*(chance_sentence(self, row) for row in records(self.final)))

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self._as_dict(
            hero=records(self.hero.plans.reset_index()),
            loss=self.loss,
            probability=self.probability,
            final=records(self.final),
            when=records(self.when),
            needed=records(self.needed),
            checkpoints=records(self.table),
        )


def target(fit: Fit, hero: HeroSource | None = None, *, loss: float, probability: float = 0.9, **plan: Any) -> Target:
    """The probability that the hero, given as for `forecast`, gets to `loss`, and the checkpoint at which it does.

    Also the compute with which a run like it would get there with `probability`.
    """
    require_fit(fit, "target")
    loss, probability = positive(loss, "--loss"), positive(probability, "--probability")
    if not 0.01 <= probability <= 0.99:
        raise InputError(f"--probability is {probability:g}. Give a share from 0.01 to 0.99, such as 0.9.")
    outlook = forecast(fit, hero, **plan)
    runs = with_run_ends(outlook.hero)
    with single_threaded():
        below = fit.sample(runs, FORECAST_DRAWS)[1] <= loss
        families = [ScaledRun(fit.ladder, runs.select([name]), sizing_of(fit.ladder)) for name in runs.plans.index]
        scaled = [_scale(fit, family, how, loss, probability) for family in families for how in _scalings(family)]
    needed, by_compute = (pd.concat(tables, ignore_index=True) for tables in zip(*scaled, strict=True))
    table = checkpoint_columns(runs).assign(probability=_reached_for_good(runs, below))
    return Target(
        fit,
        assumptions=outlook.assumptions,
        warnings=(*outlook.warnings, *_warnings(outlook, loss, needed), *_gap_warnings(table)),
        hero=outlook.hero,
        loss=loss,
        probability=probability,
        final=outlook.final.assign(probability=below[:, run_ends(outlook.hero)].mean(axis=0)),
        table=table,
        when=_when(table),
        needed=needed,
        by_compute=by_compute,
    )


def chance_sentence(result: Target, row: dict[str, Any]) -> str:
    who = "the hero" if row["run"] == "hero" else row["run"]
    goal = f"{result.metric} {result.loss:g} or less"
    return f"The probability that {who} ends with {goal} is {chance_text(row['probability'])}."


def _reached_for_good(runs: RunSet, below: np.ndarray) -> np.ndarray:
    """For each checkpoint, the share of draws that are below there and at all later ones of the run."""
    shares, owner, progress = np.empty(below.shape[1]), runs.run_index, runs.progress
    for run in range(len(runs.plans)):
        own = np.flatnonzero(owner == run)
        backwards = own[np.argsort(-progress[own], kind="stable")]
        shares[backwards] = np.logical_and.accumulate(below[:, backwards], axis=1).mean(axis=0)
    return shares


def _when(table: pd.DataFrame) -> pd.DataFrame:
    """Quantiles of the first checkpoint from which a run stays below, among the draws that have one."""
    levels, rows = interval_levels(), []
    for name, run in table.sort_values("progress").groupby("run", sort=False):
        reached = run["probability"].to_numpy()
        if len(run) > 1 and reached[-1] >= FEWEST_REACHING:
            places = run.iloc[np.searchsorted(reached / reached[-1], list(levels.values()))]
            units = places.drop(columns=["run", "probability"]).dropna(axis=1).astype(float)
            rows += [(name, unit, *values) for unit, values in units.items()]
    return pd.DataFrame(rows, columns=["run", "quantity", *levels])


def _gap_warnings(table: pd.DataFrame) -> list[str]:
    """Where a run may well pass the target during a long stretch without checkpoints."""
    found = []
    for name, run in table.sort_values("progress").groupby("run", sort=False):
        steps = run[["progress", "probability"]].diff()
        for end, gap in zip(
            run["progress"], steps["progress"].where(steps["probability"] > FEWEST_REACHING), strict=True
        ):
            if gap > LONG_GAP:
                found.append(
                    f"{name} has no checkpoint between {end - gap:.0%} and {end:.0%}, where it may pass the target. "
                    "Add --every-tokens to see when."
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
        return family.scaled(times) if scaling == "both" else (np.full(len(times), family.size), family.length * times)

    chances = []
    for part in fit.predict(family.run, DRAWS):
        part = replace(part, points=family.ends(part.model.data.scaling, *grown(LOG_TIMES)))
        chances.append(ndtr((np.log(loss) - part.mean) / np.sqrt(sum(part.variances().values()))))
    chance = np.concatenate(chances).mean(axis=0)

    def log_times_for(level: float) -> float:
        """Searched outwards from the hero, as the model is vague about runs that are far from it either way."""
        start = len(LOG_TIMES) // 2
        way, sign = (slice(start, None), -1) if chance[start] < level else (slice(start, None, -1), 1)
        found = first_below(LOG_TIMES[way], sign * chance[way], np.array(sign * level))
        return np.nan if np.isclose(abs(found), LOG_TIMES[-1]) else float(found)

    labels = {"run": family.run.plans.index[0], "scaling": scaling}
    log_times = log_times_for(probability)
    row = labels | family.plans(*grown(np.array([log_times]))).iloc[0].to_dict()
    row["times_hero"] = np.exp(log_times)
    row |= {name: family.flops * np.exp(log_times_for(level)) for name, level in interval_levels().items()}
    curve = labels | {"total_flops": family.flops * np.exp(LOG_TIMES), "probability": chance}
    return pd.DataFrame([row]), pd.DataFrame(curve)


def _warnings(outlook: Forecast, loss: float, needed: pd.DataFrame) -> list[str]:
    ladder, found = outlook.fit.ladder, []
    if loss >= (best := ladder.checkpoints["loss"].min()):
        found.append(f"The ladder has already measured {best:.4g}, which is below the target. Is the unit the same?")
    times = pd.Series(reach(ladder, outlook.hero), outlook.hero.plans.index)
    if (needed["times_hero"] * needed["run"].map(times) > FARTHEST_TESTED).any():
        found.append(
            f"A run that is needed has over {FARTHEST_TESTED:,} times the largest rung's compute, beyond any backtest."
        )
    return found
