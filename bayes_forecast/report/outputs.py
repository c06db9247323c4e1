"""Plot, show or save any result, through the module that presents its kind.

A presenter has `FILES`, `summary(result)`, `figure(result)` and `write(result, folder, command)`. One whose
files may be replaced unasked also has `check_folder(folder, overwrite)`.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from bayes_forecast.errors import InputError, option
from bayes_forecast.files import refuse_existing, staged_file, staged_folder
from bayes_forecast.report.figures import figures_saved
from bayes_forecast.results import Plottable, Result

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from bayes_forecast.fitting import Fit, MetricsFit


def presenter(kind: object) -> ModuleType:
    """Of a result, or of its class."""
    if not (name := getattr(kind, "_presenter", None)):
        raise InputError(
            f"A {type(kind).__name__} cannot be plotted or saved. Give a result.", "not_a_result"
        )
    return import_module(f"{__package__}.{name}")


def plot(result: Plottable) -> Figure:
    """Draw a result's main figure, without pyplot.

    Parameters
    ----------
    result : a result, Fit or Ladder

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> bf.plot(bf.forecast(bf.load("hero/fit.nc"))).savefig("hero.pdf")
    """
    from bayes_forecast.report.drawing import render

    return render(presenter(result).figure(result))


def plot_on(result: Plottable, ax: Axes | Iterable[Axes] | None) -> Axes | np.ndarray:
    import numpy as np

    from bayes_forecast.report.drawing import draw_chart, render

    sheet = presenter(result).figure(result)
    if ax is None:
        import matplotlib.pyplot as plt

        panels = plt.figure(render(sheet)).axes
    else:
        panels = list(np.ravel(np.array(ax, dtype=object)))[: len(sheet.charts)]
        for axes, chart in zip(panels, sheet.charts, strict=False):
            draw_chart(axes, chart)
    return panels[0] if len(panels) == 1 else np.array(panels, dtype=object)


def html(result: Plottable) -> str:
    from bayes_forecast.report.page import fragment

    return fragment(presenter(result).summary(result))


def save(
    result: Result | Fit | MetricsFit, path: str | Path, *, overwrite: bool = False
) -> list[Path]:
    """Write the files that the result's command writes.

    Parameters
    ----------
    result : a result, Fit or MetricsFit
    path : str or path
        A folder; for a fit alone, a file.
    overwrite : bool
        Replace an earlier result there.

    Returns
    -------
    list of pathlib.Path

    Examples
    --------
    >>> [path.name for path in bf.save(bf.forecast(bf.load("hero/fit.nc")), "again/")]
    ['fit.nc', 'forecast.csv', 'forecast.png', 'report.html']
    """
    from bayes_forecast.fitting import Fit, MetricsFit
    from bayes_forecast.storage import saved_groups, write_groups

    if not isinstance(result, Fit | MetricsFit):
        return write_result(result, Path(path), overwrite)
    with staged_file(Path(path)) as scratch:
        refuse_existing([] if overwrite else [Path(path)])
        write_groups(saved_groups(result), scratch)
    return [Path(path)]


def check_folder(kind: object, folder: Path, overwrite: bool) -> None:
    """Refuse a folder in which a result of this kind would replace something. Call it before slow work."""
    module = presenter(kind)
    if not hasattr(module, "write"):
        raise InputError(
            "A ladder has no files of its own. Write its to_table() instead.", "not_a_result"
        )
    if os.path.isfile(folder):  # noqa: PTH113 (pathlib raises on an overlong path)
        raise InputError(f"{folder} is a file. Give {option('out')} a folder.", "not_a_folder")
    if hasattr(module, "check_folder"):
        module.check_folder(folder, overwrite)
    elif not overwrite:
        refuse_existing([folder / name for name in module.FILES])


def write_result(
    result: object, folder: Path, overwrite: bool, command: str | None = None
) -> list[Path]:
    check_folder(result, folder, overwrite)
    with staged_folder(folder) as stage:
        check_folder(result, folder, overwrite)  # again, now that no rival can write
        with figures_saved():
            presenter(result).write(result, stage, command)
            if (
                command
            ):  # its summary is printed next, and this would otherwise only wait for the figure
                import_module(f"{__package__}.terminal")
        return [folder / path.name for path in sorted(stage.iterdir())]
