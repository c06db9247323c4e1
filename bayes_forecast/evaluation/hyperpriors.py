"""Learn a variant's constants from finished ladders: the posterior mode of a hierarchical model of the heroes.

Each constant has a normal hyperprior around its starting value, and each family is one observation. Forecasts are
first emulated as a function of the constants, without any outcome, so that leaving a family out is exact and cheap.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, stats

from bayes_forecast.errors import InputError
from bayes_forecast.evaluation.cases import Case
from bayes_forecast.evaluation.scores import EARLIEST_SCORED
from bayes_forecast.inference.laplace import fit_laplace, laplace_forecast
from bayes_forecast.inference.screening import screened_model
from bayes_forecast.model.features import Points, points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import bound, unbound
from bayes_forecast.model.variants import Variant, kinds_of, validated

# The hyperpriors' standard deviations. A centre moves on the logit or log scale; the others are log factors.
CENTRES = {"floor_share": 0.2, "exponents": 0.1, "coupling": 0.2, "unseen": 0.4}
WIDTHS = {"floor_share": 0.2, "exponents": 0.2}
ERRORS = {"law": 0.4, "high_loss": 0.4, "run": 0.3}
FARTHEST = 2.0  # standard deviations that a constant may move: the emulator does not hold beyond
MISSES = stats.t(
    6
)  # a hero's miss over its forecast's spread; heavy tails keep one odd family from ruling
MOST_CHECKPOINTS = 12  # of a hero run, whose checkpoints miss together
SCALE_DRAWS = 128
DIGITS = 3


@dataclass(frozen=True)
class Constant:
    """The `part` "centre" or "width" of the priors with these names, or the "size" of an error term."""

    part: str
    names: tuple[str, ...]
    spread: float


def constants_of(variant: Variant) -> list[Constant]:
    """What can be learnt. A pinned value or a PyMC distribution is the user's, and stays."""
    kinds = kinds_of(variant)
    groups = {
        "exponents": [name for name, kind in kinds.items() if kind == "exponent"],
        "floor_share": ["floor_share"] * (variant.floor is None),
        "unseen": ["surprise"],
    }
    constants = [
        Constant(
            part,
            tuple(n for n in groups.get(key, [key]) if n in kinds and variant.priors[n].range),
            spread,
        )
        for part, table in {"centre": CENTRES, "width": WIDTHS}.items()
        for key, spread in table.items()
    ]
    sizes = [
        Constant("size", (name,), spread)
        for name, spread in ERRORS.items()
        if getattr(variant.errors, name, 0)
    ]
    return [constant for constant in constants if constant.names] + sizes


def moved(variant: Variant, steps: np.ndarray) -> Variant:
    """With each constant moved by so many of its hyperprior's standard deviations."""
    settings, kinds = variant.model_dump(), kinds_of(variant)
    for constant, step in zip(constants_of(variant), steps, strict=True):
        change = step * constant.spread
        for name in constant.names:
            if constant.part == "size":
                settings["errors"][name] = _rounded(settings["errors"][name] * np.exp(change))
                continue
            prior = settings["priors"][name]
            ends = unbound(kinds[name], np.array(prior["range"]))
            ends = (
                ends + change
                if constant.part == "centre"
                else ends.mean() + (ends - ends.mean()) * np.exp(change)
            )
            rounded = [_rounded(end) for end in bound(kinds[name], ends)]
            if rounded[0] < rounded[1] and (kinds[name] != "share" or rounded[1] < 1):
                prior["range"] = rounded
    return validated(settings, f"Model {variant.name!r}")


@dataclass(frozen=True, eq=False)
class Emulator:
    """One case's forecasts, as the median log loss and the log of its spread, by checkpoint."""

    case: Case
    at_start: np.ndarray  # by figure and checkpoint
    slopes: np.ndarray  # by figure, checkpoint and constant
    bends: np.ndarray
    rows: np.ndarray  # of the hero's checkpoints
    weights: np.ndarray  # every run has an equal share, and they add up to 1

    @classmethod
    def of(cls, variant: Variant, case: Case) -> "Emulator":
        """Fit the ladder at the start, and one standard deviation to either side for each constant."""
        data, (rows, weights) = screened_model(variant, case.ladder).data, _scored_rows(case)
        points, count = points_of(data.scaling, case.hero, rows), len(constants_of(variant))
        start = LadderModel(variant, data)

        def at(steps: np.ndarray) -> np.ndarray:
            model = LadderModel(moved(variant, steps), data)
            return quick_forecast(
                model.with_errors(start.errors)
                if model.variant.errors == variant.errors
                else model,
                points,
            )

        middle = quick_forecast(start, points)
        up, down = (
            np.stack([at(sign * step) for step in np.eye(count)], axis=-1) for sign in (1, -1)
        )
        return cls(
            case, middle, (up - down) / 2, (up + down) / 2 - middle[..., None], rows, weights
        )


def learner(emulators: Sequence[Emulator]) -> Callable[[str | None], np.ndarray]:
    """A function that gives the constants' steps, learnt without the family that it is given."""
    at_start, slopes, bends = (
        np.concatenate([getattr(each, name) for each in emulators], axis=1)
        for name in ("at_start", "slopes", "bends")
    )
    families = [each.case.family for each in emulators]
    family = np.repeat(families, [len(each.rows) for each in emulators])
    outcomes = np.log(np.concatenate([each.case.outcomes[each.rows] for each in emulators]))
    weights = np.concatenate(
        [each.weights / families.count(each.case.family) for each in emulators]
    )

    def cost(steps: np.ndarray, kept: np.ndarray) -> float:
        # Through the three fitted points like a parabola, but straight far outside them.
        median, log_spread = at_start + slopes @ steps + bends @ (np.sqrt(1 + 3 * steps**2) - 1)
        log_density = MISSES.logpdf((outcomes - median) / np.exp(log_spread)) - log_spread
        return float(steps @ steps / 2 - weights[kept] @ log_density[kept])

    start, bounds = np.zeros(slopes.shape[-1]), optimize.Bounds(-FARTHEST, FARTHEST)
    return lambda left_out: (
        optimize.minimize(cost, start, args=(family != left_out,), bounds=bounds, tol=1e-10).x
    )


def quick_forecast(model: LadderModel, points: Points) -> np.ndarray:
    """From the linearised Laplace fit, with the spread at which `MISSES` has the forecast's 90% interval."""
    forecast = laplace_forecast(model, fit_laplace(model), points)
    spread = (forecast.quantile(0.95) - forecast.median) / MISSES.ppf(0.95)
    return np.array([forecast.median, np.log(spread)])


def _scored_rows(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """A few evenly spaced checkpoints of each hero run, and their weights."""
    scored, owner, runs = (
        np.flatnonzero(case.hero.progress >= EARLIEST_SCORED),
        case.hero.run_index,
        [],
    )
    if not len(scored):
        raise InputError(
            f"The heroes of {case.name!r} have no loss past the first tenth of their run.",
            "no_outcomes",
        )
    for run in np.unique(owner[scored]):
        rows = scored[owner[scored] == run]
        runs.append(
            [
                part[len(part) // 2]
                for part in np.array_split(rows, min(len(rows), MOST_CHECKPOINTS))
            ]
        )
    return np.concatenate(runs), np.concatenate(
        [np.full(len(rows), 1 / len(rows) / len(runs)) for rows in runs]
    )


def _rounded(value: float) -> float:
    return float(f"{value:.{DIGITS}g}")
