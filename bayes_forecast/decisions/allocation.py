"""How to split a budget of compute between size and tokens."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.checks import lies_on_one_line
from bayes_forecast.decisions.curves import first_below, interpolated, lowest
from bayes_forecast.decisions.decision import DRAWS, Decision, caveats, one_hero, positive
from bayes_forecast.decisions.scaled_run import ScaledRun, shares_of_draws
from bayes_forecast.decisions.splits import (
    COARSE_SPLITS,
    SPLITS,
    Budget,
    able_to_split,
    typical_log_loss,
)
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit, require_fit
from bayes_forecast.intervals import records, summarise
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Draws
from bayes_forecast.notes import Note, listed
from bayes_forecast.planning import HeroSource
from bayes_forecast.results import warns
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.sentences import decisions as say
from bayes_forecast.threads import single_threaded

# Logs of shares of the budget, at which the best loss is found to price a worse split in compute.
LOG_BUDGETS = np.array([-14, -9, -6, -4, -2.5, -1.5, -0.7, 0])
SPLITS_SHOWN = np.log(2) * np.arange(3, -6, -1)  # from 8 times to 1/32 of the best size
ALIKE = 2.0  # a judgement: rungs within this factor have one ratio, or one budget, for the law
LITTLE_LEARNT = 0.8  # a judgement: an interval with this share of the prior's width is the prior's
UNBOUNDED = 0.05  # with this share of the optima at its ends, the search cuts the 90% interval


@dataclass(frozen=True, eq=False, repr=False)
class Allocation(Decision):
    """The best split of a budget between size and tokens, and the price of others.

    Attributes
    ----------
    best : pandas.DataFrame
        The median and intervals of each `quantity` at the best split.
    table : pandas.DataFrame
        Several sizes on this budget, the hero's own among them, with the loss that each gives up.
    draws : xarray.Dataset
        The draws behind `best`.
    total_flops : float
        The budget.
    served_tokens : float
        The tokens that it also has to serve.
    within : float
        The loss that a nearly best size may give up.
    rests_on_priors : bool
        Whether the ladder cannot separate the effects of size and data.

    Examples
    --------
    >>> bf.allocate(bf.load("hero/fit.nc")).rests_on_priors
    True
    """

    _presenter = "allocation"
    total_flops: float
    served_tokens: float
    within: float
    rests_on_priors: bool
    best: pd.DataFrame
    table: pd.DataFrame
    draws: xr.Dataset

    def _headline(self) -> list[str]:
        best = self.best.to_dict("index")
        return [say.best_split(self.total_flops, self.served_tokens, best, self.rests_on_priors)]

    def _answer(self) -> dict[str, object]:
        return super()._answer() | {
            "total_flops": self.total_flops,
            "served_tokens": self.served_tokens,
            "within": self.within,
            "rests_on_priors": self.rests_on_priors,
            "best": self.best.to_dict("index"),
            "sizes": records(self.table),
        }


@warns
def allocate(
    fit: Fit,
    hero: HeroSource | None = None,
    *,
    within: float | str = 0.01,
    served_tokens: float | str | None = None,
    **plan: float | str | None,
) -> Allocation:
    """Find the size and tokens that give the lowest final loss for a budget of compute.

    Parameters
    ----------
    fit : Fit
    hero : path or pandas.DataFrame, optional
        As for `forecast`. Its compute is the budget, and its own split is priced beside the best.
    within : float
        The loss that a size may give up and still count as nearly best.
    served_tokens : float or str, optional
        Tokens that the model will serve. The budget then pays for inference too.
    **plan
        As for `forecast`. `total_flops` alone sets the budget, and `unique_tokens` caps the data,
        so that longer runs repeat it.

    Returns
    -------
    Allocation

    Examples
    --------
    >>> fit = bf.load("hero/fit.nc")
    >>> trained = bf.allocate(fit, total_flops=1e24).best
    >>> served = bf.allocate(fit, total_flops=1e24, served_tokens="10T").best
    >>> bool(served.at["params", "median"] < trained.at["params", "median"])
    True
    """
    fit = require_fit(fit, "allocate")
    within = positive(within, "within")
    served = positive(served_tokens, "served_tokens") if served_tokens else 0.0
    run, assumptions = one_hero(fit.ladder, fit.issued, hero, plan)
    scaled_run = ScaledRun(fit.ladder, run, sizing_of(fit.ladder))
    is_stated = plan.get("total_flops") is not None and plan.get("total_tokens") is None
    serving = 0.0 if is_stated else 2 * served * scaled_run.size
    budget = Budget(scaled_run.flops + serving, served)

    with single_threaded():
        able = _require_splittable(fit, scaled_run)
        search = _Search(able, scaled_run, budget)
        quantities = search.quantities(within)
        table = search.prices(within)
        from_priors = _why_from_priors(able, scaled_run)
        learnt, warnings = _caveats(fit, scaled_run, quantities)

    dropped = [each.name for each in fit.components if each not in able.components]
    if dropped:
        assumptions.append(say.variants_dropped(dropped))
    if scaled_run.unique_tokens > 0:
        assumptions.append(say.data_capped(scaled_run.unique_tokens))
    if served:
        assumptions.append(say.serving(is_stated))
    if search.is_unbounded:
        warnings.append(say.size_unbounded())
    if from_priors:
        warnings.insert(0, from_priors)
    best = {name: summarise(values) for name, values in quantities.items()}
    return Allocation(
        fit,
        assumptions=(*assumptions, *learnt),
        warnings=tuple(warnings),
        hero=run,
        total_flops=budget.flops,
        served_tokens=served,
        within=within,
        rests_on_priors=from_priors is not None,
        best=pd.DataFrame.from_dict(best, orient="index").rename_axis("quantity"),
        table=table,
        draws=xr.Dataset({name: ("draw", values) for name, values in quantities.items()}),
    )


def _require_splittable(fit: Fit, hero: ScaledRun) -> Fit:
    if hero.sizing == "compute":
        raise InputError(
            "This ladder has compute alone, which says nothing of how to split it. Give each "
            "rung's params and total_tokens.",
            "compute_only",
        )
    able = able_to_split(fit, hero)
    if able is None:
        names = listed(component.name for component in fit.components)
        raise InputError(
            f"The model {names} sees compute alone, so every split of it looks the same. Fit the "
            "ladder with the default model.",
            "unsuitable_model",
        )
    return able


@dataclass(frozen=True, eq=False)
class _Search:
    """Draws of the final loss at every split of a budget. Each draw has an optimum of its own."""

    fit: Fit
    hero: ScaledRun
    budget: Budget

    @cached_property
    def log_loss(self) -> np.ndarray:
        """Of a typical run, as (draws, SPLITS)."""
        return typical_log_loss(self.fit, self.hero, self.budget)

    @cached_property
    def optima(self) -> tuple[np.ndarray, np.ndarray]:
        """Each draw's best split, and its log loss."""
        return lowest(SPLITS, self.log_loss)

    @property
    def is_unbounded(self) -> bool:
        splits, _ = self.optima
        return bool(np.mean(np.abs(splits) > SPLITS[-2]) > UNBOUNDED)

    @cached_property
    def frontier(self) -> tuple[np.ndarray, np.ndarray]:
        """The law's best size and log loss on smaller budgets, each as (draws, LOG_BUDGETS)."""
        sizes = []
        log_losses = []
        for share in np.exp(LOG_BUDGETS):
            budget = replace(self.budget, flops=share * self.budget.flops)
            optima = [
                _optima_of_law(component.model, component.draws(count), self.hero, budget)
                for component, count in shares_of_draws(self.fit, DRAWS)
            ]
            splits, log_loss = np.concatenate(optima, axis=1)
            sizes.append(budget.runs(splits)[0])
            log_losses.append(log_loss)
        return np.transpose(sizes), np.transpose(log_losses)

    def quantities(self, within: float) -> dict[str, np.ndarray]:
        """The draws of each row of `Allocation.best`."""
        splits, log_loss = self.optima
        sizes, lengths = self.budget.runs(splits)
        nearly_best = np.log(np.exp(log_loss) + within)
        smallest = first_below(SPLITS, self.log_loss, nearly_best)
        largest = first_below(SPLITS[::-1], self.log_loss[:, ::-1], nearly_best)
        growth = self.hero.params(self.frontier[0][:, -2:])
        found = {
            "params": self.hero.params(sizes),
            "total_tokens": lengths,
            "tokens_per_param": lengths / self.hero.params(sizes),
            "loss": self._loss_at(np.median(splits)),
            "smallest_params": self.hero.params(self.budget.runs(smallest)[0]),
            "largest_params": self.hero.params(self.budget.runs(largest)[0]),
            "exponent": np.log(growth[:, 1] / growth[:, 0]) / -LOG_BUDGETS[-2],
        }
        if self.hero.unique_tokens > 0:
            found["epochs"] = lengths / self.hero.unique_tokens
        if self.budget.served_tokens:
            found["training_flops"] = 6 * sizes * lengths
        return found

    def prices(self, within: float) -> pd.DataFrame:
        """`Allocation.table`: what some splits, and the hero's own, give up against the best."""
        best_splits, best = self.optima
        shown = np.clip(np.median(best_splits) + SPLITS_SHOWN, SPLITS[0], SPLITS[-1])
        planned = self.budget.split_of(self.hero.size)
        if planned <= SPLITS[-1]:
            shown = np.append(shown, planned)
        shown = np.unique(shown)[::-1]

        log_loss = interpolated(SPLITS, self.log_loss, shown)
        lost = np.exp(log_loss) - np.exp(best[:, None])
        frontier = self.frontier[1]
        lost_on_less = frontier - frontier[:, -1:]
        log_shares = first_below(LOG_BUDGETS, lost_on_less[:, None], log_loss - best[:, None])
        factor = summarise(np.exp(-log_shares))
        table = self.hero.plans(*self.budget.runs(shown)).drop(columns="total_flops")
        return table.assign(
            tokens_per_param=table["total_tokens"] / table["params"],
            planned=shown == planned,
            **summarise(lost),
            probability_within=np.mean(lost <= within, axis=0),
            compute_factor=factor["median"],
            compute_factor_lower_90=factor["lower_90"],
            compute_factor_upper_90=factor["upper_90"],
        )

    def _loss_at(self, split: float) -> np.ndarray:
        """What the advised run will measure. Each draw's own optimum is lower, but unknown."""
        rng = np.random.default_rng(self.fit.seed)
        forecasts = self.hero.predict(self.fit, *self.budget.runs(np.array([split])), DRAWS)
        return np.exp(np.concatenate([forecast.sample(rng)[1][:, 0] for forecast in forecasts]))


def _optima_of_law(
    model: LadderModel, draws: Draws, hero: ScaledRun, budget: Budget
) -> tuple[np.ndarray, np.ndarray]:
    """Each draw's best split and its log loss, without the model discrepancy."""
    points = hero.ends(model.data.scaling, *budget.runs(COARSE_SPLITS))
    return lowest(COARSE_SPLITS, model.log_law(model.completed(draws, points), points))


def _caveats(
    fit: Fit, hero: ScaledRun, best: dict[str, np.ndarray]
) -> tuple[list[Note], list[Note]]:
    """The hero's assumptions and warnings; those about repeated data are the best split's."""
    learnt, warnings = caveats(fit, hero.run)
    if not hero.unique_tokens > 0:
        return learnt, warnings
    changes = {
        "params": np.median(best["params"]),
        "total_tokens": np.median(best["total_tokens"]),
        "unique_tokens": hero.unique_tokens,
    }
    advised, _ = plan_hero(fit.ladder, hero.run, changes)
    learnt_at_best, warnings_at_best = caveats(fit, advised)
    return _with_repeats_of(learnt, learnt_at_best), _with_repeats_of(warnings, warnings_at_best)


def _with_repeats_of(notes: list[Note], others: list[Note]) -> list[Note]:
    kept = [note for note in notes if not note.code.startswith("repeats_")]
    return kept + [note for note in others if note.code.startswith("repeats_")]


def _why_from_priors(fit: Fit, hero: ScaledRun) -> Note | None:
    """Why the priors choose the best split, if the ladder does not."""
    flops = fit.ladder.flops
    tokens = fit.ladder.plans["total_tokens"]
    ratios = tokens / fit.ladder.plans["params"].fillna(flops / (6 * tokens))
    if ratios.max() < ALIKE * ratios.min():
        return say.one_ratio(ratios.median())
    # A sweep at one budget is a line too, but it runs across the best size.
    if lies_on_one_line(fit.main) and flops.max() > ALIKE * flops.min():
        return say.one_line()

    model = fit.main.model

    def width(draws: Draws) -> float:
        splits, _ = _optima_of_law(model, draws, hero, Budget(hero.flops))
        return np.ptp(np.quantile(splits, [0.05, 0.95]))

    prior_draws = model.prior.draw(DRAWS, np.random.default_rng(fit.seed))
    if width(fit.main.draws(DRAWS)) > LITTLE_LEARNT * width(prior_draws):
        return say.little_learnt()
    return None
