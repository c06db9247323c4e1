"""Read the ladders of several recipes, and merge them into one."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, LadderSource, as_ladder
from bayes_forecast.notes import Note, listed
from bayes_forecast.readers import Columns, Where
from bayes_forecast.results import merged_notes
from bayes_forecast.runs.runset import Ladder, complete_columns
from bayes_forecast.runs.sizing import sizing_of
from bayes_forecast.sentences import decisions as say

Recipe = LadderSource | Fit
Recipes = Sequence[Recipe] | Mapping[str, Recipe] | Recipe
USUAL_COLUMN = "recipe"


def recipe_names(sources: Sequence[Recipe]) -> list[str]:
    """File names if they tell the recipes apart, or else folders, or else paths.

    What has no path gets a number.
    """
    choices = [_possible_names(source, number) for number, source in enumerate(sources, start=1)]
    for names in zip(*choices, strict=True):
        if all(names) and len(set(names)) == len(names):
            return list(names)
    raise InputError("The same ladder is given twice. Give one for each recipe.", "name_taken")


def _possible_names(source: Recipe, number: int) -> list[str]:
    if not isinstance(source, str | os.PathLike):
        return [f"recipe {number}"] * 4
    path = Path(source)
    return [path.stem, path.parent.name, f"{path.parent.name}/{path.name}", str(path)]


def read_recipes(
    recipes: Recipes,
    *,
    by: str | None = None,
    baseline: str | None = None,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    exclude: Iterable[str] = (),
    best: bool = False,
) -> dict[str, Ladder]:
    """Each recipe's ladder by name, the baseline first. The keywords are those of `speedup`."""
    if isinstance(recipes, str) or not isinstance(recipes, Sequence | Mapping):
        recipes = [recipes]
    if not isinstance(recipes, Mapping):
        recipes = dict(zip(recipe_names(recipes), recipes, strict=True))
    ladders = {
        str(name): _ladder(source, metric, perplexity, columns, where)
        for name, source in recipes.items()
    }
    if len(ladders) == 1:
        (table,) = ladders.values()
        ladders = _split(table, by or USUAL_COLUMN)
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
    excluded = _excluded_runs(ladders, exclude)
    return {name: as_ladder(ladders[name], exclude=excluded[name], best=best) for name in ladders}


def _ladder(
    source: Recipe, metric: str | None, perplexity: bool, columns: Columns, where: Where
) -> Ladder:
    """A fit gives its ladder, with its saved plan as the hero."""
    if isinstance(source, Fit):
        hero = source.issued.hero if source.issued else source.ladder.hero
        notes = (*source.ladder.notes, say.refitted(source.model))
        source = replace(source.ladder, hero=hero, notes=notes)
    return as_ladder(source, metric, perplexity, columns=columns, where=where)


def _excluded_runs(ladders: Mapping[str, Ladder], exclude: Iterable[str]) -> dict[str, list[str]]:
    """By recipe, the runs that `exclude` names as RUN or as RECIPE/RUN."""
    excluded: dict[str, list[str]] = {name: [] for name in ladders}
    for unwanted in [exclude] if isinstance(exclude, str) else exclude:
        is_known = False
        for name, ladder in ladders.items():
            runs = [run for run in ladder.plans.index if unwanted in (run, f"{name}/{run}")]
            excluded[name] += runs
            is_known = is_known or bool(runs)
        if not is_known:
            raise InputError(
                f"No ladder has a run named {unwanted!r}. Give RUN, or RECIPE/RUN for one "
                "ladder's alone.",
                "unknown_run",
            )
    return excluded


def _split(table: Ladder, column: str) -> dict[str, Ladder]:
    if column not in table.plans:
        choices = f": {listed(table.extra_columns, 10)}" if table.extra_columns else ""
        raise InputError(
            f"A speedup needs two or more recipes, and this table has no column {column!r} with "
            f"one value per run. Give a ladder for each recipe, or name the column with "
            f"{option('by')}{choices}.",
            "too_few_recipes",
        )
    labels = table.plans[column]
    blank = labels.index[labels.isna() | (labels == "")]
    if len(blank):
        raise InputError(
            f"The column {column!r} is blank for {listed(blank)}. Fill it in.", "missing_recipe"
        )
    if pd.api.types.is_numeric_dtype(labels):
        labels = labels.map("{:g}".format)
    if column in table.extra_columns:
        table = replace(table, plans=table.plans.drop(columns=column))
    ladders = {str(name): table.select(runs.index) for name, runs in labels.groupby(labels)}
    too_short = [name for name, ladder in ladders.items() if ladder.flops.nunique() < 2]
    if too_short:
        raise InputError(
            f"There is one rung only for {listed(too_short)}. Each recipe needs two.",
            "too_few_rungs",
        )
    return ladders


def merge(ladders: Mapping[str, Ladder]) -> Ladder:
    """All rungs in order, named RECIPE/RUN."""
    plans = pd.concat(
        ladder.plans.add_prefix(f"{name}/", axis="index") for name, ladder in ladders.items()
    )
    if plans.index.has_duplicates or plans.index.isin(list(ladders)).any():
        raise InputError(
            "The names of the recipes and of their runs cannot be told apart. Give names without "
            "a /.",
            "name_taken",
        )
    checkpoints = pd.concat(
        ladder.checkpoints.assign(run=f"{name}/" + ladder.checkpoints["run"].astype(str))
        for name, ladder in ladders.items()
    )
    return Ladder(
        *complete_columns(plans, checkpoints),
        metric=next(iter(ladders.values())).metric,
        notes=merged_notes({name: ladder.notes for name, ladder in ladders.items()}),
    )


def shared_range(ladders: Mapping[str, Ladder]) -> tuple[float, float]:
    """The FLOPs that every ladder covers. The start lies above the end if there are none."""
    start = max(ladder.flops.min() for ladder in ladders.values())
    end = min(ladder.flops.max() for ladder in ladders.values())
    return start, end


def mismatches(ladders: Mapping[str, Ladder]) -> list[Note]:
    """Where the ladders may not be measuring alike."""
    found = []
    metrics = dict.fromkeys(ladder.metric for ladder in ladders.values())
    if len(metrics) > 1:
        found.append(say.metrics_differ(metrics))
    counting = [name for name, ladder in ladders.items() if sizing_of(ladder) != "params"]
    if 0 < len(counting) < len(ladders):
        found.append(say.flops_differ(counting))
    start, end = shared_range(ladders)
    if start > end:
        found.append(say.no_shared_scale())
    return found
