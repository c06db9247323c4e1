"""How much compute a new recipe saves, from a joint fit of its ladder and the baseline's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.checks.caveats import ladder_assumptions
from bayes_forecast.checks.findings import quick_findings
from bayes_forecast.decisions.decision import DRAWS, Decision, chance_text, end_warnings, one_hero, times_text
from bayes_forecast.decisions.recipes import Recipes, joint_model, merge, mismatches, read_recipes
from bayes_forecast.decisions.scaled_run import ScaledRun, first_below
from bayes_forecast.fitting import DEFAULT_SEED, Fit, check_sampling
from bayes_forecast.forecasting import HeroSource
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.intervals import records, summarise
from bayes_forecast.model.error_models import Predictive
from bayes_forecast.model.features import Points
from bayes_forecast.model.variants import Floor, ModelSource, Priors, load_model
from bayes_forecast.notes import Finding
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.threads import single_threaded

LARGEST = 1000.0  # speedups are looked for between this and its inverse
LOG_TIMES = np.log(LARGEST) * np.sinh(np.linspace(-3, 3, 41)) / np.sinh(3)  # finest around no speedup
SCALES_PLOTTED = 9


class Trend(Predictive):
    """A recipe is judged by its typical run, not by one run's luck."""

    @cached_property
    def run_covariance(self) -> np.ndarray:
        return np.zeros((len(self.points), len(self.points)))


@dataclass(frozen=True, eq=False, repr=False)
class Speedup(Decision):
    """The compute that a `baseline` needs to match a `recipe`, over the recipe's own.

    `table` has a row for each pair of ladders at each `scale`, "ladder" and "hero", and `draws` the draws of
    each row.
    """

    _presenter = "speedup"
    ladders: Mapping[str, Ladder]
    table: pd.DataFrame
    draws: xr.Dataset

    def __repr__(self) -> str:
        return self._with_doubts(*speedup_sentences(self))

    @cached_property
    def findings(self) -> list[Finding]:
        """Whether to trust it."""
        return [*quick_findings(self._fit), *_scatter_findings(self._fit.members[0])]

    @cached_property
    def by_compute(self) -> pd.DataFrame:
        """Each recipe against the first, split as its rungs are, from the smallest rung to the largest run."""
        flops = self._fit.ladder.flops
        scales = np.geomspace(flops.min(), max(flops.max(), self.table["total_flops"].max()), SCALES_PLOTTED)
        tables = [_summary(_compare(self._fit, _like_rungs(self._fit.ladder, self.ladders, at))) for at in scales]
        table = pd.concat(tables, ignore_index=True)
        return table[table["baseline"] == next(iter(self.ladders))].reset_index(drop=True)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self._as_dict(speedups=records(self.table))


def speedup(
    ladders: Recipes,
    hero: HeroSource | None = None,
    *,
    model: ModelSource = "default",
    priors: Priors | None = None,
    floor: Floor | None = None,
    exclude: Iterable[str] = (),
    metric: str | None = None,
    perplexity: bool = False,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
    **plan: float | str | None,
) -> Speedup:
    """Compare two or more ladders, given as a list or by name, the baseline first.

    The hero is given as for `forecast`, and what it leaves out follows each recipe's own ladder. The other
    keywords are those of `fit`.
    """
    check_sampling(seed, draws)
    variant = load_model(model).with_priors(priors, floor=floor)
    named = read_recipes(ladders, metric, perplexity, exclude)
    merged = merge(named)
    heroes, assumed, warnings = _heroes(merged, named, hero, plan)
    with single_threaded():
        problem = joint_model(variant, named, merged)
    from bayes_forecast.inference.sampling import sample_posterior

    fit = Fit(merged, (sample_posterior(problem, seed=seed, draws=draws),), seed=seed)
    middle = np.sqrt(max(own.flops.min() for own in named.values()) * min(own.flops.max() for own in named.values()))
    scales = {"ladder": _like_rungs(merged, named, middle)} | ({"hero": heroes} if heroes else {})
    compared = {scale: _compare(fit, families) for scale, families in scales.items()}
    table = pd.concat({scale: _summary(pairs) for scale, pairs in compared.items()}, names=["scale"])
    table = table.reset_index(0).reset_index(drop=True)
    if np.abs(np.log(table[["lower_90", "upper_90"]].to_numpy())).max() > 0.999 * np.log(LARGEST):
        warnings.append(
            f"An interval ends at {LARGEST:,.0f} times, where the search does. Check that the ladders share their "
            "evaluation data, tokenizer and unit."
        )
    shared = "The recipes are taken to share one floor, so their losses must come from the same evaluation."
    return Speedup(
        fit,
        assumptions=(shared, *assumed, *ladder_assumptions(fit)),
        warnings=(*mismatches(named), *warnings),
        ladders=named,
        table=table,
        draws=xr.Dataset(
            {"speedup": (("draw", "comparison"), np.array([v for by in compared.values() for v in by.values()]).T)},
            coords={name: ("comparison", table[name].to_numpy()) for name in ("scale", "recipe", "baseline")},
        ),
    )


def speedup_sentences(result: Speedup) -> list[str]:
    rows = records(result.table[result.table["baseline"] == next(iter(result.ladders))])
    return [
        f"At {row['scale']} scale {row['recipe']} has a speedup of {times_text(row['median'])} over {row['baseline']} "
        f"(90% interval {times_text(row['lower_90'])} to {times_text(row['upper_90'])}); the probability that it is "
        f"better is {chance_text(row['probability_better'])}."
        for row in rows
    ]


def _like_rungs(merged: Ladder, ladders: Mapping[str, Ladder], flops: float) -> dict[str, ScaledRun]:
    """For each recipe, a run of this compute with its own ladder's split and schedule."""
    return {
        name: ScaledRun(ladder, plan_hero(ladder, None, {"total_flops": flops})[0], sizing_of(merged))
        for name, ladder in ladders.items()
    }


def _heroes(
    merged: Ladder, ladders: Mapping[str, Ladder], hero: HeroSource | None, plan: Mapping[str, Any]
) -> tuple[dict[str, ScaledRun], list[str], list[str]]:
    """The hero as each recipe would run it, what was assumed, and the warnings."""
    planned: list[RunSet] = [ladder.hero for ladder in ladders.values() if ladder.hero]
    hero = planned[0] if hero is None and planned else hero
    if hero is None and all(value is None for value in plan.values()):
        return {}, ["No hero is given, so this is at ladder scale only. Add --total-flops or --hero PLAN."], []
    families, assumed, warnings = {}, {}, {}
    for name, ladder in ladders.items():
        run, assumed[name] = one_hero(ladder, None, hero, plan)
        families[name], warnings[name] = ScaledRun(ladder, run, sizing_of(merged)), end_warnings(ladder, run)
    return families, _by_recipe(assumed), _by_recipe(warnings)


def _by_recipe(notes: Mapping[str, list[str]]) -> list[str]:
    """What holds for every recipe is said once."""
    return list(
        dict.fromkeys(
            note if all(note in others for others in notes.values()) else f"{name}: {note}"
            for name, own in notes.items()
            for note in own
        )
    )


def _compare(fit: Fit, families: Mapping[str, ScaledRun]) -> dict[tuple[str, str, float], np.ndarray]:
    """Draws of the speedup, by recipe, baseline and the recipe's compute."""
    member = fit.members[0]
    scaling, times = member.model.data.scaling, np.exp(LOG_TIMES)
    points = Points.join([family.ends(scaling, *family.scaled(times), name) for name, family in families.items()])
    with single_threaded():
        trends = Trend(member.model, member.draws(DRAWS), points).sample(np.random.default_rng(fit.seed))[0]
    curves = dict(zip(families, np.split(trends, len(families), axis=1), strict=True))
    found = {}
    for baseline, recipe in combinations(families, 2):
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
        )
    ]
