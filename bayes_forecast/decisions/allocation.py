"""How to split a budget of compute between size and tokens."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.checks.caveats import ladder_assumptions
from bayes_forecast.checks import lies_on_one_line
from bayes_forecast.decisions.decision import DRAWS, Decision, end_warnings, one_hero, positive, require_fit
from bayes_forecast.decisions.scaled_run import ScaledRun, first_below, lowest
from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit
from bayes_forecast.forecasting import HeroSource
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.intervals import records, summarise
from bayes_forecast.model.error_models import Predictive
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Draws
from bayes_forecast.notes import listed
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import RunSet
from bayes_forecast.runs.sizing import USUAL_TOKENS_PER_PARAM, sizing_of
from bayes_forecast.threads import single_threaded

LOG_SIZES = np.linspace(-8, 8, 161)  # around the size that gets the usual tokens a parameter
LOG_BUDGETS = np.array([-14, -9, -6, -4, -2.5, -1.5, -0.7, 0])  # below the budget, to price a worse split in compute
SIZES_SHOWN = 2.0 ** np.arange(3, -6, -1)  # multiples of the best size
ALIKE = 2.0  # rungs within this factor of each other have one ratio, or one budget, for the law
LITTLE_LEARNT = 0.8  # a posterior interval that keeps this share of the prior's width is the prior's


@dataclass(frozen=True, eq=False, repr=False)
class Allocation(Decision):
    """The best split of `total_flops`, and the price of others.

    `best` has the interval of each `quantity`, and `draws` their joint draws. `table` has a row for each of
    several sizes on this budget, the hero's own among them, with the interval of the loss it gives up.
    """

    _presenter = "allocation"
    hero: RunSet
    total_flops: float
    within: float
    rests_on_priors: bool
    best: pd.DataFrame
    table: pd.DataFrame
    draws: xr.Dataset

    def __repr__(self) -> str:
        return self._with_doubts(best_sentence(self))

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self._as_dict(
            hero=records(self.hero.plans.reset_index()),
            total_flops=self.total_flops,
            within=self.within,
            rests_on_priors=self.rests_on_priors,
            best=self.best.to_dict("index"),
            sizes=records(self.table),
        )


def allocate(
    fit: Fit, hero: HeroSource | None = None, *, within: float = 0.01, **plan: float | str | None
) -> Allocation:
    """The size and tokens that give the lowest final loss for the hero's compute.

    Give `total_flops` alone, or a hero as for `forecast`, whose own split is then priced. `within` is the loss
    that a size may give up and still count as nearly best.
    """
    require_fit(fit, "allocate")
    within = positive(within, "--within")
    if sizing_of(fit.ladder) == "compute":
        raise InputError(
            "This ladder has compute alone, which says nothing of how to split it. Give each rung's params and "
            "total_tokens."
        )
    run, assumed = one_hero(fit.ladder, fit.issued, hero, plan)
    family = ScaledRun(fit.ladder, run, sizing_of(fit.ladder))
    if not _sizes(family.flops)[0] <= family.size <= _sizes(family.flops)[-1]:
        ratio = format_count(family.length / family.size)
        raise InputError(f"The hero has {ratio} tokens a parameter. Are its numbers missing a B or a T?")
    rng = np.random.default_rng(fit.seed)
    with single_threaded():
        able, left_out = _members_that_split(fit, family)
        parts = [_sweep(part, family, rng) for part in able.predict(run, DRAWS)]
        curves, luck, frontier, exponent = map(np.concatenate, zip(*parts, strict=True))
        unlearnt = _unlearnt(able, family, rng)

    log_sizes = np.log(_sizes(family.flops))
    best_log_size, best = lowest(log_sizes, curves)
    sizes, nearly = np.exp(best_log_size), np.log(np.exp(best) + within)
    quantities = {
        "params": family.params(sizes),
        "total_tokens": family.flops / (6 * sizes),
        "tokens_per_param": family.flops / (6 * sizes) / family.params(sizes),
        "loss": np.exp(best + luck),
        "smallest_params": family.params(np.exp(first_below(log_sizes, curves, nearly))),
        "largest_params": family.params(np.exp(first_below(log_sizes[::-1], curves[:, ::-1], nearly))),
        "exponent": exponent,
    }
    warnings = [*unlearnt, *end_warnings(fit.ladder, run)]
    if np.mean((best_log_size < log_sizes[1]) | (best_log_size > log_sizes[-2])) > 0.05:
        warnings.append("The fit does not bound the best size: the interval ends where the search does.")
    return Allocation(
        fit,
        assumptions=(*left_out, *assumed, "Every size keeps the hero's schedule.", *ladder_assumptions(fit)),
        warnings=tuple(warnings),
        hero=run,
        total_flops=family.flops,
        within=within,
        rests_on_priors=bool(unlearnt),
        best=pd.DataFrame.from_dict(
            {name: summarise(values) for name, values in quantities.items()}, orient="index"
        ).rename_axis("quantity"),
        table=_prices(family, float(np.median(sizes)), curves, frontier, within),
        draws=xr.Dataset({name: ("draw", values) for name, values in quantities.items()}),
    )


def best_sentence(allocation: Allocation) -> str:
    best = allocation.best.map(format_count)
    params, tokens = best.loc["params"], best.loc["total_tokens"]
    return (
        f"{'The priors say that ' if allocation.rests_on_priors else ''}{format_count(allocation.total_flops)} FLOPs "
        f"are best spent on {params['median']} parameters and {tokens['median']} tokens. With 90% probability the "
        f"best size is between {params['lower_90']} and {params['upper_90']}."
    )


def _sizes(flops: float, every: int = 1) -> np.ndarray:
    return np.sqrt(flops / (6 * USUAL_TOKENS_PER_PARAM)) * np.exp(LOG_SIZES[::every])


def _law_along(model: LadderModel, draws: Draws, family: ScaledRun, flops: float) -> tuple[np.ndarray, np.ndarray]:
    """Log sizes on one budget, and the law's log loss there. It is smooth, so a coarse grid will do."""
    sizes = _sizes(flops, every=4)
    return np.log(sizes), model.log_law(draws, family.ends(model.data.scaling, sizes, flops / (6 * sizes)))


def _members_that_split(fit: Fit, family: ScaledRun) -> tuple[Fit, list[str]]:
    """The fit without the variants whose law sees nothing but compute."""

    def splits(member: Posterior) -> bool:
        return bool(np.ptp(_law_along(member.model, member.draws(1), family, family.flops)[1]) > 1e-9)

    able = {member: weight for member, weight in fit.weighted if splits(member)}
    blind = listed([member.name for member in fit.members if member not in able])
    if not able:
        raise InputError(
            f"The model {blind} sees compute alone, so every split of it looks the same. Fit the ladder with the "
            "default model."
        )
    notes = [f"Left out of the combination for seeing compute alone: {blind}."] if blind else []
    return replace(fit, members=tuple(able), weights=tuple(w / sum(able.values()) for w in able.values())), notes


def _sweep(part: Predictive, family: ScaledRun, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """By draw: log loss along the budget, an evaluation's noise, the law's best on less compute, its exponent."""
    model, sizes = part.model, _sizes(family.flops)
    points = family.ends(model.data.scaling, sizes, family.flops / (6 * sizes))
    curves, measured = replace(part, points=points).sample(rng)
    optima = [lowest(*_law_along(model, part.draws, family, family.flops * times)) for times in np.exp(LOG_BUDGETS)]
    log_sizes, frontier = np.transpose(optima, (1, 2, 0))
    log_params = np.log(family.params(np.exp(log_sizes)))
    exponent = (log_params[:, -1] - log_params[:, -2]) / -LOG_BUDGETS[-2]
    return curves, measured[:, 0] - curves[:, 0], frontier, exponent


def _prices(
    family: ScaledRun, best_size: float, curves: np.ndarray, frontier: np.ndarray, within: float
) -> pd.DataFrame:
    searched = _sizes(family.flops)
    sizes = np.union1d(np.clip(best_size * SIZES_SHOWN, searched[0], searched[-1]), family.size)[::-1]
    log_sizes = np.log(searched)
    best = lowest(log_sizes, curves)[1][:, None]
    at_sizes = np.array([np.interp(np.log(sizes), log_sizes, curve) for curve in curves])
    lost = np.exp(at_sizes) - np.exp(best)
    matched = first_below(LOG_BUDGETS, (frontier - frontier[:, -1:])[:, None, :], at_sizes - best)
    factor = summarise(np.exp(-matched))
    table = family.plans(sizes, family.flops / (6 * sizes)).drop(columns="total_flops")
    return table.assign(
        tokens_per_param=table["total_tokens"] / table["params"],
        planned=sizes == family.size,
        **summarise(lost),
        probability_within=(lost <= within).mean(axis=0),
        compute_factor=factor["median"],
        compute_factor_lower_90=factor["lower_90"],
        compute_factor_upper_90=factor["upper_90"],
    )


def _unlearnt(fit: Fit, family: ScaledRun, rng: np.random.Generator) -> list[str]:
    """Why the answer is the priors' and not the ladder's; empty if it is the ladder's."""
    plans, member = fit.ladder.plans, fit.members[0]
    ratios = plans["total_tokens"] / plans["params"].fillna(fit.ladder.flops / (6 * plans["total_tokens"]))
    remedy = "Add rungs with several times fewer and more tokens a parameter."
    if ratios.max() < ALIKE * ratios.min():
        about = format_count(float(f"{ratios.median():.2g}"))
        return [
            f"All rungs have about {about} tokens a parameter, so the ladder cannot tell what size gives from what "
            f"data gives. This answer is the prior's. {remedy}"
        ]
    # A sweep at one budget is a line too, but it runs across the best size.
    if lies_on_one_line(member) and fit.ladder.flops.max() > ALIKE * fit.ladder.flops.min():
        return [
            "A rung's size all but fixes its length here, so the ladder cannot tell what size gives from what data "
            "gives. This answer is mostly the prior's. Add rungs that vary the two apart."
        ]
    before, after = (
        np.ptp(np.quantile(lowest(*_law_along(member.model, draws, family, family.flops))[0], [0.05, 0.95]))
        for draws in (member.model.prior.draw(DRAWS, rng), member.draws(DRAWS))
    )
    if after > LITTLE_LEARNT * before:
        return [f"The ladder hardly narrows the best size, so this answer is mostly the prior's. {remedy}"]
    return []
