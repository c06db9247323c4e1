"""The curves that a model expects before it is fitted."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import DEFAULT_SEED, LadderSource, as_ladder, check_sampling
from bayes_forecast.intervals import final_sentence, records, summarise
from bayes_forecast.model.features import Points, points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.model.training_data import require_suitable, select_training_data
from bayes_forecast.model.variants import Floor, ModelSource, Priors, Variant, load_model
from bayes_forecast.notes import Finding, Note
from bayes_forecast.planning import HeroSource, hero_or_stand_in, run_ends, with_run_ends
from bayes_forecast.results import Result, warns
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.threads import single_threaded

DRAWS = 2000
RARE_TAIL, MOST_OUTSIDE = 0.005, 0.2


@dataclass(frozen=True, eq=False, repr=False)
class PriorPredictive(Result):
    """What the priors alone say of the rungs and the hero.

    Attributes
    ----------
    draws : xarray.Dataset
        Joint draws of `loss` over `draw` and `checkpoint`.
    table : pandas.DataFrame
        Their intervals, with the observed `loss` for rungs and none for the hero: `prior.csv`.
    final : pandas.DataFrame
        The intervals at the end of each hero run.
    findings, warnings, assumptions
        Whether the priors allow the ladder, and what was assumed. Each has a `code`.

    Examples
    --------
    >>> bf.prior_predictive("ladder.csv", "plan.csv").draws["loss"].dims
    ('draw', 'checkpoint')
    """

    _presenter = "prior_predictive"
    ladder: Ladder
    hero: RunSet
    variant: Variant
    seed: int
    draws: xr.Dataset
    table: pd.DataFrame
    final: pd.DataFrame
    findings: tuple[Finding, ...]
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...] = ()

    def _headline(self) -> list[str]:
        lines = [final_sentence(row, self.ladder.metric) for row in records(self.final)]
        return ["By the priors alone, before any fit:", *lines]

    def _answer(self) -> dict[str, object]:
        about = {"metric": self.ladder.metric, "model": self.variant.name, "seed": self.seed}
        return about | {"final": records(self.final), "checkpoints": records(self.table)}


@warns
def prior_predictive(
    ladder: LadderSource,
    hero: HeroSource | None = None,
    *,
    model: ModelSource = "default",
    priors: Priors | None = None,
    floor: Floor | None = None,
    exclude: Iterable[str] = (),
    best: bool = False,
    metric: str | None = None,
    perplexity: bool = False,
    seed: int = DEFAULT_SEED,
    **plan: float | str | None,
) -> PriorPredictive:
    """Draw the rungs' and the hero's curves from the priors: a prior predictive check.

    Parameters
    ----------
    ladder, model, priors, floor, exclude, best, metric, perplexity, seed
        As for `fit`.
    hero, **plan
        As for `forecast`. Without a hero, one with 100 times the largest rung's compute stands in.

    Returns
    -------
    PriorPredictive

    Examples
    --------
    >>> prior = bf.prior_predictive("ladder.csv", params="23B", total_tokens="18T")
    >>> prior.findings[0].code
    'priors_allow'
    """
    check_sampling(seed, None)
    variant = load_model(model).with_priors(priors, floor=floor)
    rungs = as_ladder(ladder, metric, perplexity, exclude, best)
    require_suitable(variant, rungs)
    runs, assumed = hero_or_stand_in(rungs, None, hero, plan)
    prior = LadderModel(variant, select_training_data(rungs))
    seen, ahead = prior.data.points, points_of(prior.data.scaling, with_run_ends(runs))
    with single_threaded(), np.errstate(all="ignore"):
        rng = np.random.default_rng(seed)
        loss = np.exp(Predictive(prior, prior.prior.draw(DRAWS, rng), ahead).sample_prior(rng))
    loss = loss[np.isfinite(loss).all(axis=1)]
    if len(loss) < DRAWS / 2:
        raise InputError(
            f"The law {variant.law!r} mostly gives no positive, finite loss. Check its formula and priors.",
            "bad_law",
        )

    points, observed = Points.join([seen, ahead]), np.exp(prior.data.log_loss)
    places = {"run": points.run, "progress": points.progress}
    table = pd.DataFrame(
        {**places, "loss": np.r_[observed, np.full(len(ahead), np.nan)], **summarise(loss)}
    )
    scaled = "The priors are relative to the ladder's lowest and typical loss and to its noise; it tells them no more."
    return PriorPredictive(
        ladder=rungs,
        hero=runs,
        variant=prior.variant,
        seed=seed,
        draws=xr.Dataset(
            {"loss": (("draw", "checkpoint"), loss)},
            coords={name: ("checkpoint", values) for name, values in places.items()},
            attrs={"metric": rungs.metric},
        ),
        table=table,
        final=pd.DataFrame(
            {"run": runs.plans.index, **summarise(loss[:, len(seen) + run_ends(runs)])}
        ),
        findings=tuple(_findings(loss[:, : len(seen)], observed)),
        assumptions=(Note(scaled, "priors_scaled"), *assumed, *rungs.notes),
    )


def _findings(loss: np.ndarray, observed: np.ndarray) -> list[Finding]:
    low, high = np.quantile(loss, [RARE_TAIL, 1 - RARE_TAIL], axis=0)
    outside = np.mean((observed < low) | (observed > high))
    if outside > MOST_OUTSIDE:
        text = f"The priors all but rule out this ladder: {outside:.0%} of its checkpoints lie outside their 99% range."
        remedy = f"Check the ladder's units, or give wider {option('priors')}."
        found = [Finding("priors", "problem", text, remedy, code="priors_rule_out")]
    else:
        text = f"The priors allow this ladder: {1 - outside:.0%} of its checkpoints lie inside their 99% range."
        found = [Finding("priors", "ok", text, code="priors_allow")]
    if len(loss) < DRAWS:
        text = (
            f"{DRAWS - len(loss)} of {DRAWS} draws gave no positive, finite loss, and are left out."
        )
        remedy = "Narrow the priors of the terms that can be negative."
        found.append(Finding("priors", "note", text, remedy, code="prior_draws_dropped"))
    return found
