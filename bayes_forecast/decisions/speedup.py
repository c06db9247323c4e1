"""How much compute a new recipe saves, and which of several is best, from a joint fit of their ladders."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.checks import ladder_assumptions, quick_findings, sampler_findings
from bayes_forecast.decisions.decision import (
    DRAWS,
    Decision,
    chance_text,
    end_warnings,
    one_hero,
    times_text,
)
from bayes_forecast.decisions.recipes import (
    Recipes,
    as_notes,
    joint_model,
    merge,
    mismatches,
    read_recipes,
    with_likeness_shown,
)
from bayes_forecast.decisions.scaled_run import ScaledRun, first_below
from bayes_forecast.errors import option
from bayes_forecast.fitting import DEFAULT_SEED, Fit, check_sampling, laplace_fit
from bayes_forecast.forecasting import HeroSource
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.intervals import loss_text, records, summarise
from bayes_forecast.model.features import Points
from bayes_forecast.model.joint import Likeness
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.model.variants import Floor, ModelSource, Priors, load_model
from bayes_forecast.notes import Finding, Note, listed
from bayes_forecast.results import merged_notes, warns
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.threads import single_threaded

LARGEST = 1000.0  # speedups are looked for between this and its inverse
LOG_TIMES = (
    np.log(LARGEST) * np.sinh(np.linspace(-3, 3, 41)) / np.sinh(3)
)  # finest around no speedup
SCALES_PLOTTED = 9
CLEARLY = 0.9  # a recipe ties with a better one unless it is behind with this probability


@dataclass(frozen=True, eq=False, repr=False)
class Speedup(Decision):
    """Recipes compared: the compute that a `baseline` needs to match a `recipe`, over the recipe's own.

    Attributes
    ----------
    table : pandas.DataFrame
        The speedup for each pair of recipes at each `scale`, "ladder" and "hero".
    ranking : pandas.DataFrame
        The recipes at the hero's scale, or without one at the ladder's: `rank`, which ties share, the median and
        intervals of the final loss, and `probability_best`.
    draws : xarray.Dataset
        The draws of each row of `table`.
    ladders : dict
        Each recipe's ladder, the baseline first.

    Examples
    --------
    >>> bf.speedup({"old": "ladder.csv", "new": "new_recipe.csv"}).ranking["recipe"].tolist()
    ['new', 'old']
    """

    _presenter = "speedup"
    ladders: Mapping[str, Ladder]
    table: pd.DataFrame
    ranking: pd.DataFrame
    draws: xr.Dataset

    @cached_property
    def findings(self) -> list[Finding]:
        """Whether to trust it. Each ladder is checked alone, under the names that the joint fit gives its runs."""
        fit, doubts = self._fit, dict[object, Finding]()
        for name, ladder in self.ladders.items():
            own = fit.ladder.select(f"{name}/{run}" for run in ladder.plans.index)
            for finding in quick_findings(laplace_fit(fit.main.model.variant, own, fit.seed)):
                if finding.level != "ok":  # every problem, and the first note of each kind
                    key = finding if finding.level == "problem" else finding.code
                    doubts.setdefault(key, replace(finding, text=f"{name}: {finding.text}"))
        return [*sampler_findings(fit), *doubts.values(), *_scatter_findings(fit.main)]

    @cached_property
    def by_compute(self) -> pd.DataFrame:
        """Each recipe against the first, split as its rungs are, from the smallest rung to the largest run."""
        flops, (baseline, *others) = self._fit.ladder.flops, self.ladders
        scales = np.geomspace(
            flops.min(), max(flops.max(), self.table["total_flops"].max()), SCALES_PLOTTED
        )
        pairs, families = (
            [(baseline, recipe) for recipe in others],
            (_like_rungs(self._fit.ladder, self.ladders, at) for at in scales),
        )
        return pd.concat(
            [_summary(_compare(self._fit, at, pairs)) for at in families], ignore_index=True
        )

    def _headline(self) -> list[str]:
        scale = self.table["scale"].iloc[-1]
        places = {
            "ladder": f"At ladder scale ({format_count(self.table['total_flops'].iloc[0])} FLOPs)",
            "hero": f"For {self._who()}",
        }
        if len(self.ladders) == 2:
            return [
                f"{places[row['scale']]}, {row['recipe']} has a speedup of {times_text(row['median'])} over "
                f"{row['baseline']} (90% interval {times_text(row['lower_90'])} to {times_text(row['upper_90'])}); "
                f"the probability that it is better is {chance_text(row['probability_better'])}."
                for row in records(self.table)
            ]
        leader, *tied = records(self.ranking[self.ranking["rank"] == 1])
        ahead = (
            f"{leader['recipe']} should end with {self.metric} {loss_text(leader['median'])}, and is the best of the "
            f"{len(self.ladders)} recipes with probability {chance_text(leader['probability_best'])}"
        )
        if tied:
            return [
                f"{places[scale]}, it is a tie between {listed(row['recipe'] for row in [leader, *tied])}. {ahead}."
            ]
        return [f"{places[scale]}, {ahead}."]

    def _answer(self) -> dict[str, object]:
        return self._about_fit() | {
            "speedups": records(self.table),
            "ranking": records(self.ranking),
        }


@warns
def speedup(
    ladders: Recipes,
    hero: HeroSource | None = None,
    *,
    by: str | None = None,
    baseline: str | None = None,
    model: ModelSource = "default",
    priors: Priors | None = None,
    floor: Floor | None = None,
    exclude: Iterable[str] = (),
    best: bool = False,
    metric: str | None = None,
    perplexity: bool = False,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
    **plan: float | str | None,
) -> Speedup:
    """Compare recipes by the compute that each needs for the same loss, and rank them.

    Parameters
    ----------
    ladders : list or dict of ladders or fits, or one table
        A ladder for each recipe, or one table with a column that names each run's recipe.
    hero : path or pandas.DataFrame, optional
        As for `forecast`. What it leaves out follows each recipe's own ladder.
    by : str, optional
        That column; by default `recipe`.
    baseline : str, optional
        The recipe that the others are set against; by default the first, which in one table is by name.
    model, priors, floor, exclude, best, metric, perplexity, seed, draws
        As for `fit`. `exclude` takes RUN for every ladder, or RECIPE/RUN.
    **plan
        As for `forecast`.

    Returns
    -------
    Speedup

    Examples
    --------
    >>> result = bf.speedup(["ladder.csv", "new_recipe.csv"], total_flops=1e24)
    >>> bool(result.table["median"].iloc[0] > 1)
    True
    """
    check_sampling(seed, draws)
    variant = load_model(model).with_priors(priors, floor=floor)
    named = read_recipes(ladders, by, baseline, metric, perplexity, exclude, best)
    merged = merge(named)
    heroes, assumed, warnings = heroes_of(merged, named, hero, plan)
    with single_threaded():
        joint = with_likeness_shown(joint_model(variant, named, merged))
    from bayes_forecast.inference.sampling import sample_posterior

    fit = Fit(merged, (sample_posterior(joint, seed=seed, draws=draws),), seed=seed)
    middle = np.sqrt(
        max(own.flops.min() for own in named.values())
        * min(own.flops.max() for own in named.values())
    )
    scales = {"ladder": _like_rungs(merged, named, middle)} | ({"hero": heroes} if heroes else {})
    compared = {
        scale: _compare(fit, families, combinations(named, 2)) for scale, families in scales.items()
    }
    table = pd.concat(
        {scale: _summary(pairs) for scale, pairs in compared.items()}, names=["scale"]
    )
    table = table.reset_index(0).reset_index(drop=True)
    if np.abs(np.log(table[["lower_90", "upper_90"]].to_numpy())).max() > 0.999 * np.log(LARGEST):
        text = (
            f"An interval ends at {LARGEST:,.0f} times, where the search does. Check that the ladders share their "
            "evaluation data, tokenizer and unit."
        )
        warnings.append(Note(text, "search_limit"))
    shared = [
        Note(
            "The recipes are taken to share one floor, so their losses must come from the same evaluation.",
            "shared_floor",
        ),
        _likeness_note(joint.likeness),
    ]
    ranked = heroes or scales["ladder"]
    return Speedup(
        fit,
        assumptions=(*shared, *assumed, *ladder_assumptions(fit)),
        warnings=(*mismatches(named), *warnings),
        hero=next(iter(ranked.values())).run,
        ladders=named,
        table=table,
        ranking=rank_recipes(fit, ranked),
        draws=xr.Dataset(
            {
                "speedup": (
                    ("draw", "comparison"),
                    np.array([v for at in compared.values() for v in at.values()]).T,
                )
            },
            coords={
                name: ("comparison", table[name].to_numpy())
                for name in ("scale", "recipe", "baseline")
            },
        ),
    )


def rank_recipes(fit: Fit, families: Mapping[str, ScaledRun]) -> pd.DataFrame:
    """A rank is shared by the best recipe not yet ranked, and by the next that it does not clearly beat."""
    trends, measured = final_losses(fit, families)
    order = np.argsort(trends.mean(axis=0))
    ranks, leader = [], 0
    for place, recipe in enumerate(order):
        leader = (
            place if np.mean(trends[:, order[leader]] < trends[:, recipe]) >= CLEARLY else leader
        )
        ranks.append(leader + 1)
    best = np.bincount(trends.argmin(axis=1), minlength=len(families)) / len(trends)
    table = pd.DataFrame(
        {"recipe": list(families), **summarise(np.exp(measured)), "probability_best": best}
    )
    table = table.iloc[order].reset_index(drop=True)
    table.insert(0, "rank", ranks)
    return table


def final_losses(fit: Fit, families: Mapping[str, ScaledRun]) -> tuple[np.ndarray, np.ndarray]:
    """Joint draws of each recipe's final log loss: its typical run's, and what one run will measure."""
    view, rng = _view(fit, families, np.ones(1), 2 * DRAWS), np.random.default_rng(fit.seed)
    with single_threaded():
        trends, sources = (
            view.trend().sample(rng)[0],
            view.variances(),
        )
    # The same luck for every recipe, so that chance does not shuffle their medians.
    return trends, trends + np.sqrt(sources["run"] + sources["noise"]) * rng.standard_normal(
        (len(trends), 1)
    )


def _view(fit: Fit, families: Mapping[str, ScaledRun], times: np.ndarray, count: int) -> Predictive:
    member = fit.main
    ends = [
        family.ends(member.model.data.scaling, *family.scaled(times), name)
        for name, family in families.items()
    ]
    return member.predict(Points.join(ends), count)


def _likeness_note(likeness: Likeness) -> Note:
    if likeness == Likeness():
        text = f"Their exponents and model discrepancies are taken to have a correlation of {likeness.parameters:g}."
        return Note(text, "likeness_assumed")
    text = (
        "How alike they are is estimated from the ladders: correlations of {:.4g} in level, {:.4g} in exponents and "
        "{:.4g} in model discrepancy, whose differences shrink as tokens to the power -{:.2f}."
    )
    return Note(text.format(*likeness), "likeness_learnt")


def _like_rungs(
    merged: Ladder, ladders: Mapping[str, Ladder], flops: float
) -> dict[str, ScaledRun]:
    """For each recipe, a run of this compute with its own ladder's split and schedule."""
    return {
        name: ScaledRun(
            ladder, plan_hero(ladder, None, {"total_flops": flops})[0], sizing_of(merged)
        )
        for name, ladder in ladders.items()
    }


def heroes_of(
    merged: Ladder, ladders: Mapping[str, Ladder], hero: HeroSource | None, plan: PlanView
) -> tuple[dict[str, ScaledRun], list[str], list[str]]:
    """The hero as each recipe would run it, what was assumed, and the warnings."""
    planned: list[RunSet] = [ladder.hero for ladder in ladders.values() if ladder.hero]
    hero = planned[0] if hero is None and planned else hero
    if hero is None and all(value is None for value in plan.values()):
        text = f"No hero is given, so this is at ladder scale only. Add {option('total_flops')} or {option('hero')}."
        return {}, [Note(text, "no_hero")], []
    families, assumed, warnings = {}, {}, {}
    for name, ladder in ladders.items():
        run, assumed[name] = one_hero(ladder, None, hero, plan)
        families[name], warnings[name] = (
            ScaledRun(ladder, run, sizing_of(merged)),
            end_warnings(ladder, run),
        )
    said = [
        merged_notes({name: as_notes(own) for name, own in notes.items()})
        for notes in (assumed, warnings)
    ]
    return families, list(said[0]), list(said[1])


def _compare(
    fit: Fit, families: Mapping[str, ScaledRun], pairs: Iterable[tuple[str, str]]
) -> dict[tuple[str, str, float], np.ndarray]:
    """Draws of the speedup for each pair of a baseline and a recipe; by recipe, baseline and the recipe's compute."""
    times = np.exp(LOG_TIMES)
    view = _view(fit, families, times, DRAWS)
    with single_threaded():
        trends = view.trend().sample(np.random.default_rng(fit.seed))[0]
    curves = dict(zip(families, np.split(trends, len(families), axis=1), strict=True))
    found = {}
    for baseline, recipe in pairs:
        # Outwards from equal compute, since the model is vague about runs far from it either way.
        level, old = curves[recipe][:, len(times) // 2], curves[baseline]
        more, less = slice(len(times) // 2, None), slice(len(times) // 2, None, -1)
        log_times = first_below(LOG_TIMES[more], old[:, more], level) + first_below(
            LOG_TIMES[less], -old[:, less], -level
        )
        flops = families[recipe].flops
        found[recipe, baseline, flops] = np.exp(log_times) * families[baseline].flops / flops
    return found


def _summary(pairs: Mapping[tuple[str, str, float], np.ndarray]) -> pd.DataFrame:
    draws = np.array(list(pairs.values())).T
    table = pd.DataFrame(list(pairs), columns=["recipe", "baseline", "total_flops"])
    return table.assign(**summarise(draws), probability_better=(draws > 1).mean(axis=0))


def _scatter_findings(member: Posterior) -> list[Finding]:
    """Whatever the joint law cannot follow ends up in the runs' own scatter."""
    low, high = member.model.prior.ends(member.model.errors.names.own)
    if low == high or (scatter := np.median(member.samples[member.model.errors.names.own])) <= high:
        return []
    return [
        Finding(
            "fit",
            "problem",
            f"The rungs scatter {scatter:.1f} times as far from the joint law as is usual, so it fits them badly.",
            "Run diagnose on each ladder, and exclude rungs that are off trend.",
            code="joint_misfit",
        )
    ]
