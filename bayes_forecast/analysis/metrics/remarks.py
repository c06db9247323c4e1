"""Gather what the metrics' own results say, so that nothing is said a dozen times."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from bayes_forecast.analysis.caveats import listed
from bayes_forecast.analysis.trust import Finding


def merged(texts: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
    """Each text once, led by the metrics that it is about unless it is about all."""
    about: dict[str, list[str]] = {}
    for metric, own in texts.items():
        for text in dict.fromkeys(own):
            about.setdefault(text, []).append(metric)
    return tuple(_about(names, text, len(texts)) for text, names in about.items())


def merged_findings(findings: Mapping[str, Iterable[Finding]], failures: Mapping[str, str]) -> tuple[Finding, ...]:
    """Every failure and doubt under its metric's name, and one line for the metrics that raise none."""
    found = [
        Finding("metric", "problem", f"{name} is left out, of the mean too: {reason}")
        for name, reason in failures.items()
    ]
    doubts: dict[Finding, list[str]] = {}
    for metric, own in findings.items():
        for finding in own:
            if finding.level != "ok":
                doubts.setdefault(finding, []).append(metric)
    found += [replace(finding, text=_about(names, finding.text, len(findings))) for finding, names in doubts.items()]
    troubled = {name for finding, names in doubts.items() if finding.level == "problem" for name in names}
    if sound := len(findings) - len(troubled):
        found.append(Finding("metric", "ok", f"No check finds a problem in {sound} of {len(findings)} metrics."))
    return tuple(found)


def _about(names: list[str], text: str, count: int) -> str:
    return text if len(names) == count else f"{listed(names)}: {text}"
