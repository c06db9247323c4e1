"""A forecast in the terminal, as a figure, and as the files of its folder."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bayes_forecast.analysis.forecast import Forecast, final_sentence, loss_text
from bayes_forecast.analysis.intervals import records
from bayes_forecast.analysis.trust import problem_texts
from bayes_forecast.files import sha256
from bayes_forecast.posterior.storage import fit_groups, write_groups
from bayes_forecast.presentation.blocks import Alert, Answer, Block, Code, Heading, Paragraph, Table
from bayes_forecast.presentation.charts import Chart
from bayes_forecast.presentation.common import (
    checkpoint_table,
    interval_widths,
    problem_alerts,
    reproduction,
    small_print,
    span,
)
from bayes_forecast.presentation.figures import figure_of, save_figure
from bayes_forecast.presentation.forecast_charts import forecast_charts
from bayes_forecast.presentation.page import write_page
from bayes_forecast.presentation.text import write_csv

FILES = ("forecast.csv", "forecast.png", "report.html", "fit.nc")


def summary(forecast: Forecast) -> list[Block]:
    along = len(forecast.table) > len(forecast.final) and len(forecast.final) <= 3
    return [
        *answer(forecast),
        *([checkpoint_table(forecast.table, 8)] if along else []),
        *small_print(forecast),
    ]


def figure(forecast: Forecast) -> Figure:
    return forecast_figure(forecast, forecast_charts(forecast))


def write(forecast: Forecast, folder: Path, command: str | None) -> None:
    write_forecast(forecast, folder, command, forecast_charts(forecast))


def write_forecast(
    forecast: Forecast, folder: Path, command: str | None, charts: Sequence[Chart], remark: str = ""
) -> None:
    write_csv(forecast.table, folder / "forecast.csv")
    write_groups(fit_groups(forecast.fit), folder / "fit.nc")
    save_figure(forecast_figure(forecast, charts, remark), folder / "forecast.png")
    blocks = [*answer(forecast), *([Paragraph(remark)] if remark else []), *charts]
    blocks += [Heading("At each checkpoint"), checkpoint_table(forecast.table), *small_print(forecast)]
    blocks += [*reproduction(forecast.fit, command), Code(f"SHA-256 of fit.nc: {sha256(folder / 'fit.nc')}")]
    write_page(f"Forecast of {forecast.fit.metric}", blocks, folder / "report.html")


def forecast_figure(forecast: Forecast, charts: Sequence[Chart], remark: str = "") -> Figure:
    first = records(forecast.final)[0]
    title = f"{first['run']}: final {forecast.fit.metric} {loss_text(first['median'])}, 90% interval {span(first)}"
    if len(forecast.final) > 1:
        title = f"Forecast of {forecast.fit.metric} for {len(forecast.final)} runs"
    doubts = problem_texts(forecast.findings)
    caption = [
        *doubts[:2],
        *forecast.warnings[:2],
        _reach(forecast),
        f"Model: {forecast.fit.model}, bayes-forecast.",
        remark,
    ]
    return figure_of(charts, title, " ".join(caption))


def answer(forecast: Forecast) -> list[Block]:
    rows, widths = records(forecast.final), interval_widths(forecast.final)
    blocks: list[Block]
    if len(rows) == 1:
        others = [f"The {width}% interval is {span(rows[0], width)}." for width in widths if width != "90"]
        blocks = [
            Answer(final_sentence(rows[0], forecast.fit.metric)),
            Paragraph(" ".join([*others, _reach(forecast)])),
        ]
    else:
        largest = max(rows, key=lambda row: row["times_largest_rung"])
        cells = [[row["run"], loss_text(row["median"]), *(span(row, width) for width in widths)] for row in rows]
        header = ["run", "final median", *(f"{width}% interval" for width in widths)]
        blocks = [
            Answer(final_sentence(largest, forecast.fit.metric)),
            Table(header, cells, 1),
            Paragraph(_reach(forecast)),
        ]
    return [*blocks, *problem_alerts(forecast.findings), *map(Alert, forecast.warnings)]


def _reach(forecast: Forecast) -> str:
    times = forecast.final["times_largest_rung"].max()
    who = "The hero" if len(forecast.final) == 1 else "The largest run"
    amount = f"{times:,.0f}" if times >= 10 else f"{times:.2g}"
    return f"{who} has {amount} times the compute of the largest of {len(forecast.fit.ladder.plans)} rungs."
