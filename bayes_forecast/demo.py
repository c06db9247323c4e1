"""Marin's 535B-A23B run: forecast from its ladder and its plan, then set against what it did."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_forecast.decisions.target import Target, target
from bayes_forecast.fitting import fit
from bayes_forecast.forecasting import Forecast, forecast
from bayes_forecast.intervals import records
from bayes_forecast.runs.columns import Plan
from bayes_forecast.tracking import Tracking, track

MARIN = Path(__file__).parent / "data" / "marin535b"
PRETRAINING = 0.8  # rungs and hero alike then turn to a midtraining mix
LAUNCH, TOKENS_PER_DAY = "2026-08-20", "234B"  # the pace that the run turned out to keep


@dataclass(frozen=True, eq=False)
class Demo:
    _presenter = "demo"
    forecast: Forecast
    outcome: pd.DataFrame  # the forecast's table, with the `loss` that was measured
    published: pd.DataFrame  # Marin's own forecast, by `tokens`
    what_ifs: dict[str, Forecast]
    target: Target
    voyage: Tracking

    def to_dict(self) -> dict[str, Any]:
        return self.forecast.to_dict() | {
            "checkpoints": records(self.outcome),
            "voyage": self.voyage.to_dict(),
        }


def run_demo() -> Demo:
    ladder, hero = (
        table.assign(phase_start_tokens=PRETRAINING * table["total_tokens"])
        for table in (pd.read_csv(MARIN / "ladder.csv"), pd.read_csv(MARIN / "hero.csv"))
    )
    published = pd.read_csv(MARIN / "published_forecast.csv")
    issued = forecast(
        fit(ladder), hero.drop(columns="loss"), start_date=LAUNCH, tokens_per_day=TOKENS_PER_DAY
    )
    what_ifs: dict[str, Plan] = {
        "15T tokens": {"total_tokens": "15T"},
        "3T unique tokens, so 6 epochs": {"unique_tokens": "3T"},
        "a dense model of the same active size": {"total_params": hero["params"].iloc[0]},
    }
    return Demo(
        forecast=issued,
        outcome=issued.table.assign(loss=hero["loss"]),
        published=published.assign(tokens=published["fraction"] * hero["total_tokens"].iloc[0]),
        what_ifs={
            name: forecast(issued.fit, every_tokens=1e20, **plan) for name, plan in what_ifs.items()
        },
        target=target(issued.fit, loss=published["predicted_loss"].iloc[-1].round(3)),
        voyage=track(issued.fit, MARIN / "as_logged.csv", events=MARIN / "events.csv"),
    )
