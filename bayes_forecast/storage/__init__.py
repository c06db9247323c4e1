"""Save and open `fit.nc`: one netCDF-4 file of arrays and JSON, which is a record of a fit."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import xarray as xr

from bayes_forecast.errors import InputError, option
from bayes_forecast.fitting import Fit, MetricsFit, matching
from bayes_forecast.notes import Note
from bayes_forecast.storage.layout import fit_from_groups as fit_from_groups
from bayes_forecast.storage.layout import fit_groups as fit_groups
from bayes_forecast.storage.netcdf import Groups as Groups
from bayes_forecast.storage.netcdf import below, is_netcdf, nested, read_netcdf, write_netcdf
from bayes_forecast.storage.privacy import without_paths as without_paths

FORMAT = 3
FORMAT_KEY = "bayes_forecast_format"


def save_fit(fit: Fit | MetricsFit, path: Path) -> None:
    write_groups(saved_groups(fit), path)


def write_groups(groups: Groups, path: Path) -> None:
    root = groups[""].assign_attrs({FORMAT_KEY: FORMAT})
    write_netcdf(groups | {"": root}, path)


@contextmanager
def opened_groups(path: Path) -> Iterator[Groups]:
    """A saved file's groups. Anything found missing inside the block is reported as damage."""
    if not is_netcdf(path):
        cause = "is not a saved fit" if path.exists() else "does not exist"
        message = f"{path} {cause}. Give the fit.nc that `bayes-forecast forecast` wrote."
        raise InputError(message, "not_a_fit")
    try:
        groups = read_netcdf(path)
        found = int(groups[""].attrs[FORMAT_KEY])
        if found > FORMAT:
            message = f"{path} has format {found}, newer than {FORMAT}, so upgrade bayes-forecast."
            raise InputError(message, "newer_format")
        yield groups
    except InputError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        message = f"{path} is damaged, or was not written by bayes-forecast ({cause})."
        raise InputError(message, "damaged_fit") from None


def saved_groups(fit: Fit | MetricsFit) -> Groups:
    """Several metrics go below `metric_0`, `metric_1`, ..., since a name may hold a slash."""
    if isinstance(fit, Fit):
        return fit_groups(fit)
    failures = {name: without_paths(cause) for name, cause in fit.failures.items()}
    codes = {name: getattr(cause, "code", "note") for name, cause in fit.failures.items()}
    about = {
        "pattern": fit.pattern,
        "metrics": json.dumps(list(fit.fits)),
        "failures": json.dumps(failures),
        "failure_codes": json.dumps(codes),
    }
    if fit.correlation is not None:
        names = list(fit.fits)
        about["correlation"] = json.dumps(fit.correlation.loc[names, names].to_numpy().tolist())
    groups = {"": xr.Dataset(attrs=about)}
    for index, one in enumerate(fit.fits.values()):
        groups |= nested(f"metric_{index}", fit_groups(one))
    return groups


def saved_fit(groups: Groups) -> Fit | MetricsFit:
    """The reverse of `saved_groups`."""
    about = groups[""].attrs
    if "metrics" not in about:
        return fit_from_groups(groups)
    fits = {}
    for index, name in enumerate(json.loads(about["metrics"])):
        fits[name] = fit_from_groups(below(f"metric_{index}", groups))
    codes = json.loads(about.get("failure_codes", "{}"))
    causes = json.loads(about["failures"])
    failures = {name: Note(cause, codes.get(name, "note")) for name, cause in causes.items()}
    correlation = None
    if "correlation" in about:
        correlation = pd.DataFrame(json.loads(about["correlation"]), list(fits), list(fits))
    return MetricsFit(about["pattern"], fits, failures, correlation)


def is_saved_fit(path: str | Path) -> bool:
    return is_netcdf(path)


def saved_file(path: str | Path) -> Path:
    """The file itself, or the one that a result's folder holds."""
    path = Path(path)
    if not path.is_dir():
        return path
    if (path / "accuracy.nc").exists() and not (path / "fit.nc").exists():
        return path / "accuracy.nc"
    return path / "fit.nc"


def load_fit(path: str | Path) -> Fit | MetricsFit:
    """The fit of the loss, which an `accuracy.nc` holds too."""
    with opened_groups(saved_file(path)) as groups:
        return saved_fit(groups)


def is_pattern(metric: str | None) -> bool:
    return metric is not None and any(sign in metric for sign in "*?")


def load_some(path: str | Path, metric: str | None = None) -> Fit | MetricsFit:
    """Of several metrics, the one named or those that match a pattern; any other fit as it is."""
    fit = load_fit(path)
    if isinstance(fit, Fit) or metric is None:
        return fit
    return matching(fit, metric) if is_pattern(metric) else fit[metric]


def load_one(path: str | Path, metric: str | None = None) -> Fit:
    """Open a fit of one metric, which has to be `metric` if that is given."""
    return one_of(load_fit(path), path, metric)


def one_of(fit: Fit | MetricsFit, path: str | Path, metric: str | None) -> Fit:
    """The same, for a fit that has been loaded from `path`."""
    if isinstance(fit, MetricsFit):
        if metric is None and len(fit.fits) > 1:
            names = ", ".join(fit.fits)
            message = (
                f"{path} holds several metrics. Choose with {option('metric')} among: {names}."
            )
            raise InputError(message, "several_metrics")
        return fit[metric or next(iter(fit.fits))]
    if metric not in (None, fit.metric):
        message = f"{path} is a fit of {fit.metric!r}, not of {metric!r}. Give the ladder instead."
        raise InputError(message, "unknown_metric")
    return fit
