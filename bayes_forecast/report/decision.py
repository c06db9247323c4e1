"""How every decision is shown and written: a table, a figure and a report, with its doubts beside the answer."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from bayes_forecast.decisions.decision import Decision
from bayes_forecast.report.blocks import Alert, Block
from bayes_forecast.report.charts import Chart
from bayes_forecast.report.common import alerts, reproduction, small_print
from bayes_forecast.report.figures import Sheet, save_figure
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import write_csv


def file_names(stem: str) -> tuple[str, str, str]:
    """Named after the command, so that all decisions can share the folder of their forecast."""
    return f"{stem}.csv", f"{stem}.png", f"{stem}.html"


def decision_blocks(
    result: Decision, answer: Sequence[Block], details: Sequence[Block]
) -> list[Block]:
    return [
        *answer,
        *alerts(result),
        *details,
        *small_print(result),
    ]


def decision_figure(result: Decision, blocks: Sequence[Block], title: str) -> Sheet:
    """The charts among the blocks, with every warning in the caption."""
    doubts = [block.text for block in blocks if isinstance(block, Alert)]
    caption = " ".join([*doubts, f"Model: {result._fit.model}, bayes-forecast."])
    charts = [block for block in blocks if isinstance(block, Chart)]
    return Sheet(charts, title, caption, len(charts), findings=result.findings)


def write_decision(
    result: Decision,
    table: pd.DataFrame,
    blocks: Sequence[Block],
    title: str,
    paths: Sequence[Path],
    command: str | None,
) -> None:
    csv, png, html = paths
    write_csv(table, csv)
    save_figure(decision_figure(result, blocks, title), png)
    write_page(title, [*blocks, *reproduction(result._fit, command)], html)
