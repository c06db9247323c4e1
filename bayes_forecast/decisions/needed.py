"""The compute that reaches a loss: in a larger run, a longer one, or one at the best split."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_forecast.decisions.curves import crossing_from_middle
from bayes_forecast.decisions.decision import DRAWS
from bayes_forecast.decisions.scaled_run import ScaledRun
from bayes_forecast.decisions.splits import COARSE_SPLITS, Budget, able_to_split, best_split
from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import Row, interval_levels
from bayes_forecast.notes import Note
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.sentences import decisions as say

LOG_TIMES = np.log(10) * np.linspace(-6, 6, 193)  # a millionth to a million times the hero's FLOPs
COARSE_LOG_TIMES = LOG_TIMES[::16]  # the best split moves slowly, so it is found once a decade
COARSE_DRAWS = (
    300  # a judgement: the best size then moves by a few percent, and its loss not at all
)
RUN = ["params", "total_tokens", "total_flops"]
NEEDED = ["run", "scaling", *RUN, "times_hero", *interval_levels()]
BY_COMPUTE = ["run", "scaling", "total_flops", "probability"]
BEST_SPLIT = ["run", *RUN, "probability"]


@dataclass(frozen=True, eq=False)
class ComputeNeeded:
    """The tables of a `Target` that are about other runs than the hero."""

    needed: pd.DataFrame
    by_compute: pd.DataFrame
    best_split: pd.DataFrame
    assumptions: list[Note]


def compute_needed(fit: Fit, heroes: RunSet, loss: float, probability: float) -> ComputeNeeded:
    """For each hero and each way of growing it, find the run that ends at `loss` or less."""
    growths = []
    assumptions = []
    for name in heroes.plans.index:
        hero = ScaledRun(fit.ladder, heroes.select([name]), sizing_of(fit.ladder))
        growths += [_Growth(fit, hero, scaling, loss) for scaling in _scalings(fit, hero)]
        if hero.unique_tokens > 0:
            assumptions.append(say.data_capped(hero.unique_tokens))
    at_best = [growth.on_same_budget() for growth in growths if growth.scaling == "best"]
    return ComputeNeeded(
        needed=pd.DataFrame([growth.needed(probability) for growth in growths], columns=NEEDED),
        by_compute=pd.concat([growth.by_compute() for growth in growths], ignore_index=True),
        best_split=pd.DataFrame(at_best, columns=BEST_SPLIT),
        assumptions=list(dict.fromkeys(assumptions)),
    )


def _scalings(fit: Fit, hero: ScaledRun) -> list[str]:
    if hero.sizing == "compute":
        return ["both"]
    if able_to_split(fit, hero) is None:
        return ["both", "tokens"]
    return ["both", "tokens", "best"]


@dataclass(frozen=True, eq=False)
class _Growth:
    """A hero on other budgets: growing `both` size and tokens, `tokens` alone, or as is `best`."""

    fit: Fit
    hero: ScaledRun
    scaling: str
    loss: float

    def runs(self, log_times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sizes and lengths with these log multiples of the hero's compute."""
        times = np.exp(log_times)
        if self.scaling == "both":
            return self.hero.scaled(times)
        if self.scaling == "tokens":
            return np.full(len(times), self.hero.size), self.hero.length * times
        splits = np.interp(log_times, COARSE_LOG_TIMES, self._best_splits)
        sizes, lengths = Budget(self.hero.flops).runs(splits)
        return sizes * np.sqrt(times), lengths * np.sqrt(times)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Of ending at or below the target, at each of `LOG_TIMES`."""
        forecasts = self.hero.predict(self.fit, *self.runs(LOG_TIMES), DRAWS)
        by_draw = [forecast.probability_below(np.log(self.loss)) for forecast in forecasts]
        return np.concatenate(by_draw).mean(axis=0)

    def needed(self, probability: float) -> Row:
        """A row of `Target.needed`."""
        log_times = self._log_times_for(probability)
        row = self._run_at(log_times) | {"scaling": self.scaling, "times_hero": np.exp(log_times)}
        for name, level in interval_levels().items():
            row[name] = self.hero.flops * np.exp(self._log_times_for(level))
        return row

    def on_same_budget(self) -> Row:
        """A row of `Target.best_split`."""
        return self._run_at(0.0) | {"probability": np.interp(0.0, LOG_TIMES, self.probabilities)}

    def by_compute(self) -> pd.DataFrame:
        """Rows of `Target.by_compute`."""
        return pd.DataFrame(
            {
                "run": self.hero.name,
                "scaling": self.scaling,
                "total_flops": self.hero.flops * np.exp(LOG_TIMES),
                "probability": self.probabilities,
            }
        )

    @cached_property
    def _best_splits(self) -> list[float]:
        able = able_to_split(self.fit, self.hero)
        assert able is not None
        splits = []
        for log_times in COARSE_LOG_TIMES:
            budget = Budget(self.hero.flops * np.exp(log_times))
            if log_times == 0:  # exactly what `allocate` advises
                splits.append(best_split(able, self.hero, budget))
            else:
                splits.append(best_split(able, self.hero, budget, COARSE_SPLITS, COARSE_DRAWS))
        return splits

    def _run_at(self, log_times: float) -> Row:
        plan = self.hero.plans(*self.runs(np.array([log_times]))).iloc[0]
        return {"run": self.hero.name, **plan}

    def _log_times_for(self, probability: float) -> float:
        """NaN if it lies beyond the search."""
        found = crossing_from_middle(LOG_TIMES, -self.probabilities, np.array(-probability))
        return np.nan if np.isclose(abs(found), LOG_TIMES[-1]) else float(found)
