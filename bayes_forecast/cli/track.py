"""`track`, which prints three lines for each result, and with `--follow` has many results."""

import sys
from pathlib import Path

import bayes_forecast as bf
from bayes_forecast.cli.steps import Call
from bayes_forecast.formatting import printable
from bayes_forecast.notes import problems
from bayes_forecast.report.outputs import write_result
from bayes_forecast.results import cautions
from bayes_forecast.sentences.captions import finding_text
from bayes_forecast.storage import load_some
from bayes_forecast.tracking.delivery import Output
from bayes_forecast.tracking.standing import SICK

type Result = bf.Tracking | bf.MetricsTracking


def run_track(call: Call) -> bool:
    """Whether the run is sick."""
    keywords = call.keywords
    fit = load_some(keywords.pop("source"), keywords.get("metric"))
    logs = keywords.pop("live")
    live = logs if len(logs) > 1 else logs[0]
    in_full = keywords.pop("details", False) or call.json
    files: list[Path] = []

    def save(result: Result) -> None:
        assert call.out
        files[:] = write_result(result, call.out, call.overwrite, call.command_line)
        files.append(call.out / "journal.jsonl")

    def show(result: Result) -> None:
        if in_full:
            call.show(result, files)
        else:
            _print_briefly(result)
        sys.stdout.flush()

    if call.out:
        keywords["out"] = Output(call.out, save)
    if "follow" in keywords:
        keywords["follow"] = show
    result: Result
    if isinstance(fit, bf.MetricsFit):
        result = bf.track_metrics(fit, live, **keywords)
    else:
        result = bf.track(fit, live, **keywords)
    if "follow" not in keywords:
        show(result)
    return result.status in SICK


def _print_briefly(result: Result) -> None:
    """The lines are not wrapped, so that a script can take them one by one."""
    print(*map(printable, result._headline()), sep="\n", flush=True)
    for finding in problems(result.findings):
        print(printable(finding_text(finding)), file=sys.stderr)
    for caution in cautions(result):
        print(printable(f"Warning: {caution}"), file=sys.stderr)
