"""What the law misses, as a list of Gaussian terms in log loss. docs/model.md has the equations.

To add a term, write its kernel here, list it in `CORRELATED`, give its size a key in
`ErrorSettings`, and raise `REVISION`. Every kernel takes `Pairs` and gives `(len(a), len(b))`,
before the square of the term's scale.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from pydantic import Field

from bayes_forecast.model.features import TERM_FEATURES, USUAL_SLOPE, Points
from bayes_forecast.model.gaussian import differences, distances, matern_32, matern_52
from bayes_forecast.model.priors import Strict, Support, bound
from bayes_forecast.model.terms import usual_cost_of_repeats
from bayes_forecast.runs.columns import PLAN_COLUMNS

if TYPE_CHECKING:
    from bayes_forecast.model.training_data import TrainingData


class ErrorSettings(Strict):
    """The `[errors]` table of a variant file.

    Sizes are standard deviations in log loss, on a ladder of the usual slope.
    """

    kind: Literal["correlated", "independent"] = "correlated"
    law: float = Field(default=0.03, ge=0, description="the model discrepancy at one scale")
    reach: float = Field(
        default=6.0, gt=0, description="over how much log size and log tokens that changes"
    )
    shape: float = Field(default=0.01, ge=0, description="what the law misses of a curve's shape")
    shape_drift: float = Field(
        default=0.01, ge=0, description="how much that shape changes with scale"
    )
    size: float = Field(
        default=0.002, ge=0, description="what runs of one size share: their shape and tuning"
    )
    run: float = Field(
        default=0.0025, gt=0, description="a run's own offset: seeds, batch size, tuning"
    )
    high_loss: float = Field(
        default=0.045, ge=0, description="how much less rows far above the best loss count"
    )
    early: float = Field(
        default=0.4, ge=0, description="how much wider every term is near the start of a run"
    )
    far: float = Field(
        default=1.4, ge=0, description="how fast the surprise grows far beyond the ladder"
    )
    floor_drift: float = Field(
        default=0.0012,
        ge=0,
        description="how far heroes end below the law, per e-fold of compute beyond the ladder",
    )
    departure: float = Field(
        default=0.5, ge=0, description="the largest departure from the ladder; few come near it"
    )


# Judgement: added to a ladder's slope, since even a flat ladder is not exact.
FLAT_SLOPE = 0.005
# Chosen by backtest: how errors grow with that slope.
STEEPNESS_POWER = 0.6
# Judgement: the most by which errors widen at the start of a run. Log-normal errors that are any
# wider have a mean far above their median.
MOST_EARLY_FACTOR = 7.0
# Chosen by the tracking backtest: how far along a run the law's miss lasts.
ALONG_RUN_LENGTH = 2.0


@dataclass(frozen=True, eq=False)
class Pairs:
    """Every pair of a point of `a` and one of `b`, with the quantities that kernels share."""

    settings: ErrorSettings
    data: TrainingData
    a: Points
    b: Points
    same_ladder: np.ndarray | float = 1.0

    def outer(self, weight: Callable[[Points], np.ndarray]) -> np.ndarray:
        """Return weight(a) weight(b)ᵀ."""
        return np.outer(weight(self.a), weight(self.b))

    def distance(self, coordinates: Callable[[Points], list[np.ndarray]]) -> np.ndarray:
        """The Euclidean distance in these coordinates."""
        return distances(coordinates(self.a), coordinates(self.b))

    def early_factor(self, points: Points) -> np.ndarray:
        """Return 1 + early (1/f - 1)^¾: errors widen towards the start of a run."""
        unbounded = 1 + self.settings.early * (1 / points.progress - 1) ** 0.75
        most = max(MOST_EARLY_FACTOR / max(self.steepness, 1), 1)
        return np.minimum(unbounded, most)

    @property
    def steepness(self) -> float:
        """1 for a usual ladder. A law that has further to fall misses by more."""
        relative_slope = (self.data.scaling.slope + FLAT_SLOPE) / (USUAL_SLOPE + FLAT_SLOPE)
        return float(relative_slope**STEEPNESS_POWER)

    @cached_property
    def same_run(self) -> np.ndarray:
        names = np.concatenate([self.a.run, self.b.run]).astype(str)
        _, codes = np.unique(names, return_inverse=True)
        return codes[: len(self.a), None] == codes[len(self.a) :]

    @cached_property
    def progress_gap(self) -> np.ndarray:
        """The distance along a run in f + ¼ log f, which stretches its fast-changing start."""
        return self.distance(lambda x: [x.progress + 0.25 * np.log(x.progress)])

    @cached_property
    def across_scale(self) -> np.ndarray:
        """Matérn 5/2 in size and length, which carries the largest rungs' trend beyond them."""
        return matern_52(self.distance(_scale) / self.settings.reach)

    @cached_property
    def along_run(self) -> np.ndarray:
        """Half a level that is the same all along a run, and half a part that varies."""
        varying = matern_32(self.progress_gap / ALONG_RUN_LENGTH)
        return 0.5 + 0.5 * self.outer(self.early_factor) * varying


def _scale(points: Points) -> list[np.ndarray]:
    return [points.log_size, points.log_length]


# The model discrepancy, which rungs and heroes share.

# Judgements: the distances over which a curve's misfit changes, along the run and between shapes
# of schedule.
SHAPE_LENGTH = 0.6
SCHEDULE_LENGTH = 0.05
# Judgement: runs within about a tenth of each other in size have one shape.
SIZE_LENGTH = 0.1


def discrepancy_across_scale(pairs: Pairs) -> np.ndarray:
    """Every law is a little wrong. All rungs share that, so many rungs do not remove it."""
    return (pairs.steepness * pairs.settings.law) ** 2 * pairs.across_scale * pairs.along_run


def discrepancy_in_shape(pairs: Pairs) -> np.ndarray:
    """Runs on one schedule share what the law misses of their curve."""

    def weight(points: Points) -> np.ndarray:
        if pairs.data.scaling.has_curves:
            return pairs.early_factor(points)
        # Final losses say nothing of a shape, so it is measured from the end of the run.
        return pairs.early_factor(points) * 2 * np.sqrt(1 - points.progress)

    first = pairs.a.schedule_shape
    second = pairs.b.schedule_shape
    squares = np.add.outer((first**2).sum(axis=1), (second**2).sum(axis=1)) - 2 * first @ second.T
    like_schedule = np.exp(-squares / first.shape[1] / (2 * SCHEDULE_LENGTH**2))
    along = pairs.outer(weight) * matern_32(pairs.progress_gap / SHAPE_LENGTH)
    variance = pairs.settings.shape**2 + pairs.settings.shape_drift**2 * pairs.across_scale
    return pairs.steepness**2 * variance * along * like_schedule


def size_offset(pairs: Pairs) -> np.ndarray:
    """Runs of one size share a shape and its tuning, so they miss together."""
    same_size = np.exp(-0.5 * (differences(pairs.a.log_size, pairs.b.log_size) / SIZE_LENGTH) ** 2)
    return (pairs.steepness * pairs.settings.size) ** 2 * same_size * pairs.along_run


# What the plan's terms miss. Sizes and distances are judgements, made with the one study that
# backtests each term in view.

DROP_ERROR = 0.02  # for a rate that has just fallen from the peak to 0
BASE_RUN_ERROR = 0.0025
BASE_SIZE_LENGTH = 0.2
SPARSITY_ERROR = 0.005  # per e-fold of sparsity
SPARSITY_LENGTH = 5.0
REPEATS_ERROR = 0.5  # as a share of the usual cost of those repeats
REPEATS_LENGTH = 3.0
REPEATS_OWN_ERROR = 0.15  # the same, for one size and number of epochs alone
REPEATS_OWN_LENGTH = 0.5
MIX_EFFECTS = np.array([0.15, 0.04, 0.01])  # of its onset, log tokens and log share
MIX_DRIFT = 0.002  # per e-fold of the mix's share
MIX_LENGTH = 4.0


def fast_drop(pairs: Pairs) -> np.ndarray:
    """The law is least sure of what a fast drop in the learning rate gains."""
    return DROP_ERROR**2 * np.outer(pairs.a.lr_drop, pairs.b.lr_drop)


def base_run(pairs: Pairs) -> np.ndarray | float:
    """Variants of one run share its offset, so their agreement does not show that it is small."""
    if not pairs.data.scaling.has_variants:
        return 0.0
    return BASE_RUN_ERROR**2 * _same_base(pairs)


def _same_base(pairs: Pairs) -> np.ndarray:
    return matern_32(pairs.distance(lambda x: [x.log_size / BASE_SIZE_LENGTH, x.log_length]))


def sparsity_misfit(pairs: Pairs) -> np.ndarray | float:
    """In proportion to each run's distance from the ladder's sparsity."""
    weights = pairs.outer(lambda x: x.sparsity_own - x.sparsity_usual)
    if not weights.any():
        return 0.0
    distance = pairs.distance(lambda x: [x.log_size, x.log_tokens, x.sparsity_own])
    return SPARSITY_ERROR**2 * weights * matern_32(distance / SPARSITY_LENGTH)


def repeats_misfit(pairs: Pairs) -> np.ndarray | float:
    """In proportion to the cost of repeats, so that heavy repeats do not bend the base law."""
    if not (pairs.a.repeats_seen.any() and pairs.b.repeats_seen.any()):
        return 0.0
    epochs_gap = pairs.distance(lambda x: [np.log1p(x.repeats_planned)])
    shares = REPEATS_OWN_ERROR**2 * matern_32(epochs_gap / REPEATS_OWN_LENGTH) * _same_base(pairs)
    # Without rungs that repeat, the priors are wide already, and they keep the cost above 0.
    if pairs.data.scaling.has_repeats:
        distance = pairs.distance(
            lambda x: [x.log_size, x.repeats_log_unique, np.log1p(x.repeats_seen)]
        )
        shares += REPEATS_ERROR**2 * matern_32(distance / REPEATS_LENGTH)
    return pairs.outer(usual_cost_of_repeats) * shares


def learnt_mixes(pairs: Pairs) -> np.ndarray | float:
    """A mix that the rungs show has a linear effect, which is integrated out with the errors."""
    a = pairs.a
    b = pairs.b
    total: np.ndarray | float = 0.0
    for name in sorted(a.learnt_mixes.keys() & b.learnt_mixes.keys()):
        first = a.learnt_mixes[name]
        second = b.learnt_mixes[name]
        total += (first[:, :3] * MIX_EFFECTS**2) @ second[:, :3].T
        distance = distances(
            [a.log_size, a.log_tokens, first[:, 3]], [b.log_size, b.log_tokens, second[:, 3]]
        )
        drift = np.outer(first[:, 3], second[:, 3]) * matern_32(distance / MIX_LENGTH)
        total += MIX_DRIFT**2 * drift
    return total


def stated_mixes(pairs: Pairs) -> np.ndarray | float:
    """A mix that no rung shows has the range that the plan states."""
    total: np.ndarray | float = 0.0
    for name in sorted(pairs.a.stated_mixes.keys() & pairs.b.stated_mixes.keys()):
        total += np.outer(pairs.a.stated_mixes[name], pairs.b.stated_mixes[name])
    return total


# A run's own errors.

# Judgements: the share of a run's own variance that changes along it, and over what distance.
AUTOCORRELATED_SHARE = 0.3
AUTOCORRELATED_LENGTH = 0.5


def run_offset(pairs: Pairs) -> np.ndarray:
    """An offset and slow autocorrelated noise: checkpoints are not independent evidence."""
    slow = pairs.outer(pairs.early_factor) * np.exp(-pairs.progress_gap / AUTOCORRELATED_LENGTH)
    within = 1 - AUTOCORRELATED_SHARE + AUTOCORRELATED_SHARE * slow
    return pairs.settings.run**2 * within * pairs.same_run / (1 + pairs.b.merged_runs)


def evaluation_noise(pairs: Pairs) -> np.ndarray:
    """The scatter of checkpoints around their neighbours, as the ladder shows it."""
    points = pairs.a
    return pairs.data.scaling.noise**2 * pairs.early_factor(points) / (1 + points.merged_runs)


def independent_noise(pairs: Pairs) -> np.ndarray:
    """The one error that least squares assumes."""
    return pairs.settings.run**2 / (1 + pairs.a.merged_runs)


# Rungs that should count for less.

# Chosen by backtest: how the term grows with a row's loss, over what distance it changes, and the
# share of it that is one run's own.
HIGH_LOSS_POWER = 1.5
HIGH_LOSS_LENGTH = 1.5
HIGH_LOSS_OWN = 0.2
# Judgement: rows this close in every coordinate are averaged to size that term.
NEIGHBOURHOOD = 0.2
RIDGE = 1e-6
# Judgement: seeds and tuning explain this much log loss above a smaller, shorter run.
TOLERATED_EXCESS = 0.04
# Judgement: enough to free a failed rung even where the others' scatter is small.
OUTLIER_SPREAD = 3.0
# Judgement: features this close count as equal.
ALIKE = 0.05


def high_loss(pairs: Pairs) -> np.ndarray:
    """Rows far above the best loss are in another regime than the hero."""
    distance = pairs.distance(lambda x: [x.log_size, x.log_tokens])
    nearby = matern_32(distance / HIGH_LOSS_LENGTH)
    pattern = (1 - HIGH_LOSS_OWN) * nearby + HIGH_LOSS_OWN * _within_rung(pairs)
    spread = pairs.settings.high_loss * np.maximum(_smoothed_excess(pairs), 0) ** HIGH_LOSS_POWER
    return np.outer(spread, spread) * pattern


def failed_rung(pairs: Pairs) -> np.ndarray:
    """A diverged or mistuned rung must not bend the law."""
    spread = OUTLIER_SPREAD * outlier_excess(pairs)
    return np.outer(spread, spread) * _within_rung(pairs)


def outlier_excess(pairs: Pairs) -> np.ndarray:
    """The log loss by which each row is above two runs that had no more size, tokens or decay."""
    points = pairs.a

    def at_least(values: np.ndarray) -> np.ndarray:
        return differences(values, values) >= -ALIKE

    # Every built-in law puts a row at or below those that it outdoes in all of these.
    outdoes = (pairs.same_ladder == 1) & ~pairs.same_run
    for values in (points.log_size, points.log_tokens, points.log_area, -points.recent_lr):
        outdoes &= at_least(values)
    # A term, or a column that the user's law reads, may explain the rest.
    other_columns = [values for name, values in points.columns.items() if name not in PLAN_COLUMNS]
    for values in np.nan_to_num([*_term_features(points), *other_columns]):
        outdoes &= at_least(values) & at_least(-values)

    behind = np.where(outdoes, differences(pairs.data.excess, pairs.data.excess), 0.0)
    by_run = [behind[:, points.run == run].max(axis=1) for run in dict.fromkeys(points.run)]
    # It takes two other runs, or one that is too good to be true would discredit all larger ones.
    second_largest = np.sort([*by_run, np.zeros(len(points))], axis=0)[-2]
    return np.maximum(second_largest - TOLERATED_EXCESS, 0)


def _within_rung(pairs: Pairs) -> np.ndarray:
    """Five sixths smooth along one run, and one sixth independent."""
    correlation = (5 * matern_32(pairs.progress_gap) * pairs.same_run + np.eye(len(pairs.a))) / 6
    return correlation / (1 + pairs.a.merged_runs)


def _term_features(points: Points) -> list[np.ndarray]:
    """The features of the plan's terms that differ between these points."""
    features = [*points.table(TERM_FEATURES), *points.stated_mixes.values()]
    for mix in points.learnt_mixes.values():
        features.extend(mix.T)
    return [values for values in features if np.ptp(values) > 0]


def _smoothed_excess(pairs: Pairs) -> np.ndarray:
    """Each row's log loss above the lowest: a quadratic trend, plus its neighbours' mean residual.

    Sized by the rows' own losses, the high-loss term would fit their noise.
    """
    points = pairs.a
    excess = pairs.data.excess
    size = points.log_size
    tokens = points.log_tokens
    coordinates = [size, tokens, points.recent_lr, *map(np.arcsinh, _term_features(points))]
    quadratic = [size**2, size * tokens, tokens**2]
    design = np.column_stack([np.ones(len(points)), *coordinates, points.log_area, *quadratic])
    gram = design.T @ design + RIDGE * np.eye(design.shape[1])
    trend = design @ np.linalg.solve(gram, excess @ design)

    weights = np.exp(-0.5 * (distances(coordinates, coordinates) / NEIGHBOURHOOD) ** 2)
    weights *= pairs.same_ladder * (1 + points.merged_runs)
    return trend + weights @ (excess - trend) / weights.sum(axis=1)


# What only a hero can show.

# Chosen by backtest: a ladder that spans less than this in log compute leaves far more unseen.
# Judgement: none counts as spanning less than a doubling.
SHORT_SPAN = 1.6
SHORTEST_SPAN = np.log(2)
# Chosen by backtest: the least and the most by which a ladder's slope counts as unusual, and the
# power of the distance with which that matters.
LEAST_UNUSUAL = 0.008
MOST_UNUSUAL = 0.06
FAR_POWER = 3
# Judgements, with the tracking backtests in view: how much a departure stretches the curve for each
# e-fold before the end, how much it bends it, and how alike the runs of one plan are.
DEPARTURE_STRETCH = 0.07
DEPARTURE_BEND = 0.125
HERO_CORRELATION = 0.8
# Chosen by the tracking backtest: a hero's own slope, in log loss per e-fold of its run.
HERO_SLOPE = 0.005
# Learnt from real heroes' logs: the usual size of their autocorrelated noise, and its memory as a
# share of the run. Anything slower belongs to `run_offset`.
HERO_AUTOCORRELATED = 1e-3
HERO_MEMORY = 0.05


def surprise(pairs: Pairs) -> np.ndarray:
    """What no rung could show: a step off the ladder's sizes, and a bend far beyond them.

    The step is larger after a short ladder. The bend is in proportion to how unusual the ladder's
    slope is, since a steep or a flat ladder may keep its slope or return to the usual one.
    """
    rungs = pairs.data.points
    span = max(np.ptp(rungs.log_compute), SHORTEST_SPAN)
    step_size = pairs.steepness * (1 + (SHORT_SPAN / span) ** 3)
    unusual = min(np.hypot(pairs.data.scaling.slope - USUAL_SLOPE, LEAST_UNUSUAL), MOST_UNUSUAL)

    def spread(points: Points) -> np.ndarray:
        nearest = distances(_scale(points), _scale(rungs)).min(axis=1)
        step = step_size * np.sqrt(np.minimum(nearest, 1))
        bend = pairs.settings.far * unusual * pairs.data.beyond(points) ** FAR_POWER
        return np.hypot(step, bend)

    return pairs.outer(spread) * pairs.across_scale * pairs.along_run


def departure(pairs: Pairs) -> np.ndarray:
    """A hero may leave its ladder, as under another tokenizer: a level, a stretch and a bend."""
    stretch = pairs.outer(lambda x: DEPARTURE_STRETCH * np.log(x.progress))
    bend = DEPARTURE_BEND**2 * np.exp(-2 * differences(pairs.a.progress, pairs.b.progress) ** 2)
    return pairs.settings.departure**2 * (1 + stretch + bend) * _between_heroes(pairs)


def hero_slope(pairs: Pairs) -> np.ndarray:
    """A hero may fall faster or slower along its run than its rungs did."""
    slopes = pairs.outer(lambda x: np.log(x.progress))
    return (pairs.steepness * HERO_SLOPE) ** 2 * slopes * _between_heroes(pairs)


def hero_drop(pairs: Pairs) -> np.ndarray:
    """A fast drop in the learning rate may gain a hero more or less than it did its rungs."""
    return fast_drop(pairs) * _between_heroes(pairs)


def _between_heroes(pairs: Pairs) -> np.ndarray:
    return np.where(pairs.same_run, 1, HERO_CORRELATION)


def hero_autocorrelation(pairs: Pairs) -> np.ndarray:
    """Noise that lasts a few evaluations, which the rungs' few rows cannot show."""
    gap = np.abs(differences(pairs.a.progress, pairs.b.progress))
    return HERO_AUTOCORRELATED**2 * np.exp(-gap / HERO_MEMORY) * pairs.same_run


@dataclass(frozen=True)
class ErrorTerm:
    """One Gaussian term of the error model.

    Attributes
    ----------
    kernel : callable
        From `Pairs` to their covariance, or to a variance for each point if it is `noise`.
    scale : str
        What multiplies it: a sampled parameter, or one of `HERO_SCALES`. Only the terms under
        `law_scale` tie heroes to rungs.
    on : {"all", "rungs", "heroes"}
    part : {"trend", "run", "noise"}
        Whether it belongs to a recipe's typical run, to one run's curve, or to one evaluation.
    """

    kernel: Callable[[Pairs], np.ndarray | float]
    scale: str
    on: Literal["all", "rungs", "heroes"] = "all"
    part: Literal["trend", "run", "noise"] = "trend"


class HeroScale(NamedTuple):
    """The prior of a scale that no rung informs: normal on the log or the logit scale."""

    support: Support
    mu: float
    sigma: float

    def at(self, scores: np.ndarray) -> np.ndarray:
        """The scale at these standard normal scores."""
        return bound(self.support, self.mu + self.sigma * scores)


# No sampler needs these. They are judgements, made with the tracking backtests in view. At the
# default size, 5% of heroes depart by a scale of over 1%, 2.5% by over 5% and 1.3% by over 15%.
HERO_SCALES = {
    "departure": HeroScale("share", mu=-12.0, sigma=5.0),
    "hero_slope": HeroScale("positive", mu=0.0, sigma=0.7),
    "hero_drop": HeroScale("positive", mu=0.0, sigma=0.5),
    "hero_autocorrelation": HeroScale("positive", mu=0.0, sigma=1.0),
    "hero_noise": HeroScale("positive", mu=0.0, sigma=1.0),
    "stated": HeroScale("positive", mu=0.0, sigma=0.0),
}

_PLAN_TERMS = (
    ErrorTerm(base_run, "law_scale"),
    ErrorTerm(sparsity_misfit, "law_scale"),
    ErrorTerm(repeats_misfit, "law_scale"),
    ErrorTerm(learnt_mixes, "law_scale"),
    ErrorTerm(stated_mixes, "stated", on="heroes"),
)
_HERO_TERMS = (
    ErrorTerm(departure, "departure", on="heroes", part="run"),
    ErrorTerm(hero_slope, "hero_slope", on="heroes", part="run"),
    ErrorTerm(hero_drop, "hero_drop", on="heroes", part="run"),
    ErrorTerm(hero_autocorrelation, "hero_autocorrelation", on="heroes", part="run"),
    ErrorTerm(evaluation_noise, "hero_noise", on="heroes", part="noise"),
)
CORRELATED = (
    ErrorTerm(discrepancy_across_scale, "law_scale"),
    ErrorTerm(discrepancy_in_shape, "law_scale"),
    ErrorTerm(size_offset, "law_scale", part="run"),
    ErrorTerm(fast_drop, "law_scale"),
    ErrorTerm(run_offset, "run_scale", part="run"),
    ErrorTerm(evaluation_noise, "run_scale", on="rungs", part="noise"),
    ErrorTerm(high_loss, "run_scale", on="rungs"),
    ErrorTerm(failed_rung, "run_scale", on="rungs", part="run"),
    ErrorTerm(surprise, "surprise", on="heroes"),
    *_PLAN_TERMS,
    *_HERO_TERMS,
)
INDEPENDENT = (ErrorTerm(independent_noise, "run_scale", part="noise"), *_PLAN_TERMS, *_HERO_TERMS)
