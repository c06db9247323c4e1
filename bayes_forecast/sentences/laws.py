"""How a fitted law is printed."""

from collections.abc import Sequence

import pandas as pd

_COUPLED = "L = E + ((A / N^alpha)^(1/k) + (B / D^beta)^(1/k))^k"
_TOKENS_SEEN = "D is the tokens seen."
_WEIGHTED_TOKENS = (
    "D counts tokens by their learning rate, and equals the tokens of a finished cosine decay to a "
    "tenth; until the rate has fallen to 0, a term for the gain from annealing is added."
)
_AT_THE_END = "C is a run's FLOPs, and L its final loss."
FORMS = {
    "chinchilla": ("L = E + A / N^alpha + B / D^beta", _TOKENS_SEEN),
    "coupled": (_COUPLED, _TOKENS_SEEN),
    "whole-curve": (_COUPLED, _WEIGHTED_TOKENS),
    "annealing": (_COUPLED, _WEIGHTED_TOKENS),
    "compute": ("L = E + A / C^gamma", _AT_THE_END),
    "per-progress": ("L = E + A / C^gamma", _AT_THE_END),
}
_SIZES = {
    "params": "N is parameters.",
    "flops": "N is the ladder's own FLOPs over 6 times its tokens.",
    "compute": "N is the root of FLOPs over 120, as the ladder has compute alone.",
}


def formula(law: str, typical_loss: float) -> str:
    """A built-in law as papers print it, or the call of the user's own."""
    if law in FORMS:
        return FORMS[law][0]
    return f"L = {typical_loss:.4g} × {law}(p, x)"


def legend(law: str, sizing: str, terms: Sequence[str]) -> str:
    """What the formula's letters stand for, and what the forecast adds to it."""
    if law not in FORMS:
        parts = ["p has the parameters above, and x the checkpoint's features."]
    elif FORMS[law][1] == _AT_THE_END:
        parts = [_AT_THE_END]
    else:
        parts = [_SIZES[sizing], FORMS[law][1]]
    if terms:
        parts.append(f"It has further terms for {' and '.join(terms)} (docs/plans.md).")
    parts.append("The forecast adds the model discrepancy, a Gaussian process around the law.")
    return " ".join(parts)


def constants(table: pd.DataFrame) -> list[str]:
    """A line for each constant, with its interval unless it is pinned."""
    width = max(map(len, table.index))
    lines = []
    for name, row in table.iterrows():
        line = f"  {name:{width}} = {row['median']:.4g}"
        if row["lower_90"] < row["upper_90"]:
            line += f"  (90%: {row['lower_90']:.4g} to {row['upper_90']:.4g})"
        lines.append(line)
    return lines
