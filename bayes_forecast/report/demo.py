"""The demo: a forecast with the outcome and Marin's own forecast drawn over it."""

from dataclasses import replace

import pandas as pd

from bayes_forecast.demo import Demo
from bayes_forecast.formatting import loss_text
from bayes_forecast.intervals import records
from bayes_forecast.report import forecast, signoff, tables
from bayes_forecast.report.blocks import Block, Bullets, Heading, Paragraph, Report
from bayes_forecast.report.charts import INK, ORANGE, Chart, Dots, Line
from bayes_forecast.report.common import past_the_start
from bayes_forecast.sentences import demo as say

FILES = replace(forecast.FILES, others=(*forecast.FILES.others, "signoff.html"))
HISTORY_ROWS = 6


def summary(demo: Demo) -> list[Block]:
    finals = [what_if.final.assign(change=name) for name, what_if in demo.what_ifs.items()]
    warnings = [note for what_if in demo.what_ifs.values() for note in what_if.warnings]
    history = demo.tracking.history
    measured = demo.outcome["loss"].iloc[-1]
    return [
        Heading(demo.signoff._title),
        *signoff.first_screen(demo.signoff),
        Heading("What if it had"),
        tables.interval_table(
            pd.concat(finals), [tables.text("change", "")], median="final median", widths=["90"]
        ),
        Bullets(warnings),
        Paragraph(say.target(demo.target.loss, demo.target.final["probability"].item())),
        Heading("What the hero then did"),
        Paragraph(_outcome(demo)),
        Heading("Tracking it: the final loss, as forecast after the hero's evaluation at"),
        tables.checkpoint_table(history, HISTORY_ROWS),
        Paragraph(say.tracked(measured, records(history)[-1], demo.tracking.status)),
    ]


def report(demo: Demo) -> Report:
    page = signoff.report(demo.signoff, remark=say.HINDSIGHT)
    whole = forecast.report_with(demo.forecast, _charts(demo), _outcome(demo))
    return replace(whole, contents={**whole.contents, "signoff.html": page})


def _outcome(demo: Demo) -> str:
    return say.outcome(records(demo.outcome)[-1], demo.published["predicted_loss"].iloc[-1])


def _charts(demo: Demo) -> list[Chart]:
    from_ladder, along = forecast.forecast_charts(demo.forecast)
    seen = past_the_start(demo.outcome)
    flops = seen["progress"] * demo.forecast.hero.flops.item()
    by_flops = Dots(flops, seen["loss"], INK, 2.5, "measured")
    label = f"measured, ending at {loss_text(seen['loss'].iloc[-1])}"
    by_tokens = Dots(seen["tokens"], seen["loss"], INK, 3.5, label)
    published = demo.published["predicted_loss"]
    label = f"Marin's own forecast, ending at {loss_text(published.iloc[-1])}"
    marins_own = Line(demo.published["tokens"], published, ORANGE, 1.6, dashed=True, label=label)
    return [
        replace(from_ladder, layers=[*from_ladder.layers, by_flops]),
        replace(along, layers=[*along.layers, marins_own, by_tokens]),
    ]
