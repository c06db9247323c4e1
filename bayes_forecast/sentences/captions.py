"""The sentences around a result: titles, captions, and how to read its tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from bayes_forecast.formatting import loss_text, short_label
from bayes_forecast.intervals import Row, interval_widths, span
from bayes_forecast.notes import Finding, counted, listed, problems

MOST_PROBLEMS_IN_FIGURE = 2
_MARKS = {"ok": "", "note": "Note: ", "problem": "Problem: "}
_CHECK_NAMES = {  # by topic; the others go by the topic itself
    "fit": "fit to the ladder",
    "held_out": "held-out rung",
    "rungs": "rungs on trend",
    "update": "update from the log",
}


# Any result


def advice(finding: Finding) -> str:
    return f"{finding.text} {finding.remedy}".strip()


def finding_text(finding: Finding) -> str:
    return _MARKS[finding.level] + advice(finding)


def checks_passed(findings: Iterable[Finding]) -> str:
    topics = dict.fromkeys(finding.topic for finding in findings)
    names = [_CHECK_NAMES.get(topic, topic.replace("_", " ")) for topic in topics]
    return f"Checks passed: {', '.join(names)}."


def problem_banner(findings: Iterable[Finding]) -> list[str]:
    """What stands above a figure's title."""
    lines = [f"Problem: {finding.text}" for finding in problems(findings)]
    left_out = len(lines) - MOST_PROBLEMS_IN_FIGURE
    if left_out <= 0:
        return lines
    return [*lines[:MOST_PROBLEMS_IN_FIGURE], f"The report has {left_out} more."]


def charts_left_out(count: int) -> str:
    return f"The CSV file has {count} more." if count > 0 else ""


def credit(model: str) -> str:
    return f"Model: {model}, bayes-forecast."


def provenance(model: str, seed: int, date: str, versions: Mapping[str, str]) -> str:
    libraries = ", ".join(f"{name} {number}" for name, number in versions.items())
    return f"Model {model}, seed {seed}, fitted {date[:10]} with {libraries}."


def seed_text(seed: int) -> str:
    return f"Seed {seed}."


def file_hash(name: str, digest: str) -> str:
    return f"SHA-256 of {name}: {digest}"


def files_written(names: Sequence[str], folder: str) -> str:
    return f"Wrote {', '.join(names)} in {folder}"


# Reading logs


def draft_summary(
    path: str,
    runs: Sequence[str],
    notes: Sequence[str],
    to_fill: Sequence[str],
    guessed: Sequence[str],
) -> list[str]:
    lines = [f"Wrote {path} with {counted(len(runs), 'run')}: {listed(runs, 12)}.", *notes]
    if to_fill:
        lines.append(f"Fill in: {listed(to_fill, 12)}.")
    if guessed:
        lines.append(f"Check these guesses: {listed(guessed, 12)}.")
    return [*lines, f"Then check what it reads with: bayes-forecast import {path}"]


def rows_written(rows: int, path: str) -> str:
    return f"Wrote {counted(rows, 'row')} to {path}."


# A ladder, a fit and a forecast


def ladder_title(rungs: int) -> str:
    return f"A ladder of {counted(rungs, 'rung')}"


def fit_title(model: str, metric: str, rungs: int) -> str:
    return f"Fit of {model} to {metric} on {counted(rungs, 'rung')}"


def forecast_title(final: Row, plan: str, metric: str, runs: int) -> str:
    among = f", the largest of {runs} runs" if runs > 1 else ""
    return f"{final['run']} ({plan}){among}: final {short_label(metric)} {_estimate(final)}"


def other_intervals(final: Row) -> str:
    """Those that the headline does not give."""
    widths = [width for width in interval_widths(final) if width != "90"]
    return " ".join(f"The {width}% interval is {span(final, width)}." for width in widths)


def beyond_ladder(times: float, heroes: int, rungs: int) -> str:
    who = "The hero" if heroes == 1 else "The largest run"
    multiple = f"{times:,.0f}" if times >= 10 else f"{times:.2g}"
    return f"{who} has {multiple} times the compute of the largest of {rungs:,} rungs."


def end_date(date: str) -> str:
    return f"It ends on {date[:10]}."


def prior_title(final: Row) -> str:
    return f"Before any fit, {final['run']} ends at {_estimate(final)}"


def _estimate(row: Row, style: Callable[[float], str] = loss_text) -> str:
    return f"{style(row['median'])}, 90% interval {span(row, style=style)}"
