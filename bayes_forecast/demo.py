"""Marin's 535B-A23B run: signed off from its ladder and its plan, then set against what it did."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_forecast.decisions.target import Target, target
from bayes_forecast.forecasting import Forecast, forecast
from bayes_forecast.intervals import records
from bayes_forecast.results import Plottable
from bayes_forecast.runs.columns import Plan
from bayes_forecast.sentences.demo import HINDSIGHT
from bayes_forecast.signing_off import Signoff, signoff
from bayes_forecast.tracking import Tracking, track

MARIN = Path(__file__).parent / "data" / "marin535b"
PRETRAINING = 0.8  # of each run; rungs and hero alike then turn to a midtraining mix
LAUNCH = "2026-08-20"
TOKENS_PER_DAY = "234B"  # the pace that the run turned out to keep
ONLY_THE_END = 1e20  # a spacing of checkpoints that no run reaches


@dataclass(frozen=True, eq=False)
class Demo(Plottable):
    _presenter = "demo"
    signoff: Signoff
    outcome: pd.DataFrame  # the forecast's table, with the `loss` that was measured
    published: pd.DataFrame  # Marin's own forecast, by `tokens`
    what_ifs: dict[str, Forecast]
    target: Target
    tracking: Tracking

    @property
    def forecast(self) -> Forecast:
        return self.signoff.forecast

    def to_dict(self) -> dict[str, Any]:
        more = {"checkpoints": records(self.outcome), "voyage": self.tracking.to_dict()}
        return self.forecast.to_dict() | more


def run_demo() -> Demo:
    hero = _runs("hero.csv")
    plan = hero.drop(columns="loss")
    signed = signoff(_runs("ladder.csv"), plan, start_date=LAUNCH, tokens_per_day=TOKENS_PER_DAY)
    issued = signed.forecast
    changes: dict[str, Plan] = {
        "15T tokens": {"total_tokens": "15T"},
        "3T unique tokens, so 6 epochs": {"unique_tokens": "3T"},
        "a dense model of the same active size": {"total_params": hero["params"].iloc[0]},
    }
    what_ifs = {
        name: forecast(issued.fit, every_tokens=ONLY_THE_END, **change)
        for name, change in changes.items()
    }
    published = pd.read_csv(MARIN / "published_forecast.csv")
    published["tokens"] = published["fraction"] * hero["total_tokens"].iloc[0]
    tracking = track(issued.fit, MARIN / "as_logged.csv", events=MARIN / "events.csv")
    return Demo(
        signoff=signed,
        outcome=issued.table.assign(loss=hero["loss"]),
        published=published,
        what_ifs=what_ifs,
        target=target(issued.fit, loss=published["predicted_loss"].iloc[-1].round(3)),
        tracking=replace(tracking, warnings=(*tracking.warnings, HINDSIGHT)),
    )


def _runs(name: str) -> pd.DataFrame:
    runs = pd.read_csv(MARIN / name)
    return runs.assign(phase_start_tokens=PRETRAINING * runs["total_tokens"])
