"""The tables of alarms and of declared events."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_forecast.intervals import interval_levels, summarise
from bayes_forecast.tracking.examination import design, plain_episodes
from bayes_forecast.tracking.screening import Episode
from bayes_forecast.tracking.update import Updated

ALARM_COLUMNS = ("run", "metric", "kind", "status", "step", "tokens", "noticed_step", "size", "event")
EVENT_COLUMNS = ("run", "step", "tokens", "event", "kind", "status", "together_with", *interval_levels())
UNDONE = 1 / 3  # a change has been made good once no more than this share of it is left


def run_alarms(updated: Updated, metric: str, since: float) -> list[dict[str, Any]]:
    """`since` is in tokens."""
    run = updated.run
    evaluations, events = run.screened.evaluations, run.screened.events
    found = [index for index, term in enumerate(run.terms) if not term.declared]
    places = np.array([*(run.terms[index].tokens for index in found), *run.tokens[-1:]])
    effects = (design(run.terms, run.route, places) * np.median(updated.sizes, axis=0))[:, found]
    sizes = {run.terms[index].source: effects[-1, column] for column, index in enumerate(found)}
    undone = {run.terms[found[column]].source for column in _undone(effects)}
    return [
        _alarm(one, sizes.get(index, one.size), index in undone, evaluations, events, since) | {"metric": metric}
        for index, one in enumerate(run.episodes)
    ]


def watched_alarms(evaluations: pd.DataFrame, events: pd.DataFrame, metric: str, since: float) -> list[dict[str, Any]]:
    breaks = events["tokens"][events["kind"] != "note"].to_numpy()
    tokens, loss = evaluations["tokens"].to_numpy(), evaluations["loss"].to_numpy()
    episodes = plain_episodes(tokens, loss, breaks, longest=len(tokens) // 100)
    return [_alarm(one, one.size, False, evaluations, events, since) | {"metric": metric} for one in episodes]


def run_events(updated: Updated) -> list[dict[str, Any]]:
    """Each event with its size in the unit of the loss; events with no reading between them share one size."""
    run = updated.run
    events, declared = run.screened.events, {term.source: i for i, term in enumerate(run.terms) if term.declared}
    gaps, rows = np.searchsorted(run.tokens, events["tokens"]), []
    for number, event in enumerate(events.to_dict("records")):
        row = {"run": run.route.name, **event, "status": "noted" if event["kind"] == "note" else "after the end"}
        if number in declared:
            is_past = gaps[number] < len(run.tokens)
            group = [other for other in declared if other == number or (is_past and gaps[other] == gaps[number])]
            place = np.clip(events["tokens"].iloc[group].max(), run.knots[0], None)
            size = updated.sizes[:, [declared[other] for other in group]].sum(axis=1)
            row |= summarise(-np.exp(updated.curve(np.array([place]))[:, 0]) * np.expm1(-size))
            row["status"] = "estimated" if is_past else "to come"
            row["together_with"] = "; ".join(events["event"].iloc[other] for other in group if other != number) or None
        rows.append(row)
    return rows


def _alarm(
    episode: Episode, size: float, undone: bool, evaluations: pd.DataFrame, events: pd.DataFrame, since: float
) -> dict[str, Any]:
    tokens, steps, loss = (evaluations[name].to_numpy() for name in ("tokens", "step", "loss"))
    earlier = loss[max(episode.start - 100, 0) : episode.start]
    level = earlier[np.isfinite(earlier)][-1:].sum() or np.nan
    # A change in training can take another evaluation to show; a change in measuring cannot.
    late = episode.start - np.searchsorted(tokens, events["tokens"])
    fits = ((events["kind"] != "note") & (late == 0)) | ((events["kind"] == "training") & (late == 1))
    causes = list(events["event"][fits]) if episode.kind not in ("nan", "divergence") else []
    states = {
        "recovered": episode.end is not None or undone,
        "explained": bool(causes),
        "acknowledged": tokens[episode.start] < since,
        "open": True,
    }
    return {
        "run": evaluations["run"].iloc[0],
        "kind": episode.kind,
        "status": next(name for name, holds in states.items() if holds),
        "step": steps[episode.start],
        "tokens": tokens[episode.start],
        "noticed_step": steps[episode.noticed],
        "size": level * np.expm1(size),
        "event": "; ".join(causes) or None,
    }


def _undone(effects: np.ndarray) -> set[int]:
    """The changes that later ones have cancelled, with those. `effects` is by place (each start, then now)."""
    undone: set[int] = set()
    for first in range(effects.shape[1]):
        for last in range(first + 1, effects.shape[1]):
            if first not in undone and abs(effects[-1, first : last + 1].sum()) < UNDONE * abs(effects[last, first]):
                undone |= set(range(first, last + 1))
    return undone
