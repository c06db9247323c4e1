"""The rungs to train, and what other budgets would give."""

import pandas as pd

import bayes_forecast
from bayes_forecast.decisions.design import Design
from bayes_forecast.formatting import format_count
from bayes_forecast.intervals import records
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import Answer, Block, Heading, Report, Table, charts_among
from bayes_forecast.report.charts import (
    BLUE,
    GREY,
    ORANGE,
    Chart,
    Dots,
    Layer,
    Level,
    Line,
    Sheet,
    tips_at,
)
from bayes_forecast.report.common import alerts, all_small_print, provenance, small_print
from bayes_forecast.report.decision import decision_files
from bayes_forecast.results import cautions
from bayes_forecast.sentences import captions
from bayes_forecast.sentences import design as say
from bayes_forecast.sentences.decisions import run_text

FILES = decision_files("design")


def summary(result: Design) -> list[Block]:
    return [*_blocks(result), *small_print(result)]


def report(result: Design) -> Report:
    blocks = _blocks(result)
    model = result._fit.model if result._fit else result._variant.name
    title = say.design_title(result._who(), len(result.table), result.width_percent)
    caption = " ".join([*cautions(result), captions.credit(model)])
    charts = charts_among(blocks)
    figure = Sheet(charts, title, caption, len(charts), findings=result.findings)
    if result._fit:
        source = provenance(result._fit)
    else:
        source = say.from_priors(model, bayes_forecast.__version__)
    page = [*blocks, *all_small_print(result)]
    return Report(title, page, figure, {"design.csv": result.table}, source)


def _blocks(result: Design) -> list[Block]:
    blocks: list[Block] = [*map(Answer, result._headline()), *alerts(result), _width_chart(result)]
    if not result.table.empty:
        if result.table[["params", "total_tokens"]].notna().all(axis=None):
            blocks.append(_rungs_chart(result))
        blocks.append(_rungs_table(result))
    return [*blocks, Heading("With another budget"), _budgets_table(result)]


def _rungs_table(result: Design) -> Table:
    plans = result.table
    rows = plans.assign(
        ratio=plans["total_tokens"] / plans["params"], share=plans["total_flops"] / result.budget
    )
    columns = [
        tables.text("run"),
        tables.number("params", format_count),
        tables.number("total_tokens", format_count, "tokens"),
        tables.minor(tables.number("ratio", format_count, "tokens/param")),
        tables.number("total_flops", format_count, "FLOPs"),
        tables.number("share", say.share_text, "of the budget"),
    ]
    return tables.table(rows, columns)


def _budgets_table(result: Design) -> Table:
    rows = result.by_budget.assign(share=result.by_budget["budget"] / result.hero.flops.item())
    columns = [
        tables.number("budget", format_count, "budget (FLOPs)"),
        tables.number("share", say.share_text, "of the hero"),
        tables.number("rungs", "{:.0f}"),
        tables.number("width_percent", "{:.1f}%", "width of the 90% interval"),
    ]
    return tables.table(rows, columns)


def _width_chart(result: Design) -> Chart:
    shares = result.by_budget["budget"] / result.hero.flops.item()
    widths = result.by_budget["width_percent"]
    is_chosen = result.by_budget["budget"] == result.budget
    layers: list[Layer] = [
        Line(shares, widths, BLUE, label="best design"),
        Dots(shares, widths, BLUE),
        Dots(shares[is_chosen], widths[is_chosen], ORANGE, 9, "your budget"),
    ]
    today = result.width_percent_today
    if today:
        layers.append(Level(today, GREY, "today"))
    texts = [
        f"{format_count(row['budget'])} FLOPs\n{row['width_percent']:.1f}% wide"
        for row in records(result.by_budget)
    ]
    return Chart(
        "Width of the hero's 90% interval",
        "budget, as a share of the hero's compute",
        "width (% of the final loss)",
        layers,
        tips_at(shares, widths, texts),
        log_x=True,
        x_text=say.share_text,
        y_range=(0, 1.25 * (today or widths.max())),
    )


def _rungs_chart(result: Design) -> Chart:
    def dots(plans: pd.DataFrame, flops: pd.Series, colour: str, size: float, label: str) -> Dots:
        return Dots(flops, plans["total_tokens"] / plans["params"], colour, size, label)

    rungs = dots(result.table, result.table["total_flops"], BLUE, 7, "to train")
    layers: list[Layer] = [rungs, dots(result.hero.plans, result.hero.flops, ORANGE, 9, "hero")]
    if result._fit:
        ladder = result._fit.ladder
        layers.insert(0, dots(ladder.plans, ladder.flops, GREY, 5, "trained"))
    texts = map(run_text, records(result.table))
    return Chart(
        "The rungs",
        "compute (FLOPs)",
        "tokens per parameter",
        layers,
        tips_at(result.table["total_flops"], pd.Series(rungs.y), texts),
        log_x=True,
        x_text=format_count,
    )
