"""A figure as data, and saving it. Matplotlib takes a third of a quick command, so a second process can load it."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from bayes_forecast.notes import Finding
    from bayes_forecast.report.charts import Chart

_idle: list[Connection] = []  # to the second process, until it has its one figure
_pending: list[tuple[Connection, Sheet, Path]] = []


@dataclass(frozen=True, eq=False)
class Sheet:
    """Charts in a grid under a title, and above that the problems among `findings`."""

    charts: Sequence[Chart]
    title: str
    caption: str = ""
    columns: int = 2
    findings: Iterable[Finding] = field(default=(), kw_only=True)


def start_drawing_process() -> None:
    """Call it before any library has started a thread."""
    if not hasattr(os, "fork"):
        return
    from multiprocessing import Pipe

    with suppress(OSError):
        here, there = Pipe()
        if os.fork():
            there.close()
            _idle.append(here)
            return
        try:
            here.close()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            for stream in (1, 2):  # or a pipe from this command would stay open
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            from bayes_forecast.report.drawing import png, render, warm_up

            warm_up()
            there.send_bytes(png(render(there.recv())))
        finally:
            os._exit(0)  # after a failure the figure is drawn again, where its error can be seen


def save_figure(sheet: Sheet, path: Path) -> None:
    """Write a PNG, by the end of the enclosing `figures_saved`."""
    if _idle:
        with suppress(OSError):
            process = _idle.pop()
            process.send(replace(sheet, charts=[chart.frozen() for chart in sheet.charts]))
            _pending.append((process, sheet, path))
            return
    from bayes_forecast.report.drawing import png, render

    path.write_bytes(png(render(sheet)))


@contextmanager
def figures_saved() -> Iterator[None]:
    yield
    while _pending:
        process, sheet, path = _pending.pop()
        try:
            content = process.recv_bytes()
        except (EOFError, OSError):
            save_figure(sheet, path)
        else:
            path.write_bytes(content)
