"""Joint draws of heroes' loss curves, given whatever has been read of them.

Curves are drawn at knots, in this order: the runs' ends, their readings, their checkpoints, and any
other places. A draw does not depend on the knots after it. So the forecast of a run's end is the
same whichever checkpoints are asked for, and tracking without readings repeats the forecast.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Protocol, Self

import numpy as np

from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.features import Points, Scaling
from bayes_forecast.model.link import Link
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.prediction.conditioning import (
    SETTINGS,
    Moments,
    Observed,
    correct,
    free_scales,
    normalised,
    weigh_scales,
)
from bayes_forecast.prediction.run_plan import RunPlan, plans_of
from bayes_forecast.runs.runset import RunSet

DRAWS = 4000
MOMENT_DRAWS = 500  # a judgement: enough for the mean and covariance of the law
# A judgement: the work grows with the cube of the knots, and a curve is smooth between them.
KNOTS_IN_ALL = 600
FEWEST_KNOTS = 25
MOST_KNOTS = 200
CHECKPOINTS_AT_ONCE = 200  # a judgement: it keeps the temporary arrays small
# Each use of random numbers has a stream of its own.
CURVES, READINGS, EFFECTS, EVALUATIONS, PERSISTENCE = range(5)

_nothing = partial(np.empty, 0)


class Mixture(Protocol):
    """What prediction needs of a fit."""

    @property
    def weighted(self) -> list[tuple[Posterior, float]]: ...

    @property
    def seed(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Readings:
    """What has been measured of one run.

    Attributes
    ----------
    progress, log_loss : (readings,)
    counts : (readings,)
        How many evaluations each is the mean of.
    effects : (readings, effects)
        What each effect of unknown size, such as an event, adds at one prior standard deviation.
    """

    progress: np.ndarray = field(default_factory=_nothing)
    log_loss: np.ndarray = field(default_factory=_nothing)
    counts: np.ndarray = field(default_factory=_nothing)
    effects: np.ndarray = field(default_factory=partial(np.empty, (0, 0)))


@dataclass(frozen=True, eq=False)
class Hero:
    """A run to predict: at its end, its `checkpoints` and `other_places`, all as shares of it."""

    plan: RunPlan
    readings: Readings = field(default_factory=Readings)
    checkpoints: np.ndarray = field(default_factory=_nothing)
    other_places: np.ndarray = field(default_factory=_nothing)


@dataclass(frozen=True, eq=False)
class Component:
    """One variant of a fit, with its weight and the `(SETTINGS,)` scales that readings gave it."""

    posterior: Posterior
    weight: float
    scales: dict[str, np.ndarray] = field(default_factory=dict)
    has_seen_readings: bool = False  # the posterior was sampled with them among its data

    def predict(self, points: Points, count: int) -> Predictive:
        """Draw i has the setting i modulo `SETTINGS`, or else its scales from their priors."""
        scales = {name: np.resize(values, count) for name, values in self.scales.items()}
        return Predictive(self.posterior.model, {**self.posterior.draws(count), **scales}, points)


@dataclass(frozen=True, eq=False)
class History:
    """How a run's end, and then the size of each of its effects, moved with its readings."""

    before: np.ndarray  # (draws, followed)
    innovations: np.ndarray  # (draws, readings of all runs)
    gains: np.ndarray  # (settings, readings of all runs, followed)
    settings: np.ndarray  # (draws,)
    own: np.ndarray  # the positions of this run's readings

    def path(self, followed: int) -> np.ndarray:
        """The draws after each of the run's readings, as `(draws, readings)`."""
        steps = self.innovations * self.gains[self.settings, :, followed]
        return self.before[:, [followed]] + np.cumsum(steps, axis=1)[:, self.own]


@dataclass(frozen=True, eq=False)
class Curves:
    """One run's draws. `link.log_loss` takes latent values to log loss.

    Attributes
    ----------
    knots : (knots,)
        Shares of the run, in order.
    latent : (draws, knots)
        The curve, without evaluation noise or effects.
    noise : (draws, knots)
        The standard deviation of one evaluation.
    expected : (knots,)
        The latent mean before any reading.
    sizes : (draws, effects)
        In prior standard deviations.
    """

    knots: np.ndarray
    latent: np.ndarray
    noise: np.ndarray
    expected: np.ndarray
    sizes: np.ndarray
    history: History
    link: Link
    seed: int
    number: int  # of the run, which keeps its random numbers apart from other runs'

    def latent_at(self, progress: np.ndarray) -> np.ndarray:
        """The curve, as `(draws, points)`."""
        return interpolated(self.latent, self.knots, progress)

    def noise_scores(self, progress: np.ndarray) -> np.ndarray:
        """Standard normal draws for the evaluation noise, as `(draws, points)`."""
        return evaluation_scores(self.seed, self.number, progress, len(self.latent))

    def loss(self, latent: np.ndarray) -> np.ndarray:
        """Latent values in the unit of the loss."""
        return np.exp(self.link.log_loss(latent))


def sample_heroes(
    fit: Mixture, runs: RunSet, count: int = DRAWS, seen: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Joint draws of fully planned runs at their checkpoints. The fit's seed fixes them.

    Parameters
    ----------
    fit : Fit
    runs : RunSet
    count : int
    seen : (checkpoints,), optional
        Measured losses to condition on, NaN where there is none.

    Returns
    -------
    curve, loss : (draws, checkpoints)
        The loss without evaluation noise, and as it will be measured.
    """
    progress = runs.progress
    owner = runs.run_index
    log_loss = np.full(len(progress), np.nan) if seen is None else np.log(seen)
    heroes = []
    for index, plan in enumerate(plans_of(runs, scaling_of(fit).sizing)):
        read = np.flatnonzero((owner == index) & np.isfinite(log_loss))
        no_effects = np.empty((len(read), 0))
        readings = Readings(progress[read], log_loss[read], np.ones(len(read)), no_effects)
        heroes.append(Hero(plan, readings, progress[owner == index]))

    # A checkpoint's draws lie together in memory, since they are filled and sorted together.
    curve = np.empty((count, len(progress)), order="F")
    loss = np.empty((count, len(progress)), order="F")
    for index, curves in enumerate(predict(weigh(fit, heroes), heroes, fit.seed, count)):
        own = np.flatnonzero(owner == index)
        for some in np.split(own, range(CHECKPOINTS_AT_ONCE, len(own), CHECKPOINTS_AT_ONCE)):
            latent = curves.latent_at(progress[some])
            curve[:, some] = curves.loss(latent)
            noise = interpolated(curves.noise, curves.knots, progress[some])
            latent += noise * curves.noise_scores(progress[some])
            loss[:, some] = curves.loss(latent)
    return curve, loss


def scaling_of(fit: Mixture) -> Scaling:
    """The scaling of the fit's heaviest variant."""
    return fit.weighted[0][0].model.data.scaling


def weigh(fit: Mixture, heroes: Sequence[Hero]) -> list[Component]:
    """What the readings say of each variant's weight, and of the scales that only heroes show."""
    if not any(len(hero.readings.progress) for hero in heroes):
        return [Component(posterior, weight) for posterior, weight in fit.weighted]
    components = []
    log_weights = []
    for posterior, weight in fit.weighted:
        predictive, observed = at_readings(posterior, heroes)
        priors = free_scales(posterior.predict(predictive.points, DRAWS))
        moments = Moments.of(predictive, list(priors), observed, targets=np.empty(0, int))
        scales, log_evidence = weigh_scales(moments, observed.latent, priors)
        components.append(Component(posterior, weight, scales))
        log_weights.append(np.log(weight) + log_evidence)
    weights = normalised(np.array(log_weights)).tolist()
    return [replace(one, weight=weight) for one, weight in zip(components, weights, strict=True)]


def at_readings(posterior: Posterior, heroes: Sequence[Hero]) -> tuple[Predictive, Observed]:
    """One variant's predictive distribution at the readings alone, run after run."""
    scaling = posterior.model.data.scaling
    read = [hero for hero in heroes if len(hero.readings.progress)]
    points = Points.join([hero.plan.points_at(scaling, hero.readings.progress) for hero in read])
    observed = _observed(heroes, np.arange(len(points)), _link(posterior, heroes))
    return posterior.predict(points, MOMENT_DRAWS), observed


def predict(
    components: Sequence[Component], heroes: Sequence[Hero], seed: int, count: int = DRAWS
) -> list[Curves]:
    """Each hero's curves, given the readings of all. The `components` come from `weigh`."""
    return PriorDraws.of(components, heroes, seed, count).given_readings(range(len(heroes)))


@dataclass(frozen=True, eq=False)
class PriorDraws:
    """Joint draws of the heroes' curves, before they are corrected by any reading.

    Heroes of one name are alternative plans of one run, and share its errors.
    """

    heroes: Sequence[Hero]
    knots: list[np.ndarray]  # by hero: shares of its run, in order
    columns: list[np.ndarray]  # by hero: its knots' positions among the points
    parts: list[tuple[Component, Predictive]]  # each has its share of the draws, in turn
    latent: np.ndarray  # (draws, points)
    seed: int

    @classmethod
    def of(
        cls, components: Sequence[Component], heroes: Sequence[Hero], seed: int, count: int
    ) -> Self:
        knots, order = _knots(heroes)
        parts = []
        latent = []
        for number, (component, share) in enumerate(shares(components, count)):
            scaling = component.posterior.model.data.scaling
            pairs = zip(heroes, knots, strict=True)
            points = Points.join([hero.plan.points_at(scaling, at) for hero, at in pairs])
            predictive = component.predict(points[order], share)
            parts.append((component, predictive))
            latent.append(predictive.sample_latent(stream(seed, CURVES, number)))
        columns = np.split(np.argsort(order), np.cumsum([len(at) for at in knots])[:-1])
        return cls(heroes, knots, columns, parts, np.vstack(latent), seed)

    @cached_property
    def noise(self) -> np.ndarray:
        """The standard deviation of one evaluation, as `(draws, points)`."""
        return np.vstack([predictive.noise for _, predictive in self.parts])

    @cached_property
    def expected(self) -> np.ndarray:
        """The latent mean, as `(points,)`."""
        return sum(one.mean.sum(axis=0) for _, one in self.parts) / np.array(len(self.latent))

    def given_readings(self, chosen: Sequence[int]) -> list[Curves]:
        """The curves of the heroes at these positions, given their readings and no others'."""
        heroes = [self.heroes[index] for index in chosen]
        knots = [self.knots[index] for index in chosen]
        columns = [self.columns[index] for index in chosen]
        link = _link(self.parts[0][0].posterior, heroes)
        read_at = []
        for hero, at, own in zip(heroes, knots, columns, strict=True):
            read_at.append(own[np.searchsorted(at, hero.readings.progress)])
        observed = _observed(heroes, np.concatenate(read_at), link)

        # The unknowns are every run's curve at its knots, and then every run's effects.
        targets = np.concatenate(columns)
        effect_counts = [hero.readings.effects.shape[1] for hero in heroes]
        slots = _slots([*map(len, knots), *effect_counts])
        curve_slots = slots[: len(heroes)]
        effect_slots = slots[len(heroes) :]
        ends = [own[np.searchsorted(at, 1)] for own, at in zip(curve_slots, knots, strict=True)]
        followed = np.concatenate([ends, *effect_slots])
        sizes = self._scores(EFFECTS, effect_counts)
        unknowns = np.hstack([self.latent[:, targets], sizes])
        before = unknowns[:, followed]

        reading_counts = [len(at) for at in read_at]
        noise = self.noise[:, observed.columns] / np.sqrt(observed.counts)
        simulated = self.latent[:, observed.columns] + sizes @ observed.effects.T
        simulated += noise * self._scores(READINGS, reading_counts)
        # Taken in the order of their progress, the partial corrections are the runs' history.
        order = np.argsort(np.concatenate([hero.readings.progress for hero in heroes]))
        innovations, gains, settings = self._correct(
            unknowns, observed.latent - simulated, observed, order, targets, followed
        )

        all_curves = []
        own_readings = _slots(reading_counts)
        for number, own in enumerate(columns):
            watched = np.searchsorted(followed, np.r_[ends[number], effect_slots[number]])
            positions = np.argsort(order)[own_readings[number]]
            history = History(
                before[:, watched], innovations, gains[:, :, watched], settings, positions
            )
            curves = Curves(
                knots=knots[number],
                latent=unknowns[:, curve_slots[number]],
                noise=self.noise[:, own],
                expected=self.expected[own],
                sizes=unknowns[:, effect_slots[number]],
                history=history,
                link=link,
                seed=self.seed,
                number=number,
            )
            all_curves.append(curves)
        return all_curves

    def _correct(
        self,
        unknowns: np.ndarray,
        distance: np.ndarray,
        observed: Observed,
        order: np.ndarray,
        targets: np.ndarray,
        followed: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Correct `unknowns` in place. Returns `History`'s innovations, gains and settings."""
        innovations = np.empty(distance.shape)
        settings = np.zeros(len(distance), dtype=int)
        if not len(order):
            return innovations, np.empty((1, 0, len(followed))), settings
        distance = distance[:, order]
        in_order = Observed(*(values[order] for values in vars(observed).values()))
        gains: list[np.ndarray] = []
        blocks = _slots([len(predictive.mean) for _, predictive in self.parts])
        for (component, predictive), block in zip(self.parts, blocks, strict=True):
            names = list(component.scales)
            with_law = not component.has_seen_readings
            moments = Moments.of(predictive, names, in_order, targets, with_law)
            by_setting = np.reshape(list(component.scales.values()), (len(names), SETTINGS)).T
            distinct, which = np.unique(by_setting, axis=0, return_inverse=True)
            by_draw = np.resize(which, len(block))
            for index in np.unique(by_draw):
                draws = block[by_draw == index]
                correction, innovations[draws], gain = correct(
                    moments, distinct[index], distance[draws], followed
                )
                unknowns[draws] += correction
                settings[draws] = len(gains)
                gains.append(gain)
        return innovations, np.array(gains), settings

    def _scores(self, use: int, counts: Sequence[int]) -> np.ndarray:
        """Standard normal draws, so many for each run in turn, as `(draws, sum(counts))`."""
        scores: list[np.ndarray] = [np.empty((0, len(self.latent)))]
        for number, count in enumerate(counts):
            if count:
                rng = stream(self.seed, use, number)
                scores.append(rng.standard_normal((count, len(self.latent)), dtype=np.float32))
        return np.vstack(scores).T


def shares(components: Sequence[Component], count: int) -> list[tuple[Component, int]]:
    """Each component with its share of `count` draws, if it has any."""
    edges = np.rint(np.cumsum([0, *(component.weight for component in components)]) * count)
    pairs = zip(components, np.diff(edges).astype(int).tolist(), strict=True)
    return [(component, share) for component, share in pairs if share]


def stream(seed: int, *key: int) -> np.random.Generator:
    """Random numbers that depend on the seed and this key alone."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def evaluation_scores(seed: int, run: int, progress: np.ndarray, count: int) -> np.ndarray:
    """Standard normal `(count, points)`. A place has the same ones, whatever else is asked for."""
    scores = np.empty((len(progress), count), dtype=np.float32)
    for row, share in enumerate(progress.tolist()):
        rng = stream(seed, EVALUATIONS, run, round(share * 1e9))
        scores[row] = rng.standard_normal(count, dtype=np.float32)
    return scores.T


def interpolated(values: np.ndarray, knots: np.ndarray, progress: np.ndarray) -> np.ndarray:
    """From `(rows, knots)` to `(rows, points)`, linearly in log progress."""
    place = np.interp(np.log(progress), np.log(knots), np.arange(len(knots)))
    below = values[:, np.floor(place).astype(int)]
    if (place % 1).any():
        below += place % 1 * (values[:, np.ceil(place).astype(int)] - below)
    return below


def knots_among(plan: RunPlan, progress: np.ndarray, most: int) -> np.ndarray:
    """About `most` of these shares of a run, densest early and where its rate or mix changes."""
    progress = np.unique(progress)
    if len(progress) <= most:
        return progress
    rate = plan.current_rate.lagged(progress, plan.current_rate.memory)
    rate_moved = np.cumsum(np.abs(np.diff(rate, prepend=rate[0])))
    distance = np.sqrt(progress) + 0.05 * np.log(progress) + 0.5 * rate_moved
    even = np.searchsorted(distance, np.linspace(distance[0], distance[-1], most))
    turns = np.searchsorted(progress, [tokens / plan.total for tokens, *_ in plan.phase_starts])
    chosen = np.concatenate([even, turns - 1, turns, turns + 1])
    return progress[np.unique(np.clip(chosen, 0, len(progress) - 1))]


def _knots(heroes: Sequence[Hero]) -> tuple[list[np.ndarray], np.ndarray]:
    """Each hero's knots, and the order in which to draw them once they are concatenated."""
    most = int(np.clip(KNOTS_IN_ALL // len(heroes), FEWEST_KNOTS, MOST_KNOTS))
    knots = []
    turns = []
    for hero in heroes:
        checkpoints = knots_among(hero.plan, hero.checkpoints, most)
        places = [np.ones(1), hero.readings.progress, checkpoints, hero.other_places]
        own, first = np.unique(np.concatenate(places), return_index=True)
        knots.append(own)
        turns.append(np.repeat(np.arange(len(places)), [len(at) for at in places])[first])
    return knots, np.argsort(np.concatenate(turns), kind="stable")


def _observed(heroes: Sequence[Hero], columns: np.ndarray, link: Link) -> Observed:
    readings = [hero.readings for hero in heroes]
    rows = _slots([len(own.progress) for own in readings])
    slots = _slots([own.effects.shape[1] for own in readings])
    effects = np.zeros((len(columns), sum(map(len, slots))))
    for own, own_rows, own_slots in zip(readings, rows, slots, strict=True):
        effects[np.ix_(own_rows, own_slots)] = own.effects
    latent = link.latent(np.concatenate([own.log_loss for own in readings]))
    return Observed(columns, latent, np.concatenate([own.counts for own in readings]), effects)


def _link(posterior: Posterior, heroes: Sequence[Hero]) -> Link:
    """The model's link, unless a run has reached its pinned floor and so refuted it."""
    link = posterior.model.link
    log_loss = np.concatenate([hero.readings.log_loss for hero in heroes])
    is_refuted = (link.latent(log_loss) < log_loss - link.width).any()
    return Link() if is_refuted else link


def _slots(lengths: Sequence[int]) -> list[np.ndarray]:
    """The positions of consecutive stretches with these lengths."""
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
