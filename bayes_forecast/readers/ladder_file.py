"""The schema of ladder.toml. Files outlive releases: add optional keys, and change no meaning."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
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
from bayes_forecast.readers.privacy import is_secret_column, shown_cell, shown_column
from bayes_forecast.readers.sources import Source, describe, locate, read_failures
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import check_run_count, too_deep
from bayes_forecast.runs.columns import Plan, checked_setting
from bayes_forecast.runs.numbers import parse_number

type Document = Mapping[str, Any]  # parsed TOML
type Conditions = dict[str, str | float | list[str | float]]

FORMAT = 1
FILL_IN = "FILL IN"
GUESS = "GUESS"
_SECTION = re.compile(rb"^\s*(\[\[runs\]\]|\[hero\])\s*$", re.M)
_SAME_LENGTHS = (("total_tokens", "total_steps"), ("warmup_tokens", "warmup_steps"))
_STAGE_ROLES = {"from_step": "step", "tokens": "batch_tokens"}
_SCHEDULE_KEYS = (
    "schedule",
    "warmup_tokens",
    "warmup_steps",
    "final_lr_fraction",
    "decay_fraction",
)


def _number(value: object, info: ValidationInfo) -> float:
    number = parse_number(shown_cell(str(value)))
    key = info.field_name or ""
    problem = out_of_range(_STAGE_ROLES.get(key, key), np.array([number]))
    if problem:
        raise ValueError(problem[1])
    return number


def _setting(value: object, info: ValidationInfo) -> float | str:
    shown = shown_cell(value) if isinstance(value, str) else value
    return checked_setting(info.field_name or "", shown)


def _schedule(value: object) -> str:
    return parse_schedule(shown_cell(str(value)))


def _one_or_more(value: object) -> object:
    return [value] if isinstance(value, str) else value


Number = Annotated[float, BeforeValidator(_number)]
Checked = Annotated[str, BeforeValidator(_setting)]
Schedule = Annotated[str, BeforeValidator(_schedule)]
Name = Annotated[str, AfterValidator(tidy_text)]
Texts = Annotated[list[str], BeforeValidator(_one_or_more)]
Names = Annotated[list[Name], BeforeValidator(_one_or_more)]


class _Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True
    )


class Stage(_Strict):
    from_step: Number
    tokens: Number


def _stages(value: object, info: ValidationInfo) -> object:
    return value if isinstance(value, list) else [{"from_step": 0, "tokens": _number(value, info)}]


Ramp = Annotated[list[Stage], BeforeValidator(_stages), Field(min_length=1)]


class Settings(_Strict):
    """What `[defaults]`, each run and the hero may say."""

    source: Texts | None = Field(default=None, min_length=1)
    select: Names | None = Field(default=None, min_length=1)
    metric: str | None = None
    step_key: str | None = None
    tokens_key: str | None = None
    columns: dict[str, str] = {}
    where: Conditions = {}
    extra: dict[str, float | str] = {}
    first_step: int | None = Field(default=None, ge=0, le=1)
    params: Number | None = None
    total_params: Number | None = None
    total_tokens: Number | None = None
    total_steps: Number | None = None
    total_flops: Number | None = None
    batch_tokens: Ramp | None = None
    sequence_length: Number | None = None
    schedule: Schedule | None = None
    warmup_tokens: Number | None = None
    warmup_steps: Number | None = None
    final_lr_fraction: Number | None = None
    decay_fraction: Number | None = None
    peak_lr: Number | None = None
    unique_tokens: Number | None = None
    epochs: Number | None = None
    phase_start_tokens: Number | None = None
    mix_effect: Checked | None = None
    setting_cost: Checked | None = None
    phases: Checked | None = None
    forked_from: Name | None = None
    fork_tokens: Number | None = None
    trusted: Number | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for pair in _SAME_LENGTHS:
            if set(pair) <= self.model_fields_set:
                raise ValueError(f"give {pair[0]} or {pair[1]}, not both.")
        taken = sorted(set(self.extra) & {*PLAN_ROLES, "run", "step", "tokens", "lr", "loss"})
        if taken:
            raise ValueError(f"{taken[0]} is not an extra column. Give it as a key, or rename it.")
        starts = [stage.from_step for stage in self.batch_tokens or ()]
        if (starts and starts[0] > 1) or any(early >= late for early, late in pairwise(starts)):
            raise ValueError("the stages of batch_tokens must be in order, from from_step = 0.")
        return self

    def over(self, defaults: "Settings") -> Self:
        """With the defaults that it neither gives nor replaces by another form."""
        given = set(self.model_fields_set)
        for pair in (*_SAME_LENGTHS, ("unique_tokens", "epochs")):
            if given & set(pair):
                given.update(pair)
        if self.phases:
            given.update(_SCHEDULE_KEYS)
        elif self.forked_from:
            given.update(("schedule", "phases"))
        if self.schedule:
            given.add("phases")
        update = {key: getattr(defaults, key) for key in defaults.model_fields_set - given}
        for key in ("columns", "where", "extra"):
            update[key] = getattr(defaults, key) | getattr(self, key)
        return self.model_copy(update=update)

    def named_columns(self) -> dict[str, str]:
        short_forms = {"step": self.step_key, "tokens": self.tokens_key}
        return self.columns | {role: key for role, key in short_forms.items() if key}

    def own_columns(self) -> Plan:
        """`extra`, without secrets, links and paths."""
        own: Plan = {}
        for name, value in self.extra.items():
            if not is_secret_column(name):
                own[shown_column(name)] = shown_cell(value) if isinstance(value, str) else value
        return own

    def plan(self) -> Plan:
        values = {key: getattr(self, key) for key in (*PLAN_ROLES, "first_step")}
        plan = {key: value for key, value in values.items() if value is not None}
        if self.batch_tokens:
            plan["batch_ramp"] = [(stage.from_step, stage.tokens) for stage in self.batch_tokens]
            plan["batch_tokens"] = self.batch_tokens[-1].tokens
        return plan


class RunEntry(Settings):
    name: Name = Field(min_length=1)


class HeroEntry(Settings):
    name: Name = Field(default="hero", min_length=1)
    plan_file: str | None = None


type Entry = RunEntry | HeroEntry


class LadderFile(_Strict):
    format: int = Field(default=FORMAT, ge=1, strict=True)
    metric: str | None = None
    perplexity: bool = False
    columns: dict[str, str] = {}
    where: Conditions = {}
    defaults: Settings = Settings()
    runs: list[RunEntry] = []
    hero: HeroEntry | None = None
    _origin: str = PrivateAttr("")
    _folder: Path = PrivateAttr(Path())
    _guesses: int = PrivateAttr(0)

    @property
    def origin(self) -> str:
        """What messages call the file."""
        return self._origin

    @property
    def folder(self) -> Path:
        """Where its relative paths start."""
        return self._folder

    @property
    def guesses(self) -> int:
        """How many values still carry the mark that `init` put on its guesses."""
        return self._guesses


def open_ladder_file(source: Source) -> LadderFile | None:
    """The parsed file, if the source is a ladder.toml."""
    if isinstance(source, pd.DataFrame):
        return None
    origin = describe(source)
    with read_failures(origin):
        path = locate(source)
        if not isinstance(path, Path) or not path.is_file():
            return None
        with path.open("rb") as file:
            if path.suffix.lower() != ".toml" and not _SECTION.search(file.read(2**14)):
                return None
        text = TextFile(path, origin).whole()
        parsed = _validated(origin, _document(origin, text))
    parsed._origin = origin
    parsed._folder = path.parent
    parsed._guesses = len(re.findall(rf"^[^#\n]+=.*# {GUESS}\b", text, re.M))
    return parsed


def _document(origin: str, text: str) -> Document:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as problem:
        raise InputError(
            f'{origin} is not valid TOML: {problem}. Text and counts such as "61M" need straight '
            "quotes, and Windows paths need 'single' ones.",
            code="bad_ladder_file",
        ) from None
    except RecursionError:
        raise too_deep(origin) from None
    version = document.get("format")
    if type(version) is int and version > FORMAT:
        message = f"{origin} has format {version}, and this release reads up to {FORMAT}. Upgrade."
        raise InputError(message, code="newer_format")
    return document


def _validated(origin: str, document: Document) -> LadderFile:
    runs = document["runs"] if isinstance(document.get("runs"), list) else []
    check_run_count(origin, len(runs))
    _refuse_unfilled(origin, document, runs)
    try:
        parsed = LadderFile.model_validate(document)
    except ValidationError as problem:
        unknown = [error for error in problem.errors() if error["type"] == "extra_forbidden"]
        error = (unknown or problem.errors())[0]
        code = "unknown_key" if unknown else "bad_ladder_file"
        raise InputError(f"{origin}, {_explain(runs, error)}", code=code) from None
    names = [run.name for run in parsed.runs]
    if len(set(names)) < len(names):
        raise InputError(
            f"{origin} has two runs named {max(names, key=names.count)!r}. Rename one, or list "
            "several sources under one run.",
            code="bad_ladder_file",
        )
    return parsed


def _refuse_unfilled(origin: str, document: Document, runs: list[Any]) -> None:
    sections = [("the first lines", document)]
    sections += [(f"[{key}]", document[key]) for key in ("defaults", "hero") if key in document]
    sections += [(f"run {run.get('name')!r}", run) for run in runs if isinstance(run, dict)]
    unfilled = []
    for label, section in sections:
        if isinstance(section, dict):
            unfilled += [f"{key} in {label}" for key in section if section[key] == FILL_IN]
    if unfilled:
        message = f'{origin} still says "{FILL_IN}" for {listed(unfilled, 12)}. Give those values.'
        raise InputError(message, code="unfilled_draft")


def _explain(runs: list[Any], error: Document) -> str:
    """Where pydantic's error is, in the file's own terms, and what to do."""
    keys = [key for key in error["loc"] if isinstance(key, str)]
    place = f"key {'.'.join(keys)!r}"
    if keys[0] == "runs":
        run = runs[error["loc"][1]] if len(error["loc"]) > 1 else None
        if not isinstance(run, dict):
            return f"{place}: start each run with a line [[runs]], and give it a name."
        place = f"run {run.get('name', error['loc'][1] + 1)!r}"
        if len(keys) > 1:
            place += f", key {'.'.join(keys[1:])!r}"
    if error["type"] == "extra_forbidden":
        known = _section_of(keys).model_fields
        close = difflib.get_close_matches(keys[-1].lower(), known, 1)
        advice = f"Did you mean {close[0]!r}?" if close else f"Use: {', '.join(known)}."
        return f"{place}: there is no such key here. {advice}"
    if error["type"] == "missing":
        return f"{place}: it is missing. Add it."
    return f"{place}: {error['msg'].removeprefix('Value error, ').rstrip('.')}."


def _section_of(keys: list[str]) -> type[BaseModel]:
    if len(keys) == 1:
        return LadderFile
    sections: dict[str, type[BaseModel]] = {
        "runs": RunEntry,
        "hero": HeroEntry,
        "defaults": Settings,
    }
    return Stage if len(keys) > 2 else sections[keys[0]]
