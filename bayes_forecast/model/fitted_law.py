"""A fitted law as papers print it: a formula, with its constants in parameters, tokens and the unit of the loss."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_forecast.intervals import summarise
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Draws

COUPLED = "L = E + ((A / N^alpha)^(1/k) + (B / D^beta)^(1/k))^k"
ANNEALED = "D counts tokens by their learning rate, and equals the tokens of a finished cosine decay to a tenth; "
ANNEALED += "until the rate has fallen to 0, a term for the gain from annealing is added."
AT_THE_END = "C is a run's FLOPs, and L its final loss."
FORMS = {
    "chinchilla": ("L = E + A / N^alpha + B / D^beta", "D is the tokens seen."),
    "coupled": (COUPLED, "D is the tokens seen."),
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


@dataclass(frozen=True, eq=False, repr=False)
class FittedLaw:
    """`table` has the median and intervals of each constant in `formula`."""

    formula: str
    legend: str
    table: pd.DataFrame

    def __repr__(self) -> str:
        width = max(map(len, self.table.index))
        lines = [
            f"  {name:{width}} = {row['median']:.4g}"
            + (
                f"  (90%: {row['lower_90']:.4g} to {row['upper_90']:.4g})"
                * bool(row["lower_90"] < row["upper_90"])
            )
            for name, row in self.table.iterrows()
        ]
        return "\n".join([self.formula, *lines, self.legend])


def fitted_law(model: LadderModel, draws: Draws) -> FittedLaw:
    name, own = model.variant.law, {name: draws[name] for name in model.law.parameters}
    if name in FORMS and "floor_share" in own:
        (formula, legend), constants = FORMS[name], _in_papers_units(model, own)
        legend = legend if "gamma" in constants else f"{SIZES[model.data.scaling.sizing]} {legend}"
    else:
        formula, constants = f"L = {model.data.scaling.typical_loss:.4g} × {name}(p, x)", {}
        legend = "p has the parameters above, and x the checkpoint's features."
    if model.variant.terms:
        legend += f" It has further terms for {' and '.join(model.variant.terms)} (docs/plans.md)."
    legend += " The forecast adds the model discrepancy, a Gaussian process around the law."
    table = pd.DataFrame({key: summarise(values) for key, values in (constants | own).items()}).T
    return FittedLaw(formula, legend, table.rename_axis("parameter"))


def _in_papers_units(model: LadderModel, own: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The laws are centred on the ladder. This undoes that, and takes the parameters that it uses out of `own`."""
    scaling = model.data.scaling
    floor = own.pop("floor_share") * scaling.lowest_loss
    room = own.pop("amplitude") * (scaling.typical_loss - floor)
    if "gamma" in own:
        gamma = own.pop("gamma")
        return {
            "E": floor,
            "A": room * (6 * np.exp(scaling.log_size + scaling.log_length)) ** gamma,
            "gamma": gamma,
        }
    alpha, beta, share, coupling = (
        own.pop("alpha"),
        own.pop("beta"),
        own.pop("size_share"),
        own.pop("coupling", None),
    )
    k = 1.0 if coupling is None else coupling
    odds = share / (1 - share) * np.exp((alpha + beta) / (2 * k) * scaling.log_overtraining)
    size_term = room * (odds / (1 + odds)) ** k * np.exp(alpha * scaling.log_size)
    data_term = room * (1 + odds) ** -k * np.exp(beta * scaling.log_length)
    constants = {"E": floor, "A": size_term, "B": data_term, "alpha": alpha, "beta": beta}
    return constants if coupling is None else constants | {"k": coupling}
