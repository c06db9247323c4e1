"""What tracking gives, and how it is put into words."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd
import xarray as xr

from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import final_sentence, loss_text, records
from bayes_forecast.notes import Finding, problem_texts
from bayes_forecast.results import Result
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.tracking.standing import TOO_EARLY

WORST_FIRST = ("alarm", "behind", "on track", "ahead", TOO_EARLY)


@dataclass(frozen=True, eq=False, repr=False)
class Tracking(Result):
    """A running hero against its forecast. docs/tracking.md describes every table.

    `table` is the updated forecast by checkpoint, and `draws` holds joint draws of `curve` and `loss` at those
    that are still to come. `final` is the end of each run as it will be measured, and `final_without_offsets`
    the same without declared changes of measurement. `fit` is the one that was given.
    """

    _presenter = "tracking"
    fit: Fit
    table: pd.DataFrame
    draws: xr.Dataset
    final: pd.DataFrame
    final_without_offsets: pd.DataFrame
    standing: pd.DataFrame
    history: pd.DataFrame
    outlook: pd.DataFrame
    alarms: pd.DataFrame
    events: pd.DataFrame
    evaluations: pd.DataFrame
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    assumptions: tuple[str, ...]

    def __repr__(self) -> str:
        lines = failure_sentences(self)
        for standing, final in zip(records(self.standing), records(self.final), strict=True):
            lines += [standing_sentence(standing, self.fit.metric)]
            lines += [] if standing["ended"] else [final_sentence(final, self.fit.metric)]
        lines += map(alarm_sentence, records(self.open_alarms))
        return "\n".join([*dict.fromkeys(lines), *problem_texts(self.findings)])

    @property
    def open_alarms(self) -> pd.DataFrame:
        return self.alarms[self.alarms["status"] == "open"]

    @property
    def status(self) -> str:
        """The worst standing among the runs, or "alarm" while one is open."""
        return "alarm" if len(self.open_alarms) else min(self.standing["standing"], key=WORST_FIRST.index)

    @property
    def reliable(self) -> bool:
        """Whether the update can be trusted; if not, `findings` says why and what to do."""
        return not problem_texts(self.findings)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        tables = ("standing", "final", "final_without_offsets", "alarms", "events", "history")
        return {
            "metric": self.fit.metric,
            "model": self.fit.model,
            "seed": self.fit.seed,
            "status": self.status,
            "reliable": self.reliable,
            **{name: records(getattr(self, name)) for name in tables},
            "checkpoints": records(self.table),
            "findings": [asdict(finding) for finding in self.findings],
            "warnings": list(self.warnings),
            "assumptions": list(self.assumptions),
        }


def failure_sentences(tracking: Tracking) -> list[str]:
    """These go first: the standing of a failed run is only that of its last sound evaluation."""
    alarms = tracking.open_alarms
    failed = alarms[alarms["kind"].isin(["nan", "divergence"])].tail(3)
    return [alarm_sentence(row) for row in records(failed)]


def place_text(row: Mapping[str, Any]) -> str:
    return f"{format_count(row['tokens'])} tokens" if row.get("step") is None else f"step {row['step']:,.0f}"


def percentile_text(percentile: float) -> str:
    if not 1 <= percentile <= 99:
        return "below percentile 1" if percentile < 1 else "above percentile 99"
    return f"at percentile {percentile:.0f}"


def standing_sentence(row: Mapping[str, Any], metric: str) -> str:
    who = "The hero" if row["run"] == "hero" else row["run"]
    if row["tokens"] is None:
        return f"{who} has no usable evaluation yet, so it is {TOO_EARLY}."
    where = f"{place_text(row)} ({row['progress']:.1%} of the run)"
    if row["standing"] == TOO_EARLY:
        return f"{who} is at {where}, which is {TOO_EARLY}."
    value = loss_text(row["loss"]) + (" without measurement offsets" if row["offset"] else "")
    state = f"ended {row['standing']}" if row["ended"] else f"is {row['standing']}"
    return (
        f"{who} {state}: {metric} {value} at {where}, {abs(row['difference']):.2g} "
        f"{'below' if row['difference'] < 0 else 'above'} the issued median and {percentile_text(row['percentile'])}."
    )


def alarm_sentence(row: Mapping[str, Any]) -> str:
    size = "" if row["size"] is None else f"{row['size']:+.2g}"
    what = {
        "nan": "has been NaN or infinite since {place}",
        "divergence": "has diverged since {place}, by {size}",
        "shift": "shifted by {size} at {place}",
        "drift": "has drifted by {size} since {place}",
        "spike": "jumped by {size} at {place}, and has not come back yet",
    }[row["kind"]].format(place=place_text(row), size=size)
    return f"Open alarm: {row['metric']} of {row['run']} {what}."
