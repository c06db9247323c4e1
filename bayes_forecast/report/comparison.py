"""A comparison in the terminal, as a figure, and as the files of its folder."""

from itertools import cycle
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from bayes_forecast.evaluation.comparison import COMBINATION, Comparison
from bayes_forecast.files import sha256
from bayes_forecast.intervals import final_sentence, loss_text, records
from bayes_forecast.notes import problem_texts
from bayes_forecast.report.blocks import Alert, Answer, Block, Code, Heading, Paragraph, Table, section
from bayes_forecast.report.charts import INK, PALETTE, Band, Chart, Dots, Layer, Line, Tip
from bayes_forecast.report.common import problem_alerts, reproduction, small_print, span
from bayes_forecast.report.figures import figure_of, plain, save_figure
from bayes_forecast.report.forecast import flops_text
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import write_csv
from bayes_forecast.storage import fit_groups, write_groups

FILES = ("comparison.csv", "held_out.csv", "final.csv", "comparison.png", "report.html", "fit.nc")
SCORE_COLUMNS = {
    "log_score": ("log score", "{:.2f}"),
    "crps": ("CRPS", "{:.2f}%"),
    "error": ("error", "{:.2f}%"),
    "in_50": ("in 50%", "{:.0f}%"),
    "in_90": ("in 90%", "{:.0f}%"),
}
READING = (
    "Each variant was fitted on the smaller rungs and scored on the larger. A higher log score is better, and decides "
    "the order; CRPS and error are in percent of the loss, and lower is better."
)


def summary(comparison: Comparison) -> list[Block]:
    """The terminal passes over the charts."""
    combined = final_sentence(records(_largest_hero(comparison))[-1], comparison.fit.metric)
    return [
        Answer(comparison.verdict),
        Paragraph(f"The combination is {comparison.fit.model}. {combined}"),
        *problem_alerts(comparison.findings),
        *map(Alert, comparison.warnings),
        *_ranking(comparison),
        *_score_charts(comparison),
        Heading("What each variant forecasts"),
        _hero_chart(comparison),
        _forecasts(comparison.final),
        *section("Not compared", [f"{name}: {reason}" for name, reason in comparison.skipped.items()]),
        *small_print(comparison),
    ]


def figure(comparison: Comparison) -> Figure:
    doubts = problem_texts(comparison.findings)
    caption = " ".join([*doubts[:2], f"Combination: {comparison.fit.model}, bayes-forecast."])
    drawn = figure_of([*_score_charts(comparison), _hero_chart(comparison)], comparison.verdict, caption)
    # A legend would cover the bars, and here there is room to name them in place.
    bars, names = drawn.axes[-1], [plain(name, 16) for name in _largest_hero(comparison)["model"]]
    bars.set_xticks(range(1, len(names) + 1), names, rotation=25, ha="right", size=9)
    bars.set_xlabel("")
    bars.legend([], []).remove()
    return drawn


def write(comparison: Comparison, folder: Path, command: str | None) -> None:
    for name, table in zip(FILES, (comparison.table, comparison.held_out, comparison.final), strict=False):
        write_csv(table, folder / name)
    write_groups(fit_groups(comparison.fit), folder / "fit.nc")
    save_figure(figure(comparison), folder / "comparison.png")
    blocks = [*summary(comparison), *reproduction(comparison.fit, command)]
    blocks.append(Code(f"SHA-256 of fit.nc: {sha256(folder / 'fit.nc')}"))
    write_page(f"Comparison of models for {comparison.fit.metric}", blocks, folder / "report.html")


def _ranking(comparison: Comparison) -> list[Block]:
    if comparison.held_out.empty:
        return []
    rows = [
        [
            row["model"] + (" (clearly worse)" if row["clearly_worse"] else ""),
            f"{row['weight']:.0%}",
            *(form.format(row[name]) for name, (_, form) in SCORE_COLUMNS.items()),
        ]
        for row in comparison.table.to_dict("records")
    ]
    header = ["model", "weight", *(title for title, _ in SCORE_COLUMNS.values())]
    return [Heading("How each variant extrapolates"), Table(header, rows, 1), Paragraph(READING)]


def _forecasts(final: pd.DataFrame) -> Table:
    names = ["run", "model"] if final["run"].nunique() > 1 else ["model"]
    rows = [
        [*(row[name] for name in names), loss_text(row["median"]), span(row, "50"), span(row)]
        for row in records(final.sort_values("times_largest_rung", kind="stable"))
    ]
    return Table([*names, "final median", "50% interval", "90% interval"], rows, len(names))


def _largest_hero(comparison: Comparison) -> pd.DataFrame:
    final = comparison.final
    return final[final["run"] == final.at[final["times_largest_rung"].idxmax(), "run"]]


def _colours(comparison: Comparison) -> dict[str, str]:
    return dict(zip(comparison.table["model"], cycle(PALETTE))) | {COMBINATION: INK}


def _score_charts(comparison: Comparison) -> list[Chart]:
    layers: list[Layer] = []
    tips, colours = [], _colours(comparison)
    if comparison.held_out.empty:
        return []
    by_scale = comparison.held_out.groupby(["model", "scale"])["crps"].mean()
    for name in comparison.table["model"]:
        scores = by_scale[name]
        layers += [Line(scores.index, scores, colours[name], 1.3), Dots(scores.index, scores, colours[name], 6, name)]
        tips += [Tip(scale, score, f"{name}\nCRPS {score:.2f}%") for scale, score in scores.items()]
    labels = ("Score on held-out rungs (lower is better)", "their compute (FLOPs)", "CRPS (% of the loss)")
    return [Chart(*labels, layers, tips, True, flops_text, (0, 1.1 * by_scale.max()))]


def _hero_chart(comparison: Comparison) -> Chart:
    layers: list[Layer] = []
    tips, colours, rows = [], _colours(comparison), records(_largest_hero(comparison))
    for place, row in enumerate(rows, start=1):
        colour = colours[row["model"]]
        for width, opacity in (("90", 0.25), ("50", 0.45)):
            layers.append(Band([place], [row[f"lower_{width}"]], [row[f"upper_{width}"]], colour, opacity, bars=True))
        layers.append(Dots([place], [row["median"]], colour, 7, row["model"]))
        tips.append(Tip(place, row["median"], f"{row['model']}\nmedian {loss_text(row['median'])}\n90%: {span(row)}"))
    title = f"{rows[0]['run']}: median, 50% and 90% intervals"
    labels = ("variants from the best, then their combination", f"final {comparison.fit.metric}")
    return Chart(title, *labels, layers, tips, x_text=lambda _: "")
