"""The demo: a forecast with the outcome and Marin's own forecast drawn over it."""

from dataclasses import replace
from pathlib import Path

from bayes_forecast.demo import Demo
from bayes_forecast.intervals import Row, loss_text, records
from bayes_forecast.report import forecast
from bayes_forecast.report.blocks import Block, Bullets, Heading, Paragraph, Table
from bayes_forecast.report.charts import INK, ORANGE, Chart, Dots, Line
from bayes_forecast.report.common import checkpoint_table, small_print, span
from bayes_forecast.report.figures import Sheet
from bayes_forecast.report.forecast import forecast_charts
from bayes_forecast.report.ladder import past_the_start

FILES = forecast.FILES
CAVEATS = (
    "This is hindsight: the default priors were learnt from this case among others, and the dates use the run's real "
    "pace. Besides its planned midtraining, the hero changed its data mix at step 108,000 and grew its context twice, "
    "which the ladder did not do. Its final 1.982 is a re-evaluation at the ladder's 4K context, where the log has "
    "1.960 at a longer one; both come from a third party quoting Marin's logs "
    "(github.com/mindscanlabs/NAI-track-record). Data: the Marin community."
)


def summary(demo: Demo) -> list[Block]:
    blocks = [*forecast.answer(demo.forecast), checkpoint_table(forecast.shown(demo.forecast), 8)]
    finals = {name: records(each.final)[0] for name, each in demo.what_ifs.items()}
    cells = [[name, loss_text(row["median"]), span(row)] for name, row in finals.items()]
    blocks += [Heading("What if it had"), Table(["", "final median", "90% interval"], cells, 1)]
    blocks += [Bullets([note for each in demo.what_ifs.values() for note in each.warnings])]
    chance = demo.target.final["probability"].item()
    blocks += [
        Paragraph(
            f"As planned, it ends at {demo.target.loss:g} or less with probability {chance:.0%}."
        )
    ]
    blocks += [
        Heading("What the hero then did"),
        Paragraph(_remark(demo)),
        *small_print(demo.forecast),
    ]
    blocks += [Heading("Tracking it: the final loss, as forecast after the hero's evaluation at")]
    last = records(demo.voyage.history)[-1]
    check = (
        "These take out the estimated effect of evaluating at longer contexts, as the log does from 66% on. "
        f"The re-evaluation at 4K is {_where(demo, last)} of the last row. "
        f"The tracked run's status is {demo.voyage.status}; its report has the alarms."
    )
    return [*blocks, checkpoint_table(demo.voyage.history, 6), Paragraph(check)]


def figure(demo: Demo) -> Sheet:
    return forecast.forecast_figure(demo.forecast, _charts(demo), _remark(demo))


def write(demo: Demo, folder: Path, command: str | None) -> None:
    forecast.write_forecast(demo.forecast, folder, command, _charts(demo), _remark(demo))


def _remark(demo: Demo) -> str:
    last = records(demo.outcome)[-1]
    marin = loss_text(demo.published["predicted_loss"].iloc[-1])
    return f"It ended at {loss_text(last['loss'])}, {_where(demo, last)}; Marin had forecast {marin}. {CAVEATS}"


def _where(demo: Demo, interval: Row) -> str:
    inside = interval["lower_90"] <= demo.outcome["loss"].iloc[-1] <= interval["upper_90"]
    return f"{'inside' if inside else 'outside'} the 90% interval"


def _charts(demo: Demo) -> list[Chart]:
    ladder, hero = forecast_charts(demo.forecast)
    seen, published = past_the_start(demo.outcome), demo.published
    flops = seen["progress"] * demo.forecast.hero.flops.iloc[0]
    label = f"Marin's own forecast, ending at {loss_text(published['predicted_loss'].iloc[-1])}"
    marin = Line(
        published["tokens"], published["predicted_loss"], ORANGE, 1.6, dashed=True, label=label
    )
    measured = Dots(
        seen["tokens"],
        seen["loss"],
        INK,
        3.5,
        f"measured, ending at {loss_text(seen['loss'].iloc[-1])}",
    )
    return [
        replace(ladder, layers=[*ladder.layers, Dots(flops, seen["loss"], INK, 2.5, "measured")]),
        replace(hero, layers=[*hero.layers, marin, measured]),
    ]
