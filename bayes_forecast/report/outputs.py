"""Plot, show or save any result, through its presenter. This is the one writer of reports."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.files import new_file, sha256, staged_folder, write_csv
from bayes_forecast.fitting import Fit, MetricsFit
from bayes_forecast.report.blocks import Block, Code, Files, Heading, Paragraph, Report
from bayes_forecast.report.charts import Sheet
from bayes_forecast.report.folder import claim
from bayes_forecast.results import Plottable, Result
from bayes_forecast.sentences import captions
from bayes_forecast.storage import save_fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from bayes_forecast.report.blocks import Content

# Matplotlib and Jinja are imported where they are used: a command that only prints needs neither.


def presenter(name: str) -> ModuleType:
    """A presenter, loaded on demand since each imports the part of the library that it shows."""
    return import_module(f"{__package__}.{name}")


def summary_of(result: Plottable) -> list[Block]:
    return _presenter_of(result).summary(result)


def report_of(result: Plottable) -> Report:
    return _presenter_of(result).report(result)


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

    return render(report_of(result).figure)


def plot_on(result: Plottable, ax: Axes | Iterable[Axes] | None) -> Axes | np.ndarray:
    """Draw the first panels on the given axes, or else all of them in a new pyplot figure."""
    from bayes_forecast.report.drawing import draw_chart, render

    sheet = report_of(result).figure
    if ax is None:
        from matplotlib import pyplot

        panels = pyplot.figure(render(sheet)).axes
    else:
        given = np.ravel(np.array(ax, dtype=object))
        panels = list(given[: len(sheet.charts)])
        for axes, chart in zip(panels, sheet.charts, strict=False):
            draw_chart(axes, chart)
    return panels[0] if len(panels) == 1 else np.array(panels, dtype=object)


def html(result: Plottable) -> str | None:
    """What a notebook's cell shows. A ladder has no summary, and shows as text."""
    from bayes_forecast.report.page import fragment

    blocks = summary_of(result)
    return fragment(blocks) if blocks else None


def save(
    result: Result | Fit | MetricsFit, path: str | Path, *, overwrite: bool = False
) -> list[Path]:
    """Write the files that the result's command writes.

    Parameters
    ----------
    result : a result, Fit or MetricsFit
    path : str or path
        A folder, which results of different kinds can share; for a fit alone, a file.
    overwrite : bool
        Replace an earlier result of this kind there.

    Returns
    -------
    list of pathlib.Path

    Examples
    --------
    >>> [path.name for path in bf.save(bf.forecast(bf.load("hero/fit.nc")), "again/")]
    ['fit.nc', 'forecast.csv', 'forecast.png', 'report.html']
    """
    path = Path(path)
    if not isinstance(result, Fit | MetricsFit):
        return write_result(result, path, overwrite)
    with new_file(path, overwrite) as scratch:
        _write(result, scratch)
    return [path]


def write_result(
    result: Plottable, folder: Path, overwrite: bool, command_line: str | None = None
) -> list[Path]:
    """Write all of a result's files, or none."""
    from bayes_forecast.report.page import page

    files = _files_of(result)
    if folder.suffix == ".toml":
        raise InputError(
            f"{folder} would be a folder. For a variant file alone, write to_toml().",
            "not_a_folder",
        )
    claim(files, folder, overwrite)
    report = report_of(result)
    with staged_folder(folder) as stage:
        names = claim(files, folder, overwrite)  # again, now that no rival can write
        pages = {files.page: report} if files.page else {}
        for name, content in report.contents.items():
            if isinstance(content, Report):
                pages[name] = content
            else:
                _write(content, stage / names[name])
        if files.figure:
            _write_figure(report.figure, stage / names[files.figure])
        hashes = {path.name: sha256(path) for path in stage.glob("*.nc")}
        for name, content in pages.items():
            blocks = [*content.blocks, *_reproduction(content, command_line, hashes)]
            _write(page(content.title, blocks), stage / names[name])
        return [folder / path.name for path in sorted(stage.iterdir())]


def _presenter_of(result: object) -> ModuleType:
    if not isinstance(result, Plottable):
        raise InputError(
            f"A {type(result).__name__} cannot be plotted or saved. Give a result.", "not_a_result"
        )
    return presenter(result._presenter)


def _files_of(result: Plottable) -> Files:
    module = _presenter_of(result)
    if hasattr(module, "files"):  # it presents the results of several commands
        return module.files(result)
    if not hasattr(module, "FILES"):
        raise InputError(
            "A ladder has no files of its own. Write its to_table() instead.", "not_a_result"
        )
    return module.FILES


def _write(content: Content, path: Path) -> None:
    if isinstance(content, pd.DataFrame):
        write_csv(content, path)
    elif isinstance(content, Fit | MetricsFit):
        save_fit(content, path)
    elif isinstance(content, str):
        path.write_text(content, encoding="utf-8", errors="backslashreplace")
    elif callable(content):
        content(path)


def _write_figure(sheet: Sheet, path: Path) -> None:
    from bayes_forecast.report.drawing import png, render

    path.write_bytes(png(render(sheet)))


def _reproduction(
    report: Report, command_line: str | None, hashes: Mapping[str, str]
) -> list[Block]:
    blocks: list[Block] = [Heading("How to reproduce it")]
    if command_line:
        blocks.append(Code(command_line))
    blocks.append(Paragraph(report.provenance))
    return blocks + [Code(captions.file_hash(name, digest)) for name, digest in hashes.items()]
