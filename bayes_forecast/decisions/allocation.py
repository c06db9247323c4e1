"""How to split a budget of compute between size and tokens."""

from dataclasses import dataclass, replace
from itertools import filterfalse

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.checks import lies_on_one_line
from bayes_forecast.decisions.decision import DRAWS, Decision, caveats, one_hero, positive
from bayes_forecast.decisions.scaled_run import ScaledRun, first_below, lowest
from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, require_fit
from bayes_forecast.forecasting import HeroSource
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.intervals import records, summarise
from bayes_forecast.model.features import Points
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.model.priors import Draws
from bayes_forecast.model.terms import terms_in
from bayes_forecast.notes import Note, listed
from bayes_forecast.results import warns
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.sizing import USUAL_TOKENS_PER_PARAM, sizing_of
from bayes_forecast.threads import single_threaded

TILTS = np.linspace(
    -8, 8, 161
)  # half the log of the usual tokens a parameter over a split's: log size, on one budget
LOG_BUDGETS = np.array(
    [-14, -9, -6, -4, -2.5, -1.5, -0.7, 0]
)  # below the budget, to price a worse split in compute
TILTS_SHOWN = np.log(2) * np.arange(3, -6, -1)  # from the best split's
ALIKE = 2.0  # rungs within this factor of each other have one ratio, or one budget, for the law
LITTLE_LEARNT = (
    0.8  # a posterior interval that keeps this share of the prior's width is the prior's
)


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
        The joint draws behind `best`.
    total_flops, served_tokens, within : float
        The budget, the tokens that it also has to serve, and the loss that a nearly best size may give up.
    rests_on_priors : bool
        Whether the ladder cannot tell what size gives from what data gives.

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
        best = self.best.map(format_count)
        params, tokens = best.loc["params"], best.loc["total_tokens"]
        serving = (
            f", for training and for serving {format_count(self.served_tokens)} tokens,"
            * bool(self.served_tokens)
        )
        epochs = f" ({best.at['epochs', 'median']} epochs)" if "epochs" in best.index else ""
        return [
            f"{'The priors say that ' * self.rests_on_priors}{format_count(self.total_flops)} FLOPs{serving} are best "
            f"spent on {params['median']} parameters and {tokens['median']} tokens{epochs}. With 90% probability the "
            f"best size is between {params['lower_90']} and {params['upper_90']}."
        ]

    def _answer(self) -> dict[str, object]:
        settings = {
            name: getattr(self, name)
            for name in ("total_flops", "served_tokens", "within", "rests_on_priors")
        }
        return (
            super()._answer()
            | settings
            | {"best": self.best.to_dict("index"), "sizes": records(self.table)}
        )


@dataclass(frozen=True)
class Budget:
    """FLOPs to train a model, at 6 a parameter and token, and to serve it, at 2. A split goes by its `TILTS`."""

    flops: float
    served: float

    def split(self, tilts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sizes and lengths."""
        ratio = USUAL_TOKENS_PER_PARAM * np.exp(-2 * tilts)
        sizes = self.flops / (self.served + np.sqrt(self.served**2 + 6 * ratio * self.flops))
        return sizes, ratio * sizes

    def tilt_of(self, size: float) -> float:
        """Infinite for a size whose serving leaves nothing to train it with."""
        ratio = (self.flops - 2 * self.served * size) / (6 * size**2)
        return float(np.log(USUAL_TOKENS_PER_PARAM / ratio) / 2) if ratio > 0 else np.inf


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
        As for `forecast`. `total_flops` alone sets the budget, and `unique_tokens` caps the data, so that longer
        runs repeat it.

    Returns
    -------
    Allocation

    Examples
    --------
    >>> fit = bf.load("hero/fit.nc")
    >>> trained, served = (bf.allocate(fit, total_flops=1e24, served_tokens=n).best for n in (None, "10T"))
    >>> bool(served.at["params", "median"] < trained.at["params", "median"])
    True
    """
    fit, within = require_fit(fit, "allocate"), positive(within, "within")
    served = 0.0 if served_tokens in (None, 0) else positive(served_tokens or 0, "served_tokens")
    if sizing_of(fit.ladder) == "compute":
        raise InputError(
            "This ladder has compute alone, which says nothing of how to split it. Give each rung's params and "
            "total_tokens.",
            "compute_only",
        )
    run, assumed = one_hero(fit.ladder, fit.issued, hero, plan)
    family = ScaledRun(fit.ladder, run, sizing_of(fit.ladder))
    if not TILTS[0] <= Budget(family.flops, 0).tilt_of(family.size) <= TILTS[-1]:
        ratio = format_count(family.length / family.size)
        raise InputError(
            f"The hero has {ratio} tokens a parameter. Are its numbers missing a B or a T?",
            "bad_plan",
        )
    is_stated = plan.get("total_flops") is not None and plan.get("total_tokens") is None
    budget = Budget(family.flops + (0 if is_stated else 2 * served * family.size), served)
    rng = np.random.default_rng(fit.seed)
    with single_threaded():
        able, left_out = _members_that_split(fit, family, budget)
        parts = [
            _sweep(part, family, budget, rng)
            for part in family.predict(able, *budget.split(TILTS), DRAWS)
        ]
        curves, luck, frontier, exponent = map(np.concatenate, zip(*parts, strict=True))
        unlearnt = _unlearnt(able, family, Budget(budget.flops, 0), rng)
        learnt, warnings = caveats(fit, run)

    best_tilt, best = lowest(TILTS, curves)
    (sizes, lengths), nearly = budget.split(best_tilt), np.log(np.exp(best) + within)
    quantities = {
        "params": family.params(sizes),
        "total_tokens": lengths,
        "tokens_per_param": lengths / family.params(sizes),
        "loss": np.exp(best + luck),
        "smallest_params": family.params(budget.split(first_below(TILTS, curves, nearly))[0]),
        "largest_params": family.params(
            budget.split(first_below(TILTS[::-1], curves[:, ::-1], nearly))[0]
        ),
        "exponent": exponent,
    }
    notes = [Note("Every size keeps the hero's schedule and sparsity.", "scaled_alike")]
    if (unique := family.plan["unique_tokens"]) > 0:
        quantities["epochs"] = lengths / unique
        # What matters is how often the best split repeats its data, not how often the hero does.
        split = {name: np.median(quantities[name]) for name in ("params", "total_tokens")}
        at_best = caveats(fit, plan_hero(fit.ladder, run, split | {"unique_tokens": unique})[0])
        learnt, warnings = (
            [*filterfalse(_is_about_repeats, own), *filter(_is_about_repeats, best_own)]
            for own, best_own in zip((learnt, warnings), at_best, strict=True)
        )
        text = f"Every size has the same {format_count(unique)} unique tokens, and repeats them if it needs more."
        notes.append(Note(text, "data_capped"))
    if served:
        quantities["training_flops"] = 6 * sizes * lengths
        whole = (
            option("total_flops").rstrip("=")
            if is_stated
            else "what the hero costs to train and serve"
        )
        notes.append(
            Note(
                f"The budget is {whole}. Serving a token costs a third of training on it.",
                "serving",
            )
        )
    if np.mean((best_tilt < TILTS[1]) | (best_tilt > TILTS[-2])) > 0.05:
        text = "The fit does not bound the best size: the interval ends where the search does."
        warnings.append(Note(text, "search_limit"))
    return Allocation(
        fit,
        assumptions=(*left_out, *assumed, *notes, *learnt),
        warnings=(*unlearnt, *warnings),
        hero=run,
        total_flops=budget.flops,
        served_tokens=served,
        within=within,
        rests_on_priors=bool(unlearnt),
        best=pd.DataFrame.from_dict(
            {name: summarise(values) for name, values in quantities.items()}, orient="index"
        ).rename_axis("quantity"),
        table=_prices(family, budget, float(np.median(best_tilt)), curves, frontier, within),
        draws=xr.Dataset({name: ("draw", values) for name, values in quantities.items()}),
    )


def _is_about_repeats(note: str) -> bool:
    return getattr(note, "code", "").startswith("repeats_")


def _law_along(
    model: LadderModel, draws: Draws, family: ScaledRun, budget: Budget
) -> tuple[np.ndarray, np.ndarray]:
    """Some tilts, and the law's log loss there. It is smooth, so a coarse grid will do."""
    points = family.ends(model.data.scaling, *budget.split(TILTS[::4]))
    return TILTS[::4], model.log_law(model.completed(draws, points), points)


def _members_that_split(fit: Fit, family: ScaledRun, budget: Budget) -> tuple[Fit, list[str]]:
    """The fit without the variants whose law sees nothing but compute."""

    def splits(member: Posterior) -> bool:
        sizes, lengths = Budget(budget.flops, 0).split(TILTS[::40])
        # Without the plan, since repeats or a mix would tell the splits apart for any law.
        points = family.ends(member.model.data.scaling, sizes, lengths)
        bare = points.without_terms()
        return bool(np.ptp(member.model.log_law(member.draws(1), bare)) > 1e-9)

    able = {member: weight for member, weight in fit.weighted if splits(member)}
    blind = listed([member.name for member in fit.components if member not in able])
    if not able:
        raise InputError(
            f"The model {blind} sees compute alone, so every split of it looks the same. Fit the ladder with the "
            "default model.",
            "unsuitable_model",
        )
    notes: list[str] = (
        [Note(f"Left out of the combination for seeing compute alone: {blind}.", "variant_dropped")]
        if blind
        else []
    )
    return replace(
        fit, components=tuple(able), weights=tuple(w / sum(able.values()) for w in able.values())
    ), notes


def _sweep(
    part: Predictive, family: ScaledRun, budget: Budget, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """By draw: log loss along the budget, an evaluation's noise, the law's best on less compute, its exponent."""
    points, count = part.points, len(part.points)
    if "repeats" in terms_in(points):
        fresh = points.with_fresh_data()
        part = replace(part, points=Points.join([points, fresh]))
    curves, measured = part.sample(rng)
    # Repeated data is never better than fresh. The error of that term can say so, and the search would pick on it.
    luck, curves = measured[:, 0] - curves[:, 0], np.maximum(curves[:, :count], curves[:, -count:])
    budgets = [replace(budget, flops=budget.flops * times) for times in np.exp(LOG_BUDGETS)]
    optima = [lowest(*_law_along(part.model, part.draws, family, each)) for each in budgets]
    smaller, best = (family.params(budgets[index].split(optima[index][0])[0]) for index in (-2, -1))
    frontier = np.transpose([loss for _, loss in optima])
    return curves, luck, frontier, np.log(best / smaller) / -LOG_BUDGETS[-2]


def _prices(
    family: ScaledRun,
    budget: Budget,
    best_tilt: float,
    curves: np.ndarray,
    frontier: np.ndarray,
    within: float,
) -> pd.DataFrame:
    own = budget.tilt_of(family.size)
    tilts = np.union1d(
        np.clip(best_tilt + TILTS_SHOWN, TILTS[0], TILTS[-1]), [own] * bool(own <= TILTS[-1])
    )[::-1]
    best = lowest(TILTS, curves)[1][:, None]
    at_tilts = np.array([np.interp(tilts, TILTS, curve) for curve in curves])
    lost = np.exp(at_tilts) - np.exp(best)
    matched = first_below(LOG_BUDGETS, (frontier - frontier[:, -1:])[:, None, :], at_tilts - best)
    factor = summarise(np.exp(-matched))
    table = family.plans(*budget.split(tilts)).drop(columns="total_flops")
    return table.assign(
        tokens_per_param=table["total_tokens"] / table["params"],
        planned=tilts == own,
        **summarise(lost),
        probability_within=(lost <= within).mean(axis=0),
        compute_factor=factor["median"],
        compute_factor_lower_90=factor["lower_90"],
        compute_factor_upper_90=factor["upper_90"],
    )


def _unlearnt(fit: Fit, family: ScaledRun, budget: Budget, rng: np.random.Generator) -> list[Note]:
    """Why the answer is the priors' and not the ladder's; empty if it is the ladder's."""
    plans, member = fit.ladder.plans, fit.main
    ratios = plans["total_tokens"] / plans["params"].fillna(
        fit.ladder.flops / (6 * plans["total_tokens"])
    )
    remedy = "Add rungs with several times fewer and more tokens a parameter."
    if ratios.max() < ALIKE * ratios.min():
        about = format_count(float(f"{ratios.median():.2g}"))
        text = (
            f"All rungs have about {about} tokens a parameter, so the ladder cannot tell what size gives from what "
            f"data gives. This answer is the prior's. {remedy}"
        )
        return [Note(text, "one_ratio")]
    # A sweep at one budget is a line too, but it runs across the best size.
    if lies_on_one_line(member) and fit.ladder.flops.max() > ALIKE * fit.ladder.flops.min():
        text = (
            "A rung's size all but fixes its length here, so the ladder cannot tell what size gives from what data "
            "gives. This answer is mostly the prior's. Add rungs that vary the two apart."
        )
        return [Note(text, "one_line")]
    before, after = (
        np.ptp(
            np.quantile(lowest(*_law_along(member.model, draws, family, budget))[0], [0.05, 0.95])
        )
        for draws in (member.model.prior.draw(DRAWS, rng), member.draws(DRAWS))
    )
    if after > LITTLE_LEARNT * before:
        return [
            Note(
                f"The ladder hardly narrows the best size, so this answer is mostly the prior's. {remedy}",
                "little_learnt",
            )
        ]
    return []
