"""A run's alarms, each with its status, and the sizes of its declared events."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.intervals import Row, interval_levels, summarise
from bayes_forecast.tracking.alignment import LiveRun
from bayes_forecast.tracking.anomalies import Episode, plain_episodes
from bayes_forecast.tracking.examination import design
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
FAILURES = ("nan", "divergence")
UNDONE = 1 / 3  # a judgement: a change is made good once no more than this share of it is left
MISSED = 3  # a judgement: a metric is stale once it has missed so many evaluations
RECENT = 10  # a judgement: the evaluations that show a metric's present spacing
SHORTEST_SILENCE = 0.002  # a judgement, as a share of the run: dense logs are written in batches


def alarm_rows(updated: Updated, metric: str) -> list[Row]:
    """The alarms of the tracked metric and of the watched ones."""
    live = updated.run.live
    onsets = {term.source: term.onset for term in updated.run.terms if term.declared}
    series = [(metric, live.evaluations, _sized_episodes(updated))]
    for name, values in live.watched.items():
        tokens = values["tokens"].to_numpy()
        found = plain_episodes(tokens, values["loss"].to_numpy(), live.breaks, len(tokens) // 100)
        series.append((name, values, found))
    rows = []
    for name, values, episodes in series:
        for episode in [*episodes, *silence(values["tokens"].to_numpy(), live)]:
            alarm = _alarm(episode, values, live, onsets)
            rows.append({"run": live.plan.name, "metric": name} | alarm)
    return rows


def silence(tokens: np.ndarray, live: LiveRun) -> list[Episode]:
    """An episode if the series that was logged at `tokens` has stopped while the log goes on."""
    if not len(tokens):
        return []
    if len(tokens) == 1 and live.log_end <= live.plan.total / 2:
        return []
    gaps = np.diff(tokens[-RECENT - 1 :]) if len(tokens) > 1 else tokens
    spacing = max(np.median(gaps), gaps[-1])
    allowed = max(MISSED * spacing, SHORTEST_SILENCE * live.plan.total)
    last = len(tokens) - 1
    return [Episode("stale", last, last)] if live.log_end - tokens[-1] > allowed else []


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


def _alarm(episode: Episode, values: pd.DataFrame, live: LiveRun, onsets: dict[int, float]) -> Row:
    tokens = values["tokens"].to_numpy()
    steps = values["step"].to_numpy()
    causes = _causes(episode, tokens, live.events, onsets)
    if episode.end is not None:
        status = "recovered"
    elif causes:
        status = "explained"
    elif tokens[episode.start] < live.since:
        status = "acknowledged"
    else:
        status = "open"
    noticed = steps[episode.noticed]
    if episode.kind == "stale":
        noticed = live.step_map.steps_at(live.log_end)
    return {
        "kind": episode.kind,
        "status": status,
        "step": steps[episode.start],
        "tokens": tokens[episode.start],
        "noticed_step": noticed,
        "size": _level_before(values["loss"].to_numpy(), episode.start) * np.expm1(episode.size),
        "event": "; ".join(causes) or None,
    }


def _causes(
    episode: Episode, tokens: np.ndarray, events: pd.DataFrame, onsets: dict[int, float]
) -> list[str]:
    """The events at which an episode began."""
    if episode.kind in (*FAILURES, "stale"):
        return []
    causes = []
    for row, (_, event, kind, start) in enumerate(events.itertuples(index=False)):
        first, last = np.searchsorted(tokens, [start, start + onsets.get(row, 0)])
        if kind != "measurement":
            last = max(last, first + 1)  # a change in training can take another evaluation to show
        if kind != "note" and first <= episode.start <= last:
            causes.append(event)
    return causes


def _level_before(values: np.ndarray, position: int) -> float:
    """The last finite value before a position."""
    earlier = values[:position]
    earlier = earlier[np.isfinite(earlier)]
    return earlier[-1] if len(earlier) else np.nan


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
            row["status"] = "noted" if event["kind"] == "note" else "after the end"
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
