"""Variants: a law, a prior for each parameter and the errors' sizes, as a TOML file has them."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import PositiveFloat, ValidationError

from bayes_forecast.errors import InputError, option
from bayes_forecast.model.error_model import ErrorModel, ErrorSettings
from bayes_forecast.model.laws import Law, find_law, with_terms
from bayes_forecast.model.migration import RELEASED_ERRORS, RELEASED_PRIORS, migrated
from bayes_forecast.model.priors import (
    BOUNDS,
    Z_90,
    Correlation,
    JointPrior,
    Prior,
    Strict,
    Support,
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
type PriorSetting = float | tuple[float, float] | TensorVariable
type Priors = Mapping[str, PriorSetting]
type ModelSource = str | Path | Variant


class Variant(Strict):
    """A model variant: a law, a prior for each of its parameters, and the sizes of its errors.

    Attributes
    ----------
    name, description, law : str
    priors : dict
        By parameter: a 90% `range`, a pinned `value` or a PyMC `distribution`, with its `reason`.
    floor : float, (float, float) or None
        The floor in the unit of the loss, pinned or as a 90% range. It replaces the prior on
        `floor_share`.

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
    terms: tuple[str, ...] = ()  # those that the ladder informs; a fit sets them
    floor: PositiveFloat | tuple[PositiveFloat, PositiveFloat] | None = None
    priors: dict[str, Prior]
    correlations: tuple[Correlation, ...] = ()
    errors: ErrorSettings = ErrorSettings()

    def with_priors(self, priors: Priors | None = None, *, floor: Floor | None = None) -> Variant:
        """Copy the variant, with some priors replaced.

        Parameters
        ----------
        priors : dict, optional
            By name: a number pins a parameter, a pair is its 90% range, and a PyMC distribution
            such as `pm.Gamma.dist(mu=0.2, sigma=0.05)` is used as it is, independently of the
            other parameters.
        floor : float or (float, float), optional
            The floor in the unit of the loss, or its 90% range.

        Returns
        -------
        Variant
        """
        priors = priors or {}
        if floor is not None and "floor_share" in priors:
            raise InputError(
                "The floor is given and also has a prior on floor_share. Give only one.",
                "floor_twice",
            )
        settings = self.model_dump()
        if floor is not None or "floor_share" in priors:
            settings["floor"] = floor
        _set_priors(settings, priors)
        return validated(settings, f"Model {self.name!r}")

    def with_law(self, law: str, priors: Priors | None = None) -> Variant:
        """Make a variant of another law, which keeps the errors and the priors that still apply.

        Parameters
        ----------
        law : str
            A built-in law, or one given to `register_law`. The variant is named after it.
        priors : dict, optional
            For its other parameters, as for `with_priors`.

        Returns
        -------
        Variant
        """
        names = {*find_law(law).parameters, *PARAMETERS, *ErrorModel.parameters}
        settings = self.model_dump()
        settings |= {"name": law, "law": law, "terms": (), "description": ""}
        settings["priors"] = {
            name: prior for name, prior in settings["priors"].items() if name in names
        }
        settings["correlations"] = [
            pair for pair in settings["correlations"] if set(pair["between"]) <= names
        ]
        _set_priors(settings, priors or {})
        return validated(settings, f"Model {law!r}")

    def pinned_floor(self, lowest_loss: float) -> float:
        """The floor in the unit of the loss if it is pinned, and otherwise 0."""
        if isinstance(self.floor, tuple):
            return 0.0
        if self.floor is not None:
            return self.floor
        prior = self.priors.get("floor_share")
        return lowest_loss * prior.value if prior and prior.value else 0.0


def list_models() -> list[str]:
    """List the variants that ship with the package.

    Returns
    -------
    list of str
        The default comes first.

    Examples
    --------
    >>> bf.list_models()[0]
    'default'
    """
    others = sorted(path.stem for path in FOLDER.glob("*.toml") if path.stem != "default")
    return ["default", *others]


def model_path(model: str | Path) -> Path:
    """The file of a variant that ships, or else the path as it was given."""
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
            f"{path.name} cannot be read as a TOML variant file: {error}.", "bad_toml"
        ) from None
    return validated({"name": path.stem, **settings}, path.name)


def with_todays_defaults(saved: Variant) -> Variant:
    """The variant for a refit: what shipped with an earlier release becomes what ships today.

    Every prior, floor and size that the user chose stays.
    """
    if saved.name not in list_models():
        return saved
    today = load_model(saved.name)
    if today.law != saved.law:
        return saved
    priors = dict(saved.priors)
    for name, prior in saved.priors.items():
        was_shipped = prior.reason != USER_REASON and prior.range in RELEASED_PRIORS.get(name, ())
        if was_shipped and name in today.priors:
            priors[name] = today.priors[name]
    own_sizes = {}
    for name, size in saved.errors.model_dump(exclude_unset=True).items():
        if size not in RELEASED_ERRORS.get(name, ()):
            own_sizes[name] = size
    errors = today.errors.model_copy(update=own_sizes)
    return saved.model_copy(update={"priors": priors, "errors": errors})


def law_of(variant: Variant) -> Law:
    """The variant's law, inside its terms."""
    for term in variant.terms:
        if term not in TERMS:
            raise InputError(
                f"The term {term!r} is not known here; upgrade bayes-forecast.", "newer_format"
            )
    return with_terms(find_law(variant.law), variant.terms)


def for_terms(variant: Variant, terms: tuple[str, ...]) -> Variant:
    """The variant with just these terms, whose priors are their own unless it has others."""
    if terms == variant.terms:
        return variant
    priors = dict(variant.priors)
    for name, prior in default_priors(terms).items():
        priors.setdefault(name, prior)
    return variant.model_copy(update={"terms": terms, "priors": priors})


def kinds_of(variant: Variant) -> dict[str, Support]:
    """Every sampled parameter in order: the law's, then the error model's."""
    return {**law_of(variant).parameters, **ErrorModel.parameters}


def joint_prior(variant: Variant, lowest_loss: float) -> JointPrior:
    """The variant's priors and correlations, as a function of standard normal coordinates."""
    kinds = kinds_of(variant)
    priors = dict(variant.priors)
    if variant.floor is not None:
        priors["floor_share"] = _floor_share(variant.floor, lowest_loss)

    prior = independent_prior(priors, kinds)
    root = np.linalg.cholesky(_correlation_matrix(variant, list(kinds)))
    return replace(prior, factor=prior.factor @ root)


def independent_prior(priors: Mapping[str, Prior], kinds: Mapping[str, Support]) -> JointPrior:
    """These priors without correlations, as a function of standard normal coordinates."""
    distributions = {name: priors[name] for name in kinds if priors[name].distribution}
    ends = np.empty((len(kinds), 2))
    for row, (name, support) in enumerate(kinds.items()):
        if name in distributions:
            ends[row] = (-Z_90, Z_90)
        else:
            ends[row] = unbound(support, priors[name].ends)
    spreads = (ends[:, 1] - ends[:, 0]) / (2 * Z_90)
    tails = {name: priors[name].tails or 0.0 for name in kinds}
    return JointPrior(kinds, ends.mean(axis=1), np.diag(spreads), distributions, tails)


def users_prior(name: str, setting: PriorSetting, support: Support) -> Prior:
    """A prior as the user gave it, checked, for a model that has no variant file."""
    declared = _declared(name, setting)
    try:
        prior = Prior.model_validate(declared | {"reason": USER_REASON})
        _check_support(prior, support)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"The prior for {name}: {cause}.", "bad_prior") from None
    except ValueError as error:
        raise InputError(f"The prior for {name}: {error}.", "bad_prior") from None
    return prior


def validated(settings: Mapping[str, object], source: str, *, saved: bool = False) -> Variant:
    """Check a variant's table against the schema and its law, naming `source` in any complaint.

    A `saved` one was checked against its law when it was fitted, and is not again.
    """
    number = settings.get("format")
    if isinstance(number, int) and number > FORMAT:
        raise InputError(
            f"{source} has the newer format {number}; upgrade bayes-forecast.", "newer_format"
        )
    today = migrated(settings, source)
    try:
        variant = Variant.model_validate(today)
    except ValidationError as error:
        raise _schema_error(error, source) from None
    if not saved:
        _check_priors(variant, source)
    return variant


def _schema_error(error: ValidationError, source: str) -> InputError:
    first = error.errors()[0]
    # Below `floor`, pydantic's place names the branch of a union, which means nothing to a user.
    keys = first["loc"][:1] if first["loc"][0] == "floor" else first["loc"]
    place = ".".join(map(str, keys))
    if first["type"] == "extra_forbidden":
        return InputError(f"{source}, {place}: this key is not known.", "unknown_key")
    cause = first["msg"].removeprefix("Value error, ")
    return InputError(f"{source}, {place}: {cause}.", "bad_variant")


def _check_priors(variant: Variant, source: str) -> None:
    def refusal(cause: str, code: str) -> InputError:
        return InputError(f"{source}: {cause}", code)

    # A term's prior may be set before it is known whether the term enters.
    kinds = {name: support for name, support in PARAMETERS.items() if name in variant.priors}
    kinds |= kinds_of(variant)
    correlated: list[str] = []
    for pair in variant.correlations:
        if pair.between[0] == pair.between[1]:
            raise refusal("a correlation needs two different parameters.", "bad_correlation")
        correlated += pair.between

    for name in (*variant.priors, *correlated):
        if name not in kinds:
            cause = f"there is no prior named {name!r}. "
            cause += f"Its priors are: {', '.join(kinds | PARAMETERS)}."
            if name == "floor":
                cause += f" For the floor in the unit of the loss, give {option('floor')}."
            raise refusal(cause, "unknown_prior")

    for name, support in kinds.items():
        if name not in variant.priors:
            cause = f"the law {variant.law!r} needs a prior for {name!r}. Give it a range."
            raise refusal(cause, "missing_prior")
        if variant.priors[name].distribution and name in correlated:
            cause = f"{name} has a distribution, and only ranges can be correlated."
            raise refusal(cause, "bad_correlation")
        try:
            _check_support(variant.priors[name], support)
        except ValueError as error:
            raise refusal(f"the prior for {name}: {error}.", "bad_prior") from None

    if variant.floor is not None and "floor_share" not in kinds:
        raise refusal("its law has no floor_share, so the floor cannot be given.", "no_floor")
    if isinstance(variant.floor, tuple) and variant.floor[0] >= variant.floor[1]:
        raise refusal("the floor's range must run from low to high.", "bad_prior")
    if np.linalg.eigvalsh(_correlation_matrix(variant, list(kinds)))[0] <= 1e-9:
        raise refusal("its correlations contradict each other. Weaken them.", "bad_correlation")


def _check_support(prior: Prior, support: Support) -> None:
    if prior.distribution:
        prior.quantiles(support)  # raises if most of it lies outside
        return
    least, most = BOUNDS[support]
    if prior.ends[0] <= least or prior.ends[1] >= most:
        where = "between 0 and 1" if support == "share" else "above 0"
        raise ValueError(f"it must lie {where}")


def _floor_share(floor: Floor, lowest_loss: float) -> Prior:
    if np.max(floor) >= lowest_loss:
        raise InputError(
            f"The floor {np.max(floor):g} is not below the ladder's lowest loss, "
            f"{lowest_loss:.5g}. Give a lower {option('floor')}, in the unit of the loss, or "
            "leave it out.",
            "floor_too_high",
        )
    if isinstance(floor, tuple):
        return Prior(range=(floor[0] / lowest_loss, floor[1] / lowest_loss))
    return Prior(value=floor / lowest_loss)


def _correlation_matrix(variant: Variant, names: list[str]) -> np.ndarray:
    matrix = np.eye(len(names))
    for pair in variant.correlations:
        # One of the pair may belong to a term that is not in play.
        if set(pair.between) <= set(names):
            first, second = map(names.index, pair.between)
            matrix[first, second] = pair.value
            matrix[second, first] = pair.value
    return matrix


def _set_priors(settings: dict, priors: Priors) -> None:
    """Write the user's priors into a variant's table."""
    for name, setting in priors.items():
        declared = _declared(name, setting)
        settings["priors"][name] = declared | {"reason": USER_REASON}
        if "distribution" in declared:
            settings["correlations"] = [
                pair for pair in settings["correlations"] if name not in pair["between"]
            ]


def _declared(name: str, setting: PriorSetting) -> dict[str, object]:
    """One prior as a variant file would declare it."""
    is_tensor = hasattr(setting, "owner")
    if not is_tensor:
        return {"range": setting} if np.iterable(setting) else {"value": setting}
    # Whoever has a tensor has imported PyMC already; nobody else should wait for it.
    from bayes_forecast.model.distributions import described

    try:
        distribution, parameters = described(setting)  # type: ignore[arg-type]
    except ValueError as error:
        raise InputError(f"The prior for {name}: {error}.", "bad_prior") from None
    return {"distribution": distribution, "parameters": parameters}
