"""Laplace fits beside the real one: without the largest rungs, or under wide priors."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Self

import numpy as np
import pandas as pd

from bayes_forecast.inference.laplace import Laplace, fit_laplace, laplace_forecast
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.intervals import Row, interval_levels
from bayes_forecast.model.features import Points, points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.training_data import select_training_data
from bayes_forecast.notes import Finding
from bayes_forecast.planning import only_run_ends
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import reach
from bayes_forecast.sentences import checks as say

ONE_SCALE = 1.5  # judgement: rungs within this factor in compute miss together
OTHER_COMPUTE = 1.05  # judgement: the rungs that stay must span this factor to show any trend
CLEAR_SIGMAS = 2.33  # derived: outside the 98% interval
CLEAR_MISS = 0.02  # judgement: a smaller miss does not matter
WIDER = 5.0  # judgement: times a prior's standard deviation, on the unbounded scale
# Judgement: where the ladder's own fit starts the model discrepancy. A misfit raises it again.
TRUSTED_LAW = 0.2
# Judgement: a little inside the 90% interval, since the ladder's own answer is uncertain too.
OUTSIDE = 0.1
DRAWS = 400
LEAST_TAIL = 1e-15  # a smaller probability is lost to rounding


@dataclass(frozen=True, eq=False)
class Refit:
    """A model, and its forecasts by the Laplace approximation."""

    model: LadderModel

    @classmethod
    def without(cls, ladder: Ladder, model: LadderModel, runs: Collection[str]) -> Self:
        """Without these runs. Nothing of them reaches it, not even the scaling of its priors."""
        kept = ~ladder.checkpoints["run"].isin(runs).to_numpy()
        is_spike = np.isin(np.arange(len(kept)), model.data.spikes)
        data = select_training_data(ladder.without(runs), np.flatnonzero(is_spike[kept]).tolist())
        return cls(LadderModel(model.variant, data))

    @classmethod
    def widened(cls, model: LadderModel) -> Self:
        """With wide priors and little model discrepancy, so that the rungs decide the law.

        Pinned parameters stay pinned.
        """
        prior = model.prior
        names = np.array(list(prior.kinds))
        is_discrepancy = (names == model.errors.names.shared) & np.isin(names, prior.free)
        is_of_law = ~np.isin(names, list(model.errors.parameters))
        widths = np.where(is_of_law | is_discrepancy, WIDER, 1.0)
        centre = prior.centre + np.where(is_discrepancy, np.log(TRUSTED_LAW), 0.0)
        # That heroes end below their law is a prior too.
        settings = model.variant.errors.model_copy(update={"floor_drift": 0.0})
        variant = model.variant.model_copy(update={"errors": settings})
        wide = replace(model, variant=variant).with_errors(model.errors)
        vars(wide)["prior"] = replace(prior, centre=centre, factor=widths[:, None] * prior.factor)
        return cls(wide)

    @cached_property
    def laplace(self) -> Laplace:
        return fit_laplace(self.model)

    def predict(self, points: Points, loss: np.ndarray | None = None) -> pd.DataFrame:
        """The median and intervals by point; and a measured loss's normal score, as `sigmas`."""
        forecast = laplace_forecast(self.model, self.laplace, points)
        levels = interval_levels()
        table = pd.DataFrame({name: np.exp(forecast.quantile(levels[name])) for name in levels})
        if loss is not None:
            below = np.clip(forecast.probability_below(np.log(loss)), LEAST_TAIL, 1 - LEAST_TAIL)
            table["sigmas"] = [NormalDist().inv_cdf(each) for each in below]
        return table

    def measured(self, ladder: Ladder, rows: np.ndarray) -> pd.DataFrame:
        """Its forecast of these checkpoints, with their `run`, `progress` and `loss`."""
        points = points_of(self.model.data.scaling, ladder, rows)
        loss = ladder.checkpoints["loss"].to_numpy()[rows]
        places = pd.DataFrame({"run": points.run, "progress": points.progress, "loss": loss})
        return places.join(self.predict(points, loss))

    def final(self, end: RunSet) -> Row:
        """The `run`, median and intervals at the one checkpoint of `largest_end`."""
        intervals = self.predict(points_of(self.model.data.scaling, end)).iloc[0].to_dict()
        return {"run": end.plans.index[0], **intervals}


def largest_end(hero: RunSet) -> RunSet:
    """The hero's largest run, with its end as the only checkpoint."""
    return only_run_ends(hero.select([hero.flops.idxmax()]))


def held_out(ladder: Ladder, posterior: Posterior) -> tuple[Refit | None, pd.DataFrame]:
    """A fit of the smaller rungs, and its forecast of the largest scale that the real fit used.

    There is no such fit if the smaller rungs are all of one scale.
    """
    data = posterior.model.data
    compute = pd.Series(reach(ladder, ladder), ladder.plans.index).drop(data.runs_left_out(ladder))
    is_top = compute * ONE_SCALE >= compute.max()
    if is_top.all() or compute[~is_top].max() < OTHER_COMPUTE * compute.min():
        return None, pd.DataFrame(columns=["run", "progress", "loss", *interval_levels(), "sigmas"])
    top = list(compute.index[is_top])
    smaller = Refit.without(ladder, posterior.model, top)
    return smaller, smaller.measured(ladder, data.rows[np.isin(data.points.run, top)]).dropna()


def held_out_finding(table: pd.DataFrame) -> Finding:
    """Judge the held-out rungs by their median miss at the end."""
    if table.empty:
        return say.too_few_scales()
    ends = table.groupby("run", sort=False).tail(1)
    ends = ends.sort_values("sigmas", key=np.abs, ascending=False)
    ends["inside"] = ends["loss"].between(ends["lower_90"], ends["upper_90"])
    miss = float(np.median(ends["loss"] / ends["median"]) - 1)
    sigmas = float(ends["sigmas"].median())
    test = say.HeldOut(ends.to_dict("records"), miss, sigmas)
    if abs(sigmas) > CLEAR_SIGMAS and abs(miss) > CLEAR_MISS:
        return say.held_out_miss(test)
    if abs(sigmas) > CLEAR_SIGMAS or ends["inside"].mean() < 0.5:
        return say.held_out_near_miss(test)
    return say.held_out_hit(test)


def overruled_findings(posterior: Posterior, wide: Refit, end: RunSet) -> list[Finding]:
    """Whether the ladder's own answer lies outside the forecast's interval."""
    own = wide.final(end)
    predictive = posterior.predict(posterior.points(end), DRAWS)
    forecast = float(np.exp(predictive.link.log_loss(np.median(predictive.mean))))
    below = float(predictive.probability_below(np.log(own["median"])).mean())
    is_outside = min(below, 1 - below) < OUTSIDE
    # A ladder that says little can land anywhere, and is not overruled.
    tells_apart = not own["lower_50"] <= forecast <= own["upper_50"]
    return [say.priors_overrule(own, forecast)] if is_outside and tells_apart else []
