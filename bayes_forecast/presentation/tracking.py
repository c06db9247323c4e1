"""A tracked run in the terminal, as a figure, and as the files of its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from bayes_forecast.analysis.forecast import final_sentence, loss_text
from bayes_forecast.analysis.intervals import records
from bayes_forecast.analysis.track.result import (
    Tracking,
    alarm_sentence,
    failure_sentences,
    place_text,
    standing_sentence,
)
from bayes_forecast.analysis.trust import problem_texts
from bayes_forecast.errors import InputError
from bayes_forecast.files import refuse_existing
from bayes_forecast.presentation.blocks import Alert, Answer, Block, Heading, Paragraph, Table
from bayes_forecast.presentation.common import (
    checkpoint_table,
    problem_alerts,
    reproduction,
    small_print,
    span,
)
from bayes_forecast.presentation.figures import figure_of, save_figure
from bayes_forecast.presentation.page import write_page
from bayes_forecast.presentation.text import write_csv
from bayes_forecast.presentation.tracking_charts import tracking_charts
from bayes_forecast.readers.names import counted

FILES = ("forecast.csv", "history.csv", "track.png", "report.html")
MOST_IN_TERMINAL, MOST_IN_REPORT = 10, 200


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
