"""A tracked run: its daily report, which after the end is the post-mortem."""

import pandas as pd

from bayes_forecast.formatting import probability_text
from bayes_forecast.intervals import records
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import (
    Alarm,
    Answer,
    Block,
    Files,
    Heading,
    Paragraph,
    Report,
    Table,
)
from bayes_forecast.report.charts import Chart, Sheet
from bayes_forecast.report.common import (
    alerts,
    all_small_print,
    provenance,
    small_print,
    with_shared_legend,
)
from bayes_forecast.report.tables import Column
from bayes_forecast.report.tracking_charts import history_chart, residual_chart, run_chart
from bayes_forecast.results import cautions
from bayes_forecast.sentences import tracking as say
from bayes_forecast.tracking.result import Tracking, issued_table, of_run
from bayes_forecast.tracking.standing import SICK

FILES = Files(
    "track",
    page="report.html",
    figure="track.png",
    others=("forecast.csv", "history.csv", "options.csv"),
    routine=True,
)
MOST_IN_TERMINAL = 10  # rows of a table
MOST_IN_PAGE = 200
MOST_RUNS = 12  # that get charts
MOST_PANELS = 6


def summary(tracking: Tracking) -> list[Block]:
    return [*_answer(tracking), *_details(tracking, MOST_IN_TERMINAL), *small_print(tracking)]


def report(tracking: Tracking) -> Report:
    charts = _charts(tracking)
    blocks = [*_answer(tracking), *_outcomes(tracking), *charts]
    blocks += _details(tracking, MOST_IN_PAGE)
    ahead = _ahead(tracking)
    if len(ahead):
        # With these too, the table would be wider than a phone.
        spare = ["lower_50", "upper_50", *(["tokens"] if "step" in ahead else [])]
        ahead = ahead.drop(columns=spare)
        blocks += [
            Heading("At each checkpoint to come"),
            tables.checkpoint_table(ahead, MOST_IN_PAGE),
        ]
    return Report(
        title=say.title(tracking.fit.metric, tracking.standing["ended"].all()),
        blocks=[*blocks, *all_small_print(tracking)],
        figure=_figure(tracking, charts),
        contents={
            "forecast.csv": tracking.table,
            "history.csv": tracking.history,
            "options.csv": tracking.options,
        },
        provenance=provenance(tracking.fit),
    )


def status_block(status: str, line: str) -> Block:
    return Alarm(line) if status in SICK else Answer(line)


def alarm_blocks(alarms: pd.DataFrame, most: int) -> list[Block]:
    """The open alarms first, and then the latest."""
    if alarms.empty:
        return [Heading("Alarms"), Paragraph("None.")]
    shown = alarms[::-1].sort_values("status", key=lambda status: status != "open", kind="stable")
    columns = [
        *tables.if_several(alarms, "run"),
        tables.text("metric"),
        tables.text("kind"),
        Column("status", say.alarm_status, is_text=True),
        Column("began at", say.place_text),
        tables.number("size", say.size_text),
    ]
    return [Heading(say.alarms_title(len(alarms), most)), tables.table(shown[:most], columns)]


def _options(options: pd.DataFrame) -> list[Block]:
    if options.empty:
        return []
    columns = [
        *tables.if_several(options, "run"),
        Column("option", say.option_text, is_text=True),
        Column("final loss (90%)", say.option_loss),
        Column("against continuing (90%)", say.option_difference),
        tables.number("probability_better", probability_text, "better"),
        Column("extra cost", say.option_cost),
    ]
    table = tables.table(options, columns)
    return [Heading("What could be done now"), table, Paragraph(say.OPTIONS_CAPTION)]


def _answer(tracking: Tracking) -> list[Block]:
    status, *others = tracking._headline()
    blocks = [status_block(tracking.status, status), *map(Paragraph, others)]
    for run in tracking.final["run"]:
        final = tracking._row("final", run)
        real = tracking._row("final_without_offsets", run)
        said = say.further_sentences(
            tracking._row("standing", run), None if final == real else real
        )
        if said and tracking.status not in SICK:
            blocks.append(Paragraph(" ".join(said)))
    return [*blocks, *alerts(tracking)]


def _outcomes(tracking: Tracking) -> list[Block]:
    """For each run that has ended, what was measured against what was issued."""
    blocks: list[Block] = []
    for standing in records(tracking.standing[tracking.standing["ended"]]):
        issued = records(issued_table(tracking, standing["run"]))[-1]
        title = say.outcome_title(standing["run"] if len(tracking.standing) > 1 else None)
        blocks += [Heading(title), Table(["", ""], say.outcome_rows(standing, issued), 1)]
    return blocks


def _details(tracking: Tracking, most: int) -> list[Block]:
    blocks = _options(tracking.options)
    blocks += alarm_blocks(tracking.alarms, most)
    events = tracking.events
    if most == MOST_IN_TERMINAL:
        events = events[events["kind"] != "note"]
    if len(events):
        columns = [
            *tables.if_several(events, "run"),
            tables.text("event"),
            tables.text("kind"),
            tables.number("step", "{:,}"),
            Column("estimated size (90%)", say.event_size, is_text=True),
        ]
        blocks += [Heading("Declared events"), tables.table(events, columns)]
    return blocks


def _ahead(tracking: Tracking) -> pd.DataFrame:
    places = pd.DataFrame({name: tracking.draws[name].values for name in ("run", "tokens")})
    return tracking.table.merge(places.astype({"run": str}).drop_duplicates())


def _charts(tracking: Tracking) -> list[Chart]:
    charts = []
    for run in tracking.final["run"][:MOST_RUNS]:
        pair = [run_chart(tracking, run), residual_chart(tracking, run)]
        charts += with_shared_legend([chart for chart in pair if chart])
        if len(of_run(tracking.history, run)) > 1:
            charts.append(history_chart(tracking, run))
    return charts


def _figure(tracking: Tracking, charts: list[Chart]) -> Sheet:
    status, *others = tracking._headline()
    is_one_run = len(tracking.final) == 1
    caption = [*others, *cautions(tracking)[:1]] if is_one_run else []
    return Sheet(
        charts[:MOST_PANELS],
        status,
        " ".join(caption),
        columns=1 if is_one_run else None,
        findings=tracking.findings,
        is_alarm=tracking.status in SICK,
    )
