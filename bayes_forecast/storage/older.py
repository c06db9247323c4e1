"""What formats 1 and 2 left for the model to work out, found from their stored numbers alone.

This is how those files are read, so it does not follow later changes to the model.
"""

import json

import numpy as np
import pandas as pd
import xarray as xr

from bayes_forecast.intervals import summarise
from bayes_forecast.model.fitted_law import FittedLaw
from bayes_forecast.storage.netcdf import Groups

COUPLED = "L = E + ((A / N^alpha)^(1/k) + (B / D^beta)^(1/k))^k"
TOKENS_SEEN = "D is the tokens seen."
ANNEALED = (
    "D counts tokens by their learning rate, and equals the tokens of a finished cosine decay to a "
    "tenth; until the rate has fallen to 0, a term for the gain from annealing is added."
)
AT_THE_END = "C is a run's FLOPs, and L its final loss."
BUILT_IN_LAWS = {
    "chinchilla": ("L = E + A / N^alpha + B / D^beta", TOKENS_SEEN),
    "coupled": (COUPLED, TOKENS_SEEN),
    "whole-curve": (COUPLED, ANNEALED),
    "annealing": (COUPLED, ANNEALED),
    "compute": ("L = E + A / C^gamma", AT_THE_END),
    "per-progress": ("L = E + A / C^gamma", AT_THE_END),
}
SIZES = {
    "params": "N is parameters.",
    "flops": "N is the ladder's own FLOPs over 6 times its tokens.",
    "compute": "N is the root of FLOPs over 120, as the ladder has compute alone.",
}
NOT_OF_THE_LAW = ("floor", "law_scale", "run_scale", "surprise")
TOKENS_PER_PARAMETER = 20  # at which those releases defined `size_share`


def law_from(groups: Groups) -> FittedLaw:
    """The law of the heaviest component, with its constants in the units of papers."""
    posterior = groups["posterior"]
    variant = json.loads(posterior.attrs["variant"])
    scaling = json.loads(groups["constant_data"].attrs["frame"])
    names = [str(name) for name in posterior.data_vars if name not in NOT_OF_THE_LAW]
    draws = {name: posterior[name].values.ravel() for name in names}

    if variant["law"] in BUILT_IN_LAWS:
        formula, legend = BUILT_IN_LAWS[variant["law"]]
        draws = _in_units_of_papers(draws, scaling)
        if "gamma" not in draws:
            legend = f"{SIZES[scaling['sizing']]} {legend}"
    else:
        formula = f"L = {scaling['typical_loss']:.4g} × {variant['law']}(p, x)"
        legend = "p has the parameters above, and x the checkpoint's features."
    if variant.get("terms"):
        legend += f" It has further terms for {' and '.join(variant['terms'])} (docs/plans.md)."
    table = pd.DataFrame({name: summarise(values) for name, values in draws.items()}).T
    return FittedLaw(formula, legend, table.rename_axis("parameter"))


def _in_units_of_papers(draws: dict[str, np.ndarray], scaling: dict) -> dict[str, np.ndarray]:
    """Undo the centring on the ladder's size N0 and length D0. Each array is `(draws,)`.

    With R the reducible loss there and s its share that is due to size:
    A = R s^k N0^alpha and B = R (1 - s)^k D0^beta; for a law in compute, A = R (6 N0 D0)^gamma.
    """
    rest = dict(draws)
    log_size = scaling["log_size"]
    log_length = scaling["log_length"]
    floor = rest.pop("floor_share") * scaling["lowest_loss"]
    reducible = rest.pop("amplitude") * (scaling["typical_loss"] - floor)
    if "gamma" in rest:
        gamma = rest.pop("gamma")
        compute = 6 * np.exp(log_size + log_length)
        return {"E": floor, "A": reducible * compute**gamma, "gamma": gamma} | rest

    alpha = rest.pop("alpha")
    beta = rest.pop("beta")
    share = rest.pop("size_share")
    coupling = rest.pop("coupling", 1.0)
    log_overtraining = log_length - log_size - np.log(TOKENS_PER_PARAMETER)
    odds = share / (1 - share) * np.exp((alpha + beta) / (2 * coupling) * log_overtraining)
    constants = {
        "E": floor,
        "A": reducible * (odds / (1 + odds)) ** coupling * np.exp(alpha * log_size),
        "B": reducible * (1 + odds) ** -coupling * np.exp(beta * log_length),
        "alpha": alpha,
        "beta": beta,
    }
    if "coupling" in draws:
        constants["k"] = coupling
    return constants | rest


def columns_read(law: str, plans: pd.DataFrame, own_columns: list[str]) -> tuple[str, ...]:
    """The user's columns that a law may read. These formats do not say which it does."""
    if law in BUILT_IN_LAWS:
        return ()
    return tuple(name for name in own_columns if plans[name].dtype == float)


def require_possible_numbers(groups: Groups) -> None:
    """Format 1 has no checksum, nor has format 2 once rewritten, so the numbers are checked."""
    for name, group in groups.items():
        kind = name.rpartition("/")[2]
        if kind == "posterior":
            possible = all(_could_be_draws(array.values) for array in group.data_vars.values())
        elif kind in ("ladder", "hero", "ladder_hero"):
            possible = _could_be_runs(group)
        elif kind == "forecast":
            possible = _could_be_quantiles(group["loss"].values)
        else:
            possible = True
        if not possible:
            raise ValueError(f"its {kind} holds numbers that no fit gives")


def _could_be_draws(draws: np.ndarray) -> bool:
    is_pinned_at_zero = not draws.any()
    return bool(np.isfinite(draws).all() and (draws.all() or is_pinned_at_zero))


def _could_be_runs(runs: xr.Dataset) -> bool:
    counts = ("params", "total_params", "total_tokens", "total_flops", "batch_tokens")
    present = [name for name in (*counts, "tokens", "loss") if name in runs]
    return not any((runs[name].values <= 0).any() for name in present)


def _could_be_quantiles(quantiles: np.ndarray) -> bool:
    in_order = (np.diff(quantiles, axis=0) >= 0).all()
    return bool(in_order and (quantiles > 0).all() and np.isfinite(quantiles).all())
