"""Turn a live log into readings, with a term for each event and each change that the log shows."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np

from bayes_forecast.fitting import Fit
from bayes_forecast.model.training_data import EARLIEST
from bayes_forecast.prediction.conditioning import (
    Moments,
    free_scales,
    log_densities,
    normalised,
    whiten,
)
from bayes_forecast.prediction.curves import Hero, Readings, at_readings, scaling_of
from bayes_forecast.prediction.run_plan import ENDED, RunPlan
from bayes_forecast.runs.schedules import warmup_share
from bayes_forecast.tracking import anomalies
from bayes_forecast.tracking.alignment import LiveRun
from bayes_forecast.tracking.anomalies import Episode
from bayes_forecast.tracking.noise import Grouped, NoiseGrid, group_size, grouped
from bayes_forecast.tracking.plausible import is_plausible

# A judgement: the work grows with the cube of the readings.
READINGS_IN_ALL = 600
FEWEST_READINGS = 8
MOST_READINGS = 200
# A judgement: a ladder that was logged late holds the update back for this share at most.
LATEST_START = 0.1
ANY_LEVEL = 1.0  # a standard deviation in log loss that leaves a run's level free
GENEROUS = 0.84  # the quantile of each hero scale at which the search for changes holds it

# Prior standard deviations in log loss; judgements. A new data mix moves it about 1%, and a new
# way to evaluate it more. The forecast has what was planned already, but for how it sets in.
EVENT_SIZES = {"training": 0.01, "measurement": 0.02, "planned": 0.003}
SIZE_FACTORS = np.array([1.0, 3.0, 10.0])  # an event may be larger, with odds in inverse proportion
LONGEST_ONSET = 30  # readings; a judgement
SUDDEN = 0.5  # the prior probability that a training event acts at once; a judgement
ONSET_POWERS = (1.0, 3.0)  # evenly, or mostly at first
DRIFT_GOES_ON = 3.0  # at most, in multiples of how long it has lasted; a judgement
ONSET_GOES_ON = 2.0  # the same, for an event that is still setting in


@dataclass(frozen=True)
class Term:
    """Something of unknown size that adds to log loss from `tokens`, in full `onset` later."""

    kind: str  # an event's kind, or "shift" or "drift" if it was found in the log
    tokens: float
    prior_size: float
    source: int  # its row among the events, or its place among the episodes
    onset: float = 0.0
    power: float = 1.0
    explains: bool = True  # whether an event could have caused the jump that followed it

    @property
    def declared(self) -> bool:
        return self.kind in EVENT_SIZES

    def effect(self, plan: RunPlan, tokens: np.ndarray) -> np.ndarray:
        """At a size of 1. During an onset it is `1 - (share of the onset left)^power`."""
        if self.onset:
            left = np.clip(1 - (tokens - self.tokens) / self.onset, 0, 1)
            return 1 - left**self.power
        return anomalies.signature(self.kind, plan.share(tokens), plan.share(self.tokens))


@dataclass(frozen=True, eq=False)
class Examined:
    """What the update takes from one run.

    Attributes
    ----------
    used : (used,)
        The positions of the `readings` that count.
    episodes : list of Episode
        By position among the evaluations.
    autocorrelated : float
        The size of the log's autocorrelated noise.
    extra_fall : float
        From the first reading to the last, beyond the forecast's and in its standard deviations.
    """

    live: LiveRun
    readings: Grouped
    used: np.ndarray
    episodes: list[Episode]
    terms: list[Term]
    autocorrelated: float = np.nan
    extra_fall: float = 0.0

    @property
    def plan(self) -> RunPlan:
        return self.live.plan

    @property
    def tokens(self) -> np.ndarray:
        """Of the readings that count."""
        return self.readings.tokens[self.used]

    def readings_on(self, plan: RunPlan, chosen: np.ndarray | slice = slice(None)) -> Readings:
        """The readings that count, or the `chosen` of them, placed along this plan."""
        rows = self.used[chosen]
        tokens = self.readings.tokens[rows]
        return Readings(
            progress=tokens / plan.total,
            log_loss=self.readings.log_loss[rows],
            counts=self.readings.counts[rows],
            effects=_at_prior_size(self.terms, plan, tokens),
        )

    def is_under_way(self, term: Term) -> bool:
        """Whether no reading has shown yet that the term has stopped growing."""
        since_onset = np.count_nonzero(self.tokens >= term.tokens + term.onset)
        is_setting_in = term.kind == "training" and term.power == 1 and since_onset == 1
        return term.kind == "drift" or is_setting_in

    def effect(self, term: Term, tokens: np.ndarray, persistence: np.ndarray) -> np.ndarray:
        """At a size of 1, as `(points,)` or `(draws, points)`.

        Nothing says how long a term that is under way goes on, so each draw has its own uniform
        `persistence`, as `(draws, 1)`. For an event, half of them stop at once.
        """
        if not self.is_under_way(term):
            return term.effect(self.plan, tokens)
        now = self.tokens[-1]
        so_far = term.effect(self.plan, np.minimum(tokens, now))
        further = np.maximum(tokens - now, 0) / max(now - term.tokens, 1.0)
        if term.kind == "drift":
            return so_far * (1 + persistence * np.minimum(further, DRIFT_GOES_ON))
        goes_on = ONSET_GOES_ON * np.maximum(2 * persistence - 1, 0)
        return so_far * (1 + np.minimum(further, goes_on))


def first_judged(fit: Fit, plan: RunPlan) -> float:
    """In tokens: past the warm-up, and no earlier in the run than some rung's first checkpoint."""
    warmed_up = warmup_share(plan.issued) * (1 + 1e-6)
    first_rung = min(fit.ladder.progress.min(), ENDED) * (1 - 1e-6)
    return max(warmed_up, first_rung) * plan.issued["total_tokens"]


def design(terms: list[Term], plan: RunPlan, tokens: np.ndarray) -> np.ndarray:
    """What each term of size 1 adds to the log loss, as `(points, terms)`."""
    return np.reshape([term.effect(plan, tokens) for term in terms], (len(terms), len(tokens))).T


def _at_prior_size(terms: list[Term], plan: RunPlan, tokens: np.ndarray) -> np.ndarray:
    return design(terms, plan, tokens) * [term.prior_size for term in terms]


def examine(fit: Fit, runs: list[LiveRun]) -> list[Examined]:
    """Each run's readings, and what happened to it."""
    most = int(np.clip(READINGS_IN_ALL // len(runs), FEWEST_READINGS, MOST_READINGS))
    return [_examined(fit, run, *_screen(fit, run, most)) for run in runs]


def _screen(fit: Fit, run: LiveRun, most: int) -> tuple[Grouped, list[Episode]]:
    """At `most` so many readings, after the checks that need no model."""
    total = run.plan.issued["total_tokens"]
    warmup = np.nan_to_num(run.plan.issued["warmup_tokens"])
    first = max(min(first_judged(fit, run.plan), LATEST_START * total), EARLIEST * total, warmup)
    tokens = run.evaluations["tokens"].to_numpy()
    loss = run.evaluations["loss"].to_numpy()
    usable = np.isfinite(loss) & (tokens >= first)
    size = group_size(int(usable.sum()), most)
    episodes = []
    for episode in anomalies.plain_episodes(tokens, loss, run.moves, size):
        stop = episode.end or len(tokens)
        is_before_readings = tokens[stop - 1] < first
        is_within_group = size > 1 and stop - episode.start <= size
        # The model judges any other rise better, since it knows where the run was heading.
        if episode.kind != "spike" or is_before_readings or is_within_group:
            episodes.append(episode)
            usable[episode.start : stop] = False
    log_loss = np.log(np.where(usable, loss, 1.0))
    return grouped(tokens, log_loss, np.flatnonzero(usable), size, run.breaks), episodes


@dataclass(frozen=True, eq=False)
class _Expected:
    """A run's readings against its expected curve, which may lie at any level."""

    plan: RunPlan
    tokens: np.ndarray  # (readings,)
    residuals: np.ndarray  # (readings,)
    covariance: np.ndarray  # (readings, readings), without the noise that `NoiseGrid` adds
    noise_shares: np.ndarray  # (readings,)
    usual_noise: float

    @classmethod
    def of(cls, fit: Fit, run: LiveRun, readings: Grouped) -> Self:
        """One Gaussian for all of the fit's variants."""
        # A change that is still to come must not alter the alarms about the past.
        is_as_issued = readings.tokens[-1] <= run.plan.as_issued_until
        plan = run.plan.as_issued if is_as_issued else run.plan
        no_effects = np.empty((len(readings), 0))
        seen = Readings(
            readings.tokens / plan.total, readings.log_loss, readings.counts, no_effects
        )
        residuals = []
        covariance = np.zeros((len(readings), len(readings)))
        for posterior, weight in fit.weighted:
            predictive, observed = at_readings(posterior, [Hero(plan, seen)])
            priors = free_scales(predictive)
            moments = Moments.of(predictive, list(priors), observed, observed.columns)
            scales = {name: np.quantile(draws, GENEROUS) for name, draws in priors.items()}
            scales["hero_autocorrelation"] = 0.0
            covariance += weight * moments.cross_at(np.array([scales[name] for name in priors]))
            residuals.append(observed.latent - moments.mean)
        weights = np.array([weight for _, weight in fit.weighted])
        pooled = weights @ residuals
        apart = residuals - pooled
        return cls(
            plan=plan,
            tokens=readings.tokens,
            residuals=pooled,
            covariance=covariance + (weights * apart.T) @ apart,
            noise_shares=readings.group_size / readings.counts,
            usual_noise=scaling_of(fit).noise / np.sqrt(readings.group_size),
        )

    def only(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            tokens=self.tokens[rows],
            residuals=self.residuals[rows],
            covariance=self.covariance[np.ix_(rows, rows)],
            noise_shares=self.noise_shares[rows],
        )

    def noise(self, terms: list[Term], factors: tuple[float, ...] = (1.0,)) -> NoiseGrid:
        effects = _at_prior_size(terms, self.plan, self.tokens)
        return NoiseGrid(
            fixed=ANY_LEVEL**2 + effects @ effects.T,
            scaled=self.covariance,
            share=self.plan.share(self.tokens),
            noise_shares=self.noise_shares,
            usual_noise=self.usual_noise,
            factors=np.array(factors),
        )


def _examined(fit: Fit, run: LiveRun, readings: Grouped, screened: list[Episode]) -> Examined:
    tokens = readings.tokens
    if not len(readings):
        terms = _event_terms(run, tokens, residuals=np.empty(0))
        return Examined(run, readings, np.empty(0, dtype=int), screened, terms)

    expected = _Expected.of(fit, run, readings)
    terms = _event_terms(run, tokens, expected.residuals)
    if any(one.kind in anomalies.FAILURES and one.end is None for one in screened):
        # The forecast is for a rollback to the last reading, which also reverts what came since.
        terms = [
            term
            for term in terms
            if term.kind != "training" or not tokens[-1] < term.tokens <= run.reached
        ]
    for index, term in enumerate(terms):
        if term.explains and term.kind != "measurement" and tokens[0] < term.tokens < tokens[-1]:
            others = expected.noise([*terms[:index], *terms[index + 1 :]])
            terms[index] = _with_onset(term, expected, others)

    is_grouped = readings.group_size > 1
    has_ended = bool(tokens[-1] >= ENDED * run.plan.total)
    noise = expected.noise(terms, anomalies.FLEXIBILITIES)
    episodes = list(screened)
    kept = np.ones(len(readings), dtype=bool)
    for change in anomalies.find_changes(noise, expected.residuals, is_grouped, has_ended):
        kept[anomalies.left_out(change, is_grouped)] = False
        episode = _among_evaluations(change, readings, run.evaluations["loss"].to_numpy())
        if change.kind != "spike":
            began = run.evaluations["tokens"].iloc[episode.start]
            start = began if change.kind == "shift" else tokens[anomalies.origin(change)]
            terms.append(Term(change.kind, start, anomalies.prior_size(change), len(episodes)))
        episodes.append(episode)

    used = np.flatnonzero(kept)
    autocorrelated, extra_fall = _noise_and_fall(expected.only(used), terms)
    return Examined(run, readings, used, episodes, terms, autocorrelated, extra_fall)


def _noise_and_fall(expected: _Expected, terms: list[Term]) -> tuple[float, float]:
    """`Examined.autocorrelated` and `Examined.extra_fall`."""
    noise = expected.noise(terms)
    weights = noise.weights(expected.residuals)
    autocorrelated = float(np.exp(weights @ np.log(noise.grid[:, 1])))
    if len(expected.tokens) < 2:
        return autocorrelated, 0.0
    # Only what was declared excuses a fall.
    root = expected.noise([term for term in terms if term.declared]).root(int(weights.argmax()))
    fall = expected.residuals[0] - expected.residuals[-1]
    return autocorrelated, float(fall / np.linalg.norm(root[0] - root[-1]))


def _event_terms(run: LiveRun, tokens: np.ndarray, residuals: np.ndarray) -> list[Term]:
    terms = []
    for row, (kind, start) in enumerate(zip(run.events["kind"], run.events["tokens"], strict=True)):
        if kind != "note" and start <= run.plan.total:
            after = np.searchsorted(tokens, start)
            jump = residuals[after] - residuals[after - 1] if 0 < after < len(residuals) else 0.0
            kinds = [other for at, other in run.moves if np.searchsorted(tokens, at) == after]
            # The prior gives way to a larger jump. An implausible one is left to raise an alarm.
            explains = is_plausible(jump, kinds)
            size = max(EVENT_SIZES[kind], abs(jump)) if explains else EVENT_SIZES[kind]
            terms.append(Term(kind, start, size, row, explains=explains))
    return terms


def _with_onset(term: Term, expected: _Expected, noise: NoiseGrid) -> Term:
    """The event with its most probable onset: at once, or until one of the readings that follow.

    For a whitened effect x and residuals r, a size with the prior standard deviation s has the
    precision p = 1 + s² x·x and the log Bayes factor ((s x·r)² / p - log p) / 2.
    """
    lengths = expected.tokens[expected.tokens > term.tokens][:LONGEST_ONSET] - term.tokens
    shapes = [term]
    for length, power in product(lengths, ONSET_POWERS):
        shapes.append(replace(term, onset=length, power=power))
    gradual = np.repeat(1 / np.arange(1, len(lengths) + 1), len(ONSET_POWERS))
    log_prior = np.log(np.r_[SUDDEN, (1 - SUDDEN) * gradual / gradual.sum()])

    effects = design(shapes, expected.plan, expected.tokens)
    sizes = term.prior_size * SIZE_FACTORS[:, None]
    evidence = []
    estimates = []
    for candidate in range(0, len(noise.grid), 2):  # every other one is enough to choose a shape
        root = noise.root(candidate)
        white = whiten(root, effects)
        precision = 1 + sizes**2 * (white**2).sum(axis=0)
        projection = sizes * (whiten(root, expected.residuals) @ white)
        without = noise.log_prior[candidate] + log_densities(root, expected.residuals).sum()
        log_bayes_factor = (projection**2 / precision - np.log(precision)) / 2
        evidence.append(without + log_bayes_factor - np.log(SIZE_FACTORS[:, None]))
        estimates.append(sizes * projection / precision)
    by_shape = np.vstack(evidence)
    best = int((np.logaddexp.reduce(by_shape) + log_prior).argmax())
    size = normalised(by_shape[:, best]) @ np.vstack(estimates)[:, best]
    return replace(shapes[best], prior_size=max(term.prior_size, abs(size)))


def _among_evaluations(change: Episode, readings: Grouped, loss: np.ndarray) -> Episode:
    """The same change, by position among the evaluations."""
    members = readings.members
    start = members[change.start][0]
    if change.kind == "shift" and readings.group_size > 1:
        # The step most likely lies where a split in two explains the most variance.
        around = np.concatenate(members[change.start - 1 : change.start + 2])
        centred = np.log(loss[around]) - np.log(loss[around]).mean()
        before = np.arange(1, len(around))
        explained = np.cumsum(centred)[:-1] ** 2 / before / before[::-1]
        start = around[1 + explained.argmax()]
    end = None if change.end is None else members[change.end][0]
    return replace(change, start=start, noticed=members[change.noticed][-1], end=end)
