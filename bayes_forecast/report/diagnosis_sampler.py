"""ArviZ's rank and energy plots."""

import warnings
from collections.abc import Callable
from pathlib import Path

import arviz_plots
import xarray as xr
from matplotlib import pyplot

from bayes_forecast.fitting import Fit
from bayes_forecast.inference.posterior import by_chain_and_draw
from bayes_forecast.report.figures import plain, save_figure


def write_sampler_plots(fit: Fit, folder: Path) -> None:
    """Of the first variant whose sampler failed, or else the heaviest."""
    member = next((member for member in fit.members if member.health.problems), fit.members[0])
    posterior = by_chain_and_draw({name: member.samples[name] for name in member.model.prior.free})
    tree = xr.DataTree.from_dict({"posterior": posterior, "sample_stats": by_chain_and_draw(member.sample_stats)})
    rows = -(-len(posterior.data_vars) // 4)
    plots: list[tuple[str, Callable, float, str]] = [
        ("ranks.png", arviz_plots.plot_rank, 2.4 * rows + 0.5, "chains that agree stay near zero, with no dots"),
        ("energy.png", arviz_plots.plot_energy, 4.0, "the two curves should be alike, and BFMI over 0.3"),
    ]
    for name, draw, height, reading in plots:
        with pyplot.ioff(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning, module="arviz_plots")
            drawn = draw(tree, backend="matplotlib", figure_kwargs={"figsize": (12, height), "layout": "constrained"})
        figure = drawn.viz["figure"].item()
        try:
            figure.suptitle(plain(f"Sampler of {member.name}: {reading}"))
            save_figure(figure, folder / name)
        finally:
            pyplot.close(figure)  # ArviZ draws through pyplot, which would keep it
