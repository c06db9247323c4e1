"""A sign-off: the answers on the first screen, and then each part's figures and tables."""

from dataclasses import replace

from bayes_forecast.notes import is_routine
from bayes_forecast.report import accuracy, allocation, diagnosis, forecast, tables, tuning
from bayes_forecast.report.blocks import (
    Block,
    Bullets,
    Code,
    Files,
    Heading,
    Paragraph,
    Replies,
    Report,
    Table,
    section,
)
from bayes_forecast.report.common import problem_alerts, provenance
from bayes_forecast.sentences import captions
from bayes_forecast.sentences.signoff import PREREGISTER
from bayes_forecast.signing_off import Signoff

FILES = Files("signoff", page="signoff.html", figure=None, others=("fit.nc",))
CHECKPOINTS_SHOWN = 10


def summary(signoff: Signoff) -> list[Block]:
    assumptions = [note for note in signoff.forecast.assumptions if not is_routine(note)]
    return [
        Heading(signoff._title),
        *first_screen(signoff),
        *section("Warnings", _other_warnings(signoff)),
        *section("What was assumed", assumptions),
    ]


def report(signoff: Signoff, remark: str = "") -> Report:
    fit = signoff.forecast.fit
    figure = replace(forecast.report(signoff.forecast).figure, findings=signoff.findings)
    blocks = first_screen(signoff)
    if remark:
        blocks.append(Paragraph(remark))
    blocks += [
        Heading("The loss"),
        *figure.charts,
        tables.checkpoint_table(forecast.shown(signoff.forecast), CHECKPOINTS_SHOWN),
    ]
    if signoff.accuracy:
        charts = accuracy.report(signoff.accuracy).figure.charts
        scores = _first_table(accuracy.summary(signoff.accuracy))
        blocks += [Heading("Benchmark scores"), scores, *charts]
    if signoff.allocation:
        charts = allocation.report(signoff.allocation).figure.charts
        best = _first_table(allocation.summary(signoff.allocation))
        blocks += [Heading("Size and tokens"), *charts, best]
    if signoff.tuning:
        charts = tuning.optimum_charts(signoff.tuning, signoff._final["run"])
        blocks += [Heading("Learning rate and batch"), *charts, tuning.costs_table(signoff.tuning)]
    checks = [captions.finding_text(each) for each in signoff.findings if each.level != "problem"]
    blocks += [
        *section("Warnings", _other_warnings(signoff)),
        *section("What was assumed", signoff.assumptions),
        *section("Diagnostics", checks),
        *diagnosis.report(signoff.diagnosis).figure.charts,
        Heading("The fitted law"),
        Code(repr(fit.law)),
        Paragraph(PREREGISTER),
    ]
    return Report(signoff._title, blocks, figure, {"fit.nc": fit}, provenance(fit))


def first_screen(signoff: Signoff) -> list[Block]:
    return [
        *problem_alerts(signoff.findings),
        Replies(list(signoff._replies.values())),
        Heading("The three largest risks"),
        Bullets(signoff.risks),
    ]


def _other_warnings(signoff: Signoff) -> list[str]:
    return [warning for warning in signoff.warnings if warning not in signoff.risks]


def _first_table(blocks: list[Block]) -> Table:
    return next(block for block in blocks if isinstance(block, Table))
