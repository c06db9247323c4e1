"""Terms that enter any law when a plan calls for them: sparsity, repeated data, a stated mix.

docs/plans.md has the equations. What each term misses is in `error_terms.py`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType, SimpleNamespace

import numpy as np

from bayes_forecast.model.features import REPEAT_FEATURES, SPARSITY_FEATURES, Points
from bayes_forecast.model.priors import Array, Prior, Support, bound, unbound

# A law's formula: the loss from the parameters `p` and features `x`, in NumPy or PyTensor (`xp`).
Formula = Callable[[SimpleNamespace, SimpleNamespace, ModuleType], Array]

TINY = 1e-9  # keeps the log of no repeats finite
# Definition: the parameter `overfit` is for 15 repeats of 3B tokens.
REFERENCE_REPEATS = 15.0
REFERENCE_LOG_UNIQUE = np.log(3.0)
# Learnt from Muennighoff et al.'s runs: beyond so many repeats, a model has memorised what it can.
SATURATION = 60.0
# Learnt: how much log loss falls with log tokens on a typical ladder.
LOSS_PER_LOG_TOKENS = 0.04


@dataclass(frozen=True)
class Effect:
    """What a term adds to the log of the law, and to features before the law reads them."""

    log_loss: Array = 0.0
    features: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class LawTerm:
    """A term's formula, the features that it reads, and its parameters with their priors."""

    effect: Callable[[SimpleNamespace, SimpleNamespace, ModuleType], Effect]
    features: tuple[str, ...]
    parameters: Mapping[str, Support] = field(default_factory=dict)
    priors: Mapping[str, Prior] = field(default_factory=dict)


def _sparsity(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Effect:
    """Experts make a model act as a larger dense one: log size grows by g (1 - exp(-f s)) / f."""
    own = xp.exp(-p.sparsity_fade * x.sparsity_own)
    usual = xp.exp(-p.sparsity_fade * x.sparsity_usual)
    return Effect(features={"log_size": p.sparsity_gain * (usual - own) / p.sparsity_fade})


def _repeats(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Effect:
    """Repeated tokens count for less (Muennighoff et al.), and a model that is large overfits.

    After r repeats of U tokens, they are worth U (1 + R (1 - exp(-r / R))), and the loss of N
    parameters is multiplied by 1 + P exposure(r)^a (N / U)^b (U / 3B)^c.
    """

    def log_worth(repeats: Array) -> Array:
        effective_epochs = 1 + p.repeat_limit * (1 - xp.exp(-repeats / p.repeat_limit))
        return xp.log(effective_epochs) - xp.log(1 + repeats)

    seen = x.repeats_seen
    saturation = (REFERENCE_REPEATS + SATURATION) / (seen + SATURATION)
    exposure = (seen + TINY) / REFERENCE_REPEATS * saturation
    log_penalty = (
        p.overfit_epoch_power * xp.log(exposure)
        + p.overfit_size_power * (x.repeats_log_params - x.repeats_log_unique)
        + p.overfit_scale_power * (x.repeats_log_unique - REFERENCE_LOG_UNIQUE)
    )
    has_repeated = seen / (seen + TINY)
    return Effect(
        log_loss=xp.log(1 + p.overfit * xp.exp(log_penalty) * has_repeated),
        features={
            "log_tokens": log_worth(seen),
            "log_area": log_worth(seen),
            "log_length": log_worth(x.repeats_planned),
        },
    )


def _stated_mix(p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Effect:
    return Effect(log_loss=x.mix_shift)


TERMS = {
    "sparsity": LawTerm(
        _sparsity,
        SPARSITY_FEATURES,
        parameters={"sparsity_gain": "positive", "sparsity_fade": "positive"},
        priors={
            "sparsity_gain": Prior(
                range=(0.25, 0.9),
                reason="At 0.5, a model acts as the geometric mean of its active and total size.",
            ),
            "sparsity_fade": Prior(
                range=(0.04, 0.4), reason="Each doubling of the experts gives a little less."
            ),
        },
    ),
    "repeats": LawTerm(
        _repeats,
        REPEAT_FEATURES,
        parameters={
            "repeat_limit": "positive",
            "overfit": "positive",
            "overfit_epoch_power": "positive",
            "overfit_size_power": "positive",
            "overfit_scale_power": "real",
        },
        priors={
            "repeat_limit": Prior(
                range=(5, 60),
                reason="All repeats together are worth this many fresh epochs; "
                "Muennighoff et al.: 15.",
            ),
            "overfit": Prior(
                range=(0.01, 0.25),
                reason="The share of the loss that 16 epochs add, for 3B parameters and tokens.",
            ),
            "overfit_epoch_power": Prior(
                range=(1.0, 2.2), reason="Overfitting grows faster than the repeats."
            ),
            "overfit_size_power": Prior(
                range=(0.8, 1.6), reason="It grows about as parameters over unique tokens."
            ),
            "overfit_scale_power": Prior(
                range=(-0.1, 0.4), reason="At the same ratio, larger models overfit more."
            ),
        },
    ),
    "mix": LawTerm(_stated_mix, ("mix_shift",)),
}


def parameters_of(terms: Iterable[str]) -> dict[str, Support]:
    """The parameters of these terms, in order."""
    parameters: dict[str, Support] = {}
    for term in terms:
        parameters |= TERMS[term].parameters
    return parameters


def default_priors(terms: Iterable[str]) -> dict[str, Prior]:
    """The priors that these terms have unless a variant gives others."""
    priors: dict[str, Prior] = {}
    for term in terms:
        priors |= TERMS[term].priors
    return priors


PARAMETERS = parameters_of(TERMS)


@dataclass(frozen=True)
class WithTerms:
    """A law's formula inside some terms."""

    base: Formula
    terms: tuple[str, ...]

    def __call__(self, p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
        shifted = SimpleNamespace(**vars(x))
        log_factor: Array = 0.0
        for name in self.terms:
            effect = TERMS[name].effect(p, x, xp)
            log_factor = log_factor + effect.log_loss
            for feature, shift in effect.features.items():
                setattr(shifted, feature, getattr(shifted, feature) + shift)
        return self.base(p, shifted, xp) * xp.exp(log_factor)


def terms_in(points: Points) -> tuple[str, ...]:
    """The terms that do something at these points."""
    return tuple(name for name, term in TERMS.items() if points.table(term.features).any())


def usual_cost_of_repeats(points: Points) -> np.ndarray:
    """The log loss that repeats add over as many fresh tokens, at the centre of their priors."""
    x = SimpleNamespace(**{name: points.feature(name) for name in REPEAT_FEATURES})
    effect = _repeats(_central_repeat_parameters(), x, np)
    return np.asarray(effect.log_loss - LOSS_PER_LOG_TOKENS * effect.features["log_tokens"])


@cache
def _central_repeat_parameters() -> SimpleNamespace:
    term = TERMS["repeats"]
    centres = {}
    for name, support in term.parameters.items():
        ends = unbound(support, np.array(term.priors[name].range))
        centres[name] = bound(support, ends.mean())
    return SimpleNamespace(**centres)
