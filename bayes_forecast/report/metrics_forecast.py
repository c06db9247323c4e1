"""The forecast of many metrics in the terminal, as a figure, and as the files of its folder."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bayes_forecast.files import sha256
from bayes_forecast.intervals import loss_text, records
from bayes_forecast.multimetric import MEAN, MetricsForecast, mean_sentences
from bayes_forecast.notes import Finding
from bayes_forecast.report import forecast as single
from bayes_forecast.report.blocks import Answer, Block, Code, Table
from bayes_forecast.report.charts import Chart
from bayes_forecast.report.common import alerts, interval_widths, reproduction, small_print, span
from bayes_forecast.report.figures import Sheet, save_figure
from bayes_forecast.report.forecast import hero_layers
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import short_label, write_csv
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.storage import saved_groups, write_groups

FILES = single.FILES
MOST_IN_FIGURE, MOST_IN_REPORT, MOST_RUNS_SAID = 12, 40, 3
MOST_POINTS = 40


def summary(result: MetricsForecast) -> list[Block]:
    return [*_answer(result), final_table(result.final), *small_print(result)]


def figure(result: MetricsForecast) -> Sheet:
    return grid_figure(
        _charts(result, MOST_IN_FIGURE),
        len(result.forecasts) + 1,
        _headline(result)[0],
        result.findings,
    )


def write(result: MetricsForecast, folder: Path, command: str | None) -> None:
    write_csv(result.table, folder / "forecast.csv")
    write_groups(saved_groups(result.fit), folder / "fit.nc")
    charts, count = _charts(result, MOST_IN_REPORT), len(result.forecasts) + 1
    save_figure(
        grid_figure(charts[:MOST_IN_FIGURE], count, _headline(result)[0], result.findings),
        folder / "forecast.png",
    )
    blocks = [*_answer(result), final_table(result.final), *charts, *small_print(result)]
    blocks += reproduction(next(iter(result.fit.fits.values())), command)
    blocks += [Code(f"SHA-256 of fit.nc: {sha256(folder / 'fit.nc')}")]
    write_page(f"Forecast of {result.fit.pattern}", blocks, folder / "report.html")


def final_table(final: pd.DataFrame) -> Table:
    names, widths = (
        ["run", "metric"] if final["run"].nunique() > 1 else ["metric"],
        interval_widths(final),
    )
    rows = [row for _, run in final.groupby("run", sort=False) for row in records(run)]
    cells = [
        [
            *(row[name] for name in names),
            loss_text(row["median"]),
            *(span(row, width) for width in widths),
        ]
        for row in rows
    ]
    return Table(
        [*names, "final median", *(f"{width}% interval" for width in widths)], cells, len(names)
    )


def grid_figure(charts: list[Chart], count: int, title: str, findings: Iterable[Finding]) -> Sheet:
    more = [f"{count - len(charts)} more are in forecast.csv."] if count > len(charts) else []
    return Sheet(
        charts, title, " ".join(more), 2 if len(charts) in (2, 4) else 3, findings=findings
    )


def _headline(result: MetricsForecast) -> list[str]:
    largest_first = result.final.sort_values("times_largest_rung", ascending=False, kind="stable")
    return mean_sentences(largest_first, result.fit.pattern)[:MOST_RUNS_SAID]


def _answer(result: MetricsForecast) -> list[Block]:
    return [*map(Answer, _headline(result)), *alerts(result)]


def _charts(result: MetricsForecast, most: int) -> list[Chart]:
    flops = next(iter(result.forecasts.values())).hero.flops
    charts: list[Chart] = []
    by_tokens = "tokens" in result.table and result.table["tokens"].notna().all()
    for metric in [MEAN, *result.forecasts][:most]:
        table = result.table[result.table["metric"] == metric].sort_values(
            "progress", kind="stable"
        )
        runs = table.groupby("run")
        table = table[
            runs.cumcount(ascending=False) % (runs["run"].transform("size") // MOST_POINTS + 1) == 0
        ]
        x = table["tokens"] if by_tokens else flops[table["run"]].to_numpy()
        layers, tips = hero_layers(table.assign(x=x))
        layers = (
            [replace(layer, label="") for layer in layers] if charts else layers
        )  # one legend serves all
        wide = (
            table["run"].nunique() > 1
            and x.max() > 30 * table.assign(x=x).groupby("run")["x"].max().min()
        )
        x_label = "tokens" if by_tokens else "compute (FLOPs)"
        charts.append(
            Chart(
                short_label(metric), x_label, "loss", layers, tips, log_x=wide, x_text=format_count
            )
        )
    return charts
