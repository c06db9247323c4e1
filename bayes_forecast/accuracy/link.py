"""One task's accuracy as a function of position: a sigmoid, its discrepancy, and noise.

A position says how good a model is, in e-folds of compute beyond the ladder's best checkpoint. It comes from a loss
or from size and tokens; see `routes`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from bayes_forecast.accuracy.tasks import Task
from bayes_forecast.model.priors import Array

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

Z_90 = 1.6448536269514722
DRIFT = 0.01  # the discrepancy over one e-fold of compute, for a task half way up
RISE = 0.04  # the share of questions that one e-fold solves; which ones is luck, so few questions drift more
RUN_NOISE = 0.01  # seeds and data order move a score even with endless questions
REDRAWN = 0.3  # of the binomial variance: every checkpoint answers the same questions, and most of them alike
RUN_SHARE = 0.25  # of the noise's variance, which a run keeps from one checkpoint to the next
FADING = 0.1  # a checkpoint's variance grows by this for each e-fold below the best, as the hero is unlike it
FLOOR_KNOWN, FLOOR_INFERRED = 0.04, 0.08  # how far the curve's foot may lie from chance
STEPS = 32  # of the grid on which the discrepancy is drawn, within the ladder and again beyond it

type Shape = Literal["logistic", "gompertz"]


class Prior(NamedTuple):
    """Normal on its scale, with a central 90% range. The tasks have `shared` of its variance in common."""

    scale: Literal["linear", "log", "logit"]
    low: float
    high: float
    shared: float

    @property
    def normal(self) -> tuple[float, float]:
        """The mean and standard deviation on its scale."""
        ends = np.array([self.low, self.high])
        if self.scale != "linear":
            ends = np.log(ends if self.scale == "log" else ends / (1 - ends))
        return float(ends.mean()), float(ends[1] - ends[0]) / (2 * Z_90)

    def value[T: (np.ndarray, TensorVariable)](self, z: T, xp: ModuleType = np) -> T:
        """From a standard normal coordinate. `xp` is NumPy or PyTensor."""
        mean, sd = self.normal
        if self.scale == "linear":
            return mean + sd * z
        return xp.exp(mean + sd * z) if self.scale == "log" else 1 / (1 + xp.exp(-mean - sd * z))


PRIORS = {
    "level": Prior(
        "linear", -4.0, 4.0, 0.0
    ),  # the sigmoid's argument at the ladder's best; 0 is half way up
    "steepness": Prior("log", 0.1, 0.8, 0.3),  # its rise for each e-fold of compute
    "ceiling": Prior(
        "logit", 0.4, 0.98, 0.3
    ),  # the share of the room above chance that scale ever fills
    "discrepancy": Prior("log", 0.3, 3.3, 0.7),  # a factor on DRIFT and RISE
    "noise": Prior("log", 0.3, 3.3, 0.3),  # a factor on RUN_NOISE and REDRAWN
}


def parameters(z: np.ndarray) -> dict[str, np.ndarray]:
    """Columns of values, from standard normal coordinates by draw and prior."""
    return {name: prior.value(z[:, [i]]) for i, (name, prior) in enumerate(PRIORS.items())}


@dataclass(frozen=True, eq=False)
class Link:
    """A task's scores against their positions, which rise. The floor and the discrepancy are integrated out."""

    task: Task
    shape: Shape
    position: np.ndarray
    accuracy: np.ndarray
    run: np.ndarray  # a whole number for each run

    def sigmoid(self, p: Mapping[str, Array], position: Array, xp: ModuleType = np) -> Array:
        z = xp.clip(p["level"] + p["steepness"] * position, -40.0, 40.0)
        # The Gompertz curve is scaled to the logistic's height and slope at 0.
        share = (
            1 / (1 + xp.exp(-z))
            if self.shape == "logistic"
            else xp.exp(-np.log(2) * xp.exp(-z / np.log(4)))
        )
        return self.task.chance + (1 - self.task.chance) * p["ceiling"] * share

    @cached_property
    def trend(self) -> np.ndarray:
        """The rising curve closest to the scores. It sets the size of the errors, and nothing else."""
        return isotonic_regression(self.accuracy).x

    @property
    def floor_sd(self) -> float:
        return FLOOR_INFERRED if self.task.chance_from == "inferred" else FLOOR_KNOWN

    def clock(self, position: np.ndarray) -> np.ndarray:
        """The discrepancy is Brownian motion on this clock, which runs fastest where a task is being learned."""
        room = 1 - self.task.chance
        learned = np.clip((self.trend - self.task.chance) / room, 0, 1)
        rate = (4 * learned * (1 - learned) + 0.2) * (
            DRIFT**2 * room**2 + RISE / self.task.questions
        )
        rate *= np.exp(-FADING * np.minimum(self.position, 0))
        ticks = np.r_[0, np.cumsum(np.diff(self.position) * (rate[1:] + rate[:-1]) / 2)]
        before, beyond = (
            np.minimum(position - self.position[0], 0),
            np.maximum(position - self.position[-1], 0),
        )
        return np.interp(position, self.position, ticks) + rate[0] * before + rate[-1] * beyond

    def noise_sd(self, accuracy: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Before the factor `noise`."""
        share = np.clip(accuracy, 0, 1)
        variance = (REDRAWN / self.task.questions + RUN_NOISE**2) * (share * (1 - share) + 0.02)
        return np.sqrt(variance * np.exp(-FADING * np.clip(position, self.position[0], 0)))

    @cached_property
    def discrepancy_covariance(self) -> np.ndarray:
        ticks = self.clock(self.position)
        return np.minimum.outer(ticks, ticks)

    @cached_property
    def noise_covariance(self) -> np.ndarray:
        sd = self.noise_sd(self.trend, self.position)
        return np.outer(sd, sd) * (
            RUN_SHARE * np.equal.outer(self.run, self.run) + (1 - RUN_SHARE) * np.eye(len(sd))
        )

    @cached_property
    def _basis(self) -> tuple[np.ndarray, np.ndarray]:
        """A rotation in which both covariances are diagonal, and the discrepancy's diagonal; the noise's is 1."""
        whitening = np.linalg.inv(np.linalg.cholesky(self.noise_covariance))
        spectrum, vectors = np.linalg.eigh(whitening @ self.discrepancy_covariance @ whitening.T)
        return whitening.T @ vectors, np.maximum(spectrum, 0)

    def _solve(
        self, p: dict[str, np.ndarray], residuals: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By draw: the rotated residuals, the same times their precision, and the covariance's log determinant."""
        rotation, spectrum = self._basis
        rotated, ones = residuals @ rotation, rotation.sum(axis=0)
        precision = 1 / (p["discrepancy"] ** 2 * spectrum + p["noise"] ** 2)
        floor_precision = precision @ ones**2 + self.floor_sd**-2  # the floor is a rank-one update
        floor = (rotated * precision) @ ones / floor_precision
        log_determinant = np.log(floor_precision) - np.log(precision).sum(axis=1)
        return rotated, precision * (rotated - floor[:, None] * ones), log_determinant

    def log_likelihood(self, z: np.ndarray) -> np.ndarray:
        """By draw, up to a constant."""
        p = parameters(z)
        rotated, weighted, log_determinant = self._solve(
            p, self.accuracy - self.sigmoid(p, self.position)
        )
        return -0.5 * ((rotated * weighted).sum(axis=1) + log_determinant)

    def noise_residuals(self, z: np.ndarray) -> np.ndarray:
        """What the curve leaves of each score, in units of its noise."""
        p = parameters(z)
        weighted = self._solve(p, self.accuracy - self.sigmoid(p, self.position))[1]
        left = (p["noise"] * weighted).mean(axis=0) @ self._basis[0].T @ self.noise_covariance
        return left / np.sqrt(np.diag(self.noise_covariance))

    def predict(
        self,
        z: np.ndarray,
        position: np.ndarray,
        run: np.ndarray,
        shocks: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """The scores that will be measured at these positions, by draw and checkpoint, not yet kept within 0 to 1.

        `shocks` are standard normal, `shock_count(run)` a draw: what the hero's tasks may have in common.
        """
        p, count, rows = parameters(z), len(z), len(self.position)
        onward, offsets, white = np.split(shocks, [STEPS, shocks.shape[1] - len(run)], axis=1)
        first, last = self.position[[0, -1]]
        within = np.union1d(self.position, np.linspace(min(position.min(), first), last, STEPS))
        grid = np.r_[
            within, last + max(position.max() - last, 1e-6) * (np.arange(1, STEPS + 1) / STEPS) ** 2
        ]
        ticks, seen = self.clock(grid), np.searchsorted(grid, self.position)

        # Matheron's rule: draw every error from its prior, then correct the draw by the scores that were seen.
        steps = np.c_[rng.standard_normal((count, len(within))), onward]
        path = np.cumsum(steps * np.sqrt(np.maximum(np.diff(ticks, prepend=ticks[0]), 0)), axis=1)
        path = p["discrepancy"] * (path - path[:, seen[:1]]) + self.floor_sd * rng.standard_normal(
            (count, 1)
        )
        by_run = rng.standard_normal((count, max(self.run.max(), run.max()) + 1))
        by_run[:, np.unique(run)] = offsets
        sd = self.noise_sd(self.trend, self.position)
        noise = np.sqrt(RUN_SHARE) * by_run[:, self.run] + np.sqrt(
            1 - RUN_SHARE
        ) * rng.standard_normal((count, rows))
        missed = (
            self.accuracy - self.sigmoid(p, self.position) - path[:, seen] - p["noise"] * sd * noise
        )
        pull = self._solve(p, missed)[1] @ self._basis[0].T
        path += p["discrepancy"] ** 2 * (pull @ np.minimum.outer(ticks[seen], np.maximum(ticks, 0)))
        path += self.floor_sd**2 * pull.sum(axis=1, keepdims=True)
        offset = by_run[:, run] + np.sqrt(RUN_SHARE) * p["noise"] * (
            (pull * sd) @ np.equal.outer(self.run, run)
        )

        place = np.interp(position, grid, np.arange(len(grid)))
        left = np.minimum(place.astype(int), len(grid) - 2)
        below, above = (np.take_along_axis(path, index, axis=1) for index in (left, left + 1))
        curve = self.sigmoid(p, position) + below + (place - left) * (above - below)
        noise = np.sqrt(RUN_SHARE) * offset + np.sqrt(1 - RUN_SHARE) * white
        return curve + p["noise"] * self.noise_sd(curve, position) * noise


def shock_count(run: np.ndarray) -> int:
    return STEPS + len(np.unique(run)) + len(run)
