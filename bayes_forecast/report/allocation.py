"""The best split of a budget, in the terminal, as a figure and as files."""

from pathlib import Path
from typing import Any

from bayes_forecast.decisions.allocation import Allocation
from bayes_forecast.decisions.decision import chance_text, times_text
from bayes_forecast.intervals import Row, loss_text, records
from bayes_forecast.report.blocks import Answer, Block, Heading, Paragraph, Table
from bayes_forecast.report.charts import BLUE, ORANGE, Chart, Dots, Line, Rule, Tip, interval_layers
from bayes_forecast.report.decision import (
    decision_blocks,
    decision_figure,
    file_names,
    write_decision,
)
from bayes_forecast.report.figures import Sheet
from bayes_forecast.runs.numbers import format_count

FILES = file_names("allocate")


def summary(result: Allocation) -> list[Block]:
    prices = [
        Paragraph(
            f"The size of {result._who()}, at {format_count(row['tokens_per_param'])} tokens a parameter on this "
            f"budget, gives up {_lost(row)} in {result.metric} and takes {_factor(row)} the compute that the best "
            "split needs for the same loss."
        )
        for row in records(result.table[result.table["planned"]])
    ] or [Paragraph(f"Serving {result._who()} would leave nothing of the budget to train it.")]
    details: list[Block] = [
        *_charts(result),
        _best_table(result),
        Heading("The price of other sizes"),
        _price_table(result),
    ]
    return decision_blocks(result, [*map(Answer, result._headline()), *prices], details)


def figure(result: Allocation) -> Sheet:
    return decision_figure(result, summary(result), _title(result))


def write(result: Allocation, folder: Path, command: str | None) -> None:
    write_decision(
        result,
        result.table,
        summary(result),
        _title(result),
        [folder / name for name in FILES],
        command,
    )


def _title(result: Allocation) -> str:
    size = result.best.loc["params"].map(format_count)
    about = f", with {format_count(result.served_tokens)} tokens served" * bool(
        result.served_tokens
    )
    about += " by the priors" * result.rests_on_priors
    interval = f"90% interval {size['lower_90']} to {size['upper_90']}"
    return f"Best size for {format_count(result.total_flops)} FLOPs{about}: {size['median']}, {interval}"


def _lost(row: Row) -> str:
    return f"{row['median']:.4f} ({row['lower_90']:.4f} to {row['upper_90']:.4f})"


def _factor(row: Row) -> str:
    median, low, high = (
        times_text(row[f"compute_factor{end}"]) for end in ("", "_lower_90", "_upper_90")
    )
    return f"{median} ({low} to {high})"


def _best_table(result: Allocation) -> Table:
    labels = {
        "params": "parameters",
        "total_tokens": "tokens",
        "tokens_per_param": "tokens a parameter",
        "loss": f"final {result.metric}",
        "smallest_params": f"smallest size within {result.within:g} of that",
        "largest_params": f"largest size within {result.within:g} of that",
        "exponent": "exponent of size on compute",
        "epochs": "epochs",
        "training_flops": "FLOPs spent on training",
    }
    rows = []
    for name, values in result.best.iterrows():
        text = values.map({"loss": loss_text, "exponent": "{:.3f}".format}.get(name, format_count))
        spans = [f"{text[f'lower_{width}']} to {text[f'upper_{width}']}" for width in (50, 90)]
        rows.append([labels[name], text["median"], *spans])
    return Table(["at the best split", "median", "50% interval", "90% interval"], rows, 1)


def _price_table(result: Allocation) -> Table:
    header = ["", "params", "tokens", "tokens/param", "loss given up (90%)", "compute factor (90%)"]
    rows = [
        [
            "hero" if row["planned"] else "",
            *(format_count(row[name]) for name in ("params", "total_tokens", "tokens_per_param")),
            _lost(row),
            _factor(row),
            chance_text(row["probability_within"]),
        ]
        for row in records(result.table)
    ]
    return Table([*header, f"within {result.within:g}"], rows, 1)


def _charts(result: Allocation) -> list[Chart]:
    table, rows = result.table, records(result.table)
    sizes, chance = table["params"], 100 * table["probability_within"]
    hero = [Rule(size, ORANGE, "the hero's size") for size in sizes[table["planned"]]]
    texts = [
        f"{format_count(row['params'])} parameters\ngives up {_lost(row)}\n{_factor(row)} the compute"
        for row in rows
    ]
    axis: dict[str, Any] = {
        "x_label": "parameters, at the same compute",
        "log_x": True,
        "x_text": format_count,
    }
    return [
        Chart(
            "The price of another size",
            y_label=f"{result.metric} above the best split's",
            layers=[*interval_layers(sizes, table, label="median"), *hero],
            tips=list(map(Tip, sizes, table["median"], texts)),
            **axis,
        ),
        Chart(
            f"Whether a size is within {result.within:g} of the best",
            y_label="probability (%)",
            layers=[Line(sizes, chance, label="probability"), Dots(sizes, chance, BLUE), *hero],
            tips=list(map(Tip, sizes, chance, texts)),
            y_range=(-3, 103),
            **axis,
        ),
    ]
