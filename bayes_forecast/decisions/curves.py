"""Minima and crossings of curves that are known on a grid."""

import numpy as np

TINY = 1e-15  # keeps a flat stretch from dividing by zero


def lowest(x: np.ndarray, curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each curve's minimum, by a parabola through its lowest point and both neighbours.

    Parameters
    ----------
    x : ndarray of shape (points,)
        Evenly spaced.
    curves : ndarray of shape (..., points)

    Returns
    -------
    place, value : ndarray of shape (...)
    """
    middle = np.clip(curves.argmin(axis=-1), 1, len(x) - 2)
    left = _pick(curves, middle - 1)
    centre = _pick(curves, middle)
    right = _pick(curves, middle + 1)
    slope = (right - left) / 2
    curvature = np.maximum(left + right - 2 * centre, TINY)
    steps = np.clip(-slope / curvature, -1, 1)
    on_parabola = centre + slope * steps + curvature * steps**2 / 2
    place = x[middle] + steps * (x[1] - x[0])
    return place, np.minimum(on_parabola, curves.min(axis=-1))


def first_below(x: np.ndarray, curves: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Find where each curve first falls to its level, by linear interpolation.

    Parameters
    ----------
    x : ndarray of shape (points,)
    curves : ndarray of shape (..., points)
    levels : ndarray of shape (...)

    Returns
    -------
    ndarray of shape (...)
        The first `x` for a curve that starts below its level, and the last if it never gets there.
    """
    gaps = np.minimum.accumulate(curves, axis=-1) - levels[..., None]
    after = np.clip(np.count_nonzero(gaps > 0, axis=-1), 1, len(x) - 1)
    gap_before = _pick(gaps, after - 1)
    gap_after = _pick(gaps, after)
    share = np.clip(gap_before / np.maximum(gap_before - gap_after, TINY), 0, 1)
    return x[after - 1] + share * (x[after] - x[after - 1])


def crossing_from_middle(x: np.ndarray, curves: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Like `first_below` for falling curves, but searching outwards from `x == 0`, its middle.

    The model is vague about runs that are far from a given one either way, so the nearest crossing
    is the one that counts. The search on the side without a crossing gives 0.
    """
    middle = len(x) // 2
    to_right = first_below(x[middle:], curves[..., middle:], levels)
    to_left = first_below(x[middle::-1], -curves[..., middle::-1], -levels)
    return to_right + to_left


def interpolated(x: np.ndarray, curves: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Curves of shape (draws, points) at other places, as (draws, places). `x` rises."""
    weights = np.array([np.interp(places, x, unit) for unit in np.eye(len(x))])
    return curves @ weights


def _pick(curves: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.take_along_axis(curves, positions[..., None], axis=-1)[..., 0]
