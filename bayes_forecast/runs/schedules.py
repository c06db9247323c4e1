"""A run's learning rate over its peak, from a named schedule or a logged column."""

from dataclasses import dataclass

import numpy as np

from bayes_forecast.runs.columns import PlanView

GRID = np.linspace(0.0, 1.0, 2001)
ASSUMED_SCHEDULE = "cosine"
ASSUMED_FINAL_LR = {"cosine": 0.1, "linear": 0.0, "wsd": 0.0, "constant": 1.0}
ASSUMED_WARMUP = 0.01
ASSUMED_DECAY = 0.2
RECENT_MEMORY, SLOW_MEMORY = 0.01, 0.1  # shares of the run
FEWEST_LOGGED = 3  # fewer values than this show neither the peak nor the shape


@dataclass(frozen=True, eq=False)
class LearningRate:
    """Two curves on `GRID`: `decay` is 1 through warm-up, and `applied` is what the optimiser used."""

    decay: np.ndarray
    applied: np.ndarray
    memory: float = RECENT_MEMORY  # the share of the run that the loss takes to answer a drop

    def at(self, progress: np.ndarray) -> np.ndarray:
        return np.interp(progress, GRID, self.decay)

    @property
    def outline(self) -> np.ndarray:
        """The share of the decay still to come at each tenth of the run, whatever its depth."""
        lowest = self.decay.min()
        left = self.at(np.linspace(0.1, 1, 10)) - lowest
        return left / (1 - lowest) if lowest < 0.95 else np.ones(10)

    def area(self, progress: np.ndarray) -> np.ndarray:
        """The area under the applied rate so far; 1 is a whole run at the peak."""
        strips = (self.applied[1:] + self.applied[:-1]) / 2 * GRID[1]
        return np.maximum(np.interp(progress, GRID, np.r_[0.0, np.cumsum(strips)]), 1e-9)

    def lagged(self, progress: np.ndarray, memory: float) -> np.ndarray:
        """A moving average over the last `memory` of the run: the loss follows a drop with a delay."""
        growth = np.exp(GRID / memory)
        average = 1 - np.expm1(-GRID[1] / memory) * np.cumsum((self.decay - 1) * growth) / growth
        return np.interp(progress, GRID, np.maximum(average, 0.0))


def warmup_share(plan: PlanView) -> float:
    share = plan["warmup_tokens"] / plan["total_tokens"]
    return ASSUMED_WARMUP if np.isnan(share) else float(np.clip(share, 1e-9, 0.999))


def is_logged(lr: np.ndarray) -> bool:
    return bool(np.count_nonzero(lr > 0) >= FEWEST_LOGGED)


def named_settings(plan: PlanView) -> tuple[str, float, float]:
    """The plan's schedule, last rate and share spent decaying, with the assumed values wherever it is silent."""
    schedule = plan["schedule"] if plan["schedule"] in ASSUMED_FINAL_LR else ASSUMED_SCHEDULE
    final, decay = plan["final_lr_fraction"], plan["decay_fraction"]
    return (
        schedule,
        ASSUMED_FINAL_LR[schedule] if np.isnan(final) else final,
        ASSUMED_DECAY if np.isnan(decay) else decay,
    )


def named_rate(plan: PlanView) -> LearningRate:
    schedule, final, decay = named_settings(plan)
    warmup = warmup_share(plan)
    done = np.clip((GRID - warmup) / (1 - warmup), 0, 1)
    if schedule == "constant":
        left = np.ones_like(GRID)
    elif schedule == "linear":
        left = 1 - done
    elif schedule == "wsd":
        left = np.minimum((1 - GRID) / max(decay, 1e-9), 1)
    else:
        left = (1 + np.cos(np.pi * done)) / 2
    curve = final + (1 - final) * left
    return LearningRate(curve, curve * np.minimum(GRID / warmup, 1))


def logged_rate(plan: PlanView, progress: np.ndarray, lr: np.ndarray) -> LearningRate:
    """The rate through these values. It holds after the last, and the plan's warm-up leads to the first."""
    order = np.argsort(progress, kind="stable")
    progress, lr = progress[order], lr[order] / lr.max()
    logged = np.interp(GRID, progress, lr)
    ramp = np.minimum(GRID / max(min(warmup_share(plan), progress[0]), 1e-9), 1)
    return LearningRate(np.where(progress[lr.argmax()] > GRID, 1.0, logged), logged * ramp)
