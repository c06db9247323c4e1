"""The schema of ladder.toml. Files outlive releases: add optional keys, and never change what one means."""

import difflib
import tomllib
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from bayes_forecast.errors import InputError
from bayes_forecast.readers.limits import check_run_count, too_deep
from bayes_forecast.readers.names import PLAN_ROLES, listing, tidy_text
from bayes_forecast.readers.plans import out_of_range, parse_schedule
from bayes_forecast.readers.sources.extras import without_credentials
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Plan
from bayes_forecast.runs.numbers import parse_number

FORMAT = 1
FILL_IN = "FILL IN"
_SAME_LENGTHS = (("total_tokens", "total_steps"), ("warmup_tokens", "warmup_steps"))


def _number(value: object, info: ValidationInfo) -> float:
    number = parse_number(str(value))
    role = {"from_step": "step", "tokens": "batch_tokens"}.get(info.field_name or "", info.field_name or "")
    if problem := out_of_range(role, np.array([number])):
        raise ValueError(problem[1])
    return number


Number = Annotated[float, BeforeValidator(_number)]
Name = Annotated[str, AfterValidator(tidy_text)]
_ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Texts = Annotated[list[str], _ONE_OR_MORE]
Names = Annotated[list[Name], _ONE_OR_MORE]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Stage(_Strict):
    from_step: Number
    tokens: Number


def _stages(value: object, info: ValidationInfo) -> object:
    return value if isinstance(value, list) else [{"from_step": 0, "tokens": _number(value, info)}]


class Settings(_Strict):
    """What `[defaults]`, each run and the hero may say."""

    source: Texts | None = Field(default=None, min_length=1)
    select: Names | None = Field(default=None, min_length=1)
    metric: str | None = None
    step_key: str | None = None
    tokens_key: str | None = None
    first_step: int | None = Field(default=None, ge=0, le=1)
    params: Number | None = None
    total_params: Number | None = None
    total_tokens: Number | None = None
    total_steps: Number | None = None
    total_flops: Number | None = None
    batch_tokens: Annotated[list[Stage], BeforeValidator(_stages), Field(min_length=1)] | None = None
    sequence_length: Number | None = None
    schedule: Annotated[str, BeforeValidator(lambda value: parse_schedule(str(value)))] | None = None
    warmup_tokens: Number | None = None
    warmup_steps: Number | None = None
    final_lr_fraction: Number | None = None
    decay_fraction: Number | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for pair in _SAME_LENGTHS:
            if set(pair) <= self.model_fields_set:
                raise ValueError(f"give {pair[0]} or {pair[1]}, not both.")
        starts = [stage.from_step for stage in self.batch_tokens or ()]
        if (starts and starts[0] > 1) or any(early >= late for early, late in pairwise(starts)):
            raise ValueError("the stages of batch_tokens must start at from_step = 0 and be in order.")
        return self

    def over(self, defaults: "Settings") -> Self:
        given = set(self.model_fields_set)
        given.update(key for pair in _SAME_LENGTHS if self.model_fields_set & set(pair) for key in pair)
        return self.model_copy(update={key: getattr(defaults, key) for key in defaults.model_fields_set - given})

    def plan(self) -> Plan:
        plan = {key: value for key in (*PLAN_ROLES, "first_step") if (value := getattr(self, key)) is not None}
        if self.batch_tokens:
            plan["batch_ramp"] = [(stage.from_step, stage.tokens) for stage in self.batch_tokens]
            plan["batch_tokens"] = self.batch_tokens[-1].tokens
        return plan


class RunEntry(Settings):
    name: Name = Field(min_length=1)


class HeroEntry(Settings):
    name: Name = Field(default="hero", min_length=1)
    plan_file: str | None = None


class LadderFile(_Strict):
    format: int = Field(default=FORMAT, ge=1, strict=True)
    metric: str | None = None
    perplexity: bool = False
    defaults: Settings = Settings()
    runs: list[RunEntry] = []
    hero: HeroEntry | None = None


def read_ladder_file(path: Path) -> LadderFile:
    try:
        document = tomllib.loads(TextFile(path).whole())
    except tomllib.TOMLDecodeError as problem:
        raise InputError(
            f'{path} is not valid TOML: {problem}. Text and counts such as "61M" need straight quotes, and '
            "Windows paths need 'single' ones."
        ) from None
    except RecursionError:
        raise too_deep(str(path)) from None
    if type(version := document.get("format")) is int and version > FORMAT:
        raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade it.")
    if isinstance(document.get("runs"), list):
        check_run_count(str(path), len(document["runs"]))
    _refuse_unfilled(path, document)
    try:
        parsed = LadderFile.model_validate(document)
    except ValidationError as problem:
        errors = sorted(problem.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise InputError(without_credentials(f"{path}, {_explain(document, dict(errors[0]))}")) from None
    names = [run.name for run in parsed.runs]
    if len(set(names)) < len(names):
        raise InputError(
            f"{path} has two runs named {max(names, key=names.count)!r}. Rename one, or list several sources "
            "under one run."
        )
    return parsed


def _refuse_unfilled(path: Path, document: dict[str, Any]) -> None:
    runs = document["runs"] if isinstance(document.get("runs"), list) else []
    sections = [("the first lines", document), *((f"[{key}]", document.get(key)) for key in ("defaults", "hero"))]
    sections += [(f"run {run.get('name')!r}", run) for run in runs if isinstance(run, dict)]
    unfilled = [
        f"{key} in {label}"
        for label, section in sections
        if isinstance(section, dict)
        for key, value in section.items()
        if value == FILL_IN
    ]
    if unfilled:
        raise InputError(f'{path} still says "{FILL_IN}" for {listing(unfilled)}. Give those values.')


def _explain(document: dict[str, Any], error: dict[str, Any]) -> str:
    keys = [key for key in error["loc"] if isinstance(key, str)]
    place = f"key {'.'.join(keys)!r}"
    if keys[0] == "runs" and len(error["loc"]) > 1 and isinstance(run := document["runs"][error["loc"][1]], dict):
        place = f"run {run.get('name', error['loc'][1] + 1)!r}" + f", key {'.'.join(keys[1:])!r}" * (len(keys) > 1)
    elif keys == ["runs"]:
        return f"{place}: start each run with a line [[runs]], and give it a name."
    if error["type"] == "extra_forbidden":
        sections: dict[str, type[BaseModel]] = {"runs": RunEntry, "hero": HeroEntry, "defaults": Settings}
        section = LadderFile if len(keys) == 1 else Stage if len(keys) > 2 else sections[keys[0]]
        close = difflib.get_close_matches(keys[-1].lower(), section.model_fields, 1)
        advice = f"Did you mean {close[0]!r}?" if close else f"Use: {', '.join(section.model_fields)}."
        return f"{place}: there is no such key here. {advice}"
    if error["type"] == "missing":
        return f"{place}: it is missing. Add it."
    return f"{place}: {error['msg'].removeprefix('Value error, ').rstrip('.')}."
