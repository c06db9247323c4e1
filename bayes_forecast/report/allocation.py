"""The best split of a budget."""

from functools import partial

from bayes_forecast.decisions.allocation import Allocation
from bayes_forecast.formatting import format_count, loss_text, probability_text
from bayes_forecast.intervals import Row, estimate_text, records
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import Answer, Block, Heading, Paragraph, Report, Table
from bayes_forecast.report.charts import (
    BLUE,
    ORANGE,
    PERCENT_RANGE,
    Chart,
    Dots,
    Line,
    Rule,
    interval_layers,
    tips_at,
)
from bayes_forecast.report.common import alerts, small_print
from bayes_forecast.report.decision import decision_files, decision_report
from bayes_forecast.sentences import decisions as say
from bayes_forecast.sentences.decisions import times_text

FILES = decision_files("allocate")


def summary(result: Allocation) -> list[Block]:
    return [*_blocks(result), *small_print(result)]


def report(result: Allocation) -> Report:
    size = result.best.loc["params"].to_dict()
    title = say.allocation_title(
        size, result.total_flops, result.served_tokens, result.rests_on_priors
    )
    return decision_report(result, title, _blocks(result), {"allocate.csv": result.table})


def _blocks(result: Allocation) -> list[Block]:
    prices = [
        say.price_of_size(
            result._who(), row["tokens_per_param"], _lost(row), _factor(row), result.metric
        )
        for row in records(result.table[result.table["planned"]])
    ]
    return [
        *map(Answer, result._headline()),
        *map(Paragraph, prices or [say.nothing_left_to_train(result._who())]),
        *alerts(result),
        *_charts(result),
        _best_table(result),
        Heading("The price of other sizes"),
        _price_table(result),
    ]


def _lost(row: Row) -> str:
    return estimate_text(row, style="{:.4f}".format)


def _factor(row: Row) -> str:
    low = times_text(row["compute_factor_lower_90"])
    high = times_text(row["compute_factor_upper_90"])
    return f"{times_text(row['compute_factor'])} ({low} to {high})"


def _best_table(result: Allocation) -> Table:
    labels = {
        "params": "parameters",
        "total_tokens": "tokens",
        "tokens_per_param": "tokens per parameter",
        "loss": f"final {result.metric}",
        "smallest_params": f"smallest size within {result.within:g} of that",
        "largest_params": f"largest size within {result.within:g} of that",
        "exponent": "exponent of size on compute",
        "epochs": "epochs",
        "training_flops": "FLOPs spent on training",
    }
    styles: dict[str, tables.Style] = dict.fromkeys(labels, format_count)
    styles |= {"loss": loss_text, "exponent": "{:.3f}".format}
    rows = result.best.assign(quantity=result.best.index, label=result.best.index.map(labels))
    return tables.interval_table(rows, [tables.text("label", "at the best split")], style=styles)


def _price_table(result: Allocation) -> Table:
    rows = result.table.assign(mark=result.table["planned"].map({True: "hero", False: ""}))
    columns = [
        tables.text("mark", ""),
        tables.number("params", format_count),
        tables.number("total_tokens", format_count, "tokens"),
        tables.number("tokens_per_param", format_count, "tokens/param"),
        tables.Column("loss given up (90%)", _lost),
        tables.Column("compute factor (90%)", _factor),
        tables.number("probability_within", probability_text, f"within {result.within:g}"),
    ]
    return tables.table(rows, columns)


def _charts(result: Allocation) -> list[Chart]:
    table = result.table
    sizes = table["params"]
    percent = 100 * table["probability_within"]
    hero = [Rule(size, ORANGE, "the hero's size") for size in sizes[table["planned"]]]
    texts = [_tip_text(row) for row in records(table)]
    by_size = partial(
        Chart, x_label="parameters, at the same compute", log_x=True, x_text=format_count
    )
    price = by_size(
        "The price of another size",
        y_label=f"{result.metric} above the best split's",
        layers=[*interval_layers(sizes, table, label="median"), *hero],
        tips=tips_at(sizes, table["median"], texts),
    )
    nearly_best = by_size(
        f"Whether a size is within {result.within:g} of the best",
        y_label="probability (%)",
        layers=[Line(sizes, percent, label="probability"), Dots(sizes, percent, BLUE), *hero],
        tips=tips_at(sizes, percent, texts),
        y_range=PERCENT_RANGE,
    )
    return [price, nearly_best]


def _tip_text(row: Row) -> str:
    size = format_count(row["params"])
    return f"{size} parameters\ngives up {_lost(row)}\n{_factor(row)} the compute"
