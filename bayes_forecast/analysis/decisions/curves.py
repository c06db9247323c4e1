"""Read minima and crossings off curves on a grid, a curve for each draw."""

import numpy as np


def lowest(x: np.ndarray, curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each curve is lowest and its value there, refined by a parabola. `x` is evenly spaced."""
    middle = np.clip(curves.argmin(axis=-1), 1, len(x) - 2)
    left, centre, right = (np.take_along_axis(curves, middle[..., None] + step, -1)[..., 0] for step in (-1, 0, 1))
    slope, bend = (right - left) / 2, np.maximum(left + right - 2 * centre, 1e-15)
    shift = np.clip(-slope / bend, -1, 1)
    value = np.minimum(centre + slope * shift + bend * shift**2 / 2, curves.min(axis=-1))
    return x[middle] + shift * (x[1] - x[0]), value


def first_below(x: np.ndarray, curves: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Where each curve first falls to its level: at an end of `x` if it starts there or never does."""
    above = np.minimum.accumulate(curves, axis=-1) - levels[..., None]
    after = np.clip((above > 0).sum(axis=-1), 1, len(x) - 1)
    high, low = (np.take_along_axis(above, after[..., None] + step, -1)[..., 0] for step in (-1, 0))
    return x[after - 1] + np.clip(high / np.maximum(high - low, 1e-300), 0, 1) * (x[after] - x[after - 1])
