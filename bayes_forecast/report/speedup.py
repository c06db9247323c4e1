"""The speedups of recipes, and their ranking."""

from itertools import cycle

from bayes_forecast.decisions.speedup import Speedup
from bayes_forecast.formatting import format_count, loss_text, probability_text
from bayes_forecast.intervals import estimate_text, records, span
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import Answer, Block, Paragraph, Report, Table
from bayes_forecast.report.charts import (
    BLUE,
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
from bayes_forecast.report.common import COMPUTE_SPENT, alerts, small_print
from bayes_forecast.report.decision import decision_files, decision_report
from bayes_forecast.sentences import decisions as say
from bayes_forecast.sentences.decisions import times_text

FILES = decision_files("speedup", "speedup_ranking.csv")
MOST_PAIRED = 4  # with more recipes, the pairs are left to speedup.csv


def summary(result: Speedup) -> list[Block]:
    return [*_blocks(result), *small_print(result)]


def report(result: Speedup) -> Report:
    if len(result.ladders) > 2:
        title = result._headline()[-1]
    else:
        title = say.speedup_title(records(result.table)[-1])
    contents = {"speedup.csv": result.table, "speedup_ranking.csv": result.ranking}
    return decision_report(result, title, _blocks(result), contents)


def _blocks(result: Speedup) -> list[Block]:
    recipes = len(result.ladders)
    blocks: list[Block] = [*map(Answer, result._headline()), *alerts(result)]
    if recipes <= MOST_PAIRED:
        blocks += [_speedup_chart(result), _pairs_table(result)]
    if recipes > 2:
        blocks += [_ranking_chart(result), _ranking_table(result), Paragraph(say.TIES)]
    if recipes <= len(PALETTE) + 1:
        blocks.append(_ladder_chart(result))
    return [*blocks, Paragraph(say.SPEEDUP_MEANING)]


def _pairs_table(result: Speedup) -> Table:
    before = [
        tables.text("scale"),
        tables.text("recipe"),
        tables.text("baseline"),
        tables.minor(tables.number("total_flops", format_count, "FLOPs")),
    ]
    after = [tables.number("probability_better", probability_text, "better")]
    return tables.interval_table(result.table, before, after, median="speedup", style=times_text)


def _ranking_table(result: Speedup) -> Table:
    pairs, ranking = result.table, result.ranking
    baseline = next(iter(result.ladders))
    at_scale = pairs[(pairs["scale"] == pairs["scale"].iloc[-1]) & (pairs["baseline"] == baseline)]
    speedups = {row["recipe"]: estimate_text(row, style=times_text) for row in records(at_scale)}
    ranks = ranking["rank"].astype(str)
    rows = ranking.assign(
        rank=ranks.mask(ranks.duplicated(keep=False), ranks + " (tie)"),
        speedup=ranking["recipe"].map(speedups),
    )
    columns = [
        tables.text("rank"),
        tables.text("recipe"),
        tables.number("speedup", str, f"speedup over {baseline} (90%)"),
        tables.number("probability_best", probability_text, "best"),
        tables.Column("final loss (90%)", estimate_text),
    ]
    return tables.table(rows, columns)


def _colours(result: Speedup) -> dict[str, str]:
    baseline, *recipes = result.ladders
    return {baseline: GREY, **dict(zip(recipes, cycle(PALETTE)))}


def _ranking_chart(result: Speedup) -> Chart:
    ranking = result.ranking
    places = ranking.index + 1
    percent = 100 * ranking["probability_best"]
    is_first = ranking["rank"] == 1
    first_label = "tied for first" if is_first.sum() > 1 else "first"
    layers: list[Layer] = []
    for chosen, colour, label in ((is_first, BLUE, first_label), (~is_first, GREY, "behind")):
        if chosen.any():
            tops = percent[chosen]
            layers.append(Band(places[chosen], 0 * tops, tops, colour, 0.8, label, bars=True))
    texts = [
        f"{row['recipe']}: {probability_text(row['probability_best'])}\n{loss_text(row['median'])}"
        for row in records(ranking)
    ]
    tips = tips_at(places, percent, texts)
    names = list(ranking["recipe"])
    return Chart("Being the best recipe", "", "probability (%)", layers, tips, x_names=names)


def _ladder_chart(result: Speedup) -> Chart:
    layers: list[Layer] = []
    tips = []
    left_out = result._fit.main.model.data.runs_left_out(result._fit.ladder)
    for recipe, colour in _colours(result).items():
        ladder = result.ladders[recipe]
        rows = ladder.checkpoints.assign(progress=ladder.progress)
        last = rows.groupby("run", observed=True).last()
        last = last[~(f"{recipe}/" + last.index.astype(str)).isin(left_out)]
        flops = ladder.flops[last.index].to_numpy() * last["progress"].to_numpy()
        layers.append(Dots(flops, last["loss"], colour, 6, recipe))
        texts = [
            f"{recipe}: {end.Index} at {end.progress:.0%}\n{loss_text(end.loss)}"
            for end in last.itertuples()
        ]
        tips += tips_at(flops, last["loss"], texts)
    title = "Each rung's last loss"
    return Chart(title, COMPUTE_SPENT, result.metric, layers, tips, log_x=True, x_text=format_count)


def _speedup_chart(result: Speedup) -> Chart:
    curves = result.by_compute
    colours = _colours(result)
    layers: list[Layer] = [Level(1, GREY, "no speedup")]
    for recipe, curve in curves.groupby("recipe", sort=False):
        flops = curve["total_flops"]
        layers.append(Band(flops, curve["lower_90"], curve["upper_90"], colours[recipe], 0.14))
        layers.append(Line(flops, curve["median"], colours[recipe], label=recipe))
    largest = max(ladder.flops.max() for ladder in result.ladders.values())
    layers.append(Rule(largest, label="largest rung"))
    texts = [
        f"{row['recipe']}: {times_text(row['median'])}\n90%: {span(row, style=times_text)}"
        for row in records(curves)
    ]
    return Chart(
        "Median and 90% interval, for runs like the rungs",
        "compute (FLOPs)",
        f"speedup over {next(iter(colours))}",
        layers,
        tips_at(curves["total_flops"], curves["median"], texts),
        log_x=True,
        x_text=format_count,
    )
