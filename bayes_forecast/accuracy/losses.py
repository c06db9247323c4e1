"""The hero's losses, through which two of the routes go: the ladder's, and each task's own."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from bayes_forecast.accuracy.scores import FEWEST_RUNS, loss_at, with_checkpoints
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit, laplace_fit
from bayes_forecast.model.priors import Z_90
from bayes_forecast.prediction import sample_heroes
from bayes_forecast.runs.runset import RunSet

# Judgements.
CORRELATION = 0.7  # between the errors of the ladder's loss and of a task's own
MOST_DEVIATIONS = 5.0  # from its forecast, beyond which a live loss is not the ladder's


@dataclass(frozen=True, eq=False)
class HeroLosses:
    """Each by the name of the loss.

    Attributes
    ----------
    log_losses : dict of (draws, checkpoints)
        Joint draws, given the live losses. At a live checkpoint all draws are the same.
    fitted : dict of DataFrame
        The rungs' checkpoints, without the runs that the fit left out.
    refusals : dict of str
        Why a task's own loss could not be fitted.
    contradicted : dict of (float, float)
        A live loss that was left out, beside its forecast.
    """

    log_losses: dict[str, np.ndarray] = field(default_factory=dict)
    fitted: dict[str, pd.DataFrame] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    contradicted: dict[str, tuple[float, float]] = field(default_factory=dict)


def _logged_loss(table: pd.DataFrame, metric: str | None) -> pd.DataFrame:
    """One loss of a table of scores, as checkpoints."""
    return table[table["metric"] == metric].rename(columns={"value": "loss"})


def hero_losses(
    fit: Fit,
    own_losses: Iterable[str],
    scores: pd.DataFrame,
    hero: RunSet,
    live: pd.DataFrame,
    is_live: np.ndarray,
    count: int,
) -> HeroLosses:
    """Draw the losses at the hero's checkpoints, of which it has reached those that are `is_live`.

    A task's own loss gets the same model as the ladder's, fitted by Laplace's method.
    """
    found = HeroLosses()
    fits = {fit.metric: fit}
    for metric in own_losses:
        logged = _logged_loss(scores, metric)
        if metric in fits or logged["run"].nunique() < FEWEST_RUNS:
            continue
        rungs = with_checkpoints(fit.ladder, logged).select(logged["run"].unique())
        variant = fit.main.model.variant.model_copy(update={"floor": None})
        try:
            fits[metric] = laplace_fit(variant, replace(rungs, metric=metric), fit.seed)
        except InputError as error:
            found.refusals[metric] = str(error)

    # The fits are separate, so their draws are paired by rank, through a Gaussian copula.
    rng = np.random.default_rng([fit.seed, 3])
    common = rng.standard_normal(count)
    for metric, own_fit in fits.items():
        left_out = own_fit.main.model.data.runs_left_out(own_fit.ladder)
        found.fitted[metric] = own_fit.ladder.without(left_out).checkpoints
        loss = sample_heroes(own_fit, hero, count)[1]
        if is_live.any():
            seen = np.where(is_live, loss_at(_logged_loss(live, metric), hero.checkpoints), np.nan)
            contradiction = _contradiction(loss, seen)
            if contradiction:
                found.contradicted[metric] = contradiction
                seen[:] = np.nan
            loss = _given(own_fit, hero, seen, is_live, count)
        log_loss = np.log(loss)
        correlation = 1.0 if metric == fit.metric else CORRELATION
        normal = correlation * common + np.sqrt(1 - correlation**2) * rng.standard_normal(count)
        ranks = np.argsort(np.argsort(normal))
        found.log_losses[metric] = log_loss[np.argsort(log_loss.mean(axis=1))[ranks]]
    return found


def _contradiction(loss: np.ndarray, seen: np.ndarray) -> tuple[float, float] | None:
    """The reading farthest from its forecast, and that forecast's median, if it is too far."""
    low, median, high = np.log(np.quantile(loss, [0.05, 0.5, 0.95], axis=0))
    deviations = np.nan_to_num(np.abs(np.log(seen) - median) / ((high - low) / (2 * Z_90)))
    farthest = deviations.argmax()
    if deviations[farthest] <= MOST_DEVIATIONS:
        return None
    return float(seen[farthest]), float(np.exp(median[farthest]))


def _given(fit: Fit, hero: RunSet, seen: np.ndarray, is_live: np.ndarray, count: int) -> np.ndarray:
    """The loss given the readings `seen`, as `(draws, checkpoints)`.

    A live score needs one position, so where no loss was logged beside it the median is taken.
    """
    loss = sample_heroes(fit, hero, count, seen)[1]
    is_unlogged = is_live & np.isnan(seen)
    if is_unlogged.any():
        seen = np.where(is_unlogged, np.median(loss, axis=0), seen)
        loss = sample_heroes(fit, hero, count, seen)[1]
    return np.where(is_live, seen, loss)
