"""Learn a variant's priors and error sizes from finished ladders, and score it with each family left out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import tomli_w

from bayes_forecast.errors import InputError
from bayes_forecast.evaluation.backtesting import Backtest, read_backtest_cases, score_cases
from bayes_forecast.evaluation.cases import Case
from bayes_forecast.evaluation.hyperpriors import FARTHEST, Emulator, constants_of, learner, moved
from bayes_forecast.fitting import DEFAULT_SEED, LadderSource, check_sampling
from bayes_forecast.intervals import records
from bayes_forecast.model.variants import ModelSource, Variant, load_model
from bayes_forecast.notes import Finding, Note, counted, listed
from bayes_forecast.progress import progress
from bayes_forecast.readers import Columns, Where
from bayes_forecast.results import Result, warns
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
        text = re.sub(r"= \[\n +(.+),\n +(.+),\n\]", r"= [\1, \2]", tomli_w.dumps(settings))
        errors = [
            tomli_w.dumps({name: getattr(self.variant.errors, name)}).strip()
            + (f"  # {field.description}" if field.description else "")
            for name, field in type(self.variant.errors).model_fields.items()
        ]
        head = [
            f"# Written by `bayes-forecast calibrate` from {self._evidence()}.",
            "# A prior is a central 90% `range`, or a pinned `value`. docs/model.md has the equations.",
        ]
        return "\n".join([*head, text, "[errors]", *errors, ""])

    def _evidence(self) -> str:
        row = records(self.left_out.overall)[0]
        return f"{counted(row['cases'], 'case')} in {row['families']} famil{'y' if row['families'] == 1 else 'ies'}"

    def _headline(self) -> list[str]:
        row = records(self.left_out.overall)[0]
        return [
            f"Learnt from {self._evidence()}. With each family left out of the learning, the 90% intervals held "
            f"{row['in_90']:.0f}% of its outcomes, and the median was off by {row['error']:.2f}% "
            f"(score {row['score']:.2f})."
        ]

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

    Parameters
    ----------
    cases, hero_flops
        As for `backtest`: a folder of cases, or one table and the compute from which its runs are heroes.
    model : name, path or Variant
        The starting point. Its constants shrink the learnt ones, so that one case moves them only a little.
    exclude, best, metric, perplexity, columns, where, seed, draws, executor
        As for `backtest`. The last three affect the scores alone, since the learning draws nothing at random.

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
    start, found = (
        load_model(model),
        read_backtest_cases(cases, hero_flops, metric, perplexity, exclude, best, columns, where),
    )
    if folders := [name for name, case in found.items() if not isinstance(case, Case)]:
        raise InputError(
            f"Calibrating needs cases of losses, and {listed(folders)} holds accuracies.",
            "no_cases",
        )
    usable = [case for case in found.values() if isinstance(case, Case)]
    with single_threaded():
        emulators = _emulators(start, usable)
        steps_without = learner(emulators)
        steps = steps_without(None)
        without = {
            name: moved(start, steps_without(name)) for name in {case.family for case in usable}
        }
    variant = moved(start, steps).model_copy(update={"name": NAME})
    scored = score_cases(
        found,
        {NAME: {case.name: without[case.family] for case in usable}},
        0.0,
        seed,
        draws,
        executor,
    )
    far = [
        name
        for each, step in zip(constants_of(start), steps, strict=True)
        if abs(step) >= FARTHEST
        for name in each.names
    ]
    unfinished = Note(
        f"The cases pull {listed(dict.fromkeys(far))} as far as one calibration may move them. Check the new variant "
        "with a backtest, and calibrate again from it if it still misses.",
        "far_from_start",
    )
    remedy = "Do not rely on them for ladders like these. Start from a variant with larger errors, or add cases."
    return Calibration(
        variant=variant,
        constants=_constants(start, variant),
        left_out=scored,
        findings=tuple(
            replace(each, remedy=remedy) if each.code == "low_coverage" else each
            for each in scored.findings
        ),
        warnings=(*scored.warnings, *[unfinished] * bool(far)),
        assumptions=(*_assumptions(start, len(without)), *scored.assumptions),
    )


def _emulators(start: Variant, cases: Sequence[Case]) -> list[Emulator]:
    """Of the cases that suit the variant's law. The scores name the others."""
    emulators, refusals = [], []
    with progress(f"Learning from {counted(len(cases), 'case')}", len(cases)) as advance:
        for case in cases:
            try:
                emulators.append(Emulator.of(start, case))
            except InputError as error:
                refusals.append(InputError(f"{case.name}: {error}", error.code))
                if error.code != "unsuitable_model":
                    raise refusals[-1] from None
            advance(1)
    if not emulators:
        raise refusals[0]
    return emulators


def _constants(start: Variant, learnt: Variant) -> pd.DataFrame:
    rows = {
        f"errors.{name}" if constant.part == "size" else f"priors.{name}": [
            f"{getattr(each.errors, name):g}" if constant.part == "size" else str(each.priors[name])
            for each in (start, learnt)
        ]
        for constant in constants_of(start)
        for name in constant.names
    }
    return pd.DataFrame(
        [(name, *values) for name, values in rows.items()], columns=["constant", "start", "learnt"]
    )


def _assumptions(start: Variant, families: int) -> list[Note]:
    unseen = f"The scores are out of sample only for cases that played no part in making the start, {start.name!r}."
    alone = "With one family, leaving it out leaves nothing to learn from, so the scores are those of the start."
    return [Note(unseen, "selection_bias"), *[Note(alone, "one_family")] * (families == 1)]
