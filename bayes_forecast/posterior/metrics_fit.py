"""The fits of several metrics on one ladder, and their place in a saved file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import xarray as xr

from bayes_forecast.errors import InputError
from bayes_forecast.posterior.fit import Fit
from bayes_forecast.posterior.storage import Groups, below, fit_from_groups, fit_groups, nested


@dataclass(frozen=True, eq=False, repr=False)
class MetricsFit:
    """A `Fit` for each metric that matched `pattern`, and the reason for each that could not be fitted."""

    pattern: str
    fits: Mapping[str, Fit]
    failures: Mapping[str, str]

    def __repr__(self) -> str:
        failed = f", {len(self.failures)} failed" if self.failures else ""
        return f"<MetricsFit of {len(self.fits)} metrics matching {self.pattern!r}{failed}>"

    def __getitem__(self, metric: str) -> Fit:
        if metric in self.failures:
            raise InputError(f"The fit of {metric!r} failed: {self.failures[metric]}")
        if metric not in self.fits:
            raise InputError(f"This fit has no metric {metric!r}. Choose with --metric among: {', '.join(self.fits)}.")
        return self.fits[metric]


def matching(fit: MetricsFit, pattern: str | None) -> MetricsFit:
    """Only the metrics that match; all of them without a pattern."""
    if pattern is None:
        return fit
    names = [name for name in (*fit.fits, *fit.failures) if fnmatchcase(name.casefold(), pattern.casefold())]
    fits = {name: one for name, one in fit.fits.items() if name in names or name == pattern}
    if not fits:
        raise InputError(f"No metric of this fit matches {pattern!r}. It has: {', '.join(fit.fits)}.")
    failures = {name: reason for name, reason in fit.failures.items() if name in names}
    return replace(fit, pattern=pattern, fits=fits, failures=failures)


def saved_groups(fit: Fit | MetricsFit) -> Groups:
    """Each metric's fit goes below `metric_0`, `metric_1`, ..., since a metric's name may hold a slash."""
    if isinstance(fit, Fit):
        return fit_groups(fit)
    about = {"pattern": fit.pattern, "metrics": json.dumps(list(fit.fits)), "failures": json.dumps(dict(fit.failures))}
    groups = {"": xr.Dataset(attrs=about)}
    for index, one in enumerate(fit.fits.values()):
        groups |= nested(f"metric_{index}", fit_groups(one))
    return groups


def saved_fit(groups: Groups) -> Fit | MetricsFit:
    about = groups[""].attrs
    if "metrics" not in about:
        return fit_from_groups(groups)
    fits = {name: fit_from_groups(below(f"metric_{i}", groups)) for i, name in enumerate(json.loads(about["metrics"]))}
    return MetricsFit(about["pattern"], fits, json.loads(about["failures"]))
