"""How much compute a new recipe saves, and which of several is best, from one joint fit."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.checks import ladder_assumptions, quick_findings, sampler_findings, sampler_ok
from bayes_forecast.decisions.curves import crossing_from_middle
from bayes_forecast.decisions.decision import DRAWS, Decision, about_fit, end_warnings, one_hero
from bayes_forecast.decisions.joint_fit import fit_jointly
from bayes_forecast.decisions.recipes import Recipes, merge, mismatches, read_recipes, shared_range
from bayes_forecast.decisions.scaled_run import ScaledRun, shares_of_draws
from bayes_forecast.fitting import Fit, check_sampling, laplace_fit
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.intervals import records, summarise
from bayes_forecast.model.features import Points
from bayes_forecast.model.joint import JointModel
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.model.variants import Floor, ModelSource, Priors, load_model
from bayes_forecast.notes import Finding, Note
from bayes_forecast.planning import HeroSource
from bayes_forecast.readers import Columns, Where
from bayes_forecast.results import merged_notes, warns
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.hero import plan_hero
from bayes_forecast.runs.runset import Ladder
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.sentences import decisions as say
from bayes_forecast.threads import single_threaded

type RunByRecipe = Mapping[str, ScaledRun]

LARGEST = 1000.0  # speedups are looked for between this and its inverse, most finely around 1
LOG_TIMES = np.log(LARGEST) * np.sinh(np.linspace(-3, 3, 41)) / np.sinh(3)
SCALES_PLOTTED = 9
CLEARLY = 0.9  # a judgement: a recipe ties with a better one unless it is this surely behind
FADING = 0.4  # derived: a loss above its floor falls as tokens^-0.2, and this is twice as fast


@dataclass(frozen=True, eq=False, repr=False)
class Speedup(Decision):
    """Recipes compared: the compute that a `baseline` needs to match a `recipe`, over the recipe's.

    Attributes
    ----------
    table : pandas.DataFrame
        The speedup for each pair of recipes at each `scale`, "ladder" and "hero".
    ranking : pandas.DataFrame
        The recipes at the hero's scale, or without one at the ladder's: `rank`, which ties share,
        the median and intervals of the final loss, and `probability_best`.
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
    _joint: Fit  # every account of how the recipes differ; `_fit` has the heaviest alone

    @cached_property
    def findings(self) -> list[Finding]:
        """Whether to trust it. Each ladder is checked alone, with its runs named RECIPE/RUN."""
        fit = self._fit
        doubts: dict[object, Finding] = {}
        for name, ladder in self.ladders.items():
            rungs = fit.ladder.select(f"{name}/{run}" for run in ladder.plans.index)
            for finding in quick_findings(laplace_fit(fit.main.model.variant, rungs, fit.seed)):
                if finding.level != "ok":
                    # Every problem is kept, and the first note of each kind.
                    key = finding if finding.level == "problem" else finding.code
                    doubts.setdefault(key, replace(finding, text=f"{name}: {finding.text}"))
        sampled = [_alone(self._joint, each) for each in self._joint.components]
        least_trusted = min(sampled, key=sampler_ok)
        return [*sampler_findings(least_trusted), *doubts.values(), *_scatter_findings(fit.main)]

    @cached_property
    def by_compute(self) -> pd.DataFrame:
        """Each recipe against the baseline, split as its rungs are, at a range of compute."""
        merged = self._joint.ladder
        largest = max(merged.flops.max(), self.table["total_flops"].max())
        baseline, *others = self.ladders
        pairs = [(baseline, recipe) for recipe in others]
        tables = []
        for flops in np.geomspace(merged.flops.min(), largest, SCALES_PLOTTED):
            table, _ = _compare(self._joint, _like_rungs(merged, self.ladders, flops), pairs)
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def _headline(self) -> list[str]:
        baseline = next(iter(self.ladders))
        over_baseline = self.table[self.table["baseline"] == baseline]
        said = []
        for scale, rows in over_baseline.groupby("scale", sort=False):
            hero = self._who() if scale == "hero" else None
            place = say.place_text(rows["total_flops"].iloc[0], hero)
            pairs = records(rows.sort_values("median", ascending=False))
            if len(pairs) == 1:
                said.append(say.one_speedup(place, pairs[0]))
            else:
                said.append(say.several_speedups(place, pairs))
        if len(self.ladders) > 2:
            first_rank = records(self.ranking[self.ranking["rank"] == 1])
            said.append(say.best_recipe(first_rank, len(self.ladders), self.metric))
        return said

    def _answer(self) -> dict[str, object]:
        return about_fit(self._fit) | {
            "sampler_ok": not any(each.health.problems for each in self._joint.components),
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
    columns: Columns = None,
    where: Where = None,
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
        The recipe that the others are set against; by default the first, in one table by name.
    model, priors, floor, exclude, best, metric, perplexity, columns, where, seed, draws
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
    named = read_recipes(
        ladders,
        by=by,
        baseline=baseline,
        metric=metric,
        perplexity=perplexity,
        columns=columns,
        where=where,
        exclude=exclude,
        best=best,
    )
    merged = merge(named)
    heroes, assumed, warnings = heroes_of(merged, named, hero, plan)
    joint = fit_jointly(variant, named, merged, seed, draws)
    fit = _alone(joint, joint.main)

    start, end = shared_range(named)
    scales = {"ladder": _like_rungs(merged, named, np.sqrt(start * end))}
    if heroes:
        scales["hero"] = heroes
    table, speedups = _compare_at(joint, scales)
    ends = table[["lower_90", "upper_90"]].to_numpy()
    if np.isclose(np.abs(np.log(ends)).max(), np.log(LARGEST), rtol=0.01) or ends.max() > LARGEST:
        warnings.append(say.speedup_unbounded(LARGEST))
    ranked = heroes or scales["ladder"]
    return Speedup(
        fit,
        assumptions=(say.shared_floor(), *_fade_notes(joint), *assumed, *ladder_assumptions(fit)),
        warnings=(*mismatches(named), *warnings),
        hero=next(iter(ranked.values())).run,
        ladders=named,
        table=table,
        ranking=_ranking(joint, ranked),
        draws=speedups,
        _joint=joint,
    )


def heroes_of(
    merged: Ladder, ladders: Mapping[str, Ladder], hero: HeroSource | None, plan: PlanView
) -> tuple[RunByRecipe, list[Note], list[Note]]:
    """The hero as each recipe would run it, what was assumed, and the warnings."""
    if hero is None:
        hero = next((ladder.hero for ladder in ladders.values() if ladder.hero), None)
    if hero is None and all(value is None for value in plan.values()):
        return {}, [say.no_hero()], []
    heroes = {}
    assumed = {}
    warnings = {}
    for name, ladder in ladders.items():
        run, assumed[name] = one_hero(ladder, None, hero, plan)
        heroes[name] = ScaledRun(ladder, run, sizing_of(merged))
        warnings[name] = end_warnings(ladder, run)
    return heroes, list(merged_notes(assumed)), list(merged_notes(warnings))


def final_losses(fit: Fit, runs: RunByRecipe) -> tuple[np.ndarray, np.ndarray]:
    """Joint draws of each recipe's final log loss, as `(draws, recipes)`.

    The first array is for its typical run, and the second for what one run will measure.
    """
    rng = np.random.default_rng(fit.seed)
    typical = []
    measured = []
    with single_threaded():
        for forecast in _forecasts(fit, runs, np.ones(1), 2 * DRAWS):
            trend = forecast.trend()
            latent = trend.sample_latent(rng)
            own_spread = np.sqrt(forecast.spread**2 - trend.spread**2 + trend.noise**2)
            # The same noise for every recipe, so that chance does not shuffle their medians.
            noise = own_spread * rng.standard_normal((len(latent), 1))
            typical.append(forecast.link.log_loss(latent))
            measured.append(forecast.link.log_loss(latent + noise))
    return np.concatenate(typical), np.concatenate(measured)


def _ranking(fit: Fit, runs: RunByRecipe) -> pd.DataFrame:
    """A rank is shared by the best recipe not yet ranked, and the next that it may not beat."""
    typical, measured = final_losses(fit, runs)
    wins = np.bincount(typical.argmin(axis=1), minlength=len(runs))
    table = pd.DataFrame({"recipe": list(runs), **summarise(np.exp(measured))})
    table["probability_best"] = wins / len(typical)

    order = np.argsort(typical.mean(axis=0))
    ranks = []
    leader = 0
    for place, recipe in enumerate(order):
        if np.mean(typical[:, order[leader]] < typical[:, recipe]) >= CLEARLY:
            leader = place
        ranks.append(leader + 1)
    table = table.iloc[order].reset_index(drop=True)
    table.insert(0, "rank", ranks)
    return table


def _compare_at(fit: Fit, scales: Mapping[str, RunByRecipe]) -> tuple[pd.DataFrame, xr.Dataset]:
    """`Speedup.table` and `Speedup.draws`."""
    tables = []
    speedups = []
    for scale, runs in scales.items():
        table, drawn = _compare(fit, runs, combinations(runs, 2))
        table.insert(0, "scale", scale)
        tables.append(table)
        speedups.append(drawn)
    table = pd.concat(tables, ignore_index=True)
    labels = ("scale", "recipe", "baseline")
    draws = xr.Dataset(
        {"speedup": (("draw", "comparison"), np.hstack(speedups))},
        coords={name: ("comparison", table[name].to_numpy()) for name in labels},
    )
    return table, draws


def _compare(
    fit: Fit, runs: RunByRecipe, pairs: Iterable[tuple[str, str]]
) -> tuple[pd.DataFrame, np.ndarray]:
    """The speedup for pairs of a baseline and a recipe: a table, and `(draws, pairs)`."""
    rng = np.random.default_rng(fit.seed)
    with single_threaded():
        forecasts = _forecasts(fit, runs, np.exp(LOG_TIMES), DRAWS)
        typical = np.concatenate([forecast.trend().sample(rng)[0] for forecast in forecasts])
    curves = dict(zip(runs, np.split(typical, len(runs), axis=1), strict=True))
    rows = []
    columns = []
    for baseline, recipe in pairs:
        to_match = curves[recipe][:, len(LOG_TIMES) // 2]
        times = np.exp(crossing_from_middle(LOG_TIMES, curves[baseline], to_match))
        columns.append(times * runs[baseline].flops / runs[recipe].flops)
        rows.append({"recipe": recipe, "baseline": baseline, "total_flops": runs[recipe].flops})
    speedups = np.column_stack(columns)
    table = pd.DataFrame(rows).assign(**summarise(speedups))
    table["probability_better"] = np.mean(speedups > 1, axis=0)
    return table, speedups


def _forecasts(fit: Fit, runs: RunByRecipe, times: np.ndarray, count: int) -> Iterator[Predictive]:
    """Each component's forecast of every recipe's run in turn, at these multiples of its FLOPs."""
    scaling = fit.main.model.data.scaling
    ends = [run.ends(scaling, *run.scaled(times), name) for name, run in runs.items()]
    for component, share in shares_of_draws(fit, count):
        yield component.predict(Points.join(ends), share)


def _like_rungs(merged: Ladder, ladders: Mapping[str, Ladder], flops: float) -> RunByRecipe:
    """For each recipe, a run of this compute with its own ladder's split and schedule."""
    runs = {}
    for name, ladder in ladders.items():
        run, _ = plan_hero(ladder, None, {"total_flops": flops})
        runs[name] = ScaledRun(ladder, run, sizing_of(merged))
    return runs


def _alone(joint: Fit, component: Posterior) -> Fit:
    return Fit(joint.ladder, (component,), seed=joint.seed)


def _fade_notes(joint: Fit) -> list[Note]:
    """Says so if the gains probably fade."""
    model = joint.main.model
    assert isinstance(model, JointModel)
    if model.similarity.fade < FADING:
        return []
    return [say.gains_fade(joint.weights[0], 2 ** (1 / model.similarity.fade))]


def _scatter_findings(posterior: Posterior) -> list[Finding]:
    """Whatever the joint law cannot follow ends up in the runs' own scatter."""
    name = posterior.model.errors.names.own
    if name not in posterior.model.prior.free:
        return []
    scatter = float(np.median(posterior.samples[name]))
    _, usual_at_most = posterior.model.prior.ends(name)
    return [say.joint_misfit(scatter)] if scatter > usual_at_most else []
