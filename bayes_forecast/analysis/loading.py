"""Open a saved fit."""

from pathlib import Path

from bayes_forecast.errors import InputError
from bayes_forecast.posterior.fit import Fit
from bayes_forecast.posterior.metrics_fit import MetricsFit, matching, saved_fit
from bayes_forecast.posterior.storage import opened_groups


def load(path: str | Path) -> Fit | MetricsFit:
    """Open a `fit.nc`, or the folder that holds one. A file of several metrics gives a `MetricsFit`."""
    path = Path(path) / "fit.nc" if Path(path).is_dir() else Path(path)
    with opened_groups(path) as groups:
        return saved_fit(groups)


def is_pattern(metric: str | None) -> bool:
    return metric is not None and any(sign in metric for sign in "*?")


def load_some(path: str | Path, metric: str | None = None) -> Fit | MetricsFit:
    """From a file of several metrics, the one named or those that match a pattern; any other file as it is."""
    fit = load(path)
    if isinstance(fit, Fit) or metric is None:
        return fit
    return matching(fit, metric) if is_pattern(metric) else fit[metric]


def load_one(path: str | Path, metric: str | None = None) -> Fit:
    """Open a fit of one metric, which has to be `metric` if that is given."""
    return one_of(load(path), path, metric)


def one_of(fit: Fit | MetricsFit, path: str | Path, metric: str | None) -> Fit:
    if isinstance(fit, MetricsFit):
        if metric is None and len(fit.fits) > 1:
            raise InputError(f"{path} holds several metrics. Choose with --metric among: {', '.join(fit.fits)}.")
        return fit[metric or next(iter(fit.fits))]
    if metric not in (None, fit.metric):
        raise InputError(f"{path} is a fit of {fit.metric!r}, not of {metric!r}. Give the ladder instead.")
    return fit
