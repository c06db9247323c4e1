"""Speedups of recipes, in the terminal, as a figure and as files."""

from itertools import cycle
from pathlib import Path

from bayes_forecast.decisions.decision import chance_text, times_text
from bayes_forecast.decisions.speedup import Speedup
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
from bayes_forecast.report.text import write_csv
from bayes_forecast.runs.numbers import format_count

FILES = (*file_names("speedup"), "speedup_ranking.csv")
MOST_PAIRED = 4  # with more recipes, the pairs are left to speedup.csv
TIES = (
    "A recipe ties with the first of its rank unless it is behind that one with 90% probability. The intervals of the "
    "loss overlap more than that suggests, since the recipes miss together."
)
MEANING = "A speedup is the compute that the baseline needs to match a recipe's final loss, over the recipe's own."


def summary(result: Speedup) -> list[Block]:
    header = [
        "scale",
        "recipe",
        "baseline",
        "FLOPs",
        "speedup",
        "50% interval",
        "90% interval",
        "better",
    ]
    rows = [
        [
            *(row[name] for name in header[:3]),
            format_count(row["total_flops"]),
            times_text(row["median"]),
            _span(row, 50),
            _span(row),
            chance_text(row["probability_better"]),
        ]
        for row in records(result.table)
    ]
    details: list[Block] = (
        [_ladder_chart(result)] if len(result.ladders) <= len(PALETTE) + 1 else []
    )
    if len(result.ladders) > 2:
        details += [_ranking_chart(result), _ranking(result), Paragraph(TIES)]
    if len(result.ladders) <= MOST_PAIRED:
        details += [_speedup_chart(result), Table(header, rows, 3)]
    return decision_blocks(
        result, list(map(Answer, result._headline())), [*details, Paragraph(MEANING)]
    )


def figure(result: Speedup) -> Sheet:
    return decision_figure(result, summary(result), _title(result))


def write(result: Speedup, folder: Path, command: str | None) -> None:
    write_decision(
        result,
        result.table,
        summary(result),
        _title(result),
        [folder / name for name in FILES[:3]],
        command,
    )
    write_csv(result.ranking, folder / FILES[3])


def _title(result: Speedup) -> str:
    row = records(result.table)[-1]
    if len(result.ladders) > 2:
        return result._headline()[0]
    speedup = f"{times_text(row['median'])}, 90% interval {_span(row)}"
    return f"{row['recipe']} over {row['baseline']} at {row['scale']} scale: {speedup}"


def _ranking(result: Speedup) -> Table:
    baseline, ranks = next(iter(result.ladders)), result.ranking["rank"].value_counts()
    at_scale = result.table[
        (result.table["scale"] == result.table["scale"].iloc[-1])
        & (result.table["baseline"] == baseline)
    ]
    speedups = {
        row["recipe"]: f"{times_text(row['median'])} ({_span(row)})" for row in records(at_scale)
    }
    rows = [
        [
            f"{row['rank']}{' (tie)' * int(ranks[row['rank']] > 1)}",
            row["recipe"],
            loss_text(row["median"]),
            span(row),
            chance_text(row["probability_best"]),
            speedups.get(row["recipe"], ""),
        ]
        for row in records(result.ranking)
    ]
    return Table(
        [
            "rank",
            "recipe",
            "final median",
            "90% interval",
            "best",
            f"speedup over {baseline} (90%)",
        ],
        rows,
        2,
    )


def _ranking_chart(result: Speedup) -> Chart:
    ranking, places = result.ranking, result.ranking.index + 1
    chance, is_first = 100 * ranking["probability_best"], ranking["rank"] == 1
    first = "tied for first" if is_first.sum() > 1 else "first"
    layers: list[Layer] = [
        Band(places[own], 0 * chance[own], chance[own], colour, 0.8, label, bars=True)
        for own, colour, label in ((is_first, PALETTE[0], first), (~is_first, GREY, "behind"))
        if own.any()
    ]
    texts = [
        f"{row['recipe']}: {chance_text(row['probability_best'])}\n{loss_text(row['median'])}"
        for row in records(ranking)
    ]
    labels = ("Being the best recipe", "", "probability (%)")
    return Chart(
        *labels, layers, list(map(Tip, places, chance, texts)), x_names=list(ranking["recipe"])
    )


def _span(row: Row, width: int = 90) -> str:
    return f"{times_text(row[f'lower_{width}'])} to {times_text(row[f'upper_{width}'])}"


def _colours(result: Speedup) -> dict[str, str]:
    baseline, *recipes = result.ladders
    return {baseline: GREY, **dict(zip(recipes, cycle(PALETTE)))}


def _ladder_chart(result: Speedup) -> Chart:
    layers: list[Layer] = []
    tips = []
    for name, colour in _colours(result).items():
        ladder = result.ladders[name]
        last = ladder.checkpoints.assign(share=ladder.progress).groupby("run", observed=True).last()
        flops = ladder.flops[last.index].to_numpy() * last["share"].to_numpy()
        layers.append(Dots(flops, last["loss"], colour, 6, name))
        tips += [
            Tip(x, row.loss, f"{name}: {run} at {row.share:.0%}\n{loss_text(row.loss)}")
            for x, (run, row) in zip(flops, last.iterrows(), strict=True)
        ]
    return Chart(
        "Each rung's last loss",
        "compute spent (FLOPs)",
        result.metric,
        layers,
        tips,
        True,
        format_count,
    )


def _speedup_chart(result: Speedup) -> Chart:
    curves, colours = result.by_compute, _colours(result)
    baseline = next(iter(colours))
    largest = max(ladder.flops.max() for ladder in result.ladders.values())
    layers: list[Layer] = [Level(1, GREY, "no speedup")]
    for name, curve in curves.groupby("recipe", sort=False):
        layers.append(
            Band(curve["total_flops"], curve["lower_90"], curve["upper_90"], colours[name], 0.14)
        )
        layers.append(Line(curve["total_flops"], curve["median"], colours[name], label=name))
    layers.append(Rule(largest, label="largest rung"))
    tips = [
        Tip(
            row["total_flops"],
            row["median"],
            f"{row['recipe']}: {times_text(row['median'])}\n90%: {_span(row)}",
        )
        for row in records(curves)
    ]
    title = "Median and 90% interval, for runs like the rungs"
    return Chart(
        title, "compute (FLOPs)", f"speedup over {baseline}", layers, tips, True, format_count
    )
