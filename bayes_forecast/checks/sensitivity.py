"""What a hero's final loss hangs on: the floor, the priors' strength, and each source of doubt."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from scipy.optimize import brentq
from scipy.special import ndtr, softmax

from bayes_forecast.checks.refits import answer_text
from bayes_forecast.errors import option
from bayes_forecast.fitting import Fit
from bayes_forecast.inference.datatree import log_prior
from bayes_forecast.intervals import interval_levels, loss_text
from bayes_forecast.notes import Finding
from bayes_forecast.planning import run_ends, with_run_ends
from bayes_forecast.runs.runset import RunSet

POWERS = (0.8, 1.0, 1.25)  # reweighting cannot reach much farther than this
MOST_PARETO_K = 0.7
FLOOR_GROUPS = 5
NOTABLE_SHIFT = 0.05  # of the 90% interval's width


@dataclass(frozen=True, eq=False)
class Ending:
    """One run's final log loss: a Gaussian for each posterior draw of each member."""

    fit: Fit
    draws: (
        pd.DataFrame
    )  # member, weight, floor, log_prior, mean, and the variances law, unseen and noise

    @classmethod
    def of(cls, fit: Fit, run: RunSet) -> Self:
        parts = []
        for index, (member, weight) in enumerate(fit.weighted):
            view = member.predict(member.points(with_run_ends(run))[run_ends(run)])
            mean, variances = view.mean[:, 0], view.variances()
            floor = view.draws.get("floor_share", np.nan) * member.model.data.scaling.lowest_loss
            part = {
                "member": index,
                "weight": weight / len(mean),
                "floor": floor,
                "log_prior": log_prior(member),
            }
            part |= {
                "mean": mean,
                "law": variances["law"][:, 0],
                "unseen": variances["unseen"][:, 0],
            }
            parts.append(
                pd.DataFrame(part | {"noise": (variances["run"] + variances["noise"])[:, 0]})
            )
        return cls(fit, pd.concat(parts, ignore_index=True))

    def by_floor(self) -> pd.DataFrame:
        """The final loss among the draws with the lowest fifth of floors, the next fifth, and so on."""
        draws = self.draws.dropna(subset="floor").sort_values("floor")
        if draws["floor"].nunique() < FLOOR_GROUPS:
            return pd.DataFrame(columns=["floor", *interval_levels()], dtype=float)
        share = (draws["weight"].cumsum() - draws["weight"] / 2) / draws["weight"].sum()
        groups = draws.groupby((FLOOR_GROUPS * share).astype(int))
        return pd.DataFrame(
            {"floor": group["floor"].median(), **self._quantiles(group)} for _, group in groups
        )

    def by_prior_strength(self) -> pd.DataFrame:
        """The final loss with the priors raised to a power, by Pareto-smoothed importance sampling."""
        rows = []
        for power in [1.0] if any(member.handed_in for member in self.fit.components) else POWERS:
            weights, worst_k = self.draws["weight"].copy(), np.nan
            for _, own in self.draws.groupby("member") if power != 1 else ():
                # psislw takes log likelihoods, and negates them to get the log weights.
                smoothed, k = array_stats.psislw((1 - power) * own["log_prior"].to_numpy())
                weights[own.index] = own["weight"].sum() * softmax(smoothed)
                worst_k = np.fmax(worst_k, k)
            quantiles = self._quantiles(self.draws.assign(weight=weights))
            rows.append({"strength": power, **quantiles, "pareto_k": worst_k})
        return pd.DataFrame(rows)

    def shares(self) -> dict[str, float]:
        """Of the variance, in percent. What a combination's variants disagree on is error of the law."""
        draws = self.draws
        own_centre = draws.groupby("member")["mean"].transform("mean")
        parts = {
            "parameters": (draws["mean"] - own_centre) ** 2,
            "law": draws["law"] + (own_centre - draws["mean"] @ draws["weight"]) ** 2,
            "unseen": draws["unseen"],
            "noise": draws["noise"],
        }
        variances = pd.DataFrame(parts).T @ draws["weight"]
        return (100 * variances / variances.sum()).to_dict()

    def _quantiles(self, draws: pd.DataFrame) -> dict[str, float]:
        """Solved for rather than sampled, so that small differences between rows are not chance."""
        mean, spread = (
            draws["mean"].to_numpy(),
            np.sqrt(draws["law"] + draws["unseen"] + draws["noise"]).to_numpy(),
        )
        weight, ends = (
            (draws["weight"] / draws["weight"].sum()).to_numpy(),
            (mean - 9 * spread, mean + 9 * spread),
        )

        def excess(value: float, level: float) -> float:
            return weight @ ndtr((value - mean) / spread) - level

        levels = interval_levels()
        found = np.array(
            [
                brentq(excess, ends[0].min(), ends[1].max(), args=(level,))
                for level in levels.values()
            ]
        )
        return dict(
            zip(levels, np.exp(self.fit.main.model.link.log_loss(found)).tolist(), strict=True)
        )


def floor_finding(by_floor: pd.DataFrame, width: float) -> Finding:
    if by_floor.empty:
        text = "The floor is pinned or absent, so the interval holds no doubt about it."
        remedy = "Fit with a free floor to see how much that hides."
        return Finding("sensitivity", "note", text, remedy, code="floor_pinned")
    low, high = by_floor.iloc[0], by_floor.iloc[-1]
    text = f"A floor of {loss_text(low['floor'])} gives a final loss of {loss_text(low['median'])}, and one of "
    text += f"{loss_text(high['floor'])} gives {loss_text(high['median'])}; the interval allows for both."
    if abs(high["median"] - low["median"]) < width / 2:
        return Finding("sensitivity", "ok", text, code="floor_matters_little")
    remedy = f"A larger rung narrows the floor; if you know it, give {option('floor')}."
    return Finding("sensitivity", "note", text, remedy, code="floor_matters")


def strength_finding(by_strength: pd.DataFrame, width: float) -> Finding:
    if not (worst_k := by_strength["pareto_k"].max()) <= MOST_PARETO_K:
        cause = "their own priors are not known" if np.isnan(worst_k) else f"Pareto k {worst_k:.2f}"
        text = f"The draws cannot show what other priors would give ({cause})."
        remedy = f"Fit again with wider {option('priors')}, and compare the forecasts."
        return Finding("sensitivity", "note", text, remedy, code="prior_sensitivity_unknown")
    weak, strong = by_strength.iloc[0].to_dict(), by_strength.iloc[-1].to_dict()
    text = (
        f"Priors a fifth weaker give a final loss of {answer_text(weak)}, and a quarter stronger "
    )
    text += f"{answer_text(strong)}."
    if abs(weak["median"] - strong["median"]) < NOTABLE_SHIFT * width:
        return Finding("sensitivity", "ok", text, code="priors_matter_little")
    remedy = (
        "Check that the priors suit your runs with a prior predictive check, or add a larger rung."
    )
    return Finding(
        "sensitivity",
        "note",
        f"The forecast leans on the priors. {text}",
        remedy,
        code="priors_matter",
    )


def shares_finding(shares: dict[str, float]) -> Finding:
    text = f"Of the final loss's variance, {shares['parameters']:.0f}% comes from the parameters, "
    text += f"{shares['law']:.0f}% from the law's error (model discrepancy), {shares['noise']:.0f}% from noise in the "
    text += f"run, and {shares['unseen']:.0f}% from what no rung could inform, which is set by the priors."
    return Finding("sensitivity", "ok", text, code="variance_split", values=shares)
