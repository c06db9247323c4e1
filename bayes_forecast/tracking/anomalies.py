"""Find what happened to a run: NaN, spikes and divergence without a model, then shifts and drifts by a sequential test.

After each reading, the Bayes factor of "a change began at some earlier reading" against "nothing happened" is
summed over all beginnings. While nothing happens it is a martingale, so the chance that it ever reaches a
threshold is bounded (Ville's inequality) however often one looks.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from bayes_forecast.tracking.noise import NoiseGrid, log_densities, normalised, whiten

Kind = Literal["shift", "drift", "spike", "nan", "divergence", "stale"]

BASELINE_ROWS, NOISE_ROWS = 9, 200
SMALLEST_RISE = 0.01  # in log loss
SPIKE_SIGMAS = 7.0  # high, because a dense log gives noise very many chances
DIVERGED = 0.1  # a loss this far above its best has lost most of what scaling up bought
# The bound is loose for lasting shifts, so theirs is set by simulation: about one false alarm in twenty runs.
SHIFT_ODDS, DRIFT_ODDS, JUMP_ODDS = 3.0, 30.0, 100.0
RECOVERY_ODDS = 15.0
# Most runs bend less than the error model allows, and a change stands out more against a stiffer course.
FLEXIBILITIES = np.array([1.0, 0.3])
SHIFT_SIZE, DRIFT_SIZE = (
    0.015,
    0.1,
)  # prior standard deviations in log loss; a drift's is over a whole run
SHIFT_WINDOW, DRIFT_STRIDE = 12, 3  # which beginnings are tried: the latest few, and every third
LASTING = 3  # readings before a jump is called a shift
LONGEST_SPIKE = 20
BACK_ON_COURSE = 2.5  # standard deviations
HINDSIGHT = 4  # further readings that tell a shift from a drift
LONG_GAP = 10  # times the usual one; what comes after it says little about what came before
NEGLIGIBLE, HOPELESS = (
    1e-3,
    1e-7,
)  # weights of a size of noise: for one reading, and for the rest of the search


@dataclass(frozen=True)
class Episode:
    """Positions among a run's evaluations."""

    kind: Kind
    start: int
    noticed: int
    end: int | None = None  # the first evaluation that is back on course
    size: float = np.nan  # in log loss


def plain_episodes(
    tokens: np.ndarray, loss: np.ndarray, breaks: np.ndarray, longest: int
) -> list[Episode]:
    """NaN, rises and divergence, by position among all the evaluations. `breaks` are declared events' tokens."""
    finite = np.flatnonzero(np.isfinite(loss))
    log_loss, last_break = (
        np.log(loss[finite]),
        np.searchsorted(tokens[finite], breaks[breaks <= tokens[-1:].sum()]),
    )
    diverged = _divergence(log_loss, int(last_break.max(initial=0)))
    found = [
        rise for rise in _rises(log_loss, longest) if not diverged or rise.start < diverged.start
    ]
    return _failures(loss) + [
        replace(
            one,
            start=finite[one.start],
            noticed=finite[one.noticed],
            end=one.end and finite[one.end],
        )
        for one in [*found, *([diverged] if diverged else [])]
    ]


def _failures(loss: np.ndarray) -> list[Episode]:
    """Each stretch of evaluations that are NaN or infinite."""
    edges = np.flatnonzero(np.diff(np.r_[False, ~np.isfinite(loss), False]))
    return [
        Episode("nan", start, start, end if end < len(loss) else None)
        for start, end in edges.reshape(-1, 2)
    ]


def _rises(log_loss: np.ndarray, longest: int) -> list[Episode]:
    """Jumps above the level just before. One of more than `longest` evaluations may have others inside it."""
    baseline = pd.Series(log_loss).rolling(BASELINE_ROWS, min_periods=1).median().shift().to_numpy()
    margin = _margin(log_loss)
    found: list[Episode] = []
    clear = 0
    for start in np.flatnonzero(log_loss > baseline + margin).tolist():
        if start >= clear:
            end = _first_below(log_loss, start, baseline[start] + margin[start] / 2)
            stop = len(log_loss) if end is None else end
            found.append(
                Episode("spike", start, start, end, log_loss[start:stop].max() - baseline[start])
            )
            clear = stop if stop - start <= longest else start + BASELINE_ROWS
    return found


def _divergence(log_loss: np.ndarray, since: int) -> Episode | None:
    """Whether the last two evaluations are far above the best level since position `since`."""
    values = log_loss[since:]
    if len(values) < 3:
        return None
    best = np.minimum.accumulate(
        pd.Series(values).rolling(BASELINE_ROWS, min_periods=1).median().to_numpy()
    )
    margin = np.minimum.accumulate(_margin(log_loss)[since:][::-1])[::-1].clip(max=DIVERGED)
    above = values - best
    start = np.flatnonzero(above <= margin)[-1] + 1
    far = np.flatnonzero(above[start:] > DIVERGED + margin[start - 1]) + start
    # A loss that has come halfway down from its peak is a spike on the mend.
    if len(far) < 2 or far[-2] < len(values) - 2 or above[-2:].max() < above[start:].max() / 2:
        return None
    return Episode("divergence", since + start, since + far[1], None, above[-1])


def _margin(log_loss: np.ndarray) -> np.ndarray:
    """How far noise alone could lift each evaluation, judged from those before it."""
    bends = pd.Series(log_loss).diff().diff().abs()
    noise = (
        1.48 / np.sqrt(6) * bends.rolling(NOISE_ROWS, min_periods=BASELINE_ROWS).median().shift()
    )
    return np.maximum(SPIKE_SIGMAS * noise, SMALLEST_RISE).fillna(DIVERGED).to_numpy()


def _first_below(values: np.ndarray, start: int, level: float) -> int | None:
    reach = 64
    while not (below := values[start : start + reach] < level).any():
        if start + reach >= len(values):
            return None
        reach *= 8
    return start + int(below.argmax())


@dataclass(frozen=True, eq=False)
class Odds:
    """Log odds by the reading at which they are taken and the reading at which the change began."""

    shift: np.ndarray
    drift: np.ndarray
    weights: np.ndarray  # by candidate for the noise, after each reading


def find_changes(
    noise: NoiseGrid, residuals: np.ndarray, grouped: bool = False, ended: bool = False
) -> list[Episode]:
    """The episodes in order, by position among the readings. A drift's size is its slope over a whole run.

    Each one is allowed for before the search goes on. With `grouped` readings, a shift blurs two of them. Once
    the run has `ended`, no later reading can show its last jump to be a spike, so that counts as a shift.
    """
    found: list[Episode] = []
    kept, shared, earliest = np.ones(len(residuals), dtype=bool), noise.fixed.copy(), 1
    candidates = np.arange(len(noise.grid))
    while kept[earliest:].any():
        rows = np.flatnonzero(kept)
        block = np.ix_(rows, rows)
        view = replace(
            noise,
            fixed=shared[block],
            scaled=noise.scaled[block],
            share=noise.share[rows],
            noise_shares=noise.noise_shares[rows],
        )
        first = max(int(np.searchsorted(rows, earliest)), 1)
        odds = _odds(view, residuals[rows], first, candidates)
        if not (change := _first_change(view, odds, residuals[rows], first, grouped, ended)):
            break
        candidates = np.flatnonzero(
            odds.weights[:, max(change.start - 1, 0) :].max(axis=1) > HOPELESS
        )
        end = None if change.end is None else int(rows[change.end])
        change = replace(
            change, start=int(rows[change.start]), noticed=int(rows[change.noticed]), end=end
        )
        found.append(change)
        kept[left_out(change, grouped)] = False
        if change.kind != "spike":
            column = prior_size(change) * signature(
                change.kind, noise.share, noise.share[origin(change)]
            )
            shared += np.outer(column, column)
        earliest = change.start + 1
    return found


def left_out(change: Episode, grouped: bool) -> slice:
    """The readings that say nothing about the run's course."""
    if change.kind == "spike":
        return slice(change.start, change.end)
    return (
        slice(change.start - 1, change.start + 1)
        if grouped and change.kind == "shift"
        else slice(0)
    )


def origin(change: Episode) -> int:
    """The reading from which its signature counts: a drift is still 0 at the one before it shows."""
    return change.start - (change.kind == "drift")


def prior_size(change: Episode) -> float:
    return max(abs(change.size), DRIFT_SIZE if change.kind == "drift" else SHIFT_SIZE)


def signature(kind: str, share: np.ndarray, start: float | np.ndarray) -> np.ndarray:
    """What a change of size 1 does to the log loss."""
    return np.maximum(share - start, 0) if kind == "drift" else (share >= start).astype(float)


def _first_change(
    noise: NoiseGrid, odds: Odds, residuals: np.ndarray, earliest: int, grouped: bool, ended: bool
) -> Episode | None:
    count = len(residuals)
    drifted = _total(odds.drift, LASTING) > np.log(DRIFT_ODDS)
    raised = (
        drifted
        | (_total(odds.shift, LASTING) > np.log(SHIFT_ODDS))
        | (_total(odds.shift, 1) > np.log(JUMP_ODDS))
    )
    if not raised.any():
        return None
    noticed = int(raised.argmax())
    gaps = np.diff(noise.share)
    later = noticed + int(
        np.cumprod(gaps[noticed : noticed + HINDSIGHT] < LONG_GAP * np.median(gaps)).sum()
    )
    shifts, drifts = odds.shift[later, : noticed + 1], odds.drift[later, :noticed]
    start, drift_start = int(odds.shift[noticed].argmax()), int(odds.drift[noticed].argmax())
    is_gradual = (
        odds.drift[noticed, drift_start] > odds.shift[noticed, start]
        and noticed - drift_start >= LASTING - 1
    )
    if not (drifted[noticed] and is_gradual):
        off, covariance = _off_course(noise, odds, residuals, start)
        end = _recovery(off[:LONGEST_SPIKE], covariance, noticed - start + 1)
        if end is None and later > noticed and np.logaddexp.reduce(np.r_[shifts, drifts]) < 0:
            end = later - start  # it has faded, until "nothing happened" is likelier again
        if end or (count - start < LASTING and not ended):
            peak = off[np.abs(off[:end]).argmax()]
            return Episode("spike", start, noticed, start + end if end else None, peak)
    # A shift inside a group comes in two stages, which in hindsight would pass for a drift.
    if np.logaddexp.reduce(shifts) >= np.logaddexp.reduce(drifts) or (grouped and not is_gradual):
        start = int(shifts.argmax())
        off = _off_course(noise, odds, residuals, start)[0]
        size = np.median(off[:LASTING])
        if start < LASTING and size < 0 and earliest == 1:
            return Episode(
                "spike", 0, noticed, start, -size
            )  # the first readings had no course to stand out from
        return Episode("shift", start, max(noticed, min(start + LASTING, count) - 1), size=size)
    start = int(drifts.argmax())
    off = _off_course(noise, odds, residuals, start)[0]
    return Episode(
        "drift",
        start,
        noticed,
        size=off[later - start] / (noise.share[later] - noise.share[start - 1]),
    )


def _total(odds: np.ndarray, readings: int) -> np.ndarray:
    """After each reading, the log odds of any change that has lasted for so many readings."""
    return np.logaddexp.reduce(
        np.where(np.tri(len(odds), k=1 - readings, dtype=bool), odds, -np.inf), axis=1
    )


def _odds(noise: NoiseGrid, residuals: np.ndarray, earliest: int, candidates: np.ndarray) -> Odds:
    share, count = noise.share, len(residuals)
    factors, fits = (
        {k: noise.root(k) for k in candidates.tolist()},
        np.full((len(noise.grid), count), -np.inf),
    )
    fits[candidates] = np.cumsum(
        [log_densities(factor, residuals) for factor in factors.values()], axis=1
    )
    fits += noise.log_prior[:, None]
    weights = normalised(fits)
    log_weights = fits - fits.max(axis=0) + np.log(weights.max(axis=0))

    starts = np.arange(earliest, count)
    drift_starts = starts[(starts - earliest) % DRIFT_STRIDE == 0]
    steps = SHIFT_SIZE * signature("shift", share[:, None], share[starts])
    ramps = DRIFT_SIZE * signature("drift", share[:, None], share[drift_starts - 1])
    signatures, begun = np.hstack([steps, ramps]), np.r_[starts, drift_starts]
    order = np.argsort(begun, kind="stable")
    signatures = signatures[:, order]
    highest, summed = (
        np.full(signatures.shape, -1e300),
        np.zeros(signatures.shape),
    )  # a quicker running logaddexp
    for k, factor in factors.items():
        # A candidate counts only for the changes that begin while it is still in the running.
        if len(alive := np.flatnonzero(weights[k, earliest - 1 :] > NEGLIGIBLE)):
            tried = slice(np.count_nonzero(begun <= earliest + alive[-1]))
            rows = count if alive[-1] > SHIFT_WINDOW else min(count, earliest + 3 * SHIFT_WINDOW)
            head = factor[:rows, :rows]
            white = whiten(head, signatures[:rows, tried])
            fit = np.cumsum(white * whiten(head, residuals[:rows])[:, None], axis=0)
            precision = 1 + np.cumsum(white**2, axis=0)
            gain, before = (
                log_weights[k, :rows, None] + fit**2 / precision / 2,
                highest[:rows, tried],
            )
            top = np.maximum(before, gain)
            summed[:rows, tried] *= np.exp(np.maximum(before - top, -50))
            summed[:rows, tried] += np.exp(np.maximum(gain - top, -50)) / np.sqrt(precision)
            highest[:rows, tried] = top
    evidence = (highest + np.log(summed + 1e-300))[:, np.argsort(order)]

    # A change is as likely to begin in one stretch of the run as in any other, so the prior odds sum to 1.
    stretch = np.log(np.maximum(np.diff(share, prepend=0), 1e-12))
    shift, drift = np.full((2, count, count), -np.inf)
    shift[:, starts] = evidence[:, : len(starts)] + stretch[starts]
    drift[:, drift_starts] = (
        evidence[:, len(starts) :] + stretch[drift_starts] + np.log(DRIFT_STRIDE)
    )
    age = np.arange(count)[:, None] - np.arange(count)
    shift[(age < 0) | (age >= SHIFT_WINDOW + HINDSIGHT)], drift[age < 0] = -np.inf, -np.inf
    return Odds(shift, drift, weights)


def _off_course(
    noise: NoiseGrid, odds: Odds, residuals: np.ndarray, start: int
) -> tuple[np.ndarray, np.ndarray]:
    """How far the readings from `start` on are from what those before it foretold, and that forecast's covariance."""
    factor = noise.root(int(odds.weights[:, start - 1].argmax()))
    rest = factor[start:, start:]
    return rest @ whiten(factor, residuals)[start:], rest @ rest.T


def _recovery(off: np.ndarray, covariance: np.ndarray, first: int) -> int | None:
    """The first reading that is back on the old course, and likelier so than on a shifted one."""
    covariance = covariance[: len(off), : len(off)]
    spread = np.sqrt(np.diag(covariance))
    on_course = -0.5 * (off / spread) ** 2 - np.log(spread)
    shifted = log_densities(
        np.linalg.cholesky(covariance + max(np.abs(off).max(), SHIFT_SIZE) ** 2), off
    )
    for row in range(first, len(off)):
        is_back = abs(off[row]) < min(BACK_ON_COURSE * spread[row], np.abs(off[:row]).max() / 2)
        if is_back and on_course[row] - shifted[row] > (0 if row == 1 else np.log(RECOVERY_ODDS)):
            return row
    return None
