"""Set a variant against a ladder, without what the rest of the ladder contradicts.

Every fit starts here. Copies of a run, wrong rungs and spikes are left out, and a ladder that no
law of scale can describe is refused.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.errors import ON_COMMAND_LINE, InputError, option
from bayes_forecast.inference.laplace import fit_laplace, linearised_precision
from bayes_forecast.inference.outliers import SMALLEST_MISS, Hypothesis, most_probable
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.thinning import bumps
from bayes_forecast.model.training_data import (
    TrainingData,
    pairwise_slopes,
    require_suitable,
    select_training_data,
)
from bayes_forecast.model.variants import Variant, law_of, load_model
from bayes_forecast.notes import listed
from bayes_forecast.runs.columns import PLAN_COLUMNS
from bayes_forecast.runs.copies import copies_in
from bayes_forecast.runs.counts import require_possible_ladder
from bayes_forecast.runs.runset import RunSet

# Judgements: a spike is this many standard deviations, and this much log loss, from what the other
# rows predict; and a ladder with more of them has another fault.
SPIKE_SIGMAS = 4.0
SMALLEST_SPIKE = 0.015
MOST_SPIKES = 5
# Judgement: the least fall in log loss for ten times the compute. Language models show about 0.1,
# and the flattest real ladder 0.007.
SMALLEST_GAIN = 0.003
# Judgements: a group of rungs stands apart at this many standard errors, and a column of numbers
# names groups if it has so few values.
GROUP_SIGMAS = 4.0
MOST_NUMERIC_GROUPS = 3
# Learnt: in its prior's standard deviations, the scatter of real ladders stays under 2.5.
MOST_SCATTER = 4.0


def screened_model(variant: Variant, ladder: RunSet) -> LadderModel:
    """The model of the ladder. Its `data.spikes` are all the checkpoints that were left out."""
    require_suitable(variant, ladder)
    require_possible_ladder(ladder)
    _require_one_data_set(ladder)
    law = law_of(variant)
    unread = ladder.plans[[name for name in ladder.extra_columns if name not in law.reads]]
    # A column that the law does not read must not matter, since a saved fit does not keep it.
    numbers = list(unread.select_dtypes("number"))
    ladder = replace(ladder, plans=ladder.plans.drop(columns=numbers))

    copies = list(copies_in(ladder))
    model = _without_spikes(variant, ladder, copies)
    ends = model.data.ends()
    if law.built_in:
        _require_gain_from_scale(ends)
    # One judge serves all built-in laws, so that they are compared and combined on the same rungs.
    judge = load_model() if law.built_in else variant
    all_right = Hypothesis(judge, ends, np.zeros(len(ends.rows), dtype=bool))
    _require_one_group(all_right, unread.loc[ends.points.run])
    verdict = most_probable(all_right, ladder.plans["trusted"][ends.points.run].to_numpy() > 0)
    _require_one_trend(verdict, ladder)
    if not verdict.wrong.any():
        return model
    return _without_spikes(variant, ladder, [*copies, *ends.points.run[verdict.wrong]])


def _without_spikes(variant: Variant, ladder: RunSet, runs: Collection[str]) -> LadderModel:
    """Without these runs, and without the others' worst spikes, which are found one by one."""
    left_out = np.flatnonzero(ladder.checkpoints["run"].isin(runs)).tolist()
    model = LadderModel(variant, select_training_data(ladder, left_out))
    for _ in range(MOST_SPIKES):
        spike = _worst_spike(model, ladder)
        if spike is None:
            break
        left_out.append(int(model.data.rows[spike]))
        model = LadderModel(variant, select_training_data(ladder, left_out))
    return model


def _worst_spike(model: LadderModel, ladder: RunSet) -> int | None:
    """The row that is farthest from its leave-one-out prediction, (P r)_i / P_ii, if too far."""
    _, run, counts = np.unique(model.data.points.run, return_inverse=True, return_counts=True)
    # Without neighbours, or a model of how they agree, a spike cannot be told from an unusual run.
    has_neighbours = counts[run] >= 3
    if model.errors.independent or not has_neighbours.any():
        return None
    residuals, precision = linearised_precision(model, fit_laplace(model))
    miss = np.abs(precision @ residuals / np.diag(precision))
    # The model also misses the steep start of a run, so a spike has to stand out in the log itself.
    stands_out = np.minimum(miss, bumps(ladder, model.data.rows)) > SMALLEST_SPIKE
    sigmas = np.where(has_neighbours & stands_out, miss * np.sqrt(np.diag(precision)), 0)
    return int(sigmas.argmax()) if sigmas.max() > SPIKE_SIGMAS else None


def _require_gain_from_scale(ends: TrainingData) -> None:
    """The priors insist on a gain, so this goes by the losses alone."""
    slopes = pairwise_slopes(ends.points, ends.log_loss)
    if not len(slopes):
        return
    per_tenfold = np.median(slopes) * np.log(10)
    remedy = "Check that the metric is a loss, and that each run has its own losses and counts."
    if per_tenfold > SMALLEST_GAIN:
        raise InputError(
            f"The loss rises with scale, by {np.expm1(per_tenfold):.1%} for ten times the compute, "
            f"so no scaling law describes this ladder. {remedy}",
            "loss_rises",
        )
    if per_tenfold > -SMALLEST_GAIN:
        raise InputError(
            f"No rung gains from scale: the larger ones end no lower than the smaller. {remedy}",
            "loss_flat",
        )


def _require_one_data_set(ladder: RunSet) -> None:
    for column in ladder.data_columns:
        names = [name for name in ladder.groups(column) if name]
        if len(names) > 1:
            raise InputError(
                f"The rungs are from {len(names)} data sets ({listed(names)}), and losses on one "
                f"say nothing of another. Name the hero's, as in {_where(column, names[0])}.",
                "splits_rungs",
            )


def _require_one_group(all_right: Hypothesis, columns: pd.DataFrame) -> None:
    """Refuse a ladder in which the rungs with one value of a column stand apart from the rest."""
    for name, column in columns.items():
        counts = column.value_counts(dropna=False)
        if column.dtype == float and len(counts) > MOST_NUMERIC_GROUPS:
            continue
        # A single rung that stands apart is left out instead.
        values = counts.index[counts.between(2, len(column) - 2)]
        if values.empty:
            continue
        gaps, sigmas = all_right.contrasts(np.array([column.isin([each]) for each in values]))
        worst = np.abs(sigmas).argmax()
        if abs(sigmas[worst]) > GROUP_SIGMAS and abs(gaps[worst]) > SMALLEST_MISS:
            raise InputError(
                f"The rungs whose {name} is {_label(values[worst])!r} end "
                f"{np.expm1(gaps[worst]):+.1%} from the trend of the rest, so they are another "
                f"ladder. Name the hero's, as in {_where(str(name), counts.index[0])}; the column "
                f"has {listed(map(_label, counts.index))}.",
                "splits_rungs",
            )


def _label(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:g}"


def _where(column: str, value: str | float) -> str:
    label = _label(value)
    return option("where", f"{column}={label}" if ON_COMMAND_LINE.get() else {column: label})


def _require_one_trend(verdict: Hypothesis, ladder: RunSet) -> None:
    if verdict.is_tie:
        raise InputError(
            f"The losses of {listed(verdict.ends.points.run[verdict.wrong])} are about "
            f"{np.exp(np.median(verdict.misses)):.2g} times what the other rungs predict, and "
            "either half of the ladder could be the wrong one. Correct that, or leave it out with "
            f"{option('exclude')}.",
            "no_trend",
        )
    if verdict.scatter < MOST_SCATTER:
        return
    remedy = "Check that each run has its own losses and counts, on one data set and in one unit."
    if ladder.plans.duplicated(list(PLAN_COLUMNS)).any():
        remedy += f" If runs of one size are a sweep, keep the best with {option('best', True)}."
    raise InputError(
        f"The rungs' losses follow no one trend with scale, so no forecast can be made. {remedy}",
        "no_trend",
    )
