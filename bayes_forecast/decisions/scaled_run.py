"""Runs that are planned like a given one, at other sizes and lengths."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_forecast.fitting import Fit
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.features import Points, Scaling, run_points
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.runs.columns import Plan
from bayes_forecast.runs.phases import Phase, mix_changes, phases_text, stated_phases, stretched
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import LearningRate
from bayes_forecast.runs.sizing import Sizing, flops_ratio, size_and_length, unique_tokens

# Where the ladder's count of FLOPs is tabulated: finely wherever it can have rungs.
LOG_PARAMS = np.log(10) * np.r_[-12, 5:14:0.25, 30]


@dataclass(frozen=True, eq=False)
class ScaledRun:
    """One run as the pattern for others, which keep its schedule, sparsity and unique tokens.

    A `size` is what the laws see: a run costs 6 x size x length as the ladder counts FLOPs.

    Attributes
    ----------
    ladder : RunSet
    run : RunSet
        One fully planned run.
    sizing : Sizing
    """

    ladder: RunSet
    run: RunSet
    sizing: Sizing

    @property
    def name(self) -> str:
        return self.run.plans.index[0]

    @cached_property
    def size(self) -> float:
        return size_and_length(self.run, self.sizing)[0].item()

    @cached_property
    def length(self) -> float:
        return size_and_length(self.run, self.sizing)[1].item()

    @property
    def flops(self) -> float:
        return 6 * self.size * self.length

    @cached_property
    def unique_tokens(self) -> float:
        """The size of the run's data set, which stays as the run grows. NaN if it has no cap."""
        plan = self.run.plans.iloc[0].to_dict()
        is_capped = plan["unique_tokens"] > 0 or plan["epochs"] > 1
        return unique_tokens(plan, self.length) if is_capped else np.nan

    def scaled(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sizes and lengths with these multiples of the compute, split as this run splits it."""
        return self.size * np.sqrt(times), self.length * np.sqrt(times)

    def params(self, sizes: np.ndarray) -> np.ndarray:
        """The parameter counts of these sizes; NaN where the ladder has compute alone."""
        if self.sizing == "compute":
            return np.full(np.shape(sizes), np.nan)
        if self.sizing == "params":
            return sizes
        log_sizes, log_params = self._sizes_by_params
        return np.exp(np.interp(np.log(sizes), log_sizes, log_params))

    def plans(self, sizes: np.ndarray, lengths: np.ndarray) -> pd.DataFrame:
        """The `params`, `total_tokens` and `total_flops` of such runs."""
        return pd.DataFrame(
            {
                "params": self.params(sizes),
                "total_tokens": np.nan if self.sizing == "compute" else lengths,
                "total_flops": 6 * sizes * lengths,
            }
        )

    def ends(
        self, scaling: Scaling, sizes: np.ndarray, lengths: np.ndarray, name: str = ""
    ) -> Points:
        """The last checkpoints of such runs. They share one `name`, and so one seed's noise."""
        if mix_changes(self._plan):
            # A change of mix is placed in tokens, so each length needs a plan of its own.
            runs = [
                run_points(scaling, name, size, length, self._rate, np.ones(1), self._over(length))
                for size, length in zip(sizes, lengths, strict=True)
            ]
            points = Points.join(runs)
        else:
            at_end = np.ones(len(sizes))
            points = run_points(scaling, name, sizes, lengths, self._rate, at_end, self._plan)
        # A user's law may read these columns.
        scale = self.plans(sizes, lengths)
        scale["total_params"] = scale["params"] * self._plan["total_params"] / self._plan["params"]
        rescaled = {key: scale[key].to_numpy() for key in scale if key in points.columns}
        return replace(points, columns={**points.columns, **rescaled})

    def predict(
        self, fit: Fit, sizes: np.ndarray, lengths: np.ndarray, count: int
    ) -> Iterator[Predictive]:
        """Each component's forecast of those `ends`, with its share of `count` draws."""
        for component, share in shares_of_draws(fit, count):
            points = self.ends(component.model.data.scaling, sizes, lengths)
            yield component.predict(points, share)

    @cached_property
    def _rate(self) -> LearningRate:
        return self.run.rate(self.name)

    @cached_property
    def _plan(self) -> Plan:
        plan = self.run.plans.iloc[0].to_dict()
        return plan | {"unique_tokens": self.unique_tokens, "epochs": np.nan}

    def _over(self, length: float) -> Plan:
        """The plan stretched over another length, with its phases at the same shares."""
        factor = length / self.length
        return self._plan | {
            "total_tokens": factor * self._plan["total_tokens"],
            "phase_start_tokens": factor * self._plan["phase_start_tokens"],
            "phases": phases_text(stretched(self._phases, factor)),
        }

    @cached_property
    def _phases(self) -> tuple[Phase, ...]:
        return stated_phases(self._plan)

    @cached_property
    def _sizes_by_params(self) -> tuple[np.ndarray, np.ndarray]:
        """Log sizes and log parameters by the ladder's count, moved to agree with this run's."""
        own_params = np.log(self._plan["params"])
        log_params = np.union1d(LOG_PARAMS, own_params)
        ratios = [flops_ratio(self.ladder, params) for params in np.exp(log_params)]
        log_sizes = log_params + np.log(ratios)
        shift = np.log(self.size) - np.interp(own_params, log_params, log_sizes)
        return np.maximum.accumulate(log_sizes) + shift, log_params


def shares_of_draws(fit: Fit, count: int) -> Iterator[tuple[Posterior, int]]:
    """The components that get any of `count` draws, and how many."""
    boundaries = np.rint(count * np.cumsum([0, *fit.weights])).astype(int)
    for component, share in zip(fit.components, np.diff(boundaries), strict=True):
        if share:
            yield component, share
