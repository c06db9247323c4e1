"""Scaling laws, found by name, so that a saved fit holds no code."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType, SimpleNamespace
from typing import Literal, get_args

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.model.error_models import ErrorModel
from bayes_forecast.model.features import CONSTANTS, FEATURES
from bayes_forecast.model.priors import Array, Kind
from bayes_forecast.model.terms import TERMS, WithTerms

Need = Literal["sizes", "curves", "schedules"]
Formula = Callable[[SimpleNamespace, SimpleNamespace, ModuleType], Array]


@dataclass(frozen=True, eq=False)
class Law:
    name: str
    formula: Formula
    parameters: Mapping[str, Kind]
    needs: frozenset[str]

    @property
    def built_in(self) -> bool:
        return getattr(self._base, "__module__", None) == __name__

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The names that the law itself looks up in `x`."""
        x = _Recorder()
        with np.errstate(all="ignore"):
            self._base(
                SimpleNamespace(**dict.fromkeys(self.parameters, np.full((1, 1), 0.5))), x, np
            )
        return tuple(vars(x))

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The rows that the formula is given: `FEATURES`, the plan columns that it reads, and its terms' features."""
        terms = self.formula.terms if isinstance(self.formula, WithTerms) else ()
        columns = [name for name in self.reads if name not in (*FEATURES, *CONSTANTS)]
        return (
            *FEATURES,
            *columns,
            *(feature for term in terms for feature in TERMS[term].features),
        )

    @property
    def _base(self) -> Formula:
        return self.formula.base if isinstance(self.formula, WithTerms) else self.formula


class _Recorder(SimpleNamespace):
    """An `x` that has whatever it is asked for, and remembers it."""

    def __getattr__(self, name: str) -> np.ndarray:
        return vars(self).setdefault(name, np.full(1, 0.5))


@cache
def with_terms(law: Law, terms: tuple[str, ...]) -> Law:
    """The law inside these terms, with their parameters after its own."""
    if not terms:
        return law
    added = {name: kind for term in terms for name, kind in TERMS[term].parameters.items()}
    if shared := added.keys() & law.parameters.keys():
        raise InputError(
            f"The law {law.name!r} and a term both have a parameter {shared.pop()!r}. Rename it.",
            "bad_law",
        )
    return Law(
        "+".join([law.name, *terms]),
        WithTerms(law.formula, terms),
        {**law.parameters, **added},
        law.needs,
    )


_LAWS: dict[str, Law] = {}


def register_law(
    name: str, formula: Formula, *, parameters: Mapping[str, Kind], needs: Collection[Need] = ()
) -> None:
    """Make a law available to model variants under `name`.

    Parameters
    ----------
    name : str
    formula : callable
        `formula(p, x, xp)` returns the loss in units of the ladder's typical final loss, from the parameters `p` and
        the checkpoints `x`, using only operators and the functions of `xp` (NumPy or PyTensor). Besides the features
        in docs/model.md, `x` has any numeric column of the ladder and the hero's plan, by name and as it stands.
    parameters : dict
        Each one's kind: "share" (0 to 1), "positive", "exponent" (positive) or "real".
    needs : list of str, optional
        What a ladder must have: any of "sizes", "curves" and "schedules".

    Examples
    --------
    >>> def with_batch(p, x, xp):
    ...     compute = xp.exp(-p.gamma * (x.log_size + x.log_tokens))
    ...     return 0.5 + p.amplitude * compute / 2 + p.cost * xp.log(x.batch_tokens / 4e6)
    >>> bf.register_law("batch", with_batch, parameters={"amplitude": "positive", "gamma": "exponent", "cost": "real"})
    >>> bf.load_model("compute").with_law("batch", {"cost": (-0.01, 0.01)}).law
    'batch'
    """
    if name in _LAWS and _LAWS[name].built_in:
        raise InputError(f"{name!r} is a built-in law. Choose another name.", "bad_law")
    for parameter, kind in parameters.items():
        if (
            parameter in (*ErrorModel.parameters, "floor", "chain", "draw")
            or not parameter.isidentifier()
        ):
            raise InputError(
                f"A law's parameter cannot be named {parameter!r}. Choose another name.", "bad_law"
            )
        if kind not in get_args(Kind):
            raise InputError(
                f"{parameter} has the kind {kind!r}. Use one of {', '.join(get_args(Kind))}.",
                "bad_law",
            )
    if unknown := set(needs) - set(get_args(Need)):
        raise InputError(
            f"A law cannot need {unknown.pop()!r}. Use any of {', '.join(get_args(Need))}.",
            "bad_law",
        )
    _LAWS[name] = Law(name, formula, dict(parameters), frozenset(needs))


def find_law(name: str) -> Law:
    if name not in _LAWS:
        raise InputError(
            f"The law {name!r} is not known here; these are: {', '.join(_LAWS)}. If it is your own, call "
            "bayes_forecast.register_law() for it in Python before you fit or load.",
            "unknown_law",
        )
    return _LAWS[name]


def adopt_law(law: Law) -> None:
    """Register a law that another process checked."""
    if not law.built_in:
        _LAWS[law.name] = law


CHINCHILLA: dict[str, Kind] = {
    "floor_share": "share",
    "amplitude": "positive",
    "size_share": "share",
    "alpha": "exponent",
    "beta": "exponent",
}


def floor_and_room(p: SimpleNamespace, x: SimpleNamespace) -> tuple[Array, Array]:
    """The floor, and the loss above it at the ladder's centre."""
    floor = p.floor_share * x.lowest_loss
    return floor, p.amplitude * (1 - floor)


def reducible(
    p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType, log_data: Array, coupling: Array
) -> Array:
    """The loss above the floor, relative to its value at the ladder's centre."""
    # size_share is for 20 tokens a parameter at the centre's compute, where its prior is known; move it to the centre.
    shift = (p.alpha + p.beta) / (2 * coupling) * x.log_overtraining
    size_odds = p.size_share / (1 - p.size_share) * xp.exp(shift)
    terms = size_odds * xp.exp(-p.alpha / coupling * x.log_size) + xp.exp(
        -p.beta / coupling * log_data
    )
    return xp.exp(coupling * xp.log(terms / (1 + size_odds)))


def chinchilla(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """The Chinchilla law in size and tokens seen, and its coupled form."""
    floor, room = floor_and_room(p, x)
    return floor + room * reducible(p, x, xp, x.log_tokens, 1.0)


def coupled(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    floor, room = floor_and_room(p, x)
    return floor + room * reducible(p, x, xp, x.log_tokens, p.coupling)


register_law("chinchilla", chinchilla, parameters=CHINCHILLA, needs=["sizes"])
register_law("coupled", coupled, parameters={**CHINCHILLA, "coupling": "positive"}, needs=["sizes"])


WHOLE_CURVE: dict[str, Kind] = {
    **CHINCHILLA,
    "coupling": "positive",
    "anneal_gain": "positive",
    "anneal_compute_slope": "real",
    "anneal_ratio_slope": "real",
}


def with_heat(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType, heat: Array) -> Array:
    """The loss when the share `heat` of the gain from annealing is yet to be collected."""
    floor, room = floor_and_room(p, x)
    left = reducible(p, x, xp, x.log_area, p.coupling)
    trend = p.anneal_compute_slope * (x.log_size + x.log_length)
    trend += p.anneal_ratio_slope * (x.log_length - x.log_size)
    return floor + room * left + p.anneal_gain * heat * xp.sqrt(left) * xp.exp(trend)


def whole_curve(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """The coupled law in size and learning-rate-weighted tokens, plus what annealing has still to give."""
    return with_heat(p, x, xp, x.recent_lr)


register_law("whole-curve", whole_curve, parameters=WHOLE_CURVE)


def annealing(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """A law that learns how the loss answers a drop in the learning rate: how late, and how far from linearly."""
    # Three memories stand in for the Multi-Power Law's slowly saturating response to each drop.
    quick = p.instant_share * x.lr + (1 - p.instant_share) * x.recent_lr
    felt = p.slow_share * x.slow_lr + (1 - p.slow_share) * quick
    return with_heat(p, x, xp, xp.exp(p.lr_power * xp.log(felt + 1e-6)))


register_law(
    "annealing",
    annealing,
    parameters={
        **WHOLE_CURVE,
        "instant_share": "share",
        "slow_share": "share",
        "lr_power": "positive",
    },
    needs=["curves", "schedules"],
)


COMPUTE: dict[str, Kind] = {
    "floor_share": "share",
    "amplitude": "positive",
    "gamma": "exponent",
    "early_steepness": "real",
    "late_steepness": "real",
}


def log_shape(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """The log of the loss above the floor, relative to the end of the run."""
    return -p.early_steepness * xp.log(x.progress) + p.late_steepness * (1 - x.progress)


def compute(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """A power law in compute with a floor, and one curve shape for every run."""
    floor, room = floor_and_room(p, x)
    return floor + room * xp.exp(log_shape(p, x, xp) - p.gamma * (x.log_size + x.log_length))


register_law("compute", compute, parameters=COMPUTE)


def per_progress(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """A compute law at each share of training, its amplitude and exponent varying smoothly along the run."""
    floor, room = floor_and_room(p, x)
    to_go = 1 - x.progress
    log_amplitude = log_shape(p, x, xp) + p.bend * to_go * x.progress
    exponent = p.gamma * xp.exp(
        p.gamma_late_slope * to_go - p.gamma_early_slope * xp.log(x.progress)
    )
    return floor + room * xp.exp(log_amplitude - exponent * (x.log_size + x.log_length))


register_law(
    "per-progress",
    per_progress,
    parameters={
        **COMPUTE,
        "bend": "real",
        "gamma_late_slope": "real",
        "gamma_early_slope": "real",
    },
)
