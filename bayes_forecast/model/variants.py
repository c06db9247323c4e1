"""The schema of a variant file: a law, a prior for each parameter, and the error model."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from bayes_forecast.errors import InputError
from bayes_forecast.model.laws import Kind, find_law
from bayes_forecast.model.priors import Z_90, JointPrior, unbound

FORMAT = 1
USER_REASON = "Set by the user."  # also how a saved fit shows which priors were overridden
PriorSetting = float | tuple[float, float]
BOUNDS = {
    "share": (0.0, 1.0),
    "positive": (0.0, np.inf),
    "exponent": (0.0, np.inf),
    "real": (-np.inf, np.inf),
}
_PACKAGE = Path(__file__).parent.parent
# A checkout's models/ folder is the source; a wheel carries a copy inside the package.
FOLDER = _PACKAGE / "variants" if (_PACKAGE / "variants").is_dir() else _PACKAGE.parent / "models"

type ModelSource = str | Path | Variant


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Prior(Strict):
    """Either the central 90% `range`, or a pinned `value`."""

    range: tuple[float, float] | None = None
    value: float | None = None
    reason: str = ""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.range is None) == (self.value is None):
            raise ValueError("give either range = [low, high] or value = number")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("the range must run from low to high")
        return self

    @property
    def ends(self) -> np.ndarray:
        return np.array(self.range or (self.value, self.value), dtype=float)


class Correlation(Strict):
    between: tuple[str, str]
    value: float = Field(gt=-1, lt=1)
    reason: str = ""


class Errors(Strict):
    """Standard deviations in log loss, but for `reach`. A file that leaves one out gets the value here."""

    kind: Literal["correlated", "independent"] = "correlated"
    law: float = Field(default=0.009, ge=0)
    reach: float = Field(default=6.5, gt=0)
    shape: float = Field(default=0.015, ge=0)
    shape_drift: float = Field(default=0.01, ge=0)
    run: float = Field(default=0.0025, gt=0)
    high_loss: float = Field(default=0.05, ge=0)
    early: float = Field(default=0.5, ge=0)


class Variant(Strict):
    """A model variant, as its TOML file declares it."""

    format: int = FORMAT
    name: str
    description: str = ""
    law: str
    floor: float | None = Field(default=None, gt=0)
    priors: dict[str, Prior]
    correlations: tuple[Correlation, ...] = ()
    errors: Errors = Errors()

    def with_priors(self, priors: Mapping[str, PriorSetting] | None = None, *, floor: float | None = None) -> "Variant":
        """A copy with some priors replaced: a number pins one, and a pair is its 90% range."""
        settings = self.model_dump()
        settings["priors"] |= _declared(priors or {})
        if floor is not None and "floor_share" in (priors or {}):
            raise InputError("The floor is pinned and also has a prior on floor_share. Give only one.")
        if floor is not None or "floor_share" in (priors or {}):
            settings["floor"] = floor
        return validated(settings, f"Model {self.name!r}")

    def with_law(self, law: str, priors: Mapping[str, PriorSetting] | None = None) -> "Variant":
        """A variant of another law, named after it, that keeps the error model and the priors that apply."""
        kinds, settings = find_law(law).kinds, self.model_dump()
        kept = {name: prior for name, prior in settings["priors"].items() if name in kinds}
        pairs = [pair for pair in settings["correlations"] if set(pair["between"]) <= set(kinds)]
        settings |= {"name": law, "law": law, "description": "", "correlations": pairs}
        return validated(settings | {"priors": kept | _declared(priors or {})}, f"Model {law!r}")


def joint_prior(variant: Variant, lowest_loss: float) -> JointPrior:
    kinds = find_law(variant.law).kinds
    ends = {name: variant.priors[name].ends for name in kinds}
    if variant.floor is not None:
        if variant.floor >= lowest_loss:
            raise InputError(
                f"The floor {variant.floor:g} is not below the ladder's lowest loss, {lowest_loss:.5g}. "
                "Give a lower --floor, in the unit of the loss, or leave it out."
            )
        ends["floor_share"] = np.full(2, variant.floor / lowest_loss)
    low, high = np.array([unbound(kind, ends[name]) for name, kind in kinds.items()]).T
    factor = ((high - low) / (2 * Z_90))[:, None] * np.linalg.cholesky(_correlation(variant, list(kinds)))
    return JointPrior(kinds, (low + high) / 2, factor)


def validated(settings: Mapping[str, Any], source: str) -> Variant:
    """Check settings against the schema and the law, naming `source` in any complaint."""
    if isinstance(settings.get("format"), int) and settings["format"] > FORMAT:
        raise InputError(f"{source} has the newer format {settings['format']}; upgrade bayes-forecast.")
    try:
        variant = Variant.model_validate(settings)
    except ValidationError as problem:
        first = problem.errors()[0]
        cause = "this key is not known" if first["type"] == "extra_forbidden" else first["msg"]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{source}, {place}: {cause.removeprefix('Value error, ')}.") from None
    if complaint := _mismatch(variant, find_law(variant.law).kinds):
        raise InputError(f"{source}: {complaint}")
    return variant


def _mismatch(variant: Variant, kinds: Mapping[str, Kind]) -> str | None:
    for name in (*variant.priors, *(name for pair in variant.correlations for name in pair.between)):
        if name not in kinds:
            return f"there is no prior named {name!r}. Its priors are: {', '.join(kinds)}."
    for name, kind in kinds.items():
        if name not in variant.priors:
            return f"the law {variant.law!r} needs a prior for {name!r}. Give it a range or a value."
        (low, high), (least, most) = variant.priors[name].ends, BOUNDS[kind]
        if low <= least or high >= most:
            return f"the prior for {name} must lie {'between 0 and 1' if kind == 'share' else 'above 0'}."
    if variant.floor is not None and "floor_share" not in kinds:
        return "its law has no floor_share, so the floor cannot be pinned."
    if any(pair.between[0] == pair.between[1] for pair in variant.correlations):
        return "a correlation needs two different parameters."
    if np.linalg.eigvalsh(_correlation(variant, list(kinds)))[0] <= 1e-9:
        return "its correlations contradict each other. Weaken them."
    return None


def _correlation(variant: Variant, names: list[str]) -> np.ndarray:
    matrix = np.eye(len(names))
    for pair in variant.correlations:
        first, second = map(names.index, pair.between)
        matrix[first, second] = matrix[second, first] = pair.value
    return matrix


def _declared(priors: Mapping[str, PriorSetting]) -> dict[str, dict[str, Any]]:
    return {
        name: {"range" if np.ndim(setting) else "value": setting, "reason": USER_REASON}
        for name, setting in priors.items()
    }


def list_models() -> list[str]:
    """The names of the variants that ship with the package, the default first."""
    return sorted((path.stem for path in FOLDER.glob("*.toml")), key=lambda name: (name != "default", name))


def model_path(model: str | Path) -> Path:
    return FOLDER / f"{model}.toml" if model in list_models() else Path(model)


def load_model(model: ModelSource = "default") -> Variant:
    """A variant by its name, or from its TOML file, whose name it takes."""
    if isinstance(model, Variant):
        return validated(model.model_dump(), f"Model {model.name!r}")
    path = model_path(model)
    if not path.is_file():
        raise InputError(f"{str(model)!r} is neither a file nor one of the models: {', '.join(list_models())}.")
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError, RecursionError) as problem:
        raise InputError(f"{path} cannot be read as a TOML variant file: {problem}.") from None
    return validated({"name": path.stem, **settings}, str(path))
