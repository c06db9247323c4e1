"""How wide the hero's interval should be once some more runs are trained.

Each run is given the final loss that is expected of it. The model is then set up anew, since its
priors and error terms follow the lowest loss and the nearest rung, and gives its Laplace forecast.
Nothing is simulated, so two sets of runs differ by their plans alone.

Expected losses have no scatter, and a fit to them would conclude that runs have none. So the sizes
of the errors are held at today's estimates, or without a ladder at the middle of their priors.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from bayes_forecast.fitting import Fit
from bayes_forecast.inference.laplace import NUDGE, LaplaceForecast, fit_laplace, laplace_forecast
from bayes_forecast.model.error_model import ErrorModel
from bayes_forecast.model.features import USUAL_SLOPE, Points, points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Draws
from bayes_forecast.model.training_data import TrainingData, require_suitable, select_training_data
from bayes_forecast.model.variants import Variant
from bayes_forecast.planning import only_run_ends
from bayes_forecast.runs.runset import Ladder, RunSet, complete_columns

DRAWS = 200  # a judgement: an expected loss need only be right to a fraction of its interval
MIXTURE_STEPS = 30


@dataclass(frozen=True, eq=False)
class ExpectedLadder:
    """A ladder that may be empty, and candidates to add to it. Those go by their positions.

    Attributes
    ----------
    runs : Ladder
        The rows that today's fit uses, and then each candidate's expected final loss.
    costs : ndarray of shape (candidates,)
        In FLOPs.
    hero : RunSet
        One run, at its end.
    variants : list of (Variant, float)
        With the sizes of their errors pinned, and their weights.
    today : TrainingData or None
        Of today's fit.
    """

    runs: Ladder
    costs: np.ndarray
    hero: RunSet
    variants: list[tuple[Variant, float]]
    today: TrainingData | None

    @classmethod
    def from_fit(cls, fit: Fit, candidates: RunSet, hero: RunSet) -> Self:
        """Additions to a ladder, whose posterior says what to expect of them."""
        means = [forecast.mean for forecast in fit.predict(candidates, DRAWS)]
        log_loss = fit.main.model.link.log_loss(np.median(np.concatenate(means), axis=0))
        runs = _joined(_fitted_rows(fit), _with_losses(candidates, np.exp(log_loss)))
        variants = [
            (_with_errors_pinned(component.model.variant, component.draws()), weight)
            for component, weight in fit.weighted
        ]
        return cls(
            runs, candidates.flops.to_numpy(), only_run_ends(hero), variants, fit.main.model.data
        )

    @classmethod
    def from_priors(cls, variant: Variant, candidates: RunSet, hero: RunSet) -> Self:
        """A first ladder, whose losses follow the law at the centre of its priors."""
        costs = candidates.flops.to_numpy()
        # The law is scaled to a ladder, so one of the usual slope stands in. No unit matters.
        usual = _with_losses(candidates, (costs / costs.max()) ** -USUAL_SLOPE)
        require_suitable(variant, usual)
        model = LadderModel(variant, select_training_data(usual))
        centre = model.prior.values(np.zeros((1, len(model.prior.centre))))
        runs = _with_losses(candidates, np.exp(model.log_law(centre, model.data.points)[0]))
        return cls(
            runs, costs, only_run_ends(hero), [(_with_errors_pinned(variant, centre), 1.0)], None
        )

    @property
    def trained(self) -> pd.Index:
        """The rungs that exist."""
        return self.runs.plans.index[: -len(self.costs)]

    def ladder(self, chosen: Collection[int]) -> Ladder:
        """Those rungs, and then the chosen candidates in the order of their positions."""
        candidates = self.runs.plans.index[-len(self.costs) :]
        return self.runs.select([*self.trained, *candidates[list(chosen)]])

    def models(self, chosen: Collection[int]) -> list[LadderModel]:
        """Each variant set against that ladder."""
        ladder = self.ladder(chosen)
        data = _extended(self.today, ladder) if self.today else select_training_data(ladder)
        return [LadderModel(variant, data) for variant, _ in self.variants]

    def width(self, chosen: Collection[int]) -> float:
        """Of the 90% interval of the hero's final log loss, with these candidates trained."""
        key = frozenset(chosen)
        if key not in self._widths:
            self._widths[key] = self.width_under(self.models(key))
        return self._widths[key]

    def width_under(self, models: list[LadderModel]) -> float:
        """The same under what `models` gave."""
        forecasts = [laplace_forecast(each, fit_laplace(each), self._end(each)) for each in models]
        return self._quantile(forecasts, 0.95) - self._quantile(forecasts, 0.05)

    def covariance(self, chosen: Collection[int]) -> np.ndarray:
        """Of these candidates' log losses and then the hero's, given the rungs that exist.

        This guides a search, for which `width` is too slow. It takes the law as linear, with slopes
        J in the prior's coordinates, and leaves out what no rung can show of the hero:

            JᵀJ + a² discrepancy + b² own

        Returns
        -------
        ndarray of shape (len(chosen) + 1, len(chosen) + 1)
        """
        model = self.models(chosen)[0]
        mode = fit_laplace(model).mode
        nudged = model.prior.values(mode + NUDGE * np.eye(len(mode) + 1, len(mode), k=-1))
        points = Points.join([model.data.points, self._end(model)])
        log_law = model.log_law(nudged, points)
        slopes = (log_law[1:] - log_law[0]) / NUDGE
        scales = model.errors.scales(nudged)
        joint = slopes.T @ slopes + scales.shared[0] ** 2 * model.errors.shared(points, points)
        joint[:-1, :-1] += scales.own[0] ** 2 * model.errors.own_covariance

        seen = len(model.data.points) - len(chosen)
        cross = joint[:seen, seen:]
        return joint[seen:, seen:] - cross.T @ np.linalg.solve(joint[:seen, :seen], cross)

    def _quantile(self, forecasts: list[LaplaceForecast], level: float) -> float:
        """Of the variants' weighted mixture. It lies between their own."""
        own = [forecast.quantile(level).item() for forecast in forecasts]
        grid = np.unique(np.linspace(min(own), max(own), MIXTURE_STEPS))
        below = [forecast.probability_below(grid) for forecast in forecasts]
        weights = [weight for _, weight in self.variants]
        return float(np.interp(level, np.average(below, axis=0, weights=weights), grid))

    def _end(self, model: LadderModel) -> Points:
        return points_of(model.data.scaling, self.hero)

    @cached_property
    def _widths(self) -> dict[frozenset[int], float]:
        return {}


def _extended(today: TrainingData, ladder: RunSet) -> TrainingData:
    """Today's rows and those that `ladder` adds. What was measured from the losses stays."""
    log_loss = np.log(ladder.checkpoints["loss"].to_numpy())
    scaling = replace(today.scaling, lowest_loss=np.exp(log_loss.min())).with_plans(ladder)
    merged_runs = np.pad(today.points.merged_runs, (0, len(log_loss) - len(today.points)))
    return replace(
        today,
        scaling=scaling,
        points=replace(points_of(scaling, ladder), merged_runs=merged_runs),
        log_loss=log_loss,
        excess=log_loss - log_loss.min(),
        rows=np.arange(len(log_loss)),
    )


def _with_errors_pinned(variant: Variant, draws: Draws) -> Variant:
    names = (ErrorModel.names.shared, ErrorModel.names.own)
    return variant.with_priors({name: float(np.median(draws[name])) for name in names})


def _with_losses(runs: RunSet, loss: np.ndarray) -> Ladder:
    # Each rate is worked out once here, rather than for every ladder that is tried.
    rates = {name: runs.rate(name) for name in runs.plans.index}
    return Ladder(runs.plans, runs.checkpoints.assign(loss=loss), given_rates=rates)


def _fitted_rows(fit: Fit) -> Ladder:
    """The ladder cut down to the checkpoints that its fit uses."""
    data = fit.main.model.data
    ladder = fit.ladder
    rows = ladder.checkpoints.iloc[data.rows]
    plans = ladder.plans[ladder.plans.index.isin(rows["run"])]
    runs = RunSet(*complete_columns(plans, rows), given_rates=ladder.logged_rates)
    return _with_losses(runs, np.exp(data.log_loss))


def _joined(ladder: Ladder, candidates: Ladder) -> Ladder:
    prefix = max(ladder.plans.index, key=len) + "+"  # so that no candidate has a rung's name
    plans = pd.concat([ladder.plans, candidates.plans.add_prefix(prefix, axis="index")])
    added = candidates.checkpoints.assign(run=prefix + candidates.checkpoints["run"].astype(str))
    rows = pd.concat([ladder.checkpoints.astype({"run": str}), added])
    rates = {prefix + name: rate for name, rate in candidates.given_rates.items()}
    return Ladder(*complete_columns(plans, rows), given_rates={**ladder.given_rates, **rates})
