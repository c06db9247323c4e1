"""Learn a variant's constants from finished ladders, and score it with each family left out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import tomli_w

from bayes_forecast.errors import InputError
from bayes_forecast.evaluation.backtesting import Backtest, read_backtest_cases, score_cases
from bayes_forecast.evaluation.cases import Case, cuts_of
from bayes_forecast.evaluation.hyperpriors import (
    FARTHEST,
    Emulator,
    constants_of,
    learn,
    moved,
    scored_rows,
)
from bayes_forecast.fitting import LadderSource, check_sampling
from bayes_forecast.inference import DEFAULT_SEED
from bayes_forecast.intervals import records
from bayes_forecast.model.error_model import ErrorSettings
from bayes_forecast.model.variants import ModelSource, Variant, load_model
from bayes_forecast.notes import Finding, Note, counted, listed
from bayes_forecast.progress import progress
from bayes_forecast.readers import Columns, Where
from bayes_forecast.results import Result, warns
from bayes_forecast.sentences import calibration as sentences
from bayes_forecast.threads import single_threaded

NAME = "calibrated"


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Result):
    """A variant whose constants were learnt from finished ladders. docs/model.md has the method.

    Attributes
    ----------
    variant : Variant
        Learnt from every family. Give it to `fit` as `model`.
    constants : pandas.DataFrame
        Each `constant` that could move, at the `start` and as `learnt`.
    left_out : Backtest
        Every family, forecast with the constants learnt without it.
    variants_without : mapping of str to Variant
        By family, the variant that was learnt without it.

    Examples
    --------
    >>> result = bf.calibrate("ladder.csv", hero_flops=1e21)
    >>> result.variant.law
    'whole-curve'
    """

    _presenter = "calibration"
    variant: Variant
    constants: pd.DataFrame
    left_out: Backtest
    variants_without: Mapping[str, Variant]
    findings: tuple[Finding, ...]
    warnings: tuple[Note, ...]
    assumptions: tuple[Note, ...]

    def to_toml(self) -> str:
        """The text of the variant file.

        Returns
        -------
        str

        Examples
        --------
        >>> "[errors]" in bf.calibrate("ladder.csv", hero_flops=1e21).to_toml()
        True
        """
        settings = self.variant.model_dump(
            exclude={"name", "errors"}, exclude_none=True, exclude_defaults=True
        )
        # tomli-w puts each end of a range on a line of its own.
        priors = re.sub(r"= \[\n +(.+),\n +(.+),\n\]", r"= [\1, \2]", tomli_w.dumps(settings))
        lines = [*sentences.file_header(records(self.left_out.overall)[0]), priors, "[errors]"]
        for name, field in ErrorSettings.model_fields.items():
            line = tomli_w.dumps({name: getattr(self.variant.errors, name)}).strip()
            lines.append(f"{line}  # {field.description}" if field.description else line)
        return "\n".join(lines) + "\n"

    def _headline(self) -> list[str]:
        return [sentences.headline(records(self.left_out.overall)[0])]

    def _answer(self) -> dict[str, object]:
        variant = self.variant.model_dump(exclude_none=True)
        return {
            "variant": variant,
            "constants": records(self.constants),
            "left_out": self.left_out._answer(),
        }


@warns
def calibrate(
    cases: LadderSource | Sequence[str | Path],
    *,
    hero_flops: float | str | None = None,
    model: ModelSource = "default",
    exclude: Iterable[str] = (),
    best: bool = False,
    metric: str | None = None,
    perplexity: bool = False,
    columns: Columns = None,
    where: Where = None,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
    executor: Executor | None = None,
) -> Calibration:
    """Learn priors and error sizes from ladders whose heroes have finished.

    Each ladder teaches as it is, from its smaller rungs alone, and by forecasting its largest size.

    Parameters
    ----------
    cases, hero_flops
        As for `backtest`: a folder of cases, or one table and the compute from which its runs are
        heroes.
    model : name, path or Variant
        The start. The learnt constants shrink towards it, so that one case moves them little.
    exclude, best, metric, perplexity, columns, where, seed, draws, executor
        As for `backtest`. The last three affect the scores alone, since the learning draws nothing
        at random.

    Returns
    -------
    Calibration

    Examples
    --------
    >>> mine = bf.calibrate("ladder.csv", hero_flops=1e21).variant
    >>> bool(0.5 < mine.errors.law / bf.load_model().errors.law < 2)
    True
    """
    check_sampling(seed, draws)
    start = load_model(model)
    found = read_backtest_cases(
        cases, hero_flops, metric, perplexity, exclude, best, columns, where
    )
    of_losses = {name: case for name, case in found.items() if isinstance(case, Case)}
    if len(of_losses) < len(found):
        others = listed(name for name in found if name not in of_losses)
        raise InputError(
            f"Calibrating needs cases of losses, and {others} holds accuracies.", "no_cases"
        )

    with single_threaded():
        emulators = emulate(start, list(of_losses.values()))
        steps = learn(emulators)
        families = dict.fromkeys(case.family for case in of_losses.values())
        without = {family: moved(start, learn(emulators, family)) for family in families}
    variant = moved(start, steps).model_copy(update={"name": NAME})
    by_case = {name: without[case.family] for name, case in of_losses.items()}
    scored = score_cases(found, {NAME: by_case}, 0.0, seed, draws, executor)

    findings = []
    for finding in scored.findings:
        if finding.code == "low_coverage":
            finding = replace(finding, remedy=sentences.LOW_COVERAGE_REMEDY)
        findings.append(finding)
    at_limit: list[str] = []
    for constant, step in zip(constants_of(start), steps, strict=True):
        if abs(step) >= FARTHEST:
            at_limit += constant.names
    warnings = list(scored.warnings)
    if at_limit:
        warnings.append(sentences.far_from_start(dict.fromkeys(at_limit)))
    assumptions = [sentences.selection_bias(start.name)]
    if len(families) == 1:
        assumptions.append(sentences.ONE_FAMILY)
    return Calibration(
        variant=variant,
        constants=_constants(start, variant),
        left_out=scored,
        variants_without=without,
        findings=tuple(findings),
        warnings=tuple(warnings),
        assumptions=(*assumptions, *scored.assumptions),
    )


def emulate(start: Variant, cases: Sequence[Case]) -> list[Emulator]:
    """Emulate every cut of the cases that suit the variant's law. The scores name the others."""
    emulators = []
    unsuitable = []
    with progress(f"Learning from {counted(len(cases), 'case')}", len(cases)) as advance:
        for case in cases:
            try:
                emulators += _emulate_cuts(start, case)
            except InputError as error:
                refusal = InputError(f"{case.name}: {error}", error.code)
                if error.code != "unsuitable_model":
                    raise refusal from None
                unsuitable.append(refusal)
            advance(1)
    if not emulators:
        raise unsuitable[0]
    return emulators


def _emulate_cuts(start: Variant, case: Case) -> list[Emulator]:
    if not len(scored_rows(case)):
        raise InputError(
            "Its heroes have no loss past the first tenth of their run.", "no_outcomes"
        )
    emulators = []
    for name, cut in cuts_of(case).items():
        try:
            if len(scored_rows(cut)):
                emulators.append(Emulator.of(start, cut, name))
        except InputError:
            # What is left of a sound ladder may be too little to fit, and then teaches nothing.
            if name == "all":
                raise
    return emulators


def _constants(start: Variant, learnt: Variant) -> pd.DataFrame:
    rows = {}
    for constant in constants_of(start):
        for name in constant.names:
            if constant.part == "size":
                sizes = (getattr(start.errors, name), getattr(learnt.errors, name))
                rows[f"errors.{name}"] = [f"{size:g}" for size in sizes]
            else:
                rows[f"priors.{name}"] = [str(start.priors[name]), str(learnt.priors[name])]
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["start", "learnt"])
    return table.rename_axis("constant").reset_index()
