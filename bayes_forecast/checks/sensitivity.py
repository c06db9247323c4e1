"""What a hero's final loss depends on: the floor, the priors, and each source of uncertainty."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from scipy.optimize import brentq
from scipy.special import ndtr, softmax

from bayes_forecast.fitting import Fit
from bayes_forecast.inference.datatree import log_prior
from bayes_forecast.intervals import interval_levels
from bayes_forecast.model.link import Link
from bayes_forecast.model.priors import Z_90
from bayes_forecast.notes import Finding
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.sentences import diagnosis as say

POWERS = (0.8, 1.0, 1.25)  # ArviZ's own; reweighting cannot reach much farther
MOST_PARETO_K = 0.7  # Vehtari et al.: beyond this, importance sampling is unreliable
FLOOR_GROUPS = 5
NOTABLE_SHIFT = 0.05  # judgement: of the 90% interval's width
SOURCES = ["law", "unseen", "noise"]


@dataclass(frozen=True, eq=False)
class FinalLoss:
    """One run's final loss: on the latent scale, a Gaussian for each draw of each component.

    Attributes
    ----------
    draws : pandas.DataFrame
        `component`, `weight`, `floor`, `log_prior`, `mean`, and a variance for each of `SOURCES`.
    link : Link
    has_priors : bool
        Whether the priors are known, which those of draws that were handed in are not.
    """

    draws: pd.DataFrame
    link: Link
    has_priors: bool

    @classmethod
    def of(cls, fit: Fit, end: RunSet) -> Self:
        """At the one checkpoint of `end`."""
        parts = []
        for index, (posterior, weight) in enumerate(fit.weighted):
            predictive = posterior.predict(posterior.points(end))
            variances = predictive.variances()
            floor_share = predictive.draws.get("floor_share", np.nan)
            part = {
                "component": index,
                "weight": weight / len(predictive.mean),
                "floor": floor_share * posterior.model.data.scaling.lowest_loss,
                "log_prior": log_prior(posterior),
                "mean": predictive.mean[:, 0],
                "law": variances["law"][:, 0],
                "unseen": variances["unseen"][:, 0],
                "noise": variances["run"][:, 0] + variances["noise"][:, 0],
            }
            parts.append(pd.DataFrame(part))
        has_priors = not any(posterior.handed_in for posterior in fit.components)
        return cls(pd.concat(parts, ignore_index=True), fit.main.model.link, has_priors)

    def intervals(self) -> dict[str, float]:
        """The median and intervals."""
        return self._intervals(self.draws)

    def by_floor(self) -> pd.DataFrame:
        """The final loss among the draws with the lowest fifth of floors, the next, and so on."""
        draws = self.draws.dropna(subset="floor").sort_values("floor")
        if draws["floor"].nunique() < FLOOR_GROUPS:
            return pd.DataFrame(columns=["floor", *interval_levels()], dtype=float)
        rank = (draws["weight"].cumsum() - draws["weight"] / 2) / draws["weight"].sum()
        rows = []
        for _, group in draws.groupby((FLOOR_GROUPS * rank).astype(int)):
            rows.append({"floor": group["floor"].median(), **self._intervals(group)})
        return pd.DataFrame(rows)

    def by_prior_strength(self) -> pd.DataFrame:
        """The final loss with the priors raised to a power, by Pareto-smoothed reweighting."""
        rows = []
        for power in POWERS if self.has_priors else [1.0]:
            weights, pareto_k = self._reweighted(power)
            intervals = self._intervals(self.draws.assign(weight=weights))
            rows.append({"strength": power, **intervals, "pareto_k": pareto_k})
        return pd.DataFrame(rows)

    def _reweighted(self, power: float) -> tuple[pd.Series, float]:
        weights = self.draws["weight"].copy()
        if power == 1:
            return weights, np.nan
        shapes = []
        for _, own in self.draws.groupby("component"):
            # psislw takes log likelihoods, and negates them to get the log weights.
            smoothed, pareto_k = array_stats.psislw((1 - power) * own["log_prior"].to_numpy())
            weights[own.index] = own["weight"].sum() * softmax(smoothed)
            shapes.append(float(pareto_k))
        return weights, max(shapes)

    def variance_percent(self) -> dict[str, float]:
        """Each source's share. What a combination's variants disagree on is error of the law.

        A few draws would rule the mean of a heavy-tailed variance, so each source counts with the
        variance of the normal distribution that has its 90% interval.
        """
        draws = self.draws
        centres = draws.groupby("component")["mean"].transform("median")
        offsets = draws["mean"] - centres
        low, high = np.quantile(
            offsets, [0.05, 0.95], weights=draws["weight"], method="inverted_cdf"
        )
        half_widths = {"parameters": (high - low) / 2}
        for source in SOURCES:
            half_widths[source] = _quantile(0.95, 0.0, draws[source], draws["weight"])
        variances = (pd.Series(half_widths) / Z_90) ** 2
        variances["law"] += (centres - centres @ draws["weight"]) ** 2 @ draws["weight"]
        return (100 * variances / variances.sum()).to_dict()

    def _intervals(self, draws: pd.DataFrame) -> dict[str, float]:
        variance = draws[SOURCES].sum(axis=1)
        intervals = {}
        for name, level in interval_levels().items():
            latent = _quantile(level, draws["mean"].to_numpy(), variance, draws["weight"])
            intervals[name] = float(np.exp(self.link.log_loss(latent)))
        return intervals


def _quantile(
    level: float, mean: np.ndarray | float, variance: pd.Series, weight: pd.Series
) -> float:
    """Of a mixture of Gaussians. It is solved for, so that small differences are not chance."""
    spread = np.sqrt(variance.to_numpy() + 1e-18)  # a source may have no variance at all
    weights = weight.to_numpy() / weight.sum()

    def excess(value: float) -> float:
        return weights @ ndtr((value - mean) / spread) - level

    return brentq(excess, np.min(mean - 9 * spread), np.max(mean + 9 * spread))


def floor_finding(by_floor: pd.DataFrame, width: float) -> Finding:
    """Whether the floor moves the final loss by half of its interval's `width`."""
    if by_floor.empty:
        return say.floor_pinned()
    low = by_floor.iloc[0].to_dict()
    high = by_floor.iloc[-1].to_dict()
    if abs(high["median"] - low["median"]) < width / 2:
        return say.floor_matters_little(low, high)
    return say.floor_matters(low, high)


def strength_finding(by_strength: pd.DataFrame, width: float) -> Finding:
    """Whether the priors' strength moves the final loss, against its interval's `width`."""
    pareto_k = by_strength["pareto_k"].max()
    if not pareto_k <= MOST_PARETO_K:
        return say.prior_sensitivity_unknown(None if np.isnan(pareto_k) else pareto_k)
    weak = by_strength.iloc[0].to_dict()
    strong = by_strength.iloc[-1].to_dict()
    if abs(weak["median"] - strong["median"]) < NOTABLE_SHIFT * width:
        return say.priors_matter_little(weak, strong)
    return say.priors_matter(weak, strong)
