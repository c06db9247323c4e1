"""A run's learning rate over its peak, as curves along the run, and what the laws read of it."""

from dataclasses import dataclass

import numpy as np

from bayes_forecast.runs.columns import PlanView

GRID = np.linspace(0.0, 1.0, 2001)  # shares of the run

# What a silent plan is taken to do. Judgements, from the commonest published recipes.
ASSUMED_SCHEDULE = "cosine"
ASSUMED_FINAL_LR = {"cosine": 0.1, "linear": 0.0, "wsd": 0.0, "constant": 1.0}
ASSUMED_WARMUP = 0.01  # share of the run
ASSUMED_DECAY = 0.2  # share of a wsd run
ASSUMED_BATCH = 4e6  # tokens per step

LAG_STEPS = 1000  # derived: Tissue et al. forget a drop in the rate by 0.999 per step
SHORTEST_MEMORY = 0.002  # share of the run; derived: four steps of the grid
RECENT_MEMORY = 0.01  # the longest lag, as a share of the run; a judgement
SLOW_MEMORY = 0.1  # the slow response to a drop, as a share of the run; a judgement
LEAST_DECAY = 0.05  # a rate that falls by less than this counts as constant; a judgement
FEWEST_LOGGED = 3  # fewer values show neither the peak nor the shape


@dataclass(frozen=True, eq=False)
class LearningRate:
    """The learning rate over its peak. Methods take and return `(points,)` arrays.

    Attributes
    ----------
    decay : numpy.ndarray
        The rate on `GRID`, held at the peak through the warm-up.
    applied : numpy.ndarray
        The rate that counts as training on `GRID`: with its warm-up, and never above the peak.
    memory : float
        The share of the run that the loss takes to follow a drop.
    """

    decay: np.ndarray
    applied: np.ndarray
    memory: float = RECENT_MEMORY

    def at(self, progress: np.ndarray) -> np.ndarray:
        """The rate at these shares of the run."""
        return np.interp(progress, GRID, self.decay)

    @property
    def shape(self) -> np.ndarray:
        """The share of the decay still to come at each tenth of the run, as `(10,)`."""
        lowest = self.decay.min()
        if lowest >= 1 - LEAST_DECAY:
            return np.ones(10)
        return (self.at(np.linspace(0.1, 1, 10)) - lowest) / (1 - lowest)

    def area(self, progress: np.ndarray) -> np.ndarray:
        """The integral of `applied` from 0 to `progress`; 1 is a whole run at the peak."""
        strips = (self.applied[1:] + self.applied[:-1]) / 2 * GRID[1]
        areas = np.r_[0.0, np.cumsum(strips)]
        return np.maximum(np.interp(progress, GRID, areas), 1e-9)

    def lagged(self, progress: np.ndarray, memory: float) -> np.ndarray:
        """The moving average `1 + ∫ (rate(u) - 1) exp(-(f - u) / memory) du / memory` up to f."""
        growth = np.exp(GRID / memory)
        weight = -np.expm1(-GRID[1] / memory)
        average = 1 + weight * np.cumsum((self.decay - 1) * growth) / growth
        return np.interp(progress, GRID, np.maximum(average, 0.0))

    def drop(self, progress: np.ndarray) -> np.ndarray:
        """How fast the rate has fallen: near 1 just after a step from the peak to 0.

        With g the slow moving average less the recent one, it is `(g + max g so far) / 2`, so half
        of a drop fades and half stays.
        """
        gap = self.lagged(GRID, SLOW_MEMORY) - self.lagged(GRID, self.memory)
        return np.interp(progress, GRID, (gap + np.maximum.accumulate(gap)) / 2)


def memory_of(plan: PlanView) -> float:
    """`LAG_STEPS` as a share of the run, within its bounds."""
    total = plan.get("total_tokens", np.nan)
    batch = plan.get("batch_tokens", np.nan)
    if np.isnan(total):
        return RECENT_MEMORY
    lag_tokens = LAG_STEPS * (batch if batch > 0 else ASSUMED_BATCH)
    return min(max(lag_tokens / total, SHORTEST_MEMORY), RECENT_MEMORY)


def warmup_share(plan: PlanView) -> float:
    """The plan's warm-up as a share of the run, or else the assumed one."""
    share = plan["warmup_tokens"] / plan["total_tokens"]
    return ASSUMED_WARMUP if np.isnan(share) else float(np.clip(share, 1e-9, 0.999))


def named_settings(plan: PlanView) -> tuple[str, float, float]:
    """The schedule, its last rate and its share spent decaying, assumed where they are unsaid."""
    schedule = plan["schedule"] if plan["schedule"] in ASSUMED_FINAL_LR else ASSUMED_SCHEDULE
    final = plan["final_lr_fraction"]
    decay = plan["decay_fraction"]
    return (
        schedule,
        ASSUMED_FINAL_LR[schedule] if np.isnan(final) else final,
        ASSUMED_DECAY if np.isnan(decay) else decay,
    )


def is_logged(lr: np.ndarray) -> bool:
    """Whether a column of learning rates has enough values to stand for the schedule."""
    return bool(np.count_nonzero(lr > 0) >= FEWEST_LOGGED)


def logged_rate(plan: PlanView, progress: np.ndarray, lr: np.ndarray) -> LearningRate:
    """The rate through these values. A warm-up leads to the first, and the last one holds."""
    order = np.argsort(progress, kind="stable")
    progress = progress[order]
    lr = lr[order] / lr.max()
    logged = np.interp(GRID, progress, lr)
    warmup = max(min(warmup_share(plan), progress[0]), 1e-9)
    before_peak = progress[lr.argmax()] > GRID
    return LearningRate(
        decay=np.where(before_peak, 1.0, logged),
        applied=logged * np.minimum(GRID / warmup, 1),
        memory=memory_of(plan),
    )
