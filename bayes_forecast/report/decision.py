"""How every decision is laid out: its answer, its alerts, and then its charts and tables."""

from collections.abc import Mapping, Sequence

import pandas as pd

from bayes_forecast.decisions.decision import Decision
from bayes_forecast.report.blocks import Block, Files, Report, charts_among
from bayes_forecast.report.charts import Sheet
from bayes_forecast.report.common import all_small_print, provenance
from bayes_forecast.results import cautions
from bayes_forecast.sentences import captions


def decision_files(command: str, *more: str) -> Files:
    stem = command.replace("-", "_")
    return Files(command, f"{stem}.html", f"{stem}.png", (f"{stem}.csv", *more))


def decision_report(
    result: Decision, title: str, blocks: Sequence[Block], tables: Mapping[str, pd.DataFrame]
) -> Report:
    """The figure has the charts among the blocks in a row, and every warning in its caption."""
    charts = charts_among(blocks)
    caption = " ".join([*cautions(result), captions.credit(result._fit.model)])
    figure = Sheet(charts, title, caption, len(charts), findings=result.findings)
    page = [*blocks, *all_small_print(result)]
    return Report(title, page, figure, tables, provenance(result._fit))
