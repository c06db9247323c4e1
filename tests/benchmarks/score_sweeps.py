"""Score a tuning command on real sweeps whose largest scales were swept too.

    python -m tests.benchmarks.score_sweeps LADDERS [--only PREFIX]

Each folder in LADDERS/sweeps holds ladder.csv, and hero.csv with the grids of runs at the largest
scales. A diverged run's loss is blank or large. The scorer hides those grids and calls

    COMMAND tune LADDER.csv --hero PLAN.csv --out DIR

DIR/tune.csv has a row for each hero and setting (peak_lr, and batch_tokens if the ladder has it):
run, setting, the five quantiles, and optionally `recommended`, the value to train with, which is
otherwise the median.

regret        percent of loss above the smoothed grid's best, at the recommended values; at most 10
diverged      percent chance that those lie past the cliff, which is taken to be anywhere between a
              healthy run and a diverged one
error         octaves from the median to the smoothed grid's optimum
score         twice the mean pinball loss, in octaves
in_50, in_90  coverage in percent
width_90      width of the wider interval, in octaves

A setting whose optimum lies on the edge of the hero's grid counts towards the first two alone.
Figures are averaged over a hero's settings, then over heroes, cases and families. lr_error and
batch_error keep the settings apart.
"""

import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from tests.benchmarks.scoring import (
    average,
    find_cases,
    pinball_losses,
    positive_quantiles,
    read_rows,
    score_cases,
    scorer_parser,
    timed_call,
    write_rows,
)

FIGURES = [
    "regret",
    "diverged",
    "error",
    "lr_error",
    "batch_error",
    "score",
    "in_50",
    "in_90",
    "width_90",
    "seconds",
]
OWN_ERROR = {"peak_lr": "lr_error", "batch_tokens": "batch_error"}
SCALE = ["params", "total_params", "total_tokens"]
CAP = 10.0  # percent: the regret of a divergence, and the excess that marks one
BEYOND = 0.25  # percent per squared octave outside the grid: a convention, as nothing was measured
BANDWIDTH = 0.75  # of the smoother: octaves, or grid steps if those are wider
MESH_STEP = 0.1  # octaves between the points at which the optimum is sought
SEARCH = 2.05  # octaves from the best run within which it is sought
ON_EDGE = 0.05  # octaves from the grid's edge within which an optimum is not bracketed
SLOPE_STEP = 0.25  # octaves over which the slope at an edge is measured
# Keeps the local quadratic solvable where the runs are few or lie on one line.
RIDGE = np.diag([0, 1e-6, 1e-6, 1e-3, 1e-3, 1e-3])


def log_settings(row):
    """A run's log2 rate and log2 batch. A sweep that states no batch has one batch throughout."""
    return np.log2([float(row["peak_lr"]), float(row.get("batch_tokens") or 1)])


def percent_above_best(rows):
    loss = np.array([float(row["loss"] or "nan") for row in rows])
    finite = np.nan_to_num(loss, nan=1e9, posinf=1e9)
    return 100 * (finite / np.nanmin(loss) - 1)


def find_diverged(at, excess):
    """A poor run diverged if a lower rate beat it at the same batch. Else it was merely slow."""
    rates, batches = at.T
    slower_wins = np.zeros(len(at), bool)
    for run, (rate, batch) in enumerate(at):
        is_slower = (batches == batch) & (rates < rate)
        slower_wins[run] = (excess[is_slower] < excess[run]).any()
    is_poor = excess > CAP
    is_hopeless = excess > 5 * CAP
    return is_hopeless | (is_poor & slower_wins)


def grid_step(values):
    """The usual gap between a setting's values, or one octave if that is wider."""
    gaps = np.diff(np.unique(values.round(1)))
    if gaps.size == 0:
        return 1.0
    return max(1.0, np.median(gaps))


def span(low, high):
    return np.linspace(low, high, 1 + round((high - low) / MESH_STEP))


class Grid:
    """One hero's runs as a smooth surface of excess loss. A point is (log2 rate, log2 batch)."""

    def __init__(self, rows):
        self.at = np.array([log_settings(row) for row in rows])
        self.excess = percent_above_best(rows)
        self.failed = find_diverged(self.at, self.excess)

        rates, batches = self.at.T
        self.width = BANDWIDTH * np.array([grid_step(rates), grid_step(batches)])
        self.batches = np.unique(batches)
        self.lines = []  # for each batch, its runs in order of rate
        for batch in self.batches:
            runs = np.flatnonzero(batches == batch)
            self.lines.append(runs[np.argsort(rates[runs])])

        candidates = self.candidates()
        values = self.surface(candidates)
        self.best = candidates[values.argmin()]
        self.floor = values.min()

        edges = np.array([self.rate_limits(self.best[1]), self.batch_limits()])
        to_edge = np.abs(edges - self.best[:, None]).min(axis=1)
        self.bracketed = to_edge > ON_EDGE

    def batch_limits(self):
        return self.batches[0], self.batches[-1]

    def rate_limits(self, batch):
        """The lowest and highest rates that were tried, interpolated between batches."""
        lowest = [self.at[line[0], 0] for line in self.lines]
        highest = [self.at[line[-1], 0] for line in self.lines]
        return np.interp(batch, self.batches, lowest), np.interp(batch, self.batches, highest)

    def candidates(self):
        """Where the optimum is sought: a fine mesh and the runs themselves, near the best run."""
        mesh = []
        for batch in span(*self.batch_limits()):
            for rate in span(*self.rate_limits(batch)):
                mesh.append((rate, batch))
        points = np.vstack([mesh, self.at])
        best_run = self.at[self.excess.argmin()]
        is_near = (np.abs(points - best_run) <= SEARCH).all(axis=1)
        return points[is_near]

    def cliff(self, points):
        """The chance of divergence, interpolated along each line and then between the lines."""
        rates, batches = points.T
        chance = np.zeros(len(points))
        for line, is_this_line in zip(self.lines, np.eye(len(self.lines)), strict=True):
            along = np.interp(rates, self.at[line, 0], self.failed[line])
            weight = np.interp(batches, self.batches, is_this_line)
            chance += along * weight
        return chance

    def smooth(self, points):
        """Local quadratic regression on the healthy runs."""
        at = self.at[~self.failed]
        excess = self.excess[~self.failed]
        # Towards a cliff, the last healthy value holds.
        points = np.clip(points, at.min(axis=0), at.max(axis=0))
        offsets = (at - points[:, None]) / self.width  # points by runs by settings
        u = offsets[..., 0]
        v = offsets[..., 1]
        distance = u * u + v * v
        # The nearest run has weight 1, so the ridge counts no more where runs are far away.
        weights = np.exp((distance.min(axis=1, keepdims=True) - distance) / 2)
        design = np.stack([np.ones_like(u), u, v, u * u, u * v, v * v], axis=-1)
        weighted = design.transpose(0, 2, 1) * weights[:, None]
        coefficients = np.linalg.solve(weighted @ design + RIDGE, weighted @ excess[:, None])
        return coefficients[:, 0, 0]  # the constant term is the value at the point

    def surface(self, points):
        """The expected excess at points within the grid, where a divergence costs CAP."""
        chance = self.cliff(points)
        return (1 - chance) * self.smooth(points) + chance * CAP

    def regret(self, point):
        """Percent above the best, and percent chance of divergence."""
        batch = np.clip(point[1], *self.batch_limits())
        rate = np.clip(point[0], *self.rate_limits(batch))
        nearest = np.array([rate, batch])
        value = self.surface(nearest[None])[0]
        outside = float(np.hypot(*(point - nearest)))
        if outside > 1e-9:
            # Beyond the grid a rising edge keeps its slope, and a falling one earns nothing.
            inward = nearest - SLOPE_STEP * (point - nearest) / outside
            slope = (value - self.surface(inward[None])[0]) / SLOPE_STEP
            value += max(slope, 0) * outside + BEYOND * outside**2
        regret = np.clip(value - self.floor, 0, CAP)
        chance = self.cliff(nearest[None])[0]
        return float(regret), 100 * float(chance)


def judge_setting(setting, truth, quantiles):
    """One setting's figures, given its log2 optimum. A point forecast's score equals its error."""
    octaves = {name: float(np.log2(value)) for name, value in quantiles.items()}
    error = abs(octaves["median"] - truth)
    return {
        "error": error,
        OWN_ERROR[setting]: error,
        "score": 2 * fmean(pinball_losses(truth, octaves)),
        "in_50": 100.0 * (octaves["lower_50"] < truth < octaves["upper_50"]),
        "in_90": 100.0 * (octaves["lower_90"] < truth < octaves["upper_90"]),
        "width_90": octaves["upper_90"] - octaves["lower_90"],
    }


def judge(grid, answers):
    """One hero's figures, from the row of tune.csv for each setting."""
    swept = ["peak_lr"]
    if len(grid.batches) > 1:
        swept.append("batch_tokens")
    point = grid.best.copy()
    parts = []
    for axis, setting in enumerate(swept):
        answer = answers[setting]
        quantiles = positive_quantiles(answer)
        point[axis] = np.log2(float(answer.get("recommended") or answer["median"]))
        if grid.bracketed[axis]:
            parts.append(judge_setting(setting, float(grid.best[axis]), quantiles))
    regret, diverged = grid.regret(point)
    return {"regret": regret, "diverged": diverged} | average(parts)


def heroes(case):
    """The plan, with one row for each scale, and each scale's runs."""
    by_scale = defaultdict(list)
    for row in read_rows(case / "hero.csv"):
        scale = tuple((name, row[name]) for name in SCALE if name in row)
        by_scale[scale].append(row)
    plan = []
    for number, scale in enumerate(by_scale, start=1):
        plan.append({"run": f"hero-{number}"} | dict(scale))
    return plan, list(by_scale.values())


def run_case(command, case):
    """Run the command with the heroes' grids hidden, and average over the heroes."""
    plan_rows, grids = heroes(case)
    with tempfile.TemporaryDirectory() as scratch:
        ladder = Path(scratch, "ladder.csv")
        plan = Path(scratch, "plan.csv")
        out = Path(scratch, "tune")
        write_rows(ladder, read_rows(case / "ladder.csv"))
        write_rows(plan, plan_rows)
        seconds = timed_call(command, "tune", ladder, "--hero", plan, "--out", out)
        table = read_rows(out / "tune.csv")
    parts = []
    for hero, runs in zip(plan_rows, grids, strict=True):
        answers = {row["setting"]: row for row in table if row["run"] == hero["run"]}
        parts.append(judge(Grid(runs), answers))
    return average(parts) | {"seconds": seconds}


def main():
    args = scorer_parser(__doc__).parse_args()
    cases = find_cases(args.ladders / "sweeps", args.only)
    return score_cases(cases, partial(run_case, args.command), FIGURES, args.json)


if __name__ == "__main__":
    sys.exit(main())
