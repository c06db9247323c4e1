"""Open a saved fit."""

from pathlib import Path

from bayes_forecast.errors import InputError
from bayes_forecast.posterior.fit import Fit
from bayes_forecast.posterior.storage import fit_from_groups, opened_groups


def load(path: str | Path) -> Fit:
    """Open a `fit.nc`, or the folder that holds one."""
    path = Path(path) / "fit.nc" if Path(path).is_dir() else Path(path)
    with opened_groups(path) as groups:
        return fit_from_groups(groups)


def load_one(path: str | Path, metric: str | None = None) -> Fit:
    """Open a fit of one metric, which has to be `metric` if that is given."""
    fit = load(path)
    if metric not in (None, fit.metric):
        raise InputError(f"{path} is a fit of {fit.metric!r}, not of {metric!r}. Give the ladder instead.")
    return fit
