"""A fitted law as papers print it, with its constants in parameters, tokens and loss."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_forecast.intervals import summarise
from bayes_forecast.model.features import Scaling
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.priors import Draws
from bayes_forecast.sentences import laws as sentences


@dataclass(frozen=True, eq=False, repr=False)
class FittedLaw:
    """A law's `formula`, with a `table` of the median and intervals of each constant in it."""

    formula: str
    legend: str
    table: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join([self.formula, *sentences.constants(self.table), self.legend])


def fitted_law(model: LadderModel, draws: Draws) -> FittedLaw:
    """Summarise the law's parameters; those of a built-in law in the papers' units."""
    name = model.variant.law
    scaling = model.data.scaling
    constants = {parameter: draws[parameter] for parameter in model.law.parameters}
    if name in sentences.FORMS:
        constants = _in_papers_units(scaling, constants)
    table = pd.DataFrame({key: summarise(values) for key, values in constants.items()}).T
    return FittedLaw(
        formula=sentences.formula(name, scaling.typical_loss),
        legend=sentences.legend(name, scaling.sizing, model.variant.terms),
        table=table.rename_axis("parameter"),
    )


def _in_papers_units(scaling: Scaling, centred: Draws) -> dict[str, np.ndarray]:
    """Undo the centring on the ladder. Parameters that it does not touch come last."""
    others = dict(centred)
    floor = others.pop("floor_share") * scaling.lowest_loss
    reducible = others.pop("amplitude") * (scaling.typical_loss - floor)
    if "gamma" in others:
        gamma = others.pop("gamma")
        flops = 6 * np.exp(scaling.log_size + scaling.log_length)
        return {"E": floor, "A": reducible * flops**gamma, "gamma": gamma} | others

    alpha = others.pop("alpha")
    beta = others.pop("beta")
    share = others.pop("size_share")
    coupling = others.pop("coupling", None)
    k = 1.0 if coupling is None else coupling
    odds = share / (1 - share) * np.exp((alpha + beta) / (2 * k) * scaling.log_overtraining)
    constants = {
        "E": floor,
        "A": reducible * (odds / (1 + odds)) ** k * np.exp(alpha * scaling.log_size),
        "B": reducible * (1 + odds) ** -k * np.exp(beta * scaling.log_length),
        "alpha": alpha,
        "beta": beta,
    }
    if coupling is not None:
        constants["k"] = coupling
    return constants | others
