"""The model as PyMC users read it. The accelerator in `_fast` has to agree with it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayes_forecast.model.distributions import named_distribution
from bayes_forecast.model.error_model import ErrorModel
from bayes_forecast.model.features import Points
from bayes_forecast.model.gaussian import rotated_variances
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.predictive import Predictive
from bayes_forecast.model.priors import (
    BOUNDS,
    JointPrior,
    Prior,
    Support,
    bound,
    unbound,
    with_tails,
)
from bayes_forecast.model.variants import for_terms, joint_prior

type Variables = dict[str, TensorVariable]

NORMAL_ON_ITS_SCALE = {
    "share": pm.LogitNormal,
    "positive": pm.LogNormal,
    "exponent": pm.LogNormal,
    "real": pm.Normal,
}
LINKS = {
    "share": (pt.sigmoid, pm.distributions.transforms.logodds),
    "positive": (pt.exp, pm.distributions.transforms.log),
    "exponent": (pt.exp, pm.distributions.transforms.log),
    "real": (pt.as_tensor, None),
}
NEGLIGIBLE = 1e-9


def pymc_model(model: LadderModel, hero_points: Points | None = None) -> pm.Model:
    """The ladder's model, with `hero_loss` over `checkpoint` if there are `hero_points`.

    The features are constants and not `pm.Data`: the covariances were computed from them, so
    `pm.set_data` would move the law and leave its errors behind.
    """
    points = model.data.points
    prior = model.prior
    if hero_points is not None and model.unlearnt_terms(hero_points):
        terms = (*model.variant.terms, *model.unlearnt_terms(hero_points))
        prior = joint_prior(for_terms(model.variant, terms), model.data.scaling.lowest_loss)

    with pm.Model(coords={"row": _row_labels(points)}) as built:
        parameters = declare_priors(prior)
        if "floor_share" in parameters:
            pm.Deterministic("floor", parameters["floor_share"] * model.data.scaling.lowest_loss)
        law = pm.Deterministic("law", _law(model, parameters, points), dims="row")
        _observe(model.errors, law, parameters)
        if hero_points is not None:
            built.add_coord("checkpoint", range(len(hero_points)))
            _declare_hero(model, hero_points, law, parameters)
    return built


def declare_priors(prior: JointPrior) -> Variables:
    """A variable for each parameter. One that is correlated with earlier ones is given them."""
    covariance = prior.factor @ prior.factor.T
    names = list(prior.kinds)
    variables: Variables = {}
    drawn: list[int] = []
    for index, (name, support) in enumerate(prior.kinds.items()):
        if name in prior.distributions:
            variables[name] = _users_distribution(name, prior.distributions[name], support)
            continue
        slopes = np.linalg.solve(covariance[np.ix_(drawn, drawn)], covariance[drawn, index])
        variance = covariance[index, index] - slopes @ covariance[drawn, index]
        offset = 0.0
        for other, slope in zip(drawn, slopes, strict=True):
            if abs(slope) > NEGLIGIBLE:
                offset += slope * _normal_offset(prior, other, variables[names[other]])

        mu = prior.centre[index] + offset
        if variance > NEGLIGIBLE * covariance[index, index]:
            sigma = np.sqrt(variance)
            if prior.tails.get(name):
                variables[name] = _heavy_tailed(prior, index, offset, sigma)
            else:
                variables[name] = NORMAL_ON_ITS_SCALE[support](name, mu=mu, sigma=sigma)
            drawn.append(index)
        elif isinstance(mu, TensorVariable):  # fixed by the others
            variables[name] = pm.Deterministic(name, bound(support, mu, pt))
        else:  # pinned
            variables[name] = pm.Data(name, bound(support, mu))
    return variables


def _normal_offset(prior: JointPrior, index: int, variable: TensorVariable) -> TensorVariable:
    """The normal variable, with mean 0, of which this parameter is a function."""
    name, support = list(prior.kinds.items())[index]
    offset = unbound(support, variable, pt) - prior.centre[index]
    if not prior.tails.get(name):
        return offset
    stretch, gain = prior.tail_constants
    return pt.arcsinh(offset / gain[index]) / stretch[index]


def _heavy_tailed(
    prior: JointPrior, index: int, offset: TensorVariable | float, sigma: float
) -> TensorVariable:
    """A parameter whose log or logit is the sinh of a normal. PyMC derives its density."""
    name, support = list(prior.kinds.items())[index]
    stretch, gain = prior.tail_constants
    inverse_link, transform = LINKS[support]

    def dist(offset: TensorVariable, sigma: TensorVariable, size: object) -> TensorVariable:
        normal = pm.Normal.dist(offset, sigma, size=size)
        heavy = with_tails(normal, stretch[index], gain[index], pt)
        return inverse_link(prior.centre[index] + heavy)

    def support_point(
        rv: TensorVariable, size: object, offset: TensorVariable, sigma: TensorVariable
    ) -> TensorVariable:
        return pt.full_like(rv, inverse_link(prior.centre[index]))

    return pm.CustomDist(
        name,
        offset,
        sigma,
        dist=dist,
        support_point=support_point,
        default_transform=transform,
        class_name="SinhNormal",
    )


def _law(model: LadderModel, parameters: Variables, points: Points) -> TensorVariable:
    return pt.as_tensor(model.law_at(parameters, points, pt)) + np.zeros(len(points))


def _observe(errors: ErrorModel, law: TensorVariable, parameters: Variables) -> None:
    """Declare log_loss ~ MvNormal(law, law_scale² × discrepancy + run_scale² × the runs' own).

    It is written in the basis that makes both diagonal, which spares a Cholesky factorisation at
    every step.
    """
    rotation = errors.basis.rotation
    spectrum = pt.as_tensor(errors.basis.spectrum)
    inverse = np.linalg.inv(rotation)
    _, log_determinant = np.linalg.slogdet(rotation)

    def rotated(shared: TensorVariable, own: TensorVariable) -> TensorVariable:
        variances = rotated_variances(shared[..., None], own[..., None], spectrum)
        return pm.Normal.dist(0, pt.sqrt(variances))

    def draw(
        law: TensorVariable, shared: TensorVariable, own: TensorVariable, size: object
    ) -> TensorVariable:
        return law + rotated(shared, own) @ inverse

    def logp(
        value: TensorVariable, law: TensorVariable, shared: TensorVariable, own: TensorVariable
    ) -> TensorVariable:
        by_row = pm.logp(rotated(shared, own), (value - law) @ rotation)
        return by_row.sum(axis=-1) + log_determinant

    pm.CustomDist(
        "log_loss",
        law,
        parameters[errors.names.shared],
        parameters[errors.names.own],
        dist=draw,
        logp=logp,
        signature="(n),(),()->(n)",
        class_name="MvNormal",
        observed=errors.data.log_loss,
        dims="row",
    )


def _declare_hero(
    model: LadderModel, points: Points, law: TensorVariable, parameters: Variables
) -> None:
    """Declare `hero_loss`: the Gaussian process of `model.predictive`, given the ladder's losses.

    It is a function of standard normal variables, so that NUTS can sample it too.
    """
    errors = model.errors
    shared = parameters[errors.names.shared]
    own = parameters[errors.names.own]
    gain = shared**2 / rotated_variances(shared, own, pt.as_tensor(errors.basis.spectrum))
    cross = errors.shared(points, model.data.points) @ errors.basis.rotation
    rotated = (model.data.log_loss - law) @ errors.basis.rotation
    hero_law = model.for_heroes(_law(model, parameters, points), points, pt)
    mean = hero_law + pt.dot(cross, gain * rotated)
    covariance = shared**2 * (errors.shared(points, points) - pt.dot(cross * gain, cross.T))

    scales: dict[str, TensorVariable | float] = dict(parameters)
    for name, prior in errors.hero_priors.items():
        if prior.sigma:
            scales[name] = NORMAL_ON_ITS_SCALE[prior.support](name, mu=prior.mu, sigma=prior.sigma)
        else:
            scales[name] = float(prior.at(np.zeros(())))
    kernels = Predictive(model, {}, points)
    for name, unscaled in kernels.covariances.items():
        covariance += scales[name] ** 2 * unscaled
    for name, unscaled in kernels.noise_variances.items():
        covariance += scales[name] ** 2 * np.diag(unscaled)

    standard = pm.Normal("hero_error", dims="checkpoint")
    latent = mean + pt.linalg.cholesky(covariance) @ standard
    pm.Deterministic("hero_loss", pt.exp(model.link.log_loss(latent, pt)), dims="checkpoint")


def _row_labels(points: Points) -> list[str] | range:
    places = zip(points.run, points.progress, strict=True)
    labels = [f"{run} at {100 * share:.4g}%" for run, share in places]
    return labels if len(set(labels)) == len(labels) else range(len(labels))


def _users_distribution(name: str, prior: Prior, support: Support) -> TensorVariable:
    """The user's distribution, truncated if it reaches outside the parameter's support."""
    distribution = named_distribution(str(prior.distribution), prior.parameters or {})
    low, high = BOUNDS[support]
    just_outside = np.array([low - NEGLIGIBLE, high + NEGLIGIBLE])
    just_outside = just_outside[np.isfinite(just_outside)]
    if len(just_outside):
        log_density = pm.logp(distribution, just_outside).eval(mode="FAST_COMPILE")
        if np.isfinite(log_density).any():
            upper = high if np.isfinite(high) else None
            return pm.Truncated(name, distribution, lower=low, upper=upper)
    arguments = {key: np.asarray(value) for key, value in (prior.parameters or {}).items()}
    return getattr(pm, str(prior.distribution))(name, **arguments)
