"""The curves that a model expects before it is fitted."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.errors import InputError
from bayes_forecast.fitting import LadderSource, as_ladder, check_sampling
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.inference.screening import screened_model
from bayes_forecast.intervals import records, summarise
from bayes_forecast.model.features import Points, points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.model.variants import Floor, ModelSource, Priors, Variant, load_model
from bayes_forecast.notes import Finding, Note
from bayes_forecast.planning import HeroSource, hero_or_stand_in, run_ends, with_run_ends
from bayes_forecast.readers import Columns, Where
from bayes_forecast.results import Result, warns
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.sentences import diagnosis as say
from bayes_forecast.threads import single_threaded

DRAWS = 2000
RARE_TAIL = 0.005  # derived: outside the 99% range
MOST_OUTSIDE = 0.2  # judgement: the share of checkpoints that may lie there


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
        return say.prior_headline(records(self.final), self.ladder.metric)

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
    columns: Columns = None,
    where: Where = None,
    seed: int = DEFAULT_SEED,
    **plan: float | str | None,
) -> PriorPredictive:
    """Draw the rungs' and the hero's curves from the priors: a prior predictive check.

    Parameters
    ----------
    ladder, model, priors, floor, exclude, best, metric, perplexity, columns, where, seed
        As for `fit`.
    hero, **plan
        As for `forecast`. Without a hero, one of 100 times the largest rung's compute stands in.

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
    rungs = as_ladder(
        ladder, metric, perplexity, exclude, best, variant=variant, columns=columns, where=where
    )
    runs, assumed = hero_or_stand_in(rungs, None, hero, plan)
    with single_threaded():
        unfitted = screened_model(variant, rungs)
    seen = unfitted.data.points
    ahead = points_of(unfitted.data.scaling, with_run_ends(runs))
    loss = _prior_draws(unfitted, ahead, seed)

    points = Points.join([seen, ahead])
    places = {"run": points.run, "progress": points.progress}
    observed = np.exp(unfitted.data.log_loss)
    measured = np.concatenate([observed, np.full(len(ahead), np.nan)])
    at_ends = loss[:, len(seen) + run_ends(runs)]
    return PriorPredictive(
        ladder=rungs,
        hero=runs,
        variant=unfitted.variant,
        seed=seed,
        draws=xr.Dataset(
            {"loss": (("draw", "checkpoint"), loss)},
            coords={name: ("checkpoint", values) for name, values in places.items()},
            attrs={"metric": rungs.metric},
        ),
        table=pd.DataFrame({**places, "loss": measured, **summarise(loss)}),
        final=pd.DataFrame({"run": runs.plans.index, **summarise(at_ends)}),
        findings=tuple(_findings(loss[:, : len(seen)], observed)),
        assumptions=(say.priors_scaled(), *assumed, *rungs.notes, *_left_out(unfitted, rungs)),
    )


def _left_out(model: LadderModel, ladder: Ladder) -> Iterator[Note]:
    runs = model.data.runs_left_out(ladder)
    if runs:
        yield say.left_out_of_prior(runs)


def _prior_draws(model: LadderModel, ahead: Points, seed: int) -> np.ndarray:
    """The finite draws of the loss at the ladder's rows and then `ahead`, as `(draws, points)`."""
    rng = np.random.default_rng(seed)
    with single_threaded(), np.errstate(all="ignore"):
        loss = np.exp(Predictive(model, model.prior.draw(DRAWS, rng), ahead).sample_prior(rng))
    finite = loss[np.isfinite(loss).all(axis=1)]
    if len(finite) < DRAWS / 2:
        raise InputError(
            f"The law {model.variant.law!r} mostly gives no positive, finite loss. Check its "
            "formula and priors.",
            "bad_law",
        )
    return finite


def _findings(loss: np.ndarray, observed: np.ndarray) -> Iterator[Finding]:
    low, high = np.quantile(loss, [RARE_TAIL, 1 - RARE_TAIL], axis=0)
    outside = float(np.mean((observed < low) | (observed > high)))
    yield say.priors_rule_out(outside) if outside > MOST_OUTSIDE else say.priors_allow(outside)
    if len(loss) < DRAWS:
        yield say.prior_draws_dropped(DRAWS - len(loss), DRAWS)
