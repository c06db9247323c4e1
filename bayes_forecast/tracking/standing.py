"""Where a run stands against the forecast as it was issued."""

from dataclasses import replace

import numpy as np

from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import Row, quantiles
from bayes_forecast.prediction import DRAWS
from bayes_forecast.prediction.run_plan import ENDED, RunPlan
from bayes_forecast.record import ISSUED_LEVELS, Issued
from bayes_forecast.tracking.anomalies import FAILURES, Episode
from bayes_forecast.tracking.examination import first_judged
from bayes_forecast.tracking.update import Updated

STANDING_COLUMNS = (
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
    "compute_factor",
    "ended",
    "error",
    "in_50",
    "in_90",
    "expected_median",
    "expected_lower_90",
    "expected_upper_90",
)
TOO_EARLY = "too early to judge"
WORST_FIRST = ("alarm", "failed", "stale", "behind", "on track", "ahead", TOO_EARLY)
SICK = ("alarm", "failed", "stale")
SILENCES = ("stale", "stopped", "unreadable")  # kinds of alarm
FATAL = (*FAILURES, "implausible")  # kinds of alarm that leave no run to judge
AHEAD_BELOW = 5.0  # percentile: the lower end of the 90% interval
BEHIND_ABOVE = 95.0  # percentile: its upper end
MOST_SCORED = 200  # a judgement: evaluations enough for the coverage of an ended run
LAW_DRAWS = 200  # a judgement: enough for the median of the law
LOG_FACTORS = np.linspace(-np.log(1000), np.log(1000), 57)  # the compute factors that are tried
# A judgement: a run that is 20% off is still followed, and a loss in bits is 1.44 times one in
# nats. Before a run can be judged, the forecast says less.
IMPLAUSIBLE = np.log(1.3)
IMPLAUSIBLE_EARLY = np.log(2)
FIRST_PLAUSIBLE = 0.02  # a judgement: the share of a run by which any model has learnt something


def standing_row(fit: Fit, issued: Issued, updated: Updated, alarms: list[Row], metric: str) -> Row:
    """The standing at the latest evaluation that is neither NaN nor part of a spike."""
    live = updated.run.live
    row: Row = dict.fromkeys(STANDING_COLUMNS, np.nan)
    row |= {"run": live.plan.name, "standing": TOO_EARLY, "ended": False}
    row |= _place(fit, issued, updated)

    lasting = {alarm["kind"] for alarm in alarms if alarm["status"] == "open"}
    # Once its alarm is acknowledged, only the standing says that the run is sick.
    is_written_off = any(
        alarm["metric"] == metric and alarm["status"] == "acknowledged" and alarm["kind"] in FATAL
        for alarm in alarms
    )
    has_diverged = "divergence" in lasting and row["standing"] != "behind"
    if is_written_off or has_diverged or "nan" in lasting:
        row["standing"] = "failed"
    elif any(alarm["kind"] in SILENCES and alarm["metric"] == metric for alarm in alarms):
        row["standing"] = "stale"
    return row


def implausible_stretch(
    fit: Fit, issued: Issued, updated: Updated
) -> tuple[Episode, np.ndarray] | None:
    """The latest evaluations, if they are far from anything that was forecast.

    That is beyond `IMPLAUSIBLE`, and twice as far from the median as the 90% interval reaches.
    The array is log(loss / median) by evaluation, and NaN where that was not worked out.
    """
    plan = updated.run.plan
    tokens = updated.run.live.evaluations["tokens"].to_numpy()
    warmup = np.nan_to_num(plan.issued["warmup_tokens"])
    first = max(warmup, FIRST_PLAUSIBLE * plan.issued["total_tokens"])
    rows = _thinned(np.flatnonzero(usable(updated) & (tokens >= first)), MOST_SCORED)
    if not len(rows):
        return None
    expected = np.log(expected_quantiles(fit, issued, plan, tokens[rows]))
    lower, median, upper = band(expected)
    gap = np.log(without_offsets(updated)[rows]) - median
    least = np.where(tokens[rows] < first_judged(fit, plan), IMPLAUSIBLE_EARLY, IMPLAUSIBLE)
    half_width = np.where(gap < 0, median - lower, upper - median)
    is_far = np.abs(gap) > np.maximum(least, 2 * half_width)
    if not is_far[-1]:
        return None
    start = int(rows[np.flatnonzero(~is_far).max(initial=-1) + 1])
    gaps = np.full(len(tokens), np.nan)
    gaps[rows] = gap
    return Episode("implausible", start, start, size=gap[-1]), gaps


def band(expected: np.ndarray) -> np.ndarray:
    """The lower end of the 90% interval, the median and the upper end, from all the levels."""
    return expected[np.searchsorted(ISSUED_LEVELS, np.array([0.05, 0.5, 0.95]) - 1e-9)]


def usable(updated: Updated) -> np.ndarray:
    """Which evaluations are neither NaN nor part of a spike."""
    is_usable = np.isfinite(updated.run.live.evaluations["loss"].to_numpy())
    for episode in updated.run.episodes:
        if episode.kind == "spike":
            is_usable[episode.start : episode.end] = False
    return is_usable


def _thinned(rows: np.ndarray, most: int) -> np.ndarray:
    """At most so many, evenly spaced, with the last."""
    if not len(rows):
        return rows
    return np.unique(rows[np.linspace(len(rows) - 1, 0, most).astype(int)])


def without_offsets(updated: Updated) -> np.ndarray:
    """Each evaluation's loss, less the estimated effect of declared changes of measurement."""
    evaluations = updated.run.live.evaluations
    loss = evaluations["loss"].to_numpy(copy=True)
    for index, term in enumerate(updated.run.terms):
        if term.kind == "measurement":
            is_after = evaluations["tokens"].to_numpy() >= term.tokens
            loss[is_after] *= np.exp(-np.median(updated.sizes[:, index]))
    return loss


def expected_quantiles(fit: Fit, issued: Issued, plan: RunPlan, tokens: np.ndarray) -> np.ndarray:
    """The quantiles that a run is judged against, as `(levels, points)`.

    They are the stored ones, and NaN where none were stored. After a change of plan nothing was
    issued, so there they are the fit's forecast of the new plan.
    """
    expected = issued.quantiles_at(plan.name, np.minimum(tokens, plan.issued["total_tokens"]))
    replanned = tokens > plan.as_issued_until
    if replanned.any():
        rng = np.random.default_rng(fit.seed)
        parts = []
        for component, weight in fit.weighted:
            points = plan.points(component.model.data.scaling, tokens[replanned])
            parts.append(component.predict(points, max(round(weight * DRAWS), 1)).sample(rng)[1])
        expected[:, replanned] = quantiles(np.exp(np.concatenate(parts)), ISSUED_LEVELS)
    return expected


def _place(fit: Fit, issued: Issued, updated: Updated) -> Row:
    run = updated.run
    plan = run.plan
    tokens = run.live.evaluations["tokens"].to_numpy()
    logged = run.live.evaluations["loss"].to_numpy()
    is_usable = usable(updated)
    if not is_usable.any():
        return {}

    loss = without_offsets(updated)
    last = np.flatnonzero(is_usable)[-1]
    ended = bool(tokens[-1] >= ENDED * plan.total)
    row = {
        "step": run.live.evaluations["step"].iloc[last],
        "tokens": tokens[last],
        "progress": tokens[last] / plan.total,
        "ended": ended,
        "loss": loss[last],
        "offset": logged[last] - loss[last],
    }
    judged = np.flatnonzero(is_usable & (tokens >= first_judged(fit, plan)))
    if not len(judged):
        return row
    judged = _thinned(judged, MOST_SCORED if ended else 1)
    expected = expected_quantiles(fit, issued, plan, tokens[judged])
    if np.isnan(expected[0, -1]):
        return row

    percentiles = _percentiles(loss[judged], expected)
    lower, median, upper = band(expected[:, -1])
    row |= {
        "standing": _verdict(percentiles[-1]),
        "issued_median": median if tokens[last] <= plan.as_issued_until else np.nan,
        "expected_median": median,
        "expected_lower_90": lower,
        "expected_upper_90": upper,
        "difference": loss[last] - median,
        "percentile": percentiles[-1],
        "compute_factor": _compute_factor(fit, plan, tokens[last], np.log(loss[last] / median)),
    }
    if ended:
        row["error"] = 100 * (median - loss[last]) / loss[last]
        for width in (50, 90):
            row[f"in_{width}"] = 100 * np.mean(np.abs(percentiles - 50) <= width / 2)
    return row


def _percentiles(loss: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Of each loss among its column of `(levels, points)` quantiles, where there are any."""
    stored = np.flatnonzero(np.isfinite(expected[0]))
    return 100 * np.array([np.interp(loss[i], expected[:, i], ISSUED_LEVELS) for i in stored])


def _verdict(percentile: float) -> str:
    if percentile < AHEAD_BELOW:
        return "ahead"
    return "behind" if percentile > BEHIND_ABOVE else "on track"


def _compute_factor(fit: Fit, plan: RunPlan, tokens: float, log_gap: float) -> float:
    """The multiple c of compute at which the law would have forecast the loss that was seen.

    It solves log L(N sqrt(c), D sqrt(c)) - log L(N, D) = `log_gap`, and is NaN beyond 1,000.
    """
    gain = np.zeros(len(LOG_FACTORS))
    for component, weight in fit.weighted:
        points = plan.points(component.model.data.scaling, np.full(len(LOG_FACTORS), tokens))
        scaled = {
            name: points.feature(name) + LOG_FACTORS / 2
            for name in ("log_size", "log_length", "log_tokens", "log_area")
        }
        log_law = component.model.log_law(component.draws(LAW_DRAWS), replace(points, **scaled))
        log_loss = np.median(log_law, axis=0)
        gain += weight * (log_loss[len(log_loss) // 2] - log_loss)
    gain = np.maximum.accumulate(gain)
    return float(np.exp(np.interp(-log_gap, gain, LOG_FACTORS, left=np.nan, right=np.nan)))
