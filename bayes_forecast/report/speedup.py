"""Speedups of recipes, in the terminal, as a figure and as files."""

from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bayes_forecast.decisions.decision import chance_text, times_text
from bayes_forecast.decisions.speedup import Speedup, speedup_sentences
from bayes_forecast.intervals import loss_text, records
from bayes_forecast.report.blocks import Answer, Block, Bullets, Paragraph, Table
from bayes_forecast.report.charts import GREY, PALETTE, Band, Chart, Dots, Layer, Line, Rule, Tip
from bayes_forecast.report.decision import decision_blocks, decision_figure, file_names, write_decision
from bayes_forecast.runs.numbers import format_count

FILES = file_names("speedup")
MEANING = "A speedup is the compute that the baseline needs to match a recipe's final loss, over the recipe's own."


def summary(result: Speedup) -> list[Block]:
    header = ["scale", "recipe", "baseline", "FLOPs", "speedup", "50% interval", "90% interval", "better"]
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
    details: list[Block] = [_ladder_chart(result), _speedup_chart(result), Table(header, rows, 3), Paragraph(MEANING)]
    sentences = speedup_sentences(result)
    if len(result.ladders) == 2:
        return decision_blocks(result, list(map(Answer, sentences)), details)
    return decision_blocks(result, [Answer(_leader(result)), Bullets(sentences)], details)


def figure(result: Speedup) -> Figure:
    return decision_figure(result, summary(result), _title(result))


def write(result: Speedup, folder: Path, command: str | None) -> None:
    write_decision(result, result.table, summary(result), _title(result), [folder / name for name in FILES], command)


def _title(result: Speedup) -> str:
    row = records(result.table)[0]
    if len(result.ladders) > 2:
        return f"Speedups of {len(result.ladders) - 1} recipes over {row['baseline']}"
    speedup = f"{times_text(row['median'])}, 90% interval {_span(row)}"
    return f"{row['recipe']} over {row['baseline']} at ladder scale: {speedup}"


def _leader(result: Speedup) -> str:
    """Which recipe is ahead at each scale, and how surely it beats its closest rival."""
    parts = []
    for scale, rows in result.table.groupby("scale", sort=False):
        chances = {(row.recipe, row.baseline): row.probability_better for row in rows.itertuples()}
        chances |= {(baseline, recipe): 1 - chance for (recipe, baseline), chance in chances.items()}
        closest = {
            name: min((chances[name, other], other) for other in result.ladders if other != name)
            for name in result.ladders
        }
        name, (chance, rival) = max(closest.items(), key=lambda item: item[1])
        parts.append(f"At {scale} scale {name} leads, and beats {rival} with probability {chance_text(chance)}.")
    return " ".join(parts)


def _span(row: dict[str, Any], width: int = 90) -> str:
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
    return Chart("Each rung's last loss", "compute spent (FLOPs)", result.metric, layers, tips, True, format_count)


def _speedup_chart(result: Speedup) -> Chart:
    curves, colours = result.by_compute, _colours(result)
    baseline, ends = next(iter(colours)), curves["total_flops"].agg(["min", "max"])
    largest = max(ladder.flops.max() for ladder in result.ladders.values())
    layers: list[Layer] = [Line(ends, [1, 1], GREY, 1.3, dashed=True)]
    for name, curve in curves.groupby("recipe", sort=False):
        layers.append(Band(curve["total_flops"], curve["lower_90"], curve["upper_90"], colours[name], 0.14))
        layers.append(Line(curve["total_flops"], curve["median"], colours[name], label=name))
    layers.append(Rule(largest, label="largest rung"))
    tips = [
        Tip(row["total_flops"], row["median"], f"{row['recipe']}: {times_text(row['median'])}\n90%: {_span(row)}")
        for row in records(curves)
    ]
    title = "Median and 90% interval, for runs like the rungs"
    return Chart(title, "compute (FLOPs)", f"speedup over {baseline}", layers, tips, True, format_count)
