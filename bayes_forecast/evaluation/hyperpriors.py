"""Learn a variant's constants from finished ladders: the narrowest forecasts that still hold.

With θ the constants' steps from the start, in standard deviations of their normal hyperpriors,

    cost(θ) = |θ|² / 2 + Σ_families score + Σ_groups families × (shortfall of coverage)²

where each of the last two has a weight. The groups are the cuts of a ladder and the bands of
distance. Forecasts are first emulated as a function of θ, without any outcome, so that leaving a
family out is exact and cheap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy import optimize, special

from bayes_forecast.evaluation.cases import Case
from bayes_forecast.evaluation.scores import EARLIEST_SCORED, distance_band
from bayes_forecast.inference.laplace import fit_laplace, laplace_forecast
from bayes_forecast.inference.screening import screened_model
from bayes_forecast.model.features import Points, points_of
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Support, bound, unbound
from bayes_forecast.model.variants import Variant, kinds_of, validated

# The hyperpriors' standard deviations, all judgements. A centre moves on the logit or log scale,
# and the others are log factors.
CENTRES = {"floor_share": 0.15, "exponents": 0.1, "coupling": 0.2, "surprise": 0.4}
WIDTHS = {"floor_share": 0.25, "exponents": 0.25}
SIZES = {"law": 0.3, "size": 0.4, "run": 0.3, "high_loss": 0.4, "far": 0.4, "floor_drift": 0.4}
# Judgement: the standard deviations that a constant may move. The emulator does not hold beyond.
FARTHEST = 2.0
# Judgements: what one family's score, in percent, and a squared shortfall of coverage weigh against
# the hyperpriors, so that one family moves the constants a little and twenty decide.
SCORE_WEIGHT = 2.5
COVERAGE_WEIGHT = 25.0
# Judgement: the score hardly changes with the width near its best, so narrowness breaks the tie.
WIDTH_WEIGHT = 0.03
# Judgement: beyond this, a score counts as its log, so that one wild case cannot rule.
WILD_SCORE = 10.0
# Judgement: the share of every group that the 90% interval should hold. Each group has only a dozen
# families or two, so less than 90% is within chance.
LEAST_COVERAGE = 0.87
# Learnt: how much wider sampled intervals are than the Laplace approximation's, on real ladders.
SAMPLED_WIDENING = 1.08
# Judgement: whole ladders are what users have, so they count for more than their cuts.
CUT_WEIGHTS = {"all": 1.0, "far": 0.2, "next": 0.3}
# The optimiser needs smooth corners: at an interval's end as a share of its half-width, and of the
# pinball loss in log loss.
SOFT_EDGE = 0.06
SOFT_CORNER = 1e-3
LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
MOST_CHECKPOINTS = 8  # of a hero run, whose checkpoints miss together
MOST_RUNS = 30
DIGITS = 3


@dataclass(frozen=True)
class Constant:
    """The centre or the width of the priors with these names, or the size of an error term."""

    part: Literal["centre", "width", "size"]
    names: tuple[str, ...]
    spread: float


def constants_of(variant: Variant) -> list[Constant]:
    """What can be learnt. A pinned value or a PyMC distribution is the user's, and stays."""
    constants = []
    for key, spread in CENTRES.items():
        constants.append(Constant("centre", _ranges_named(variant, key), spread))
    for key, spread in WIDTHS.items():
        constants.append(Constant("width", _ranges_named(variant, key), spread))
    for name, spread in SIZES.items():
        if getattr(variant.errors, name):
            constants.append(Constant("size", (name,), spread))
    return [constant for constant in constants if constant.names]


def _ranges_named(variant: Variant, key: str) -> tuple[str, ...]:
    """The priors that a key of `CENTRES` or `WIDTHS` stands for, where they are ranges."""
    kinds = kinds_of(variant)
    if key == "exponents":
        names = [name for name, support in kinds.items() if support == "exponent"]
    elif key == "floor_share" and variant.floor is not None:
        names = []
    else:
        names = [key] if key in kinds else []
    return tuple(name for name in names if variant.priors[name].range)


def moved(variant: Variant, steps: np.ndarray) -> Variant:
    """The variant with each constant moved by so many of its hyperprior's standard deviations."""
    settings = variant.model_dump()
    kinds = kinds_of(variant)
    for constant, step in zip(constants_of(variant), steps, strict=True):
        change = step * constant.spread
        for name in constant.names:
            if constant.part == "size":
                settings["errors"][name] = _rounded(settings["errors"][name] * np.exp(change))
            else:
                prior = settings["priors"][name]
                prior["range"] = _moved_range(prior["range"], kinds[name], constant.part, change)
    return validated(settings, f"Model {variant.name!r}")


def _moved_range(
    ends: Sequence[float], support: Support, part: str, change: float
) -> Sequence[float]:
    unbounded = unbound(support, np.array(ends))
    if part == "centre":
        unbounded = unbounded + change
    else:
        unbounded = unbounded.mean() + (unbounded - unbounded.mean()) * np.exp(change)
    low, high = (_rounded(end) for end in bound(support, unbounded))
    survives_rounding = low < high and (support != "share" or high < 1)
    return (low, high) if survives_rounding else ends


def _rounded(value: float) -> float:
    return float(f"{value:.{DIGITS}g}")


def quick_forecast(model: LadderModel, points: Points) -> np.ndarray:
    """The median log loss, and the logs of the 50% and 90% half-widths, as `(3, points)`."""
    forecast = laplace_forecast(model, fit_laplace(model), points)
    half_widths = [forecast.quantile(level) - forecast.median for level in (0.75, 0.95)]
    return np.array([forecast.median, *np.log(half_widths)])


@dataclass(frozen=True, eq=False)
class Emulator:
    """One case's `quick_forecast`, as a function of the constants' steps.

    Attributes
    ----------
    case : Case
    cut : str
        Which of `cuts_of` the case is.
    at_start : (3, checkpoints)
    slopes, bends : (3, checkpoints, constants)
    rows : (checkpoints,)
        Positions among the hero's.
    """

    case: Case
    cut: str
    at_start: np.ndarray
    slopes: np.ndarray
    bends: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, variant: Variant, case: Case, cut: str = "all") -> "Emulator":
        """Fit at the start, and one standard deviation to either side for each constant."""
        start = screened_model(variant, case.ladder)
        rows = scored_rows(case)
        points = points_of(start.data.scaling, case.hero, rows)

        def forecast_at(steps: np.ndarray) -> np.ndarray:
            model = LadderModel(moved(variant, steps), start.data)
            if model.variant.errors == variant.errors:
                model = model.with_errors(start.errors)
            return quick_forecast(model, points)

        steps = np.eye(len(constants_of(variant)))
        middle = quick_forecast(start, points)
        up = np.stack([forecast_at(step) for step in steps], axis=-1)
        down = np.stack([forecast_at(-step) for step in steps], axis=-1)
        return cls(case, cut, middle, (up - down) / 2, (up + down) / 2 - middle[..., None], rows)


def scored_rows(case: Case) -> np.ndarray:
    """A few evenly spaced checkpoints of a few of the heroes; none if all are too early."""
    scored = np.flatnonzero(case.hero.progress >= EARLIEST_SCORED)
    owner = case.hero.run_index[scored]
    rows = []
    for run in _evenly(np.unique(owner), MOST_RUNS):
        rows += _evenly(scored[owner == run], MOST_CHECKPOINTS)
    return np.array(rows, dtype=int)


def _evenly(values: np.ndarray, most: int) -> list[int]:
    if not len(values):
        return []
    return [part[len(part) // 2] for part in np.array_split(values, min(len(values), most))]


def learn(emulators: Sequence[Emulator], left_out: str | None = None) -> np.ndarray:
    """The constants' steps that minimise the cost, without the family that is `left_out`."""
    steps = np.zeros(emulators[0].slopes.shape[-1])
    kept = [each for each in emulators if each.case.family != left_out]
    if not kept:
        return steps
    at_start = np.concatenate([each.at_start for each in kept], axis=1)
    slopes = np.concatenate([each.slopes for each in kept], axis=1)
    bends = np.concatenate([each.bends for each in kept], axis=1)
    table = pd.concat([_checkpoints(each) for each in kept], ignore_index=True)
    outcomes = table["log_loss"].to_numpy()

    by_cut = {cut: _family_weights(table, table["cut"] == cut) for cut in CUT_WEIGHTS}
    score_weights = sum(CUT_WEIGHTS[cut] * weights for cut, weights in by_cut.items())
    by_band = [_family_weights(table, table["band"] == band) for band in table["band"].unique()]
    groups = np.array([weights for weights in (*by_cut.values(), *by_band) if weights.any()])
    families = groups.sum(axis=1)

    def cost(steps: np.ndarray) -> float:
        # Through the three fitted points like a parabola, but straight far outside them.
        median, *log_widths = at_start + slopes @ steps + bends @ (np.sqrt(1 + 3 * steps**2) - 1)
        half_50, half_90 = SAMPLED_WIDENING * np.exp(log_widths)
        offsets = np.array([-half_90, -half_50, 0 * median, half_50, half_90])
        miss = outcomes - median - offsets
        pinball = (LEVELS[:, None] - 0.5) * miss + 0.5 * np.hypot(miss, SOFT_CORNER)
        score = WILD_SCORE * np.log1p(200 * pinball.mean(axis=0) / WILD_SCORE)
        score += WIDTH_WEIGHT * 200 * half_90
        inside = special.expit((1 - np.abs(outcomes - median) / half_90) / SOFT_EDGE)
        shortfall = np.maximum(LEAST_COVERAGE - groups @ inside / families, 0)
        return float(
            steps @ steps / 2
            + SCORE_WEIGHT * score_weights @ score
            + COVERAGE_WEIGHT * families @ shortfall**2
        )

    bounds = optimize.Bounds(-FARTHEST, FARTHEST)
    return optimize.minimize(cost, steps, bounds=bounds, tol=1e-10).x


def _checkpoints(emulator: Emulator) -> pd.DataFrame:
    """A row for each scored checkpoint: whose it is, its outcome, and its band of distance."""
    case = emulator.case
    run = case.hero.run_index[emulator.rows]
    multiple = case.hero.flops.to_numpy()[run] / case.ladder.flops.max()
    return pd.DataFrame(
        {
            "family": case.family,
            "case": case.name,
            "cut": emulator.cut,
            "run": run,
            "log_loss": np.log(case.outcomes[emulator.rows]),
            "band": distance_band(pd.Series(multiple)).astype(str),
        }
    )


def _family_weights(table: pd.DataFrame, chosen: pd.Series) -> np.ndarray:
    """Weights that add up to 1 for each family among the chosen rows, even over cases and runs."""
    rows = table[chosen]
    checkpoints = rows.groupby(["case", "run"])["run"].transform("size")
    runs = rows.groupby("case")["run"].transform("nunique")
    cases = rows.groupby("family")["case"].transform("nunique")
    return (1 / (checkpoints * runs * cases)).reindex(table.index, fill_value=0.0).to_numpy()
