"""Pieces that several presenters lay out alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.fitting import Fit
from bayes_forecast.formatting import format_count, loss_text
from bayes_forecast.intervals import records, span
from bayes_forecast.notes import Finding, is_about_the_fit, is_prominent, is_routine, problems
from bayes_forecast.report.blocks import Alert, Block, Paragraph, Problem, section
from bayes_forecast.report.charts import Chart, Tip
from bayes_forecast.results import Result, cautions
from bayes_forecast.sentences import captions

EARLIEST_SHOWN = 0.045  # of a run, whose steep start would flatten the rest of a chart
COMPUTE_SPENT = "compute spent (FLOPs)"


def problem_alerts(findings: Iterable[Finding]) -> list[Block]:
    return [Problem(captions.finding_text(finding)) for finding in problems(findings)]


def alerts(result: Result) -> list[Block]:
    """Its problems, which go above the answer, and its warnings, which go where these are put."""
    return [*problem_alerts(result.findings), *map(Alert, cautions(result))]


def small_print(result: Result, *, with_fit: bool = False) -> list[Block]:
    """For a terminal: the notes, the assumptions that matter, and the passed checks in one line.

    The checks of the fit are given only `with_fit`, so that each command does not repeat them.
    """
    findings = _beside_alerts(result)
    if not with_fit:
        findings = [finding for finding in findings if not is_about_the_fit(finding)]
    notes = [captions.advice(finding) for finding in findings if finding.level == "note"]
    assumptions = [note for note in result.assumptions if not is_routine(note)]
    passed = [finding for finding in findings if finding.level == "ok"]
    blocks = [*section("Notes", notes), *section("What was assumed", assumptions)]
    if passed:
        blocks.append(Paragraph(captions.checks_passed(passed)))
    return blocks


def all_small_print(result: Result) -> list[Block]:
    """For a page, which stands alone: every assumption, and every finding that is not an alert."""
    checks = [captions.finding_text(finding) for finding in _beside_alerts(result)]
    return [*section("What was assumed", result.assumptions), *section("Checks", checks)]


def provenance(fit: Fit) -> str:
    return captions.provenance(fit.model, fit.seed, fit.date, fit.versions)


def past_the_start(run: pd.DataFrame) -> pd.DataFrame:
    return run[run["progress"] >= EARLIEST_SHOWN * run["progress"].max()]


def thinned(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    """At most so many evenly spaced rows, with the last among them."""
    stride = len(rows) // most + 1
    return rows.iloc[(len(rows) - 1) % stride :: stride]


def checkpoint_tips(x: Iterable[float], table: pd.DataFrame) -> list[Tip]:
    tips = []
    for place, row in zip(x, records(table), strict=True):
        where = f"{row['run']} at {row['progress']:.1%}"
        if row.get("step") is not None:
            where += f", step {row['step']:,.0f}"
        if row.get("date"):
            where += f", {row['date'][:10]}"
        lines = [
            where,
            f"median {loss_text(row['median'])}",
            f"50%: {span(row, '50')}",
            f"90%: {span(row)}",
        ]
        tips.append(Tip(place, row["median"], "\n".join(lines)))
    return tips


def token_ticks(table: pd.DataFrame) -> Callable[[float], str]:
    """Labels for an axis of tokens, with the day below where the table has dates."""
    if "date" not in table or table["tokens"].nunique() < 2:
        return format_count
    rows = table.drop_duplicates("tokens").sort_values("tokens")
    tokens = rows["tokens"].to_numpy()
    minutes = np.array(rows["date"].tolist(), "datetime64[m]").astype(float)
    minutes_per_token = np.diff(minutes) / np.diff(tokens)

    def label(x: float) -> str:
        segment = np.clip(np.searchsorted(tokens, x) - 1, 0, len(tokens) - 2)
        minute = minutes[segment] + (x - tokens[segment]) * minutes_per_token[segment]
        day = np.datetime64(round(minute), "m").astype("datetime64[D]")
        return f"{format_count(x)}\n{day}"

    return label


def with_shared_legend(charts: Sequence[Chart]) -> list[Chart]:
    """The same charts, with each label in the legend of the first that needs it only."""
    explained: set[str] = set()
    shared = []
    for chart in charts:
        layers = [
            replace(layer, label="") if layer.label in explained else layer
            for layer in chart.layers
        ]
        explained.update(layer.label for layer in layers)
        shared.append(replace(chart, layers=layers))
    return shared


def _beside_alerts(result: Result) -> list[Finding]:
    return [
        finding
        for finding in result.findings
        if finding.level != "problem" and not is_prominent(finding)
    ]
