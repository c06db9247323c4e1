"""Read the ladders of several recipes, and set them up as one problem."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.fitting import Fit, LadderSource, as_ladder
from bayes_forecast.inference.laplace import screened_model
from bayes_forecast.model.joint import JointModel
from bayes_forecast.model.training_data import select_training_data
from bayes_forecast.model.variants import Variant
from bayes_forecast.notes import listed
from bayes_forecast.runs.runset import Ladder, complete_columns
from bayes_forecast.runs.sizing import sizing_of

Recipe = LadderSource | Fit
Recipes = Sequence[Recipe] | Mapping[str, Recipe]


def recipe_names(sources: Sequence[Recipe]) -> list[str]:
    """File names where they tell the recipes apart, else folders or whole paths; numbers for what has no path."""
    paths = {i: Path(source) for i, source in enumerate(sources) if isinstance(source, str | os.PathLike)}
    for label in (lambda path: path.stem, lambda path: path.parent.name, str):
        names = [label(paths[i]) if i in paths else f"recipe {i + 1}" for i in range(len(sources))]
        if all(names) and len(set(names)) == len(names):
            return names
    raise InputError("The same ladder is given twice. Give one for each recipe.")


def read_recipes(recipes: Recipes, metric: str | None, perplexity: bool, exclude: Iterable[str]) -> dict[str, Ladder]:
    """Each recipe's ladder by name. A fit gives its ladder, with its saved plan as the hero."""
    if not isinstance(recipes, Sequence | Mapping) or isinstance(recipes, str) or len(recipes) < 2:
        raise InputError("A speedup needs two or more ladders. Give the baseline first, and then each new recipe.")
    named = recipes if isinstance(recipes, Mapping) else dict(zip(recipe_names(recipes), recipes, strict=True))
    ladders = {}
    for name, source in named.items():
        if isinstance(source, Fit):
            note = f"Its ladder is fitted afresh; nothing else of the fit of {source.model} carries over but its plan."
            hero = source.issued.hero if source.issued else source.ladder.hero
            source = replace(source.ladder, hero=hero, notes=(*source.ladder.notes, note))
        ladders[str(name)] = as_ladder(source, metric, perplexity)
    unwanted = [exclude] if isinstance(exclude, str) else list(exclude)
    known = {run for name, ladder in ladders.items() for own in ladder.plans.index for run in (own, f"{name}/{own}")}
    if unknown := [run for run in unwanted if run not in known]:
        raise InputError(f"No ladder has a run named {unknown[0]!r}. Give RUN, or RECIPE/RUN for one ladder's alone.")
    return {
        name: as_ladder(ladder, exclude=[run for run in ladder.plans.index if {run, f"{name}/{run}"} & set(unwanted)])
        for name, ladder in ladders.items()
    }


def merge(ladders: Mapping[str, Ladder]) -> Ladder:
    """All rungs in order, named RECIPE/RUN."""
    plans = pd.concat(
        ladder.plans.rename(index=lambda run, name=name: f"{name}/{run}") for name, ladder in ladders.items()
    )
    if plans.index.has_duplicates or plans.index.isin(list(ladders)).any():
        raise InputError("The names of the recipes and of their runs cannot be told apart. Give names without a /.")
    rows = pd.concat(
        ladder.checkpoints.assign(run=f"{name}/" + ladder.checkpoints["run"].astype(str))
        for name, ladder in ladders.items()
    )
    notes = tuple(f"{name}: {note}" for name, ladder in ladders.items() for note in ladder.notes)
    return Ladder(*complete_columns(plans, rows), metric=next(iter(ladders.values())).metric, notes=notes)


def joint_model(variant: Variant, ladders: Mapping[str, Ladder], merged: Ladder) -> JointModel:
    """A recipe's name also stands for runs of it that are to be predicted."""
    starts = np.cumsum([0, *(len(ladder.checkpoints) for ladder in ladders.values())])
    spikes: list[int] = []
    owners: dict[str, int] = {}
    for index, (name, ladder) in enumerate(ladders.items()):
        try:
            spikes += list(starts[index] + screened_model(variant, ladder).data.spikes)
        except InputError as problem:
            raise InputError(f"{name}: {problem}") from None
        owners |= dict.fromkeys([name, *(f"{name}/{run}" for run in ladder.plans.index)], index)
    return JointModel(variant, select_training_data(merged, spikes), owners)


def mismatches(ladders: Mapping[str, Ladder]) -> list[str]:
    """Where the ladders may not be measuring alike."""
    found = []
    if len(metrics := list(dict.fromkeys(ladder.metric for ladder in ladders.values()))) > 1:
        found.append(f"The ladders name their metric differently ({listed(metrics)}); it is taken to be the same one.")
    if len({sizing_of(ladder) == "params" for ladder in ladders.values()}) > 1:
        found.append(
            "Some ladders count their own FLOPs and others do not, so a difference in counting can pass for a "
            "speedup. Give every rung total_flops, or none."
        )
    if max(ladder.flops.min() for ladder in ladders.values()) > min(ladder.flops.max() for ladder in ladders.values()):
        found.append("The ladders share no range of compute, so even at ladder scale the speedup is extrapolated.")
    return found
