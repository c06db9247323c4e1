"""A forecast in the terminal, as a figure, and as the files of its folder."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import pandas as pd

from bayes_forecast.files import sha256
from bayes_forecast.forecasting import Forecast, plan_text
from bayes_forecast.intervals import Row, final_sentence, loss_text, records
from bayes_forecast.report.blocks import Answer, Block, Code, Heading, Paragraph, Table
from bayes_forecast.report.charts import (
    GREEN,
    GREY,
    PALETTE,
    PURPLE,
    Chart,
    Layer,
    Line,
    Rule,
    Tip,
    interval_layers,
)
from bayes_forecast.report.common import (
    alerts,
    checkpoint_table,
    checkpoint_tips,
    interval_widths,
    reproduction,
    small_print,
    span,
    token_ticks,
)
from bayes_forecast.report.figures import Sheet, save_figure
from bayes_forecast.report.ladder import EARLIEST_SHOWN, ladder_chart, law_line, past_the_start
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import short_label, write_csv
from bayes_forecast.results import cautions
from bayes_forecast.runs.columns import PlanView
from bayes_forecast.runs.phases import mix_changes, phases_of
from bayes_forecast.storage import fit_groups, write_groups

FILES = ("forecast.csv", "forecast.png", "report.html", "fit.nc")
MOST_POINTS, MOST_ROWS = 400, 500  # of a run, in a chart and in the report's table
COOLED = "if cooled down now"


def summary(forecast: Forecast) -> list[Block]:
    along = len(forecast.table) > len(forecast.final) and len(forecast.final) <= 3
    return [
        *answer(forecast),
        *([checkpoint_table(shown(forecast), 8)] if along else []),
        *small_print(forecast),
    ]


def figure(forecast: Forecast) -> Sheet:
    return forecast_figure(forecast, forecast_charts(forecast))


def write(forecast: Forecast, folder: Path, command: str | None) -> None:
    write_forecast(forecast, folder, command, forecast_charts(forecast))


def write_forecast(
    forecast: Forecast, folder: Path, command: str | None, charts: Sequence[Chart], remark: str = ""
) -> None:
    save_figure(forecast_figure(forecast, charts, remark), folder / "forecast.png")
    write_csv(forecast.table, folder / "forecast.csv")
    write_groups(fit_groups(forecast.fit), folder / "fit.nc")
    table, law = checkpoint_table(shown(forecast), MOST_ROWS), forecast.fit.law
    some = (
        "At each checkpoint"
        if len(table.rows) == len(forecast.table)
        else "At some checkpoints; forecast.csv has all"
    )
    blocks = [
        *answer(forecast),
        *([Paragraph(remark)] if remark else []),
        *charts,
        Heading(some),
        table,
    ]
    blocks += [*small_print(forecast), Heading("The fitted law"), Code(repr(law))]
    blocks += [
        *reproduction(forecast.fit, command),
        Code(f"SHA-256 of fit.nc: {sha256(folder / 'fit.nc')}"),
    ]
    write_page(f"Forecast of {forecast.fit.metric}", blocks, folder / "report.html")


def forecast_figure(forecast: Forecast, charts: Sequence[Chart], remark: str = "") -> Sheet:
    row, plan = _largest(forecast)
    others = f", the largest of {len(forecast.final)} runs" if len(forecast.final) > 1 else ""
    title = f"{row['run']} ({plan_text(plan)}){others}: final {short_label(forecast.fit.metric)} "
    title += f"{loss_text(row['median'])}, 90% interval {span(row)}"
    caption = [
        *cautions(forecast)[:2],
        _reach(forecast),
        f"Model: {forecast.fit.model}, bayes-forecast.",
        remark,
    ]
    return Sheet(charts, title, " ".join(caption), findings=forecast.findings)


def answer(forecast: Forecast) -> list[Block]:
    (largest, plan), widths = _largest(forecast), interval_widths(forecast.final)
    blocks: list[Block] = [Answer(final_sentence(largest, forecast.fit.metric, plan_text(plan)))]
    said = [
        _reach(forecast),
        *([f"It ends on {largest['date'][:10]}."] if largest.get("date") else []),
    ]
    if len(forecast.final) == 1:
        said[:0] = [
            f"The {width}% interval is {span(largest, width)}." for width in widths if width != "90"
        ]
    else:
        cells = [
            [
                row["run"],
                plan_text(plan),
                loss_text(row["median"]),
                *(span(row, width) for width in widths),
            ]
            for row, plan in zip(records(forecast.final), records(forecast.hero.plans), strict=True)
        ]
        blocks.append(
            Table(
                ["run", "plan", "final median", *(f"{width}% interval" for width in widths)],
                cells,
                2,
            )
        )
    return [*blocks, Paragraph(" ".join(said)), *alerts(forecast)]


def forecast_charts(forecast: Forecast) -> list[Chart]:
    table, hero = forecast.table, forecast.hero
    layers, tips = hero_layers(
        table.assign(x=hero.flops[table["run"]].to_numpy() * table["progress"])
    )
    charts = [
        ladder_chart(
            forecast.fit.ladder,
            "From the ladder to the hero",
            [law_line(forecast.fit, hero), *layers],
            tips,
        )
    ]
    if not (hero.has_curves and len(table) > len(forecast.final)):
        return charts
    layers, tips = hero_layers(table.assign(x=table["tokens"]))
    if len(hero.plans) == 1:
        layers += phase_rules(hero.plans.iloc[0])
        if "cooled_median" in shown(forecast):
            run = past_the_start(table.sort_values("tokens"))
            layers.append(
                Line(run["tokens"], run["cooled_median"], GREEN, 1.4, dashed=True, label=COOLED)
            )
    return [
        *charts,
        Chart(
            "Along the hero run",
            "tokens",
            forecast.fit.metric,
            layers,
            tips,
            x_text=token_ticks(table),
        ),
    ]


def hero_layers(table: pd.DataFrame) -> tuple[list[Layer], list[Tip]]:
    runs = [past_the_start(run) for _, run in table.sort_values("x").groupby("run", sort=False)]
    few = len(runs) <= len(PALETTE)
    layers, tips = [], []
    for run, colour in zip(runs, cycle(PALETTE if few else PALETTE[:1])):
        run = run.iloc[:: -(len(run) // MOST_POINTS + 1)].iloc[::-1]
        label = run["run"].iloc[0] if few and len(runs) > 1 else "forecast (median)"
        layers += interval_layers(run["x"], run, colour, label)
        tips += checkpoint_tips(run["x"], run)
    return layers, tips


def phase_rules(plan: PlanView) -> list[Layer]:
    """Where each phase and each change of the data mix begins, in tokens."""
    mixes = {change.start: change.name for change in mix_changes(plan)}
    rules: list[Layer] = [
        Rule(start, PURPLE, "change of data mix", name) for start, name in mixes.items()
    ]
    if plan["phases"]:
        phases = phases_of(plan)
        starts = zip((phase.until for phase in phases), phases[1:], strict=False)
        late = EARLIEST_SHOWN * plan["total_tokens"]
        rules += [
            Rule(at, GREY, "start of a phase", phase.kind)
            for at, phase in starts
            if at > late and at not in mixes
        ]
    return rules


def shown(forecast: Forecast) -> pd.DataFrame:
    """The table, with a cooldown only where the plan leaves that choice open."""
    plans = forecast.hero.plans
    if (plans["schedule"].isin(["wsd", "constant"]) | (plans["phases"] != "")).any():
        return forecast.table
    return forecast.table.drop(columns=forecast.table.filter(like="cooled_").columns)


def _largest(forecast: Forecast) -> tuple[Row, Row]:
    index = forecast.final["times_largest_rung"].argmax()
    return records(forecast.final)[index], records(forecast.hero.plans)[index]


def _reach(forecast: Forecast) -> str:
    times = forecast.final["times_largest_rung"].max()
    who = "The hero" if len(forecast.final) == 1 else "The largest run"
    amount = f"{times:,.0f}" if times >= 10 else f"{times:.2g}"
    return f"{who} has {amount} times the compute of the largest of {len(forecast.fit.ladder.plans):,} rungs."
