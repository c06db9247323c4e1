"""Pairs of ladders with a known speedup, drawn from the joint model's own prior and error terms."""

import numpy as np
import pandas as pd
from scipy.optimize import brentq

import bayes_forecast as bf
from bayes_forecast.decisions.joint_fit import joint_model
from bayes_forecast.decisions.recipes import merge
from bayes_forecast.decisions.scaled_run import ScaledRun
from bayes_forecast.model.features import Points
from bayes_forecast.model.gaussian import gaussian_draws
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.results import quietly
from bayes_forecast.runs.hero import plan_hero
from tests.ladders import simulated_ladder, true_loss

RUNGS = np.geomspace(1e18, 2e20, 4)  # about the design of Marin's comparisons of recipes
MIDDLE, HERO = np.sqrt(RUNGS[0] * RUNGS[-1]), 2e22
GRID = np.linspace(np.log(1e15), np.log(1e26), 111)


def ladder(loss):
    return pd.DataFrame({"run": list("abcd"), "total_flops": RUNGS, "loss": loss})


def run_like(rungs, flops):
    return ScaledRun(rungs, plan_hero(rungs, None, {"total_flops": flops})[0], "compute")


class Simulator:
    """Typical losses stand in for the data wherever the model is scaled to them."""

    def __init__(self):
        typical = bf.read_ladder(ladder(1.2 + 1.7 * (RUNGS / RUNGS[0]) ** -0.1))
        both = {"old": typical, "new": typical}
        self.model = joint_model(bf.load_model(), both, merge(both))
        run = run_like(typical, 1.0)
        scaling, scaled = self.model.data.scaling, run.scaled(np.exp(GRID))
        self.points = Points.join([run.ends(scaling, *scaled, name) for name in both])

    def pair(self, speedup, rng, *, uniform=False):
        """Two ladders whose true speedup is `speedup` at their scale, and the one at the hero's.

        The recipes differ in exponents and in the law's error as the model expects. With `uniform`
        they do not, and the new one is the old one on more compute at every scale.
        """
        model, errors, points = self.model, self.model.errors, self.points
        truth = model.prior.draw(1, rng)
        covariance = truth["law_scale"] ** 2 * errors.shared(points, points)
        trend = Predictive(model, truth, points).trend()
        for name, unscaled in trend.covariances.items():
            covariance += trend.hero_scales[name] ** 2 * unscaled
        error = gaussian_draws(covariance, 1, rng)[0]

        def curves(amplitude):
            return np.split(
                model.log_law(truth | {"amplitude[1]": np.array([amplitude])}, points)[0] + error, 2
            )

        old = curves(1.0)[0]
        level = np.interp(np.log(MIDDLE * speedup), GRID, old)
        new = curves(
            brentq(
                lambda amplitude: np.interp(np.log(MIDDLE), GRID, curves(amplitude)[1]) - level,
                0.1,
                10,
            )
        )[1]
        new = np.interp(GRID + np.log(speedup), GRID, old) if uniform else new
        trends = np.concatenate([np.interp(np.log(RUNGS), GRID, curve) for curve in (old, new)])
        loss = np.exp(
            trends + truth["run_scale"] * gaussian_draws(model.errors.own_covariance, 1, rng)[0]
        )
        at_hero = np.exp(_log_compute_for(old, np.interp(np.log(HERO), GRID, new))) / HERO
        return [ladder(part) for part in np.split(loss, 2)], at_hero


def separate_widths(ladders, draws):
    """The log widths of the speedup's 90% interval at both scales, from two separate fits."""
    curves = []
    for seed, table in enumerate(ladders):
        fit = bf.fit(table, draws=draws, seed=seed)
        run = run_like(fit.ladder, 1.0)
        (forecast,) = run.predict(fit, *run.scaled(np.exp(GRID)), 1000)
        curves.append(forecast.trend().sample(np.random.default_rng(seed))[0])
    pairs = list(zip(*curves, strict=True))
    needed = [
        [_log_compute_for(old, np.interp(at, GRID, new)) for old, new in pairs]
        for at in np.log([MIDDLE, HERO])
    ]
    return np.ptp(np.quantile(needed, [0.05, 0.95], axis=1), axis=0)


def trials(speedup, count, *, separately=0, uniform=False, draws=150):
    """A row for each trial and scale. The first `separately` are also fitted a ladder at a time."""
    simulator, rows = Simulator(), []
    for trial in range(count):
        rng = np.random.default_rng([trial, round(100 * speedup)])
        ladders, at_hero = simulator.pair(speedup, rng, uniform=uniform)
        table = quietly(bf.speedup, ladders, total_flops=HERO, draws=draws, seed=trial).table
        apart = separate_widths(ladders, draws) if trial < separately else np.nan
        rows.append(table.assign(truth=[speedup, at_hero], separate_width=apart))
    found = pd.concat(rows, ignore_index=True)
    return found.assign(
        covered=found["truth"].between(found["lower_90"], found["upper_90"]),
        width=np.log(found["upper_90"] / found["lower_90"]),
    )


def _log_compute_for(curve, level):
    return np.interp(-level, -np.minimum.accumulate(curve), GRID)


def many_recipes(speedups, noise=0.002, seed=0):
    """One table of nine rungs for each recipe: the true law, on that many times the compute."""
    design = simulated_ladder(sizes=(1e8, 3e8, 9e8), ratios=(10, 30, 90), checkpoints=1)
    table = pd.concat(
        design.assign(
            run=f"r{index:02}-" + design["run"],
            recipe=f"r{index:02}",
            loss=true_loss(design["params"] * speedup**0.5, design["tokens"] * speedup**0.5),
        )
        for index, speedup in enumerate(speedups)
    )
    return table.assign(
        loss=table["loss"] * np.exp(noise * np.random.default_rng(seed).standard_normal(len(table)))
    )
