"""A tracked run in the terminal, as a figure, and as the files of its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayes_forecast.errors import InputError
from bayes_forecast.files import refuse_existing
from bayes_forecast.fitting import ISSUED_LEVELS
from bayes_forecast.intervals import final_sentence, interval_levels, loss_text, records
from bayes_forecast.notes import counted, problem_texts
from bayes_forecast.report.blocks import Alert, Answer, Block, Heading, Paragraph, Table
from bayes_forecast.report.charts import (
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
from bayes_forecast.report.common import (
    checkpoint_table,
    checkpoint_tips,
    problem_alerts,
    reproduction,
    small_print,
    span,
)
from bayes_forecast.report.figures import figure_of, save_figure
from bayes_forecast.report.forecast import EARLIEST_SHOWN
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import write_csv
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.tracking.result import Tracking, alarm_sentence, failure_sentences, place_text, standing_sentence

FILES = ("forecast.csv", "history.csv", "track.png", "report.html")
MOST_IN_TERMINAL, MOST_IN_REPORT = 10, 200
MOST_RUNS, MOST_DOTS, MOST_RULES = 12, 400, 30


def check_folder(folder: Path, overwrite: bool) -> None:
    """Earlier tracking is replaced unasked; a forecast as issued never is."""
    if (folder / "fit.nc").exists() or (folder / "forecast.png").exists():
        raise InputError(
            f"{folder} holds a forecast as issued, which `track` never replaces. Give --out a folder of its own."
        )
    if not (folder / "track.png").exists() and not overwrite:
        refuse_existing([folder / name for name in FILES])


def summary(tracking: Tracking) -> list[Block]:
    ahead = _ahead(tracking)
    along = [checkpoint_table(ahead, 5)] if len(ahead) > len(tracking.final) and len(tracking.final) <= 3 else []
    return [*answer(tracking), *along, *_details(tracking, MOST_IN_TERMINAL), *small_print(tracking)]


def figure(tracking: Tracking) -> Figure:
    standing, final = records(tracking.standing)[0], records(tracking.final)[0]
    title = f"{final['run']}: {standing['standing']}; final {tracking.fit.metric} {loss_text(final['median'])}"
    title += f", 90% interval {span(final)}"
    if len(tracking.final) > 1:
        title = f"Tracking {tracking.fit.metric} of {len(tracking.final)} runs"
    elif standing["ended"]:
        title = f"{final['run']} ended {standing['standing']}"
    if failures := failure_sentences(tracking):
        title = failures[-1]
    elif count := len(tracking.open_alarms):
        title += f"; {counted(count, 'open alarm')}"
    doubts = problem_texts(tracking.findings)
    caption = [standing_sentence(standing, tracking.fit.metric), *doubts[:1]]
    caption += map(alarm_sentence, records(tracking.open_alarms.tail(2)))
    return figure_of(tracking_charts(tracking)[:6], title, " ".join(caption))


def write(tracking: Tracking, folder: Path, command: str | None) -> None:
    write_csv(tracking.table, folder / "forecast.csv")
    write_csv(tracking.history, folder / "history.csv")
    save_figure(figure(tracking), folder / "track.png")
    blocks = [*answer(tracking), *tracking_charts(tracking), *_details(tracking, MOST_IN_REPORT)]
    if len(ahead := _ahead(tracking)):
        blocks += [Heading("At each checkpoint to come"), checkpoint_table(ahead, MOST_IN_REPORT)]
    blocks += [*small_print(tracking), *reproduction(tracking.fit, command)]
    write_page(f"Tracking {tracking.fit.metric}", blocks, folder / "report.html")


def answer(tracking: Tracking) -> list[Block]:
    metric, failures = tracking.fit.metric, failure_sentences(tracking)
    blocks: list[Block] = [*map(Answer, failures)]
    tables = (tracking.standing, tracking.final, tracking.final_without_offsets)
    for standing, final, real in zip(*map(records, tables), strict=True):
        said = [] if standing["ended"] else [final_sentence(final, metric)]
        verdict = _verdict(standing)
        if final != real:
            said.append(
                f"Without the declared changes of measurement, the final {metric} is {loss_text(real['median'])} "
                f"({span(real)})."
            )
        blocks += [
            Answer(standing_sentence(standing, metric)),
            *(Paragraph(" ".join(part)) for part in (verdict, said) if part),
        ]
    raised = map(alarm_sentence, records(tracking.open_alarms.tail(MOST_IN_TERMINAL)))
    alarms = [Alert(sentence) for sentence in raised if sentence not in failures]
    return [*blocks, *alarms, *problem_alerts(tracking.findings), *map(Alert, tracking.warnings)]


def alarm_blocks(alarms: pd.DataFrame, most: int) -> list[Block]:
    if alarms.empty:
        return [Heading("Alarms"), Paragraph("None.")]
    names = [name for name in ("run", "metric") if name == "metric" or alarms[name].nunique() > 1]
    cells = [
        [
            *(row[name] for name in names),
            row["kind"],
            f"explained by {row['event']}" if row["status"] == "explained" else row["status"],
            place_text(row),
            size_text(row["size"]),
        ]
        for row in records(alarms.tail(most))
    ]
    title = "Alarms" if len(alarms) <= most else f"The latest {most} of {len(alarms):,} alarms (--json has all)"
    return [Heading(title), Table([*names, "kind", "status", "began at", "size"], cells, len(names) + 2)]


def size_text(size: float | None) -> str:
    return "" if size is None else f"{size:+.2g}"


def _verdict(standing: Mapping[str, Any]) -> list[str]:
    said = []
    if standing["compute_factor"] is not None:
        said.append(f"That is what the forecast would give with {standing['compute_factor']:.3g} times the compute.")
    if standing["error"] is not None:
        said.append(
            f"The issued median was {abs(standing['error']):.2f}% too {'high' if standing['error'] > 0 else 'low'}. "
            f"Its 90% intervals held {standing['in_90']:.0f}% of the evaluations, and its 50% intervals "
            f"{standing['in_50']:.0f}%."
        )
    return said


def _details(tracking: Tracking, most: int) -> list[Block]:
    blocks = alarm_blocks(tracking.alarms, most)
    events = tracking.events if most > MOST_IN_TERMINAL else tracking.events[tracking.events["kind"] != "note"]
    if len(events):
        names = ["run"] * (len(tracking.final) > 1) + ["event", "kind"]
        cells = [[*(row[name] for name in names), f"{row['step']:,}", _event_size(row)] for row in records(events)]
        blocks += [Heading("Declared events"), Table([*names, "step", "size (90% interval)"], cells, len(names))]
    if len(tracking.history) > 1 and len(tracking.final) <= 3:
        blocks += [
            Heading("How the forecast of the end has moved"),
            checkpoint_table(tracking.history, 5),
        ]
    return blocks


def _event_size(event: Mapping[str, Any]) -> str:
    if event["status"] != "estimated":
        return "" if event["status"] == "noted" else event["status"]
    text = f"{event['median']:+.3f} ({event['lower_90']:+.3f} to {event['upper_90']:+.3f})"
    return f"{text}, together with {event['together_with']}" if event["together_with"] else text


def _ahead(tracking: Tracking) -> pd.DataFrame:
    places = pd.DataFrame({name: tracking.draws[name].values for name in ("run", "tokens")})
    return tracking.table.merge(places.astype({"run": str}).drop_duplicates())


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
