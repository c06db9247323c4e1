"""A calibration: the constants that were learnt, and the scores with each family left out."""

from pathlib import Path

from bayes_forecast.errors import InputError
from bayes_forecast.evaluation.calibration import Calibration
from bayes_forecast.files import refuse_existing
from bayes_forecast.report.backtest import READING, charts_of, figures_table
from bayes_forecast.report.blocks import Answer, Block, Code, Heading, Paragraph, Table
from bayes_forecast.report.common import alerts, small_print
from bayes_forecast.report.figures import Sheet, save_figure
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import write_csv

FILES = ("variant.toml", "backtest.csv", "calibration.csv", "calibration.png", "report.html")


def summary(result: Calibration) -> list[Block]:
    scores = result.left_out
    return [
        *map(Answer, result._headline()),
        *alerts(result),
        Table(list(result.constants), result.constants.to_numpy().tolist(), text_columns=3),
        Heading("With each family left out"),
        figures_table(scores.overall, ["cases", "families"]),
        *charts_of(scores),
        *([figures_table(scores.families, ["family"])] if len(scores.families) > 1 else []),
        Paragraph(READING),
        *small_print(result),
    ]


def figure(result: Calibration) -> Sheet:
    families = len(result.left_out.families)
    caption = (
        f"Intervals are pointwise. Coverage is the mean over families ({families}). bayes-forecast."
    )
    title = "Each family, forecast with constants learnt without it"
    return Sheet(
        charts_of(result.left_out),
        title,
        " ".join([*result.warnings, caption]),
        findings=result.findings,
    )


def check_folder(folder: Path, overwrite: bool) -> None:
    if folder.suffix == ".toml":
        raise InputError(
            f"{folder} would be a folder. For the variant file alone, write to_toml().",
            "not_a_folder",
        )
    refuse_existing([] if overwrite else [folder / name for name in FILES])


def write(result: Calibration, folder: Path, command: str | None) -> None:
    (folder / "variant.toml").write_text(result.to_toml(), encoding="utf-8")
    write_csv(result.left_out.table, folder / "backtest.csv")
    write_csv(result.left_out.calibration, folder / "calibration.csv")
    save_figure(figure(result), folder / "calibration.png")
    repeat: list[Block] = [Heading("How to reproduce it"), *([Code(command)] if command else [])]
    blocks = [*summary(result), *repeat, Paragraph(f"Seed {result.left_out.seed}.")]
    write_page("Calibration", blocks, folder / "report.html")
