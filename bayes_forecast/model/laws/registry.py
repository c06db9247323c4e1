"""What a law is, and the table of those that are known."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from bayes_forecast.errors import InputError

Kind = Literal["share", "positive", "exponent", "real"]
Need = Literal["sizes", "curves", "schedules"]
Formula = Callable[[Any, Any, Any], Any]
ERROR_PARAMETERS: dict[str, Kind] = {"law_scale": "positive", "run_scale": "positive", "surprise": "positive"}


@dataclass(frozen=True, eq=False)
class Law:
    name: str
    formula: Formula
    parameters: Mapping[str, Kind]
    needs: frozenset[str]

    @property
    def built_in(self) -> bool:
        return str(getattr(self.formula, "__module__", "")).startswith(f"{__package__}.")

    @property
    def kinds(self) -> dict[str, Kind]:
        """Every sampled parameter in order: the law's, then the error model's."""
        return {**self.parameters, **ERROR_PARAMETERS}


_LAWS: dict[str, Law] = {}


def register_law(name: str, formula: Formula, *, parameters: Mapping[str, Kind], needs: Collection[Need] = ()) -> None:
    """Make a law available to model variants under `name`.

    `formula(p, x, xp)` returns the loss in units of the ladder's typical final loss, from the parameters `p`
    and the checkpoints `x`, using only operators and the functions of `xp` (NumPy or PyTensor).
    `parameters` gives each one's kind: "share" (0 to 1), "positive", "exponent" (positive) or "real".
    `needs` lists what a ladder must have: "sizes", "curves", "schedules".
    """
    if name in _LAWS and _LAWS[name].built_in:
        raise InputError(f"{name!r} is a built-in law. Choose another name.")
    for parameter, kind in parameters.items():
        if parameter in (*ERROR_PARAMETERS, "floor", "chain", "draw") or not parameter.isidentifier():
            raise InputError(f"A law's parameter cannot be named {parameter!r}. Choose another name.")
        if kind not in get_args(Kind):
            raise InputError(f"{parameter} has the kind {kind!r}. Use one of {', '.join(get_args(Kind))}.")
    if unknown := set(needs) - set(get_args(Need)):
        raise InputError(f"A law cannot need {unknown.pop()!r}. Use any of {', '.join(get_args(Need))}.")
    _LAWS[name] = Law(name, formula, dict(parameters), frozenset(needs))


def find_law(name: str) -> Law:
    if name not in _LAWS:
        raise InputError(
            f"The law {name!r} is not known here; these are: {', '.join(_LAWS)}. If it is your own, call "
            "bayes_forecast.register_law() for it in Python before you fit or load."
        )
    return _LAWS[name]


def adopt_law(law: Law) -> None:
    """Register a law that another process checked."""
    if not law.built_in:
        _LAWS[law.name] = law
