"""The charts of a tracked run: its log against the forecasts, and how the forecast of its end has moved."""

import numpy as np
import pandas as pd

from bayes_forecast.analysis.forecast import loss_text
from bayes_forecast.analysis.intervals import interval_levels, records
from bayes_forecast.analysis.track.result import Tracking, place_text
from bayes_forecast.posterior.fit import ISSUED_LEVELS
from bayes_forecast.presentation.charts import (
    BLUE,
    GREY,
    INK,
    PURPLE,
    RED,
    Band,
    Chart,
    Dots,
    Layer,
    Line,
    Rule,
    Tip,
    interval_layers,
)
from bayes_forecast.presentation.common import checkpoint_tips, span
from bayes_forecast.presentation.forecast_charts import EARLIEST_SHOWN
from bayes_forecast.runs.numbers import format_count

MOST_RUNS, MOST_DOTS, MOST_RULES = 12, 400, 30


def tracking_charts(tracking: Tracking) -> list[Chart]:
    charts = []
    for run in tracking.final["run"][:MOST_RUNS]:
        charts.append(run_chart(tracking, run))
        if (tracking.history["run"] == run).sum() > 1:
            charts.append(history_chart(tracking, run))
    return charts


def run_chart(tracking: Tracking, run: str) -> Chart:
    seen, issued, end = _of(tracking.evaluations, run), _issued(tracking, run), _of(tracking.final, run)
    reached, total = seen["tokens"].to_numpy().max(initial=0), end["tokens"].iloc[0]
    left = min(EARLIEST_SHOWN * total, reached / 2 or np.inf)
    seen, issued = seen[np.isfinite(seen["loss"]) & (seen["tokens"] >= left)], issued[issued["tokens"] >= left]
    ahead = _of(tracking.outlook, run)
    ahead = ahead[ahead["tokens"] >= left]

    layers: list[Layer] = [Band(issued["tokens"], issued["lower_90"], issued["upper_90"], GREY, 0.2, "as issued, 90%")]
    layers.append(Line(issued["tokens"], issued["median"], GREY, 1.3, dashed=True))
    tips = []
    if not _of(tracking.standing, run)["ended"].iloc[0]:
        updated = interval_layers(ahead["tokens"], ahead, BLUE)
        layers += [Band(ahead["tokens"], ahead["lower_90"], ahead["upper_90"], label="updated, 90%"), *updated[1:]]
        tips += checkpoint_tips(ahead["tokens"], ahead)
    if len(dots := _thinned(seen)):
        layers.append(Dots(dots["tokens"], dots["loss"], INK, 3.5 if len(dots) < 150 else 2.2, "logged"))
        tips += [
            Tip(row["tokens"], row["loss"], f"{place_text(row)}\n{loss_text(row['loss'])}") for row in records(dots)
        ]

    # A diverged run would flatten everything else, so the range follows the forecasts and the usual evaluations.
    bands = np.concatenate([part[["lower_90", "upper_90"]].to_numpy(float).ravel() for part in (issued, ahead)])
    values = np.r_[bands, dots["loss"][dots["loss"] < 1.15 * bands.max()]]
    margin = 0.04 * np.ptp(values)
    low, high = values.min() - margin, values.max() + margin
    rules, rule_tips = _rules(tracking, run, high - margin)
    return Chart(
        run if len(tracking.final) > 1 else "The log against the forecast",
        "tokens",
        tracking.fit.metric,
        layers + rules,
        tips + rule_tips,
        x_text=format_count,
        y_range=(low, high),
    )


def history_chart(tracking: Tracking, run: str) -> Chart:
    history, issued = _of(tracking.history, run), _issued(tracking, run).tail(1)
    layers = interval_layers(history["tokens"], history, BLUE, "median")
    if np.isclose(issued["tokens"].iloc[0], _of(tracking.final, run)["tokens"].iloc[0], rtol=0.01):
        layers += [Band([0], issued["lower_90"], issued["upper_90"], GREY, 0.35, "as issued, 90%", bars=True)]
        layers += [Dots([0], issued["median"], GREY)]
    tips = [
        Tip(
            row["tokens"],
            row["median"],
            f"after {place_text(row)}\nmedian {loss_text(row['median'])}\n90%: {span(row)}",
        )
        for row in records(history)
    ]
    label = f"final {tracking.fit.metric}"
    label += ", without measurement offsets" if (tracking.events["kind"] == "measurement").any() else ""
    return Chart("How the forecast of the end has moved", "tokens seen", label, layers, tips, x_text=format_count)


def _rules(tracking: Tracking, run: str, height: float) -> tuple[list[Layer], list[Tip]]:
    events, alarms = _of(tracking.events, run), _of(tracking.alarms, run)
    marks = [
        (row["tokens"], PURPLE, "declared event", f"{place_text(row)}\n{row['event']}")
        for row in records(events[events["status"].isin(["estimated", "to come"])].tail(MOST_RULES))
    ]
    marks += [
        (row["tokens"], RED, "alarm", f"{place_text(row)}\n{row['kind']} of {row['metric']}, {row['status']}")
        for row in records(alarms.tail(MOST_RULES))
    ]
    return [Rule(x, colour, label) for x, colour, label, _ in marks], [Tip(x, height, text) for x, *_, text in marks]


def _issued(tracking: Tracking, run: str) -> pd.DataFrame:
    issued = tracking.fit.issued
    assert issued
    columns = {
        name: issued.quantiles[np.abs(ISSUED_LEVELS - level).argmin()] for name, level in interval_levels().items()
    }
    return _of(issued.hero.checkpoints.assign(**columns), run).sort_values("tokens")


def _thinned(rows: pd.DataFrame) -> pd.DataFrame:
    """Evenly spaced rows, and the highest of any stretch in which one stands out, so that no spike is hidden."""
    if len(rows) <= MOST_DOTS:
        return rows
    stretch = np.arange(len(rows)) * (MOST_DOTS // 2) // len(rows)
    groups = rows["loss"].groupby(stretch)
    rise = groups.max() - groups.median()
    return rows.loc[np.union1d(groups.idxmax()[rise > 2 * rise.median()], groups.tail(1).index)]


def _of(table: pd.DataFrame, run: str) -> pd.DataFrame:
    return table[table["run"] == run]
