"""Go through one run's evaluations: which to use, what happened to it, and how much it scatters."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayes_forecast.tracking import changes
from bayes_forecast.tracking.course import Course, pooled
from bayes_forecast.tracking.readings import Readings, best_split, group_size, readings_of
from bayes_forecast.tracking.route import ENDED, Route
from bayes_forecast.tracking.scatter import Scatter
from bayes_forecast.tracking.screening import Episode, divergence, failures, rises

# Prior standard deviations in log loss. A new data mix moves it about 1%, a new way to evaluate it more.
EVENT_SIZES = {"training": 0.01, "measurement": 0.02}
ANY_LEVEL = 1.0


@dataclass(frozen=True)
class Term:
    """Something of unknown size that is added to the log loss from `tokens` on."""

    kind: str  # an event's kind, or "shift" or "drift" if it was found in the log
    tokens: float
    prior_size: float
    source: int  # its row among the events, or its place among the episodes

    @property
    def declared(self) -> bool:
        return self.kind in EVENT_SIZES


@dataclass(frozen=True, eq=False)
class Screened:
    """A run's evaluations in order, after the checks that need no model."""

    route: Route
    evaluations: pd.DataFrame  # `step`, `tokens` and `loss`
    events: pd.DataFrame  # the declared ones, with `tokens`
    episodes: list[Episode]
    readings: Readings


@dataclass(frozen=True, eq=False)
class Examined:
    """What the update takes from one run. The course is worked out at its `knots`, in tokens."""

    screened: Screened
    knots: np.ndarray
    columns: np.ndarray  # the knots' positions among those of all runs
    used: np.ndarray  # the readings that count
    episodes: list[Episode]
    terms: list[Term]
    candidates: np.ndarray  # noise and wander, a row each
    weights: np.ndarray

    @property
    def route(self) -> Route:
        return self.screened.route

    @property
    def tokens(self) -> np.ndarray:
        return self.screened.readings.tokens[self.used]

    @property
    def rows(self) -> np.ndarray:
        """The positions of the readings that count among the knots of all runs."""
        return self.columns[np.searchsorted(self.knots, self.tokens)]


def design(terms: list[Term], route: Route, tokens: np.ndarray) -> np.ndarray:
    """What each term of size 1 adds to the log loss, by place and term."""
    columns = [changes.signature(term.kind, route.share(tokens), route.share(np.array(term.tokens))) for term in terms]
    return np.reshape(columns, (len(terms), len(tokens))).T


def plain_episodes(tokens: np.ndarray, loss: np.ndarray, breaks: np.ndarray, longest: int) -> list[Episode]:
    """NaN, rises and divergence, by position among all the evaluations. `breaks` are declared events' tokens."""
    finite = np.flatnonzero(np.isfinite(loss))
    log_loss, last_break = np.log(loss[finite]), np.searchsorted(tokens[finite], breaks[breaks <= tokens[-1:].sum()])
    diverged = divergence(log_loss, int(last_break.max(initial=0)))
    found = [rise for rise in rises(log_loss, longest) if not diverged or rise.start < diverged.start]
    return failures(loss) + [
        replace(one, start=finite[one.start], noticed=finite[one.noticed], end=one.end and finite[one.end])
        for one in [*found, *([diverged] if diverged else [])]
    ]


def screen(route: Route, evaluations: pd.DataFrame, events: pd.DataFrame, first_used: float, most: int) -> Screened:
    """`first_used` is in tokens, and `most` limits the number of readings."""
    tokens, loss = evaluations["tokens"].to_numpy(), evaluations["loss"].to_numpy()
    breaks = events["tokens"][events["kind"] != "note"].to_numpy()
    usable = np.isfinite(loss) & (tokens >= first_used)
    size = group_size(int(usable.sum()), most)
    episodes = []
    for one in plain_episodes(tokens, loss, breaks, size):
        stop = one.end or len(tokens)
        # The model judges the other rises better: it knows where the run was heading.
        unseen = tokens[stop - 1] < first_used or (size > 1 and stop - one.start <= size)
        if one.kind != "spike" or unseen:
            episodes.append(one)
            usable[one.start : stop] = False
    log_loss = np.log(np.where(usable, loss, 1.0))
    return Screened(
        route, evaluations, events, episodes, readings_of(tokens, log_loss, np.flatnonzero(usable), size, breaks)
    )


def examine(screened: Screened, courses: list[Course], knots: np.ndarray, columns: np.ndarray) -> Examined:
    route, readings = screened.route, screened.readings
    mean, shared, own = pooled(courses, columns[np.searchsorted(knots, readings.tokens)])
    residuals, grouped = readings.log_loss - mean, readings.group_size > 1
    terms = _event_terms(screened, residuals)

    def scatter(rows: np.ndarray, fixed: np.ndarray, scaled: np.ndarray, factors: np.ndarray) -> Scatter:
        added = design(terms, route, readings.tokens[rows]) * [term.prior_size for term in terms]
        block, noise = np.ix_(rows, rows), courses[0].noise / np.sqrt(readings.group_size)
        share, noise_shares = route.share(readings.tokens[rows]), readings.noise_shares[rows]
        return Scatter(fixed[block] + added @ added.T, scaled[block], share, noise_shares, noise, factors)

    # A run's own course can lie at any level, however far that is from the forecast.
    own_course = scatter(
        np.arange(len(readings)), np.full_like(shared, ANY_LEVEL**2), shared + own, changes.FLEXIBILITIES
    )
    ended = bool((readings.tokens >= ENDED * route.total).any())
    episodes, kept = list(screened.episodes), np.ones(len(readings), dtype=bool)
    for change in changes.find_changes(own_course, residuals, grouped, ended):
        kept[changes.left_out(change, grouped)] = False
        episode = _among_evaluations(change, screened)
        if change.kind != "spike":
            began = screened.evaluations["tokens"].iloc[episode.start]
            start = began if change.kind == "shift" else readings.tokens[changes.origin(change)]
            terms.append(Term(change.kind, start, changes.prior_size(change), len(episodes)))
        episodes.append(episode)
    used = np.flatnonzero(kept)
    # One run cannot show how large offsets between runs are, so its own terms keep the rungs' size.
    final = scatter(used, shared, own, np.ones(1))
    return Examined(screened, knots, columns, used, episodes, terms, final.grid[:, :2], final.weights(residuals[used]))


def _event_terms(screened: Screened, residuals: np.ndarray) -> list[Term]:
    terms = []
    for row, (kind, tokens) in enumerate(zip(screened.events["kind"], screened.events["tokens"], strict=True)):
        if kind != "note" and tokens <= screened.route.total:
            after = np.searchsorted(screened.readings.tokens, tokens)
            # The prior gives way to a larger jump, so that an event of any size explains it.
            jump = residuals[after] - residuals[after - 1] if 0 < after < len(residuals) else 0.0
            terms.append(Term(kind, tokens, max(EVENT_SIZES[kind], abs(jump)), row))
    return terms


def _among_evaluations(change: Episode, screened: Screened) -> Episode:
    members = screened.readings.members
    start = members[change.start][0]
    if change.kind == "shift" and screened.readings.group_size > 1:
        around = np.concatenate(members[change.start - 1 : change.start + 2])
        start = around[best_split(np.log(screened.evaluations["loss"].to_numpy()[around]))]
    end = None if change.end is None else members[change.end][0]
    return replace(change, start=start, noticed=members[change.noticed][-1], end=end)
