"""Fit a model variant to a ladder."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from bayes_forecast.errors import InputError
from bayes_forecast.model.catalogue import ModelSource, load_model
from bayes_forecast.model.variant import PriorSetting, Variant
from bayes_forecast.posterior.fit import DEFAULT_SEED, Fit
from bayes_forecast.posterior.pilot import screened_problem
from bayes_forecast.readers import Source, read_ladder
from bayes_forecast.runs.runset import Ladder
from bayes_forecast.threads import single_threaded

LadderSource = Source | Ladder
FEWEST_DRAWS = 10


def fit(
    ladder: LadderSource,
    *,
    model: ModelSource = "default",
    priors: Mapping[str, PriorSetting] | None = None,
    floor: float | None = None,
    exclude: Iterable[str] = (),
    metric: str | None = None,
    perplexity: bool = False,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
) -> Fit:
    """Fit a ladder, given as a path, a DataFrame or the result of `read_ladder`.

    `priors` replaces any of the model's by name: a number pins one, and a pair is its 90% range. `floor` pins
    the floor, in the unit of the loss. `exclude` names runs to leave out. `draws` is per chain; by default
    the sampler draws until its result can be trusted.
    """
    variant = load_model(model).with_priors(priors, floor=floor)
    return fit_variant(variant, as_ladder(ladder, metric, perplexity, exclude), seed, draws)


def check_sampling(seed: int, draws: int | None) -> None:
    if not 0 <= seed < 2**63:
        raise InputError(f"The seed is {seed}. Give a whole number from 0 to 2^63 - 1.")
    if draws is not None and draws < FEWEST_DRAWS:
        raise InputError(f"{draws} draws a chain are too few to check. Give at least {FEWEST_DRAWS}.")


def fit_variant(variant: Variant, ladder: Ladder, seed: int = DEFAULT_SEED, draws: int | None = None) -> Fit:
    check_sampling(seed, draws)
    with single_threaded():
        problem = screened_problem(variant, ladder)
    from bayes_forecast.inference.fitting import sample_member

    return Fit(ladder, (sample_member(problem, seed=seed, draws=draws),), seed=seed)


def as_ladder(
    source: LadderSource, metric: str | None = None, perplexity: bool = False, exclude: Iterable[str] = ()
) -> Ladder:
    """Read the source unless it has been read, and leave out the excluded runs."""
    if not isinstance(source, Ladder):
        source = read_ladder(source, metric=metric, perplexity=perplexity)
    elif perplexity or metric not in (None, source.metric):
        raise InputError("This ladder has been read already. Give metric and perplexity to read_ladder instead.")
    if names := [exclude] if isinstance(exclude, str) else list(exclude):
        if len(source.plans.index.difference(names)) < 2:
            raise InputError("That leaves fewer than two rungs. Exclude fewer runs.")
        source = replace(source.without(names), notes=(*source.notes, f"Excluded on request: {', '.join(names)}."))
    return source
