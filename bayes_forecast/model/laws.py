"""Scaling laws, found by name, so that a saved fit holds no code.

A formula takes the parameters `p`, each `(draws, 1)` in NumPy or a scalar in PyTensor, and the
features `x`, each `(points,)`. It gives the loss in units of the ladder's typical final loss.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType, SimpleNamespace
from typing import Literal, get_args

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.model.error_model import ErrorModel
from bayes_forecast.model.features import CONSTANTS, FEATURES
from bayes_forecast.model.priors import Array, Support
from bayes_forecast.model.terms import TERMS, Formula, WithTerms, parameters_of

Need = Literal["sizes", "curves", "schedules"]
RESERVED_NAMES = (*ErrorModel.parameters, *ErrorModel.hero_priors, "floor", "chain", "draw")


@dataclass(frozen=True, eq=False)
class Law:
    """A formula, its parameters, and what a ladder must have for it."""

    name: str
    formula: Formula
    parameters: Mapping[str, Support]
    needs: frozenset[str]

    @property
    def built_in(self) -> bool:
        return getattr(self._base, "__module__", None) == __name__

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The names that the law itself looks up in `x`."""
        p = SimpleNamespace(**dict.fromkeys(self.parameters, np.full((1, 1), 0.5)))
        x = _Recorder()
        with np.errstate(all="ignore"):
            self._base(p, x, np)
        return tuple(vars(x))

    @cached_property
    def features(self) -> tuple[str, ...]:
        """What the formula is given: `FEATURES`, the columns that it reads, its terms' features."""
        features = list(FEATURES)
        features += [name for name in self.reads if name not in (*FEATURES, *CONSTANTS)]
        if isinstance(self.formula, WithTerms):
            for term in self.formula.terms:
                features += TERMS[term].features
        return tuple(features)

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
    added = parameters_of(terms)
    for name in added:
        if name in law.parameters:
            raise InputError(
                f"The law {law.name!r} and a term both have a parameter {name!r}. Rename it.",
                "bad_law",
            )
    return Law(
        name="+".join([law.name, *terms]),
        formula=WithTerms(law.formula, terms),
        parameters={**law.parameters, **added},
        needs=law.needs,
    )


_LAWS: dict[str, Law] = {}


def register_law(
    name: str, formula: Formula, *, parameters: Mapping[str, Support], needs: Collection[Need] = ()
) -> None:
    """Make a law available to model variants under `name`.

    Parameters
    ----------
    name : str
    formula : callable
        `formula(p, x, xp)` returns the loss in units of the ladder's typical final loss, from the
        parameters `p` and the checkpoints `x`, using only operators and the functions of `xp`
        (NumPy or PyTensor). Besides the features in docs/model.md, `x` has any numeric column of
        the ladder and the hero's plan, by name and as it stands.
    parameters : dict
        Each one's kind: "share" (0 to 1), "positive", "exponent" (positive) or "real".
    needs : list of str, optional
        What a ladder must have: any of "sizes", "curves" and "schedules".

    Examples
    --------
    >>> def with_batch(p, x, xp):
    ...     compute = xp.exp(-p.gamma * (x.log_size + x.log_tokens))
    ...     return 0.5 + p.amplitude * compute / 2 + p.cost * xp.log(x.batch_tokens / 4e6)
    >>> kinds = {"amplitude": "positive", "gamma": "exponent", "cost": "real"}
    >>> bf.register_law("batch", with_batch, parameters=kinds)
    >>> bf.load_model("compute").with_law("batch", {"cost": (-0.01, 0.01)}).law
    'batch'
    """
    if name in _LAWS and _LAWS[name].built_in:
        raise InputError(f"{name!r} is a built-in law. Choose another name.", "bad_law")
    for parameter, support in parameters.items():
        if parameter in RESERVED_NAMES or not parameter.isidentifier():
            raise InputError(
                f"A law's parameter cannot be named {parameter!r}. Choose another name.", "bad_law"
            )
        if support not in get_args(Support):
            known = ", ".join(get_args(Support))
            raise InputError(
                f"{parameter} has the kind {support!r}. Use one of {known}.", "bad_law"
            )
    for need in needs:
        if need not in get_args(Need):
            known = ", ".join(get_args(Need))
            raise InputError(f"A law cannot need {need!r}. Use any of {known}.", "bad_law")
    _LAWS[name] = Law(name, formula, dict(parameters), frozenset(needs))


def find_law(name: str) -> Law:
    """The law that was registered under this name."""
    if name not in _LAWS:
        raise InputError(
            f"The law {name!r} is not known here; these are: {', '.join(_LAWS)}. If it is your "
            "own, call bayes_forecast.register_law() for it in Python first.",
            "unknown_law",
        )
    return _LAWS[name]


def adopt_law(law: Law) -> None:
    """Register a law that another process checked."""
    if not law.built_in:
        _LAWS[law.name] = law


def _floor_and_reducible(p: SimpleNamespace, x: SimpleNamespace) -> tuple[Array, Array]:
    """The floor E, and the reducible loss R at the ladder's centre."""
    floor = p.floor_share * x.lowest_loss
    return floor, p.amplitude * (1 - floor)


def _share_left(
    p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType, log_data: Array, coupling: Array
) -> Array:
    """The reducible loss over that at the centre: (s e^(-alpha n/k) + (1-s) e^(-beta d/k))^k."""
    # The prior of size_share is for 20 tokens per parameter, so it is moved to the ladder's ratio.
    shift = (p.alpha + p.beta) / (2 * coupling) * x.log_overtraining
    size_odds = p.size_share / (1 - p.size_share) * xp.exp(shift)
    size_term = size_odds * xp.exp(-p.alpha / coupling * x.log_size)
    data_term = xp.exp(-p.beta / coupling * log_data)
    return xp.exp(coupling * xp.log((size_term + data_term) / (1 + size_odds)))


def chinchilla(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """E + A / N^alpha + B / D^beta, in size and tokens seen (Hoffmann et al.)."""
    floor, reducible = _floor_and_reducible(p, x)
    return floor + reducible * _share_left(p, x, xp, x.log_tokens, 1.0)


def coupled(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """E + ((A / N^alpha)^(1/k) + (B / D^beta)^(1/k))^k."""
    floor, reducible = _floor_and_reducible(p, x)
    return floor + reducible * _share_left(p, x, xp, x.log_tokens, p.coupling)


def _before_annealing(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType, due: Array) -> Array:
    """The coupled law in rate-weighted tokens, plus the share `due` of the annealing gain."""
    floor, reducible = _floor_and_reducible(p, x)
    left = _share_left(p, x, xp, x.log_area, p.coupling)
    by_compute = p.anneal_compute_slope * (x.log_size + x.log_length)
    by_ratio = p.anneal_ratio_slope * (x.log_length - x.log_size)
    annealing_gain = p.anneal_gain * xp.sqrt(left) * xp.exp(by_compute + by_ratio)
    return floor + reducible * left + due * annealing_gain


def whole_curve(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """The annealing gain that is still due is in proportion to the recent learning rate."""
    return _before_annealing(p, x, xp, x.recent_lr)


def annealing(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """Learns how late, and how far from linearly, the loss answers a drop in the learning rate."""
    # Three memories stand in for the Multi-Power Law's slowly saturating response to each drop.
    quick = p.instant_share * x.lr + (1 - p.instant_share) * x.recent_lr
    felt = p.slow_share * x.slow_lr + (1 - p.slow_share) * quick
    return _before_annealing(p, x, xp, xp.exp(p.lr_power * xp.log(felt + 1e-6)))


def _log_curve_shape(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """The log of the reducible loss over that at the end of the run: -p log f + q (1 - f)."""
    return -p.early_steepness * xp.log(x.progress) + p.late_steepness * (1 - x.progress)


def compute(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """E + R C^-gamma, with one curve shape for every run."""
    floor, reducible = _floor_and_reducible(p, x)
    log_compute = x.log_size + x.log_length
    return floor + reducible * xp.exp(_log_curve_shape(p, x, xp) - p.gamma * log_compute)


def per_progress(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
    """E + R(f) C^-gamma(f), with both smooth in the share f of the run."""
    floor, reducible = _floor_and_reducible(p, x)
    to_go = 1 - x.progress
    log_amplitude = _log_curve_shape(p, x, xp) + p.bend * to_go * x.progress
    log_steepening = p.gamma_late_slope * to_go - p.gamma_early_slope * xp.log(x.progress)
    exponent = p.gamma * xp.exp(log_steepening)
    return floor + reducible * xp.exp(log_amplitude - exponent * (x.log_size + x.log_length))


_CHINCHILLA: dict[str, Support] = {
    "floor_share": "share",
    "amplitude": "positive",
    "size_share": "share",
    "alpha": "exponent",
    "beta": "exponent",
}
_COUPLED: dict[str, Support] = {**_CHINCHILLA, "coupling": "positive"}
_WHOLE_CURVE: dict[str, Support] = {
    **_COUPLED,
    "anneal_gain": "positive",
    "anneal_compute_slope": "real",
    "anneal_ratio_slope": "real",
}
_ANNEALING: dict[str, Support] = {
    **_WHOLE_CURVE,
    "instant_share": "share",
    "slow_share": "share",
    "lr_power": "positive",
}
_COMPUTE: dict[str, Support] = {
    "floor_share": "share",
    "amplitude": "positive",
    "gamma": "exponent",
    "early_steepness": "real",
    "late_steepness": "real",
}
_PER_PROGRESS: dict[str, Support] = {
    **_COMPUTE,
    "bend": "real",
    "gamma_late_slope": "real",
    "gamma_early_slope": "real",
}

register_law("chinchilla", chinchilla, parameters=_CHINCHILLA, needs=["sizes"])
register_law("coupled", coupled, parameters=_COUPLED, needs=["sizes"])
register_law("whole-curve", whole_curve, parameters=_WHOLE_CURVE)
register_law("annealing", annealing, parameters=_ANNEALING, needs=["curves", "schedules"])
register_law("compute", compute, parameters=_COMPUTE)
register_law("per-progress", per_progress, parameters=_PER_PROGRESS)
