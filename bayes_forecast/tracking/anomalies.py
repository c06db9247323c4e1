"""Find what happened to a run: NaN, spikes and divergence without a model, then shifts and drifts.

After each reading, the Bayes factor of "a change began at some earlier reading" against "nothing
happened" is summed over all beginnings. While nothing happens it is a martingale, so the chance
that it ever reaches a threshold is bounded (Ville's inequality) however often one looks.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayes_forecast.prediction.conditioning import log_densities, normalised, whiten
from bayes_forecast.tracking.noise import MAD_TO_SD, NoiseGrid
from bayes_forecast.tracking.plausible import LARGEST_RISE

FAILURES = ("nan", "divergence")  # the kinds that the forecast leaves out

# The checks without a model. All are judgements.
BASELINE_ROWS = 9  # evaluations whose median is the level just before
NOISE_ROWS = 200  # evaluations that show the noise
SMALLEST_RISE = 0.01  # in log loss
SPIKE_SIGMAS = 7.0  # high, because a dense log gives noise very many chances
DIVERGED = 0.1  # a loss this far above its best has lost most of what scaling up bought
EARLY_PACE = 1 / 3  # of its later pace: at first a rise has the run's own fall to overcome

# The odds that raise an alarm. Learnt: the bound is loose for lasting shifts, so these were set by
# simulation, for about one false alarm in twenty runs.
SHIFT_ODDS = 3.0
DRIFT_ODDS = 30.0
JUMP_ODDS = 100.0  # for a shift that has not lasted yet
RECOVERY_ODDS = 15.0

# The sequential test. All are judgements.
# Most runs bend less than the error model allows, and a change stands out against a stiffer curve.
FLEXIBILITIES = (1.0, 0.3)
SHIFT_SIZE = 0.015  # the prior standard deviation in log loss
DRIFT_SIZE = 0.1  # the same, over a whole run
SHIFT_WINDOW = 12  # a shift may have begun at any of so many of the latest readings
DRIFT_STRIDE = 3  # and a drift at every third reading
LASTING = 3  # readings before a jump is called a shift
LONGEST_SPIKE = 20  # readings
BACK_ON_CURVE = 2.5  # standard deviations
HINDSIGHT = 4  # further readings that tell a shift from a drift
LONG_GAP = 10  # times the usual one; what comes after it says little about what came before
NEGLIGIBLE = 1e-3  # the weight below which a size of noise is skipped for one beginning
HOPELESS = 1e-7  # and below which it is dropped for the rest of the search


@dataclass(frozen=True)
class Episode:
    """Something that happened, by position among a run's evaluations or readings."""

    kind: str
    start: int
    noticed: int
    end: int | None = None  # the first one that is back on the expected curve
    size: float = np.nan  # in log loss


def plain_episodes(
    tokens: np.ndarray, loss: np.ndarray, events: Iterable[tuple[float, str]], longest: int
) -> list[Episode]:
    """NaN, rises and divergence among all evaluations. `events` are tokens and kinds."""
    finite = np.flatnonzero(np.isfinite(loss))
    log_loss = np.log(loss[finite])
    found = _rises(log_loss, longest)
    diverged = _divergence(log_loss, _last_reset(tokens[finite], log_loss, events))
    if diverged:
        found = [rise for rise in found if rise.start < diverged.start]
        found.append(diverged)
    return _failures(loss) + [_among(finite, episode) for episode in found]


def _among(rows: np.ndarray, episode: Episode) -> Episode:
    """An episode that was found in a selection of `rows`, by position among all."""
    end = None if episode.end is None else int(rows[episode.end])
    return replace(
        episode, start=int(rows[episode.start]), noticed=int(rows[episode.noticed]), end=end
    )


def _failures(loss: np.ndarray) -> list[Episode]:
    """Each stretch of evaluations that are NaN or infinite."""
    edges = np.flatnonzero(np.diff(np.r_[False, ~np.isfinite(loss), False]))
    return [
        Episode("nan", start, start, end if end < len(loss) else None)
        for start, end in edges.reshape(-1, 2)
    ]


def _rises(log_loss: np.ndarray, longest: int) -> list[Episode]:
    """Jumps above the level just before. One over `longest` evaluations may contain others."""
    baseline = pd.Series(log_loss).rolling(BASELINE_ROWS, min_periods=1).median().shift().to_numpy()
    margin = _margin(log_loss)
    found: list[Episode] = []
    clear = 0
    for start in np.flatnonzero(log_loss > baseline + margin).tolist():
        if start < clear:
            continue
        end = _first_below(log_loss, start, baseline[start] + margin[start] / 2)
        stop = len(log_loss) if end is None else end
        height = log_loss[start:stop].max() - baseline[start]
        found.append(Episode("spike", start, start, end, height))
        clear = stop if stop - start <= longest else start + BASELINE_ROWS
    return found


def _last_reset(
    tokens: np.ndarray, log_loss: np.ndarray, events: Iterable[tuple[float, str]]
) -> int:
    """The position after the last event from which the loss may have a new level.

    An event sets none if the loss leapt further than it could explain, or had diverged already.
    """
    since = 0
    for start, kind in sorted(events):
        first = int(np.searchsorted(tokens, start))
        if since < first < len(tokens):
            best = _levels(log_loss[since:first]).min()
            was_sound = log_loss[max(first - 2, since) : first].min() - best < DIVERGED
            if was_sound and log_loss[first] - best <= LARGEST_RISE[kind]:
                since = first
    return since


def _levels(log_loss: np.ndarray) -> np.ndarray:
    return pd.Series(log_loss).rolling(BASELINE_ROWS, min_periods=1).median().to_numpy()


def _divergence(log_loss: np.ndarray, since: int) -> Episode | None:
    """Whether the last two evaluations are far above the best level since position `since`."""
    values = log_loss[since:]
    if len(values) < 3:
        return None
    above = values - np.minimum.accumulate(_levels(values))
    # A divergence inflates the noise that is estimated from it, so take the least that follows.
    margin = np.minimum.accumulate(_margin(log_loss)[since:][::-1])[::-1].clip(max=DIVERGED)
    start = np.flatnonzero(above <= margin)[-1] + 1
    far = np.flatnonzero(above[start:] > DIVERGED + margin[start - 1]) + start
    if len(far) < 2 or far[-2] < len(values) - 2:
        return None
    # A loss that has come halfway down from its peak is a spike on the mend.
    if above[-2:].max() < above[start:].max() / 2:
        return None
    pace = (values[far[0]] - values[start - 1]) / (far[0] - start + 1)
    began = _foot_of_rise(log_loss[: since + start], since, pace)
    return Episode("divergence", began, since + far[1], None, above[-1])


def _foot_of_rise(before: np.ndarray, since: int, pace: float) -> int:
    """The position at which a rise began that shows only after the values `before`.

    A gradual rise takes a while to clear the margin, and a rollback must undo that part too. It is
    followed back at its `pace`, so a leap, whose pace is great, begins where it shows.
    """
    if pace <= 0:
        return len(before)
    values = before[since:]
    if since:
        # Of the jump at an event, only what is in step with the rise belongs to it.
        values = np.r_[max(before[since - 1], values[0] - pace), values]
    lowest = int(values.argmin())
    reach = round((values[-1] - values[lowest]) / (EARLY_PACE * pace))
    return len(before) - min(reach, len(values) - 1 - lowest)


def _margin(log_loss: np.ndarray) -> np.ndarray:
    """How far noise alone could lift each evaluation, judged from those before it."""
    # A second difference of independent noise has six times its variance.
    bends = pd.Series(log_loss).diff().diff().abs() / np.sqrt(6)
    noise = MAD_TO_SD * bends.rolling(NOISE_ROWS, min_periods=BASELINE_ROWS).median().shift()
    return np.maximum(SPIKE_SIGMAS * noise, SMALLEST_RISE).fillna(DIVERGED).to_numpy()


def _first_below(values: np.ndarray, start: int, level: float) -> int | None:
    """Looks in growing windows, since a dense log has many rises and most end soon."""
    window = 64
    while True:
        below = values[start : start + window] < level
        if below.any():
            return start + int(below.argmax())
        if start + window >= len(values):
            return None
        window *= 8


@dataclass(frozen=True, eq=False)
class Odds:
    """Log odds of a change, as `(reading at which they are taken, reading at which it began)`."""

    shift: np.ndarray
    drift: np.ndarray
    weights: np.ndarray  # (candidates, readings): of the noise, after each reading


def find_changes(
    noise: NoiseGrid, residuals: np.ndarray, grouped: bool = False, ended: bool = False
) -> list[Episode]:
    """The episodes in order, by position among the readings.

    Each one is allowed for before the search goes on. A drift's size is its slope over a whole
    run. With `grouped` readings, a shift blurs two of them. Once the run has `ended`, no later
    reading can show its last jump to be a spike, so that counts as a shift.
    """
    found: list[Episode] = []
    kept = np.ones(len(residuals), dtype=bool)
    fixed = noise.fixed.copy()
    earliest = 1
    candidates = np.arange(len(noise.grid))
    while kept[earliest:].any():
        rows = np.flatnonzero(kept)
        block = np.ix_(rows, rows)
        view = replace(
            noise,
            fixed=fixed[block],
            scaled=noise.scaled[block],
            share=noise.share[rows],
            noise_shares=noise.noise_shares[rows],
        )
        first = max(int(np.searchsorted(rows, earliest)), 1)
        odds = _odds(view, residuals[rows], first, candidates)
        change = _first_change(view, odds, residuals[rows], first, grouped, ended)
        if not change:
            break
        later_weights = odds.weights[:, max(change.start - 1, 0) :]
        candidates = np.flatnonzero(later_weights.max(axis=1) > HOPELESS)
        change = _among(rows, change)
        found.append(change)
        kept[left_out(change, grouped)] = False
        if change.kind != "spike":
            start = noise.share[origin(change)]
            effect = prior_size(change) * signature(change.kind, noise.share, start)
            fixed += np.outer(effect, effect)
        earliest = change.start + 1
    return found


def left_out(change: Episode, grouped: bool) -> slice:
    """The readings that say nothing about the run's curve."""
    if change.kind == "spike":
        return slice(change.start, change.end)
    if grouped and change.kind == "shift":
        return slice(change.start - 1, change.start + 1)
    return slice(0)


def origin(change: Episode) -> int:
    """The reading from which its signature counts: a drift is 0 at the one before it shows."""
    return change.start - 1 if change.kind == "drift" else change.start


def prior_size(change: Episode) -> float:
    """The standard deviation of its size from now on, which gives way to what was seen."""
    return max(abs(change.size), DRIFT_SIZE if change.kind == "drift" else SHIFT_SIZE)


def signature(kind: str, share: np.ndarray, start: float | np.ndarray) -> np.ndarray:
    """What a change of size 1 does to the log loss: a ramp for a drift, and otherwise a step."""
    return np.maximum(share - start, 0) if kind == "drift" else (share >= start).astype(float)


def _first_change(
    noise: NoiseGrid, odds: Odds, residuals: np.ndarray, earliest: int, grouped: bool, ended: bool
) -> Episode | None:
    """The first alarm, named with the hindsight of the next few readings."""
    count = len(residuals)
    drifted = _total(odds.drift, LASTING) > np.log(DRIFT_ODDS)
    shifted = _total(odds.shift, LASTING) > np.log(SHIFT_ODDS)
    jumped = _total(odds.shift, 1) > np.log(JUMP_ODDS)
    raised = drifted | shifted | jumped
    if not raised.any():
        return None
    noticed = int(raised.argmax())
    later = _with_hindsight(noise.share, noticed)
    shifts = odds.shift[later, : noticed + 1]
    drifts = odds.drift[later, :noticed]

    start = int(odds.shift[noticed].argmax())
    drift_start = int(odds.drift[noticed].argmax())
    favours_drift = odds.drift[noticed, drift_start] > odds.shift[noticed, start]
    is_gradual = favours_drift and noticed - drift_start >= LASTING - 1
    if not (drifted[noticed] and is_gradual):
        off, covariance = _off_curve(noise, odds, residuals, start)
        length = _recovery(off[:LONGEST_SPIKE], covariance, noticed - start + 1)
        has_faded = later > noticed and np.logaddexp.reduce(np.r_[shifts, drifts]) < 0
        if length is None and has_faded:
            length = later - start
        if length or (count - start < LASTING and not ended):
            peak = off[np.abs(off[:length]).argmax()]
            return Episode("spike", start, noticed, start + length if length else None, peak)

    # A shift inside a group comes in two stages, which in hindsight would pass for a drift.
    if np.logaddexp.reduce(shifts) >= np.logaddexp.reduce(drifts) or (grouped and not is_gradual):
        start = int(shifts.argmax())
        off, _ = _off_curve(noise, odds, residuals, start)
        size = np.median(off[:LASTING])
        # A spike in the first readings has no curve to stand out from, and looks like a fall.
        if start < LASTING and size < 0 and earliest == 1:
            return Episode("spike", 0, noticed, start, -size)
        return Episode("shift", start, max(noticed, min(start + LASTING, count) - 1), size=size)
    start = int(drifts.argmax())
    off, _ = _off_curve(noise, odds, residuals, start)
    slope = off[later - start] / (noise.share[later] - noise.share[start - 1])
    return Episode("drift", start, noticed, size=slope)


def _with_hindsight(share: np.ndarray, noticed: int) -> int:
    """The last of the next `HINDSIGHT` readings that comes before any long gap."""
    gaps = np.diff(share)
    is_close = gaps[noticed : noticed + HINDSIGHT] < LONG_GAP * np.median(gaps)
    return noticed + int(np.count_nonzero(np.logical_and.accumulate(is_close)))


def _total(odds: np.ndarray, readings: int) -> np.ndarray:
    """After each reading, the log odds of any change that has lasted for so many readings."""
    has_lasted = np.tri(len(odds), k=1 - readings, dtype=bool)
    return np.logaddexp.reduce(np.where(has_lasted, odds, -np.inf), axis=1)


def _odds(noise: NoiseGrid, residuals: np.ndarray, earliest: int, candidates: np.ndarray) -> Odds:
    """The odds of each change that began at or after the reading `earliest`."""
    share = noise.share
    count = len(residuals)
    roots = {candidate: noise.root(candidate) for candidate in candidates.tolist()}
    log_weights = np.full((len(noise.grid), count), -np.inf)
    for candidate, root in roots.items():
        log_likelihood = np.cumsum(log_densities(root, residuals))
        log_weights[candidate] = noise.log_prior[candidate] + log_likelihood
    weights = normalised(log_weights)
    log_weights += np.log(weights.max(axis=0)) - log_weights.max(axis=0)

    starts = np.arange(earliest, count)
    drift_starts = starts[::DRIFT_STRIDE]
    steps = SHIFT_SIZE * signature("shift", share[:, None], share[starts])
    ramps = DRIFT_SIZE * signature("drift", share[:, None], share[drift_starts - 1])
    begun = np.r_[starts, drift_starts]
    order = np.argsort(begun, kind="stable")
    signatures = np.hstack([steps, ramps])[:, order]
    evidence = _log_bayes_factors(signatures, begun[order], residuals, roots, log_weights)
    of_shifts, of_drifts = np.hsplit(evidence[:, np.argsort(order)], [len(starts)])

    # A change is as likely in one stretch of the run as in another, so the prior odds sum to 1.
    log_stretch = np.log(np.maximum(np.diff(share, prepend=0), 1e-12))
    shift = np.full((count, count), -np.inf)
    drift = np.full((count, count), -np.inf)
    shift[:, starts] = of_shifts + log_stretch[starts]
    drift[:, drift_starts] = of_drifts + log_stretch[drift_starts] + np.log(DRIFT_STRIDE)
    age = np.arange(count)[:, None] - np.arange(count)
    shift[(age < 0) | (age >= SHIFT_WINDOW + HINDSIGHT)] = -np.inf
    drift[age < 0] = -np.inf
    return Odds(shift, drift, weights)


def _log_bayes_factors(
    signatures: np.ndarray,
    begun: np.ndarray,
    residuals: np.ndarray,
    roots: dict[int, np.ndarray],
    log_weights: np.ndarray,
) -> np.ndarray:
    """Of each change after each reading, as `(readings, changes)` like `signatures`.

    For a whitened signature x and residuals r so far, it is `exp((x·r)² / 2p) / √p` with
    `p = 1 + x·x`, averaged over the noise with `(candidates, readings)` weights. The changes are in
    the order of the readings at which they have `begun`.
    """
    count = len(residuals)
    earliest = begun[0] if len(begun) else count
    # The sum is kept as exp(highest) × summed, which is quicker than a running logaddexp.
    highest = np.full(signatures.shape, -1e300)
    summed = np.zeros(signatures.shape)
    for candidate, root in roots.items():
        # A candidate counts only for the changes that begin while it is still in the running.
        alive = np.flatnonzero(log_weights[candidate, earliest - 1 :] > np.log(NEGLIGIBLE))
        if not len(alive):
            continue
        rows = count if alive[-1] > SHIFT_WINDOW else min(count, earliest + 3 * SHIFT_WINDOW)
        block = np.s_[:rows, : np.count_nonzero(begun <= earliest + alive[-1])]
        head = root[:rows, :rows]
        white = whiten(head, signatures[block])
        projection = np.cumsum(white * whiten(head, residuals[:rows])[:, None], axis=0)
        precision = 1 + np.cumsum(white**2, axis=0)
        exponent = log_weights[candidate, :rows, None] + projection**2 / precision / 2
        top = np.maximum(highest[block], exponent)
        summed[block] *= np.exp(np.maximum(highest[block] - top, -50))
        summed[block] += np.exp(np.maximum(exponent - top, -50)) / np.sqrt(precision)
        highest[block] = top
    return highest + np.log(summed + 1e-300)


def _off_curve(
    noise: NoiseGrid, odds: Odds, residuals: np.ndarray, start: int
) -> tuple[np.ndarray, np.ndarray]:
    """The readings from `start` on less what those before foretold, and their covariance."""
    root = noise.root(int(odds.weights[:, start - 1].argmax()))
    rest = root[start:, start:]
    return rest @ whiten(root, residuals)[start:], rest @ rest.T


def _recovery(off: np.ndarray, covariance: np.ndarray, first: int) -> int | None:
    """The first reading that is back on the old curve, and likelier so than on a shifted one.

    If the next reading is back too, their evidence counts together.
    """
    covariance = covariance[: len(off), : len(off)]
    spread = np.sqrt(np.diag(covariance))
    unshifted = -0.5 * (off / spread) ** 2 - np.log(spread)
    shift_size = max(np.abs(off).max(), SHIFT_SIZE)
    shifted = log_densities(np.linalg.cholesky(covariance + shift_size**2), off)
    evidence = unshifted - shifted
    peak = np.maximum.accumulate(np.abs(off))
    is_back = np.abs(off) < np.minimum(BACK_ON_CURVE * spread, peak / 2)
    from_next = np.append(np.where(is_back, np.maximum(evidence, 0), 0)[1:], 0)
    for row in range(first, len(off)):
        needed = 0 if row == 1 else np.log(RECOVERY_ODDS)
        if is_back[row] and evidence[row] > 0 and evidence[row] + from_next[row] > needed:
            return row
    return None
