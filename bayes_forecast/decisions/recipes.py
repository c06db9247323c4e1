"""Read the ladders of several recipes, and set them up as one model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from scipy.special import expit, logit

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, LadderSource, as_ladder
from bayes_forecast.inference.laplace import NUDGE, fit_laplace
from bayes_forecast.inference.screening import screened_model
from bayes_forecast.model.joint import JointModel, Likeness
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Z_90
from bayes_forecast.model.training_data import select_training_data
from bayes_forecast.model.variants import Variant
from bayes_forecast.notes import Note, listed
from bayes_forecast.results import merged_notes
from bayes_forecast.runs.runset import Ladder, complete_columns
from bayes_forecast.runs.sizing import sizing_of

Recipe = LadderSource | Fit
Recipes = Sequence[Recipe] | Mapping[str, Recipe] | Recipe
USUAL_COLUMN = "recipe"
FEWEST_TO_LEARN = 5  # recipes; the spread of fewer is too uncertain to be fixed at an estimate
# Normal priors on the logits of the three correlations in a `Likeness`, and a half-normal one on its fade.
LIKENESS_CENTRE, LIKENESS_SPREAD = np.r_[logit([0.5, 0.9, 0.9]), 0], np.array([3, 2, 2, 0.4])


def recipe_names(sources: Sequence[Recipe]) -> list[str]:
    """File names where they tell the recipes apart, else folders or whole paths; numbers for what has no path."""
    paths = {
        i: Path(source) for i, source in enumerate(sources) if isinstance(source, str | os.PathLike)
    }
    for label in (lambda path: path.stem, lambda path: path.parent.name, str):
        names = [label(paths[i]) if i in paths else f"recipe {i + 1}" for i in range(len(sources))]
        if all(names) and len(set(names)) == len(names):
            return names
    raise InputError("The same ladder is given twice. Give one for each recipe.", "name_taken")


def read_recipes(
    recipes: Recipes,
    by: str | None,
    baseline: str | None,
    metric: str | None,
    perplexity: bool,
    exclude: Iterable[str],
    best: bool,
) -> dict[str, Ladder]:
    """Each recipe's ladder by name, the baseline first."""
    if isinstance(recipes, str) or not isinstance(recipes, Sequence | Mapping):
        recipes = [recipes]
    named = (
        recipes
        if isinstance(recipes, Mapping)
        else dict(zip(recipe_names(recipes), recipes, strict=True))
    )
    ladders = {str(name): _ladder(source, metric, perplexity) for name, source in named.items()}
    if len(ladders) == 1:
        ladders = _split(next(iter(ladders.values())), by or USUAL_COLUMN)
    elif by is not None:
        raise InputError(
            f"{option('by')} splits one table, and {len(ladders)} are given.", "conflicting_options"
        )
    if len(ladders) < 2:
        raise InputError(
            "A speedup needs two or more recipes. Give a ladder for each.", "too_few_recipes"
        )
    if baseline is not None:
        if baseline not in ladders:
            raise InputError(
                f"No recipe is named {baseline!r}. They are: {listed(ladders, 30)}.",
                "unknown_recipe",
            )
        ladders = {baseline: ladders[baseline]} | ladders
    unwanted = [exclude] if isinstance(exclude, str) else list(exclude)
    known = {
        run
        for name, ladder in ladders.items()
        for own in ladder.plans.index
        for run in (own, f"{name}/{own}")
    }
    if unknown := [run for run in unwanted if run not in known]:
        raise InputError(
            f"No ladder has a run named {unknown[0]!r}. Give RUN, or RECIPE/RUN for one ladder's alone.",
            "unknown_run",
        )
    return {
        name: as_ladder(
            ladder,
            exclude=[run for run in ladder.plans.index if {run, f"{name}/{run}"} & set(unwanted)],
            best=best,
        )
        for name, ladder in ladders.items()
    }


def _ladder(source: Recipe, metric: str | None, perplexity: bool) -> Ladder:
    """A fit gives its ladder, with its saved plan as the hero."""
    if isinstance(source, Fit):
        text = f"The ladder is fitted afresh; nothing of the fit of {source.model} carries over but its plan."
        hero = source.issued.hero if source.issued else source.ladder.hero
        source = replace(
            source.ladder, hero=hero, notes=(*source.ladder.notes, Note(text, "refitted"))
        )
    return as_ladder(source, metric, perplexity)


def _split(table: Ladder, column: str) -> dict[str, Ladder]:
    if column not in table.plans:
        raise InputError(
            f"A speedup needs two or more recipes, and this table has no column {column!r} with one value a run. Give "
            f"a ladder for each recipe, or name the column with {option('by')}"
            + (f": {listed(table.extra_columns, 10)}." if table.extra_columns else "."),
            "too_few_recipes",
        )
    labels = table.plans[column]
    if len(blank := labels.index[labels.isna() | (labels == "")]):
        raise InputError(
            f"The column {column!r} is blank for {listed(blank)}. Fill it in.", "missing_recipe"
        )
    labels = labels.map(lambda label: label if isinstance(label, str) else f"{label:g}")
    table = replace(
        table, plans=table.plans.drop(columns=[column] if column in table.extra_columns else [])
    )
    ladders = {str(name): table.select(own.index) for name, own in labels.groupby(labels)}
    if lone := [name for name, ladder in ladders.items() if ladder.flops.nunique() < 2]:
        raise InputError(
            f"There is one rung only for {listed(lone)}. Each recipe needs two.", "too_few_rungs"
        )
    return ladders


def merge(ladders: Mapping[str, Ladder]) -> Ladder:
    """All rungs in order, named RECIPE/RUN."""
    plans = pd.concat(
        ladder.plans.rename(index=lambda run, name=name: f"{name}/{run}")
        for name, ladder in ladders.items()
    )
    if plans.index.has_duplicates or plans.index.isin(list(ladders)).any():
        raise InputError(
            "The names of the recipes and of their runs cannot be told apart. Give names without a /.",
            "name_taken",
        )
    rows = pd.concat(
        ladder.checkpoints.assign(run=f"{name}/" + ladder.checkpoints["run"].astype(str))
        for name, ladder in ladders.items()
    )
    notes = merged_notes({name: as_notes(ladder.notes) for name, ladder in ladders.items()})
    return Ladder(
        *complete_columns(plans, rows), metric=next(iter(ladders.values())).metric, notes=notes
    )


def as_notes(notes: Iterable[str]) -> list[Note]:
    """An older saved fit has its notes as plain text."""
    return [note if isinstance(note, Note) else Note(note, "note") for note in notes]


def joint_model(variant: Variant, ladders: Mapping[str, Ladder], merged: Ladder) -> JointModel:
    """A recipe's name also stands for runs of it that are to be predicted."""
    starts = np.cumsum([0, *(len(ladder.checkpoints) for ladder in ladders.values())])
    spikes: list[int] = []
    owners: dict[str, int] = {}
    for index, (name, ladder) in enumerate(ladders.items()):
        try:
            spikes += list(starts[index] + screened_model(variant, ladder).data.spikes)
        except InputError as problem:
            raise InputError(f"{name}: {problem}", problem.code) from None
        owners |= dict.fromkeys([name, *(f"{name}/{run}" for run in ladder.plans.index)], index)
    # Very many rungs are averaged with their neighbours, which must be of the same recipe.
    by_recipe = replace(
        merged, plans=merged.plans.assign(recipe=merged.plans.index.map(owners).astype(str))
    )
    return JointModel(variant, select_training_data(by_recipe, spikes), owners)


def with_likeness_shown(model: JointModel) -> JointModel:
    """Empirical Bayes: the most probable likeness, if there are enough recipes to show it.

    With the law linear around its mode, the parameters integrate out, and each trial costs one factorisation.
    """
    if model.ladders < FEWEST_TO_LEARN:
        return model
    prior, points, errors = model.prior, model.data.points, model.errors
    mode = prior.centre + prior.factor @ fit_laplace(model).mode
    nudged = replace(prior, centre=mode, factor=NUDGE * np.eye(len(mode))).values(
        np.eye(len(mode) + 1, len(mode), -1)
    )
    residuals = model.residuals(nudged)
    slopes = (residuals[0] - residuals[1:]) / NUDGE
    distance = residuals[0] + (mode - prior.centre) @ slopes
    # The parameters' covariance is linear in their two correlations.
    roots = (
        slopes.T @ replace(model, likeness=Likeness(*ends)).prior.factor
        for ends in ((0, 0), (1, 0), (0, 1))
    )
    apart, *alike = (root @ root.T for root in roots)
    shared = errors.scales(nudged).shared[0] ** 2 * LadderModel(
        model.variant, model.data
    ).errors.shared(points, points)
    low, high = np.log(prior.ends(errors.names.own))

    def candidate(z: np.ndarray) -> JointModel:
        *logits, fade = LIKENESS_CENTRE + LIKENESS_SPREAD * z[:-1]
        return replace(model, likeness=Likeness._make([*expit(logits), fade]))

    def cost(z: np.ndarray) -> float:
        tried, own = candidate(z), np.exp((low + high) / 2 + z[-1] * (high - low) / (2 * Z_90))
        covariance = apart + shared * tried.in_common(points, points)
        covariance += sum(
            share * (end - apart) for share, end in zip(tried.likeness, alike, strict=False)
        )
        root = np.linalg.cholesky(covariance + own**2 * errors.own_covariance)
        return (np.sum(solve_triangular(root, distance, lower=True) ** 2) + z @ z) / 2 + np.log(
            np.diag(root)
        ).sum()

    # A gain that shrinks along the ladder is either other exponents or a fade, so each gets a start.
    settings = {"bounds": [(-3, 3)] * 3 + [(0, 3), (-8, 8)], "options": {"eps": 1e-5, "ftol": 1e-6}}
    tries = [
        minimize(cost, start, **settings) for start in (np.zeros(5), np.array([1.0, 2, 1, 2, 0]))
    ]
    return candidate(min(tries, key=lambda found: found.fun).x)


def mismatches(ladders: Mapping[str, Ladder]) -> list[Note]:
    """Where the ladders may not be measuring alike."""
    found = []
    if len(metrics := list(dict.fromkeys(ladder.metric for ladder in ladders.values()))) > 1:
        text = f"The ladders name their metric differently ({listed(metrics)}); it is taken to be the same one."
        found.append(Note(text, "metrics_differ"))
    if len({sizing_of(ladder) == "params" for ladder in ladders.values()}) > 1:
        text = (
            "Some ladders count their own FLOPs and others do not, so a difference in counting can pass for a "
            "speedup. Give total_flops in all or in none."
        )
        found.append(Note(text, "flops_differ"))
    if max(ladder.flops.min() for ladder in ladders.values()) > min(
        ladder.flops.max() for ladder in ladders.values()
    ):
        text = "The ladders share no range of compute, so even at ladder scale the speedup is extrapolated."
        found.append(Note(text, "no_shared_scale"))
    return found
