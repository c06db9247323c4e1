"""Variants: a law, a prior for each parameter and an error model, as a TOML file declares them."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field, PositiveFloat, SerializeAsAny, ValidationError, field_validator

from bayes_forecast.errors import InputError, option
from bayes_forecast.model.error_models import VERSIONS, ErrorModel, ErrorSettings
from bayes_forecast.model.laws import Law, find_law, with_terms
from bayes_forecast.model.priors import (
    BOUNDS,
    Z_90,
    Correlation,
    JointPrior,
    Kind,
    Prior,
    Strict,
    unbound,
)
from bayes_forecast.model.terms import PARAMETERS, TERMS, default_priors

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

FORMAT = 1
USER_REASON = "Set by the user."
_PACKAGE = Path(__file__).parent.parent
# A checkout's models/ folder is the source; a wheel carries a copy inside the package.
FOLDER = _PACKAGE / "variants" if (_PACKAGE / "variants").is_dir() else _PACKAGE.parent / "models"

type Floor = float | tuple[float, float]
type Priors = Mapping[str, float | tuple[float, float] | TensorVariable]
type ModelSource = str | Path | Variant


class Variant(Strict):
    """A model variant: a law, a prior for each of its parameters, and an error model.

    Attributes
    ----------
    name, description, law : str
    priors : dict
        By parameter: a 90% `range`, a pinned `value` or a PyMC `distribution`, with its `reason`.
    floor : float, (float, float) or None
        The floor in the unit of the loss, pinned or as a 90% range. It replaces the prior on `floor_share`.

    Examples
    --------
    >>> variant = bf.load_model("chinchilla").with_priors({"alpha": (0.2, 0.4)}, floor=1.5)
    >>> variant.priors["alpha"].range
    (0.2, 0.4)
    """

    format: int = FORMAT
    name: str
    description: str = ""
    law: str
    law_version: int = 1
    terms: tuple[str, ...] = ()  # those that the ladder informs; a fit sets them
    floor: PositiveFloat | tuple[PositiveFloat, PositiveFloat] | None = None
    priors: dict[str, Prior]
    correlations: tuple[Correlation, ...] = ()
    errors: SerializeAsAny[ErrorSettings] = Field(default_factory=VERSIONS[1].Settings)

    @field_validator("errors", mode="before")
    @classmethod
    def _of_its_version(cls, table: object) -> object:
        if not isinstance(table, dict):
            return table
        if (version := table.get("version", 1)) not in tuple(VERSIONS):
            raise ValueError(f"version {version!r} is not known here; upgrade bayes-forecast")
        return VERSIONS[version].Settings.model_validate(table)

    def with_priors(self, priors: Priors | None = None, *, floor: Floor | None = None) -> Variant:
        """A copy with some priors replaced.

        Parameters
        ----------
        priors : dict, optional
            By name: a number pins a parameter, a pair is its 90% range, and a PyMC distribution such as
            `pm.Gamma.dist(mu=0.2, sigma=0.05)` is used as it is, independently of the other parameters.
        floor : float or (float, float), optional
            The floor in the unit of the loss, or its 90% range.

        Returns
        -------
        Variant
        """
        settings = self.model_dump()
        if floor is not None and "floor_share" in (priors or {}):
            raise InputError(
                "The floor is given and also has a prior on floor_share. Give only one.",
                "floor_twice",
            )
        if floor is not None or "floor_share" in (priors or {}):
            settings["floor"] = floor
        return validated(_replaced(settings, priors or {}), f"Model {self.name!r}")

    def with_law(self, law: str, priors: Priors | None = None) -> Variant:
        """A variant of another law, named after it, that keeps the error model and the priors that apply.

        Parameters
        ----------
        law : str
            A built-in law, or one given to `register_law`.
        priors : dict, optional
            For its other parameters, as for `with_priors`.

        Returns
        -------
        Variant
        """
        found, settings = find_law(law), self.model_dump()
        names = {*found.parameters, *PARAMETERS, *error_model_of(self).parameters}
        settings["priors"] = {
            name: prior for name, prior in settings["priors"].items() if name in names
        }
        settings["correlations"] = [
            pair for pair in settings["correlations"] if set(pair["between"]) <= names
        ]
        settings |= {"name": law, "law": law, "law_version": 1, "terms": (), "description": ""}
        return validated(_replaced(settings, priors or {}), f"Model {law!r}")


def list_models() -> list[str]:
    """The names of the variants that ship with the package.

    Returns
    -------
    list of str
        The default comes first.

    Examples
    --------
    >>> bf.list_models()[0]
    'default'
    """
    return sorted(
        (path.stem for path in FOLDER.glob("*.toml")), key=lambda name: (name != "default", name)
    )


def model_path(model: str | Path) -> Path:
    return FOLDER / f"{model}.toml" if model in list_models() else Path(model)


def load_model(model: ModelSource = "default") -> Variant:
    """Open a model variant.

    Parameters
    ----------
    model : str, path or Variant
        One of `list_models()`, or a variant file, whose name it takes.

    Returns
    -------
    Variant

    Examples
    --------
    >>> bf.load_model("textbook").law
    'chinchilla'
    """
    if isinstance(model, Variant):
        return validated(model.model_dump(), f"Model {model.name!r}")
    path = model_path(model)
    if not path.is_file():
        known = ", ".join(list_models())
        raise InputError(
            f"{str(model)!r} is neither a file nor one of the models: {known}.", "unknown_model"
        )
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError, RecursionError) as error:
        raise InputError(
            f"{path} cannot be read as a TOML variant file: {error}.", "bad_toml"
        ) from None
    return validated({"name": path.stem, **settings}, str(path))


def law_of(variant: Variant) -> Law:
    if variant.law_version != 1:
        message = f"Version {variant.law_version} of the law {variant.law!r} is not known here; upgrade bayes-forecast."
        raise InputError(message, "newer_format")
    if unknown := set(variant.terms) - set(TERMS):
        raise InputError(
            f"The term {unknown.pop()!r} is not known here; upgrade bayes-forecast.", "newer_format"
        )
    return with_terms(find_law(variant.law), variant.terms)


def for_terms(variant: Variant, terms: tuple[str, ...]) -> Variant:
    """The variant with just these terms, whose priors are their own unless it has others."""
    if terms == variant.terms:
        return variant
    added = {
        name: prior for name, prior in default_priors(terms).items() if name not in variant.priors
    }
    return variant.model_copy(update={"terms": terms, "priors": variant.priors | added})


def error_model_of(variant: Variant) -> type[ErrorModel]:
    return VERSIONS[variant.errors.version]


def kinds_of(variant: Variant) -> dict[str, Kind]:
    """Every sampled parameter in order: the law's, then the error model's."""
    return {**law_of(variant).parameters, **error_model_of(variant).parameters}


def joint_prior(variant: Variant, lowest_loss: float) -> JointPrior:
    kinds, priors = kinds_of(variant), dict(variant.priors)
    if variant.floor is not None:
        if np.max(variant.floor) >= lowest_loss:
            raise InputError(
                f"The floor {np.max(variant.floor):g} is not below the ladder's lowest loss, {lowest_loss:.5g}. "
                f"Give a lower {option('floor')}, in the unit of the loss, or leave it out.",
                "floor_too_high",
            )
        priors["floor_share"] = _prior(np.divide(variant.floor, lowest_loss).tolist())
    distributions = {name: priors[name] for name in kinds if priors[name].distribution}
    low, high = np.transpose(
        [
            (-Z_90, Z_90) if name in distributions else unbound(kind, _ends(priors[name]))
            for name, kind in kinds.items()
        ]
    )
    factor = ((high - low) / (2 * Z_90))[:, None] * np.linalg.cholesky(
        _correlation(variant, list(kinds))
    )
    return JointPrior(kinds, (low + high) / 2, factor, distributions)


def validated(settings: Mapping[str, object], source: str, *, saved: bool = False) -> Variant:
    """Check settings against the schema and the law, naming `source` in any complaint."""
    if isinstance(number := settings.get("format"), int) and number > FORMAT:
        raise InputError(
            f"{source} has the newer format {number}; upgrade bayes-forecast.", "newer_format"
        )
    try:
        variant = Variant.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        unknown, place = (
            first["type"] == "extra_forbidden",
            first["loc"][: 1 if first["loc"][0] == "floor" else None],
        )
        cause = "this key is not known" if unknown else first["msg"].removeprefix("Value error, ")
        code = "unknown_key" if unknown else "bad_variant"
        raise InputError(f"{source}, {'.'.join(map(str, place))}: {cause}.", code) from None
    if (
        not saved
    ):  # a saved one was checked when it was fitted, and checking a distribution takes PyMC
        _check(variant, kinds_of(variant), source)
    return variant


def _check(variant: Variant, kinds: Mapping[str, Kind], source: str) -> None:
    def refuse(cause: str, code: str) -> InputError:
        return InputError(f"{source}: {cause}", code)

    # A term's prior may be set before it is known whether the term enters.
    kinds = {**{name: kind for name, kind in PARAMETERS.items() if name in variant.priors}, **kinds}
    correlated = [name for pair in variant.correlations for name in pair.between]
    for name in (*variant.priors, *correlated):
        if name not in kinds:
            hint = (
                f" For the floor in the unit of the loss, give {option('floor')}."
                if name == "floor"
                else ""
            )
            raise refuse(
                f"there is no prior named {name!r}. Its priors are: {', '.join({**kinds, **PARAMETERS})}.{hint}",
                "unknown_prior",
            )
    for name, kind in kinds.items():
        if name not in variant.priors:
            raise refuse(
                f"the law {variant.law!r} needs a prior for {name!r}. Give it a range.",
                "missing_prior",
            )
        prior, (least, most) = variant.priors[name], BOUNDS[kind]
        if prior.distribution:
            if name in correlated:
                raise refuse(
                    f"{name} has a distribution, and only ranges can be correlated.",
                    "bad_correlation",
                )
            try:
                prior.quantiles(kind)
            except ValueError as error:
                raise refuse(f"the prior for {name}: {error}.", "bad_prior") from None
        elif _ends(prior)[0] <= least or _ends(prior)[1] >= most:
            where = "between 0 and 1" if kind == "share" else "above 0"
            raise refuse(f"the prior for {name} must lie {where}.", "bad_prior")
    if variant.floor is not None and "floor_share" not in kinds:
        raise refuse("its law has no floor_share, so the floor cannot be given.", "no_floor")
    if isinstance(variant.floor, tuple) and variant.floor[0] >= variant.floor[1]:
        raise refuse("the floor's range must run from low to high.", "bad_prior")
    if any(pair.between[0] == pair.between[1] for pair in variant.correlations):
        raise refuse("a correlation needs two different parameters.", "bad_correlation")
    if np.linalg.eigvalsh(_correlation(variant, list(kinds)))[0] <= 1e-9:
        raise refuse("its correlations contradict each other. Weaken them.", "bad_correlation")


def _ends(prior: Prior) -> np.ndarray:
    return np.array(prior.range or (prior.value, prior.value), dtype=float)


def _prior(setting: float | list[float]) -> Prior:
    return Prior.model_validate({"range" if np.ndim(setting) else "value": setting})


def _correlation(variant: Variant, names: list[str]) -> np.ndarray:
    matrix = np.eye(len(names))
    for pair in variant.correlations:
        if set(pair.between) <= set(names):  # else one is of a term that is not in play
            first, second = map(names.index, pair.between)
            matrix[first, second] = matrix[second, first] = pair.value
    return matrix


def _replaced(settings: dict, priors: Priors) -> dict:
    for name, setting in priors.items():
        declared: dict[str, object]
        if hasattr(setting, "owner"):
            from bayes_forecast.model.distributions import described

            try:
                declared = dict(
                    zip(("distribution", "parameters"), described(setting), strict=True)
                )  # type: ignore[arg-type]
            except ValueError as error:
                raise InputError(f"The prior for {name}: {error}.", "bad_prior") from None
            settings["correlations"] = [
                pair for pair in settings["correlations"] if name not in pair["between"]
            ]
        else:
            declared = {"range" if np.ndim(setting) else "value": setting}
        settings["priors"][name] = declared | {"reason": USER_REASON}
    return settings
