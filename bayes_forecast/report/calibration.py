"""A calibration: the constants that were learnt, and the scores with each family left out."""

from bayes_forecast.evaluation.calibration import Calibration
from bayes_forecast.report.backtest import COUNTS, charts_of, figures_table
from bayes_forecast.report.blocks import (
    Answer,
    Block,
    Files,
    Heading,
    Paragraph,
    Report,
    Table,
    charts_among,
)
from bayes_forecast.report.charts import Sheet
from bayes_forecast.report.common import alerts, all_small_print, small_print
from bayes_forecast.sentences import backtest as backtest_sentences
from bayes_forecast.sentences import captions

FILES = Files(
    "calibrate",
    "report.html",
    "calibration.png",
    ("variant.toml", "backtest.csv", "calibration.csv"),
)


def summary(result: Calibration) -> list[Block]:
    return [*_blocks(result), *small_print(result)]


def report(result: Calibration) -> Report:
    scores = result.left_out
    blocks = [*_blocks(result), *all_small_print(result)]
    title = "Each family, forecast with constants learnt without it"
    caption = " ".join(
        [*result.warnings, backtest_sentences.coverage_caption(len(scores.families))]
    )
    figure = Sheet(charts_among(blocks), title, caption, findings=result.findings)
    contents = {
        "variant.toml": result.to_toml(),
        "backtest.csv": scores.table,
        "calibration.csv": scores.calibration,
    }
    return Report("Calibration", blocks, figure, contents, captions.seed_text(scores.seed))


def _blocks(result: Calibration) -> list[Block]:
    scores = result.left_out
    blocks: list[Block] = [
        *map(Answer, result._headline()),
        *alerts(result),
        Table(list(result.constants), result.constants.to_numpy().tolist(), text_columns=3),
        Heading("With each family left out"),
        figures_table(scores.overall, COUNTS),
        *charts_of(scores),
    ]
    if len(scores.families) > 1:
        families = scores.families.sort_values("family", kind="stable")
        blocks.append(figures_table(families, ["family"]))
    return [*blocks, Paragraph(backtest_sentences.READING_A_BACKTEST)]
