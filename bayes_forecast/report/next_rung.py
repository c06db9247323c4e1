"""The ranking of candidate rungs."""

from itertools import cycle

import numpy as np

from bayes_forecast.decisions.next_rung import NextRung
from bayes_forecast.formatting import format_count, loss_text
from bayes_forecast.intervals import Row, records, span
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import Answer, Block, Paragraph, Report, Table
from bayes_forecast.report.charts import (
    GREY,
    PALETTE,
    Band,
    Chart,
    Dots,
    Layer,
    Level,
    Line,
    Rule,
    tips_at,
)
from bayes_forecast.report.common import alerts, small_print
from bayes_forecast.report.decision import decision_files, decision_report
from bayes_forecast.sentences import design as say
from bayes_forecast.sentences.decisions import run_text

FILES = decision_files("next-rung")


def summary(result: NextRung) -> list[Block]:
    return [*_blocks(result), *small_print(result)]


def report(result: NextRung) -> Report:
    title = say.next_rung_title(result._who())
    return decision_report(result, title, _blocks(result), {"next_rung.csv": result.table})


def _blocks(result: NextRung) -> list[Block]:
    (final,) = records(result.final)
    return [
        *map(Answer, result._headline()),
        Paragraph(say.interval_today(final)),
        *alerts(result),
        _chart(result),
        _table(result),
    ]


def _outcomes(row: Row) -> str:
    return span(row, style="{:.1%}".format)


def _table(result: NextRung) -> Table:
    unit = result.table["total_flops"].max()
    rows = result.table.assign(per_unit=unit * result.table["narrowing_per_flop"])
    columns = [
        tables.text("run", "candidate"),
        tables.number("params", format_count),
        tables.number("total_tokens", format_count, "tokens"),
        tables.number("total_flops", format_count, "FLOPs"),
        tables.number("narrowing", "{:.1%}"),
        tables.Column("90% of outcomes", _outcomes),
        tables.number("per_unit", "{:.1%}", f"per {format_count(unit)} FLOPs"),
        tables.number("width_90", loss_text, "width after"),
    ]
    return tables.table(rows, columns)


def _chart(result: NextRung) -> Chart:
    table = result.table.sort_values("total_flops")
    ratios = table["total_tokens"] / table["params"]
    # Candidates share a line while their tokens per parameter are within a factor of two.
    line_number = (np.log2(ratios.sort_values()).diff() > 1).cumsum()
    layers: list[Layer] = [Level(0, GREY, "no narrowing")]
    for (_, runs), colour in zip(table.groupby(line_number), cycle(PALETTE)):
        flops = runs["total_flops"]
        percent = 100 * runs["narrowing"]
        layers += [
            Band(flops, 100 * runs["lower_90"], 100 * runs["upper_90"], colour, bars=True),
            Line(flops, percent, colour, 1.3),
            Dots(flops, percent, colour, 6, _ratio_label(ratios[runs.index].median())),
        ]
    layers.append(Rule(result._fit.ladder.flops.max(), label="largest rung"))
    texts = [
        f"{run_text(row)}\n{row['narrowing']:.1%} ({_outcomes(row)})" for row in records(table)
    ]
    return Chart(
        "Expected narrowing, and 90% of outcomes",
        "cost of the candidate (FLOPs)",
        "narrowing of the hero's interval (%)",
        layers,
        tips_at(table["total_flops"], 100 * table["narrowing"], texts),
        log_x=True,
        x_text=format_count,
    )


def _ratio_label(tokens_per_param: float) -> str:
    if np.isnan(tokens_per_param):
        return "candidates"
    rounded = float(f"{tokens_per_param:.2g}")
    return f"about {format_count(rounded)} tokens per parameter"
