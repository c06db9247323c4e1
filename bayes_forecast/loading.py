"""Open any file that a result was saved in."""

from pathlib import Path

from bayes_forecast.accuracy.result import AccuracyForecast, accuracy_from_groups
from bayes_forecast.fitting import Fit, MetricsFit
from bayes_forecast.storage import opened_groups, saved_file, saved_fit


def load(path: str | Path) -> Fit | MetricsFit | AccuracyForecast:
    """Open a saved fit, or a saved forecast of benchmark scores.

    No model is evaluated, so a file of any release opens, and one with a law of your own opens
    before that law is registered.

    Parameters
    ----------
    path : str or path
        A `fit.nc` or an `accuracy.nc`, or the folder that holds one.

    Returns
    -------
    Fit, MetricsFit for a file of several metrics, or AccuracyForecast

    Examples
    --------
    >>> bf.load("hero/fit.nc").metric
    'loss'
    """
    with opened_groups(saved_file(path)) as groups:
        if "accuracy" in groups:
            return accuracy_from_groups(groups)
        return saved_fit(groups)
