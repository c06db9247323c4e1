"""Terms that enter any law when the plan's columns call for them: sparsity, repeated data, a change of data mix.

A saved fit's forecasts depend on the forms and constants here, so they change only with a new version of the law.
docs/plans.md has the equations.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace

import numpy as np

from bayes_forecast.model.features import Points
from bayes_forecast.model.priors import Array, Kind, Prior, bound, unbound

TINY = 1e-9  # keeps the log of no repeats finite
USUAL_REPEATS, USUAL_UNIQUE = 15.0, np.log(3.0)  # `overfit` is for 16 epochs over 3B tokens
SATURATION = 60.0  # repeats; beyond them, a model has memorised what it can
LOSS_PER_LOG_TOKENS = 0.04  # typical of real ladders, as a share of the loss

# Standard deviations in log loss of what each term misses, and the distances in logs over which that changes.
SPARSITY_ERROR, SPARSITY_REACH = 0.005, 5.0  # for each e-fold of sparsity
REPEATS_ERROR, REPEATS_REACH = 0.5, 3.0  # as a share of the usual cost of those repeats
REPEATS_OWN, REPEATS_OWN_REACH = (
    0.15,
    0.5,
)  # the same, for what one size and number of epochs does not share
MIX_SIZES = {
    "onset": 0.15,
    "tokens": 0.04,
    "share": 0.01,
}  # of the effect itself, which the rungs then show
MIX_DRIFT, MIX_REACH = 0.002, 4.0  # for each e-fold of the mix's share
# Variants of one base run share its offset, so their agreement is no evidence that the offset is small.
BASE_ERROR, BASE_SIZE_REACH, BASE_LENGTH_REACH = 0.0025, 0.2, 1.0
DROP_ERROR = 0.02  # for a rate that has just fallen from the peak to 0; half of it stays


@dataclass(frozen=True, eq=False)
class Term:
    """`apply(p, x, xp)` gives what to add to some features of `x`, and what to add to the log of the law."""

    name: str
    apply: Callable[[SimpleNamespace, SimpleNamespace, ModuleType], tuple[dict[str, Array], Array]]
    features: tuple[str, ...]
    priors: Mapping[str, tuple[Kind, Prior]]

    @property
    def parameters(self) -> dict[str, Kind]:
        return {name: kind for name, (kind, _) in self.priors.items()}


def _sparsity(
    p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType
) -> tuple[dict[str, Array], Array]:
    """Experts make a model act as a larger dense one, with diminishing returns."""
    own, usual = (
        xp.exp(-p.sparsity_fade * getattr(x, f"sparsity.{name}")) for name in ("own", "usual")
    )
    return {"log_size": p.sparsity_gain * (usual - own) / p.sparsity_fade}, 0.0


def _repeats(
    p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType
) -> tuple[dict[str, Array], Array]:
    """Repeated tokens count for less (Muennighoff et al.), and a model that is large for its data overfits."""

    def log_worth(repeats: Array) -> Array:
        return xp.log(1 + p.repeat_limit * (1 - xp.exp(-repeats / p.repeat_limit))) - xp.log(
            1 + repeats
        )

    seen, planned, log_params, log_unique = (getattr(x, name) for name in TERMS["repeats"].features)
    exposure = (seen + TINY) / USUAL_REPEATS * (USUAL_REPEATS + SATURATION) / (seen + SATURATION)
    log_penalty = p.overfit_epoch_power * xp.log(exposure) + p.overfit_size_power * (
        log_params - log_unique
    )
    penalty = p.overfit * xp.exp(log_penalty + p.overfit_scale_power * (log_unique - USUAL_UNIQUE))
    shifts = {
        "log_tokens": log_worth(seen),
        "log_area": log_worth(seen),
        "log_length": log_worth(planned),
    }
    return shifts, xp.log(1 + penalty * seen / (seen + TINY))


def _stated_mix(
    p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType
) -> tuple[dict[str, Array], Array]:
    return {}, getattr(x, "mix.shift")


def _prior(kind: Kind, low: float, high: float, reason: str) -> tuple[Kind, Prior]:
    return kind, Prior(range=(low, high), reason=reason)


TERMS = {
    term.name: term
    for term in (
        Term(
            "sparsity",
            _sparsity,
            ("sparsity.own", "sparsity.usual"),
            {
                "sparsity_gain": _prior(
                    "positive",
                    0.25,
                    0.9,
                    "At 0.5, a model acts as the geometric mean of its active and total size.",
                ),
                "sparsity_fade": _prior(
                    "positive", 0.04, 0.4, "Each doubling of the experts gives a little less."
                ),
            },
        ),
        Term(
            "repeats",
            _repeats,
            ("repeats.seen", "repeats.planned", "repeats.log_params", "repeats.log_unique"),
            {
                "repeat_limit": _prior(
                    "positive",
                    5,
                    60,
                    "All repeats together are worth this many fresh epochs; Muennighoff et al.: 15.",
                ),
                "overfit": _prior(
                    "positive",
                    0.01,
                    0.25,
                    "The share of the loss that 16 epochs add, for 3B parameters and tokens.",
                ),
                "overfit_epoch_power": _prior(
                    "positive", 1.0, 2.2, "Overfitting grows faster than the repeats."
                ),
                "overfit_size_power": _prior(
                    "positive", 0.8, 1.6, "It grows about as parameters over unique tokens."
                ),
                "overfit_scale_power": _prior(
                    "real", -0.1, 0.4, "At the same ratio, larger models overfit more."
                ),
            },
        ),
        Term("mix", _stated_mix, ("mix.shift",), {}),
    )
}
PARAMETERS = {name: kind for term in TERMS.values() for name, kind in term.parameters.items()}


@dataclass(frozen=True)
class WithTerms:
    """A law's formula inside some terms."""

    base: Callable[[SimpleNamespace, SimpleNamespace, ModuleType], Array]
    terms: tuple[str, ...]

    def __call__(self, p: SimpleNamespace, x: SimpleNamespace, xp: ModuleType) -> Array:
        shifted, log_factor = dict(vars(x)), 0.0
        for name in self.terms:
            shifts, added = TERMS[name].apply(p, x, xp)
            shifted |= {feature: shifted[feature] + shift for feature, shift in shifts.items()}
            log_factor = log_factor + added
        return self.base(p, SimpleNamespace(**shifted), xp) * xp.exp(log_factor)


def terms_in(points: Points) -> tuple[str, ...]:
    """The terms that do something at these points."""
    return tuple(
        name
        for name, term in TERMS.items()
        if any(points.feature(each).any() for each in term.features)
    )


def default_priors(terms: Iterable[str]) -> dict[str, Prior]:
    return {name: prior for term in terms for name, (_, prior) in TERMS[term].priors.items()}


def discrepancy(a: Points, b: Points) -> np.ndarray | float:
    """What the terms miss, as a covariance of log loss; 0 for plans without their columns.

    It is what keeps heavily repeated rungs from bending the base law. The effect of a mix that the rungs show is
    linear, so it is here too, integrated out with the rest.
    """
    total: np.ndarray | float = 0.0
    both = [name for name in a.extra if name in b.extra]
    if "ladder.variants" in both:
        total += BASE_ERROR**2 * _same_base(a, b)
    if "sparsity.own" in both:
        first, second = (
            points.feature("sparsity.own") - points.feature("sparsity.usual") for points in (a, b)
        )
        nearness = _nearness(
            a, b, SPARSITY_REACH, lambda x: x.table(["log_size", "log_tokens", "sparsity.own"])
        )
        total += SPARSITY_ERROR**2 * np.outer(first, second) * nearness
    if "repeats.seen" in both:
        # Without rungs that repeat, the priors are wide already, and unlike a Gaussian they keep the cost above 0.
        smooth = (
            REPEATS_ERROR**2 * _nearness(a, b, REPEATS_REACH, _place_in_repeats)
            if "ladder.repeats" in both
            else 0
        )
        own = _nearness(
            a, b, REPEATS_OWN_REACH, lambda x: np.log1p(x.table(["repeats.planned"]))
        ) * _same_base(a, b)
        total += np.outer(usual_cost_of_repeats(a), usual_cost_of_repeats(b)) * (
            smooth + REPEATS_OWN**2 * own
        )
    for name in both:
        if name.startswith("mix.onset."):
            for part, size in MIX_SIZES.items():
                total += size**2 * np.outer(
                    *(points.extra[name.replace("onset", part, 1)] for points in (a, b))
                )
            grown = name.replace("onset", "grown", 1)
            nearness = _nearness(
                a, b, MIX_REACH, lambda x: x.table(["log_size", "log_tokens", grown])
            )  # noqa: B023
            total += MIX_DRIFT**2 * np.outer(a.feature(grown), b.feature(grown)) * nearness
    if "phases.drop" in both and "ladder.phases" in both:
        total += DROP_ERROR**2 * np.outer(a.extra["phases.drop"], b.extra["phases.drop"])
    return total


def stated_spread(points: Points) -> np.ndarray:
    """Rows of standard deviations for the mixes and fast drops that no rung shows. No scale shrinks them."""
    rows = [values for name, values in points.extra.items() if name.startswith("mix.spread.")]
    if "phases.drop" in points.extra and "ladder.phases" not in points.extra:
        rows.append(DROP_ERROR * points.extra["phases.drop"])
    return np.reshape(rows, (len(rows), len(points)))


def usual_cost_of_repeats(points: Points) -> np.ndarray:
    """In log loss, against as many fresh tokens, at the centre of the default priors."""
    x = SimpleNamespace(**{name: points.feature(name) for name in TERMS["repeats"].features})
    shifts, penalty = _repeats(_centres(), x, np)
    return np.asarray(penalty - LOSS_PER_LOG_TOKENS * shifts["log_tokens"])


@cache
def _centres() -> SimpleNamespace:
    priors = TERMS["repeats"].priors.items()
    return SimpleNamespace(
        **{n: bound(kind, unbound(kind, np.array(p.range)).mean(), np) for n, (kind, p) in priors}
    )


def _same_base(a: Points, b: Points) -> np.ndarray:
    return _nearness(
        a,
        b,
        1.0,
        lambda x: np.array([x.log_size / BASE_SIZE_REACH, x.log_length / BASE_LENGTH_REACH]),
    )


def _place_in_repeats(points: Points) -> np.ndarray:
    return np.array(
        [
            points.log_size,
            points.feature("repeats.log_unique"),
            np.log1p(points.feature("repeats.seen")),
        ]
    )


def _nearness(
    a: Points, b: Points, reach: float, place: Callable[[Points], np.ndarray]
) -> np.ndarray:
    """The Matérn 3/2 correlation between points with these coordinates, a row each."""
    squares = sum(
        (first[:, None] - second) ** 2 for first, second in zip(place(a), place(b), strict=True)
    )
    scaled = np.sqrt(3 * squares) / reach
    return (1 + scaled) * np.exp(-scaled)
