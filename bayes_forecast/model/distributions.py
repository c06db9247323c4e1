"""PyMC distributions as a name and numbers, which is how variant files and saved fits hold them."""

import inspect

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable

Parameters = dict[str, float | tuple[float, ...]]


def named_distribution(name: str, parameters: Parameters) -> TensorVariable:
    if pm.Continuous not in getattr(getattr(pm, name, None), "__mro__", ()):
        raise ValueError(
            f"{name!r} is not a continuous PyMC distribution, such as Gamma, Beta or LogNormal"
        )
    try:
        return getattr(pm, name).dist(
            **{key: np.asarray(value) for key, value in parameters.items()}
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} cannot take these parameters ({str(error).rstrip('.')})"
        ) from None


def many_draws(distribution: TensorVariable, count: int = 400_000) -> np.ndarray:
    if distribution.ndim or not distribution.dtype.startswith("float"):
        raise ValueError("it must be a continuous distribution of one number")
    try:
        many = pm.distributions.shape_utils.change_dist_size(distribution, count)
        return pm.draw(many, random_seed=0, mode="FAST_COMPILE")
    except (NotImplementedError, ValueError) as error:
        raise ValueError(f"it cannot be drawn from ({str(error).splitlines()[0]})") from None


def described(distribution: TensorVariable) -> tuple[str, Parameters]:
    """Its own name and parameters where they can be told, and otherwise its density as `Interpolated`."""
    if not (distribution.owner and hasattr(distribution.owner.op, "dist_params")):
        raise ValueError(
            "give a number, a (low, high) pair, or a distribution such as pm.Gamma.dist(mu=0.2, sigma=0.05)"
        )
    draws, op = many_draws(distribution), distribution.owner.op
    ops = {
        name: getattr(getattr(pm, name), "rv_type", None)
        for name in pm.distributions.continuous.__all__
    }
    families = [name for name in ops if ops[name] is type(op) and name != "Interpolated"]
    if families:
        given = [
            float(parameter.eval(mode="FAST_COMPILE"))
            for parameter in op.dist_params(distribution.owner)
        ]
        keys = [
            key
            for key in inspect.signature(getattr(pm, families[0]).dist).parameters
            if key != "tau"
        ]
        # PyTensor keeps a scale where PyMC takes a rate, and a location that PyMC leaves out.
        for values in (given, [*given[:-1], 1 / (given[-1] or np.nan)], given[1:]):
            parameters: Parameters = {
                key: value for key, value in zip(keys, values, strict=False) if np.isfinite(value)
            }
            if _draws_alike(families[0], parameters, draws):
                return families[0], parameters
    x = np.unique(np.quantile(draws, np.sin(np.linspace(0, np.pi / 2, 200)) ** 2))
    density = np.exp(pm.logp(distribution, x).eval(mode="FAST_COMPILE"))
    return "Interpolated", {"x_points": tuple(x.tolist()), "pdf_points": tuple(density.tolist())}


def _draws_alike(name: str, parameters: Parameters, draws: np.ndarray) -> bool:
    try:
        return bool(np.allclose(many_draws(named_distribution(name, parameters)), draws, rtol=1e-5))
    except ValueError:
        return False
