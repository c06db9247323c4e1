"""The rows that a fit conditions on, and what it has to assume about them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.model.laws import find_law
from bayes_forecast.model.points import Frame, Points, points_of
from bayes_forecast.model.reduce import reduce_ladder
from bayes_forecast.model.variant import Variant
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.schedules import ASSUMED_FINAL_LR
from bayes_forecast.runs.sizing import size_and_length, sizing_of


@dataclass(frozen=True, eq=False)
class Evidence:
    frame: Frame
    points: Points
    log_loss: np.ndarray
    excess: np.ndarray  # log loss above the lowest; kept apart so that a simulation can hold it fixed
    rows: np.ndarray  # each point's position in the ladder's checkpoints
    spikes: np.ndarray  # positions of the checkpoints that were left out as spikes


def gather_evidence(ladder: RunSet, known_spikes: Collection[int] = ()) -> Evidence:
    reduction = reduce_ladder(ladder, known_spikes)
    rows, sizing = reduction.kept, sizing_of(ladder)
    loss = ladder.checkpoints["loss"].to_numpy()[rows]
    last_of_run = np.r_[np.diff(ladder.run_index[rows]) != 0, True]
    sizes, lengths = size_and_length(ladder, sizing)
    frame = Frame(
        sizing=sizing,
        log_size=float(np.log(sizes).mean()),
        log_length=float(np.log(lengths).mean()),
        typical_loss=float(np.exp(np.log(loss[last_of_run]).mean())),
        lowest_loss=float(loss.min()),
        noise=reduction.noise,
        has_curves=ladder.has_curves,
    )
    points = points_of(frame, ladder, rows)
    return Evidence(frame, points, np.log(loss), np.log(loss / loss.min()), rows, reduction.spikes)


def runs_without_schedule(runs: RunSet) -> list[str]:
    """The runs with neither a named schedule nor a logged learning rate."""
    logged = runs.plans.index.isin(list(runs.logged_rates))
    return list(runs.plans.index[~logged & ~runs.plans["schedule"].isin(ASSUMED_FINAL_LR)])


def require_suitable(variant: Variant, ladder: RunSet) -> None:
    """Say what the variant's law misses in this ladder."""
    needs, missing = find_law(variant.law).needs, []
    if "sizes" in needs and sizing_of(ladder) == "compute":
        missing.append("each run's params and total_tokens, where this ladder has compute alone")
    if "curves" in needs and not ladder.has_curves:
        missing.append("checkpoints along the runs, where this ladder has final losses alone")
    if "schedules" in needs and (unknown := runs_without_schedule(ladder)):
        missing.append(f"a schedule or an lr column for every run, which {unknown[0]!r} lacks")
    if missing:
        raise InputError(
            f"The model {variant.name!r} needs {'; and '.join(missing)}. Add that, or use the default model."
        )
