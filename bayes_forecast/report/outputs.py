"""Plot or save any result, through the module that presents its kind.

A presenter has `FILES`, `summary(result)`, `figure(result)` and `write(result, folder, command)`. One whose
files may be replaced unasked also has `check_folder(folder, overwrite)`.
"""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from bayes_forecast.errors import InputError
from bayes_forecast.files import refuse_existing, staged_file, staged_folder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# By class name, so that showing one result does not import the code of every other.
PRESENTERS = {
    "Forecast": "forecast",
    "Demo": "demo",
    "Diagnosis": "diagnosis",
    "PriorPredictive": "prior_predictive",
    "Comparison": "comparison",
    "Tracking": "tracking",
    "Allocation": "allocation",
    "Target": "target",
    "Speedup": "speedup",
    "NextRung": "next_rung",
    "MetricsForecast": "metrics_forecast",
    "MetricsTracking": "metrics_tracking",
}


def presenter(kind: str) -> ModuleType:
    if kind not in PRESENTERS:
        raise InputError(f"A {kind} cannot be plotted or saved. These can: {', '.join(PRESENTERS)}.")
    return import_module(f"{__package__}.{PRESENTERS[kind]}")


def plot(result: Any) -> Figure:
    """The result's main figure."""
    return presenter(type(result).__name__).figure(result)


def save(result: Any, path: str | Path, *, overwrite: bool = False) -> list[Path]:
    """Write what the command of that name writes into the folder `path`; a fit alone goes to the file `path`."""
    from bayes_forecast.fitting import Fit, MetricsFit
    from bayes_forecast.storage import saved_groups, write_groups

    if not isinstance(result, Fit | MetricsFit):
        return write_result(result, Path(path), overwrite)
    refuse_existing([] if overwrite else [Path(path)])
    with staged_file(Path(path)) as scratch:
        write_groups(saved_groups(result), scratch)
    return [Path(path)]


def check_folder(kind: str, folder: Path, overwrite: bool) -> None:
    """Refuse a folder in which a result of this kind would replace something. Call it before slow work."""
    module = presenter(kind)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    if hasattr(module, "check_folder"):
        module.check_folder(folder, overwrite)
    elif not overwrite:
        refuse_existing([folder / name for name in module.FILES])


def write_result(result: Any, folder: Path, overwrite: bool, command: str | None = None) -> list[Path]:
    kind = type(result).__name__
    check_folder(kind, folder, overwrite)
    with staged_folder(folder) as stage:
        presenter(kind).write(result, stage, command)
        return [folder / path.name for path in sorted(stage.iterdir())]
