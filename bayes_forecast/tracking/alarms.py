"""The rows that say how a run is doing: its alarms, its declared events, and its standing against the forecast."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.fitting import ISSUED_LEVELS, Fit, Issued
from bayes_forecast.intervals import Row, interval_levels, quantiles, summarise
from bayes_forecast.tracking.alignment import LiveRun
from bayes_forecast.tracking.anomalies import Episode, plain_episodes
from bayes_forecast.tracking.prior_curve import median_law
from bayes_forecast.tracking.run_plan import ENDED, RunPlan
from bayes_forecast.tracking.update import DRAWS, Updated, design, first_judged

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
    *(
        "run",
        "step",
        "tokens",
        "event",
        "kind",
        "status",
        "together_with",
        *interval_levels(),
        "onset_evaluations",
    ),
)
STANDING_COLUMNS = (
    *(
        "run",
        "standing",
        "step",
        "tokens",
        "progress",
        "loss",
        "offset",
        "issued_median",
        "difference",
        "percentile",
    ),
    *("compute_factor", "ended", "error", "in_50", "in_90", "expected_median"),
)
TOO_EARLY = "too early to judge"
WORST_FIRST = ("alarm", "failed", "stale", "behind", "on track", "ahead", TOO_EARLY)
FAILURES = ("nan", "divergence")
ON_TRACK = (5.0, 95.0)  # percentiles: the 90% interval
UNDONE = 1 / 3  # a change has been made good once no more than this share of it is left
MISSED, RECENT = (
    3,
    10,
)  # a metric is stale once it has missed so many evaluations, at the spacing of the latest few
SHORTEST_SILENCE = (
    0.002  # of the run: a series that is logged at every step may be written out in batches
)
LOG_FACTORS = np.linspace(-np.log(1000), np.log(1000), 57)
MOST_JUDGED = 200


def alarm_rows(updated: Updated, metric: str, watched: str | None) -> list[Row]:
    run, live = updated.run, updated.run.live
    found = [index for index, term in enumerate(run.terms) if not term.declared]
    places = np.array([*(run.terms[index].tokens for index in found), *run.tokens[-1:]])
    effects = (design(run.terms, run.plan, places) * np.median(updated.sizes, axis=0))[:, found]
    sizes = {run.terms[index].source: effects[-1, column] for column, index in enumerate(found)}
    undone = {run.terms[found[column]].source for column in _undone(effects)}
    episodes = [
        replace(
            one, size=sizes.get(index, one.size), end=one.noticed if index in undone else one.end
        )
        for index, one in enumerate(run.episodes)
    ]
    onsets = {term.source: term.onset for term in run.terms if term.declared}
    series = [(metric, live.evaluations, episodes)]
    if watched and live.watched is not None:
        tokens, loss = live.watched["tokens"].to_numpy(), live.watched["loss"].to_numpy()
        series.append(
            (watched, live.watched, plain_episodes(tokens, loss, live.breaks, len(tokens) // 100))
        )
    return [
        {"run": run.plan.name, "metric": name} | _alarm(one, evaluations, live, onsets)
        for name, evaluations, own in series
        for one in [*own, *_silence(evaluations["tokens"].to_numpy(), live)]
    ]


def _silence(tokens: np.ndarray, live: LiveRun) -> list[Episode]:
    """An episode if the series has stopped while the log goes on."""
    if not len(tokens):
        return []
    gaps = np.diff(tokens[-RECENT - 1 :] if len(tokens) > 1 else [0, *tokens])
    allowed = max(MISSED * max(np.median(gaps), gaps[-1]), SHORTEST_SILENCE * live.plan.total)
    is_late = live.log_end - tokens[-1] > allowed and (
        len(tokens) > 1 or live.log_end > live.plan.total / 2
    )
    return [Episode("stale", len(tokens) - 1, len(tokens) - 1)] if is_late else []


def _alarm(
    episode: Episode, evaluations: pd.DataFrame, live: LiveRun, onsets: dict[int, float]
) -> Row:
    tokens, steps, loss = (evaluations[name].to_numpy() for name in ("tokens", "step", "loss"))
    earlier, causes = loss[max(episode.start - 100, 0) : episode.start], []
    for row, (_, event, kind, start) in enumerate(live.events.itertuples(index=False)):
        first, last = np.searchsorted(tokens, [start, start + onsets.get(row, 0)])
        # A change in training can take another evaluation to show; a change in measuring cannot.
        if kind != "note" and first <= episode.start <= max(last, first + (kind != "measurement")):
            causes += [event] * (episode.kind not in (*FAILURES, "stale"))
    states = {
        "recovered": episode.end is not None,
        "explained": bool(causes),
        "acknowledged": tokens[episode.start] < live.since,
        "open": True,
    }
    return {
        "kind": episode.kind,
        "status": next(name for name, holds in states.items() if holds),
        "step": steps[episode.start],
        "tokens": tokens[episode.start],
        "noticed_step": live.step_map.steps_at(live.log_end)
        if episode.kind == "stale"
        else steps[episode.noticed],
        "size": (earlier[np.isfinite(earlier)][-1:].sum() or np.nan) * np.expm1(episode.size),
        "event": "; ".join(causes) or None,
    }


def _undone(effects: np.ndarray) -> set[int]:
    """The changes that later ones have cancelled, with those. `effects` is by place (each start, then now)."""
    undone: set[int] = set()
    for first in range(effects.shape[1]):
        for last in range(first + 1, effects.shape[1]):
            if first not in undone and abs(effects[-1, first : last + 1].sum()) < UNDONE * abs(
                effects[last, first]
            ):
                undone |= set(range(first, last + 1))
    return undone


def event_rows(updated: Updated) -> list[Row]:
    """Each event with its size in the unit of the loss; events with no reading between them share one size."""
    run, events = updated.run, updated.run.live.events
    declared = {term.source: index for index, term in enumerate(run.terms) if term.declared}
    gaps, rows = np.searchsorted(run.tokens, events["tokens"]), []
    for number, event in enumerate(events[events["kind"] != "planned"].to_dict("records")):
        row = {
            "run": run.plan.name,
            **event,
            "status": "noted" if event["kind"] == "note" else "after the end",
        }
        if number in declared:
            is_past = gaps[number] < len(run.tokens)
            group = [
                other
                for other in declared
                if other == number or (is_past and gaps[other] == gaps[number])
            ]
            terms = [run.terms[declared[other]] for other in group]
            complete = max(term.tokens + term.onset for term in terms)
            size = updated.sizes[:, [declared[other] for other in group]].sum(axis=1)
            row |= summarise(
                -np.exp(updated.curve(np.array([max(complete, run.knots[0])]))[:, 0])
                * np.expm1(-size)
            )
            row["status"] = "estimated" if is_past else "to come"
            row["together_with"] = (
                "; ".join(events["event"].iloc[other] for other in group if other != number) or None
            )
            if is_past:
                seen = np.searchsorted(
                    run.live.evaluations["tokens"],
                    [event["tokens"], complete * (1 + 1e-12)],
                    "right",
                )
                row["onset_evaluations"] = max(seen[1] - seen[0], 1)
        rows.append(row)
    return rows


def standing_row(fit: Fit, issued: Issued, updated: Updated, alarms: list[Row], metric: str) -> Row:
    """From the latest evaluation that is neither NaN nor part of a spike."""
    row = (
        dict.fromkeys(STANDING_COLUMNS, np.nan)
        | {"standing": TOO_EARLY, "ended": False}
        | _place(fit, issued, updated)
    )
    lasting = {
        alarm["kind"]
        for alarm in alarms
        if alarm["status"] == "open"
        or (alarm["status"] == "acknowledged" and alarm["metric"] == metric)
    }
    if "nan" in lasting or ("divergence" in lasting and row["standing"] != "behind"):
        row["standing"] = "failed"
    elif _silence(updated.run.live.evaluations["tokens"].to_numpy(), updated.run.live):
        row["standing"] = "stale"
    return row | {"run": updated.run.plan.name}


def _place(fit: Fit, issued: Issued, updated: Updated) -> Row:
    run, plan = updated.run, updated.run.plan
    steps, tokens, logged = (
        run.live.evaluations[name].to_numpy() for name in ("step", "tokens", "loss")
    )
    sound, loss = np.isfinite(logged), logged
    for episode in run.episodes:
        if episode.kind == "spike":
            sound[episode.start : episode.end] = False
    if not sound.any():
        return {}
    for index, term in enumerate(run.terms):
        if term.kind == "measurement":
            loss = loss * np.exp(-np.median(updated.sizes[:, index]) * (tokens >= term.tokens))
    last, ended = np.flatnonzero(sound)[-1], bool(tokens[-1] >= ENDED * plan.total)
    row = {
        "step": steps[last],
        "tokens": tokens[last],
        "progress": tokens[last] / plan.total,
        "ended": ended,
    }
    row |= {"loss": loss[last], "offset": logged[last] - loss[last]}
    if not len(judged := np.flatnonzero(sound & (tokens >= first_judged(fit, plan)))):
        return row

    judged = np.unique(
        judged[np.linspace(len(judged) - 1, 0, MOST_JUDGED if ended else 1).astype(int)]
    )
    expected = _expected_quantiles(fit, issued, plan, tokens[judged])
    levels = 100 * np.array(
        [np.interp(loss[i], q, ISSUED_LEVELS) for i, q in zip(judged, expected.T, strict=True)]
    )
    median = float(np.interp(0.5, ISSUED_LEVELS, expected[:, -1]))
    row |= {
        "standing": "ahead"
        if levels[-1] < ON_TRACK[0]
        else "behind"
        if levels[-1] > ON_TRACK[1]
        else "on track",
        "issued_median": median if tokens[last] <= plan.as_issued_until else np.nan,
        "expected_median": median,
        "difference": loss[last] - median,
        "percentile": levels[-1],
        "compute_factor": _compute_factor(fit, plan, tokens[last], np.log(loss[last] / median)),
    }
    if ended:
        row["error"] = 100 * (median - loss[last]) / loss[last]
        row |= {
            f"in_{width}": 100 * np.mean(np.abs(levels - 50) <= width / 2) for width in (50, 90)
        }
    return row


def _expected_quantiles(fit: Fit, issued: Issued, plan: RunPlan, tokens: np.ndarray) -> np.ndarray:
    """By level and place: the stored ones at the issued plan's checkpoints, and the same fit's anywhere else."""
    own = np.flatnonzero(issued.hero.checkpoints["run"] == plan.name)
    planned = issued.hero.checkpoints["tokens"].to_numpy()[own]
    nearest = np.abs(tokens[:, None] - planned).argmin(axis=1)
    expected = issued.quantiles[:, own[nearest]]
    if (
        elsewhere := ~np.isclose(planned[nearest], tokens, rtol=1e-3)
        | (tokens > plan.as_issued_until)
    ).any():
        rng, parts = np.random.default_rng(fit.seed), []
        for member, weight in fit.weighted:
            points = plan.points(member.model.data.scaling, tokens[elsewhere])
            parts.append(member.predict(points, max(round(weight * DRAWS), 1)).sample(rng)[1])
        expected[:, elsewhere] = quantiles(np.exp(np.concatenate(parts)), ISSUED_LEVELS)
    return expected


def _compute_factor(fit: Fit, plan: RunPlan, tokens: float, log_gap: float) -> float:
    """The multiple of compute, split evenly over size and tokens, at which the law would have moved this far."""
    moved = np.zeros(len(LOG_FACTORS))
    for member, weight in fit.weighted:
        points = plan.points(member.model.data.scaling, np.full(len(LOG_FACTORS), tokens))
        scaled = ("log_size", "log_length", "log_tokens", "log_area")
        log_loss = median_law(
            member,
            replace(points, **{name: points.feature(name) + LOG_FACTORS / 2 for name in scaled}),
        )
        moved += weight * (log_loss[len(log_loss) // 2] - log_loss)
    return float(
        np.exp(
            np.interp(
                -log_gap, np.maximum.accumulate(moved), LOG_FACTORS, left=np.nan, right=np.nan
            )
        )
    )
