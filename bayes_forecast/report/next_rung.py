"""The ranking of candidate rungs, in the terminal, as a figure and as files."""

from itertools import cycle
from pathlib import Path

import numpy as np

from bayes_forecast.decisions.decision import run_text
from bayes_forecast.decisions.next_rung import NextRung
from bayes_forecast.intervals import Row, loss_text, records
from bayes_forecast.report.blocks import Answer, Block, Paragraph, Table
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
    Tip,
)
from bayes_forecast.report.common import span
from bayes_forecast.report.decision import (
    decision_blocks,
    decision_figure,
    file_names,
    write_decision,
)
from bayes_forecast.report.figures import Sheet
from bayes_forecast.runs.numbers import format_count

FILES = file_names("next_rung")


def summary(result: NextRung) -> list[Block]:
    (final,) = records(result.final)
    today = f"Today that interval is {span(final)}, {loss_text(final['upper_90'] - final['lower_90'])} wide."
    unit = result.table["total_flops"].max()
    header = [
        "candidate",
        "params",
        "tokens",
        "FLOPs",
        "narrowing",
        "90% of outcomes",
        f"per {format_count(unit)} FLOPs",
    ]
    rows = [
        [
            row["run"],
            *(
                "" if row[name] is None else format_count(row[name])
                for name in ("params", "total_tokens", "total_flops")
            ),
            f"{row['narrowing']:.1%}",
            _outcomes(row),
            f"{row['narrowing_per_flop'] * unit:.1%}",
            loss_text(row["width_90"]),
        ]
        for row in records(result.table)
    ]
    details: list[Block] = [_chart(result), Table([*header, "width after"], rows, 1)]
    return decision_blocks(result, [*map(Answer, result._headline()), Paragraph(today)], details)


def figure(result: NextRung) -> Sheet:
    return decision_figure(result, summary(result), _title(result))


def write(result: NextRung, folder: Path, command: str | None) -> None:
    write_decision(
        result,
        result.table,
        summary(result),
        _title(result),
        [folder / name for name in FILES],
        command,
    )


def _title(result: NextRung) -> str:
    return f"What one more rung would do for the 90% interval of {result._who()}"


def _outcomes(row: Row) -> str:
    return f"{row['lower_90']:.1%} to {row['upper_90']:.1%}"


def _chart(result: NextRung) -> Chart:
    table = result.table.sort_values("total_flops")
    ratios = table["total_tokens"] / table["params"]
    # Candidates whose tokens a parameter are within a factor of two of their neighbours' share a line.
    split = (np.log2(ratios.sort_values()).diff() > 1).cumsum()
    layers: list[Layer] = [Level(0, GREY, "no narrowing")]
    for (_, runs), colour in zip(table.groupby(split), cycle(PALETTE)):
        flops, ratio = runs["total_flops"], ratios[runs.index].median()
        label = (
            "candidates"
            if np.isnan(ratio)
            else f"about {format_count(float(f'{ratio:.2g}'))} tokens a parameter"
        )
        layers += [
            Band(flops, 100 * runs["lower_90"], 100 * runs["upper_90"], colour, bars=True),
            Line(flops, 100 * runs["narrowing"], colour, 1.3),
            Dots(flops, 100 * runs["narrowing"], colour, 6, label),
        ]
    layers.append(Rule(result._fit.ladder.flops.max(), label="largest rung"))
    tips = [
        Tip(
            row["total_flops"],
            100 * row["narrowing"],
            f"{run_text(row)}\n{row['narrowing']:.1%} ({_outcomes(row)})",
        )
        for row in records(table)
    ]
    title, y_label = (
        "Expected narrowing, and 90% of outcomes",
        "narrowing of the hero's interval (%)",
    )
    return Chart(title, "cost of the candidate (FLOPs)", y_label, layers, tips, True, format_count)
