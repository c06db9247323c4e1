"""Laplace fits beside the real one: without some rungs, or under wide priors. None takes any sampling."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Self

import numpy as np
import pandas as pd

from bayes_forecast.errors import option
from bayes_forecast.inference.laplace import Laplace, fit_laplace, laplace_forecast
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.intervals import interval_levels, loss_text
from bayes_forecast.model.features import Points, points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import ndtr
from bayes_forecast.model.training_data import select_training_data
from bayes_forecast.notes import Finding, counted, listed
from bayes_forecast.runs.runset import Ladder, RunSet, complete_columns
from bayes_forecast.runs.sizing import size_and_length

ONE_SCALE = 1.5  # rungs within this factor in compute miss together
CLEAR_SIGMAS, CLEAR_MISS = 2.33, 0.02  # outside the 98% interval, and by enough to matter
WIDER = 5.0  # times the prior's standard deviation, on the unbounded scale
TRUSTED_LAW = 0.2  # where the ladder's own fit starts the model discrepancy; rungs that miss the law raise it again
OUTSIDE = 0.075  # a little inside the 90% interval, as the ladder's own answer is itself uncertain
DRAWS = 200


@dataclass(frozen=True, eq=False)
class Refit:
    """A forecast from it is symmetric in log loss, as the law is linearised around the mode."""

    model: LadderModel

    @classmethod
    def without(cls, ladder: Ladder, member: Posterior, runs: Collection[str]) -> Self:
        """Nothing of those runs reaches it, not even through the scaling of its priors."""
        kept, spikes = ~ladder.plans.index.isin(runs)[ladder.run_index], member.model.data.spikes
        data = select_training_data(
            ladder.without(runs), (np.cumsum(kept) - 1)[spikes[kept[spikes]]].tolist()
        )
        return cls(LadderModel(member.model.variant, data))

    @classmethod
    def widened(cls, model: LadderModel) -> Self:
        """The law taken at its word, under wide priors. What was pinned stays so."""
        prior, errors = model.prior, model.errors
        shared = np.array(
            [name == errors.names.shared and name in prior.free for name in prior.kinds]
        )
        widths = np.where(
            shared | [name not in errors.parameters for name in prior.kinds], WIDER, 1.0
        )
        wide = model.with_errors(errors)
        centre = prior.centre + np.log(TRUSTED_LAW) * shared
        vars(wide)["prior"] = replace(prior, centre=centre, factor=widths[:, None] * prior.factor)
        return cls(wide)

    @cached_property
    def laplace(self) -> Laplace:
        return fit_laplace(self.model)

    def predict(self, points: Points, loss: np.ndarray | None = None) -> pd.DataFrame:
        """The median and intervals by point; and for a measured `loss`, its normal score as `sigmas`."""
        forecast = laplace_forecast(self.model, self.laplace, points)
        levels = interval_levels().items()
        table = {name: np.exp(forecast.quantile(level)) for name, level in levels}
        if loss is not None:
            miss = self.model.link.latent(np.log(loss)) - forecast.mean
            tail = ndtr(-np.abs(miss) / forecast.spreads).mean(axis=0)
            table["sigmas"] = -np.sign(miss) * np.vectorize(NormalDist().inv_cdf, otypes=[float])(
                np.maximum(tail, 1e-300)
            )
        return pd.DataFrame(table)

    def measured(self, ladder: Ladder, member: Posterior, runs: Collection[str]) -> pd.DataFrame:
        """Its forecast of the checkpoints that `member` fitted of these runs, with their `loss`."""
        mine, rows = ladder.plans.index.isin(runs)[ladder.run_index], member.model.data.rows
        rows = rows[mine[rows]]
        points = points_of(
            self.model.data.scaling, ladder.select(runs), (np.cumsum(mine) - 1)[rows]
        )
        loss = ladder.checkpoints["loss"].to_numpy()[rows]
        places = pd.DataFrame({"run": points.run, "progress": points.progress, "loss": loss})
        return places.join(self.predict(points, loss))

    def final(self, end: RunSet) -> dict[str, float]:
        """At the one checkpoint of `largest_end`."""
        return self.predict(points_of(self.model.data.scaling, end)).iloc[0].to_dict()


def largest_end(hero: RunSet) -> RunSet:
    """The hero's largest run, with its end as the only checkpoint."""
    name = hero.flops.idxmax()
    plans = hero.plans.loc[[name]]
    rows = pd.DataFrame({"run": [name], "tokens": plans["total_tokens"].to_numpy()})
    rates = {name: hero.logged_rates[name]} if name in hero.logged_rates else {}
    return RunSet(*complete_columns(plans, rows), given_rates=rates)


def answer_text(final: dict[str, float]) -> str:
    return f"{loss_text(final['median'])} (90%: {loss_text(final['lower_90'])} to {loss_text(final['upper_90'])})"


def held_out(ladder: Ladder, member: Posterior) -> tuple[Refit | None, pd.DataFrame]:
    """A fit of the smaller rungs, and its forecast of the largest scale. None if those are all of one scale."""
    compute = pd.Series(
        np.prod(size_and_length(ladder, member.model.data.scaling.sizing), axis=0),
        ladder.plans.index,
    )
    top = compute * ONE_SCALE >= compute.max()
    if top.all() or compute[~top].max() < 1.05 * compute.min():
        return None, pd.DataFrame(columns=["run", "progress", "loss", *interval_levels(), "sigmas"])
    runs = list(compute.index[top])
    smaller = Refit.without(ladder, member, runs)
    return smaller, smaller.measured(ladder, member, runs).dropna()


def held_out_finding(table: pd.DataFrame) -> Finding:
    if table.empty:
        text = "The ladder has too few scales to hold out the largest, so the forecast has not tested itself."
        return Finding(
            "held_out", "note", text, "Add a rung of another size.", code="too_few_scales"
        )
    ends = (
        table.groupby("run", sort=False).tail(1).sort_values("sigmas", key=np.abs, ascending=False)
    )
    miss, sigmas = (
        float(np.median(ends["loss"] / ends["median"]) - 1),
        float(ends["sigmas"].median()),
    )
    inside = ends["loss"].between(ends["lower_90"], ends["upper_90"])
    how = f"{abs(miss):.1%} {'above' if miss > 0 else 'below'}"
    if len(ends) == 1:
        end = ends.iloc[0]
        text = f"Held out, the largest rung, {end['run']}, was forecast from the smaller ones at "
        text += f"{answer_text(end.to_dict())}, and measured {loss_text(end['loss'])}: {how}."
    else:
        text = f"Held out, the {counted(len(ends), 'largest rung')} ended typically {how} their forecast from the "
        text += f"smaller ones, with {inside.sum()} inside the 90% interval"
        text += "." if inside.all() else f" (outside: {listed(ends['run'][~inside], 3)})."
    values = {"miss_percent": 100 * miss, "sigmas": sigmas}
    if inside.mean() >= 0.5 and abs(sigmas) < CLEAR_SIGMAS:
        return Finding("held_out", "ok", text, code="held_out_hit", values=values)
    remedy = "Check whether the largest scale was trained and evaluated like the rest; the forecast leans on it."
    if abs(sigmas) > CLEAR_SIGMAS and abs(miss) > CLEAR_MISS:
        text += " That is a clear miss, and the hero lies farther out."
        return Finding("held_out", "problem", text, remedy, code="held_out_miss", values=values)
    return Finding("held_out", "note", text, remedy, code="held_out_near_miss", values=values)


def overruled_findings(member: Posterior, own: Refit, end: RunSet) -> list[Finding]:
    """Says so if the ladder's own answer lies outside the forecast's interval, and the ladder can tell them apart."""
    answer, view = own.final(end), member.predict(member.points(end), 2 * DRAWS)
    forecast = float(np.exp(np.median(view.mean)))
    below = float(view.probability_below(np.log(answer["median"])).mean())
    # A ladder that says little can land anywhere, and is not overruled.
    if not (
        min(below, 1 - below) < OUTSIDE and not answer["lower_50"] <= forecast <= answer["upper_50"]
    ):
        return []
    text = f"The priors overrule this ladder: under wide ones it gives {answer_text(answer)}, "
    text += f"{abs(answer['median'] / forecast - 1):.1%} {'above' if below > 0.5 else 'below'} the forecast."
    remedy = "The bend of small rungs often misleads, which the priors allow for. If you trust yours, state the floor with "
    remedy += f"{option('floor')} or widen {option('priors')}; a larger rung would settle it."
    values = {"run": end.plans.index[0], **answer}
    return [Finding("priors", "note", text, remedy, code="priors_overrule", values=values)]
