"""Least-squares forecasts of accuracy, behind the command line that score_accuracy.py drives.

    python -m tests.benchmarks.score_accuracy LADDERS --command \\
        'python -m tests.benchmarks.baseline_accuracy METHOD'

best-rung  the hero scores what the rung of lowest loss scored
two-step   E + A/N^a + B/D^a for the loss, then a sigmoid from it to accuracy (after Bhagia et al.)
direct     accuracy above chance is exp(-A/N^a - B/D^b) (after Krajewski et al. 2025)
mean       the mean of the last two

None has an interval. Fits use each rung's last checkpoint, or all past a tenth where the rungs have
one length or a constant rate.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from scipy.special import expit

from tests.benchmarks.scoring import QUANTILES


def solve(misfit, starts, low, high):
    fits = [least_squares(misfit, start, bounds=(low, high)) for start in starts]
    return min(fits, key=lambda fit: fit.cost).x


def powers(table, log_a, log_b, alpha, beta):
    size = table.params.to_numpy(float) / 1e8
    tokens = table.tokens.to_numpy(float) / 1e9
    return np.exp(log_a) * size**-alpha + np.exp(log_b) * tokens**-beta


def loss_law(theta, table):
    floor, log_a, log_b, exponent = theta
    return floor + powers(table, log_a, log_b, exponent, exponent)


def sigmoid(theta, loss):
    drop, middle, steepness, ceiling = theta
    return drop * expit(steepness * (loss - middle)) + ceiling


def fit_loss_law(ends):
    def misfit(theta):
        return np.log(loss_law(theta, ends) / ends.loss)

    return solve(misfit, [[1.0, 0, 0, 0.3]], low=[0, -9, -9, 0], high=[9, 9, 9, 2])


def fit_sigmoid(late, task, chance):
    # One made-up point holds the far end: no loss is full marks.
    loss = np.append(late.loss, 0)
    accuracy = np.append(late[task], 1)

    def misfit(theta):
        return sigmoid(theta, loss) - accuracy

    drop = max(chance - 1, -0.999)
    middles = [late.loss.min(), late.loss.median()]
    starts = [[drop, middle, 3 / middle, 0.999] for middle in middles]
    return solve(misfit, starts, low=[-1, 0, 0, 0], high=[0, np.inf, np.inf, 1])


def two_step(ends, late, hero, task, chance):
    hero_loss = loss_law(fit_loss_law(ends), hero)
    return sigmoid(fit_sigmoid(late, task, chance), hero_loss)


def direct(ends, hero, task, chance):
    def law(theta, table):
        return chance + (1 - chance) * np.exp(-powers(table, *theta))

    def misfit(theta):
        return law(theta, ends) - ends[task]

    theta = solve(misfit, [[0, 0, 0.3, 0.3]], low=[-9, -9, 0, 0], high=[9, 9, 2, 2])
    return law(theta, hero)


def run_ends(late):
    """The checkpoints that stand for finished runs."""
    has_one_length = late.total_tokens.nunique() == 1
    if has_one_length or (late.schedule == "constant").all():
        return late
    return late.sort_values("tokens").groupby("run").tail(1)


def forecast(method, ladder, hero, task, chance):
    late = ladder[ladder.tokens >= 0.1 * ladder.total_tokens].dropna(subset=["loss", task])
    ends = run_ends(late)
    if method == "best-rung":
        return np.full(len(hero), ends.loc[ends.loss.idxmin(), task])
    if method == "two-step":
        return two_step(ends, late, hero, task, chance)
    if method == "direct":
        return direct(ends, hero, task, chance)
    return (two_step(ends, late, hero, task, chance) + direct(ends, hero, task, chance)) / 2


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("method", choices=["best-rung", "two-step", "direct", "mean"])
    parser.add_argument("verb", choices=["accuracy"])
    parser.add_argument("ladder", type=Path)
    parser.add_argument("--metric", help="ignored: the loss is the column `loss`")
    parser.add_argument("--tasks", type=Path, required=True)
    parser.add_argument("--hero", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    ladder = pd.read_csv(args.ladder)
    hero = pd.read_csv(args.hero)
    tasks = pd.read_csv(args.tasks)
    parts = []
    for task, chance in zip(tasks.task, tasks.chance, strict=True):
        guess = np.clip(forecast(args.method, ladder, hero, task, chance), 0, 1)
        quantiles = dict.fromkeys(QUANTILES, guess)
        parts.append(pd.DataFrame({"task": task, "run": hero.run, **quantiles}))
    args.out.mkdir(parents=True, exist_ok=True)
    pd.concat(parts).to_csv(args.out / "accuracy.csv", index=False)


if __name__ == "__main__":
    main()
