"""Pieces that several results show alike."""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import Row, loss_text, records
from bayes_forecast.notes import Finding, is_prominent, problems
from bayes_forecast.report.blocks import (
    Alert,
    Block,
    Code,
    Heading,
    Paragraph,
    Problem,
    Table,
    section,
)
from bayes_forecast.report.charts import Tip
from bayes_forecast.results import Result, cautions
from bayes_forecast.runs.numbers import format_count

MARKS = {"ok": "", "note": "Note: ", "problem": "Problem: "}


def span(row: Row, width: str = "90", prefix: str = "") -> str:
    return (
        f"{loss_text(row[f'{prefix}lower_{width}'])} to {loss_text(row[f'{prefix}upper_{width}'])}"
    )


def interval_widths(table: pd.DataFrame) -> list[str]:
    return [name.removeprefix("lower_") for name in table if name.startswith("lower_")]


def checkpoint_table(table: pd.DataFrame, rows_per_run: int | None = None) -> Table:
    """A table with the columns of `forecast.csv`, whole or at a few shares of each run."""
    if rows_per_run:
        table = pd.concat(
            _spread(rows, rows_per_run) for _, rows in table.groupby("run", sort=False)
        )
    formats: dict[str, Callable[..., str]] = {"run": str} if table["run"].nunique() > 1 else {}
    formats |= {
        "progress": "{:.1%}".format,
        "tokens": format_count,
        "step": "{:,.0f}".format,
        "date": lambda text: text[:10],
        "median": loss_text,
    }
    formats = {name: text for name, text in formats.items() if name in table}
    widths, cooled = (
        interval_widths(table),
        ["if cooled down now (90%)"] * ("cooled_median" in table),
    )
    cells = [
        ["" if row[name] is None else text(row[name]) for name, text in formats.items()]
        + [span(row, width) for width in widths]
        + [f"{loss_text(row['cooled_median'])} ({span(row, '90', 'cooled_')})" for _ in cooled]
        for row in records(table)
    ]
    return Table(
        [*formats, *(f"{width}% interval" for width in widths), *cooled],
        cells,
        int("run" in formats),
    )


def checkpoint_tips(x: Iterable[float], table: pd.DataFrame) -> list[Tip]:
    tips = []
    for place, row in zip(x, records(table), strict=True):
        step = f", step {row['step']:,.0f}" if row.get("step") is not None else ""
        step += f", {row['date'][:10]}" if row.get("date") else ""
        text = f"{row['run']} at {row['progress']:.1%}{step}\nmedian {loss_text(row['median'])}"
        tips.append(Tip(place, row["median"], f"{text}\n50%: {span(row, '50')}\n90%: {span(row)}"))
    return tips


def token_ticks(table: pd.DataFrame) -> Callable[[float], str]:
    """Labels for an axis of tokens, with the day below where the table has dates."""
    if "date" not in table or table["tokens"].nunique() < 2:
        return format_count
    rows = table.drop_duplicates("tokens").sort_values("tokens")
    tokens, minutes = (
        rows["tokens"].to_numpy(),
        np.array(rows["date"].tolist(), "datetime64[m]").astype(float),
    )

    def text(x: float) -> str:
        left = np.clip(np.searchsorted(tokens, x) - 1, 0, len(tokens) - 2)
        minute = minutes[left] + (x - tokens[left]) * np.diff(minutes)[left] / np.diff(tokens)[left]
        return f"{format_count(x)}\n{np.datetime64(round(minute), 'm').astype('datetime64[D]')}"

    return text


def finding_text(finding: Finding) -> str:
    return f"{MARKS[finding.level]}{finding.text} {finding.remedy}".strip()


def problem_alerts(findings: Iterable[Finding]) -> list[Block]:
    return [Problem(finding_text(finding)) for finding in problems(findings)]


def alerts(result: Result) -> list[Block]:
    """Its problems, which go above the answer, and its warnings, which go where these blocks are put."""
    return [*problem_alerts(result.findings), *map(Alert, cautions(result))]


def small_print(result: Result) -> list[Block]:
    """The `assumptions` of a result, and the `findings` that are not among its `alerts`."""
    rest = [each for each in result.findings if each.level != "problem" and not is_prominent(each)]
    return [
        *section("Checks", list(map(finding_text, rest))),
        *section("What was assumed", result.assumptions),
    ]


def reproduction(fit: Fit, command: str | None) -> list[Block]:
    versions = ", ".join(f"{name} {number}" for name, number in fit.versions.items())
    about = Paragraph(
        f"Model {fit.model}, seed {fit.seed}, fitted {fit.date[:10]} with {versions}."
    )
    return [Heading("How to reproduce it"), *([Code(command)] if command else []), about]


def _spread(rows: pd.DataFrame, count: int) -> pd.DataFrame:
    if len(rows) <= count:
        return rows
    progress = rows["progress"].to_numpy()
    targets = np.linspace(progress.min(), progress.max(), count + 1)[1:]
    return rows.iloc[np.unique(np.abs(progress[:, None] - targets).argmin(axis=0))]
