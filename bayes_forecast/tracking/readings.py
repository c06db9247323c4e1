"""The evaluations that enter the update, averaged in groups once there are too many."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Readings:
    tokens: np.ndarray
    log_loss: np.ndarray
    members: list[np.ndarray]  # each reading's positions among the run's evaluations
    group_size: int
    scatter_within: float  # standard deviation of one evaluation around its group

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def noise_shares(self) -> np.ndarray:
        """Each reading's noise variance over that of a full group."""
        return self.group_size / np.array([len(group) for group in self.members], dtype=float)


def group_size(count: int, most: int) -> int:
    """A power of two, so that the groups stay the same from one look at a growing log to the next."""
    return 1 << int(np.ceil(np.log2(max(count / most, 1))))


def readings_of(tokens: np.ndarray, log_loss: np.ndarray, rows: np.ndarray, size: int, breaks: np.ndarray) -> Readings:
    """Average the evaluations at `rows` in groups of `size`, none of which spans a break (in tokens)."""
    if size == 1 or not len(rows):
        return Readings(tokens[rows], log_loss[rows], list(rows[:, None]), 1, 0.0)
    cuts = np.union1d(np.arange(size, len(rows), size), np.searchsorted(tokens[rows], breaks))
    members = [group for group in np.split(rows, cuts.astype(int)) if len(group)]
    places, levels = (np.array([values[group].mean() for group in members]) for values in (np.log(tokens), log_loss))
    around = log_loss[rows] - np.interp(np.log(tokens[rows]), places, levels)
    return Readings(np.exp(places), levels, members, size, 1.48 * float(np.median(np.abs(around))))


def best_split(log_loss: np.ndarray) -> int:
    """The position at which a step most likely lies."""
    before = np.arange(1, len(log_loss))
    sums = np.cumsum(log_loss - log_loss.mean())[:-1]
    return int(before[(sums**2 / before / (len(log_loss) - before)).argmax()])
