"""A diagnosis in the terminal, as a figure, and as the files of its folder."""

from pathlib import Path

from matplotlib.figure import Figure

from bayes_forecast.diagnostics.diagnosis import Diagnosis
from bayes_forecast.intervals import final_sentence, records
from bayes_forecast.notes import problem_texts
from bayes_forecast.report.blocks import Alert, Answer, Block, Bullets, Heading, Paragraph, Table, section
from bayes_forecast.report.common import finding_text, problem_alerts, reproduction
from bayes_forecast.report.diagnosis_charts import exponent_charts, fit_charts, sensitivity_charts
from bayes_forecast.report.figures import figure_of, save_figure
from bayes_forecast.report.page import write_page
from bayes_forecast.report.text import write_csv

# None shares a name with a forecast's files, so both fit in one folder.
FILES = ("diagnosis.html", "diagnosis.png", "ranks.png", "energy.png", "parameters.csv", "rungs.csv", "residuals.csv")
READING = (
    "Look for a run that parts from the others. A pattern that all runs share is no fault: a model with correlated "
    "errors learns it, and carries it to the hero."
)


def summary(diagnosis: Diagnosis) -> list[Block]:
    return _blocks(diagnosis, illustrated=False)


def figure(diagnosis: Diagnosis) -> Figure:
    charts = [*fit_charts(diagnosis), *exponent_charts(diagnosis), *sensitivity_charts(diagnosis)]
    problems = problem_texts(diagnosis.findings)
    caption = " ".join([*problems[:3], f"Model: {diagnosis.fit.model}, bayes-forecast."])
    return figure_of(charts, diagnosis.verdict, caption, columns=3 if len(charts) > 4 else 2)


def write(diagnosis: Diagnosis, folder: Path, command: str | None) -> None:
    from bayes_forecast.report.diagnosis_sampler import write_sampler_plots

    for name in ("parameters", "rungs", "residuals"):
        write_csv(getattr(diagnosis, name), folder / f"{name}.csv")
    save_figure(figure(diagnosis), folder / "diagnosis.png")
    write_sampler_plots(diagnosis.fit, folder)
    blocks = [*_blocks(diagnosis, illustrated=True), *reproduction(diagnosis.fit, command)]
    write_page(f"Diagnosis of the fit to {diagnosis.fit.metric}", blocks, folder / "diagnosis.html")


def _blocks(diagnosis: Diagnosis, *, illustrated: bool) -> list[Block]:
    def said(*topics: str) -> Bullets:
        return Bullets([finding_text(finding) for finding in diagnosis.findings if finding.topic in topics])

    blocks: list[Block] = [Answer(diagnosis.verdict), *problem_alerts(diagnosis.findings)]
    blocks += [*map(Alert, diagnosis.warnings), Heading("Did the sampler work?"), said("sampler")]
    blocks += [Paragraph("The rank and energy plots are in ranks.png and energy.png.")] if illustrated else []
    blocks += [Heading("Does the model fit the ladder?"), said("fit", "rungs", "spikes")]
    blocks += [*fit_charts(diagnosis), Paragraph(READING)] if illustrated else []
    blocks += [Heading("What did the ladder inform?"), said("identification")]
    blocks += exponent_charts(diagnosis) if illustrated else []
    blocks += [_parameter_table(diagnosis, everything=illustrated), Heading("What does the forecast hang on?")]
    blocks += [Paragraph(final_sentence(records(diagnosis.final)[0], diagnosis.fit.metric)), said("sensitivity")]
    blocks += sensitivity_charts(diagnosis) if illustrated else []
    return [*blocks, *section("What was assumed", diagnosis.assumptions)]


def _parameter_table(diagnosis: Diagnosis, *, everything: bool) -> Table:
    """The terminal has room for the heaviest variant alone."""
    table, members = diagnosis.parameters, diagnosis.fit.members
    table = table if everything else table[table["model"] == members[0].name]
    names = ["model", "parameter"] if members[1:] else ["parameter"]
    rows = [
        [
            *(row[name] for name in names),
            f"{row['prior_lower_90']:.3g} to {row['prior_upper_90']:.3g}",
            f"{row['lower_90']:.3g} to {row['upper_90']:.3g}",
            "yes" if row["informed"] else "no",
            f"{row['r_hat']:.3f}",
            f"{row['ess_bulk']:,.0f}",
        ]
        for row in table.to_dict("records")
    ]
    return Table([*names, "prior (90%)", "posterior (90%)", "informed", "R-hat", "ESS"], rows, len(names))
