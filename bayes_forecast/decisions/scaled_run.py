"""Runs that are planned like a given one, at other sizes and lengths."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_forecast.fitting import Fit
from bayes_forecast.model.features import Points, Scaling, run_points
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.runs.columns import Plan
from bayes_forecast.runs.phases import Phase, mix_changes, phases_text, stated_phases, stretched
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import LearningRate
from bayes_forecast.runs.sizing import Sizing, flops_ratio, size_and_length, unique_tokens

LOG_PARAMS = np.log(10) * np.r_[-12, 5:14:0.25, 30]  # finely wherever a ladder can have rungs


@dataclass(frozen=True, eq=False)
class ScaledRun:
    """`size` is what the laws see, so that every run costs 6 x size x length as the ladder counts FLOPs."""

    ladder: RunSet
    run: RunSet  # one fully planned run
    sizing: Sizing

    @cached_property
    def size(self) -> float:
        return size_and_length(self.run, self.sizing)[0].item()

    @cached_property
    def length(self) -> float:
        return size_and_length(self.run, self.sizing)[1].item()

    @cached_property
    def flops(self) -> float:
        return 6 * self.size * self.length

    @cached_property
    def rate(self) -> LearningRate:
        return self.run.rate(self.run.plans.index[0])

    def scaled(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sizes and lengths with these multiples of the compute, split as this run splits it."""
        return self.size * np.sqrt(times), self.length * np.sqrt(times)

    @cached_property
    def plan(self) -> Plan:
        """The run's plan. Epochs become the size of its data set, which stays as it is when the run grows."""
        plan = self.run.plans.iloc[0].to_dict()
        is_capped = plan["unique_tokens"] > 0 or plan["epochs"] > 1
        return plan | {
            "unique_tokens": unique_tokens(plan, self.length) if is_capped else np.nan,
            "epochs": np.nan,
        }

    def ends(
        self, scaling: Scaling, sizes: np.ndarray, lengths: np.ndarray, name: str = ""
    ) -> Points:
        """The last checkpoints of such runs, as sparse as this one, and with its phases at the same shares.

        They share one name, and so one run's luck, which then cancels.
        """
        if mix_changes(self.plan):
            pairs = zip(sizes, lengths, strict=True)
            points = Points.join(
                [
                    run_points(
                        scaling, name, *pair, self.rate, np.ones(1), self._stretched(pair[1])
                    )
                    for pair in pairs
                ]
            )
        else:
            points = run_points(
                scaling, name, sizes, lengths, self.rate, np.ones(len(sizes)), self.plan
            )  # type: ignore[arg-type]
        # A user's law may read these columns.
        scale = self.plans(sizes, lengths)
        scale["total_params"] = scale["params"] * self.plan["total_params"] / self.plan["params"]
        return replace(
            points,
            columns={
                **points.columns,
                **{key: scale[key].to_numpy() for key in scale if key in points.columns},
            },
        )

    def predict(
        self, fit: Fit, sizes: np.ndarray, lengths: np.ndarray, count: int
    ) -> Iterator[Predictive]:
        """Each member's view of those `ends`, with its share of `count` draws."""
        counts = np.diff(np.rint(np.cumsum([0, *fit.weights]) * count)).astype(int)
        for member, share in zip(fit.components, counts, strict=True):
            if share:
                yield member.predict(self.ends(member.model.data.scaling, sizes, lengths), share)

    def _stretched(self, length: float) -> Plan:
        factor = length / self.length
        plan = self.plan | {
            name: self.plan[name] * factor for name in ("total_tokens", "phase_start_tokens")
        }
        return plan | {"phases": phases_text(stretched(self._phases, factor))}

    @cached_property
    def _phases(self) -> tuple[Phase, ...]:
        return stated_phases(self.plan)

    def params(self, sizes: np.ndarray) -> np.ndarray:
        if self.sizing == "compute":
            return np.full(np.shape(sizes), np.nan)
        if self.sizing == "params":
            return sizes
        return np.exp(np.interp(np.log(sizes), self._log_sizes, self._log_params))

    def plans(self, sizes: np.ndarray, lengths: np.ndarray) -> pd.DataFrame:
        """`params`, `total_tokens` and `total_flops`; the first two are unknown where the ladder has compute alone."""
        tokens = np.nan if self.sizing == "compute" else lengths
        return pd.DataFrame(
            {
                "params": self.params(sizes),
                "total_tokens": tokens,
                "total_flops": 6 * sizes * lengths,
            }
        )

    @cached_property
    def _log_params(self) -> np.ndarray:
        return np.union1d(LOG_PARAMS, np.log(self.run.plans["params"]))

    @cached_property
    def _log_sizes(self) -> np.ndarray:
        """The ladder's count at each of `_log_params`, moved to agree with this run's own."""
        log_sizes = self._log_params + np.log(
            [flops_ratio(self.ladder, params) for params in np.exp(self._log_params)]
        )
        own = np.interp(np.log(self.run.plans["params"].item()), self._log_params, log_sizes)
        return np.maximum.accumulate(log_sizes) + np.log(self.size) - own


def lowest(x: np.ndarray, curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each curve is lowest and its value there, refined by a parabola. `x` is evenly spaced."""
    middle = np.clip(curves.argmin(axis=-1), 1, len(x) - 2)
    left, centre, right = (
        np.take_along_axis(curves, middle[..., None] + step, -1)[..., 0] for step in (-1, 0, 1)
    )
    slope, bend = (right - left) / 2, np.maximum(left + right - 2 * centre, 1e-15)
    shift = np.clip(-slope / bend, -1, 1)
    value = np.minimum(centre + slope * shift + bend * shift**2 / 2, curves.min(axis=-1))
    return x[middle] + shift * (x[1] - x[0]), value


def first_below(x: np.ndarray, curves: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Where each curve first falls to its level: at an end of `x` if it starts there or never does."""
    above = np.minimum.accumulate(curves, axis=-1) - levels[..., None]
    after = np.clip((above > 0).sum(axis=-1), 1, len(x) - 1)
    high, low = (np.take_along_axis(above, after[..., None] + step, -1)[..., 0] for step in (-1, 0))
    return x[after - 1] + np.clip(high / np.maximum(high - low, 1e-300), 0, 1) * (
        x[after] - x[after - 1]
    )
