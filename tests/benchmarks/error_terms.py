"""Draw docs/errors.png: a few draws of each error term of the default, for Marin's ladder.

python -m tests.benchmarks.error_terms
"""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import bayes_forecast as bf
from bayes_forecast.model.gaussian import gaussian_draws
from bayes_forecast.planning import resolve_hero
from tests.ladders import MARIN


def main():
    fit = bf.fit(MARIN / "ladder.csv")
    rng = np.random.default_rng(1)
    posterior = fit.main
    plans = fit.ladder.plans
    sizes = np.geomspace(plans["params"].min(), 2.3e10, 120)
    tokens = sizes * (plans["total_tokens"] / plans["params"]).median()
    plan = pd.DataFrame({"run": range(120), "params": sizes, "total_tokens": tokens})
    runs = resolve_hero(fit.ladder, None, plan.assign(tokens=tokens))[0]
    across = posterior.predict(posterior.points(runs)).trend()
    compute = runs.flops.to_numpy()
    planned = {"params": 2.3e10, "total_tokens": 1.8e13}
    hero = resolve_hero(fit.ladder, None, plan=planned, every_tokens=1.5e11)[0]
    along = posterior.predict(posterior.points(hero)[hero.progress > 0.05])
    share = 100 * along.points.progress

    def at_median_scale(predictive, name):
        return np.median(predictive.hero_scales[name]) ** 2 * predictive.covariances[name]

    own = at_median_scale(along, "run_scale") + at_median_scale(along, "hero_autocorrelation")
    own += np.diag(along.noise_variances["hero_noise"])
    panels = {
        "Model discrepancy, given the rungs": (compute, across.typical_discrepancy()),
        "Surprise, at its median scale": (compute, at_median_scale(across, "surprise")),
        "Model discrepancy along the hero": (share, along.typical_discrepancy()),
        "The hero's own offset and noise": (share, own),
    }
    figure = Figure((10, 5.6), layout="constrained")
    for axes, (title, (x, covariance)) in zip(
        figure.subplots(2, 2).flat, panels.items(), strict=True
    ):
        band = 164.5 * np.sqrt(np.diag(covariance))
        axes.fill_between(x, -band, band, color="#dbe7f5", label="90% interval")
        draws = 100 * gaussian_draws(covariance + 1e-13 * np.eye(len(x)), 5, rng)
        axes.plot(x, draws.T, color="#2a66ad", linewidth=0.9, label=["draws", *["_"] * 4])
        axes.set(title=title, ylabel="loss (%)", xlabel="share of the run (%)")
        axes.spines[["top", "right"]].set_visible(False)
        if x is compute:
            axes.plot(fit.ladder.flops, np.zeros(len(plans)), "ko", markersize=4, label="rungs")
            axes.set(xscale="log", xlabel="compute (FLOPs), at the end of a run", ylim=(-4, 4))
    figure.axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(Path(__file__).parents[2] / "docs" / "errors.png", dpi=110)


if __name__ == "__main__":
    main()
