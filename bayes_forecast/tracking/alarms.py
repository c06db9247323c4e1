"""A run's alarms, each with its status, and the sizes of its declared events."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import Row, interval_levels, summarise
from bayes_forecast.record import Issued
from bayes_forecast.tracking import watches
from bayes_forecast.tracking.alignment import LiveRun
from bayes_forecast.tracking.anomalies import FAILURES, Episode
from bayes_forecast.tracking.examination import design
from bayes_forecast.tracking.plausible import is_plausible
from bayes_forecast.tracking.silence import is_left_behind
from bayes_forecast.tracking.standing import implausible_stretch
from bayes_forecast.tracking.update import Updated

ALARM_COLUMNS = (
    "run",
    "metric",
    "kind",
    "status",
    "step",
    "tokens",
    "noticed_step",
    "size",
    "event",
)
EVENT_COLUMNS = (
    "run",
    "step",
    "tokens",
    "event",
    "kind",
    "status",
    "together_with",
    *interval_levels(),
    "onset_evaluations",
)
UNDONE = 1 / 3  # a judgement: a change is made good once no more than this share of it is left
EXPLAINABLE = ("shift", "drift", "spike")
GROWN = 1 / 3  # a judgement: an acknowledged alarm opens again once it is this much larger
LEAST_GROWTH = 0.01  # a judgement, in log loss: well above the noise of three evaluations' median
LONGEST_RISE = 12  # a judgement, in readings: what an event does to the loss is done by then
LONGEST_SHARE = 0.2  # a judgement: the same as a share of the run, where evaluations are far apart
FEWEST_RISES = 4  # a judgement: the readings that it takes to see a rise go on


@dataclass(frozen=True, eq=False)
class Series:
    """A metric's values, in a table with `step`, `tokens` and `loss`, and how they are judged.

    `power` turns a change of the log value into the change of log loss that is as grave.
    """

    name: str
    values: pd.DataFrame
    power: float = 1.0

    @property
    def tokens(self) -> np.ndarray:
        return self.values["tokens"].to_numpy()

    def level_before(self, position: int) -> float:
        """The last finite value before a position."""
        earlier = self.values["loss"].to_numpy()[:position]
        earlier = earlier[np.isfinite(earlier)]
        return earlier[-1] if len(earlier) else np.nan


def alarm_rows(fit: Fit, issued: Issued, updated: Updated, metric: str) -> list[Row]:
    """The alarms of the tracked metric, of the watched ones and of the log itself."""
    live = updated.run.live
    tracked = Series(metric, live.evaluations)
    rows = []
    episodes = _sized_episodes(updated)
    departure = np.full(len(live.evaluations), np.nan)
    if live.since:
        departure = _departure(updated) - _later_shifts(updated)
    for episode in episodes:
        rows.append(_alarm(episode, tracked, departure, updated))
    for episode, event in _outgrown_events(updated):
        row = _alarm(episode, tracked, _departure(updated, episode), updated, explainable=False)
        rows.append(row | {"event": event})

    # A loss that a failure has taken far from the forecast needs no second alarm.
    is_alarmed = any(row["status"] != "recovered" and row["kind"] in FAILURES for row in rows)
    far = None if is_alarmed else implausible_stretch(fit, issued, updated)
    if far:
        episode, gaps = far
        latest = live.evaluations["loss"].to_numpy()[np.isfinite(gaps)][-1]
        row = _alarm(episode, tracked, gaps, updated)
        rows.append(row | {"size": -latest * np.expm1(-episode.size)})

    every_series = [tracked]
    for name, values in live.watched.items():
        series = Series(name, values, watches.power(name))
        every_series.append(series)
        for episode in watches.episodes(name, values, live):
            logged = np.log(values["loss"].to_numpy() / series.level_before(episode.start))
            rows.append(_alarm(episode, series, logged, updated))
    for series in every_series:
        if is_left_behind(series.tokens, live.log_end, live.plan.total):
            last = len(series.tokens) - 1
            row = _alarm(Episode("stale", last, last), series, np.full(last + 1, np.nan), updated)
            rows.append(row | {"noticed_step": live.step_map.steps_at(live.log_end)})
    rows += _log_alarms(live, metric)
    return [{"run": live.plan.name} | row for row in rows]


def _log_alarms(live: LiveRun, metric: str) -> Iterator[Row]:
    """While the log cannot be followed nothing is known of the run, so these are always open."""
    step = live.step_map.steps_at(live.log_end)
    alarm = {"metric": metric, "status": "open", "step": step, "tokens": live.log_end}
    if live.unread_lines:
        yield alarm | {"kind": "unreadable", "noticed_step": step}
    elif live.heartbeat and live.heartbeat.has_stopped:
        yield alarm | {"kind": "stopped", "noticed_step": step}


def _departure(updated: Updated, since: Episode | None = None) -> np.ndarray:
    """How far each evaluation's log loss is from the curve that the run would have followed.

    That curve has none of the changes that were found in the log, nor the events that came with
    or after the episode `since`.
    """
    run = updated.run
    tokens = run.live.evaluations["tokens"].to_numpy()
    knots = updated.knots
    sizes = np.median(updated.sizes, axis=0)
    before = np.inf if since is None else np.r_[0, tokens][since.start]
    kept = np.array([term.declared and term.tokens < before for term in run.terms], dtype=bool)
    smooth = np.median(updated.curves.link.log_loss(updated.curves.latent), axis=0)
    curve = np.interp(np.log(tokens), np.log(knots), smooth)
    curve += design(run.terms, run.plan, tokens)[:, kept] @ sizes[kept]
    return np.log(run.live.evaluations["loss"].to_numpy()) - curve


def _later_shifts(updated: Updated) -> np.ndarray:
    """What shifts since the acknowledgement add to each log loss. They have their own alarms."""
    run = updated.run
    tokens = run.live.evaluations["tokens"].to_numpy()
    is_later = [term.kind == "shift" and term.tokens >= run.live.since for term in run.terms]
    return design(run.terms, run.plan, tokens) @ (np.median(updated.sizes, axis=0) * is_later)


def _outgrown_events(updated: Updated) -> Iterator[tuple[Episode, str]]:
    """What events cannot explain: a change of an implausible size, or a rise that goes on."""
    run = updated.run
    tokens = run.live.evaluations["tokens"].to_numpy()
    sizes = np.median(updated.sizes, axis=0)
    groups: dict[int, list[int]] = {}  # events with no reading between them act as one
    for index, term in enumerate(run.terms):
        if term.declared:
            groups.setdefault(int(np.searchsorted(run.tokens, term.tokens)), []).append(index)
    for first, group in groups.items():
        terms = [run.terms[index] for index in group]
        if not 0 < first < len(run.tokens):
            continue
        effect = design(terms, run.plan, run.tokens[first:]) @ sizes[group]
        is_rising = _goes_on_rising(effect, (run.tokens[-1] - terms[0].tokens) / run.plan.total)
        if is_rising or not is_plausible(effect[-1], [term.kind for term in terms]):
            start = int(np.searchsorted(tokens, terms[0].tokens))
            kind = "drift" if any(term.onset for term in terms) else "shift"
            names = [run.live.events["event"].iloc[term.source] for term in terms]
            yield Episode(kind, start, len(tokens) - 1, size=effect[-1]), "; ".join(names)


def _goes_on_rising(effect: np.ndarray, share: float) -> bool:
    """Whether an event's effect at each reading, over that share of the run, is still growing."""
    is_long = len(effect) > LONGEST_RISE or (share > LONGEST_SHARE and len(effect) >= FEWEST_RISES)
    if not is_long or effect[-1] <= LEAST_GROWTH:
        return False
    gaps = max(min(len(effect), LONGEST_RISE) // 3 - 1, 1)
    lately = effect[-1] - effect[-1 - gaps]
    # Of an even rise, the latest readings hold their share; of one that is ending, far less.
    return bool(lately > effect[-1] * gaps / len(effect) / 4)


def _sized_episodes(updated: Updated) -> list[Episode]:
    """The episodes with the sizes that the update found, and ended where later ones undid them."""
    run = updated.run
    found = [index for index, term in enumerate(run.terms) if not term.declared]
    places = np.array([*(run.terms[index].tokens for index in found), *run.tokens[-1:]])
    effects = design(run.terms, run.plan, places) * np.median(updated.sizes, axis=0)
    effects = effects[:, found]
    undone = _undone(effects)
    episodes = list(run.episodes)
    for column, index in enumerate(found):
        source = run.terms[index].source
        episode = replace(episodes[source], size=effects[-1, column])
        episodes[source] = replace(episode, end=episode.noticed) if column in undone else episode
    return episodes


def _undone(effects: np.ndarray) -> set[int]:
    """The changes that later ones have cancelled, together with those.

    `effects` is `(places, changes)`, in log loss. The places are each change's start, then now.
    """
    undone: set[int] = set()
    count = effects.shape[1]
    for first in range(count):
        for last in range(first + 1, count):
            left = effects[-1, first : last + 1].sum()
            if first not in undone and abs(left) < UNDONE * abs(effects[last, first]):
                undone |= set(range(first, last + 1))
    return undone


def _alarm(
    episode: Episode,
    series: Series,
    departure: np.ndarray,
    updated: Updated,
    explainable: bool = True,
) -> Row:
    """`departure` is how far off each of the series' values is, as a log ratio."""
    since = updated.run.live.since
    steps = series.values["step"].to_numpy()
    causes = _causes(episode, series, updated) if explainable else []
    if episode.end is not None:
        status = "recovered"
    elif causes:
        status = "explained"
    elif series.tokens[episode.start] < since and not _has_grown(episode, series, departure, since):
        status = "acknowledged"
    else:
        status = "open"
    return {
        "metric": series.name,
        "kind": episode.kind,
        "status": status,
        "step": steps[episode.start],
        "tokens": series.tokens[episode.start],
        "noticed_step": steps[episode.noticed],
        "size": series.level_before(episode.start) * np.expm1(episode.size),
        "event": "; ".join(causes) or None,
    }


def _has_grown(episode: Episode, series: Series, departure: np.ndarray, since: float) -> bool:
    """Whether the series is further off than when the alarm was acknowledged."""
    own = np.isfinite(departure) & (np.arange(len(departure)) >= episode.start)
    earlier = departure[own & (series.tokens <= since)]
    later = departure[own & (series.tokens > since)]
    if not len(earlier) or not len(later):
        return False
    window = max(3, len(departure) // 100)  # a dense log is noisier, and has more to average
    scale = abs(series.power) * np.sign(episode.size)
    then = scale * np.median(earlier[-window:])
    now = scale * np.median(departure[own][-window:])
    return bool(now - then > max(GROWN * abs(then), LEAST_GROWTH))


def _causes(episode: Episode, series: Series, updated: Updated) -> list[str]:
    """The events at which an episode began, if they can explain it."""
    is_rising = episode.kind == "drift" and episode.size > 0
    if episode.kind not in EXPLAINABLE or is_rising:
        return []
    onsets = {term.source: term.onset for term in updated.run.terms if term.declared}
    causes = {}
    for row, (_, event, kind, start) in enumerate(updated.run.live.events.itertuples(index=False)):
        first, last = np.searchsorted(series.tokens, [start, start + onsets.get(row, 0)])
        if kind != "measurement":
            last = max(last, first + 1)  # a change in training can take another evaluation to show
        if kind != "note" and first <= episode.start <= last:
            causes[event] = kind
    return list(causes) if is_plausible(episode.size * series.power, causes.values()) else []


def event_rows(updated: Updated) -> list[Row]:
    """Each declared event, with its size in the unit of the loss."""
    run = updated.run
    events = run.live.events
    term_of = {term.source: index for index, term in enumerate(run.terms) if term.declared}
    rows = []
    for number, event in enumerate(events[events["kind"] != "planned"].to_dict("records")):
        row = {"run": run.plan.name, **event}
        if number in term_of:
            row |= _event_size(updated, number, term_of)
        else:
            is_late = event["kind"] != "note" and event["tokens"] > run.plan.total
            row["status"] = "after the end" if is_late else "noted"
        rows.append(row)
    return rows


def _event_size(updated: Updated, number: int, term_of: dict[int, int]) -> Row:
    """Past events with no reading between them share one size."""
    run = updated.run
    events = run.live.events
    next_reading = np.searchsorted(run.tokens, events["tokens"])
    is_past = next_reading[number] < len(run.tokens)
    group = [number]
    if is_past:
        group = [other for other in term_of if next_reading[other] == next_reading[number]]
    columns = [term_of[other] for other in group]
    complete = max(run.terms[column].tokens + run.terms[column].onset for column in columns)

    after = np.exp(updated.curve(np.array([max(complete, updated.knots[0])]))[:, 0])
    log_size = updated.sizes[:, columns].sum(axis=1)
    row = summarise(-after * np.expm1(-log_size))
    others = [events["event"].iloc[other] for other in group if other != number]
    row["together_with"] = "; ".join(others) or None
    row["status"] = "estimated" if is_past else "to come"
    if is_past:
        span = [events["tokens"].iloc[number], complete * (1 + 1e-12)]
        first, last = np.searchsorted(run.live.evaluations["tokens"], span, "right")
        row["onset_evaluations"] = max(last - first, 1)
    return row
