"""The model as PyMC users read it. It is the reference that the accelerator in `_fast` has to agree with."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_forecast.model.distributions import named_distribution
from bayes_forecast.model.error_models import ErrorModel
from bayes_forecast.model.error_models.base import rotated_variances
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import BOUNDS, JointPrior, Prior, bound

NORMAL_ON_ITS_SCALE = {
    "share": pm.LogitNormal,
    "positive": pm.LogNormal,
    "exponent": pm.LogNormal,
    "real": pm.Normal,
}


def pymc_model(model: LadderModel) -> pm.Model:
    data, errors = model.data, model.errors
    rows = [
        f"{run} at {100 * share:.4g}%"
        for run, share in zip(data.points.run, data.points.progress, strict=True)
    ]
    with pm.Model(
        coords={"row": rows if len(set(rows)) == len(rows) else range(len(rows))}
    ) as built:
        parameters = declare_priors(model.prior)
        if "floor_share" in parameters:
            pm.Deterministic("floor", parameters["floor_share"] * data.scaling.lowest_loss)
        loss = model.relative_loss(
            parameters,
            _Features(data.points.inputs(model.law.features, data.scaling)),
            data.points,
            pt,
        )
        law = pm.Deterministic(
            "law", pt.log(data.scaling.typical_loss * loss) + np.zeros(len(rows)), dims="row"
        )
        observe(errors, law, parameters[errors.names.shared], parameters[errors.names.own])
    return built


def declare_priors(prior: JointPrior) -> dict[str, TensorVariable]:
    """A variable for each parameter. One that is correlated with earlier ones is declared given them."""
    covariance, names = prior.factor @ prior.factor.T, list(prior.kinds)
    variables: dict[str, TensorVariable] = {}
    drawn: list[int] = []
    for index, (name, kind) in enumerate(prior.kinds.items()):
        if name in prior.distributions:
            variables[name] = _named(name, prior.distributions[name], *BOUNDS[kind])
            continue
        slopes = np.linalg.solve(covariance[np.ix_(drawn, drawn)], covariance[drawn, index])
        variance, mu = (
            covariance[index, index] - slopes @ covariance[drawn, index],
            prior.centre[index],
        )
        for other, slope in zip(drawn, slopes, strict=True):
            if abs(slope) > 1e-9:
                mu += slope * (
                    _unbound(prior.kinds[names[other]], variables[names[other]])
                    - prior.centre[other]
                )
        if variance > 1e-9 * covariance[index, index]:
            variables[name] = NORMAL_ON_ITS_SCALE[kind](name, mu=mu, sigma=np.sqrt(variance))
            drawn.append(index)
        elif isinstance(mu, TensorVariable):
            variables[name] = pm.Deterministic(name, bound(kind, mu, pt))
        else:
            variables[name] = pm.Data(name, bound(kind, mu))  # pinned
    return variables


def observe(
    errors: ErrorModel, law: TensorVariable, shared: TensorVariable, own: TensorVariable
) -> None:
    """log_loss ~ MvNormal(law, shared² × the discrepancy's covariance + own² × the runs' own).

    It is written in the basis that makes both diagonal, which spares a Cholesky factorisation at every step.
    """
    rotation, spectrum = errors.basis.rotation, pt.as_tensor(errors.basis.spectrum)
    back, log_determinant = np.linalg.inv(rotation), np.linalg.slogdet(rotation)[1]

    def rotated(shared: TensorVariable, own: TensorVariable, size: object = None) -> TensorVariable:
        return pm.Normal.dist(
            0, pt.sqrt(rotated_variances(shared[..., None], own[..., None], spectrum)), size=size
        )

    def draw(
        law: TensorVariable, shared: TensorVariable, own: TensorVariable, size: object
    ) -> TensorVariable:
        return law + rotated(shared, own) @ back

    def logp(
        value: TensorVariable, law: TensorVariable, shared: TensorVariable, own: TensorVariable
    ) -> TensorVariable:
        return (
            pm.logp(rotated(shared, own), (value - law) @ rotation).sum(axis=-1) + log_determinant
        )

    pm.CustomDist(
        "log_loss",
        *(law, shared, own),
        dist=draw,
        logp=logp,
        signature="(n),(),()->(n)",
        class_name="MvNormal",
        observed=errors.data.log_loss,
        dims="row",
    )


class _Features(SimpleNamespace):
    """A law's `x`. Each feature becomes a `pm.Data` when it is first read, so that the graph shows only those."""

    def __init__(self, values: SimpleNamespace) -> None:
        self._values = values

    def __getattr__(self, name: str) -> TensorVariable | float:
        value = getattr(self._values, name)
        setattr(self, name, pm.Data(name, value, dims="row") if np.ndim(value) else value)
        return getattr(self, name)


def _named(name: str, prior: Prior, low: float, high: float) -> TensorVariable:
    distribution = named_distribution(str(prior.distribution), prior.parameters or {})
    ends = [end for end in (low - 1e-9, high + 1e-9) if np.isfinite(end)]
    if ends and np.isfinite(pm.logp(distribution, np.array(ends)).eval(mode="FAST_COMPILE")).any():
        return pm.Truncated(
            name, distribution, lower=low, upper=high if np.isfinite(high) else None
        )
    arguments = {key: np.asarray(value) for key, value in (prior.parameters or {}).items()}
    return getattr(pm, str(prior.distribution))(name, **arguments)


def _unbound(kind: str, value: TensorVariable) -> TensorVariable:
    return pm.math.logit(value) if kind == "share" else value if kind == "real" else pt.log(value)
