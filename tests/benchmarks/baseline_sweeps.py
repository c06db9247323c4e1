"""Rules for the learning rate and batch, behind the command line that score_sweeps.py drives.

    python -m tests.benchmarks.score_sweeps LADDERS --command \\
        'python -m tests.benchmarks.baseline_sweeps METHOD'

largest    the best run's setting at the scale with the most compute
power-law  each scale's optimum by a parabola through the best run and its neighbours, then least
           squares in log size and log tokens (in log compute if the scales cannot tell them apart)
steplaw    Li et al. 2025: rate 1.79 N^-0.713 D^0.307, batch 0.58 D^0.571
deepseek   DeepSeek LLM 2024: rate 0.3118 C^-0.125, batch 0.2920 C^0.3271, with C = 6 N D
steplaw-anchored, deepseek-anchored
           the same exponents, carried from the largest scale's parabola

Only power-law has an interval, from a bootstrap over scales plus a residual.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from tests.benchmarks.scoring import QUANTILES, read_rows, write_rows

# For the rate and then the batch: log2 of the constant, and the exponents of size and tokens.
LAWS = {
    "steplaw": [
        [np.log2(1.79), -0.713, 0.307],
        [np.log2(0.58), 0, 0.571],
    ],
    "deepseek": [
        [np.log2(0.3118 * 6**-0.125), -0.125, -0.125],
        [np.log2(0.2920 * 6**0.3271), 0.3271, 0.3271],
    ],
}
METHODS = ["largest", "power-law", "steplaw", "deepseek", "steplaw-anchored", "deepseek-anchored"]
RESAMPLES = 1000
SAME = 0.05  # octaves within which two values of a setting count as one
NEAR = 1.05  # octaves from the best run within which runs shape the parabola
HEALTHY = 1.15  # times the best loss
TOLERANCE = 1e-6  # for the rank of the scales


def scale(row, count_all_params):
    """A row of the regression: a constant, log2 size and log2 tokens."""
    size = row["params"]
    if count_all_params and row.get("total_params"):
        size = row["total_params"]
    return 1.0, np.log2(float(size)), np.log2(float(row["total_tokens"]))


def runs_by_scale(ladder):
    by_scale = defaultdict(list)
    for row in ladder:
        active = scale(row, count_all_params=False)
        total = scale(row, count_all_params=True)
        by_scale[active, total].append(row)
    return list(by_scale.values())


def settings_and_losses(runs):
    """Each run's log2 rate and log2 batch, and its loss, which is infinite if it has none."""
    rates = [float(run["peak_lr"]) for run in runs]
    batches = [float(run.get("batch_tokens") or 1) for run in runs]
    loss = np.array([float(run["loss"] or "nan") for run in runs])
    loss[np.isnan(loss)] = np.inf
    return np.log2(np.column_stack([rates, batches])), loss


def best_run(runs):
    settings, loss = settings_and_losses(runs)
    return settings[loss.argmin()]


def vertex(offsets, loss):
    """Octaves from the best run to the bottom of a parabola, or 0 if the runs show no bottom."""
    below = offsets[offsets < -SAME]
    above = offsets[offsets > SAME]
    if below.size == 0 or above.size == 0:
        return 0
    # The nearest run on each side counts, however coarse the grid.
    low = min(below.max(), -NEAR)
    high = max(above.min(), NEAR)
    is_near = (offsets >= low) & (offsets <= high)
    curvature, slope, _ = np.polyfit(offsets[is_near], loss[is_near], 2)
    if curvature <= 0:
        return 0
    return np.clip(-slope / (2 * curvature), -1, 1)


def optimum(runs):
    """The best run, moved to the vertex along each setting in which it has healthy neighbours."""
    settings, loss = settings_and_losses(runs)
    best = settings[loss.argmin()]
    offsets = settings - best
    is_healthy = loss < HEALTHY * loss.min()
    moves = []
    for axis, other_axis in ((0, 1), (1, 0)):
        on_line = is_healthy & (np.abs(offsets[:, other_axis]) < SAME)
        moves.append(vertex(offsets[on_line, axis], loss[on_line]))
    return best + moves


def in_compute(scales):
    constant, size, tokens = scales.T
    return np.column_stack([constant, size + tokens])


def regress(scales, optima):
    return np.linalg.lstsq(scales, optima, rcond=TOLERANCE)[0]


def power_law(scales, optima, heroes):
    """Each quantile's log2 settings, as heroes by settings."""
    centre = scales.mean(axis=0) * [0, 1, 1]  # the constant stays as it is
    scales = scales - centre
    heroes = heroes - centre
    count = len(scales)
    both_vary = (np.ptp(scales[:, 1:], axis=0) > 0.1).all()
    if count < 4 and both_vary:
        scales = in_compute(scales)
        heroes = in_compute(heroes)

    rank = np.linalg.matrix_rank(scales, TOLERANCE)
    fit = regress(scales, optima)
    # A fit's residuals are smaller than its errors, by the degrees of freedom that it uses.
    residuals = (optima - scales @ fit) * np.sqrt(count / max(count - rank, 1))
    rng = np.random.default_rng(0)
    draws = []
    while len(draws) < RESAMPLES:
        picked = rng.integers(count, size=count)
        if np.linalg.matrix_rank(scales[picked], TOLERANCE) == rank:
            trend = heroes @ regress(scales[picked], optima[picked])
            sign = rng.choice([-1, 1])
            draws.append(trend + sign * rng.choice(residuals))

    # The bootstrap gives the spread, and the fit to all scales gives the median.
    spread = {name: np.quantile(draws, level, axis=0) for name, level in QUANTILES.items()}
    return {name: values - spread["median"] + heroes @ fit for name, values in spread.items()}


def forecast(method, ladder, plan):
    """Each quantile's log2 settings, as heroes by settings."""
    count_all_params = method.startswith("steplaw")  # as its authors do for a mixture of experts
    heroes = np.array([scale(row, count_all_params) for row in plan])
    sweeps = runs_by_scale(ladder)
    if method == "power-law":
        scales = np.array([scale(runs[0], count_all_params) for runs in sweeps])
        optima = np.array([optimum(runs) for runs in sweeps])
        return power_law(scales, optima, heroes)

    # Log size and log tokens add up to log compute, but for a constant.
    largest = max(sweeps, key=lambda runs: sum(scale(runs[0], count_all_params=False)))
    if method == "largest":
        point = np.tile(best_run(largest), (len(plan), 1))
    elif method in LAWS:
        point = heroes @ np.array(LAWS[method]).T
    else:
        law = np.array(LAWS[method.removesuffix("-anchored")])
        distance = heroes - scale(largest[0], count_all_params)
        point = optimum(largest) + distance @ law.T
    return dict.fromkeys(QUANTILES, point)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("verb", choices=["tune"])
    parser.add_argument("ladder", type=Path)
    parser.add_argument("--hero", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    ladder = read_rows(args.ladder)
    plan = read_rows(args.hero)
    quantiles = forecast(args.method, ladder, plan)
    settings = ["peak_lr"]
    if ladder[0].get("batch_tokens"):
        settings.append("batch_tokens")
    rows = []
    for index, hero in enumerate(plan):
        for axis, setting in enumerate(settings):
            row = {"run": hero["run"], "setting": setting}
            for name, octaves in quantiles.items():
                row[name] = f"{2 ** octaves[index, axis]:.6g}"
            rows.append(row)
    args.out.mkdir(parents=True, exist_ok=True)
    write_rows(args.out / "tune.csv", rows)


if __name__ == "__main__":
    main()
