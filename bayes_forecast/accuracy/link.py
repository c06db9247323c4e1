"""The model of one task's score, as a function of position.

A position x says how good a checkpoint is, in e-folds of compute beyond the ladder's best. It comes
from a loss or from size and tokens; see `routes`. The latent score is

    chance + (1 - chance) ceiling sigmoid(level + steepness x)
        + floor + bend sum_k b_k ramp_k(x) + discrepancy W(x) + noise e

where the floor, each b_k and e are normal, and W is Brownian motion. All four are integrated out.
`Link.score` maps a latent score into 0 to 1, and is the identity wherever a score was seen.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.optimize import isotonic_regression

from bayes_forecast.accuracy.tasks import Task
from bayes_forecast.model.gaussian import Basis, rotated_variances
from bayes_forecast.model.priors import Z_90, Array, Support, bound, unbound

# Chosen by backtest on the cases of docs/benchmarks.md.
DRIFT = 0.01  # of W over one e-fold, as a share of the range above chance, for a task half way up
RUN_SHARE = 0.25  # of the noise's variance, which a run keeps from one checkpoint to the next
FADING = 0.1  # the errors' log variance grows by this for each e-fold below the best checkpoint

# Judgements.
SOLVED_PER_EFOLD = 0.04  # a share of the questions; which ones is random, so few of them drift more
SLOWEST_DRIFT = 0.2  # W's variance at chance and at full marks, against that half way up
RUN_NOISE = 0.01  # seeds and data order move a score even with endless questions
REDRAWN = 0.3  # of the binomial variance: checkpoints answer the same questions, most of them alike
LEAST_VARIANCE = 0.02  # added to p (1 - p), so that a score of 0 or 1 has some noise
FLOOR_KNOWN = 0.04  # how far the curve's foot lies from a known chance level,
FLOOR_INFERRED = 0.08  # and from an inferred one
RAMP_STARTS = np.array([6.0, 3.0, 1.5])  # e-folds before the best checkpoint
RAMP_REACH = 6.0  # e-folds beyond the best checkpoint, over which a ramp levels off
EMERGENCE_RATE = 0.1  # per e-fold, at which a task at chance takes off,
EMERGENCE_SPAN = 2.5  # and the e-folds over which it then heads for HIGH_SCORE
HIGH_SCORE = 0.9  # the last questions beyond this are the hardest, or mislabelled
GRID_STEPS = 32  # on which W is drawn: within the ladder, and again beyond it

type Shape = Literal["logistic", "gompertz"]
type Parameters = Mapping[str, np.ndarray]  # each `(draws, 1)`


class Parameter(NamedTuple):
    """A prior that is normal on the unbounded scale, with a central 90% range."""

    support: Support
    low: float
    high: float
    shared: float  # of its variance, which all tasks have in common

    def value(self, z: Array, xp: ModuleType = np) -> Array:
        """From a standard normal coordinate. `xp` is NumPy or PyTensor."""
        low, high = unbound(self.support, np.array([self.low, self.high]))
        return bound(self.support, (low + high) / 2 + (high - low) / (2 * Z_90) * z, xp)


# The ranges of steepness, ceiling and bend were chosen by backtest. The rest are judgements.
PARAMETERS = {
    # The sigmoid's argument at the ladder's best checkpoint. At 0 a task is half way up.
    "level": Parameter("real", -4.0, 4.0, shared=0.0),
    "steepness": Parameter("positive", 0.1, 0.8, shared=0.3),
    # The share of the range above chance that scale ever fills.
    "ceiling": Parameter("share", 0.4, 0.98, shared=0.3),
    "discrepancy": Parameter("positive", 0.3, 3.3, shared=0.7),
    "noise": Parameter("positive", 0.3, 3.3, shared=0.3),
    # A ramp's slope per e-fold: next to nothing for most tasks, but a few turn, and even fall.
    "bend": Parameter("share", 1e-5, 0.025, shared=0.0),
}


def parameters(z: np.ndarray) -> dict[str, np.ndarray]:
    """Values, each `(draws, 1)`, from standard normal coordinates `(draws, parameters)`."""
    columns = np.hsplit(z, len(PARAMETERS))
    return {
        name: np.asarray(parameter.value(column))
        for (name, parameter), column in zip(PARAMETERS.items(), columns, strict=True)
    }


class Heroes(NamedTuple):
    """The checkpoints to forecast, and the random variables that their tasks may share.

    Attributes
    ----------
    position : (draws, checkpoints)
    run : (checkpoints,)
        A whole number for each run, as in `Link.run`.
    distance_factor : (draws, 1)
        What an e-fold beyond the best checkpoint is worth, against one within the ladder.
    shocks : (draws, shock_count(run))
        Standard normal: the steps of W beyond the ladder, each run's noise, each checkpoint's.
    """

    position: np.ndarray
    run: np.ndarray
    distance_factor: np.ndarray
    shocks: np.ndarray


def shock_count(run: np.ndarray) -> int:
    """How many of `Heroes.shocks` a draw needs."""
    return GRID_STEPS + len(np.unique(run)) + len(run)


@dataclass(frozen=True, eq=False)
class Link:
    """A task's scores against their positions.

    Attributes
    ----------
    task : Task
    shape : {"logistic", "gompertz"}
    position, accuracy : (rows,)
        In order of position.
    run : (rows,)
        A whole number for each run.
    """

    task: Task
    shape: Shape
    position: np.ndarray
    accuracy: np.ndarray
    run: np.ndarray

    def sigmoid(self, values: Mapping[str, Array], position: Array, xp: ModuleType = np) -> Array:
        """`chance + (1 - chance) ceiling sigmoid(level + steepness x)`, in NumPy or PyTensor."""
        argument = xp.clip(values["level"] + values["steepness"] * position, -40.0, 40.0)
        if self.shape == "logistic":
            share = 1 / (1 + xp.exp(-argument))
        else:  # scaled to the logistic's height and slope at 0
            share = xp.exp(-np.log(2) * xp.exp(-argument / np.log(4)))
        return self.task.chance + (1 - self.task.chance) * values["ceiling"] * share

    def score(self, latent: np.ndarray) -> np.ndarray:
        """The inverse link: censored at 0, and `k + (1 - k) tanh((latent - k) / (1 - k))` above k.

        The knee k is at or above every score seen, so the likelihood need not know of it.
        """
        knee = np.clip(self.accuracy.max(), HIGH_SCORE, 1 - 1e-6)
        above = np.maximum(latent - knee, 0)
        return np.clip(latent, 0, knee) + (1 - knee) * np.tanh(above / (1 - knee))

    @property
    def is_at_chance(self) -> bool:
        """Whether even the best checkpoints do no better than guessing may."""
        above = self.accuracy[-3:] - self.task.chance
        return bool(above.mean() <= self.task.margin and above[-1] <= 2 * self.task.margin)

    @cached_property
    def trend(self) -> np.ndarray:
        """The rising curve closest to the scores. It sets the size of the errors, and no more."""
        return isotonic_regression(self.accuracy).x

    @property
    def floor_sd(self) -> float:
        return FLOOR_INFERRED if self.task.chance_from == "inferred" else FLOOR_KNOWN

    def ramps(self, position: np.ndarray) -> np.ndarray:
        """`(points, ramps)`: 0 before its start, then the e-folds since, levelling off far out."""
        relative = position - self.position[-1]
        beyond = np.maximum(relative, 0)
        damped = np.minimum(relative, 0) - RAMP_REACH * np.expm1(-beyond / RAMP_REACH)
        return np.maximum(damped[:, None] + RAMP_STARTS, 0)

    def brownian_variance(self, position: np.ndarray) -> np.ndarray:
        """The variance of W from the worst checkpoint. It grows fastest where a task is learnt."""
        above_chance = 1 - self.task.chance
        learnt = np.clip((self.trend - self.task.chance) / above_chance, 0, 1)
        half_way_up = (DRIFT * above_chance) ** 2 + SOLVED_PER_EFOLD / self.task.questions
        rate = half_way_up * (4 * learnt * (1 - learnt) + SLOWEST_DRIFT)
        rate *= np.exp(-FADING * np.minimum(self.position, 0))

        at_rows = cumulative_trapezoid(rate, self.position, initial=0)
        before = np.minimum(position - self.position[0], 0)
        beyond = np.maximum(position - self.position[-1], 0)
        return np.interp(position, self.position, at_rows) + rate[0] * before + rate[-1] * beyond

    def noise_sd(self, accuracy: np.ndarray, position: np.ndarray) -> np.ndarray:
        """The standard deviation of e, the root of `p (1 - p) (REDRAWN / n + RUN_NOISE²)`."""
        share = np.clip(accuracy, 0, 1)
        variance = share * (1 - share) + LEAST_VARIANCE
        variance *= REDRAWN / self.task.questions + RUN_NOISE**2
        return np.sqrt(variance * np.exp(-FADING * np.clip(position, self.position[0], 0)))

    @cached_property
    def discrepancy_covariance(self) -> np.ndarray:
        """Of W, `(rows, rows)`."""
        variance = self.brownian_variance(self.position)
        return np.minimum.outer(variance, variance)

    @cached_property
    def noise_covariance(self) -> np.ndarray:
        """Of e, `(rows, rows)`."""
        sd = self.noise_sd(self.trend, self.position)
        same_run = np.equal.outer(self.run, self.run)
        return np.outer(sd, sd) * (RUN_SHARE * same_run + (1 - RUN_SHARE) * np.eye(len(sd)))

    @cached_property
    def _basis(self) -> Basis:
        return Basis.of(self.discrepancy_covariance, self.noise_covariance)

    def _features(self, position: np.ndarray) -> np.ndarray:
        """The floor's constant and the ramps, `(points, features)`."""
        return np.column_stack([np.ones(len(position)), self.ramps(position)])

    def _feature_sds(self, values: Parameters) -> np.ndarray:
        """The prior standard deviations of the features' coefficients, `(draws, features)`."""
        floor = np.full_like(values["bend"], self.floor_sd)
        return np.hstack([floor, np.tile(values["bend"], len(RAMP_STARTS))])

    def _solve(self, values: Parameters, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`K⁻¹ r` as `(draws, rows)`, and `log det K` up to a constant as `(draws,)`.

        K is the scores' covariance. In the basis it is a diagonal D plus the features' F S² Fᵀ,
        which Woodbury's identity inverts through `I + S Fᵀ D⁻¹ F S`.
        """
        rotation = self._basis.rotation
        features = rotation.T @ self._features(self.position)
        sds = self._feature_sds(values)
        variances = rotated_variances(values["discrepancy"], values["noise"], self._basis.spectrum)
        weighted = residuals @ rotation / variances

        gram = np.tensordot(1 / variances, features[:, :, None] * features[:, None, :], axes=1)
        inner = np.eye(features.shape[1]) + sds[:, :, None] * gram * sds[:, None, :]
        projected = sds * (weighted @ features)
        coefficients = sds * np.linalg.solve(inner, projected[..., None])[..., 0]
        weighted -= coefficients @ features.T / variances
        log_determinant = np.log(variances).sum(axis=1) + np.linalg.slogdet(inner).logabsdet
        return weighted @ rotation.T, log_determinant

    def log_likelihood(self, z: np.ndarray) -> np.ndarray:
        """`-(rᵀ K⁻¹ r + log det K) / 2` as `(draws,)`, from coordinates `(draws, parameters)`."""
        values = parameters(z)
        residuals = self.accuracy - self.sigmoid(values, self.position)
        solved, log_determinant = self._solve(values, residuals)
        return -0.5 * ((residuals * solved).sum(axis=1) + log_determinant)

    def noise_residuals(self, z: np.ndarray) -> np.ndarray:
        """The posterior mean of each score's e, over its standard deviation, as `(rows,)`."""
        values = parameters(z)
        solved, _ = self._solve(values, self.accuracy - self.sigmoid(values, self.position))
        noise = (values["noise"] * solved).mean(axis=0) @ self.noise_covariance
        return noise / np.sqrt(np.diag(self.noise_covariance))

    def predict(self, z: np.ndarray, heroes: Heroes, rng: np.random.Generator) -> np.ndarray:
        """Draw the scores that will be measured, `(draws, checkpoints)`.

        Two things that no rung can show are part of a hero's curve. Its distance d beyond the best
        checkpoint counts `distance_factor` times. And a task at chance emerges at an exponential
        distance t, after which it closes `1 - exp(-(d - t) / EMERGENCE_SPAN)` of its gap to
        `HIGH_SCORE`.
        """
        values = parameters(z)
        distance = np.maximum(heroes.position - self.position[-1], 0)
        position = heroes.position + (heroes.distance_factor - 1) * distance
        runs, run_of = np.unique(heroes.run, return_inverse=True)
        onward, by_run, white = np.hsplit(heroes.shocks, [GRID_STEPS, GRID_STEPS + len(runs)])

        grid = self._grid(position)
        errors, run_noise = self._draw_errors(values, grid, onward, runs, by_run, rng)
        curve = self.sigmoid(values, position) + _interpolate(position, grid, errors)
        if self.is_at_chance:
            onset = rng.exponential(1 / EMERGENCE_RATE, (len(z), 1))
            emerged = -np.expm1(-np.maximum(distance - onset, 0) / EMERGENCE_SPAN)
            curve += emerged * np.maximum(HIGH_SCORE - curve, 0)

        noise = np.sqrt(RUN_SHARE) * run_noise[:, run_of] + np.sqrt(1 - RUN_SHARE) * white
        return self.score(curve + values["noise"] * self.noise_sd(curve, position) * noise)

    def _grid(self, position: np.ndarray) -> np.ndarray:
        """Every row's position and some between, and then `GRID_STEPS` out to the farthest draw."""
        best = self.position[-1]
        within = np.linspace(min(position.min(), self.position[0]), best, GRID_STEPS)
        farthest = max(position.max() - best, 1e-6)
        beyond = best + farthest * np.linspace(0, 1, GRID_STEPS + 1)[1:] ** 2
        return np.r_[np.union1d(self.position, within), beyond]

    def _draw_errors(
        self,
        values: Parameters,
        grid: np.ndarray,
        onward: np.ndarray,
        runs: np.ndarray,
        by_run: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Given the scores: floor, ramps and W `(draws, grid)`, and run noise `(draws, runs)`.

        Matheron's rule: draw every error from its prior, and correct it by its covariance with the
        scores times `K⁻¹ (scores - drawn scores)`. `onward` and `by_run` are standard normal.
        """
        count = len(onward)
        rows = np.searchsorted(grid, self.position)
        variance = self.brownian_variance(grid)
        step_sds = np.sqrt(np.maximum(np.diff(variance, prepend=variance[0]), 0))
        steps = np.hstack([rng.standard_normal((count, len(grid) - GRID_STEPS)), onward])
        brownian = np.cumsum(steps * step_sds, axis=1)
        brownian -= brownian[:, rows[:1]]  # W is 0 at the worst checkpoint

        features = self._features(grid)
        sds = self._feature_sds(values)
        coefficients = sds * rng.standard_normal(sds.shape)
        errors = values["discrepancy"] * brownian + coefficients @ features.T

        run_noise = rng.standard_normal((count, max(self.run.max(), runs.max()) + 1))
        run_noise[:, runs] = by_run
        white = rng.standard_normal((count, len(rows)))
        noise_sd = values["noise"] * self.noise_sd(self.trend, self.position)
        noise = np.sqrt(RUN_SHARE) * run_noise[:, self.run] + np.sqrt(1 - RUN_SHARE) * white

        drawn = self.sigmoid(values, self.position) + errors[:, rows] + noise_sd * noise
        solved, _ = self._solve(values, self.accuracy - drawn)
        brownian_covariance = np.minimum.outer(variance[rows], np.maximum(variance, 0))
        errors += values["discrepancy"] ** 2 * (solved @ brownian_covariance)
        errors += (sds**2 * (solved @ features[rows])) @ features.T
        run_correction = np.sqrt(RUN_SHARE) * (solved * noise_sd) @ np.equal.outer(self.run, runs)
        return errors, by_run + run_correction


def _interpolate(position: np.ndarray, grid: np.ndarray, paths: np.ndarray) -> np.ndarray:
    """Each draw's path `(draws, grid)` at that draw's positions `(draws, checkpoints)`."""
    place = np.interp(position, grid, np.arange(len(grid)))
    left = np.minimum(place.astype(int), len(grid) - 2)
    below = np.take_along_axis(paths, left, axis=1)
    above = np.take_along_axis(paths, left + 1, axis=1)
    return below + (place - left) * (above - below)
