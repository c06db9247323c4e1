"""A tracked run: where it stands, where it will end, and its alarms."""

import textwrap
from dataclasses import replace

import numpy as np
import pandas as pd

from bayes_forecast.formatting import format_count, loss_text
from bayes_forecast.intervals import Row, estimate_text, interval_levels, records, span
from bayes_forecast.record import ISSUED_LEVELS
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import Alert, Answer, Block, Files, Heading, Paragraph, Report
from bayes_forecast.report.charts import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PURPLE,
    RED,
    Band,
    Chart,
    Dots,
    Layer,
    Line,
    Range,
    Rule,
    Sheet,
    Tip,
    interval_layers,
    padded,
    tips_at,
)
from bayes_forecast.report.common import (
    EARLIEST_SHOWN,
    alerts,
    all_small_print,
    checkpoint_tips,
    provenance,
    small_print,
    token_ticks,
)
from bayes_forecast.results import cautions
from bayes_forecast.sentences import captions
from bayes_forecast.sentences.tracking import place_text
from bayes_forecast.tracking.tracking import Tracking, cooled_now, hero_text, run_sentences

FILES = Files("track", "report.html", "track.png", ("forecast.csv", "history.csv"), routine=True)
MOST_IN_TERMINAL = 10  # rows of alarms
MOST_IN_PAGE = 200
FEW_ROWS = 5  # of a run's checkpoints or its history
FEW_RUNS = 3  # more are shown by their ends alone
MOST_RUNS = 12
MOST_IN_FIGURE = 6
MOST_DOTS = 400
MOST_RULES = 30
LABEL_LENGTH = 28
LABEL_GAP = 0.022  # of the axis, between the texts of two rules
HIGHEST_SHOWN = 1.15  # times the forecast's top: a diverged run would flatten everything else
WORTH_COOLING = 0.001  # the share of the loss that a cooldown must gain to be mentioned
size_text = "{:+.2g}".format


def summary(tracking: Tracking) -> list[Block]:
    blocks = answer(tracking)
    ahead = _ahead(tracking)
    runs = len(tracking.final)
    if len(ahead) > runs and runs <= FEW_RUNS:
        ahead = ahead.drop(columns=ahead.filter(like="cooled_").columns)
        blocks.append(tables.checkpoint_table(ahead, FEW_ROWS))
    events = tracking.events[tracking.events["kind"] != "note"]
    return [*blocks, *_details(tracking, events, MOST_IN_TERMINAL), *small_print(tracking)]


def report(tracking: Tracking) -> Report:
    charts = _charts(tracking)
    blocks = [*answer(tracking), *charts, *_details(tracking, tracking.events, MOST_IN_PAGE)]
    ahead = _ahead(tracking)
    if len(ahead):
        blocks.append(Heading("At each checkpoint to come"))
        blocks.append(tables.checkpoint_table(ahead, MOST_IN_PAGE))
    return Report(
        f"Tracking {tracking.fit.metric}",
        [*blocks, *all_small_print(tracking)],
        _figure(tracking, charts),
        {"forecast.csv": tracking.table, "history.csv": tracking.history},
        provenance(tracking.fit),
    )


def answer(tracking: Tracking) -> list[Block]:
    blocks: list[Block] = []
    by_run = (tracking.standing, tracking.final, tracking.final_without_offsets)
    for standing, final, without_offsets in zip(*map(records, by_run), strict=True):
        alarms, where, end = run_sentences(tracking, final["run"])
        where += captions.gap_and_hindsight(standing)
        if final != without_offsets:
            end.append(captions.end_without_offsets(without_offsets, tracking.fit.metric))
        if alarms:
            blocks += [Answer(alarms[0]), *map(Alert, alarms[1:])]
        else:
            blocks.append(Answer(where.pop(0)))
        for sentences in (where, end, _cooldown(tracking, standing)):
            if sentences:
                blocks.append(Paragraph(" ".join(sentences)))
    return [*blocks, *alerts(tracking)]


def alarm_blocks(alarms: pd.DataFrame, most: int) -> list[Block]:
    if alarms.empty:
        return [Heading("Alarms"), Paragraph("None.")]
    columns = [
        *tables.if_several(alarms, "run"),
        tables.text("metric"),
        tables.text("kind"),
        tables.Column("status", _alarm_status, is_text=True),
        tables.Column("began at", place_text),
        tables.number("size", size_text),
    ]
    title = "Alarms"
    if len(alarms) > most:
        title = f"The latest {most} of {len(alarms):,} alarms (--json has all)"
    return [Heading(title), tables.table(alarms.tail(most), columns)]


def run_chart(tracking: Tracking, run: str) -> Chart:
    """The log against the forecast as issued, and the updated forecast."""
    logged = _of(tracking.evaluations, run)
    total = _of(tracking.final, run)["tokens"].item()
    left = EARLIEST_SHOWN * total
    if len(logged):
        left = min(left, logged["tokens"].max() / 2)
    logged = _thinned(logged[np.isfinite(logged["loss"]) & (logged["tokens"] >= left)])
    issued = _issued(tracking, run)
    issued = issued[issued["tokens"] >= left]
    ahead = _of(tracking.outlook, run)
    ahead = ahead[ahead["tokens"] >= left]

    layers: list[Layer] = [
        Band(issued["tokens"], issued["lower_90"], issued["upper_90"], GREY, 0.2, "as issued, 90%"),
        Line(issued["tokens"], issued["median"], GREY, 1.3, dashed=True, label="as issued, median"),
    ]
    tips = []
    if not _of(tracking.standing, run)["ended"].item():
        layers += interval_layers(ahead["tokens"], ahead, BLUE, "updated median")
        tips += checkpoint_tips(ahead["tokens"], ahead)
    if len(logged):
        size = 3.5 if len(logged) < 150 else 2.2
        layers.append(Dots(logged["tokens"], logged["loss"], INK, size, "logged"))
        texts = [f"{place_text(row)}\n{loss_text(row['loss'])}" for row in records(logged)]
        tips += tips_at(logged["tokens"], logged["loss"], texts)

    bands = pd.concat([issued, ahead])[["lower_90", "upper_90"]].to_numpy(float).ravel()
    usual = logged["loss"][logged["loss"] < HIGHEST_SHOWN * bands.max()]
    losses = np.append(bands, usual)
    marks = [(rule, where) for rule, where in _marks(tracking, run) if rule.x >= left]
    layers += _uncrowded([rule for rule, _ in marks], (left, max(total, issued["tokens"].max())))
    tips += [Tip(rule.x, losses.max(), where + rule.text) for rule, where in marks]
    dated = pd.concat([_of(tracking.history, run), _of(tracking.outlook, run)]).dropna(axis=1)
    return Chart(
        run if len(tracking.final) > 1 else "The log against the forecast",
        "tokens",
        tracking.fit.metric,
        layers,
        tips,
        x_text=token_ticks(dated),
        y_range=padded(losses),
    )


def _figure(tracking: Tracking, charts: list[Chart]) -> Sheet:
    standing = records(tracking.standing)[0]
    final = records(tracking.final)[0]
    alarms, where, _ = run_sentences(tracking, final["run"])
    who = f"{final['run']} ({hero_text(tracking, final['run'])})"
    warned = {note.code for note in tracking.warnings}
    if len(tracking.final) > 1:
        title = f"{tracking.fit.metric} of {len(tracking.final)} runs: {tracking.status}"
    elif standing["standing"] == "failed" or "run_failed" in warned:
        title = f"{alarms.pop(0)} {who}" if alarms else f"{who} has failed"
    else:
        title = captions.tracking_title(who, standing, final, tracking.fit.metric, bool(alarms))
    caption = " ".join([*alarms[:2], *where, *cautions(tracking)[:1]])
    return Sheet(charts[:MOST_IN_FIGURE], title, caption, 2, findings=tracking.findings)


def _cooldown(tracking: Tracking, standing: Row) -> list[str]:
    if standing["ended"] or standing["standing"] not in ("ahead", "on track", "behind"):
        return []
    cooled = cooled_now(tracking, standing["run"])
    latest = standing["loss"] + standing["offset"]
    if not cooled or cooled["cooled_median"] > (1 - WORTH_COOLING) * latest:
        return []
    return [captions.if_cooled_now(cooled)]


def _details(tracking: Tracking, events: pd.DataFrame, most_alarms: int) -> list[Block]:
    blocks = alarm_blocks(tracking.alarms, most_alarms)
    if len(events):
        columns = [
            *tables.if_several(tracking.final, "run"),
            tables.text("event"),
            tables.text("kind"),
            tables.number("step", "{:,}"),
            tables.Column("size (90% interval)", _event_size),
        ]
        blocks += [Heading("Declared events"), tables.table(events, columns)]
    if len(tracking.history) > 1 and len(tracking.final) <= FEW_RUNS:
        blocks.append(Heading("How the forecast of the end has moved"))
        blocks.append(tables.checkpoint_table(tracking.history, FEW_ROWS))
    return blocks


def _alarm_status(alarm: Row) -> str:
    return f"explained by {alarm['event']}" if alarm["status"] == "explained" else alarm["status"]


def _event_size(event: Row) -> str:
    if event["status"] != "estimated":
        return "" if event["status"] == "noted" else event["status"]
    parts = [estimate_text(event, style="{:+.3f}".format)]
    if event["onset_evaluations"] > 1:
        parts.append(f"over {event['onset_evaluations']} evaluations")
    if event["together_with"]:
        parts.append(f"together with {event['together_with']}")
    return ", ".join(parts)


def _ahead(tracking: Tracking) -> pd.DataFrame:
    """The table's rows that are still to come."""
    places = pd.DataFrame({name: tracking.draws[name].values for name in ("run", "tokens")})
    return tracking.table.merge(places.astype({"run": str}).drop_duplicates())


def _charts(tracking: Tracking) -> list[Chart]:
    charts = []
    for run in tracking.final["run"][:MOST_RUNS]:
        charts.append(run_chart(tracking, run))
        if len(_of(tracking.history, run)) > 1:
            charts.append(_history_chart(tracking, run))
    return charts


def _history_chart(tracking: Tracking, run: str) -> Chart:
    history = _of(tracking.history, run)
    issued = _issued(tracking, run).tail(1)
    plan = tracking._updates[run].run.plan
    layers = interval_layers(history["tokens"], history, BLUE, "median")
    if not plan.change and np.isclose(issued["tokens"].item(), plan.total, rtol=0.01):
        low, high = issued["lower_90"], issued["upper_90"]
        layers.append(Band([0], low, high, GREY, 0.35, "as issued, 90%", bars=True))
        layers.append(Dots([0], issued["median"], GREY, label="as issued, median"))
    texts = [
        f"after {place_text(row)}\nmedian {loss_text(row['median'])}\n90%: {span(row)}"
        for row in records(history)
    ]
    y_label = f"final {tracking.fit.metric}"
    if (tracking.events["kind"] == "measurement").any():
        y_label += ", without measurement offsets"
    tips = tips_at(history["tokens"], history["median"], texts)
    title = "How the forecast of the end has moved"
    return Chart(title, "tokens seen", y_label, layers, tips, x_text=format_count)


def _marks(tracking: Tracking, run: str) -> list[tuple[Rule, str]]:
    """Alarms, events and phases, the most important first, each with the start of its tip."""
    marks = []
    for alarm in reversed(records(_of(tracking.alarms, run).tail(MOST_RULES))):
        rule = Rule(alarm["tokens"], RED, "alarm", f"{alarm['kind']}, {alarm['status']}")
        marks.append((rule, f"{place_text(alarm)}\n{alarm['metric']}: "))
    events = _of(tracking.events, run)
    events = events[events["status"].isin(["estimated", "to come"])]
    for event in records(events.tail(MOST_RULES)):
        rule = Rule(event["tokens"], PURPLE, "declared event", event["event"])
        marks.append((rule, f"{place_text(event)}\n"))
    plan = tracking._updates[run].run.plan
    phases = {tokens: ", ".join(filter(None, names)) for tokens, *names in plan.phase_starts}
    if plan.change:
        text = phases.pop(plan.change.tokens, "new plan")
        marks.append((Rule(plan.change.tokens, ORANGE, "change of plan", text), ""))
    for tokens, text in phases.items():
        marks.append((Rule(tokens, GREEN, "start of a phase", text), ""))
    return marks


def _uncrowded(rules: list[Rule], axis: Range) -> list[Rule]:
    """Of rules that are close together, only the first keeps its text."""
    gap = LABEL_GAP * (axis[1] - axis[0])
    placed: list[Rule] = []
    for rule in rules:
        is_crowded = any(other.text and abs(other.x - rule.x) < gap for other in placed)
        placed.append(replace(rule, text="" if is_crowded else _shortened(rule.text)))
    return placed


def _shortened(text: str) -> str:
    if len(text) <= LABEL_LENGTH:
        return text
    return "".join(textwrap.wrap(text, LABEL_LENGTH - 1)[:1]) + "…"


def _issued(tracking: Tracking, run: str) -> pd.DataFrame:
    issued = tracking.fit.issued
    assert issued
    columns = {}
    for name, level in interval_levels().items():
        columns[name] = issued.quantiles[np.abs(ISSUED_LEVELS - level).argmin()]
    return _of(issued.hero.checkpoints.assign(**columns), run).sort_values("tokens")


def _thinned(rows: pd.DataFrame) -> pd.DataFrame:
    """Evenly spaced rows, and any that stands out of its stretch, so that no spike is hidden."""
    if len(rows) <= MOST_DOTS:
        return rows
    stretch = np.arange(len(rows)) * (MOST_DOTS // 2) // len(rows)
    stretches = rows["loss"].groupby(stretch)
    rise = stretches.max() - stretches.median()
    spikes = stretches.idxmax()[rise > 2 * rise.median()]
    return rows.loc[np.union1d(spikes, stretches.tail(1).index)]


def _of(table: pd.DataFrame, run: str) -> pd.DataFrame:
    return table[table["run"].to_numpy() == run]
