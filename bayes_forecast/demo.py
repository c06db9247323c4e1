"""Marin's 535B-A23B run: forecast from its ladder, then set against what it did."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_forecast.fitting import fit
from bayes_forecast.forecasting import Forecast, forecast
from bayes_forecast.intervals import records
from bayes_forecast.results import Result
from bayes_forecast.tracking import Tracking, track

MARIN = Path(__file__).parent / "data" / "marin535b"


@dataclass(frozen=True, eq=False)
class Demo(Result):
    _presenter = "demo"
    forecast: Forecast
    outcome: pd.DataFrame  # the forecast's table, with the `loss` that was measured
    published: pd.DataFrame  # Marin's own forecast, by `tokens`
    voyage: Tracking

    def to_dict(self) -> dict[str, Any]:
        return self.forecast.to_dict() | {"checkpoints": records(self.outcome), "voyage": self.voyage.to_dict()}


def run_demo() -> Demo:
    hero, published = pd.read_csv(MARIN / "hero.csv"), pd.read_csv(MARIN / "published_forecast.csv")
    issued = forecast(fit(MARIN / "ladder.csv"), hero.drop(columns="loss"))
    return Demo(
        forecast=issued,
        outcome=issued.table.assign(loss=hero["loss"]),
        published=published.assign(tokens=published["fraction"] * hero["total_tokens"].iloc[0]),
        voyage=track(issued.fit, MARIN / "as_logged.csv", events=MARIN / "events.csv"),
    )
