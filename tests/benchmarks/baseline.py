"""The least-squares forecasts in common use, behind the command line that score.py drives.

    python -m tests.benchmarks.score LADDERS --command 'python -m tests.benchmarks.baseline METHOD'

pooled        one E + A/N^a + B/D^b over all checkpoints past 10% of their run
per-progress  a separate fit at every 5% of training: a power law in compute with a floor where the
              ladder lies on one line in (size, length), else the law above

Both minimise a Huber loss on log residuals. Intervals come from resampling whole runs. `track`
shifts the forecast by the mean of the last five log residuals.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

RESAMPLES = 60
FEWEST_RUNS = 3  # for a fit at one share of training


def load(path):
    table = pd.read_csv(path)
    if "total_flops" not in table:
        table["total_flops"] = 6.0 * table.params * table.total_tokens
    table["progress"] = table.tokens / table.total_tokens if "tokens" in table else 1.0
    return table


def terms(theta, x):
    """`theta` is the floor, then a log coefficient and an exponent for each column of `x`."""
    log_coefficients = theta[1::2]
    exponents = theta[2::2]
    return np.exp(log_coefficients - exponents * x)


def law(theta, x):
    return theta[0] + terms(theta, x).sum(axis=1)


def solve(x, log_loss, start):
    def misfit(theta):
        return np.log(law(theta, x)) - log_loss

    def jacobian(theta):
        parts = terms(theta, x)
        slopes = np.ones((len(x), len(theta)))
        slopes[:, 1::2] = parts
        slopes[:, 2::2] = -parts * x
        return slopes / law(theta, x)[:, None]

    axes = x.shape[1]
    low = [0.0] + [-10.0, 0.0] * axes
    high = [np.inf] + [5.0, 2.0] * axes
    return least_squares(
        misfit, start, jacobian, (low, high), loss="huber", f_scale=1e-3, max_nfev=300
    )


def best_fit(x, loss):
    """The best of four starts, since a high floor and a steep law can pass for their opposites."""
    axes = x.shape[1]
    fits = []
    for share in (0.3, 0.7):
        floor = share * loss.min()
        log_coefficient = np.log((loss.mean() - floor) / axes)
        for exponent in (0.1, 0.35):
            start = np.array([floor] + [log_coefficient, exponent] * axes)
            fits.append(solve(x, np.log(loss), start))
    return min(fits, key=lambda fit: fit.cost).x


def extrapolate(rungs, targets, axes, rng):
    """Log loss at the targets: the point fit in row 0, then one row for each resample."""
    x = np.log(rungs[axes].to_numpy(float))
    centre = x.mean(axis=0)
    x = x - centre
    target_x = np.log(targets[axes].to_numpy(float)) - centre
    loss = rungs.loss.to_numpy()
    log_loss = np.log(loss)
    best = best_fit(x, loss)

    runs = rungs.run.to_numpy()
    rows_by_run = [np.flatnonzero(runs == run) for run in np.unique(runs)]
    thetas = [best]
    for _ in range(RESAMPLES):
        picked = rng.integers(len(rows_by_run), size=len(rows_by_run))
        rows = np.concatenate([rows_by_run[run] for run in picked])
        thetas.append(solve(x[rows], log_loss[rows], best).x)
    return np.array([np.log(law(theta, target_x)) for theta in thetas])


def pooled(ladder, hero, rng):
    axes = ["params", "tokens"] if "params" in ladder else ["total_flops"]
    return extrapolate(ladder[ladder.progress >= 0.1], hero, axes, rng)


def separable_axes(ladder):
    """Size and length if the ladder varies them apart, else compute."""
    if "params" in ladder:
        scales = ladder[["params", "total_tokens"]].drop_duplicates()
        design = np.log(scales.to_numpy(float))
        least_variance = np.linalg.eigvalsh(np.cov(design.T))[0]
        if least_variance > 0.01:
            return ["params", "total_tokens"]
    return ["total_flops"]


def losses_at(ladder, share, axes):
    """The loss at this share of training, of each run that was evaluated around it."""
    rows = []
    for name, run in ladder.sort_values("progress").groupby("run"):
        if run.progress.min() <= share + 0.01 and run.progress.max() >= share - 0.07:
            loss = np.interp(share, run.progress, run.loss)
            rows.append((name, *run[axes].iloc[0], loss))
    return pd.DataFrame(rows, columns=["run", *axes, "loss"])


def per_progress(ladder, hero, rng):
    axes = separable_axes(ladder)
    plans = hero.drop_duplicates("run")
    shares = []
    fits = []
    for share in np.linspace(0.05, 1, 20):
        rungs = losses_at(ladder, share, axes)
        if len(rungs) >= FEWEST_RUNS:
            shares.append(share)
            fits.append(extrapolate(rungs, plans, axes, rng))

    curves = np.stack(fits, axis=-1)  # draws by plans by shares
    log_loss = np.empty((len(curves), len(hero)))
    for plan, run in enumerate(plans.run):
        rows = (hero.run == run).to_numpy()
        for draw, curve in enumerate(curves[:, plan]):
            log_loss[draw, rows] = np.interp(hero.progress[rows], shares, curve)
    return log_loss


METHODS = {"pooled": pooled, "per-progress": per_progress}


def forecast(method, ladder, hero):
    draws = np.exp(method(ladder, hero, np.random.default_rng(0)))
    point = draws[0]
    resampled = draws[1:]
    # The point fit may lie outside the resamples' quantiles, which must stay in order around it.
    return pd.DataFrame(
        {
            "median": point,
            "lower_90": np.minimum(np.quantile(resampled, 0.05, axis=0), point),
            "lower_50": np.minimum(np.quantile(resampled, 0.25, axis=0), point),
            "upper_50": np.maximum(np.quantile(resampled, 0.75, axis=0), point),
            "upper_90": np.maximum(np.quantile(resampled, 0.95, axis=0), point),
        }
    )


def mean_of_last_five(residuals):
    return residuals.dropna().tail(5).mean()


def track(table, live):
    residuals = np.log(live.loss / table["median"])
    shift = residuals.groupby(live.run).transform(mean_of_last_five)
    shift = shift.fillna(0.0)  # for a run with no loss yet
    return table.mul(np.exp(shift), axis=0)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("method", choices=list(METHODS))
    parser.add_argument("verb", choices=["forecast", "track"])
    parser.add_argument("files", nargs="+", type=Path, help="the ladder, or the fit and live run")
    parser.add_argument("--hero", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    if args.verb == "forecast":
        table = forecast(METHODS[args.method], load(args.files[0]), load(args.hero))
        table.to_csv(args.out / "forecast.csv", index=False)
        # The scorer hands fit.nc to `track`, which here needs only the forecast.
        shutil.copy(args.out / "forecast.csv", args.out / "fit.nc")
    else:
        table = track(pd.read_csv(args.files[0]), load(args.files[1]))
        table.to_csv(args.out / "forecast.csv", index=False)


if __name__ == "__main__":
    main()
