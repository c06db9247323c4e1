"""The rows that a fit uses, with everything that is scaled to them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.model.features import USUAL_SLOPE, Points, Scaling, points_of
from bayes_forecast.model.gaussian import differences
from bayes_forecast.model.thinning import EARLIEST, reduce_ladder
from bayes_forecast.model.variants import Variant, law_of
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import ASSUMED_FINAL_LR
from bayes_forecast.runs.sizing import size_and_length, sizing_of

__all__ = [
    "EARLIEST",
    "TrainingData",
    "require_suitable",
    "runs_without_schedule",
    "select_training_data",
]

# Judgements: two rungs show the ladder's slope if they are this share of its span in log compute
# apart, and nearly a doubling.
FAR_SHARE = 0.3
LEAST_APART = 0.6
# Muennighoff et al.: four epochs are nearly as good as fresh data.
HARMLESS_REPEATS = 3


@dataclass(frozen=True, eq=False)
class TrainingData:
    """Arrays are `(rows,)`."""

    scaling: Scaling
    points: Points
    log_loss: np.ndarray
    excess: np.ndarray  # log loss above the lowest; kept apart so that a simulation can fix it
    rows: np.ndarray  # each point's position in the ladder's checkpoints
    spikes: np.ndarray  # the positions of the checkpoints that were left out, whole runs' too

    @property
    def is_last(self) -> np.ndarray:
        """Whether each row is the last of its run."""
        return np.append(self.points.run[1:] != self.points.run[:-1], True)

    def runs_left_out(self, ladder: RunSet) -> list[str]:
        """The runs of which every checkpoint was left out."""
        return list(ladder.plans.index.delete(np.delete(ladder.run_index, self.spikes)))

    def spikes_within_runs(self, ladder: RunSet) -> np.ndarray:
        """Those of `spikes` whose runs are not left out whole."""
        owner = ladder.run_index
        return self.spikes[np.isin(owner[self.spikes], np.delete(owner, self.spikes))]

    def ends(self) -> Self:
        """The last row of each run."""
        return self.rescaled_to(self.is_last)

    def rescaled_to(self, chosen: np.ndarray) -> Self:
        """These rows, one for each run, with a scaling of losses that knows no others.

        The centre of size and length stays, so the typical loss is carried there along the slope.
        """
        points = self.points[chosen]
        log_loss = self.log_loss[chosen]
        slope = _slope(points, log_loss)
        scaling = replace(
            self.scaling,
            typical_loss=float(np.exp(np.mean(log_loss + slope * points.log_compute))),
            lowest_loss=float(np.exp(log_loss.min())),
            slope=slope,
        )
        excess = log_loss - log_loss.min()
        return type(self)(scaling, points, log_loss, excess, self.rows[chosen], self.spikes)

    def beyond(self, points: Points) -> np.ndarray:
        """The log of each point's planned compute over the largest rung's, or 0 if it has less."""
        return np.maximum(points.log_compute - self.points.log_compute.max(), 0)


def select_training_data(ladder: RunSet, known_spikes: Collection[int] = ()) -> TrainingData:
    """Thin the ladder, leaving out the checkpoints at `known_spikes`, and scale the model to it."""
    reduction = reduce_ladder(ladder, known_spikes)
    rows = reduction.kept
    log_loss = np.log(ladder.checkpoints["loss"].to_numpy()[rows]) + reduction.shift
    owner = ladder.run_index[rows]
    is_last = np.append(np.diff(owner) != 0, True)

    sizing = sizing_of(ladder)
    sizes, lengths = size_and_length(ladder, sizing)
    scaling = Scaling(
        sizing=sizing,
        log_size=float(np.log(sizes[owner[is_last]]).mean()),
        log_length=float(np.log(lengths[owner[is_last]]).mean()),
        typical_loss=float(np.exp(log_loss[is_last].mean())),
        lowest_loss=float(np.exp(log_loss.min())),
        noise=reduction.noise,
        has_curves=ladder.has_curves,
    ).with_plans(ladder)
    points = replace(points_of(scaling, ladder, rows), merged_runs=reduction.stands_for - 1.0)
    return TrainingData(
        scaling=replace(scaling, slope=_slope(points[is_last], log_loss[is_last])),
        points=points,
        log_loss=log_loss,
        excess=log_loss - log_loss.min(),
        rows=rows,
        spikes=reduction.spikes,
    )


def pairwise_slopes(ends: Points, log_loss: np.ndarray) -> np.ndarray:
    """Return Δ log loss / Δ log compute for each pair of rungs that are far apart.

    Their median is the Theil-Sen slope, which one wild rung does not tip.
    """
    log_compute = ends.log_size + ends.log_tokens
    is_fresh = ends.repeats_seen <= HARMLESS_REPEATS
    apart = np.where(np.outer(is_fresh, is_fresh), differences(log_compute, log_compute), 0)
    far = apart >= max(FAR_SHARE * apart.max(), LEAST_APART)
    return differences(log_loss, log_loss)[far] / apart[far]


def _slope(ends: Points, log_loss: np.ndarray) -> float:
    slopes = pairwise_slopes(ends, log_loss)
    return float(np.median(np.abs(slopes))) if len(slopes) else USUAL_SLOPE


def runs_without_schedule(runs: RunSet) -> list[str]:
    """The runs with neither a named schedule nor a logged learning rate."""
    is_logged = runs.plans.index.isin(list(runs.logged_rates))
    is_named = runs.plans["schedule"].isin(ASSUMED_FINAL_LR)
    return list(runs.plans.index[~is_logged & ~is_named])


def require_suitable(variant: Variant, ladder: RunSet) -> None:
    """Refuse a ladder that lacks what the variant's law needs."""
    needs = law_of(variant).needs
    missing = []
    if "sizes" in needs and sizing_of(ladder) == "compute":
        missing.append("each run's params and total_tokens, where this ladder has compute alone")
    if "curves" in needs and not ladder.has_curves:
        missing.append("checkpoints along the runs, where this ladder has final losses alone")
    if "schedules" in needs and runs_without_schedule(ladder):
        first = runs_without_schedule(ladder)[0]
        missing.append(f"a schedule or an lr column for every run, which {first!r} lacks")
    if missing:
        raise InputError(
            f"The model {variant.name!r} needs {'; and '.join(missing)}. Add that, or use the "
            "default model.",
            "unsuitable_model",
        )
