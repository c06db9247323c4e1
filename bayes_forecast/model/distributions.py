"""PyMC distributions as a name and numbers, which is how variant files and saved fits hold them."""

import inspect

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable

Parameters = dict[str, float | tuple[float, ...]]

MANY_DRAWS = 400_000  # judgement: enough for quantiles 3.5 standard deviations out
DENSITY_POINTS = 200


def named_distribution(name: str, parameters: Parameters) -> TensorVariable:
    """Return `pm.NAME.dist(**parameters)`, or raise a ValueError that a user can act on."""
    family = getattr(pm, name, object)
    if pm.Continuous not in getattr(family, "__mro__", ()):
        raise ValueError(
            f"{name!r} is not a continuous PyMC distribution, such as Gamma, Beta or LogNormal"
        )
    try:
        return getattr(pm, name).dist(
            **{key: np.asarray(value) for key, value in parameters.items()}
        )
    except (TypeError, ValueError) as error:
        cause = str(error).rstrip(".")
        raise ValueError(f"{name} cannot take these parameters ({cause})") from None


def many_draws(distribution: TensorVariable) -> np.ndarray:
    """The same `MANY_DRAWS` draws on every call."""
    if distribution.ndim or not distribution.dtype.startswith("float"):
        raise ValueError("it must be a continuous distribution of one number")
    try:
        many = pm.distributions.shape_utils.change_dist_size(distribution, MANY_DRAWS)
        return pm.draw(many, random_seed=0, mode="FAST_COMPILE")
    except (NotImplementedError, ValueError) as error:
        raise ValueError(f"it cannot be drawn from ({str(error).splitlines()[0]})") from None


def described(distribution: TensorVariable) -> tuple[str, Parameters]:
    """Its own name and parameters where they can be told, or else its density as `Interpolated`."""
    if not (distribution.owner and hasattr(distribution.owner.op, "dist_params")):
        raise ValueError(
            "give a number, a (low, high) pair, or a distribution such as "
            "pm.Gamma.dist(mu=0.2, sigma=0.05)"
        )
    draws = many_draws(distribution)
    name = _family_name(distribution)
    if name:
        for parameters in _possible_parameters(name, distribution):
            if _draws_alike(name, parameters, draws):
                return name, parameters

    denser_in_the_tails = np.sin(np.linspace(0, np.pi / 2, DENSITY_POINTS)) ** 2
    x = np.unique(np.quantile(draws, denser_in_the_tails))
    density = np.exp(pm.logp(distribution, x).eval(mode="FAST_COMPILE"))
    return "Interpolated", {"x_points": tuple(x.tolist()), "pdf_points": tuple(density.tolist())}


def _family_name(distribution: TensorVariable) -> str | None:
    for name in pm.distributions.continuous.__all__:
        is_its_type = getattr(getattr(pm, name), "rv_type", None) is type(distribution.owner.op)
        if is_its_type and name != "Interpolated":
            return name
    return None


def _possible_parameters(name: str, distribution: TensorVariable) -> list[Parameters]:
    """PyTensor may keep a scale where PyMC takes a rate, or a location that PyMC leaves out."""
    inputs = distribution.owner.op.dist_params(distribution.owner)
    given = [float(each.eval(mode="FAST_COMPILE")) for each in inputs]
    with_rate = [*given[:-1], 1 / (given[-1] or np.nan)]
    without_location = given[1:]
    keys = [key for key in inspect.signature(getattr(pm, name).dist).parameters if key != "tau"]

    possible: list[Parameters] = []
    for values in (given, with_rate, without_location):
        pairs = zip(keys, values, strict=False)
        possible.append({key: value for key, value in pairs if np.isfinite(value)})
    return possible


def _draws_alike(name: str, parameters: Parameters, draws: np.ndarray) -> bool:
    try:
        own = many_draws(named_distribution(name, parameters))
    except ValueError:
        return False
    return bool(np.allclose(own, draws, rtol=1e-5))
