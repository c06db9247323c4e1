"""A tracked run in the terminal, as a figure, and as the files of its folder."""

import textwrap
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError, option
from bayes_forecast.files import refuse_existing
from bayes_forecast.fitting import ISSUED_LEVELS
from bayes_forecast.intervals import Row, interval_levels, loss_text, records
from bayes_forecast.report.blocks import Alert, Answer, Block, Heading, Paragraph, Table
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
    Rule,
    Tip,
    interval_layers,
)
from bayes_forecast.report.common import (
    alerts,
    checkpoint_table,
    checkpoint_tips,
    reproduction,
    small_print,
    span,
    token_ticks,
)
from bayes_forecast.report.figures import Sheet, save_figure
from bayes_forecast.report.ladder import EARLIEST_SHOWN
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import short_label, write_csv
from bayes_forecast.results import cautions
from bayes_forecast.runs.numbers import format_count
from bayes_forecast.sentences.tracking import place_text
from bayes_forecast.tracking.tracking import Tracking, cooled_now, hero_text, run_sentences

FILES = ("forecast.csv", "history.csv", "track.png", "report.html")
MOST_IN_TERMINAL, MOST_IN_REPORT = 10, 200
MOST_RUNS, MOST_DOTS, MOST_RULES = 12, 400, 30
LABEL_LENGTH = 28
LABEL_ROOM = 0.022  # of the axis, between the texts of two rules
WORTH_COOLING = 0.001  # the share of the loss that a cooldown must gain to be mentioned


def check_folder(folder: Path, overwrite: bool) -> None:
    """Earlier tracking is replaced unasked; a forecast as issued never is."""
    if (folder / "fit.nc").exists() or (folder / "forecast.png").exists():
        raise InputError(
            f"{folder} holds a forecast as issued, which `track` never replaces. Give {option('out')} its own folder.",
            "holds_a_forecast",
        )
    if not (folder / "track.png").exists() and not overwrite:
        refuse_existing([folder / name for name in FILES])


def summary(tracking: Tracking) -> list[Block]:
    ahead = _ahead(tracking)
    ahead = ahead.drop(columns=ahead.filter(like="cooled_").columns)
    along = (
        [checkpoint_table(ahead, 5)]
        if len(ahead) > len(tracking.final) and len(tracking.final) <= 3
        else []
    )
    return [
        *answer(tracking),
        *along,
        *_details(tracking, MOST_IN_TERMINAL),
        *small_print(tracking),
    ]


def figure(tracking: Tracking, charts: list[Chart] | None = None) -> Sheet:
    standing, final = records(tracking.standing)[0], records(tracking.final)[0]
    raised, said, _ = run_sentences(tracking, final["run"])
    title = f"{final['run']} ({hero_text(tracking, final['run'])})"
    if len(tracking.final) > 1:
        title = f"{tracking.fit.metric} of {len(tracking.final)} runs: {tracking.status}"
    elif standing["standing"] == "failed" or any(
        note.code == "run_failed" for note in tracking.warnings
    ):
        title = f"{raised.pop(0)} {title}" if raised else f"{title} has failed"
    else:
        title += (
            f": {'open alarm' if raised else 'ended ' * standing['ended'] + standing['standing']}"
        )
        if not standing["ended"]:
            title += f". Final {short_label(tracking.fit.metric)} {loss_text(final['median'])}"
            title += f", 90% interval {span(final)}" + (
                f", on {final['date'][:10]}" if final.get("date") else ""
            )
    caption = " ".join([*raised[:2], *said, *cautions(tracking)[:1]])
    return Sheet(
        (charts or tracking_charts(tracking))[:6], title, caption, findings=tracking.findings
    )


def write(tracking: Tracking, folder: Path, command: str | None) -> None:
    write_csv(tracking.table, folder / "forecast.csv")
    write_csv(tracking.history, folder / "history.csv")
    charts = tracking_charts(tracking)
    save_figure(figure(tracking, charts), folder / "track.png")
    blocks = [*answer(tracking), *charts, *_details(tracking, MOST_IN_REPORT)]
    if len(ahead := _ahead(tracking)):
        blocks += [Heading("At each checkpoint to come"), checkpoint_table(ahead, MOST_IN_REPORT)]
    blocks += [*small_print(tracking), *reproduction(tracking.fit, command)]
    write_page(f"Tracking {tracking.fit.metric}", blocks, folder / "report.html")


def answer(tracking: Tracking) -> list[Block]:
    blocks: list[Block] = []
    tables = (tracking.standing, tracking.final, tracking.final_without_offsets)
    for standing, final, real in zip(*map(records, tables), strict=True):
        raised, said, end = run_sentences(tracking, final["run"])
        if final != real:
            end.append(
                f"Without the declared changes of measurement, the final {tracking.fit.metric} is "
                f"{loss_text(real['median'])} ({span(real)})."
            )
        first, *others = (
            [*raised, " ".join([*said, *_verdict(standing)])]
            if raised
            else [*said, *_verdict(standing)]
        )
        blocks += [Answer(first), *map(Alert, others[:-1] if raised else [])]
        paragraphs = [others[-1:] if raised else others, end, _cooldown(tracking, standing)]
        blocks += [Paragraph(" ".join(part)) for part in paragraphs if part]
    return [*blocks, *alerts(tracking)]


def _cooldown(tracking: Tracking, standing: Row) -> list[str]:
    if standing["ended"] or standing["standing"] not in ("ahead", "on track", "behind"):
        return []
    cooled = cooled_now(tracking, standing["run"])
    if not cooled or cooled["cooled_median"] > (1 - WORTH_COOLING) * (
        standing["loss"] + standing["offset"]
    ):
        return []
    where = f"{loss_text(cooled['cooled_median'])} ({span(cooled, '90', 'cooled_')})"
    return [f"If it were cooled down now, over a tenth more tokens, it would end at {where}."]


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
    title = (
        "Alarms"
        if len(alarms) <= most
        else f"The latest {most} of {len(alarms):,} alarms (--json has all)"
    )
    return [
        Heading(title),
        Table([*names, "kind", "status", "began at", "size"], cells, len(names) + 2),
    ]


def size_text(size: float | None) -> str:
    return "" if size is None else f"{size:+.2g}"


def _verdict(standing: Row) -> list[str]:
    said = []
    if (factor := standing["compute_factor"]) is not None and abs(factor - 1) > 0.005:
        change = (
            f"{factor:.1f} times the"
            if factor >= 2
            else f"{abs(factor - 1):.0%} {'more' if factor > 1 else 'less'}"
        )
        said.append(f"That gap is equivalent to training with {change} compute.")
    if standing["error"] is not None:
        which = "median for the new plan" if standing["issued_median"] is None else "issued median"
        said.append(
            f"The {which} was {abs(standing['error']):.2f}% too {'high' if standing['error'] > 0 else 'low'}. "
            f"The 90% intervals held {standing['in_90']:.0f}% of the evaluations, and the 50% intervals "
            f"{standing['in_50']:.0f}%."
        )
    return said


def _details(tracking: Tracking, most: int) -> list[Block]:
    blocks = alarm_blocks(tracking.alarms, most)
    events = (
        tracking.events
        if most > MOST_IN_TERMINAL
        else tracking.events[tracking.events["kind"] != "note"]
    )
    if len(events):
        names = ["run"] * (len(tracking.final) > 1) + ["event", "kind"]
        cells = [
            [*(row[name] for name in names), f"{row['step']:,}", _event_size(row)]
            for row in records(events)
        ]
        blocks += [
            Heading("Declared events"),
            Table([*names, "step", "size (90% interval)"], cells, len(names)),
        ]
    if len(tracking.history) > 1 and len(tracking.final) <= 3:
        blocks += [
            Heading("How the forecast of the end has moved"),
            checkpoint_table(tracking.history, 5),
        ]
    return blocks


def _event_size(event: Row) -> str:
    if event["status"] != "estimated":
        return "" if event["status"] == "noted" else event["status"]
    text = f"{event['median']:+.3f} ({event['lower_90']:+.3f} to {event['upper_90']:+.3f})"
    text += (
        f", over {event['onset_evaluations']} evaluations" if event["onset_evaluations"] > 1 else ""
    )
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
    seen, issued, end = (
        _of(tracking.evaluations, run),
        _issued(tracking, run),
        _of(tracking.final, run),
    )
    reached, total = seen["tokens"].to_numpy().max(initial=0), end["tokens"].iloc[0]
    left = min(EARLIEST_SHOWN * total, reached / 2 or np.inf)
    seen, issued = (
        seen[np.isfinite(seen["loss"]) & (seen["tokens"] >= left)],
        issued[issued["tokens"] >= left],
    )
    ahead = _of(tracking.outlook, run)
    ahead = ahead[ahead["tokens"] >= left]

    layers: list[Layer] = [
        Band(issued["tokens"], issued["lower_90"], issued["upper_90"], GREY, 0.2, "as issued, 90%")
    ]
    layers.append(
        Line(issued["tokens"], issued["median"], GREY, 1.3, dashed=True, label="as issued, median")
    )
    tips = []
    if not _of(tracking.standing, run)["ended"].iloc[0]:
        layers += interval_layers(ahead["tokens"], ahead, BLUE, "updated median")
        tips += checkpoint_tips(ahead["tokens"], ahead)
    if len(dots := _thinned(seen)):
        layers.append(
            Dots(dots["tokens"], dots["loss"], INK, 3.5 if len(dots) < 150 else 2.2, "logged")
        )
        tips += [
            Tip(row["tokens"], row["loss"], f"{place_text(row)}\n{loss_text(row['loss'])}")
            for row in records(dots)
        ]

    # A diverged run would flatten everything else, so the range follows the forecasts and the usual evaluations.
    bands = np.concatenate(
        [part[["lower_90", "upper_90"]].to_numpy(float).ravel() for part in (issued, ahead)]
    )
    values = np.r_[bands, dots["loss"][dots["loss"] < 1.15 * bands.max()]]
    margin = 0.04 * np.ptp(values)
    low, high = values.min() - margin, values.max() + margin
    rules, rule_tips = _rules(
        tracking, run, high - margin, left, max(total, issued["tokens"].max())
    )
    return Chart(
        run if len(tracking.final) > 1 else "The log against the forecast",
        "tokens",
        tracking.fit.metric,
        layers + rules,
        tips + rule_tips,
        x_text=_ticks(tracking, run),
        y_range=(low, high),
    )


def history_chart(tracking: Tracking, run: str) -> Chart:
    history, issued = _of(tracking.history, run), _issued(tracking, run).tail(1)
    layers = interval_layers(history["tokens"], history, BLUE, "median")
    plan = tracking._updates[run].run.plan
    if not plan.change and np.isclose(issued["tokens"].iloc[0], plan.total, rtol=0.01):
        layers += [
            Band(
                [0], issued["lower_90"], issued["upper_90"], GREY, 0.35, "as issued, 90%", bars=True
            )
        ]
        layers += [Dots([0], issued["median"], GREY, label="as issued, median")]
    tips = [
        Tip(
            row["tokens"],
            row["median"],
            f"after {place_text(row)}\nmedian {loss_text(row['median'])}\n90%: {span(row)}",
        )
        for row in records(history)
    ]
    label = f"final {tracking.fit.metric}"
    label += (
        ", without measurement offsets" if (tracking.events["kind"] == "measurement").any() else ""
    )
    return Chart(
        "How the forecast of the end has moved",
        "tokens seen",
        label,
        layers,
        tips,
        x_text=format_count,
    )


def _ticks(tracking: Tracking, run: str) -> Callable[[float], str]:
    known = pd.concat([_of(tracking.history, run), _of(tracking.outlook, run)])
    return token_ticks(known.dropna(axis=1))


def _rules(
    tracking: Tracking, run: str, height: float, left: float, right: float
) -> tuple[list[Layer], list[Tip]]:
    """Where several are close together, the first in this order has its text on the plot; the tips have all."""
    events, alarms, plan = (
        _of(tracking.events, run),
        _of(tracking.alarms, run),
        tracking._updates[run].run.plan,
    )
    marks = [
        (
            Rule(row["tokens"], RED, "alarm", f"{row['kind']}, {row['status']}"),
            f"{place_text(row)}\n{row['metric']}: ",
        )
        for row in records(alarms.tail(MOST_RULES))[::-1]
    ]
    marks += [
        (Rule(row["tokens"], PURPLE, "declared event", row["event"]), f"{place_text(row)}\n")
        for row in records(events[events["status"].isin(["estimated", "to come"])].tail(MOST_RULES))
    ]
    starts = {tokens: ", ".join(filter(None, names)) for tokens, *names in plan.phase_starts}
    if plan.change:
        marks.append(
            (
                Rule(
                    plan.change.tokens,
                    ORANGE,
                    "change of plan",
                    starts.pop(plan.change.tokens, "new plan"),
                ),
                "",
            )
        )
    marks += [
        (Rule(tokens, GREEN, "start of a phase", text), "") for tokens, text in starts.items()
    ]
    marks = [(rule, where) for rule, where in marks if rule.x >= left]
    rules: list[Rule] = []
    for rule, _ in marks:
        is_crowded = any(
            other.text and abs(other.x - rule.x) < LABEL_ROOM * (right - left) for other in rules
        )
        rules.append(replace(rule, text="" if is_crowded else _shortened(rule.text)))
    return [*rules], [Tip(rule.x, height, where + rule.text) for rule, where in marks]


def _shortened(text: str) -> str:
    return (
        text
        if len(text) <= LABEL_LENGTH
        else "".join(textwrap.wrap(text, LABEL_LENGTH - 1)[:1]) + "…"
    )


def _issued(tracking: Tracking, run: str) -> pd.DataFrame:
    issued = tracking.fit.issued
    assert issued
    columns = {
        name: issued.quantiles[np.abs(ISSUED_LEVELS - level).argmin()]
        for name, level in interval_levels().items()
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
    return table if (own := table["run"].to_numpy() == run).all() else table[own]
