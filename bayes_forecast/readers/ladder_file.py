"""The schema of ladder.toml. Files outlive releases: add optional keys, and never change what one means."""

import difflib
import re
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
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from bayes_forecast.errors import InputError
from bayes_forecast.notes import listed
from bayes_forecast.readers.names import PLAN_ROLES, tidy_text
from bayes_forecast.readers.plans import out_of_range, parse_schedule
from bayes_forecast.readers.sources.clients import without_credentials
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import check_run_count, too_deep
from bayes_forecast.runs.columns import Plan, checked_setting
from bayes_forecast.runs.numbers import parse_number

FORMAT = 1
FILL_IN = "FILL IN"
GUESS = "GUESS"
_SAME_LENGTHS = (("total_tokens", "total_steps"), ("warmup_tokens", "warmup_steps"))
_SCHEDULE_KEYS = (
    "schedule",
    "warmup_tokens",
    "warmup_steps",
    "final_lr_fraction",
    "decay_fraction",
)


def _number(value: object, info: ValidationInfo) -> float:
    number = parse_number(str(value))
    role = {"from_step": "step", "tokens": "batch_tokens"}.get(
        info.field_name or "", info.field_name or ""
    )
    if problem := out_of_range(role, np.array([number])):
        raise ValueError(problem[1])
    return number


Number = Annotated[float, BeforeValidator(_number)]
Checked = Annotated[
    str, BeforeValidator(lambda value, info: checked_setting(info.field_name, value))
]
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
    columns: dict[str, str] = {}
    extra: dict[str, float | str] = {}
    first_step: int | None = Field(default=None, ge=0, le=1)
    params: Number | None = None
    total_params: Number | None = None
    total_tokens: Number | None = None
    total_steps: Number | None = None
    total_flops: Number | None = None
    batch_tokens: Annotated[list[Stage], BeforeValidator(_stages), Field(min_length=1)] | None = (
        None
    )
    sequence_length: Number | None = None
    schedule: Annotated[str, BeforeValidator(lambda value: parse_schedule(str(value)))] | None = (
        None
    )
    warmup_tokens: Number | None = None
    warmup_steps: Number | None = None
    final_lr_fraction: Number | None = None
    decay_fraction: Number | None = None
    peak_lr: Number | None = None
    unique_tokens: Number | None = None
    epochs: Number | None = None
    phase_start_tokens: Number | None = None
    mix_effect: Checked | None = None
    phases: Checked | None = None
    forked_from: Name | None = None
    fork_tokens: Number | None = None
    trusted: Number | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for pair in _SAME_LENGTHS:
            if set(pair) <= self.model_fields_set:
                raise ValueError(f"give {pair[0]} or {pair[1]}, not both.")
        if taken := sorted(set(self.extra) & {*PLAN_ROLES, "run", "step", "tokens", "lr", "loss"}):
            raise ValueError(
                f"{taken[0]} is not an extra column. Give it as a key of its own, or rename it."
            )
        starts = [stage.from_step for stage in self.batch_tokens or ()]
        if (starts and starts[0] > 1) or any(early >= late for early, late in pairwise(starts)):
            raise ValueError(
                "the stages of batch_tokens must start at from_step = 0 and be in order."
            )
        return self

    def over(self, defaults: "Settings") -> Self:
        given = set(self.model_fields_set)
        given.update(
            key
            for pair in (*_SAME_LENGTHS, ("unique_tokens", "epochs"))
            if given & set(pair)
            for key in pair
        )
        if self.phases or self.forked_from:
            given.update(_SCHEDULE_KEYS if self.phases else ("schedule", "phases"))
        if self.schedule:
            given.add("phases")
        update = {key: getattr(defaults, key) for key in defaults.model_fields_set - given}
        update |= {"columns": defaults.columns | self.columns, "extra": defaults.extra | self.extra}
        return self.model_copy(update=update)

    def named_columns(self) -> dict[str, str]:
        return self.columns | {
            role: key for role, key in (("step", self.step_key), ("tokens", self.tokens_key)) if key
        }

    def plan(self) -> Plan:
        plan = {
            key: value
            for key in (*PLAN_ROLES, "first_step")
            if (value := getattr(self, key)) is not None
        }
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
    columns: dict[str, str] = {}
    defaults: Settings = Settings()
    runs: list[RunEntry] = []
    hero: HeroEntry | None = None
    _guesses: int = PrivateAttr(0)

    @property
    def guesses(self) -> int:
        """How many values still carry the mark that `init` put on its guesses."""
        return self._guesses


def read_ladder_file(path: Path) -> LadderFile:
    text = TextFile(path).whole()
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as problem:
        raise InputError(
            f'{path} is not valid TOML: {problem}. Text and counts such as "61M" need straight quotes, and '
            "Windows paths need 'single' ones.",
            code="bad_ladder_file",
        ) from None
    except RecursionError:
        raise too_deep(str(path)) from None
    version = document.get("format")
    if type(version) is int and version > FORMAT:
        message = f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade it."
        raise InputError(message, code="newer_format")
    if isinstance(document.get("runs"), list):
        check_run_count(str(path), len(document["runs"]))
    _refuse_unfilled(path, document)
    try:
        parsed = LadderFile.model_validate(document)
    except ValidationError as problem:
        errors = sorted(problem.errors(), key=lambda error: error["type"] != "extra_forbidden")
        code = "unknown_key" if errors[0]["type"] == "extra_forbidden" else "bad_ladder_file"
        raise InputError(
            without_credentials(f"{path}, {_explain(document, dict(errors[0]))}"), code=code
        ) from None
    names = [run.name for run in parsed.runs]
    if len(set(names)) < len(names):
        raise InputError(
            f"{path} has two runs named {max(names, key=names.count)!r}. Rename one, or list several sources "
            "under one run.",
            code="bad_ladder_file",
        )
    parsed._guesses = len(re.findall(rf"^[^#\n]+=.*# {GUESS}\b", text, re.M))
    return parsed


def _refuse_unfilled(path: Path, document: dict[str, Any]) -> None:
    runs = document["runs"] if isinstance(document.get("runs"), list) else []
    sections = [
        ("the first lines", document),
        *((f"[{key}]", document.get(key)) for key in ("defaults", "hero")),
    ]
    sections += [(f"run {run.get('name')!r}", run) for run in runs if isinstance(run, dict)]
    unfilled = [
        f"{key} in {label}"
        for label, section in sections
        if isinstance(section, dict)
        for key, value in section.items()
        if value == FILL_IN
    ]
    if unfilled:
        message = f'{path} still says "{FILL_IN}" for {listed(unfilled, 12)}. Give those values.'
        raise InputError(message, code="unfilled_draft")


def _explain(document: dict[str, Any], error: dict[str, Any]) -> str:
    keys = [key for key in error["loc"] if isinstance(key, str)]
    place = f"key {'.'.join(keys)!r}"
    if (
        keys[0] == "runs"
        and len(error["loc"]) > 1
        and isinstance(run := document["runs"][error["loc"][1]], dict)
    ):
        place = (
            f"run {run.get('name', error['loc'][1] + 1)!r}"
            + f", key {'.'.join(keys[1:])!r}" * (len(keys) > 1)
        )
    elif keys == ["runs"]:
        return f"{place}: start each run with a line [[runs]], and give it a name."
    if error["type"] == "extra_forbidden":
        sections: dict[str, type[BaseModel]] = {
            "runs": RunEntry,
            "hero": HeroEntry,
            "defaults": Settings,
        }
        section = LadderFile if len(keys) == 1 else Stage if len(keys) > 2 else sections[keys[0]]
        close = difflib.get_close_matches(keys[-1].lower(), section.model_fields, 1)
        advice = (
            f"Did you mean {close[0]!r}?" if close else f"Use: {', '.join(section.model_fields)}."
        )
        return f"{place}: there is no such key here. {advice}"
    if error["type"] == "missing":
        return f"{place}: it is missing. Add it."
    return f"{place}: {error['msg'].removeprefix('Value error, ').rstrip('.')}."
