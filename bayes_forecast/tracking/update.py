"""Condition the prior curve on the live log, with a term for each event and each change that the log shows.

Draws from before the log are each corrected by their own distance from it (Matheron's rule). That needs no
reweighting, and the partial sums of the correction are the forecast after each reading.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
from scipy.linalg import block_diag

from bayes_forecast.fitting import Fit
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.model.features import Points
from bayes_forecast.model.gaussian import gaussian_draws
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.training_data import EARLIEST
from bayes_forecast.runs.schedules import warmup_share
from bayes_forecast.tracking import anomalies
from bayes_forecast.tracking.alignment import LiveRun
from bayes_forecast.tracking.anomalies import Episode
from bayes_forecast.tracking.noise import (
    NoiseGrid,
    Readings,
    autocorrelation,
    cholesky,
    group_size,
    log_densities,
    normalised,
    readings_of,
    whiten,
)
from bayes_forecast.tracking.prior_curve import MEAN_DRAWS, PriorCurve, pooled
from bayes_forecast.tracking.run_plan import ENDED, RunPlan

SETTINGS, DRAWS_EACH = (
    100,
    40,
)  # a setting is a variant, a component of its mixture, and each run's noise
DRAWS = SETTINGS * DRAWS_EACH
READINGS_IN_ALL, FEWEST_READINGS, MOST_READINGS = 600, 8, 200  # the work grows with their cube
PLACES_AHEAD = 25
LATEST_START = 0.1  # a ladder that was logged late, or only at the end, does not hold the update back for longer
ANY_LEVEL = 1.0
# Prior standard deviations in log loss. A new data mix moves it about 1%, a new way to evaluate it more. What was
# planned is in the prior curve already, but for how it sets in.
EVENT_SIZES = {"training": 0.01, "measurement": 0.02, "planned": 0.003}
SIZE_FACTORS = np.array([1.0, 3.0, 10.0])  # an event may be larger, with odds in inverse proportion
LONGEST_ONSET, SUDDEN = (
    30,
    0.5,
)  # in readings; and the prior probability that a training event acts at once
ONSET_POWERS = (1.0, 3.0)  # evenly, or mostly at first
DRIFT_GOES_ON = 3.0  # at most, in multiples of how long it has lasted


@dataclass(frozen=True)
class Term:
    """Something of unknown size that is added to the log loss from `tokens` on, and in full after `onset` more."""

    kind: str  # an event's kind, or "shift" or "drift" if it was found in the log
    tokens: float
    prior_size: float
    source: int  # its row among the events, or its place among the episodes
    onset: float = 0.0
    power: float = 1.0

    @property
    def declared(self) -> bool:
        return self.kind in EVENT_SIZES

    def effect(self, plan: RunPlan, tokens: np.ndarray) -> np.ndarray:
        """At a size of 1."""
        if self.onset:
            return 1 - np.clip(1 - (tokens - self.tokens) / self.onset, 0, 1) ** self.power
        return anomalies.signature(self.kind, plan.share(tokens), plan.share(self.tokens))


@dataclass(frozen=True, eq=False)
class Examined:
    """What the update takes from one run. The prior curve is worked out at its `knots`, in tokens."""

    live: LiveRun
    readings: Readings
    knots: np.ndarray
    columns: np.ndarray  # the knots' positions among those of all runs
    used: np.ndarray  # the readings that count
    episodes: list[Episode]  # by position among the evaluations
    terms: list[Term]
    candidates: np.ndarray  # independent and autocorrelated noise, a row for each
    weights: np.ndarray
    extra_fall: float  # from the first reading to the last, beyond the forecast's and in its standard deviations

    @property
    def plan(self) -> RunPlan:
        return self.live.plan

    @property
    def tokens(self) -> np.ndarray:
        return self.readings.tokens[self.used]

    def is_under_way(self, term: Term) -> bool:
        """Whether no reading has shown yet that the term has stopped growing."""
        after = self.tokens[self.tokens >= term.tokens + term.onset]
        return term.kind == "drift" or (
            term.kind == "training" and term.power == 1 and len(after) == 1
        )

    def effect(self, term: Term, tokens: np.ndarray, persistence: np.ndarray) -> np.ndarray:
        """At a size of 1. Nothing says how long a term that is under way goes on, so each draw has its own time."""
        if not self.is_under_way(term):
            return term.effect(self.plan, tokens)
        now = self.tokens[-1]
        so_far, lasted = (
            term.effect(self.plan, np.minimum(tokens, now)),
            max(now - term.tokens, 1.0),
        )
        further = np.maximum(tokens - now, 0) / lasted
        if term.kind == "drift":
            return so_far * (1 + persistence * np.minimum(further, DRIFT_GOES_ON))
        return so_far * (1 + np.minimum(further, 4 * np.maximum(persistence - 0.5, 0)))


@dataclass(frozen=True, eq=False)
class Updated:
    """One run's draws of log loss; every array is by draw first."""

    run: Examined
    base: np.ndarray  # at the knots, without the terms
    sizes: np.ndarray  # of the terms
    noise: np.ndarray  # the standard deviation of one evaluation
    persistence: np.ndarray  # uniform; how long the terms that are under way go on
    history: np.ndarray  # the end of the run without measurement offsets, after each reading
    model: LadderModel  # whose pinned floor holds, unless the run has shown otherwise

    def curve(self, tokens: np.ndarray, *, offsets: bool = True) -> np.ndarray:
        place = np.interp(np.log(tokens), np.log(self.run.knots), np.arange(len(self.run.knots)))
        below, above = np.floor(place).astype(int), np.ceil(place).astype(int)
        curve = self.base[:, below] + (place - below) * (self.base[:, above] - self.base[:, below])
        for index, term in enumerate(self.run.terms):
            if offsets or term.kind != "measurement":
                curve += self.sizes[:, [index]] * self.run.effect(term, tokens, self.persistence)
        return curve

    def measured(self, curve: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """With evaluation noise, in the unit of the loss."""
        return self.loss(curve + self.noise * rng.standard_normal(curve.shape, dtype=np.float32))

    def loss(self, log_loss: np.ndarray) -> np.ndarray:
        seen = self.run.readings.log_loss[self.run.used]
        if np.array_equal(self.model.link.log_loss(seen), seen):
            log_loss = self.model.link.log_loss(log_loss)
        return np.exp(log_loss)


def first_judged(fit: Fit, plan: RunPlan) -> float:
    """In tokens: past the warm-up, and no earlier in the run than some rung's first checkpoint."""
    share = max(
        warmup_share(plan.issued) * (1 + 1e-6), min(fit.ladder.progress.min(), ENDED) * (1 - 1e-6)
    )
    return share * plan.issued["total_tokens"]


def design(terms: list[Term], plan: RunPlan, tokens: np.ndarray) -> np.ndarray:
    """What each term of size 1 adds to the log loss, by place and term."""
    return np.reshape([term.effect(plan, tokens) for term in terms], (len(terms), len(tokens))).T


def examine(fit: Fit, runs: list[LiveRun]) -> tuple[list[PriorCurve], list[Examined]]:
    """Each variant's prior curve, and the runs examined against them."""
    most = int(np.clip(READINGS_IN_ALL // len(runs), FEWEST_READINGS, MOST_READINGS))
    screened = [_screen(fit, run, most) for run in runs]
    knots = [_knots(run, readings, most) for run, (readings, _) in zip(runs, screened, strict=True)]
    columns = np.split(
        np.arange(sum(map(len, knots))), np.cumsum([len(tokens) for tokens in knots])[:-1]
    )
    curves = [
        PriorCurve.of(member, weight, [run.plan for run in runs], knots)
        for member, weight in fit.weighted
    ]
    parts = zip(runs, screened, knots, columns, strict=True)
    return curves, [_examined(run, *found, curves, *places) for run, found, *places in parts]


def _screen(fit: Fit, run: LiveRun, most: int) -> tuple[Readings, list[Episode]]:
    """At `most` so many readings, after the checks that need no model."""
    total, warmup = run.plan.issued["total_tokens"], np.nan_to_num(run.plan.issued["warmup_tokens"])
    first = max(min(first_judged(fit, run.plan), LATEST_START * total), EARLIEST * total, warmup)
    tokens, loss = run.evaluations["tokens"].to_numpy(), run.evaluations["loss"].to_numpy()
    usable = np.isfinite(loss) & (tokens >= first)
    size, episodes = group_size(int(usable.sum()), most), []
    for one in anomalies.plain_episodes(tokens, loss, run.breaks, size):
        stop = one.end or len(tokens)
        # The model judges the other rises better: it knows where the run was heading.
        if (
            one.kind != "spike"
            or tokens[stop - 1] < first
            or (size > 1 and stop - one.start <= size)
        ):
            episodes.append(one)
            usable[one.start : stop] = False
    return readings_of(
        tokens, np.log(np.where(usable, loss, 1.0)), np.flatnonzero(usable), size, run.breaks
    ), episodes


def _knots(run: LiveRun, readings: Readings, most: int) -> np.ndarray:
    """Every reading, the way to the end, and the checkpoints or enough of them to interpolate the rest."""
    wanted = np.unique(run.checkpoints["tokens"])
    if len(wanted) > most:
        evenly = np.linspace(wanted[0] ** 0.5, wanted[-1] ** 0.5, most)[1:-1] ** 2
        wanted = np.r_[np.geomspace(wanted[0], evenly[0], 6)[:-1], evenly, wanted[-1]]
    return np.unique(np.r_[readings.tokens, wanted, run.way_ahead(min(most, PLACES_AHEAD))])


def _examined(
    run: LiveRun,
    readings: Readings,
    episodes: list[Episode],
    curves: list[PriorCurve],
    knots: np.ndarray,
    columns: np.ndarray,
) -> Examined:
    plan, tokens, grouped = run.plan, readings.tokens, readings.group_size > 1
    mean, shared, own = pooled(curves, columns[np.searchsorted(knots, tokens)])
    residuals, kept = readings.log_loss - mean, np.ones(len(readings), dtype=bool)

    def grid(terms: list[Term], factors: np.ndarray) -> NoiseGrid:
        """A run's own course can lie at any level, however far that is from the forecast."""
        added = design(terms, plan, tokens[kept]) * [term.prior_size for term in terms]
        usual, scaled = (
            curves[0].model.data.scaling.noise / np.sqrt(readings.group_size),
            (shared + own)[np.ix_(kept, kept)],
        )
        fixed = ANY_LEVEL**2 + added @ added.T
        return NoiseGrid(
            fixed, scaled, plan.share(tokens[kept]), readings.noise_shares[kept], usual, factors
        )

    terms = _event_terms(run, tokens, residuals)
    for index, term in enumerate(terms):
        if term.kind != "measurement" and len(tokens) and tokens[0] < term.tokens < tokens[-1]:
            others = grid([*terms[:index], *terms[index + 1 :]], np.ones(1))
            terms[index] = _with_onset(term, plan, tokens, residuals, others)
    ended, episodes = bool((tokens >= ENDED * plan.total).any()), list(episodes)
    for change in anomalies.find_changes(
        grid(terms, anomalies.FLEXIBILITIES), residuals, grouped, ended
    ):
        kept[anomalies.left_out(change, grouped)] = False
        episode = _among_evaluations(change, readings, run.evaluations["loss"].to_numpy())
        if change.kind != "spike":
            began = run.evaluations["tokens"].iloc[episode.start]
            start = began if change.kind == "shift" else tokens[anomalies.origin(change)]
            terms.append(Term(change.kind, start, anomalies.prior_size(change), len(episodes)))
        episodes.append(episode)
    # One run cannot show how large offsets between runs are, so its own terms keep the rungs' size.
    final = grid(terms, np.ones(1))
    weights = final.weights(residuals[kept])
    used, extra_fall = np.flatnonzero(kept), 0.0
    if len(used) > 1:  # only what was declared excuses a fall
        root = grid([term for term in terms if term.declared], np.ones(1)).root(
            int(weights.argmax())
        )
        extra_fall = float(
            (residuals[used[0]] - residuals[used[-1]]) / np.linalg.norm(root[0] - root[-1])
        )
    return Examined(
        run, readings, knots, columns, used, episodes, terms, final.grid[:, :2], weights, extra_fall
    )


def _event_terms(run: LiveRun, tokens: np.ndarray, residuals: np.ndarray) -> list[Term]:
    terms = []
    for row, (kind, start) in enumerate(zip(run.events["kind"], run.events["tokens"], strict=True)):
        if kind != "note" and start <= run.plan.total:
            after = np.searchsorted(tokens, start)
            # The prior gives way to a larger jump, so that an event of any size explains it.
            jump = residuals[after] - residuals[after - 1] if 0 < after < len(residuals) else 0.0
            terms.append(Term(kind, start, max(EVENT_SIZES[kind], abs(jump)), row))
    return terms


def _with_onset(
    term: Term, plan: RunPlan, tokens: np.ndarray, residuals: np.ndarray, noise: NoiseGrid
) -> Term:
    """The event with its most probable onset: at once, or until one of the readings that follow."""
    lengths = tokens[tokens > term.tokens][:LONGEST_ONSET] - term.tokens
    shapes = [
        term,
        *(
            replace(term, onset=length, power=power)
            for length, power in product(lengths, ONSET_POWERS)
        ),
    ]
    gradual = np.repeat(1 / np.arange(1, len(lengths) + 1), len(ONSET_POWERS))
    log_prior = np.log(np.r_[SUDDEN, (1 - SUDDEN) * gradual / gradual.sum()])
    effects, sizes = design(shapes, plan, tokens), term.prior_size * SIZE_FACTORS[:, None]
    evidence, estimates = [], []
    for candidate in range(0, len(noise.grid), 2):
        factor = noise.root(candidate)
        white = whiten(factor, effects)
        precision, pull = (
            1 + sizes**2 * (white**2).sum(axis=0),
            sizes * (whiten(factor, residuals) @ white),
        )
        without = noise.log_prior[candidate] + log_densities(factor, residuals).sum()
        evidence.append(
            without + (pull**2 / precision - np.log(precision)) / 2 - np.log(SIZE_FACTORS[:, None])
        )
        estimates.append(sizes * pull / precision)
    by_shape = np.reshape(evidence, (-1, len(shapes)))
    best = int((np.logaddexp.reduce(by_shape) + log_prior).argmax())
    size = normalised(by_shape[:, best]) @ np.reshape(estimates, by_shape.shape)[:, best]
    return replace(shapes[best], prior_size=max(term.prior_size, abs(size)))


def _among_evaluations(change: Episode, readings: Readings, loss: np.ndarray) -> Episode:
    members = readings.members
    start = members[change.start][0]
    if (
        change.kind == "shift" and readings.group_size > 1
    ):  # where in the groups the step most likely lies
        around = np.concatenate(members[change.start - 1 : change.start + 2])
        values, before = np.log(loss[around]), np.arange(1, len(around))
        start = around[
            1 + (np.cumsum(values - values.mean())[:-1] ** 2 / before / before[::-1]).argmax()
        ]
    end = None if change.end is None else members[change.end][0]
    return replace(change, start=start, noticed=members[change.noticed][-1], end=end)


class Observations:
    """The readings of all runs, in the order of their share of the run, with the parts of their covariance."""

    def __init__(self, runs: list[Examined]) -> None:
        self.runs = runs
        order = np.argsort(
            np.concatenate([run.plan.share(run.tokens) for run in runs]), kind="stable"
        )
        self.rows = np.concatenate(
            [run.columns[np.searchsorted(run.knots, run.tokens)] for run in runs]
        )[order]
        self.log_loss = np.concatenate([run.readings.log_loss[run.used] for run in runs])[order]
        self.noise_shares = np.concatenate([run.readings.noise_shares[run.used] for run in runs])[
            order
        ]
        self.design = block_diag(*(design(run.terms, run.plan, run.tokens) for run in runs))[order]
        self.prior_sizes = np.array([term.prior_size for run in runs for term in run.terms])
        self.owner = np.repeat(np.arange(len(runs)), [len(run.knots) for run in runs])
        self.correlation = block_diag(*(autocorrelation(run.plan.share(run.knots)) for run in runs))

    @cached_property
    def likeliest(self) -> np.ndarray:
        return self.noise([int(run.weights.argmax()) for run in self.runs])

    def noise(self, candidates: list[int] | np.ndarray) -> np.ndarray:
        """The independent and the autocorrelated noise, a row each, at every knot."""
        return np.array([run.candidates[k] for run, k in zip(self.runs, candidates, strict=True)])[
            self.owner
        ].T

    def own_cross(self, curve: PriorCurve, noise: np.ndarray) -> np.ndarray:
        """The covariance of the runs' own terms, between the readings and all knots."""
        return curve.own[self.rows] + noise[1, self.rows, None] ** 2 * self.correlation[self.rows]

    def covariance(self, cross: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Among the readings: that of the curve, with the terms and the independent noise."""
        added = self.design * self.prior_sizes
        return (
            cross[:, self.rows]
            + added @ added.T
            + np.diag(noise[0, self.rows] ** 2 * self.noise_shares)
        )


def weigh(curves: list[PriorCurve], seen: Observations) -> np.ndarray:
    """The posterior by variant and component."""
    fits = np.full((len(curves), len(curves[0].levels)), -np.inf)
    for index, curve in enumerate(curves):
        own, residuals = (
            seen.own_cross(curve, seen.likeliest),
            seen.log_loss - curve.mean[seen.rows],
        )
        priors = curve.weight * curve.level_shares(bool(len(seen.rows)))
        for level in np.flatnonzero(priors).tolist():
            covariance = seen.covariance(curve.shared(level)[seen.rows] + own, seen.likeliest)
            fits[index, level] = (
                np.log(priors[level]) + log_densities(cholesky(covariance), residuals).sum()
            )
    return normalised(fits.ravel()).reshape(fits.shape)


def update(
    curves: list[PriorCurve], weights: np.ndarray, seen: Observations, rng: np.random.Generator
) -> list[Updated]:
    runs, knots = seen.runs, len(seen.owner)
    variants, levels = np.unravel_index(_picks(weights.ravel(), rng), weights.shape)
    noises = [
        seen.noise(picked) for picked in np.transpose([_picks(run.weights, rng) for run in runs])
    ]
    noise, slow = np.repeat(noises, DRAWS_EACH, axis=0).transpose(1, 0, 2)

    drawn, shared = slow * gaussian_draws(seen.correlation, DRAWS, rng), {}
    for variant, level in sorted(set(zip(variants, levels, strict=True))):
        curve, mine = (
            curves[variant],
            np.repeat((variants == variant) & (levels == level), DRAWS_EACH),
        )
        around = curve.discrepancy + curve.beyond_ladder(level) + curve.own + 1e-12 * np.eye(knots)
        means = curve.means[np.resize(rng.permutation(MEAN_DRAWS), mine.sum())]
        drawn[mine] += means + gaussian_draws(around, int(mine.sum()), rng)
        shared[variant, level] = curve.shared(level)[seen.rows]
    sizes = seen.prior_sizes * rng.standard_normal((DRAWS, len(seen.prior_sizes)))
    distance = seen.log_loss - drawn[:, seen.rows] - sizes @ seen.design.T
    distance -= (
        noise[:, seen.rows]
        * np.sqrt(seen.noise_shares)
        * rng.standard_normal(distance.shape, dtype=np.float32)
    )

    before = np.hstack([drawn, sizes])
    after, news = before.copy(), np.empty_like(distance)
    followed = np.r_[[run.columns[-1] for run in runs], knots + np.arange(sizes.shape[1])]
    gains = np.empty((SETTINGS, len(seen.rows), len(followed)))
    for index, picked in enumerate(noises):
        block = slice(index * DRAWS_EACH, (index + 1) * DRAWS_EACH)
        cross = shared[variants[index], levels[index]] + seen.own_cross(
            curves[variants[index]], picked
        )
        root = cholesky(seen.covariance(cross, picked))
        gain = whiten(root, np.hstack([cross, seen.design * seen.prior_sizes**2]))
        news[block], gains[index] = whiten(root, distance[block].T).T, gain[:, followed]
        after[block] += news[block] @ gain

    def path(column: int, readings: np.ndarray) -> np.ndarray:
        steps = news.reshape(SETTINGS, DRAWS_EACH, len(seen.rows)) * gains[:, None, :, column]
        return (
            before[:, [followed[column]]]
            + np.cumsum(steps, axis=2).reshape(news.shape)[:, readings]
        )

    updated, first_term, model = [], len(runs), curves[0].model
    for index, run in enumerate(runs):
        readings, persistence = (
            np.flatnonzero(seen.owner[seen.rows] == index),
            rng.random((DRAWS, 1)),
        )
        history = path(index, readings)
        for number, term in enumerate(run.terms):
            if term.kind != "measurement":
                known = term.kind == "training" or run.tokens >= term.tokens
                history += (
                    known
                    * path(first_term + number, readings)
                    * run.effect(term, run.knots[-1:], persistence)
                )
        own_sizes = after[:, followed[first_term : first_term + len(run.terms)]]
        one_evaluation = np.hypot(noise[:, run.columns[:1]], run.readings.noise_within)
        updated.append(
            Updated(
                run, after[:, run.columns], own_sizes, one_evaluation, persistence, history, model
            )
        )
        first_term += len(run.terms)
    return updated


def resample(
    member: Posterior, curve: PriorCurve, weights: np.ndarray, seen: Observations, seed: int
) -> Posterior:
    """Sample a variant again with the readings among its data, and the heroes' own errors held at their likeliest."""
    from bayes_forecast.inference.sampling import sample_posterior

    model, data = member.model, member.model.data
    beyond = sum(
        weight * curve.beyond_ladder(level) for level, weight in enumerate(weights / weights.sum())
    )
    cross = (beyond + curve.planned)[seen.rows] + seen.own_cross(curve, seen.likeliest)
    # The sampler multiplies every row's own covariance by its scale, which the heroes' has had already.
    heroes = seen.covariance(cross, seen.likeliest) / np.mean(
        model.errors.scales(member.draws()).own ** 2
    )
    added = np.zeros(len(seen.rows))
    joint = replace(
        data,
        points=Points.join([data.points, curve.points[seen.rows]]),
        log_loss=np.r_[data.log_loss, seen.log_loss],
        excess=np.r_[data.excess, added],
        rows=np.r_[data.rows, added.astype(int) - 1],
    )
    errors = replace(
        model.errors, data=joint, given_own=block_diag(model.errors.own_covariance, heroes)
    )
    return replace(
        sample_posterior(LadderModel(model.variant, joint).with_errors(errors), seed=seed),
        model=model,
    )


def _picks(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`SETTINGS` indices in proportion to the weights, in random order."""
    return rng.permutation(
        np.searchsorted(np.cumsum(weights), (np.arange(SETTINGS) + 0.5) / SETTINGS)
    )
