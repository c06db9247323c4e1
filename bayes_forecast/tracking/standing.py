"""Where a run stands against the forecast as issued."""

from dataclasses import replace
from typing import Any

import numpy as np

from bayes_forecast.fitting import ISSUED_LEVELS, Fit, Issued
from bayes_forecast.runs.schedules import warmup_share
from bayes_forecast.tracking.route import ENDED, Route
from bayes_forecast.tracking.update import Updated

TOO_EARLY = "too early to judge"
ON_TRACK = (5.0, 95.0)  # percentiles: the issued 90% interval
LOG_FACTORS = np.linspace(-np.log(1000), np.log(1000), 57)
DRAWS, FEW_DRAWS, MOST_JUDGED = 4000, 200, 200
COLUMNS = (
    *("run", "standing", "step", "tokens", "progress", "loss", "offset", "issued_median", "difference", "percentile"),
    *("compute_factor", "ended", "error", "in_50", "in_90"),
)


def first_judged(fit: Fit, route: Route) -> float:
    """In tokens: past the warm-up, and no earlier in the run than some rung's first checkpoint."""
    share = max(warmup_share(route.plan) * (1 + 1e-6), min(fit.ladder.progress.min(), ENDED) * (1 - 1e-6))
    return share * route.plan["total_tokens"]


def standing_of(fit: Fit, issued: Issued, updated: Updated) -> dict[str, Any]:
    """One row of `COLUMNS`, from the latest evaluation that is neither NaN nor part of a spike."""
    run, route = updated.run, updated.run.route
    evaluations = run.screened.evaluations
    tokens, loss = evaluations["tokens"].to_numpy(), evaluations["loss"].to_numpy()
    sound = np.isfinite(loss)
    for episode in run.episodes:
        if episode.kind == "spike":
            sound[episode.start : episode.end] = False
    row: dict[str, Any] = dict.fromkeys(COLUMNS, np.nan) | {"run": route.name, "standing": TOO_EARLY, "ended": False}
    if not sound.any():
        return row
    for index, term in enumerate(run.terms):
        if term.kind == "measurement":
            loss = loss * np.exp(-np.median(updated.sizes[:, index]) * (tokens >= term.tokens))
    last = np.flatnonzero(sound)[-1]
    row |= {"step": evaluations["step"].iloc[last], "tokens": tokens[last], "loss": loss[last]}
    row["offset"] = evaluations["loss"].iloc[last] - loss[last]
    row |= {"progress": tokens[last] / route.total, "ended": bool(tokens[-1] >= ENDED * route.total)}
    if not len(judged := np.flatnonzero(sound & (tokens >= first_judged(fit, route)))):
        return row

    judged = np.unique(judged[np.linspace(len(judged) - 1, 0, MOST_JUDGED if row["ended"] else 1).astype(int)])
    quantiles = _issued_quantiles(fit, issued, route, tokens[judged])
    levels = 100 * np.array([np.interp(loss[i], q, ISSUED_LEVELS) for i, q in zip(judged, quantiles.T, strict=True)])
    median = float(np.interp(0.5, ISSUED_LEVELS, quantiles[:, -1]))
    row |= {
        "standing": "ahead" if levels[-1] < ON_TRACK[0] else "behind" if levels[-1] > ON_TRACK[1] else "on track",
        "issued_median": median,
        "difference": loss[last] - median,
        "percentile": levels[-1],
        "compute_factor": _compute_factor(fit, route, tokens[last], np.log(loss[last] / median)),
    }
    if row["ended"]:
        row["error"] = 100 * (median - loss[last]) / loss[last]
        row |= {f"in_{width}": 100 * np.mean(np.abs(levels - 50) <= width / 2) for width in (50, 90)}
    return row


def _issued_quantiles(fit: Fit, issued: Issued, route: Route, tokens: np.ndarray) -> np.ndarray:
    """By level and place: the stored ones at the plan's checkpoints, and the same fit's anywhere else."""
    own = np.flatnonzero(issued.hero.checkpoints["run"] == route.name)
    planned = issued.hero.checkpoints["tokens"].to_numpy()[own]
    nearest = np.abs(tokens[:, None] - planned).argmin(axis=1)
    quantiles = issued.quantiles[:, own[nearest]]
    elsewhere = ~np.isclose(planned[nearest], tokens, rtol=1e-3) | (
        tokens > (route.turn.tokens if route.turn else np.inf)
    )
    if elsewhere.any():
        rng, parts = np.random.default_rng(fit.seed), []
        for member, weight in fit.weighted:
            points = route.points(member.model.data.scaling, tokens[elsewhere])
            parts.append(member.predict(points, max(round(weight * DRAWS), 1)).sample(rng)[1])
        quantiles[:, elsewhere] = np.quantile(np.exp(np.concatenate(parts)), ISSUED_LEVELS, axis=0)
    return quantiles


def _compute_factor(fit: Fit, route: Route, tokens: float, log_gap: float) -> float:
    """The multiple of compute, split evenly over size and tokens, at which the law would have moved this far."""
    moved = np.zeros(len(LOG_FACTORS))
    for member, weight in fit.weighted:
        points = route.points(member.model.data.scaling, np.full(len(LOG_FACTORS), tokens))
        scaled = ("log_size", "log_length", "log_tokens", "log_area")
        points = replace(points, **{name: getattr(points, name) + LOG_FACTORS / 2 for name in scaled})
        log_loss = np.median(member.model.log_law(member.draws(FEW_DRAWS), points), axis=0)
        moved += weight * (log_loss[len(log_loss) // 2] - log_loss)
    return float(np.exp(np.interp(-log_gap, np.maximum.accumulate(moved), LOG_FACTORS, left=np.nan, right=np.nan)))
